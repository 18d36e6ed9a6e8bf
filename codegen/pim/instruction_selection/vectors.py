"""Emits the vector instructions for one statement on one core.

A value is an array of virtual addresses, one per grid element. Selecting, padding, broadcasting and transposing
therefore emit nothing; elements are gathered only when an instruction requires a contiguous row.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.machine_ir import OFFSET_BITS, MemoryOperand
from texpr.codegen.pim.resources import Resources

_MIN_CROSS_BLOCK_DISTANCE = 1 << OFFSET_BITS - 1


class VectorEmitter:
    def __init__(self, resources: Resources, core: int) -> None:
        self.resources, self.code, self.core = resources, resources.code, core
        self._gather_cache: dict[tuple[int, bytes], MemoryOperand] = {}
        self._constant_addresses: dict[bytes, int] = {}
        self._result_addresses: dict[tuple[object, ...], int] = {}
        self._receive_cache: dict[MemoryOperand, int] = {}

    def _allocate_temporary(self, label: str, size_bytes: int) -> MemoryOperand:
        return self.code.create_block(self.core, f"{self.code.stage_name}, {label}").add_segment(size_bytes)

    def get_contiguous_operand(self, addresses: Array, itemsize: int) -> MemoryOperand:
        """Return a contiguous operand of the `itemsize`-byte elements at `addresses`, gathering if necessary."""
        cache_key = itemsize, addresses.tobytes()
        if cache_key not in self._gather_cache:
            self._gather_cache[cache_key] = self._gather_elements(_fill_inactive_lanes(addresses), itemsize)
        return self._gather_cache[cache_key]

    def _gather_elements(self, addresses: Array, itemsize: int) -> MemoryOperand:
        runs = [
            (
                start_index,
                self.code.create_operand(int(addresses[start_index]), itemsize, run_length, stride),
                run_length,
                stride,
            )
            for start_index, run_length, stride in _find_strided_runs(addresses, itemsize)
        ]
        _, first_operand, _, first_stride = runs[0]
        if len(runs) == 1 and first_stride == itemsize:
            return first_operand
        gathered_operand = self._allocate_temporary("gathered", len(addresses) * itemsize)
        for start_index, source_operand, run_length, stride in runs:
            destination_operand = gathered_operand._replace(offset=start_index * itemsize)
            if stride == itemsize:
                self.code.add_writer(destination_operand, "lmv", rs1=source_operand, size=run_length * itemsize)
            else:
                self.code.add_writer(
                    destination_operand,
                    "vmv",
                    (8 * itemsize, 8 * itemsize),
                    rs1=source_operand,
                    rs2=stride // itemsize,
                    len=run_length,
                )
        return gathered_operand

    def emit_row_instructions(
        self,
        instruction_name: str,
        operands: Sequence[Array],
        bit_widths: tuple[int, int],
        fields: Mapping[str, int] | None = None,
        result_length: int | None = None,
    ) -> Array:
        """Emit the instruction `instruction_name` once per row, over the lanes that are active in all `operands`.

        Return the result addresses. `result_length` is the number of results per row if the instruction is not
        element-wise.
        """
        itemsize, result_itemsize = bit_widths[0] // 8, bit_widths[1] // 8
        active_mask = reduce(np.logical_and, (operand != 0 for operand in operands))
        is_row_active, lane_count = active_mask.any(1), active_mask.shape[1]
        start_lanes, stop_lanes = active_mask.argmax(1), lane_count - active_mask[:, ::-1].argmax(1)
        lane_offsets = np.arange(lane_count) - start_lanes[:, None]
        operand_iterators = [
            self._iterate_row_operands(
                np.where(active_mask, operand, 0), itemsize, start_lanes, stop_lanes, lane_offsets
            )
            for operand in operands
        ]
        block, start_addresses = (
            self.code.create_block(self.core, f"{self.code.stage_name}, {instruction_name}"),
            np.zeros(len(active_mask), np.int64),
        )
        for row_index, vector_length, *row_operands in zip(
            np.flatnonzero(is_row_active).tolist(),
            (stop_lanes - start_lanes)[is_row_active].tolist(),
            *operand_iterators,
        ):
            instruction_operands: dict[str, MemoryOperand | int] = {
                **dict(zip(("rs1", "rs2"), row_operands)),
                "len": vector_length,
                **(fields or {}),
            }
            cache_key = instruction_name, bit_widths, *instruction_operands.values()
            if (start_address := self._result_addresses.get(cache_key)) is None:
                destination_operand = block.add_segment((result_length or vector_length) * result_itemsize)
                self.code.add_writer(destination_operand, instruction_name, bit_widths, **instruction_operands)
                start_address = destination_operand.address
                # Reuse unary results, such as casts in overlapping windows. Reusing others would extend live ranges.
                if len(row_operands) == 1:
                    self._result_addresses[cache_key] = start_address
            start_addresses[row_index] = start_address
        if result_length:
            active_mask, lane_offsets = is_row_active[:, None], np.arange(result_length)
        return np.asarray(np.where(active_mask, start_addresses[:, None] + lane_offsets * result_itemsize, 0))

    def _iterate_row_operands(
        self, operand: Array, itemsize: int, start_lanes: Array, stop_lanes: Array, lane_offsets: Array
    ) -> Iterator[MemoryOperand]:
        first_addresses = operand[np.arange(len(operand)), start_lanes]
        is_dense = ((operand == first_addresses[:, None] + lane_offsets * itemsize) | (operand == 0)).all(1)
        for row_index, (first_address, start_lane, stop_lane, is_row_dense) in enumerate(
            zip(*(row_values.tolist() for row_values in (first_addresses, start_lanes, stop_lanes, is_dense)))
        ):
            if first_address:
                yield (
                    self.code.create_operand(first_address, (stop_lane - start_lane) * itemsize)
                    if is_row_dense
                    else self.get_contiguous_operand(operand[row_index, start_lane:stop_lane], itemsize)
                )

    def emit_constant(self, values: Array, active_mask: Array) -> Array:
        values = np.atleast_2d(values)
        values = np.broadcast_to(values, (len(values), active_mask.shape[1]))
        row_indices = np.flatnonzero(active_mask.any(1) if len(values) > 1 else active_mask.any())
        start_addresses = np.zeros((len(values), 1), np.int64)
        start_addresses[row_indices, 0] = [
            self._emit_constant_row(values[row_index].tobytes(), values.itemsize) for row_index in row_indices
        ]
        return np.asarray(np.where(active_mask, start_addresses + np.arange(active_mask.shape[1]) * values.itemsize, 0))

    def _emit_constant_row(self, row_bytes: bytes, itemsize: int) -> int:
        if row_bytes not in self._constant_addresses:
            element_count = len(row_bytes) // itemsize
            if (
                element_count > 1
                and row_bytes == row_bytes[:itemsize] * element_count
                and len(set(row_bytes[:itemsize])) > 1
            ):
                operand = self.get_contiguous_operand(
                    np.full(element_count, self._emit_constant_row(row_bytes[:itemsize], itemsize)), itemsize
                )
            elif row_bytes == row_bytes[:1] * len(row_bytes):
                self.code.add_writer(
                    operand := self._allocate_temporary("constant", len(row_bytes)),
                    "lldi",
                    imm=row_bytes[0],
                    size=len(row_bytes),
                )
            else:
                source_address = self.resources.intern_constant(row_bytes)
                self.code.add_writer(
                    operand := self._allocate_temporary("constant", len(row_bytes)),
                    "ld",
                    rs1=source_address,
                    size=len(row_bytes),
                )
            self._constant_addresses[row_bytes] = operand.address
        return self._constant_addresses[row_bytes]

    def iterate_segments(self, addresses: Array) -> Iterator[tuple[MemoryOperand, Array]]:
        """Yield each segment that contains some of the 1-D `addresses`, with their indices in `addresses`."""
        sort_order = np.argsort(addresses, kind="stable")
        sorted_addresses = addresses[sort_order]
        start_index = int(np.searchsorted(sorted_addresses, 1))
        while start_index < len(sorted_addresses):
            first_byte = self.code.create_operand(int(sorted_addresses[start_index]), 1)
            block = first_byte.block
            stop_index = int(
                np.searchsorted(sorted_addresses, block.address + block.segment_offsets[first_byte.first_segment + 1])
            )
            yield block.get_segment(first_byte.first_segment), sort_order[start_index:stop_index]
            start_index = stop_index

    def fetch_remote_values(self, addresses: Array) -> Array:
        """Return addresses on this core for the values at `addresses`, emitting a `recv` for each remote segment."""
        blocks = (
            self.code.get_block(block_index << OFFSET_BITS)
            for block_index in np.unique(addresses >> OFFSET_BITS).tolist()
        )
        if all(block.core == self.core or not block.address for block in blocks):
            return addresses
        local_addresses = addresses.flatten()
        for source_operand, element_indices in self.iterate_segments(addresses.ravel()):
            if source_operand.block.core != self.core:
                local_addresses[element_indices] += self._receive_segment(source_operand) - source_operand.address
        return local_addresses.reshape(addresses.shape)

    def _receive_segment(self, source_operand: MemoryOperand) -> int:
        if source_operand not in self._receive_cache:
            sender_core, size_bytes = (
                source_operand.block.core,
                source_operand.block.segment_offsets[source_operand.first_segment + 1] - source_operand.offset,
            )
            destination_operand = self._allocate_temporary("received", size_bytes)
            destination_operand.block.pending_writers[0].append(
                self.code.create_instruction(sender_core, "send", rs1=source_operand, core=self.core, size=size_bytes)
            )
            self.code.add_writer(destination_operand, "recv", core=sender_core, size=size_bytes)
            self._receive_cache[source_operand] = destination_operand.address
        return self._receive_cache[source_operand]


def _fill_inactive_lanes(addresses: Array) -> Array:
    """Replace each 0 in `addresses` with the previous lane's address, so that no uninitialized memory is read."""
    if addresses.all():
        return addresses
    filled_addresses: Array = addresses[np.maximum.accumulate(np.where(addresses != 0, np.arange(len(addresses)), 0))]
    return filled_addresses


def _find_strided_runs(addresses: Array, itemsize: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start index, length and stride of each constant-stride run in `addresses`."""
    strides = np.diff(addresses)
    run_end_indices = [*(np.flatnonzero(strides[1:] != strides[:-1]) + 1).tolist(), len(strides)]

    def compute_run_length(run_start: int) -> int:
        return (
            run_end_indices[bisect_right(run_end_indices, run_start)] - run_start + 1
            if run_start < len(strides) and abs(strides[run_start]) < _MIN_CROSS_BLOCK_DISTANCE
            else 1
        )

    start_index = 0
    while start_index < len(addresses):
        run_length = compute_run_length(start_index)
        if run_length == 2 and compute_run_length(start_index + 1) > 2:
            run_length = 1  # The second element starts a longer run.
        yield start_index, run_length, int(strides[start_index]) if run_length > 1 else itemsize
        start_index += run_length
