"""Binds arrays to the parameters of a program and runs it."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from texpr.codegen.accelerator.isa import get_numpy_type
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.accelerator.report import Report
from texpr.codegen.pim.emulator.chip import Chip
from texpr.codegen.pim.program import ArrayParameter, PimProgram
from texpr.errors import ArgumentError


def run_program(program: PimProgram, arrays: Sequence[Array]) -> Report:
    """Run `program` on `arrays`, which are modified only if the run completes without a fault."""
    parameters = program.parameters
    _check_arrays(parameters, arrays)
    chip = Chip(program)
    for name, address in program.data_addresses.items():
        chip.preload_array(address, program.weights[name])
    for parameter, array in zip(parameters, arrays):
        if not parameter.output:
            chip.preload_array(parameter.address, array)
    with np.errstate(all="ignore"):
        chip.run_cores()
    written_indices = tuple(
        index
        for index, parameter in enumerate(parameters)
        if chip.race_detector.get_written_mask(parameter.address, parameter.size_bytes).any()
    )
    _check_written_arrays(parameters, arrays, written_indices)
    for array_index in written_indices:
        _copy_result(chip, parameters[array_index], arrays[array_index])
    report = chip.create_report(written_indices)
    report.parameter_names = tuple(parameter.name for parameter in parameters)
    return report


def _describe_array(parameters: Sequence[ArrayParameter], array_index: int) -> str:
    return f"array {array_index + 1} ({parameters[array_index].name})"


def _check_arrays(parameters: Sequence[ArrayParameter], arrays: Sequence[Array]) -> None:
    if len(arrays) != len(parameters):
        parameter_names = ", ".join(parameter.name for parameter in parameters) or "texpr.arrays lists none"
        raise ArgumentError(f"the program takes {len(parameters)} arrays ({parameter_names}), but got {len(arrays)}")
    for array_index, (parameter, array) in enumerate(zip(parameters, arrays)):
        if (array.dtype.newbyteorder("="), array.shape) != (get_numpy_type(parameter.dtype), parameter.shape):
            raise ArgumentError(
                f"{_describe_array(parameters, array_index)} is {array.dtype} of shape {array.shape},"
                f" but the program takes {parameter.dtype} of shape {parameter.shape}"
            )


def _check_written_arrays(
    parameters: Sequence[ArrayParameter], arrays: Sequence[Array], written_indices: Sequence[int]
) -> None:
    for array_index in written_indices:
        if not arrays[array_index].flags.writeable:
            raise ArgumentError(
                f"{_describe_array(parameters, array_index)} is read-only, but the program writes to it"
            )
    for array_index, other_array_index in combinations(written_indices, 2):
        if np.shares_memory(arrays[array_index], arrays[other_array_index]):
            raise ArgumentError(
                f"{_describe_array(parameters, array_index)} and {_describe_array(parameters, other_array_index)}"
                " overlap, and the program writes both"
            )


def _copy_result(chip: Chip, parameter: ArrayParameter, array: Array) -> None:
    """Copy the bytes of `parameter` that the program wrote into `array`, leaving the other bytes unchanged."""
    result = np.array(array, get_numpy_type(parameter.dtype), order="C")
    address, size_bytes = parameter.address, parameter.size_bytes
    stored_bytes = chip.memory.data[address : address + size_bytes]
    np.copyto(
        result.reshape(-1).view(np.uint8), stored_bytes, where=chip.race_detector.get_written_mask(address, size_bytes)
    )
    array[...] = result
