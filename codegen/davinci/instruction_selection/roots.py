"""Expand `x ** y`, for a constant `y` between -1 and 1, into float32 vector operations.

`exp(y * log(x))` would amplify the error of the logarithm by up to 100, so powers of two are factored out first.
"""

import math

from texpr.ir.dtypes import FLOAT32, INT32
from texpr.ir.expr import Constant, Node, create_select

_ROUNDING_BIAS = 1.5 * 2**23
_HIGH_PART_BITS = 16
"""The fraction bits in the high part of `y`, chosen so that its product with any float32 exponent is exact."""
_EXP_SERIES_TERM_COUNT = 8
"""The number of Taylor series terms for `exp`, for arguments up to ln(2) / 2."""


def is_fractional_power(node: Node) -> bool:
    return (
        node.op == "pow"
        and node.dtype is FLOAT32
        and isinstance(node.args[1], Constant)
        and 0 < abs(node.args[1].value) < 1
    )


def expand_fractional_power(x: Node, y: float) -> Node:
    logarithm = create_select(x.eq(-math.inf), x.coerce_operand(math.inf), x).apply_unary("log")
    exponent = _round_to_integer(logarithm * math.log2(math.e))
    mantissa_term = _scale_by_power_of_two(x, -exponent).apply_unary("log") * y
    y_high = round(y * 2**_HIGH_PART_BITS) / 2**_HIGH_PART_BITS
    result_exponent = _round_to_integer(logarithm * (y * math.log2(math.e)))
    reduced_argument = (exponent * y_high - result_exponent + exponent * (y - y_high)) * math.log(2) + mantissa_term
    is_finite = logarithm.apply_unary("abs") < math.inf
    return create_select(
        is_finite,
        _scale_by_power_of_two(_expand_exp_series(reduced_argument), result_exponent),
        (logarithm * y).apply_unary("exp"),
    )


def _round_to_integer(x: Node) -> Node:
    return x + _ROUNDING_BIAS - _ROUNDING_BIAS


def _scale_by_power_of_two(x: Node, exponent: Node) -> Node:
    """Return `x * 2**exponent`. There is no vector shift, so a conversion builds the bits of each of two factors."""
    half_exponent = _round_to_integer(exponent * 0.5)
    for partial_exponent in (half_exponent, exponent - half_exponent):
        x = x * ((partial_exponent + 127) * 2**23).cast(INT32).bitcast(FLOAT32)
    return x


def _expand_exp_series(x: Node) -> Node:
    """Return `exp(x)` as a Taylor series, because `vexp` has an error close to the tolerance of `**`."""
    partial_sum = x.coerce_operand(1 / math.factorial(_EXP_SERIES_TERM_COUNT - 1))
    for k in reversed(range(_EXP_SERIES_TERM_COUNT - 1)):
        partial_sum = partial_sum * x + 1 / math.factorial(k)
    return partial_sum
