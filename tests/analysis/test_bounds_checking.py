"""Out-of-bounds reads are reported at definition time, or at run time if the index depends on data."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings, create_float32_array, defer_compute

X = tx.placeholder((4, 8), name="X")
k = tx.reduce_axis(8, "k")


@pytest.mark.parametrize(
    ("define_tensor", "expected_substrings"),
    [
        (
            defer_compute(lambda i: X[i + 1, 0]),
            ["Y reads X[i + 1, 0]", "i=3", "X[4, 0]", "axis 0", "tx.where(i + 1 < 4"],
        ),
        (defer_compute(lambda i: tx.sum(X[i, k - i], k)), ["i=1, k=0", "X[1, -1]", "axis 1", ">= 0"]),
        (defer_compute(lambda i: tx.where(i > 0, X[(i - 2) // 2, 0], 0)), ["i=1", "X[-1, 0]"]),
        (defer_compute(lambda i: X[tx.minimum(2 * i, 4), 0]), ["i=2", "X[4, 0]"]),
        (defer_compute(lambda i: X[i, -9]), ["X[0, -1]", "axis 1"]),
    ],
)
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)


@pytest.mark.parametrize("invalid_index", [-1, 5, 2**40])
@pytest.mark.parametrize("invalid_element_index", [0, 17, 36])
def test_data_dependent_index_is_checked_at_run_time(invalid_index, invalid_element_index):
    T, Index = tx.placeholder((5,), name="T"), tx.placeholder((37,), "int64", name="Index")
    table, indices = (
        create_float32_array([1, 2, 3, 4, 5]),
        np.where(np.arange(37) == invalid_element_index, invalid_index, 2),
    )
    Y = tx.compute((37,), lambda i: T[Index[i]], name="Y")
    for schedule in (tx.Schedule(Y), tx.auto_schedule(Y)):
        kernel = tx.build(schedule, [T, Index])
        assert_raises_with_substrings(
            IndexError,
            lambda kernel=kernel: kernel(table, indices),
            "Y reads axis 0 of T",
            f"index {invalid_index}",
            "extent is 5",
        )
    assert_raises_with_substrings(tx.BoundsError, lambda: tx.evaluate(Y, {T: table, Index: indices}), "axis 0 of T")
    predicated_gather = tx.compute((37,), lambda i: tx.where(i != invalid_element_index, T[Index[i]], 0))
    assert tx.build(predicated_gather, [T, Index])(table, indices).sum() == 36 * 3
