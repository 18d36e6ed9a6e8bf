"""Parses a program from JSON and validates every instruction against the instruction table."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from itertools import pairwise

from texpr.codegen.accelerator.isa import Field
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.instructions import INSTRUCTIONS, OFFSET_FIELDS, OPERAND_ALIASES, RegisterField
from texpr.codegen.pim.machine import FORMATS
from texpr.codegen.pim.program import FORMAT_VERSION, ArrayGroup, ArrayParameter, MachineInstruction, PimProgram
from texpr.codegen.pim.target import PIM
from texpr.errors import ArgumentError, EmulationError
from texpr.ir.dtypes import DTYPES_BY_NAME
from texpr.limits import MAX_PIM_CORES, MAX_PIM_MEMORY_BYTES

_JSON_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_DEFAULT_GLOBAL_MEMORY_BYTES = 2**20


def is_program(text: str) -> bool:
    """Return whether `text` starts like JSON. No valid C listing starts with a brace or bracket."""
    return re.match(r"[\s\ufeff]*[{\[]", text) is not None


def load_program(text: str, load_weights: Callable[[str], Mapping[str, Array]]) -> PimProgram:
    """Parse the JSON `text`. If the program uses weights, `load_weights` is called with their file name."""
    root = _require_type(_parse_json(text), dict, "a program")
    config, extension = (
        _require_type(root.get("config"), dict, "config"),
        _require_type(root.get("texpr", {}), dict, "texpr"),
    )
    if extension.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise EmulationError(
            f"the program has format version {extension['version']!r}; the supported version is {FORMAT_VERSION}"
        )
    machine = _parse_machine(config, extension)
    groups = _parse_groups(config, extension, machine)
    data_addresses = {
        name: _require_address(address, f"texpr.data.{name}")
        for name, address in _get_member(extension, "data", dict).items()
    }
    weights = load_weights(_get_member(extension, "weights", str)) if data_addresses or any(groups.values()) else {}
    entries_by_core = _index_lists_by_core(
        {key: value for key, value in root.items() if re.match(r"(?i)\s*core.?\d", key)}, machine, ""
    )
    program = PimProgram(
        machine,
        _parse_formats(_get_member(extension, "formats", dict)),
        _require_address(extension.get("global_memory", _DEFAULT_GLOBAL_MEMORY_BYTES), "texpr.global_memory"),
        [
            _parse_parameter(entry, f"texpr.arrays[{index}]")
            for index, entry in enumerate(_get_member(extension, "arrays", list))
        ],
        {core: _parse_instructions(core, entries, machine) for core, entries in sorted(entries_by_core.items())},
        groups,
        data_addresses,
        weights,
    )
    _check_weights(program)
    _check_layout(program)
    return program


def _parse_json(text: str) -> object:
    try:
        return json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_create_object)
    except json.JSONDecodeError as error:
        raise EmulationError(f"the program is not JSON: {error.msg}", error.lineno, error.colno) from None
    except (ValueError, RecursionError) as error:
        raise EmulationError(f"the program JSON cannot be parsed: {error}") from None


def _create_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen_keys: set[str] = set()
        for key, _ in pairs:
            if key in seen_keys:
                raise ValueError(f"a JSON object has the duplicate key {key!r}")
            seen_keys.add(key)
    return members


def _require_type[T](value: object, expected_type: type[T], label: str) -> T:
    if not isinstance(value, expected_type):
        raise EmulationError(f"{label} must be {_JSON_TYPE_NAMES[expected_type]}, not {json.dumps(value):.60}")
    return value


def _get_member[T](extension: Mapping[str, object], key: str, expected_type: type[T]) -> T:
    return _require_type(extension.get(key, expected_type()), expected_type, f"texpr.{key}")


def _require_integer(value: object, min_value: int, max_value: int, label: str) -> int:
    if not isinstance(value, int) or not min_value <= value <= max_value:
        raise EmulationError(f"{label} must be an integer from {min_value} to {max_value}, not {json.dumps(value):.60}")
    return int(value)


def _require_address(value: object, label: str) -> int:
    return _require_integer(value, 0, MAX_PIM_MEMORY_BYTES, label)


def _parse_machine(config: Mapping[str, object], extension: Mapping[str, object]) -> PIM:
    core_count = _require_integer(config.get("core_cnt"), 1, MAX_PIM_CORES, "config.core_cnt")
    machine_options, valid_keys = _get_member(extension, "machine", dict), [field.name for field in fields(PIM)[1:]]
    for key in machine_options.keys() - valid_keys:
        raise EmulationError(f"texpr.machine has no key {key!r}; the valid keys are {', '.join(valid_keys)}")
    try:
        return PIM(core_count, **machine_options)
    except ArgumentError as error:
        raise EmulationError(f"in texpr.machine, {error}") from None


def _parse_formats(declared_formats: Mapping[str, object]) -> dict[int, str]:
    valid_formats = {str(bit_width): dtype_names for bit_width, dtype_names in FORMATS.items()}
    for bit_width, dtype_name in declared_formats.items():
        if dtype_name not in valid_formats.get(bit_width, ()):
            valid_format_list = "; ".join(
                f"{valid_bit_width}: {' or '.join(dtype_names)}"
                for valid_bit_width, dtype_names in valid_formats.items()
            )
            raise EmulationError(
                f"texpr.formats cannot map width {bit_width!r} to {dtype_name!r};"
                f" the valid formats are {valid_format_list}"
            )
    return {
        bit_width: str(declared_formats.get(str(bit_width), dtype_names[0]))
        for bit_width, dtype_names in FORMATS.items()
    }


def _index_lists_by_core(lists_by_key: Mapping[str, object], machine: PIM, prefix: str) -> dict[int, list[object]]:
    core_indices = {f"core{core}": core for core in range(machine.cores)}
    for key in sorted(lists_by_key.keys() - core_indices):
        raise EmulationError(f"{prefix + key!r} is not one of the cores, core0 to core{machine.cores - 1}")
    return {core_indices[key]: _require_type(value, list, prefix + key) for key, value in lists_by_key.items()}


def _parse_groups(
    config: Mapping[str, object], extension: Mapping[str, object], machine: PIM
) -> dict[int, list[ArrayGroup]]:
    label = "config.array_group_map"
    crossbar_counts_by_core = _index_lists_by_core(
        _require_type(config.get("array_group_map", {}), dict, label), machine, f"{label}."
    )
    matrix_names_by_core = _index_lists_by_core(_get_member(extension, "matrices", dict), machine, "texpr.matrices.")
    groups = {}
    for core in sorted({*crossbar_counts_by_core, *matrix_names_by_core}):
        crossbar_counts = [
            _require_integer(json_value, 1, machine.crossbars_per_core, f"each of {label}.core{core}")
            for json_value in crossbar_counts_by_core.get(core, ())
        ]
        matrix_names = [
            _require_type(name, str, f"each of texpr.matrices.core{core}")
            for name in matrix_names_by_core.get(core, ())
        ]
        if len(crossbar_counts) != len(matrix_names):
            raise EmulationError(
                f"core{core} has {len(crossbar_counts)} array groups,"
                f" but texpr.matrices.core{core} has length {len(matrix_names)}"
            )
        if sum(crossbar_counts) > machine.crossbars_per_core:
            raise EmulationError(
                f"core{core} uses {sum(crossbar_counts)} crossbars,"
                f" but crossbars_per_core is {machine.crossbars_per_core}"
            )
        groups[core] = list(map(ArrayGroup, crossbar_counts, matrix_names))
    return groups


def _parse_parameter(value: object, label: str) -> ArrayParameter:
    entry = _require_type(value, dict, label)
    if _require_type(entry.get("dtype"), str, f"{label}.dtype") not in DTYPES_BY_NAME:
        raise EmulationError(f"{label}.dtype must be one of {', '.join(DTYPES_BY_NAME)}, not {entry['dtype']!r}")
    return ArrayParameter(
        _require_type(entry.get("name", label), str, f"{label}.name"),
        entry["dtype"],
        tuple(
            _require_address(json_value, f"each of {label}.shape")
            for json_value in _require_type(entry.get("shape"), list, f"{label}.shape")
        ),
        _require_address(entry.get("address"), f"{label}.address"),
        _require_type(entry.get("output", False), bool, f"{label}.output"),
    )


def _parse_instructions(core: int, entries: list[object], machine: PIM) -> list[MachineInstruction]:
    instructions: list[MachineInstruction] = []
    try:
        for entry in entries:
            instructions.append(_parse_instruction(_require_type(entry, dict, "an instruction"), machine))
    except EmulationError as error:
        raise EmulationError(f"core{core}[{len(instructions)}]: {error}") from None
    return instructions


def _parse_instruction(entry: dict[str, object], machine: PIM) -> MachineInstruction:
    name = _require_type(entry.get("op"), str, "op")
    if name not in INSTRUCTIONS:
        raise EmulationError(
            f"op {name!r} is not a valid instruction" + "; mnemonics are lower case" * (not name.islower())
        )
    if "offset" in entry:
        offset = _require_type(entry["offset"], dict, "offset")
        entry.update({key: offset[key] for key in OFFSET_FIELDS if key in offset})
    if name in OPERAND_ALIASES and OPERAND_ALIASES[name][1] in entry:
        key, alias = OPERAND_ALIASES[name]
        if entry.setdefault(key, entry[alias]) != entry[alias]:
            raise EmulationError(
                f"{key} and {alias} of {name} are aliases, but their values differ: {entry[key]!r} and {entry[alias]!r}"
            )
    instruction = INSTRUCTIONS[name]
    values = {key: _parse_operand(field, entry.get(key, 0), machine) for key, field in instruction.fields.items()}
    return MachineInstruction(instruction, values, _require_type(entry.get("stage", ""), str, "stage"))


def _parse_operand(field: Field, value: object, machine: PIM) -> int:
    operand_value = _require_integer(
        value, field.min_value, machine.cores - 1 if field.name == "core" else field.max_value, field.name
    )
    if operand_value % 2 and isinstance(field, RegisterField) and field.content_kind == "global":
        raise EmulationError(
            f"{field.name} starts the register pair of a global address, so it must be even, not {operand_value}"
        )
    return operand_value


def _check_weights(program: PimProgram) -> None:
    matrix_names = {group.matrix_name for groups in program.array_groups_by_core.values() for group in groups}
    for name in sorted({*matrix_names, *program.data_addresses}):
        if name not in program.weights:
            raise EmulationError(f"the weights have no array {name!r}, which the program references")
        array = program.weights[name]
        if array.dtype.kind not in "iuf" or (name in matrix_names and (array.ndim != 2 or not array.size)):
            expected_description = "a non-empty numeric matrix" if name in matrix_names else "a numeric array"
            raise EmulationError(
                f"the weights {name!r} must be {expected_description}, not {array.dtype} of shape {array.shape}"
            )


def _check_layout(program: PimProgram) -> None:
    byte_ranges = [(parameter.address, parameter.size_bytes, parameter.name) for parameter in program.parameters]
    byte_ranges += [(address, program.weights[name].nbytes, name) for name, address in program.data_addresses.items()]
    for address, size_bytes, name in byte_ranges:
        if address + size_bytes > program.global_memory_bytes:
            raise EmulationError(
                f"{name!r} ends at byte {address + size_bytes}, but global_memory is {program.global_memory_bytes}"
            )
    for (address, size_bytes, name), (next_address, _, next_name) in pairwise(
        sorted(byte_range for byte_range in byte_ranges if byte_range[1])
    ):
        if address + size_bytes > next_address:
            raise EmulationError(f"{name!r} and {next_name!r} overlap in global memory")
