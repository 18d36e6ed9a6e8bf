"""Splits a kernel's LLVM IR into modules that are compiled one at a time.

This bounds memory use, since LLVM needs many times the size of a module's text.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from texpr.codegen.host.llvm_builder import FunctionBuilder
from texpr.progress import track_progress

_MIN_MODULE_TEXT_BYTES = 100_000
"""The minimum text size of a module, which amortizes LLVM's fixed cost of a few milliseconds per module."""


class CompressedRoutine:
    """The compressed text of a completed function, and of the functions that only it calls."""

    def __init__(self, functions: Sequence[FunctionBuilder]) -> None:
        text = "\n".join(map(str, functions))
        self._header, self._compressed_text = functions[0].header, zlib.compress(text.encode(), 1)
        self.text_length, self.external_header = len(text), self._header.replace("internal", "hidden", 1)

    def __str__(self) -> str:
        return zlib.decompress(self._compressed_text).decode()

    def format_external_definition(self) -> str:
        """Return the text with hidden visibility instead of internal linkage, so that other modules can call it."""
        return str(self).replace(self._header, self.external_header, 1)


@dataclass(frozen=True)
class ModuleSource:
    main_ir: str  # the IR of the functions that call `routines`
    routines: Sequence[CompressedRoutine]
    declarations: str  # the IR that every module includes

    def compress_text(self) -> bytes:
        """Return the compressed text of a single module with all the functions."""
        compressor, sections = zlib.compressobj(1), (self.main_ir, *self.routines, self.declarations)
        return b"".join([compressor.compress(f"{section}\n".encode()) for section in sections]) + compressor.flush()

    def iterate_modules(self) -> Iterator[str]:
        """Yield the text of each module to link. The last one contains `main_ir` and the remaining routines."""
        batches = self._partition_routines()
        for batch in track_progress("generating code", batches):
            if batch is batches[-1]:
                external_declarations = [
                    f"declare {routine.external_header}" for other_batch in batches[:-1] for routine in other_batch
                ]
                yield "\n".join([self.main_ir, *map(str, batch), *external_declarations, self.declarations])
            else:
                yield "\n".join([*map(CompressedRoutine.format_external_definition, batch), self.declarations])

    def _partition_routines(self) -> list[list[CompressedRoutine]]:
        batches: list[list[CompressedRoutine]] = [[]]
        for routine in self.routines:
            batches[-1].append(routine)
            if sum(batch_routine.text_length for batch_routine in batches[-1]) >= _MIN_MODULE_TEXT_BYTES:
                batches.append([])
        return batches
