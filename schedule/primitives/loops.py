"""Primitives that transform the loops of one stage. `legality` checks the result."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import TypedDict, Unpack

from texpr.errors import ScheduleError
from texpr.ir.statements import LoopKind
from texpr.limits import MAX_EXTENT, MAX_LOOP_DEPTH
from texpr.schedule.state.stage_schedule import Fuse, Loop, Relation, Skew, Split, StageSchedule, create_unique_name


class LoopAnnotations(TypedDict, total=False):
    """The fields of `Loop` that `annotate_loop` replaces."""

    kind: LoopKind
    speculate: bool
    is_tree_reduction: bool
    instruction: str


def check_integer(value: object, parameter_name: str, min_value: int = 1, max_value: int = MAX_EXTENT) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not min_value <= int(value) <= max_value:
        raise ScheduleError(f"{parameter_name} must be an integer from {min_value} to {max_value}, not {value!r}")
    return int(value)


def _append_relation(stage_schedule: StageSchedule, relation: Relation) -> StageSchedule:
    if len(stage_schedule.loops) > MAX_LOOP_DEPTH:
        raise ScheduleError(
            f"{stage_schedule.name} would have {len(stage_schedule.loops)} loops; the limit is {MAX_LOOP_DEPTH}"
        )
    return replace(stage_schedule, relations=(*stage_schedule.relations, relation))


def split_loop(stage_schedule: StageSchedule, name: str, factor: int) -> StageSchedule:
    """Split the loop `name` by `factor`.

    The outer loop inherits the parallel and speculate annotations; the inner loop inherits vectorize, unroll and tree.
    """
    loop = stage_schedule.get_loop(name)
    outer_name, inner_name = (
        create_unique_name(f"{name}.{suffix}", stage_schedule.full_extents) for suffix in ("outer", "inner")
    )
    is_parallel = loop.kind == "parallel"
    # Partial results for each inner index would interleave the terms, which only a commutative reducer allows.
    is_tree_outer = (
        loop.is_tree_reduction
        and stage_schedule.stage.reduction is not None
        and not stage_schedule.stage.reduction.is_reorderable
    )
    new_loops = (
        replace(loop, name=outer_name, kind="parallel" if is_parallel else "serial", is_tree_reduction=is_tree_outer),
        replace(
            loop,
            name=inner_name,
            kind="serial" if is_parallel else loop.kind,
            speculate=False,
            is_tree_reduction=loop.is_tree_reduction and not is_tree_outer,
        ),
    )
    if loop.instruction:
        new_loops = replace(new_loops[0], instruction=""), new_loops[1]
    return _append_relation(
        stage_schedule.replace_loop(stage_schedule.get_loop_depth(name), *new_loops),
        Split(name, outer_name, inner_name, factor),
    )


def _get_compatible_loops(
    stage_schedule: StageSchedule, action: str, outer_name: str, inner_name: str
) -> tuple[Loop, Loop]:
    outer_loop, inner_loop = stage_schedule.get_loop(outer_name), stage_schedule.get_loop(inner_name)
    if outer_loop is inner_loop:
        raise ScheduleError(f"cannot {action} axis {outer_name} of {stage_schedule.name} with itself")
    if outer_loop.is_reduction != inner_loop.is_reduction:
        raise ScheduleError(
            f"cannot {action} {outer_name} with {inner_name} in {stage_schedule.name}\n"
            f"  {outer_name if outer_loop.is_reduction else inner_name} is a reduction axis and the other"
            f" is not, so no loop would"
            " delimit the accumulation of one result.\n"
            f"  Legal instead: {action} two axes of the same kind, or make the reduction axis spatial with rfactor."
        )
    return outer_loop, inner_loop


def fuse_loops(stage_schedule: StageSchedule, outer_name: str, inner_name: str) -> StageSchedule:
    """Fuse the loops `outer_name` and `inner_name` into one loop at the smaller of their depths."""
    outer_loop, inner_loop = _get_compatible_loops(stage_schedule, "fuse", outer_name, inner_name)
    fused_loop = Loop(
        create_unique_name(f"{outer_name}.{inner_name}", stage_schedule.full_extents),
        outer_loop.is_reduction,
        outer_loop.kind if outer_loop.kind == "parallel" else inner_loop.kind,
    )
    fused_loop = replace(fused_loop, instruction=inner_loop.instruction or outer_loop.instruction)
    min_depth, max_depth = sorted(
        (stage_schedule.get_loop_depth(outer_name), stage_schedule.get_loop_depth(inner_name))
    )
    return _append_relation(
        stage_schedule.replace_loop(max_depth).replace_loop(min_depth, fused_loop),
        Fuse(outer_name, inner_name, fused_loop.name),
    )


def skew_loop(stage_schedule: StageSchedule, outer_name: str, inner_name: str, factor: int) -> StageSchedule:
    _, loop = _get_compatible_loops(stage_schedule, "skew", outer_name, inner_name)
    skewed_loop = replace(loop, name=create_unique_name(f"{inner_name}.skewed", stage_schedule.full_extents))
    return _append_relation(
        stage_schedule.replace_loop(stage_schedule.get_loop_depth(inner_name), skewed_loop),
        Skew(outer_name, inner_name, skewed_loop.name, factor),
    )


def reorder_loops(stage_schedule: StageSchedule, names: Sequence[str]) -> StageSchedule:
    """Permute the loops `names` into the specified order. All other loops keep their depths."""
    if len(set(names)) < len(names):
        raise ScheduleError(f"cannot reorder {stage_schedule.name} as {', '.join(names)}: axes contains a duplicate")
    loops_by_depth = dict(zip(sorted(map(stage_schedule.get_loop_depth, names)), map(stage_schedule.get_loop, names)))
    return replace(
        stage_schedule,
        loops=tuple(loops_by_depth.get(loop_depth, loop) for loop_depth, loop in enumerate(stage_schedule.loops)),
    )


def annotate_loop(stage_schedule: StageSchedule, name: str, **annotations: Unpack[LoopAnnotations]) -> StageSchedule:
    return stage_schedule.replace_loop(
        stage_schedule.get_loop_depth(name), replace(stage_schedule.get_loop(name), **annotations)
    )
