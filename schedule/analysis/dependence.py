"""Check that a stage's loops preserve every dependence, and report a violating pair of iterations otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from texpr.analysis.accesses import collect_guarded_reads
from texpr.analysis.bounds_checking import create_lexicographic_less
from texpr.analysis.isl import IntegerSet, IslBudgetError
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.expr import FALSE, Node, Var, collect_loads, create_axis, create_conjunction, is_size
from texpr.ir.printer import format_element
from texpr.ir.simplify import substitute_variables
from texpr.ir.stage import SliceStage, Stage
from texpr.limits import MAX_ISL_OPERATIONS
from texpr.schedule.state.stage_schedule import AxisValues, Fuse, Loop, Skew, StageSchedule, is_row_major_order

CONCURRENT_KINDS = ("vectorized", "parallel")


def get_untileable_dimensions(stage: Stage) -> set[int]:
    """Return the dimensions of `stage` that must be computed in full: sorted, scattered or carrying a recurrence."""
    if isinstance(stage, SliceStage):
        return {stage.dim}
    self_loads = (
        [load for load in collect_loads(stage.body) if load.buffer in stage.outputs] if stage.is_recurrence else []
    )
    return {
        dim
        for dim, var in enumerate(stage.axes)
        if var.hi > 0 and any(load.args[dim] is not var for load in self_loads)
    }


def find_violation(
    stage_schedule: StageSchedule, bases: AxisValues, extents: AxisValues
) -> tuple[Loop | None, str] | None:
    """Return a loop that violates a dependence in the region of `bases` and `extents` and the reason, or None.

    The loop is None if isl exceeds its budget.
    """
    violation = _find_reduction_violation(stage_schedule)
    reduction = stage_schedule.stage.reduction
    if violation or not (stage_schedule.stage.is_recurrence or (reduction and not reduction.is_reorderable)):
        return violation
    is_sequential = not any(loop.kind in CONCURRENT_KINDS for loop in stage_schedule.loops)
    if is_sequential and is_row_major_order(
        stage_schedule.stage.loop_axes, stage_schedule.loops, stage_schedule.relations
    ):
        return None
    try:
        return _find_dependence_violation(stage_schedule, bases, extents)
    except IslBudgetError:
        return None, f"isl could not analyze the dependences within its budget of {MAX_ISL_OPERATIONS} operations."


def _find_reduction_violation(stage_schedule: StageSchedule) -> tuple[Loop, str] | None:
    reduction = stage_schedule.stage.reduction
    loops = [loop for loop in stage_schedule.loops if loop.is_reduction]
    element = format_element(stage_schedule.name, [0] * len(stage_schedule.stage.axes))
    if reduction is None or not loops:
        return None
    for loop in stage_schedule.loops[stage_schedule.loops.index(loops[0]) :]:
        if loop.speculate:
            return (loop, f"Re-executing an iteration of {loop.name} would accumulate its terms in {element} twice.")
    for loop in loops:
        conflict_text = f"Iterations {loop.name}=0 and {loop.name}=1 both update {element}"
        if loop.kind == "parallel":
            return loop, f"{conflict_text}, and two threads would do so concurrently."
        is_order_preserved = loop.kind != "vectorized" and (
            not loop.is_tree_reduction or (loop is loops[0] and reduction.reducer.associative)
        )
        if not is_order_preserved and not reduction.is_reorderable:
            missing_property = "commutative" if reduction.reducer.associative else "associative"
            return (
                loop,
                f"{conflict_text}, and must do so in order, since the reducer is not declared {missing_property}.",
            )
    return None


@dataclass
class _Iteration:
    """A symbolic iteration of a loop nest."""

    axis_values: dict[Var, Node]  # the value of each root axis
    order_keys: list[list[Var]]  # for each loop, values that order its iterations
    variables: list[Var]
    guards: list[Node]

    @staticmethod
    def create_symbolic_iteration(stage_schedule: StageSchedule, bases: AxisValues, extents: AxisValues) -> _Iteration:
        # Order a fused loop lexicographically by its components, which is affine even if their extents are symbolic.
        components_by_fused_axis = {
            relation.fused_axis: relation.source_axes
            for relation in stage_schedule.relations
            if isinstance(relation, Fuse)
        }
        for relation in stage_schedule.relations:
            if isinstance(relation, Skew):
                components_by_fused_axis.pop(relation.outer_axis, None)

        def expand_fused_axis(name: str) -> list[str]:
            return (
                [
                    component
                    for source_axis in components_by_fused_axis[name]
                    for component in expand_fused_axis(source_axis)
                ]
                if name in components_by_fused_axis
                else [name]
            )

        loop_values = {
            component: create_axis(component, extents[component])
            for loop in stage_schedule.loops
            for component in expand_fused_axis(loop.name)
        }
        values, guards = stage_schedule.map_axes_backward(loop_values, extents)
        axis_values = {var: values[name] + bases.get(name, 0) for name, var in stage_schedule.root_axes.items()}
        guards += [cond for var, value in axis_values.items() for cond in (value >= 0, value < var.extent)]
        order_keys = [
            [loop_values[component] for component in expand_fused_axis(loop.name)] for loop in stage_schedule.loops
        ]
        return _Iteration(axis_values, order_keys, list(loop_values.values()), guards)

    def substitute_axes(self, nodes: Sequence[Node]) -> tuple[Node, ...]:
        return substitute_variables(nodes, self.axis_values)


def _create_equality(left_nodes: Sequence[Node], right_nodes: Sequence[Node]) -> Node:
    return create_conjunction(a.eq(b) for a, b in zip(left_nodes, right_nodes))


def _iterate_dependences(
    stage_schedule: StageSchedule, source_iteration: _Iteration, sink_iteration: _Iteration
) -> Iterator[list[Node]]:
    """Yield, for each dependence, the conditions under which `sink_iteration` depends on `source_iteration`."""
    stage = stage_schedule.stage
    if stage.reduction is not None:
        order_cond = create_lexicographic_less(
            source_iteration.substitute_axes(stage.reduction.axes), sink_iteration.substitute_axes(stage.reduction.axes)
        )
        yield [
            _create_equality(source_iteration.substitute_axes(stage.axes), sink_iteration.substitute_axes(stage.axes)),
            order_cond,
        ]
    for read in collect_guarded_reads(stage.body):
        if read.load.buffer in stage.outputs:
            yield [
                *sink_iteration.substitute_axes(read.guards),
                _create_equality(
                    source_iteration.substitute_axes(stage.axes), sink_iteration.substitute_axes(read.load.args)
                ),
            ]


def _find_dependence_violation(
    stage_schedule: StageSchedule, bases: AxisValues, extents: AxisValues
) -> tuple[Loop | None, str] | None:
    source_iteration, sink_iteration = (
        _Iteration.create_symbolic_iteration(stage_schedule, bases, extents),
        _Iteration.create_symbolic_iteration(stage_schedule, bases, extents),
    )
    is_violated = FALSE
    for loop, source_key, sink_key in reversed(
        list(zip(stage_schedule.loops, source_iteration.order_keys, sink_iteration.order_keys))
    ):
        is_same_iteration = _create_equality(source_key, sink_key)
        is_violated = (
            ~is_same_iteration if loop.kind in CONCURRENT_KINDS else create_lexicographic_less(sink_key, source_key)
        ) | (is_same_iteration & is_violated)
    for dependence in _iterate_dependences(stage_schedule, source_iteration, sink_iteration):
        constraint_system = IntegerSet(
            [*dependence, *source_iteration.guards, *sink_iteration.guards, is_violated],
            [*sink_iteration.variables, *source_iteration.variables],
        )
        if (point := constraint_system.find_point()) is not None:
            return _describe_violation(
                stage_schedule, source_iteration, sink_iteration, point, constraint_system.is_exact
            )
    return None


def _describe_violation(
    stage_schedule: StageSchedule,
    source_iteration: _Iteration,
    sink_iteration: _Iteration,
    point: dict[Node, int],
    is_exact: bool,
) -> tuple[Loop, str]:
    def evaluate_nodes(iteration: _Iteration, nodes: Sequence[Node]) -> list[int | None]:
        return [fold_at_point(node, point) for node in iteration.substitute_axes(nodes)]

    loop = next(
        loop
        for loop, a, b in zip(stage_schedule.loops, source_iteration.order_keys, sink_iteration.order_keys)
        if evaluate_nodes(source_iteration, a) != evaluate_nodes(sink_iteration, b)
    )
    sink_element, source_element = (
        format_element(stage_schedule.name, evaluate_nodes(iteration, stage_schedule.stage.axes))
        for iteration in (sink_iteration, source_iteration)
    )
    sizes_text = ", ".join(
        f"{var.name}={size_value}" for var, size_value in point.items() if isinstance(var, Var) and is_size(var)
    )
    size_prefix = f"With {sizes_text}, " if sizes_text else ""
    if (reduction := stage_schedule.stage.reduction) is not None:
        source_term_text, sink_term_text = (
            ", ".join(
                f"{var.name}={value}" for var, value in zip(reduction.axes, evaluate_nodes(iteration, reduction.axes))
            )
            for iteration in (source_iteration, sink_iteration)
        )
        missing_property = "commutative" if reduction.reducer.associative else "associative"
        order_text = f"would accumulate the term ({sink_term_text}) before ({source_term_text})"
        return loop, f"{size_prefix}{sink_element} {order_text}, and its reducer is not declared {missing_property}."
    conflict_texts = {"vectorized": "the same vector would write", "parallel": "another thread would write"}
    access_verb = "reads" if is_exact else "may read"
    return (
        loop,
        f"{size_prefix}{sink_element} {access_verb} {source_element},"
        f" which {conflict_texts.get(loop.kind, 'would be computed after it')}.",
    )
