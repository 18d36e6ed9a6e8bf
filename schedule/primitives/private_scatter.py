"""The "private" algorithm's rewrite: accumulate parts of a scatter separately, so that threads can share the work."""

from dataclasses import replace

from texpr.ir.dtypes import FLOAT64
from texpr.ir.expr import Buffer, copy_axis, create_axis, create_const, create_short_circuit_and
from texpr.ir.reduction import create_builtin_reduction
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.stage import Scatter, Stage
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule, create_unique_name


def split_scatter(graph: StageGraph, scatter: Scatter, part_count: int) -> StageSchedule:
    """Return a new scatter with one slice for each of `part_count` parts of the updates. `scatter` adds them up."""
    (initial_value, *operands), (out,), slice_axis = scatter.body, scatter.outputs, scatter.slice_axis
    dtype = FLOAT64 if out.dtype.is_float else out.dtype
    part_axis = create_axis(create_unique_name("part", [var.name for var in scatter.axes]), part_count)
    step_axis = copy_axis(slice_axis, extent=create_ceil_div(slice_axis.extent, part_count))
    position = part_axis * step_axis.extent + step_axis
    is_active, target_index, update = substitute_variables(operands, {slice_axis: position})
    is_active = create_short_circuit_and(position < slice_axis.extent, is_active)
    name = graph.create_unique_name(f"{scatter.name}.parts")
    parts = Buffer(name, (part_axis.extent, *out.shape), dtype)
    part_scatter = replace(
        scatter,
        name=name,
        outputs=(parts,),
        axes=(part_axis, *scatter.axes),
        body=tuple(map(simplify_node, (create_const(-0.0, dtype), is_active, target_index, update.cast(dtype)))),
        dim=scatter.dim + 1,
        slice_axis=step_axis,
    )
    part_schedule = graph.set_stage(StageSchedule.create_default_schedule(part_scatter))
    sum_axis = copy_axis(part_axis, "reduce")
    reduction = create_builtin_reduction("sum", [sum_axis], parts[(sum_axis, *scatter.axes)])
    (totals,) = graph.define_stage(f"{scatter.name}.totals", scatter.axes, reduction.create_results()).stage.outputs
    value = simplify_node((initial_value.cast(dtype) + totals[scatter.axes]).cast(out.dtype))
    result = Stage(name=scatter.name, outputs=scatter.outputs, axes=scatter.axes, body=(value,))
    graph.set_stage(StageSchedule.create_default_schedule(result))
    return part_schedule
