"""DMA copies between memories: burst and gap encoding, and rows that are not block-aligned."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.davinci.instruction_selection.dims import (
    StridedLoop,
    advance_addresses,
    compute_row_dims,
    enter_loops,
)
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.instruction_selection.views import emit_scalar_copy
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine_ir import (
    MachineIRBuilder,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    is_multiple,
)
from texpr.ir.expr import FALSE, ONE, TRUE, ZERO, Load, Node, Var, create_const
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables

_SCOPE_MNEMONICS = {"global": "gm", "ub": "ubuf", "l1": "cbuf"}


@dataclass(frozen=True)
class _BurstPlan:
    """A split of rows with an unaligned pitch into `copy_count` interleaved copies, each with a block-aligned pitch."""

    dim: StridedLoop
    copy_count: int


def copy_rows(
    builder: MachineIRBuilder,
    cond: Node,
    dst: Load,
    src: Load,
    length: Node,
    dims: Sequence[StridedLoop],
    **annotations: str,
) -> None:
    """Copy rows of `length` elements, rounded up to whole blocks, from `src` to `dst` if `cond` holds."""
    instruction_name = f"copy_{_SCOPE_MNEMONICS[src.buffer.scope]}_to_{_SCOPE_MNEMONICS[dst.buffer.scope]}"
    instruction, lane_count, dims = INSTRUCTIONS[instruction_name], get_block_lane_count(dst.dtype), list(dims)
    while length.is_const and (contiguous_dims := [dim for dim in dims if dim.strides == (length.integer_value,) * 2]):
        length = simplify_node(length * contiguous_dims[0].trip_count)
        dims.remove(contiguous_dims[0])
    block_count = create_ceil_div(length, lane_count)
    burst_plans = [
        candidate
        for dim in dims
        if (candidate := _plan_bursts(dim, block_count, lane_count, instruction.get_field_limit("srcStride")))
    ]
    best_plan = max(
        burst_plans, key=lambda burst_plan: burst_plan.dim.trip_count.hi / burst_plan.copy_count, default=None
    )
    dim, copy_count = (best_plan.dim, best_plan.copy_count) if best_plan else (StridedLoop(ONE, (0, 0)), 1)
    with builder.emit_issue_group(cond, "dma_copy", **annotations), ExitStack() as loop_stack:
        addresses = enter_loops(
            builder, loop_stack, [other_dim for other_dim in dims if other_dim is not dim], [dst, src]
        )
        first_row = loop_stack.enter_context(builder.emit_for("row", dim.trip_count.min(copy_count)))
        row_count = create_ceil_div(dim.trip_count - first_row, copy_count)
        chunk_start, burst_count = loop_stack.enter_context(
            builder.emit_chunk_loop(row_count, instruction.get_field_limit("nBurst"))
        )
        addresses = advance_addresses(addresses, first_row + chunk_start * copy_count, dim.strides)
        gaps = [
            create_const(stride * copy_count // lane_count) - block_count if best_plan else ZERO
            for stride in reversed(dim.strides)
        ]
        builder.emit_call(
            instruction_name,
            *addresses,
            0,
            burst_count,
            block_count,
            *gaps,
            *["PAD_NONE"] * ("padMode" in instruction.fields),
        )


def _plan_bursts(dim: StridedLoop, block_count: Node, lane_count: int, max_gap_blocks: int) -> _BurstPlan | None:
    if min(dim.strides) <= 0:
        return None
    copy_count = lane_count // math.gcd(lane_count, *dim.strides)
    copy_count *= divide_ceil(block_count.hi * lane_count, min(dim.strides) * copy_count)
    is_encodable = max(dim.strides) * copy_count // lane_count - 1 <= max_gap_blocks
    return _BurstPlan(dim, copy_count) if is_encodable and copy_count < dim.trip_count.hi else None


def copy_domain(
    builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var, **annotations: str
) -> None:
    if domain.nonempty_cond is not FALSE:
        dims = compute_row_dims(domain, lane, [dst, src])
        copy_rows(
            builder,
            domain.nonempty_cond,
            domain.substitute_starts(dst),
            domain.substitute_starts(src),
            domain.get_extent(lane),
            dims,
            **annotations,
        )


def round_down_to_block(index: Node, lane_count: int) -> Node:
    return index if is_multiple(index, lane_count) else simplify_node(index // lane_count * lane_count)


def copy_from_global_memory(
    builder: MachineIRBuilder, dst: Load, src: Load, domain: IterationDomain, lane: Var
) -> None:
    """Copy `src` in global memory to `dst` in UB. Each row's first and last block is fully overwritten."""
    (start, stop), lane_count = domain[lane], get_block_lane_count(src.dtype)
    aligned_start = round_down_to_block(start, lane_count)
    if get_flat_buffer(src).root.is_contended and not (aligned_start is start and is_multiple(stop, lane_count)):
        return emit_scalar_copy(builder, dst, src, domain)
    aligned_domain = domain.set_range(lane, aligned_start, stop).add_condition(start < stop)
    lowest_address_point = {
        var: aligned_domain[var][0] if get_stride(src, var) > 0 else aligned_domain[var][1] - 1 for var in domain
    }
    is_in_bounds = (
        TRUE if aligned_start is start else simplify_node(substitute_variables(src.args, lowest_address_point)[0] >= 0)
    )
    copy_domain(builder, dst, src, aligned_domain.add_condition(is_in_bounds), lane)
    if is_in_bounds is not TRUE:
        # Rounding down to a block would read before the start of the array.
        with emit_serial_loops(
            builder, domain.add_condition(~is_in_bounds), [var for var in domain if var is not lane]
        ) as row_domain:
            is_in_bounds = simplify_node(substitute_variables(src.args, {lane: aligned_start})[0] >= 0)
            dma_start = aligned_start + (~is_in_bounds).cast(aligned_start.dtype) * lane_count
            copy_domain(
                builder, dst, src, row_domain.add_condition(start < stop).set_range(lane, dma_start, stop), lane
            )
            emit_scalar_copy(
                builder,
                dst,
                src,
                row_domain.add_condition(~is_in_bounds).set_range(lane, start, stop.min(aligned_start + lane_count)),
            )
    return None
