"""Shared test constants, input generators and assertions."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.guard_pages import copy_with_guard_pages

ROOT = Path(__file__).parent.parent
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOAT_DTYPES = ["float16", ml_dtypes.bfloat16, "float32", "float64"]
DTYPES = ["bool", *INTEGER_DTYPES, *FLOAT_DTYPES]
X86_LEVEL_HOSTS = [tx.Host(cpu=f"x86-64{level}") for level in ("", "-v2", "-v3", "-v4")]
RUNNABLE_HOSTS = [tx.Host(), *(host for host in X86_LEVEL_HOSTS if host.can_run_locally)]
nan, inf = np.nan, np.inf


def select_random_cases(cases):
    """Return all `cases` if the environment variable CI is set, otherwise the first sixth, rounded up."""
    return cases if os.environ.get("CI") else cases[: -(-len(cases) // 6)]


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def generate_array(rng, shape, dtype, special_value_probability=0.0):
    """Return a random array. Integers cover either the range of `dtype` or [-3, 3].

    `special_value_probability` is the probability that a float element is NaN, infinite or a signed zero.
    """
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        dtype_info = np.iinfo(dtype)
        lo, hi = (dtype_info.min, dtype_info.max) if rng.random() < 0.5 else (max(dtype_info.min, -3), 3)
        return rng.integers(lo, hi, shape, dtype, endpoint=True)
    values = np.round(rng.standard_normal(shape) * 8) / 4 if rng.random() < 0.5 else rng.standard_normal(shape)
    return np.where(
        rng.random(shape) < special_value_probability, rng.choice([nan, -nan, inf, -inf, 0.0, -0.0], shape), values
    ).astype(dtype)


def create_placeholders(*arrays):
    return [tx.placeholder(array.shape, array.dtype, f"X{i}") for i, array in enumerate(arrays)]


def run_all_schedules(define_outputs, *arrays, targets=RUNNABLE_HOSTS[:1]):
    """Yield the results of the reference interpreter, the default schedule and each target's automatic schedule."""
    inputs = create_placeholders(*arrays)
    outputs = define_outputs(*inputs)
    yield tx.evaluate(outputs, dict(zip(inputs, arrays)))
    yield tx.build(tx.Schedule(outputs), inputs)(*arrays)
    for target in targets:
        kernel = tx.build(outputs, inputs, target)
        yield kernel(*map(copy_with_guard_pages, arrays))
        yield kernel(*(copy_with_guard_pages(array, at_end=False) for array in arrays))


def assert_arrays_match(actual, expected, tolerance=0):
    if isinstance(expected, tuple):
        assert isinstance(actual, tuple) and len(actual) == len(expected)
        for array_pair in zip(actual, expected):
            assert_arrays_match(*array_pair, tolerance)
        return
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if is_float(actual.dtype):
        np.testing.assert_allclose(actual.astype("float64"), expected.astype("float64"), tolerance, tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def check_all_schedules(define_outputs, arrays, expected, tolerance=0, targets=RUNNABLE_HOSTS[:1]):
    for actual in run_all_schedules(define_outputs, *arrays, targets=targets):
        assert_arrays_match(actual, expected, tolerance)


def create_float32_array(values):
    return np.array(values, "float32")


def generate_normal(*shape):
    """Return float32 samples of the standard normal distribution, seeded by `shape`."""
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("float32")


def assert_raises_with_substrings(error_type, raising_function, *expected_substrings):
    """Assert that `raising_function()` raises a `tx.Error` of `error_type` that contains all `expected_substrings`."""
    with pytest.raises(error_type) as exception_info:
        raising_function()
    assert isinstance(exception_info.value, tx.Error)
    for substring in expected_substrings:
        assert substring in str(exception_info.value)


def defer_compute(compute_element):
    """Return a function that defines the tensor Y of shape (4,) from `compute_element`."""
    return lambda: tx.compute((4,), compute_element, name="Y")
