"""Stores a program as plain or gzipped JSON, and its weights as a .npz file in the same directory."""

import gzip
import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.program import PimProgram, serialize_program
from texpr.errors import ArgumentError

_ZIP_MAGIC = b"PK"


def save_program(program: PimProgram, path: Path) -> None:
    weights_file = path.name.removesuffix(".gz").removesuffix(".json") + ".weights.npz" if program.weights else ""
    program_json = serialize_program(program, weights_file).encode()
    path.write_bytes(gzip.compress(program_json) if path.suffix == ".gz" else program_json)
    if weights_file:
        path.with_name(weights_file).write_bytes(serialize_weights(program.weights))


def load_weights_file(path: Path, filename: str) -> dict[str, Array]:
    if not filename or Path(filename).name != filename:
        raise ArgumentError(f"texpr.weights in {path} must name a file in the same directory, not {filename!r}")
    weights_path = path.parent / filename
    if not weights_path.is_file():
        raise ArgumentError(f"{path} requires a weights file in the same directory, but there is no {weights_path}")
    try:
        return deserialize_weights(weights_path.read_bytes())
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise ArgumentError(f"{weights_path} is not a .npz file of numeric arrays: {error}") from None


def serialize_weights(weights: Mapping[str, Array]) -> bytes:
    file = io.BytesIO()
    np.savez(file, **weights)  # type: ignore[arg-type]
    return file.getvalue()


def deserialize_weights(archive_bytes: bytes) -> dict[str, Array]:
    if not archive_bytes.startswith(_ZIP_MAGIC):
        raise ValueError(f"expected the zip signature {_ZIP_MAGIC!r}, got {archive_bytes[: len(_ZIP_MAGIC)]!r}")
    with np.load(io.BytesIO(archive_bytes), allow_pickle=False) as archive:
        return {name: np.asarray(archive[name]) for name in archive.files}
