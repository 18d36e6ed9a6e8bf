"""Pad the rows of temporaries to a multiple of the cache line size.

A vector store that spans two cache lines has twice the cost of an aligned store.
"""

from dataclasses import replace

from texpr.ir.expr import ZERO, Buffer, collect_loads, create_const, iterate_postorder
from texpr.ir.statements import Allocate, Block, collect_expressions, iterate_statements, replace_buffers
from texpr.schedule.target import CACHE_LINE_BYTES

_CONFLICT_STRIDE_LINES = 16
"""A row pitch that is a multiple of this many cache lines causes set conflicts, so it is increased by one line."""


def align_rows(body: Block) -> Block:
    padded_buffers: dict[Buffer, Buffer] = {}
    for buffer in (stmt.buffer for stmt in iterate_statements(body) if isinstance(stmt, Allocate)):
        line_elements, row_extent = (
            CACHE_LINE_BYTES // buffer.dtype.size_bytes,
            buffer.shape[-1] if len(buffer.shape) > 1 else ZERO,
        )
        if row_extent.is_const and row_extent.integer_value > line_elements:
            line_count = -(-row_extent.integer_value // line_elements)
            pitch = line_elements * (line_count + (line_count % _CONFLICT_STRIDE_LINES == 0))
            padded_buffers |= (
                {buffer: replace(buffer, shape=(*buffer.shape[:-1], create_const(pitch)))}
                if pitch > row_extent.integer_value
                else {}
            )
    for load in collect_loads(collect_expressions(body)) if padded_buffers else ():
        # A fused loop crosses row boundaries, so its accesses are contiguous only without padding.
        if load.buffer in padded_buffers and any(node.op == "mod" for node in iterate_postorder(load.args[-1:])):
            del padded_buffers[load.buffer]
    return replace_buffers(body, padded_buffers, lambda load: load.args)
