"""Insert flags and barriers for the dependences between the statements of each block.

Each `set_flag` is in the same block as its `wait_flag`, so the two always match, regardless of conditions in nested
statements.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from texpr.codegen.davinci.accesses import MemoryAccess, collect_accesses
from texpr.codegen.davinci.machine import EVENT_IDS, PIPE_S, PIPES, is_barrier_required
from texpr.codegen.davinci.machine_ir import Argument, BufferSwap, InstructionCall, IssueGroup, PipelinedLoad
from texpr.codegen.davinci.memory import MemoryPlan
from texpr.ir.expr import Node, create_const, create_select
from texpr.ir.statements import Block, For, If, Stmt, While

type PipePair = tuple[str, str]
type EventIdsByPair = dict[PipePair, set[int]]
_RESERVED_EVENT_ID = 0
"""The event id for flags that are awaited immediately. It is never allocated, so it is always available."""
_ANALYZED_ITERATION_COUNT = 3
"""The number of loop iterations to simulate. Double buffers have period 2, so longer dependences are implied."""


@dataclass(frozen=True)
class _SyncEdge:
    """A dependence between two pipes.

    Before statement `target_index`, `target_pipe` waits until `source_pipe` completes statement `source_index` of the
    iteration `distance` iterations earlier.
    """

    source_pipe: str
    target_pipe: str
    source_index: int
    target_index: int
    distance: int

    @property
    def flag_count(self) -> int:
        """The maximum number of this edge's flags that are set at the same time."""
        return self.distance + (self.target_index > self.source_index)


def insert_synchronization(body: Block, memory_plan: MemoryPlan) -> Block:
    return _Synchronizer(memory_plan).synchronize_block(body, is_loop=False)[1]


class _Synchronizer:
    def __init__(self, memory_plan: MemoryPlan) -> None:
        self.memory_plan = memory_plan

    def synchronize_block(self, body: Block, is_loop: bool) -> tuple[Block, Block, Block, EventIdsByPair]:
        """Return the loop prologue, the synchronized `body`, the loop epilogue, and the event ids that they use."""
        buffer_swap = body[-1] if body and isinstance(body[-1], BufferSwap) else None
        edges = _merge_carried_edges(
            list(
                _PipeDependenceAnalysis(self.memory_plan, body, buffer_swap).iterate_edges(
                    _ANALYZED_ITERATION_COUNT if is_loop else 1
                )
            )
        )
        synchronized_blocks = [self._synchronize_statement(stmt) for stmt in body]
        flag_allocator = _FlagAllocator(
            [event_ids for _, event_ids in synchronized_blocks], buffer_swap.phase_register if buffer_swap else None
        )
        for edge in sorted(edges, key=lambda edge: (-edge.distance, edge.target_index)):
            flag_allocator.add_edge(edge)
        synchronized_body = [
            stmt
            for index, (synchronized_stmts, _) in enumerate(synchronized_blocks)
            for stmt in (
                *flag_allocator.get_preceding_calls(index),
                *synchronized_stmts,
                *flag_allocator.set_flag_calls[index],
            )
        ]
        return (
            tuple(flag_allocator.prologue),
            tuple(synchronized_body),
            tuple(flag_allocator.epilogue),
            flag_allocator.collect_event_ids(),
        )

    def _synchronize_statement(self, stmt: Stmt) -> tuple[Block, EventIdsByPair]:
        if isinstance(stmt, IssueGroup) or all(access.pipe == PIPE_S for access in collect_accesses(stmt)):
            return (stmt,), {}
        if isinstance(stmt, For | While | PipelinedLoad):
            prologue, body, epilogue, event_ids = self.synchronize_block(
                stmt.body, is_loop=not isinstance(stmt, PipelinedLoad)
            )
            return (*prologue, replace(stmt, body=body), *epilogue), event_ids
        if isinstance(stmt, If):
            (_, body, _, event_ids), (_, else_body, _, else_event_ids) = (
                self.synchronize_block(branch, False) for branch in (stmt.body, stmt.else_body)
            )
            return (If(stmt.cond, body, else_body),), _merge_event_ids([event_ids, else_event_ids])
        return (stmt,), {}


class _PipeDependenceAnalysis:
    """Finds dependences by simulating a few iterations of a block, with a vector clock for each pipe."""

    def __init__(self, memory_plan: MemoryPlan, body: Block, buffer_swap: BufferSwap | None) -> None:
        self.memory_plan = memory_plan
        self.statement_count = len(body)
        self.double_buffers = buffer_swap.buffers if buffer_swap else frozenset()
        self.accesses: list[dict[str, list[MemoryAccess]]] = [defaultdict(list) for _ in body]
        for accesses_by_pipe, stmt in zip(self.accesses, body):
            for access in collect_accesses(stmt):
                accesses_by_pipe[access.pipe].append(access)
        self.access_steps_by_pipe: dict[str, list[int]] = defaultdict(list)  # Each list is in ascending order.
        self.vector_clocks = {pipe: dict.fromkeys(PIPES, -1) for pipe in PIPES}
        self.clock_snapshots: list[dict[str, dict[str, int]]] = []

    def iterate_edges(self, iteration_count: int) -> Iterator[_SyncEdge]:
        edges_by_index: dict[int, list[_SyncEdge]] = defaultdict(list)
        for step in range(iteration_count * self.statement_count):
            index = step % self.statement_count
            for edge in edges_by_index[index]:
                self._merge_vector_clock(edge, step)
            for target_pipe in sorted(self.accesses[index]):
                conflicts = [
                    (self._find_latest_conflict(source_pipe, target_pipe, step), source_pipe) for source_pipe in PIPES
                ]
                for source_step, source_pipe in sorted(
                    conflicts, key=lambda conflict: (conflict[1] == target_pipe, -conflict[0])
                ):
                    if source_step > self.vector_clocks[target_pipe][source_pipe] and (
                        source_pipe != target_pipe or is_barrier_required(target_pipe)
                    ):
                        edge = _SyncEdge(
                            source_pipe,
                            target_pipe,
                            source_step % self.statement_count,
                            index,
                            step // self.statement_count - source_step // self.statement_count,
                        )
                        edges_by_index[index].append(edge)
                        self._merge_vector_clock(edge, step)
                        yield edge
            for pipe in self.accesses[index]:
                self.access_steps_by_pipe[pipe].append(step)
            self.clock_snapshots.append({pipe: dict(vector_clock) for pipe, vector_clock in self.vector_clocks.items()})

    def _merge_vector_clock(self, edge: _SyncEdge, step: int) -> None:
        vector_clock = self.vector_clocks[edge.target_pipe]
        source_step = step - edge.target_index + edge.source_index - edge.distance * self.statement_count
        if edge.source_pipe == edge.target_pipe:
            vector_clock[edge.source_pipe] = step - 1
        else:
            for pipe, finished_step in {
                **self.clock_snapshots[source_step][edge.source_pipe],
                edge.source_pipe: source_step,
            }.items():
                vector_clock[pipe] = max(vector_clock[pipe], finished_step)

    def _find_latest_conflict(self, source_pipe: str, target_pipe: str, step: int) -> int:
        for source_step in reversed(self.access_steps_by_pipe[source_pipe]):
            if source_step <= self.vector_clocks[target_pipe][source_pipe]:
                break
            distance = step // self.statement_count - source_step // self.statement_count
            access_pairs = (
                (a, b)
                for a in self.accesses[source_step % self.statement_count][source_pipe]
                for b in self.accesses[step % self.statement_count][target_pipe]
            )
            if any(self._has_conflict(a, b, distance) for a, b in access_pairs):
                return source_step
        return -1

    def _has_conflict(self, a: MemoryAccess, b: MemoryAccess, distance: int) -> bool:
        is_other_phase = (
            a.buffer is b.buffer and a.buffer in self.double_buffers and (distance + a.phase + b.phase) % 2 == 1
        )
        # Each iteration stores to a disjoint region of an output.
        is_disjoint_store = distance > 0 and a.pipe == b.pipe and a.buffer.is_written_once
        return (
            (a.is_write or b.is_write)
            and not is_disjoint_store
            and not is_other_phase
            and self.memory_plan.has_overlap(a.buffer, b.buffer)
        )


def _merge_carried_edges(edges: list[_SyncEdge]) -> list[_SyncEdge]:
    """Merge the loop-carried `edges` of each pair of pipes into one edge that implies them all."""
    carried_edges: dict[PipePair, list[_SyncEdge]] = defaultdict(list)
    merged_edges: list[_SyncEdge] = []
    for edge in edges:
        (
            carried_edges[edge.source_pipe, edge.target_pipe]
            if edge.distance and edge.source_pipe != edge.target_pipe
            else merged_edges
        ).append(edge)
    for pair_edges in carried_edges.values():
        min_distance_edge = max(pair_edges, key=lambda edge: (-edge.distance, edge.source_index))
        merged_edges.append(replace(min_distance_edge, target_index=min(edge.target_index for edge in pair_edges)))
    return merged_edges


def _merge_event_ids(id_maps: list[EventIdsByPair]) -> EventIdsByPair:
    merged_event_ids: EventIdsByPair = defaultdict(set)
    for id_map in id_maps:
        for pipe_pair, event_ids in id_map.items():
            merged_event_ids[pipe_pair] |= event_ids
    return merged_event_ids


class _FlagAllocator:
    """Allocates event ids to the edges of one block, and creates their flag and barrier calls."""

    def __init__(self, nested_event_ids: list[EventIdsByPair], phase_register: Node | None) -> None:
        self.nested_event_ids, self.phase_register = nested_event_ids, phase_register
        self.reservations: list[tuple[PipePair, range, list[int]]] = []
        self.prologue: list[Stmt] = []
        self.epilogue: list[Stmt] = []
        self.wait_calls: dict[int, list[Stmt]] = defaultdict(list)
        self.barrier_calls: dict[int, list[Stmt]] = defaultdict(list)
        self.set_flag_calls: dict[int, list[Stmt]] = defaultdict(list)

    def get_preceding_calls(self, index: int) -> list[Stmt]:
        return self.wait_calls[index] + self.barrier_calls[index]

    def collect_event_ids(self) -> EventIdsByPair:
        return _merge_event_ids(
            [*self.nested_event_ids, *({pipe_pair: set(event_ids)} for pipe_pair, _, event_ids in self.reservations)]
        )

    def add_edge(self, edge: _SyncEdge) -> None:
        pipe_pair = edge.source_pipe, edge.target_pipe
        if edge.source_pipe == edge.target_pipe:
            self.barrier_calls[edge.target_index].append(InstructionCall("pipe_barrier", (edge.source_pipe,)))
        elif (event_ids := self._reserve_event_ids(edge)) is None:
            # No event id is free, so wait for all instructions already issued to `edge.source_pipe`.
            self.wait_calls[edge.target_index] += [
                InstructionCall(name, (*pipe_pair, EVENT_IDS[_RESERVED_EVENT_ID])) for name in ("set_flag", "wait_flag")
            ]
        else:
            self.set_flag_calls[edge.source_index].append(
                InstructionCall("set_flag", (*pipe_pair, self._get_event_id(event_ids, 0)))
            )
            self.wait_calls[edge.target_index].append(
                InstructionCall("wait_flag", (*pipe_pair, self._get_event_id(event_ids, edge.distance)))
            )
            for distance in range(edge.distance, 0, -1):
                self.prologue.append(
                    InstructionCall("set_flag", (*pipe_pair, EVENT_IDS[event_ids[-distance % len(event_ids)]]))
                )
                self.epilogue.append(
                    InstructionCall("wait_flag", (*pipe_pair, self._get_event_id(event_ids, distance)))
                )

    def _reserve_event_ids(self, edge: _SyncEdge) -> list[int] | None:
        pipe_pair = edge.source_pipe, edge.target_pipe
        live_range = (
            range(-1, len(self.nested_event_ids) + 1) if edge.distance else range(edge.source_index, edge.target_index)
        )
        used_ids = {
            _RESERVED_EVENT_ID,
            *(
                i
                for index in live_range[1:]
                if index < len(self.nested_event_ids)
                for i in self.nested_event_ids[index].get(pipe_pair, ())
            ),
        }
        for reserved_pair, reserved_range, event_ids in self.reservations:
            used_ids.update(
                event_ids
                if reserved_pair == pipe_pair
                and reserved_range.start < live_range.stop
                and live_range.start < reserved_range.stop
                else ()
            )
        free_ids = [i for i in range(len(EVENT_IDS)) if i not in used_ids][: edge.flag_count]
        if len(free_ids) < edge.flag_count or edge.flag_count > 1 + (self.phase_register is not None):
            return None
        self.reservations.append((pipe_pair, live_range, free_ids))
        return free_ids

    def _get_event_id(self, event_ids: list[int], distance: int) -> Argument:
        """Return the event id of the flag that was set `distance` iterations earlier."""
        if len(event_ids) == 1 or self.phase_register is None:
            return EVENT_IDS[event_ids[0]]
        return create_select(self.phase_register.eq(distance % 2), create_const(event_ids[0]), event_ids[1])
