"""Formats a program as human-readable assembly."""

import json
from collections.abc import Iterator, Sequence

from texpr.codegen.pim.instructions import OFFSET_FIELDS, RegisterField
from texpr.codegen.pim.program import MachineInstruction, PimProgram

_OPERAND_FORMATS = {"local": "L[{}]", "global": "G[{}]", "scalar": "{}"}


def format_instruction(machine_instruction: MachineInstruction) -> str:
    operands = [
        _OPERAND_FORMATS[field.content_kind].format(f"r{machine_instruction.fields[name]}")
        if isinstance(field, RegisterField)
        else f"{name}={machine_instruction.fields[name]}"
        for name, field in machine_instruction.instruction.fields.items()
        if machine_instruction.fields[name] or name not in OFFSET_FIELDS
    ]
    return f"{machine_instruction.instruction.name} {', '.join(operands)}".rstrip()


def format_listing(program: PimProgram, comment_level: int) -> str:
    """Return `program` as assembly.

    A `comment_level` of 1 adds stage names, 2 also adds register values, and 3 also adds functional units.
    """
    lines = [f"; {program.machine}", f".formats {', '.join(program.formats.values())}"]
    for parameter in program.parameters:
        parameter_role = "output" if parameter.output else "input"
        lines.append(
            f".{parameter_role} {json.dumps(parameter.name)} {parameter.dtype}{list(parameter.shape)}"
            f" at {parameter.address}"
        )
    lines += [f".data {json.dumps(name)} at {address}" for name, address in program.data_addresses.items()]
    for core, instructions in program.instructions_by_core.items():
        lines += ["", f"core{core}:"]
        for group_index, (crossbar_count, name) in enumerate(program.array_groups_by_core.get(core, ())):
            matrix = program.weights[name]
            lines.append(
                f".group {group_index} {json.dumps(name)} {matrix.dtype}{list(matrix.shape)} crossbars={crossbar_count}"
            )
        lines += _format_lines(instructions, comment_level)
    return "\n".join(lines) + "\n"


def _format_lines(instructions: Sequence[MachineInstruction], comment_level: int) -> Iterator[str]:
    register_values: dict[int, int] = {}
    for instruction_index, machine_instruction in enumerate(instructions):
        if machine_instruction.stage_name and comment_level:
            yield f"; stage {json.dumps(machine_instruction.stage_name)}"
        if machine_instruction.instruction.name == "sldi":
            register_values[machine_instruction.fields["rd"]] = machine_instruction.fields["imm"]
        annotations = [f"{machine_instruction.instruction.pipe} unit"] * (comment_level > 2)
        if comment_level > 1 and machine_instruction.instruction.name != "sldi":
            annotations += _format_operand_values(machine_instruction, register_values)
        line = f"{instruction_index:>7}  {format_instruction(machine_instruction)}"
        yield f"{line:<64} ; {', '.join(annotations)}" if annotations else line


def _format_operand_values(machine_instruction: MachineInstruction, register_values: dict[int, int]) -> Iterator[str]:
    for name, field in machine_instruction.instruction.fields.items():
        if isinstance(field, RegisterField):
            yield _OPERAND_FORMATS[field.content_kind].format(
                register_values.get(machine_instruction.fields[name] + (field.content_kind == "global"), "?")
            )
