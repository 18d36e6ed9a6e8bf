"""Runs a DaVinci listing or a PIM program on arrays."""

import gzip
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from texpr.codegen.davinci.target import DaVinci
from texpr.driver.environment import use_compiler_environment
from texpr.driver.pytorch import increment_torch_version, is_torch_tensor
from texpr.driver.signature import Array, convert_to_array
from texpr.errors import ArgumentError
from texpr.lang.masked import check_not_masked
from texpr.limits import MAX_EMULATED_STEPS

if TYPE_CHECKING:
    from texpr.codegen.accelerator.report import Report

_GZIP_MAGIC = b"\x1f\x8b"


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data
    except (OSError, EOFError, zlib.error) as error:
        raise ArgumentError(f"{path} is a corrupt gzip file: {error}") from None
    return data.decode(json.detect_encoding(data), errors="replace")


def _view_mutable_array(index: int, array: object) -> Array:
    if isinstance(array, np.generic) or not hasattr(array, "__dlpack__"):
        raise ArgumentError(f"array {index + 1} is a {type(array).__name__}, which cannot be modified in place")
    return convert_to_array(array, f"array {index + 1}")


def _convert_weight(name: str, value: object) -> Array:
    check_not_masked(value, description := f"the weight {name!r}", ArgumentError)
    return convert_to_array(value, description) if hasattr(value, "__dlpack__") else np.asarray(value)


@use_compiler_environment
def emulate(
    listing: str | os.PathLike[str],
    arrays: Sequence[object],
    cores: int = 1,
    *,
    max_steps: int = MAX_EMULATED_STEPS,
    weights: Mapping[str, object] | None = None,
) -> Report:
    """Run a DaVinci listing or a PIM program's JSON on `arrays`, in place, and return the report.

    `listing` is the text, or the `Path` of its file. A fault raises an `EmulationError` with its location, and leaves
    the arrays unchanged. `max_steps` limits the steps of one DaVinci core in one kernel, so that an infinite loop
    terminates. A PIM program specifies its own core count. `weights` maps the names of its weights to arrays; by
    default they are read from the directory of its file.
    """
    from texpr.codegen.pim.loader import is_program

    if not isinstance(listing, str | os.PathLike):
        raise ArgumentError(f"listing must be the text of a listing, or its Path, not a {type(listing).__name__}")
    if not isinstance(arrays, Sequence):
        raise ArgumentError(f"arrays must be a list with one array for each parameter, not a {type(arrays).__name__}")
    if not isinstance(max_steps, Integral) or max_steps < 1:
        raise ArgumentError(f"max_steps must be a positive integer, not {max_steps!r}")
    text, path = (listing, None) if isinstance(listing, str) else (_read_text(Path(listing)), Path(listing))
    views = [_view_mutable_array(index, array) for index, array in enumerate(arrays)]
    snapshots = [(array, view, view.tobytes()) for array, view in zip(arrays, views) if is_torch_tensor(array)]
    if is_program(text) or (path is not None and ".json" in path.suffixes[-2:]):
        report = _emulate_pim(text, path, views, cores, weights)
    elif weights is not None:
        raise ArgumentError(f"weights must be None unless listing is the JSON of a PIM program, got {weights!r:.100}")
    else:
        report = _emulate_davinci(text, views, cores, int(max_steps))
    for tensor, view, snapshot in snapshots:
        if view.tobytes() != snapshot:  # A listing does not declare which arrays it writes.
            increment_torch_version(tensor)
    return report


def _emulate_davinci(text: str, arrays: Sequence[Array], core_count: int, max_steps: int) -> Report:
    from texpr.codegen.davinci.emulator.program import run_listing

    return run_listing(text, arrays, DaVinci(core_count).cores, max_steps)


def _emulate_pim(text: str, path: Path | None, arrays: Sequence[Array], core_count: int, weights: object) -> Report:
    from texpr.codegen.pim.emulator.run import run_program
    from texpr.codegen.pim.files import load_weights_file
    from texpr.codegen.pim.loader import load_program

    def load_weights(name: str) -> dict[str, Array]:
        if weights is None and path is not None:
            return load_weights_file(path, name)
        if not isinstance(weights, Mapping):
            raise ArgumentError(
                f"the program has weights, but weights={weights!r:.100}; pass its file as a Path,"
                " or weights={name: array}"
            )
        return {key: _convert_weight(key, array) for key, array in weights.items()}

    program = load_program(text, load_weights)
    if not isinstance(core_count, Integral) or core_count not in (1, program.machine.cores):
        raise ArgumentError(f"the program specifies {program.machine.cores} cores, got cores={core_count!r}")
    return run_program(program, arrays)
