"""Tests of tensor definitions and their errors."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings, check_all_schedules, defer_compute, generate_normal

X = tx.placeholder((4, 8), name="X")
N = tx.placeholder((4,), "uint8", name="N")
k = tx.reduce_axis(8, "k")


def test_numpy_left_operand_dispatches_to_tensor():
    x = generate_normal(3, 3)
    check_all_schedules(
        lambda X: (x - X * 2, x < X + 1, np.float32(2) / X, x @ X), [x], (-x, x < x + 1, 2 / x, x @ x), 1e-5
    )


@pytest.mark.parametrize(
    ("define_tensor", "expected_substrings"),
    [
        (lambda: tx.constant([[1, 2], [3]], name="C"), ["data of C"]),
        (lambda: X + [[1, 2], [3]], ["not an array"]),  # noqa: RUF005
        (defer_compute(lambda i: X[i, k]), ["Y uses the axis k", "tx.sum(..., axis=k)"]),
        (defer_compute(lambda i: None), ["fn of Y returned None"]),
        (defer_compute(lambda i, j: 0), ["Y has shape (4,)", "1 indices"]),
        (lambda: X + N, ["X (4, 8) and N (4,)", "axis -1"]),
        (lambda: tx.placeholder((2,), "complex64"), ["complex64", "float32"]),
    ],
)
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)
