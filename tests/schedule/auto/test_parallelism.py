"""Automatic schedules have enough parallel tasks for a large machine."""

import math
from dataclasses import replace

import pytest

import texpr as tx
from texpr import ops
from texpr.schedule.auto import create_schedule

CORE_COUNT = 64
MACHINE = replace(tx.Host(cpu="x86-64-v4").machine, core_count=CORE_COUNT)
CASES = {
    "pool": (lambda X: ops.max_pool(X, (3, 3), 2, 1), [(8, 64, 112, 112)]),
    "pool of few planes": (lambda X: ops.max_pool(X, (3, 3), 1, 1), [(1, 3, 2160, 3840)]),
    "matmul": (ops.matmul, [(2048, 2048), (2048, 2048)]),
    "odd matmul": (ops.matmul, [(1001, 777), (777, 1203)]),
    "matrix times vector": (ops.matmul, [(8192, 8192), (8192,)]),
    "symmetric product": (lambda X: X.T @ X, [(200_000, 256)]),
    "convolution": (lambda X, W: ops.conv(X, W, pads=1), [(1, 256, 56, 56), (256, 256, 3, 3)]),
    "softmax": (ops.softmax, [(4096, 4096)]),
    "sum of columns": (lambda X: X.sum(0), [(100_000, 256)]),
    "sum of all": (ops.sum, [(50_000_000,)]),
    "argmax of few rows": (lambda X: X.argmax(1), [(4, 10_000_000)]),
    "transpose": (lambda X: X.T + 0, [(4096, 4096)]),
    "sort": (ops.sort, [(20_000_000,)]),
    "cumulative sum": (lambda X: ops.cumsum(X, 0), [(50_000_000,)]),
    "histogram": (lambda X: ops.bincount(X.astype("uint8"), 256), [(50_000_000,)]),
}


def count_tasks(stage):
    """Return the number of tasks of the parallel loops or the threaded algorithm of `stage`."""
    stage_schedule = stage.stage_schedule
    extents = stage_schedule.full_extents
    loop_tasks = math.prod(extents[loop.name].hi for loop in stage_schedule.loops if loop.kind == "parallel")
    return loop_tasks * stage_schedule.algorithm[1].get("threads", 1)


@pytest.mark.parametrize("name", CASES)
def test_large_program_has_a_task_for_each_core(name):
    define_output, shapes = CASES[name]
    schedule = create_schedule(define_output(*map(tx.placeholder, shapes)), MACHINE)
    task_counts = [count_tasks(stage) for stage in schedule.stages]
    assert max(task_counts) >= CORE_COUNT
