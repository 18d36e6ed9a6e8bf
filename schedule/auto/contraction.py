"""Schedule the loops of a contraction: cache blocks, panels and register tiles."""

import math
from dataclasses import dataclass

from texpr.lang.tensor import Tensor
from texpr.schedule.auto.cache_blocking import CacheBlock, select_cache_block, should_pack_rows
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, get_axis_names
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.loops import LoopScheduler
from texpr.schedule.auto.operand_copies import copy_operands, schedule_copy
from texpr.schedule.auto.reduction_splitting import split_float32_sum, split_reduction
from texpr.schedule.auto.register_tiles import RegisterTile, get_operands, select_register_tile
from texpr.schedule.primitives.placement import get_storage_axes
from texpr.schedule.stage import Stage

type _LoopLevel = tuple[str, str]


def schedule_contraction(context: CPUContext, root: StageFeatures, contraction: FusedStage) -> None:
    """Schedule `contraction`. `root` is either the same stage or its pointwise epilogue."""
    features = contraction.features
    tile = select_register_tile(context, features)
    block = select_cache_block(context, features, tile)
    root_axes = (
        {var: var for var in features.spatial_axes}
        if root is features
        else {axis: var for var, axis in contraction.consumer_axis_map.items()}
    )
    loop_scheduler = LoopScheduler(context, FusedStage(root))
    root_stage = loop_scheduler.stage
    panel_loop, *column_loops = _split_columns(root_stage, root_axes[tile.vector_axis].name, tile)
    packing_loops = (
        [panel_loop, *column_loops]
        if root is features
        else _split_columns(context.get_stage(features), tile.vector_axis.name, tile)
    )
    packs_rows = block is not None and context.choose_flag(
        features.name, "pack_rows", should_pack_rows(context, features, tile)
    )
    operand_copies = copy_operands(
        context, features, tile, packing_loops, packs_rows, bool(block and block.is_streaming)
    )
    row_tile_loop = loop_scheduler.split_axes((root_axes[tile.broadcast_axis],), tile.row_count)
    row_loop, block_loops = loop_scheduler.loop_names[root_axes[tile.broadcast_axis]], []
    loop_scheduler.trip_counts[panel_loop] = -(-estimate_extent(tile.vector_axis) // tile.width)
    if block is not None:
        (panel_loop, inner_panel_loop), (row_tile_loop, inner_row_tile_loop) = (
            loop_scheduler.split_loop(*split)
            for split in ((panel_loop, block.panel_count), (row_tile_loop, block.row_tile_count))
        )
        block_loops = [inner_panel_loop, inner_row_tile_loop]
    panel_axes = {
        var for access in get_operands(features) if tile.vector_axis in access.strides for var in access.strides
    }
    other_axes = [var for var in features.spatial_axes if var not in (tile.vector_axis, tile.broadcast_axis)]
    panel_loops = [
        *loop_scheduler.get_loop_names([root_axes[var] for var in other_axes if var in panel_axes]),
        panel_loop,
    ]
    reuse_loops = loop_scheduler.get_loop_names([root_axes[var] for var in other_axes if var not in panel_axes])
    if not context.choose_flag(features.name, "rows_first", _can_cache_panels(context, features, tile)):
        # One panel of the vector operand stays in the cache while the loops that reuse it run.
        outer_loops = [*panel_loops, *reuse_loops, row_tile_loop]
    elif reuse_loops:
        outer_loops = [*reuse_loops, *panel_loops, row_tile_loop]
    else:
        outer_loops = [*panel_loops[:-1], row_tile_loop, panel_loop]
    stage_names = dict.fromkeys([root.name, *_split_terms(context, features, block)])
    nests = [_TileNest(root_stage, outer_loops, block_loops, row_loop, column_loops)]
    for index, name in enumerate(list(stage_names)[1:], 2):
        nests.append(
            _create_inner_nest(
                context.schedule[name],
                tile,
                packing_loops if name == features.name else None,
                has_block_loops=block is not None and index < len(stage_names),
            )
        )
    _apply_tile_nests(nests)
    _prefetch_windows(context, nests[-1], tile)
    parallel_loops = loop_scheduler.parallelize_loops(
        outer_loops, features.iteration_count / context.get_lane_count(features)
    )
    copy_levels: tuple[_LoopLevel | None, _LoopLevel | None] = None, None
    if block is not None:
        copy_levels = [nest for nest in nests if nest.block_loops][-1].get_copy_levels(len(nests) > 1)
        if context.choose_flag(features.name, "pack_once", loop_scheduler.trip_counts[row_tile_loop] > 2):
            copy_levels = copy_levels[0], None
    elif outer_loops[: len(panel_loops)] == panel_loops and parallel_loops.keys() <= set(panel_loops):
        copy_levels = None, (root.name, parallel_loops.get(panel_loop, panel_loop))
    parallel_axes = {var for var in other_axes if root_axes[var].name in parallel_loops}
    for operand_copy in operand_copies:
        loop_level = copy_levels[tile.vector_axis in operand_copy.load.free_variables]
        if operand_copy.is_constant or not operand_copy.is_packed:
            loop_level = None
        elif loop_level is not None and loop_level[0] == root.name:
            loop_level = root.name, parallel_loops.get(loop_level[1], loop_level[1])
        schedule_copy(context, operand_copy, loop_level, parallel_axes)


def _split_terms(context: CPUContext, features: StageFeatures, block: CacheBlock | None) -> list[str]:
    """Split the reduction into blocks for accuracy or for the cache. Return the stage names, consumers first."""
    if features.is_float32_sum:
        return split_float32_sum(context, features, block_terms=block.term_count if block else None)
    assert features.reduction is not None
    if block and features.reduction.is_reorderable and features.term_count > 1.25 * block.term_count:
        return [features.name, split_reduction(context, features, block.term_count).name]
    return [features.name]


@dataclass
class _TileNest:
    """The loops of one stage of a contraction. `block_loops` iterate over the register tiles of a cache block."""

    stage: Stage
    outer_loops: list[str]
    block_loops: list[str]
    row_loop: str
    column_loops: list[str]

    @property
    def reduction_loops(self) -> list[str]:
        return [axis.name for axis in self.stage.axes if axis.is_reduction]

    def get_copy_levels(self, has_inner_stage: bool) -> tuple[_LoopLevel, _LoopLevel]:
        """Return the levels at which the broadcast operand and the vector operand are packed."""
        term_block_loops = self.reduction_loops if has_inner_stage else []
        return (self.stage.name, [*self.outer_loops, *term_block_loops][-1]), (self.stage.name, self.block_loops[0])


def _create_inner_nest(
    stage: Stage, tile: RegisterTile, packing_loops: list[str] | None, has_block_loops: bool
) -> _TileNest:
    vector_axis, broadcast_axis = get_axis_names([tile.vector_axis, tile.broadcast_axis])
    stage.reorder_storage(
        *(name for name in get_storage_axes(stage.stage_schedule) if name != vector_axis), vector_axis
    )
    row_tile_loop, row_loop = (axis.name for axis in stage.split(broadcast_axis, tile.row_count))
    panel_loop, *column_loops = packing_loops or _split_columns(stage, vector_axis, tile)
    return _TileNest(stage, [], [panel_loop, row_tile_loop] * has_block_loops, row_loop, column_loops)


def _apply_tile_nests(nests: list[_TileNest]) -> None:
    """Order the loops of `nests`, and compute each stage inside its consumer. The last adds the individual terms."""
    loop_level: _LoopLevel | None = None
    for nest, inner_nest in zip(nests, [*nests[1:], None]):
        stage, (*vector_loops, lane_loop) = nest.stage, nest.column_loops
        reduction_loops, register_loops = nest.reduction_loops, [nest.row_loop, *vector_loops]
        # A loop over blocks of terms encloses the register tiles, so that they share the packed operands.
        middle_loops = [*reduction_loops, *nest.block_loops] if inner_nest else [*nest.block_loops, *reduction_loops]
        loops = [*nest.outer_loops, *middle_loops]
        unit_loops = [axis.name for axis in stage.axes if axis.name not in (*loops, lane_loop, *register_loops)]
        has_register_tile = inner_nest is None or not nest.block_loops
        stage.reorder(
            *unit_loops, *loops, *([lane_loop, *register_loops] if has_register_tile else [*register_loops, lane_loop])
        )
        for name in register_loops if has_register_tile else vector_loops:
            stage.unroll(name)
        stage.vectorize(lane_loop)
        if loop_level is not None:
            stage.compute_at(*loop_level)
        if inner_nest is not None:
            enclosing_loops = [*unit_loops, *nest.outer_loops] if inner_nest.block_loops else [*unit_loops, *loops]
            loop_level = (stage.name, enclosing_loops[-1]) if enclosing_loops else loop_level


def _prefetch_windows(context: CPUContext, nest: _TileNest, tile: RegisterTile) -> None:
    """Prefetch the windows of a convolution's later channels, which are too far apart for the hardware prefetcher."""
    features, costs = context.extract_features(nest.stage.name), context.costs
    if len(features.reduction_axes) < 2:
        return
    channel_axis = features.reduction_axes[0]
    for access in get_operands(features):
        buffer, stride = access.buffer, access.get_stride(channel_axis) or 0
        is_uncached = (buffer.element_count or 0) * buffer.dtype.size_bytes > context.machine.l2_bytes
        if (
            tile.vector_axis not in access.strides
            and buffer in features.stage.inputs
            and stride * buffer.dtype.size_bytes >= costs.large_stride_bytes
            and features.term_count <= costs.large_window_taps * estimate_extent(channel_axis)
            and estimate_extent(channel_axis) > 2 * costs.window_prefetch_distance
            and context.choose_flag(features.name, "prefetch", is_uncached)
        ):
            nest.stage.prefetch(Tensor(buffer), channel_axis.name, costs.window_prefetch_distance)


def _can_cache_panels(context: CPUContext, features: StageFeatures, tile: RegisterTile) -> bool:
    """Return whether all panels fit in the L2 cache, and the other buffers are better read only once."""
    vector_operands = [access.buffer for access in get_operands(features) if tile.vector_axis in access.strides]
    other_buffers = {access.buffer for access in features.accesses}.difference(vector_operands)
    panel_bytes, streamed_bytes = (
        sum((buffer.element_count or math.inf) * buffer.dtype.size_bytes for buffer in buffers)
        for buffers in (vector_operands, other_buffers)
    )
    l2_bytes = context.machine.l2_bytes
    if all(map(context.is_constant, vector_operands)):
        return panel_bytes <= min(l2_bytes, streamed_bytes)
    return 2 * panel_bytes <= l2_bytes and streamed_bytes > 4 * l2_bytes


def _split_columns(stage: Stage, name: str, tile: RegisterTile) -> list[str]:
    """Split loop `name` by the width of `tile`, and return the panel loop followed by the inner loops.

    A vector width must be a power of two, so a tile of three or five vectors needs an additional unrolled loop.
    """
    panel_loop, column_loop = stage.split(name, tile.width)
    inner_loops = stage.split(column_loop, tile.lane_count) if tile.vector_count.bit_count() > 1 else [column_loop]
    return [axis.name for axis in (panel_loop, *inner_loops)]
