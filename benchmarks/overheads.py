"""Measure texpr's import, build and call overheads. Run `python -m benchmarks.overheads`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np

import texpr as tx

FIRST_USE_SCRIPT = """
import time, numpy
start = time.perf_counter()
import texpr as tx
imported = time.perf_counter()
X = tx.placeholder((1, 64, 112, 112))
tx.build(tx.ops.max_pool(X, (3, 3), 2, 1), [X])
print(imported - start, time.perf_counter() - imported)
"""


def measure_first_use_seconds(**environment_overrides):
    """Return the import time and the time to define and build a first kernel, each the minimum over five processes."""
    command, environment = [sys.executable, "-c", FIRST_USE_SCRIPT], {**os.environ, **environment_overrides}
    return np.array([subprocess.check_output(command, env=environment).split() for _ in range(5)], float).min(0)


def measure_build_seconds(define_output):
    start_time = time.perf_counter()
    X = tx.placeholder((1, 64, 112, 112))
    tx.build(define_output(X), [X])
    return time.perf_counter() - start_time


def create_chain_definition(define_stage):
    def define_chain(X, stage_count):
        for i in range(stage_count):
            X = define_stage(X, i)
        return X

    return define_chain


def define_shifted_mean(X, i):
    return tx.compute(X.shape, lambda n, c, h, w: (X[n, c, h, w] + X[n, c, (h + 1) % 112, w]) * 0.5)


def define_long_sum(X, term_count):
    return tx.compute((112,), lambda w: sum(X[0, i % 64, i // 64, w] * (i + 0.5) for i in range(term_count)))


SCALING_CASES = {
    "pointwise stages": (create_chain_definition(lambda X, i: X * 0.5 + i if i % 2 else tx.abs(X)), (10, 100, 1000)),
    "stencil stages": (create_chain_definition(define_shifted_mean), (10, 100, 1000)),
    "reduction stages": (
        create_chain_definition(lambda X, i: X if i % 2 else X - tx.ops.sum(X, -1, keepdims=True)),
        (10, 100, 1000),
    ),
    "terms in one expression": (define_long_sum, (50, 500, 5000)),
    "times `x = x + x`": (create_chain_definition(lambda X, i: X + X), (5, 50, 500)),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("--halide-python", metavar="PATH", help="an interpreter that has Halide, to time its build too")
    arguments = parser.parse_args()
    import_seconds, first_build_seconds = measure_first_use_seconds()
    print(f"import texpr, beyond NumPy: {import_seconds * 1e3:.0f} ms")
    print(f"define, schedule and build the padded 3x3 max pool, first in a process: {first_build_seconds * 1e3:.0f} ms")
    later_build_seconds = min(measure_build_seconds(lambda X: tx.ops.max_pool(X, (3, 3), 2, 1)) for _ in range(5))
    print(f"the same, later: {later_build_seconds * 1e3:.0f} ms")
    if arguments.halide_python:
        halide_seconds = float(subprocess.check_output([arguments.halide_python, "-m", "benchmarks.systems.pipelines"]))
        print(f"the same in Halide, with a manual schedule: {halide_seconds * 1e3:.0f} ms")
    with tempfile.TemporaryDirectory() as cache_directory:
        cached_build_seconds = measure_first_use_seconds(TEXPR_CACHE_DIR=cache_directory, TEXPR_CACHE_BYTES="")[1]
    print(f"the same, first in a process, from the disk cache: {cached_build_seconds * 1e3:.1f} ms")
    X, jit_function = tx.placeholder((8,)), tx.jit(lambda x, y=1, scale=1: (x + y) * scale)
    namespace = {
        "np": np,
        "jitted": jit_function,
        "kernel": tx.build(X + 1, [X]),
        "x": np.ones(8, "float32"),
        "y": np.ones(8, "float32"),
    }
    for call_expression in (
        "kernel(x, out=y)",
        "kernel(x)",
        "jitted(x)",
        "jitted(x, y)",
        "jitted(x, y, scale=2.5)",
        "np.negative(x)",
    ):
        print(
            f"{call_expression}: {min(timeit.repeat(call_expression, globals=namespace, number=100_000)) * 10:.2f} µs"
        )
    for title, (define_output, problem_sizes) in SCALING_CASES.items():
        build_seconds = [
            measure_build_seconds(
                lambda X, define_output=define_output, problem_size=problem_size: define_output(X, problem_size)
            )
            for problem_size in problem_sizes
        ]
        print(
            f"{title}: "
            + ", ".join(
                f"{problem_size} in {elapsed_seconds:.2f} s"
                for problem_size, elapsed_seconds in zip(problem_sizes, build_seconds)
            )
        )


if __name__ == "__main__":
    main()
