"""Liveness analysis: the range of program steps in which each value needs storage.

A back end traverses its own code in program order, and defines the granularity of steps and values.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(slots=True)
class LiveRange:
    """The steps from `first_step` to `last_step`, inclusive."""

    first_step: int
    last_step: int

    def __contains__(self, step: int) -> bool:
        return self.first_step <= step <= self.last_step

    def has_overlap(self, other: LiveRange) -> bool:
        return self.first_step <= other.last_step and other.first_step <= self.last_step

    def to_bitmask(self) -> int:
        """Return an integer with one bit set for each step, for fast unions and intersections of many ranges."""
        return (2 << self.last_step) - (1 << self.first_step)


class LivenessAnalysis[T: Hashable]:
    """Computes live ranges: from first to last use, and throughout each loop that uses a value allocated outside."""

    def __init__(self) -> None:
        self.step = 0
        self.live_ranges: dict[T, LiveRange] = {}  # The keys are in order of first use.
        self.allocation_depths: dict[T, int] = {}  # Maps each value to its loop depth, in allocation order.
        self._loop_values: list[list[T]] = []  # Holds the values that are live throughout each open loop.

    def advance_step(self) -> None:
        self.step += 1

    def record_allocation(self, value: T) -> None:
        """Record that `value` is allocated in the innermost open loop. This does not make it live."""
        self.allocation_depths[value] = len(self._loop_values)

    def record_use(self, value: T, first_step: int | None = None) -> None:
        """Record that `value` is used at the current step, or at every step since `first_step`."""
        self._extend_range(value, self.step if first_step is None else first_step)
        if (loop_depth := self.allocation_depths.get(value)) is not None and loop_depth < len(self._loop_values):
            self._loop_values[loop_depth].append(value)

    def record_loop_use(self, value: T) -> None:
        """Record that `value` is live throughout the innermost open loop, wherever it is allocated."""
        self._loop_values[-1].append(value)

    @contextmanager
    def enter_loop(self) -> Iterator[None]:
        """Treat the steps from the current one to the end of the `with` block as a loop."""
        first_step = self.step
        self._loop_values.append([])
        yield
        for value in self._loop_values.pop():
            self._extend_range(value, first_step)

    def _extend_range(self, value: T, first_step: int) -> None:
        if (live_range := self.live_ranges.get(value)) is None:
            self.live_ranges[value] = LiveRange(first_step, self.step)
        else:
            live_range.first_step, live_range.last_step = min(live_range.first_step, first_step), self.step
