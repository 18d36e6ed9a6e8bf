"""Emulates one core: executes its instructions in order and models the timing of its functional units."""

from collections import Counter, deque
from collections.abc import Sequence

from texpr.codegen.accelerator.isa import Effect
from texpr.codegen.accelerator.memory import WRITE, Fault
from texpr.codegen.accelerator.timeline import Span
from texpr.codegen.pim.core_state import CoreState, LocalAccess, Wait
from texpr.codegen.pim.listing import format_instruction
from texpr.codegen.pim.machine import MAX_IN_FLIGHT_INSTRUCTIONS, SCALAR, TRANSFER, UNITS
from texpr.codegen.pim.program import PimProgram
from texpr.errors import EmulationError
from texpr.limits import MAX_TRACED_SPANS


def _has_conflict(earlier_accesses: Sequence[LocalAccess], later_accesses: Sequence[LocalAccess]) -> bool:
    return any(
        earlier_start < later_end and later_start < earlier_end and WRITE in (earlier_kind, later_kind)
        for earlier_start, earlier_end, earlier_kind in earlier_accesses
        for later_start, later_end, later_kind in later_accesses
    )


class PimCore:
    def __init__(self, index: int, program: PimProgram, spans: list[Span]) -> None:
        self.index, self.instructions, self._spans = index, program.instructions_by_core.get(index, ()), spans
        array_groups = [
            (group.crossbar_count, program.weights[group.matrix_name])
            for group in program.array_groups_by_core.get(index, ())
        ]
        self.state = CoreState(program.machine, program.formats, array_groups)
        self.program_counter = self.issue_cycle = self.finish_cycle = 0
        self.ready_cycle = 0
        """The earliest start cycle of the current instruction, considering only this core's dependencies."""
        self.busy_cycles = Counter[str]()
        self._unit = SCALAR
        self._effect: Effect | None = None
        self._end_cycles: deque[int] = deque(maxlen=MAX_IN_FLIGHT_INSTRUCTIONS)
        self._in_flight_by_unit: dict[str, deque[tuple[int, list[LocalAccess]]]] = {
            unit: deque(maxlen=MAX_IN_FLIGHT_INSTRUCTIONS) for unit in UNITS
        }

    @property
    def has_terminated(self) -> bool:
        return self.program_counter == len(self.instructions)

    def format_location(self, instruction_index: int | None = None) -> str:
        instruction_index = self.program_counter if instruction_index is None else instruction_index
        return f"core{self.index}[{instruction_index}] ({format_instruction(self.instructions[instruction_index])})"

    def create_error(self, fault: Fault) -> EmulationError:
        return EmulationError(f"{self.format_location()}: {fault}")

    def run_until_request(self) -> None:
        """Execute until the program ends or an instruction makes a request, which the chip must then complete."""
        state = self.state
        while not self.has_terminated:
            instruction, fields, _ = self.instructions[self.program_counter]
            assert instruction.semantics and instruction.pipe
            state.begin_instruction(fields)
            try:
                self._effect = instruction.semantics(state)
            except Fault as fault:
                raise self.create_error(fault) from None
            if instruction.pipe == SCALAR and not state.request:
                self.issue_cycle += instruction.cost.startup_cycles
                self.busy_cycles[SCALAR] += instruction.cost.startup_cycles
                self.program_counter += 1
                continue
            self._issue_instruction(TRANSFER if state.request else instruction.pipe)
            if state.request:
                return
            self.complete_instruction(self.ready_cycle)

    def _issue_instruction(self, unit: str) -> None:
        if len(self._end_cycles) == MAX_IN_FLIGHT_INSTRUCTIONS:
            self.issue_cycle = max(self.issue_cycle, self._end_cycles[0])
        self._unit, self.ready_cycle = unit, self.issue_cycle
        self.issue_cycle += 1
        for other_unit, in_flight_instructions in self._in_flight_by_unit.items():
            for end_cycle, accesses in reversed(in_flight_instructions):
                if (
                    end_cycle <= self.ready_cycle
                    or other_unit == unit
                    or _has_conflict(accesses, self.state.local_accesses)
                ):
                    self.ready_cycle = max(self.ready_cycle, end_cycle)
                    break

    def complete_instruction(self, start_cycle: int, external_cycles: int = 0) -> int:
        """Complete the current instruction, which begins at `start_cycle`, and return its end cycle.

        `external_cycles` is the latency outside the core.
        """
        instruction, fields, _ = self.instructions[self.program_counter]
        state = self.state
        end_cycle = (
            start_cycle
            + external_cycles
            + state.memory_cycles
            + instruction.estimate_cycles(fields, state.input_dtype.char)
        )
        if self._effect:
            self._effect()
        if instruction.pipe == SCALAR or isinstance(state.request, Wait):
            self.issue_cycle = end_cycle
        self._end_cycles.append(end_cycle)
        self._in_flight_by_unit[self._unit].append((end_cycle, state.local_accesses))
        self.busy_cycles[self._unit] += end_cycle - start_cycle
        self.finish_cycle = max(self.finish_cycle, end_cycle)
        if len(self._spans) < MAX_TRACED_SPANS:
            self._spans.append(
                (self.index, UNITS.index(self._unit), start_cycle, end_cycle, instruction.name, self.program_counter)
            )
        self.program_counter += 1
        return end_cycle
