"""Tests of the `texpr emulate` command."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import ROOT
from texpr.cli import main

COMMAND = ["emulate", "k.cce", "x.npy", "y.npy", "--cores", "4"]


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)
    listing = "// caf\xe9\r\nvoid k(__gm__ bfloat16_t* x, __gm__ float* y) {\r\n y[block_idx] = x[block_idx] * 2; }"
    Path("k.cce").write_bytes(listing.encode("latin-1"))
    np.save("x.npy", np.arange(4).astype(ml_dtypes.bfloat16))
    np.save("y.npy", np.zeros((2, 2), "float32", order="F"))


def read_directory_contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_emulate_writes_outputs_to_input_directory():
    initial_contents = read_directory_contents()
    command = [sys.executable, "-m", "texpr", *COMMAND, "--trace", "trace.json"]
    assert (
        "200 modelled cycles on 4 cores" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
    assert np.load("y.out.npy").tolist() == [[0, 2], [4, 6]]
    assert json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {name for name, contents in read_directory_contents().items() if initial_contents.get(name) != contents} == {
        "y.out.npy",
        "trace.json",
    }


def test_emulate_rejects_filenames_that_conflict_with_parameter_order(capsys):
    Path("k.cce").write_text("void k(__gm__ float* x, __gm__ float* y) { y[0] = x[0] * 2; }")
    np.save("x.npy", np.ones(1, "float32"))
    np.save("y.npy", np.full(1, 3, "float32"))
    initial_contents = read_directory_contents()
    for arguments in (["y.npy", "x.npy"], ["y=y.npy", "x=x.npy"]):
        assert main(["emulate", "k.cce", *arguments, "--in-place"]) == 2
        assert "y.npy" in capsys.readouterr().err and read_directory_contents() == initial_contents
    assert main(["emulate", "k.cce", "x=y.npy", "x.npy"]) == 0
    assert np.load("x.out.npy").tolist() == [6]


def test_emulate_overwrites_files_only_with_force_or_in_place(capsys):
    Path("y.out.npy").write_text("existing")
    assert main(COMMAND) == 2
    assert "--force" in capsys.readouterr().err and Path("y.out.npy").read_text() == "existing"
    assert main([*COMMAND, "--force"]) == main([*COMMAND, "--in-place"]) == 0
    assert np.load("y.out.npy").tolist() == np.load("y.npy").tolist() == [[0, 2], [4, 6]]


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_message"),
    [
        ([*COMMAND[:-1], "5", "--in-place"], 1, "k.cce: line 3: scalar load: address out of range"),
        ([*COMMAND, "--trace", "x.npy", "--force"], 2, "already an input or output of this run"),
        ([*COMMAND, "--trace", "y.out.npy"], 2, "already an input or output of this run"),
        ([*COMMAND, "--trace", "missing_directory/trace.json"], 2, "not a directory"),
        (COMMAND[:3], 2, "takes 2 arrays"),
        ([*COMMAND[:3], "k.cce"], 2, "k.cce is not a .npy file"),
        ([*COMMAND[:3], "missing.npy"], 2, "missing.npy"),
        (["emulate", "x.npy"], 1, "syntax error"),
    ],
)
def test_emulate_error_reports_cause_and_modifies_no_file(arguments, expected_status, expected_message, capsys):
    initial_contents = read_directory_contents()
    assert main(arguments) == expected_status
    assert expected_message in capsys.readouterr().err
    assert read_directory_contents() == initial_contents


PIM_COMMAND = ["emulate", "k.json", "a.npy", "y.npy"]


@pytest.fixture
def exported_program():
    A = tx.placeholder((2, 2))
    tx.build(A @ tx.constant(np.float32([[1, 2], [3, 4]])), [A], tx.PIM(cores=2)).export("k.json")
    np.save("a.npy", np.float32([[1, 0], [1, 1]]))
    return Path("k.json").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_emulate_loads_weights_of_pim_program(exported_program, encoding, capsys):
    Path("k.json").write_text(exported_program, encoding, newline="\r\n")
    assert main(PIM_COMMAND) == 0
    assert "on 2 cores" in capsys.readouterr().out and np.load("y.out.npy").tolist() == [[1, 2], [4, 6]]


@pytest.mark.parametrize(
    ("corrupt_files", "expected_status", "expected_message"),
    [
        (lambda text: Path("k.weights.npz").unlink(), 2, "there is no k.weights.npz"),
        (lambda text: Path("k.weights.npz").write_text("PK"), 2, "not a .npz file"),
        (lambda text: np.savez("k.weights.npz", other=1), 1, "no array 'w0'"),
        (lambda text: Path("k.json").write_text(text.replace('"k.weights', '"../k.weights')), 2, "same directory"),
        (lambda text: Path("k.json").write_text(text[:-20]), 1, "not JSON"),
        (lambda text: Path("k.json").write_text("// comment\n" + text), 1, "line 1, column 1: the program is not JSON"),
        (lambda text: Path("k.json").write_bytes(b"\x1f\x8b"), 2, "corrupt gzip"),
    ],
)
def test_emulate_rejects_corrupt_pim_program_and_modifies_no_file(
    exported_program, corrupt_files, expected_status, expected_message, capsys
):
    corrupt_files(exported_program)
    initial_contents = read_directory_contents()
    assert main(PIM_COMMAND) == expected_status
    assert expected_message in capsys.readouterr().err
    assert read_directory_contents() == initial_contents
