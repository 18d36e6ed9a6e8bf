"""A sorting network. It is branch-free, so a vectorized loop over slices sorts one slice per lane."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import INT32, INT64, SIGNED_DTYPES, DType
from texpr.ir.expr import Buffer, Node, Operand, assume_range, create_const
from texpr.ir.simplify import create_ceil_div, simplify_node
from texpr.schedule.sorting.items import ItemArray, SortItem, SortSlice, compare_exchange_items
from texpr.schedule.sorting.shared_network import select_ranks_of_slices

MAX_LENGTH = 1024
_MAX_UNROLLED_COMPARATORS = 80
"""The maximum comparator count of an unrolled network. A larger network uses a table, which compiles faster."""
MAX_UNROLLED_SELECTION_LENGTH = 50
"""The maximum slice length for which the network of a few ranks is unrolled, which covers a 7x7 window."""
_TRANSFER_BLOCK_ELEMENTS = 16
"""The number of adjacent elements loaded or stored together, so that a back end can transpose them in registers."""


def generate_comparators(length: int, ranks: Iterable[int]) -> list[tuple[int, int]]:
    """Return Batcher's odd-even merge sort for `length` items, pruned for the results at `ranks`."""
    comparators = []
    for merged_length in (2 << level for level in range((length - 1).bit_length())):
        distance = merged_length // 2
        while distance:
            is_first_step = 2 * distance == merged_length
            comparators += [
                (lower_index, lower_index + distance)
                for lower_index in range(length - distance)
                if bool(lower_index & distance) != is_first_step
                and lower_index // merged_length == (lower_index + distance) // merged_length
            ]
            distance //= 2
    live_positions, live_comparators = set(ranks), []
    for comparator in reversed(comparators):
        if not live_positions.isdisjoint(comparator):
            live_positions.update(comparator)
            live_comparators.append(comparator)
    return live_comparators[::-1]


@contextmanager
def _open_position_loop(builder: BlockBuilder, position_count: int) -> Iterator[Node]:
    with (
        builder.emit_for("run", create_ceil_div(position_count, _TRANSFER_BLOCK_ELEMENTS)) as block_index,
        builder.emit_for("k", min(position_count, _TRANSFER_BLOCK_ELEMENTS), "unrolled") as k,
    ):
        position = block_index * _TRANSFER_BLOCK_ELEMENTS + k
        with builder.emit_if(position < position_count):
            yield position


def _get_word_dtypes(sort_slice: SortSlice) -> tuple[DType, ...]:
    """Return the dtypes of an item. A key without an index keeps the width of its value, which fills more lanes."""
    dtype = sort_slice.dtype
    if sort_slice.get_index_target is not None or dtype.size_bytes >= 4:
        return sort_slice.word_dtypes
    return (dtype if dtype.is_integer else SIGNED_DTYPES[8 * dtype.size_bytes],)


def _convert_item(item: SortItem, word_dtypes: Iterable[DType]) -> SortItem:
    return tuple(word.cast(dtype) for word, dtype in zip(item, word_dtypes))


def emit_sort(sort_slice: SortSlice) -> None:
    builder, length, word_dtypes = sort_slice.builder, sort_slice.length.integer_value, _get_word_dtypes(sort_slice)
    ranks = get_static_ranks(sort_slice.ranks) or range(sort_slice.result_count.hi)
    items, comparators = ItemArray(builder, "items", word_dtypes, length), generate_comparators(length, ranks)
    with _open_position_loop(builder, length) as position:
        builder.emit_tuple_assign(items[position], _convert_item(sort_slice.read_item(position), word_dtypes))

    def emit_comparator(lower_index: Operand, upper_index: Operand) -> None:
        min_item, max_item = compare_exchange_items(items[lower_index], items[upper_index])
        builder.emit_tuple_assign(items[lower_index] + items[upper_index], min_item + max_item)

    if len(comparators) <= _MAX_UNROLLED_COMPARATORS:
        for lower_index, upper_index in comparators:
            emit_comparator(lower_index, upper_index)
    else:
        table = Buffer(
            "comparators", (create_const(len(comparators)), create_const(2)), INT32, np.array(comparators, np.int32)
        )
        with builder.emit_for("step", len(comparators)) as comparator_index:
            emit_comparator(
                *(assume_range(table[comparator_index, column].cast(INT64), 0, length - 1) for column in (0, 1))
            )
    sort_slice.store_selected_ranks(lambda rank: _convert_item(items[rank], sort_slice.word_dtypes))
    with _open_position_loop(builder, 0 if sort_slice.ranks else len(ranks)) as position:
        sort_slice.store_result(position, _convert_item(items[position], sort_slice.word_dtypes))


def get_static_ranks(ranks: Sequence[Node]) -> list[int]:
    return [rank.integer_value for rank in ranks] if all(rank.is_const for rank in ranks) else []


def select_static_ranks(sort_slices: Sequence[SortSlice]) -> list[list[SortItem]]:
    """Return the items at the constant ranks of each of `sort_slices`, as expressions that share comparators."""
    first_slice = sort_slices[0]
    positions, word_dtypes = map(create_const, range(first_slice.length.integer_value)), _get_word_dtypes(first_slice)
    items_by_position = [
        [
            tuple(map(simplify_node, _convert_item(sort_slice.read_item(position), word_dtypes)))
            for sort_slice in sort_slices
        ]
        for position in positions
    ]
    selections = select_ranks_of_slices(list(zip(*items_by_position)), get_static_ranks(first_slice.ranks))
    return [[_convert_item(item, first_slice.word_dtypes) for item in items] for items in selections]
