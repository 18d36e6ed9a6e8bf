"""Vectorized partitioning, and the quicksort that splits a long slice into ranges for the merge sort."""

from collections.abc import Callable
from functools import cache

import numpy as np

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import INT64, SIGNED_DTYPES, UINT64, UNSIGNED_DTYPES
from texpr.ir.expr import ONE, ZERO, Buffer, Load, Node, assume_range, create_const, create_node, create_select
from texpr.schedule.sorting.items import ItemArray, SortItem

PARTITION_BYTES = 32
"""The size of a partitioned vector. Its permutation comes from a table with one row for each mask."""
MAX_LEAF_ITEMS = 256
"""The length up to which a range is faster to merge than to partition."""
_MAX_STACK_DEPTH = 64


@cache
def _get_permutation_table(lane_count: int) -> Buffer:
    rows = [sorted(range(lane_count), key=lambda lane: ~mask >> lane & 1) for mask in range(1 << lane_count)]
    shape = create_const(len(rows)), create_const(lane_count)
    return Buffer("partition_lanes", shape, UNSIGNED_DTYPES[8], np.array(rows, "uint8"))


def partition_lanes(item: SortItem, mask: Load, lane: Node) -> SortItem:
    """Return `item` permuted across lanes, so that the lanes of the set bits of `mask` come first."""
    lane_count = lane.hi + 1
    row_index = assume_range(mask.cast(INT64), 0, (1 << lane_count) - 1)
    source_lane = _get_permutation_table(lane_count)[row_index, lane].cast(INT64)
    return tuple(create_node("shuffle", word.dtype, (word, source_lane)) for word in item)


def compute_sample_position(sample_index: Node, item_count: Node) -> Node:
    """Return a position below `item_count`. Multiples of the golden ratio are evenly spread, whatever the period."""
    return (sample_index * 0x9E3779 & 0xFFFFFF) * item_count >> 24


def _compute_median(a: Node, b: Node, c: Node) -> Node:
    return a.min(b).max(a.max(b).min(c))


def _partition_range(
    builder: BlockBuilder, words: Buffer, source_index: Node, start: Node, stop: Node, limit: Node
) -> Load:
    """Move a range to the other buffer, with the items up to `limit` first, and return the position after those.

    Each step stores to both ends of the unwritten gap. Later steps overwrite the lanes that belong to the other end.
    """
    lane_count = PARTITION_BYTES // words.dtype.size_bytes
    left, right = builder.allocate_scalar("left", start), builder.allocate_scalar("right", stop)
    vector_start = builder.allocate_scalar("vector_start", start + (stop - start) % lane_count)
    with builder.emit_for("k", vector_start - start) as k:
        word = words[source_index, start + k]
        builder.emit_tuple_assign([words[1 - source_index, left], words[1 - source_index, right - 1]], [word, word])
        left_count = (word <= limit).cast(INT64)
        builder.emit_tuple_assign([left, right], [left + left_count, right + left_count - 1])
    with builder.emit_for("vector", (stop - start) // lane_count) as vector_index:
        mask = builder.allocate_array("mask", UINT64)[()]
        with builder.emit_for("lane", lane_count, "vectorized") as lane:
            word = words[source_index, vector_start + vector_index * lane_count + lane]
            # The comparison is signed, since every item is, or is below 2**63.
            signed_dtype = SIGNED_DTYPES[words.dtype.bits]
            builder.emit_assign(
                mask, create_node("ballot", UINT64, (word.cast(signed_dtype) <= limit.cast(signed_dtype),))
            )
            targets = [words[1 - source_index, position + lane] for position in (left, right - lane_count)]
            builder.emit_tuple_assign(targets, partition_lanes((word,), mask, lane) * 2)
        left_count = mask.apply_unary("popcount").cast(INT64)
        builder.emit_tuple_assign([left, right], [left + left_count, right + left_count - lane_count])
    return left


def emit_quicksort(
    builder: BlockBuilder,
    items: ItemArray,
    range_start: Node,
    range_stop: Node,
    sort_leaf: Callable[[Node, Node, Node], None],
) -> None:
    """Partition a range of one-word `items` in buffer 0. Call `sort_leaf(buffer_index, start, stop)` on each part."""
    (words,), (min_word,) = items.buffers, items.minimum
    # An entry is (start, stop, buffer index, whether all items are equal), and a lower bound on the items.
    stack = builder.allocate_array("stack", INT64, _MAX_STACK_DEPTH, 4)
    lower_bounds = builder.allocate_array("lower_bounds", words.dtype, _MAX_STACK_DEPTH)
    depth = builder.allocate_scalar("depth", 1)

    def get_entry(index: Node) -> list[Load]:
        return [*(stack[index, field] for field in range(4)), lower_bounds[index]]

    builder.emit_tuple_assign(get_entry(ZERO), [range_start, range_stop, ZERO, ZERO, min_word])
    with builder.emit_while(depth > 0):
        builder.emit_assign(depth, depth - 1)
        start, stop, buffer_index, is_constant, lower_bound = (
            builder.allocate_scalar("entry", field) for field in get_entry(depth)
        )
        with builder.emit_if(stop - start <= MAX_LEAF_ITEMS):
            sort_leaf(buffer_index, start, stop)
        with builder.emit_if(stop - start > MAX_LEAF_ITEMS):
            middle, is_left_constant = (
                builder.allocate_scalar("middle", (start + stop) // 2),
                builder.allocate_scalar("is_left_constant", ONE),
            )
            pivot = builder.allocate_scalar("pivot", lower_bound)
            with builder.emit_if(is_constant.eq(0)):
                samples = [
                    words[buffer_index, start + compute_sample_position(create_const(i + 1), stop - start)]
                    for i in range(9)
                ]
                builder.emit_assign(pivot, _compute_median(*(_compute_median(*samples[i::3]) for i in range(3))))
                # A pivot at the lower bound separates the items that equal it, so duplicates make progress too.
                builder.emit_assign(is_left_constant, pivot.eq(lower_bound).cast(INT64))
                limit = builder.allocate_scalar("limit", create_select(pivot.eq(lower_bound), pivot, pivot - 1))
                builder.emit_assign(middle, _partition_range(builder, words, buffer_index, start, stop, limit))
                builder.emit_tuple_assign([buffer_index, pivot], [1 - buffer_index, limit + 1])
            # The shorter part is sorted first, which bounds the depth of the stack.
            is_left_shorter = (middle - start < stop - middle).cast(INT64)
            left_entry = [start, middle, buffer_index, is_left_constant, lower_bound]
            right_entry = [middle, stop, buffer_index, is_constant, pivot]
            targets = [*get_entry(depth + is_left_shorter), *get_entry(depth + 1 - is_left_shorter)]
            builder.emit_tuple_assign(targets, [*left_entry, *right_entry])
            builder.emit_assign(depth, depth + 2)
