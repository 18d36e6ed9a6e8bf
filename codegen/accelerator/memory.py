"""Byte-addressed memories with bounds checks and per-byte initialization tracking."""

import numpy as np
import numpy.typing as npt

from texpr.codegen.accelerator.patterns import AccessPattern, Array

READ, WRITE, ATOMIC = 0, 1, 2
ACCESS_VERBS = ("reads", "writes", "adds to")
POISON_BYTE = 0xFF


class Fault(Exception):
    """The cause of an `EmulationError`, raised by code that has no source line number."""


class Memory:
    """A memory of `size` bytes.

    The next `padding_bytes` are readable and hold `POISON_BYTE`. A further `reserve_bytes` are allocated only so that
    the NumPy view of a masked access is in bounds.
    """

    def __init__(self, name: str, size: int, is_shared: bool, padding_bytes: int = 0, reserve_bytes: int = 0) -> None:
        self.name, self.size, self.is_shared, self.padding_bytes = name, size, is_shared, padding_bytes
        self.data = np.zeros(size + padding_bytes + reserve_bytes, np.uint8)
        self.initialized_mask: Array | None = np.zeros(len(self.data), np.uint8)
        """A mask with 255 for each initialized byte, or None if all bytes are initialized."""
        self.data[size : size + padding_bytes] = self.initialized_mask[size : size + padding_bytes] = POISON_BYTE
        self.is_read_only = self.is_changed = False
        self.peak_bytes = 0
        """The end address of the highest access."""
        self._element_views: dict[np.dtype, Array] = {}

    def set_contents(self, contents: Array) -> None:
        np.copyto(self.get_contents(contents), contents)
        self.initialized_mask = None

    def get_contents(self, template: Array) -> Array:
        return np.ndarray(template.shape, template.dtype.newbyteorder("="), self.data)

    def mark_uninitialized(self) -> None:
        if self.initialized_mask is not None:
            self.initialized_mask[: self.peak_bytes] = 0

    def get_element_view(self, dtype: np.dtype) -> Array:
        """Return a view whose entry `i` is the element of `dtype` at byte address `i`."""
        if dtype not in self._element_views:
            element_count = max(len(self.data) - dtype.itemsize + 1, 0)
            self._element_views[dtype] = np.ndarray((element_count,), dtype, self.data, 0, (1,))
        return self._element_views[dtype]

    def check_access(self, address: int, extent: int, access_kind: int, may_overrun: bool = False) -> None:
        end_address = address + extent
        if address < 0 or end_address > self.size + (self.padding_bytes if may_overrun else 0):
            byte_range = f"bytes {address} to {end_address - 1} of {self.name}"
            raise Fault(
                f"address out of range: the instruction {ACCESS_VERBS[access_kind]} {byte_range},"
                f" which has {self.size} bytes"
            )
        if access_kind != READ:
            if self.is_read_only:
                raise Fault(f"the instruction {ACCESS_VERBS[access_kind]} {self.name}, which is read-only")
            self.is_changed = True
        if end_address > self.peak_bytes:
            self.peak_bytes = end_address

    def track_initialization(self, address: int, pattern: AccessPattern, access_kind: int) -> None:
        """Mark the bytes of `pattern` at `address` as initialized if `access_kind` is `WRITE`.

        For any other `access_kind`, raise a `Fault` if one of the bytes is uninitialized.
        """
        if self.initialized_mask is None:
            return
        if access_kind == WRITE:
            pattern.mark_bytes(self.initialized_mask, address)
        elif not pattern.is_marked(self.initialized_mask, address):
            first_uninitialized_address = pattern.find_first_unmarked_address(self.initialized_mask, address)
            raise Fault(
                f"the instruction {ACCESS_VERBS[access_kind]} uninitialised memory"
                f" at byte {first_uninitialized_address} of {self.name}"
            )


class MemoryRegion:
    """The bytes that one operand of one call accesses. `values` is a view of them."""

    __slots__ = ("address", "memory", "pattern", "values")

    def __init__(self, memory: Memory, address: int, pattern: AccessPattern, dtype: np.dtype) -> None:
        self.memory, self.address, self.pattern = memory, address, pattern
        self.values = pattern.create_view(memory.data, address, dtype)

    def store_values(self, values: npt.ArrayLike) -> None:
        """Write `values` to the enabled elements.

        If rows of the first axis overlap in memory, the row with the highest index is written last.
        """
        pattern = self.pattern
        if pattern.may_overlap:
            write_mask = True if pattern.enabled_mask is None else pattern.enabled_mask[0]
            for row, value in zip(self.values, np.broadcast_to(np.array(values), pattern.shape)):
                np.copyto(row, value, "unsafe", write_mask)
        else:
            np.copyto(self.values, values, "unsafe", pattern.where_mask)

    def has_overlap(self, other_region: MemoryRegion) -> bool:
        """Return whether the address ranges of `self` and `other_region` overlap, including gaps between elements."""
        address_offset = other_region.address - self.address
        return (
            self.memory is other_region.memory and -other_region.pattern.extent < address_offset < self.pattern.extent
        )
