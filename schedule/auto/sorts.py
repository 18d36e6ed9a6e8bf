"""Select the algorithm of a sort, and its options."""

import math

from texpr.ir.stage import Sort
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, has_static_extent
from texpr.schedule.primitives.ranks import find_read_ranks
from texpr.schedule.sorting.items import get_item_dtypes
from texpr.schedule.sorting.network import MAX_LENGTH

_LANE_OPTIONS = (4, 8, 16, 32, 64)


def select_sort_algorithm(context: CPUContext, features: StageFeatures, sort: Sort) -> None:
    stage, core_count, slice_length = context.get_stage(features), context.machine.core_count, features.term_count
    rank_count = sum(count for _, count in find_read_ranks(context.graph, context.graph[features.name]) or ())
    has_ranks = 0 < 2 * rank_count <= estimate_extent(sort.axes[sort.dim])
    if has_ranks:
        stage.select_ranks()
    word_dtypes = get_item_dtypes(sort.body[0].dtype, sort.slice_axis.extent, "indices" in sort.fields)
    algorithms = ["merge", "threshold"]
    algorithms += ["network"] * (has_static_extent(sort.slice_axis) and slice_length <= MAX_LENGTH)
    algorithms += ["quickselect"] * has_ranks + ["prefixes"] * (len(word_dtypes) > 1)
    algorithm = context.choose_option(
        f"{features.name}.algorithm", algorithms, _select_default_algorithm(context, features, sort, algorithms)
    )
    if algorithm == "network":
        stage.algorithm(algorithm)
        return
    default_lanes = context.machine.vector_bytes // 4
    if algorithm != "threshold":
        vector_count = (
            context.costs.quickselect_sample_items if algorithm == "quickselect" else slice_length
        ) / default_lanes
        default_lanes <<= sum(vector_count > threshold for threshold in context.costs.merge_width_thresholds)
        if not context.machine.has_lane_masks:
            # Wide vectors spill, and two-word items must be repacked for each comparison.
            register_count = 4 if len(word_dtypes) == 1 or algorithm == "prefixes" else 1
            default_lanes = min(
                default_lanes, register_count * context.machine.vector_bytes // word_dtypes[-1].size_bytes
            )
    default_lanes = min(max(default_lanes, _LANE_OPTIONS[0]), _LANE_OPTIONS[-1])
    options = {"lanes": context.choose_option(f"{features.name}.lanes", _LANE_OPTIONS, default_lanes)}
    slice_count = math.prod(map(estimate_extent, features.tileable_axes))
    if (
        algorithm in ("merge", "prefixes")
        and slice_count < core_count
        and context.choose_flag(features.name, "threads", slice_length >= context.costs.min_parallel_sort_length)
    ):
        options["threads"] = core_count
    is_long = slice_length >= context.costs.min_partitioned_sort_length
    if algorithm in ("merge", "prefixes") and context.choose_flag(features.name, "partition", is_long):
        options["partition"] = 1
    stage.algorithm(algorithm, **options)


def _select_default_algorithm(context: CPUContext, features: StageFeatures, sort: Sort, algorithms: list[str]) -> str:
    costs, slice_length, result_count = context.costs, features.term_count, estimate_extent(sort.axes[sort.dim])
    is_slice_dense = features.accesses[0].get_stride(sort.slice_axis) == 1 if features.loads else True
    max_network_length = costs.max_dense_network_length if is_slice_dense else costs.max_strided_network_length
    can_fill_lanes = features.element_count * 8 >= context.machine.vector_bytes
    if "network" in algorithms and slice_length <= (
        max_network_length if can_fill_lanes else costs.max_scalar_network_length
    ):
        return "network"
    has_few_results = result_count * costs.min_threshold_selection_ratio <= slice_length
    if "quickselect" in algorithms and result_count > costs.quickselect_sample_items:
        return "quickselect"
    return "threshold" if has_few_results else "prefixes" if "prefixes" in algorithms else "merge"
