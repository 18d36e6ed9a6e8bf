"""Reject a loop transformation that violates a dependence, and suggest legal alternatives."""

from collections.abc import Iterator
from itertools import islice, pairwise, permutations

from texpr.errors import ScheduleError
from texpr.ir.statements import LoopKind
from texpr.schedule.analysis.dependence import CONCURRENT_KINDS, find_violation
from texpr.schedule.primitives import loops
from texpr.schedule.state.stage_schedule import AxisValues, Loop, StageSchedule, quote_name

_PRIMITIVES_BY_KIND = {"vectorized": "vectorize", "parallel": "parallel"}


def check_legality(
    stage_schedule: StageSchedule, action: str, bases: AxisValues | None = None, extents: AxisValues | None = None
) -> None:
    """Raise `ScheduleError` for `action` if `stage_schedule` violates a dependence.

    `bases` and `extents` define the region to check, which defaults to the entire tensor.
    """
    violation = find_violation(stage_schedule, bases or {}, extents or stage_schedule.full_extents)
    if violation is not None:
        loop, reason = violation
        raise ScheduleError(
            f"cannot {action}\n  {reason}\n  Legal instead: {_format_alternatives(stage_schedule, loop)}."
        )


def _format_alternatives(stage_schedule: StageSchedule, loop: Loop | None) -> str:
    if loop is None:
        return "fewer splits, fusions and skews of this stage"
    reduction = stage_schedule.stage.reduction
    if loop.speculate and reduction:
        return "speculate a loop outside the reduction's loops, in this stage or in one that it is computed at"
    alternatives = []
    if loop.is_reduction and loop.kind == "parallel" and reduction and reduction.reducer.associative:
        rfactor_call = f"{stage_schedule.script_reference}.rfactor({quote_name(loop.name)})"
        alternatives.append(
            f"{rfactor_call}.parallel({quote_name(loop.name)}), which keeps a partial result for each {loop.name}"
        )
    if loop.kind in CONCURRENT_KINDS:
        alternatives += islice(
            _suggest_annotations(loops.annotate_loop(stage_schedule, loop.name, kind="serial"), loop.kind), 3
        )
    else:
        alternatives += islice(_suggest_skews(stage_schedule), 1)
    if reduction and not reduction.is_reorderable and loop.is_reduction:
        alternatives.append("declare the reducer associative=True, commutative=True if it is, which allows rfactor too")
    return ", or ".join(alternatives) or f"leave {loop.name} a serial loop, in its original order"


def _is_schedule_legal(stage_schedule: StageSchedule) -> bool:
    return find_violation(stage_schedule, {}, stage_schedule.full_extents) is None


def _suggest_annotations(stage_schedule: StageSchedule, kind: LoopKind) -> Iterator[str]:
    spatial_names = [
        loop.name
        for loop in stage_schedule.loops
        if not loop.is_reduction and stage_schedule.full_extents[loop.name].hi > 1
    ]
    for name in spatial_names:
        if _is_schedule_legal(loops.annotate_loop(stage_schedule, name, kind=kind)):
            yield f"{stage_schedule.script_reference}.{_PRIMITIVES_BY_KIND[kind]}({quote_name(name)})"
    for outer_name, inner_name in pairwise(spatial_names) if stage_schedule.stage.is_recurrence else ():
        for factor in (1, 2, 3):
            skewed_schedule = loops.skew_loop(stage_schedule, outer_name, inner_name, factor)
            wavefront_axis = skewed_schedule.relations[-1].derived_axes[0]
            candidate_schedule = loops.annotate_loop(
                loops.reorder_loops(skewed_schedule, [wavefront_axis, outer_name]), outer_name, kind=kind
            )
            if _is_schedule_legal(candidate_schedule):
                skew_call = (
                    f"{stage_schedule.script_reference}.skew({quote_name(outer_name)}, {quote_name(inner_name)},"
                    f" {factor})"
                )
                yield (
                    f"{stage_schedule.script_reference}.reorder({skew_call}, {quote_name(outer_name)});"
                    f" {stage_schedule.script_reference}.{_PRIMITIVES_BY_KIND[kind]}({quote_name(outer_name)})"
                )
                break


def _suggest_skews(stage_schedule: StageSchedule) -> Iterator[str]:
    loop_names = [loop.name for loop in stage_schedule.loops[-6:]] if stage_schedule.stage.is_recurrence else []
    for outer_name, inner_name in permutations(loop_names, 2):
        for factor in (1, 2, 3):
            skewed_schedule = loops.skew_loop(stage_schedule, outer_name, inner_name, factor)
            if _is_schedule_legal(skewed_schedule):
                order_text = ", ".join(quote_name(loop.name) for loop in skewed_schedule.loops)
                yield (
                    f"{stage_schedule.script_reference}.skew({quote_name(outer_name)}, {quote_name(inner_name)},"
                    f" {factor});"
                    f" {stage_schedule.script_reference}.reorder({order_text})"
                )
