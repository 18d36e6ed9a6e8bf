"""Tests of errors in shapes and basic indexing."""

import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings, defer_compute

X = tx.placeholder((4, 8), name="X")


@pytest.mark.parametrize(
    ("define_tensor", "expected_substrings"),
    [
        (lambda: X[-5], ["the index -5 is out of bounds", "axis 0 of X has extent 4"]),
        (defer_compute(lambda i: X[0, i : i + 2]), ["no slice", "tx.reduce_axis"]),
        (lambda: X[:, 8], ["axis 1 of X has extent 8"]),
        (defer_compute(lambda i: X[i]), ["X has shape (4, 8)", "each of its 2 axes"]),
        (defer_compute(lambda i: X[i / 2, 0]), ["axis 0 of X", "//"]),
        (lambda: tx.placeholder((2, -1), name="Z"), ["axis 1 of Z", "-1"]),
        (lambda: tx.placeholder((2.5,), name="Z"), ["axis 0 of Z", "integer"]),
        (lambda: tx.placeholder((1,) * 33), ["limit is 32"]),
        (lambda: tx.placeholder((2**40, 2**40)), ["limit is 2**56"]),
    ],
)
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)
