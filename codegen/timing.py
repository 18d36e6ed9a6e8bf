"""Measures the wall-clock time of a call."""

import time
from collections.abc import Callable

import numpy as np

_DEFAULT_BUDGET_SECONDS = 0.05


def measure_call_seconds(function: Callable[[], object], budget_seconds: float = _DEFAULT_BUDGET_SECONDS) -> float:
    """Return the median call time of `function`, measured for `budget_seconds`.

    The calls run in batches that amortize the timer overhead. The first third of the batches is discarded as warm-up.
    """
    call_durations: list[float] = []
    batch_size, deadline = 1, time.perf_counter() + budget_seconds
    while len(call_durations) < 3 or time.perf_counter() < deadline:
        start_time = time.perf_counter()
        for _ in range(batch_size):
            function()
        elapsed_seconds = time.perf_counter() - start_time
        call_durations.append(elapsed_seconds / batch_size)
        batch_size = batch_size * 2 if elapsed_seconds < 5e-5 else batch_size
    return float(np.median(call_durations[len(call_durations) // 3 :]))
