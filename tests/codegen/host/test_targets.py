"""Tests the generated code for each CPU target, including the workarounds for LLVM bugs."""

import re

import numpy as np
import pytest

import texpr as tx
from tests.guard_pages import copy_with_guard_pages
from tests.support import RUNNABLE_HOSTS, X86_LEVEL_HOSTS, assert_arrays_match, create_float32_array, generate_array
from texpr import ops

ARM_TARGET = tx.Host(triple="aarch64-unknown-linux-gnu")
REGISTER_PATTERNS = dict(zip([*X86_LEVEL_HOSTS, ARM_TARGET], ["%xmm", "%xmm", "%ymm", "%zmm", r"v\d+\.4s"]))


@pytest.mark.parametrize("target", REGISTER_PATTERNS)
def test_target_uses_native_vector_registers_and_runs_only_if_supported(target):
    X = tx.placeholder((3, 21, 70))
    float16_sum = (X.astype("float16") + X.astype("bfloat16")).astype("float64").astype("float16")
    outputs = [
        ops.max_pool(X, (3, 3), 2, 1),
        ops.softmax(X),
        *ops.topk(X, 3),
        ops.argsort(X, 1),
        X @ X[0].T,
        float16_sum,
    ]
    kernel, x = tx.build(outputs, [X], target), generate_array(np.random.default_rng(0), X.shape, "float32")
    assembly = kernel.assembly()
    assert re.search(REGISTER_PATTERNS[target], assembly)
    assert not re.search(r"__(trunc|extend|gnu_)", assembly), "the JIT has no compiler-rt"
    if target.can_run_locally:
        assert_arrays_match(kernel(x), tx.evaluate(outputs, {X: x}), 1e-4)
    else:
        with pytest.raises(tx.Error, match="cannot run"):
            kernel(x)


def test_strided_loads_and_tails_are_vectorized():
    X = tx.placeholder((8, 37, 75))
    listing = tx.build(ops.max_pool(X, (3, 3), 2, 1), [X], X86_LEVEL_HOSTS[-1]).listing()
    assert "shufflevector" in listing and "masked.store" in listing
    assert "gather" not in listing and not re.search(r"(load|store) float", listing)


@pytest.mark.parametrize(("shape", "axis"), [((21, 4096), 0), ((4096, 10), 1)])
def test_argmax_avoids_slow_avx2_instructions(shape, axis):
    X = tx.placeholder(shape)
    assembly = tx.build(ops.argmax(X, axis), [X], tx.Host(cpu="x86-64-v3")).assembly()
    assert not re.search(r"maskmov\w* +%ymm\d+, %ymm\d+, .*\(|vperm2f128|vblendvpd", assembly.replace("\t", " "))


@pytest.mark.parametrize("target", RUNNABLE_HOSTS)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64"])
def test_interleaved_stores_are_in_bounds(dtype, target):
    planar_arrays = [
        generate_array(np.random.default_rng(plane_count), (plane_count, 96), dtype) for plane_count in (3, 5, 6)
    ]
    inputs = [tx.placeholder(x.shape, dtype) for x in planar_arrays]
    kernels = [tx.build(X.T, [X], target) for X in inputs]
    for kernel, x in zip(kernels, planar_arrays):
        assert_arrays_match(
            kernel(copy_with_guard_pages(x), out=copy_with_guard_pages(np.zeros(x.T.shape, dtype))), x.T
        )


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
def test_single_lane_narrowing_store_writes_one_element(dtype):
    X = tx.placeholder((17,), "int64")
    schedule = tx.Schedule(tx.compute((17,), lambda i: (X[i] * 3).astype(dtype), name="Y"))
    schedule["Y"].vectorize(schedule["Y"].split("i", 8)[1])
    memory = np.full(30, 99, dtype)
    tx.build(schedule, [X])(np.arange(17), out=memory[:17])
    assert memory.tolist() == [*range(0, 51, 3), *[99] * 13]


@pytest.mark.parametrize("target", RUNNABLE_HOSTS)
def test_strided_load_skips_lanes_masked_by_symbolic_size(target):
    X, k = tx.placeholder((tx.size("m"), 7)), tx.reduce_axis(tx.size("m"), "k")

    def compute_column_max(i):
        return tx.max(X[k, i] * tx.where((i < X.shape[0]) & (k < 2), X[i, 4 * k], 1), k)

    schedule, x = tx.Schedule(tx.compute((7,), compute_column_max, name="Y")), create_float32_array([range(2, 9)])
    schedule["Y"].vectorize(schedule["Y"].split("k", 64)[1])
    for is_guard_at_end in (True, False):
        result = tx.build(schedule, [X], target)(copy_with_guard_pages(x, is_guard_at_end))
        assert result.tolist() == [4, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("target", RUNNABLE_HOSTS)
def test_masked_load_preserves_mask_in_masked_multiply_add(target):
    X, W, k = tx.placeholder((7, 6)), tx.placeholder((4, 6)), tx.reduce_axis(6, "k")
    Y = tx.compute((7,), lambda i: tx.sum(X[i, k] * W[k // 3, 1], k, where=k <= i), name="Y")
    schedule, x, w = tx.Schedule(Y), np.ones(X.shape, "float32"), np.ones(W.shape, "float32")
    schedule["Y"].vectorize("k")
    schedule["Y"].parallel("i")
    result = tx.build(schedule, [X, W], target)(copy_with_guard_pages(x), copy_with_guard_pages(w))
    assert result.tolist() == [1, 2, 3, 4, 5, 6, 6]


def test_clamped_int8_load_from_half_register_row_compiles():
    X, x = tx.placeholder((3, 32), "int8"), np.arange(96, dtype="int8").reshape(3, 32)
    P = X - 1
    schedule = tx.Schedule(
        tx.compute((3, 33), lambda r, i: tx.clip(P[r, tx.minimum(i, 31)] + X[r, 0], -9, 99), name="Y")
    )
    schedule["Y"].vectorize("i")
    tx.build(schedule, [X], X86_LEVEL_HOSTS[-1])
    assert_arrays_match(tx.build(schedule, [X])(x), (np.pad(x - 1, [(0, 0), (0, 1)], "edge") + x[:, :1]).clip(-9, 99))


@pytest.mark.parametrize("extent", [33, 40])
def test_uint8_load_at_clamped_index_compiles(extent):
    X, x = tx.placeholder((extent,), "uint8"), np.arange(extent, dtype="uint8")
    P = X + 1
    schedule = tx.Schedule(tx.compute((extent,), lambda i: tx.minimum(P[tx.minimum(i + 1, extent - 1)], 35), name="Y"))
    schedule["Y"].vectorize("i")
    tx.build(schedule, [X], X86_LEVEL_HOSTS[-1])
    assert tx.build(schedule, [X])(x).tolist() == [min(i + 2, extent, 35) for i in range(extent)]


def test_sparse_mask_on_wide_vector_compiles():
    X, k = tx.placeholder((20, 8, 4), "float16"), tx.reduce_axis(3, "k")
    Y = tx.compute(X.shape, lambda i, j, c: tx.max(X[i, j, c + k - 2], k, where=c + k >= 2), name="Y")
    schedule = tx.Schedule(Y)
    schedule[Y].split("k", 2)
    schedule[Y].reorder("i", "c", "j")
    schedule[Y].vectorize(schedule[Y].fuse("i", "c"))
    tx.build(schedule, [X], X86_LEVEL_HOSTS[-1])
    x = np.arange(640, dtype="float16").reshape(X.shape)
    assert_arrays_match(tx.build(schedule, [X])(x), x)


def test_out_of_order_stores_to_stack_buffer_compile():
    """Check the workaround for an abort in LLVM 22's SROA pass on AArch64."""
    X, W = tx.placeholder((2, 30), "uint8"), tx.placeholder((10, 7), "uint8")
    smallest_values = ops.topk(X, 10, largest=False)[0]
    schedule = tx.auto_schedule([smallest_values @ W, smallest_values], ARM_TARGET)
    assert re.search(r"v\d+\.\d+b", tx.build(schedule, [X, W], ARM_TARGET).assembly())
    x, w = (np.random.default_rng(0).integers(256, size=tensor.shape, dtype="uint8") for tensor in (X, W))
    expected = np.sort(x)[:, :10]
    assert_arrays_match(tx.build(schedule, [X, W])(x, w), (expected.astype("int32") @ w, expected))
