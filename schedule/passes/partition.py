"""Partition loops into an interior, where guards are provably true, and border iterations.

Guards for padding and partial tiles are affine over rectangular loops, so the interior has a closed form.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from texpr.analysis.intervals import compute_interval
from texpr.ir.affine import AffineForm, extract_affine_constraint
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.dtypes import INT64
from texpr.ir.expr import (
    ONE,
    TRUE,
    Node,
    Var,
    assume_range,
    create_const,
    create_loop_variable,
    get_loop_variables,
    iterate_postorder,
    split_conjuncts,
)
from texpr.ir.simplify import ConstraintSet, simplify_node, substitute_variables
from texpr.ir.statements import (
    Assign,
    Block,
    For,
    If,
    Stmt,
    create_if,
    get_expressions,
    iterate_statements,
    map_child_blocks,
    map_expressions,
    substitute_in_block,
)
from texpr.schedule.passes.tighten import narrow_loop_bounds, solve_for_bound

_MAX_STATEMENT_COPIES = 12
"""The maximum number of copies of a statement, since three versions of each of d loops create 3**d copies.

Most of the limit is reserved for lane masks.
"""
_MAX_PEELED_ITERATIONS = 2
"""The maximum number of iterations peeled from each end of a loop. Lane masks are constant in a peeled iteration."""
_MAX_SHORT_TRIP_COUNT = 32
_DEFAULT_SIZE_ESTIMATE = 1000


def partition_loops(body: Block) -> Block:
    return _Partitioner().partition_block(body)


@dataclass(frozen=True)
class Interior:
    """The iteration range of a loop in which all `guards` are true."""

    start: Node
    stop: Node
    guards: list[Node]
    has_lane_masks: bool


@dataclass(frozen=True)
class _Partitioner:
    copy_count: int = 1  # the number of copies of this block that enclosing partitions have created
    lane_masks_only: bool = False  # true in border iterations, where only lane mask removal is profitable
    lane_variables: frozenset[Var] = frozenset()  # the variable of the enclosing vectorized loop, if any

    def partition_block(self, body: Block) -> Block:
        return tuple(new_stmt for stmt in body for new_stmt in self._partition_statement(stmt))

    def _partition_statement(self, stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or stmt.kind == "unrolled":
            return map_child_blocks(stmt, self.partition_block)
        if stmt.kind == "vectorized":
            return map_child_blocks(stmt, replace(self, lane_variables=frozenset([stmt.var])).partition_block)
        stmt = _bind_fused_indices(stmt)
        interior = find_interior(_expand_binding_loop(stmt), self.lane_variables, self.lane_masks_only)
        border_iterations = _find_peeled_iterations(stmt, interior)
        version_count = 2 if border_iterations is None else 1 + len(border_iterations)
        is_empty = border_iterations is None and simplify_node(interior.start >= interior.stop) is TRUE
        if (
            not interior.guards
            or is_empty
            or self.copy_count * version_count > _MAX_STATEMENT_COPIES // (1 if interior.has_lane_masks else 3)
        ):
            return map_child_blocks(stmt, self.partition_block)
        interior_loop = replace(stmt, body=map_expressions(stmt.body, ConstraintSet(interior.guards).simplify_nodes))
        nested_partitioner = replace(self, copy_count=self.copy_count * version_count)
        return (
            nested_partitioner._version_loop(stmt, interior_loop, interior)
            if border_iterations is None
            else nested_partitioner._peel_borders(stmt, interior_loop, interior, border_iterations)
        )

    def _peel_borders(self, loop: For, interior_loop: For, interior: Interior, border_iterations: list[int]) -> Block:
        loops_by_start = {
            i: replace(
                loop,
                start=create_const(i),
                stop=create_const(i + 1),
                body=substitute_in_block(loop.body, loop.var, create_const(i)),
            )
            for i in border_iterations
        }
        if interior.start.integer_value < interior.stop.integer_value:
            loops_by_start[interior.start.integer_value] = narrow_loop_bounds(
                interior_loop, interior.start, interior.stop
            )
        return tuple(
            new_stmt
            for i in sorted(loops_by_start)
            for new_stmt in map_child_blocks(loops_by_start[i], self.partition_block)
        )

    def _version_loop(self, loop: For, interior_loop: For, interior: Interior) -> Block:
        """Emit `interior_loop` for `interior`, and one general version of `loop` for both borders."""
        start, stop, border_partitioner = interior.start, interior.stop, replace(self, lane_masks_only=True)
        if loop.kind == "serial" and start is loop.start:
            prefix_loop, remainder_loop = (
                narrow_loop_bounds(interior_loop, start, stop),
                narrow_loop_bounds(loop, stop.max(start), loop.stop),
            )
            return (
                *map_child_blocks(prefix_loop, self.partition_block),
                *map_child_blocks(remainder_loop, border_partitioner.partition_block),
            )
        body, general_body, full_loop = interior_loop.body, loop.body, _expand_binding_loop(loop)
        if start.is_const and stop.is_const:
            body = substitute_in_block(
                body, loop.var, assume_range(loop.var, start.integer_value, stop.integer_value - 1)
            )
            if full_loop.trip_count == stop.integer_value - start.integer_value + 1:
                general_body, border_partitioner = (
                    substitute_in_block(general_body, loop.var, stop if start is full_loop.start else full_loop.start),
                    self,
                )
        is_interior = (loop.var >= start) & (loop.var < stop)
        return map_child_blocks(
            loop,
            lambda _: create_if(
                is_interior, self.partition_block(body), border_partitioner.partition_block(general_body)
            ),
        )


def _bind_fused_indices(loop: For) -> For:
    """Bind each quotient or remainder of the variable of `loop` that a guard tests to a single-iteration loop.

    The guards of a fused loop then become affine in the new loop variables.
    """
    atoms = (
        atom
        for cond in _iterate_likely_conditions(loop)
        for atom in (extract_affine_constraint(cond) or AffineForm({})).terms
    )
    for atom in dict.fromkeys(atoms):
        if atom.op in ("floordiv", "mod") and get_loop_variables(atom) == {loop.var}:
            index_variable = create_loop_variable("part", atom.lo, atom.hi)
            body = map_expressions(loop.body, partial(substitute_variables, values={atom: index_variable}))
            loop = replace(loop, body=(For(index_variable, atom, simplify_node(atom + 1), body),))
    return loop


def _expand_binding_loop(loop: For) -> For:
    """Return `loop` over the full range of its variable if it is a single-iteration loop that only binds a value."""
    if loop.trip_count is None and loop.var.optional_extent is None and simplify_node(loop.stop - loop.start) is ONE:
        return replace(loop, start=create_const(loop.var.lo), stop=create_const(loop.var.hi + 1))
    return loop


def find_interior(
    loop: For, outer_lane_variables: frozenset[Var] = frozenset(), lane_masks_only: bool = False
) -> Interior:
    inner_loops = {stmt.var: stmt for stmt in iterate_statements(loop.body) if isinstance(stmt, For)}
    lane_variables = outer_lane_variables.union(var for var, stmt in inner_loops.items() if stmt.kind == "vectorized")
    start, stop, guards = loop.start, loop.stop, []
    for cond in dict.fromkeys(_iterate_likely_conditions(loop)):
        is_lane_mask = not lane_variables.isdisjoint(cond.free_variables)
        # Defer a guard to an inner loop that it depends on, unless it is a lane mask and that loop is short.
        dependent_loops = [
            inner_loops[var]
            for var in cond.free_variables
            if var in inner_loops and inner_loops[var].kind in ("serial", "parallel")
        ]
        is_candidate = (
            all((stmt.trip_count or _DEFAULT_SIZE_ESTIMATE) <= _MAX_SHORT_TRIP_COUNT for stmt in dependent_loops)
            if is_lane_mask
            else not dependent_loops and not lane_masks_only
        )
        form = extract_affine_constraint(cond)
        if is_candidate and form is not None:
            bound = solve_for_bound(
                simplify_node(compute_interval(form.to_node(), lane_variables.union(inner_loops))[0] >= 0), loop.var
            )
            if bound is not None:
                guards.append(cond)
                start, stop = (start.max(bound[1]), stop) if bound[0] else (start, stop.min(bound[1]))
    return Interior(
        simplify_node(start),
        simplify_node(stop),
        guards,
        any(not lane_variables.isdisjoint(guard.free_variables) for guard in guards),
    )


def _find_peeled_iterations(loop: For, interior: Interior) -> list[int] | None:
    bounds = loop.start, interior.start, interior.stop, loop.stop
    if not interior.has_lane_masks or loop.kind != "serial" or not all(bound.is_const for bound in bounds):
        return None
    loop_start, interior_start, interior_stop, loop_stop = (bound.integer_value for bound in bounds)
    leading_iterations, trailing_iterations = (
        range(loop_start, min(interior_start, loop_stop)),
        range(max(interior_stop, loop_start), loop_stop),
    )
    return (
        sorted({*leading_iterations, *trailing_iterations})
        if max(len(leading_iterations), len(trailing_iterations)) <= _MAX_PEELED_ITERATIONS
        else None
    )


def _iterate_likely_conditions(loop: For) -> Iterator[Node]:
    """Yield the affine comparisons that depend on the variable of `loop`, each oriented so that it is likely true."""
    required_conditions = [
        cond
        for stmt in iterate_statements(loop.body)
        if isinstance(stmt, If) and not stmt.else_body
        for cond in split_conjuncts(stmt.cond)
    ]
    roots = [
        node
        for stmt in iterate_statements(loop.body)
        if isinstance(stmt, Assign | If)
        for node in get_expressions(stmt)
    ]
    for node in iterate_postorder(roots, lambda node: loop.var in node.free_variables):
        is_clamp = node.op in ("min", "max") and node.dtype is INT64
        if node.has_load or not (is_clamp or node.op == "le"):
            continue
        cond = simplify_node(node.args[0] <= node.args[1])
        if cond not in required_conditions and not _is_condition_likely(cond):
            cond = simplify_node(node.args[1] <= node.args[0] if is_clamp else ~cond)
        if extract_affine_constraint(cond) is not None:
            yield cond


def _is_condition_likely(cond: Node) -> bool:
    def estimate_value(var: Var) -> int:
        extent = var.optional_extent
        if var.role == "size":
            return _DEFAULT_SIZE_ESTIMATE
        if extent is None:
            return (var.lo + var.hi) // 2
        return (fold_at_point(extent, {size: estimate_value(size) for size in extent.free_variables}) or 0) // 2

    return bool(fold_at_point(cond, {var: estimate_value(var) for var in cond.free_variables}))
