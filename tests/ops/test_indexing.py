"""Gather and scatter operators."""

import numpy as np
import pytest

import texpr as tx
from tests.support import check_all_schedules, generate_normal
from texpr import ops


@pytest.mark.parametrize("axis", [0, 1])
def test_scatter_applies_updates_in_order(axis):
    x, updates = generate_normal(9, 21), generate_normal(7, 19)
    indices = np.random.default_rng(0).integers(-4, 4, updates.shape)
    expected_scatter, expected_scatter_add = x.copy(), x.copy()
    for i, j in np.ndindex(updates.shape):
        index = (indices[i, j], j) if axis == 0 else (i, indices[i, j])
        expected_scatter[index] = updates[i, j]
        expected_scatter_add[index] += updates[i, j]
    check_all_schedules(
        lambda *xs: (ops.scatter(*xs, axis), ops.scatter_add(*xs, axis)),
        [x, indices, updates],
        (expected_scatter, expected_scatter_add),
        1e-6,
    )


@pytest.mark.parametrize("invalid_index", [4, -5])
def test_take_and_scatter_check_index_bounds(invalid_index):
    X, Index = tx.placeholder((4,)), tx.placeholder((3,), "int32")
    for Y in (ops.take(X, Index), ops.scatter(X, Index, X[:3]), ops.sort(ops.take(X, Index))):
        with pytest.raises(tx.BoundsError, match=f"index {invalid_index}"):
            tx.build(Y, [X, Index])(generate_normal(4), np.array([0, invalid_index, 1], "int32"))


def test_dropout_applies_packed_bit_mask():
    x, keep_mask = generate_normal(5, 23), generate_normal(23, 5).T > 0
    check_all_schedules(ops.dropout, [x, np.packbits(keep_mask, bitorder="little")], np.where(keep_mask, x, 0))


def test_bincount_matches_numpy_and_checks_bounds():
    rng = np.random.default_rng(0)
    bin_indices, weights = rng.integers(0, 9, (7, 30), "int8"), rng.integers(-4, 4, (7, 30)).astype("float32")
    check_all_schedules(lambda B: ops.bincount(B, 11), [bin_indices], np.bincount(bin_indices.ravel(), minlength=11))
    expected = np.bincount(bin_indices.ravel(), weights.ravel()).astype("float32")
    check_all_schedules(lambda B, W: ops.bincount(B, 9, W), [bin_indices, weights], expected)
    B = tx.placeholder((2,), "int8")
    for invalid_index in (-1, 9):
        with pytest.raises(tx.BoundsError, match=str(invalid_index)):
            tx.build(ops.bincount(B, 9), [B])(np.array([0, invalid_index], "int8"))
