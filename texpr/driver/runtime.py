"""The host runtime of this process: the thread pool and the CPython entry point."""

from functools import cache

from texpr.codegen.host import jit
from texpr.codegen.host.target import Host, get_default_thread_count, validate_thread_count
from texpr.driver.cache import get_or_create_entry
from texpr.driver.environment import use_compiler_environment


@cache
def _load_runtime() -> jit.Runtime:
    return jit.Runtime(get_or_create_entry(["runtime", Host().identity], lambda: [jit.compile_runtime()])[0])


@use_compiler_environment
def get_runtime() -> jit.Runtime:
    with jit.lock:
        return _load_runtime()


def set_num_threads(count: int) -> None:
    """Set the number of threads that later kernel calls may use to `count`, including the calling thread."""
    get_runtime().thread_count.value = validate_thread_count(count, "set_num_threads")


def get_thread_count_override() -> int | None:
    """Return the thread count that `set_num_threads` set, or None if it equals the default."""
    thread_count = get_runtime().thread_count.value
    return None if thread_count == get_default_thread_count() else thread_count


def set_thread_count_override(thread_count: int | None) -> None:
    """Apply a result of `get_thread_count_override`. None restores this process's default."""
    set_num_threads(thread_count or get_default_thread_count())


def count_concurrent_workers(max_workers: int) -> int:
    """Return the number of single-threaded workers that this process's CPUs can run, up to `max_workers`."""
    return min(get_default_thread_count(), max_workers)
