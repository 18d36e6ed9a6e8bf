"""Generate a program and a target, build with the automatic schedule, and compare the outputs with NumPy."""

import os
import random
import re
import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

import texpr as tx
from tests.fuzzing.automatic.profiles import PROFILES
from tests.fuzzing.automatic.program import Program
from tests.fuzzing.automatic.values import assert_within_error_bound
from tests.guard_pages import copy_with_guard_pages

_HOST_OPTIONS = [
    *[{}] * 5,
    *({"cpu": f"x86-64{level}"} for level in ("", "-v2", "-v3", "-v4", "-v4")),
    {"triple": "aarch64-unknown-linux-gnu"},
]
_CORE_COUNTS = [1, 2, 2, 3, 4, 6, 8, 16, 64]
_DOCUMENTED_REJECTIONS = {"davinci": r"has no float64 pow", "pim": r"one format"}
"""The error pattern of each target. A `ScheduleError` that does not match it is an internal error."""


@dataclass(frozen=True)
class Outcome:
    build_seconds: float  # `build_seconds` is CPU time, which is independent of the system load.
    rejection_reason: str | None = None


def choose_target(rng, target_name):
    if target_name == "host":
        return tx.Host(**rng.choice(_HOST_OPTIONS))
    return tx.DaVinci(rng.choice([1, 3, 8, 32])) if target_name == "davinci" else tx.PIM(rng.choice([4, 16, 64, 64]))


def copy_with_random_layout(rng, array):
    """Return a copy of `array` that either has random strides, or is contiguous and adjacent to a guard page."""
    if not array.ndim or rng.random() < 0.7:
        return copy_with_guard_pages(array, at_end=rng.random() < 0.7)
    axis, stride = rng.randrange(array.ndim), rng.choice([1, -1, 2])
    axis_order = rng.sample(range(array.ndim), array.ndim)
    extents = [extent * abs(stride) if dim == axis else extent for dim, extent in enumerate(array.shape)]
    storage = np.zeros([extents[dim] for dim in axis_order], array.dtype).transpose(np.argsort(axis_order))
    view = storage[*[slice(None)] * axis, ::stride]
    view[...] = array
    return view


@contextmanager
def use_core_count(core_count):
    """Set TEXPR_NUM_THREADS, which the automatic scheduler reads, to `core_count` within the context."""
    try:
        with mock.patch.dict(os.environ, TEXPR_NUM_THREADS=str(core_count)):
            tx.set_num_threads(min(core_count, 4))
            yield
    finally:
        tx.set_num_threads(os.process_cpu_count())


def check_case(seed, target_name="host"):
    """Raise if the build fails or an output exceeds its error bound."""
    rng = random.Random(seed)
    program, core_count = Program(rng, PROFILES[target_name]), rng.choice(_CORE_COUNTS)
    with use_core_count(core_count):
        target = choose_target(rng, target_name)
        try:
            return _build_and_check_kernel(rng, program, target, _DOCUMENTED_REJECTIONS.get(target_name))
        except Exception as error:
            error.add_note(f"seed {seed}, {target}, {core_count} cores\n  {program}")
            raise


def _build_and_check_kernel(rng, program, target, rejection_pattern):
    outputs, inputs = [value.tensor for value in program.outputs], list(program.arrays)
    start_time = time.process_time()
    try:
        kernel = tx.build(outputs, inputs, target)
    except tx.ScheduleError as error:
        if not (rejection_pattern and (match := re.search(rejection_pattern, str(error)))):
            raise
        return Outcome(time.process_time() - start_time, match[0])
    outcome = Outcome(time.process_time() - start_time)
    if isinstance(target, tx.Host) and not target.can_run_locally:
        # `target` cannot run locally, so compile its schedule for the local CPU.
        kernel = tx.build(tx.auto_schedule(outputs, target), inputs)
    results = kernel(*(copy_with_random_layout(rng, array) for array in program.arrays.values()))
    for actual, value in zip(results, program.outputs, strict=True):
        assert_within_error_bound(actual, value)
    return outcome
