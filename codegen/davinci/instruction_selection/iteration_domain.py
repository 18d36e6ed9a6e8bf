"""The iteration domain of a vector statement: a range per variable, whose bounds may depend on outer loops."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import overload

from texpr.codegen.davinci.machine_ir import MachineIRBuilder, estimate_value
from texpr.ir.affine import get_affine_form
from texpr.ir.dtypes import BOOL, INT64
from texpr.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Load,
    Node,
    Operand,
    Var,
    create_axis,
    create_conjunction,
    iterate_postorder,
    split_conjuncts,
)
from texpr.ir.simplify import change_variables, simplify_node, substitute_variables
from texpr.schedule.passes.tighten import solve_for_bound

_MAX_CASES = 24


@dataclass(frozen=True)
class IterationDomain:
    ranges: dict[Var, tuple[Node, Node]]
    cond: Node = TRUE  # `cond` is a guard that depends only on outer loop variables.

    @staticmethod
    def from_axes(axes: Iterable[Var]) -> IterationDomain:
        return IterationDomain({}).add_axes(*axes)

    def __iter__(self) -> Iterator[Var]:
        return iter(self.ranges)

    def __contains__(self, var: object) -> bool:
        return var in self.ranges

    def __getitem__(self, var: Var) -> tuple[Node, Node]:
        return self.ranges[var]

    @cached_property
    def nonempty_cond(self) -> Node:
        """The condition under which the domain is not empty."""
        conds = [*split_conjuncts(self.cond), *(simplify_node(start < stop) for start, stop in self.ranges.values())]
        return simplify_node(create_conjunction(dict.fromkeys(conds)))

    @cached_property
    def sample_point(self) -> dict[Var, int]:
        """Values of the outer variables at which the domain is likely to be nonempty, for cost estimates."""
        corner_points = (
            {var: (var.lo, var.hi)[bound_index] for var in self.nonempty_cond.free_variables}
            for bound_index in range(2)
        )
        return next((point for point in ({}, *corner_points) if estimate_value(self.nonempty_cond, point)), {})

    def get_extent(self, var: Var) -> Node:
        start, stop = self.ranges[var]
        return simplify_node(stop - start)

    def get_value_range(self, var: Var) -> range:
        """Return a static range that contains every value of `var`."""
        start, stop = self.ranges[var]
        first_value = min(max(start.lo, var.lo), var.hi)
        return range(first_value, max(min(stop.hi, var.hi + 1), first_value + 1))

    @property
    def point_count(self) -> int:
        return math.prod(len(self.get_value_range(var)) for var in self)

    def get_dependent_variables(self, node: Node) -> list[Var]:
        return [var for var in self if var in node.free_variables]

    def get_nonaffine_variables(self, load: Load) -> list[Var]:
        """Return the variables in which the index of `load` is not affine."""
        atoms = get_affine_form(load.args[0]).terms
        return [var for var in self if any(atom is not var and var in atom.free_variables for atom in atoms)]

    @overload
    def substitute_starts(self, node: Load, excluded_variable: Var | None = None) -> Load: ...
    @overload
    def substitute_starts(self, node: Node, excluded_variable: Var | None = None) -> Node: ...
    def substitute_starts(self, node: Node, excluded_variable: Var | None = None) -> Node:
        """Return `node` with each variable except `excluded_variable` replaced by the start of its range."""
        return substitute_variables(
            [node], {var: start for var, (start, _) in self.ranges.items() if var is not excluded_variable}
        )[0]

    def add_axes(self, *axes: Var) -> IterationDomain:
        return IterationDomain({**self.ranges, **{var: (ZERO, var.extent) for var in axes}}, self.cond)

    def set_range(self, var: Var, start: Operand, stop: Operand) -> IterationDomain:
        return IterationDomain({**self.ranges, var: (simplify_node(start), simplify_node(stop))}, self.cond)

    def add_condition(self, cond: Node) -> IterationDomain:
        return IterationDomain(self.ranges, simplify_node(self.cond & cond))

    def keep_axes(self, variables: Container[Var]) -> IterationDomain:
        dropped_domain = IterationDomain(
            {var: bounds for var, bounds in self.ranges.items() if var not in variables}, self.cond
        )
        return IterationDomain(
            {var: bounds for var, bounds in self.ranges.items() if var in variables}, dropped_domain.nonempty_cond
        )

    def drop_axes(self, *variables: Var | None) -> IterationDomain:
        return self.keep_axes([var for var in self if var not in variables])

    def order_by_strides(self, load: Load) -> IterationDomain:
        """Return this domain with its variables sorted by decreasing stride in `load`, and unused variables first."""
        strides = get_affine_form(load.args[0]).terms if load.args else {}
        sorted_variables = sorted(self, key=lambda var: -abs(strides.get(var, math.inf)))
        return IterationDomain({var: self.ranges[var] for var in sorted_variables}, self.cond)


@contextmanager
def emit_serial_loops(
    builder: MachineIRBuilder, domain: IterationDomain, variables: Iterable[Var]
) -> Iterator[IterationDomain]:
    """Open a serial loop for each of `variables`, and yield the remaining domain."""
    loop_variables = list(variables)
    with ExitStack() as loop_stack:
        for var in loop_variables:
            loop_stack.enter_context(builder.emit_range_loop(var, *domain[var]))
        yield IterationDomain(
            {var: bounds for var, bounds in domain.ranges.items() if var not in loop_variables}, domain.cond
        )


@contextmanager
def restrict_domain(
    builder: MachineIRBuilder, domain: IterationDomain, conds: Iterable[Node], lane: Var | None
) -> Iterator[IterationDomain]:
    """Yield the subset of `domain` in which `conds` hold.

    If a condition depends on several variables, all but one of them become serial loops.
    """
    with ExitStack() as loop_stack:
        for cond in sorted(conds, key=lambda cond: len(domain.get_dependent_variables(cond))):
            while (dependent_variables := domain.get_dependent_variables(cond)) and not (
                len(dependent_variables) == 1 and solve_for_bound(cond, dependent_variables[0])
            ):
                loop_variable = min(
                    dependent_variables, key=lambda var: (var is lane, len(domain.get_value_range(var)))
                )
                domain = loop_stack.enter_context(emit_serial_loops(builder, domain, [loop_variable]))
            if dependent_variables and (bound := solve_for_bound(cond, dependent_variables[0])):
                start, stop = domain[dependent_variables[0]]
                domain = domain.set_range(
                    dependent_variables[0], *((start.max(bound[1]), stop) if bound[0] else (start, stop.min(bound[1])))
                )
            else:
                domain = domain.add_condition(cond)
        yield domain


def split_into_cases(cond: Node, expected_value: bool = True) -> list[list[Node]] | None:
    """Return disjoint conjunctions that cover `cond == expected_value`, or None above `_MAX_CASES` cases."""
    if cond.op == "not":
        return split_into_cases(cond.args[0], not expected_value)
    if cond.op in ("eq", "ne") and cond.args[0].dtype is INT64:
        a, b = cond.args
        cases = [[a <= b, b <= a]] if expected_value == (cond.op == "eq") else [[a < b], [b < a]]
        return [list(map(simplify_node, case)) for case in cases]
    if cond.op not in ("and", "or") or cond.dtype is not BOOL:
        return [[simplify_node(cond if expected_value else ~cond)]]
    if sum(node.op in ("and", "or") for node in iterate_postorder([cond])) > _MAX_CASES:
        return None
    is_conjunction = expected_value == (cond.op == "and")
    left_cases = split_into_cases(cond.args[0], expected_value)
    left_complement = split_into_cases(cond.args[0], not expected_value)
    right_cases = split_into_cases(cond.args[1], expected_value)
    if left_cases is None or left_complement is None or right_cases is None:
        return None
    conjunctions = [a + b for a, b in itertools.product(left_cases if is_conjunction else left_complement, right_cases)]
    cases = conjunctions if is_conjunction else left_cases + conjunctions
    return [case for case in cases if FALSE not in case] if len(cases) <= _MAX_CASES else None


def merge_adjacent_axes(domain: IterationDomain, nodes: Sequence[Node]) -> tuple[IterationDomain, tuple[Node, ...]]:
    """Fuse adjacent variables of `domain` that are contiguous in all `nodes`. Return the new domain and nodes."""
    axis_order = list(domain)
    for index in reversed(range(1, len(axis_order))):
        outer_axis, inner_axis = axis_order[index - 1 : index + 1]
        start, stop = domain[inner_axis]
        if start is not ZERO or not stop.is_const or stop.integer_value < 1:
            continue
        fused_axis = create_axis(inner_axis.name, (outer_axis.hi + 1) * stop.integer_value, inner_axis.role)
        if rewritten_nodes := change_variables(
            nodes, fused_axis, outer_axis * stop + inner_axis, {outer_axis: ZERO, inner_axis: fused_axis}
        ):
            axis_order[index - 1 : index + 1], nodes = [fused_axis], rewritten_nodes
            domain = domain.set_range(fused_axis, domain[outer_axis][0] * stop, domain[outer_axis][1] * stop)
    return IterationDomain({var: domain[var] for var in axis_order}, domain.cond), tuple(nodes)
