"""A PIM program and its JSON format. Fields that pimsim-nn lacks are under the "texpr" key, which it ignores."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from texpr.codegen.accelerator.isa import Fields, Instruction, get_numpy_type
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.core_state import CoreState
from texpr.codegen.pim.instructions import OFFSET_FIELDS, OPERAND_ALIASES
from texpr.codegen.pim.machine import SCALAR
from texpr.codegen.pim.target import PIM

FORMAT_VERSION = 1


class MachineInstruction(NamedTuple):
    instruction: Instruction[CoreState]
    fields: Fields
    stage_name: str = ""
    """The stage name on the first instruction after a change of stage, or else empty."""


class ArrayGroup(NamedTuple):
    crossbar_count: int
    matrix_name: str


@dataclass(frozen=True)
class ArrayParameter:
    """An array that the caller passes, in row-major order at `address`. An output starts uninitialised."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    address: int
    output: bool

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * get_numpy_type(self.dtype).itemsize


@dataclass(frozen=True)
class PimProgram:
    machine: PIM
    formats: Mapping[int, str]
    global_memory_bytes: int
    parameters: Sequence[ArrayParameter]
    instructions_by_core: Mapping[int, Sequence[MachineInstruction]]
    array_groups_by_core: Mapping[int, Sequence[ArrayGroup]]
    data_addresses: Mapping[str, int]
    """The global address of each array of `weights` that is preloaded into global memory."""
    weights: Mapping[str, Array]


def serialize_program(program: PimProgram, weights_file: str = "") -> str:
    """Return `program` as JSON with one line per instruction. `weights_file` is the name of its weights file."""
    machine = asdict(program.machine)
    groups = {f"core{core}": program.array_groups_by_core.get(core, ()) for core in range(machine.pop("cores"))}
    config = {
        "core_cnt": program.machine.cores,
        "array_group_map": {
            core: [group.crossbar_count for group in core_groups] for core, core_groups in groups.items()
        },
    }
    extension = {
        "version": FORMAT_VERSION,
        "machine": machine,
        "formats": program.formats,
        "global_memory": program.global_memory_bytes,
        "arrays": list(map(asdict, program.parameters)),
        "weights": weights_file,
        "matrices": {
            core: [group.matrix_name for group in core_groups] for core, core_groups in groups.items() if core_groups
        },
        "data": program.data_addresses,
    }
    members = [f'"config": {json.dumps(config)}', f'"texpr": {json.dumps(extension)}']
    for core, instructions in program.instructions_by_core.items():
        members.append(
            f'"core{core}": [\n'
            + ",\n".join(
                json.dumps(_serialize_instruction(machine_instruction)) for machine_instruction in instructions
            )
            + "\n]"
        )
    return "{\n" + ",\n".join(members) + "\n}\n"


def _serialize_instruction(machine_instruction: MachineInstruction) -> dict[str, object]:
    instruction = machine_instruction.instruction
    entry: dict[str, object] = {"op": instruction.name, **machine_instruction.fields}
    if instruction.pipe != SCALAR and "offset_value" in entry:
        entry["offset"] = {name: entry.pop(name, 0) for name in OFFSET_FIELDS}
    if instruction.name in OPERAND_ALIASES:
        key, alias = OPERAND_ALIASES[instruction.name]
        entry[alias] = entry[key]
    return entry | {"stage": machine_instruction.stage_name} if machine_instruction.stage_name else entry
