"""Lower reductions over an iteration domain: choose the vector axis and the order in which axes are reduced."""

from collections.abc import Callable, Sequence
from functools import partial
from functools import reduce as fold_left

from texpr.analysis.sliding_window import SlidingWindow, find_static_window
from texpr.codegen.accelerator.rounding import divide_ceil, round_down_to_power_of_two
from texpr.codegen.davinci.cost import emit_cheapest_alternative
from texpr.codegen.davinci.instruction_selection import axis_reduction
from texpr.codegen.davinci.instruction_selection.context import EvaluationContext
from texpr.codegen.davinci.instruction_selection.extremum_search import emit_first_extremum
from texpr.codegen.davinci.instruction_selection.iteration_domain import (
    IterationDomain,
    emit_serial_loops,
    merge_adjacent_axes,
    restrict_domain,
)
from texpr.codegen.davinci.instruction_selection.rules import has_instruction
from texpr.codegen.davinci.instruction_selection.views import emit_scalar_copy
from texpr.codegen.davinci.machine_ir import CHUNK_LOOP_NAME, get_stride
from texpr.ir.affine import extract_affine_constraint, get_affine_form
from texpr.ir.dtypes import FLOAT16, FLOAT32, INT32
from texpr.ir.expr import (
    TRUE,
    ZERO,
    Load,
    Node,
    Var,
    collect_loads,
    create_axis,
    create_select,
    create_short_circuit_and,
    split_conjuncts,
)
from texpr.ir.reduction import Reduction, specialize_for_sequential_order
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.schedule.lower.statements import emit_assignment
from texpr.schedule.primitives.rfactor import is_dense_arg_reduction

_OP_BY_REDUCER = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_MIN_ROW_ELEMENTS = 8


def emit_reduction(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain, lane: Var | None
) -> tuple[Node, ...]:
    """Emit `reduction` over `domain`, and return its results as cheap expressions that contain no reduction."""
    if any(var.extent.hi <= 0 for var in reduction.axes):
        return reduction.identity
    reduction, kind = _merge_reduction_axes(reduction), reduction.reducer.kind
    if not reduction.axes:
        return _apply_reduction_step(reduction, reduction.identity)
    dtype, row_axis = reduction.terms[0].dtype, _select_row_axis(reduction, domain, lane)
    if kind in _OP_BY_REDUCER and has_instruction(_OP_BY_REDUCER[kind], dtype):
        return _emit_reorderable_reduction(evaluator, reduction, domain, lane, row_axis)
    is_hierarchical = (
        reduction.reducer.is_arg_reduction and dtype in (FLOAT16, FLOAT32, INT32) and _is_prefix_reduction(reduction)
    )
    if is_hierarchical:
        alternatives = [_emit_arg_reduction, *[_emit_sequential_reduction] * (lane is not None)]
        return emit_cheapest_alternative(
            evaluator.builder,
            {partial(emit_alternative, evaluator, reduction, domain, lane): 1 for emit_alternative in alternatives},
        )
    return _emit_sequential_reduction(evaluator, reduction, domain, lane if row_axis is None else None)


def _apply_reduction_step(
    reduction: Reduction, accumulators: Sequence[Node], conds: Sequence[Node] | None = None
) -> tuple[Node, ...]:
    mask_cond = fold_left(create_short_circuit_and, split_conjuncts(reduction.where) if conds is None else conds, TRUE)
    return tuple(
        simplify_node(create_select(mask_cond, updated_value, accumulator))
        for updated_value, accumulator in zip(reduction.apply_combine(accumulators, reduction.terms), accumulators)
    )


def _merge_reduction_axes(reduction: Reduction) -> Reduction:
    """Fuse the axes of `reduction` and drop unit axes. Term order is preserved, so this is valid for any reducer."""
    nodes = substitute_variables(
        [reduction.where, *reduction.terms], {var: ZERO for var in reduction.axes if not var.hi}
    )
    domain, nodes = merge_adjacent_axes(IterationDomain.from_axes(var for var in reduction.axes if var.hi), nodes)
    return reduction.replace_terms(list(domain), nodes[1:], nodes[0])


def _select_row_axis(reduction: Reduction, domain: IterationDomain, lane: Var | None) -> Var | None:
    """Return the reduction axis to vectorize, or None if the output axis `lane` is vectorized instead."""
    term_loads = [load for load in collect_loads(reduction.terms) if not load.free_variables.isdisjoint(reduction.axes)]
    lane_strides = {get_stride(load, lane) for load in term_loads}
    if (
        lane is not None
        and lane_strides <= {0, 1}
        and 1 in lane_strides
        and len(domain.get_value_range(lane)) >= _MIN_ROW_ELEMENTS // 2
    ):
        return None
    unit_stride_axes = [var for var in reduction.axes if any(get_stride(load, var) == 1 for load in term_loads)]
    if lane is None:
        return max(unit_stride_axes or reduction.axes, key=lambda var: var.hi)
    # Windows that overlap along the row would each need a separate copy.
    disjoint_axes = [var for var in unit_stride_axes if all(abs(stride) > var.hi for stride in lane_strides - {0})]
    return next(
        (var for var in disjoint_axes if var.hi + 1 >= min(_MIN_ROW_ELEMENTS, len(domain.get_value_range(lane)))), None
    )


def _find_largest_load(node: Node, domain: IterationDomain) -> Node:
    return max(collect_loads([node]), key=lambda load: domain.keep_axes(load.free_variables).point_count, default=ZERO)


def _create_masked_term(reduction: Reduction) -> Node:
    return simplify_node(create_select(reduction.where, reduction.terms[0], reduction.identity[0]))


def _reindex_overlapping_windows(
    reduction: Reduction, domain: IterationDomain, lane: Var | None, taps: Sequence[Var]
) -> tuple[Node, IterationDomain, dict[Node, SlidingWindow]]:
    """Return the term, its domain and the windows, with one element axis for each overlapping window of `taps`."""
    term = _create_masked_term(reduction)
    term_domain = domain.add_axes(*reduction.axes)
    windows = dict[Node, SlidingWindow]()
    for tap in taps:
        window = find_static_window([term], tap, [var for var in domain if var is not lane and var in term_domain])
        if window and window.element_axis.hi + 1 < (window.output_axis.hi + 1) * (tap.hi + 1):
            (term,), (start, stop) = window.operands, domain[window.output_axis]
            last_element = (stop - 1) * window.stride + tap.hi * window.dilation
            term_domain = term_domain.drop_axes(window.output_axis, tap).set_range(
                window.element_axis, start * window.stride, last_element + 1
            )
            windows[tap] = window
    return term, term_domain, windows


def _emit_reorderable_reduction(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain, lane: Var | None, row_axis: Var | None
) -> tuple[Node, ...]:
    """Compute each term once, even where windows overlap, then reduce the axes from outermost to innermost."""
    op = _OP_BY_REDUCER[reduction.reducer.kind]
    term, term_domain, windows = _reindex_overlapping_windows(
        reduction, domain, lane, reduction.axes if row_axis is None else ()
    )
    if term_domain.point_count > evaluator.max_tile_elements and term_domain.point_count > 2 * domain.point_count:
        return _emit_chunked_reduction(evaluator, reduction, domain, lane)
    vector_axis = lane if row_axis is None else row_axis
    assert vector_axis is not None
    term_domain = (
        term_domain.order_by_strides(largest_load)
        if isinstance(largest_load := _find_largest_load(term, term_domain), Load)
        else term_domain
    )
    for tap in (var for var in reduction.axes if var is not row_axis):
        view = evaluator.emit_vector(term, term_domain, vector_axis)
        if tap in windows:
            window = windows[tap]
            (view,) = substitute_variables([view], {window.element_axis: window.index})
            ranges = (
                (window.output_axis, domain[window.output_axis])
                if var is window.element_axis
                else (var, term_domain[var])
                for var in term_domain
            )
            term_domain = IterationDomain(dict(ranges), term_domain.cond)
        else:
            term_domain = term_domain.drop_axes(tap)
        reduce_axis = axis_reduction.reduce_across_window if tap in windows else axis_reduction.reduce_across_rows
        term = reduce_axis(evaluator, op, view, tap, tap.hi + 1, term_domain, vector_axis)
    if row_axis is None:
        return (term,)
    return (
        axis_reduction.reduce_within_rows(
            evaluator,
            op,
            evaluator.emit_vector(term, term_domain, row_axis),
            row_axis,
            term_domain.drop_axes(row_axis),
            lane,
        ),
    )


def _is_prefix_reduction(reduction: Reduction) -> bool:
    """Return whether `reduction` has one axis, increasing indices, and a mask that excludes only trailing terms."""
    (var, *other_axes), index_term = reduction.axes, reduction.terms[1]
    index_term = index_term.args[0] if index_term.op == "cast" else index_term
    slope = get_affine_form(index_term).extract_coefficient(var)
    forms = [
        extract_affine_constraint(cond) if not cond.has_load else None
        for cond in split_conjuncts(reduction.where)
        if var in cond.free_variables or cond.has_load
    ]
    bounds = [form and form.extract_coefficient(var) for form in forms]
    return (
        not other_axes
        and not index_term.has_load
        and bool(slope and slope[0] > 0)
        and all(bound and bound[0] < 0 for bound in bounds)
    )


def _emit_arg_reduction(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain, lane: Var | None
) -> tuple[Node, ...]:
    (row_axis,) = reduction.axes
    if domain.add_axes(row_axis).point_count > evaluator.max_tile_elements and row_axis.hi > 2:
        return _emit_chunked_reduction(evaluator, reduction, domain, lane)
    view = evaluator.emit_vector(_create_masked_term(reduction), domain.add_axes(row_axis), row_axis)
    results = [evaluator.allocate_temporary(initial_value, domain, lane) for initial_value in reduction.identity]
    op = reduction.reducer.kind.removeprefix("arg")
    with emit_first_extremum(evaluator, op, view, row_axis, domain, lane) as (extremum, index, row_domain):
        result_index = substitute_variables(
            [create_select(reduction.where, reduction.terms[1], -1)], {row_axis: index}
        )[0]
        for result, value in zip(results, (extremum, result_index)):
            emit_scalar_copy(evaluator.builder, result, value, row_domain)
    return tuple(results)


def _initialize_accumulators(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain, lane: Var | None
) -> list[Load]:
    accumulators = [evaluator.allocate_temporary(initial_value, domain, lane) for initial_value in reduction.identity]
    for view, initial_value in zip(accumulators, reduction.identity):
        evaluator.emit_assign([view], [initial_value], domain, lane)
    return accumulators


def _emit_chunked_reduction(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain, lane: Var | None
) -> tuple[Node, ...]:
    """Emit `reduction` as a loop over chunks of its first axis, for terms that do not all fit in UB."""
    (outer_axis, *inner_axes), accumulators = (
        reduction.axes,
        _initialize_accumulators(evaluator, reduction, domain, lane),
    )
    max_chunk_length = min(
        evaluator.max_tile_elements // domain.add_axes(*inner_axes).point_count, divide_ceil(outer_axis.hi + 1, 2)
    )
    chunk_axis = create_axis(outer_axis.name, round_down_to_power_of_two(max_chunk_length), "reduce")
    with evaluator.builder.emit_for(
        CHUNK_LOOP_NAME, create_ceil_div(outer_axis.hi + 1, chunk_axis.hi + 1)
    ) as chunk_index:
        term_index = chunk_index * (chunk_axis.hi + 1) + chunk_axis
        mask_cond, *terms = substitute_variables([reduction.where, *reduction.terms], {outer_axis: term_index})
        chunk_reduction = reduction.replace_terms(
            [chunk_axis, *inner_axes],
            terms,
            simplify_node(create_short_circuit_and(term_index <= outer_axis.hi, mask_cond)),
        )
        evaluator.emit_assign(
            accumulators,
            reduction.apply_combine(accumulators, emit_reduction(evaluator, chunk_reduction, domain, lane)),
            domain,
            lane,
        )
    return tuple(accumulators)


def _emit_sequential_reduction(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain, lane: Var | None
) -> tuple[Node, ...]:
    """Accumulate the terms in order: vectorized over the output axis `lane`, or in scalar code if it is None."""
    if lane is None:
        return _emit_scalar_reduction(evaluator, reduction, domain)
    accumulators, conds = _initialize_accumulators(evaluator, reduction, domain, lane), split_conjuncts(reduction.where)
    is_unmasked_arg_reduction = is_dense_arg_reduction(reduction)
    if any(get_stride(load, lane) not in (0, 1) for load in collect_loads(reduction.terms)):
        # Precompute the terms, so that one transpose covers all of them.
        reduction = _precompute_terms(
            evaluator, reduction, domain, lambda term, term_domain: evaluator.emit_vector(term, term_domain, lane)
        )
    sequential_reduction = specialize_for_sequential_order(reduction) if is_unmasked_arg_reduction else reduction
    with (
        emit_serial_loops(evaluator.builder, domain.add_axes(*reduction.axes), reduction.axes),
        restrict_domain(evaluator.builder, domain, [cond for cond in conds if not cond.has_load], lane) as subdomain,
    ):
        evaluator.emit_assign(
            accumulators,
            _apply_reduction_step(sequential_reduction, accumulators, [cond for cond in conds if cond.has_load]),
            subdomain,
            lane,
        )
    return (accumulators[0], accumulators[1].max(0)) if is_unmasked_arg_reduction else tuple(accumulators)


def _precompute_terms(
    evaluator: EvaluationContext,
    reduction: Reduction,
    domain: IterationDomain,
    compute_term: Callable[[Node, IterationDomain], Node],
) -> Reduction:
    """Return `reduction` with its terms precomputed by `compute_term`, if they fit in one tile."""
    term_domain = domain.add_axes(*reduction.axes)
    if term_domain.point_count > evaluator.max_tile_elements or reduction.where.has_load:
        return reduction
    masked_terms = [simplify_node(create_select(reduction.where, term, 0)) for term in reduction.terms]
    terms = [
        compute_term(masked_term, term_domain) if original_term.has_load else original_term
        for original_term, masked_term in zip(reduction.terms, masked_terms)
    ]
    return reduction.replace_terms(reduction.axes, terms, reduction.where)


def _emit_scalar_reduction(
    evaluator: EvaluationContext, reduction: Reduction, domain: IterationDomain
) -> tuple[Node, ...]:
    results = [evaluator.allocate_temporary(initial_value, domain, None) for initial_value in reduction.identity]
    reduction = _precompute_terms(evaluator, reduction, domain, evaluator.prepare_scalar_operand)
    with (
        evaluator.builder.emit_issue_group(domain.nonempty_cond, "scalar"),
        emit_serial_loops(evaluator.builder, domain, domain),
    ):
        emit_assignment(evaluator.builder, results, reduction.create_results())
    return tuple(results)
