"""Split a program into kernels. There is no inter-core barrier, so cores synchronize only between kernels."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from texpr.codegen.davinci.machine_ir import CORE_INDEX
from texpr.ir.expr import Buffer, collect_loads
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    For,
    If,
    Program,
    SortStatement,
    Stmt,
    TileAssign,
    collect_expressions,
    collect_written_buffers,
    get_child_blocks,
    get_expressions,
    iterate_statements,
    map_child_blocks,
)


@dataclass(frozen=True)
class KernelBody:
    body: Block
    shared_buffers: Set[Buffer]  # All cores access one copy of these buffers; other buffers are core-private.
    outputs: Sequence[Buffer]


def split_kernels(program: Program) -> list[KernelBody]:
    """Split `program` into kernels, keeping in one kernel the statements that share a core-private buffer."""
    body = program.body
    global_buffers = (stmt.buffer for stmt in body if isinstance(stmt, Allocate) and stmt.buffer.scope == "global")
    shared_buffers = {*program.sources, *program.outputs, *global_buffers}
    allocations = {
        stmt.buffer: stmt for stmt in body if isinstance(stmt, Allocate) and stmt.buffer not in shared_buffers
    }
    compute_stmts = [stmt for stmt in body if not isinstance(stmt, Allocate)]
    buffers_by_stmt = [
        dict.fromkeys(load.buffer for load in collect_loads(collect_expressions([stmt])) if load.buffer in allocations)
        for stmt in compute_stmts
    ]
    last_use_indices = {buffer: stmt_index for stmt_index, buffers in enumerate(buffers_by_stmt) for buffer in buffers}
    kernels: list[list[Stmt]] = []
    live_range_end = -1
    for stmt_index, (stmt, buffers) in enumerate(zip(compute_stmts, buffers_by_stmt)):
        kernels += [[]] * (stmt_index > live_range_end)
        kernels[-1] += [*(allocations.pop(buffer) for buffer in buffers if buffer in allocations), stmt]
        live_range_end = max([live_range_end, *(last_use_indices[buffer] for buffer in buffers)])
    return [
        KernelBody(_distribute_to_cores(tuple(kernel), shared_buffers), shared_buffers, program.outputs)
        for kernel in kernels
    ]


def collect_read_buffers(block: Block) -> set[Buffer]:
    roots = []
    for stmt in iterate_statements(block):
        targets = stmt.targets if isinstance(stmt, Assign | TileAssign | SortStatement) else ()
        values = stmt.values if isinstance(stmt, Assign | TileAssign) else ()
        roots += [
            *(node for node in get_expressions(stmt) if node not in targets),
            *values,
            *(index for target in targets for index in target.args),
        ]
    return {load.buffer for load in collect_loads(roots)}


def has_parallel_loop(kernel: Block) -> bool:
    return any(map(_is_parallel_loop, iterate_statements(kernel)))


def _is_parallel_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "parallel"


def _distribute_to_cores(kernel: Block, shared_buffers: Set[Buffer]) -> Block:
    """Distribute the parallel loops of `kernel` over the cores, or run it on core 0 if cores would conflict.

    Every core runs the statements that write its private buffers. Parallel loops partition the writes to
    `shared_buffers`.
    """
    distributed_kernel = _distribute_block(kernel, shared_buffers)
    shared_writes = collect_written_buffers(kernel) & shared_buffers
    if has_parallel_loop(distributed_kernel) and not any(
        _iterate_cross_core_conflicts(distributed_kernel, shared_writes, is_in_loop=False)
    ):
        return distributed_kernel
    return (If(CORE_INDEX.eq(0), _serialize_loops(kernel)),)


def _serialize_loops(block: Block) -> Block:
    serial_stmts = (replace(stmt, kind="serial") if isinstance(stmt, For) else stmt for stmt in block)
    return tuple(rewritten_stmt for stmt in serial_stmts for rewritten_stmt in map_child_blocks(stmt, _serialize_loops))


def _distribute_block(block: Block, shared_buffers: Set[Buffer]) -> Block:
    distributed_stmts: list[Stmt] = []
    for stmt in block:
        escaping_writes = collect_written_buffers([stmt]) - {
            child.buffer for child in iterate_statements([stmt]) if isinstance(child, Allocate)
        }
        if isinstance(stmt, For) and _is_parallel_loop(stmt) and escaping_writes <= shared_buffers:
            distributed_stmts.append(stmt)
        elif escaping_writes and escaping_writes <= shared_buffers and not has_parallel_loop((stmt,)):
            distributed_stmts.append(If(CORE_INDEX.eq(0), (stmt,)))
        else:
            stmt = replace(stmt, kind="serial") if isinstance(stmt, For) else stmt
            distributed_stmts += map_child_blocks(stmt, lambda child: _distribute_block(child, shared_buffers))
    return tuple(distributed_stmts)


def _iterate_cross_core_conflicts(block: Block, shared_writes: Set[Buffer], is_in_loop: bool) -> Iterator[bool]:
    """Yield, for each statement of `block`, whether a core may read or write data that another core writes."""
    written_shared_buffers = [buffer for stmt in block for buffer in collect_written_buffers([stmt]) & shared_writes]
    yield has_parallel_loop(block) and len(set(written_shared_buffers)) < len(written_shared_buffers)
    for stmt in block:
        read_shared_buffers = collect_read_buffers((stmt,)) & shared_writes
        if _is_parallel_loop(stmt):
            yield bool(read_shared_buffers) and (is_in_loop or len(block) > 1)
        elif get_child_blocks(stmt) and read_shared_buffers:
            is_single_iteration = isinstance(stmt, For) and stmt.trip_count == 1 and len(block) == 1
            yield from (
                has_conflict
                for child_block in get_child_blocks(stmt)
                for has_conflict in _iterate_cross_core_conflicts(
                    child_block, shared_writes, is_in_loop or not is_single_iteration
                )
            )
            yield any(load.buffer in shared_writes for load in collect_loads(get_expressions(stmt)))
        else:
            # A statement that writes both shared and private buffers can run neither on one core nor on all.
            written_buffers = collect_written_buffers([stmt]) if not get_child_blocks(stmt) else set()
            yield bool(read_shared_buffers) or bool(written_buffers & shared_writes and written_buffers - shared_writes)
