"""Elementwise activation and arithmetic functions. Each accepts scalar expressions as well as tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, overload

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, ScalarLike, Tensor, TensorLike
from texpr.lang.tensor import apply_elementwise
from texpr.ops.axes import convert_coefficient, convert_to_float, is_float


def _apply_float_function(name: str, function: Callable[[Expr], Expr], x: TensorLike) -> Tensor | Expr:
    """Apply `function` to each element, converting integers first so that no intermediate result wraps."""
    return apply_elementwise(name, lambda value: function(convert_to_float(value)), x)


@overload
def sign(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def sign(x: Tensor, name: str | None = None) -> Tensor: ...
def sign(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return -1, 0 or 1 for each negative, zero or positive element of `x`, in the dtype of `x`. NaN gives NaN."""

    def compute_element(value: Expr) -> Expr:
        return tx.where(value > 0, 1, value if value.dtype.kind in "ub" else tx.where(value < 0, -1, value))

    return apply_elementwise(name or "sign", compute_element, x)


@overload
def isinf(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def isinf(x: Tensor, name: str | None = None) -> Tensor: ...
def isinf(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return whether each element of `x` is positive or negative infinity."""
    return apply_elementwise(name or "isinf", lambda value: tx.abs(value) == math.inf, x)


@overload
def log1p(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def log1p(x: Tensor, name: str | None = None) -> Tensor: ...
def log1p(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return `log(1 + x)` elementwise, with full relative accuracy for `x` near 0."""

    def compute_element(value: Expr) -> Expr:
        rounded_sum = 1.0 + value
        # The ratio compensates for the rounding error of the addition.
        return tx.where(
            (rounded_sum == 1) | (value == math.inf), value, tx.log(rounded_sum) * (value / (rounded_sum - 1))
        )

    return apply_elementwise(name or "log1p", compute_element, x)


def _compute_expm1_below_one(value: Expr) -> Expr:
    half_tanh = tx.tanh(value * 0.5)  # `exp(value) - 1` has catastrophic cancellation near 0.
    return 2 * half_tanh / (1 - half_tanh)


@overload
def expm1(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def expm1(x: Tensor, name: str | None = None) -> Tensor: ...
def expm1(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return `exp(x) - 1` elementwise, with full relative accuracy for `x` near 0."""

    def compute_element(value: Expr) -> Expr:
        is_near_zero = tx.abs(value * 1.0) < 2.0**-60  # Halving a subnormal `value` would round it.
        return tx.where(is_near_zero, value, tx.where(value < 0.5, _compute_expm1_below_one(value), tx.exp(value) - 1))

    return apply_elementwise(name or "expm1", compute_element, x)


def has_minus_sign(value: Expr) -> Expr:
    return (value < 0) | (1 / value < 0)  # The reciprocal detects -0.0.


def _compute_first_octant_angle(y: Expr, x: Expr) -> Expr:
    """Return `arctan(y / x)` for `0 <= y <= x`, from the Taylor series of a ratio of at most 1/2."""
    # For y / x > 1/2, use pi/4 + arctan((y - x) / (y + x)), where y - x is exact. Halving keeps y + x finite.
    is_ratio_large, scale = (y > x - y) | (y == math.inf), tx.where(x > 1, 0.5, 1.0)
    numerator = tx.where(is_ratio_large, y * scale - x * scale, y)
    ratio = tx.where(y == x, 0, numerator / tx.where(is_ratio_large, y * scale + x * scale, x))
    series: Expr | float = 0.0
    term_count = 24 if x.dtype.name == "float64" else 10  # Each term adds over two bits of precision.
    for k in range(term_count, 0, -1):
        series = (series + (-1) ** k / (2 * k + 1)) * ratio**2
    return tx.where(is_ratio_large, math.pi / 4, 0.0) + (ratio + ratio * series)


@overload
def arctan2(y: ScalarLike, x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def arctan2(y: Tensor, x: TensorLike, name: str | None = None) -> Tensor: ...
@overload
def arctan2(y: TensorLike, x: Tensor, name: str | None = None) -> Tensor: ...
def arctan2(y: TensorLike, x: TensorLike, name: str | None = None) -> Tensor | Expr:
    """Return the angle of the point (`x`, `y`) elementwise, in radians from -pi to pi.

    `y` and `x` broadcast. The error is within 3.5 ULP, and signed zeros and infinities give the results of
    `numpy.arctan2`.
    """

    def compute_element(y_value: Expr, x_value: Expr) -> Expr:
        y_value, x_value = (value.astype((y_value / x_value).dtype) for value in (y_value, x_value))
        abs_y, abs_x = tx.abs(y_value), tx.abs(x_value)
        angle = _compute_first_octant_angle(tx.minimum(abs_y, abs_x), tx.maximum(abs_y, abs_x))
        angle = tx.where(abs_y > abs_x, math.pi / 2 - angle, angle)
        angle = tx.where(has_minus_sign(x_value), math.pi - angle, angle)
        return tx.where(has_minus_sign(y_value), -angle, angle)

    return apply_elementwise(name or "arctan2", compute_element, y, x)


@overload
def arctan(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def arctan(x: Tensor, name: str | None = None) -> Tensor: ...
def arctan(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return the inverse tangent of `x` elementwise, in radians from -pi / 2 to pi / 2, within 3.5 ULP."""
    return arctan2(x, 1, name or "arctan")


def _is_floor_below_truncation(a: Expr, b: Expr) -> Expr:
    return (a % b != 0) & ((a < 0) != (b < 0))


@overload
def trunc_divide(a: ScalarLike, b: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def trunc_divide(a: Tensor, b: TensorLike, name: str | None = None) -> Tensor: ...
@overload
def trunc_divide(a: TensorLike, b: Tensor, name: str | None = None) -> Tensor: ...
def trunc_divide(a: TensorLike, b: TensorLike, name: str | None = None) -> Tensor | Expr:
    """Return `a / b` rounded toward zero elementwise, like integer division in C. `a` and `b` broadcast."""

    def compute_element(dividend: Expr, divisor: Expr) -> Expr:
        if not is_float(dividend // divisor):
            return dividend // divisor + _is_floor_below_truncation(dividend, divisor)
        return tx.where(dividend / divisor < 0, tx.ceil(dividend / divisor), tx.floor(dividend / divisor))

    return apply_elementwise(name or "trunc_divide", compute_element, a, b)


@overload
def fmod(a: ScalarLike, b: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def fmod(a: Tensor, b: TensorLike, name: str | None = None) -> Tensor: ...
@overload
def fmod(a: TensorLike, b: Tensor, name: str | None = None) -> Tensor: ...
def fmod(a: TensorLike, b: TensorLike, name: str | None = None) -> Tensor | Expr:
    """Return the remainder of `a / b` elementwise, with the sign of `a` as in C. `a` and `b` broadcast."""

    def compute_element(dividend: Expr, divisor: Expr) -> Expr:
        if not is_float(dividend % divisor):
            return tx.where(
                _is_floor_below_truncation(dividend, divisor), dividend % divisor - divisor, dividend % divisor
            )
        dividend, divisor = (value.astype((dividend % divisor).dtype) for value in (dividend, divisor))
        return tx.abs(dividend) % tx.abs(divisor) * sign(dividend)  # `%` is exact for non-negative operands.

    return apply_elementwise(name or "fmod", compute_element, a, b)


@overload
def relu(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def relu(x: Tensor, name: str | None = None) -> Tensor: ...
def relu(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return `maximum(x, 0)` elementwise."""
    return apply_elementwise(name or "relu", lambda value: tx.maximum(value, 0), x)


@overload
def leaky_relu(x: ScalarLike, alpha: ScalarLike = 0.01, name: str | None = None) -> Expr: ...
@overload
def leaky_relu(x: Tensor, alpha: TensorLike = 0.01, name: str | None = None) -> Tensor: ...
@overload
def leaky_relu(x: TensorLike, alpha: Tensor, name: str | None = None) -> Tensor: ...
def leaky_relu(x: TensorLike, alpha: TensorLike = 0.01, name: str | None = None) -> Tensor | Expr:
    """Return `alpha * x` where `x` is negative, and `x` elsewhere. `alpha` is a scalar or a tensor that broadcasts."""

    def compute_element(value: Expr, slope: Expr) -> Expr:
        is_coefficient = is_float(value) and not getattr(alpha, "shape", ())
        return tx.where(value < 0, value * (convert_coefficient(slope, value) if is_coefficient else slope), value)

    return apply_elementwise(name or "leaky_relu", compute_element, x, alpha)


@overload
def elu(x: ScalarLike, alpha: ExprLike = 1.0, name: str | None = None) -> Expr: ...
@overload
def elu(x: Tensor, alpha: ExprLike = 1.0, name: str | None = None) -> Tensor: ...
def elu(x: ExprLike, alpha: ExprLike = 1.0, name: str | None = None) -> Tensor | Expr:
    """Return `alpha * (exp(x) - 1)` where `x` is negative, and `x` elsewhere."""

    def compute_element(value: Expr, scale: Expr) -> Expr:
        return tx.where(value < 0, convert_coefficient(scale, value) * _compute_expm1_below_one(value), value)

    return apply_elementwise(name or "elu", compute_element, x, alpha)


# These are the coefficients, in ascending degree, of Chebyshev interpolants of `(a + 4) * exp(a**2 / 2) * cdf(-a)` in
# `(a - 4) / (a + 4)`. They cover each `a` for which `cdf(-a)` does not underflow, with relative errors of 1.4e-7 and
# 2e-16.
_NORMAL_TAIL_FLOAT32 = (
    *(0.75528514, -0.6078972, 0.3871346, -0.18651015, 0.06043669),
    *(-0.0075902273, -0.003676322, 0.0016199519, 0.0004422057),
)
_NORMAL_TAIL_FLOAT64 = (
    *(0.7552851304157515, -0.607896641971891, 0.3871374007422045, -0.1865218579597736, 0.06039657489137532),
    *(-0.00754018896310587, -0.003479692374410255, 0.0016308184055919227, 0.00013334436347723014),
    *(-0.00023109452349699203, -1.9084176255120743e-06, 3.514272874233549e-05, 7.166154819147747e-07),
    *(-5.914380081034766e-06, -6.277422341697653e-07, 1.0109156422074605e-06, 2.654359145965975e-07),
    *(-1.4350074067758307e-07, -7.548408794530701e-08, 7.275819365679484e-09, 1.1778492581634052e-08),
    2.1976330925973466e-09,
)


def _evaluate_polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Return the polynomial of `x` with at least two `coefficients`, in ascending degree."""
    value = tx.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        value = tx.fma(value, x, coefficient)
    return value


def _compute_normal_cdf(value: Expr) -> Expr:
    """Return the normal distribution function, without the cancellation of `1 + erf` for a negative `value`."""
    coefficients = _NORMAL_TAIL_FLOAT64 if value.node.dtype.bits == 64 else _NORMAL_TAIL_FLOAT32
    reciprocal = 1 / (tx.abs(value) + 4)
    series = _evaluate_polynomial(tx.fma(reciprocal, -8, 1), coefficients)
    tail_probability = tx.exp(-0.5 * value * value) * (series * reciprocal)
    return tx.where(value < 0, tail_probability, 1 - tail_probability)


@overload
def gelu(x: ScalarLike, approximate: bool | Literal["none", "tanh"] = False, name: str | None = None) -> Expr: ...
@overload
def gelu(x: Tensor, approximate: bool | Literal["none", "tanh"] = False, name: str | None = None) -> Tensor: ...
def gelu(x: ExprLike, approximate: bool | Literal["none", "tanh"] = False, name: str | None = None) -> Tensor | Expr:
    """Return `x * cdf(x)` elementwise, where `cdf` is the standard normal cumulative distribution function.

    If `approximate` is True or `"tanh"`, `cdf(x)` is `(1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) / 2`. False or
    `"none"` selects the exact function. The result keeps its relative accuracy in the negative tail.
    """
    if isinstance(approximate, str):  # PyTorch and ONNX use strings, and "none" is truthy.
        if approximate not in ("none", "tanh"):
            raise DefinitionError(f"gelu: approximate must be a bool, 'none' or 'tanh', got {approximate!r}")
        approximate = approximate == "tanh"

    def compute_element(value: Expr) -> Expr:
        if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which has no cancellation.
            return value * tx.sigmoid(math.sqrt(8 / math.pi) * (value + 0.044715 * value**3))
        return value * _compute_normal_cdf(value)

    return _apply_float_function(name or "gelu", compute_element, x)


@overload
def hard_sigmoid(x: ScalarLike, alpha: ExprLike = 0.2, beta: ExprLike = 0.5, name: str | None = None) -> Expr: ...
@overload
def hard_sigmoid(x: Tensor, alpha: ExprLike = 0.2, beta: ExprLike = 0.5, name: str | None = None) -> Tensor: ...
def hard_sigmoid(x: ExprLike, alpha: ExprLike = 0.2, beta: ExprLike = 0.5, name: str | None = None) -> Tensor | Expr:
    """Return `clip(alpha * x + beta, 0, 1)` elementwise."""

    def compute_element(value: Expr, slope: Expr, offset: Expr) -> Expr:
        return tx.clip(
            convert_coefficient(slope, value) * convert_to_float(value) + convert_coefficient(offset, value), 0, 1
        )

    return apply_elementwise(name or "hard_sigmoid", compute_element, x, alpha, beta)


@overload
def hard_swish(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def hard_swish(x: Tensor, name: str | None = None) -> Tensor: ...
def hard_swish(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return `x * hard_sigmoid(x, 1 / 6, 0.5)` elementwise."""
    return _apply_float_function(name or "hard_swish", lambda value: value * hard_sigmoid(value, 1 / 6), x)


@overload
def softplus(x: ScalarLike, name: str | None = None) -> Expr: ...
@overload
def softplus(x: Tensor, name: str | None = None) -> Tensor: ...
def softplus(x: ExprLike, name: str | None = None) -> Tensor | Expr:
    """Return `log(1 + exp(x))` elementwise, without intermediate overflow or underflow."""

    def compute_element(value: Expr) -> Expr:
        positive_part, correction = tx.maximum(value, 0), log1p(tx.exp(-tx.abs(value * 1.0)))
        return (positive_part.astype(correction.dtype) if value.dtype.kind == "b" else positive_part) + correction

    return apply_elementwise(name or "softplus", compute_element, x)
