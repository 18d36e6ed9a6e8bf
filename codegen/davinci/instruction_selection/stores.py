"""Store results, without overwriting the data next to rows that do not end on a block boundary."""

from collections.abc import Callable
from functools import partial

from texpr.codegen.davinci.cost import emit_cheapest_alternative
from texpr.codegen.davinci.instruction_selection.dma import copy_domain, copy_rows, round_down_to_block
from texpr.codegen.davinci.instruction_selection.iteration_domain import (
    IterationDomain,
    emit_serial_loops,
    merge_adjacent_axes,
)
from texpr.codegen.davinci.instruction_selection.moves import copy_view, materialize_load
from texpr.codegen.davinci.instruction_selection.packing import TRANSPOSE_COST_WEIGHT, RowPacking
from texpr.codegen.davinci.instruction_selection.views import allocate_view, emit_scalar_copy, is_view, substitute_point
from texpr.codegen.davinci.machine_ir import (
    MachineIRBuilder,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    is_multiple,
)
from texpr.ir.expr import FALSE, Load, Node, Var, as_load, create_axis, create_const
from texpr.ir.simplify import simplify_node, substitute_variables


def emit_store(builder: MachineIRBuilder, target: Load, view: Load, domain: IterationDomain, lane: Var) -> None:
    """Store `view` to `target`, which may have any scope and strides."""
    if get_stride(target, lane) != 1 and not domain.get_nonaffine_variables(target):
        outer_domain, accesses = merge_adjacent_axes(domain.drop_axes(lane).order_by_strides(target), [target, view])
        target, view = map(as_load, accesses)
        domain = outer_domain.set_range(lane, *domain[lane])
    dense_axis = next((var for var in domain if get_stride(target, var) == 1), None)
    if dense_axis is None or target.args[0].has_load or dense_axis in domain.get_nonaffine_variables(target):
        return emit_scalar_copy(builder, target, view, domain)
    with emit_serial_loops(builder, domain, domain.get_nonaffine_variables(target)) as domain:
        if target.buffer.scope == "global":
            _store_rows(builder, target, view, domain, lane, dense_axis)
        elif is_view(target, domain, dense_axis):
            materialize_load(builder, view, domain, dense_axis, target)
        else:
            emit_scalar_copy(builder, target, view, domain)
    return None


def _store_rows(
    builder: MachineIRBuilder, target: Load, view: Load, domain: IterationDomain, lane: Var, dense_axis: Var
) -> None:
    """Store rows to global memory. Adjacent unaligned rows may be packed first, leaving one unaligned tail."""

    def gather_rows(destination: Load) -> Load:
        if dense_axis is lane and dense_axis not in view.free_variables:
            copy_view(builder, destination, view, domain, lane)
            return destination
        return materialize_load(builder, view, domain, dense_axis, destination)

    def store_row_by_row() -> None:
        is_broadcast = dense_axis not in view.free_variables
        row_view = (
            gather_rows(allocate_view(builder, "result", view.dtype, domain, dense_axis))
            if is_broadcast
            else materialize_load(builder, view, domain, dense_axis)
        )
        copy_to_global_memory(builder, target, row_view, domain, dense_axis)

    def store_packed_rows_by_scalar_copy(packing: RowPacking) -> None:
        packed_view = allocate_view(builder, "packed", view.dtype, packing.run_domain, packing.run_axis)
        emit_scalar_copy(
            builder,
            substitute_point(packed_view, {packing.run_axis: packing.row_index * packing.row_length + dense_axis}),
            view,
            domain,
        )
        copy_to_global_memory(builder, packing.run_element, packed_view, packing.run_domain, packing.run_axis)

    def store_packed_rows_by_transposes(packing: RowPacking) -> None:
        gather_rows(
            packing.get_element(padded_buffer := packing.allocate_buffer(builder, packing.pitch), packing.pitch)
        )
        packed_buffer = packing.change_pitch(builder, padded_buffer, packing.pitch, packing.row_length)
        copy_to_global_memory(
            builder, packing.run_element, packing.get_run_element(packed_buffer), packing.run_domain, packing.run_axis
        )

    if (packing := RowPacking.from_access(target, domain, dense_axis)) is None:
        return store_row_by_row()
    alternatives: dict[Callable[[], None], float] = {
        partial(store_packed_rows_by_scalar_copy, packing): TRANSPOSE_COST_WEIGHT
    }
    alternatives |= {store_row_by_row: 1} if packing.row_length > get_block_lane_count(view.dtype) else {}
    alternatives |= (
        {partial(store_packed_rows_by_transposes, packing): TRANSPOSE_COST_WEIGHT} if packing.is_transposable else {}
    )
    return emit_cheapest_alternative(builder, alternatives)


def copy_to_global_memory(builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var) -> None:
    """Copy `src` in UB to `dst` in global memory, without modifying any byte outside `domain`."""
    (start, stop), lane_count = domain[lane], get_block_lane_count(src.dtype)
    aligned_start = start if is_multiple(start, lane_count) else round_down_to_block(start + lane_count - 1, lane_count)
    aligned_stop = round_down_to_block(stop, lane_count)
    is_unaligned = aligned_start is not start or aligned_stop is not stop
    copy_domain(
        builder,
        dst,
        src,
        domain.set_range(lane, aligned_start, aligned_stop),
        lane,
        **_create_overlap_annotation("head overlap" * is_unaligned),
    )
    long_row_domain = domain.add_condition(stop - start >= lane_count)
    for row_bound, block_start in ((start, start), (stop, stop - lane_count)):
        if not is_multiple(row_bound, lane_count):
            _copy_boundary_block(
                builder, dst, src, long_row_domain.add_condition((row_bound % lane_count).ne(0)), lane, block_start
            )
    if (
        is_unaligned
        and (short_row_domain := domain.add_condition(stop - start < lane_count)).nonempty_cond is not FALSE
    ):
        _copy_short_rows(builder, dst, src, short_row_domain, lane)


def _create_overlap_annotation(method: str) -> dict[str, str]:
    return {"Overlap_optimize": method} if method else {}


def _copy_boundary_block(
    builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var, block_start: Node
) -> None:
    """Copy one block of each row, starting at the unaligned `block_start`. The block is within the row's bounds."""
    if domain.nonempty_cond is FALSE:
        return
    offset_axis = create_axis("lane", get_block_lane_count(src.dtype))
    dst, src = substitute_variables([dst, src], {lane: block_start + offset_axis})
    domain = domain.drop_axes(lane).add_axes(offset_axis)
    boundary_view = materialize_load(
        builder, src, domain, offset_axis, allocate_view(builder, "edge", src.dtype, domain, offset_axis)
    )
    copy_domain(builder, dst, boundary_view, domain, offset_axis, **_create_overlap_annotation("head overlap"))


def _copy_short_rows(builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var) -> None:
    """Store rows shorter than a block by read-modify-write, or by scalar stores if another core may write the block."""
    buffer, lane_count = get_flat_buffer(dst), get_block_lane_count(src.dtype)
    if buffer.root.is_contended or (buffer.element_count or 0) < lane_count or domain.get_extent(lane).hi <= 2:
        return emit_scalar_copy(builder, dst, src, domain)
    buffer.is_written_once = False
    with emit_serial_loops(builder, domain, [var for var in domain if var is not lane]) as row_domain:
        block = builder.allocate_scratch_buffer("merged", src.dtype, lane_count)
        block_start = row_domain.substitute_starts(dst).args[0].min((buffer.element_count or 0) - lane_count)
        copy_rows(
            builder,
            row_domain.nonempty_cond,
            block[0],
            buffer[block_start],
            create_const(lane_count),
            [],
            **_create_overlap_annotation("tail overlap"),
        )
        emit_scalar_copy(builder, simplify_node(block[dst.args[0] - block_start]), src, row_domain)
        copy_rows(
            builder,
            row_domain.nonempty_cond,
            buffer[block_start],
            block[0],
            create_const(lane_count),
            [],
            **_create_overlap_annotation("tail overlap"),
        )
    return None


def add_to_global_memory(builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var) -> None:
    """Atomically add whole blocks of `src` to `dst` in global memory. The caller pads each row with zeros."""
    with builder.emit_issue_group(domain.nonempty_cond, "dma", Atomic_add="enable"):
        builder.emit_call("set_atomic_add_open")
    copy_domain(builder, dst, src, domain, lane, Atomic_add="enable")
    with builder.emit_issue_group(domain.nonempty_cond, "dma"):
        builder.emit_call("set_atomic_add_close")
