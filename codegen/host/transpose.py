"""Implements strided accesses with dense accesses and shuffles.

Lanes that are `stride` elements apart form the rows of a matrix, and accesses at adjacent offsets form its columns.
Each two-vector shuffle halves the columns and doubles the rows in a vector, until each vector holds one column. This
handles both the deinterleaving of even and odd elements in pooling and a full in-register transposition.

AVX2 shuffles are fast only within 16 bytes. On AVX2, each 16-byte group of lanes is therefore loaded separately, and
the same shuffles apply to all groups.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from texpr.codegen.host.address import Address
from texpr.codegen.host.llvm_builder import Value
from texpr.codegen.host.memory import Mask, MemoryEmitter
from texpr.ir.affine import AffineForm

_MAX_ACCESSES_PER_COLUMN = 5
"""The number of dense accesses per column above which a gather or scatter is faster."""
_AVX2_GROUP_BYTES = 16

ElementIndex = tuple[int, int]
SubMatrix = tuple[Value, dict[ElementIndex, int]]
"""A vector, and a map from each (row, column) of a lane group to its lane index within the group."""


@dataclass
class TransposeTile:
    """At most `max_column_count` adjacent columns that start at `origin_offset`, with one row for each lane."""

    memory_emitter: MemoryEmitter
    address: Address
    lane_count: int
    group_lane_count: int  # the size of a lane group; no shuffle crosses groups
    max_column_count: int
    origin_offset: int
    columns: list[int]  # the offset of each column from `origin_offset`
    submatrices: dict[tuple[int, int, int], SubMatrix] = field(default_factory=dict)

    def _list_elements(self, row: int, row_count: int, column: int) -> list[ElementIndex]:
        columns = [c for c in self.columns if column <= c < column + self.group_lane_count // row_count]
        return [(r, c) for r in range(row, row + row_count) for c in columns]

    def _compute_memory_layout(self, row: int) -> dict[ElementIndex, int]:
        """Return the lane index of each element in the dense access that starts at `row`."""
        stride = self.address.stride or 0
        return {
            (r, c): (r - row) * stride + c
            for r, c in self._list_elements(row, self.group_lane_count // self.max_column_count, 0)
        }

    def _emit_row_access(self, row: int, mask: Mask) -> tuple[AffineForm, Mask]:
        """Return the start offset and the mask of the dense access at `row`, which may be in any group."""
        lane_rows = {lane_index: row + r for (r, _), lane_index in self._compute_memory_layout(0).items()}
        start_offset = AffineForm(self.address.base.terms, self.origin_offset + row * (self.address.stride or 0))
        return start_offset, self.memory_emitter.emit_element_mask(
            mask, [lane_rows.get(lane_index) for lane_index in range(self.group_lane_count)]
        )

    def _emit_merge(self, a: SubMatrix, b: SubMatrix, layout: Mapping[ElementIndex, int]) -> SubMatrix:
        source_lanes = {**a[1], **{element: lane + self.lane_count for element, lane in b[1].items()}}
        group_starts = range(0, self.lane_count, self.group_lane_count)
        lane_indices = {
            group_start + lane_index: group_start + source_lanes[element]
            for element, lane_index in layout.items()
            for group_start in group_starts
        }
        return self.memory_emitter.builder.emit_shuffle(
            a[0], b[0], [lane_indices.get(lane) for lane in range(self.lane_count)]
        ), dict(layout)

    def _compute_row_major_layout(self, row: int, row_count: int, column: int) -> dict[ElementIndex, int]:
        return {
            (r, c): (r - row) * (self.group_lane_count // row_count) + c - column
            for r, c in self._list_elements(row, row_count, column)
        }

    def emit_column_load(self, offset: int, mask: Mask) -> Value:
        return self._emit_load_submatrix(0, self.group_lane_count, offset - self.origin_offset, mask)[0]

    def _emit_load_submatrix(self, row: int, row_count: int, column: int, mask: Mask) -> SubMatrix:
        key, column_count, memory_emitter = (
            (row, row_count, column),
            self.group_lane_count // row_count,
            self.memory_emitter,
        )
        if key in self.submatrices:
            return self.submatrices[key]
        if column_count == self.max_column_count:
            accesses = (
                self._emit_row_access(group_row, mask)
                for group_row in range(row, self.lane_count, self.group_lane_count)
            )
            vectors = [
                memory_emitter.emit_dense_load(self.address.buffer, start_offset, self.group_lane_count, access_mask)
                for start_offset, access_mask in accesses
            ]
            submatrix = memory_emitter.builder.emit_concatenation(vectors), self._compute_memory_layout(row)
        else:
            parent_column = column - column % (2 * column_count)
            upper_submatrix, lower_submatrix = (
                self._emit_load_submatrix(r, row_count // 2, parent_column, mask) for r in (row, row + row_count // 2)
            )
            submatrix = self._emit_merge(upper_submatrix, lower_submatrix, self._compute_row_major_layout(*key))
        return self.submatrices.setdefault(key, submatrix)

    def emit_column_stores(self, values: Mapping[int, Value], mask: Mask) -> None:
        """Store `values`, which maps the offset of each column to its vector."""
        memory_emitter, row_count = self.memory_emitter, self.group_lane_count // self.max_column_count
        for column in self.columns:
            value = memory_emitter.emit_shuffle_barrier(values[self.origin_offset + column])
            self.submatrices[0, self.group_lane_count, column] = (
                value,
                self._compute_row_major_layout(0, self.group_lane_count, column),
            )
        # If the columns have no gaps, every non-final store may overlap the next, which avoids a slow masked store.
        may_overrun = mask is None and len(self.columns) == self.address.stride and memory_emitter.host.isa_level < 3
        for row in range(0, self.lane_count, row_count):
            (start_offset, access_mask), row_in_group = self._emit_row_access(row, mask), row % self.group_lane_count
            value, _ = self._emit_store_submatrix(row_in_group, row_count, 0, self._compute_memory_layout(row_in_group))
            if self.group_lane_count < self.lane_count:
                value = memory_emitter.builder.emit_shuffle(
                    value, None, range(row - row_in_group, row - row_in_group + self.group_lane_count)
                )
            is_overwritten = may_overrun and row + row_count < self.lane_count
            memory_emitter.emit_dense_store(
                self.address.buffer, start_offset, value, None if is_overwritten else access_mask
            )

    def _emit_store_submatrix(
        self, row: int, row_count: int, column: int, layout: Mapping[ElementIndex, int] | None = None
    ) -> SubMatrix:
        key = row, row_count, column
        if key not in self.submatrices:
            parent_row, half_column_count = row - row % (2 * row_count), self.group_lane_count // row_count // 2
            half_submatrices = [
                self._emit_store_submatrix(parent_row, 2 * row_count, c)
                for c in (column, column + half_column_count)
                if self._list_elements(parent_row, 2 * row_count, c)
            ]
            self.submatrices[key] = self._emit_merge(
                half_submatrices[0], half_submatrices[-1], layout or self._compute_row_major_layout(*key)
            )
        return self.submatrices[key]


def _group_offsets_by_span(offsets: Iterable[int], max_span: int) -> list[list[int]]:
    groups: list[list[int]] = []
    for offset in sorted(set(offsets)):
        if not groups or offset >= groups[-1][0] + max_span:
            groups.append([])
        groups[-1].append(offset)
    return groups


def plan_transpose_tiles(
    memory_emitter: MemoryEmitter, address: Address, lane_count: int, offsets: Iterable[int]
) -> dict[int, TransposeTile]:
    """Return the tile for each of `offsets`, in the row of `address`, for which a transposition is profitable."""
    stride = address.stride or 0
    max_column_count = min(1 << (stride - 1).bit_length(), lane_count)
    group_lane_count = (
        min(_AVX2_GROUP_BYTES // address.buffer.dtype.size_bytes, lane_count)
        if memory_emitter.host.isa_level == 2
        else lane_count
    )
    tiles_by_offset: dict[int, TransposeTile] = {}
    for offset_group in _group_offsets_by_span(offsets, min(max_column_count, stride)):
        for tile_offsets in (
            _group_offsets_by_span(offset_group, group_lane_count)
            if max_column_count <= _MAX_ACCESSES_PER_COLUMN * len(offset_group)
            else ()
        ):
            columns = [offset - tile_offsets[0] for offset in tile_offsets]
            tiles_by_offset |= dict.fromkeys(
                tile_offsets,
                TransposeTile(
                    memory_emitter,
                    address,
                    lane_count,
                    group_lane_count,
                    min(max_column_count, group_lane_count),
                    tile_offsets[0],
                    columns,
                ),
            )
    return tiles_by_offset
