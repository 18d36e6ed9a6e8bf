"""Find the index of the first minimum or maximum in each row of a view."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from texpr.codegen.davinci.instruction_selection.axis_reduction import (
    ensure_ascending_strides,
    halve_blocks,
    reduce_within_rows,
)
from texpr.codegen.davinci.instruction_selection.broadcast import emit_broadcast
from texpr.codegen.davinci.instruction_selection.context import EvaluationContext
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.instruction_selection.views import emit_scalar_copy, substitute_point
from texpr.codegen.davinci.machine import REPEAT_BLOCKS
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, get_block_lane_count, offset_address, reinterpret_address
from texpr.ir.dtypes import FLOAT16, FLOAT32, INT64, UINT64, UNSIGNED_DTYPES
from texpr.ir.expr import ZERO, Load, Node, Var, assume_range, create_axis, create_const
from texpr.ir.reduction import is_strict_extremum
from texpr.ir.simplify import simplify_node

type _SearchFunction = Callable[[Load, Node, IterationDomain], tuple[Node, Node]]
"""Maps a segment's first element, its length and the row domain to its extremum and the extremum's offset."""
_SCANNED_BLOCK_COUNT = 4
"""The number of blocks per level that scalar code searches for integer dtypes, which have no vector comparison."""


@contextmanager
def emit_first_extremum(
    evaluator: EvaluationContext, op: str, view: Load, var: Var, domain: IterationDomain, lane: Var | None
) -> Iterator[tuple[Node, Node, IterationDomain]]:
    """Open loops over the rows of `view`, and yield a row's extremum, its first index, and the inner domain.

    Repeated halving builds a hierarchy of levels. The index of the extremum in one level selects the segment to search
    in the preceding, larger level.
    """
    builder, lane_count = evaluator.builder, get_block_lane_count(view.dtype)
    block_count = REPEAT_BLOCKS if view.dtype.is_float else _SCANNED_BLOCK_COUNT
    levels = [(ensure_ascending_strides(evaluator, view, var, domain), var.hi + 1)]
    while levels[-1][1] > block_count * lane_count:
        level = levels[-1]
        for _ in range(block_count.bit_length() - 1):
            level = halve_blocks(evaluator, op, level[0], var, level[1], domain)
        levels.append(level)
    search_segment: _SearchFunction = partial(
        _search_segment_by_instruction if view.dtype is FLOAT16 else _search_segment_by_scalar_loop, builder, op
    )
    if view.dtype is FLOAT32:
        top_level_axis = create_axis(var.name, levels[-1][1])
        extrema = reduce_within_rows(
            evaluator, op, substitute_point(levels[-1][0], {var: top_level_axis}), top_level_axis, domain, lane
        )
        search_segment = partial(
            _search_segment_by_comparison, builder, evaluator.prepare_scalar_operand(extrema, domain)
        )
    with emit_serial_loops(builder, domain, domain) as row_domain:
        start = ZERO
        for level_view, element_count in reversed(levels):
            extremum, offset = search_segment(
                substitute_point(level_view, {var: start}),
                (element_count - start).min(block_count * lane_count),
                row_domain,
            )
            index_register = builder.allocate_array("place", INT64)[()]
            emit_scalar_copy(builder, index_register, start + offset, row_domain)
            bounded_index = assume_range(index_register, 0, element_count - 1)
            start = simplify_node(bounded_index // lane_count * (block_count * lane_count))
        yield extremum, bounded_index, row_domain


def _search_segment_by_comparison(
    builder: MachineIRBuilder, extremum: Node, first_element: Load, element_count: Node, row_domain: IterationDomain
) -> tuple[Node, Node]:
    """Find the offset of the known `extremum` from the bits of CMPMASK, because `vcmax` supports only float16."""
    best_value, lane = (
        builder.allocate_array("best", first_element.dtype)[()],
        create_axis("lane", get_block_lane_count(first_element.dtype)),
    )
    broadcast_block = builder.allocate_scratch_buffer("best", first_element.dtype, lane.hi + 1)
    mask_buffer = builder.allocate_scratch_buffer("bits", UINT64, 2)
    emit_scalar_copy(builder, best_value, extremum, row_domain)
    emit_broadcast(builder, broadcast_block[lane], best_value, row_domain.add_axes(lane), lane)
    with builder.emit_issue_group(row_domain.nonempty_cond, "binary_vector", Compute_type="compare"):
        builder.emit_mask(0, element_count)
        with builder.emit_if(best_value.eq(best_value)):
            builder.emit_call("vcmp_eq", first_element, broadcast_block[0], 1, 1, 1, 0, 0, 0, 0)
        with builder.emit_if(best_value.ne(best_value)):
            builder.emit_call("vcmp_ne", first_element, first_element, 1, 1, 1, 1, 0, 0, 0)
        builder.emit_call("get_cmpmask", reinterpret_address(mask_buffer[0], UNSIGNED_DTYPES[8]))
    mask_word = builder.allocate_array("bits", UINT64)[()]
    emit_scalar_copy(builder, mask_word, mask_buffer[0], row_domain)
    return best_value, _count_trailing_zeros(mask_word)


def _count_trailing_zeros(word: Node) -> Node:
    """Return the index of the lowest set bit of `word`, computing each binary digit of the index with one mask."""
    masks = {1 << digit: sum(1 << bit for bit in range(64) if bit >> digit & 1) for digit in range(6)}
    lowest_set_bit = word & ~(word - 1)
    return sum(
        (
            (lowest_set_bit & create_const(mask, UINT64)).ne(0).cast(INT64) * digit_weight
            for digit_weight, mask in masks.items()
        ),
        ZERO,
    )


def _search_segment_by_instruction(
    builder: MachineIRBuilder, op: str, first_element: Load, element_count: Node, row_domain: IterationDomain
) -> tuple[Node, Node]:
    result_buffer = builder.allocate_scratch_buffer("pair", FLOAT16, 2)
    with builder.emit_issue_group(row_domain.nonempty_cond, "single_vector", Compute_type=f"arg{op}"):
        builder.emit_mask(0, element_count)
        builder.emit_call(f"vc{op}", result_buffer[0], first_element, 1, 1, 1, REPEAT_BLOCKS)
    return result_buffer[0], reinterpret_address(result_buffer[1], UNSIGNED_DTYPES[16]).cast(INT64)


def _search_segment_by_scalar_loop(
    builder: MachineIRBuilder, op: str, first_element: Load, element_count: Node, row_domain: IterationDomain
) -> tuple[Node, Node]:
    best_value, best_offset = (
        builder.allocate_array("best", first_element.dtype)[()],
        builder.allocate_array("offset", INT64)[()],
    )
    with builder.emit_issue_group(row_domain.nonempty_cond, "scalar"), builder.emit_for("k", element_count) as k:
        term = builder.allocate_scalar("term", offset_address(first_element, k))
        with builder.emit_if(k.eq(0) | is_strict_extremum(f"arg{op}", term, best_value)):
            builder.emit_tuple_assign([best_value, best_offset], [term, k])
    return best_value, best_offset
