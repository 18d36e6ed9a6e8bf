"""Select the algorithms of stages whose elements depend on one another: scans and scatters."""

from texpr.ir.dtypes import BOOL
from texpr.ir.stage import Scatter
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, estimate_operation_count
from texpr.schedule.primitives.scans import create_scan


def select_scans(context: CPUContext) -> None:
    """Scan each long associative recurrence along a dense axis, together with a pointwise consumer if it has one."""
    machine, costs = context.machine, context.costs
    for stage_schedule in context.graph.get_ordered_stages():
        if not stage_schedule.stage.is_recurrence:
            continue
        features, graph = context.extract_features(stage_schedule.name), context.graph
        axes = features.untileable_axes
        if features.spatial_axes[-1:] != axes or not axes or estimate_extent(axes[0]) < costs.min_scan_length:
            continue
        consumers = [consumer for consumer in graph.get_consumers(stage_schedule) if consumer.stage.is_pure_definition]
        is_fusible = len(graph.get_consumers(stage_schedule)) == 1 and not features.is_output
        candidates = [*consumers * is_fusible, stage_schedule]
        scan = next(filter(None, (create_scan(graph, candidate) for candidate in candidates)), None)
        if scan is not None and context.choose_flag(features.name, "scan", True):
            length = estimate_extent(axes[0])
            has_few_slices = features.element_count < length * machine.core_count
            is_parallel = has_few_slices and length >= costs.min_parallel_scan_length
            context.schedule[scan.name].algorithm(
                "scan",
                lanes=min(machine.vector_bytes // scan.state.dtype.size_bytes, costs.transposed_columns),
                threads=context.choose_option(
                    f"{features.name}.threads", [1, machine.core_count], machine.core_count if is_parallel else 1
                ),
            )


def select_scatter_algorithm(context: CPUContext, features: StageFeatures, scatter: Scatter) -> None:
    """Privatize a scatter that adds many updates into few elements: for each thread, and for consecutive updates."""
    machine, costs, (out,) = context.machine, context.costs, scatter.outputs
    bin_count, lane_count = estimate_extent(scatter.axes[scatter.dim]), machine.vector_bytes // 4
    max_copies = features.term_count // (costs.min_updates_per_bin * max(bin_count, 1))
    if not scatter.accumulate or out.dtype is BOOL or not max_copies:
        return
    has_columns = scatter.dim < len(scatter.axes) - 1 and features.element_count > 1
    task_count = features.element_count // (costs.max_accumulators * lane_count if has_columns else 1)
    is_parallel = task_count < machine.core_count and features.iteration_count >= 4 * costs.thread_block_terms
    part_count = min(machine.core_count, max_copies) if is_parallel else 1
    options = {"parts": part_count}
    if not has_columns:
        copy_count = min(
            costs.max_accumulators, machine.l1_bytes // 2 // (8 * max(bin_count, 1)), max_copies // part_count
        )
        options["copies"] = max(copy_count, 1)
        if estimate_operation_count(features.body[2:3], costs) > costs.max_scalar_index_operations:
            options["lanes"] = lane_count
    if options != {"parts": 1} and context.choose_flag(features.name, "private", True):
        context.get_stage(features).algorithm("private", **options)
