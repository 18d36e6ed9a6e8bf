"""A compiled PIM program and its weights, which the emulator runs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from texpr.codegen.accelerator.report import Report
from texpr.codegen.executable import CompilationUnit, EmulatedExecutable
from texpr.codegen.pim import files
from texpr.codegen.pim.emulator.run import run_program
from texpr.codegen.pim.listing import format_listing
from texpr.codegen.pim.loader import load_program


class PIMExecutable(EmulatedExecutable):
    def __init__(self, unit: CompilationUnit, program_json: str, weights: bytes) -> None:
        super().__init__(unit)
        self._program = load_program(program_json, lambda _: files.deserialize_weights(weights))

    def export_program(self, path: Path) -> None:
        files.save_program(self._program, path)

    def format_listing(self, comment_level: int = 0) -> str:
        return format_listing(self._program, comment_level)

    def run_emulator(self, arrays: Sequence[np.ndarray]) -> Report:
        return run_program(self._program, arrays)
