"""Static memory allocation: buffers whose live intervals are disjoint may share addresses."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from texpr.analysis.liveness import LiveRange
from texpr.codegen.accelerator.rounding import round_up
from texpr.errors import ScheduleError

_MAX_LISTED_BUFFERS = 24


class CapacityError(ScheduleError):
    """The buffers of a schedule exceed the capacity of a memory."""


@dataclass(eq=False)
class LiveInterval:
    """A buffer of `size` bytes that needs storage during `live_range`."""

    name: str
    size: int
    live_range: LiveRange
    alignment: int = 1
    description_suffix: str = ""


def _find_overlapping_intervals(
    candidate_intervals: Iterable[LiveInterval], interval: LiveInterval
) -> list[LiveInterval]:
    return [
        other_interval
        for other_interval in candidate_intervals
        if other_interval.live_range.has_overlap(interval.live_range)
    ]


def assign_addresses(
    intervals: Sequence[LiveInterval], capacity_bytes: int, memory_name: str, suggestion: str
) -> dict[LiveInterval, int]:
    """Assign each of `intervals`, largest first, the lowest address that is free for its whole live range."""
    addresses: dict[LiveInterval, int] = {}
    for interval in sorted(intervals, key=lambda interval: -interval.size):
        address = 0
        for other_interval in sorted(_find_overlapping_intervals(addresses, interval), key=addresses.__getitem__):
            if addresses[other_interval] < address + interval.size:
                address = round_up(max(address, addresses[other_interval] + other_interval.size), interval.alignment)
        if address + interval.size > capacity_bytes:
            raise create_peak_usage_error(
                _find_overlapping_intervals(intervals, interval), capacity_bytes, memory_name, suggestion
            )
        addresses[interval] = address
    return addresses


def assign_addresses_linear_scan(
    intervals: Sequence[LiveInterval], capacity_bytes: int, memory_name: str, suggestion: str
) -> dict[LiveInterval, int]:
    """Assign each of `intervals`, in order of `first_step`, the lowest free range that is large enough.

    This suits the many short live ranges of straight-line code. It ignores `alignment`: addresses are aligned
    only if every `size` is a multiple of the alignment.
    """
    addresses: dict[LiveInterval, int] = {}
    free_ranges = [(0, capacity_bytes)]
    active_intervals: list[tuple[int, int, LiveInterval]] = []
    for interval in sorted(intervals, key=lambda interval: interval.live_range.first_step):
        while active_intervals and active_intervals[0][0] < interval.live_range.first_step:
            _, address, expired_interval = heapq.heappop(active_intervals)
            _release_range(free_ranges, address, address + expired_interval.size)
        range_index = next(
            (range_index for range_index, (start, stop) in enumerate(free_ranges) if stop - start >= interval.size),
            None,
        )
        if range_index is None:
            raise _create_capacity_error(
                [interval, *(other_interval for _, _, other_interval in active_intervals)],
                capacity_bytes,
                memory_name,
                suggestion,
            )
        start, stop = free_ranges[range_index]
        free_ranges[range_index : range_index + 1] = [(start + interval.size, stop)] * (start + interval.size < stop)
        addresses[interval] = start
        heapq.heappush(active_intervals, (interval.live_range.last_step, start, interval))
    return addresses


def _release_range(free_ranges: list[tuple[int, int]], start: int, stop: int) -> None:
    range_index = bisect_left(free_ranges, (start, stop))
    if range_index < len(free_ranges) and free_ranges[range_index][0] == stop:
        stop = free_ranges.pop(range_index)[1]
    if range_index and free_ranges[range_index - 1][1] == start:
        range_index -= 1
        start = free_ranges.pop(range_index)[0]
    free_ranges.insert(range_index, (start, stop))


def create_peak_usage_error(
    intervals: Sequence[LiveInterval], capacity_bytes: int, memory_name: str, suggestion: str
) -> CapacityError:
    start_steps = {interval.live_range.first_step for interval in intervals}
    live_sets = (
        [interval for interval in intervals if start_step in interval.live_range] for start_step in start_steps
    )
    peak_live_set = max(live_sets, key=lambda live_set: sum(interval.size for interval in live_set))
    return _create_capacity_error(
        peak_live_set if sum(interval.size for interval in peak_live_set) > capacity_bytes else intervals,
        capacity_bytes,
        memory_name,
        suggestion,
    )


def _create_capacity_error(
    intervals: Sequence[LiveInterval], capacity_bytes: int, memory_name: str, suggestion: str
) -> CapacityError:
    sorted_intervals = sorted(intervals, key=lambda interval: -interval.size)
    lines = [
        f"    {interval.name}: {interval.size:,} bytes{interval.description_suffix}"
        for interval in sorted_intervals[:_MAX_LISTED_BUFFERS]
    ]
    lines += [f"    and {len(sorted_intervals) - _MAX_LISTED_BUFFERS} more"] * (
        len(sorted_intervals) > _MAX_LISTED_BUFFERS
    )
    total_bytes = sum(interval.size for interval in sorted_intervals)
    return CapacityError(
        f"cannot fit the buffers in {memory_name}, which has {capacity_bytes:,} bytes\n"
        f"  The buffers need {total_bytes:,} bytes in total:\n" + "\n".join(lines) + f"\n  Legal instead: {suggestion}."
    )
