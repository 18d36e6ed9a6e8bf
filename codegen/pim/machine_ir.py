"""Machine IR: instructions on virtual addresses, before memory and register allocation.

Every result is stored in a new segment of a `VirtualBlock`. A virtual address combines a block index and a byte offset,
and 0 means no value. An instruction is emitted only when its result is used, which keeps live ranges short.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from texpr.codegen.pim.legality import create_program_length_error
from texpr.limits import MAX_PIM_INSTRUCTIONS

OFFSET_BITS = 40


class MemoryOperand(NamedTuple):
    """An operand in local memory, which spans `first_segment` to `last_segment` of `block`, inclusive."""

    block: VirtualBlock
    offset: int
    first_segment: int
    last_segment: int

    @property
    def address(self) -> int:
        return self.block.address + self.offset


class VirtualInstruction(NamedTuple):
    core: int
    name: str
    operands: dict[str, MemoryOperand | int]
    """The operands by their names in the instruction table. A register operand maps to the register value."""
    bit_widths: tuple[int, int] | None = None
    stage_name: str = ""


type Phase = dict[int, list[VirtualInstruction]]
"""The instructions of each core between two barriers."""


class VirtualBlock:
    """A sequence of segments. Adjacent segments are allocated contiguously only if an operand spans them."""

    def __init__(self, block_index: int, core: int, name: str) -> None:
        self.address, self.core, self.name = block_index << OFFSET_BITS, core, name
        self.segment_offsets = [0]
        self.pending_writers: list[list[VirtualInstruction]] = []
        """For each segment, the instructions that write it and have not been emitted yet."""
        self.is_joined_to_next = bytearray()

    def add_segment(self, size_bytes: int) -> MemoryOperand:
        self.segment_offsets.append(self.segment_offsets[-1] + size_bytes)
        self.pending_writers.append([])
        self.is_joined_to_next.append(False)
        return self.get_segment(len(self.pending_writers) - 1)

    def get_segment(self, segment_index: int) -> MemoryOperand:
        return MemoryOperand(self, self.segment_offsets[segment_index], segment_index, segment_index)


class CodeBuilder:
    def __init__(self) -> None:
        self.phases: list[Phase] = [defaultdict(list)]
        self.instruction_count = 0
        self.stage_name = ""
        self._blocks = [VirtualBlock(0, 0, "")]

    def create_block(self, core: int, name: str) -> VirtualBlock:
        self._blocks.append(VirtualBlock(len(self._blocks), core, name))
        return self._blocks[-1]

    def get_block(self, address: int) -> VirtualBlock:
        return self._blocks[address >> OFFSET_BITS]

    def create_operand(self, address: int, size_bytes: int, element_count: int = 1, stride: int = 0) -> MemoryOperand:
        """Return the operand for `element_count` elements of `size_bytes` bytes at `address`, `stride` bytes apart."""
        block = self.get_block(address)
        offset, last_offset = address - block.address, (element_count - 1) * stride
        first_segment = bisect_right(block.segment_offsets, offset + min(last_offset, 0)) - 1
        last_segment = bisect_right(block.segment_offsets, offset + max(last_offset, 0) + size_bytes - 1) - 1
        block.is_joined_to_next[first_segment:last_segment] = b"\1" * (last_segment - first_segment)
        return MemoryOperand(block, offset, first_segment, last_segment)

    def create_instruction(
        self, core: int, name: str, bit_widths: tuple[int, int] | None = None, /, **operands: MemoryOperand | int
    ) -> VirtualInstruction:
        self.instruction_count += 1
        if self.instruction_count > MAX_PIM_INSTRUCTIONS:
            raise create_program_length_error(self.stage_name, self.instruction_count)
        return VirtualInstruction(core, name, operands, bit_widths, self.stage_name)

    def add_writer(
        self,
        destination_operand: MemoryOperand,
        name: str,
        bit_widths: tuple[int, int] | None = None,
        /,
        **operands: MemoryOperand | int,
    ) -> None:
        """Record the instruction `name` as a writer of `destination_operand`, to be emitted on its first use."""
        destination_operand.block.pending_writers[destination_operand.first_segment].append(
            self.create_instruction(
                destination_operand.block.core, name, bit_widths, rd=destination_operand, **operands
            )
        )

    def emit_instructions(self, roots: Iterable[VirtualInstruction | MemoryOperand]) -> None:
        """Emit each instruction in `roots`, or the pending writers of each operand, after their dependencies.

        A `send` and its `recv` are emitted together, so messages are totally ordered and cannot deadlock.
        """
        phase = self.phases[-1]
        stack: list[tuple[VirtualInstruction | MemoryOperand, bool]] = [(work_item, False) for work_item in roots][::-1]
        while stack:
            work_item, is_ready = stack.pop()
            if isinstance(work_item, MemoryOperand):
                stack += _pop_pending_writers(work_item)
            elif is_ready:
                phase[work_item.core].append(work_item)
            else:
                source_operands = (
                    value
                    for name, value in work_item.operands.items()
                    if name != "rd" and isinstance(value, MemoryOperand)
                )
                stack += [
                    (work_item, True),
                    *((source_operand, False) for source_operand in reversed(list(source_operands))),
                ]

    def emit_barrier(self) -> None:
        if self.phases[-1]:
            self.phases.append(defaultdict(list))


def format_phases(phases: Iterable[Phase]) -> str:
    """Return the instructions of each core in each of `phases`. A memory operand is `name.block_index[offset]`."""
    lines = []
    for phase_index, phase in enumerate(phases):
        for core, instructions in sorted(phase.items()):
            lines += [f"phase {phase_index}, core {core}:", *map(_format_virtual_instruction, instructions)]
    return "\n".join(lines)


def _format_virtual_instruction(instruction: VirtualInstruction) -> str:
    operands = (
        f"{name}={value.block.name}.{value.block.address >> OFFSET_BITS}[{value.offset}]"
        if isinstance(value, MemoryOperand)
        else f"{name}={value}"
        for name, value in instruction.operands.items()
    )
    return f"    {instruction.name} {', '.join(operands)}"


def _pop_pending_writers(operand: MemoryOperand) -> list[tuple[VirtualInstruction | MemoryOperand, bool]]:
    """Remove and return, as stack entries, the writers of the first segment of `operand` that has pending writers.

    The remaining segments of `operand` are pushed before them onto the stack.
    """
    writers = operand.block.pending_writers
    for segment_index in range(operand.first_segment, operand.last_segment + 1):
        if segment_writers := writers[segment_index]:
            writers[segment_index] = []
            remaining_operands = (
                [operand._replace(first_segment=segment_index + 1)] if segment_index < operand.last_segment else []
            )
            work_items: list[VirtualInstruction | MemoryOperand] = [*remaining_operands, *reversed(segment_writers)]
            return [(work_item, False) for work_item in work_items]
    return []
