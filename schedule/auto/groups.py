"""Tile, vectorize and parallelize each group of fused stages."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from texpr.ir.expr import Var
from texpr.ir.stage import Sort
from texpr.lang.tensor import Tensor
from texpr.progress import track_progress
from texpr.schedule.auto import cost_model
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.contraction import schedule_contraction
from texpr.schedule.auto.features import StageFeatures, estimate_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.fusion import DataflowGraph, FusionGroup
from texpr.schedule.auto.jamming import select_jam_factor
from texpr.schedule.auto.loops import LoopScheduler, VectorLoop
from texpr.schedule.auto.outputs import fuse_sibling_loops
from texpr.schedule.auto.widths import select_vector_width
from texpr.schedule.target import CACHE_LINE_BYTES

type _VectorLoops = Mapping[StageFeatures, VectorLoop]


def schedule_groups(context: CPUContext, scheduled_names: Set[str], unfused_names: Set[str]) -> None:
    stages = [
        context.extract_features(stage_schedule.name)
        for stage_schedule in context.graph.get_ordered_stages()
        if not stage_schedule.is_inlined
    ]
    dataflow = DataflowGraph(context, stages, unfused_names)
    dataflow.assigned_stages.update(features for features in stages if features.name in scheduled_names)
    roots: list[FusedStage] = []
    for features in track_progress("scheduling", stages[::-1]):
        if features in dataflow.assigned_stages or not (features.is_output or dataflow.get_uses(features)):
            continue
        dataflow.assigned_stages.add(features)
        if (contraction := dataflow.find_contraction(features)) is not None:
            dataflow.assigned_stages.add(contraction.features)
            schedule_contraction(context, features, contraction)
            roots.append(FusedStage(features))
        else:
            group = dataflow.build_group(features)
            root = _schedule_group(context, group)
            roots += [] if group.sibling_outputs else [root]
    fuse_sibling_loops(context, roots)


def _schedule_group(context: CPUContext, group: FusionGroup) -> FusedStage:
    """Schedule `group`, and return its root with the final fusion and tiling decisions."""
    root, cost = group.root, sum(_estimate_cost(context, group.fused_stages[stage]) for stage in group.top_level_stages)
    if group.members or group.sibling_outputs:
        vector_axis = _select_group_vector_axis(context, group, cost)
        nests = (
            _schedule_tiled_group(context, group)
            if vector_axis is None
            else _schedule_vectorized_group(context, group, vector_axis)
        )
        _apply_speculation(context, group, _parallelize_nests(nests, cost), nests[0].outer_loops[-1:])
        return nests[0].scheduler.fused_stage
    loop_scheduler = LoopScheduler(context, group.fused_stages[root])
    outer_loops = loop_scheduler.vectorize_tile(
        root.spatial_axes, None, task_count=context.machine.core_count if len(root.tileable_axes) == 1 else 1
    )
    outer_loops = [
        name
        for name in outer_loops
        if not root.untileable_axes or name not in loop_scheduler.get_loop_names(root.untileable_axes)
    ]
    if root.stage.is_recurrence and outer_loops:
        loop_scheduler.reorder_loops(
            *outer_loops, *(axis.name for axis in loop_scheduler.stage.axes if axis.name not in outer_loops)
        )
    _apply_speculation(context, group, loop_scheduler.parallelize_loops(outer_loops, cost), outer_loops[-2:][:1])
    return loop_scheduler.fused_stage


def _estimate_cost(context: CPUContext, fused_stage: FusedStage) -> float:
    lane_count, axes = context.get_lane_count(fused_stage), fused_stage.features.tileable_axes
    return cost_model.enumerate_vectorizations(context.costs, fused_stage, lane_count, axes)[0].cost


@dataclass(frozen=True)
class _OutputNest:
    """The loop nest of a group's root or sibling output.

    `outer_loops` may be parallelized, and are a prefix of `shared_loops`.
    """

    scheduler: LoopScheduler
    outer_loops: list[str]
    shared_loops: list[str]


def _merge_vector_loops(schedulers: Iterable[LoopScheduler]) -> _VectorLoops:
    return {features: loop for scheduler in schedulers for features, loop in scheduler.vector_loops.items()}


def _fuse_sibling_nests(nests: Sequence[_OutputNest]) -> None:
    root_nest, *sibling_nests = nests
    for nest in nests if sibling_nests else ():
        stage = nest.scheduler.stage
        stage.reorder(*nest.shared_loops, *(axis.name for axis in stage.axes if axis.name not in nest.shared_loops))
    for sibling_nest in sibling_nests:
        sibling_nest.scheduler.stage.compute_with(root_nest.scheduler.stage, root_nest.shared_loops[-1])


def _parallelize_nests(nests: Sequence[_OutputNest], cost: float) -> dict[str, str]:
    root_nest, *sibling_nests = nests
    fused_names = root_nest.scheduler.parallelize_loops(root_nest.outer_loops, cost)
    for sibling_nest in sibling_nests if len(fused_names) > 1 else ():
        sibling_nest.scheduler.stage.fuse(
            *(
                sibling_loop
                for sibling_loop, name in zip(sibling_nest.outer_loops, root_nest.outer_loops)
                if name in fused_names
            )
        )
    return fused_names


def _apply_speculation(
    context: CPUContext, group: FusionGroup, fused_names: dict[str, str], tile_loops: list[str]
) -> None:
    if tile_loops and any(features.has_float_extrema for features in group.all_stages):
        # Elsewhere, NaN handling costs too little to justify a second copy of the code.
        min_iterations = max(context.costs.speculation_iteration_threshold, group.max_cost_stage.iteration_count / 16)
        should_speculate = any(
            features.is_arg_reduction and features.iteration_count > min_iterations for features in group.all_stages
        )
        if context.choose_flag(group.root.name, "speculate", should_speculate):
            context.get_stage(group.root).speculate(fused_names.get(tile_loops[0], tile_loops[0]))


def _select_group_vector_axis(context: CPUContext, group: FusionGroup, tiled_cost: float) -> Var | None:
    """Return the axis along which to vectorize the whole group, or None if `tiled_cost` is lower."""
    stages, lane_count = group.top_level_stages, context.get_lane_count(group.fused_stages[group.root])
    private_buffers = {out for features in group.members for out in features.stage.outputs}
    axis_costs = {
        var: sum(
            cost_model.estimate_vectorized_cost(
                context.costs,
                group.fused_stages[features],
                (group.axis_mappings[features][var].axis,),
                lane_count,
                private_buffers,
            )
            for features in stages
        )
        for var in reversed(group.axes)
        # With a larger scale, the lanes of a producer are too far apart to share a transposition.
        if group.is_axis_separable(var)
        and all(mappings[var].scale <= context.costs.transposed_columns for mappings in group.axis_mappings.values())
    }
    axes_by_name: dict[str, Var | None] = {var.name: var for var, cost in axis_costs.items() if cost < math.inf}
    min_cost_axis, default_axis_name = min(axis_costs, key=axis_costs.__getitem__, default=None), "none"
    if min_cost_axis is not None:
        traverses_columns = min_cost_axis is group.axes[-1] and _has_better_row_tiles(context, group)
        cost_factor = (
            context.costs.column_traversal_cost_factor if traverses_columns else context.costs.tie_break_cost_factor
        )
        if min_cost_axis is not group.root.spatial_axes[-1]:
            # Narrow types have more lanes than a transposition has columns, so some shuffles are redundant.
            cost_factor *= max(lane_count / context.costs.transposed_columns, 1)
        default_axis_name = min_cost_axis.name if axis_costs[min_cost_axis] * cost_factor < tiled_cost else "none"
    return axes_by_name.get(
        context.choose_option(f"{group.root.name}.lanes", ["none", *axes_by_name], default_axis_name)
    )


def _has_better_row_tiles(context: CPUContext, group: FusionGroup) -> bool:
    """Return whether tiles access memory in longer runs than vectors along the last axis, which traverse columns."""
    root, machine, costs = group.root, context.machine, context.costs
    if len(group.axes) > 1 and group.axes[-2:] == root.spatial_axes[-2:]:
        return True
    row_count = root.element_count / max(math.prod(map(estimate_extent, group.axes)), 1)
    return (
        group.axes[-1] is root.spatial_axes[-1]
        and root.element_count * root.element_bytes > machine.core_count * machine.l2_bytes
        and costs.max_short_chain_steps < row_count <= costs.l3_to_l2_ratio * machine.l2_bytes / costs.strip_bytes
    )


def _schedule_vectorized_group(context: CPUContext, group: FusionGroup, var: Var) -> list[_OutputNest]:
    root, batch_axes = group.root, [axis for axis in group.axes if group.is_axis_separable(axis)]
    private_buffers = {out for features in group.members for out in features.stage.outputs}
    fused_stages = {
        features: stage.copy_with_private_buffers(private_buffers) for features, stage in group.fused_stages.items()
    }
    schedulers = {features: LoopScheduler(context, stage) for features, stage in fused_stages.items()}
    task_count = context.machine.core_count if len(batch_axes) == 1 else 1
    width = select_vector_width(
        context, fused_stages[root], (var,), group.all_stages, task_count, traverses_columns=len(batch_axes) == 1
    )
    nests = []
    for features in (root, *group.sibling_outputs):
        loop_scheduler, vector_axis, outer_axes = (
            schedulers[features],
            group.axis_mappings[features][var].axis,
            group.map_root_axes(features, batch_axes),
        )
        vector_loop = loop_scheduler.split_axes((vector_axis,), width)
        lane_loop = loop_scheduler.loop_names.pop(vector_axis)
        outer_loops = [*loop_scheduler.get_loop_names(outer_axes), vector_loop]
        loop_scheduler.reorder_loops(
            *outer_loops,
            lane_loop,
            *loop_scheduler.schedule_lane_loops(
                vector_axis, [axis for axis in features.spatial_axes if axis not in outer_axes]
            ),
        )
        loop_scheduler.stage.vectorize(lane_loop)
        loop_scheduler.attach_fused_producers(None, vector_axis)
        nests.append(_OutputNest(loop_scheduler, outer_loops, [*outer_loops, lane_loop]))
    _fuse_sibling_nests(nests)
    loop_level = root.name, nests[0].shared_loops[-1]
    for member in group.members:
        context.get_stage(member).compute_at(*loop_level)
        inner_axes = [axis for axis in member.spatial_axes if axis not in group.map_root_axes(member, batch_axes)]
        schedulers[member].schedule_inside_vector_loop(group.axis_mappings[member][var].axis, inner_axes, loop_level)
    return nests


def _select_tile_shape(context: CPUContext, group: FusionGroup) -> dict[Var, tuple[int, int]]:
    """Return (tile extent, extent of a subtile that fits in the L1 cache) for each tiled axis.

    The two extents differ if adjacent tiles overlap, because smaller tiles recompute more halo elements.
    """
    root, machine = group.root, context.machine
    row_bytes = total_bytes = max(
        stage_features.iteration_count
        / (1 if stage_features.term_count > context.costs.max_window_terms else stage_features.term_count)
        * stage_features.element_bytes
        for stage_features in group.all_stages
    )
    has_window = any(1 < features.term_count <= context.costs.small_window_taps for features in group.all_stages)
    has_sort = any(isinstance(features.stage, Sort) for features in group.all_stages)
    tile_shape: dict[Var, tuple[int, int]] = {}
    for var in group.axes:
        row_bytes /= max(estimate_extent(var), 1)
        is_vector_axis = var is root.spatial_axes[-1] and row_bytes < CACHE_LINE_BYTES
        if is_vector_axis and tile_shape and row_bytes * estimate_extent(var) <= machine.l2_bytes:
            break
        l1_rows, halo = max(int(context.costs.target_tile_bytes // max(row_bytes, 1)), 1), group.get_halo(var)
        halo_stage_count = sum(mappings[var].halo > 0 for mappings in group.axis_mappings.values())
        tile_rows = max(
            l1_rows,
            min(
                context.costs.min_tile_to_halo_ratio * halo,
                max(2 * halo, int(machine.l2_bytes / max(row_bytes * halo_stage_count, 1))),
            ),
        )
        if total_bytes > machine.l2_bytes and row_bytes > CACHE_LINE_BYTES and _is_column_axis(group, var):
            tile_rows = l1_rows = max(tile_rows, _select_strip_width(context, group, row_bytes))
        has_enough_parallelism = (
            math.prod(-(-estimate_extent(axis) // size) for axis, (size, _) in tile_shape.items()) >= machine.core_count
        )
        tile_rows = min(
            tile_rows,
            estimate_extent(var) if has_enough_parallelism else -(-estimate_extent(var) // machine.core_count),
        )
        # A divisor of the extent avoids compiling a partial tile, and whole vectors avoid masks.
        tile_rows = (
            1 << (tile_rows - 1).bit_length()
            if is_vector_axis
            else _round_down_to_divisor(context, estimate_extent(var), tile_rows)
        )
        if not has_enough_parallelism and not halo and not is_vector_axis and var is not root.spatial_axes[-1]:
            tile_rows = _balance_tile_rows(context, estimate_extent(var), tile_rows)
        is_strip = len(tile_shape) < len(root.spatial_axes) - 1
        if var is root.spatial_axes[-1] and (is_strip or any(features.has_layout for features in group.all_stages)):
            tile_rows += -tile_rows % context.get_lane_count(group.fused_stages[root])
        jam_factor = max(
            select_jam_factor(context.costs, features, mappings[var].axis)
            for features, mappings in group.axis_mappings.items()
        )
        is_streamed = total_bytes > machine.core_count * machine.l2_bytes
        if is_streamed and jam_factor == 1 and not halo and row_bytes >= context.costs.min_streamed_row_bytes:
            # With short tiles, the hardware prefetches the next input rows while the later stages compute.
            tile_rows = l1_rows = 1 if has_window and not is_vector_axis else tile_rows
        if jam_factor >= context.costs.wide_window_jam_factor or (jam_factor > 1 and has_sort):
            jam_factor = max(jam_factor, context.costs.min_jammed_extent)
            tile_rows, l1_rows = (rows + -rows % jam_factor for rows in (tile_rows, l1_rows))
        tile_rows += -tile_rows % group.get_tile_granularity(var)
        row_count_options = sorted({1, tile_rows, 2 * tile_rows, 4 * tile_rows, -(-tile_rows // 2)})
        tile_rows = context.choose_option(f"{root.name}.tile.{var.name}", row_count_options, tile_rows)
        has_two_levels = (
            halo > 0 and tile_rows > 2 * l1_rows and not is_vector_axis and group.get_tile_granularity(var) == 1
        )
        tile_shape[var] = (
            tile_rows,
            _round_down_to_divisor(context, tile_rows, l1_rows) if has_two_levels else tile_rows,
        )
        if tile_rows > 1:
            break
    return tile_shape


def _balance_tile_rows(context: CPUContext, extent: int, max_rows: int) -> int:
    """Return a tile size up to `max_rows` that gives each core about the same number of rows."""
    core_count, tasks_per_core = context.machine.core_count, context.costs.tasks_per_core
    tile_count = -(-extent // max_rows)
    if tile_count % core_count == 0 or tile_count >= tasks_per_core * core_count:
        return max_rows
    return -(-extent // (tile_count + -tile_count % core_count))


def _is_column_axis(group: FusionGroup, var: Var) -> bool:
    """Return whether `var` is the root's last axis, and is dense in each access of the most expensive stage."""
    features = group.max_cost_stage
    return var is group.root.spatial_axes[-1] and all(
        access.get_stride(group.axis_mappings[features][var].axis) in (0, 1, -1) for access in features.accesses
    )


def _select_strip_width(context: CPUContext, group: FusionGroup, column_bytes: float) -> int:
    """Return the minimum column count of a tile whose rows are far apart in memory, for efficient streaming."""
    element_bytes, costs = min(features.element_bytes for features in group.all_stages), context.costs
    cached_count = int(context.machine.l2_bytes // column_bytes)
    return min(max(cached_count * element_bytes, costs.min_strip_bytes), costs.strip_bytes) // element_bytes


def _round_down_to_divisor(context: CPUContext, extent: int, size: int) -> int:
    lower_bound = max(size // 2, size - context.costs.max_divisor_distance)
    return next((divisor for divisor in range(size, lower_bound, -1) if extent % divisor == 0), size)


def _schedule_tiled_group(context: CPUContext, group: FusionGroup) -> list[_OutputNest]:
    root, tile_shape = group.root, _select_tile_shape(context, group)
    last_axis, (tile_rows, l1_rows) = list(tile_shape.items())[-1]
    has_no_halo = {features: mappings[last_axis].halo == 0 for features, mappings in group.axis_mappings.items()}
    has_subtiles = l1_rows < tile_rows and any(has_no_halo[member] for member in group.members)
    tile_extents: dict[StageFeatures, dict[Var, int]] = {features: {} for features in group.axis_mappings}
    for features, mappings in group.axis_mappings.items():
        for var, sizes in tile_shape.items():
            size, mapping = sizes[has_subtiles and has_no_halo[features]], mappings[var]
            tile_extents[features][mapping.axis] = min(
                math.ceil(size * mapping.scale) + mapping.halo, estimate_extent(mapping.axis)
            )
    schedulers = {
        features: LoopScheduler(
            context, fused_stage.copy_with_tile_extents(tile_extents), has_tile_loops=features not in group.members
        )
        for features, fused_stage in group.fused_stages.items()
    }
    nests = []
    for features in (root, *group.sibling_outputs):
        loop_scheduler, tiled_axes = schedulers[features], group.map_root_axes(features, list(tile_shape))
        outer_loops = [
            loop_scheduler.split_axes((var,), tile_extent) if tile_extent > 1 else loop_scheduler.loop_names.pop(var)
            for var, (tile_extent, _) in zip(tiled_axes, tile_shape.values())
        ]
        tile_loops = (
            [*outer_loops, loop_scheduler.split_axes((tiled_axes[-1],), l1_rows)] if has_subtiles else outer_loops
        )
        inner_axes = [var for var in features.spatial_axes if var in loop_scheduler.loop_names]
        loop_scheduler.reorder_loops(
            *tile_loops,
            *loop_scheduler.get_loop_names(inner_axes),
            *loop_scheduler.get_loop_names(features.reduction_axes),
        )
        loop_scheduler.vectorize_tile(inner_axes, (features.name, tile_loops[-1]))
        nests.append(_OutputNest(loop_scheduler, outer_loops, tile_loops))
    _fuse_sibling_nests(nests)
    for member in group.members:
        loop_level = root.name, (nests[0].shared_loops if has_no_halo[member] else nests[0].outer_loops)[-1]
        context.get_stage(member).compute_at(*loop_level)
        loop_scheduler = schedulers[member]
        loop_scheduler.vectorize_tile(
            [var for var in member.spatial_axes if loop_scheduler.fused_stage.get_extent(var) > 1], loop_level
        )
    _prefetch_next_tile(context, group, _merge_vector_loops(schedulers.values()), last_axis, tile_rows)
    return nests


def _prefetch_next_tile(
    context: CPUContext, group: FusionGroup, vector_loops: _VectorLoops, var: Var, tile_rows: int
) -> None:
    """Prefetch the next tile's input in the stage with the most arithmetic, to overlap loads with computation."""
    features, group_buffers = (
        group.max_cost_stage,
        {out for member in group.all_stages for out in member.stage.outputs},
    )
    if (vector_loop := vector_loops.get(features)) is None:
        return
    l2_bytes = context.machine.l2_bytes
    for access in features.accesses:
        buffer, stride = access.buffer, access.get_stride(group.axis_mappings[features][var].axis)
        if (
            not stride
            or access.get_stride(vector_loop.axis) != 1
            or buffer in group_buffers
            or buffer not in features.stage.inputs
        ):
            continue
        exceeds_cache = (
            buffer.element_count or math.inf
        ) * buffer.dtype.size_bytes > context.costs.min_prefetched_l2_multiple * l2_bytes
        is_distance_in_cache = (
            0 < stride * tile_rows * buffer.dtype.size_bytes <= l2_bytes // context.costs.prefetch_distance_l2_divisor
        )
        if is_distance_in_cache and context.choose_flag(
            features.name,
            "prefetch",
            exceeds_cache and features.operation_count >= context.costs.min_prefetch_operations,
        ):
            context.get_stage(features).prefetch(
                Tensor(buffer), vector_loop.loop, -(-stride * tile_rows // vector_loop.width)
            )
