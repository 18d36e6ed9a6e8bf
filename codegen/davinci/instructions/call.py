"""The context passed to an instruction's semantics: operands, registers and methods that declare accesses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import numpy.typing as npt

from texpr.codegen.accelerator.isa import PointerOperand
from texpr.codegen.accelerator.memory import READ, WRITE, Memory, MemoryRegion
from texpr.codegen.accelerator.patterns import AccessPattern, Array
from texpr.codegen.davinci.machine import FRACTAL_ELEMENTS, FULL_MASK, MASK_LANES, SCOPES


def create_pointer(name: str, scope: str, access: Literal["r", "w", "rw"]) -> PointerOperand:
    """Return a pointer operand with the alignment that `scope` requires."""
    return PointerOperand(name, scope, access, SCOPES[scope].alignment, FRACTAL_ELEMENTS if scope == "l0c" else 0)


@dataclass
class Registers:
    """The registers of a core. The defaults are their values at kernel entry."""

    mask: int = FULL_MASK
    ctrl: int = 0
    fmatrix: int = 0
    padding: int = 0
    deqscale: bytes = np.float16(1).tobytes()
    rpn_offset: bytes = np.float16(1).tobytes()
    va: tuple[tuple[int, ...] | None, ...] = (None,) * 8
    cmpmask: Array = field(default_factory=lambda: np.zeros(MASK_LANES, bool))
    suppression_mask: int = 0
    """The IR register of `rpn_cor`, with one bit for each suppressed box."""

    def reset_values(self) -> None:
        vars(self).update(vars(Registers()))


def decode_float16(bits: bytes) -> np.float16:
    value: np.float16 = np.frombuffer(bits, np.float16)[0]
    return value


class IntrinsicCall:
    """One call of an intrinsic.

    `call["name"]` is the value of a pointer, field or word operand. `get_scalar_bytes` and `get_addresses` return the
    other kinds of operand.
    """

    def __init__(
        self,
        operands: Mapping[str, int | bytes | tuple[int, ...]],
        types: dict[str, np.dtype],
        scopes: dict[str, str],
        registers: Registers,
        resolve_address: Callable[[str, int], tuple[Memory, int]],
    ) -> None:
        self.operands, self.types, self.registers = operands, types, registers
        self.fields = {name: value for name, value in operands.items() if not isinstance(value, (bytes, tuple))}
        self._scopes, self._resolve_address = scopes, resolve_address
        self.accesses: list[tuple[MemoryRegion, int]] = []
        self.lane_counts = (0, 0)
        """The number of enabled lanes and the total number of lanes, summed over all repeats."""

    def __getitem__(self, name: str) -> int:
        return self.fields[name]

    def get_scalar_bytes(self, name: str) -> bytes:
        scalar_bytes = self.operands[name]
        assert isinstance(scalar_bytes, bytes)
        return scalar_bytes

    def get_addresses(self, name: str) -> tuple[int, ...]:
        addresses = self.operands[name]
        assert isinstance(addresses, tuple)
        return addresses

    def declare_read(self, name: str, pattern: AccessPattern, dtype: npt.DTypeLike | None = None) -> MemoryRegion:
        return self.declare_access(self._scopes[name], self.fields[name], pattern, dtype or self.types[name], READ)

    def declare_write(
        self, name: str, pattern: AccessPattern, dtype: npt.DTypeLike | None = None, access_kind: int = WRITE
    ) -> MemoryRegion:
        return self.declare_access(
            self._scopes[name], self.fields[name], pattern, dtype or self.types[name], access_kind
        )

    def declare_access(
        self, scope: str, address: int, pattern: AccessPattern, dtype: npt.DTypeLike, access_kind: int
    ) -> MemoryRegion:
        memory, offset = self._resolve_address(scope, address)
        memory.check_access(offset, pattern.extent, access_kind, may_overrun=access_kind == READ)
        region = MemoryRegion(memory, offset, pattern, np.dtype(dtype))
        self.accesses.append((region, access_kind))
        return region

    def declare_scattered_access(self, scope: str, addresses: Array, dtype: np.dtype, access_kind: int) -> Array:
        """Declare an access to the elements at arbitrary `addresses`, and return a view that `addresses` can index."""
        memory, element_size = self._resolve_address(scope, 0)[0], dtype.itemsize
        if addresses.size:
            min_address, max_address = int(addresses.min()), int(addresses.max())
            memory.check_access(min_address, max_address - min_address + element_size, access_kind)
            enabled_mask = np.zeros((max_address - min_address) // element_size + 1, bool)
            enabled_mask[(addresses - min_address) // element_size] = True
            self.declare_access(
                scope,
                min_address,
                AccessPattern(enabled_mask.shape, (element_size,), element_size, enabled_mask),
                dtype,
                access_kind,
            )
        return memory.get_element_view(dtype)
