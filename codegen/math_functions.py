"""Builds math functions as branch-free formulas, so that they can be vectorized, and adds them to the op table.

The polynomials are weighted minimax fits, rounded one coefficient at a time, in ascending degree.
Each function is within 3.5 ULP over its whole range, with or without fused multiply-add.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from texpr.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, SIGNED_DTYPES, DType
from texpr.ir.expr import Node, Operand, create_node, create_select
from texpr.ir.op_table import OpDefinition, has_uniform_float_type, register_builtin_ops, set_decomposition

type Formula = Callable[[Node], Node]
type _ExtendedFloat = tuple[Node, Node]
"""The unrounded sum of two floats. Its arithmetic requires a multiply-add that rounds only once."""

MAX_REDUCED_ANGLE = 2.0**19
"""The maximum magnitude of an angle for which the formulas for `sin` and `cos` are accurate."""

_EXP_COEFFICIENTS = (1.0, 1.0, 0.49999994, 0.16666521, 0.041668277, 0.008368687, 0.0013819825)
_FAST_EXP_COEFFICIENTS = (1.0, 0.9999997, 0.49999148, 0.16667649, 0.041898247, 0.008289685)
_EXP64_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(14))
_LOG_COEFFICIENTS = (-0.4999999, 0.33333948, -0.25001782, 0.19962151, -0.16570109, 0.14916925, -0.1430936, 0.087394305)
_TANH_COEFFICIENTS = (-0.33333197, 0.13329253, -0.053567484, 0.020112729, -0.005155936)
_ERF_COEFFICIENTS = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
_LOG_ERFC_COEFFICIENTS = (-1.8496056, -2.6389627, -0.8431724, -0.041262165, 0.009452441, -0.0014806809, 8.992557e-05)
_EXP2M1_COEFFICIENTS = (0.6931472, 0.2402265, 0.05550367, 0.009618066, 0.0013387564, 0.00015461382)
_LOG2_ERFC_COEFFICIENTS = (
    *(-1.627907, -0.9184447, -0.14832157, 0.027852211),
    *(-0.00026511744, -0.0018281599, 0.0005573503, -5.9753245e-05),
)
_ERF64_COEFFICIENTS = (
    *(0.12837916709551256, -0.3761263890318347, 0.11283791670943219, -0.026866170643026575, 0.005223977605729029),
    *(-0.000854832591965114, 0.0001205529346521502, -1.4924712509522804e-05, 1.6447154868122808e-06),
    *(-1.6206608356867929e-07, 1.3712628814674872e-08, -7.783072047256754e-10),
)
_LOG_ERFC64_COEFFICIENTS = (
    *(-1.8496055099332485, -2.6389675142347184, -0.8431072563625238, -0.04156109796028433, 0.010033824488733472),
    *(-0.0019778968714986487, 0.00023729886634167143, 2.6344513384873395e-05, -2.7291840844427346e-05),
    *(9.800044956265701e-06, -2.2617964439060635e-06, 3.0073274958860255e-07, 6.3524443088879405e-09),
    *(-1.3392634204992272e-08, 3.1128296301802175e-09, -3.5277904910484127e-10, 1.690216561097586e-11),
)
_SIN_COEFFICIENTS = (-0.1666666, 0.008333069, -0.00019809774, 2.6060818e-06)
# ln(2) is split into a high part, whose short significand makes its integer multiples exact, and a low part.
_LN2 = {FLOAT32: (0.693359375, math.log(2) - 0.693359375), FLOAT64: (0.6931471803691238, 1.9082149292705877e-10)}
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
# These float64 polynomials are Taylor series.
_EXPM1_64_COEFFICIENTS = tuple(1 / math.factorial(k) for k in range(2, 22))
_ATANH64_COEFFICIENTS = tuple(2 / k for k in range(3, 25, 2))
_SIN64_COEFFICIENTS = tuple((-1) ** (k // 2) / math.factorial(k) for k in range(3, 25, 2))


register_builtin_ops(
    OpDefinition("copysign", 2, has_uniform_float_type, "target"),
    OpDefinition("fmod", 2, has_uniform_float_type, "target"),
    # `scale(x, exponent)` is `x * 2**exponent`, where `exponent` is integer-valued.
    OpDefinition("scale", 2, has_uniform_float_type, "target"),
)


def _split_pi(term_count: int) -> list[float]:
    """Split pi into a sum of `term_count` floats. All but the last have 30 bits, so their multiples are exact."""
    terms: list[float] = []
    for bit_count in range(30, 30 * term_count, 30):
        terms.append(round((_PI - sum(map(Fraction, terms))) * 2**bit_count) / 2**bit_count)
    return [*terms, float(_PI - sum(map(Fraction, terms)))]


def _build_fma(a: Node, b: Operand, c: Operand) -> Node:
    return create_node("fma", a.dtype, (a, a.coerce_operand(b), a.coerce_operand(c)))


def _build_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    polynomial_value = x.coerce_operand(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        polynomial_value = _build_fma(polynomial_value, x, coefficient)
    return polynomial_value


def _get_fraction_bit_count(dtype: DType) -> int:
    return 23 if dtype is FLOAT32 else 52


def _get_rounding_constant(dtype: DType) -> float:
    """Return the constant whose addition rounds a `dtype` value to an integer in the low bits of the significand."""
    return 1.5 * 2.0 ** _get_fraction_bit_count(dtype)


def build_ldexp(x: Node, exponent: Node) -> Node:
    """Return `x * 2**exponent` for an integer-valued `exponent`.

    The power of two is split into two factors, so that the result can be subnormal or infinite.
    """
    integer_dtype, fraction_bit_count = SIGNED_DTYPES[x.dtype.bits], _get_fraction_bit_count(x.dtype)
    exponent_bias = (1 << x.dtype.bits - fraction_bit_count - 2) - 1
    exponent_sum = (exponent + (_get_rounding_constant(x.dtype) + 2 * exponent_bias)).bitcast(integer_dtype)
    first_factor_bits = exponent_sum >> 1 << fraction_bit_count
    return (
        x
        * first_factor_bits.bitcast(x.dtype)
        * ((exponent_sum << fraction_bit_count) - first_factor_bits).bitcast(x.dtype)
    )


def build_exp(x: Node, coefficients: Sequence[float] = (), low_part: Node | None = None) -> Node:
    """Return the exponential of `x`, or of the unrounded sum of `x` and a much smaller `low_part`."""
    is_float32 = x.dtype is FLOAT32
    x = x.max(-104 if is_float32 else -746).min(89 if is_float32 else 710)
    exponent = _build_fma(x, math.log2(math.e), _get_rounding_constant(x.dtype)) - _get_rounding_constant(x.dtype)
    ln2_high_part, ln2_low_part = _LN2[x.dtype]
    reduced_argument = _build_fma(exponent, -ln2_low_part, _build_fma(exponent, -ln2_high_part, x))
    reduced_argument = reduced_argument if low_part is None else reduced_argument + low_part
    coefficients = coefficients or (_FAST_EXP_COEFFICIENTS if is_float32 else _EXP64_COEFFICIENTS)
    return _build_polynomial(reduced_argument, coefficients).apply_binary("scale", exponent)


def _reduce_log_argument(x: Node) -> tuple[Node, Node]:
    """Return the floats (f, e) for which `x` is `(1 + f) * 2**e`, and `1 + f` is from sqrt(1/2) to sqrt(2)."""
    integer_dtype, fraction_bit_count = SIGNED_DTYPES[x.dtype.bits], _get_fraction_bit_count(x.dtype)
    is_subnormal = x < 2.0 ** (-126 if x.dtype is FLOAT32 else -1022)
    bits = create_select(is_subnormal, x * 2.0**fraction_bit_count, x).bitcast(integer_dtype)
    exponent = bits - x.coerce_operand(math.sqrt(0.5)).bitcast(integer_dtype) >> fraction_bit_count
    reduced_argument = (bits - (exponent << fraction_bit_count)).bitcast(x.dtype) - 1
    float_exponent = exponent.cast(INT32).cast(x.dtype) - create_select(
        is_subnormal, x.coerce_operand(fraction_bit_count), 0
    )
    return reduced_argument, float_exponent


def _select_special_logarithms(x: Node, logarithm: Node) -> Node:
    return create_select(
        x > 0, create_select(x < math.inf, logarithm, x), create_select(x.eq(0), x.coerce_operand(-math.inf), math.nan)
    )


def build_log(x: Node, atanh_coefficients: Sequence[float] = _ATANH64_COEFFICIENTS) -> Node:
    reduced_argument, float_exponent = _reduce_log_argument(x)
    ln2_high_part, ln2_low_part = _LN2[x.dtype]
    if x.dtype is FLOAT32:
        correction = _build_fma(
            reduced_argument * reduced_argument,
            _build_polynomial(reduced_argument, _LOG_COEFFICIENTS),
            float_exponent * ln2_low_part,
        )
    else:
        # With f = `reduced_argument` and s = `atanh_argument`, log(1 + f) = 2 atanh(s), whose first term is f - s * f.
        atanh_argument = reduced_argument / (reduced_argument + 2)
        correction = _build_fma(
            atanh_argument,
            _build_fma(
                atanh_argument * atanh_argument,
                _build_polynomial(atanh_argument * atanh_argument, atanh_coefficients),
                -reduced_argument,
            ),
            float_exponent * ln2_low_part,
        )
    return _select_special_logarithms(x, _build_fma(float_exponent, ln2_high_part, correction + reduced_argument))


def _multiply_extended(a: _ExtendedFloat, b: _ExtendedFloat) -> _ExtendedFloat:
    product = a[0] * b[0]
    return product, _build_fma(a[0], b[1], _build_fma(a[1], b[0], _build_fma(a[0], b[0], -product)))


def _add_extended(larger: _ExtendedFloat, smaller: _ExtendedFloat) -> _ExtendedFloat:
    total = larger[0] + smaller[0]
    return total, larger[0] - total + smaller[0] + (larger[1] + smaller[1])


def _build_extended_log(x: Node) -> _ExtendedFloat:
    """Return the logarithm of the float64 `x` to about 64 bits, from the series of `2 * atanh(f / (f + 2))`."""
    (fraction, exponent), zero = _reduce_log_argument(x), x.coerce_operand(0)
    divisor = fraction + 2
    reciprocal = 1 / divisor
    quotient = fraction * reciprocal
    remainder = _build_fma(-quotient, 2 - divisor + fraction, _build_fma(-quotient, divisor, fraction))
    argument = quotient, remainder * reciprocal
    square = _multiply_extended(argument, argument)
    two_thirds = x.coerce_operand(2 / 3), x.coerce_operand(float(Fraction(2, 3) - Fraction(2 / 3)))
    series = _add_extended(two_thirds, (square[0] * _build_polynomial(square[0], _ATANH64_COEFFICIENTS[1:]), zero))
    logarithm = _add_extended(
        (exponent * _LN2[FLOAT64][0], exponent * _LN2[FLOAT64][1]), (quotient * 2, argument[1] * 2)
    )
    logarithm = _add_extended(logarithm, _multiply_extended(_multiply_extended(square, argument), series))
    return _select_special_logarithms(x, logarithm[0]), logarithm[1]


def build_tanh(x: Node, build_exponential: Formula = build_exp) -> Node:
    magnitude, square = x.apply_unary("abs"), x * x
    if x.dtype is FLOAT32:
        near_zero_result = _build_fma(magnitude * square, _build_polynomial(square, _TANH_COEFFICIENTS), magnitude)
    else:
        expm1 = _build_fma(
            square * 4, _build_polynomial(magnitude + magnitude, _EXPM1_64_COEFFICIENTS), magnitude + magnitude
        )
        near_zero_result = expm1 / (expm1 + 2)
    return create_select(
        magnitude < 0.7, near_zero_result, 1 - 2 / (build_exponential(magnitude + magnitude) + 1)
    ).apply_binary("copysign", x)


def build_erf(x: Node, build_exponential: Formula = build_exp) -> Node:
    saturation_threshold, erf_coefficients, log_erfc_coefficients = (
        (4, _ERF_COEFFICIENTS, _LOG_ERFC_COEFFICIENTS)
        if x.dtype is FLOAT32
        else (6, _ERF64_COEFFICIENTS, _LOG_ERFC64_COEFFICIENTS)
    )
    magnitude = x.apply_unary("abs").min(saturation_threshold)
    near_zero_result = _build_fma(magnitude, _build_polynomial(magnitude * magnitude, erf_coefficients), magnitude)
    return create_select(
        magnitude < 1, near_zero_result, 1 - build_exponential(_build_polynomial(magnitude - 1, log_erfc_coefficients))
    ).apply_binary("copysign", x)


def _build_single_range_erf(x: Node) -> Node:
    """Return `1 - 2**(x * p(x))` for float32. An inline exponential keeps its accuracy near zero, like `expm1`."""
    magnitude, rounding_constant = x.apply_unary("abs").min(4), _get_rounding_constant(FLOAT32) + 127
    slope = _build_polynomial(magnitude, _LOG2_ERFC_COEFFICIENTS)
    biased_exponent = _build_fma(magnitude, slope, rounding_constant)
    fraction = _build_fma(magnitude, slope, rounding_constant - biased_exponent)
    power = (biased_exponent.bitcast(SIGNED_DTYPES[32]) << _get_fraction_bit_count(FLOAT32)).bitcast(FLOAT32)
    negated_erf = _build_fma(power * fraction, _build_polynomial(fraction, _EXP2M1_COEFFICIENTS), power - 1)
    return negated_erf.apply_binary("copysign", x)


def _build_accurate_exp(x: Node) -> Node:
    return build_exp(x, _EXP_COEFFICIENTS if x.dtype is FLOAT32 else _EXP64_COEFFICIENTS)


def build_sigmoid(x: Node, build_exponential: Formula = _build_accurate_exp) -> Node:
    exponential = build_exponential(-x.apply_unary("abs"))
    return create_select(x < 0, exponential, 1) / (1 + exponential)


def _build_shifted_sin(x: Node, phase: float) -> Node:
    """Return `sin(x + phase * pi)`. Range reduction is in float64, which avoids catastrophic cancellation."""
    reduced_angle = x.cast(FLOAT64)
    biased_quotient = _build_fma(reduced_angle, 1 / math.pi, phase) + _get_rounding_constant(FLOAT64)
    pi_multiple = biased_quotient - _get_rounding_constant(FLOAT64) - phase
    is_float32, integer_dtype = x.dtype is FLOAT32, SIGNED_DTYPES[x.dtype.bits]
    for term in _split_pi(2 if is_float32 else 4):
        reduced_angle = _build_fma(pi_multiple, -term, reduced_angle)
    angle = reduced_angle.cast(x.dtype)
    square = angle * angle
    sine = _build_fma(
        angle * square, _build_polynomial(square, _SIN_COEFFICIENTS if is_float32 else _SIN64_COEFFICIENTS), angle
    )
    return (
        sine.bitcast(integer_dtype) ^ biased_quotient.bitcast(INT64).cast(integer_dtype) << x.dtype.bits - 1
    ).bitcast(x.dtype)


def build_float_divmod(a: Node, b: Node) -> tuple[Node, Node]:
    """Return Python's `divmod(a, b)`, with NumPy's results for a zero divisor."""
    remainder = a.apply_binary("fmod", b)
    needs_adjustment = remainder.ne(0) & ((b < 0) ^ (remainder < 0))
    floor_quotient = ((a - remainder) / b - needs_adjustment.cast(a.dtype)).apply_unary("round")
    quotient = create_select(
        b.eq(0),
        a / b,
        create_select(floor_quotient.eq(0), a.coerce_operand(0).apply_binary("copysign", a / b), floor_quotient),
    )
    return quotient, create_select(needs_adjustment, remainder + b, remainder.apply_binary("copysign", b))


def build_pow(x: Node, y: Node) -> Node:
    """Return `x ** y`, with C's special cases. In float64, it requires a fused multiply-add instruction.

    The logarithm has extra precision, since the multiplication by `y` amplifies its error.
    """
    abs_x = x.apply_unary("abs")
    is_finite_nonzero = (abs_x > 0) & (abs_x < math.inf)
    if x.dtype is FLOAT32:
        # The shortened series have about 32 bits, which is enough for a float32 result.
        exponent = y.cast(FLOAT64) * build_log(abs_x.cast(FLOAT64), _ATANH64_COEFFICIENTS[:5])
        general_result = build_exp(exponent, _EXP64_COEFFICIENTS[:9]).cast(FLOAT32)
    else:
        exponent, low_part = _multiply_extended((y, y.coerce_operand(0)), _build_extended_log(abs_x))
        is_in_range = (exponent.apply_unary("abs") < 1000) & is_finite_nonzero
        general_result = build_exp(exponent, low_part=create_select(is_in_range, low_part, 0))
    magnitude = create_select(y.eq(0) | x.eq(1) | (abs_x.eq(1) & y.eq(y)), 1, general_result)
    is_integer = y.apply_unary("floor").eq(y)
    is_odd = is_integer & (y * 0.5).apply_unary("floor").ne(y * 0.5)
    return create_select(
        (x < 0) & is_finite_nonzero & ~is_integer,
        math.nan,
        create_select(is_odd, magnitude.apply_binary("copysign", x), magnitude),
    )


def build_sin(x: Node) -> Node:
    return create_select(x.eq(0), x, _build_shifted_sin(x, 0))


def build_cos(x: Node) -> Node:
    return _build_shifted_sin(x, 0.5)


set_decomposition("exp", build_exp)
set_decomposition("sigmoid", build_sigmoid)
set_decomposition("log", build_log)
set_decomposition("tanh", build_tanh)
set_decomposition("erf", lambda x: _build_single_range_erf(x) if x.dtype is FLOAT32 else build_erf(x))
set_decomposition("sin", build_sin)
set_decomposition("cos", build_cos)
set_decomposition("pow", lambda x, y: build_pow(x, y) if x.dtype is FLOAT32 else None)
