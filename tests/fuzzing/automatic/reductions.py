"""Reductions, normalizations, scans and sorts."""

import numpy as np

from tests.fuzzing.automatic.pointwise import require_numeric_dtype
from tests.fuzzing.automatic.values import (
    SUM_ERROR,
    apply_exact_function,
    apply_monotonic_function,
    apply_polynomial,
    create_value,
    get_arithmetic_type,
    is_float,
    require_precondition,
)
from texpr import ops


def choose_reduction_options(program, x):
    rng, axis = program.rng, program.choose_axis(x)
    axes = tuple(sorted({axis, program.choose_axis(x)}))
    return {"axis": rng.choice([axis, axis, axis, axis, axes, None]), "keepdims": rng.random() < 0.4}


def reduce_sum(program, x):
    reduction_options, operator_name = choose_reduction_options(program, x), program.rng.choice(["sum", "mean"])
    require_precondition(operator_name == "sum" or is_float(x.dtype) or not program.profile.is_linear)
    tensor = getattr(ops, operator_name)(x.tensor, **reduction_options)
    return apply_polynomial(
        tensor,
        lambda a: getattr(np, operator_name)(a, **reduction_options),
        x,
        has_integer_coefficients=operator_name == "sum",
    )


def reduce_extremum(program, x):
    reduction_options = choose_reduction_options(program, x)
    operator_name = program.rng.choice(["any", "all"] if x.dtype == "bool" else ["max", "min"])
    return apply_monotonic_function(
        getattr(ops, operator_name)(x.tensor, **reduction_options),
        lambda a: getattr(np, operator_name)(a, **reduction_options),
        x,
    )


def find_extremum_index(program, x):
    axis, operator_name = (
        program.rng.choice([program.choose_axis(x)] * 4 + [None]),
        program.rng.choice(["argmax", "argmin"]),
    )
    return apply_exact_function(
        getattr(ops, operator_name)(x.tensor, axis), lambda a: getattr(np, operator_name)(a, axis), x
    )


def compute_centering_error_bound(x, tensor, axis):
    """Return a bound on the error of `x` minus its mean along `axis`."""
    rounding_error = SUM_ERROR[get_arithmetic_type(tensor.dtype)] * np.abs(x.expected).mean(axis, keepdims=True)
    return rounding_error + (0 if x.is_exact else 2 * x.absolute_error.max(axis, keepdims=True))


def compute_deviation(program, x):
    reduction_options = choose_reduction_options(program, x)
    is_variance = program.rng.random() < 0.5
    tensor, deviation = (
        (ops.var if is_variance else ops.std)(x.tensor, **reduction_options),
        x.expected.std(**reduction_options),
    )
    error_bound = compute_centering_error_bound(x, tensor, reduction_options["axis"]).reshape(deviation.shape)
    error_bound = error_bound + SUM_ERROR[get_arithmetic_type(tensor.dtype)] * deviation
    if is_variance:
        return create_value(tensor, deviation**2, (2 * deviation + error_bound) * error_bound)
    return create_value(tensor, deviation, error_bound)


def normalize_rows(program, x):
    require_precondition(x.ndim and is_float(x.dtype))
    scale, bias = (program.create_input(x.shape[-1:], x.dtype.name, True) for _ in range(2))
    if program.rng.random() < 0.6:
        tensor, offset = ops.layer_norm(x.tensor, scale.tensor, bias.tensor), bias.expected
        centered_values = x.expected - x.expected.mean(-1, keepdims=True)
    else:
        tensor, offset, centered_values = ops.rms_norm(x.tensor, scale.tensor), 0, x.expected
    deviation = np.sqrt((centered_values**2).mean(-1, keepdims=True) + 1e-5)
    error_bound = (
        2 * (1 + np.abs(centered_values) / deviation) * compute_centering_error_bound(x, tensor, -1) / deviation
    )
    return create_value(
        tensor, centered_values / deviation * scale.expected + offset, error_bound * np.abs(scale.expected)
    )


def apply_softmax(program, x):
    require_numeric_dtype(x)
    axis, operator_name = program.choose_axis(x), program.rng.choice(["softmax", "softmax", "log_softmax", "logsumexp"])
    tensor = getattr(ops, operator_name)(x.tensor, axis)
    max_values = x.expected.max(axis, keepdims=True)
    log_sum = np.log(np.exp(x.expected - max_values).sum(axis, keepdims=True))
    arithmetic_type = get_arithmetic_type(tensor.dtype)
    error_bound = SUM_ERROR[arithmetic_type] + (0 if x.is_exact else 2 * x.absolute_error.max(axis, keepdims=True))
    if operator_name == "logsumexp":
        return create_value(tensor, (max_values + log_sum).squeeze(axis), (error_bound + 0 * log_sum).squeeze(axis))
    log_probabilities = x.expected - max_values - log_sum
    error_bound = error_bound + 4 * np.finfo(arithmetic_type).eps * np.abs(log_probabilities)
    if operator_name == "log_softmax":
        return create_value(tensor, log_probabilities, error_bound)
    return create_value(tensor, np.exp(log_probabilities), np.exp(log_probabilities) * np.expm1(error_bound) + 1e-37)


def compute_cumulative_sum(program, x):
    axis = program.choose_axis(x)
    return apply_polynomial(ops.cumsum(x.tensor, axis), lambda a: np.cumsum(a, axis), x)


def compute_stable_order(array, axis, is_descending):
    sort_keys = np.nan_to_num(array, nan=np.inf)
    return np.argsort(-sort_keys if is_descending else sort_keys, axis, kind="stable")


def sort_axis(program, x):
    """Return the values or the indices of a full sort or a top-k."""
    rng, axis = program.rng, program.choose_axis(x)
    is_descending, selected_count = rng.random() < 0.5, x.shape[axis]
    if rng.random() < 0.5:
        selected_count = min(rng.choice([1, 3, 5, 10, 50]), selected_count)
        values, indices = ops.topk(x.tensor, selected_count, axis, largest=is_descending)
    else:
        values, indices = ops.sort(x.tensor, axis, is_descending), ops.argsort(x.tensor, axis, is_descending)

    def find_indices(array):
        return compute_stable_order(array, axis, is_descending).take(range(selected_count), axis)

    if x.is_exact and rng.random() < 0.5:
        return apply_exact_function(indices, find_indices, x)
    return apply_monotonic_function(values, lambda a: np.take_along_axis(a, find_indices(a), axis), x)


def find_median(program, x):
    require_numeric_dtype(x)
    axis = program.choose_axis(x)
    tensor = ops.median(x.tensor, axis)
    return apply_monotonic_function(tensor, lambda a: np.median(a, axis), x, ulps=1)
