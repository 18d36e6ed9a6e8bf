"""Expands ops into other ops, with the decompositions in the op table."""

from collections.abc import Sequence

from texpr.errors import IRError
from texpr.ir.dtypes import DType
from texpr.ir.expr import Node, create_value_variable, iterate_postorder, rebuild_node, replace_nodes, rewrite_nodes
from texpr.ir.op_table import get_op_definition


def is_extension_op(op: str) -> bool:
    return not get_op_definition(op).is_builtin


def decompose_op(op: str, dtype: DType, args: Sequence[Node], enclosing_ops: Sequence[str] = ()) -> Node | None:
    """Return the decomposition of `op` on `args`, or None if it has none for their types.

    `enclosing_ops` are the extension ops whose decompositions contain this op.
    """
    if not is_extension_op(op):
        return _call_decomposition(op, dtype, args)
    if op in enclosing_ops:
        raise IRError(f"the decomposition of the op {op!r} is recursive; its enclosing ops are {list(enclosing_ops)}")
    # The rule receives variables, so that its result depends only on the operand types. Cache keys require this.
    parameters = [create_value_variable("x", arg.dtype) for arg in args]
    if (decomposition := _call_decomposition(op, dtype, parameters)) is None:
        return None
    if decomposition.has_load or decomposition.free_variables.difference(parameters):
        raise IRError(f"the decomposition of the op {op!r} must depend only on its operands")
    return replace_nodes(decompose_extension_ops([decomposition], (*enclosing_ops, op)), dict(zip(parameters, args)))[0]


def _call_decomposition(op: str, dtype: DType, args: Sequence[Node]) -> Node | None:
    decompose = get_op_definition(op).decompose
    result = None if decompose is None else decompose(*args)
    if result is None or (isinstance(result, Node) and result.dtype is dtype):
        return result
    raise IRError(f"the decomposition of the op {op!r} must return a {dtype} node or None, got {result!r}")


def decompose_extension_ops(roots: Sequence[Node], enclosing_ops: Sequence[str] = ()) -> tuple[Node, ...]:
    """Return `roots` with each extension op that has a decomposition replaced by it."""

    def decompose_node(node: Node, args: tuple[Node, ...]) -> Node:
        result = decompose_op(node.op, node.dtype, args, enclosing_ops) if is_extension_op(node.op) else None
        return rebuild_node(node, args) if result is None else result

    has_extension_op = any(is_extension_op(node.op) for node in iterate_postorder(roots))
    return rewrite_nodes(roots, decompose_node) if has_extension_op else tuple(roots)
