"""Interval analysis: the values that an index expression takes over the ranges of some of its variables.

`compute_interval` is conservative, so legality and buffer sizes may depend on it. The two `estimate` functions describe
one tile at an arbitrary position, and are for cost models only.
"""

from collections.abc import Mapping, Set
from fractions import Fraction
from typing import NamedTuple

from texpr.ir.affine import AffineForm, get_affine_form
from texpr.ir.expr import ZERO, Node, Var, create_const, get_loop_variables, iterate_postorder
from texpr.ir.simplify import simplify_node


def compute_interval(index: Node, relaxed_variables: Set[Var]) -> tuple[Node, Node]:
    """Return inclusive bounds on `index` over the ranges of `relaxed_variables`.

    The bounds depend only on the other variables, and contain no loads. They are exact if `index` is affine in
    `relaxed_variables`, and conservative otherwise.
    """
    index = simplify_node(index)
    intervals: dict[Node, tuple[Node, Node]] = {}

    def has_relaxed_variable(node: Node) -> bool:
        return node.dtype is index.dtype and (node.has_load or not relaxed_variables.isdisjoint(node.free_variables))

    for node in iterate_postorder([index], has_relaxed_variable):
        lo, hi = _compute_node_interval(node, intervals)
        intervals[node] = simplify_node(lo), simplify_node(hi)
    return intervals.get(index, (index, index))


def _compute_node_interval(node: Node, intervals: dict[Node, tuple[Node, Node]]) -> tuple[Node, Node]:
    def get_interval(operand: Node) -> tuple[Node, Node]:
        return intervals.get(operand, (operand, operand))

    form = get_affine_form(node)
    if node not in form.terms and form.is_exact():
        lo = hi = AffineForm({}, form.offset)
        for atom, coefficient in form.terms.items():
            endpoints = get_interval(atom) if coefficient > 0 else get_interval(atom)[::-1]
            lo, hi = lo + get_affine_form(endpoints[0]) * coefficient, hi + get_affine_form(endpoints[1]) * coefficient
        return lo.to_node(), hi.to_node()
    if isinstance(node, Var) and node.optional_extent is not None:
        return ZERO, node.extent - 1
    match node.op, node.args:
        case "floordiv", (a, b) if b not in intervals and b.lo >= 0:
            return get_interval(a)[0] // b, get_interval(a)[1] // b
        case "mod", (_, b) if b not in intervals and b.lo >= 0:
            return ZERO, (b - 1).max(0)
        case "min" | "max", (a, b):
            (a_lo, a_hi), (b_lo, b_hi) = get_interval(a), get_interval(b)
            return a_lo.apply_binary(node.op, b_lo), a_hi.apply_binary(node.op, b_hi)
        case "abs", (a,) if a.lo > node.dtype.limits[0]:
            return get_interval(a)[0].max(-get_interval(a)[1]).max(0), get_interval(a)[1].max(-get_interval(a)[0])
        case "select", (_, a, b):
            return get_interval(a)[0].min(get_interval(b)[0]), get_interval(a)[1].max(get_interval(b)[1])
        case "mul", (a, b) if a.lo >= 0 and b.lo >= 0 and node.hi < 2**62:
            return get_interval(a)[0] * get_interval(b)[0], get_interval(a)[1] * get_interval(b)[1]
    return create_const(node.lo), create_const(node.hi)


class ScaledInterval(NamedTuple):
    """A tile of `range(start, stop)` accesses the indices `range(scale * start + lo, scale * stop + hi)`."""

    scale: Fraction
    lo: int
    hi: int


def estimate_scaled_interval(
    index: Node, axis: Var, relaxed_variables: Set[Var], halo: int = 0
) -> ScaledInterval | None:
    """Return the interval that `index` covers relative to a tile of `axis` that is extended by `halo` iterations.

    Clamps are ignored. Return None unless `index` increases linearly with `axis`, and otherwise depends only on
    `relaxed_variables`.
    """
    index = _strip_clamps(index)
    if index.op == "floordiv" and index.args[0] is axis and (divisor := index.args[1]).lo == divisor.hi > 0:
        return ScaledInterval(Fraction(1, divisor.hi), 0, -(-halo // divisor.hi))
    if index.has_load or (decomposition := get_affine_form(index).extract_coefficient(axis)) is None:
        return None
    stride, remainder = decomposition
    if stride <= 0 or not remainder.to_node().free_variables <= relaxed_variables:
        return None
    lo, hi = remainder.compute_bounds()
    return ScaledInterval(Fraction(stride), lo, max(hi - stride + 1, lo) + halo * stride)


def _strip_clamps(index: Node) -> Node:
    while index.op in ("min", "max") and len(operands := [arg for arg in index.args if get_loop_variables(arg)]) == 1:
        index = operands[0]
    return index


def estimate_interval_extent(index: Node, tile_sizes: Mapping[Var, int]) -> int:
    """Return the extent of the interval that `index` covers in one tile. An axis not in `tile_sizes` is not tiled.

    The extent is exact if `index` is affine. The tile is assumed to start at a multiple of each divisor.
    """
    extent = 1
    for atom, coefficient in get_affine_form(index).terms.items():
        if atom.op == "floordiv" and (divisor := atom.args[1]).is_const and divisor.hi > 0:
            atom_extent = -(-estimate_interval_extent(atom.args[0], tile_sizes) // divisor.hi)
        elif isinstance(atom, Var) and atom in tile_sizes:
            atom_extent = tile_sizes[atom]
        else:
            atom_extent = atom.hi - atom.lo + 1
        extent += abs(coefficient) * (atom_extent - 1)
    return extent
