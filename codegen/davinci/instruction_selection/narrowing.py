"""Rewrite operations to a narrower type where the result is exactly the same."""

import math
from collections.abc import Sequence
from dataclasses import replace

from texpr.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64
from texpr.ir.expr import Constant, Node, create_const, create_node, create_select, rebuild_node, rewrite_nodes
from texpr.ir.reduction import Reduction, ReductionItem, create_builtin_reduction
from texpr.ir.simplify import simplify_node

_EXACT_OPS = ("min", "max", "neg", "abs")
_SINGLY_ROUNDED_OPS = ("add", "sub", "mul", "div", "sqrt", "exp", "log")
"""The ops for which rounding to float32 and then to float16 equals float16 arithmetic.

This holds because float32 has more than twice the precision of float16.
"""
COMPARISONS = ("lt", "le", "eq", "ne")


def convert_exactly_to_float16(node: Node) -> Node | None:
    """Return a float16 expression with exactly the value of `node`, or None if no conversion rule applies."""
    if node.dtype is FLOAT16:
        return node
    if isinstance(node, Constant):
        float16_node = create_const(node.value, FLOAT16)
        return float16_node if float16_node.value == node.value or math.isnan(node.value) else None
    if node.dtype.bits <= 8:
        return node.cast(FLOAT16)
    return convert_exactly_to_float16(node.args[0]) if node.op == "cast" and node.dtype is FLOAT32 else None


def narrow_types(roots: Sequence[Node]) -> tuple[Node, ...]:
    return rewrite_nodes(
        roots, lambda node, args: simplify_node(_narrow_node(rebuild_node(node, args))), lambda node: node.has_load
    )


def _convert_nodes_to_float16(nodes: Sequence[Node]) -> tuple[Node, ...]:
    converted_nodes = [convert_exactly_to_float16(node) if node.dtype is FLOAT32 else None for node in nodes]
    return (
        ()
        if None in converted_nodes
        else tuple(float16_node for float16_node in converted_nodes if float16_node is not None)
    )


def _narrow_node(node: Node) -> Node:
    if isinstance(node, ReductionItem):
        return _narrow_reduction(node)
    if node.op in _EXACT_OPS and (float16_args := _convert_nodes_to_float16(node.args)):
        return create_node(node.op, FLOAT16, float16_args).cast(FLOAT32)
    if node.op in COMPARISONS and (float16_args := _convert_nodes_to_float16(node.args)):
        return create_node(node.op, BOOL, float16_args)
    if (
        node.op == "select"
        and (float16_args := _convert_nodes_to_float16(node.args[1:]))
        and any(float16_node.has_load for float16_node in float16_args)
    ):
        return create_select(node.args[0], *float16_args).cast(FLOAT32)
    is_rounding = node.op == "cast" and node.dtype is FLOAT16 and node.args[0].op in _SINGLY_ROUNDED_OPS
    if is_rounding and (float16_args := _convert_nodes_to_float16(node.args[0].args)):
        return create_node(node.args[0].op, FLOAT16, float16_args)
    return node


def _narrow_reduction(reduction_item: ReductionItem) -> Node:
    reduction = Reduction.from_node(reduction_item.reduce_node)
    kind, term = reduction.reducer.kind, reduction.terms[0]

    def rebuild_reduction(kind: str, narrowed_term: Node) -> tuple[Node, ...]:
        narrowed_reduction = create_builtin_reduction(kind, reduction.axes, narrowed_term, reduction.where)
        is_same_shape = (
            len(narrowed_reduction.terms) == len(reduction.terms) == 1
            or narrowed_reduction.terms[1].dtype is reduction.terms[1].dtype
        )
        return (
            replace(narrowed_reduction, terms=(narrowed_term, *reduction.terms[1:])).create_results()
            if is_same_shape
            else ()
        )

    if kind in ("any", "all"):
        return rebuild_reduction("max" if kind == "any" else "min", term.cast(FLOAT16))[0] > 0
    is_extremum = kind.removeprefix("arg") in ("max", "min")
    if (
        is_extremum
        and term.dtype is not FLOAT16
        and (float16_node := convert_exactly_to_float16(term)) is not None
        and (results := rebuild_reduction(kind, float16_node))
    ):
        if term.dtype is BOOL and reduction_item.index == 0:
            return results[0] > 0
        return (
            results[reduction_item.index].cast(reduction_item.dtype)
            if term.dtype.is_float or term.dtype.bits <= 8
            else reduction_item
        )
    term_count = math.prod(var.hi + 1 for var in reduction.axes)
    if (
        kind == "sum"
        and term.dtype is INT64
        and term.op == "cast"
        and max(-term.lo, term.hi) * term_count <= INT32.limits[1]
    ):
        return rebuild_reduction(kind, term.cast(INT32))[0].cast(INT64)
    return reduction_item
