"""Legalize nested vectorized and parallel loops by making a loop serial where its kind cannot take effect."""

from dataclasses import replace

from texpr.ir.expr import ZERO
from texpr.ir.statements import Block, For, Stmt, While, iterate_statements, map_child_blocks, rewrite_statements


def legalize_loop_kinds(body: Block) -> Block:
    """Keep only the innermost vectorized loop and the outermost parallel loop of each nest in `body`."""
    return _legalize_parallel_loops(rewrite_statements(body, _legalize_vector_loop), is_nested=False)


def _legalize_vector_loop(stmt: Stmt) -> Block:
    if not isinstance(stmt, For):
        return (stmt,)
    if stmt.trip_count == 1 and stmt.start is ZERO and stmt.kind != "serial":
        stmt = replace(stmt, kind="serial")
    if stmt.kind == "vectorized" and any(map(_prevents_vectorization, iterate_statements(stmt.body))):
        stmt = replace(stmt, kind="serial")
    return (stmt,)


def _prevents_vectorization(stmt: Stmt) -> bool:
    if isinstance(stmt, For):
        return stmt.kind == "vectorized" or stmt.speculate or stmt.stop.has_load
    return isinstance(stmt, While)


def _legalize_parallel_loops(body: Block, is_nested: bool) -> Block:
    def legalize_statement(stmt: Stmt) -> Block:
        kind = stmt.kind if isinstance(stmt, For) else "serial"
        if isinstance(stmt, For) and kind == "parallel" and is_nested:
            stmt = replace(stmt, kind="serial")
        is_body_nested = is_nested or kind in ("parallel", "vectorized")
        return map_child_blocks(stmt, lambda child_block: _legalize_parallel_loops(child_block, is_body_nested))

    return tuple(new_stmt for stmt in body for new_stmt in legalize_statement(stmt))
