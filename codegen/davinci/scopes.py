"""Legalize stages in the cube unit's memories, L0A, L0B and L0C, which only `mad` and its copies can access."""

from dataclasses import replace

from texpr.analysis.liveness import LiveRange
from texpr.codegen.accelerator.allocator import LiveInterval, create_peak_usage_error
from texpr.codegen.davinci.machine import SCOPES
from texpr.codegen.davinci.memory import OVERFLOW_HINT
from texpr.errors import ScheduleError
from texpr.ir import expr
from texpr.ir.expr import Load, Node
from texpr.ir.simplify import map_loads
from texpr.schedule.explain import create_report
from texpr.schedule.primitives import placement
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule


def legalize_cube_scopes(graph: StageGraph) -> StageGraph:
    """Return `graph` with its L0A and L0B stages inlined, and its L0C stages storing unrounded sums.

    L0A and L0B hold only the operands of one `mad`, whose instruction selection emits their loads.
    """
    stage_schedules = [
        stage_schedule
        for stage_schedule in graph.get_ordered_stages()
        if stage_schedule.scope.startswith("l0") and not stage_schedule.is_inlined
    ]
    if not stage_schedules:
        return graph
    report = create_report(graph) if any(stage_schedule.scope != "l0c" for stage_schedule in stage_schedules) else {}
    graph = graph.copy()
    for stage_schedule in (graph[original_schedule.name] for original_schedule in stage_schedules):
        scope = SCOPES[stage_schedule.scope]
        if stage_schedule.scope == "l0c":
            _check_scope_condition(
                _is_tensorized_with_mad(stage_schedule),
                stage_schedule,
                f"Only mad writes {scope.label}, and {stage_schedule.name} is not tensorized with mad.",
            )
            _move_rounding_to_consumers(graph, stage_schedule)
            continue
        if (buffer_bytes := report[stage_schedule.name].buffer_bytes) > (scope.capacity_bytes or 0):
            raise create_peak_usage_error(
                [LiveInterval(stage_schedule.name, buffer_bytes, LiveRange(0, 0))],
                scope.capacity_bytes or 0,
                scope.label,
                OVERFLOW_HINT,
            )
        is_operand = (
            all(map(_is_tensorized_with_mad, graph.get_consumers(stage_schedule)))
            and stage_schedule.stage.reduction is None
        )
        _check_scope_condition(
            is_operand,
            stage_schedule,
            f"Only mad reads {scope.label}, so {stage_schedule.name} must be an operand of a tensorized mad.",
        )
        graph.set_stage(placement.compute_inline(graph, stage_schedule))
        for producer in graph.stage_schedules.values():
            if producer.compute_level.stage == stage_schedule.name:
                graph.set_stage(replace(producer, compute_level=stage_schedule.compute_level))
    return graph


def _is_tensorized_with_mad(stage_schedule: StageSchedule) -> bool:
    return any(loop.instruction == "mad" for loop in stage_schedule.loops)


def _check_scope_condition(is_satisfied: bool, stage_schedule: StageSchedule, reason: str) -> None:
    if not is_satisfied:
        raise ScheduleError(
            f"cannot keep {stage_schedule.name} in {SCOPES[stage_schedule.scope].label}\n  {reason}\n"
            f'  Legal instead: {stage_schedule.script_reference}.buffer("ub"), or tensorize(..., "mad") on the sum.'
        )


def _move_rounding_to_consumers(graph: StageGraph, stage_schedule: StageSchedule) -> None:
    """Make the stage of `stage_schedule` store its unrounded sums, and move the rounding into its consumers."""
    stage = stage_schedule.stage
    if stage.reduction is None:
        return
    (rounded_buffer,), (value,), unrounded_sum = stage.outputs, stage.body, stage.reduction.create_results()[0]
    (unrounded_buffer,) = graph.create_output_buffers(stage_schedule.name, stage.axes, [unrounded_sum])

    def round_load(load: Load) -> Node:
        return (
            expr.replace_nodes([value], {unrounded_sum: unrounded_buffer[load.args]})[0]
            if load.buffer is rounded_buffer
            else load
        )

    consumers = graph.get_consumers(stage_schedule)
    graph.set_stage(replace(stage_schedule, stage=replace(stage, outputs=(unrounded_buffer,), body=(unrounded_sum,))))
    for consumer in consumers:
        graph.redefine_stage(consumer, map_loads(consumer.stage.body, round_load))
