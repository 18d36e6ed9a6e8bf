"""A progress bar for a build."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from texpr.forking import hold_during_fork
from texpr.progress import use_progress_listener


@cache
def _register_tqdm_lock() -> None:
    hold_during_fork(import_module("tqdm.std").TqdmDefaultWriteLock.th_lock)


@contextmanager
def show_progress_bar() -> Iterator[None]:
    """Show a progress bar that restarts for each build phase and is cleared on exit."""
    from tqdm import tqdm

    _register_tqdm_lock()
    with tqdm(desc="compiling", leave=False, bar_format="{desc}: {bar} {n}/{total} [{elapsed}]", total=1) as bar:

        def update_bar(phase: str, completed_count: int, total_count: int) -> None:
            bar.total = total_count
            if not completed_count:
                bar.n = bar.last_print_n = 0
                bar.set_description_str(phase)
            bar.update(completed_count - bar.n)

        with use_progress_listener(update_bar):
            yield
