"""Rewrites that decompose a reduction: `rfactor` and blocked arg-reductions."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.errors import ScheduleError
from texpr.ir import expr
from texpr.ir.dtypes import INT64, DType
from texpr.ir.expr import ONE, TRUE, Node, Var, create_axis, create_conjunction, create_short_circuit_and
from texpr.ir.reduction import Reduction, compute_row_major_index, create_builtin_reduction
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule, create_unique_name, quote_name


def get_associative_reduction(stage_schedule: StageSchedule, name: str, action: str, may_reorder: bool) -> Reduction:
    """Return the reduction of `stage_schedule`. Raise unless `name` is a reduction loop that can be reassociated."""
    reduction, error_prefix = stage_schedule.stage.reduction, f"cannot {action} axis {name} of {stage_schedule.name}"
    if reduction is None or not stage_schedule.get_loop(name).is_reduction:
        reduction_names = [loop.name for loop in stage_schedule.loops if loop.is_reduction]
        hint_text = (
            f"Its reduction axes are: {', '.join(reduction_names)}."
            if reduction_names
            else "This stage is not a reduction."
        )
        raise ScheduleError(f"{error_prefix}\n  {name} is not a reduction axis. {hint_text}")
    if not reduction.reducer.associative:
        raise ScheduleError(
            f"{error_prefix}\n  That would combine terms 1 and 2 before term 0, and the reducer is not declared"
            " associative over accumulators.\n  Legal instead: declare it associative=True, if it is associative."
        )
    outermost_name = next(loop.name for loop in stage_schedule.loops if loop.is_reduction)
    if not reduction.reducer.commutative and (may_reorder or name != outermost_name):
        raise ScheduleError(
            f"{error_prefix}\n"
            f"  That would accumulate the term at {outermost_name}=1 before one at {outermost_name}=0,"
            " and the reducer is not"
            " declared commutative.\n"
            f"  Legal instead: {stage_schedule.script_reference}.rfactor({quote_name(outermost_name)}),"
            " which preserves the term order."
        )
    return reduction


def replace_reduction_results(stage_schedule: StageSchedule, results: Sequence[Node]) -> tuple[Node, ...]:
    """Return the body of `stage_schedule` with the results of its reduction replaced by `results`."""
    assert stage_schedule.stage.reduction is not None
    original_results = stage_schedule.stage.reduction.create_results()
    return expr.replace_nodes(
        stage_schedule.stage.body,
        {item: new_result.cast(item.dtype) for item, new_result in zip(original_results, results)},
    )


def create_reduction_results(
    reduction: Reduction, axes: Sequence[Var], terms: Sequence[Node], where: Node
) -> tuple[Node, ...]:
    """Return the results of `reduction` applied to `terms` over `axes`.

    If `axes` is empty, each result is its term where `where` is true, and the identity elsewhere.
    """
    if axes:
        return reduction.replace_terms(axes, terms, where).create_results()
    return tuple(expr.create_select(where, term, identity) for term, identity in zip(terms, reduction.identity))


def apply_rfactor(graph: StageGraph, stage_schedule: StageSchedule, name: str, dtype: DType | None) -> StageSchedule:
    reduction = get_associative_reduction(stage_schedule, name, "rfactor", may_reorder=False)
    extents = stage_schedule.full_extents
    reduction_loops = [loop for loop in stage_schedule.loops if loop.is_reduction]
    loop_values = {loop.name: create_axis(loop.name, extents[loop.name], "reduce") for loop in reduction_loops}
    loop_values[name] = create_axis(
        name, extents[name], origin=stage_schedule.root_axes[name].origin if name in stage_schedule.root_axes else None
    )
    values, guards = stage_schedule.map_axes_backward(loop_values, extents)
    where, *terms = substitute_variables(
        [reduction.where, *reduction.terms], {var: values[var.name] for var in reduction.axes}
    )
    partial_reduction = reduction
    if dtype is not None:
        partial_reduction = _convert_reduction_dtype(stage_schedule, reduction, dtype)
        terms = [terms[0].cast(dtype.arithmetic_dtype)]
    remaining_axes = [var for loop_name, var in loop_values.items() if loop_name != name]
    body = create_reduction_results(
        partial_reduction, remaining_axes, terms, create_short_circuit_and(create_conjunction(guards), where)
    )
    partial_stage = graph.define_stage(
        f"{stage_schedule.name}.partial", [*stage_schedule.stage.axes, loop_values[name]], body
    )
    partial_stage = graph.set_stage(replace(partial_stage, required_cond=stage_schedule.required_cond))
    remaining_loops = tuple(replace(loop, is_tree_reduction=False) for loop in reduction_loops if loop.name != name)
    if len(partial_stage.loops) > len(partial_stage.stage.axes):
        partial_stage = graph.set_stage(
            replace(partial_stage, loops=partial_stage.loops[: len(partial_stage.stage.axes)] + remaining_loops)
        )
    combine_axis = expr.copy_axis(loop_values[name], "reduce")
    partial_results: list[Node] = [
        out[(*stage_schedule.stage.axes, combine_axis)] for out in partial_stage.stage.outputs
    ]
    if dtype is not None and dtype.arithmetic_dtype.bits < reduction.terms[0].dtype.bits:
        partial_reduction, partial_results = reduction, [partial_results[0].cast(reduction.terms[0].dtype)]
    graph.redefine_stage(
        stage_schedule,
        replace_reduction_results(
            stage_schedule, partial_reduction.replace_terms([combine_axis], partial_results).create_results()
        ),
    )
    return partial_stage


def _convert_reduction_dtype(stage_schedule: StageSchedule, reduction: Reduction, dtype: DType) -> Reduction:
    """Return the sum or product `reduction` in `dtype`. Raise if the conversion can lose range or precision."""
    kind, term = reduction.reducer.kind, reduction.terms[0]
    if dtype.is_float or term.dtype.is_float:
        is_lossless = dtype.is_float and term.dtype.is_float and dtype.bits >= term.dtype.bits
    else:
        term_count = 1
        for loop in stage_schedule.loops:
            term_count *= stage_schedule.full_extents[loop.name].hi if loop.is_reduction else 1
        min_value, max_value = dtype.limits
        is_in_range = (
            kind == "sum" and min_value <= min(term.lo, 0) * term_count and max(term.hi, 0) * term_count <= max_value
        )
        is_lossless = dtype.is_integer and (dtype.bits >= term.dtype.bits or is_in_range)
    if kind not in ("sum", "prod") or not is_lossless:
        raise ScheduleError(
            f"cannot store the partial results of {stage_schedule.name} in dtype={dtype}\n"
            f"  The conversion could change a {kind} of"
            f" {term.dtype} terms. dtype requires a sum or a product, and must represent every partial result."
        )
    return create_builtin_reduction(kind, reduction.axes, term.cast(dtype.arithmetic_dtype))


def is_dense_arg_reduction(reduction: Reduction) -> bool:
    """Return whether `reduction` is an arg-reduction with no `where` condition and with row-major positions."""
    if not reduction.reducer.is_arg_reduction or simplify_node(reduction.where) is not TRUE:
        return False
    return simplify_node(reduction.terms[1]) is simplify_node(compute_row_major_index(reduction.axes))


def rewrite_as_blocked_arg_reduction(graph: StageGraph, stage_schedule: StageSchedule, block_size: int) -> None:
    """Compute the extremum of each block of `block_size` terms, then find the position in only the extremal block."""
    reduction = stage_schedule.stage.reduction
    assert reduction is not None
    kind, spatial_axes = reduction.reducer.kind, stage_schedule.stage.axes
    if not is_dense_arg_reduction(reduction):
        raise ScheduleError(
            f'cannot apply the "blocks" algorithm to {stage_schedule.name}\n'
            "  It has a where= condition, or has been decomposed"
            ' already, so block extrema do not determine the position.\n  Legal instead: "pairs".'
        )
    term_count = ONE
    for var in reduction.axes:
        term_count = simplify_node(term_count * var.extent)
    axis_names = [var.name for var in spatial_axes]
    block_axis = create_axis(create_unique_name("block", axis_names), create_ceil_div(term_count, block_size))
    inner_axis = create_axis(create_unique_name("k", axis_names), min(block_size, max(term_count.hi, 1)), "reduce")

    def create_term(position: Node) -> Node:
        values = {}
        for var in reduction.axes[:0:-1]:
            values[var], position = position % var.extent, position // var.extent
        return substitute_variables(reduction.terms[:1], {**values, reduction.axes[0]: position})[0]

    position = block_axis * block_size + inner_axis
    block_results = create_builtin_reduction(
        kind.removeprefix("arg"), [inner_axis], create_term(position), position < term_count
    ).create_results()
    (block_extrema,) = graph.define_stage(
        f"{stage_schedule.name}.blocks", [*spatial_axes, block_axis], block_results
    ).stage.outputs
    combine_axis = expr.copy_axis(block_axis, "reduce")
    extremum_block_index = create_builtin_reduction(
        kind, [combine_axis], block_extrema[(*spatial_axes, combine_axis)]
    ).create_results()[1]
    (extremum_block_buffer,) = graph.define_stage(
        f"{stage_schedule.name}.best", spatial_axes, [extremum_block_index]
    ).stage.outputs
    position = extremum_block_buffer[spatial_axes].cast(INT64).max(0).min(block_axis.hi) * block_size + inner_axis
    terms = [create_term(position), position.cast(reduction.terms[1].dtype)]
    graph.redefine_stage(
        stage_schedule,
        replace_reduction_results(
            stage_schedule, reduction.replace_terms([inner_axis], terms, position < term_count).create_results()
        ),
    )
