"""Scheduling of stages for the vector unit: pooling, other reductions and pointwise operations."""

from functools import partial

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.auto.features import PIMStageFeatures
from texpr.codegen.pim.auto.search import TileSearch
from texpr.codegen.pim.instruction_selection.grid import get_extent
from texpr.codegen.pim.instruction_selection.trees import should_reduce_across_lanes
from texpr.ir.expr import Var
from texpr.schedule.auto.features import is_identity_access
from texpr.schedule.auto.tiling import fuse_loops, reorder_and_vectorize_loops


def schedule_vector_stage(features: PIMStageFeatures) -> None:
    if features.stage.is_recurrence:
        _schedule_recurrence(features)
    elif not features.spatial_axes or features.constant_evaluator.is_constant_buffer(features.stage.outputs[0]):
        _schedule_single_tile(features)
    elif not features.reduction and all(is_identity_access(load, features.stage) for load in features.loads):
        _schedule_flattened_stage(features)
    else:
        _schedule_tiles(features)


def _schedule_tiles(features: PIMStageFeatures) -> None:
    """Tile the stage. A window's channel axis is tiled by the crossbar size, or less if local memory requires it."""
    vector_axis = _select_vector_axis(features)
    row_axes = [var for var in features.spatial_axes if var is not vector_axis]
    initial_sizes = {
        vector_axis: min(
            get_extent(vector_axis),
            features.machine.target.rows if features.reduction else features.machine.costs.max_vector_length,
        )
    }
    tile_search = TileSearch(
        features,
        vector_axis,
        features.machine.core_count,
        partial(_estimate_row_cost, features),
        max(features.term_count, 1),
    )
    has_channel_axis = features.window_axes and vector_axis not in features.window_axes
    tile_sizes = (
        tile_search.select_tile_sizes(initial_sizes, row_axes, [vector_axis])
        if has_channel_axis
        else tile_search.select_tile_sizes(initial_sizes, [*row_axes, vector_axis])
    )
    # Assign all channel tiles of a pixel to one core, so that the partial last tile causes no load imbalance.
    outer_loops, inner_loops = features.split_axes([*row_axes, vector_axis], tile_sizes)
    reorder_and_vectorize_loops(features.stage_handle, outer_loops, inner_loops)
    if outer_loops:
        features.stage_handle.parallel(fuse_loops(features.stage_handle, outer_loops))


def _schedule_single_tile(features: PIMStageFeatures) -> None:
    reduction = features.stage.reduction
    if features.stage.axes or (reduction and reduction.axes and reduction.is_reorderable):
        features.stage_handle.vectorize(features.stage_handle.axes[0])


def _select_vector_axis(features: PIMStageFeatures) -> Var:
    """Return the axis to vectorize: a reduction's channel axis, or else the last (dense) axis unless it is short."""

    def score_axis(var: Var) -> float:
        if not features.reduction:
            return min(get_extent(var), features.machine.vector_lanes)
        return min(get_extent(var), features.machine.target.rows) / (
            features.machine.costs.border_cost_factor if var in features.window_axes else 1
        )

    axes_by_name = {var.name: var for var in features.spatial_axes}
    return axes_by_name[
        features.context.choose_option(
            f"{features.name}.lanes", list(axes_by_name), max(features.spatial_axes[::-1], key=score_axis).name
        )
    ]


def _estimate_row_cost(features: PIMStageFeatures, lane_count: int) -> tuple[float, float]:
    operation_count = max(features.operation_count, 1)
    if should_reduce_across_lanes(lane_count, features.term_count):
        tree_depth = features.term_count.bit_length()
        return lane_count * (
            operation_count * features.machine.estimate_vector_cycles(features.term_count)
            + tree_depth * features.machine.estimate_vector_cycles(1)
        ), lane_count * (operation_count + tree_depth)
    instruction_count = operation_count + max(features.term_count - 1, 0) * min(operation_count, len(features.loads))
    return instruction_count * features.machine.estimate_vector_cycles(lane_count), instruction_count


def _schedule_flattened_stage(features: PIMStageFeatures) -> None:
    """Fuse all axes into one loop and tile it. Every load of the stage must be an identity access."""
    stage, vector_length = (
        features.stage_handle,
        min(
            features.machine.costs.max_vector_length,
            max(
                divide_ceil(features.element_count, features.machine.core_count),
                features.machine.costs.min_elements_per_core,
            ),
        ),
    )
    bytes_per_lane = features.estimate_local_bytes(dict.fromkeys(features.spatial_axes, 1), 1)
    vector_length = max(min(vector_length, features.machine.target.local_memory // bytes_per_lane), 1)
    vector_length = features.context.choose_option(
        f"{features.name}.tile", sorted({divide_ceil(vector_length, divisor) for divisor in (1, 2, 4)}), vector_length
    )
    # A reduction that reads no data is evaluated at build time, but its reduction loops must not be fused.
    tile_loop, lane_loop = stage.split(
        fuse_loops(stage, [axis.name for axis in stage.axes if not axis.is_reduction]), vector_length
    )
    stage.parallel(tile_loop)
    stage.vectorize(lane_loop)


def _schedule_recurrence(features: PIMStageFeatures) -> None:
    """Vectorize the recurrence across its independent slices, with one slice per lane."""
    if independent_axes := [var for var in features.spatial_axes if var not in features.untileable_axes]:
        vector_axis = max(independent_axes[::-1], key=lambda var: min(get_extent(var), features.machine.vector_lanes))
        tile_loop, lane_loop = features.stage_handle.split(vector_axis.name, features.machine.target.rows)
        features.stage_handle.reorder(
            tile_loop, *(axis for axis in features.stage_handle.axes if axis not in (tile_loop, lane_loop)), lane_loop
        )
        features.stage_handle.parallel(tile_loop)
        features.stage_handle.vectorize(lane_loop)
