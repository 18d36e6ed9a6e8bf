"""Machine code and its metadata, in a serializable form for the disk cache."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from texpr.ir.dtypes import DTYPES_BY_NAME


@dataclass(frozen=True)
class CompiledCode:
    """The compiled code of one kernel.

    Constants are indexed in this order: those of the definition, then `lookup_tables`, then the results of
    `constant_code`.
    """

    object_files: Sequence[bytes]
    compressed_ir: bytes  # the LLVM IR text, compressed with zlib
    access_descriptions: Sequence[str]  # the access that each bounds check reports
    constant_indices: Sequence[int]  # the constants that the kernel reads, in parameter order
    lookup_tables: Sequence[np.ndarray] = ()  # constant arrays that the compiler generated
    constant_code: CompiledCode | None = None  # the code of the stages that depend only on constants
    constant_result_types: Sequence[tuple[str, Sequence[int]]] = ()  # the dtype and shape of each result

    @property
    def llvm_ir(self) -> str:
        return zlib.decompress(self.compressed_ir).decode()

    def serialize_to_blobs(self) -> list[bytes]:
        """Return a JSON header, the IR, the object files, the lookup tables, and then the blobs of `constant_code`."""
        table_types = [(table.dtype.name, table.shape) for table in self.lookup_tables]
        header = [
            len(self.object_files),
            self.access_descriptions,
            self.constant_indices,
            table_types,
            self.constant_result_types,
        ]
        return [
            json.dumps(header).encode(),
            self.compressed_ir,
            *self.object_files,
            *(table.tobytes() for table in self.lookup_tables),
            *(self.constant_code.serialize_to_blobs() if self.constant_code else ()),
        ]

    @staticmethod
    def deserialize_blobs(blobs: Sequence[bytes]) -> CompiledCode:
        header, compressed_ir, *remaining_blobs = blobs
        object_count, access_descriptions, constant_indices, table_types, constant_result_types = json.loads(header)
        lookup_tables = [
            np.frombuffer(data, DTYPES_BY_NAME[name].numpy).reshape(shape).copy()
            for (name, shape), data in zip(table_types, remaining_blobs[object_count:])
        ]
        constant_blobs = remaining_blobs[object_count + len(lookup_tables) :]
        return CompiledCode(
            remaining_blobs[:object_count],
            compressed_ir,
            access_descriptions,
            constant_indices,
            lookup_tables,
            CompiledCode.deserialize_blobs(constant_blobs) if constant_blobs else None,
            constant_result_types,
        )
