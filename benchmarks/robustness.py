"""Measure how run time depends on input data, on the form of a definition, and on symbolic sizes.

Run `python -m benchmarks.robustness`.
"""

from functools import partial

import numpy as np

import texpr as tx
from benchmarks.runner import measure_median_microseconds
from benchmarks.systems.definitions import define_workload
from benchmarks.workloads import STANDARD_WORKLOADS
from texpr import ops


def measure_kernel_microseconds(outputs, inputs, *arrays):
    call = partial(tx.build(outputs, inputs), *arrays)
    return min(measure_median_microseconds(call) for _ in range(2))


def iterate_edge_case_inputs(x):
    sorted_x = np.sort(x, -1)
    yield from {"sorted": sorted_x, "reversed": sorted_x[..., ::-1].copy(), "constant": np.ones_like(x)}.items()
    if x.dtype.kind == "f":
        yield "10% NaN", np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)


def define_handwritten_pool(X):
    kh, kw = tx.reduce_axis(3), tx.reduce_axis(3)

    def compute_window_max(n, c, h, w):
        y, x = 2 * h + kh - 1, 2 * w + kw - 1
        return tx.max(X[n, c, y, x], axis=[kh, kw], where=(y >= 0) & (x >= 0))

    return tx.compute((*X.shape[:2], X.shape[2] // 2, X.shape[3] // 2), compute_window_max)


def define_handwritten_softmax(X):
    k = tx.reduce_axis(X.shape[1])
    exponentials = tx.compute(X.shape, lambda i, j: tx.exp(X[i, j] - tx.max(X[i, k], k)))
    return tx.compute(X.shape, lambda i, j: exponentials[i, j] * (1 / tx.sum(exponentials[i, k], k)))


EQUIVALENT_DEFINITIONS = {
    "max pool": ((1, 32, 224, 224), lambda X: ops.max_pool(X, (3, 3), 2, 1), define_handwritten_pool),
    "softmax": ((1024, 1000), ops.softmax, define_handwritten_softmax),
}


def main():
    print("Worst time on edge-case data, divided by the time on random data:")
    for workload in (workload for workload in STANDARD_WORKLOADS if workload.family in ("pool", "order")):
        (x,) = workload.create_arrays()
        kernel = tx.build(*define_workload(workload, [x]))
        times = {
            name: measure_median_microseconds(partial(kernel, input_array))
            for name, input_array in iterate_edge_case_inputs(x)
        }
        slowest_case = max(times, key=times.get)
        print(
            f"  {workload.name}:"
            f" {times[slowest_case] / measure_median_microseconds(partial(kernel, x)):.2f} ({slowest_case})"
        )
    print("Time relative to the fixed-size tx.ops form:")
    for name, (shape, define_with_ops, define_with_compute) in EQUIVALENT_DEFINITIONS.items():
        x = np.random.default_rng(0).standard_normal(shape, "float32")
        static_input, symbolic_input = (
            tx.placeholder(shape),
            tx.placeholder([tx.size(f"n{dim}") for dim in range(x.ndim)]),
        )
        baseline_time, handwritten_time, symbolic_time = (
            measure_kernel_microseconds(define_output(X), [X], x)
            for define_output, X in (
                (define_with_ops, static_input),
                (define_with_compute, static_input),
                (define_with_ops, symbolic_input),
            )
        )
        print(
            f"  {name} of {shape}: written with tx.compute {handwritten_time / baseline_time:.2f},"
            f" symbolic sizes {symbolic_time / baseline_time:.2f}"
        )


if __name__ == "__main__":
    main()
