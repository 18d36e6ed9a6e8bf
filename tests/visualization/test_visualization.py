"""Behavior common to all diagrams: lazy import, random schedules, size limits and argument validation."""

import contextlib
import random
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import texpr as tx
from tests.fuzzing.programs import Program
from tests.fuzzing.run import generate_schedule
from tests.visualization.support import create_stencil_schedule, parse_markup
from texpr.visualization.trace import Trace


def test_import_does_not_load_visualization_modules():
    code = "import sys, texpr; print([m for m in sys.modules if m.startswith(('texpr.visualization', 'pygments'))])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_random_schedules_compute_each_output_element_once():
    diagram_count = 0
    for rng in map(random.Random, range(60)):
        program = Program(rng)
        s = generate_schedule(rng, program, Counter(), Counter())
        with contextlib.suppress(tx.ScheduleError):
            sizes = {name: value for name, value in program.sizes.items() if re.search(rf"\b{name}\b", tx.lower(s))}
            stage, result = s[program.outputs[0]], tx.evaluate(program.outputs, program.arrays, **sizes)[0]
            visits = s.draw_order(stage, **sizes).visits
            assert {index: len(element_visits) for index, element_visits in visits.items()} == dict.fromkeys(
                np.ndindex(result.shape), 1
            )
            for axis in stage.axes:
                parse_markup(s.draw_footprint(stage, axis, **sizes).svg)
            diagram_count += 1
        assert parse_markup(program.outputs[0]._repr_html_()).tag == "div"
    assert diagram_count >= 30


def test_oversized_diagram_is_rejected_before_tracing(monkeypatch):
    monkeypatch.delattr(Trace, "_execute_block")
    s = create_stencil_schedule(100_000, 100_000)
    with pytest.raises(tx.ScheduleError, match="the limit is 1,024 elements"):
        s.draw_order("B")
    with pytest.raises(tx.ScheduleError, match="more than 50,000 statements"):
        s.draw_footprint("B", "y")


def test_invalid_stage_axis_or_iteration_is_rejected():
    s = create_stencil_schedule()
    for iteration in ({"y": 8}, {"y": -1}, {"y": 1.5}, {"x": 0}, 3):
        with pytest.raises(tx.ScheduleError, match=r"not an iteration of the enclosing loops: y in range\(8\)"):
            s.draw_footprint("B", "y", iteration)
    with pytest.raises(tx.ScheduleError, match="B has no axis z"):
        s.draw_footprint("B", "z")
    s["A"].compute_inline()
    with pytest.raises(tx.ScheduleError, match="inlined"):
        s.draw_order("A")
