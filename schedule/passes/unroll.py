"""Unroll loops, and strip-mine vectorized loops to supported vector widths."""

from dataclasses import replace

from texpr.ir.expr import ZERO, create_axis, create_const
from texpr.ir.simplify import create_ceil_div
from texpr.ir.statements import Block, For, Stmt, create_if, map_child_blocks, rewrite_statements, substitute_in_block
from texpr.limits import MAX_LANES, STRIP_LANES


def legalize_vector_widths(body: Block) -> Block:
    """Rewrite `body` so that each vectorized loop has a constant, power-of-two lane count."""
    return rewrite_statements(body, _legalize_vector_width)


def _legalize_vector_width(stmt: Stmt) -> Block:
    if not isinstance(stmt, For) or stmt.kind != "vectorized":
        return (stmt,)
    trip_count, name = stmt.trip_count, stmt.var.name
    is_single_vector = trip_count is not None and trip_count <= MAX_LANES
    lane_count = 1 << (trip_count - 1).bit_length() if trip_count and is_single_vector else STRIP_LANES
    if lane_count == trip_count:
        return (stmt,)
    strip_index, lane = create_axis(name, create_ceil_div(stmt.stop, lane_count)), create_axis(name, lane_count)
    position = strip_index * lane_count + lane
    vector_loop = For(
        lane,
        ZERO,
        create_const(lane_count),
        create_if(position < stmt.stop, substitute_in_block(stmt.body, stmt.var, position)),
        "vectorized",
    )
    return (For(strip_index, ZERO, strip_index.extent, (vector_loop,), speculate=stmt.speculate),)


def unroll_loops(body: Block) -> Block:
    """Expand the unrolled loops of `body`, outermost first, so that guards eliminate copies early."""

    def visit_statement(stmt: Stmt) -> Block:
        if not isinstance(stmt, For) or stmt.trip_count is None or (stmt.kind != "unrolled" and stmt.trip_count != 1):
            return map_child_blocks(stmt, unroll_loops)
        values = map(create_const, range(stmt.start.integer_value, stmt.stop.integer_value))
        body_copies = [unroll_loops(substitute_in_block(stmt.body, stmt.var, value)) for value in values]
        if stmt.speculate:
            return tuple(
                replace(stmt, start=ZERO, stop=create_const(1), body=body_copy, kind="serial")
                for body_copy in body_copies
            )
        return tuple(new_stmt for body_copy in body_copies for new_stmt in body_copy)

    return tuple(new_stmt for stmt in body for new_stmt in visit_statement(stmt))
