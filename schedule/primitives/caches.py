"""`cache_read`, `cache_write` and `regroup`: insert copy stages that have their own placement and layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from texpr.analysis.accesses import GuardedRead, collect_guarded_reads, compute_bounds_conditions
from texpr.analysis.intervals import compute_interval
from texpr.errors import ScheduleError
from texpr.ir import expr
from texpr.ir.expr import (
    TRUE,
    ZERO,
    Buffer,
    Load,
    Node,
    Var,
    as_load,
    create_axis,
    create_conjunction,
    create_const,
    create_select,
    get_loop_variables,
    rewrite_nodes,
    split_conjuncts,
)
from texpr.ir.printer import format_expression
from texpr.ir.reduction import Reduce, Reduction
from texpr.ir.simplify import create_ceil_div, map_loads, rebuild_simplified_node, simplify_node, substitute_variables
from texpr.ir.stage import SliceStage, Stage
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import Loop, StageSchedule, create_unique_name, quote_name

_MAX_PADDING_ELEMENTS = 2**24


def cache_write(graph: StageGraph, stage_schedule: StageSchedule, scope: str, for_readers: bool) -> StageSchedule:
    stage, name = stage_schedule.stage, graph.create_unique_name(f"{stage_schedule.name}.{scope}")
    cache_buffers = dict(zip(stage.outputs, graph.create_output_buffers(name, stage.axes, stage.outputs)))

    def redirect_loads(body: Sequence[Node]) -> tuple[Node, ...]:
        return map_loads(body, lambda load: cache_buffers.get(load.buffer, load.buffer)[load.args])

    if for_readers and not graph.is_output(stage_schedule):
        raise ScheduleError(
            f"cannot redirect the readers of {stage_schedule.name} to a cache\n"
            "  It is not an output, so it would have no consumers.\n"
            f"  Legal instead: {stage_schedule.script_reference}.buffer({quote_name(scope)})."
        )
    for reader in graph.get_consumers(stage_schedule) if for_readers else ():
        graph.redefine_stage(reader, redirect_loads(reader.stage.body))
    cache_stage = replace(stage, name=name, outputs=tuple(cache_buffers.values()), body=redirect_loads(stage.body))
    return replace(_move_computation(graph, stage_schedule, cache_stage, stage.axes), scope=scope)


def regroup_axis(graph: StageGraph, stage_schedule: StageSchedule, name: str, group_size: int) -> StageSchedule:
    stage, axis_names = stage_schedule.stage, [var.name for var in stage_schedule.stage.axes]
    error_prefix = f"cannot regroup axis {name} of {stage_schedule.name}"
    if stage.has_dependent_elements:
        raise ScheduleError(
            f"{error_prefix}\n  Its elements depend on one another.\n"
            f"  Legal instead: {stage_schedule.script_reference}.split_storage(...)."
        )
    if name not in axis_names:
        raise ScheduleError(f"{error_prefix}\n  Its spatial axes are: {', '.join(axis_names)}.")
    dim, var = axis_names.index(name), stage_schedule.root_axes[name]
    group_axis = create_axis(
        create_unique_name(f"{name}.group", stage_schedule.full_extents), create_ceil_div(var.extent, group_size)
    )
    member_axis = create_axis(
        create_unique_name(f"{name}.member", stage_schedule.full_extents), min(group_size, max(var.extent.hi, 1))
    )
    # A partial last group repeats its last element, so that no read needs a guard.
    body = substitute_variables(stage.body, {var: (group_axis * group_size + member_axis).min(var.extent - 1)})
    axes, name = (
        (*stage.axes[:dim], group_axis, member_axis, *stage.axes[dim + 1 :]),
        graph.create_unique_name(f"{stage_schedule.name}.groups"),
    )
    grouped_stage = Stage(
        name=name, outputs=graph.create_output_buffers(name, axes, stage.outputs), axes=axes, body=body
    )
    return _move_computation(
        graph,
        stage_schedule,
        grouped_stage,
        (*stage.axes[:dim], var // group_size, var % group_size, *stage.axes[dim + 1 :]),
    )


def _move_computation(
    graph: StageGraph, stage_schedule: StageSchedule, new_stage: Stage, index: Sequence[Node]
) -> StageSchedule:
    """Move the computation and the reduction loops of `stage_schedule` to `new_stage`.

    The original stage becomes a copy of `new_stage[index]`.
    """
    stage, default_schedule = stage_schedule.stage, StageSchedule.create_default_schedule(new_stage)
    loops, relations = stage_schedule.filter_loops(is_reduction=True)
    if new_stage.reduction is None:
        loops, relations = (), ()
    loops = default_schedule.filter_loops(is_reduction=False)[0] + loops
    new_stage_schedule = graph.set_stage(
        replace(default_schedule, loops=loops, relations=relations, algorithm=stage_schedule.algorithm)
    )
    body = tuple(simplify_node(out[index]) for out in new_stage.outputs)
    loops, relations = stage_schedule.filter_loops(is_reduction=False)
    if isinstance(stage, SliceStage):
        loops += (Loop(stage.axes[stage.dim].name, is_reduction=False),)
    copy_stage = Stage(name=stage_schedule.name, outputs=stage.outputs, axes=stage.axes, body=body)
    graph.set_stage(replace(stage_schedule, stage=copy_stage, loops=loops, relations=relations, prefetches=()))
    return new_stage_schedule


def cache_read(
    graph: StageGraph,
    stage_schedule: StageSchedule,
    buffer: Buffer,
    scope: str,
    axes: Sequence[str] | None,
    fill: float | None,
    widen: bool,
) -> StageSchedule:
    guarded_reads = [read for read in collect_guarded_reads(stage_schedule.stage.body) if read.load.buffer is buffer]
    if not guarded_reads or buffer in stage_schedule.stage.outputs:
        input_names = ", ".join(source_buffer.name for source_buffer in stage_schedule.stage.inputs) or "no tensors"
        raise ScheduleError(
            f"cannot cache {buffer.name} for {stage_schedule.name}\n  {stage_schedule.name} reads only: {input_names}."
        )
    padding_value = None if fill is None else _create_padding_value(buffer, fill)
    if axes is None:
        layout = _create_source_layout(graph, buffer, guarded_reads, is_padded=padding_value is not None)
    else:
        layout = _create_axis_layout(stage_schedule, guarded_reads, axes, is_padded=padding_value is not None)
    is_valid = create_conjunction([layout.guard, *compute_bounds_conditions(simplify_node(layout.element))])
    value = create_select(is_valid, layout.element, 0 if padding_value is None else padding_value)
    value = value.cast(buffer.dtype.arithmetic_dtype) if widen else value
    cache_schedule = graph.set_stage(
        replace(graph.define_stage(f"{buffer.name}.{scope}", layout.axes, [value]), scope=scope)
    )
    body = (
        stage_schedule.stage.body
        if padding_value is None
        else _drop_guards(stage_schedule.stage.body, buffer, padding_value, layout.absorbed_guards)
    )
    (cache_buffer,) = cache_schedule.stage.outputs

    def redirect_load(node: Node, args: tuple[Node, ...]) -> Node:
        if isinstance(node, Load) and node.buffer is buffer:
            return simplify_node(cache_buffer[layout.map_index(node.replace_args(args))].cast(buffer.dtype))
        is_widened_load = node.op == "cast" and isinstance(node.args[0], Load) and node.args[0].buffer is buffer
        if is_widened_load and cache_buffer.dtype is not buffer.dtype:
            return simplify_node(args[0].args[0].cast(node.dtype))
        return rebuild_simplified_node(node, args)

    graph.redefine_stage(stage_schedule, rewrite_nodes(body, redirect_load, lambda node: node.has_load))
    return cache_schedule


def _create_padding_value(buffer: Buffer, fill: float) -> Node:
    dtype = buffer.dtype
    if not dtype.is_float and not (dtype.limits[0] <= fill <= dtype.limits[1] and fill == int(fill)):
        raise ScheduleError(f"cannot pad the copy of {buffer.name} with fill={fill}, which is not a value of {dtype}")
    return create_const(fill, dtype)


@dataclass(frozen=True)
class _CacheLayout:
    """The layout of a cache: it stores `element` at index `axes` where `guard` is true."""

    axes: list[Var]
    element: Load
    map_index: Callable[[Node], Sequence[Node]]  # maps a load of the source to an index into the cache
    guard: Node = TRUE
    absorbed_guards: Sequence[Node] = ()  # the consumer's guards that `guard` replaces


def _create_source_layout(
    graph: StageGraph, buffer: Buffer, guarded_reads: list[GuardedRead], is_padded: bool
) -> _CacheLayout:
    writer = graph.get_writer(buffer)
    axes, offsets = [], []
    for dim, extent in enumerate(buffer.shape):
        start, stop = ZERO, extent
        for index in (read.load.args[dim] for read in guarded_reads if is_padded):
            lo, hi = compute_interval(index, get_loop_variables(index))
            if index.has_load or max(-lo.hi, hi.lo - extent.lo) > _MAX_PADDING_ELEMENTS:
                raise ScheduleError(
                    f"cannot pad the copy of {buffer.name}\n"
                    f"  Its index {format_expression(index)} is unbounded"
                    f" or requires more than {_MAX_PADDING_ELEMENTS} padding elements.\n"
                    "  Legal instead: cache_read without fill=."
                )
            start, stop = start.min(lo), stop.max(hi + 1)
        axes.append(create_axis(writer.stage.axes[dim].name if writer else f"i{dim}", simplify_node(stop - start)))
        offsets.append(start)
    element = buffer[[var + offset for var, offset in zip(axes, offsets)]]
    return _CacheLayout(axes, element, lambda load: [index - offset for index, offset in zip(load.args, offsets)])


def _create_axis_layout(
    stage_schedule: StageSchedule, guarded_reads: list[GuardedRead], axis_names: Sequence[str], is_padded: bool
) -> _CacheLayout:
    load, extents = guarded_reads[0].load, stage_schedule.full_extents
    error_prefix = f"cannot lay out the copy of {load.buffer.name} by {', '.join(axis_names) or 'no axes'}"
    if any(read.load is not load for read in guarded_reads) or any(index.has_load for index in load.args):
        raise ScheduleError(
            f"{error_prefix}\n  {stage_schedule.name} reads it at several indices, or at a data-dependent index.\n"
            "  Legal instead: cache_read without axes=."
        )
    if len(set(axis_names)) < len(axis_names):
        raise ScheduleError(f"{error_prefix}: axes={list(axis_names)} contains a duplicate")
    loop_values = {name: create_axis(name, extents[name]) for name in axis_names}
    values, tail_guards = stage_schedule.map_axes_backward(loop_values, extents)
    axis_values = {var: values[name] for name, var in stage_schedule.root_axes.items() if name in values}
    if missing_axes := sorted(var.name for var in get_loop_variables(load) - axis_values.keys()):
        raise ScheduleError(
            f"{error_prefix}\n  {format_expression(load)} also depends on {', '.join(missing_axes)}; add it to axes=."
        )
    shared_guards = [
        cond for cond in guarded_reads[0].guards if is_padded and all(cond in read.guards for read in guarded_reads)
    ]
    absorbed_guards = [
        cond for cond in shared_guards if not cond.has_load and get_loop_variables(cond) <= axis_values.keys()
    ]
    element, guard = substitute_variables([load, create_conjunction([*absorbed_guards, *tail_guards])], axis_values)
    forward_values = stage_schedule.map_axes_forward()
    return _CacheLayout(
        list(loop_values.values()),
        as_load(element),
        lambda _: [forward_values[name] for name in axis_names],
        guard,
        absorbed_guards,
    )


def _drop_guards(
    body: Sequence[Node], buffer: Buffer, padding_value: Node, absorbed_guards: Sequence[Node]
) -> tuple[Node, ...]:
    """Remove the guards on loads of `buffer` in `body` whose else value equals the result with `padding_value`."""

    def relax_condition(cond: Node, value: Node, else_value: Node) -> Node:
        load = value
        while load.op == "cast":
            load = load.args[0]
        if not isinstance(load, Load) or load.buffer is not buffer or any(index.has_load for index in load.args):
            return cond
        padded_value = simplify_node(expr.replace_nodes([value], {load: padding_value})[0])
        conditions = split_conjuncts(cond)
        if padded_value is not else_value or any(conjunct.has_load for conjunct in conditions):
            return cond
        return create_conjunction(
            conjunct for conjunct in conditions if conjunct not in (*absorbed_guards, *compute_bounds_conditions(load))
        )

    def rewrite_node(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "select":
            args = (relax_condition(*args), *args[1:])
        elif isinstance(node, Reduce) and node.reducer.kind in ("sum", "prod", "max", "min", "any", "all"):
            args = (relax_condition(args[0], args[1], Reduction.from_node(node).identity[0]), *args[1:])
        return rebuild_simplified_node(node, args)

    return rewrite_nodes(body, rewrite_node, lambda node: node.has_load)
