"""Rewrites operations that have no instruction as native operations, if a rewrite rule exists."""

from collections.abc import Sequence

from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.ir.decomposition import decompose_extension_ops
from texpr.ir.dtypes import INT32, INT64, SIGNED_DTYPES, DType
from texpr.ir.expr import ZERO, Constant, Node, assume_range, create_const, create_select, rebuild_node, rewrite_nodes
from texpr.ir.reduction import Reduce, Reduction
from texpr.ir.simplify import simplify_node

INSTRUCTIONS_BY_OP = {
    **{"add": "vvadd", "sub": "vvsub", "mul": "vvmul", "max": "vvmax", "shl": "vvsll", "shr": "vvsra"},
    **{"tanh": "vtanh", "sigmoid": "vsigm"},
}
_DIGIT_BITS = 16
_MIN_NORMAL_FLOAT32, _SUBNORMAL_SCALE = 2.0**-126, 2.0**64


def find_clamp_bound(node: Node) -> Constant | None:
    """Return the constant operand of the min or max `node` that fits in a register, or None."""
    constant_operands = (
        arg
        for arg in node.args
        if isinstance(arg, Constant) and (arg.dtype.is_float or _can_represent_range(INT32, arg.lo, arg.hi))
    )
    return next(constant_operands, None) if node.op in ("min", "max") else None


def is_native_operation(node: Node) -> bool:
    if node.op == "cast":
        cast_dtypes = node.dtype, node.args[0].dtype
        has_one_float = sum(dtype.is_float for dtype in cast_dtypes) == 1
        # A program has one format for each width, and a register cannot hold a 64-bit clamp bound.
        return not has_one_float or (
            cast_dtypes[0].bits != cast_dtypes[1].bits and max(dtype.bits for dtype in cast_dtypes) < 64
        )
    return node.op in INSTRUCTIONS_BY_OP or find_clamp_bound(node) is not None


def legalize_nodes(roots: Sequence[Node], evaluator: ConstantEvaluator) -> tuple[Node, ...]:
    def legalize_node(original_node: Node, args: tuple[Node, ...]) -> Node:
        node = rebuild_node(original_node, args)
        if node.dtype.is_float:
            legalized_node = _legalize_float_op(node, evaluator)
            return node if legalized_node is None else legalized_node
        legalized_node = _legalize_integer_op(node, evaluator) if node.dtype.is_integer else None
        return (
            node
            if legalized_node is None
            else assume_range(legalized_node, max(node.lo, legalized_node.lo), min(node.hi, legalized_node.hi))
        )

    return rewrite_nodes(decompose_extension_ops(roots), legalize_node, lambda node: node not in evaluator)


def expand_fma(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Return `roots` with each fused multiply-add replaced by a multiply and an add."""
    return rewrite_nodes(
        roots, lambda node, args: args[0] * args[1] + args[2] if node.op == "fma" else rebuild_node(node, args)
    )


def _can_represent_range(dtype: DType, lo: int, hi: int) -> bool:
    return dtype.limits[0] <= lo and hi <= dtype.limits[1]


def _legalize_float_op(node: Node, evaluator: ConstantEvaluator) -> Node | None:
    match node.op, node.args:
        case "neg", (x,):
            return x * -1
        case "abs", (x,):
            return x.max(x * -1) + 0.0  # Adding 0.0 converts -0.0 to 0.0.
        case "min", (a, b) if find_clamp_bound(node) is None:
            return (a * -1).max(b * -1) * -1
        case "div", (x, divisor) if divisor in evaluator:
            has_no_reciprocal = divisor.apply_unary("abs") < _MIN_NORMAL_FLOAT32
            return create_select(
                has_no_reciprocal, x * _SUBNORMAL_SCALE * (1 / (divisor * _SUBNORMAL_SCALE)), x * (1 / divisor)
            )
    return None


def _legalize_integer_op(node: Node, evaluator: ConstantEvaluator) -> Node | None:
    match node.op, node.args:
        case "neg", (x,):
            return 0 - x
        case "not", (x,):
            return -1 - x
        case "abs", (x,):
            return x if x.lo >= 0 else x.max(0 - x)
        case "min", (a, b) if find_clamp_bound(node) is None:
            return a + b - a.max(b)
        case "floordiv", (x, divisor) if divisor in evaluator:
            return _legalize_floor_division(x, divisor)
        case "mod", (x, divisor) if divisor in evaluator:
            quotient = _legalize_floor_division(x, divisor)
            return None if quotient is None else create_select(divisor.eq(0), 0, x - quotient * divisor)
        case "select", (cond, a, b) if (
            cond not in evaluator and cond.op in ("lt", "le") and cond.args[0].dtype.is_integer
        ):
            return _legalize_select(cond, a, b)
        case "item", (Reduce() as source,) if source.reducer.kind == "sum":
            return _assume_sum_range(node, Reduction.from_node(source))
    return None


def _assume_sum_range(node: Node, reduction: Reduction) -> Node | None:
    """Attach a range assumption to the sum `node`, if `reduction` cannot overflow. The range simplifies division."""
    lo, hi = min(reduction.terms[0].lo, 0), max(reduction.terms[0].hi, 0)
    for var in reduction.axes:
        lo, hi = lo * (var.hi + 1), hi * (var.hi + 1)
    return assume_range(node, lo, hi) if _can_represent_range(node.dtype, lo, hi) else None


def _legalize_select(cond: Node, if_true: Node, if_false: Node) -> Node | None:
    """Rewrite a select on the comparison `cond` as arithmetic on the sign bit of a non-overflowing difference."""
    a, b = cond.args
    if cond.op == "le" and isinstance(b, Constant) and b.value < b.dtype.limits[1]:
        b = create_const(b.value + 1, b.dtype)
    elif cond.op == "le":
        a, b, if_true, if_false = b, a, if_false, if_true
    lo, hi = min(a.lo - b.hi, a.lo, b.lo), max(a.hi - b.lo, a.hi, b.hi)
    for wide_dtype in SIGNED_DTYPES.values():
        if wide_dtype.bits >= a.dtype.bits and _can_represent_range(wide_dtype, lo, hi):
            difference = a.cast(wide_dtype) if b.lo == b.hi == 0 else a.cast(wide_dtype) - b.cast(wide_dtype)
            return if_false + (if_false - if_true) * (difference >> wide_dtype.bits - 1).cast(if_true.dtype)
    return None


def _legalize_floor_division(x: Node, divisor: Node) -> Node | None:
    max_magnitude = max(divisor.hi, -divisor.lo)
    if max_magnitude > 2**31 or x.hi > INT64.limits[1]:
        return None
    magnitude = assume_range(divisor.cast(INT64).apply_unary("abs").max(1), 1, max_magnitude)
    sign_mask = x >> x.dtype.bits - 1
    # Complementing a negative dividend, and then its quotient, rounds toward minus infinity.
    quotient = _divide_nonnegative_integer(
        x if x.lo >= 0 else assume_range(x.max(-1 - x), 0, max(x.hi, -1 - x.lo)), magnitude
    )
    if quotient is None:
        return None
    if x.lo < 0:
        quotient = quotient + sign_mask * (quotient + quotient + 1)
    negated_quotient = 0 - quotient - (x + quotient * divisor).min(1)
    return create_select(divisor > 0, quotient, create_select(divisor < 0, negated_quotient, 0))


def _divide_nonnegative_integer(x: Node, divisor: Node) -> Node | None:
    """Return exactly `x // divisor` by multiply and shift, for a non-negative `x` and a positive int64 `divisor`."""
    dividend_bits = x.hi.bit_length()
    if dividend_bits > 31:
        return _divide_integer_by_digits(x, divisor) if divisor.hi << _DIGIT_BITS <= 2**31 else None
    exponents = range((divisor.hi - 1).bit_length())
    shift = simplify_node(sum(((divisor > 1 << exponent).cast(INT64) for exponent in exponents), ZERO) + dividend_bits)
    multiplier = ((create_const(1) << shift) + divisor - 1) // divisor
    wide_dtype = INT32 if dividend_bits <= 15 else INT64
    return assume_range((x.cast(wide_dtype) * multiplier.cast(wide_dtype)) >> shift.cast(wide_dtype), 0, x.hi).cast(
        x.dtype
    )


def _divide_integer_by_digits(x: Node, divisor: Node) -> Node | None:
    high_quotient = _divide_nonnegative_integer(x >> _DIGIT_BITS, divisor)
    assert high_quotient is not None
    scaled_quotient: Node = high_quotient * 2**_DIGIT_BITS
    remainder = assume_range(x - scaled_quotient * divisor.cast(x.dtype), 0, (divisor.hi << _DIGIT_BITS) - 1)
    low_quotient = _divide_nonnegative_integer(remainder, divisor)
    assert low_quotient is not None
    return scaled_quotient + low_quotient
