"""Contraction matching: recognize sums of products, and classify axes by the operands that they index.

The matchers are target-independent. A caller specifies which casts it can ignore, and checks the operand types.
"""

from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import NamedTuple

from texpr.ir.expr import Constant, Node, Var
from texpr.ir.reduction import Reduction

type OperandVariables = Sequence[Container[Var]]
"""For each operand of a contraction, the variables that it depends on."""


class GuardedValue(NamedTuple):
    """An expression that equals `value` where all `guards` hold, and 0 elsewhere. The outermost guard is first."""

    value: Node
    guards: tuple[Node, ...] = ()


def split_zero_guards(node: Node) -> GuardedValue:
    """Separate the conditions of the outer `select(guard, value, 0)` nodes from the value that they guard."""
    guards = []
    while node.op == "select" and isinstance(node.args[2], Constant) and node.args[2].value == 0:
        guards.append(node.args[0])
        node = node.args[1]
    return GuardedValue(node, tuple(guards))


def _strip_casts(node: Node, is_removable: Callable[[Node, Node], bool]) -> Node:
    while node.op == "cast" and is_removable(node.args[0], node):
        node = node.args[0]
    return node


def strip_range_preserving_casts(node: Node) -> Node:
    """Return `node` without the outer integer casts that preserve the value range of their operand."""

    def is_range_preserving(operand: Node, cast_node: Node) -> bool:
        return (
            operand.dtype.is_integer
            and cast_node.dtype.is_integer
            and (operand.lo, operand.hi) == (cast_node.lo, cast_node.hi)
        )

    return _strip_casts(node, is_range_preserving)


def strip_widening_casts(node: Node) -> Node:
    """Return `node` without the outer casts to a wider dtype that represents every value of the operand's dtype."""

    def is_widening(operand: Node, cast_node: Node) -> bool:
        return (
            cast_node.dtype.bits > operand.dtype.bits
            and operand.dtype.is_float == cast_node.dtype.is_float
            and (operand.dtype.kind, cast_node.dtype.kind) != ("int", "uint")
        )

    return _strip_casts(node, is_widening)


def match_sum_of_products(
    reduction: Reduction, strip_term_casts: Callable[[Node], Node], allow_guards: bool = False
) -> GuardedValue | None:
    """Return the `mul` node that `reduction` sums, or None if it is not a sum of products.

    `strip_term_casts` removes the casts that may enclose the product. With `allow_guards`, `select` nodes that replace
    the term by 0 may enclose those casts.
    """
    term, guards = split_zero_guards(reduction.terms[0]) if allow_guards else GuardedValue(reduction.terms[0])
    term = strip_term_casts(term)
    return GuardedValue(term, guards) if reduction.reducer.kind == "sum" and term.op == "mul" else None


def match_integer_product(reduction: Reduction) -> Node | None:
    """Return the `mul` node that `reduction` sums if it is an unguarded integer product, or else None."""
    product = match_sum_of_products(reduction, strip_range_preserving_casts)
    return product.value if product is not None and product.value.dtype.is_integer else None


def find_dependent_operands(axes: Collection[Var], operands: OperandVariables) -> set[int]:
    """Return the indices of the `operands` that depend on at least one of `axes`."""
    return {index for index, variables in enumerate(operands) if any(var in variables for var in axes)}


def find_exclusive_axes(axes: Iterable[Var], operands: OperandVariables, operand_index: int) -> list[Var]:
    """Return the `axes` that index only operand `operand_index`, such as the row axes of a matrix product."""
    return [var for var in axes if find_dependent_operands([var], operands) == {operand_index}]


def find_reuse_pairs(axes: Iterable[Var], operands: OperandVariables) -> list[tuple[Var, Var]]:
    """Return the ordered pairs of `axes` that index disjoint, non-empty sets of `operands`.

    In a tile over such a pair, each operand is reused along at least one axis.
    """
    operands_by_axis = {var: indices for var in axes if (indices := find_dependent_operands([var], operands))}
    return [
        (first_axis, second_axis)
        for first_axis in operands_by_axis
        for second_axis in operands_by_axis
        if operands_by_axis[first_axis].isdisjoint(operands_by_axis[second_axis])
    ]
