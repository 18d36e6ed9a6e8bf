"""Assigns storage to the temporaries of one function: the stack for small buffers, one heap block for all others."""

import math
from dataclasses import dataclass
from itertools import takewhile

from texpr.analysis.liveness import LivenessAnalysis
from texpr.codegen.host.memory import PADDING_BYTES
from texpr.ir.expr import Buffer, collect_loads
from texpr.ir.statements import (
    Allocate,
    Block,
    For,
    Stmt,
    collect_expressions,
    collect_written_buffers,
    get_child_blocks,
)
from texpr.schedule.passes.outlining import OutlinedCall

_MAX_STACK_BUFFER_BYTES = 64 * 1024
_MAX_STACK_BYTES = 192 * 1024


@dataclass(frozen=True)
class FrameLayout:
    stack_buffers: list[Buffer]
    heap_slots: list[list[Buffer]]  # the buffers of a slot are never live at the same time


def _collect_allocated_buffers(stmt: Stmt) -> list[Buffer]:
    """Return the buffers that `stmt` allocates, except in parallel loops, whose bodies are separate functions."""
    if isinstance(stmt, Allocate):
        return [stmt.buffer]
    is_parallel_loop = isinstance(stmt, For) and stmt.kind == "parallel"
    return (
        []
        if is_parallel_loop
        else [
            buffer
            for block in get_child_blocks(stmt)
            for child_stmt in block
            for buffer in _collect_allocated_buffers(child_stmt)
        ]
    )


def find_outer_accumulators(body: Block, register_bytes: int) -> set[Buffer]:
    """Return the register tiles of `body` that are live across an inner loop that has its own register tile.

    The two tiles together exceed `register_bytes`, and LLVM's register allocator often spills part of the inner tile.
    """
    accumulators: set[Buffer] = set()

    def visit_block(block: Block) -> set[Buffer]:
        """Return the register tiles that `block` allocates at any depth."""
        all_tiles, live_tiles = set[Buffer](), set[Buffer]()
        for index, stmt in enumerate(block):
            if (
                isinstance(stmt, Allocate)
                and register_bytes // 2 <= (_get_byte_count(stmt.buffer) or 0) <= register_bytes
            ):
                live_tiles.add(stmt.buffer)
            nested_tiles = set[Buffer]().union(*map(visit_block, get_child_blocks(stmt)))
            if nested_tiles and isinstance(stmt, For):
                written_tiles = (live_tiles - nested_tiles) & collect_written_buffers(block[:index])
                accumulators.update(buffer for buffer in written_tiles if _is_accessed(buffer, block[index:]))
            all_tiles |= live_tiles | nested_tiles
        return all_tiles

    visit_block(body)
    return accumulators


def _is_accessed(buffer: Buffer, block: Block) -> bool:
    """Return whether `block` accesses `buffer` before it allocates it again."""
    stmts = takewhile(lambda stmt: not (isinstance(stmt, Allocate) and stmt.buffer is buffer), block)
    return any(load.buffer is buffer for load in collect_loads(collect_expressions(tuple(stmts))))


def _get_byte_count(buffer: Buffer) -> int | None:
    return None if buffer.element_count is None else buffer.element_count * buffer.dtype.size_bytes


def _compute_lifetimes(body: Block) -> dict[Buffer, int]:
    """Return a bit mask for each temporary, with a bit set for each statement of `body` in its live range."""
    liveness = LivenessAnalysis[Buffer]()
    for stmt in body:
        liveness.advance_step()
        for buffer in _collect_allocated_buffers(stmt):
            if buffer not in liveness.live_ranges:
                liveness.record_use(buffer)
        used_buffers = (
            stmt.buffers.values()
            if isinstance(stmt, OutlinedCall)
            else (load.buffer for load in collect_loads(collect_expressions([stmt])))
        )
        for buffer in liveness.live_ranges.keys() & used_buffers:
            liveness.record_use(buffer)
    return {buffer: live_range.to_bitmask() for buffer, live_range in liveness.live_ranges.items()}


def _assign_heap_slots(lifetimes: dict[Buffer, int]) -> list[list[Buffer]]:
    """Assign buffers with disjoint `lifetimes` to shared slots.

    Buffers are assigned first-fit by decreasing size, so that large buffers share slots and small buffers fill the gaps
    between their live ranges.
    """
    slots: list[list[Buffer]] = []
    slot_lifetimes: list[int] = []
    for buffer in sorted(
        lifetimes, key=lambda buffer: -math.inf if (byte_count := _get_byte_count(buffer)) is None else -byte_count
    ):
        slot_index = next(
            (
                slot_index
                for slot_index, slot_lifetime in enumerate(slot_lifetimes)
                if not slot_lifetime & lifetimes[buffer]
            ),
            len(slots),
        )
        if slot_index == len(slots):
            slots.append([])
            slot_lifetimes.append(0)
        slots[slot_index].append(buffer)
        slot_lifetimes[slot_index] |= lifetimes[buffer]
    return slots


def plan_frame(body: Block) -> FrameLayout:
    stack_buffers, heap_lifetimes, free_stack_bytes = [], {}, _MAX_STACK_BYTES
    for buffer, lifetime in _compute_lifetimes(body).items():
        padded_bytes = (
            _MAX_STACK_BYTES if (byte_count := _get_byte_count(buffer)) is None else byte_count + PADDING_BYTES
        )
        is_register_sized = padded_bytes <= 2 * PADDING_BYTES
        if is_register_sized or padded_bytes <= min(_MAX_STACK_BUFFER_BYTES, free_stack_bytes):
            stack_buffers.append(buffer)
            free_stack_bytes -= 0 if is_register_sized else padded_bytes
        else:
            heap_lifetimes[buffer] = lifetime
    return FrameLayout(stack_buffers, _assign_heap_slots(heap_lifetimes))
