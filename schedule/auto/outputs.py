"""Fusion for programs with several outputs, so that they share producers and passes over memory."""

import math
from collections.abc import Sequence

from texpr.ir.expr import Buffer
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.loops import compute_loop_signature
from texpr.schedule.stage import Stage


def cache_consumed_outputs(context: CPUContext) -> None:
    """Apply `cache_write` to each output that has consumers.

    An output must be stored in full, but its cache stage can be tiled with the consumers.
    """
    graph = context.graph
    for stage_schedule in graph.get_ordered_stages():
        is_untileable = stage_schedule.stage.has_dependent_elements
        if (
            graph.is_output(stage_schedule)
            and graph.get_consumers(stage_schedule)
            and context.choose_flag(stage_schedule.name, "free", not is_untileable)
        ):
            context.schedule[stage_schedule.name].cache_write(for_readers=True)


def _find_largest_inputs(root: FusedStage) -> list[Buffer]:
    element_counts = {
        load.buffer: load.buffer.element_count or math.inf
        for features in root.all_stages
        for load in features.loads
        if load.buffer not in root.private_buffers
    }
    max_count = max(element_counts.values(), default=0)
    return [buffer for buffer, element_count in element_counts.items() if element_count == max_count]


def fuse_sibling_loops(context: CPUContext, roots: Sequence[FusedStage]) -> None:
    """Fuse the loops of outputs that have a largest input in common and equal loop signatures."""
    stages_by_key: dict[object, Stage] = {}
    for root in reversed(roots):
        features, stage = root.features, context.get_stage(root.features)
        if not features.is_output or features.untileable_axes:
            continue
        if context.graph.get_consumers(stage.stage_schedule) or not stage.stage_schedule.loops:
            continue
        keys = [(buffer, compute_loop_signature(stage)) for buffer in _find_largest_inputs(root)]
        target_stage = next((stages_by_key[key] for key in keys if key in stages_by_key), stage)
        stages_by_key = dict.fromkeys(keys, target_stage) | stages_by_key
        if target_stage is not stage and context.choose_flag(features.name, "share_loops", True):
            stage.compute_with(target_stage, target_stage.axes[-1])
