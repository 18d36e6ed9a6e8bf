"""Footprint analysis: compute the region of a tensor that a set of reads accesses."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import reduce

from texpr.analysis.accesses import GuardedRead, compute_bounds_conditions
from texpr.analysis.intervals import compute_interval
from texpr.analysis.isl import IntegerSet, IslBudgetError
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import (
    TRUE,
    ZERO,
    Node,
    Var,
    create_conjunction,
    create_const,
    create_loop_variable,
    get_loop_variables,
    is_size,
    sort_nodes,
)
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.limits import MAX_ELEMENTS

_MAX_UNCLAMPED_EXTENT = 2**16


@dataclass(frozen=True)
class Interval:
    """One axis of a region: `extent` elements from `base`. The required range is [`first_index`, `last_index`].

    `extent` depends only on sizes, so that loops are rectangular and allocation sizes are known at function entry.
    """

    base: Node
    extent: Node
    first_index: Node
    last_index: Node

    @staticmethod
    def create_full_interval(axis_extent: Node) -> Interval:
        return Interval(ZERO, simplify_node(axis_extent), ZERO, simplify_node(axis_extent - 1))

    @property
    def variables(self) -> frozenset[Var]:
        return self.first_index.free_variables | self.last_index.free_variables


def compute_bounding_interval(indices: Iterable[Node], fixed_variables: Set[Var], axis_extent: Node) -> Interval:
    """Return the interval that `indices` access on an axis of extent `axis_extent`.

    All loop variables other than `fixed_variables` are relaxed to their full ranges.
    """
    index_bounds = [
        compute_interval(index, get_loop_variables(index) - fixed_variables) for index in dict.fromkeys(indices)
    ]
    lower_bound = simplify_node(reduce(Node.min, (lo for lo, _ in index_bounds)))
    upper_bound = simplify_node(reduce(Node.max, (hi for _, hi in index_bounds)))
    # A data-dependent index spans the full range of its dtype, so clamp it to prevent overflow in extent arithmetic.
    lower_bound = simplify_node(lower_bound.max(0)) if lower_bound.lo < -MAX_ELEMENTS else lower_bound
    upper_bound = simplify_node(upper_bound.min(axis_extent - 1)) if upper_bound.hi > MAX_ELEMENTS else upper_bound
    if not get_loop_variables(lower_bound) and not get_loop_variables(upper_bound):
        return _compute_invariant_interval(lower_bound, upper_bound, axis_extent)
    width = _compute_max_width(lower_bound, upper_bound)
    if (
        width is None
        or simplify_node(width >= axis_extent) is TRUE
        or (width.lo > _MAX_UNCLAMPED_EXTENT and not axis_extent.is_const)
    ):
        return Interval(ZERO, simplify_node(axis_extent), lower_bound, upper_bound)
    return Interval(lower_bound, width, lower_bound, upper_bound)


def _compute_invariant_interval(lower_bound: Node, upper_bound: Node, axis_extent: Node) -> Interval:
    """Return the interval for the loop-invariant bounds `lower_bound` and `upper_bound`.

    Symbolic bounds are widened to the full axis, because other conditions are expressed in terms of `axis_extent`.
    """
    stop = simplify_node((upper_bound + 1).min(axis_extent))
    if not stop.is_const and upper_bound.is_const and upper_bound.integer_value < _MAX_UNCLAMPED_EXTENT:
        stop = simplify_node(upper_bound + 1)
    if not stop.is_const:
        return Interval.create_full_interval(axis_extent)
    start = max(lower_bound.integer_value, 0) if lower_bound.is_const else 0
    return Interval(
        create_const(start),
        create_const(max(stop.integer_value - start, 0)),
        create_const(start),
        create_const(stop.integer_value - 1),
    )


def _compute_max_width(lower_bound: Node, upper_bound: Node) -> Node | None:
    if not get_affine_form(lower_bound).is_exact() or not get_affine_form(upper_bound).is_exact():
        return None
    width = simplify_node(upper_bound - lower_bound + 1)
    if not get_loop_variables(width):
        return width if not width.is_const or width.integer_value > 0 else ZERO
    try:
        bounds = IntegerSet().compute_bounds(width)
    except IslBudgetError:
        return None
    return create_const(max(bounds[1], 0)) if bounds and bounds[1] < 2**24 else None


def is_rectangular_access(read: GuardedRead, fixed_variables: Set[Var]) -> bool:
    """Return whether `read` trivially attains both bounds of every axis of its bounding box, independently."""
    used_variables: set[Node] = set()
    for index in read.load.args:
        dependent_terms = [
            atom
            for atom in get_affine_form(index).terms
            if get_loop_variables(atom) - fixed_variables and not atom.has_load
        ]
        if any(not isinstance(atom, Var) or atom in used_variables for atom in dependent_terms):
            return False
        used_variables.update(dependent_terms)
    load_bounds = compute_bounds_conditions(read.load)
    return all(
        cond.has_load or cond in load_bounds or used_variables.isdisjoint(cond.free_variables) for cond in read.guards
    )


def compute_hull_conditions(
    read: GuardedRead, fixed_variables: Set[Var], region: Sequence[Interval], point: dict[int, Node]
) -> list[Node]:
    """Return conditions on `point` that restrict the bounding box `region` to the convex hull of `read`."""
    shape = read.load.buffer.shape
    element_indices = {dim: create_loop_variable("cell", 0, shape[dim].hi) for dim in point}
    box_conditions = [
        (element_index >= region[dim].first_index)
        & (element_index <= region[dim].last_index)
        & (element_index < shape[dim])
        for dim, element_index in element_indices.items()
    ]
    is_accessed = create_conjunction(
        [*read.guards, *(element_index.eq(read.load.args[dim]) for dim, element_index in element_indices.items())]
    )
    parameters = [
        var
        for var in sort_nodes(create_conjunction([is_accessed, *box_conditions]).free_variables)
        if var in fixed_variables or is_size(var)
    ]
    try:
        conds = IntegerSet([is_accessed]).compute_hull(
            [*parameters, *element_indices.values()], IntegerSet(box_conditions)
        )
    except IslBudgetError:
        return []
    return list(
        substitute_variables(conds, {element_index: point[dim] for dim, element_index in element_indices.items()})
    )


def compute_accessed_extent(guarded_reads: Iterable[GuardedRead], dim: int, from_end: bool = False) -> int | None:
    """Return the length of the prefix of axis `dim` (the suffix if `from_end`) that `guarded_reads` access.

    Return None if that length has no constant bound.
    """
    accessed_extent = 0
    for read in guarded_reads:
        index, axis_extent = read.load.args[dim], read.load.buffer.shape[dim]
        try:
            constraint_system = IntegerSet([*read.guards, *compute_bounds_conditions(read.load)])
            bounds = constraint_system.compute_bounds(axis_extent - 1 - index if from_end else index)
        except IslBudgetError:
            return None
        accessed_extent = max(accessed_extent, bounds[1] + 1 if bounds else 0)
    return accessed_extent if accessed_extent < 2**32 else None
