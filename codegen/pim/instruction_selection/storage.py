"""Local and global buffers, and the transfer instructions for their loads and stores."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.instruction_selection.vectors import VectorEmitter
from texpr.codegen.pim.machine import GLOBAL_BYTES_PER_CYCLE
from texpr.codegen.pim.resources import Resources
from texpr.ir.expr import Buffer

MAX_COALESCED_STRIDE = 4
"""The maximum element stride at which the loads in a row are coalesced, if the byte stride fits the bus width."""


def _find_consecutive_runs(element_indices: Array) -> Iterator[tuple[int, int]]:
    """Return the start and stop index of each run of consecutive integers in `element_indices`."""
    boundaries = (np.flatnonzero(np.diff(element_indices) != 1) + 1).tolist()
    return pairwise([0, *boundaries, len(element_indices)] if len(element_indices) else [])


class LocalBuffer:
    """A buffer with no allocation: each element keeps the core and the address of the instruction result."""

    def __init__(self, buffer: Buffer) -> None:
        self._addresses = np.zeros(buffer.element_count or 0, np.int64)

    def load_elements(self, emitter: VectorEmitter, element_indices: Array) -> Array:
        return emitter.fetch_remote_values(self._addresses[element_indices])

    def store_elements(self, emitter: VectorEmitter, element_indices: Array, addresses: Array) -> None:
        self._addresses[element_indices] = addresses
        emitter.code.emit_instructions(segment for segment, _ in emitter.iterate_segments(addresses))


class _LocalCopies:
    """The elements of a global buffer that one statement has in local memory."""

    def __init__(self, owner_emitter: VectorEmitter | None) -> None:
        self.owner_emitter = owner_emitter
        self._element_indices, self._addresses = np.full(1, -1), np.zeros(1, np.int64)

    def find_addresses(self, element_indices: Array) -> Array:
        insertion_indices = np.searchsorted(self._element_indices, element_indices, "right") - 1
        return np.asarray(
            np.where(self._element_indices[insertion_indices] == element_indices, self._addresses[insertion_indices], 0)
        )

    def add_elements(self, element_indices: Array, addresses: Array) -> None:
        self._element_indices, first_occurrence_indices = np.unique(
            np.concatenate([self._element_indices, element_indices]), return_index=True
        )
        self._addresses = np.concatenate([self._addresses, addresses])[first_occurrence_indices]


class GlobalBuffer:
    """A buffer in global memory.

    A statement loads each element at most once, and reuses the copies of the previous statement on its core.
    """

    def __init__(self, buffer: Buffer, resources: Resources, is_input: bool) -> None:
        self._buffer, self._code, self._core_count = buffer, resources.code, resources.machine.cores
        element_count, self._element_bytes = buffer.element_count or 0, buffer.dtype.size_bytes
        self.address = resources.reserve_array(buffer.name, element_count * self._element_bytes)
        self._write_timestamps = None if is_input else np.zeros(element_count, np.int64)
        """The timestamp of each element's last write: `phase * core_count + core`, with phases counted from 1."""
        self._read_timestamps: set[int] = set()
        self._copies: dict[int, tuple[_LocalCopies, _LocalCopies]] = {}

    def invalidate_copies(self) -> None:
        self._copies.clear()

    def mark_elements_written(self) -> None:
        """Mark every element as written before the first phase."""
        self._write_timestamps = np.full(self._buffer.element_count or 0, -1)

    def _compute_timestamp(self, core: int) -> int:
        return len(self._code.phases) * self._core_count + core

    def _emit_barrier_if_needed(self, timestamps: Array, core: int) -> None:
        """Emit a barrier if any of `timestamps` is an access in the current phase by a core other than `core`."""
        if ((timestamps >= self._compute_timestamp(0)) & (timestamps != self._compute_timestamp(core))).any():
            self._code.emit_barrier()

    def load_elements(self, emitter: VectorEmitter, element_indices: Array) -> Array:
        """Return the local addresses of `element_indices`, loading them if necessary; 0 if never written."""
        previous_copies, local_copies = self._copies.get(emitter.core) or (_LocalCopies(None), _LocalCopies(None))
        if local_copies.owner_emitter is not emitter:
            previous_copies, local_copies = self._copies[emitter.core] = local_copies, _LocalCopies(emitter)
        requested_elements = np.unique(element_indices)
        requested_elements = requested_elements[local_copies.find_addresses(requested_elements) == 0]
        if self._write_timestamps is not None:
            requested_elements = requested_elements[self._write_timestamps[requested_elements] != 0]
            self._emit_barrier_if_needed(self._write_timestamps[requested_elements], emitter.core)
        reused_addresses = previous_copies.find_addresses(requested_elements)
        local_copies.add_elements(requested_elements[reused_addresses != 0], reused_addresses[reused_addresses != 0])
        missing_elements = self._coalesce_loads(requested_elements[reused_addresses == 0])
        local_copies.add_elements(missing_elements, self._emit_loads(emitter, missing_elements))
        return local_copies.find_addresses(element_indices)

    def _coalesce_loads(self, element_indices: Array) -> Array:
        strides, row_length = np.diff(element_indices), self._buffer.shape[-1].hi if self._buffer.shape else 1
        is_gap = (
            (strides > 1)
            & (strides <= MAX_COALESCED_STRIDE)
            & (strides * self._element_bytes <= GLOBAL_BYTES_PER_CYCLE)
        )
        is_gap &= np.diff(element_indices // row_length) == 0
        gap_elements = np.concatenate(
            [
                element_indices[:-1][is_gap & (strides > gap_offset)] + gap_offset
                for gap_offset in range(1, MAX_COALESCED_STRIDE)
            ]
        )
        if self._write_timestamps is not None:
            gap_elements = gap_elements[
                (self._write_timestamps[gap_elements] != 0)
                & (self._write_timestamps[gap_elements] < self._compute_timestamp(0))
            ]
        return np.union1d(element_indices, gap_elements) if len(gap_elements) else element_indices

    def _emit_loads(self, emitter: VectorEmitter, element_indices: Array) -> Array:
        block = self._code.create_block(emitter.core, f"{self._buffer.name}, loaded")
        for start_index, stop_index in _find_consecutive_runs(element_indices):
            size_bytes = (stop_index - start_index) * self._element_bytes
            self._code.add_writer(
                block.add_segment(size_bytes),
                "ld",
                rs1=self.address + int(element_indices[start_index]) * self._element_bytes,
                size=size_bytes,
            )
        self._read_timestamps.add(self._compute_timestamp(emitter.core))
        return block.address + np.arange(len(element_indices)) * self._element_bytes

    def store_elements(self, emitter: VectorEmitter, element_indices: Array, addresses: Array) -> None:
        assert self._write_timestamps is not None
        if (previous_timestamps := self._write_timestamps[element_indices]).any():
            self._emit_barrier_if_needed(
                np.concatenate([previous_timestamps, list(self._read_timestamps)]), emitter.core
            )
            self.invalidate_copies()
        self._write_timestamps[element_indices] = self._compute_timestamp(emitter.core)
        sort_order = np.argsort(element_indices)
        element_indices, addresses = element_indices[sort_order], addresses[sort_order]
        for start_index, stop_index in _find_consecutive_runs(element_indices):
            source_operand, target_offset = (
                emitter.get_contiguous_operand(addresses[start_index:stop_index], self._element_bytes),
                int(element_indices[start_index]) * self._element_bytes,
            )
            size_bytes = (stop_index - start_index) * self._element_bytes
            self._code.emit_instructions(
                [
                    self._code.create_instruction(
                        emitter.core, "st", rd=self.address + target_offset, rs1=source_operand, size=size_bytes
                    )
                ]
            )
