"""Report modeled cycles and global-memory traffic on PIM, not wall-clock time. Run `python -m benchmarks.pim`."""

from functools import partial

import numpy as np

import texpr as tx
from texpr import ops
from texpr.codegen.pim.machine import GLOBAL_BYTES_PER_CYCLE

CORE_COUNTS = 1, 2, 4, 8, 16, 64


def create_random_array(shape, dtype):
    rng = np.random.default_rng(0)
    return rng.integers(-128, 128, shape, dtype) if dtype == "int8" else rng.standard_normal(shape, dtype)


def create_weights(shape, input_tensor):
    return tx.constant(create_random_array(shape, input_tensor.dtype.name))


def create_pool_definition(pool_operator, stride, channels_last):
    return partial(pool_operator, kernel_shape=(3, 3), strides=stride, pads=1, channels_last=channels_last)


def define_network(x):
    features = tx.maximum(ops.conv(x, create_weights((32, 16, 3, 3), x), create_weights(32, x), pads=1), 0)
    return ops.reshape(ops.max_pool(features, (2, 2), 2), (1, -1)) @ create_weights((32 * 8 * 8, 10), x)


WORKLOADS = [
    ("max pool, stride 2, channels last", create_pool_definition(ops.max_pool, 2, True), (1, 56, 56, 64), "float32"),
    ("max pool, stride 2, channels first", create_pool_definition(ops.max_pool, 2, False), (1, 64, 56, 56), "float32"),
    (
        "average pool, stride 1, channels last",
        create_pool_definition(ops.avg_pool, 1, True),
        (1, 28, 20, 160),
        "float32",
    ),
    ("max pool, stride 2, channels last", create_pool_definition(ops.max_pool, 2, True), (1, 56, 56, 64), "int8"),
    ("matmul by 1024x512", lambda x: x @ create_weights((1024, 512), x), (16, 1024), "int8"),
    ("conv, ReLU, pool, matmul", define_network, (1, 16, 16, 16), "float32"),
]


def measure_workload(name, define_output, shape, dtype):
    x, input_tensor = create_random_array(shape, dtype), tx.placeholder(shape, dtype)
    output, columns = define_output(input_tensor), []
    expected = tx.evaluate(output, {input_tensor: x})
    min_traffic_bytes = x.nbytes + expected.nbytes
    for core_count in CORE_COUNTS:
        kernel = tx.build(output, [input_tensor], tx.PIM(core_count))
        np.testing.assert_allclose(kernel(x), expected, atol=2e-5 * np.abs(expected).max() * (dtype != "int8"))
        report = kernel.profile(x)
        traffic_bytes = report.traffic["global reads"] + report.traffic["global writes"]
        columns.append(f"{report.cycles:,} ({traffic_bytes / min_traffic_bytes:.2f})")
    title = f"{name}, {dtype} {'x'.join(map(str, shape))}"
    return f"| {title} | {' | '.join(columns)} | {min_traffic_bytes // GLOBAL_BYTES_PER_CYCLE:,} |"


def main():
    print("Cycles by core count. In parentheses: traffic divided by input plus output bytes.\n")
    print(
        f"| Workload | {' | '.join(map(str, CORE_COUNTS))} | Memory bound |\n" + "|---" * (len(CORE_COUNTS) + 2) + "|"
    )
    for workload in WORKLOADS:
        print(measure_workload(*workload), flush=True)


if __name__ == "__main__":
    main()
