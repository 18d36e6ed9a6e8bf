"""The public description of a PIM target."""

from dataclasses import dataclass
from numbers import Integral

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.errors import ArgumentError
from texpr.limits import MAX_PIM_CORES, MAX_PIM_MEMORY_BYTES

MAX_CROSSBARS = 2**16
"""The maximum number of crossbars per core."""
_MAX_OPTION_VALUES = {
    "cores": MAX_PIM_CORES,
    "crossbar": 2**16,
    "crossbars_per_core": MAX_CROSSBARS,
    "local_memory": MAX_PIM_MEMORY_BYTES,
    "cell_bits": 64,
}


@dataclass(frozen=True)
class PIM:
    """An emulated processing-in-memory machine.

    `crossbar` is the side of a crossbar in cells, or its (rows, columns). `local_memory` is in bytes per core.
    """

    cores: int = 64
    crossbar: int | tuple[int, int] = 128
    crossbars_per_core: int = 64
    local_memory: int = 2**20
    cell_bits: int = 8

    def __post_init__(self) -> None:
        for name in _MAX_OPTION_VALUES:
            value = getattr(self, name)
            is_pair = name == "crossbar" and isinstance(value, tuple | list) and len(value) == 2
            object.__setattr__(
                self,
                name,
                tuple(_check_option(name, dimension) for dimension in value) if is_pair else _check_option(name, value),
            )

    @property
    def rows(self) -> int:
        """The number of rows in one crossbar."""
        return self.crossbar if isinstance(self.crossbar, int) else self.crossbar[0]

    def count_weight_columns(self, weight_bits: int) -> int:
        """Return the number of weight columns in one crossbar. Each weight occupies `weight_bits / cell_bits` cells."""
        column_count = self.crossbar if isinstance(self.crossbar, int) else self.crossbar[1]
        return column_count * self.cell_bits // weight_bits

    def count_crossbars(self, row_count: int, column_count: int, weight_bits: int) -> int:
        """Return the number of crossbars for a `row_count` x `column_count` matrix of `weight_bits`-bit weights."""
        return divide_ceil(row_count, self.rows) * divide_ceil(column_count, self.count_weight_columns(weight_bits))

    @property
    def identity(self) -> str:
        """A string that identifies every option that affects the generated code."""
        return repr(self)


def _check_option(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= _MAX_OPTION_VALUES[name]:
        message_suffix = ", or a pair of them" * (name == "crossbar")
        raise ArgumentError(
            f"{name} must be an integer from 1 to {_MAX_OPTION_VALUES[name]:,}{message_suffix}, not {value!r}"
        )
    return int(value)
