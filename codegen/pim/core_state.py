"""The architectural state of one core, which the semantics of each instruction read and update."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from texpr.codegen.accelerator.isa import Fields
from texpr.codegen.accelerator.memory import READ, WRITE, Fault, Memory
from texpr.codegen.accelerator.patterns import Array, create_strided_pattern
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.machine import FORMATS, LOCAL_BYTES_PER_CYCLE, REGISTER_COUNT
from texpr.codegen.pim.target import PIM
from texpr.ir.dtypes import INT32

type ElementType = np.dtype
type LocalAccess = tuple[int, int, int]
"""The start address, end address and kind of an access to local memory."""

_OFFSET_BITS = {"rd": 1, "rs1": 2, "rs2": 4}
_ALL_OFFSET_BITS = sum(_OFFSET_BITS.values())


class GlobalAccess(NamedTuple):
    """An access to global memory. A read copies into `data`, and a write copies from it."""

    address: int
    data: Array
    access_kind: int


class Message(NamedTuple):
    peer_index: int
    data: Array
    is_send: bool


class Wait(NamedTuple):
    event_index: int
    expected_signal_count: int


class Signal(NamedTuple):
    event_index: int
    peer_index: int


type Request = GlobalAccess | Message | Wait | Signal
"""An operation on a resource outside the core, which the chip completes."""


class CoreState:
    def __init__(self, machine: PIM, formats: Mapping[int, str], array_groups: Sequence[tuple[int, Array]]) -> None:
        self.machine, self.formats, self.array_groups = machine, formats, array_groups
        self.memory = Memory("local memory", machine.local_memory, is_shared=False)
        self.registers = [0] * REGISTER_COUNT
        self.set_widths(8, 8)
        self.begin_instruction({})

    def begin_instruction(self, fields: Fields) -> None:
        self.fields = fields
        self.local_accesses: list[LocalAccess] = []
        self.memory_cycles = 0
        self.request: Request | None = None

    def set_widths(self, input_bits: int, output_bits: int) -> None:
        for bit_width in {input_bits, output_bits} - FORMATS.keys():
            raise Fault(f"ibiw and obiw must be 8, 16, 32 or 64, not {bit_width}")
        self.input_dtype: ElementType = np.dtype(self.formats[input_bits])
        self.output_dtype: ElementType = np.dtype(self.formats[output_bits])

    def get_register(self, register_field: str) -> int:
        return self.registers[self.fields[register_field]]

    def set_register(self, register_field: str, value: int) -> None:
        self.registers[self.fields[register_field]] = INT32.wrap_integer(value)

    def _get_offset(self, register_field: str) -> int:
        """Return the offset for the address in `register_field`.

        Without an `offset_select` field, the offset applies to every operand.
        """
        is_selected = self.fields.get("offset_select", _ALL_OFFSET_BITS) & _OFFSET_BITS[register_field]
        return self.fields.get("offset_value", 0) if is_selected else 0

    def get_global_address(self, register_field: str) -> int:
        high_word, low_word = self.registers[self.fields[register_field] : self.fields[register_field] + 2]
        return (high_word << 32) + low_word % 2**32 + self._get_offset(register_field)

    def read_local(self, register_field: str, element_count: int, dtype: ElementType, stride: int = 1) -> Array:
        address = self.get_register(register_field) + self._get_offset(register_field) * dtype.itemsize
        if stride >= 0:
            return self._access_local(address, element_count, dtype, stride, READ)
        return self._access_local(
            address + (element_count - 1) * stride * dtype.itemsize, element_count, dtype, -stride, READ
        )[::-1]

    def write_local(
        self, register_field: str, element_count: int, dtype: ElementType, applies_offset: bool = True
    ) -> Array:
        """Return a writable view of `element_count` elements at the address in `register_field`.

        Call `write_local` after the instruction's reads, because it marks the bytes as initialized.
        """
        address = self.get_register(register_field) + self._get_offset(register_field) * dtype.itemsize * applies_offset
        return self._access_local(address, element_count, dtype, 1, WRITE)

    def _access_local(
        self, address: int, element_count: int, dtype: ElementType, stride: int, access_kind: int
    ) -> Array:
        pattern = create_strided_pattern((element_count,), (stride * dtype.itemsize,), dtype.itemsize)
        self.memory.check_access(address, pattern.extent, access_kind)
        self.memory.track_initialization(address, pattern, access_kind)
        self.local_accesses.append((address, address + pattern.extent, access_kind))
        self.memory_cycles += divide_ceil(pattern.byte_count, LOCAL_BYTES_PER_CYCLE)
        return pattern.create_view(self.memory.data, address, dtype)
