"""A scalar merge sort, for targets without cross-lane shuffles."""

from texpr.ir.expr import create_const, create_select
from texpr.ir.simplify import create_ceil_div
from texpr.schedule.sorting.items import ItemArray, SortSlice, is_item_less


def emit_sort(sort_slice: SortSlice) -> None:
    builder, length = sort_slice.builder, sort_slice.length
    items, pass_count = (
        ItemArray(builder, "items", sort_slice.word_dtypes, 2, length),
        max(length.hi - 1, 0).bit_length(),
    )
    with builder.emit_for("k", length) as k:
        builder.emit_tuple_assign(items[0, k], sort_slice.read_item(k))
    with builder.emit_for("level", pass_count) as level:
        run_length, src, dst = create_const(1) << level, level % 2, (level + 1) % 2
        with builder.emit_for("pair", create_ceil_div(length, 2 * run_length)) as pair_index:
            start = pair_index * 2 * run_length
            middle_index, stop = (start + run_length).min(length), (start + 2 * run_length).min(length)
            left_index, right_index = (
                builder.allocate_scalar("left", start),
                builder.allocate_scalar("right", middle_index),
            )
            # Only the first `result_count` items of a run can be in the result, so each merge stops there.
            with builder.emit_for("k", (stop - start).min(sort_slice.result_count)) as k:
                is_right_less = is_item_less(items[src, right_index], items[src, left_index])
                is_right_selected = builder.allocate_scalar(
                    "takes_right", (right_index < stop) & (left_index >= middle_index)
                )
                with builder.emit_if((right_index < stop) & (left_index < middle_index)):
                    builder.emit_assign(is_right_selected, is_right_less)
                builder.emit_tuple_assign(
                    items[dst, start + k], items[src, create_select(is_right_selected, right_index, left_index)]
                )
                builder.emit_tuple_assign(
                    [left_index, right_index],
                    [
                        create_select(is_right_selected, left_index, left_index + 1),
                        create_select(is_right_selected, right_index + 1, right_index),
                    ],
                )
    sort_slice.store_selected_ranks(lambda rank: items[pass_count % 2, rank])
    with builder.emit_for("k", 0 if sort_slice.ranks else sort_slice.result_count) as k:
        sort_slice.store_result(k, items[pass_count % 2, k])
