"""Algorithm selection: choose sort algorithms, separate sliding windows, and split long reductions."""

import math

from texpr.analysis.sliding_window import find_sliding_window
from texpr.errors import ScheduleError
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import Var
from texpr.ir.stage import Scatter, Sort
from texpr.schedule.auto import cost_model
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, get_axis_names, has_static_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.jamming import can_share_terms
from texpr.schedule.auto.reduction_splitting import split_float32_sum, split_reduction
from texpr.schedule.auto.register_tiles import find_reuse_axes
from texpr.schedule.auto.scans import select_scatter_algorithm
from texpr.schedule.auto.sorts import select_sort_algorithm
from texpr.schedule.primitives.rfactor import is_dense_arg_reduction
from texpr.schedule.primitives.windows import SEPARATION_METHODS, get_window_operands


def select_algorithms(context: CPUContext) -> set[str]:
    """Select the algorithms, and return the names of the new stages that must not be fused into their consumers."""
    unfused_names: set[str] = set()
    for stage_schedule in context.graph.get_ordered_stages():
        if stage_schedule.is_inlined or stage_schedule.stage.is_pure_definition:
            continue
        features = context.extract_features(stage_schedule.name)
        if isinstance(stage_schedule.stage, Sort):
            select_sort_algorithm(context, features, stage_schedule.stage)
        elif isinstance(stage_schedule.stage, Scatter):
            select_scatter_algorithm(context, features, stage_schedule.stage)
        elif (
            features.reduction
            and features.reduction.is_reorderable
            and features.reduction_axes
            and not find_reuse_axes(context, features)
        ):
            for name in _separate_windows(context, features):
                reduction_features = context.extract_features(name)
                needs_block_tasks = _has_too_few_results(context, reduction_features)
                old_names = set(context.graph.stage_schedules) if needs_block_tasks else set()
                unfused_names.update(_block_long_reduction(context, reduction_features))
                if needs_block_tasks:
                    unfused_names.update(context.graph.stage_schedules.keys() - old_names)
    return unfused_names


def _has_too_few_results(context: CPUContext, features: StageFeatures, results_per_task: int = 1) -> bool:
    """Return whether a reduction is long enough for threads, but has fewer tasks than the machine has cores."""
    return (
        features.element_count / results_per_task < context.machine.core_count
        and features.iteration_count > context.costs.min_thread_blocks * context.costs.thread_block_terms
    )


def _compute_window_strides(context: CPUContext, features: StageFeatures) -> dict[str, int]:
    """Return the window stride, in taps, of each reduction axis that slides with an output axis, by axis name."""
    strides = {}
    for tap in filter(has_static_extent, features.reduction_axes):
        expressions = get_window_operands(context.graph, features.stage_schedule, tap)
        window = find_sliding_window(expressions, tap, features.spatial_axes)
        # Windows share no element if the output axis ends within one step of the dilation.
        if window is not None and window.dilation < estimate_extent(window.output_axis):
            strides[tap.name] = abs(get_affine_form(window.index).terms.get(window.output_axis, 1))
    return strides


def _select_window_method(
    context: CPUContext, features: StageFeatures, taps: list[Var], window_strides: dict[str, int]
) -> str:
    """Return the default separation method for `taps[0]`, where `taps` are the window axes not yet separated."""
    (tap, *inner_taps), machine, costs = taps, context.machine, context.costs
    width, window_stride = estimate_extent(tap), window_strides[tap.name]
    window_bytes = (
        width * features.element_bytes * max(abs(access.get_stride(tap) or 0) for access in features.accesses)
    )
    # The "blocks" method tests padding once per row but reads each row twice, so the rows must fit in the L1 cache.
    is_wide_window = (
        width >= costs.min_blocks_window_taps
        and tap in features.guarded_axes
        and estimate_extent(features.spatial_axes[-1]) * window_stride >= 2 * width
    )
    if (
        inner_taps
        and is_wide_window
        and machine.has_lane_masks
        and window_bytes * costs.blocks_window_l1_divisor <= machine.l1_bytes
    ):
        return "blocks"
    is_jammed = (
        len(inner_taps) == 1
        and (_is_dense_in_largest_operand(features, inner_taps[0]) or estimate_extent(features.spatial_axes[-1]) <= 4)
        and window_stride == 1
        and can_share_terms(features)
        and width <= costs.max_jammed_taps
        and features.element_count * width >= costs.min_jammed_iterations
    )
    if (
        not is_jammed
        and width > (costs.outer_doubling_taps if inner_taps else costs.inner_doubling_taps) * window_stride
    ):
        return "doubling"
    reuse_factor = math.prod(map(estimate_extent, inner_taps)) / math.prod(
        window_strides[name] for name in get_axis_names(inner_taps)
    )
    is_small_window = machine.has_lane_masks and math.prod(map(estimate_extent, taps)) <= costs.max_unseparated_taps
    saves_terms = (
        not is_small_window and reuse_factor * width > costs.separated_tap_cost * width + costs.separation_overhead
    )
    saves_shuffles = (
        bool(inner_taps)
        and window_strides[inner_taps[-1].name] > 1
        and _is_dense_in_largest_operand(features, inner_taps[-1])
    )
    return "direct" if saves_terms or (saves_shuffles and width > 2) else "none"


def _separate_windows(context: CPUContext, features: StageFeatures) -> list[str]:
    """Separate the window axes of `features` and return the names of the resulting reduction stages.

    Outer axes are separated first, because their loads are dense.
    """
    window_strides, stage = _compute_window_strides(context, features), context.get_stage(features)
    if len(window_strides) < len(features.reduction_axes):
        return [features.name]
    new_stage_names = []
    for tap_index, name in enumerate(get_axis_names(features.reduction_axes)):
        default_method = _select_window_method(context, features, features.reduction_axes[tap_index:], window_strides)
        method = context.choose_option(
            f"{features.name}.separate.{name}", ["none", *SEPARATION_METHODS], default_method
        )
        try:
            new_stage_names += [] if method == "none" else [stage.separate(name, method).name]
        except ScheduleError:
            break
    return [name for name in (*new_stage_names, features.name) if context.graph[name].stage.reduction]


def _is_dense_in_largest_operand(features: StageFeatures, var: Var) -> bool:
    """Return whether `var` has unit stride in one of the largest operands, which excludes small weight vectors."""
    element_counts = {
        access: math.prod(map(estimate_extent, access.strides)) for access in features.accesses if var in access.strides
    }
    return any(
        access.get_stride(var) in (1, -1) and element_count == max(element_counts.values())
        for access, element_count in element_counts.items()
    )


def _block_long_reduction(context: CPUContext, features: StageFeatures) -> list[str]:
    """Split a long reduction into blocks where that is profitable, and return the stages that must stay unfused.

    Blocking bounds the error of a float32 sum, parallelizes a reduction with few outputs, and turns an arg-reduction
    into a min or max.
    """
    assert features.reduction is not None
    if not features.reduction_axes:
        return []
    costs, lane_count, fused_stage = context.costs, context.get_lane_count(features), FusedStage(features)
    contiguous_axes = cost_model.find_contiguous_axes(
        fused_stage, features.reduction_axes, len(features.reduction_axes) - 1
    )
    is_dense_axis = _is_dense_in_largest_operand(features, contiguous_axes[-1]) or (
        features.column_axis is not None and 2 * estimate_extent(features.column_axis) <= lane_count
    )
    is_vectorized = is_dense_axis and cost_model.compute_fused_extent(fused_stage, contiguous_axes) >= lane_count
    if is_dense_arg_reduction(features.reduction) and _try_block_search(context, features, is_vectorized):
        return []
    if not is_vectorized and _is_column_reduction(context, features):
        return _block_rows(context, features)
    results_per_task = (
        estimate_extent(features.column_axis)
        if features.column_axis is not None
        else 1
        if is_vectorized
        else lane_count
    )
    if features.is_float32_sum:
        terms_per_step = (
            cost_model.compute_terms_per_step(costs, fused_stage, contiguous_axes, lane_count) if is_vectorized else 1
        )
        split_float32_sum(context, features, terms_per_step)
    elif _has_too_few_results(context, features, results_per_task):
        split_reduction(context, features, costs.thread_block_terms)
    return []


def _block_rows(context: CPUContext, features: StageFeatures) -> list[str]:
    """Split a column reduction into blocks of whole rows, and return the name of the per-block stage.

    Blocks read memory in order, while a narrow strip of all rows would read a few bytes of each page.
    """
    costs, row_bytes = context.costs, estimate_extent(features.spatial_axes[-1]) * features.element_bytes
    if features.is_float32_sum:
        block_stage = context.schedule[split_float32_sum(context, features)[-1]]
    elif features.is_arg_reduction:
        # This size balances the search for the best block against the search within it, which gathers.
        context.get_stage(features).algorithm("blocks", size=1 << math.isqrt(features.term_count // 4).bit_length())
        block_stage = context.schedule[f"{features.name}.blocks"]
    else:
        block_rows = max(costs.sum_block_terms, context.machine.l2_bytes // 8 // row_bytes)
        block_stage = split_reduction(context, features, block_rows)
    *outer_axes, block_axis = get_axis_names(block_stage.stage_schedule.stage.axes)
    block_stage.reorder_storage(block_axis, *outer_axes)
    return [block_stage.name]


def _is_column_reduction(context: CPUContext, features: StageFeatures) -> bool:
    """Return whether the stage reduces so many rows that no strip of them stays in the L2 cache."""
    costs, machine = context.costs, context.machine
    assert features.reduction is not None
    if not features.spatial_axes or features.stage_schedule.layout:
        return False
    column_axis, strip_bytes = features.spatial_axes[-1], costs.max_accumulators * machine.vector_bytes
    return (
        _is_dense_in_largest_operand(features, column_axis)
        and estimate_extent(column_axis) >= context.get_lane_count(features)
        and features.term_count > costs.max_accumulated_terms
        # Longer rows are read efficiently in strips, unless accuracy requires blocks anyway.
        and (features.is_float32_sum or estimate_extent(column_axis) * features.element_bytes <= costs.strip_bytes)
        and (not features.is_arg_reduction or is_dense_arg_reduction(features.reduction))
        # The block sums are stored in full, so they must be small compared with an input.
        and any((load.buffer.element_count or 0) >= features.iteration_count for load in features.loads)
        and context.choose_flag(
            features.name,
            "row_blocks",
            features.term_count * strip_bytes > machine.l2_bytes // 2
            or features.iteration_count * features.element_bytes > 4 * machine.core_count * machine.l2_bytes,
        )
    )


def _try_block_search(context: CPUContext, features: StageFeatures, is_vectorized: bool) -> bool:
    """Select the algorithm of an arg-reduction, and return whether it is "blocks"."""
    machine, costs, lane_count = context.machine, context.costs, context.get_lane_count(features)
    has_many_rows = features.element_count >= costs.min_parallel_rows_per_core * machine.core_count
    # With lane masks, tracking indices that are no wider than the values is cheaper than searching for them.
    are_pairs_cheap = machine.has_lane_masks and features.element_bytes >= 4 and has_many_rows
    min_vector_count = costs.min_search_vectors_many_rows if has_many_rows else costs.min_search_vectors_few_rows
    is_long_reduction = is_vectorized and features.term_count >= min_vector_count * lane_count and not are_pairs_cheap
    default_algorithm = "blocks" if is_long_reduction else "pairs"
    if context.choose_option(f"{features.name}.algorithm", ["pairs", "blocks"], default_algorithm) != "blocks":
        return False
    block_size = 1 << (features.term_count // costs.search_block_count).bit_length()
    min_vectors, max_vectors = costs.search_block_vectors
    context.get_stage(features).algorithm(
        "blocks", size=min(max(block_size, min_vectors * lane_count), max_vectors * lane_count)
    )
    return True
