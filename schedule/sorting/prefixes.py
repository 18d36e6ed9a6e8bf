"""Argsort of keys that do not fit in one word with an index: sort their leading bits, then reorder the ties."""

from collections.abc import Callable

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import INT64, UINT64
from texpr.ir.expr import FALSE, Load, Node, create_const
from texpr.schedule.sorting.items import PACKED_BITS, PACKED_DTYPE, PACKED_RANGE, SortSlice
from texpr.schedule.sorting.merge import Sorter, open_position_loop, store_results

_TIE_LANES = 4


def _count_bits(builder: BlockBuilder, value: Node) -> Load:
    """Return the bit length of the uint64 `value`."""
    bit_count = builder.allocate_scalar("bit_count", create_const(0, UINT64))
    with builder.emit_while((value >> bit_count).ne(0)):
        builder.emit_assign(bit_count, bit_count + 1)
    return bit_count


def _find_key_range(sort_slice: SortSlice, lane_count: int) -> tuple[Load, Load]:
    """Return the minimum key, and its distance from the maximum key as a uint64."""
    builder = sort_slice.builder
    extrema = builder.allocate_array("extrema", INT64, 2, lane_count)
    with builder.emit_for("lane", lane_count, "vectorized") as lane:
        builder.emit_tuple_assign([extrema[1, lane], extrema[0, lane]], [*map(create_const, INT64.limits)])
    with open_position_loop(builder, sort_slice.length, lane_count) as position:
        key, minimum, maximum = (
            sort_slice.read_key(position).cast(INT64),
            *(extrema[i, position % lane_count] for i in (0, 1)),
        )
        builder.emit_tuple_assign([minimum, maximum], [minimum.min(key), maximum.max(key)])
    minimum, maximum = extrema[0, 0], extrema[1, 0]
    with builder.emit_for("lane", lane_count) as i:
        builder.emit_tuple_assign([minimum, maximum], [minimum.min(extrema[0, i]), maximum.max(extrema[1, i])])
    return builder.allocate_scalar("min_key", minimum), builder.allocate_scalar(
        "key_range", maximum.cast(UINT64) - minimum.cast(UINT64)
    )


def emit_sort(sort_slice: SortSlice, lanes: int = 16, threads: int = 1, partition: int = 0) -> None:
    builder, length = sort_slice.builder, sort_slice.length
    min_key, key_range = _find_key_range(sort_slice, min(lanes, 8))
    index_bits = _count_bits(builder, length.cast(UINT64))
    total_bits = _count_bits(builder, key_range) + index_bits
    dropped_bits = builder.allocate_scalar("dropped_bits", total_bits.max(PACKED_BITS) - PACKED_BITS)
    sorter = Sorter(builder, [PACKED_DTYPE], length, lanes)
    with open_position_loop(builder, length, lanes, threads) as position:
        prefix = sort_slice.read_key(position).cast(INT64).cast(UINT64) - min_key.cast(UINT64) >> (dropped_bits & 63)
        word = (prefix << (index_bits & 63)) + position.cast(UINT64) + PACKED_RANGE[0]
        builder.emit_tuple_assign(sorter.get_slot(position), [word])
    get_item = sorter.sort_items(length, threads, bool(partition))

    def get_index(position: Node) -> Node:
        return (get_item(position)[0] & (create_const(1, UINT64) << (index_bits & 63)) - 1).cast(INT64)

    store_results(sort_slice, lambda position: (get_index(position),) * 2, lanes, threads)
    with builder.emit_if(dropped_bits.ne(0)):
        _reorder_ties(sort_slice, lambda position: get_item(position)[0] >> (index_bits & 63), get_index)


def _reorder_ties(sort_slice: SortSlice, get_prefix: Callable[[Node], Node], get_index: Callable[[Node], Node]) -> None:
    """Sort each run of equal prefixes by its full keys, and overwrite its results."""
    builder, length = sort_slice.builder, sort_slice.length
    sorter, start = Sorter(builder, sort_slice.word_dtypes, length, _TIE_LANES), builder.allocate_scalar("start", 0)
    with builder.emit_while(start < sort_slice.result_count):
        stop = builder.allocate_scalar("stop", start + 1)
        with builder.emit_while((stop < length) & get_prefix(stop.min(length - 1)).eq(get_prefix(start))):
            builder.emit_assign(stop, stop + 1)
        with builder.emit_if(stop - start > 1):
            is_unordered = builder.allocate_scalar("is_unordered", FALSE)
            with builder.emit_for("k", stop - start) as k:
                builder.emit_tuple_assign(sorter.get_slot(k), sort_slice.read_item(get_index(start + k)))
                builder.emit_assign(
                    is_unordered, is_unordered | (sorter.get_slot(k)[0] < sorter.get_slot((k - 1).max(0))[0])
                )
            with builder.emit_if(is_unordered):
                get_item = sorter.sort_items(builder.allocate_scalar("run_length", stop - start))
                with builder.emit_for("k", stop - start) as k:
                    sort_slice.store_at_rank(start + k, lambda position: sort_slice.store_result(position, get_item(k)))
        builder.emit_assign(start, stop)
