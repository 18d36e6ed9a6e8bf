"""Compiled expressions, and C's conversions and operators on them.

Integers and pointers are Python integers. Floats are NumPy scalars, which round to their type and preserve NaN bits.
"""

import operator
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from texpr.codegen.accelerator.memory import Fault
from texpr.codegen.davinci.emulator.typesystem import (
    ArrayType,
    PointerType,
    Type,
    compute_common_type,
    compute_type_size,
    format_type,
    promote_type,
)
from texpr.ir.dtypes import BOOL, INT64, UINT64, DType

type RuntimeValue = Any
"""A value of the emulated program: a Python integer, a NumPy or ml_dtypes scalar, or a list of these.

This is the boundary with the listing's type system. The class depends on the C type, which is checked when the listing
is compiled, and ml_dtypes has no type stubs.
"""


class CompiledExpression(NamedTuple):
    type: Type
    get_value: Callable[[], RuntimeValue]
    is_constant: bool = False


def create_constant(type_: Type, value: RuntimeValue) -> CompiledExpression:
    return CompiledExpression(type_, repeat(value).__next__, True)


def create_expression(
    type_: Type, get_value: Callable[[], RuntimeValue], *operands: CompiledExpression
) -> CompiledExpression:
    """Return an expression that calls `get_value`, constant-folded if all `operands` are constants.

    If folding raises a `Fault`, the fault is deferred to run time, because the expression may never be evaluated.
    """
    if all(operand.is_constant for operand in operands):
        try:
            return create_constant(type_, get_value())
        except Fault:
            pass
    return CompiledExpression(type_, get_value)


def apply_function(
    type_: Type, function: Callable[..., RuntimeValue], *operands: CompiledExpression
) -> CompiledExpression:
    getters = [operand.get_value for operand in operands]
    get_first_operand, get_last_operand = getters[0], getters[-1]
    if len(operands) == 1:
        return create_expression(type_, lambda: function(get_first_operand()), *operands)
    if len(operands) == 2:
        return create_expression(type_, lambda: function(get_first_operand(), get_last_operand()), *operands)
    return create_expression(type_, lambda: function(*[getter() for getter in getters]), *operands)


def get_numeric_type(value: CompiledExpression) -> DType:
    if not isinstance(value.type, DType):
        raise Fault(f"expected an arithmetic type, got {format_type(value.type)}")
    return value.type


def require_integer(value: CompiledExpression) -> CompiledExpression:
    if get_numeric_type(value).is_float:
        raise Fault(f"expected an integer, got {format_type(value.type)}")
    return value


def _create_saturating_cast(target_type: DType) -> Callable[[SupportsFloat], int]:
    min_value, max_value = target_type.limits

    def truncate_value(value: SupportsFloat) -> int:
        exact_value = float(value)
        return (
            min_value
            if exact_value <= min_value
            else max_value
            if exact_value >= max_value
            else int(exact_value)
            if exact_value == exact_value
            else 0
        )

    return truncate_value


def _create_rounding_cast(source_type: DType, target_type: DType) -> Callable[[RuntimeValue], RuntimeValue]:
    scalar_type = target_type.numpy.type
    if source_type.is_float or source_type.bits < 64:
        return lambda value: scalar_type(float(value))
    # Converting via a double would round a large integer twice.
    return lambda value: (
        scalar_type(float(value)) if abs(value) < 2**53 else source_type.numpy.type(value).astype(target_type.numpy)
    )


def _convert_scalar(value: CompiledExpression, source_type: DType, target_type: DType) -> CompiledExpression:
    if target_type is BOOL:
        return apply_function(target_type, bool, value)
    if target_type.is_float:
        return apply_function(target_type, _create_rounding_cast(source_type, target_type), value)
    if source_type.is_float:
        return apply_function(target_type, _create_saturating_cast(target_type), value)
    if source_type is BOOL:
        return apply_function(target_type, int, value)
    if target_type.limits[0] <= source_type.limits[0] and source_type.limits[1] <= target_type.limits[1]:
        return value._replace(type=target_type)
    return apply_function(target_type, target_type.wrap_integer, value)


def convert_value(value: CompiledExpression, target_type: Type) -> CompiledExpression:
    source_type = value.type
    if source_type == target_type:
        return value
    if isinstance(source_type, DType) and isinstance(target_type, DType):
        return _convert_scalar(value, source_type, target_type)
    if isinstance(source_type, PointerType) and isinstance(target_type, PointerType):
        if source_type.scope in (None, target_type.scope):
            return value._replace(type=target_type)
    elif isinstance(source_type, PointerType) and isinstance(target_type, DType) and not target_type.is_float:
        return apply_function(target_type, bool if target_type is BOOL else target_type.wrap_integer, value)
    elif isinstance(source_type, DType) and not source_type.is_float and isinstance(target_type, PointerType):
        return value._replace(type=target_type)
    raise Fault(f"{format_type(source_type)} cannot be converted to {format_type(target_type)}")


def cast_value(value: CompiledExpression, target_type: Type) -> CompiledExpression:
    if isinstance(target_type, PointerType) and isinstance(value.type, ArrayType):
        if compute_type_size(value.type.element) == compute_type_size(target_type.element) == UINT64.size_bytes:
            return value
    elif isinstance(target_type, PointerType) and isinstance(value.type, PointerType) and target_type.scope is None:
        target_type = PointerType(value.type.scope, target_type.element)
    return convert_value(value, target_type)


def compile_condition(value: CompiledExpression) -> Callable[[], object]:
    if isinstance(value.type, ArrayType):
        raise Fault(f"a condition must be a scalar or a pointer, got {format_type(value.type)}")
    return value.get_value


def _compute_truncated_quotient(a: int, b: int) -> int:
    if b == 0:
        raise Fault(f"integer division by zero: the dividend is {a} and the divisor is 0")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _compute_remainder(a: int, b: int) -> int:
    return a % b if a >= 0 and b > 0 else a - b * _compute_truncated_quotient(a, b)


def _create_checked_shift(function: Callable[[int, int], int], bit_width: int) -> Callable[[int, int], int]:
    def shift_value(value: int, shift_amount: int) -> int:
        if not 0 <= shift_amount < bit_width:
            raise Fault(f"a shift of a {bit_width}-bit integer by {shift_amount} is undefined")
        return function(value, shift_amount)

    return shift_value


_ARITHMETIC_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_FLOAT_OPERATORS = {**_ARITHMETIC_OPERATORS, "/": operator.truediv}
_BITWISE_OPERATORS = {"&": operator.and_, "|": operator.or_, "^": operator.xor}
_INTEGER_OPERATORS: dict[str, Callable[[int, int], int]] = {
    **_ARITHMETIC_OPERATORS,
    **_BITWISE_OPERATORS,
    "/": _compute_truncated_quotient,
    "%": _compute_remainder,
}
_SHIFT_OPERATORS = {"<<": operator.lshift, ">>": operator.rshift}
_COMPARISON_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


def _compile_wrapping_op(
    dtype: DType, function: Callable[[int, int], int], a: CompiledExpression, b: CompiledExpression
) -> CompiledExpression:
    (min_value, max_value), wrap_integer, get_a, get_b = dtype.limits, dtype.wrap_integer, a.get_value, b.get_value

    def compute_result() -> int:
        result = function(get_a(), get_b())
        return result if min_value <= result <= max_value else wrap_integer(result)

    return create_expression(dtype, compute_result, a, b)


def _compile_pointer_arithmetic(
    operator_symbol: str, a: CompiledExpression, b: CompiledExpression
) -> CompiledExpression:
    if operator_symbol == "+" and not isinstance(a.type, PointerType):
        a, b = b, a
    if operator_symbol in _COMPARISON_OPERATORS:
        return apply_function(
            BOOL, _COMPARISON_OPERATORS[operator_symbol], convert_value(a, UINT64), convert_value(b, UINT64)
        )
    if operator_symbol not in ("+", "-") or not isinstance(a.type, PointerType):
        raise Fault(f"{format_type(a.type)} {operator_symbol} {format_type(b.type)} is not a valid operation")
    element_size, get_a, get_b = compute_type_size(a.type.element), a.get_value, b.get_value
    if operator_symbol == "-" and a.type == b.type:
        return create_expression(INT64, lambda: (get_a() - get_b()) // element_size, a, b)
    stride_bytes = element_size if operator_symbol == "+" else -element_size
    return create_expression(a.type, lambda: get_a() + get_b() * stride_bytes, a, require_integer(b))


def _compile_logical_op(operator_symbol: str, a: CompiledExpression, b: CompiledExpression) -> CompiledExpression:
    get_a, get_b = compile_condition(a), compile_condition(b)
    return create_expression(
        BOOL,
        (lambda: bool(get_a() and get_b())) if operator_symbol == "&&" else (lambda: bool(get_a() or get_b())),
        a,
        b,
    )


def compile_binary_op(operator_symbol: str, a: CompiledExpression, b: CompiledExpression) -> CompiledExpression:
    if operator_symbol in ("&&", "||"):
        return _compile_logical_op(operator_symbol, a, b)
    if isinstance(a.type, PointerType) or isinstance(b.type, PointerType):
        return _compile_pointer_arithmetic(operator_symbol, a, b)
    if operator_symbol in _SHIFT_OPERATORS:
        dtype = promote_type(get_numeric_type(a))
        return _compile_wrapping_op(
            dtype,
            _create_checked_shift(_SHIFT_OPERATORS[operator_symbol], dtype.bits),
            require_integer(a),
            require_integer(b),
        )
    dtype = compute_common_type(get_numeric_type(a), get_numeric_type(b))
    a, b = convert_value(a, dtype), convert_value(b, dtype)
    if compare_values := _COMPARISON_OPERATORS.get(operator_symbol):
        return apply_function(
            BOOL, (lambda x, y: bool(compare_values(x, y))) if dtype.is_float else compare_values, a, b
        )
    if dtype.is_float and operator_symbol in _FLOAT_OPERATORS:
        return apply_function(dtype, _FLOAT_OPERATORS[operator_symbol], a, b)
    return _compile_wrapping_op(dtype, _INTEGER_OPERATORS[operator_symbol], require_integer(a), b)


def compile_unary_op(operator_symbol: str, value: CompiledExpression) -> CompiledExpression:
    if operator_symbol == "!":
        get_value = compile_condition(value)
        return create_expression(BOOL, lambda: not get_value(), value)
    dtype = promote_type(get_numeric_type(value))
    if operator_symbol == "~":
        return _compile_wrapping_op(dtype, operator.xor, require_integer(value), create_constant(dtype, -1))
    if operator_symbol == "+":
        return convert_value(value, dtype)
    return (
        apply_function(dtype, np.negative, value)
        if dtype.is_float
        else compile_binary_op("-", create_constant(dtype, 0), value)
    )


def compile_conditional(cond: CompiledExpression, a: CompiledExpression, b: CompiledExpression) -> CompiledExpression:
    if isinstance(a.type, DType) and isinstance(b.type, DType):
        type_: Type = compute_common_type(a.type, b.type)
    else:
        type_ = b.type if isinstance(a.type, DType) else a.type
    evaluate_condition, get_a, get_b = (
        compile_condition(cond),
        convert_value(a, type_).get_value,
        convert_value(b, type_).get_value,
    )
    return create_expression(type_, lambda: get_a() if evaluate_condition() else get_b(), cond, a, b)
