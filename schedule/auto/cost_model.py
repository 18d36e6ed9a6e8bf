"""A cost model that selects the axis to vectorize by estimated instruction count."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from texpr.ir.expr import Buffer, Load, Var, collect_loads, iterate_postorder
from texpr.ir.stage import Scatter, SliceStage, Sort
from texpr.limits import MAX_LANES
from texpr.schedule.auto.features import (
    StageFeatures,
    StridedAccess,
    estimate_extent,
    get_axis_names,
    has_static_extent,
)
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.cpu_machine import CPUCostParameters

ContiguousAxes = tuple[Var, ...]
"""Axes, outermost first, that are contiguous in memory and can be fused into one loop."""


@dataclass(frozen=True)
class VectorizationOption:
    axes: ContiguousAxes
    cost: float

    @property
    def label(self) -> str:
        return ".".join(get_axis_names(self.axes)) or "none"


def compute_fused_extent(fused_stage: FusedStage, contiguous_axes: ContiguousAxes) -> int:
    return math.prod(fused_stage.get_extent(var) for var in contiguous_axes)


def _compute_min_extent(fused_stage: FusedStage, contiguous_axes: Sequence[Var]) -> int:
    """Return the product of the static extents. A symbolic extent counts as 1, since it may be small at run time."""
    return math.prod(fused_stage.get_extent(var) for var in contiguous_axes if has_static_extent(var))


def _map_to_producer_axes(producer: FusedStage, contiguous_axes: ContiguousAxes) -> ContiguousAxes:
    return tuple(producer.consumer_axis_map[var] for var in contiguous_axes)


def _is_indexed_only_by_loads(load: Load, axes: Set[Var]) -> bool:
    """Return whether `load` depends on `axes` only through other loads, as in a table lookup."""
    return axes.isdisjoint(iterate_postorder(load.args, lambda node: not isinstance(node, Load)))


def are_axes_contiguous(
    fused_stage: FusedStage, outer_axis: Var, inner_axis: Var, may_guard_outer: bool = False
) -> bool:
    features = fused_stage.features
    is_guarded = inner_axis in features.guarded_axes or (
        outer_axis in features.guarded_axes and not (may_guard_outer and has_static_extent(inner_axis))
    )
    if is_guarded or outer_axis in features.untileable_axes or inner_axis in features.untileable_axes:
        return False
    if not has_static_extent(inner_axis) and not _can_fuse_without_division(fused_stage, outer_axis, inner_axis):
        return False
    for load, access in zip_longest(features.loads, features.accesses):
        if load is not None and _is_indexed_only_by_loads(load, {outer_axis, inner_axis}):
            continue
        inner_stride, outer_stride = access.get_stride(inner_axis), access.get_stride(outer_axis)
        if inner_stride is None or outer_stride != inner_stride * fused_stage.get_extent(inner_axis):
            return False
    return all(
        are_axes_contiguous(
            producer, producer.consumer_axis_map[outer_axis], producer.consumer_axis_map[inner_axis], may_guard_outer
        )
        for producer in fused_stage.producers
    )


def _can_fuse_without_division(fused_stage: FusedStage, outer_axis: Var, inner_axis: Var) -> bool:
    """Return whether `outer_axis` and `inner_axis`, which has a symbolic extent, can be fused without index division.

    Strides cannot prove contiguity, because they use estimated sizes. A loop with such a division is not affine, so isl
    could neither verify its dependences nor bound its reads.
    """

    features = fused_stage.features

    def is_full_row_access(load: Load) -> bool:
        index_pairs_with_extents = zip(pairwise(load.args), load.buffer.shape[1:])
        has_adjacent_indices = load.buffer.strides is None and any(
            index_pair == (outer_axis, inner_axis) and extent is inner_axis.extent
            for index_pair, extent in index_pairs_with_extents
        )
        return (
            sum(not index.free_variables.isdisjoint((outer_axis, inner_axis)) for index in load.args)
            == 2 * has_adjacent_indices
        )

    is_tiled = any(fused_stage.get_extent(var) != estimate_extent(var) for var in (outer_axis, inner_axis))
    return not (features.stage.is_recurrence or fused_stage.producers or is_tiled) and all(
        map(is_full_row_access, features.loads)
    )


def find_contiguous_axes(
    fused_stage: FusedStage, axes: Sequence[Var], last_index: int, target_extent: float = math.inf
) -> ContiguousAxes:
    first_index = last_index
    while first_index and _compute_min_extent(fused_stage, axes[first_index : last_index + 1]) < target_extent:
        if not are_axes_contiguous(fused_stage, axes[first_index - 1], axes[first_index]):
            break
        first_index -= 1
    return tuple(axes[first_index : last_index + 1])


def find_unit_stride_axis(features: StageFeatures, access: StridedAccess, vector_axis: Var) -> Var | None:
    """Return an axis other than `vector_axis` along which `access` has unit stride, or None.

    Unrolling that axis lets strided vector accesses share dense loads.
    """
    slice_axes = (
        [features.stage.slice_axis, *features.untileable_axes] if isinstance(features.stage, SliceStage) else []
    )
    return next(
        (
            var
            for var in (*slice_axes, *features.spatial_axes, *features.reduction_axes)
            if var is not vector_axis and access.get_stride(var) == 1
        ),
        None,
    )


def _estimate_shuffled_access_cost(
    costs: CPUCostParameters, features: StageFeatures, access: StridedAccess, var: Var, lane_count: int
) -> float | None:
    """Return the cost of `access`, vectorized along `var`, as dense accesses and shuffles, or None for a gather."""
    stride = access.get_stride(var)
    if stride in (0, 1, -1):
        return {0: costs.broadcast_load_cost, 1: 1, -1: costs.reversed_access_cost}[stride or 0]
    if stride is not None and stride > 1 and not features.stage.is_recurrence:
        unit_stride_axis = find_unit_stride_axis(features, access, var)
        is_transposable = unit_stride_axis is not None and (
            var not in features.reduction_axes or unit_stride_axis is features.column_axis
        )
        if is_transposable or stride <= costs.max_shuffled_stride:
            return (1 if is_transposable else stride) + math.log2(min(stride, costs.max_shuffled_vectors * lane_count))
    return None


def _estimate_access_cost(
    costs: CPUCostParameters, features: StageFeatures, access: StridedAccess, var: Var, lane_count: int
) -> float:
    return (
        _estimate_shuffled_access_cost(costs, features, access, var, lane_count) or costs.gather_lane_cost * lane_count
    )


def estimate_code_size(costs: CPUCostParameters, fused_stage: FusedStage, var: Var, lane_count: int) -> int:
    """Return the instruction count of one iteration of `fused_stage` and its producers, vectorized along `var`.

    Most CPUs expand a gather into one load per lane, and unrolling replicates those loads too.
    """
    features = fused_stage.features
    loads = (
        access
        for access in features.accesses[: len(features.loads)]
        if access.buffer not in fused_stage.private_buffers
    )
    gather_count = sum(
        _estimate_shuffled_access_cost(costs, features, access, var, lane_count) is None for access in loads
    )
    producer_size = sum(
        estimate_code_size(costs, producer, producer.consumer_axis_map[var], lane_count)
        for producer in fused_stage.producers
    )
    return features.operation_count + len(features.loads) + gather_count * lane_count + producer_size


def _estimate_iteration_cost(features: StageFeatures, access_costs: Sequence[float]) -> float:
    """Return the cost of one iteration, given its `access_costs`. Stores are amortized over all terms."""
    load_count = len(features.loads)
    is_store_amortized = features.reduction is not None
    return (
        features.operation_count
        + sum(access_costs[:load_count])
        + sum(access_costs[load_count:]) / (features.term_count if is_store_amortized else 1)
    )


def is_dense_axis(fused_stage: FusedStage, var: Var) -> bool:
    has_dense_accesses = all(
        access.get_stride(var) in (0, 1, -1)
        for access in fused_stage.features.accesses
        if access.buffer not in fused_stage.private_buffers
    )
    return has_dense_accesses and all(
        is_dense_axis(producer, producer.consumer_axis_map[var]) for producer in fused_stage.producers
    )


def compute_reduction_width(
    costs: CPUCostParameters, fused_stage: FusedStage, contiguous_axes: ContiguousAxes, lane_count: int
) -> int:
    """Return the vector width for a vectorized reduction axis.

    The width spans several registers to hide latency, or fewer registers if each step has many operations.
    """
    features, extent = fused_stage.features, compute_fused_extent(fused_stage, contiguous_axes)
    is_expensive = not features.is_float32_sum and (
        features.operation_count > costs.max_latency_bound_step_operations or features.is_arg_reduction
    )
    if features.column_axis is not None:
        return lane_count  # each column has an accumulator
    max_registers = (
        costs.max_accumulators // (1 + is_expensive)
        if features.is_float32_sum or is_dense_axis(fused_stage, contiguous_axes[-1])
        else 1
    )
    min_steps = costs.min_steps_per_arg_accumulator if features.is_arg_reduction else costs.min_steps_per_accumulator
    register_count = max(min(max_registers, features.term_count // (min_steps * lane_count), extent // lane_count), 1)
    return min(lane_count << register_count.bit_length() - 1, 1 << (extent - 1).bit_length(), MAX_LANES)


def compute_terms_per_step(
    costs: CPUCostParameters, fused_stage: FusedStage, contiguous_axes: ContiguousAxes, lane_count: int
) -> float:
    extent = compute_fused_extent(fused_stage, contiguous_axes)
    return extent / math.ceil(extent / compute_reduction_width(costs, fused_stage, contiguous_axes, lane_count))


def _exceeds_error_bound(costs: CPUCostParameters, features: StageFeatures, terms_per_step: float = 1) -> bool:
    is_long_reduction = (
        not all(map(has_static_extent, features.reduction_axes))
        or features.term_count > costs.max_accumulated_terms * terms_per_step
    )
    return features.is_float32_sum and is_long_reduction


def _estimate_horizontal_reduction_cost(costs: CPUCostParameters, features: StageFeatures) -> int:
    assert features.reduction is not None
    propagates_nan = features.reduction.reducer.kind in ("min", "max") and features.has_float_extrema
    return (
        costs.nan_aware_horizontal_reduction_cost
        if propagates_nan
        else costs.horizontal_reduction_cost * len(features.reduction.identity)
    )


def _has_strided_gather_index(features: StageFeatures, var: Var) -> bool:
    """Return whether a reduction gathers by indices that are not dense along `var`. Scalar code is then faster."""
    index_loads = {index_load for load in features.loads for index_load in collect_loads(load.args)}
    return features.reduction is not None and any(
        load in index_loads and access.get_stride(var) not in (None, 0, 1, -1)
        for load, access in zip(features.loads, features.accesses)
    )


def estimate_vectorized_cost(
    costs: CPUCostParameters,
    fused_stage: FusedStage,
    contiguous_axes: ContiguousAxes,
    lane_count: int,
    private_buffers: Set[Buffer],
) -> float:
    """Return the cost of `fused_stage` and its producers when vectorized along `contiguous_axes`."""
    features, var = fused_stage.features, contiguous_axes[-1]
    is_reduction_axis = var in features.reduction_axes
    if _exceeds_error_bound(
        costs,
        features,
        compute_terms_per_step(costs, fused_stage, contiguous_axes, lane_count) if is_reduction_axis else 1,
    ):
        return math.inf
    is_strided_scatter = isinstance(features.stage, Scatter) and features.accesses[-1].get_stride(var) != 1
    if features.has_vector_algorithm or is_strided_scatter or _has_strided_gather_index(features, var):
        return math.inf
    private_buffers = {*private_buffers, *fused_stage.private_buffers}
    access_costs = [
        1 if access.buffer in private_buffers else _estimate_access_cost(costs, features, access, var, lane_count)
        for access in features.accesses
    ]
    extent = compute_fused_extent(fused_stage, contiguous_axes)
    vector_count = features.iteration_count / extent * math.ceil(extent / lane_count)
    body_cost = vector_count * (
        _estimate_iteration_cost(features, access_costs)
        + (costs.network_item_cost if isinstance(features.stage, Sort) else 0)
    )
    horizontal_cost = (
        features.iteration_count / features.term_count * _estimate_horizontal_reduction_cost(costs, features)
        if is_reduction_axis
        else 0
    )
    return (
        body_cost
        + horizontal_cost
        + sum(
            estimate_vectorized_cost(
                costs, producer, _map_to_producer_axes(producer, contiguous_axes), lane_count, private_buffers
            )
            for producer in fused_stage.producers
        )
    )


def enumerate_vectorizations(
    costs: CPUCostParameters, fused_stage: FusedStage, lane_count: int, spatial_axes: Sequence[Var]
) -> list[VectorizationOption]:
    """Return the vectorization options for `fused_stage` and its producers, cheapest first.

    An option with no axes leaves the stage scalar, and each fused producer is then vectorized independently.
    """
    features = fused_stage.features
    scalar_cost = features.iteration_count * (
        _estimate_iteration_cost(features, [1] * len(features.accesses))
        + costs.network_item_cost * (features.algorithm == "network")
    )
    if _exceeds_error_bound(costs, features):
        scalar_cost *= costs.inaccurate_sum_cost_factor
    options = [
        VectorizationOption(
            (),
            scalar_cost
            + sum(
                enumerate_vectorizations(costs, producer, lane_count, ())[0].cost for producer in fused_stage.producers
            ),
        )
    ]
    is_reorderable = features.reduction is not None and features.reduction.is_reorderable
    for axes in (spatial_axes, features.reduction_axes if is_reorderable else ()):
        for last_index in reversed(range(len(axes))):
            contiguous_axes = find_contiguous_axes(
                fused_stage, axes, last_index, target_extent=costs.fused_axis_vectors * lane_count
            )
            if fused_stage.get_extent(axes[last_index]) > 1:
                options.append(
                    VectorizationOption(
                        contiguous_axes,
                        estimate_vectorized_cost(costs, fused_stage, contiguous_axes, lane_count, frozenset()),
                    )
                )
    if (
        len(spatial_axes) > 1
        and fused_stage.get_extent(spatial_axes[-1]) % lane_count
        and are_axes_contiguous(fused_stage, spatial_axes[-2], spatial_axes[-1], may_guard_outer=True)
    ):
        # Fusing short rows, such as the channels of a pixel, fills the vector but requires masks at the borders.
        contiguous_axes = tuple(spatial_axes[-2:])
        if all(option.axes[-2:] != contiguous_axes for option in options):
            options.append(
                VectorizationOption(
                    contiguous_axes,
                    costs.border_mask_cost_factor
                    * estimate_vectorized_cost(costs, fused_stage, contiguous_axes, lane_count, frozenset()),
                )
            )
    return sorted((option for option in options if option.cost < math.inf), key=lambda option: option.cost)
