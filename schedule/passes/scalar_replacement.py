"""Scalar replacement: keep loop-carried values of a recurrence in scalars, to avoid store-to-load latency."""

from collections import Counter

from texpr.analysis.accesses import compute_bounds_conditions
from texpr.ir.expr import Buffer, Load, Node, Var, collect_loads, create_conjunction, create_select
from texpr.ir.simplify import map_loads, simplify_node, substitute_variables
from texpr.ir.statements import Allocate, Assign, Block, For, Stmt, map_expressions, rewrite_statements


def promote_carried_loads(body: Block) -> Block:
    return rewrite_statements(body, _promote_loads_in_loop)


def _promote_loads_in_loop(loop: Stmt) -> Block:
    """Promote the carried loads of `loop`. Skip a speculated loop, since it may execute an iteration twice."""
    if not isinstance(loop, For) or loop.kind != "serial" or loop.speculate or len(loop.body) != 1:
        return (loop,)
    (assignment,) = loop.body
    if not isinstance(assignment, Assign) or not (carried_values := _find_carried_loads(loop.var, assignment)):
        return (loop,)
    scalars = {
        carried_load: Buffer(f"{carried_load.buffer.name}.last", (), carried_load.dtype)[()]
        for carried_load in carried_values
    }
    combined_assignment = Assign(
        (*assignment.targets, *scalars.values()), (*assignment.values, *carried_values.values())
    )
    body = map_expressions((combined_assignment,), lambda nodes: map_loads(nodes, lambda load: scalars.get(load, load)))
    initial_loads = substitute_variables(list(scalars), {loop.var: loop.start})
    return (
        *(Allocate(scalar.buffer) for scalar in scalars.values()),
        Assign(tuple(scalars.values()), tuple(map(_guard_load, initial_loads))),
        For(loop.var, loop.start, loop.stop, body),
    )


def _find_carried_loads(var: Var, assignment: Assign) -> dict[Load, Node]:
    """Map each load of an element stored by the previous iteration of `var` to the value that `assignment` stores."""
    store_counts, value_loads, carried_values = (
        Counter(target.buffer for target in assignment.targets),
        set(collect_loads(assignment.values)),
        {},
    )
    for target, value in zip(assignment.targets, assignment.values):
        is_single_direct_store = store_counts[target.buffer] == 1 and not any(index.has_load for index in target.args)
        if is_single_direct_store and any(load.buffer is target.buffer and load is not target for load in value_loads):
            (carried_load,) = substitute_variables([target], {var: var - 1})
            if carried_load is not target and carried_load in value_loads:
                carried_values[carried_load] = value
    return carried_values


def _guard_load(load: Load) -> Node:
    return simplify_node(
        create_select(create_conjunction(compute_bounds_conditions(load)), load, load.coerce_operand(0))
    )
