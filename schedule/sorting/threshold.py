"""Top-k selection: find a threshold that few elements satisfy, and sort only those.

Encoding a float's key takes several instructions, so both scans compare floats directly where possible.
"""

import math

from texpr.ir.dtypes import INT64, UINT64
from texpr.ir.expr import TRUE, Node, create_const, create_node, create_select
from texpr.ir.simplify import create_ceil_div
from texpr.schedule.sorting.items import SortSlice
from texpr.schedule.sorting.merge import Sorter, store_results

_SCAN_BLOCK_ELEMENTS = 64
"""The number of elements tested per candidate mask."""
_FLOATS_PER_KEY = 4


def _compute_group_key(sort_slice: SortSlice, start: Node, stride: Node, element_count: int) -> Node:
    """Return the minimum key of `element_count` elements, at the indices `start + i * stride`.

    If an element is NaN, the result may be the key of another element, which is still a valid upper bound.
    """
    extremum = sort_slice.read_value(start)
    for position in (start + i * stride for i in range(1, element_count)):
        extremum = extremum.cast(sort_slice.dtype.arithmetic_dtype)
        candidate_value = create_select(
            position < sort_slice.length, sort_slice.read_value(position).cast(extremum.dtype), extremum
        )
        extremum = create_select(
            extremum < candidate_value if sort_slice.is_descending else candidate_value < extremum,
            candidate_value,
            extremum,
        )
    return sort_slice.encode_value(extremum.cast(sort_slice.dtype))


def _compute_threshold(sort_slice: SortSlice, lane_count: int) -> Node:
    """Return an upper bound on the k-th smallest key of `sort_slice`.

    Keys are distributed round-robin into buckets. At least k keys are at most the k-th smallest bucket minimum.
    """
    builder, dtype = sort_slice.builder, sort_slice.read_key(create_const(0)).dtype
    vector_count = create_ceil_div(2 * sort_slice.result_count, lane_count).max(1)
    bucket_minima = Sorter(builder, [dtype], vector_count * lane_count, lane_count)
    with (
        builder.emit_for("vector", vector_count) as vector_index,
        builder.emit_for("lane", lane_count, "vectorized") as lane,
    ):
        builder.emit_tuple_assign(bucket_minima.get_slot(vector_index * lane_count + lane), bucket_minima.items.padding)
    group_size = _FLOATS_PER_KEY if sort_slice.dtype.is_float else 1
    with (
        builder.emit_for(
            "round", create_ceil_div(sort_slice.length, group_size * vector_count * lane_count)
        ) as round_index,
        builder.emit_for("vector", vector_count, "unrolled" if vector_count.hi <= 8 else "serial") as vector_index,
        builder.emit_for("lane", lane_count, "vectorized") as lane,
    ):
        position, (bucket_minimum,) = (
            (round_index * group_size * vector_count + vector_index) * lane_count + lane,
            bucket_minima.get_slot(vector_index * lane_count + lane),
        )
        with builder.emit_if(position < sort_slice.length):
            builder.emit_assign(
                bucket_minimum,
                bucket_minimum.min(_compute_group_key(sort_slice, position, vector_count * lane_count, group_size)),
            )
    return builder.allocate_scalar(
        "threshold", bucket_minima.sort_items(vector_count * lane_count)((sort_slice.result_count - 1).max(0))[0]
    )


def _is_within_limit(sort_slice: SortSlice, position: Node, limit: Node) -> Node:
    """Return whether the key of the element at `position` is at most `limit`."""
    if not sort_slice.dtype.is_float:
        return sort_slice.read_key(position) <= limit
    value, bound = (
        x.cast(sort_slice.dtype.arithmetic_dtype)
        for x in (sort_slice.read_value(position), sort_slice.decode_key(limit))
    )
    return (bound <= value) | value.ne(value) if sort_slice.is_descending else (value <= bound) | bound.ne(bound)


def _compute_strict_limit(sort_slice: SortSlice, threshold: Node) -> tuple[Node, Node]:
    """Return the limit that accepts only keys less than `threshold`, and whether such a key can exist."""
    if not sort_slice.dtype.is_float:
        return threshold - 1, threshold.ne(threshold.dtype.limits[0])
    min_key, infinity_key = (
        sort_slice.encode_value(create_const(x, sort_slice.dtype))
        for x in (math.nan if sort_slice.is_descending else -math.inf, math.inf)
    )
    return threshold - 1 if sort_slice.is_descending else (threshold - 1).min(infinity_key), threshold.ne(min_key)


def emit_sort(sort_slice: SortSlice, lanes: int = 16) -> None:
    builder, threshold = sort_slice.builder, _compute_threshold(sort_slice, lanes)
    candidates = Sorter(builder, sort_slice.word_dtypes, sort_slice.length, lanes)
    candidate_count, limit, has_candidates = (
        builder.allocate_scalar("found", 0),
        builder.allocate_scalar("limit", threshold),
        builder.allocate_scalar("is_open", TRUE),
    )
    with builder.emit_for("block", create_ceil_div(sort_slice.length, _SCAN_BLOCK_ELEMENTS)) as block_index:
        candidate_mask = builder.allocate_scalar("passed", create_const(0, UINT64))
        with builder.emit_for("lane", _SCAN_BLOCK_ELEMENTS, "vectorized") as lane:
            position = block_index * _SCAN_BLOCK_ELEMENTS + lane
            is_candidate = create_select(
                position < sort_slice.length, _is_within_limit(sort_slice, position, limit), False
            )
            builder.emit_assign(candidate_mask, create_node("ballot", UINT64, (is_candidate,)))
        with builder.emit_while(candidate_mask.ne(0) & has_candidates):
            builder.emit_tuple_assign(
                candidates.get_slot(candidate_count),
                sort_slice.read_item(
                    block_index * _SCAN_BLOCK_ELEMENTS + candidate_mask.apply_unary("ctz").cast(INT64)
                ),
            )
            builder.emit_tuple_assign(
                [candidate_count, candidate_mask], [candidate_count + 1, candidate_mask & candidate_mask - 1]
            )
            # After k candidates, a later element equal to the threshold cannot be among the first k.
            with builder.emit_if(candidate_count.eq(sort_slice.result_count)):
                builder.emit_tuple_assign([limit, has_candidates], _compute_strict_limit(sort_slice, threshold))
    store_results(sort_slice, candidates.sort_items(candidate_count), lanes)
