"""The `factor` primitive: compute a sum of products as a chain of smaller sums, by the distributive law."""

import math
from collections.abc import Sequence
from functools import reduce

from texpr.analysis.bounds_checking import can_speculate
from texpr.errors import ScheduleError
from texpr.ir.expr import FALSE, TRUE, Node, Var, copy_axis, create_conjunction, create_select
from texpr.ir.reduction import Reduction, create_builtin_reduction
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.primitives.rfactor import replace_reduction_results
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule

_MAX_FACTORS = 32


def find_factors(graph: StageGraph, stage_schedule: StageSchedule) -> list[Node] | None:
    """Return the factors of the term of a sum, or None unless they can be evaluated independently of one another."""
    reduction = stage_schedule.stage.reduction
    if reduction is None or reduction.reducer.kind != "sum" or simplify_node(reduction.where) is not TRUE:
        return None
    factors, pending_nodes = list[Node](), list(expand_inlined_loads(graph, stage_schedule.name, reduction.terms))
    while pending_nodes:
        node = pending_nodes.pop()
        if node.op == "mul" and len(factors) + len(pending_nodes) < _MAX_FACTORS:
            pending_nodes += node.args[::-1]
        else:
            factors.append(node)
    return factors if len(factors) > 1 and all(map(can_speculate, factors)) else None


def _define_reduction_stage(
    graph: StageGraph,
    name: str,
    kind: str,
    term: Node,
    axes: Sequence[Var],
    all_axes: Sequence[Var],
    where: Node = TRUE,
) -> Node:
    """Add a stage that reduces `term` over `axes`, and return a load of it in terms of the rest of `all_axes`."""
    other_axes = [var for var in all_axes if var in term.free_variables and var not in axes]
    new_axes = {var: copy_axis(var, "spatial") for var in other_axes} | {var: copy_axis(var, "reduce") for var in axes}
    (term,) = substitute_variables([term], new_axes)
    reduction = create_builtin_reduction(kind, [new_axes[var] for var in axes], term, where)
    body = reduction.create_results() if axes else [term]
    return graph.define_stage(name, [new_axes[var] for var in other_axes], body).stage.outputs[0][other_axes]


def factor_sum(graph: StageGraph, stage_schedule: StageSchedule, axis_groups: Sequence[Sequence[str]]) -> StageSchedule:
    stage, reduction, factors = (
        stage_schedule.stage,
        stage_schedule.stage.reduction,
        find_factors(graph, stage_schedule),
    )
    if reduction is None or factors is None:
        raise ScheduleError(
            f"cannot factor {stage.name}\n  It must be a sum of products, with no where= and no data-dependent index."
        )
    remaining_axes, remaining_factors = {var.name: var for var in reduction.axes}, factors
    for names in axis_groups:
        if not names or len(remaining_axes.keys() & names) < len(names):
            raise ScheduleError(
                f"cannot factor {stage.name} over {', '.join(names) or 'no axes'}\n"
                f"  The reduction axes that are not yet summed are: {', '.join(remaining_axes) or 'none'}."
            )
        axes = [remaining_axes.pop(name) for name in names]
        dependent_factors = [factor for factor in remaining_factors if not factor.free_variables.isdisjoint(axes)]
        product = reduce(Node.__mul__, dependent_factors or [factors[0].coerce_operand(1)])
        partial_sum = _define_reduction_stage(
            graph, f"{stage.name}.{'.'.join(names)}", "sum", product, axes, stage.loop_axes
        )
        remaining_factors = [partial_sum, *(factor for factor in remaining_factors if factor not in dependent_factors)]
    result = reduce(Node.__mul__, remaining_factors)
    if remaining_axes:
        result = _define_reduction_stage(
            graph, f"{stage.name}.factored", "sum", result, list(remaining_axes.values()), stage.loop_axes
        )
    if result.dtype.is_float:
        result = _recompute_nonfinite(graph, stage_schedule, reduction, factors, result)
    return graph.redefine_stage(stage_schedule, replace_reduction_results(stage_schedule, [result]))


def _recompute_nonfinite(
    graph: StageGraph, stage_schedule: StageSchedule, reduction: Reduction, factors: Sequence[Node], result: Node
) -> Node:
    """Return `result`, or the sum in its defined order where `result` is not finite.

    The defined order may take thousands of times longer, so it is skipped where a NaN factor determines the sum.
    """
    stage, is_finite = stage_schedule.stage, result.apply_unary("abs") < math.inf
    has_nonfinite_result = _define_reduction_stage(
        graph, f"{stage.name}.nonfinite", "any", ~is_finite, stage.axes, stage.axes
    )
    has_nan_factor = FALSE
    for factor in dict.fromkeys(factors):
        axes = [var for var in reduction.axes if var in factor.free_variables]
        has_nan_factor |= (
            _define_reduction_stage(
                graph, f"{stage.name}.nan", "any", factor.ne(factor), axes, stage.loop_axes, has_nonfinite_result
            )
            if axes
            else factor.ne(factor)
        )
    has_terms = create_conjunction(var.extent > 0 for var in reduction.axes)
    return create_select(is_finite | (has_nan_factor & has_terms), result, reduction.create_results()[0])
