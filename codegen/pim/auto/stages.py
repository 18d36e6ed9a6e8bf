"""Select the stages to store in global memory, inline the others, and split long reductions into blocks."""

from texpr.codegen.pim.auto.features import PIMContext, PIMStageFeatures
from texpr.codegen.pim.instruction_selection.grid import count_points, get_extent
from texpr.ir.expr import Failure, Load, Node, collect_loads, iterate_postorder
from texpr.ir.reduction import Reduce
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.auto.reduction_splitting import factor_reduction


def split_and_inline_stages(context: PIMContext) -> None:
    for stage_schedule in context.graph.get_ordered_stages():
        _block_long_reduction(context, stage_schedule.name)
        features = context.extract_features(stage_schedule.name)
        if _can_inline(features) and context.choose_flag(
            features.name, "inline", _can_inline_without_recomputation(features)
        ):
            features.stage_handle.compute_inline()


def _block_long_reduction(context: PIMContext, stage_name: str) -> None:
    """Split the reduction `stage_name` into blocks that fit in local memory and can be distributed over cores."""
    features = context.extract_features(stage_name)
    reduction = features.stage.reduction
    if (
        not features.reduction
        or not reduction
        or not reduction.is_reorderable
        or features.column_grouping
        or not features.element_count
    ):
        return
    max_local_term_count = context.machine.target.local_memory // (
        features.machine.costs.local_memory_safety_factor * features.max_element_bytes * max(len(features.loads), 1)
    )
    block_size = max(min(features.machine.costs.max_reduction_terms, max_local_term_count), 2)
    if features.term_count <= block_size:
        return
    block_size = context.choose_option(
        f"{stage_name}.block", sorted({max(block_size // 4, 2), max(block_size // 2, 2), block_size}), block_size
    )
    outermost_axis = next(var for var in reduction.axes if get_extent(var) > 1)
    split_factor = block_size // (features.term_count // get_extent(outermost_axis))
    block_stage = factor_reduction(
        features.stage_handle, [outermost_axis.name], split_factor if split_factor > 1 else None
    )
    _block_long_reduction(context, block_stage.name)
    _block_long_reduction(context, stage_name)


def _find_consumer_loads(features: PIMStageFeatures) -> list[Load]:
    consumers = features.graph.get_consumers(features.stage_handle.stage_schedule)
    return [
        load
        for stage_schedule in consumers
        for load in collect_loads(stage_schedule.stage.body)
        if load.buffer in features.stage.outputs
    ]


def _has_runtime_check(body: tuple[Node, ...]) -> bool:
    return any(isinstance(node, Failure) for node in iterate_postorder(body))


def _can_inline(features: PIMStageFeatures) -> bool:
    if features.is_output or features.stage.is_recurrence or _has_runtime_check(features.body):
        return False
    if sum(1 for _ in iterate_postorder(features.body)) > features.machine.costs.max_inlined_nodes:
        return False
    return (
        _has_epilogue(features) if any(isinstance(node, Reduce) for node in iterate_postorder(features.body)) else True
    )


def _has_epilogue(features: PIMStageFeatures) -> bool:
    """Return whether each result of the reduction is read by exactly one element of a consumer without a reduction."""
    graph, consumer_loads = features.graph, _find_consumer_loads(features)
    consumer, *other_consumers = (
        stage_schedule.stage for stage_schedule in graph.get_consumers(features.stage_handle.stage_schedule)
    )
    if (
        other_consumers
        or len(consumer_loads) > 1
        or not features.reduction
        or not consumer.axes
        or consumer.is_recurrence
    ):
        return False
    body = expand_inlined_loads(graph, consumer.name, consumer.body)
    indices = [index for index, var in zip(consumer_loads[0].args, features.stage.axes) if var in features.spatial_axes]
    non_unit_axes = {var for var in consumer.axes if get_extent(var) > 1}
    is_one_to_one = set(indices) == non_unit_axes and len(indices) == len(non_unit_axes)
    is_pointwise = not _has_runtime_check(body) and all(
        not isinstance(node, Reduce) for node in iterate_postorder(body)
    )
    return is_one_to_one and is_pointwise and count_points(consumer.axes) == features.element_count


def _can_inline_without_recomputation(features: PIMStageFeatures) -> bool:
    """Return whether inlining the stage would repeat no arithmetic."""
    consumer_loads = _find_consumer_loads(features)
    return not features.operation_count or (
        len(consumer_loads) == 1 and count_points(list(consumer_loads[0].free_variables)) <= features.element_count
    )
