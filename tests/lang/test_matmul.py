"""Tests of the `@` operator and `ops.matmul`."""

import numpy as np
import pytest

import texpr as tx
from tests.support import (
    RUNNABLE_HOSTS,
    assert_arrays_match,
    assert_raises_with_substrings,
    check_all_schedules,
    generate_normal,
)
from texpr import ops

X = tx.placeholder((4, 8), name="X")


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((7, 40), (40,)),
        ((40,), (3, 40, 9)),
        ((37, 300), (300, 70)),
        ((2, 1, 20, 33), (3, 33, 17)),
        ((130, 20), (20, 3)),
    ],
)
def test_matmul_matches_numpy(shapes):
    a, b = generate_normal(*shapes[0]), generate_normal(*shapes[1])
    check_all_schedules(ops.matmul, [a, b], a @ b, 1e-4, targets=RUNNABLE_HOSTS[:4:3])
    check_all_schedules(lambda A: tx.maximum(A @ b, 0), [a], np.maximum(a @ b, 0), 1e-4)
    a, b = (np.clip(x * 60, -128, 127).astype("int8") for x in (a, b))
    check_all_schedules(ops.matmul, [a, b], a.astype("int32") @ b.astype("int32"))


def test_vector_matrix_product_does_not_vectorize_reduction_axis():
    rng = np.random.default_rng(0)
    w, x = rng.integers(0, 9, 1000).astype("float32"), rng.integers(0, 9, (1000, 200)).astype("float32")
    W, X = tx.placeholder(w.shape), tx.placeholder(x.shape)
    s = tx.auto_schedule(W @ X)
    assert "k.inner in vectorized" not in tx.lower(s)
    assert_arrays_match(tx.build(s, [W, X])(w, x), w @ x)


def test_matmul_is_accurate_for_large_reduction_extent():
    a, b = np.full((7, 40_000), 0.1, "float32"), np.ones((40_000, 20), "float32")
    A, B = tx.placeholder(a.shape), tx.placeholder(b.shape)
    np.testing.assert_allclose(tx.build(A @ B, [A, B])(a, b), 40_000 * float(a[0, 0]), 2e-5)


@pytest.mark.parametrize(("define_tensor", "expected_substrings"), [(lambda: X @ X, ["cannot multiply"])])
def test_definition_error_names_cause(define_tensor, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, define_tensor, *expected_substrings)
