"""Reduce a sort to a top-k selection or an arg-reduction when only a prefix or suffix of its result is read."""

from dataclasses import replace

from texpr.analysis.accesses import collect_guarded_reads
from texpr.ir.dtypes import INT64
from texpr.ir.expr import Buffer, Load, Node, Var, copy_axis, create_const, create_select
from texpr.ir.reduction import create_builtin_reduction
from texpr.ir.simplify import map_loads, simplify_node, substitute_variables
from texpr.ir.stage import Sort, Stage
from texpr.schedule.analysis.footprint import compute_accessed_extent
from texpr.schedule.sorting.items import encode_key
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule


def shrink_sort(graph: StageGraph, stage_schedule: StageSchedule) -> None:
    sort = stage_schedule.stage
    assert isinstance(sort, Sort)
    if graph.is_output(stage_schedule):
        return
    slice_length = simplify_node(sort.slice_axis.extent)
    guarded_reads = [
        read
        for consumer in graph.get_consumers(stage_schedule)
        for read in collect_guarded_reads(consumer.stage.body)
        if read.load.buffer in sort.outputs
    ]
    accessed_extents = [
        (accessed_extent, from_end)
        for from_end in (False, True)
        if (accessed_extent := compute_accessed_extent(guarded_reads, sort.dim, from_end))
    ]
    accessed_extent, from_end = min(accessed_extents, default=(slice_length.hi, False))
    if accessed_extent >= slice_length.hi and accessed_extent != 1:
        return
    if from_end:
        # A suffix of a stable sort is a reversed prefix of the opposite-direction sort of the reversed slice.
        keys = substitute_variables(sort.body, {sort.slice_axis: slice_length - 1 - sort.slice_axis})
        sort = replace(sort, body=keys, descending=not sort.descending)
    result_axis = copy_axis(
        sort.axes[sort.dim],
        extent=simplify_node(create_const(accessed_extent).min(slice_length)) if accessed_extent > 1 else 1,
    )
    axes = (*sort.axes[: sort.dim], result_axis, *sort.axes[sort.dim + 1 :])
    outputs = graph.create_output_buffers(sort.name, axes, sort.outputs)
    replacements = dict(zip(sort.outputs, zip(outputs, sort.fields)))

    def redirect_load(load: Load) -> Node:
        if load.buffer not in replacements:
            return load
        (out, field), index = replacements[load.buffer], list(load.args)
        if from_end:
            index[sort.dim] = slice_length - 1 - index[sort.dim]
        return slice_length - 1 - out[index] if from_end and field == "indices" else out[index]

    for consumer in graph.get_consumers(stage_schedule):
        graph.redefine_stage(consumer, map_loads(consumer.stage.body, redirect_load))
    if accessed_extent == 1:
        _rewrite_as_arg_reduction(graph, sort, axes, outputs)
    else:
        graph.set_stage(
            replace(
                StageSchedule.create_default_schedule(replace(sort, axes=axes, outputs=outputs)),
                algorithm=("threshold", {}),
            )
        )
    graph.writers.update(dict.fromkeys(replacements, sort.name))


def _rewrite_as_arg_reduction(
    graph: StageGraph, sort: Sort, axes: tuple[Var, ...], outputs: tuple[Buffer, ...]
) -> None:
    """Replace `sort` by an arg-reduction that computes its first element.

    NaN sorts last, so an ascending sort takes the argmin of the integer keys, not of the floats.
    """
    (key,) = sort.body
    term = key.cast(key.dtype.arithmetic_dtype) if sort.descending else encode_key(key)
    extremum_index = (
        create_builtin_reduction("argmax" if sort.descending else "argmin", [sort.slice_axis], term)
        .create_results()[1]
        .cast(INT64)
    )
    if "values" in sort.fields:
        extremum_index = graph.define_stage(f"{sort.name}.position", axes, [extremum_index]).stage.outputs[0][axes]
        slice_length = sort.slice_axis.extent
        (value,) = substitute_variables([key], {sort.slice_axis: extremum_index.min(slice_length - 1).max(0)})
        key = create_select(slice_length > 0, value, 0)
    body = tuple(simplify_node(key if field == "values" else extremum_index) for field in sort.fields)
    graph.set_stage(StageSchedule.create_default_schedule(Stage(name=sort.name, outputs=outputs, axes=axes, body=body)))
