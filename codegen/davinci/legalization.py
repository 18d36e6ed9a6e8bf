"""Legalize expressions: implement texpr's numeric semantics with the C operations of the scalar pipe."""

from collections.abc import Sequence

from texpr.codegen import math_functions
from texpr.ir.decomposition import decompose_op
from texpr.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, SIGNED_DTYPES
from texpr.ir.expr import Node, assume_range, create_node, create_select, rebuild_node, rewrite_nodes
from texpr.ir.op_table import (
    OpDefinition,
    has_float_to_integer_types,
    has_uniform_float_type,
    has_uniform_integer_type,
    is_math_function,
    register_builtin_ops,
)
from texpr.ir.simplify import simplify_node

register_builtin_ops(
    # "angle" returns its operand, and traps if the operand exceeds the range reduction limit of `sin` and `cos`.
    OpDefinition("angle", 1, has_uniform_float_type, "target"),
    # "to_integer" is a float-to-integer conversion with the rounding of `floor`, `ceil` or `round`.
    OpDefinition("to_integer", 1, has_float_to_integer_types, "target"),
    # These four ops are the C operators /, %, << and >>.
    *(OpDefinition(op, 2, has_uniform_integer_type, "target") for op in ("quotient", "remainder", "left", "right")),
)


class RoundedInteger(Node):
    """A "to_integer" node, which rounds its float32 operand and converts it to int32 in one instruction."""

    __slots__ = ("rounding_op",)
    rounding_op: str  # "floor", "ceil" or "round"

    @property
    def payload(self) -> str:
        return self.rounding_op

    def replace_args(self, args: tuple[Node, ...]) -> RoundedInteger:
        (x,) = args
        return create_rounded_integer(x, self.rounding_op)


def create_rounded_integer(x: Node, rounding_op: str) -> RoundedInteger:
    """Return `x` converted to int32, rounded as by `rounding_op`."""
    node = RoundedInteger()
    node.rounding_op = rounding_op
    return node.intern("to_integer", INT32, (x,), rounding_op)


def is_unsupported_op(node: Node) -> bool:
    return node.op == "pow" and node.dtype is FLOAT64


def legalize_expressions(roots: Sequence[Node]) -> tuple[Node, ...]:
    def legalize_node(node: Node, args: tuple[Node, ...]) -> Node:
        node = rebuild_node(node, args)
        legalized_node = _legalize_op(node)
        return (
            node
            if legalized_node is None
            else rewrite_nodes([legalized_node], legalize_node, lambda subexpression: subexpression not in args)[0]
        )

    return rewrite_nodes(roots, legalize_node)


def _legalize_op(node: Node) -> Node | None:
    op, dtype, args = node.op, node.dtype, node.args
    if is_math_function(op) and dtype is FLOAT16:
        return create_node(op, FLOAT32, tuple(arg.cast(FLOAT32) for arg in args)).cast(dtype)
    operands = (args[0].apply_unary("angle"),) if op in ("sin", "cos") else args
    if (decomposed_node := decompose_op(op, dtype, operands)) is not None:
        return decomposed_node
    if op == "scale":
        return math_functions.build_ldexp(*args)
    if isinstance(node, RoundedInteger):
        return args[0].apply_unary(node.rounding_op).cast(dtype)
    if op == "copysign":
        magnitude, sign = (arg.bitcast(SIGNED_DTYPES[dtype.bits]) for arg in args)
        return (magnitude & magnitude.dtype.limits[1] | sign & sign.dtype.limits[0]).bitcast(dtype)
    if op in ("floordiv", "mod"):
        return (math_functions.build_float_divmod if dtype.is_float else _divide_integers)(*args)[op == "mod"]
    if op in ("shl", "shr"):
        return _legalize_shift(op, *args)
    if op == "cast" and BFLOAT16 in (dtype, args[0].dtype) and FLOAT32 not in (dtype, args[0].dtype):
        return args[0].cast(FLOAT32).cast(dtype)
    return args[0].ne(0) if op == "cast" and dtype is BOOL else None


def _divide_integers(a: Node, b: Node) -> tuple[Node, Node]:
    if a.dtype is INT64 and b.is_const and b.integer_value > 0 and -(2**31) < a.lo < 0 and a.hi < 2**62:
        quotient_bias = -(a.lo // b.integer_value)
        quotient, remainder = _divide_integers(
            assume_range(a + quotient_bias * b.integer_value, 0, a.hi + quotient_bias * b.integer_value), b
        )
        return quotient - quotient_bias, remainder
    divisor = b if b.lo > 0 or b.hi < 0 else create_select(b.eq(0), 1, b)
    quotient, remainder = a.apply_binary("quotient", divisor), a.apply_binary("remainder", divisor)
    if a.lo < 0 or b.lo < 0:
        needs_floor_correction = remainder.ne(0) & ((remainder < 0) ^ (b < 0))
        quotient = quotient - needs_floor_correction.cast(a.dtype)
        remainder = create_select(needs_floor_correction, remainder + b, remainder)
    return quotient if divisor is b else create_select(b.eq(0), 0, quotient), remainder


def _legalize_shift(op: str, a: Node, shift_amount: Node) -> Node:
    """Return `a` shifted by `shift_amount`, guarding amounts outside [0, bit width), which are undefined in C."""
    is_in_range, max_shift_amount = simplify_node((shift_amount >= 0) & (shift_amount < a.dtype.bits)), a.dtype.bits - 1
    clamped_shift_amount = (
        shift_amount if is_in_range.lo else create_select(is_in_range, shift_amount, max_shift_amount)
    )
    shifted_value = a.apply_binary("left" if op == "shl" else "right", clamped_shift_amount)
    return (
        shifted_value
        if is_in_range.lo or (op == "shr" and a.dtype.kind == "int")
        else create_select(is_in_range, shifted_value, 0)
    )
