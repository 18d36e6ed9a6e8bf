"""Fold guards that are affine in the variable of a serial or parallel loop into that loop's bounds."""

from collections.abc import Set
from dataclasses import replace
from functools import reduce

from texpr.analysis.intervals import compute_interval
from texpr.ir.affine import extract_affine_constraint
from texpr.ir.expr import (
    TRUE,
    Node,
    Var,
    collect_loads,
    create_loop_variable,
    create_short_circuit_and,
    split_conjuncts,
)
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import (
    Block,
    For,
    If,
    Prefetch,
    Stmt,
    collect_written_buffers,
    create_if,
    iterate_statements,
    map_child_blocks,
    substitute_in_block,
)


def solve_for_bound(cond: Node, var: Var) -> tuple[bool, Node] | None:
    """Solve `cond` for `var`: return (True, start) for `var >= start`, (False, stop) for `var < stop`, or None."""
    form = extract_affine_constraint(cond)
    decomposition = None if form is None else form.extract_coefficient(var)
    if decomposition is None or decomposition[0] == 0:
        return None
    coefficient, remainder = decomposition[0], decomposition[1].to_node()
    return (
        (True, simplify_node((coefficient - 1 - remainder) // coefficient))
        if coefficient > 0
        else (False, simplify_node(remainder // -coefficient + 1))
    )


def narrow_loop_bounds(loop: For, start: Node, stop: Node) -> For:
    """Return `loop` with the bounds `start` and `stop`, and its body simplified for that range."""
    start, stop, original_variable = simplify_node(start), simplify_node(stop), loop.var
    lo, hi = max(start.lo, original_variable.lo), min(stop.hi - 1, original_variable.hi)
    if (lo, hi) == (original_variable.lo, original_variable.hi) or (
        original_variable.optional_extent is not None and not original_variable.extent.is_const
    ):
        return replace(loop, start=start, stop=stop)
    var = create_loop_variable(original_variable.name, lo, hi)
    return replace(
        loop,
        var=var,
        start=start,
        stop=stop,
        body=substitute_in_block(loop.body, original_variable, var) if lo <= hi else (),
    )


def tighten_loop_bounds(body: Block, lane_variables: Set[Var] = frozenset()) -> Block:
    def visit_statement(stmt: Stmt) -> Block:
        is_vector = isinstance(stmt, For) and stmt.kind == "vectorized"
        inner_lane_variables = {stmt.var} if isinstance(stmt, For) and is_vector else lane_variables
        new_statements = map_child_blocks(
            stmt, lambda child_block: tighten_loop_bounds(child_block, inner_lane_variables)
        )
        if len(new_statements) == 1 and isinstance(loop := new_statements[0], For) and isinstance(stmt, For):
            return _tighten_loop(loop, lane_variables)
        return new_statements

    return tuple(new_stmt for stmt in body for new_stmt in visit_statement(stmt))


def _is_prefetch_only(stmt: Stmt) -> bool:
    return all(isinstance(descendant, For | If | Prefetch) for descendant in iterate_statements([stmt]))


def _collect_necessary_conditions(body: Block) -> list[Node]:
    """Return conditions that are necessary for `body` to have any effect other than prefetching."""
    effective_statements = [stmt for stmt in body if not _is_prefetch_only(stmt)]
    if len(effective_statements) != 1:
        return []
    (stmt,) = effective_statements
    if isinstance(stmt, If) and not stmt.else_body:
        return split_conjuncts(stmt.cond)
    if not isinstance(stmt, For):
        return []
    forms = [
        form
        for cond in _collect_necessary_conditions(stmt.body)
        if not cond.has_load and (form := extract_affine_constraint(cond)) is not None
    ]
    return [simplify_node(compute_interval(form.to_node(), {stmt.var})[1] >= 0) for form in forms]


def _tighten_loop(loop: For, lane_variables: Set[Var]) -> Block:
    start, stop, absorbed_guards = loop.start, loop.stop, []
    for cond in _collect_necessary_conditions(loop.body) if loop.kind in ("serial", "parallel") else ():
        # Loaded data may differ between lanes or iterations, or the load may be out of bounds outside the loop.
        is_invariant = lane_variables.isdisjoint(cond.free_variables) and not any(
            lane_variables or load.args or load.buffer in collect_written_buffers(loop.body)
            for load in collect_loads([cond])
        )
        if is_invariant and (bound := solve_for_bound(cond, loop.var)) is not None:
            absorbed_guards.append(cond)
            start, stop = (start.max(bound[1]), stop) if bound[0] else (start, stop.min(bound[1]))
    if not absorbed_guards:
        return (loop,)
    body = loop.body
    if len(body) == 1 and isinstance(guard := body[0], If):
        remaining_guards = [cond for cond in split_conjuncts(guard.cond) if cond not in absorbed_guards]
        body = create_if(reduce(create_short_circuit_and, remaining_guards, TRUE), guard.body)
    return map_child_blocks(narrow_loop_bounds(replace(loop, body=body), start, stop), lambda child_block: child_block)
