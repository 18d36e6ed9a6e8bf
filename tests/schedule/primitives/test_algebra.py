"""Factored, mirrored and cache-blocked contractions, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, create_placeholders
from texpr import ops


def create_integers(*shape, dtype="float32"):
    """Return small integers, whose sums of products are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


def run_automatic_schedule(define_output, *arrays):
    inputs = create_placeholders(*arrays)
    schedule = tx.auto_schedule(define_output(*inputs))
    return tx.build(schedule, inputs)(*arrays), schedule.script()


@pytest.mark.parametrize("subscripts", ["ij,jk,kl->il", "ij,jk,k->i", "ij,jk,kl,li->", "bi,ijk,bj->bk"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_einsum_is_factored(subscripts, dtype):
    extents = dict(zip("ijklb", (41, 33, 50, 27, 60)))
    terms = subscripts.split("->")[0].split(",")
    arrays = [create_integers(*map(extents.get, labels), dtype=dtype) for labels in terms]
    result, script = run_automatic_schedule(lambda *inputs: ops.einsum(subscripts, *inputs), *arrays)
    assert_arrays_match(result, np.einsum(subscripts, *arrays))
    assert ".factor(" in script or subscripts.startswith("b")


def test_factored_sum_keeps_nonfinite_results_of_the_defined_order():
    a, b, c = (create_integers(30, 30 + i)[:, :30].copy() for i in range(3))
    a[0, 0], a[1, 1], c[2, 2] = np.inf, np.nan, -np.inf
    a[3], b[:, 4], c[4] = 2.0**63, 2.0**63, 2.0**-100  # The partial sum overflows, but no term does.
    j, k = tx.reduce_axis(30, "j"), tx.reduce_axis(30, "k")
    A, B, C = inputs = create_placeholders(a, b, c)
    s = tx.Schedule(tx.compute((30, 30), lambda i, m: tx.sum(A[i, j] * B[j, k] * C[k, m], [j, k]), "product"))
    s["product"].factor("j")
    with np.errstate(all="ignore"):
        expected = (a[:, :, None, None] * b[:, :, None] * c).sum((1, 2), "float64").astype("float32")
    assert np.isfinite(expected[3]).any()
    np.testing.assert_allclose(tx.build(s, inputs)(a, b, c), expected, 1e-5, 1e-3)


def test_factor_and_mirror_name_what_they_require():
    A, B = tx.placeholder((8, 8)), tx.placeholder((8, 8))
    s = tx.Schedule([ops.matmul(A, B, name="product"), ops.max(A, 1, name="maxima")])
    with pytest.raises(tx.ScheduleError, match="sum of products"):
        s["maxima"].factor("k")
    with pytest.raises(tx.ScheduleError, match="not yet summed are: k"):
        s["product"].factor("i0")
    with pytest.raises(tx.ScheduleError, match="exchanged"):
        s["product"].mirror("i0", "i1")


@pytest.mark.parametrize("shape", [(130, 131), (9001, 100), (700, 300)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_symmetric_product_is_mirrored(shape, dtype):
    x = create_integers(*shape, dtype=dtype)
    result, script = run_automatic_schedule(lambda X: X.T @ X * 2, x)
    assert_arrays_match(result, x.T @ x * 2)
    assert ".mirror(" in script


@pytest.mark.parametrize(
    ("row_count", "term_count", "column_count", "dtype"),
    [
        (7, 1030, 601, "float32"),
        (401, 11_003, 530, "float32"),
        (801, 300, 150, "float16"),
        (90, 100, 700, ml_dtypes.bfloat16),
        (420, 5000, 430, "float64"),
        (5, 700, 400, "int32"),
    ],
)
def test_blocked_product_with_epilogue(row_count, term_count, column_count, dtype):
    a, b = create_integers(row_count, term_count, dtype=dtype), create_integers(term_count, column_count, dtype=dtype)
    expected = np.maximum(a.astype("float64") @ b.astype("float64"), 0).astype(dtype)
    assert_arrays_match(run_automatic_schedule(lambda A, B: ops.relu(A @ B), a, b)[0], expected)
    assert_arrays_match(run_automatic_schedule(lambda A, B: ops.relu(A.T @ B), a.T.copy(), b)[0], expected)
