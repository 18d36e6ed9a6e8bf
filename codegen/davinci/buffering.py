"""Double buffering: consecutive iterations alternate between two copies of a buffer, so their pipes overlap."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from texpr.codegen.davinci.accesses import collect_accesses
from texpr.codegen.davinci.machine import PIPE_MTE2, PIPE_MTE3, PIPE_S, PIPE_V, SCOPES
from texpr.codegen.davinci.machine_ir import CORE_COUNT, CORE_INDEX, BufferSwap, FlatBuffer, IssueGroup, PipelinedLoad
from texpr.ir.dtypes import INT64
from texpr.ir.expr import ONE, ZERO, Buffer, Load, Node, assume_range
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    For,
    If,
    Stmt,
    collect_expressions,
    iterate_statements,
    map_child_blocks,
)


def iterate_allocated_buffers(body: Block) -> Iterator[FlatBuffer]:
    """Yield the on-chip buffers that the loop body `body` allocates in each iteration."""
    for stmt in body:
        if isinstance(stmt, Allocate) and isinstance(stmt.buffer, FlatBuffer) and stmt.buffer.scope != "global":
            yield stmt.buffer
        elif isinstance(stmt, If):
            yield from iterate_allocated_buffers(stmt.body + stmt.else_body)


def collect_pipes_by_buffer(stmt: Stmt) -> dict[FlatBuffer, set[str]]:
    pipes_by_buffer = defaultdict(set)
    for access in collect_accesses(stmt):
        pipes_by_buffer[access.buffer].add(access.pipe)
    return pipes_by_buffer


@dataclass(frozen=True)
class DoubleBuffering:
    core_count: int
    pipes: Set[str]
    """A UB temporary is double-buffered if one of these pipes accesses it. The schedule configures other buffers."""

    def transform_block(self, body: Block) -> Block:
        transformed_stmts = (
            rewritten_stmt for stmt in body for rewritten_stmt in map_child_blocks(stmt, self.transform_block)
        )
        return tuple(
            rewritten_stmt
            for stmt in transformed_stmts
            for rewritten_stmt in (self._transform_loop(stmt) if isinstance(stmt, For) else (stmt,))
        )

    def _is_double_buffered(self, buffer: FlatBuffer, pipes: Set[str]) -> bool:
        if not buffer.is_temporary:
            return buffer.is_double_buffered and bool(pipes)
        if len(pipes) < 2 or pipes <= {PIPE_S, PIPE_V}:
            return False
        if buffer.scope == "ub":
            return not self.pipes.isdisjoint(pipes)
        operand_count = 2 if buffer.scope == "l1" else 1  # L1 stores both matmul operands.
        return 2 * buffer.padded_bytes * operand_count <= (SCOPES[buffer.scope].capacity_bytes or 0)

    def _transform_loop(self, loop: For) -> Block:
        is_parallel, pipes_by_buffer = loop.kind == "parallel", collect_pipes_by_buffer(loop)
        double_buffers = frozenset(
            buffer
            for buffer in iterate_allocated_buffers(loop.body)
            if self._is_double_buffered(buffer, pipes_by_buffer[buffer])
        )
        if not double_buffers or simplify_node(loop.stop - loop.start).hi <= (self.core_count if is_parallel else 1):
            return (loop,)
        phase_register = Buffer("turn", (), INT64, scope="local")[()]
        setup_stmts: Block = Allocate(phase_register.buffer), Assign((phase_register,), (ZERO,))
        reserved_buffers = frozenset(
            buffer_candidate
            for buffer_candidate in iterate_allocated_buffers(loop.body)
            if buffer_candidate not in double_buffers and pipes_by_buffer[buffer_candidate] == {PIPE_V, PIPE_MTE3}
        )
        prologue, body = _pipeline_loads(loop, _find_prefetchable_loads(loop, double_buffers))
        return (
            *setup_stmts,
            *prologue,
            replace(
                loop, body=(*body, BufferSwap(assume_range(phase_register, 0, 1), double_buffers, reserved_buffers))
            ),
        )


def _pipeline_loads(loop: For, prefetches: Sequence[Stmt]) -> tuple[Block, Block]:
    """Return a prologue that runs `prefetches` for iteration 0, and a body that runs them for the next iteration."""
    if not prefetches:
        return (), loop.body
    offset, loop_stride = (CORE_INDEX, CORE_COUNT) if loop.kind == "parallel" else (ZERO, ONE)
    first_index, next_index = simplify_node(loop.start + offset), loop.var + loop_stride
    prefetched_buffers = {access.buffer for stmt in prefetches for access in collect_accesses(stmt) if access.is_write}
    load_stmts = (
        *(Allocate(buffer) for buffer in iterate_allocated_buffers(loop.body) if buffer in prefetched_buffers),
        *prefetches,
    )
    remaining_stmts = (stmt for stmt in loop.body if stmt not in prefetches)
    prologue = PipelinedLoad(loop.var, first_index, first_index < loop.stop, load_stmts, phase=0)
    return (prologue,), (
        PipelinedLoad(loop.var, next_index, next_index < loop.stop, load_stmts, phase=1),
        *remaining_stmts,
    )


def _find_prefetchable_loads(loop: For, double_buffers: Set[FlatBuffer]) -> list[Stmt]:
    """Return the loads of `loop` to issue during the previous iteration.

    Scalar accesses stall the issue of all later instructions, so the next iteration's loads must precede them.
    """
    loop_accesses = collect_accesses(loop)
    if all(access.pipe != PIPE_S for access in loop_accesses) or loop.stop.has_load:
        return []
    written_buffers = {access.buffer for access in loop_accesses if access.is_write}
    prefetches: list[Stmt] = []
    accessed_buffers: set[FlatBuffer] = set()
    for stmt in loop.body:
        stmt_accesses = collect_accesses(stmt)
        is_load = all(
            stmt_access.pipe == PIPE_MTE2
            and (
                stmt_access.buffer in double_buffers and stmt_access.buffer not in accessed_buffers
                if stmt_access.is_write
                else stmt_access.buffer not in written_buffers
            )
            for stmt_access in stmt_accesses
        )
        if stmt_accesses and is_load and isinstance(stmt, IssueGroup) and not _has_register_read(stmt):
            prefetches.append(stmt)
        else:
            accessed_buffers.update(access.buffer for access in stmt_accesses)
    return prefetches


def _has_register_read(issue_group: IssueGroup) -> bool:
    operands = [operand for stmt in iterate_statements(issue_group.body) for operand in getattr(stmt, "operands", ())]
    scalar_operands = [
        scalar_operand
        for node in operands
        if isinstance(node, Node)
        for scalar_operand in (node.args if isinstance(node, Load) else [node])
    ]
    return any(node.has_load for node in (*collect_expressions(issue_group.body), *scalar_operands))
