"""A selection network for several overlapping slices, such as the windows of a median filter in adjacent rows.

The items that all slices have in common are sorted once. Most of them are then known to lie outside the selected
ranks, and are dropped before each half of the slices merges its own items with the rest.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce

from texpr.schedule.sorting.items import SortItem, compare_exchange_items


def _merge_runs(a: list[SortItem], b: list[SortItem]) -> list[SortItem]:
    """Return Batcher's odd-even merge of the sorted lists `a` and `b`, which may have any lengths."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return list(compare_exchange_items(a[0], b[0]))
    (smallest_item, *even_items), odd_items = _merge_runs(a[::2], b[::2]), _merge_runs(a[1::2], b[1::2])
    pair_count = min(len(even_items), len(odd_items))
    ordered_pairs = (item for pair in zip(odd_items, even_items) for item in compare_exchange_items(*pair))
    return [smallest_item, *ordered_pairs, *odd_items[pair_count:], *even_items[pair_count:]]


def _sort_items(items: list[SortItem]) -> list[SortItem]:
    half = len(items) // 2
    return _merge_runs(_sort_items(items[:half]), _sort_items(items[half:])) if half else items


def _select_rank(slices: list[Counter[SortItem]], sorted_items: list[SortItem], rank: int) -> Iterator[SortItem]:
    """Yield, for each of `slices`, the item at `rank` among its own items and `sorted_items`."""
    common_items = reduce(Counter.__and__, slices)
    slices = [items - common_items for items in slices]
    dropped_count = max(rank - slices[0].total(), 0)
    sorted_items = _merge_runs(sorted_items, _sort_items(list(common_items.elements())))[dropped_count : rank + 1]
    if len(slices) == 1:
        yield sorted_items[0]
        return
    for half in (slices[: len(slices) // 2], slices[len(slices) // 2 :]):
        yield from _select_rank(half, sorted_items, rank - dropped_count)


def select_ranks_of_slices(slices: Sequence[Sequence[SortItem]], ranks: Sequence[int]) -> list[tuple[SortItem, ...]]:
    """Return the items at `ranks` of each of `slices`. Expressions are interned, so common comparators are shared."""
    return list(zip(*(_select_rank(list(map(Counter, slices)), [], rank) for rank in ranks)))
