"""Vectorized merge sort: bitonic networks across lanes, then runs merged one vector at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import DType
from texpr.ir.expr import ZERO, Load, Node, Operand, as_index, assume_range, create_node, create_select
from texpr.ir.simplify import create_ceil_div
from texpr.schedule.sorting.items import (
    ItemArray,
    SortItem,
    SortSlice,
    compare_exchange_items,
    is_item_less,
    select_item,
)
from texpr.schedule.sorting.partition import MAX_LEAF_ITEMS, PARTITION_BYTES, emit_quicksort


def _exchange_lanes(item: SortItem, lane: Node, xor_mask: int) -> SortItem:
    """Compare and exchange `item` between the lanes `lane` and `lane ^ xor_mask`."""
    shuffled_item = tuple(create_node("shuffle", word.dtype, (word, lane ^ xor_mask)) for word in item)
    return select_item((lane < lane ^ xor_mask), *compare_exchange_items(item, shuffled_item))


def _merge_bitonic_groups(item: SortItem, lane: Node, width: int) -> SortItem:
    """Sort each bitonic group of `width` lanes."""
    while (width := width // 2) >= 1:
        item = _exchange_lanes(item, lane, width)
    return item


def sort_lanes(item: SortItem, lane: Node, lane_count: int) -> SortItem:
    for level in range(1, lane_count.bit_length()):
        item = _merge_bitonic_groups(_exchange_lanes(item, lane, (1 << level) - 1), lane, 1 << level - 1)
    return item


@contextmanager
def _open_vector_loops(
    builder: BlockBuilder, position_count: Node, lane_count: int, thread_count: int
) -> Iterator[tuple[Node, Node]]:
    """Open loops over full vectors that cover `range(position_count)`, and yield the position and the lane."""
    with (
        builder.emit_for(
            "block", create_ceil_div(position_count, lane_count), "parallel" if thread_count > 1 else "serial"
        ) as block_index,
        builder.emit_for("lane", lane_count, "vectorized") as lane,
    ):
        yield block_index * lane_count + lane, lane


@contextmanager
def open_position_loop(
    builder: BlockBuilder, position_count: Node, lane_count: int, thread_count: int = 1
) -> Iterator[Node]:
    """Open a vectorized loop over `range(position_count)`, and yield the position."""
    with (
        _open_vector_loops(builder, position_count, lane_count, thread_count) as (position, _),
        builder.emit_if(position < position_count),
    ):
        yield position


class Sorter:
    """A buffer of up to `capacity` items, which the caller fills and then sorts."""

    def __init__(self, builder: BlockBuilder, word_dtypes: Sequence[DType], capacity: Operand, lane_count: int) -> None:
        self.builder, self.word_dtypes, self.lane_count = builder, word_dtypes, lane_count
        self.is_single_vector = as_index(capacity).hi <= lane_count
        # Merge passes alternate between two buffers. One extra vector keeps padding and lookahead reads in bounds.
        self.items = ItemArray(
            builder,
            "runs",
            word_dtypes,
            2,
            (create_ceil_div(capacity, lane_count) + max(8 // lane_count, 1)) * lane_count,
        )

    def get_slot(self, position: Node) -> tuple[Load, ...]:
        return self.items[0, position]

    def sort_items(
        self, item_count: Node, thread_count: int = 1, should_partition: bool = False
    ) -> Callable[[Node], SortItem]:
        """Sort the first `item_count` slots, and return a function that loads the sorted item at a position.

        The first sorted runs are single vectors, or with `should_partition` the share of each thread.
        """
        builder, lane_count = self.builder, self.lane_count
        if should_partition and thread_count == 1:
            self._sort_range_by_partitioning(ZERO, item_count)
            return self.get_slot
        padded_count = builder.allocate_scalar("total", create_ceil_div(item_count, lane_count) * lane_count)
        share_length = builder.allocate_scalar(
            "share_length", create_ceil_div(padded_count, lane_count * thread_count) * lane_count
        )
        if should_partition:
            with builder.emit_for("lane", lane_count, "vectorized") as lane:
                builder.emit_tuple_assign(self.get_slot(item_count + lane), self.items.padding)
            with builder.emit_for("share", thread_count, "parallel") as i:
                self._sort_range_by_partitioning(i * share_length, ((i + 1) * share_length).min(item_count))
        else:
            with _open_vector_loops(builder, item_count, lane_count, thread_count) as (position, lane):
                padded_item = select_item(position < item_count, self.get_slot(position), self.items.padding)
                builder.emit_tuple_assign(self.get_slot(position), sort_lanes(padded_item, lane, lane_count))
        if self.is_single_vector:
            return self.get_slot
        buffer_index = builder.allocate_scalar("buffer_index", 0)
        run_length = builder.allocate_scalar("run", share_length if should_partition else lane_count)
        with builder.emit_while(run_length < padded_count):
            if thread_count == 1:
                self._merge_run_pairs(buffer_index, run_length, padded_count, None)
            else:
                with builder.emit_for("share", thread_count, "parallel") as share_index:
                    share_start = share_index * share_length
                    share = share_start, (share_start + share_length).min(padded_count)
                    self._merge_run_pairs(buffer_index, run_length, padded_count, share)
            builder.emit_tuple_assign([buffer_index, run_length], [1 - buffer_index, 2 * run_length])
        return lambda position: self.items[buffer_index, position]

    def _sort_range_by_partitioning(self, range_start: Node, range_stop: Node) -> None:
        builder = self.builder
        leaf_sorter = Sorter(builder, self.word_dtypes, MAX_LEAF_ITEMS, self.lane_count)
        copy_lanes = PARTITION_BYTES // self.word_dtypes[0].size_bytes

        def sort_leaf(buffer_index: Node, start: Node, stop: Node) -> None:
            length = assume_range((stop - start).max(0), 0, MAX_LEAF_ITEMS)
            with _open_vector_loops(builder, length, copy_lanes, 1) as (position, _):
                builder.emit_tuple_assign(leaf_sorter.get_slot(position), self.items[buffer_index, start + position])
            get_item = leaf_sorter.sort_items(length)
            with open_position_loop(builder, length, copy_lanes) as position:
                builder.emit_tuple_assign(self.get_slot(start + position), get_item(position))

        emit_quicksort(builder, self.items, range_start, range_stop, sort_leaf)

    def _merge_run_pairs(
        self, buffer_index: Node, run_length: Node, item_count: Node, share: tuple[Node, Node] | None
    ) -> None:
        """Merge adjacent runs into the other buffer: all of them, or the output positions in the range `share`."""
        builder = self.builder
        buffer_index, run_length, item_count, *share_bounds = (
            builder.allocate_scalar("bound", value) for value in (buffer_index, run_length, item_count, *(share or ()))
        )
        share_start, share_stop = share_bounds or (ZERO, item_count)
        start = builder.allocate_scalar("start", share_start - share_start % (2 * run_length) if share else 0)
        with builder.emit_while((start.max(share_start) if share else start) < share_stop):
            stop = builder.allocate_scalar("stop", (start + 2 * run_length).min(item_count))
            middle_index = builder.allocate_scalar("middle", (start + run_length).min(item_count))
            merge = _RunMerge(self, buffer_index, start, middle_index, stop)
            if share:
                with builder.emit_if(start < share_start):
                    merge.skip_to_output(share_start)
            merge.emit_steps(share_stop)
            builder.emit_assign(start, stop)


class _RunMerge:
    """Merges the sorted runs [`start`, `middle_index`) and [`middle_index`, `stop`) into the other buffer.

    Each step merges the carried vector of greatest items with the next vector of the run whose next item is smaller.
    """

    def __init__(self, sorter: Sorter, buffer_index: Node, start: Node, middle_index: Node, stop: Node) -> None:
        self.builder = builder = sorter.builder
        self.items, self.lane_count, self.buffer_index = sorter.items, sorter.lane_count, buffer_index
        self.middle_index, self.stop = middle_index, stop
        self.left_index = builder.allocate_scalar("left", start + self.lane_count)
        self.right_index = builder.allocate_scalar("right", middle_index)
        self.output_index = builder.allocate_scalar("out", start)
        self.carried_items = ItemArray(builder, "carried", sorter.word_dtypes, self.lane_count)
        with builder.emit_for("lane", self.lane_count, "vectorized") as lane:
            builder.emit_tuple_assign(self.carried_items[lane], self._get_item(start + lane))

    def _get_item(self, position: Node) -> SortItem:
        return self.items[self.buffer_index, position]

    def skip_to_output(self, output_index: Node) -> None:
        """Set the state to that of the step that writes `output_index`, by a binary search over the vectors."""
        builder, lane_count, left_index, right_index = self.builder, self.lane_count, self.left_index, self.right_index
        index_sum = builder.allocate_scalar("index_sum", output_index + lane_count + self.middle_index)
        builder.emit_assign(left_index, left_index.max(index_sum - self.stop))
        max_left_index = builder.allocate_scalar("max_left", self.middle_index.min(output_index + lane_count))
        with builder.emit_while(left_index < max_left_index):
            probe = builder.allocate_scalar("probe", (left_index + max_left_index) // (2 * lane_count) * lane_count)
            is_consumed = is_item_less(self._get_item(probe), self._get_item(index_sum - probe - lane_count))
            builder.emit_tuple_assign(
                [left_index, max_left_index],
                [
                    create_select(is_consumed, probe + lane_count, left_index),
                    create_select(is_consumed, max_left_index, probe),
                ],
            )
        builder.emit_tuple_assign([right_index, self.output_index], [index_sum - left_index, output_index])
        with builder.emit_for("lane", lane_count, "vectorized") as lane:
            right_item = select_item(
                right_index > self.middle_index, self._get_item(right_index - 1 - lane), self.items.minimum
            )
            _, max_item = compare_exchange_items(self._get_item(left_index - lane_count + lane), right_item)
            builder.emit_tuple_assign(self.carried_items[lane], _merge_bitonic_groups(max_item, lane, lane_count))

    def emit_steps(self, output_stop: Node) -> None:
        """Emit the steps that write the output positions up to `output_stop`, or up to the end of the runs."""
        builder, lane_count, left_index, right_index = self.builder, self.lane_count, self.left_index, self.right_index
        step_stop = builder.allocate_scalar("step_stop", output_stop.min(self.stop - lane_count))
        with builder.emit_while(self.output_index < step_stop):
            is_left_selected = (right_index >= self.stop) | (
                (left_index < self.middle_index) & is_item_less(self._get_item(left_index), self._get_item(right_index))
            )
            source_index = builder.allocate_scalar("source", create_select(is_left_selected, left_index, right_index))
            builder.emit_tuple_assign(
                [left_index, right_index],
                [
                    create_select(is_left_selected, left_index + lane_count, left_index),
                    create_select(is_left_selected, right_index, right_index + lane_count),
                ],
            )
            with builder.emit_for("lane", lane_count, "vectorized") as lane:
                halves = compare_exchange_items(
                    self.carried_items[lane], self._get_item(source_index + (lane_count - 1 - lane))
                )
                builder.emit_tuple_assign(
                    self.items[1 - self.buffer_index, self.output_index + lane] + self.carried_items[lane],
                    [word for half in halves for word in _merge_bitonic_groups(half, lane, lane_count)],
                )
            builder.emit_assign(self.output_index, self.output_index + lane_count)
        with builder.emit_if(self.stop <= output_stop), builder.emit_for("lane", lane_count, "vectorized") as lane:
            builder.emit_tuple_assign(
                self.items[1 - self.buffer_index, self.output_index + lane], self.carried_items[lane]
            )


def store_results(
    sort_slice: SortSlice, get_item: Callable[[Node], SortItem], lane_count: int, thread_count: int = 1
) -> None:
    if sort_slice.ranks:
        sort_slice.store_selected_ranks(get_item)
        return
    with open_position_loop(sort_slice.builder, sort_slice.result_count, min(lane_count, 16), thread_count) as position:
        sort_slice.store_result(position, get_item(position))


def emit_sort(sort_slice: SortSlice, lanes: int = 16, threads: int = 1, partition: int = 0) -> None:
    sorter = Sorter(sort_slice.builder, sort_slice.word_dtypes, sort_slice.length, lanes)
    with open_position_loop(sort_slice.builder, sort_slice.length, lanes, threads) as position:
        sort_slice.builder.emit_tuple_assign(
            sorter.get_slot(position), sort_slice.read_item(position, is_vectorized=True)
        )
    should_partition = bool(partition) and len(sort_slice.word_dtypes) == 1
    store_results(sort_slice, sorter.sort_items(sort_slice.length, threads, should_partition), lanes, threads)
