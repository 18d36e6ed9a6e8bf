"""Detects data races: conflicting global memory accesses by two cores that no `sync` or message orders."""

from array import array
from typing import NamedTuple

import numpy as np

from texpr.codegen.accelerator.memory import ACCESS_VERBS, READ, WRITE, Fault
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.emulator.core import PimCore


class _AccessSite(NamedTuple):
    core: PimCore
    instruction_index: int


class RaceDetector:
    """Tracks the last write to each byte, every read, and a vector clock for each core."""

    def __init__(self, size_bytes: int, core_count: int) -> None:
        self._write_sites: dict[int, _AccessSite] = {}
        self._last_write_ids = np.zeros(size_bytes, np.uint32)
        """For each byte, the key in `_write_sites` of its last write, or 0 if it was never written."""
        self._reads = array("q")
        """Four integers per read: the core index, program counter, start address and end address."""
        self._reader_cores: dict[int, PimCore] = {}
        self._is_read = np.zeros(size_bytes, bool)
        """Whether each byte was read since its last write.

        Bytes are rarely overwritten after a read, so `_reads` is rarely searched.
        """
        self._vector_clocks = np.zeros((core_count, core_count), np.int64)

    def get_vector_clock(self, core: PimCore) -> Array:
        """Return a copy of the vector clock of `core`, with its own entry advanced to its program counter."""
        self._vector_clocks[core.index, core.index] = core.program_counter
        clock: Array = self._vector_clocks[core.index].copy()
        return clock

    def merge_vector_clock(self, core: PimCore, vector_clock: Array) -> None:
        self._vector_clocks[core.index] = np.maximum(self._vector_clocks[core.index], vector_clock)

    def get_written_mask(self, address: int, size_bytes: int) -> Array:
        mask: Array = self._last_write_ids[address : address + size_bytes] != 0
        return mask

    def record_access(self, core: PimCore, address: int, size_bytes: int, access_kind: int) -> None:
        write_ids, is_read = (
            self._last_write_ids[address : address + size_bytes],
            self._is_read[address : address + size_bytes],
        )
        for write_id in np.unique(write_ids[write_ids != 0]).tolist() if write_ids.any() else ():
            writer_core, instruction_index = write_site = self._write_sites[write_id]
            if writer_core is not core and instruction_index >= self._vector_clocks[core.index, writer_core.index]:
                raise _create_race_fault(
                    access_kind, address + int((write_ids == write_id).argmax()), write_site, WRITE
                )
        if access_kind == READ:
            self._reads.extend((core.index, core.program_counter, address, address + size_bytes))
            self._reader_cores[core.index], is_read[:] = core, True
            return
        if is_read.any():
            self._check_reads(core, address, address + size_bytes)
        write_id = len(self._write_sites) + 1
        self._write_sites[write_id], write_ids[:], is_read[:] = _AccessSite(core, core.program_counter), write_id, False

    def _check_reads(self, writer_core: PimCore, start_address: int, stop_address: int) -> None:
        reads = np.frombuffer(self._reads, np.int64).reshape(-1, 4)
        for core_index, instruction_index, read_start, _ in reads[
            (reads[:, 2] < stop_address) & (start_address < reads[:, 3])
        ].tolist():
            if (
                core_index != writer_core.index
                and instruction_index >= self._vector_clocks[writer_core.index, core_index]
            ):
                raise _create_race_fault(
                    WRITE,
                    max(read_start, start_address),
                    _AccessSite(self._reader_cores[core_index], instruction_index),
                    READ,
                )


def _create_race_fault(access_kind: int, byte_address: int, earlier_site: _AccessSite, earlier_kind: int) -> Fault:
    return Fault(
        f"race between cores: the instruction {ACCESS_VERBS[access_kind]} global byte {byte_address},"
        f" which {earlier_site.core.format_location(earlier_site.instruction_index)} {ACCESS_VERBS[earlier_kind]},"
        " and no sync or message orders the two accesses"
    )
