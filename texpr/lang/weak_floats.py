"""Selects the precision of arithmetic on Python floats, indices and sizes whose result is not a float64.

The default is float32, which is fastest on vector units. float64 is used if float32 could lose integer digits that the
result depends on.
"""

import math

from texpr.ir.dtypes import FLOAT64
from texpr.ir.expr import Constant, Node, iterate_postorder
from texpr.ir.op_table import get_op_definition

_MAX_EXACT_INTEGER = 2**24
"""float32 represents every integer up to this magnitude."""


def needs_float64(root: Node, is_discretized: bool = False) -> bool:
    """Return whether float32 is too imprecise for `root`.

    `is_discretized` indicates that `root` is the operand of a comparison or of a cast to an integer.
    """
    magnitudes: dict[Node, float] = {}
    for node in iterate_postorder([root], lambda node: node.dtype is FLOAT64):
        magnitudes[node] = _estimate_magnitude(node, [magnitudes[arg] for arg in node.args if arg in magnitudes])
    large_nodes = {node for node, magnitude in magnitudes.items() if magnitude > _MAX_EXACT_INTEGER}
    if is_discretized and root in large_nodes:
        return True
    return any(_is_precision_sensitive(node, large_nodes, magnitudes) for node in magnitudes)


def _is_precision_sensitive(node: Node, large_nodes: set[Node], magnitudes: dict[Node, float]) -> bool:
    if node.op in ("add", "sub"):  # Two large operands may cancel.
        return any(arg in large_nodes for arg in node.args) and all(
            magnitudes[arg] > _MAX_EXACT_INTEGER / 2 for arg in node.args
        )
    if node.op == "pow":  # The exponent amplifies the rounding error of the base, and its parity determines the sign.
        return node.args[1] in large_nodes
    return get_op_definition(node.op).is_ill_conditioned and node.args[0] in large_nodes


def _estimate_magnitude(node: Node, operand_magnitudes: list[float]) -> float:
    """Return the largest magnitude that `node` or an integer that it scales may have. Infinite literals count as 0."""
    if isinstance(node, Constant):
        return abs(node.value) if math.isfinite(node.value) else 0
    match node.op:
        case "cast":
            return max(-node.args[0].lo, node.args[0].hi)
        case "add" | "sub":
            return sum(operand_magnitudes)
        case "mul":
            return max(*operand_magnitudes, math.prod(operand_magnitudes))
        case "div" if isinstance(node.args[1], Constant) and operand_magnitudes[1]:
            return max(operand_magnitudes[0], operand_magnitudes[0] / operand_magnitudes[1])
        case "pow" if isinstance(node.args[1], Constant) and node.args[1].value > 1:
            return (
                math.inf
                if math.log2(operand_magnitudes[0] or 1) * operand_magnitudes[1] > math.log2(_MAX_EXACT_INTEGER)
                else _MAX_EXACT_INTEGER
            )
        case op if get_op_definition(op).has_unit_range:
            return 1
    return max(operand_magnitudes, default=0)
