"""Tests of the `texpr run` command."""

import argparse
from pathlib import Path

import numpy as np
import onnx
import pytest

import texpr as tx
from texpr.cli.binding import find_name_conflicts
from texpr.cli.run import add_command

A, B = np.array([5, 7], "float32"), np.array([1, 2], "float32")


def run_command(arguments):
    parser = argparse.ArgumentParser()
    add_command(parser.add_subparsers())
    options = parser.parse_args(["run", *arguments.split()])
    options.run_command(options)


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_header = '<ir_version: 10, opset_import: ["": 21]> g (float[n] a, float[n] b) =>'
    onnx.save(onnx.parser.parse_model(model_header + "(float[n] file) { [subtract] file = Sub(a, b) }"), "m.onnx")
    onnx.save(onnx.parser.parse_model(model_header + "(float[n] a, float[n] b) {}"), "two_outputs.onnx")
    for name, array in {"a": A, "b": B, "first": A, "second": B, "k=v": B, "float64": np.ones(2)}.items():
        np.save(name, array)
    for name in ("A", "B", "a_test", "b_test", "inputB2", "W", "w"):
        np.save(name, A if name[0] in "Aa" else B)
    scaled_model = onnx.parser.parse_model(model_header.replace("] b", "] w") + "(float[n] y) { y = Mul(a, w) }")
    scaled_model.graph.initializer.append(onnx.numpy_helper.from_array(A, "w"))
    onnx.save(scaled_model, "scaled.onnx")
    np.savez_compressed("inputs", b=B, a=A)
    np.savez("objects", a=np.array([None]), b=B)
    Path("truncated.npz").write_bytes(Path("inputs.npz").read_bytes()[:-30])
    Path("existing.npz").write_text("existing")


def read_directory_contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "inputs",
    [
        "inputs.npz",
        "b.npy a.npy",
        "first.npy second.npy",
        "b=second.npy first.npy",
        "k=v.npy a.npy",
        "A.npy B.npy",
        "a_test.npy inputB2.npy",
        "b=B.npy A.npy",
        "a=first.npy b=k=v.npy",
    ],
)
def test_run_binds_inputs_by_name_or_position(inputs, capsys):
    initial_contents = read_directory_contents()
    run_command(f"m.onnx {inputs}")
    assert capsys.readouterr().out == "'file': float32[2]\n[4. 5.]\n"
    assert read_directory_contents() == initial_contents


def test_run_binds_file_by_name_to_input_with_initializer(capsys):
    run_command("scaled.onnx w.npy first.npy")
    assert "[ 5. 14.]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("input_names", "filenames"),
    [
        (["input_ids", "attention_mask"], ["ids.npy", "masks.npy"]),
        (["input", "input_mask"], ["Input.npy", "InputMask.npy"]),
        (["input.1", "input.2"], ["input_1.npy", "input_2.npy"]),
        (["left", "right"], ["left/0.npy", "right/0.npy"]),
    ],
)
def test_find_name_conflicts_reports_only_swapped_files(input_names, filenames):
    paths = list(map(Path, filenames))
    assert list(find_name_conflicts(dict(zip(input_names, paths)))) == []
    assert list(find_name_conflicts(dict(zip(input_names, paths[::-1])))) == [
        tuple(input_names),
        tuple(input_names[::-1]),
    ]


def test_run_saves_outputs():
    run_command("m.onnx inputs.npz -o y.npy")
    run_command("m.onnx inputs.npz -o existing.npz --force")
    assert np.load("y.npy").tolist() == np.load("existing.npz")["file"].tolist() == [4, 5]


@pytest.mark.parametrize(("target", "expected_text"), [("host", "subtract"), ("davinci", "cycles")])
def test_run_prints_profile(target, expected_text, capsys):
    run_command(f"m.onnx inputs.npz --profile --target {target}")
    stdout = capsys.readouterr().out
    assert "[4. 5.]" in stdout and expected_text in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("m.onnx", "missing the inputs 'a', 'b'"),
        ("m.onnx inputs.npz a.npy", "'a' is specified more than once"),
        ("m.onnx inputs.npz first.npy", "no unbound input for the file first.npy"),
        ("m.onnx inputs.npz c=a.npy", "'c' is not an input"),
        ("m.onnx a.npy float64.npy -o existing.npz --force", "got dtype float64"),
        ("m.onnx B.npy A.npy", "B.npy suggests the input 'b', but its position binds it to 'a'"),
        ("m.onnx b_test.npy a_test.npy", "b_test.npy suggests the input 'b'"),
        ("m.onnx first.npy A.npy", "A.npy suggests the input 'a'"),
        ("m.onnx inputB2.npy first.npy", "inputB2.npy suggests the input 'b'"),
        ("scaled.onnx W.npy", "W.npy suggests the input 'w'"),
        ("m.onnx truncated.npz", "truncated.npz is not an .npz file"),
        ("m.onnx objects.npz", "not a .npy file with a numeric dtype"),
        ("m.onnx inputs.npz -o existing.npz", "--force"),
        ("m.onnx inputs.npz -o inputs.npz --force", "already an input or output of this run"),
        ("m.onnx inputs.npz -o y.txt", "--output must be an .npz file"),
        ("two_outputs.onnx inputs.npz -o y.npy", "--output must be an .npz file"),
        ("m.onnx inputs.npz --target gpu", "no target 'gpu'"),
        ("a.npy inputs.npz", "a.npy: the model data .* is not an ONNX model"),
    ],
)
def test_run_error_reports_cause_and_modifies_no_file(arguments, expected_message):
    initial_contents = read_directory_contents()
    with pytest.raises(tx.Error, match=expected_message):
        run_command(arguments)
    assert read_directory_contents() == initial_contents
