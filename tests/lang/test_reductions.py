"""Tests of errors in reduction expressions."""

import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings, defer_compute

X = tx.placeholder((4, 8), name="X")
k = tx.reduce_axis(8, "k")


@pytest.mark.parametrize(
    ("define_tensor", "expected_substrings"),
    [
        (defer_compute(lambda i: tx.max(X[i, 0], 0)), ["tx.maximum"]),
        (defer_compute(lambda i: tx.sum(X[i, 0], i)), ["tx.reduce_axis"]),
        (defer_compute(lambda i: tx.sum(X, k)), ["X is a tensor with ndim=2", "tx.ops.sum"]),
    ],
)
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)
