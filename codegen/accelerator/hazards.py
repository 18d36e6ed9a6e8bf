"""Hazard detection: finds an earlier access that conflicts with a new access and is not ordered before it.

Accesses are numbered in execution order. Each pipe has a vector clock, which holds, for every pipe, the highest access
number that is guaranteed to have completed on that pipe.
"""

from array import array
from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from texpr.codegen.accelerator.memory import WRITE, Memory
from texpr.codegen.accelerator.patterns import AccessPattern, Array

type ByteFootprint = tuple[int, AccessPattern]
type Footprint = int | ByteFootprint
"""A bit set of blocks in an on-chip memory, or an address and an access pattern in a shared memory."""
_COMPACTION_INTERVAL_ENTRIES = 8192


class Conflict(NamedTuple):
    access_number: int
    pipe: int
    access_kind: int


class _BlockLog:
    """The accesses of one kind by one pipe to an on-chip memory. A footprint is a bit set of blocks."""

    def __init__(self, pipe: int, access_kind: int, memory: Memory) -> None:
        self.pipe, self.access_kind, self.last_access_number = pipe, access_kind, 0
        self._reset_entries([])

    def _reset_entries(self, entries: list[tuple[int, int]]) -> None:
        self._entries, self._max_entries = entries, len(entries) + _COMPACTION_INTERVAL_ENTRIES
        self._query_cache: dict[int, tuple[int, int, int]] = {}
        """For each querying pipe: its clock and the entry count at its last query, and the union of the blocks accessed
        after that clock.
        """

    def record_access(self, access_number: int, block_set: Footprint) -> None:
        assert isinstance(block_set, int)
        self.last_access_number = access_number
        self._entries.append((access_number, block_set))
        if len(self._entries) > self._max_entries:
            self._drop_superseded_entries()

    def _drop_superseded_entries(self) -> None:
        retained_entries, covered_blocks = [], 0
        for entry in reversed(self._entries):
            if (extended_blocks := covered_blocks | entry[1]) != covered_blocks:
                retained_entries.append(entry)
                covered_blocks = extended_blocks
        self._reset_entries(retained_entries[::-1])

    def find_latest_access(self, block_set: Footprint, querying_pipe: int, last_completed_access: int) -> int:
        assert isinstance(block_set, int)
        entries = self._entries
        clock, start_index, block_union = self._query_cache.get(querying_pipe, (-1, 0, 0))
        if clock != last_completed_access:
            start_index, block_union = bisect_right(entries, (last_completed_access + 1, 0)), 0
        for _, accessed_blocks in entries[start_index:]:
            block_union |= accessed_blocks
        self._query_cache[querying_pipe] = (last_completed_access, len(entries), block_union)
        return (
            next(access_number for access_number, accessed_blocks in reversed(entries) if accessed_blocks & block_set)
            if block_union & block_set
            else 0
        )


class _LastAccessIndex:
    """Maps each byte to the number of the last access to it in `log`.

    The index is updated lazily, only when a query overlaps the accessed address range [`start_address`, `end_address`).
    """

    def __init__(self, log: _ByteLog, size_bytes: int) -> None:
        self.log, self.size_bytes = log, size_bytes
        self.start_address, self.end_address, self.indexed_entry_count = size_bytes, 0, 0
        self._access_numbers: Array | None = None

    def find_latest_access(self, footprint: ByteFootprint, entry_count: int) -> int:
        (address, pattern), log = footprint, self.log
        if address >= self.end_address or address + pattern.extent <= self.start_address:
            return 0
        if self._access_numbers is None:
            self._access_numbers = np.zeros(self.size_bytes, np.uint32)
        for entry_index in range(self.indexed_entry_count, entry_count):
            log.patterns[entry_index].create_shadow_view(self._access_numbers, log.addresses[entry_index]).fill(
                log.access_numbers[entry_index]
            )
        self.indexed_entry_count = entry_count
        return int(pattern.create_shadow_view(self._access_numbers, address).max())


class _ByteLog:
    """The accesses of one kind by one pipe to a shared memory, across cores. A footprint is an exact set of bytes."""

    def __init__(self, pipe: int, access_kind: int, memory: Memory) -> None:
        self.pipe, self.access_kind, self.last_access_number = pipe, access_kind, 0
        self.access_numbers, self.addresses = array("I"), array("q")
        self.patterns: list[AccessPattern] = []
        self._current_core_lookup, self._earlier_cores_lookup = (
            _LastAccessIndex(self, len(memory.data)),
            _LastAccessIndex(self, len(memory.data)),
        )
        self.earlier_core_entry_count = 0
        """The number of entries that earlier cores recorded."""

    def record_access(self, access_number: int, footprint: Footprint) -> None:
        assert isinstance(footprint, tuple)
        (address, pattern), current_lookup = footprint, self._current_core_lookup
        self.last_access_number = access_number
        self.access_numbers.append(access_number)
        self.addresses.append(address)
        self.patterns.append(pattern)
        if address < current_lookup.start_address:
            current_lookup.start_address = address
        if address + pattern.extent > current_lookup.end_address:
            current_lookup.end_address = address + pattern.extent

    def start_next_core(self) -> None:
        current_lookup, earlier_lookup = self._current_core_lookup, self._earlier_cores_lookup
        earlier_lookup.start_address, earlier_lookup.end_address = (
            min(earlier_lookup.start_address, current_lookup.start_address),
            max(earlier_lookup.end_address, current_lookup.end_address),
        )
        current_lookup.start_address, current_lookup.end_address = current_lookup.size_bytes, 0
        current_lookup.indexed_entry_count = self.earlier_core_entry_count = len(self.access_numbers)

    def find_latest_access(self, footprint: Footprint, querying_pipe: int, last_completed_access: int) -> int:
        assert isinstance(footprint, tuple)
        access_number = self._current_core_lookup.find_latest_access(footprint, len(self.access_numbers))
        return access_number if access_number > last_completed_access else 0

    def find_earlier_core_access(self, footprint: Footprint) -> int:
        assert isinstance(footprint, tuple)
        return self._earlier_cores_lookup.find_latest_access(footprint, self.earlier_core_entry_count)


class AccessHistory:
    """The accesses to one memory during one kernel, whose cores are emulated sequentially."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.clear_logs()

    def clear_logs(self) -> None:
        self._logs: dict[tuple[int, int], _BlockLog | _ByteLog] = {}
        self._conflicting_logs: tuple[list[_BlockLog | _ByteLog], ...] = ([], [], [])
        """For each kind of access, the logs that it can conflict with. Two reads or two atomic adds commute."""

    def start_next_core(self) -> None:
        if not self.memory.is_shared:
            self.clear_logs()
        for log in self._logs.values():
            assert isinstance(log, _ByteLog)
            log.start_next_core()

    def record_access(self, pipe: int, access_kind: int, access_number: int, footprint: Footprint) -> None:
        log = self._logs.get((pipe, access_kind))
        if log is None:
            log = self._logs[pipe, access_kind] = (_ByteLog if self.memory.is_shared else _BlockLog)(
                pipe, access_kind, self.memory
            )
            for other_access_kind, conflicting_logs in enumerate(self._conflicting_logs):
                if other_access_kind != access_kind or access_kind == WRITE:
                    conflicting_logs.append(log)
        log.record_access(access_number, footprint)

    def find_conflict(self, pipe: int, access_kind: int, footprint: Footprint, clock: list[int]) -> Conflict | None:
        """Return an access that overlaps `footprint` and conflicts with `access_kind`, or None.

        An access by the current core conflicts only if `clock` does not order it. No clock orders the accesses of an
        earlier core.
        """
        for log in self._conflicting_logs[access_kind]:
            last_completed_access = clock[log.pipe]
            if log.last_access_number > last_completed_access and (
                access_number := log.find_latest_access(footprint, pipe, last_completed_access)
            ):
                return Conflict(access_number, log.pipe, log.access_kind)
            if (
                isinstance(log, _ByteLog)
                and log.earlier_core_entry_count
                and (access_number := log.find_earlier_core_access(footprint))
            ):
                return Conflict(access_number, log.pipe, log.access_kind)
        return None
