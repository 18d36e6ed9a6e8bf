"""Primitives that set a stage's compute level, storage level and storage layout."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from texpr.analysis.accesses import collect_guarded_reads
from texpr.errors import ScheduleError
from texpr.ir.expr import Node
from texpr.ir.printer import format_expression
from texpr.ir.simplify import simplify_node
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import (
    ROOT,
    LoopLevel,
    Skew,
    Split,
    StageSchedule,
    create_unique_name,
    quote_name,
)
from texpr.schedule.target import list_scope_names


def _check_not_output(graph: StageGraph, stage_schedule: StageSchedule, action: str) -> None:
    if graph.is_output(stage_schedule):
        raise ScheduleError(
            f"cannot {action}\n"
            f"  {stage_schedule.name} is an output: it is stored in full, in the caller's row-major array.\n"
            f"  Legal instead: apply it to the stage that {stage_schedule.script_reference}.cache_write() returns."
        )


def format_legal_loop_levels(stage_schedule: StageSchedule, loop_levels: Iterable[LoopLevel]) -> str:
    calls = (
        f"{stage_schedule.script_reference}.compute_at({quote_name(loop_level.stage)}, {quote_name(loop_level.loop)})"
        for loop_level in islice(loop_levels, 8)
    )
    return f"Legal instead: {', or '.join([*calls, f'{stage_schedule.script_reference}.compute_root()'])}."


def compute_at(graph: StageGraph, stage_schedule: StageSchedule, loop_level: LoopLevel) -> StageSchedule:
    action = f"compute {stage_schedule.name} at axis {loop_level.loop} of {loop_level.stage}"
    _check_not_output(graph, stage_schedule, action)

    def is_parent_stage(consumer: StageSchedule) -> bool:
        shared_level = consumer.compute_with_level
        return loop_level.stage in (consumer.name, shared_level and shared_level.stage)

    if not any(map(is_parent_stage, graph.iterate_transitive_consumers(stage_schedule))):
        loop_levels = (
            LoopLevel(consumer.name, loop.name)
            for consumer in graph.get_consumers(stage_schedule)
            for loop in consumer.loops
        )
        raise ScheduleError(
            f"cannot {action}\n  {loop_level.stage} does not use {stage_schedule.name}.\n"
            f"  {format_legal_loop_levels(stage_schedule, loop_levels)}"
        )
    return replace(stage_schedule, compute_level=loop_level, compute_with_level=None, is_inlined=False)


def compute_root(stage_schedule: StageSchedule) -> StageSchedule:
    return replace(stage_schedule, compute_level=ROOT, compute_with_level=None, is_inlined=False)


def compute_inline(graph: StageGraph, stage_schedule: StageSchedule) -> StageSchedule:
    _check_not_output(graph, stage_schedule, f"inline {stage_schedule.name}")
    if stage_schedule.stage.has_dependent_elements:
        raise ScheduleError(
            f"cannot inline {stage_schedule.name}\n"
            "  Its elements depend on one another, so it has no closed-form expression.\n"
            f"  Legal instead: {stage_schedule.script_reference}.compute_at(...) a loop of its consumer,"
            " to reduce its storage."
        )
    return replace(compute_root(stage_schedule), is_inlined=True, store_level=None)


def compute_with(graph: StageGraph, stage_schedule: StageSchedule, loop_level: LoopLevel) -> StageSchedule:
    parent_stage, action = graph[loop_level.stage], f"compute {stage_schedule.name} with {loop_level.stage}"
    ancestor: StageSchedule | None = parent_stage
    while ancestor is not None:
        if ancestor.name == stage_schedule.name:
            raise ScheduleError(f"cannot {action}\n  That would nest {stage_schedule.name} inside its own loops.")
        ancestor = graph[ancestor.compute_with_level.stage] if ancestor.compute_with_level else None
    for producer, consumer in ((stage_schedule, parent_stage), (parent_stage, stage_schedule)):
        if any(
            transitive_consumer.name == consumer.name
            for transitive_consumer in graph.iterate_transitive_consumers(producer)
        ):
            direct_loads = [
                read.load
                for read in collect_guarded_reads(consumer.stage.body)
                if read.load.buffer in producer.stage.outputs
            ]
            dependence_text = (
                f"reads {format_expression(direct_loads[0])}" if direct_loads else f"depends on {producer.name}"
            )
            raise ScheduleError(
                f"cannot {action}\n  {consumer.name} {dependence_text}, so they are not siblings.\n"
                f"  Legal instead: {producer.script_reference}.compute_at({quote_name(consumer.name)}, ...)."
            )
    return replace(compute_root(stage_schedule), compute_with_level=loop_level)


def store_at(graph: StageGraph, stage_schedule: StageSchedule, loop_level: LoopLevel) -> StageSchedule:
    if loop_level is not ROOT:
        _check_not_output(
            graph, stage_schedule, f"store {stage_schedule.name} at axis {loop_level.loop} of {loop_level.stage}"
        )
    return replace(stage_schedule, store_level=loop_level)


def check_scope(scope: str) -> str:
    if scope not in list_scope_names():
        raise ScheduleError(f"scope must be one of {', '.join(list_scope_names())}, got {scope!r}")
    return scope


def set_buffer_scope(
    graph: StageGraph, stage_schedule: StageSchedule, scope: str, is_double_buffered: bool
) -> StageSchedule:
    if check_scope(scope) != "global":
        _check_not_output(graph, stage_schedule, f"store {stage_schedule.name} in scope={scope!r}")
    return replace(stage_schedule, scope=scope, is_double_buffered=is_double_buffered)


def get_storage_axes(stage_schedule: StageSchedule) -> list[str]:
    names = [var.name for var in stage_schedule.stage.axes]
    for layout_transform in stage_schedule.layout:
        if isinstance(layout_transform, Split | Skew):
            index = names.index(layout_transform.source_axes[0])
            names[index : index + 1] = layout_transform.derived_axes
        else:
            names = list(layout_transform)
    return names


def apply_layout(
    stage_schedule: StageSchedule, index: Sequence[Node], shape: Sequence[Node]
) -> tuple[list[Node], list[Node]]:
    """Apply the layout of `stage_schedule` to `index` and `shape`, and return the storage index and shape."""
    names = [var.name for var in stage_schedule.stage.axes]
    indices, extents = dict(zip(names, index)), dict(zip(names, map(simplify_node, shape)))
    for layout_transform in (
        layout_transform for layout_transform in stage_schedule.layout if isinstance(layout_transform, Split | Skew)
    ):
        indices.update(layout_transform.map_axes_forward(indices, extents))
        extents.update(
            {name: simplify_node(extent) for name, extent in layout_transform.compute_extents(extents).items()}
        )
    return [indices[name] for name in get_storage_axes(stage_schedule)], [
        extents[name] for name in get_storage_axes(stage_schedule)
    ]


def resolve_storage_axis(stage_schedule: StageSchedule, dim: int | str) -> str:
    names = get_storage_axes(stage_schedule)
    if isinstance(dim, int) and -len(names) <= dim < len(names):
        return names[dim]
    if dim not in names:
        raise ScheduleError(
            f"the storage of {stage_schedule.name} has no axis {dim}\n  Its axes are: {', '.join(names)}."
        )
    return str(dim)


def reorder_storage(graph: StageGraph, stage_schedule: StageSchedule, axis_names: Sequence[str]) -> StageSchedule:
    _check_not_output(graph, stage_schedule, f"reorder the storage of {stage_schedule.name}")
    if len(set(axis_names)) < len(axis_names):
        raise ScheduleError(f"cannot store {stage_schedule.name} as {', '.join(axis_names)}: dims contains a duplicate")
    remaining_names = iter(axis_names)
    storage_order = tuple(
        next(remaining_names) if name in axis_names else name for name in get_storage_axes(stage_schedule)
    )
    return replace(stage_schedule, layout=(*stage_schedule.layout, storage_order))


def split_storage(graph: StageGraph, stage_schedule: StageSchedule, name: str, factor: int) -> StageSchedule:
    _check_not_output(graph, stage_schedule, f"split the storage of {stage_schedule.name}")
    outer_name, inner_name = (
        create_unique_name(f"{name}.{suffix}", get_storage_axes(stage_schedule)) for suffix in ("outer", "inner")
    )
    return replace(stage_schedule, layout=(*stage_schedule.layout, Split(name, outer_name, inner_name, factor)))


def skew_storage(
    graph: StageGraph, stage_schedule: StageSchedule, outer_name: str, inner_name: str, factor: int
) -> StageSchedule:
    _check_not_output(graph, stage_schedule, f"skew the storage of {stage_schedule.name}")
    if outer_name == inner_name:
        raise ScheduleError(
            f"cannot skew the storage of {stage_schedule.name} with outer=inner={outer_name!r}: the axes must differ"
        )
    if any(isinstance(layout_transform, Skew) for layout_transform in stage_schedule.layout):
        raise ScheduleError(
            f"cannot skew the storage of {stage_schedule.name} twice, since each skew multiplies its size"
        )
    skewed_name = create_unique_name(f"{inner_name}.skewed", get_storage_axes(stage_schedule))
    return replace(stage_schedule, layout=(*stage_schedule.layout, Skew(outer_name, inner_name, skewed_name, factor)))
