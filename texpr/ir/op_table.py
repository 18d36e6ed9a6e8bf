"""The op table: one `OpDefinition` for each op name.

This module defines the target-independent ops. Back ends and extensions add theirs with `register_op`. `expr` imports
this module, so its rules take types, intervals and arrays. Constant folding has separate rules, in `constant_folding`,
so that the reference interpreter is an independent check of them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from texpr.errors import DefinitionError, IRError
from texpr.ir.dtypes import BOOL, INT32, INT64, UINT64, DType


class Interval(Protocol):
    """Inclusive bounds on an operand of type `dtype`. They are undefined for a float."""

    @property
    def dtype(self) -> DType: ...
    @property
    def lo(self) -> int: ...
    @property
    def hi(self) -> int: ...


class Syntax(NamedTuple):
    """A Python operator: prefix for a unary op, and infix for a binary op. `precedence` follows Python's order."""

    symbol: str
    precedence: int


type Bounds = tuple[int, int]
type TypeRule = Callable[[DType, Sequence[DType]], bool]
type OpLevel = Literal["definition", "loop", "target"]

NOT_PRECEDENCE, COMPARISON_PRECEDENCE, UNARY_PRECEDENCE, ATOM_PRECEDENCE = 3, 4, 11, 13


@dataclass(frozen=True)
class OpDefinition:
    """The rules and properties of one op."""

    name: str
    arity: int | None
    """The number of operands, or None if it varies."""
    type_rule: TypeRule
    """`type_rule(result_dtype, operand_dtypes)` returns whether the op is defined for these types."""
    level: OpLevel = "definition"
    """The first IR level with this op: definitions, the loop IR, or the legalized expressions of a back end."""
    range_rule: Callable[..., Bounds | None] | None = None
    """Maps each operand's `Interval` to inclusive bounds on the result before wrapping, or to None if unknown.

    It is called only if the operands and the result are integers or bools.
    """
    evaluate: Callable[..., ArrayLike] | None = None
    """Maps NumPy operands to the result, for the reference interpreter."""
    decompose: Callable[..., object] | None = None
    """Maps operand nodes to an equivalent node of other ops, or to None if there is none for their types."""
    derivative: Callable[..., Sequence[object]] | None = None
    """Maps the result node and the operand nodes to the partial derivative for each operand."""
    syntax: Syntax | None = None
    """How the op is printed. The default is a call, `name(operands)`."""
    bool_syntax: Syntax | None = None
    """Replaces `syntax` if the result is a bool."""
    is_math_function: bool = False
    """Whether the op is an expensive, approximated float function. The interpreter evaluates it in float64."""
    cost: int = 1
    """An estimate of the number of scalar instructions in one evaluation."""
    has_unit_range: bool = False
    """Whether the magnitude of the float result is at most 1."""
    is_ill_conditioned: bool = False
    """Whether the result depends on the least significant digits of a large first operand."""
    is_builtin: bool = False
    """Whether texpr defines the op. Every back end compiles any other op by its decomposition."""


_DEFINITIONS: dict[str, OpDefinition] = {}
_RESERVED_NAMES = ("buffer", "stage", "roots")  # These names are row kinds in a serialized definition.


def register_op(definition: OpDefinition) -> None:
    """Add `definition` to the table. An op cannot be redefined, because nodes and kernels are cached by op name."""
    name = definition.name
    if not name.isidentifier() or name in _RESERVED_NAMES:
        raise DefinitionError(f"an op name must be an identifier other than {', '.join(_RESERVED_NAMES)}, got {name!r}")
    if name in _DEFINITIONS:
        raise DefinitionError(f"the op {name!r} is already registered")
    _DEFINITIONS[name] = definition


def register_builtin_ops(*definitions: OpDefinition) -> None:
    for definition in definitions:
        register_op(replace(definition, is_builtin=True))


def set_decomposition(op: str, decompose: Callable[..., object]) -> None:
    """Set the decomposition of a built-in `op`. `decompose` builds nodes, so a higher-layer module defines it."""
    _DEFINITIONS[op] = replace(get_op_definition(op), decompose=decompose)


def get_op_definition(op: str) -> OpDefinition:
    try:
        return _DEFINITIONS[op]
    except KeyError:
        raise IRError(f"unknown op {op!r}; call register_op for it in this process") from None


def is_math_function(op: str) -> bool:
    return get_op_definition(op).is_math_function


def compute_op_range(op: str, dtype: DType, operands: Sequence[Interval]) -> Bounds:
    """Return inclusive bounds on the result of `op`, or the full range of `dtype` if the result may overflow."""
    range_rule = get_op_definition(op).range_rule
    if dtype.is_float:
        return 0, 0
    if range_rule is None or (dtype is BOOL and op != "select"):
        return dtype.limits
    for operand in operands:
        if operand.dtype.is_float:
            return dtype.limits
    return limit_range(range_rule(*operands), dtype)


def limit_range(bounds: Bounds | None, dtype: DType) -> Bounds:
    """Return `bounds` if `dtype` can represent them, and otherwise the full range of `dtype`."""
    min_value, max_value = limits = dtype.limits
    return limits if bounds is None or bounds[0] < min_value or bounds[1] > max_value else bounds


def has_uniform_type(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    """Return whether all `operand_dtypes` are `result_dtype`."""
    return all(dtype is result_dtype for dtype in operand_dtypes)


def has_uniform_float_type(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return result_dtype.is_float and has_uniform_type(result_dtype, operand_dtypes)


def has_uniform_integer_type(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return result_dtype.is_integer and has_uniform_type(result_dtype, operand_dtypes)


def has_uniform_numeric_type(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return result_dtype is not BOOL and has_uniform_type(result_dtype, operand_dtypes)


def has_uniform_bitwise_type(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return not result_dtype.is_float and has_uniform_type(result_dtype, operand_dtypes)


def has_comparison_types(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return result_dtype is BOOL and has_uniform_type(operand_dtypes[0], operand_dtypes)


def has_float_to_integer_types(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return result_dtype.is_integer and operand_dtypes[0].is_float


def _has_any_types(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return True


def _has_index_operands(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return has_uniform_type(INT64, operand_dtypes)


def _has_select_types(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return operand_dtypes[0] is BOOL and has_uniform_type(result_dtype, operand_dtypes[1:])


def _has_int32_types(result_dtype: DType, operand_dtypes: Sequence[DType]) -> bool:
    return result_dtype is INT32 and has_uniform_type(result_dtype, operand_dtypes)


def _compute_mul_range(a: Interval, b: Interval) -> Bounds:
    endpoint_products = (a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi)
    return min(endpoint_products), max(endpoint_products)


def _compute_floordiv_range(a: Interval, b: Interval) -> Bounds:
    if b.lo > 0:
        return min(a.lo // b.lo, a.lo // b.hi), max(a.hi // b.lo, a.hi // b.hi)
    magnitude = max(a.hi, -a.lo)
    return 0 if a.lo >= 0 and b.lo >= 0 else -magnitude, magnitude


def _compute_and_range(a: Interval, b: Interval) -> Bounds | None:
    return (0, min(operand.hi for operand in (a, b) if operand.lo >= 0)) if a.lo >= 0 or b.lo >= 0 else None


def _compute_or_range(a: Interval, b: Interval) -> Bounds | None:
    return (0, (1 << max(a.hi, b.hi).bit_length()) - 1) if a.lo >= 0 and b.lo >= 0 else None


def _compute_shl_range(a: Interval, b: Interval) -> Bounds | None:
    return (a.lo << b.lo, a.hi << b.hi) if a.lo >= 0 and b.lo >= 0 and b.hi < 64 else None


def _compute_shr_range(a: Interval, b: Interval) -> Bounds | None:
    return (0, a.hi >> min(max(b.lo, 0), 64)) if a.lo >= 0 else None


def _evaluate_sigmoid(x: NDArray[np.float64]) -> ArrayLike:
    result: ArrayLike = np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    return result


def _define_operator(
    name: str,
    type_rule: TypeRule,
    evaluate: np.ufunc,
    syntax: Syntax | None,
    range_rule: Callable[..., Bounds | None] | None = None,
    bool_syntax: Syntax | None = None,
    is_ill_conditioned: bool = False,
) -> OpDefinition:
    """Return the definition of an exact op, which has the arity of the ufunc `evaluate`."""
    return OpDefinition(
        name,
        evaluate.nin,
        type_rule,
        range_rule=range_rule,
        evaluate=evaluate,
        syntax=syntax,
        bool_syntax=bool_syntax,
        is_ill_conditioned=is_ill_conditioned,
    )


def _define_math_function(name: str, evaluate: Callable[..., ArrayLike], cost: int, arity: int = 1) -> OpDefinition:
    return OpDefinition(name, arity, has_uniform_float_type, evaluate=evaluate, is_math_function=True, cost=cost)


# The interpreter and the printer handle the structural ops directly, and the verifier checks their fields.
register_builtin_ops(
    OpDefinition("const", 0, _has_any_types),
    OpDefinition("var", 0, _has_any_types),
    OpDefinition("load", None, _has_index_operands),
    # `reduce` is the result tuple of a reduction, and `item` is one element of that tuple; see `reduction`.
    OpDefinition("reduce", None, _has_any_types),
    OpDefinition("item", 1, _has_any_types),
    # `fail` raises `BoundsError` when evaluated. The operands are the index and the extent.
    OpDefinition("fail", 2, _has_index_operands),
    # `within` returns its operand, which is assumed to lie in the node's range.
    OpDefinition("within", 1, has_uniform_type, evaluate=np.asarray),
    # `select` evaluates only the selected operand.
    OpDefinition("select", 3, _has_select_types, range_rule=lambda _, a, b: (min(a.lo, b.lo), max(a.hi, b.hi))),
    OpDefinition("cast", 1, _has_any_types, range_rule=lambda a: (a.lo, a.hi)),
    OpDefinition("bitcast", 1, lambda result, operands: result.bits == operands[0].bits),
)

# These are the arithmetic ops. `min` and `max` propagate NaN.
register_builtin_ops(
    _define_operator("add", has_uniform_numeric_type, np.add, Syntax("+", 9), lambda a, b: (a.lo + b.lo, a.hi + b.hi)),
    _define_operator(
        "sub", has_uniform_numeric_type, np.subtract, Syntax("-", 9), lambda a, b: (a.lo - b.hi, a.hi - b.lo)
    ),
    _define_operator("mul", has_uniform_numeric_type, np.multiply, Syntax("*", 10), _compute_mul_range),
    _define_operator("div", has_uniform_float_type, np.divide, Syntax("/", 10)),
    _define_operator(
        "floordiv",
        has_uniform_numeric_type,
        np.floor_divide,
        Syntax("//", 10),
        _compute_floordiv_range,
        is_ill_conditioned=True,
    ),
    _define_operator(
        "mod",
        has_uniform_numeric_type,
        np.mod,
        Syntax("%", 10),
        lambda _, b: (min(b.lo + 1, 0), max(b.hi - 1, 0)),
        is_ill_conditioned=True,
    ),
    _define_operator(
        "neg", has_uniform_numeric_type, np.negative, Syntax("-", UNARY_PRECEDENCE), lambda a: (-a.hi, -a.lo)
    ),
    _define_operator("abs", has_uniform_numeric_type, np.abs, None, lambda a: (max(a.lo, -a.hi, 0), max(a.hi, -a.lo))),
    _define_operator("min", has_uniform_type, np.minimum, None, lambda a, b: (min(a.lo, b.lo), min(a.hi, b.hi))),
    _define_operator("max", has_uniform_type, np.maximum, None, lambda a, b: (max(a.lo, b.lo), max(a.hi, b.hi))),
    # `dot2` and `dot4` add operand 2 to the dot product of operands 0 and 1, as 2 int16, or as 4 uint8 and 4 int8.
    OpDefinition("dot2", 3, _has_int32_types),
    OpDefinition("dot4", 3, _has_int32_types),
)

# These are the logical ops on bools, the bitwise ops on integers, and the comparisons.
register_builtin_ops(
    _define_operator(
        "and", has_uniform_bitwise_type, np.bitwise_and, Syntax("&", 7), _compute_and_range, Syntax("and", 2)
    ),
    _define_operator("or", has_uniform_bitwise_type, np.bitwise_or, Syntax("|", 5), _compute_or_range, Syntax("or", 1)),
    _define_operator("xor", has_uniform_bitwise_type, np.bitwise_xor, Syntax("^", 6), _compute_or_range),
    _define_operator(
        "not", has_uniform_bitwise_type, np.invert, Syntax("~", UNARY_PRECEDENCE), None, Syntax("not ", NOT_PRECEDENCE)
    ),
    _define_operator("shl", has_uniform_integer_type, np.left_shift, Syntax("<<", 8), _compute_shl_range),
    _define_operator("shr", has_uniform_integer_type, np.right_shift, Syntax(">>", 8), _compute_shr_range),
    _define_operator("lt", has_comparison_types, np.less, Syntax("<", COMPARISON_PRECEDENCE)),
    _define_operator("le", has_comparison_types, np.less_equal, Syntax("<=", COMPARISON_PRECEDENCE)),
    _define_operator("eq", has_comparison_types, np.equal, Syntax("==", COMPARISON_PRECEDENCE)),
    _define_operator("ne", has_comparison_types, np.not_equal, Syntax("!=", COMPARISON_PRECEDENCE)),
)

# These ops are functions of floats.
register_builtin_ops(
    _define_operator("floor", has_uniform_float_type, np.floor, None, is_ill_conditioned=True),
    _define_operator("ceil", has_uniform_float_type, np.ceil, None, is_ill_conditioned=True),
    _define_operator("round", has_uniform_float_type, np.rint, None, is_ill_conditioned=True),
    _define_operator("sqrt", has_uniform_float_type, np.sqrt, None),
    # `fma` is `a * b + c`, with one rounding or two.
    OpDefinition("fma", 3, has_uniform_float_type, evaluate=lambda a, b, c: a * b + c),
    _define_math_function("exp", np.exp, cost=20),
    _define_math_function("log", np.log, cost=20),
    _define_math_function("pow", np.power, cost=100, arity=2),
    replace(_define_math_function("tanh", np.tanh, cost=20), has_unit_range=True),
    replace(_define_math_function("erf", np.vectorize(math.erf, otypes=[np.float64]), cost=20), has_unit_range=True),
    replace(_define_math_function("sigmoid", _evaluate_sigmoid, cost=20), has_unit_range=True),
    replace(_define_math_function("sin", np.sin, cost=100), has_unit_range=True, is_ill_conditioned=True),
    replace(_define_math_function("cos", np.cos, cost=100), has_unit_range=True, is_ill_conditioned=True),
)

UNROLLED_REDUCTION_OPS = {"sum": "sum_of", "max": "max_of", "min": "min_of"}
"""The op of each reducer kind that combines its operands in any order. The first operand is the identity."""

# Lowering and the loop passes introduce these ops.
register_builtin_ops(
    *(OpDefinition(name, None, has_uniform_type, "loop") for name in UNROLLED_REDUCTION_OPS.values()),
    # `fast_min` and `fast_max` may assume that no operand is NaN.
    OpDefinition("fast_min", 2, has_uniform_float_type, "loop"),
    OpDefinition("fast_max", 2, has_uniform_float_type, "loop"),
    # `ctz` counts the trailing zero bits, and `popcount` the set bits.
    OpDefinition("ctz", 1, has_uniform_integer_type, "loop", range_rule=lambda a: (0, a.dtype.bits)),
    OpDefinition("popcount", 1, has_uniform_integer_type, "loop", range_rule=lambda a: (0, a.dtype.bits)),
    # `shuffle` returns its first operand's value in another lane. `ballot` returns a bitmask of the true lanes.
    OpDefinition("shuffle", 2, lambda result, operands: operands[0] is result and operands[1] is INT64, "loop"),
    OpDefinition("ballot", 1, lambda result, operands: result is UINT64 and operands[0] is BOOL, "loop"),
)
