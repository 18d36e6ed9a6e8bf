"""Matrix multiplication on the cube unit: load operands through L1 into L0A and L0B, then `mad` into L0C."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from texpr.analysis.accesses import collect_guarded_reads, compute_bounds_conditions
from texpr.analysis.sliding_window import SlidingWindow, create_unit_window, find_static_window
from texpr.codegen.accelerator.rounding import divide_ceil, round_up
from texpr.codegen.davinci.instruction_selection.context import SelectionContext
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.instruction_selection.mismatch import create_tensorize_error, format_axis_names
from texpr.codegen.davinci.instruction_selection.products import MatrixProduct, match_matrix_product
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import FRACTAL_ROWS
from texpr.codegen.davinci.machine_ir import FlatBuffer, get_block_lane_count, is_multiple
from texpr.codegen.davinci.storage import FractalLayout, get_static_shape
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Buffer,
    Load,
    Node,
    Var,
    collect_loads,
    create_axis,
    create_conjunction,
    create_const,
    create_select,
    iterate_postorder,
    split_conjuncts,
)
from texpr.ir.printer import format_expression
from texpr.ir.reduction import Reduce, Reduction, ReductionItem
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.statements import Allocate, TileAssign


def emit_matmul(selector: SelectionContext, tile: TileAssign) -> None:
    builder, target = selector.builder, tile.targets[0]
    reduction_item = next(
        node
        for node in iterate_postorder(tile.values, lambda node: not isinstance(node, Reduce))
        if isinstance(node, ReductionItem)
    )
    accumulator_term = next(
        (arg for arg in tile.values[0].args if target in collect_loads([arg]) and arg is not reduction_item), None
    )
    is_first_iteration = (
        TRUE if accumulator_term is None else accumulator_term.args[0] if accumulator_term.op == "select" else FALSE
    )
    reduction = Reduction.from_node(reduction_item.reduce_node)
    spatial_axes, reduction_axes = ([var for var in axes if var.hi] for axes in (tile.axes, reduction.axes))
    (term, mask_cond) = substitute_variables(
        [reduction.terms[0], reduction.where], {v: ZERO for v in reduction.axes if not v.hi}
    )
    product = match_matrix_product(term, spatial_axes, reduction_axes)
    if isinstance(product, str) or any(var.extent.hi <= 0 for var in reduction.axes):
        raise create_tensorize_error(
            tile,
            product
            if isinstance(product, str)
            else f"The reduction axes {format_axis_names(reduction.axes)} have an empty range.",
        )
    loop_axes = [var for var in (*spatial_axes, *reduction_axes) if var not in product.axes]
    outer_conds = [cond for cond in split_conjuncts(tile.cond) if cond.free_variables.isdisjoint(product.axes)]
    with (
        emit_serial_loops(builder, IterationDomain.from_axes(loop_axes), loop_axes),
        builder.emit_if(create_conjunction(outer_conds)),
    ):
        is_first_iteration = simplify_node(
            is_first_iteration & create_conjunction(var <= 0 for var in reduction_axes if var in loop_axes)
        )
        product = _mask_operands(
            tile, product, [cond for cond in split_conjuncts(tile.cond) if cond not in outer_conds], mask_cond
        )
        _MatmulEmitter(selector, tile, product).emit_instructions(is_first_iteration)


def _mask_operands(
    tile: TileAssign, product: MatrixProduct, result_conds: Sequence[Node], mask_cond: Node
) -> MatrixProduct:
    """Return `product` with masked-out operand elements set to zero, because the cube multiplies whole fractals."""
    a_conds, b_conds = split_conjuncts(mask_cond), split_conjuncts(mask_cond)
    if any(not cond.free_variables.isdisjoint((*product.row_axes, product.column_axis)) for cond in a_conds):
        raise create_tensorize_error(
            tile,
            f"The reduction mask {format_expression(mask_cond)} depends on an output index,"
            " so mad would read masked terms.",
        )
    for cond in result_conds:
        if product.column_axis in cond.free_variables and not cond.free_variables.isdisjoint(product.row_axes):
            raise create_tensorize_error(
                tile, f"The result region where {format_expression(cond)} holds is not rectangular."
            )
        (b_conds if product.column_axis in cond.free_variables else a_conds).append(cond)
    if product.windows:
        # An input row is shared by several windows, so guard it with its own bounds instead of `result_conds`.
        reduction_conds = [cond for cond in a_conds if cond not in result_conds]
        a_conds = reduction_conds + [
            cond
            for read in collect_guarded_reads([product.a])
            for cond in compute_bounds_conditions(read.load)
            if cond not in read.guards
        ]
    a, b = (
        simplify_node(create_select(create_conjunction(conds), x, 0))
        for conds, x in ((a_conds, product.a), (b_conds, product.b))
    )
    return replace(product, a=a, b=b)


@dataclass(frozen=True)
class _L1Operand:
    """A matrix operand in L1: its first fractal, and the pitch of each axis in fractals."""

    first_fractal: Node
    outer_pitch: int
    depth_pitch: int
    is_transposed: bool


class _MatmulEmitter:
    def __init__(self, selector: SelectionContext, tile: TileAssign, product: MatrixProduct) -> None:
        self.selector, self.builder, self.tile, self.product = selector, selector.builder, tile, product
        self.target, self.fractal_width = tile.targets[0], get_block_lane_count(product.a.dtype)
        self.m, self.n = math.prod(var.hi + 1 for var in product.row_axes), product.column_axis.hi + 1
        self.uses_img2col = bool(product.windows) or len(product.row_axes) > 1
        tap_count = math.prod(window.tap.hi + 1 for window in product.windows)
        self.k = (
            round_up(product.depth_axis.hi + 1, self.fractal_width) * tap_count
            if self.uses_img2col
            else product.depth_axis.hi + 1
        )
        self.row_fractal_count, self.column_fractal_count = (
            divide_ceil(self.m, FRACTAL_ROWS),
            divide_ceil(self.n, FRACTAL_ROWS),
        )
        self.depth_fractal_count, self.fractal_elements = (
            divide_ceil(self.k, self.fractal_width),
            FRACTAL_ROWS * self.fractal_width,
        )

    def emit_instructions(self, is_first_iteration: Node) -> None:
        builder, product = self.builder, self.product
        if self.k > (max_depth := INSTRUCTIONS["mad"].get_field_limit("k")):
            reason = (
                f"The reduction extent is {self.k:,}, but the limit of mad is {max_depth:,}. Split the reduction axis."
            )
            raise create_tensorize_error(self.tile, reason)
        layout, first_row, first_column = self._compute_result_position()
        is_full_height = (
            layout.row_count == self.row_fractal_count * FRACTAL_ROWS
            and simplify_node(first_column + self.n <= layout.column_count) is TRUE
        )
        layout.flat_buffer.is_zero_initialized |= (
            not is_full_height or layout.column_count > self.column_fractal_count * FRACTAL_ROWS
        )
        buffer_name = self.target.buffer.name
        a = builder.allocate_scratch_buffer(
            f"{buffer_name}.a",
            product.a.dtype,
            self.row_fractal_count * self.depth_fractal_count * self.fractal_elements,
            "l0a",
        )
        b = builder.allocate_scratch_buffer(
            f"{buffer_name}.b",
            product.b.dtype,
            self.column_fractal_count * self.depth_fractal_count * self.fractal_elements,
            "l0b",
        )
        if self.uses_img2col:
            self._load_windows(a)
        else:
            row = product.row_axes[0] if product.row_axes else create_axis("m", 1)
            self._load_l0_operand(
                a, self._prepare_l1_operand(product.a, row), self.row_fractal_count, is_depth_inner=True
            )
        b_operand = (
            self._copy_filters_to_l1()
            if self.uses_img2col
            else self._prepare_l1_operand(product.b, product.column_axis)
        )
        self._load_l0_operand(b, b_operand, self.column_fractal_count, is_depth_inner=not is_full_height)
        init_flag = is_first_iteration.cast(ZERO.dtype)
        with builder.emit_issue_group(TRUE, "cube", Compute_type="mad"):
            if is_full_height:
                builder.emit_call(
                    "mad", layout.get_element(first_row, first_column), a[0], b[0], self.m, self.k, self.n, init_flag
                )
                return
            # Result fractals are stored in column-major order, so a partial result needs one mad per column.
            with builder.emit_for(
                "column", ((layout.column_count - first_column) // FRACTAL_ROWS).min(self.column_fractal_count)
            ) as column:
                c = layout.get_element(first_row, first_column + column * FRACTAL_ROWS)
                b_column = b[column * self.depth_fractal_count * self.fractal_elements]
                row_count = (self.result_row_count - first_row % self.result_row_count).min(self.m)
                builder.emit_call("mad", c, a[0], b_column, row_count, self.k, FRACTAL_ROWS, init_flag)

    def _compute_result_position(self) -> tuple[FractalLayout, Node, Node]:
        """Return the accumulator layout, and the row and column at which this tile starts."""
        target, product, storage = self.target, self.product, self.selector.storage
        shape, axes = get_static_shape(target.buffer), [*product.row_axes, product.column_axis]
        dims = [
            [dim for dim, coordinate in enumerate(target.args) if get_affine_form(coordinate).terms.get(var) == 1]
            for var in axes
        ]
        if any(len(matching_dims) != 1 for matching_dims in dims) or len(
            {matching_dims[0] for matching_dims in dims}
        ) < len(axes):
            raise create_tensorize_error(
                self.tile,
                f"The axes {format_axis_names(axes)} do not each index a distinct dimension of {target.buffer.name}.",
            )
        *row_dims, column_dim = (matching_dims[0] for matching_dims in dims)
        layout = storage.assign_fractal_layout(target.buffer, column_dim, row_dims, FRACTAL_ROWS)
        index = substitute_variables(target.args, dict.fromkeys(axes, ZERO))
        result_height = math.prod(shape[dim] for dim in row_dims)
        self.result_row_count = create_const(round_up(result_height, FRACTAL_ROWS))
        first_row, first_column = simplify_node(layout.compute_row_index(index)), index[column_dim]
        has_full_rows = all(shape[dim] == var.hi + 1 for dim, var in list(zip(row_dims, product.row_axes))[1:])
        tile_ranges = ((self.m, result_height, first_row), (self.n, shape[column_dim], first_column))
        if not has_full_rows or not all(
            (tile_extent == full_extent or tile_extent % FRACTAL_ROWS == 0) and is_multiple(coordinate, FRACTAL_ROWS)
            for tile_extent, full_extent, coordinate in tile_ranges
        ):
            raise create_tensorize_error(
                self.tile,
                f"The {self.m} x {self.n} tile of the {result_height} x {shape[column_dim]} result in L0C"
                f" is not contiguous or not aligned to multiples of {FRACTAL_ROWS}.",
            )
        return layout, first_row, first_column

    def _copy_to_l1(self, value: Node, axes: Sequence[Var], row_multiple: int = FRACTAL_ROWS) -> FractalLayout:
        """Copy `value` to a new L1 buffer whose column axis is `axes[-1]`, and return its layout."""
        buffer = Buffer(self.target.buffer.name, tuple(var.extent for var in axes), value.dtype, scope="l1")
        layout = self.selector.storage.assign_fractal_layout(
            buffer, len(axes) - 1, range(len(axes) - 1), self.fractal_width, row_multiple
        )
        layout.flat_buffer.is_temporary = True
        for load in collect_loads([value]):
            if load.buffer.scope == "ub" and self.uses_img2col:
                self.selector.storage.get_flat_buffer(load.buffer).is_zero_initialized = True
        self.selector.emit_allocate(Allocate(buffer))
        self.selector.emit_assign(axes, buffer[axes], value)
        return layout

    def _prepare_l1_operand(self, value: Node, outer_axis: Var) -> _L1Operand:
        depth_axis = self.product.depth_axis
        if (resident_operand := self._find_l1_operand(value, outer_axis)) is not None:
            return resident_operand
        innermost_indices = [load.args[-1] for load in collect_loads([value]) if load.args]
        is_transposed = (
            value.dtype.size_bytes == 2
            and any(outer_axis in coordinate.free_variables for coordinate in innermost_indices)
            and all(depth_axis not in coordinate.free_variables for coordinate in innermost_indices)
        )
        value, (padded_outer_axis, padded_depth_axis) = _pad_with_zeros(
            value, {outer_axis: FRACTAL_ROWS, depth_axis: self.fractal_width}
        )
        layout = self._copy_to_l1(
            value, [padded_depth_axis, padded_outer_axis] if is_transposed else [padded_outer_axis, padded_depth_axis]
        )
        return _create_l1_operand(layout, ZERO, ZERO, is_transposed)

    def _find_l1_operand(self, value: Node, outer_axis: Var) -> _L1Operand | None:
        """Return `value` as an operand if the schedule placed it in L1 at a fractal boundary, otherwise None."""
        depth_axis = self.product.depth_axis
        if (
            value.op == "select"
            and depth_axis not in value.args[0].free_variables
            and outer_axis in value.args[0].free_variables
        ):
            value = value.args[1]
        if not isinstance(value, Load) or value.buffer.scope != "l1" or len(value.args) < 2:
            return None
        layout = self.selector.storage.fractal_layouts[value.buffer]
        index = substitute_variables(value.args, {outer_axis: ZERO, depth_axis: ZERO})
        index_offsets = tuple(simplify_node(coordinate - start) for coordinate, start in zip(value.args, index))
        first_row, first_column = simplify_node(layout.compute_row_index(index)), index[-1]
        for axis_pair, is_transposed in (((outer_axis, depth_axis), False), ((depth_axis, outer_axis), True)):
            is_in_bounds = (
                first_row.hi + axis_pair[0].hi < layout.row_count
                and first_column.hi + axis_pair[1].hi < layout.column_count
                and min(first_row.lo, first_column.lo) >= 0
            )
            is_aligned = is_multiple(first_row, FRACTAL_ROWS) and is_multiple(first_column, layout.fractal_width)
            if (
                index_offsets == (*[ZERO] * (len(index_offsets) - 2), *axis_pair)
                and is_in_bounds
                and is_aligned
                and (value.dtype.size_bytes == 2 or not is_transposed)
            ):
                layout.flat_buffer.is_zero_initialized |= (
                    any(length % layout.fractal_width for length in get_static_shape(value.buffer)[-2:])
                    or self.tile.cond is not TRUE
                )
                return _create_l1_operand(layout, first_row, first_column, is_transposed)
        return None

    def _load_l0_operand(
        self, dst: FlatBuffer, l1_operand: _L1Operand, outer_fractal_count: int, is_depth_inner: bool
    ) -> None:
        builder, instruction_name = self.builder, f"load_cbuf_to_c{dst.scope[-1]}"
        axes = [(outer_fractal_count, l1_operand.outer_pitch), (self.depth_fractal_count, l1_operand.depth_pitch)]
        (outer_trip_count, pitch), (repeat_count, repeat_pitch) = axes if is_depth_inner else axes[::-1]
        max_repeats = INSTRUCTIONS[instruction_name].get_field_limit("repeat")
        with (
            builder.emit_issue_group(TRUE, "dma_copy", Compute_type="load2d"),
            builder.emit_for("i", outer_trip_count) as i,
            builder.emit_chunk_loop(create_const(repeat_count), max_repeats) as (chunk_start, chunk_repeat_count),
        ):
            dst_address = dst[(i * repeat_count + chunk_start) * self.fractal_elements]
            base_index = i * pitch + chunk_start * repeat_pitch
            builder.emit_call(
                instruction_name,
                dst_address,
                l1_operand.first_fractal,
                base_index,
                chunk_repeat_count,
                repeat_pitch,
                0,
                int(l1_operand.is_transposed),
            )

    def _get_image_windows(self) -> list[SlidingWindow]:
        """Return the windows of the image's height and width axes. An axis without taps has a window of size 1."""
        windows_by_output = {window.output_axis: window for window in self.product.windows}
        row_axes = [*(create_axis("h", 1) for _ in range(2 - len(self.product.row_axes))), *self.product.row_axes]
        return [windows_by_output.get(var) or create_unit_window(var) for var in row_axes]

    def _load_windows(self, dst: FlatBuffer) -> None:
        builder, value, (height_window, width_window) = self.builder, self.product.a, self._get_image_windows()
        for window in self.product.windows:
            if (value_window := find_static_window([value], window.tap, [window.output_axis])) is None:
                raise create_tensorize_error(
                    self.tile, f"The operand reads only a subset of the taps of window axis {window.tap.name}."
                )
            (value,) = substitute_variables(value_window.operands, {value_window.element_axis: window.element_axis})
        value, (depth_axis,) = _pad_with_zeros(value, {self.product.depth_axis: self.fractal_width})
        image_height, image_width = height_window.element_axis.hi + 1, width_window.element_axis.hi + 1
        image_layout = self._copy_to_l1(
            value, [height_window.element_axis, width_window.element_axis, depth_axis], row_multiple=1
        )
        instruction_name, output_width = "img2col_cbuf_to_ca", width_window.output_axis.hi + 1
        tap_counts = [(window.tap.hi + 1) for window in (width_window, height_window)]
        window_parameters = (
            width_window.stride,
            height_window.stride,
            *tap_counts,
            width_window.dilation,
            height_window.dilation,
        )
        max_planes = max(INSTRUCTIONS[instruction_name].get_field_limit("repeat") // math.prod(tap_counts), 1)
        with builder.emit_issue_group(TRUE, "dma_copy", Compute_type="img2col"):
            builder.emit_call(
                "set_fmatrix",
                INSTRUCTIONS["set_fmatrix"].pack_fields(
                    W=image_width, H=image_height, left=0, right=0, top=0, bottom=0
                ),
            )
            with (
                builder.emit_for("i", self.row_fractal_count) as i,
                builder.emit_chunk_loop(create_ceil_div(depth_axis.hi + 1, self.fractal_width), max_planes) as (
                    plane_index,
                    plane_count,
                ),
            ):
                window_origin = (
                    i * FRACTAL_ROWS % output_width * width_window.stride,
                    i * FRACTAL_ROWS // output_width * height_window.stride,
                )
                dst_address = dst[
                    (i * self.depth_fractal_count + plane_index * math.prod(tap_counts)) * self.fractal_elements
                ]
                builder.emit_call(
                    instruction_name,
                    dst_address,
                    image_layout.flat_buffer[0],
                    0,
                    0,
                    *window_origin,
                    plane_index,
                    *window_parameters,
                    1,
                    0,
                    plane_count * math.prod(tap_counts),
                    0,
                )

    def _copy_filters_to_l1(self) -> _L1Operand:
        """Copy the filters to L1 in img2col's term order: channel planes, taps, then the channels of a plane."""
        product = self.product
        value, (column_axis, depth_axis) = _pad_with_zeros(
            product.b, {product.column_axis: FRACTAL_ROWS, product.depth_axis: self.fractal_width}
        )
        plane, channel = (
            create_axis("plane", (depth_axis.hi + 1) // self.fractal_width),
            create_axis("channel", self.fractal_width),
        )
        axes = [plane, *(window.tap for window in self._get_image_windows()), channel, column_axis]
        layout = self._copy_to_l1(
            substitute_variables([value], {depth_axis: plane * self.fractal_width + channel})[0], axes
        )
        return _create_l1_operand(layout, ZERO, ZERO, is_transposed=True)


def _create_l1_operand(layout: FractalLayout, first_row: Node, first_column: Node, is_transposed: bool) -> _L1Operand:
    pitches = 1, layout.row_count // FRACTAL_ROWS
    return _L1Operand(
        layout.get_element(first_row, first_column), *(pitches[::-1] if is_transposed else pitches), is_transposed
    )


def _pad_with_zeros(value: Node, multiples: dict[Var, int]) -> tuple[Node, list[Var]]:
    """Return `value` zero-padded to `multiples` along each axis, and the padded axes."""
    padded_axes = {var: create_axis(var.name, round_up(var.hi + 1, multiple)) for var, multiple in multiples.items()}
    is_in_bounds = create_conjunction(
        padded_axis <= original_axis.hi for original_axis, padded_axis in padded_axes.items()
    )
    return simplify_node(create_select(is_in_bounds, substitute_variables([value], padded_axes)[0], 0)), list(
        padded_axes.values()
    )
