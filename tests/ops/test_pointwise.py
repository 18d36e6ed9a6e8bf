"""Elementwise operators."""

import math

import numpy as np
import pytest

import texpr as tx
from tests.ops.support import compute_gelu
from tests.support import (
    assert_arrays_match,
    check_all_schedules,
    create_float32_array,
    create_placeholders,
    generate_normal,
    inf,
    nan,
    run_all_schedules,
)
from texpr import ops

SAMPLE_VALUES = create_float32_array(
    [-inf, -200, -30, -3, -0.7, -1e-9, -1e-45, 0, 1e-9, 0.4, 0.6, 3, 30, 200, inf, np.nan]
)


@pytest.mark.parametrize(
    ("name", "reference_function"),
    [
        ("sign", np.sign),
        ("log1p", np.log1p),
        ("expm1", np.expm1),
        ("relu", lambda x: np.maximum(x, 0)),
        ("leaky_relu", lambda x: np.maximum(x, x / 100)),
        ("elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("softplus", lambda x: np.logaddexp(x, 0)),
        ("hard_sigmoid", lambda x: np.clip(x / 5 + 0.5, 0, 1)),
        ("hard_swish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ],
)
def test_pointwise_functions_preserve_relative_accuracy(name, reference_function):
    with np.errstate(all="ignore"):
        expected = create_float32_array(reference_function(SAMPLE_VALUES.astype("float64")))
    for actual in run_all_schedules(getattr(ops, name), SAMPLE_VALUES):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-45)


def test_gelu_and_isinf_match_reference():
    x = generate_normal(50) * 2
    check_all_schedules(
        ops.gelu, [x], create_float32_array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()]), 1e-6
    )
    check_all_schedules(
        lambda X: ops.gelu(X, True), [x], x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2, 1e-6
    )
    check_all_schedules(ops.isinf, [SAMPLE_VALUES], np.isinf(SAMPLE_VALUES))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
def test_fmod_and_trunc_divide_round_toward_zero(dtype):
    a, b = np.array([-128, -7, -6, 0, 6, 7, 127]).astype(dtype)[:, None], np.array([-3, 1, 2, 100]).astype(dtype)
    check_all_schedules(ops.fmod, [a, b], np.fmod(a, b))
    check_all_schedules(ops.trunc_divide, [a, b], np.trunc(a / b).astype(dtype))


@pytest.mark.parametrize(("dtype", "max_magnitude"), [("float32", 12.5), ("float64", 37)])
def test_gelu_keeps_relative_accuracy_in_the_negative_tail(dtype, max_magnitude):
    x = np.linspace(-max_magnitude, max_magnitude, 2001, dtype=dtype)
    expected = compute_gelu(x.astype("float64"))
    # The condition number of GELU grows as x**2 for negative `x`, so `tolerance` scales with it.
    tolerance = np.finfo(dtype).eps * (5 + 2 * np.minimum(x, 0) ** 2) * abs(expected)
    for actual in run_all_schedules(ops.gelu, x):
        assert (abs(actual - expected) <= tolerance).all()
    max_finite_value = np.finfo(dtype).max
    check_all_schedules(
        ops.gelu,
        [np.array([-max_finite_value, max_finite_value, inf, nan], dtype)],
        np.array([0, max_finite_value, inf, nan], dtype),
    )


def test_gelu_uses_vector_instructions_on_davinci():
    x = np.linspace(-10, 10, 256, dtype="float32")
    (X,) = create_placeholders(x)
    kernel = tx.build(ops.gelu(X), [X], "davinci")
    np.testing.assert_allclose(kernel(x), compute_gelu(x.astype("float64")), rtol=2e-5)
    assert kernel.profile(x).scalar_accesses == 0


def test_gelu_accepts_pytorch_approximation_names():
    x = create_float32_array([-3, 1])
    for approximation_name, is_approximate in (("none", False), ("tanh", True)):
        assert_arrays_match(
            tx.evaluate(ops.gelu(tx.constant(x), approximation_name)),
            tx.evaluate(ops.gelu(tx.constant(x), is_approximate)),
        )


def test_trunc_divide_of_floats_matches_c():
    a, b = create_float32_array([inf, -inf, 1, -1, -1]), create_float32_array([2, 2, 0.1, 0.1, inf])
    check_all_schedules(ops.trunc_divide, [a, b], np.trunc(a / b))
