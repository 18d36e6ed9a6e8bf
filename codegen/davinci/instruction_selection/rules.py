"""Selection rules: map each operation to a vector instruction, or expand it into operations that have one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from texpr.codegen import math_functions
from texpr.codegen.davinci.instruction_selection.narrowing import COMPARISONS
from texpr.codegen.davinci.instruction_selection.roots import expand_fractional_power, is_fractional_power
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.instructions.convert import SHORT_NAMES_BY_DTYPE
from texpr.codegen.davinci.legalization import RoundedInteger, create_rounded_integer
from texpr.ir.decomposition import decompose_op, is_extension_op
from texpr.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, UNSIGNED_DTYPES, DType
from texpr.ir.expr import (
    Constant,
    Load,
    Node,
    collect_loads,
    create_conjunction,
    create_node,
    create_select,
    create_short_circuit_and,
    iterate_postorder,
    split_conjuncts,
)

_INSTRUCTION_BY_OP = {"add": "vadd", "sub": "vsub", "mul": "vmul", "div": "vdiv", "max": "vmax", "min": "vmin"}
_INSTRUCTION_BY_OP |= {"abs": "vabs", "exp": "vexp", "log": "vln", "sqrt": "vsqrt"}
BITWISE_INSTRUCTIONS = {"and": "vand", "or": "vor", "not": "vnot"}
_ROUNDING_SUFFIXES = {"floor": "f", "ceil": "c", "round": "r"}
_FUNCTION_EXPANSIONS = {
    "tanh": math_functions.build_tanh,
    "erf": math_functions.build_erf,
    "sigmoid": math_functions.build_sigmoid,
}
_VECTOR_FLOAT_DTYPES = (FLOAT16, FLOAT32)


@dataclass(frozen=True)
class VectorOperation:
    """A selected operation. `name` is an instruction, the comparison of a `vsel`, or "bitcast" (a no-op)."""

    name: str
    operands: tuple[Node, ...]
    scalar: Node | None = None


UniformityPredicate = Callable[[Node], bool]
MatchResult = VectorOperation | Node | None


def has_instruction(op: str, dtype: DType) -> bool:
    return op in _INSTRUCTION_BY_OP and dtype.name in INSTRUCTIONS[_INSTRUCTION_BY_OP[op]].element_types


def match_instruction(node: Node, is_uniform: UniformityPredicate) -> MatchResult:
    """Return the vector operation for `node`, an equivalent expression to match, or None if it needs scalar code."""
    if is_extension_op(node.op):
        return decompose_op(node.op, node.dtype, node.args)
    if node.op == "cast":
        return _match_cast(node.args[0], node.dtype)
    if node.dtype.bits <= 8:
        promoted_node = _promote_to_float16(node)
        return None if promoted_node is None else _match_conversion(promoted_node, node.dtype)
    if node.op == "select":
        return _match_select(*node.args)
    if node.op == "bitcast":
        return VectorOperation("bitcast", node.args)
    if isinstance(node, RoundedInteger):
        return VectorOperation(f"vconv_f322s32{_ROUNDING_SUFFIXES[node.rounding_op]}", node.args)
    if node.dtype.is_integer:
        return _match_integer_op(node)
    return _match_float_op(node, is_uniform) if node.dtype in _VECTOR_FLOAT_DTYPES else None


def _match_float_op(node: Node, is_uniform: UniformityPredicate) -> MatchResult:
    op, (x, *other_args) = node.op, node.args or (node,)
    if op == "sub" and is_uniform(other_args[0]):
        return VectorOperation("vadds", (x,), -other_args[0])
    if op in ("add", "mul") and any(map(is_uniform, node.args)):
        vector_operand, scalar_operand = sorted(node.args, key=is_uniform)
        return VectorOperation(f"v{op}s", (vector_operand,), scalar_operand)
    if op == "max" and node.dtype is FLOAT16 and other_args[0] is x.coerce_operand(0):
        return VectorOperation("vrelu", (x,))
    if has_instruction(op, node.dtype):
        return VectorOperation(_INSTRUCTION_BY_OP[op], node.args)
    if op == "neg":
        return x * -1
    if op == "fma":
        return x * other_args[0] + other_args[1]
    if op == "copysign" and node.dtype is FLOAT32:
        sign_mask = INT32.limits[0]
        return (x.bitcast(INT32) & ~sign_mask | other_args[0].bitcast(INT32) & sign_mask).bitcast(FLOAT32)
    if op in _ROUNDING_SUFFIXES and node.dtype is FLOAT32:
        rounded_value = create_rounded_integer(x, op).cast(FLOAT32).apply_binary("copysign", x)
        return create_select(x.apply_unary("abs") < 2**23, rounded_value, x)
    if is_fractional_power(node) and isinstance(exponent := other_args[0], Constant):
        return expand_fractional_power(x, exponent.value)
    return (
        _FUNCTION_EXPANSIONS[op](x, lambda exp_argument: exp_argument.apply_unary("exp"))
        if op in _FUNCTION_EXPANSIONS
        else None
    )


def _match_integer_op(node: Node) -> MatchResult:
    if node.op in BITWISE_INSTRUCTIONS and node.dtype.size_bytes <= 4:
        return VectorOperation(BITWISE_INSTRUCTIONS[node.op], node.args)
    if has_instruction(node.op, node.dtype):
        return VectorOperation(_INSTRUCTION_BY_OP[node.op], node.args)
    if node.dtype is INT32 and node.op in ("neg", "abs"):
        return 0 - node.args[0] if node.op == "neg" else node.args[0].max(-node.args[0])
    if node.dtype is UNSIGNED_DTYPES[32] and node.op in ("add", "sub", "mul"):
        return create_node(node.op, INT32, tuple(arg.bitcast(INT32) for arg in node.args)).bitcast(node.dtype)
    return None


def _promote_to_float16(node: Node) -> Node | None:
    """Return the bool or 8-bit operation `node` computed in float16, which is exact for these types, or None."""
    args = [arg.cast(FLOAT16) for arg in node.args]
    if node.op in ("min", "max"):
        return args[0].apply_binary(node.op, args[1])
    if node.op == "select":
        return create_select(node.args[0], args[1], args[2])
    if node.dtype is not BOOL:
        return None
    if node.op in ("and", "or", "xor", "not"):
        first_operand, last_operand = args[0], args[-1]
        expansions = {
            "and": first_operand.min(last_operand),
            "or": first_operand.max(last_operand),
            "xor": (first_operand - last_operand).apply_unary("abs"),
            "not": 1 - first_operand,
        }
        return expansions[node.op]
    return (
        create_select(node, node.cast(FLOAT16).coerce_operand(1), 0)
        if _convert_to_float_comparison(node) is not None
        else None
    )


def _convert_to_float_comparison(cond: Node) -> Node | None:
    if cond.op == "cast" and cond.args[0].dtype.is_float:
        cond = cond.args[0].ne(0)
    if cond.op not in COMPARISONS:
        return None
    dtype = cond.args[0].dtype
    if dtype in _VECTOR_FLOAT_DTYPES:
        return cond
    is_exact_in_float32 = dtype is INT32 and all(max(-arg.lo, arg.hi) <= 2**24 for arg in cond.args)
    float_dtype = FLOAT16 if dtype.bits <= 8 else FLOAT32 if is_exact_in_float32 else None
    return (
        None if float_dtype is None else create_node(cond.op, BOOL, tuple(arg.cast(float_dtype) for arg in cond.args))
    )


def _match_cast(x: Node, target_dtype: DType) -> MatchResult:
    if target_dtype is BOOL:
        return x.ne(0)
    if x.dtype.bits <= 8:
        if target_dtype is not FLOAT16:
            return (
                x.cast(FLOAT16).cast(target_dtype)
                if target_dtype in (FLOAT32, INT32) or (x.dtype is BOOL and target_dtype.bits == 8)
                else None
            )
        if x.op == "cast" and x.dtype is BOOL:
            return x.args[0].ne(0).cast(FLOAT16)
        promoted_node = _promote_to_float16(x)
        return promoted_node if promoted_node is not None else _match_conversion(x, target_dtype)
    if x.dtype.is_integer and target_dtype.is_integer:
        return x.bitcast(target_dtype) if x.dtype.bits == target_dtype.bits else None
    if x.dtype is INT32 and target_dtype is FLOAT16:
        return x.cast(FLOAT32).cast(target_dtype)
    if x.dtype is FLOAT32 and target_dtype.bits == 8:
        return x.cast(INT32).cast(FLOAT32).cast(FLOAT16).cast(target_dtype)
    return _match_conversion(x, target_dtype)


def _match_conversion(x: Node, target_dtype: DType) -> VectorOperation | None:
    """Match the conversion of `x` to `target_dtype`. Float to integer truncates, and bool is treated as uint8."""
    short_dtype_names = [
        SHORT_NAMES_BY_DTYPE.get("uint8" if dtype is BOOL else dtype.name) for dtype in (x.dtype, target_dtype)
    ]
    instruction_name = f"vconv_{short_dtype_names[0]}2{short_dtype_names[1]}{'' if target_dtype.is_float else 'z'}"
    return VectorOperation(instruction_name, (x,)) if instruction_name in INSTRUCTIONS else None


def _match_select(cond: Node, a: Node, b: Node) -> MatchResult:
    """Match a data-dependent `select`. Both `a` and `b` are evaluated, so `cond` must not guard a load's bounds."""
    index_conds = [conjunct for conjunct in split_conjuncts(cond) if not conjunct.has_load]
    if not cond.has_load:
        return None
    if index_conds:
        data_cond = reduce(
            create_short_circuit_and, [conjunct for conjunct in split_conjuncts(cond) if conjunct.has_load]
        )
        return create_select(create_conjunction(index_conds), create_select(data_cond, a, b), b)
    has_index_comparison = any(
        node.op in COMPARISONS and node.args[0].dtype is INT64
        for node in iterate_postorder([cond], lambda child_node: not isinstance(child_node, Load))
    )
    if any(has_index_comparison or any(index.has_load for index in load.args) for load in collect_loads([a, b])):
        return None
    if a.dtype not in _VECTOR_FLOAT_DTYPES:
        float_dtype = FLOAT32 if a.dtype in (INT32, UNSIGNED_DTYPES[32]) else None
        return (
            None
            if float_dtype is None
            else create_select(cond, a.bitcast(float_dtype), b.bitcast(float_dtype)).bitcast(a.dtype)
        )
    comparison = _convert_to_float_comparison(cond)
    if comparison is None:
        comparison = cond.cast(FLOAT16).ne(0)
    left_operand, right_operand = comparison.args
    if left_operand.dtype is a.dtype:
        return VectorOperation(comparison.op, (left_operand, right_operand, a, b))
    if left_operand.dtype is FLOAT16:
        return VectorOperation(comparison.op, (left_operand.cast(FLOAT32), right_operand.cast(FLOAT32), a, b))
    return create_select(comparison, a.cast(FLOAT32), b.cast(FLOAT32)).cast(FLOAT16)
