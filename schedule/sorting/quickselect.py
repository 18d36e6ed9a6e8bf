"""Selection of a few ranks: sample two pivots around a rank, keep the items between them, and repeat."""

from collections.abc import Callable

from texpr.ir.dtypes import FLOAT32, INT64, UINT64
from texpr.ir.expr import FALSE, TRUE, Load, Node, create_const, create_node, create_select
from texpr.schedule.sorting.items import ItemArray, SortItem, SortSlice, is_item_less, select_item
from texpr.schedule.sorting.merge import Sorter, open_position_loop
from texpr.schedule.sorting.partition import PARTITION_BYTES, compute_sample_position, partition_lanes

_MAX_SORTED_ITEMS = 256
"""The item count up to which sorting is faster than another round."""
_MIN_SAMPLES, _MAX_SAMPLES, _ITEMS_PER_SAMPLE = 64, 2048, 128
_PIVOT_DISTANCE = 1.2
"""The distance of each pivot from the rank's position in the sample, in square roots of the sample count."""
_MAX_STALLED_ROUNDS = 3
"""The number of rounds that remove few items before the rest is sorted, which bounds the time by O(n log n)."""
_INPUT_BUFFER_INDEX = 2


class _Selection:
    """The candidates for the ranks `first_rank` to `last_rank`. `skipped_count` smaller items have been removed."""

    def __init__(self, sort_slice: SortSlice, items: ItemArray, first_rank: Node, last_rank: Node) -> None:
        self.builder = builder = sort_slice.builder
        self.word_dtypes, self.items, self.first_rank, self.last_rank = (
            sort_slice.word_dtypes,
            items,
            first_rank,
            last_rank,
        )
        self.buffer_index = builder.allocate_scalar("buffer_index", _INPUT_BUFFER_INDEX)
        self.item_count = builder.allocate_scalar("item_count", sort_slice.length)
        self.skipped_count = builder.allocate_scalar("skipped_count", 0)
        self.stalled_rounds = builder.allocate_scalar("stalled_rounds", 0)

    def emit_rounds(self, sorter: Sorter, store_results: Callable[[Callable[[Node], SortItem]], None]) -> None:
        """Emit the selection loop. `store_results` receives a function that maps a rank to its item."""
        builder, item_count = self.builder, self.item_count
        is_done = builder.allocate_scalar("is_done", FALSE)
        with builder.emit_while(~is_done):
            is_small = (item_count <= _MAX_SORTED_ITEMS) | (self.stalled_rounds >= _MAX_STALLED_ROUNDS)
            builder.emit_assign(is_done, is_small)
            sample_count = builder.allocate_scalar(
                "sample_count",
                create_select(is_done, item_count, (item_count // _ITEMS_PER_SAMPLE + _MIN_SAMPLES).min(_MAX_SAMPLES)),
            )
            with builder.emit_for("sample", sample_count) as i:
                position = create_select(is_done, i, compute_sample_position(i, item_count))
                builder.emit_tuple_assign(sorter.get_slot(i), self.items[self.buffer_index, position])
            get_sample = sorter.sort_items(sample_count)
            pivots = ItemArray(builder, "pivots", self.word_dtypes, 2)
            has_equal_pivots = builder.allocate_scalar("has_equal_pivots", FALSE)
            with builder.emit_if(~is_done):
                self._choose_pivots(pivots, get_sample, sample_count)
                self._keep_items_between(pivots)
                builder.emit_assign(has_equal_pivots, ~is_item_less(pivots[0], pivots[1]))
            with builder.emit_if(is_done | has_equal_pivots):
                store_results(lambda rank: select_item(is_done, get_sample(rank - self.skipped_count), pivots[0]))
                builder.emit_assign(is_done, TRUE)

    def _choose_pivots(self, pivots: ItemArray, get_sample: Callable[[Node], SortItem], sample_count: Node) -> None:
        # A round stalls if many items equal a pivot. The value at the rank is then likely to be in the sample.
        distance = create_select(
            self.stalled_rounds.eq(0), (sample_count.cast(FLOAT32).apply_unary("sqrt") * _PIVOT_DISTANCE).cast(INT64), 0
        )
        for i, (rank, sign) in enumerate([(self.first_rank, -1), (self.last_rank, 1)]):
            position = self.builder.allocate_scalar(
                "position", (rank - self.skipped_count) * sample_count // self.item_count + distance * sign
            )
            self.builder.emit_tuple_assign(
                pivots[i],
                select_item(
                    (position >= 0) & (position < sample_count),
                    get_sample(position.min(sample_count - 1).max(0)),
                    (pivots.minimum, pivots.padding)[i],
                ),
            )

    def _keep_items_between(self, pivots: ItemArray) -> None:
        """Keep the candidates from `pivots[0]` to `pivots[1]`. A pivot that excludes a rank is dropped."""
        builder, skipped_count = self.builder, self.skipped_count
        below_count, kept_count = builder.allocate_scalar("below_count", 0), builder.allocate_scalar("kept_count", 0)
        is_lower_too_high = self.first_rank < skipped_count + below_count
        is_upper_too_low = self.last_rank >= skipped_count + below_count + kept_count
        target_index = builder.allocate_scalar("target_index", self.buffer_index & 1 ^ 1)
        has_all_ranks = builder.allocate_scalar("has_all_ranks", FALSE)
        with builder.emit_while(~has_all_ranks):
            builder.emit_tuple_assign([below_count, kept_count], [create_const(0)] * 2)
            self._compress_items(pivots, target_index, below_count, kept_count)
            builder.emit_assign(has_all_ranks, ~is_lower_too_high & ~is_upper_too_low)
            builder.emit_tuple_assign(pivots[0], select_item(is_lower_too_high, pivots.minimum, pivots[0]))
            builder.emit_tuple_assign(pivots[1], select_item(is_upper_too_low, pivots.padding, pivots[1]))
        is_stalled = self.item_count * 3 < kept_count * 4
        builder.emit_tuple_assign(
            [self.buffer_index, self.item_count, skipped_count, self.stalled_rounds],
            [target_index, kept_count, skipped_count + below_count, self.stalled_rounds + is_stalled.cast(INT64)],
        )

    def _compress_items(self, pivots: ItemArray, target_index: Node, below_count: Load, kept_count: Load) -> None:
        builder, item_count = self.builder, self.item_count
        lane_count = PARTITION_BYTES // self.word_dtypes[-1].size_bytes

        def compress_vector(start: Node, is_partial: bool) -> None:
            below_mask, kept_mask = (builder.allocate_array(name, UINT64)[()] for name in ("below_mask", "kept_mask"))
            with builder.emit_for("lane", lane_count, "vectorized") as lane:
                item, is_valid = self.items[self.buffer_index, start + lane], start + lane < item_count
                is_below, is_above = is_item_less(item, pivots[0]), is_item_less(pivots[1], item)
                conditions = [cond & is_valid if is_partial else cond for cond in (is_below, ~(is_below | is_above))]
                builder.emit_tuple_assign(
                    [below_mask, kept_mask], [create_node("ballot", UINT64, (cond,)) for cond in conditions]
                )
                builder.emit_tuple_assign(
                    self.items[target_index, kept_count + lane], partition_lanes(item, kept_mask, lane)
                )
            for counter, mask in ((below_count, below_mask), (kept_count, kept_mask)):
                builder.emit_assign(counter, counter + mask.apply_unary("popcount").cast(INT64))

        with builder.emit_for("vector", item_count // lane_count) as vector_index:
            compress_vector(vector_index * lane_count, is_partial=False)
        compress_vector(item_count // lane_count * lane_count, is_partial=True)


def emit_sort(sort_slice: SortSlice, lanes: int = 16) -> None:
    builder, ranks = sort_slice.builder, sort_slice.ranks
    # Rounds alternate between two buffers, and the input stays in a third. A vector of slack follows each.
    items = ItemArray(builder, "candidates", sort_slice.word_dtypes, 3, sort_slice.length + PARTITION_BYTES)
    with open_position_loop(builder, sort_slice.length, lanes) as position:
        builder.emit_tuple_assign(
            items[_INPUT_BUFFER_INDEX, position], sort_slice.read_item(position, is_vectorized=True)
        )
    sorter = Sorter(builder, sort_slice.word_dtypes, sort_slice.length, lanes)
    rank_array = builder.allocate_array("ranks", INT64, len(ranks))
    builder.emit_tuple_assign([rank_array[i] for i in range(len(ranks))], ranks)
    start = builder.allocate_scalar("start", 0)
    with builder.emit_while(start < len(ranks)):
        stop = builder.allocate_scalar("stop", start + 1)
        # Ranks that are close to one another are selected together.
        distance = rank_array[stop.min(len(ranks) - 1)] - rank_array[stop - 1]
        with builder.emit_while((stop < len(ranks)) & (distance >= 0) & (distance <= _MIN_SAMPLES)):
            builder.emit_assign(stop, stop + 1)

        def store_results(get_item: Callable[[Node], SortItem], stop: Load = stop) -> None:
            with builder.emit_for("position", stop - start) as i:
                sort_slice.store_result(start + i, get_item(rank_array[start + i]))

        _Selection(sort_slice, items, rank_array[start], rank_array[stop - 1]).emit_rounds(sorter, store_results)
        builder.emit_assign(start, stop)
