"""Emulates the cores sequentially on one reused core object, and detects races from the access history."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from texpr.codegen.accelerator.hazards import AccessHistory, Conflict, Footprint
from texpr.codegen.accelerator.isa import Effect
from texpr.codegen.accelerator.memory import ACCESS_VERBS, READ, WRITE, Fault, Memory, MemoryRegion
from texpr.codegen.accelerator.patterns import create_dense_pattern
from texpr.codegen.davinci.emulator.calls import CallSite, TypedInstruction, create_alignment_fault
from texpr.codegen.davinci.emulator.pipes import SCALAR_PIPE, Pipes
from texpr.codegen.davinci.emulator.values import RuntimeValue
from texpr.codegen.davinci.instructions.call import IntrinsicCall, Registers
from texpr.codegen.davinci.machine import BLOCK_BYTES, PIPES, SCALAR_ACCESS_CYCLES, SCOPES, is_barrier_required
from texpr.errors import EmulationError
from texpr.ir.dtypes import DType

_ARRAY_OFFSET_BITS = 48
"""A global pointer is `(array_index << _ARRAY_OFFSET_BITS) + offset`, which preserves its provenance."""
_MAX_CACHED_CALLS = 8192
_INSTRUCTION_STEPS, _BYTES_PER_STEP, _SCALAR_ACCESS_STEPS, _FLAG_STEPS = 20, 256, 5, 5


@dataclass(slots=True)
class _PreparedCall:
    """A validated call that can be executed repeatedly."""

    pipe: int
    cycles: int
    step_count: int
    effect: Effect | None
    accesses: list[tuple[MemoryRegion, int]]
    footprints: list[tuple[AccessHistory, int, Footprint]]
    lane_counts: tuple[int, int]
    has_implicit_barrier: bool
    tracked_epoch: int = -1
    """The last epoch (one core's run of one kernel) in which initialization was tracked for these accesses.

    Bytes stay initialized until the epoch ends.
    """


class DavinciCore:
    def __init__(self, core_count: int, max_steps: int) -> None:
        self.core_count, self.max_steps, self.remaining_steps = core_count, max_steps, max_steps
        self.registers, self.pipes = Registers(), Pipes()
        self.on_chip_memories: dict[str, Memory] = {}
        self.enabled_lane_count = self.total_lane_count = self.scalar_access_count = 0
        self._arrays: dict[int, Memory] = {}
        self._access_histories: dict[Memory, AccessHistory] = {}
        self._prepared_calls: dict[object, _PreparedCall] = {}
        self._first_access_numbers: list[int] = []
        self._epoch = 0

    def add_global_memory(self, memory: Memory) -> int:
        """Register `memory` as a global array and return its base pointer."""
        self._access_histories.setdefault(memory, AccessHistory(memory))
        self._arrays[len(self._arrays) + 1] = memory
        return len(self._arrays) << _ARRAY_OFFSET_BITS

    def resolve_address(self, scope: str, address: int) -> tuple[Memory, int]:
        if scope == "global":
            array_index = address + (1 << _ARRAY_OFFSET_BITS - 1) >> _ARRAY_OFFSET_BITS
            if array_index not in self._arrays:
                raise Fault(f"address out of range: the __gm__ pointer {address:#x} is not within any array")
            return self._arrays[array_index], address - (array_index << _ARRAY_OFFSET_BITS)
        if scope not in self.on_chip_memories:
            size_bytes = SCOPES[scope].capacity_bytes or 0
            memory = self.on_chip_memories[scope] = Memory(
                SCOPES[scope].label, size_bytes, is_shared=False, reserve_bytes=size_bytes
            )
            self._access_histories[memory] = AccessHistory(memory)
        return self.on_chip_memories[scope], address

    def start_core(self, core_index: int, start_cycle: int) -> None:
        """Reset the state to run core `core_index` from `start_cycle`. Core 0 also starts a new kernel."""
        if core_index == 0:
            self.pipes.sites, self._first_access_numbers = [CallSite("", 0)], []
        for access_history in self._access_histories.values():
            access_history.start_next_core() if core_index else access_history.clear_logs()
        for memory in self.on_chip_memories.values():
            memory.mark_uninitialized()
        self.registers.reset_values()
        self.pipes.start_core(core_index, start_cycle)
        self._first_access_numbers.append(len(self.pipes.sites))
        self.remaining_steps, self._epoch = self.max_steps, self._epoch + 1

    def create_step_limit_error(self, line: int) -> EmulationError:
        limit_description = f"the step limit of {self.max_steps:,} for one core in one kernel"
        return EmulationError(f"the loop exceeded {limit_description}; if it terminates, increase max_steps", line)

    def compile_call(
        self, site: CallSite, typed_instruction: TypedInstruction, operand_getters: list[Callable[[], RuntimeValue]]
    ) -> Effect:
        """Return a function that issues `typed_instruction` at `site`, with operands from `operand_getters`."""
        if typed_instruction.instruction.pipe is None:
            return partial(
                self._issue_synchronization,
                site,
                typed_instruction,
                operand_getters,
                getattr(self.pipes, f"issue_{typed_instruction.instruction.name}"),
                set(),
            )
        return partial(self._issue_instruction, site, typed_instruction, operand_getters)

    def _issue_synchronization(
        self,
        site: CallSite,
        typed_instruction: TypedInstruction,
        operand_getters: list[Callable[[], RuntimeValue]],
        handler: Callable[[CallSite, tuple[int, ...]], None],
        checked_arguments: set[object],
    ) -> None:
        arguments = tuple([getter() for getter in operand_getters])
        site.issue_count += 1
        self.remaining_steps -= _FLAG_STEPS
        try:
            if arguments not in checked_arguments:
                typed_instruction.check_operands(arguments)
                checked_arguments.add(arguments)
            handler(site, arguments)
        except Fault as fault:
            raise _create_emulation_error(site, fault) from None

    def _issue_instruction(
        self, site: CallSite, typed_instruction: TypedInstruction, operand_getters: list[Callable[[], RuntimeValue]]
    ) -> None:
        arguments = tuple([getter() for getter in operand_getters])
        cache_key = (typed_instruction, arguments, typed_instruction.get_register_state(self.registers))
        prepared_call = self._prepared_calls.get(cache_key)
        if prepared_call is None:
            if len(self._prepared_calls) >= _MAX_CACHED_CALLS:
                self._prepared_calls.clear()
            try:
                prepared_call = self._prepared_calls[cache_key] = self._prepare_call(typed_instruction, arguments)
            except Fault as fault:
                raise _create_emulation_error(site, fault) from None
        site.issue_count += 1
        self.remaining_steps -= prepared_call.step_count
        if typed_instruction.instruction.sets_register and prepared_call.effect:
            prepared_call.effect()
            self.pipes.submit_instruction(prepared_call.pipe, self._account_cycles, site, prepared_call)
        else:
            self.pipes.submit_instruction(prepared_call.pipe, self._execute_call, site, prepared_call)

    def _prepare_call(self, typed_instruction: TypedInstruction, arguments: tuple[RuntimeValue, ...]) -> _PreparedCall:
        instruction, operands = typed_instruction.instruction, typed_instruction.check_operands(arguments)
        assert instruction.semantics and instruction.pipe
        call = IntrinsicCall(
            operands, typed_instruction.types, typed_instruction.scopes, self.registers, self.resolve_address
        )
        effect = instruction.semantics(call)
        step_count = (
            _INSTRUCTION_STEPS + sum([region.pattern.byte_count for region, _ in call.accesses]) // _BYTES_PER_STEP
        )
        cycles, footprints = (
            instruction.estimate_cycles(operands, typed_instruction.dtype),
            self._compute_footprints(call.accesses),
        )
        has_implicit_barrier = not is_barrier_required(instruction.pipe, instruction.name, operands)
        pipe = PIPES.index(instruction.pipe)
        return _PreparedCall(
            pipe, cycles, step_count, effect, call.accesses, footprints, call.lane_counts, has_implicit_barrier
        )

    def _compute_footprints(
        self, accesses: list[tuple[MemoryRegion, int]]
    ) -> list[tuple[AccessHistory, int, Footprint]]:
        footprints: list[tuple[AccessHistory, int, Footprint]] = []
        for region, access_kind in accesses:
            access_history = self._access_histories[region.memory]
            if region.memory.is_shared:
                footprints.append((access_history, access_kind, (region.address, region.pattern)))
                continue
            blocks = region.pattern.get_block_set(region.address, BLOCK_BYTES)
            if footprints and footprints[-1][:2] == (access_history, access_kind):
                previous_blocks = footprints.pop()[2]
                assert isinstance(previous_blocks, int)
                blocks |= previous_blocks
            footprints.append((access_history, access_kind, blocks))
        return footprints

    def _account_cycles(self, site: CallSite, prepared_call: _PreparedCall, issue_cycle: int) -> None:
        self.pipes.occupy_pipe(prepared_call.pipe, site, issue_cycle, prepared_call.cycles)

    def _execute_call(self, site: CallSite, prepared_call: _PreparedCall, issue_cycle: int) -> None:
        try:
            self._record_accesses(site, prepared_call.pipe, prepared_call.footprints)
            if prepared_call.tracked_epoch != self._epoch:
                for region, access_kind in prepared_call.accesses:
                    region.memory.track_initialization(region.address, region.pattern, access_kind)
                prepared_call.tracked_epoch = self._epoch
            if prepared_call.effect:
                prepared_call.effect()
        except Fault as fault:
            raise _create_emulation_error(site, fault) from None
        self.enabled_lane_count += prepared_call.lane_counts[0]
        self.total_lane_count += prepared_call.lane_counts[1]
        self.pipes.occupy_pipe(prepared_call.pipe, site, issue_cycle, prepared_call.cycles)
        if prepared_call.has_implicit_barrier:
            self.pipes.drain_pipe(prepared_call.pipe)

    def _record_accesses(
        self, site: CallSite, pipe: int, footprints: list[tuple[AccessHistory, int, Footprint]]
    ) -> None:
        clock, sites = self.pipes.clocks[pipe], self.pipes.sites
        for access_history, access_kind, footprint in footprints:
            if conflict := access_history.find_conflict(pipe, access_kind, footprint, clock):
                raise Fault(self._describe_conflict(conflict, access_history.memory.name, pipe, access_kind))
        access_number = len(sites)
        sites.append(site)
        for access_history, access_kind, footprint in footprints:
            access_history.record_access(pipe, access_kind, access_number, footprint)

    def _describe_conflict(self, conflict: Conflict, memory_name: str, pipe: int, access_kind: int) -> str:
        earlier_site, earlier_core_index = (
            self.pipes.sites[conflict.access_number],
            bisect_right(self._first_access_numbers, conflict.access_number) - 1,
        )
        current_access, earlier_access = (
            f"it {ACCESS_VERBS[access_kind]} bytes of {memory_name}",
            f"{earlier_site} {ACCESS_VERBS[conflict.access_kind]}",
        )
        if earlier_core_index != self.pipes.core_index:
            return (
                f"race between cores: on core {self.pipes.core_index} {current_access} that"
                f" {earlier_access} on core {earlier_core_index}"
            )
        hazard = (
            f"{'read' if access_kind == READ else 'write'} after {'read' if conflict.access_kind == READ else 'write'}"
        )
        cause = f"{current_access} that {earlier_access}"
        if conflict.pipe == pipe:
            return f"missing barrier ({hazard}): {cause}, with no pipe_barrier({PIPES[pipe]}) between"
        return f"missing flag ({hazard}): {cause}, with no flag from {PIPES[conflict.pipe]} to {PIPES[pipe]}"

    def compile_scalar_access(
        self, line: int, scope: str, dtype: DType, access_kind: int
    ) -> Callable[..., RuntimeValue]:
        """Return a function that performs a scalar load or store (`access_kind`) of one `dtype` in `scope`."""
        site, size_bytes = CallSite("scalar store" if access_kind == WRITE else "scalar load", line), dtype.size_bytes
        pattern, cycles, numpy_dtype = create_dense_pattern((1,), size_bytes), SCALAR_ACCESS_CYCLES[scope], dtype.numpy
        is_global, is_float, initialized_mask_bytes = scope == "global", dtype.is_float, b"\xff" * size_bytes

        def access_element(pointer: int, value: RuntimeValue = None) -> RuntimeValue:
            try:
                memory, address = self.resolve_address(scope, pointer)
                if address % size_bytes and not is_global:
                    raise create_alignment_fault("the element", address, size_bytes)
                memory.check_access(address, size_bytes, access_kind)
                footprint = (address, pattern) if is_global else 1 << address // BLOCK_BYTES
                self._record_accesses(site, SCALAR_PIPE, [(self._access_histories[memory], access_kind, footprint)])
                if (
                    memory.initialized_mask is not None
                    and memory.initialized_mask.data[address : address + size_bytes] != initialized_mask_bytes
                ):
                    memory.track_initialization(address, pattern, access_kind)
            except Fault as fault:
                raise _create_emulation_error(site, fault) from None
            self.scalar_access_count += 1
            self.remaining_steps -= _SCALAR_ACCESS_STEPS
            self.pipes.occupy_pipe(SCALAR_PIPE, site, 0, cycles)
            elements = memory.get_element_view(numpy_dtype)
            if access_kind == WRITE:
                elements[address] = value
                return value
            return elements[address] if is_float else elements.item(address)

        return access_element


def _create_emulation_error(site: CallSite, fault: Fault) -> EmulationError:
    return EmulationError(f"{site.name}: {fault}", site.line)
