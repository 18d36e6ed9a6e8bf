"""Validates intrinsic calls: types once at compile time, and operands once per distinct tuple of values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

from texpr.codegen.accelerator.isa import (
    AddressArrayOperand,
    Field,
    Instruction,
    Operand,
    PointerOperand,
    ScalarOperand,
    WordOperand,
    get_numpy_type,
)
from texpr.codegen.accelerator.memory import Fault
from texpr.codegen.davinci.emulator.typesystem import (
    ArrayType,
    PointerType,
    compute_type_size,
    format_type,
    promote_type,
)
from texpr.codegen.davinci.emulator.values import (
    CompiledExpression,
    RuntimeValue,
    apply_function,
    convert_value,
    get_numeric_type,
    require_integer,
)
from texpr.codegen.davinci.instructions.call import IntrinsicCall, Registers
from texpr.codegen.davinci.machine import C_NAMES, SCOPES
from texpr.ir.dtypes import UINT64, DType, as_dtype


@dataclass(slots=True, eq=False)
class CallSite:
    """A source location in the listing that issues an instruction or accesses memory."""

    name: str
    line: int
    issue_count: int = 0

    def __str__(self) -> str:
        return f"{self.name} at line {self.line}"


class TypedInstruction:
    """An instruction with the element types of its pointers."""

    def __init__(self, instruction: Instruction[IntrinsicCall], dtypes: tuple[str, ...]) -> None:
        self.instruction, pointers = instruction, instruction.pointers
        if not instruction.can_accept_types(*dtypes):
            legal_signatures = " or ".join(map(_format_signature, instruction.signatures))
            raise Fault(f"{instruction.name} takes pointers to {legal_signatures}, not {_format_signature(dtypes)}")
        self.types = {pointer.name: get_numpy_type(name) for pointer, name in zip(pointers, dtypes)}
        self.scopes = {pointer.name: pointer.scope for pointer in pointers}
        element_pointer = instruction.element_pointer
        self.dtype = dtypes[pointers.index(element_pointer)] if element_pointer else "float16"
        self.get_register_state: Callable[[Registers], object] = attrgetter(*instruction.registers or ("__class__",))
        """A function that returns the register values that a call depends on, for use in its cache key."""
        self._operand_names = [operand.name for operand in instruction.operands]
        self._field_limits = [(field.name, field.min_value, field.max_value) for field in instruction.fields.values()]
        self._alignments = [(pointer.name, pointer.compute_alignment(name)) for pointer, name in zip(pointers, dtypes)]
        self._address_arrays = [operand for operand in instruction.operands if isinstance(operand, AddressArrayOperand)]

    def check_operands(self, arguments: tuple[RuntimeValue, ...]) -> dict[str, RuntimeValue]:
        """Validate `arguments` and return them by operand name, including the bit fields of packed words."""
        operands = dict(zip(self._operand_names, arguments))
        for word in self.instruction.words:
            operands |= word.unpack_fields(operands[word.name])
        for name, min_value, max_value in self._field_limits:
            if not min_value <= operands[name] <= max_value:
                raise Fault(
                    f"field over its limit: {name} is {operands[name]}, but must be from {min_value} to {max_value}"
                )
        for name, alignment in self._alignments:
            if operands[name] % alignment:
                raise create_alignment_fault(name, operands[name], alignment)
        for array in self._address_arrays:
            _check_addresses(array, operands[array.name])
        return operands


def create_alignment_fault(name: str, address: int, alignment: int) -> Fault:
    return Fault(f"misaligned address: {name} is at byte {address}, which is not a multiple of {alignment}")


def _check_addresses(array: AddressArrayOperand, addresses: tuple[int, ...]) -> None:
    scope = SCOPES[array.scope]
    for index, address in enumerate(addresses):
        if address % array.align_bytes:
            raise create_alignment_fault(f"{array.name}[{index}]", address, array.align_bytes)
        if not 0 <= address <= (scope.capacity_bytes or 0):
            raise Fault(f"address out of range: {array.name}[{index}] is {address}, outside {scope.label}")


def _format_signature(dtypes: Sequence[str | None]) -> str:
    return f"({', '.join(C_NAMES[name] if name else 'any type' for name in dtypes)})"


_get_typed_instruction = lru_cache(None)(TypedInstruction)


def _get_element_type(
    instruction: Instruction[IntrinsicCall], pointer: PointerOperand, value: CompiledExpression
) -> str:
    actual_type = value.type
    if not (
        isinstance(actual_type, PointerType)
        and actual_type.scope == pointer.scope
        and isinstance(actual_type.element, DType)
    ):
        expected_qualifier = SCOPES[pointer.scope].qualifier
        raise Fault(
            f"{pointer.name} of {instruction.name} must be a {expected_qualifier} pointer,"
            f" not {format_type(actual_type)}"
        )
    return actual_type.element.name


def _compile_address_array(operand: AddressArrayOperand, value: CompiledExpression) -> Callable[[], tuple[int, ...]]:
    actual_type, get_addresses, address_count = value.type, value.get_value, operand.address_count
    if (
        isinstance(actual_type, ArrayType)
        and actual_type.length >= address_count
        and compute_type_size(actual_type.element) == UINT64.size_bytes
    ):
        element_type = actual_type.element
        if element_type.scope == operand.scope if isinstance(element_type, PointerType) else element_type is UINT64:
            return lambda: tuple(get_addresses()[:address_count])
    expected_description = f"{address_count} {SCOPES[operand.scope].qualifier} pointers or uint64_t addresses"
    raise Fault(f"{operand.name} must be an array of {expected_description}, not {format_type(actual_type)}")


def _compile_argument(
    operand: Operand, value: CompiledExpression, typed_instruction: TypedInstruction
) -> Callable[[], RuntimeValue]:
    if isinstance(operand, Field):
        return convert_value(value, promote_type(get_numeric_type(require_integer(value)))).get_value
    if isinstance(operand, WordOperand):
        return convert_value(require_integer(value), UINT64).get_value
    if isinstance(operand, AddressArrayOperand):
        return _compile_address_array(operand, value)
    if isinstance(operand, ScalarOperand):
        # Calls are cached by operand, so the cache key uses bytes: as floats, NaN != NaN and 0.0 == -0.0.
        dtype = as_dtype(operand.dtype or typed_instruction.dtype)
        scalar_type = dtype.numpy.type
        return apply_function(
            dtype, lambda scalar: scalar_type(scalar).tobytes(), convert_value(value, dtype)
        ).get_value
    return value.get_value


def bind_arguments(
    instruction: Instruction[IntrinsicCall], values: Sequence[CompiledExpression]
) -> tuple[TypedInstruction, list[Callable[[], RuntimeValue]]]:
    """Type-check `values` against `instruction`, and return the typed instruction and one getter per operand."""
    if len(values) != len(instruction.operands):
        raise Fault(f"{instruction!r} takes {len(instruction.operands)} operands, not {len(values)}")
    operand_value_pairs = list(zip(instruction.operands, values))
    dtypes = (
        _get_element_type(instruction, operand, value)
        for operand, value in operand_value_pairs
        if isinstance(operand, PointerOperand)
    )
    typed_instruction = _get_typed_instruction(instruction, tuple(dtypes))
    return typed_instruction, [
        _compile_argument(operand, value, typed_instruction) for operand, value in operand_value_pairs
    ]
