"""Assign each buffer a memory scope and a layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.davinci.kernels import KernelBody, collect_read_buffers, has_parallel_loop
from texpr.codegen.davinci.machine import FRACTAL_ROWS, MAX_CORES
from texpr.codegen.davinci.machine_ir import CORE_INDEX, FlatBuffer, get_block_lane_count
from texpr.ir.dtypes import DType
from texpr.ir.expr import ZERO, Buffer, Load, Node, collect_loads, create_const
from texpr.ir.layout import StridedLayout, compute_row_major_strides
from texpr.ir.simplify import map_loads
from texpr.ir.statements import (
    Allocate,
    SortStatement,
    TileAssign,
    collect_written_buffers,
    get_expressions,
    iterate_statements,
)


def get_static_shape(buffer: Buffer) -> list[int]:
    return [extent.integer_value for extent in buffer.shape]


@dataclass(frozen=True)
class FractalLayout:
    """The cube unit's layout, `[column // fractal_width][row][column % fractal_width]`.

    `row` linearizes all axes except `column_dim`.
    """

    flat_buffer: FlatBuffer
    column_dim: int
    fractal_width: int
    row_strides: tuple[int, ...]  # The stride at `column_dim` is 0.
    row_count: int
    column_count: int

    def compute_row_index(self, index: Sequence[Node]) -> Node:
        return StridedLayout(self.row_strides).compute_offset(index)

    def get_element(self, row: Node, column: Node) -> Load:
        """Return the element at `row` and `column`, which must be a multiple of `fractal_width`."""
        return self.flat_buffer[column * self.row_count + row * self.fractal_width]


class Storage:
    def __init__(self, kernel: KernelBody, max_resident_bytes: int) -> None:
        """Place each core-private buffer of at most `max_resident_bytes` in UB, unless the schedule sets its scope."""
        body, self.kernel, self.max_resident_bytes = kernel.body, kernel, max_resident_bytes
        tile_expressions = [
            node
            for stmt in iterate_statements(body)
            if isinstance(stmt, TileAssign | SortStatement)
            for node in get_expressions(stmt)
        ]
        self.scalar_only_buffers = {stmt.buffer for stmt in iterate_statements(body) if isinstance(stmt, Allocate)} - {
            load.buffer for load in collect_loads(tile_expressions)
        }
        self.flat_layouts: dict[Buffer, tuple[FlatBuffer, StridedLayout]] = {}
        self.fractal_layouts: dict[Buffer, FractalLayout] = {}
        self.row_lengths: dict[Buffer, int] = {}  # Each value is a buffer's row length without padding.
        self.written_buffers, self.read_buffers = collect_written_buffers(body), collect_read_buffers(body)
        self.core_count = MAX_CORES if has_parallel_loop(body) else 1

    def is_shared(self, buffer: Buffer) -> bool:
        return buffer in self.kernel.shared_buffers or buffer.is_constant

    def is_register(self, buffer: Buffer) -> bool:
        return not buffer.shape and not self.is_shared(buffer) and buffer.scope in ("global", "local")

    def get_flat_buffer(self, buffer: Buffer) -> FlatBuffer:
        if buffer not in self.flat_layouts:
            self.flat_layouts[buffer] = self._compute_flat_layout(buffer)
        return self.flat_layouts[buffer][0]

    def _compute_flat_layout(self, buffer: Buffer) -> tuple[FlatBuffer, StridedLayout]:
        shape, scope, lane_count = get_static_shape(buffer), buffer.scope, get_block_lane_count(buffer.dtype)
        if self.is_shared(buffer):
            flat_buffer = FlatBuffer(buffer.name, (create_const(math.prod(shape)),), buffer.dtype, shared_buffer=buffer)
            flat_buffer.is_read_only = buffer not in self.written_buffers
            flat_buffer.is_contended = self.core_count > 1 and not flat_buffer.is_read_only
            flat_buffer.is_written_once = buffer in self.kernel.outputs and buffer not in self.read_buffers
            return flat_buffer, StridedLayout(compute_row_major_strides(shape))
        # Pad rows to a block boundary, because vector operands must be block-aligned.
        innermost_dim = max((dim for dim, length in enumerate(shape) if length > 1), default=None)
        padded_shape = [
            round_up(extent, lane_count) if dim == innermost_dim and buffer not in self.scalar_only_buffers else extent
            for dim, extent in enumerate(shape)
        ]
        element_count = round_up(math.prod(padded_shape), lane_count)
        has_explicit_scope = scope not in ("global", "local")
        if has_explicit_scope or element_count * buffer.dtype.size_bytes <= self.max_resident_bytes:
            flat_buffer = FlatBuffer(
                buffer.name,
                (create_const(element_count),),
                buffer.dtype,
                scope=scope if has_explicit_scope else "ub",
                is_double_buffered=buffer.is_double_buffered,
            )
            flat_buffer.is_temporary, base_offset = not has_explicit_scope and not buffer.is_double_buffered, ZERO
        else:
            flat_buffer, base_offset = self.create_per_core_buffer(buffer.name, buffer.dtype, element_count)
        if innermost_dim is not None:
            self.row_lengths[flat_buffer] = shape[innermost_dim]
        return flat_buffer, StridedLayout(compute_row_major_strides(padded_shape), base_offset)

    def create_per_core_buffer(self, name: str, dtype: DType, element_count: int) -> tuple[FlatBuffer, Node]:
        """Return a global buffer with `element_count` elements per core, and the current core's offset in it.

        One block of padding separates the regions of adjacent cores.
        """
        elements_per_core = element_count + get_block_lane_count(dtype)
        return FlatBuffer(
            name, (create_const(elements_per_core * self.core_count),), dtype
        ), CORE_INDEX * elements_per_core if self.core_count > 1 else ZERO

    def assign_fractal_layout(
        self,
        buffer: Buffer,
        column_dim: int,
        row_dims: Sequence[int],
        fractal_width: int,
        row_multiple: int = FRACTAL_ROWS,
    ) -> FractalLayout:
        """Assign `buffer` a fractal layout. `row_dims` vary fastest, and are padded together to `row_multiple`."""
        shape, strides = get_static_shape(buffer), dict.fromkeys(range(len(buffer.shape)), 0)
        row_count = 1
        for dim in reversed(row_dims):
            strides[dim], row_count = row_count, row_count * shape[dim]
        row_count = round_up(max(row_count, 1), row_multiple)
        for dim in reversed([dim for dim in strides if dim not in (column_dim, *row_dims)]):
            strides[dim], row_count = row_count, row_count * shape[dim]
        flat_buffer, column_count = (
            self.get_flat_buffer(buffer),
            round_up(shape[column_dim] if shape else 1, fractal_width),
        )
        flat_buffer.shape = (create_const(row_count * column_count),)
        self.fractal_layouts[buffer] = FractalLayout(
            flat_buffer, column_dim, fractal_width, tuple(strides.values()), row_count, column_count
        )
        return self.fractal_layouts[buffer]

    def flatten_loads(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        def flatten_load(load: Load) -> Load:
            if isinstance(load.buffer, FlatBuffer) or self.is_register(load.buffer):
                return load
            flat_buffer = self.get_flat_buffer(load.buffer)
            _, layout = self.flat_layouts[load.buffer]
            return flat_buffer[layout.compute_offset(load.args)]

        return map_loads(nodes, flatten_load)
