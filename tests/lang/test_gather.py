"""Tests of advanced indexing with integer arrays."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings, check_all_schedules, generate_normal

X = tx.placeholder((4, 8), name="X")
N = tx.placeholder((4,), "uint8", name="N")


@pytest.mark.parametrize(
    "apply_subscript",
    [
        lambda x, i: x[i],
        lambda x, i: x[..., i],
        lambda x, i: x[1:, i, ::-2],
        lambda x, i: x[:, i, np.arange(3)],
        lambda x, i: x[i, :, [0, -1, 2]],
        lambda x, i: x[-1, :, i],
        lambda x, i: x[:, i, ..., 1],
        lambda x, i: x[None, :, i, None],
    ],
)
def test_advanced_indexing_matches_numpy(apply_subscript):
    arrays = [generate_normal(4, 5, 6), np.array([[0, -4, 3], [2, 2, -1]], "int32")]
    check_all_schedules(apply_subscript, arrays, apply_subscript(*arrays))


@pytest.mark.parametrize("index", [4, -5])
def test_index_array_is_checked_at_run_time(index):
    with pytest.raises(tx.BoundsError, match=f"index {index}"):
        tx.jit(lambda x, i: x[i])(generate_normal(4, 5), np.array([0, index]))


@pytest.mark.parametrize(
    ("define_tensor", "expected_substrings"),
    [
        (lambda: X[X > 0], ["indexed by a mask", "tx.where"]),
        (lambda: X[X[0]], ["X is indexed by", "astype"]),
        (lambda: X[N, [0, 1]], ["cannot broadcast N (4,)"]),
        (lambda: X[[[1, 2], [3]]], ["not an array"]),
    ],
)
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)
