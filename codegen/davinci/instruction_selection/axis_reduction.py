"""Reduce one axis of a view: across rows by bisection, and within a row with cross-lane instructions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce

from texpr.codegen.davinci.instruction_selection.context import EvaluationContext
from texpr.codegen.davinci.instruction_selection.dims import (
    StridedLoop,
    advance_addresses,
    compute_row_dims,
    enter_loops,
    split_into_segments,
)
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.instruction_selection.views import emit_scalar_copy, substitute_point
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import REPEAT_BLOCKS
from texpr.codegen.davinci.machine_ir import (
    IssueGroup,
    MachineIRBuilder,
    create_block_mask_word,
    get_block_lane_count,
    get_stride,
    offset_address,
)
from texpr.ir.expr import ONE, ZERO, Load, Node, Operand, Var, create_axis, create_const
from texpr.ir.simplify import simplify_node

_MAX_SEQUENTIAL_ROWS = 4
"""The maximum number of rows that are combined sequentially, without bisection."""


def _index_view(view: Load, var: Var, index: Operand) -> Load:
    return substitute_point(view, {var: index})


def _combine_elements(op: str, view: Load, var: Var, element_count: int) -> Node:
    """Return the expression that combines `view` at the first `element_count` values of `var`, from left to right."""
    terms: list[Node] = [_index_view(view, var, index) for index in range(element_count)]
    return reduce(lambda a, b: a.apply_binary(op, b), terms)


@contextmanager
def _annotate_issue_groups(builder: MachineIRBuilder, **annotations: str) -> Iterator[None]:
    with builder.capture_statements() as body:
        yield
    builder.emit_statements(
        *(
            replace(stmt, annotations={**stmt.annotations, **annotations}) if isinstance(stmt, IssueGroup) else stmt
            for stmt in body
        )
    )


def reduce_across_window(
    evaluator: EvaluationContext, op: str, view: Load, tap: Var, row_count: int, domain: IterationDomain, lane: Var
) -> Node:
    """Reduce `row_count` rows of `view` along `tap` sequentially. The caller emits the last operation.

    Windows overlap, so bisection would require several times the memory of their union.
    """
    if row_count <= _MAX_SEQUENTIAL_ROWS:
        return reduce_across_rows(evaluator, op, view, tap, row_count, domain, lane)
    with _annotate_issue_groups(evaluator.builder, Compute_type="reduction"):
        accumulator = evaluator.emit_copy(
            _index_view(view, tap, 0).apply_binary(op, _index_view(view, tap, 1)), domain, lane
        )
    with evaluator.builder.emit_range_loop(tap, create_const(2), create_const(row_count - 1)):
        evaluator.emit_vector(view.apply_binary(op, accumulator), domain, lane, accumulator)
    return _index_view(view, tap, row_count - 1).apply_binary(op, accumulator)


def reduce_across_rows(
    evaluator: EvaluationContext, op: str, view: Load, var: Var, row_count: int, domain: IterationDomain, lane: Var
) -> Node:
    """Reduce `row_count` rows of `view` along `var`, which is not in `domain`. The caller emits the last operation."""
    partial_results = None
    with _annotate_issue_groups(evaluator.builder, Compute_type="reduction", Bisect_optimize="enabled"):
        while row_count > _MAX_SEQUENTIAL_ROWS:
            half_domain = domain.set_range(var, 0, row_count // 2)
            partial_results = (
                partial_results
                if partial_results is not None
                else evaluator.allocate_temporary(view, IterationDomain({var: half_domain[var], **domain.ranges}), lane)
            )
            evaluator.emit_vector(
                view.apply_binary(op, _index_view(view, var, var + row_count // 2)), half_domain, lane, partial_results
            )
            if row_count % 2:
                first_row = _index_view(partial_results, var, 0)
                evaluator.emit_vector(
                    _index_view(view, var, row_count - 1).apply_binary(op, first_row), domain, lane, first_row
                )
            view, row_count = partial_results, row_count // 2
    return _combine_elements(op, view, var, row_count)


def halve_blocks(
    evaluator: EvaluationContext, op: str, view: Load, var: Var, element_count: int, domain: IterationDomain
) -> tuple[Load, int]:
    """Combine blocks `2b` and `2b + 1` of each row of `view` into block `b`. Return the result and its length."""
    lane_count = get_block_lane_count(view.dtype)
    (pair_count, tail_length), lane = divmod(element_count, 2 * lane_count), create_axis("lane", lane_count)
    result_length = pair_count * lane_count + min(tail_length, lane_count)
    result_view = evaluator.allocate_temporary(view, domain.set_range(var, 0, result_length), var)
    with _annotate_issue_groups(evaluator.builder, Bisect_optimize="enabled", Compute_type="reduce_last_axis"):
        pair_axis = create_axis("pair", pair_count)
        cases: list[tuple[Node, IterationDomain, bool]] = [(pair_axis, domain.add_axes(pair_axis, lane), True)] * (
            pair_count > 0
        )
        cases += [(create_const(pair_count), domain.set_range(lane, 0, tail_length - lane_count), True)] * (
            tail_length > lane_count
        )
        cases += [
            (
                create_const(pair_count),
                domain.set_range(lane, max(tail_length - lane_count, 0), min(tail_length, lane_count)),
                False,
            )
        ] * (tail_length > 0)
        for block_index, subdomain, is_pair in cases:
            left_operand, right_operand = (
                _index_view(view, var, (2 * block_index + parity) * lane_count + lane) for parity in range(2)
            )
            evaluator.emit_assign(
                [_index_view(result_view, var, block_index * lane_count + lane)],
                [left_operand.apply_binary(op, right_operand) if is_pair else left_operand],
                subdomain,
                lane,
            )
    return result_view, result_length


def ensure_ascending_strides(evaluator: EvaluationContext, view: Load, var: Var, domain: IterationDomain) -> Load:
    """Return `view`, or a copy of it if cross-lane instructions do not support its strides."""
    is_ascending = get_stride(view, var) == 1 and all(get_stride(view, other_var) >= 0 for other_var in domain)
    return view if is_ascending else evaluator.emit_copy(view, domain.add_axes(var), var)


def reduce_within_rows(
    evaluator: EvaluationContext, op: str, view: Load, var: Var, domain: IterationDomain, lane: Var | None
) -> Node:
    """Reduce each row of `view`, which is contiguous along `var`. The results are contiguous along `lane`."""
    element_count, lane_count, builder = var.hi + 1, get_block_lane_count(view.dtype), evaluator.builder
    instruction_name = "vcadd" if op == "add" else f"vcg{op}"
    instruction_name = (
        instruction_name
        if instruction_name in INSTRUCTIONS and view.dtype.name in INSTRUCTIONS[instruction_name].element_types
        else ""
    )
    view = ensure_ascending_strides(evaluator, view, var, domain)
    while element_count > (lane_count * REPEAT_BLOCKS if instruction_name == "vcadd" else lane_count):
        view, element_count = halve_blocks(evaluator, op, view, var, element_count, domain)
    if not instruction_name and lane is not None and len(domain.get_value_range(lane)) >= lane_count:
        return reduce_across_rows(
            evaluator,
            op,
            evaluator.emit_vector(view, domain.set_range(var, 0, element_count), lane),
            var,
            element_count,
            domain,
            lane,
        )
    result_view = evaluator.allocate_temporary(view, domain, lane)
    if instruction_name == "vcadd":
        _sum_rows(builder, result_view, _index_view(view, var, 0), element_count, domain)
    elif instruction_name:
        _reduce_blocks(builder, instruction_name, result_view, _index_view(view, var, 0), element_count, domain, lane)
    else:
        emit_scalar_copy(builder, result_view, _combine_elements(op, view, var, element_count), domain)
    return result_view


def _sum_rows(builder: MachineIRBuilder, dst: Load, src: Load, element_count: int, domain: IterationDomain) -> None:
    row_dim, *outer_dims = compute_row_dims(domain, None, [dst, src]) or [StridedLoop(ONE, (1, 0))]
    # Two chunks may write to the same block, so each is a separate issue group.
    with (
        builder.emit_chunk_loop(row_dim.trip_count, INSTRUCTIONS["vcadd"].get_field_limit("repeat")) as (
            chunk_start,
            repeat_count,
        ),
        builder.emit_issue_group(
            domain.nonempty_cond, "single_vector", Compute_type="reduce_last_axis", Pattern="2d_pattern"
        ),
        ExitStack() as loop_stack,
    ):
        builder.emit_mask(0, element_count)
        addresses = enter_loops(
            builder, loop_stack, outer_dims, [domain.substitute_starts(dst), domain.substitute_starts(src)]
        )
        addresses = advance_addresses(addresses, chunk_start, row_dim.strides)
        builder.emit_call(
            "vcadd",
            *addresses,
            repeat_count,
            row_dim.strides[0],
            1,
            row_dim.strides[1] // get_block_lane_count(src.dtype),
        )


def _reduce_blocks(
    builder: MachineIRBuilder,
    instruction_name: str,
    dst: Load,
    src: Load,
    element_count: int,
    domain: IterationDomain,
    lane: Var | None,
) -> None:
    """Reduce rows of one block each with `instruction_name`, eight rows per repeat."""
    start, stop = (ZERO, ONE) if lane is None else domain[lane]
    pitch, lane_count = get_stride(src, lane), get_block_lane_count(src.dtype)
    aligned_start, max_repeats = (
        simplify_node(start // lane_count * lane_count),
        INSTRUCTIONS[instruction_name].get_field_limit("repeat"),
    )
    start_addresses = [domain.substitute_starts(view, excluded_variable=lane) for view in (dst, src)]
    start_addresses = (
        start_addresses if lane is None else [_index_view(view, lane, aligned_start) for view in start_addresses]
    )
    skipped_row_count = simplify_node((start - aligned_start) // REPEAT_BLOCKS * REPEAT_BLOCKS)
    for segment in split_into_segments(
        simplify_node(start - aligned_start - skipped_row_count),
        simplify_node(stop - aligned_start - skipped_row_count),
        REPEAT_BLOCKS,
    ):
        with (
            builder.emit_if(segment.cond),
            builder.emit_chunk_loop(segment.group_count, max_repeats) as (chunk_start, repeat_count),
            builder.emit_issue_group(
                domain.nonempty_cond, "single_vector", Compute_type="reduce_last_axis", Pattern="2d_block_pattern"
            ),
            ExitStack() as loop_stack,
        ):
            builder.emit_mask(
                segment.start * lane_count,
                segment.stop * lane_count,
                create_block_mask_word(ZERO, create_const(element_count), src.dtype),
            )
            addresses = enter_loops(builder, loop_stack, compute_row_dims(domain, lane, [dst, src]), start_addresses)
            row_index, pitch_blocks = (
                skipped_row_count + (segment.first_group + chunk_start) * REPEAT_BLOCKS,
                pitch // lane_count,
            )
            builder.emit_call(
                instruction_name,
                offset_address(addresses[0], row_index),
                offset_address(addresses[1], row_index * pitch),
                repeat_count,
                1,
                pitch_blocks,
                pitch_blocks * REPEAT_BLOCKS,
            )
