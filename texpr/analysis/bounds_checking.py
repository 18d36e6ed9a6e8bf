"""Definition-time checks that loads are in bounds and that a recurrence reads only earlier elements."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from texpr.analysis.accesses import GuardedRead, collect_guarded_reads, compute_bounds_conditions
from texpr.analysis.isl import IntegerSet, IslBudgetError
from texpr.errors import DefinitionError
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.expr import (
    FALSE,
    TRUE,
    Failure,
    Load,
    Node,
    Var,
    create_conjunction,
    create_failure,
    create_select,
    is_size,
    iterate_postorder,
    rebuild_node,
    rewrite_nodes,
    sort_nodes,
)
from texpr.ir.printer import format_element, format_expression
from texpr.ir.simplify import ConstraintSet, simplify_node
from texpr.ir.stage import Precondition, Stage


def check_stage_bounds(stage: Stage) -> Stage:
    """Return `stage` with a size precondition or a run-time check for each load that is not proved in bounds."""
    unproven_loads: set[Load] = set()
    preconditions = list(stage.preconditions)
    for read in collect_guarded_reads(stage.body):
        if read.load.buffer in stage.outputs:
            _check_recurrence_order(stage, read)
        try:
            size_condition = _prove_in_bounds(stage, read)
        except IslBudgetError:
            size_condition = None
        if size_condition is None:
            unproven_loads.add(read.load)
        elif size_condition is not TRUE:
            message = (
                f"{stage.name} reads {format_expression(read.load)}, which stays in bounds only if"
                f" {format_expression(size_condition)}"
            )
            preconditions.append(Precondition(size_condition, message))

    def check_unproven_load(node: Node, args: tuple[Node, ...]) -> Node:
        return (
            create_checked_load(stage.name, node.replace_args(args))
            if isinstance(node, Load) and node in unproven_loads
            else rebuild_node(node, args)
        )

    body = rewrite_nodes(stage.body, check_unproven_load, lambda node: node.has_load) if unproven_loads else stage.body
    return replace(stage, body=body, preconditions=tuple(preconditions))


def add_bounds_check(value: Node, index: Node, extent: Node, access_description: str) -> Node:
    """Return a node that is `value` if `0 <= index < extent`, and otherwise raises `BoundsError`.

    The error message includes `access_description`.
    """
    return create_select(
        (index >= 0) & (index < extent), value, create_failure(value.dtype, index, extent, access_description)
    )


def create_checked_load(stage_name: str, load: Load) -> Node:
    value: Node = load
    for dim, (index, extent) in enumerate(zip(load.args, load.buffer.shape)):
        value = add_bounds_check(value, index, extent, f"{stage_name} reads axis {dim} of {load.buffer.name}")
    return value


def is_in_bounds(read: GuardedRead) -> bool:
    """Return whether `read` is proved in bounds for all sizes."""
    try:
        bounds_condition = _compute_residual_condition(read)
        return bounds_condition is TRUE or IntegerSet([*read.guards, ~bounds_condition]).find_point() is None
    except IslBudgetError:
        return False


def _compute_residual_condition(read: GuardedRead) -> Node:
    """Return the conjunction of the bounds conditions of `read`, simplified by value ranges and guards, without isl."""
    conds = compute_bounds_conditions(read.load)
    return simplify_node(create_conjunction(ConstraintSet(read.guards).simplify_nodes(conds))) if conds else TRUE


def _prove_in_bounds(stage: Stage, read: GuardedRead) -> Node | None:
    """Return the condition on sizes for `read` to be in bounds, or None if that can be checked only at run time."""
    bounds_condition = _compute_residual_condition(read)
    if bounds_condition is TRUE:
        return TRUE
    variables = _collect_variables(stage, read)
    violations = IntegerSet([*read.guards, ~bounds_condition], variables)
    point = violations.find_point()
    if point is None:
        return TRUE
    if not violations.is_exact:
        return None
    if sizes := [node for node in point if isinstance(node, Var) and is_size(node)]:
        size_condition = simplify_node(~violations.compute_projection(sizes))
        if IntegerSet([*read.guards, size_condition], variables).find_point() is not None:
            return size_condition
    raise DefinitionError(_format_out_of_bounds_message(stage, read, point))


def _collect_variables(stage: Stage, read: GuardedRead) -> list[Var]:
    used_variables = read.load.free_variables.union(*(cond.free_variables for cond in read.guards))
    return [*stage.loop_axes, *sort_nodes(used_variables.difference(stage.loop_axes))]


def _format_out_of_bounds_message(stage: Stage, read: GuardedRead, point: Mapping[Node, int]) -> str:
    load, buffer = read.load, read.load.buffer
    index_values = [fold_at_point(index, point) for index in load.args]
    extents = [fold_at_point(extent, point) for extent in buffer.shape]
    dim = next(
        dim
        for dim, (value, extent) in enumerate(zip(index_values, extents))
        if value is not None and extent is not None and not 0 <= value < extent
    )
    point_text = ", ".join(f"{node.name}={value}" for node, value in point.items() if isinstance(node, Var))
    index_text = format_expression(load.args[dim])
    guard_text = (
        f"{index_text} >= 0"
        if (index_values[dim] or 0) < 0
        else f"{index_text} < {format_expression(buffer.shape[dim])}"
    )
    return (
        f"{stage.name} reads {format_expression(load)} out of bounds\n"
        f"  {f'At {point_text} that' if point_text else 'That'} is {format_element(buffer.name, index_values)},"
        f" but axis {dim} of {buffer.name} has extent {extents[dim]}.\n"
        f"  Guard the read with tx.where({guard_text}, ...) or a reduction's where=, or clamp it with tx.clip."
    )


def create_lexicographic_less(lhs_indices: Sequence[Node], rhs_indices: Sequence[Node]) -> Node:
    """Return the condition that `lhs_indices` is lexicographically less than `rhs_indices`."""
    result = FALSE
    for a, b in reversed(list(zip(lhs_indices, rhs_indices))):
        result = (a < b) | (a.eq(b) & result)
    return result


def _check_recurrence_order(stage: Stage, read: GuardedRead) -> None:
    load = read.load
    conds = [*read.guards, *compute_bounds_conditions(load), ~create_lexicographic_less(load.args, stage.axes)]
    try:
        violations = IntegerSet(conds, _collect_variables(stage, read))
        point = violations.find_point()
    except IslBudgetError:
        raise DefinitionError(
            f"cannot prove within the isl operation limit that {stage.name} reads only earlier elements in"
            f" {format_expression(load)}; simplify the index or its guards"
        ) from None
    if point is None:
        return
    if violations.is_exact:
        defined_element = format_element(stage.name, [point[axis] for axis in stage.axes])
        read_element = format_element(load.buffer.name, [fold_at_point(index, point) for index in load.args])
        explanation = f"{defined_element} reads {read_element}, which does not come before it in row-major order."
    else:
        explanation = f"{format_expression(load)} is not proved to precede the current element in row-major order."
    raise DefinitionError(
        f"the recurrence {stage.name} cannot read {format_expression(load)}\n  {explanation}\n"
        "  Guard the read with tx.where so that it looks only back, or define the recurrence in reverse."
    )


def can_speculate(node: Node) -> bool:
    """Return whether `node` is safe to evaluate at every point of its axes, without its enclosing guards."""
    return not any(isinstance(descendant, Failure) for descendant in iterate_postorder([node])) and all(
        map(is_in_bounds, collect_guarded_reads([node]))
    )
