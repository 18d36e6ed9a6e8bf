"""Bounds inference: compute each stage's enclosing loops and region, in reverse topological order.

This also performs the legality checks that depend on the complete schedule.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from texpr.analysis.accesses import GuardedRead
from texpr.errors import ScheduleError
from texpr.ir.dtypes import INT64
from texpr.ir.expr import FALSE, TRUE, Buffer, Node, Var, assume_range, collect_loads, create_axis
from texpr.ir.printer import format_expression
from texpr.ir.simplify import simplify_node
from texpr.ir.traversal import compute_topological_order
from texpr.limits import MAX_LOOP_DEPTH, MAX_UNROLLED_COPIES, MAX_VECTORIZED_EXTENT
from texpr.progress import track_progress
from texpr.schedule.analysis import footprint
from texpr.schedule.analysis.dependence import get_untileable_dimensions
from texpr.schedule.analysis.footprint import Interval
from texpr.schedule.lower.nest import Nest, SlidingWindowState
from texpr.schedule.primitives.legality import check_legality
from texpr.schedule.primitives.placement import format_legal_loop_levels
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import ROOT, Loop, LoopLevel, StageSchedule, quote_name


def infer_bounds(graph: StageGraph) -> list[Nest]:
    """Return the nests of all computed stages of `graph`, in topological order."""
    inference = _BoundsInference(graph)
    for group in track_progress("inferring bounds", _group_fused_stages(graph)[::-1]):
        inference.infer_group(group)
    return [nest for group in reversed(inference.groups) for nest in group]


def _group_fused_stages(graph: StageGraph) -> list[list[StageSchedule]]:
    """Return the `compute_with` groups of `graph` in topological order, each parent stage before its fused stages."""
    stage_schedules = graph.get_ordered_stages()
    fused_stages, non_inlined_names = (
        defaultdict(list),
        {stage_schedule.name for stage_schedule in stage_schedules if not stage_schedule.is_inlined},
    )
    for stage_schedule in stage_schedules:
        if stage_schedule.compute_with_level:
            if (parent_name := stage_schedule.compute_with_level.stage) not in non_inlined_names:
                state_description = "inlined" if graph[parent_name].is_inlined else "not read"
                raise ScheduleError(
                    f"cannot compute {stage_schedule.name} with {parent_name}, which is {state_description}\n"
                    f"  Legal instead: {stage_schedule.script_reference}.compute_root()."
                )
            fused_stages[parent_name].append(stage_schedule)
    groups: dict[str, list[StageSchedule]] = {}
    for stage_schedule in stage_schedules:
        if not stage_schedule.compute_with_level:
            group = [stage_schedule]
            for member in group:
                group += fused_stages[member.name]
            groups.update(dict.fromkeys((member.name for member in group), group))

    def get_dependencies(root_stage: StageSchedule) -> list[StageSchedule]:
        return [
            groups[producer.name][0] for member in groups[root_stage.name] for producer in graph.get_producers(member)
        ]

    ordered_roots = compute_topological_order(
        (groups[stage_schedule.name][0] for stage_schedule in stage_schedules), get_dependencies
    )
    index_by_name = {group_root.name: i for i, group_root in enumerate(ordered_roots)}
    for group_root in ordered_roots:
        for dependency in get_dependencies(group_root):
            if index_by_name[dependency.name] >= index_by_name[group_root.name]:
                names = ", ".join(
                    member.name for member in max(groups[group_root.name], groups[dependency.name], key=len)
                )
                raise ScheduleError(
                    f"cannot compute {names} in shared loops\n  One of these stages depends on the result of another.\n"
                    "  Legal instead: compute_root() for one of these stages."
                )
    return [groups[group_root.name] for group_root in ordered_roots]


class _BoundsInference:
    def __init__(self, graph: StageGraph) -> None:
        self.graph = graph
        self.groups: list[list[Nest]] = []
        self.nests: dict[str, Nest] = {}
        self.readers: dict[Buffer, list[Nest]] = defaultdict(list)
        self.loops: dict[Var, tuple[str, Loop]] = {}  # maps each variable to its stage name and loop

    def infer_group(self, stage_schedules: list[StageSchedule]) -> None:
        if stage_schedules[0].is_inlined or not any(map(self._get_required_outputs, stage_schedules)):
            return
        outer_variables = self._get_loop_path(stage_schedules[0], stage_schedules[0].compute_level, "compute")
        group: dict[str, Nest] = {}
        for stage_schedule in stage_schedules:
            parent_stage = (
                group[stage_schedule.compute_with_level.stage].stage_schedule
                if stage_schedule.compute_with_level
                else None
            )
            group[stage_schedule.name] = self._create_nest(
                _inherit_loop_kinds(stage_schedule, parent_stage) if parent_stage else stage_schedule, outer_variables
            )
        self._bind_loop_variables(group)
        for nest in group.values():
            self._refine_guards(nest)
            self._check_nest(nest)
            for buffer in nest.reads:
                self.readers[buffer].append(nest)
        self.nests.update(group)
        self.groups.append(list(group.values()))

    def _get_required_outputs(self, stage_schedule: StageSchedule) -> list[Buffer]:
        required_outputs = [
            out for out in stage_schedule.stage.outputs if out in self.graph.outputs or self.readers[out]
        ]
        return (
            list(stage_schedule.stage.outputs)
            if required_outputs and stage_schedule.stage.is_recurrence
            else required_outputs
        )

    def _get_consumers(self, stage_schedule: StageSchedule) -> list[Nest]:
        return list(dict.fromkeys(nest for out in stage_schedule.stage.outputs for nest in self.readers[out]))

    def _get_loop_path(self, stage_schedule: StageSchedule, loop_level: LoopLevel, action_verb: str) -> tuple[Var, ...]:
        if loop_level is ROOT:
            return ()
        if loop_level.stage not in self.nests:
            is_inlined = self.graph[loop_level.stage].is_inlined
            reason = (
                "is inlined, so it has no loops"
                if is_inlined
                else f"does not enclose the uses of {stage_schedule.name}"
            )
            raise self._create_placement_error(
                stage_schedule,
                f"{action_verb} {stage_schedule.name} at axis {loop_level.loop} of {loop_level.stage}",
                f"{loop_level.stage} {reason}.",
            )
        parent_nest = self.nests[loop_level.stage]
        return (
            parent_nest.outer_variables
            + parent_nest.variables[: parent_nest.stage_schedule.find_derived_loop_depth(loop_level.loop) + 1]
        )

    def _create_placement_error(self, stage_schedule: StageSchedule, action: str, reason: str) -> ScheduleError:
        read_paths = (
            []
            if self.graph.is_output(stage_schedule)
            else [self._get_read_path(consumer, stage_schedule) for consumer in self._get_consumers(stage_schedule)]
        )
        shared_variables = [
            level_variables[0] for level_variables in zip(*read_paths) if len(set(level_variables)) == 1
        ]
        loop_levels = [LoopLevel(self.loops[var][0], self.loops[var][1].name) for var in shared_variables]
        return ScheduleError(f"cannot {action}\n  {reason}\n  {format_legal_loop_levels(stage_schedule, loop_levels)}")

    def _get_read_path(self, consumer: Nest, stage_schedule: StageSchedule) -> tuple[Var, ...]:
        """Return the loops that enclose all reads of `stage_schedule` by `consumer`.

        A reduction's identity is read outside the reduction loops.
        """
        identity_loads = collect_loads(consumer.reduction.identity) if consumer.reduction else []
        if any(load.buffer in stage_schedule.stage.outputs for load in identity_loads):
            return consumer.outer_variables + consumer.variables[: consumer.first_reduction_depth]
        return consumer.path

    def _create_nest(self, stage_schedule: StageSchedule, outer_variables: tuple[Var, ...]) -> Nest:
        stage, consumers = stage_schedule.stage, self._get_consumers(stage_schedule)
        if outer_variables:
            parent_name, loop = self.loops[outer_variables[-1]]
            action = f"compute {stage_schedule.name} at axis {loop.name} of {parent_name}"
            if self.graph.is_output(stage_schedule):
                raise self._create_placement_error(
                    stage_schedule, action, f"{stage_schedule.name} is an output, so it must be computed in full."
                )
            for consumer in consumers:
                if self._get_read_path(consumer, stage_schedule)[: len(outer_variables)] != outer_variables:
                    read = format_expression(
                        next(consumer.reads[out] for out in stage.outputs if out in consumer.reads)[0].load
                    )
                    raise self._create_placement_error(
                        stage_schedule, action, f"{consumer.stage_schedule.name} reads {read} outside that loop."
                    )
        guarded_reads = [
            read
            for consumer in consumers
            for read in consumer.compute_reads_at_depth(len(outer_variables), stage.outputs)[0]
        ]
        untileable_dims = (
            get_untileable_dimensions(stage)
            if guarded_reads and not self.graph.is_output(stage_schedule)
            else range(len(stage.axes))
        )
        region = [
            Interval.create_full_interval(var.extent)
            if dim in untileable_dims
            else footprint.compute_bounding_interval(
                (read.load.args[dim] for read in guarded_reads), set(outer_variables), var.extent
            )
            for dim, var in enumerate(stage.axes)
        ]
        nest = Nest(self.graph, stage_schedule, outer_variables, region, self._get_required_outputs(stage_schedule))
        nest.outer_lane_variables = frozenset(var for var in outer_variables if self.loops[var][1].kind == "vectorized")
        nest.is_vector_read = any(
            loop.kind == "vectorized" for consumer in (nest, *consumers) for loop in consumer.stage_schedule.loops
        )
        nest.sliding_window = self._create_sliding_window(
            nest, [dim for dim in range(len(region)) if dim not in untileable_dims]
        )
        return nest

    def _create_sliding_window(self, nest: Nest, tileable_dims: list[int]) -> SlidingWindowState | None:
        stage_schedule = nest.stage_schedule
        if stage_schedule.store_level is None:
            return None
        storage_path = self._get_loop_path(stage_schedule, stage_schedule.store_level, "store")
        level_text = (
            "root"
            if stage_schedule.store_level is ROOT
            else f"axis {stage_schedule.store_level.loop} of {stage_schedule.store_level.stage}"
        )
        if nest.outer_variables[: len(storage_path)] != storage_path:
            raise ScheduleError(
                f"cannot store {stage_schedule.name} at {level_text}\n  It is computed outside that loop.\n"
                f"  Legal instead: {stage_schedule.script_reference}"
                f".compute_at({quote_name(stage_schedule.store_level.stage)},"
                f" {quote_name(stage_schedule.store_level.loop)})."
            )
        for parent_name, loop in (self.loops[var] for var in reversed(nest.outer_variables[len(storage_path) :])):
            if loop.kind in ("parallel", "vectorized"):
                raise ScheduleError(
                    f"cannot store {stage_schedule.name} at {level_text}\n"
                    f"  Iterations 0 and 1 of the {loop.kind} axis {loop.name}"
                    f" would write that storage concurrently.\n"
                    f"  Legal instead: {stage_schedule.script_reference}.store_at({quote_name(parent_name)},"
                    f" {quote_name(loop.name)})."
                )
        # Reuse values across the innermost enclosing loops that together shift `nest.region` along one dimension.
        loop_depth, sliding_dims = len(nest.outer_variables), set[int]()
        while loop_depth > len(storage_path):
            loop_dims = {
                dim
                for dim, interval in enumerate(nest.region)
                if nest.outer_variables[loop_depth - 1] in interval.variables
            }
            if len(sliding_dims | loop_dims) > 1 or self.loops[nest.outer_variables[loop_depth - 1]][1].speculate:
                break
            loop_depth, sliding_dims = loop_depth - 1, sliding_dims | loop_dims
        if loop_depth == len(nest.outer_variables) or not tileable_dims:
            return None
        return SlidingWindowState(
            min(sliding_dims or tileable_dims),
            loop_depth,
            Buffer(f"{stage_schedule.name}.first_new", (), INT64, scope="local"),
        )

    def _bind_loop_variables(self, group: dict[str, Nest]) -> None:
        """Create the loop variables of `group`. The extent of a shared loop is the maximum over its stages."""
        loop_owners: dict[str, list[tuple[str, int]]] = {}
        extents = defaultdict(list)
        for name, nest in group.items():
            loop_level = nest.stage_schedule.compute_with_level
            shared_owners = (
                loop_owners[loop_level.stage][
                    : group[loop_level.stage].stage_schedule.find_derived_loop_depth(loop_level.loop) + 1
                ]
                if loop_level
                else []
            )
            loop_owners[name] = shared_owners + [
                (name, loop_depth) for loop_depth in range(len(shared_owners), len(nest.stage_schedule.loops))
            ]
            for loop_owner, loop in zip(loop_owners[name], nest.stage_schedule.loops):
                extents[loop_owner].append(nest.extents[loop.name])
        variables = {}
        for (name, loop_depth), member_extents in extents.items():
            loop = group[name].stage_schedule.loops[loop_depth]
            var = variables[name, loop_depth] = create_axis(loop.name, simplify_node(reduce(Node.max, member_extents)))
            self.loops[var] = name, loop
        for name, nest in group.items():
            nest.bind_variables([variables[loop_owner] for loop_owner in loop_owners[name]])

    def _refine_guards(self, nest: Nest) -> None:
        """Add guards to `nest` that skip the elements of its bounding box that are not required."""
        stage = nest.stage_schedule.stage
        if not nest.outputs:
            nest.guards = [FALSE]
        elif nest.sliding_window is not None:
            first_uncomputed_index = assume_range(nest.sliding_window.first_uncomputed_index[()], -(2**56), 2**56)
            nest.guards.append(simplify_node(nest.point[stage.axes[nest.sliding_window.dim]] >= first_uncomputed_index))
        elif not nest.outer_variables and stage.inputs and all(buffer.is_constant for buffer in stage.inputs):
            return  # `stage` runs once, at build time, so an isl query is not profitable
        elif len(consumers := self._get_consumers(nest.stage_schedule)) == 1 and not self.graph.is_output(
            nest.stage_schedule
        ):
            guarded_reads, tail_guards = consumers[0].compute_reads_at_depth(len(nest.outer_variables), stage.outputs)
            if len({(read.load.args, read.guards) for read in guarded_reads}) == 1:
                nest.guards += _compute_hull_guards(nest, guarded_reads[0], tail_guards)

    def _check_nest(self, nest: Nest) -> None:
        stage_schedule = nest.stage_schedule
        if len(nest.path) > MAX_LOOP_DEPTH:
            raise ScheduleError(
                f"{stage_schedule.name} is inside {len(nest.path)} loops; the limit is {MAX_LOOP_DEPTH}"
            )
        if stage_schedule.compute_with_level or (
            stage_schedule.stage.is_recurrence
            and stage_schedule.relations
            and nest.extents != stage_schedule.full_extents
        ):
            check_legality(
                stage_schedule, f"compute {stage_schedule.name} at its compute level", nest.bases, nest.extents
            )
        _check_lanes(nest)
        _check_prefetches(nest)
        _check_unroll_count(stage_schedule, [var for var in nest.path if self.loops[var][1].kind == "unrolled"])


def _check_lanes(nest: Nest) -> None:
    stage_schedule = nest.stage_schedule
    for loop in stage_schedule.loops:
        if loop.kind == "vectorized" and (lane_count := nest.extents[loop.name].lo) > MAX_VECTORIZED_EXTENT:
            raise ScheduleError(
                f"cannot vectorize axis {loop.name} of {stage_schedule.name}\n"
                f"  That requires {lane_count} vector lanes; the limit is {MAX_VECTORIZED_EXTENT}.\n"
                f"  Legal instead: {stage_schedule.script_reference}.vectorize("
                f"{stage_schedule.script_reference}.split({quote_name(loop.name)}, 64)[1])."
            )


def _check_prefetches(nest: Nest) -> None:
    for buffer in (buffer for buffer, *_ in nest.stage_schedule.prefetches if buffer in nest.reads):
        writer = nest.graph.get_writer(buffer)
        if writer is not None and (writer.compute_level is not ROOT or writer.compute_with_level):
            raise ScheduleError(
                f"cannot prefetch {buffer.name} in {nest.stage_schedule.name}\n"
                "  It is computed inside other loops, so its elements are either cached or not yet computed.\n"
                f"  Legal instead: {writer.script_reference}.compute_root()."
            )


def _check_unroll_count(stage_schedule: StageSchedule, unrolled_variables: Sequence[Var]) -> None:
    trip_counts = [var.extent for var in unrolled_variables]
    if (
        not all(trip_count.is_const for trip_count in trip_counts)
        or math.prod(trip_count.integer_value for trip_count in trip_counts) > MAX_UNROLLED_COPIES
    ):
        raise ScheduleError(
            f"cannot unroll {', '.join(var.name for var in unrolled_variables)} around {stage_schedule.name}\n"
            f"  Unrolling creates {' * '.join(map(format_expression, trip_counts))} copies; the count must be"
            f" a constant up to {MAX_UNROLLED_COPIES}.\n"
            "  Legal instead: split the axis, and unroll the inner loop."
        )


def _compute_hull_guards(nest: Nest, read: GuardedRead, tail_guards: Sequence[Node]) -> list[Node]:
    fixed_variables, stage = set(nest.outer_variables), nest.stage_schedule.stage
    if footprint.is_rectangular_access(read, fixed_variables):
        return []
    untileable_dims = get_untileable_dimensions(stage)
    point = {dim: nest.point[var] for dim, var in enumerate(stage.axes) if dim not in untileable_dims}
    conds = footprint.compute_hull_conditions(
        GuardedRead(read.load, (*read.guards, *tail_guards)), fixed_variables, nest.region, point
    )
    return [cond for cond in conds if cond is not TRUE and cond not in nest.guards]


def _inherit_loop_kinds(fused_stage: StageSchedule, parent_stage: StageSchedule) -> StageSchedule:
    """Return `fused_stage` with the annotations of the loops that it shares with `parent_stage`."""
    assert fused_stage.compute_with_level is not None
    shared_loops = parent_stage.loops[: parent_stage.find_derived_loop_depth(fused_stage.compute_with_level.loop) + 1]
    if len(fused_stage.loops) < len(shared_loops):
        raise ScheduleError(
            f"cannot compute {fused_stage.name} with {parent_stage.name} down to axis {shared_loops[-1].name}\n"
            f"  That shares {len(shared_loops)} loops, and {fused_stage.name} has only {len(fused_stage.loops)}.\n"
            "  Legal instead: split both stages identically, or specify an outer axis."
        )
    inherited_loops = (
        replace(loop, kind=parent_loop.kind, speculate=parent_loop.speculate)
        for loop, parent_loop in zip(fused_stage.loops, shared_loops)
    )
    return replace(fused_stage, loops=(*inherited_loops, *fused_stage.loops[len(shared_loops) :]))
