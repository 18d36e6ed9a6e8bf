"""Softmax, layer normalization and RMS normalization."""

import math

import numpy as np
import pytest

from tests.support import check_all_schedules, create_float32_array, generate_normal, inf, run_all_schedules
from texpr import ops


@pytest.mark.parametrize("shape", [(70, 5), (3, 300), (2, 20_000), (4, 33, 18)])
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_log_softmax_and_logsumexp_match_numpy(shape, axis):
    x = generate_normal(*shape) * 30
    maximum = x.max(axis, keepdims=True).astype("float64")
    log_sum = maximum + np.log(np.exp(x - maximum).sum(axis, keepdims=True))
    for op, expected in (
        (ops.softmax, np.exp(x - log_sum)),
        (ops.log_softmax, x - log_sum),
        (ops.logsumexp, log_sum.squeeze(axis)),
    ):
        check_all_schedules(lambda X, op=op: op(X, axis), [x], create_float32_array(expected), 1e-5)


@pytest.mark.parametrize("normalized_shape", [(37,), (3, 37)])
def test_layer_norm_and_rms_norm_match_numpy(normalized_shape):
    x, scale, bias, axes = (
        generate_normal(20, 3, 37),
        generate_normal(*normalized_shape),
        generate_normal(*normalized_shape)[::-1],
        tuple(range(-len(normalized_shape), 0)),
    )
    standardized_input = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    check_all_schedules(ops.layer_norm, [x, scale, bias], standardized_input * scale + bias, 1e-5)
    check_all_schedules(ops.rms_norm, [x, scale], x / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-5) * scale, 1e-5)


def test_log_softmax_is_accurate_for_probability_near_one():
    for actual in run_all_schedules(ops.log_softmax, create_float32_array([[0, -30, -30], [2, 2, -inf]])):
        np.testing.assert_allclose(actual[:, 0], [-2 * math.exp(-30), -math.log(2)], rtol=1e-6)


def test_layer_norm_avoids_catastrophic_cancellation():
    check_all_schedules(
        lambda X: ops.layer_norm(X, create_float32_array([1] * 4), create_float32_array([0] * 4)),
        [create_float32_array([80000, 80001, 80002, 80003])],
        create_float32_array([-1.3416, -0.4472, 0.4472, 1.3416]),
        1e-4,
    )


@pytest.mark.parametrize("element_count", [3, 100, 40_000])
def test_softmax_maps_negative_infinity_to_zero(element_count):
    check_all_schedules(
        ops.softmax,
        [create_float32_array([-inf] * element_count + [0])],
        create_float32_array([0] * element_count + [1]),
    )
