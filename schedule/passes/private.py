"""Privatize the allocations of a vectorized loop per lane, interleaved so that accesses are contiguous."""

from dataclasses import replace

from texpr.ir.statements import Allocate, Block, For, Stmt, iterate_statements, replace_buffers, rewrite_statements


def privatize_buffers(body: Block) -> Block:
    return rewrite_statements(body, _add_lane_axis)


def _add_lane_axis(loop: Stmt) -> Block:
    if not isinstance(loop, For) or loop.kind != "vectorized":
        return (loop,)
    buffers = [stmt.buffer for stmt in iterate_statements(loop.body) if isinstance(stmt, Allocate)]
    private_buffers = {buffer: replace(buffer, shape=(*buffer.shape, loop.stop)) for buffer in buffers}
    return (replace(loop, body=replace_buffers(loop.body, private_buffers, lambda load: (*load.args, loop.var))),)
