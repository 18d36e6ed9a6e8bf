"""Automatic schedules compile and produce correct results for programs of realistic size."""

import numpy as np
import pytest

import texpr as tx
from tests.fuzzing.automatic.case import check_case, use_core_count
from tests.fuzzing.automatic.contractions import extract_windows
from tests.fuzzing.automatic.values import Value, assert_within_error_bound
from tests.guard_pages import copy_with_guard_pages
from tests.support import RUNNABLE_HOSTS, assert_arrays_match, check_all_schedules, select_random_cases
from texpr import ops


def generate_integer_arrays(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 4, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("first_seed", select_random_cases(range(0, 300, 25)))
def test_random_programs_match_numpy_on_host(first_seed):
    assert not any(check_case(seed).rejection_reason for seed in range(first_seed, first_seed + 25))


@pytest.mark.parametrize("first_seed", select_random_cases(range(0, 30, 5)))
@pytest.mark.parametrize("target_name", ["davinci", "pim"])
def test_random_programs_match_numpy_on_accelerator(target_name, first_seed):
    assert sum(not check_case(seed, target_name).rejection_reason for seed in range(first_seed, first_seed + 5)) >= 4


@pytest.mark.parametrize("actual_value", [1.002, np.nan, np.inf])
def test_fuzzer_rejects_value_outside_error_bound(actual_value):
    value = Value(tx.placeholder((2,)), np.ones(2), np.full(2, 0.001))
    with pytest.raises(AssertionError, match="1 of 2 elements"):
        assert_within_error_bound(np.float32([1, actual_value]), value)


@pytest.mark.parametrize("core_count", [2, 4, 16])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bik,bkj->bij", [(3, 197, 64), (3, 64, 256)]),
        ("bik,bkj->bij", [(3, 1000, 64), (3, 64, 2)]),
        ("bik,bjk->bij", [(3, 768, 4), (3, 49, 4)]),
    ],
)
def test_operand_is_packed_inside_fused_parallel_loop(subscripts, shapes, core_count):
    arrays, inputs = generate_integer_arrays(*shapes), [tx.placeholder(shape) for shape in shapes]
    with use_core_count(core_count):
        kernel = tx.build(ops.einsum(subscripts, *inputs), inputs, tx.Host())
    assert_arrays_match(kernel(*arrays), np.einsum(subscripts, *arrays))


def test_batched_convolution_with_one_output_column():
    x, w = generate_integer_arrays((7, 16, 49, 5), (3, 16, 5, 5))
    windows = extract_windows(x, (2, 3), (5, 5), stride=1, padding=0, dilation=1)
    check_all_schedules(ops.conv, [x, w], np.einsum("bchwij,fcij->bfhw", windows, w), targets=RUNNABLE_HOSTS)


def test_batched_matmul_with_symbolic_extents():
    n = tx.size("n")
    A, B = tx.placeholder((3, n, 30)), tx.placeholder((3, 30, n))
    kernel = tx.build(A @ B, [A, B])
    for extent in (0, 1, 7, 49, 197):
        a, b = generate_integer_arrays((3, extent, 30), (3, 30, extent))
        assert_arrays_match(kernel(a, b), a @ b)


def test_fusion_accepts_clamp_without_loop_variables():
    def define_program(x, indices):
        return ops.pad(ops.softmax(x), [(0, 0), (0, 1)], "reflect")[:, indices].mean(1)

    (x,) = generate_integer_arrays((4, 4))
    check_all_schedules(define_program, [x, np.int64([4])], (np.exp(x) / np.exp(x).sum(1, keepdims=True))[:, 2], 1e-6)


def test_gather_of_bytes_is_not_unrolled_twice():
    (x,), indices = (
        generate_integer_arrays((197, 16), dtype="uint8"),
        np.random.default_rng(0).integers(16, size=(100, 16)),
    )
    X, Indices = tx.placeholder(x.shape, x.dtype), tx.placeholder(indices.shape, indices.dtype)
    kernel = tx.build(ops.take(X, Indices, 1).mean(2), [X, Indices])
    assert kernel.listing().count("call <32 x i8> @llvm.masked.gather") <= 64
    assert_arrays_match(kernel(x, indices), x.take(indices, 1).mean(2).astype("float32"))


@pytest.mark.parametrize("target", RUNNABLE_HOSTS, ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_partial_vector_load_stays_inside_buffer(target, dtype):
    n = tx.size("n")
    X = tx.placeholder((3, n), dtype)
    output = tx.compute((3, n), lambda i, j: tx.where(j > 1, X[i, j - 2], 0) + X[i, n - 1 - j])
    kernel = tx.build(output, [X], target)
    for extent in (1, 2, 5, 31, 33, 130):
        (x,) = generate_integer_arrays((3, extent), dtype=dtype)
        expected = np.pad(x, [(0, 0), (2, 0)])[:, :extent] + x[:, ::-1]
        for at_end in (False, True):
            assert_arrays_match(kernel(copy_with_guard_pages(x, at_end)), expected)


def test_davinci_transpose_of_partial_tile_reads_initialized_memory():
    (x,) = generate_integer_arrays((5, 56, 16), dtype="int8")
    X = tx.placeholder(x.shape, x.dtype)
    kernel = tx.build(ops.softmax(tx.exp(ops.logsumexp(X, 2)), 0), [X], tx.DaVinci(8))
    exponential_sums = np.exp(x.astype("float64")).sum(2)
    weights = np.exp(exponential_sums - exponential_sums.max(0))
    assert_arrays_match(kernel(x), (weights / weights.sum(0)).astype("float32"), 1e-4)


@pytest.mark.parametrize("shape", [(26_222, 8), (30_001, 41), (3, 5000, 100)])
@pytest.mark.parametrize("name", ["argmax", "argmin", "max", "sum"])
def test_column_reduction_in_row_blocks(shape, name):
    x = np.random.default_rng(0).integers(-500, 500, shape).astype("float32")
    x[..., -1, 3] = x[..., 2000, 5] = x[..., 4000, 5] = np.nan
    X = tx.placeholder(x.shape)
    np.testing.assert_array_equal(tx.build(getattr(X, name)(-2), [X])(x), getattr(x, name)(-2))
