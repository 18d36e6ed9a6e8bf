"""Tests of `run_passes`, the pass lists of the back ends, and `TEXPR_DUMP_IR`."""

import re

import numpy as np
import pytest

import texpr as tx
from texpr.codegen.host.passes import PASSES
from texpr.ir.pass_manager import Pass, run_passes


def find_pass_names(dump):
    return re.findall(r"^# after (\w+) \(\d+\.\d\d ms\)", dump, re.MULTILINE)


def test_dump_omits_unchanged_ir(monkeypatch, capsys):
    monkeypatch.setenv("TEXPR_DUMP_IR", "1")
    passes = [Pass("negate", lambda value: -value, str), Pass("round", round, str), Pass("abs", abs, str)]
    assert run_passes(passes, 7) == 7
    dump = re.sub(r" \(.* ms\)", "", capsys.readouterr().err)
    assert dump == "# after negate\n-7\n\n# after round: unchanged\n# after abs\n7\n\n"


@pytest.mark.parametrize(
    ("target", "last_pass_name", "expected_text"),
    [
        ("host", "privatize_buffers", "in vectorized("),
        ("davinci", "remove_redundant_masks", "copy_gm_to_ubuf("),
        ("pim", "assemble_program", "phase 0, core 0:"),
    ],
)
def test_dump_lists_passes_with_warm_cache(target, last_pass_name, expected_text, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TEXPR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TEXPR_DUMP_IR", "0")
    X = tx.placeholder((4, 64), "float16")
    expected_listing = tx.build(X + X, [X], target).listing()
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TEXPR_DUMP_IR", "1")
    assert tx.build(X + X, [X], target).listing() == expected_listing
    dump = capsys.readouterr().err
    pass_names = find_pass_names(dump)
    assert pass_names.count("tighten_loop_bounds") == 1 and pass_names[-1] == last_pass_name
    assert expected_text in dump


def test_host_build_runs_the_pass_list(monkeypatch, capsys):
    monkeypatch.setenv("TEXPR_DUMP_IR", "1")
    X = tx.placeholder((8,))
    tx.build(X * 2, [X])
    pass_names = [name for name in find_pass_names(capsys.readouterr().err) if name != "split_constant_program"]
    assert pass_names == ["create_loop_program", *(host_pass.name for host_pass in PASSES)]


def test_dump_includes_outlined_nests(monkeypatch, capsys):
    monkeypatch.setenv("TEXPR_DUMP_IR", "1")
    X, Y = tx.placeholder((8,)), tx.placeholder((8,))
    kernel = tx.build(tx.Schedule([X * 2, Y * 2]), [X, Y])
    dump = capsys.readouterr().err
    assert dump.count("call_nest(") == 2 and find_pass_names(dump).count("unroll_loops") == 2
    assert [result[0] for result in kernel(np.ones(8, "float32"), np.zeros(8, "float32"))] == [2, 0]
