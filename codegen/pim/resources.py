"""Allocates program-wide resources: global memory, crossbars, and the number format of each bit width."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from texpr.codegen.accelerator.allocator import CapacityError
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.pim.legality import create_unsupported_error
from texpr.codegen.pim.machine import FORMATS, GLOBAL_BYTES_PER_CYCLE
from texpr.codegen.pim.machine_ir import CodeBuilder
from texpr.codegen.pim.program import ArrayGroup
from texpr.codegen.pim.target import PIM
from texpr.ir.dtypes import DType
from texpr.limits import MAX_PIM_MEMORY_BYTES

_CONSTANTS_ARRAY_NAME = "constants"


def create_weight_capacity_error(stage_name: str, cause: str) -> Exception:
    suggestion = (
        "a tx.PIM with more or larger crossbars, narrower weights, or a schedule that spreads them over more cores"
    )
    return create_unsupported_error(stage_name, f"Its weights do not fit: {cause}.", suggestion, CapacityError)


def check_weight_width(stage_name: str, machine: PIM, bit_width: int) -> None:
    if not machine.count_weight_columns(bit_width):
        raise create_weight_capacity_error(
            stage_name,
            f"a {bit_width}-bit weight is wider than a crossbar"
            f" (crossbar={machine.crossbar}, cell_bits={machine.cell_bits})",
        )


@dataclass
class Resources:
    machine: PIM
    code: CodeBuilder = field(default_factory=CodeBuilder)
    global_bytes: int = 0
    array_groups_by_core: dict[int, list[ArrayGroup]] = field(default_factory=lambda: defaultdict(list))
    used_crossbar_counts: Counter[int] = field(default_factory=Counter)
    _formats: dict[int, tuple[str, ...]] = field(default_factory=FORMATS.copy)
    _matrix_names: dict[tuple[str, int, bytes], str] = field(default_factory=dict)
    _constant_addresses: dict[bytes, int] = field(default_factory=dict)

    def reserve_bytes(self, name: str, size_bytes: int) -> int:
        """Allocate `size_bytes` bytes of global memory for `name` and return their address."""
        address = self.global_bytes
        self.global_bytes += size_bytes
        if self.global_bytes > MAX_PIM_MEMORY_BYTES:
            cause = (
                f"{name} increases global memory use to {self.global_bytes:,} bytes;"
                f" the limit is {MAX_PIM_MEMORY_BYTES:,}."
            )
            raise create_unsupported_error(name, cause, "build for part of the data", CapacityError)
        return address

    def reserve_array(self, name: str, size_bytes: int) -> int:
        return self.reserve_bytes(name, round_up(size_bytes, GLOBAL_BYTES_PER_CYCLE))

    def intern_constant(self, data: bytes) -> int:
        """Return the global address of `data`.

        Constants are contiguous, because all arrays are reserved before them.
        """
        if data not in self._constant_addresses:
            self._constant_addresses[data] = self.reserve_bytes(self.code.stage_name, len(data))
        return self._constant_addresses[data]

    def require_format(self, dtype: DType, is_sign_sensitive: bool = True) -> int:
        """Restrict the format of the width of `dtype` to `dtype`, and return that width in bits.

        If `is_sign_sensitive` is false, an integer `dtype` allows both the signed and the unsigned format.
        """
        candidate_formats = self._formats[dtype.bits]
        is_sign_agnostic = dtype.is_integer and not is_sign_sensitive
        self._formats[dtype.bits] = tuple(
            name for name in candidate_formats if ("int" in name if is_sign_agnostic else name == dtype.name)
        )
        if not self._formats[dtype.bits]:
            cause = (
                f"The stage computes in {dtype}, but a program has one format for each width,"
                f" and {candidate_formats[0]} is in use."
            )
            raise create_unsupported_error(self.code.stage_name, cause, "one kernel for each of the two types")
        return dtype.bits

    def assign_array_group(self, core: int, matrix: Array) -> int:
        """Return the index of the array group on `core` that stores `matrix`, allocating the group if necessary.

        `matrix` must have no more rows than one crossbar.
        """
        bit_width, matrix_key = 8 * matrix.itemsize, (matrix.dtype.name, len(matrix), matrix.tobytes())
        check_weight_width(self.code.stage_name, self.machine, bit_width)
        name = self._matrix_names.setdefault(matrix_key, f"w{len(self._matrix_names)}")
        group = ArrayGroup(self.machine.count_crossbars(len(matrix), matrix.shape[1], bit_width), name)
        if group not in self.array_groups_by_core[core]:
            self.array_groups_by_core[core].append(group)
            self.used_crossbar_counts[core] += group.crossbar_count
            if (used_crossbar_count := self.used_crossbar_counts[core]) > self.machine.crossbars_per_core:
                cause = (
                    f"core {core} requires at least {used_crossbar_count} crossbars, and crossbars_per_core is"
                    f" {self.machine.crossbars_per_core}"
                )
                raise create_weight_capacity_error(self.code.stage_name, cause)
        return self.array_groups_by_core[core].index(group)

    @property
    def formats(self) -> dict[int, str]:
        return {bit_width: names[0] for bit_width, names in self._formats.items()}

    @property
    def data_addresses(self) -> dict[str, int]:
        return {_CONSTANTS_ARRAY_NAME: min(self._constant_addresses.values())} if self._constant_addresses else {}

    @property
    def weights(self) -> dict[str, Array]:
        arrays = {
            name: np.frombuffer(data, dtype).reshape(row_count, -1)
            for (dtype, row_count, data), name in self._matrix_names.items()
        }
        return arrays | {
            name: np.frombuffer(b"".join(self._constant_addresses), np.uint8) for name in self.data_addresses
        }
