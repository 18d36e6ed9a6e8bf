"""Tensors paired with NumPy's float64 result and a running bound on the rounding error of a correct kernel."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import texpr as tx

MAX_MAGNITUDE = 2.0**40
"""Integers up to `MAX_MAGNITUDE` are exact in float64, with enough significand bits for one more sum or product."""
SUM_ERROR = {"float32": 2e-5, "float64": 1e-12}
"""The documented error of a sum, relative to the sum of the magnitudes of its terms."""
FUNCTION_ULPS = 4
_MAX_RELATIVE_ERROR = 0.05


class InapplicableError(Exception):
    """The selected operator is not applicable to its operand, so the generator selects another."""


def require_precondition(condition):
    if not condition:
        raise InapplicableError


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def get_arithmetic_type(dtype):
    return "float64" if dtype == "float64" else "float32"


@dataclass(eq=False)
class Value:
    tensor: tx.Tensor
    expected: np.ndarray  # The dtype of `expected` is float64 for every tensor dtype.
    absolute_error: np.ndarray | None = None
    """The error bound of each element, or None if the result must be exact."""

    @property
    def shape(self):
        return self.expected.shape

    @property
    def ndim(self):
        return self.expected.ndim

    @property
    def dtype(self):
        return self.tensor.dtype

    @property
    def is_exact(self):
        return self.absolute_error is None

    @property
    def error_bound(self):
        return 0.0 if self.is_exact else self.absolute_error

    @property
    def is_integral(self):
        return self.is_exact and not (self.expected % 1 > 0).any()


def compute_max_magnitude(array):
    return np.fmax.reduce(np.abs(array), axis=None, initial=0)


def create_value(tensor, expected, error_bound=None):
    """Return a `Value` for `expected` rounded to `tensor.dtype`. `error_bound` applies before that rounding."""
    dtype, expected = tensor.dtype, np.asarray(expected, "float64")
    max_magnitude = compute_max_magnitude(expected)
    require_precondition(max_magnitude < (30_000 if dtype == "float16" else MAX_MAGNITUDE))
    if not is_float(dtype):
        require_precondition(error_bound is None and not np.isnan(expected).any())
        wrapped_values = np.asarray(expected.astype("int64").astype(dtype), "float64")
        require_precondition(compute_max_magnitude(wrapped_values) < MAX_MAGNITUDE)
        return Value(tensor, wrapped_values)
    if error_bound is None and np.array_equal(expected.astype(get_arithmetic_type(dtype)), expected, equal_nan=True):
        return Value(tensor, np.asarray(expected.astype(dtype), "float64"))
    dtype_limits, error_bound = ml_dtypes.finfo(dtype), 0.0 if error_bound is None else error_bound
    error_bound = (
        error_bound
        + float(dtype_limits.eps) * (np.abs(expected) + error_bound)
        + float(dtype_limits.smallest_normal * dtype_limits.eps)
    )
    # A relative error bound above `_MAX_RELATIVE_ERROR` would accept an incorrect result.
    require_precondition(compute_max_magnitude(error_bound) <= _MAX_RELATIVE_ERROR * max(max_magnitude, 1e-3))
    return Value(tensor, expected, np.nan_to_num(error_bound))


def apply_exact_function(tensor, function, *operands):
    """Create the value of a discontinuous `function`, such as a comparison or an argmax."""
    require_precondition(all(operand.is_exact for operand in operands))
    return create_value(tensor, function(*(operand.expected for operand in operands)))


def apply_monotonic_function(tensor, function, *operands, ulps=0, absolute_ulps=0):
    """Create the value of a `function` that is non-decreasing in every element, such as a maximum or a sort."""
    expected, error_bound = function(*(operand.expected for operand in operands)), None
    if not all(operand.is_exact for operand in operands):
        lower_bound, upper_bound = (
            function(*(x.expected + sign * x.error_bound for x in operands)) for sign in (-1, 1)
        )
        error_bound = np.maximum(np.abs(upper_bound - expected), np.abs(expected - lower_bound))
    if ulps:
        epsilon = np.finfo(get_arithmetic_type(tensor.dtype)).eps
        error_bound = (0 if error_bound is None else error_bound) + epsilon * (ulps * np.abs(expected) + absolute_ulps)
    return create_value(tensor, expected, error_bound)


def apply_polynomial(tensor, function, *operands, has_integer_coefficients=True):
    """Create the value of a sum of products with non-negative coefficients, evaluated in any order."""
    arithmetic_type = get_arithmetic_type(tensor.dtype)
    expected = function(*(operand.expected for operand in operands))
    magnitude = function(*(np.abs(operand.expected) for operand in operands))
    max_magnitude = compute_max_magnitude(magnitude)
    require_precondition(max_magnitude < MAX_MAGNITUDE)
    is_representable = max_magnitude < 2**24 or arithmetic_type == "float64" or not is_float(tensor.dtype)
    if has_integer_coefficients and is_representable and all(operand.is_integral for operand in operands):
        return create_value(tensor, expected)
    error_bound = SUM_ERROR[arithmetic_type] * magnitude
    if not all(operand.is_exact for operand in operands):
        error_bound += np.abs(function(*(np.abs(x.expected) + x.error_bound for x in operands)) - magnitude)
    return create_value(tensor, expected, error_bound)


def assert_within_error_bound(actual, value):
    assert (actual.shape, actual.dtype) == (value.shape, value.dtype), f"got {actual.dtype}{actual.shape}"
    actual = actual.astype("float64")
    is_within_bound = (np.abs(actual - value.expected) <= value.error_bound) | (
        np.isnan(actual) & np.isnan(value.expected)
    )
    if not is_within_bound.all():
        index = np.unravel_index(np.argmin(is_within_bound), actual.shape)
        raise AssertionError(
            f"{np.count_nonzero(~is_within_bound)} of {actual.size} elements of {value.tensor} exceed the error bound;"
            f" at {tuple(map(int, index))} got {actual[index]}, expected {value.expected[index]}"
            f" within {np.broadcast_to(value.error_bound, actual.shape)[index]}"
        )
