"""The loop nest of one stage, with its enclosing loops and inferred region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import overload

from texpr.analysis.accesses import GuardedRead, collect_guarded_reads
from texpr.ir import expr
from texpr.ir.expr import TRUE, Buffer, Load, Node, Var, as_load, create_axis, create_value_variable, split_conjuncts
from texpr.ir.reduction import Reduction, as_reduce
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.ir.stage import SliceStage
from texpr.schedule.analysis.footprint import Interval
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import AxisValues, StageSchedule


@dataclass(frozen=True)
class SlidingWindowState:
    """Storage that persists across iterations, so that each computes only the new elements along `dim`."""

    dim: int
    storage_depth: int  # the number of loops that enclose the storage
    first_uncomputed_index: Buffer  # the first index along `dim` that the current iteration must compute


@dataclass(eq=False)
class Nest:
    graph: StageGraph
    stage_schedule: StageSchedule
    outer_variables: tuple[Var, ...]  # the variables of the loops that enclose this stage
    region: list[Interval]
    outputs: list[Buffer]  # the outputs that are read by a consumer or returned
    sliding_window: SlidingWindowState | None = None
    variables: tuple[Var, ...] = ()
    point: dict[Var, Node] = field(default_factory=dict)  # the root axes, in terms of `path`
    guards: list[Node] = field(default_factory=list)  # the conditions under which an element is computed
    term_guards: list[Node] = field(default_factory=list)  # the conditions under which a reduction term exists
    outer_lane_variables: frozenset[Var] = frozenset()  # the vectorized subset of `outer_variables`
    is_vector_read: bool = False

    @cached_property
    def bases(self) -> AxisValues:
        return {var.name: interval.base for var, interval in zip(self.stage_schedule.stage.axes, self.region)}

    @cached_property
    def extents(self) -> AxisValues:
        intervals = dict(zip(self.stage_schedule.stage.axes, self.region))
        root_axes = self.stage_schedule.root_axes.items()
        return self.stage_schedule.compute_extents(
            {name: intervals[axis].extent if axis in intervals else axis.extent for name, axis in root_axes}
        )

    @property
    def path(self) -> tuple[Var, ...]:
        return self.outer_variables + self.variables

    @cached_property
    def first_reduction_depth(self) -> int | None:
        """The depth of the outermost reduction loop."""
        return next(
            (loop_depth for loop_depth, loop in enumerate(self.stage_schedule.loops) if loop.is_reduction), None
        )

    def compute_axis_values(self, loop_values: Mapping[str, Node]) -> tuple[dict[Var, Node], list[Node]]:
        """Return the root axes in terms of `loop_values`, and the guards for tail iterations."""
        values, guards = self.stage_schedule.map_axes_backward(loop_values, self.extents)
        root_axes = self.stage_schedule.root_axes.items()
        return {var: simplify_node(values[name] + self.bases.get(name, 0)) for name, var in root_axes}, guards

    def bind_variables(self, variables: Sequence[Var]) -> None:
        """Bind the loops to `variables`. A variable that is shared with a sibling stage may have a larger extent."""
        self.variables = tuple(variables)
        loop_values = {loop.name: var for loop, var in zip(self.stage_schedule.loops, variables)}
        self.point = self.compute_axis_values(loop_values)[0]
        guards = self._compute_loop_guards(loop_values, is_reduction=False)
        for var, interval in zip(self.stage_schedule.stage.axes, self.region):
            # For a full axis, the loop guards already keep the index in bounds.
            if (index := self.point.get(var)) is not None and interval != Interval.create_full_interval(var.extent):
                guards += [index >= interval.first_index, index <= interval.last_index, index >= 0, index < var.extent]
        self.guards, self.term_guards = (
            _simplify_guards(guards),
            _simplify_guards(self._compute_loop_guards(loop_values, is_reduction=True)),
        )

    def _compute_loop_guards(self, loop_values: Mapping[str, Node], is_reduction: bool) -> list[Node]:
        selected_values = {
            loop.name: loop_values[loop.name] for loop in self.stage_schedule.loops if loop.is_reduction == is_reduction
        }
        return [
            *(var < self.extents[name] for name, var in selected_values.items()),
            *self.stage_schedule.map_axes_backward(selected_values, self.extents)[1],
        ]

    @cached_property
    def reduction(self) -> Reduction | None:
        """The stage's reduction in terms of the root axes, with inlined stages expanded."""
        reduction = self.stage_schedule.stage.reduction
        if reduction is None:
            return None
        return Reduction.from_node(
            as_reduce(expand_inlined_loads(self.graph, self.stage_schedule.name, [reduction.to_node()])[0])
        )

    @cached_property
    def results(self) -> tuple[Node, ...]:
        """Placeholders for the reduction's results in `body`."""
        return (
            tuple(create_value_variable("result", identity.dtype) for identity in self.reduction.identity)
            if self.reduction
            else ()
        )

    @cached_property
    def body(self) -> tuple[Node, ...]:
        stage = self.stage_schedule.stage
        is_slice_stage = isinstance(stage, SliceStage)
        values = stage.body if is_slice_stage else [stage.body[stage.outputs.index(out)] for out in self.outputs]
        if stage.reduction is not None:
            return expr.replace_nodes(values, dict(zip(stage.reduction.create_results(), self.results)))
        return expand_inlined_loads(self.graph, stage.name, values)

    @cached_property
    def reads(self) -> dict[Buffer, list[GuardedRead]]:
        """The stage's reads in terms of the root axes, keyed by buffer."""
        reads_by_buffer: dict[Buffer, list[GuardedRead]] = {}
        for read in collect_guarded_reads([self.reduction.to_node()] if self.reduction else self.body):
            reads_by_buffer.setdefault(read.load.buffer, []).append(read)
        return reads_by_buffer

    def compute_reads_at_depth(
        self, loop_depth: int, buffers: Sequence[Buffer]
    ) -> tuple[list[GuardedRead], list[Node]]:
        """Return the reads of `buffers` in one iteration of the outer `loop_depth` loops, and the tail guards.

        An axis whose derived loops are all relaxed is relaxed as one variable, which is exact for any split, fuse or
        skew.
        """
        fixed_loop_count = max(loop_depth - len(self.outer_variables), 0)
        loop_values = {loop.name: var for loop, var in zip(self.stage_schedule.loops, self.variables)}
        relaxed_axes = {loop.name for loop in self.stage_schedule.loops[fixed_loop_count:]}
        for relation in reversed(self.stage_schedule.relations):
            if relaxed_axes.issuperset(relation.derived_axes):
                relaxed_axes.update(relation.source_axes)
                loop_values.update({name: create_axis(name, self.extents[name]) for name in relation.source_axes})
        point, guards = self.compute_axis_values(loop_values)
        guarded_reads = []
        for read in (read for buffer in buffers for read in self.reads.get(buffer, ())):
            load, *conds = substitute_variables([read.load, *read.guards], point)
            guarded_reads.append(
                GuardedRead(as_load(load), tuple(conjunct for cond in conds for conjunct in split_conjuncts(cond)))
            )
        return guarded_reads, guards

    @overload
    def substitute_axes(self, nodes: Sequence[Load]) -> tuple[Load, ...]: ...
    @overload
    def substitute_axes(self, nodes: Sequence[Node]) -> tuple[Node, ...]: ...
    def substitute_axes(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        """Return `nodes` in terms of the loop variables."""
        return substitute_variables(nodes, self.point)


def _simplify_guards(guards: Sequence[Node]) -> list[Node]:
    return [guard for guard in dict.fromkeys(map(simplify_node, guards)) if guard is not TRUE]
