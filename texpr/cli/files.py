"""File input and output for the commands."""

import os
import shutil
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from texpr.errors import ArgumentError
from texpr.ir.dtypes import BFLOAT16


def load_array(path: Path | zipfile.Path) -> np.ndarray:
    with path.open("rb") as file:
        try:
            array: np.ndarray = np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            raise ArgumentError(f"{path} is not a .npy file with a numeric dtype: {error}") from None
    # The format has no name for bfloat16, which NumPy saves as two raw bytes.
    return array.view(BFLOAT16.numpy) if array.dtype == np.dtype("V2") else array


def save_array(array: np.ndarray, path: Path) -> None:
    with path.open("wb") as file:
        np.save(file, array)


def replace_file(path: Path, write_file: Callable[[Path], None]) -> None:
    """Replace `path` atomically with the output of `write_file`, so that a failure does not modify `path`."""
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        write_file(temporary_path)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_output_paths(output_paths: Sequence[Path], input_paths: Sequence[Path], allow_overwrite: bool) -> None:
    used_paths = {path.resolve() for path in input_paths}
    for path in output_paths:
        if path.resolve() in used_paths:
            raise ArgumentError(f"the output path {path} is already an input or output of this run")
        if path.exists() and not (allow_overwrite and path.is_file()):
            raise ArgumentError(f"the output path {path} exists" + "; --force replaces it" * path.is_file())
        if not path.parent.is_dir():
            raise ArgumentError(f"cannot write the output path {path}: {path.parent} is not a directory")
        used_paths.add(path.resolve())
