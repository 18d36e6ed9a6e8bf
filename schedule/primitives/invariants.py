"""The `hoist` primitive: move subexpressions that are invariant in an axis to a stage without that axis."""

from texpr.analysis.bounds_checking import can_speculate
from texpr.errors import ScheduleError
from texpr.ir import expr
from texpr.ir.expr import Node, Var, collect_loads, copy_axis, get_loop_variables, iterate_postorder
from texpr.ir.reduction import Reduce
from texpr.ir.stage import SliceStage, Stage
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule, quote_name

_NON_ARITHMETIC_OPS = frozenset({"const", "var", "load", "cast", "item"})


def find_invariants(stage: Stage, var: Var) -> list[Node]:
    """Return the maximal float subexpressions of `stage` that are invariant in `var` and safe to evaluate unguarded."""
    other_axes, invariants = set(stage.loop_axes) - {var}, []

    def should_visit_operands(node: Node) -> bool:
        is_candidate = (
            node.dtype.is_float and node.op not in _NON_ARITHMETIC_OPS and get_loop_variables(node) <= other_axes
        )
        if is_candidate and not any(isinstance(descendant, Reduce) for descendant in iterate_postorder([node])):
            has_self_load = any(load.buffer in stage.outputs for load in collect_loads([node]))
            invariants.extend([] if has_self_load or not can_speculate(node) else [node])
        return node not in invariants

    if not isinstance(stage, SliceStage):
        list(iterate_postorder(stage.body, should_visit_operands))
    return invariants


def hoist_invariants(graph: StageGraph, stage_schedule: StageSchedule, axis_name: str) -> StageSchedule:
    error_prefix = f"cannot hoist invariants out of axis {axis_name} of {stage_schedule.name}"
    if axis_name not in stage_schedule.root_axes:
        raise ScheduleError(f"{error_prefix}\n  The axes of its definition are: {', '.join(stage_schedule.root_axes)}.")
    subexpressions = find_invariants(stage_schedule.stage, stage_schedule.root_axes[axis_name])
    if not subexpressions:
        raise ScheduleError(
            f"{error_prefix}\n  All of its float arithmetic depends on {axis_name}, or requires a guard.\n"
            "  Legal instead: define the invariant as a tensor,"
            f" or {stage_schedule.script_reference}.reorder(...) with {quote_name(axis_name)} innermost."
        )
    used_axes = [
        var
        for var in stage_schedule.stage.loop_axes
        if any(var in subexpression.free_variables for subexpression in subexpressions)
    ]
    axes = [copy_axis(var, "spatial") for var in used_axes]
    hoisted_stage = graph.define_stage(
        f"{stage_schedule.name}.hoisted", axes, expr.replace_nodes(subexpressions, dict(zip(used_axes, axes)))
    )
    graph.redefine_stage(
        stage_schedule,
        expr.replace_nodes(
            stage_schedule.stage.body,
            {subexpression: out[used_axes] for subexpression, out in zip(subexpressions, hoisted_stage.stage.outputs)},
        ),
    )
    return hoisted_stage
