"""A compiled DaVinci listing, which the emulator runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from texpr.codegen.accelerator.report import Report
from texpr.codegen.davinci.compile import compile_listing
from texpr.codegen.davinci.scalar import LARGE_ANGLE_TRAP_CODE
from texpr.codegen.executable import CompilationUnit, EmulatedExecutable
from texpr.codegen.math_functions import MAX_REDUCED_ANGLE
from texpr.errors import ArgumentError, TrapError, create_bounds_error

_UNLIMITED_STEPS = 2**62
"""A `max_steps` that is never reached. A compiled listing has no infinite loop."""


class DaVinciExecutable(EmulatedExecutable):
    def __init__(self, unit: CompilationUnit, core_count: int, text: str, trap_descriptions: Sequence[str]) -> None:
        super().__init__(unit)
        self._core_count, self._text, self._trap_descriptions = core_count, text, trap_descriptions

    def export_program(self, path: Path) -> None:
        path.write_text(self._text, "ascii")

    def format_listing(self, comment_level: int = 0) -> str:
        if not comment_level:
            return self._text
        return compile_listing(self.unit.get_graph(), self.unit.inputs, self._core_count, comment_level).text

    def run_emulator(self, arrays: Sequence[np.ndarray]) -> Report:
        from texpr.codegen.davinci.emulator.program import run_listing

        try:
            return run_listing(self._text, arrays, self._core_count, _UNLIMITED_STEPS)
        except TrapError as trap:
            if trap.code == LARGE_ANGLE_TRAP_CODE:
                limit_message = f"DaVinci supports sin and cos of angles up to {MAX_REDUCED_ANGLE:.0f}"
                raise ArgumentError(f"{limit_message}, got {trap.values[0]}") from None
            raise create_bounds_error(self._trap_descriptions[trap.code], *map(int, trap.values)) from None
