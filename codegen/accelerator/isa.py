"""The classes that define an instruction table. Element types are identified by their NumPy names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np

from texpr.ir.dtypes import BFLOAT16

type Fields = Mapping[str, int]
type Effect = Callable[[], object]


@cache
def get_numpy_type(name: str) -> np.dtype:
    return BFLOAT16.numpy if name == BFLOAT16.name else np.dtype(name)


@dataclass(frozen=True)
class PointerOperand:
    name: str
    scope: str
    access: Literal["r", "w", "rw"]
    align_bytes: int = 1
    align_elements: int = 0

    @property
    def is_written(self) -> bool:
        return "w" in self.access

    def compute_alignment(self, dtype: str) -> int:
        """Return the required alignment in bytes of a pointer to `dtype`."""
        return max(self.align_bytes, self.align_elements * get_numpy_type(dtype).itemsize)


@dataclass(frozen=True)
class Field:
    """An integer operand from `min_value` to `max_value`, inclusive. `symbols[i]` is the name of the value `i`."""

    name: str
    max_value: int
    min_value: int = 0
    symbols: tuple[str, ...] = ()

    @classmethod
    def from_symbols(cls, name: str, symbols: tuple[str, ...]) -> Field:
        return cls(name, len(symbols) - 1, symbols=symbols)


@dataclass(frozen=True)
class WordOperand:
    """A 64-bit operand. `bit_fields` lists each packed field with its bit offset and bit width."""

    name: str
    bit_fields: tuple[tuple[Field, int, int], ...] = ()

    def pack_fields(self, **values: int) -> int:
        return sum(values[bit_field.name] << bit_offset for bit_field, bit_offset, _ in self.bit_fields)

    def unpack_fields(self, word: int) -> dict[str, int]:
        return {
            bit_field.name: word >> bit_offset & (1 << bit_width) - 1
            for bit_field, bit_offset, bit_width in self.bit_fields
        }


@dataclass(frozen=True)
class ScalarOperand:
    """A scalar operand of type `dtype`, or of the instruction's element type if `dtype` is None."""

    name: str
    dtype: str | None = None


@dataclass(frozen=True)
class AddressArrayOperand:
    """An operand that is an array of `address_count` addresses."""

    name: str
    scope: str
    address_count: int
    align_bytes: int


type Operand = PointerOperand | Field | WordOperand | ScalarOperand | AddressArrayOperand


@dataclass(frozen=True)
class Cost:
    """The latency of an instruction: `startup_cycles` plus `compute_variable_cycles(fields, itemsize)`."""

    startup_cycles: int
    compute_variable_cycles: Callable[[Fields, int], float] = lambda fields, itemsize: 0


@dataclass(frozen=True, eq=False, repr=False)
class Instruction[CallContext]:
    """An entry of an instruction table. `CallContext` is the type that the emulator passes to `semantics`."""

    name: str
    operands: tuple[Operand, ...]
    pipe: str | None
    """The pipe that executes the instruction, or None for flags and barriers, whose operands name the pipe."""
    cost: Cost
    semantics: Callable[[CallContext], Effect | None] | None = None
    """A function that declares the memory accesses of a call and returns its `Effect`, or None for a no-op."""
    signatures: tuple[tuple[str | None, ...], ...] = ()
    """The legal tuples of element types, one type per pointer. None matches any type. If empty, all are legal."""
    registers: tuple[str, ...] = ()
    """The registers that the instruction reads at issue."""
    sets_register: bool = False
    """Whether the effect occurs at issue, so that it applies only to later instructions in program order."""
    element_pointer_name: str | None = None
    """The pointer that determines the element type. The default is the first source."""

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(operand.name for operand in self.operands)})"

    @cached_property
    def pointers(self) -> tuple[PointerOperand, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, PointerOperand))

    @cached_property
    def words(self) -> tuple[WordOperand, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, WordOperand))

    @cached_property
    def fields(self) -> dict[str, Field]:
        """All integer fields by name, including those packed in a word operand."""
        unpacked_fields = [operand for operand in self.operands if isinstance(operand, Field)]
        return {
            field.name: field
            for field in unpacked_fields + [bit_field for word in self.words for bit_field, _, _ in word.bit_fields]
        }

    @cached_property
    def element_pointer(self) -> PointerOperand | None:
        designated_pointers = [pointer for pointer in self.pointers if pointer.name == self.element_pointer_name]
        source_pointers = [pointer for pointer in self.pointers if pointer.access == "r"]
        return next(iter([*designated_pointers, *source_pointers, *self.pointers]), None)

    @cached_property
    def element_types(self) -> tuple[str, ...]:
        """The legal element types, or an empty tuple if every type is legal."""
        if self.element_pointer is None:
            return ()
        pointer_index = self.pointers.index(self.element_pointer)
        return tuple(dict.fromkeys(name for signature in self.signatures if (name := signature[pointer_index])))

    def can_accept_types(self, *dtypes: str) -> bool:
        """Return whether `dtypes`, one per pointer operand, match a signature."""
        signature_matches = (
            all(expected_dtype in (None, actual_dtype) for expected_dtype, actual_dtype in zip(signature, dtypes))
            for signature in self.signatures
        )
        return not self.signatures or any(signature_matches)

    def get_field_limit(self, name: str) -> int:
        return self.fields[name].max_value

    def pack_fields(self, **values: int) -> int:
        """Return the value of the first word operand with its bit fields set to `values`."""
        return self.words[0].pack_fields(**values)

    def estimate_cycles(self, fields: Fields, dtype: str = "float16") -> int:
        return self.cost.startup_cycles + math.ceil(
            self.cost.compute_variable_cycles(fields, get_numpy_type(dtype).itemsize)
        )

    def estimate_cycles_per_repeat(self, dtype: str = "float16") -> float:
        return self.cost.compute_variable_cycles({"repeat": 1}, get_numpy_type(dtype).itemsize)
