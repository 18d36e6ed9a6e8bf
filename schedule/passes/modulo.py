"""Rewrite modulo indices as selects, so that `partition_loops` finds an interior with contiguous loads."""

from collections.abc import Sequence

from texpr.ir.affine import get_affine_form
from texpr.ir.dtypes import INT64
from texpr.ir.expr import Node, create_select, rewrite_nodes
from texpr.ir.simplify import rebuild_simplified_node, simplify_node
from texpr.ir.statements import Block, map_expressions

_MIN_PERIOD = 16
"""The minimum constant modulus that is rewritten. Smaller moduli come from folded storage and cross-lane patterns."""


def rewrite_modulo_as_select(body: Block) -> Block:
    return map_expressions(body, _rewrite_expressions)


def _rewrite_expressions(roots: Sequence[Node]) -> Sequence[Node]:
    return rewrite_nodes(
        roots, lambda node, args: _convert_to_select(node if args == node.args else rebuild_simplified_node(node, args))
    )


def _convert_to_select(node: Node) -> Node:
    if node.op != "mod" or node.dtype is not INT64 or node.has_load:
        return node
    index, period = node.args
    if get_affine_form(index).offset == 0:
        return node
    if period.is_const:
        if period.integer_value < _MIN_PERIOD or index.hi - index.lo >= 2 * period.integer_value:
            return node
        # Undo the simplifier's rewrite of `(i - 1) % n` to `(i + n - 1) % n`.
        index -= (index.lo + index.hi) // 2 // period.integer_value * period.integer_value
    return simplify_node(create_select((index >= 0) & (index < period), index, node))
