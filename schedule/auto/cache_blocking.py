"""Cache blocking of a contraction: the blocks of register tiles that share packed operands."""

import math
from dataclasses import dataclass, replace

from texpr.ir.expr import get_loop_variables
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent
from texpr.schedule.auto.register_tiles import RegisterTile, get_operands, has_distant_terms


@dataclass(frozen=True)
class CacheBlock:
    """A block of `row_tile_count` by `panel_count` register tiles.

    For each block of terms, its rows of the broadcast operand stay in the L2 cache, and one panel of the vector operand
    stays in the L1 cache.
    """

    row_tile_count: int
    panel_count: int
    term_count: int
    is_streaming: bool
    """Whether the vector operand is read in place, a few long rows at a time, since few row tiles would reuse it."""


def has_conversion(features: StageFeatures) -> bool:
    """Return whether an operand is stored in a 16-bit float type, which the register tile would have to convert."""
    return any(access.buffer.dtype.arithmetic_dtype is not access.buffer.dtype for access in get_operands(features))


def should_pack_rows(context: CPUContext, features: StageFeatures, tile: RegisterTile) -> bool:
    """Return whether to copy the broadcast operand, because each panel would convert it or miss the cache on it."""
    is_reused = estimate_extent(tile.vector_axis) > context.costs.large_stride_reuse_threshold * tile.width
    return is_reused and (has_distant_terms(context, features, tile.broadcast_axis) or has_conversion(features))


def _should_stream_rows(context: CPUContext, features: StageFeatures, tile: RegisterTile) -> bool:
    machine, costs = context.machine, context.costs
    vector_operands = [access for access in get_operands(features) if tile.vector_axis in access.strides]
    row_bytes = estimate_extent(tile.vector_axis) * machine.vector_bytes // tile.lane_count
    return (
        estimate_extent(tile.broadcast_axis) <= costs.max_streamed_row_tiles * tile.row_count
        and all(access.get_stride(tile.vector_axis) == 1 for access in vector_operands)
        and not any(context.is_constant(access.buffer) for access in vector_operands)
        and row_bytes >= costs.large_stride_bytes
        and features.term_count > 2 * costs.streamed_row_count
        and row_bytes * features.term_count > machine.l2_bytes
    )


def _divide_evenly(tile_count: int, max_block_length: int) -> int:
    return -(-tile_count // -(-tile_count // max(max_block_length, 1)))


def select_cache_block(context: CPUContext, features: StageFeatures, tile: RegisterTile) -> CacheBlock | None:
    """Return the cache block, or None to compute each panel with all its terms for all rows."""
    machine, costs = context.machine, context.costs
    has_window = any(
        len(get_loop_variables(index) & {*features.reduction_axes}) > 1
        for load in features.loads
        for index in load.args
    )
    if has_window or len(features.reduction_axes) > 1:
        return None
    row_count, column_count = map(estimate_extent, (tile.broadcast_axis, tile.vector_axis))
    element_bytes = machine.vector_bytes // tile.lane_count
    # Without blocks, each panel is read from the L2 cache, and the broadcast operand from the L3 cache.
    slice_bytes = features.term_count * element_bytes
    is_cached = 2 * tile.width * slice_bytes <= machine.l2_bytes and (
        row_count * slice_bytes <= costs.l3_to_l2_ratio * machine.l2_bytes or column_count <= tile.width
    )
    is_streaming = _should_stream_rows(context, features, tile)
    should_block = not is_cached or is_streaming or should_pack_rows(context, features, tile)
    if not context.choose_flag(features.name, "cache_blocks", should_block):
        return None
    block_rows = machine.l2_bytes // 2 // (min(features.term_count, costs.sum_block_terms) * element_bytes)
    row_tile_count, panel_count = -(-row_count // tile.row_count), -(-column_count // tile.width)
    block = CacheBlock(
        _divide_evenly(row_tile_count, min(block_rows, costs.max_block_rows) // tile.row_count),
        _divide_evenly(panel_count, costs.max_block_columns * (4 if is_streaming else 1) // tile.width),
        costs.streamed_row_count if is_streaming else costs.sum_block_terms,
        is_streaming,
    )
    batch_count = features.element_count // (row_count * column_count)
    while True:
        task_count = (
            batch_count * math.ceil(row_tile_count / block.row_tile_count) * math.ceil(panel_count / block.panel_count)
        )
        is_balanced = task_count % machine.core_count == 0 or task_count >= costs.tasks_per_core * machine.core_count
        if is_balanced or block.row_tile_count == block.panel_count == 1:
            return block
        # Packing is amortized over both sides of a block, so the longer side shrinks.
        if block.panel_count > 1 and (
            block.panel_count * tile.width >= block.row_tile_count * tile.row_count or block.row_tile_count == 1
        ):
            block = replace(block, panel_count=_divide_evenly(panel_count, block.panel_count - 1))
        else:
            block = replace(block, row_tile_count=_divide_evenly(row_tile_count, block.row_tile_count - 1))
