"""The public DaVinci target class."""

from dataclasses import dataclass
from numbers import Integral

from texpr.codegen.davinci.machine import MAX_CORES
from texpr.errors import ArgumentError


@dataclass(frozen=True)
class DaVinci:
    """An emulated Ascend 910 style accelerator with `cores` cores."""

    cores: int = MAX_CORES

    def __post_init__(self) -> None:
        if isinstance(self.cores, bool) or not isinstance(self.cores, Integral) or not 1 <= self.cores <= MAX_CORES:
            raise ArgumentError(f"cores must be an integer from 1 to {MAX_CORES}, not {self.cores!r}")
        object.__setattr__(self, "cores", int(self.cores))

    @property
    def identity(self) -> str:
        """A string with every target parameter that affects the generated code."""
        return f"DaVinci on {self.cores} cores"
