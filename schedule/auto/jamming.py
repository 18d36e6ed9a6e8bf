"""Select the unroll-and-jam factor of a reduction, whose adjacent rows then share loads or partial results."""

from collections.abc import Sequence

from texpr.ir.expr import Var, create_const
from texpr.ir.op_table import UNROLLED_REDUCTION_OPS
from texpr.ir.simplify import substitute_variables
from texpr.ir.stage import Sort
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, has_static_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.cpu_machine import CPUCostParameters
from texpr.schedule.sorting.network import MAX_UNROLLED_SELECTION_LENGTH, get_static_ranks

JAM_FACTORS = (1, 2, 4, 8)


def can_share_terms(features: StageFeatures) -> bool:
    """Return whether jammed windows share partial results as well as loads, which holds if they have no weights."""
    reduction = features.reduction
    return reduction is not None and reduction.reducer.kind in UNROLLED_REDUCTION_OPS and len(features.loads) == 1


def _select_network_jam_factor(costs: CPUCostParameters, features: StageFeatures, sort: Sort, row_axis: Var) -> int:
    if (
        features.algorithm != "network"
        or not get_static_ranks(sort.ranks)
        or features.term_count > MAX_UNROLLED_SELECTION_LENGTH
        or features.iteration_count < costs.min_jammed_iterations
    ):
        return 1
    row_index = row_axis.hi // 2
    keys, next_keys = (
        {
            substitute_variables(features.body, {row_axis: create_const(row), sort.slice_axis: create_const(k)})
            for k in range(features.term_count)
        }
        for row in (row_index, row_index + 1)
    )
    if 2 * len(keys & next_keys) < features.term_count:
        return 1
    return (
        costs.small_window_jam_factor
        if features.term_count <= costs.large_window_taps
        else costs.large_window_jam_factor
    )


def _find_overlapping_window_stride(features: StageFeatures, row_axis: Var) -> int | None:
    """Return the stride, in taps, of a window along `row_axis` that shares most of its taps with the next, or None."""
    for access in features.accesses:
        for tap in filter(has_static_extent, features.reduction_axes):
            row_stride, tap_stride = access.get_stride(row_axis), access.get_stride(tap)
            window_stride, remainder = divmod(row_stride or 0, tap_stride) if tap_stride else (0, 0)
            if not remainder and 0 < 2 * window_stride < estimate_extent(tap):
                return window_stride
    return None


def select_jam_factor(costs: CPUCostParameters, features: StageFeatures, row_axis: Var) -> int:
    """Return the number of rows along `row_axis` to jam, or 1 if their windows do not overlap enough."""
    if isinstance(features.stage, Sort):
        return _select_network_jam_factor(costs, features, features.stage, row_axis)
    window_stride = _find_overlapping_window_stride(features, row_axis)
    if window_stride is None or features.iteration_count < costs.min_jammed_iterations:
        return 1
    if window_stride > 1:
        # The rows of an unseparated window share the shuffles of their strided loads.
        is_unrolled = len(features.reduction_axes) > 1 and features.term_count <= costs.large_window_taps
        return costs.large_window_jam_factor if is_unrolled else 1
    if can_share_terms(features) and len(features.reduction_axes) == 1:
        if features.term_count > costs.max_jammed_taps:
            return 1
        if features.term_count >= costs.wide_window_jam_factor - 1:
            # In a short column most windows meet a border. Jamming all rows makes their guards constants.
            is_short_column = has_static_extent(row_axis) and estimate_extent(row_axis) <= costs.max_jammed_rows
            return estimate_extent(row_axis) if is_short_column else costs.wide_window_jam_factor
    if features.term_count <= costs.small_window_taps:
        return costs.small_window_jam_factor
    # A window's weights occupy the registers that extra rows would need.
    is_within_limit = len(features.loads) == 1 and features.term_count <= costs.large_window_taps
    return costs.large_window_jam_factor if is_within_limit else 1


def select_row_jam_factor(
    context: CPUContext, fused_stage: FusedStage, spatial_axes: Sequence[Var], vector_axis: Var
) -> int:
    """Return the number of rows to reduce together when the reduction axis `vector_axis` is vectorized.

    The rows share the loads of a common operand, and several streams use more of the memory bandwidth than one.
    """
    features, machine, costs = fused_stage.features, context.machine, context.costs
    if not spatial_axes or fused_stage.producers or features.column_axis is not None or features.is_arg_reduction:
        return 1
    row_axis, loads = spatial_axes[-1], features.accesses[: len(features.loads)]
    streams = [access for access in loads if access.get_stride(row_axis) and access.get_stride(vector_axis)]
    has_shared_operand = any(access.get_stride(vector_axis) and row_axis not in access.strides for access in loads)
    row_bytes = features.term_count * features.element_bytes
    if (
        len(streams) != 1
        or features.operation_count > costs.max_latency_bound_step_operations
        or row_bytes < costs.min_strip_bytes
        or features.element_count < costs.row_jam_factor * machine.core_count
        or fused_stage.get_extent(row_axis) < costs.row_jam_factor
    ):
        return 1
    is_streamed = features.element_count * row_bytes > machine.core_count * machine.l2_bytes
    default_factor = costs.row_jam_factor if is_streamed or has_shared_operand else 1
    return context.choose_option(f"{features.name}.jam", JAM_FACTORS[:3], default_factor)
