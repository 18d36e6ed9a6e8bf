"""Memory planning: compute the live range of each on-chip buffer and assign its address."""

from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, field

from texpr.analysis.liveness import LivenessAnalysis
from texpr.codegen.accelerator.allocator import LiveInterval, assign_addresses
from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.davinci.accesses import collect_accesses, get_inner_blocks
from texpr.codegen.davinci.machine import FRACTAL_ELEMENTS, SCOPES
from texpr.codegen.davinci.machine_ir import BufferSwap, FlatBuffer, IssueGroup, PipelinedLoad
from texpr.ir.expr import Node, collect_loads
from texpr.ir.statements import Allocate, Block, For, While, get_expressions

OVERFLOW_HINT = "compute these stages at an inner loop, or split their consumer's loops by smaller factors"


@dataclass
class MemoryPlan:
    addresses: dict[FlatBuffer, int] = field(default_factory=dict)
    phase_registers: dict[FlatBuffer, Node] = field(default_factory=dict)  # A register selects the active half.

    def get_aligned_size(self, buffer: FlatBuffer) -> int:
        """Return the aligned size of `buffer` in bytes. For a double buffer, this is the size of one half."""
        return round_up(buffer.padded_bytes, get_alignment(buffer))

    def get_address_range(self, buffer: FlatBuffer) -> range:
        start = self.addresses[buffer]
        return range(start, start + self.get_aligned_size(buffer) * (1 + (buffer in self.phase_registers)))

    def has_overlap(self, a: FlatBuffer, b: FlatBuffer) -> bool:
        if a is b or a.scope != b.scope or a.scope == "global":
            return a is b
        a_range, b_range = self.get_address_range(a), self.get_address_range(b)
        return a_range.start < b_range.stop and b_range.start < a_range.stop


def get_alignment(buffer: FlatBuffer) -> int:
    return FRACTAL_ELEMENTS * buffer.dtype.size_bytes if buffer.scope == "l0c" else SCOPES[buffer.scope].alignment


def _record_block(body: Block, liveness: LivenessAnalysis[FlatBuffer], phase_registers: dict[FlatBuffer, Node]) -> None:
    """Record each statement of `body` as one step of `liveness`, and add its double buffers to `phase_registers`."""
    for stmt in body:
        liveness.advance_step()
        if isinstance(stmt, Allocate) and isinstance(stmt.buffer, FlatBuffer):
            liveness.record_allocation(stmt.buffer)
        elif isinstance(stmt, BufferSwap):
            phase_registers.update(dict.fromkeys(stmt.buffers, stmt.phase_register))
            for buffer in stmt.buffers | stmt.reserved_buffers:
                liveness.record_loop_use(buffer)
        elif isinstance(stmt, IssueGroup | PipelinedLoad) or not get_inner_blocks(stmt):
            for access in collect_accesses(stmt):
                liveness.record_use(access.buffer)
        else:
            first_step = liveness.step
            with liveness.enter_loop() if isinstance(stmt, For | While) else nullcontext():
                for block in get_inner_blocks(stmt):
                    _record_block(block, liveness, phase_registers)
            # A buffer that the condition or the loop bounds read is live throughout the statement.
            for load in collect_loads(get_expressions(stmt)):
                if isinstance(load.buffer, FlatBuffer):
                    liveness.record_use(load.buffer.root, first_step)


def plan_memory(body: Block) -> MemoryPlan:
    memory_plan, liveness = MemoryPlan(), LivenessAnalysis[FlatBuffer]()
    _record_block(body, liveness, memory_plan.phase_registers)
    intervals_by_scope: dict[str, dict[LiveInterval, FlatBuffer]] = defaultdict(dict)
    for buffer in liveness.allocation_depths:
        if buffer.scope != "global" and (live_range := liveness.live_ranges.get(buffer)):
            is_double_buffered = buffer in memory_plan.phase_registers
            size_bytes = memory_plan.get_aligned_size(buffer) * (1 + is_double_buffered)
            description_suffix = ", double-buffered" * is_double_buffered
            intervals_by_scope[buffer.scope][
                LiveInterval(buffer.name, size_bytes, live_range, get_alignment(buffer), description_suffix)
            ] = buffer
    for scope, buffers in intervals_by_scope.items():
        addresses = assign_addresses(
            list(buffers), SCOPES[scope].capacity_bytes or 0, SCOPES[scope].label, OVERFLOW_HINT
        )
        memory_plan.addresses.update({buffers[live_interval]: address for live_interval, address in addresses.items()})
    return memory_plan
