"""Reports the progress of a build to the listener of the current context."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type ProgressListener = Callable[[str, int, int], None]
"""A callback that receives the phase name, the number of completed steps and the total number of steps."""

_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


@contextmanager
def use_progress_listener(listener: ProgressListener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report_progress(phase_name: str, completed_step_count: int = 0, total_step_count: int = 1) -> None:
    if (listener := _listener.get()) is not None:
        listener(phase_name, completed_step_count, total_step_count)


def track_progress[T](phase_name: str, work_items: Collection[T]) -> Iterator[T]:
    for completed_step_count, work_item in enumerate(work_items):
        report_progress(phase_name, completed_step_count, len(work_items))
        yield work_item
