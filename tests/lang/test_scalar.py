"""Tests of errors in scalar expressions."""

import math

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings, defer_compute

X = tx.placeholder((4, 8), name="X")
N = tx.placeholder((4,), "uint8", name="N")
x = np.zeros((4, 8), "float32")


@pytest.mark.parametrize(
    ("define_tensor", "expected_substrings"),
    [
        (defer_compute(lambda i: x[i, 0]), ["tx.constant"]),
        (defer_compute(lambda i: np.exp(X[i, 0])), ["np.exp", "tx.exp"]),
        (lambda: np.sum(X), ["X", "tx.ops.sum"]),
        (lambda: np.mean(X, axis=0), ["np.mean does not support", "tx.ops"]),
        (defer_compute(lambda i: X[i, 0] if X[i, 1] > 0 else 0), ["X[i, 1]", "tx.where"]),
        (defer_compute(lambda i: i > 0 and i < 3), ["no truth value", "&"]),
        (defer_compute(lambda i: max(X[i, 0], 0)), ["tx.maximum"]),
        (defer_compute(lambda i: math.exp(X[i, 0])), ["X[i, 0]", "tx.exp"]),
        (defer_compute(lambda i: N[i] + 300), ["300 does not fit in uint8", "astype"]),
        (defer_compute(lambda i: N[i] + tx.where(i > 0, 1, -1)), ["-1 does not fit in uint8"]),
        (defer_compute(lambda i: X[i, 0] * 1e300), ["does not fit in float32"]),
        (defer_compute(lambda i: X[i, 0] > 0 & X[i, 1]), ["parentheses"]),
    ],
)
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)
