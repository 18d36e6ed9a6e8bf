"""The kernel of a target that runs on an emulator."""

import os
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from texpr.codegen.executable import EmulatedExecutable
from texpr.driver.environment import use_compiler_environment
from texpr.driver.kernel import DisplayText, Kernel
from texpr.errors import ArgumentError

if TYPE_CHECKING:
    from texpr.codegen.accelerator.report import Report

_MAX_COMMENT_LEVEL = 3


class EmulatedKernel(Kernel):
    """A DaVinci listing or a PIM program, which `build` returns for those targets. A call runs it on the emulator."""

    _executable: EmulatedExecutable

    def listing(self, comments: int = 0) -> str:
        """Return the instructions as text. `comments` is the level of detail of the comments, from 0 to 3."""
        if not isinstance(comments, Integral) or comments not in range(_MAX_COMMENT_LEVEL + 1):
            raise ArgumentError(f"comments must be an integer from 0 to {_MAX_COMMENT_LEVEL}, got {comments!r}")
        return DisplayText(self._executable.format_listing(int(comments)))

    @use_compiler_environment
    def profile(self, *arrays: object) -> Report:
        """Run on `arrays` and return the emulator's report: cycles, pipe usage, instructions and scalar accesses."""
        return self._executable.create_report(self._validate_inputs(arrays, {})[0])

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the file that `texpr emulate` runs: a DaVinci listing, or PIM JSON, which pimsim-nn also reads.

        The weights of the PIM program `x.json` are written to `x.weights.npz`.
        """
        self._executable.export_program(Path(path))
