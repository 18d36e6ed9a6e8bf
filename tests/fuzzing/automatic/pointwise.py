"""Elementwise operators. Each takes the program and an operand, and returns a new value."""

import math
import operator

import numpy as np

import texpr as tx
from tests.fuzzing.automatic.values import (
    FUNCTION_ULPS,
    apply_exact_function,
    apply_monotonic_function,
    apply_polynomial,
    create_value,
    is_float,
    require_precondition,
)
from texpr import ops

compute_erf = np.vectorize(math.erf, otypes=["float64"])
_MONOTONIC_FUNCTIONS = [
    (tx.tanh, np.tanh),
    (tx.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    (tx.exp, np.exp),
    (tx.erf, compute_erf),
    (ops.softplus, lambda x: np.logaddexp(x, 0)),
    (ops.arctan, np.arctan),
]


def require_numeric_dtype(value):
    require_precondition(value.dtype != "bool")


def compute_absolute_value(x):
    return create_value(abs(x.tensor), np.abs(x.expected), x.absolute_error)


def choose_second_operand(program, x):
    """Return an existing value that broadcasts against `x`, or a new operand such as a bias."""
    rng = program.rng
    broadcastable_values = [
        value
        for value in program.values
        if value is not x
        and value.ndim == x.ndim
        and all(a == b or 1 in (a, b) for a, b in zip(value.shape, x.shape))
        and all(str(a) == str(b) or "1" in (str(a), str(b)) for a, b in zip(value.tensor.shape, x.tensor.shape))
        and math.prod(np.broadcast_shapes(value.shape, x.shape)) <= program.profile.max_elements
    ]
    if broadcastable_values and rng.random() < 0.7:
        return rng.choice(broadcastable_values)
    shape = [extent if rng.random() < 0.7 else 1 for extent in x.shape]
    return program.create_operand(shape[rng.randint(0, x.ndim) if rng.random() < 0.4 else 0 :], x)


def add_or_multiply_operands(program, x):
    y, function = choose_second_operand(program, x), program.rng.choice([operator.add, operator.mul])
    return apply_polynomial(function(x.tensor, y.tensor), function, x, y)


def subtract_operands(program, x):
    y = choose_second_operand(program, x)
    require_numeric_dtype(x)
    error_bound = None if x.is_exact and y.is_exact else x.error_bound + y.error_bound
    return create_value(x.tensor - y.tensor, x.expected - y.expected, error_bound)


def apply_scale_and_shift(program, x):
    scale_factor = program.rng.choice(
        [2, 3, 0.5, 0.125] if is_float(x.dtype) or not program.profile.is_linear else [2, 3]
    )
    scaled_value = apply_polynomial(
        x.tensor * scale_factor, lambda a: a * scale_factor, x, has_integer_coefficients=scale_factor > 1
    )
    return apply_polynomial(scaled_value.tensor + 1, lambda a: a + 1, scaled_value)


def divide_operands(program, x):
    magnitude = compute_absolute_value(choose_second_operand(program, x))
    divisor = apply_polynomial(magnitude.tensor + 1, lambda a: a + 1, magnitude)
    require_precondition(not (divisor.expected < 1).any())
    if not is_float(x.dtype) and not is_float(divisor.dtype) and program.rng.random() < 0.6:
        function = program.rng.choice([operator.floordiv, operator.mod])
        return apply_exact_function(function(x.tensor, divisor.tensor), function, x, divisor)
    quotient = x.expected / divisor.expected
    error_bound = 2 * (x.error_bound + np.abs(quotient) * divisor.error_bound) / divisor.expected
    return create_value(x.tensor / divisor.tensor, quotient, error_bound)


def compute_extremum(program, x):
    y = choose_second_operand(program, x)
    function, reference_function = program.rng.choice([(tx.maximum, np.maximum), (tx.minimum, np.minimum)])
    return apply_monotonic_function(function(x.tensor, y.tensor), reference_function, x, y)


def apply_rectifier(program, x):
    require_numeric_dtype(x)
    if program.rng.random() < 0.5:
        return apply_monotonic_function(ops.relu(x.tensor), lambda a: np.maximum(a, 0), x)
    if program.rng.random() < 0.5:
        return compute_absolute_value(x)
    return apply_monotonic_function(tx.clip(x.tensor, 0, 6), lambda a: np.clip(a, 0, 6), x)


def apply_math_function(program, x):
    require_precondition(is_float(x.dtype) or not program.profile.is_linear)
    function, reference_function = program.rng.choice(_MONOTONIC_FUNCTIONS[: 2 if program.profile.is_linear else None])
    return apply_monotonic_function(
        function(x.tensor), reference_function, x, ulps=2 * FUNCTION_ULPS, absolute_ulps=1e-30
    )


def apply_root_or_logarithm(program, x):
    require_precondition(is_float(x.dtype))
    function, reference_function = program.rng.choice(
        [(tx.sqrt, np.sqrt), (ops.log1p, np.log1p), (lambda a: a**0.75, lambda a: a**0.75)]
    )
    magnitude = compute_absolute_value(x)
    return apply_monotonic_function(
        function(magnitude.tensor), lambda a: reference_function(np.maximum(a, 0)), magnitude, ulps=2 * FUNCTION_ULPS
    )


def apply_gelu_or_cosine(program, x):
    """Apply GELU or cosine to `x`. Both are non-monotonic, with a derivative of magnitude less than 1.2."""
    require_precondition(not (np.abs(x.expected) > 1e4).any())
    if program.rng.random() < 0.7:
        tensor, expected = ops.gelu(x.tensor), x.expected * (1 + compute_erf(x.expected / math.sqrt(2))) / 2
    else:
        tensor, expected = tx.cos(x.tensor), np.cos(x.expected)
    epsilon = np.finfo("float64" if tensor.dtype == "float64" else "float32").eps
    return create_value(tensor, expected, 1.2 * x.error_bound + FUNCTION_ULPS * epsilon * (np.abs(x.expected) + 1))


def apply_comparison(program, x):
    y, comparison_operator = (
        choose_second_operand(program, x),
        program.rng.choice([operator.gt, operator.le, operator.eq]),
    )
    mask = apply_exact_function(comparison_operator(x.tensor, y.tensor), comparison_operator, x, y)
    if program.rng.random() < 0.3:
        return mask
    return apply_exact_function(
        tx.where(mask.tensor, x.tensor, 0), lambda condition, a: np.where(condition, a, 0), mask, x
    )


def convert_dtype(program, x):
    dtype = program.rng.choice(program.profile.dtypes)
    tensor = x.tensor.astype(dtype)
    if dtype == "bool":
        return apply_exact_function(tensor, lambda a: a != 0, x)
    if is_float(x.dtype) and not is_float(tensor.dtype):
        dtype_limits = np.iinfo(dtype)
        return apply_exact_function(
            tensor, lambda a: np.clip(np.trunc(np.nan_to_num(a)), dtype_limits.min, dtype_limits.max), x
        )
    return create_value(tensor, x.expected, x.absolute_error)


def apply_bitwise_operator(program, x):
    y = choose_second_operand(program, x)
    require_precondition(x.dtype == y.dtype and not is_float(x.dtype))
    function = program.rng.choice([operator.and_, operator.or_, operator.xor])
    return apply_exact_function(function(x.tensor, y.tensor), lambda a, b: function(a.astype(int), b.astype(int)), x, y)
