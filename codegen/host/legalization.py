"""Legalizes operations that have no CPU instruction with the required semantics, by expanding them into formulas."""

from functools import cache

import numpy as np

from texpr.codegen import math_functions
from texpr.codegen.host.target import Host
from texpr.ir.decomposition import decompose_op
from texpr.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, SIGNED_DTYPES, DType
from texpr.ir.expr import (
    DOT_PRODUCT_LENGTHS,
    Node,
    Var,
    create_const,
    create_node,
    create_select,
    create_value_variable,
)
from texpr.ir.op_table import OpDefinition, has_float_to_integer_types, register_builtin_ops

# "truncate" is a float-to-integer conversion whose operand is within the range of the result type.
register_builtin_ops(OpDefinition("truncate", 1, has_float_to_integer_types, "target"))


@cache
def legalize_op(op: str, dtype: DType, operand_types: tuple[DType, ...], host: Host) -> tuple[list[Var], Node] | None:
    """Return the parameters and result of the formula for `op`, or None if `op` is legal on `host`."""
    args = [create_value_variable("x", operand_dtype) for operand_dtype in operand_types]
    if op == "cast":
        result = _legalize_cast(args[0], dtype, host.has_float16_conversion)
    elif op in ("floordiv", "mod") and dtype.is_float:
        result = math_functions.build_float_divmod(*args)[op == "mod"]
    elif op == "pow" and host.has_fma:
        result = math_functions.build_pow(*args)
    elif op == "scale" and host.isa_level < 3:
        result = math_functions.build_ldexp(*args)
    elif DOT_PRODUCT_LENGTHS.get(op, 0) > host.machine.terms_per_word:
        result = _legalize_dot_product(DOT_PRODUCT_LENGTHS[op], *args)
    else:
        result = decompose_op(op, dtype, args)
    return None if result is None else (args, result)


def _legalize_dot_product(term_count: int, a: Node, b: Node, accumulator: Node) -> Node:
    term_bits = 32 // term_count
    for bit_offset in range(0, 32, term_bits):
        x, y = (operand << 32 - term_bits - bit_offset >> 32 - term_bits for operand in (a, b))
        accumulator += (x & 0xFF if term_count == 4 else x) * y
    return accumulator


def _legalize_cast(x: Node, dtype: DType, has_float16_conversion: bool) -> Node | None:
    if x.dtype.arithmetic_dtype is not x.dtype:
        if dtype is not FLOAT32:
            return x.cast(FLOAT32).cast(dtype)
        if x.dtype is BFLOAT16:
            return (x.bitcast(SIGNED_DTYPES[16]).cast(INT32) << 16).bitcast(FLOAT32)
        return None if has_float16_conversion else _convert_from_float16(x)
    if dtype is BOOL:
        return x.ne(0)
    if dtype.arithmetic_dtype is not dtype:
        if x.dtype is not FLOAT32:
            return (_convert_with_round_to_odd(x) if x.dtype is FLOAT64 and dtype is FLOAT16 else x.cast(FLOAT32)).cast(
                dtype
            )
        return (
            _convert_to_bfloat16(x) if dtype is BFLOAT16 else None if has_float16_conversion else _convert_to_float16(x)
        )
    return _build_saturating_cast(x, dtype) if x.dtype.is_float and dtype.is_integer else None


def _build_saturating_cast(x: Node, dtype: DType) -> Node:
    min_value, max_value = dtype.limits
    if dtype.bits < 32:
        clamped_value = create_select(
            x >= min_value,
            create_select(x <= max_value, x, max_value),
            create_select(x.eq(x), x.coerce_operand(min_value), 0),
        )
        return create_node("truncate", INT32, (clamped_value,)).cast(dtype)
    converted_value = create_select(
        x > min_value, create_node("truncate", dtype, (x,)), create_select(x.eq(x), create_const(min_value, dtype), 0)
    )
    return create_select(x >= max_value + 1, max_value, converted_value)


def _convert_with_round_to_odd(x: Node) -> Node:
    """Convert `x` to float32 with round-to-odd, which avoids a double rounding error in a second conversion."""
    nearest_value = x.cast(FLOAT32)
    round_trip_value = nearest_value.cast(FLOAT64)
    truncated_bits = nearest_value.bitcast(INT32) - (round_trip_value.apply_unary("abs") > x.apply_unary("abs")).cast(
        INT32
    )
    return (truncated_bits | round_trip_value.ne(x).cast(INT32)).bitcast(FLOAT32)


def _convert_to_bfloat16(x: Node) -> Node:
    bits = x.bitcast(INT32)
    rounded_bits = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return create_select(x.eq(x), rounded_bits, bits >> 16 | 0x40).cast(SIGNED_DTYPES[16]).bitcast(BFLOAT16)


def _convert_from_float16(x: Node) -> Node:
    bits = x.bitcast(SIGNED_DTYPES[16]).cast(INT32)
    shifted_bits = (bits & 0x7FFF) << 13
    finite_bits = (shifted_bits.bitcast(FLOAT32) * 2.0**112).bitcast(INT32)
    return (
        create_select(shifted_bits < 0x7C00 << 13, finite_bits, shifted_bits | 0x7F800000) | (bits & -(2**31))
    ).bitcast(FLOAT32)


def _convert_to_float16(x: Node) -> Node:
    magnitude = x.apply_unary("abs")
    bits = magnitude.bitcast(INT32)
    # Adding 0.5 shifts the rounded bits of a subnormal float16 into the low bits of the float32.
    subnormal_bits = (magnitude + 0.5).bitcast(INT32) - int(np.float32(0.5).view(np.int32))
    normal_bits = bits - (112 << 23) + 0xFFF + (bits >> 13 & 1) >> 13
    float16_bits = create_select(
        magnitude < 2.0**-14, subnormal_bits, create_select(x.eq(x), normal_bits.min(0x7C00), 0x7E00)
    )
    return (float16_bits | (x.bitcast(INT32) >> 16 & 0x8000)).cast(SIGNED_DTYPES[16]).bitcast(FLOAT16)
