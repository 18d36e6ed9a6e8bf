"""Tiling of a group of fused stages for the vector unit."""

import math
from collections.abc import Container, Iterator, Sequence
from functools import partial

from texpr.analysis.sliding_window import find_sliding_window
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.davinci.auto.machine import DaVinciMachine
from texpr.codegen.davinci.auto.search import Candidate, CandidateSearch
from texpr.codegen.davinci.machine import FRACTAL_ROWS, MASK_LANES
from texpr.ir.expr import Var, collect_unconditional_nodes
from texpr.schedule.auto.features import StageFeatures, estimate_extent, get_axis_names
from texpr.schedule.auto.fusion import FusionGroup
from texpr.schedule.auto.tiling import compute_balanced_size, tile_stage
from texpr.schedule.schedule import Schedule
from texpr.schedule.stage import Stage

_NTH_ROOT_EPSILON = 0.01
"""The offset that prevents an exact integer n-th root from being truncated to the next lower integer."""


def schedule_tiles(search: CandidateSearch, group: FusionGroup) -> bool:
    """Tile `group`, and return False if its members do not fit in memory together with the root.

    If `group.members` is empty, tiling always succeeds, and the root is strip-mined if necessary.
    """
    stage_names = [features.name for features in group.top_level_stages]
    candidate_groups = [
        _create_candidates(search, group, growth_order) for growth_order in _enumerate_growth_orders(group)
    ] + [_create_flattened_candidates(search, group)]
    if search.apply_best_candidate(stage_names, candidate_groups):
        return True
    if not group.members:
        list(candidate_groups[0].values())[-1](search.context.schedule)
    return not group.members


def _find_windows(features: StageFeatures) -> dict[Var, Var]:
    """Return a map from each window reduction axis to the output axis of its sliding window."""
    expressions = (features.reduction.where, *features.reduction.terms) if features.reduction else ()
    return {
        tap: window.output_axis
        for tap in features.reduction_axes
        if (window := find_sliding_window(expressions, tap, features.spatial_axes))
    }


def _find_dense_axes(features: StageFeatures) -> set[Var]:
    """Return the axes with unit stride in a buffer of at least 1 / `FRACTAL_ROWS` of the largest buffer's size."""
    max_element_count = max(access.buffer.element_count or 0 for access in features.accesses)
    large_accesses = (
        access for access in features.accesses if (access.buffer.element_count or 0) * FRACTAL_ROWS >= max_element_count
    )
    return {var for access in large_accesses for var, stride in access.strides.items() if stride == 1}


def _find_sliding_axes(group: FusionGroup) -> set[Var]:
    """Return the axes of `group` that are the output axis of a sliding window."""
    return {
        var
        for features in group.top_level_stages
        for var in group.axes
        if group.axis_mappings[features][var].axis in _find_windows(features).values()
    }


def _enumerate_growth_orders(group: FusionGroup) -> Iterator[list[tuple[Var, ...]]]:
    """Yield the orders in which to enlarge a tile along the axes. Axes in one tuple are enlarged together."""
    root, windows = group.root, _find_windows(group.root)
    axes = (
        group.axes
        if group.members
        else [*root.spatial_axes, *(tap for tap in root.reduction_axes if tap not in windows)]
    )
    largest_access = max(root.accesses, key=lambda access: access.buffer.element_count or 0)
    if root.reduction_axes:
        axes = sorted(axes, key=lambda var: -abs(largest_access.get_stride(var) or math.inf))
    yield [(var,) for var in reversed(axes)]
    sliding_axes = _find_sliding_axes(group)
    window_axes, other_axes = (
        tuple(var for var in axes if var in sliding_axes),
        [(var,) for var in reversed(axes) if var not in sliding_axes],
    )
    if window_axes and other_axes:
        yield (
            [other_axes[0], window_axes, *other_axes[1:]]
            if axes[-1] not in sliding_axes
            else [window_axes[-1:], other_axes[0], *((v,) for v in window_axes[-2::-1]), *other_axes[1:]]
        )
    dense_axes = [var for var in axes if var in _find_dense_axes(root)]
    if len(dense_axes) > 1:
        yield [tuple(dense_axes), *((var,) for var in reversed(axes) if var not in dense_axes)]


def _compute_elements_per_point(group: FusionGroup, growth_order: Sequence[tuple[Var, ...]]) -> float:
    """Return the element count of the largest buffer per iteration point of the tiled axes."""
    point_count = math.prod(estimate_extent(var) for axes in growth_order for var in axes)
    element_counts = [
        features.iteration_count
        if not _find_windows(features)
        else max(access.buffer.element_count or 0 for access in features.accesses)
        for features in group.top_level_stages
    ]
    return max(max(element_counts) / max(point_count, 1), 1)


def _compute_tile_sizes(
    machine: DaVinciMachine,
    growth_order: Sequence[tuple[Var, ...]],
    point_count: float,
    dense_axes: Container[Var],
    is_transposed: bool,
) -> dict[str, int]:
    """Return tile sizes, by axis name, for a tile of approximately `point_count` iteration points.

    If `is_transposed`, the second axis of `growth_order` is vectorized, so one block is reserved for it before the
    first axis is sized.
    """
    tile_sizes: dict[Var, int] = {}
    reserved_lane_count = min(estimate_extent(growth_order[1][0]), FRACTAL_ROWS) if is_transposed else 1
    for order_index, axes in enumerate(growth_order):
        for axis_index, var in enumerate(sorted(axes, key=estimate_extent)):
            remaining_point_count = max(point_count / (reserved_lane_count if order_index == 0 else 1), 1)
            max_size = int(remaining_point_count ** (1 / (len(axes) - axis_index)) + _NTH_ROOT_EPSILON)
            is_vector_axis = var in dense_axes or (is_transposed and order_index == 1)
            size_limit = min(max_size, reserved_lane_count) if is_transposed and order_index == 1 else max_size
            tile_sizes[var] = compute_balanced_size(
                max(estimate_extent(var), 1), size_limit, _select_tile_granularity(machine, max_size, is_vector_axis)
            )
            point_count /= tile_sizes[var]
    return {var.name: tile_size for var, tile_size in tile_sizes.items()}


def _select_tile_granularity(machine: DaVinciMachine, max_size: int, is_vector_axis: bool) -> int:
    """Return the alignment of a tile size: a repeat or a block if `is_vector_axis` or `max_size` is large, else 1."""
    if is_vector_axis and max_size >= machine.costs.min_aligned_units * MASK_LANES:
        return MASK_LANES
    return FRACTAL_ROWS if is_vector_axis or max_size >= machine.costs.min_aligned_units * FRACTAL_ROWS else 1


def _create_candidates(
    search: CandidateSearch, group: FusionGroup, growth_order: Sequence[tuple[Var, ...]]
) -> dict[str, Candidate]:
    root, elements_per_point, candidates = (
        group.root,
        _compute_elements_per_point(group, growth_order),
        dict[str, Candidate](),
    )
    sliding_axes = _find_sliding_axes(group)
    is_transposed = (
        len(growth_order) > 1 and growth_order[0][0] in sliding_axes and growth_order[1][0] not in sliding_axes
    )
    for element_count in search.machine.costs.tile_element_counts:
        tile_sizes = _compute_tile_sizes(
            search.machine, growth_order, element_count / elements_per_point, _find_dense_axes(root), is_transposed
        )
        if not (root.reduction is None or root.reduction.is_reorderable):
            tile_sizes = {
                name: tile_size
                for name, tile_size in tile_sizes.items()
                if name not in get_axis_names(root.reduction_axes)
            }
        accumulation_step_count = math.prod(
            divide_ceil(estimate_extent(var), tile_sizes.get(var.name, estimate_extent(var) or 1))
            for var in root.reduction_axes
        )
        if (
            accumulation_step_count <= search.machine.costs.max_accumulated_terms
            or not root.is_float32_sum
            or not candidates
        ):
            label = ",".join(f"{name}:{tile_size}" for name, tile_size in tile_sizes.items()) or "whole"
            candidates[label] = partial(
                _apply_tiling, group, tile_sizes, growth_order[1][0] if is_transposed else None, search.core_count
            )
    return candidates


def _apply_tiling(
    group: FusionGroup, tile_sizes: dict[str, int], transposed_axis: Var | None, core_count: int, schedule: Schedule
) -> None:
    root = schedule[group.root.name]
    outer_loops, inner_loops = tile_stage(root, tile_sizes, core_count)
    _vectorize_nest(root, inner_loops)
    for features in group.members:
        member = schedule[features.name]
        if features.reduction and _is_read_once(features, group):
            member.compute_inline()
            continue
        member.buffer("ub")
        if transposed_axis is not None:
            vector_axis = group.axis_mappings[features][transposed_axis].axis
            member.reorder_storage(
                *get_axis_names(var for var in features.stage.axes if var is not vector_axis), vector_axis.name
            )
        if outer_loops:
            member.compute_at(root, outer_loops[0])
        _vectorize_nest(member, [axis.name for axis in member.axes])


def _vectorize_nest(stage: Stage, loop_names: Sequence[str]) -> None:
    """Vectorize `loop_names`, unless the outermost loop belongs to a reduction that cannot be reordered."""
    reduction, reduction_loops = (
        stage.stage_schedule.stage.reduction,
        [axis.name for axis in stage.axes if axis.is_reduction],
    )
    if loop_names and (reduction is None or reduction.is_reorderable or loop_names[0] not in reduction_loops):
        stage.vectorize(loop_names[0])


def _is_read_once(producer: StageFeatures, group: FusionGroup) -> bool:
    """Return whether `group` reads `producer` in one unconditional load, so that inlining it recomputes nothing.

    A tile computes each value over only the axes that the value depends on.
    """
    uses = [
        (features, load)
        for features in group.top_level_stages
        for load in features.loads
        if load.buffer in producer.stage.outputs
    ]
    reader, load = uses[0]
    has_simple_indices = all(index.op in ("var", "const") and index not in reader.reduction_axes for index in load.args)
    return len(uses) == 1 and has_simple_indices and load in collect_unconditional_nodes(reader.body)


def _create_flattened_candidates(search: CandidateSearch, group: FusionGroup) -> dict[str, Candidate]:
    """Return candidates that fuse the short or unaligned rows of a pointwise stage into one loop."""
    root = group.root
    if (
        group.members
        or root.reduction
        or len(root.spatial_axes) < 2
        or estimate_extent(root.spatial_axes[-1]) % FRACTAL_ROWS == 0
    ):
        return {}
    if any(access.strides and len(access.strides) < len(root.spatial_axes) for access in root.accesses):
        return {}

    def apply_tiling(tile_size: int, schedule: Schedule) -> None:
        stage = schedule[root.name]
        stage.vectorize(tile_stage(stage, {stage.fuse(*stage.axes).name: tile_size}, search.core_count)[1][0])

    tile_sizes = dict.fromkeys(
        compute_balanced_size(root.element_count, element_count, MASK_LANES)
        for element_count in search.machine.costs.tile_element_counts
    )
    return {f"all:{tile_size}": partial(apply_tiling, tile_size) for tile_size in tile_sizes}
