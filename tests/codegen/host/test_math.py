"""Fused multiply-add and float64 powers, against exact or extended-precision arithmetic."""

import itertools

import numpy as np
import pytest

import texpr as tx
from tests.support import RUNNABLE_HOSTS, assert_arrays_match, create_placeholders


@pytest.mark.parametrize("dtype", ["int32", "float16", "float32", "float64"])
def test_fma_broadcasts_and_keeps_dtype(dtype):
    a, b = np.arange(-6, 6).reshape(4, 3).astype(dtype), np.array([2, -3, 5], dtype)
    A, B = inputs = create_placeholders(a, b)
    assert_arrays_match(tx.build(tx.fma(A, B, 7), inputs)(a, b), a * b + 7)
    assert_arrays_match(tx.evaluate(tx.fma(A, B, 7), {A: a, B: b}), a * b + 7)


@pytest.mark.parametrize("target", RUNNABLE_HOSTS)
def test_float64_power_is_accurate_over_its_range(target):
    rng = np.random.default_rng(0)
    bases = np.exp(rng.uniform(-1, 1, 100_000) * rng.choice([1e-12, 1e-3, 1, 700], 100_000))
    exponents = rng.uniform(-700, 700, bases.size) / (np.abs(np.log(bases)) + 1e-16)
    special_values = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 5e-324, 1e308, 2.0**53, np.inf, -np.inf, np.nan]
    a, b = np.concatenate([[bases, exponents], np.array([*itertools.product(special_values, repeat=2)]).T], 1)
    A, B = inputs = create_placeholders(a, b)
    with np.errstate(all="ignore"):
        expected = (a.astype("longdouble") ** b.astype("longdouble")).astype("float64")
    actual = tx.build(A**B, inputs, target)(a, b)
    is_normal = np.isfinite(expected) & (expected != 0)
    np.testing.assert_array_max_ulp(actual[is_normal], expected[is_normal], 2)
    assert_arrays_match(actual[~is_normal], expected[~is_normal])
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
