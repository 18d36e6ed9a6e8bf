"""Lowers virtual instructions to per-core programs: inserts barriers, allocates memory and registers, sets widths."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from texpr.analysis.liveness import LivenessAnalysis
from texpr.codegen.accelerator.allocator import LiveInterval, assign_addresses_linear_scan
from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.pim.instructions import INSTRUCTIONS, RegisterField
from texpr.codegen.pim.machine import REGISTER_COUNT
from texpr.codegen.pim.machine_ir import MemoryOperand, Phase, VirtualBlock, VirtualInstruction
from texpr.codegen.pim.program import MachineInstruction
from texpr.codegen.pim.target import PIM

_COORDINATOR = 0
_ARRIVAL_EVENT, _RELEASE_EVENT = 0, 1
_ADDRESS_HIGH_REGISTER, _ADDRESS_LOW_REGISTER = 0, 1
_ALIGNMENT = 4
_CAPACITY_SUGGESTION = "smaller tiles, rfactor for a long reduction, or a tx.PIM with more local_memory"


def assemble_phases(phases: Sequence[Phase], machine: PIM) -> dict[int, list[MachineInstruction]]:
    programs: dict[int, list[VirtualInstruction]] = defaultdict(list)
    for previous_phase, phase in pairwise([{}, *filter(None, phases)]):
        for virtual_instruction in _emit_barrier(previous_phase, phase) if previous_phase else ():
            programs[virtual_instruction.core].append(virtual_instruction)
        for core, virtual_instructions in phase.items():
            programs[core] += virtual_instructions
    return {
        core: list(
            _lower_instructions(virtual_instructions, _allocate_local_memory(core, virtual_instructions, machine))
        )
        for core, virtual_instructions in sorted(programs.items())
    }


def _emit_barrier(previous_phase: Phase, next_phase: Phase) -> Iterator[VirtualInstruction]:
    """Yield a barrier: the coordinator waits for the cores of `previous_phase`, then releases those of `next_phase`.

    A `wait` requires the event counter to equal `wait_value`. The counter cannot exceed `wait_value`, because a core
    signals its next arrival only after its release.
    """
    arriving_cores, released_cores = (sorted(phase.keys() - {_COORDINATOR}) for phase in (previous_phase, next_phase))
    for core in arriving_cores:
        yield VirtualInstruction(core, "sync", {"event_register": _ARRIVAL_EVENT, "core": _COORDINATOR})
    if arriving_cores:
        yield VirtualInstruction(
            _COORDINATOR, "wait", {"event_register": _ARRIVAL_EVENT, "wait_value": len(arriving_cores)}
        )
    for core in released_cores:
        yield VirtualInstruction(_COORDINATOR, "sync", {"event_register": _RELEASE_EVENT, "core": core})
        yield VirtualInstruction(core, "wait", {"event_register": _RELEASE_EVENT, "wait_value": 1})


def _allocate_local_memory(
    core: int, virtual_instructions: Sequence[VirtualInstruction], machine: PIM
) -> Callable[[MemoryOperand], int]:
    """Allocate local memory for `virtual_instructions` on `core`, and return the operand-to-address function.

    Joined segments form one allocation, which is live from its first use to its last.
    """

    def find_segment_group(operand: MemoryOperand) -> tuple[VirtualBlock, int]:
        return operand.block, operand.block.is_joined_to_next.rfind(0, 0, operand.first_segment) + 1

    liveness = LivenessAnalysis[tuple[VirtualBlock, int]]()
    for virtual_instruction in virtual_instructions:
        liveness.advance_step()
        for value in virtual_instruction.operands.values():
            if isinstance(value, MemoryOperand):
                liveness.record_use(find_segment_group(value))
    intervals: dict[tuple[VirtualBlock, int], LiveInterval] = {}
    for (block, first_segment), live_range in liveness.live_ranges.items():
        stop_segment = block.is_joined_to_next.find(0, first_segment) + 1
        size_bytes = block.segment_offsets[stop_segment] - block.segment_offsets[first_segment]
        intervals[block, first_segment] = LiveInterval(block.name, round_up(size_bytes, _ALIGNMENT), live_range)
    start_addresses = assign_addresses_linear_scan(
        list(intervals.values()), machine.local_memory, f"the local memory of core {core}", _CAPACITY_SUGGESTION
    )

    def get_address(operand: MemoryOperand) -> int:
        block, group_start_segment = find_segment_group(operand)
        return (
            start_addresses[intervals[block, group_start_segment]]
            + operand.offset
            - block.segment_offsets[group_start_segment]
        )

    return get_address


class _RegisterAllocator:
    """Reserves the first register pair for global addresses, and uses the others as an LRU cache of values."""

    def __init__(self) -> None:
        self.pending_loads: list[MachineInstruction] = []
        self._pair_values: dict[int, int] = {}
        self._registers_by_value: OrderedDict[int, int] = OrderedDict()

    def _emit_load(self, register: int, value: int) -> int:
        self.pending_loads.append(MachineInstruction(INSTRUCTIONS["sldi"], {"rd": register, "imm": value}))
        return register

    def load_global_address(self, address: int) -> int:
        for register, address_word in zip((_ADDRESS_HIGH_REGISTER, _ADDRESS_LOW_REGISTER), divmod(address, 2**32)):
            if self._pair_values.get(register) != address_word:
                self._pair_values[self._emit_load(register, address_word)] = address_word
        return _ADDRESS_HIGH_REGISTER

    def load_value(self, value: int) -> int:
        if value not in self._registers_by_value:
            next_free_register = _ADDRESS_LOW_REGISTER + 1 + len(self._registers_by_value)
            self._registers_by_value[value] = self._emit_load(
                next_free_register
                if next_free_register < REGISTER_COUNT
                else self._registers_by_value.popitem(last=False)[1],
                value,
            )
        self._registers_by_value.move_to_end(value)
        return self._registers_by_value[value]


def _lower_instructions(
    virtual_instructions: Sequence[VirtualInstruction], get_address: Callable[[MemoryOperand], int]
) -> Iterator[MachineInstruction]:
    """Yield the machine instructions for `virtual_instructions`.

    Offset fields are 0, because pimsim-nn decodes their masks incorrectly.
    """
    register_allocator, bit_widths, stage_name = _RegisterAllocator(), None, ""
    for virtual_instruction in virtual_instructions:
        instruction, fields = INSTRUCTIONS[virtual_instruction.name], {}
        for name, field in instruction.fields.items():
            value = virtual_instruction.operands.get(name, 0)
            field_value = get_address(value) if isinstance(value, MemoryOperand) else value
            if isinstance(field, RegisterField):
                field_value = (
                    register_allocator.load_global_address(field_value)
                    if field.content_kind == "global"
                    else register_allocator.load_value(field_value)
                )
            fields[name] = field_value
        instructions, register_allocator.pending_loads = register_allocator.pending_loads, []
        if virtual_instruction.bit_widths and virtual_instruction.bit_widths != bit_widths:
            bit_widths = virtual_instruction.bit_widths
            instructions.append(MachineInstruction(INSTRUCTIONS["setbw"], dict(zip(("ibiw", "obiw"), bit_widths))))
        instructions.append(MachineInstruction(instruction, fields))
        if virtual_instruction.stage_name and virtual_instruction.stage_name != stage_name:
            instructions[0], stage_name = (
                instructions[0]._replace(stage_name=virtual_instruction.stage_name),
                virtual_instruction.stage_name,
            )
        yield from instructions
