"""The "scan" algorithm: compute an associative or linear first-order recurrence in vectors and blocks."""

from texpr.ir.dtypes import BOOL
from texpr.ir.expr import ZERO, Load, collect_loads, copy_axis, create_value_variable, iterate_postorder
from texpr.ir.simplify import map_loads, simplify_node, substitute_variables
from texpr.ir.stage import Scan, Stage
from texpr.schedule.analysis.dependence import get_untileable_dimensions
from texpr.schedule.analysis.scans import match_associative_step
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule


def _find_fusible_recurrence(graph: StageGraph, stage_schedule: StageSchedule) -> Stage | None:
    """Return the stage if it is a recurrence, or else a recurrence that only this stage reads, element by element."""
    stage = stage_schedule.stage
    if not stage.is_pure_definition:
        return stage if stage.is_recurrence else None
    for producer in graph.get_producers(stage_schedule):
        outputs = producer.stage.outputs
        loads = [load for load in collect_loads(stage.body) if load.buffer in outputs]
        if (
            producer.stage.is_recurrence
            and not graph.is_output(producer)
            and len(graph.get_consumers(producer)) == 1
            and outputs[0].shape == stage.outputs[0].shape
            and all(load.args == tuple(map(simplify_node, stage.axes)) for load in loads)
        ):
            return producer.stage
    return None


def create_scan(graph: StageGraph, stage_schedule: StageSchedule) -> Scan | None:
    """Return the scan that computes the stage of `stage_schedule`, or None if there is none."""
    stage, recurrence = stage_schedule.stage, _find_fusible_recurrence(graph, stage_schedule)
    if recurrence is None or len(recurrence.outputs) > 1 or len(dims := get_untileable_dimensions(recurrence)) != 1:
        return None
    (dim,), (buffer,) = dims, recurrence.outputs
    axis, state = stage.axes[dim], create_value_variable("state", buffer.dtype)
    step_axis = copy_axis(axis, "reduce", simplify_node((axis.extent - 1).max(0)))
    (body,) = substitute_variables(recurrence.body, dict(zip(recurrence.axes, stage.axes)))
    (initial_value,), (step,) = (substitute_variables([body], {axis: index}) for index in (ZERO, step_axis + 1))
    (previous_element,) = substitute_variables([buffer[stage.axes]], {axis: step_axis})
    (step,) = map_loads([step], lambda load: state if load is previous_element else load)
    results = (
        (state,)
        if stage is recurrence
        else map_loads(stage.body, lambda load: state if load.buffer is buffer else load)
    )
    has_other_reads = any(
        node.op == "reduce" or (isinstance(node, Load) and node.buffer is buffer)
        for node in iterate_postorder([initial_value, step, *results])
    )
    is_arithmetic = buffer.dtype.arithmetic_dtype is buffer.dtype and not (buffer.dtype is BOOL and step.op == "select")
    if has_other_reads or not is_arithmetic or match_associative_step(step, state) is None:
        return None
    return Scan(
        name=stage.name,
        outputs=stage.outputs,
        axes=stage.axes,
        body=(initial_value, step, *results),
        dim=dim,
        slice_axis=step_axis,
        state=state,
    )
