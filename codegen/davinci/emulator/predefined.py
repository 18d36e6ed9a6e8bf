"""The built-in scalar functions and constants of the listing language."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from texpr.codegen.accelerator.memory import Fault
from texpr.codegen.davinci.emulator.typesystem import compute_common_type, format_type, promote_type
from texpr.codegen.davinci.emulator.values import (
    CompiledExpression,
    RuntimeValue,
    apply_function,
    convert_value,
    create_constant,
    create_expression,
    get_numeric_type,
)
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT64, DType, as_dtype

CONSTANTS = {
    "true": create_constant(BOOL, True),
    "false": create_constant(BOOL, False),
    "INFINITY": create_constant(FLOAT32, np.float32(np.inf)),
    "NAN": create_constant(FLOAT32, np.float32(np.nan)),
    **{
        symbol: create_constant(INT32, symbol_value)
        for instruction in INSTRUCTIONS.values()
        for field in instruction.fields.values()
        for symbol_value, symbol in enumerate(field.symbols)
    },
}


def _get_float_type(*values: CompiledExpression) -> DType:
    dtype = reduce(compute_common_type, map(get_numeric_type, values))
    return dtype if dtype.is_float else FLOAT64


def _compile_extremum(
    function: Callable[[RuntimeValue, RuntimeValue], RuntimeValue], a: CompiledExpression, b: CompiledExpression
) -> CompiledExpression:
    dtype = compute_common_type(get_numeric_type(a), get_numeric_type(b))
    return apply_function(dtype, function, convert_value(a, dtype), convert_value(b, dtype))


def _compile_abs(value: CompiledExpression) -> CompiledExpression:
    dtype = promote_type(get_numeric_type(value))
    return apply_function(dtype, abs if dtype.is_float else lambda x: dtype.wrap_integer(abs(x)), value)


def _compile_float_function(function: np.ufunc, value: CompiledExpression) -> CompiledExpression:
    dtype = _get_float_type(value)
    return apply_function(dtype, function, convert_value(value, dtype))


def _compute_sum_rounded_to_odd(product: float, addend: float) -> float:
    """Return `product + addend` rounded to odd, which avoids double rounding in a later narrowing conversion."""
    rounded_sum = product + addend
    rounding_error = math.fsum((product, addend, -rounded_sum))
    if rounding_error and rounded_sum / math.ulp(rounded_sum) % 2 == 0:
        return math.nextafter(rounded_sum, math.copysign(math.inf, rounding_error))
    return rounded_sum


def _compute_exact_fma(a: float, b: float, c: float) -> float:
    """Return `a * b + c` with one rounding, for finite doubles. Python rounds a quotient of integers correctly."""
    (a_numerator, a_denominator), (b_numerator, b_denominator), (c_numerator, c_denominator) = (
        a.as_integer_ratio(),
        b.as_integer_ratio(),
        c.as_integer_ratio(),
    )
    numerator = a_numerator * b_numerator * c_denominator + c_numerator * a_denominator * b_denominator
    try:
        return numerator / (a_denominator * b_denominator * c_denominator)
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


def _compile_fma(*values: CompiledExpression) -> CompiledExpression:
    dtype = _get_float_type(*values)
    scalar_type, is_double, operands = (
        dtype.numpy.type,
        dtype is FLOAT64,
        [convert_value(value, dtype) for value in values],
    )
    get_a, get_b, get_c = (operand.get_value for operand in operands)

    def compute_fma() -> RuntimeValue:
        a, b, c = float(get_a()), float(get_b()), float(addend := get_c())
        if not (math.isfinite(a) and math.isfinite(b) and a and b):
            return scalar_type(a * b + c)
        if not math.isfinite(c):
            return addend
        return scalar_type(_compute_exact_fma(a, b, c) if is_double else _compute_sum_rounded_to_odd(a * b, c))

    return create_expression(dtype, compute_fma, *operands)


def _compile_bit_cast(dtype_name: str, value: CompiledExpression) -> CompiledExpression:
    """Compile a reinterpretation of the bits of `value` as the type `dtype_name`.

    An integer is first truncated or extended to the target width, because C promotes narrow integers in every
    operation.
    """
    source_dtype, target_dtype = get_numeric_type(value), as_dtype(dtype_name)
    if not source_dtype.is_float:
        source_dtype = as_dtype(f"uint{target_dtype.bits}")
    if source_dtype.bits != target_dtype.bits:
        raise Fault(f"{format_type(source_dtype)} and {format_type(target_dtype)} differ in size")
    scalar_type, numpy_dtype = source_dtype.numpy.type, target_dtype.numpy
    reinterpreted_value = apply_function(
        target_dtype, lambda x: scalar_type(x).view(numpy_dtype), convert_value(value, source_dtype)
    )
    return reinterpreted_value if target_dtype.is_float else apply_function(target_dtype, int, reinterpreted_value)


_BIT_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_BIT_CASTS |= {name: name for bit_width in (16, 32, 64) for name in (f"int{bit_width}", f"uint{bit_width}")}
FUNCTIONS: dict[str, tuple[int, Callable[..., CompiledExpression]]] = {
    "min": (2, partial(_compile_extremum, lambda a, b: a if a <= b or a != a else b)),
    "max": (2, partial(_compile_extremum, lambda a, b: a if a >= b or a != a else b)),
    "abs": (1, _compile_abs),
    **{
        function.__name__: (1, partial(_compile_float_function, function))
        for function in (np.sqrt, np.floor, np.ceil, np.rint)
    },
    "fma": (3, _compile_fma),
    **{f"as_{c_name}": (1, partial(_compile_bit_cast, name)) for c_name, name in _BIT_CASTS.items()},
    "get_imm": (1, lambda value: convert_value(value, UINT64)),
    "get_status": (0, lambda: create_constant(UINT64, 0)),
}
"""The argument count of each built-in, and the function that compiles a call to it."""
