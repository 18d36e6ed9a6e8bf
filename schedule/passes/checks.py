"""Convert `fail` expressions to `BoundsCheck` statements, so that expressions have no side effects."""

from collections.abc import Sequence

from texpr.analysis.accesses import iterate_guarded_operands
from texpr.ir.expr import (
    FALSE,
    TRUE,
    Failure,
    Node,
    create_select,
    create_short_circuit_and,
    iterate_postorder,
    rewrite_nodes,
)
from texpr.ir.simplify import rebuild_simplified_node, simplify_node
from texpr.ir.statements import (
    Block,
    BoundsCheck,
    Stmt,
    collect_expressions,
    get_expressions,
    replace_expressions,
    rewrite_statements,
)


def insert_bounds_checks(body: Block) -> Block:
    has_checks = any(isinstance(node, Failure) for node in iterate_postorder(collect_expressions(body)))
    return rewrite_statements(body, _extract_checks) if has_checks else body


def _extract_checks(stmt: Stmt) -> list[Stmt]:
    roots = get_expressions(stmt)
    nodes_with_checks: dict[Node, None] = {}
    for node in iterate_postorder(roots):
        if isinstance(node, Failure) or any(arg in nodes_with_checks for arg in node.args):
            nodes_with_checks[node] = None
    path_conditions = dict.fromkeys(roots, TRUE)
    for node in reversed(nodes_with_checks):
        for arg, cond in iterate_guarded_operands(node):
            if arg in nodes_with_checks:
                path_conditions[arg] = simplify_node(
                    create_select(
                        create_short_circuit_and(path_conditions[node], cond), TRUE, path_conditions.get(arg, FALSE)
                    )
                )
    checks: list[Stmt] = []
    for node in nodes_with_checks:
        if isinstance(node, Failure):
            failure_condition, index, extent = remove_fail_nodes([path_conditions[node], *node.args])
            checks.append(BoundsCheck(failure_condition, index, extent, node.access_description))
    return [*checks, replace_expressions(stmt, remove_fail_nodes(roots))]


def remove_fail_nodes(roots: Sequence[Node]) -> tuple[Node, ...]:
    return rewrite_nodes(
        roots,
        lambda node, args: node.coerce_operand(0) if isinstance(node, Failure) else rebuild_simplified_node(node, args),
    )
