"""Compare modeled DaVinci cycle counts with their lower bounds. Run `python -m benchmarks.davinci`."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import texpr as tx
from texpr import ops
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions import INSTRUCTIONS

CORE_COUNT = 4
FLOAT16, FLOAT32 = "float16", "float32"


@dataclass(frozen=True)
class DaVinciWorkload:
    name: str
    define: Callable
    shapes: list
    operations: list  # tuples of (instruction name, narrowest dtype that gives the defined result, element count)
    fractal_count: int = 0


def list_conversion_operations(widened_count, narrowed_count):
    return [("vconv_f162f32", FLOAT32, widened_count), ("vconv_f322f16", FLOAT32, narrowed_count)]


def iterate_pool_workloads(layout, shape):
    """Yield the max and average pool workloads for `layout` and `shape`.

    The windows are separable, so each element of the row pass and each output costs two operations.
    """
    output_count, options = 56 * 56 * 64, {"channels_last": layout == "last"}
    operation_count = 2 * (2 * output_count) + 2 * output_count
    average_operations = [
        ("vadd", FLOAT32, operation_count),
        ("vdiv", FLOAT32, output_count),
        *list_conversion_operations(4 * output_count, output_count),
    ]
    for name, pool_operator, operations in [
        ("max", ops.max_pool, [("vmax", FLOAT16, operation_count)]),
        ("average", ops.avg_pool, average_operations),
    ]:
        yield DaVinciWorkload(
            f"{name} pool, channels {layout}",
            lambda x, pool_operator=pool_operator: pool_operator(x, (3, 3), 2, 1, **options),
            [shape],
            operations,
        )


MEBI = 2**20
WORKLOADS = [
    DaVinciWorkload(
        "`exp(x) * y + 1`",
        lambda x, y: tx.exp(x) * y + 1,
        [(4 * MEBI,)] * 2,
        [(name, FLOAT16, 4 * MEBI) for name in ("vexp", "vmul", "vadd")],
    ),
    *iterate_pool_workloads("last", (1, 112, 112, 64)),
    DaVinciWorkload(
        "softmax",
        ops.softmax,
        [(1024, 1024)],
        [
            ("vmax", FLOAT16, MEBI),
            *((name, FLOAT32, MEBI) for name in ("vsub", "vexp", "vadd", "vmul")),
            *list_conversion_operations(MEBI, MEBI),
        ],
    ),
    DaVinciWorkload("argmax", lambda x: ops.argmax(x, -1), [(256, 8192)], [("vmax", FLOAT16, 2 * MEBI)]),
    DaVinciWorkload("matmul", ops.matmul, [(1024, 1024)] * 2, [], fractal_count=64**3),
    *iterate_pool_workloads("first", (1, 64, 112, 112)),
]


def compute_cycle_lower_bound(workload, inputs, output, operations):
    vector_cycles = sum(
        INSTRUCTIONS[instruction_name].estimate_cycles_per_repeat(dtype)
        * element_count
        / machine.get_repeat_lane_count(np.dtype(dtype).itemsize)
        for instruction_name, dtype, element_count in operations
    )
    dma_cycles = max(sum(array.nbytes for array in inputs), output.nbytes) / machine.DMA_BYTES_PER_CYCLE
    return max(dma_cycles, vector_cycles, workload.fractal_count * machine.MAD_CYCLES_PER_FRACTAL) / CORE_COUNT


def measure_workload(workload):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape_text, FLOAT32).astype(FLOAT16) for shape_text in workload.shapes]
    inputs = [tx.placeholder(array.shape, FLOAT16) for array in arrays]
    output, start_time = workload.define(*inputs), time.perf_counter()
    kernel = tx.build(output, inputs, tx.DaVinci(CORE_COUNT))
    build_end_time, report, run_end_time = time.perf_counter(), kernel.profile(*arrays), time.perf_counter()
    result, expected = kernel(*arrays), tx.evaluate(output, dict(zip(inputs, arrays)))
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=1e-3)
    float16_operations = [
        (instruction_name, FLOAT16, element_count)
        for instruction_name, _, element_count in workload.operations
        if "conv" not in instruction_name
    ]
    cycle_bound, float16_cycle_bound = (
        compute_cycle_lower_bound(workload, arrays, result, operations)
        for operations in (workload.operations, float16_operations)
    )
    shape_text, instruction_rate = (
        "x".join(map(str, workload.shapes[0])),
        format_instruction_rate(report, run_end_time - build_end_time),
    )
    return (
        f"| {workload.name}, {shape_text} | {report.cycles:,} | {cycle_bound:,.0f} | {report.cycles / cycle_bound:.2f}"
        f" | {report.cycles / float16_cycle_bound:.2f} | {report.scalar_accesses:,}"
        f" | {build_end_time - start_time:.2f} | {run_end_time - build_end_time:.2f} | {instruction_rate} |"
    )


def format_instruction_rate(report, seconds):
    return f"{round(sum(report.instructions.values()) / seconds, -3):,.0f}"


def main():
    column_titles = (
        "Workload",
        "Cycles",
        "Bound",
        "Ratio",
        "All-float16 ratio",
        "Scalar accesses",
        "Build s",
        "Emulate s",
    )
    print(f"| {' | '.join(column_titles)} | Instructions/s |\n" + "|---" * (len(column_titles) + 1) + "|")
    tx.build(tx.abs(X := tx.placeholder((16,), FLOAT16)), [X], "davinci")(np.ones(16, FLOAT16))  # imports are not timed
    for workload in WORKLOADS:
        print(measure_workload(workload), flush=True)


if __name__ == "__main__":
    main()
