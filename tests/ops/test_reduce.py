"""Reduction operators: results and summation accuracy."""

import numpy as np
import pytest

import texpr as tx
from tests.support import (
    RUNNABLE_HOSTS,
    assert_arrays_match,
    assert_raises_with_substrings,
    check_all_schedules,
    create_float32_array,
    generate_normal,
    inf,
)
from texpr import ops

X = tx.placeholder((4, 8), name="X")


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "min", "any", "all", "var", "std"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (0, True), (-1, False), ((0, 2), True)])
def test_reductions_match_numpy(name, axis, keepdims):
    x = generate_normal(5, 3, 37) > 1.9 if name in ("any", "all") else generate_normal(5, 3, 37) / 9 + 1
    check_all_schedules(
        lambda X: getattr(ops, name)(X, axis, keepdims), [x], getattr(np, name)(x, axis, keepdims=keepdims), 1e-5
    )


def test_logsumexp_handles_infinities():
    check_all_schedules(
        lambda X: ops.logsumexp(X, 1),
        [create_float32_array([[-inf, -inf], [inf, 0], [-inf, 0]])],
        create_float32_array([-inf, inf, 0]),
    )


@pytest.mark.parametrize("shape", [(2, 23, 1501), (1, 14, 37, 41), (1, 301, 300)])
def test_reductions_over_large_stride_axis_match_numpy(shape):
    x = np.random.default_rng(0).integers(0, 50, shape).astype("float32")
    x[0, 5, 7] = np.nan
    for name in ("argmax", "min", "sum"):
        check_all_schedules(
            lambda X, name=name: getattr(ops, name)(X, 1), [x], getattr(np, name)(x, 1), targets=RUNNABLE_HOSTS
        )
    check_all_schedules(lambda X: X - X.max(1, keepdims=True), [x], x - x.max(1, keepdims=True), targets=RUNNABLE_HOSTS)


def test_statistics_of_int64_timestamps_match_numpy():
    timestamps = 1_700_000_000 + np.arange(10)
    expected = timestamps.mean(), timestamps.var(), timestamps.std(), np.median(timestamps)
    check_all_schedules(lambda T: (T.mean(), T.var(), T.std(), ops.median(T)), [timestamps], expected, 1e-15)


def test_column_mean_is_accurate_for_fifty_million_rows():
    block = np.random.default_rng(0).uniform(0.4, 0.6, (51_200, 3)).astype("float32")
    X = tx.placeholder((51_200_000, 3))
    assert_arrays_match(
        tx.build(ops.mean(X, 0), [X])(np.tile(block, (1000, 1))), create_float32_array(block.mean(0, "float64")), 1e-5
    )


@pytest.mark.parametrize("element_count", [300, 5_000, 70_000, 3_000_000])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_long_float32_sums_are_accurate(element_count, is_symbolic):
    x = np.full(element_count, 0.1, "float32")
    X = tx.placeholder((tx.size("n") if is_symbolic else element_count,))
    column_sums = ops.sum(X[:, None] * tx.constant(create_float32_array([1] * 20)), 0)
    for result in tx.build([ops.sum(X), ops.cumsum(X, 0)[-1], X @ tx.where(X > 0, 1.0, 0.0), column_sums], [X])(x):
        np.testing.assert_allclose(result, element_count * float(x[0]), 2e-5)


def test_float16_sum_accumulates_in_float32():
    check_all_schedules(ops.mean, [np.ones(100_000, "float16")], np.float16(1))


def test_sums_accept_empty_and_zero_dimensional_tensors():
    check_all_schedules(
        ops.matmul, [np.zeros((4, 0), "float32"), np.zeros((0, 4), "float32")], np.zeros((4, 4), "float32")
    )
    check_all_schedules(ops.sum, [create_float32_array(2.5)], create_float32_array(2.5))


@pytest.mark.parametrize("column_count", [3, 17, 40, 700])
def test_mean_of_non_contiguous_slice_is_accurate(column_count):
    x = np.full((600_000 // column_count, column_count + 5), 0.1, "float32")
    X = tx.placeholder(x.shape)
    np.testing.assert_allclose(tx.build(ops.mean(X[:, :column_count]), [X])(x), float(x[0, 0]), 4e-6)


@pytest.mark.parametrize(
    ("raising_function", "expected_substrings"),
    [
        (lambda: ops.var(X, ddof=None), ["a scalar, got NoneType"]),
        (lambda: ops.max(tx.placeholder((3, 0), name="E"), 1), ["E", "axis 1 is empty"]),
    ],
)
def test_definition_error_names_cause(raising_function, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, raising_function, *expected_substrings)
