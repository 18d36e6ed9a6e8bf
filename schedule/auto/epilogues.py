"""Find contractions and their epilogues: pointwise consumers that are applied while results are in registers."""

from itertools import product

from texpr.ir.expr import collect_loads, iterate_postorder
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, has_static_extent, is_identity_access
from texpr.schedule.auto.register_tiles import find_reuse_axes
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule


def find_epilogues(context: CPUContext) -> set[str]:
    """Return the names of the last pointwise stages after contractions.

    Each epilogue is stored instead of its contraction's result, so it adds no memory traffic.
    """
    graph = context.graph
    last_consumers = {
        stage_schedule.name: _find_last_pointwise_consumer(graph, stage_schedule).name
        for stage_schedule in graph.get_ordered_stages()
        if stage_schedule.stage.reduction
    }
    epilogues: dict[str, str] = {}
    for name, last_consumer in last_consumers.items():
        features = context.extract_features(name)
        dim_and_group_size = _find_grouped_dimension(features)
        if dim_and_group_size is not None and context.choose_flag(name, "regroup", True):
            features = context.extract_features(_regroup_stage(context, name, *dim_and_group_size))
        if last_consumer != name and last_consumer not in epilogues and find_reuse_axes(context, features):
            is_grouped = (
                dim_and_group_size is not None and features.name != name and not graph.is_output(graph[last_consumer])
            )
            epilogues[last_consumer] = (
                _regroup_stage(context, last_consumer, *dim_and_group_size)
                if dim_and_group_size and is_grouped
                else last_consumer
            )
    return set(epilogues.values())


def _find_last_pointwise_consumer(graph: StageGraph, stage_schedule: StageSchedule) -> StageSchedule:
    while not graph.is_output(stage_schedule) and len(consumers := graph.get_consumers(stage_schedule)) == 1:
        stage, outputs = consumers[0].stage, stage_schedule.stage.outputs
        if not stage.is_pure_definition or stage.outputs[0].shape != outputs[0].shape:
            break
        if not all(is_identity_access(load, stage) for load in collect_loads(stage.body) if load.buffer in outputs):
            break
        stage_schedule = consumers[0]
    return stage_schedule


def _find_grouped_dimension(features: StageFeatures) -> tuple[int, int] | None:
    """Return (dimension, group size) if one operand is indexed by an axis and another only by `axis // group_size`."""
    if not features.reduction or features.reduction.reducer.kind != "sum" or features.untileable_axes:
        return None
    operands = [load for load in features.loads if not load.free_variables.isdisjoint(features.reduction_axes)]
    indexed_axes = [
        var for var in filter(has_static_extent, features.spatial_axes) if any(var in load.args for load in operands)
    ]
    for var, load in product(indexed_axes, operands):
        (use, *other_uses) = [node for node in iterate_postorder(load.args) if var in node.args] or [var]
        if use.op == "floordiv" and not other_uses and var not in load.args:
            group_size = use.args[1]
            if (
                group_size.is_const
                and group_size.integer_value > 1
                and estimate_extent(var) % group_size.integer_value == 0
            ):
                return features.stage.axes.index(var), group_size.integer_value
    return None


def _regroup_stage(context: CPUContext, name: str, dim: int, group_size: int) -> str:
    stage = context.schedule[name]
    grouped_stage = stage.regroup(stage.stage_schedule.stage.axes[dim].name, group_size)
    if not context.graph.is_output(stage.stage_schedule):
        stage.compute_inline()
    return grouped_stage.name
