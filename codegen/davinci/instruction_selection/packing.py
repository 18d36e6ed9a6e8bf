"""Copy unaligned rows that are adjacent in global memory as one contiguous run, and pack or unpack them in UB."""

import math
from collections.abc import Callable

from texpr.codegen.accelerator.rounding import divide_ceil, round_up
from texpr.codegen.davinci.cost import emit_cheapest_alternative
from texpr.codegen.davinci.instruction_selection.dma import copy_from_global_memory
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.instruction_selection.tile_transpose import TRANSPOSE_TILE_SIZE, transpose_tiles
from texpr.codegen.davinci.instruction_selection.views import allocate_view, substitute_point
from texpr.codegen.davinci.machine_ir import (
    FlatBuffer,
    MachineIRBuilder,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    offset_address,
)
from texpr.ir.dtypes import UNSIGNED_DTYPES
from texpr.ir.expr import ONE, ZERO, Load, Var, create_axis
from texpr.ir.simplify import simplify_node

_MAX_SMALL_BUFFER_BYTES = 16384
"""The maximum size of a buffer in which more than half of the rows may be padding."""
TRANSPOSE_COST_WEIGHT = 2
"""The minimum speedup of transposes over DMA. Transposes occupy the vector pipe, whereas DMA overlaps with it."""


class RowPacking:
    """The rows of `domain` in two layouts: packed, as in `access`, and padded, so that each row is block-aligned.

    Both layouts are split into 16 strips of whole periods. A period is the smallest number of packed rows that ends on
    a block boundary. One transpose makes each element of a strip a block, and a second gathers the blocks in the order
    of the other layout.
    """

    def __init__(self, access: Load, domain: IterationDomain, lane: Var) -> None:
        self.dtype, self.name, self.lane, self.row_length = access.dtype, access.buffer.name, lane, domain[lane][1].hi
        self.pitch = round_up(self.row_length, get_block_lane_count(self.dtype))
        self.rows_per_period = get_block_lane_count(self.dtype) // math.gcd(
            self.row_length, get_block_lane_count(self.dtype)
        )
        self.row_index, row_count, merged_variables = ZERO, ONE, list[Var]()
        for var in sorted(domain.drop_axes(lane), key=lambda var: get_stride(access, var)):
            if row_count.is_const and get_stride(access, var) == row_count.integer_value * self.row_length:
                self.row_index = self.row_index + (var - domain[var][0]) * row_count
                row_count = simplify_node(row_count * domain.get_extent(var))
                merged_variables.append(var)
        self.run_row_count = math.prod(len(domain.get_value_range(var)) for var in merged_variables)
        self.run_axis = create_axis("run", self.run_row_count * self.row_length)
        outer_domain = domain.drop_axes(lane, *merged_variables)
        self.run_domain = outer_domain.set_range(self.run_axis, 0, row_count * self.row_length)
        self.run_element = offset_address(
            substitute_point(access, {var: domain[var][0] for var in (lane, *merged_variables)}), self.run_axis
        )
        self.first_row, total_row_count = ZERO, round_up(self.run_row_count, self.rows_per_period)
        for var in reversed(list(outer_domain)):
            self.first_row = self.first_row + (var - domain.get_value_range(var).start) * total_row_count
            total_row_count = total_row_count * len(domain.get_value_range(var))
        self.period_count = divide_ceil(total_row_count, TRANSPOSE_TILE_SIZE * self.rows_per_period)

    @staticmethod
    def from_access(access: Load, domain: IterationDomain, lane: Var) -> RowPacking | None:
        start, stop = domain[lane]
        if (
            start is not ZERO
            or not stop.is_const
            or stop.integer_value <= 0
            or stop.integer_value % get_block_lane_count(access.dtype) == 0
        ):
            return None
        packing = RowPacking(access, domain, lane)
        return packing if packing.run_row_count > 1 else None

    @property
    def is_transposable(self) -> bool:
        used_row_count = self.run_domain.point_count // self.row_length
        is_small = self._padded_row_count * self.pitch * self.dtype.size_bytes <= _MAX_SMALL_BUFFER_BYTES
        return self.dtype.size_bytes > 1 and (is_small or self._padded_row_count <= 2 * used_row_count)

    @property
    def _padded_row_count(self) -> int:
        return TRANSPOSE_TILE_SIZE * self.period_count * self.rows_per_period

    def allocate_buffer(self, builder: MachineIRBuilder, pitch: int) -> FlatBuffer:
        return builder.allocate_scratch_buffer(self.name, self.dtype, self._padded_row_count * pitch)

    def get_element(self, buffer: FlatBuffer, pitch: int) -> Load:
        """Return the element of `buffer`, whose rows are `pitch` elements apart, at each point of the domain."""
        return simplify_node(buffer[(self.first_row + self.row_index) * pitch + self.lane])

    def get_run_element(self, packed_buffer: FlatBuffer) -> Load:
        return simplify_node(packed_buffer[self.first_row * self.row_length + self.run_axis])

    def change_pitch(
        self, builder: MachineIRBuilder, source_buffer: FlatBuffer, source_pitch: int, result_pitch: int
    ) -> FlatBuffer:
        """Return a copy of `source_buffer` with the row pitch changed from `source_pitch` to `result_pitch`."""
        result_buffer = self.allocate_buffer(builder, result_pitch)
        halfword_dtype = UNSIGNED_DTYPES[16]
        halfword_count = self.dtype.size_bytes // 2
        source_pitch = source_pitch * halfword_count
        result_pitch = result_pitch * halfword_count
        rows_per_strip = self.period_count * self.rows_per_period
        transposed_buffer = builder.allocate_scratch_buffer(
            "transposed", halfword_dtype, TRANSPOSE_TILE_SIZE * rows_per_strip * source_pitch
        )
        source_buffer.is_zero_initialized = True
        strip, offset = create_axis("strip", TRANSPOSE_TILE_SIZE), create_axis("at", rows_per_strip * source_pitch)
        strip_element = simplify_node(
            source_buffer.get_alias(halfword_dtype)[strip * rows_per_strip * source_pitch + offset]
        )
        transpose_tiles(
            builder,
            simplify_node(transposed_buffer[offset * TRANSPOSE_TILE_SIZE + strip]),
            strip_element,
            IterationDomain.from_axes([offset, strip]),
            strip,
            offset,
        )
        period = create_axis("period", self.period_count)
        block = create_axis("i", self.rows_per_period * result_pitch // TRANSPOSE_TILE_SIZE)
        lane = create_axis("lane", TRANSPOSE_TILE_SIZE)
        first_row, element_index = period * self.rows_per_period, block * TRANSPOSE_TILE_SIZE + lane
        gathered_element = transposed_buffer[
            (
                (first_row + element_index // result_pitch) * source_pitch
                + (element_index % result_pitch).min(self.row_length * halfword_count - 1)
            )
            * TRANSPOSE_TILE_SIZE
            + strip
        ]
        target = result_buffer.get_alias(halfword_dtype)[
            (strip * rows_per_strip + first_row) * result_pitch + element_index
        ]
        transpose_tiles(
            builder,
            simplify_node(target),
            simplify_node(gathered_element),
            IterationDomain.from_axes([period, block, strip, lane]),
            lane,
            strip,
        )
        return result_buffer


def load_rows(builder: MachineIRBuilder, load: Load, domain: IterationDomain, lane: Var) -> Load:
    """Copy `load`, which is in global memory and contiguous along `lane`, to UB, and return its view."""

    def copy_row_by_row() -> Load:
        copy_from_global_memory(
            builder, view := allocate_view(builder, load.buffer.name, load.dtype, domain, lane), load, domain, lane
        )
        return view

    return emit_cheapest_load(builder, copy_row_by_row, load, domain, lane)


def emit_cheapest_load(
    builder: MachineIRBuilder, copy_row_by_row: Callable[[], Load], load: Load, domain: IterationDomain, lane: Var
) -> Load:
    """Return a view of `load` from `copy_row_by_row`, unless a packed copy has a lower weighted cost."""
    packing = RowPacking.from_access(load, domain, lane)
    if packing is None or not packing.is_transposable or get_flat_buffer(load).root.is_contended:
        return copy_row_by_row()
    return emit_cheapest_alternative(
        builder, {copy_row_by_row: 1, lambda: _load_and_unpack_rows(builder, packing): TRANSPOSE_COST_WEIGHT}
    )


def _load_and_unpack_rows(builder: MachineIRBuilder, packing: RowPacking) -> Load:
    packed_buffer = packing.allocate_buffer(builder, packing.row_length)
    copy_from_global_memory(
        builder, packing.get_run_element(packed_buffer), packing.run_element, packing.run_domain, packing.run_axis
    )
    return packing.get_element(
        packing.change_pitch(builder, packed_buffer, packing.row_length, packing.pitch), packing.pitch
    )
