"""Makes `os.fork` wait until no other thread holds a lock that the child would need.

A child has only the forking thread, so a lock that another thread held would never be released.
"""

import _imp
import os
import sys
import threading
import time
import traceback
from contextlib import AbstractContextManager, ExitStack
from types import FrameType

_IMPORT_TIMEOUT_SECONDS = 30
"""The timeout for other threads' imports, since an import can itself be blocked on the forking thread."""
_RETRY_INTERVAL_SECONDS = 0.002
_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_locks: list[AbstractContextManager[object]] = []
_forking_thread = threading.local()


def hold_during_fork[L: AbstractContextManager[object]](lock: L) -> L:
    """Register and return `lock`, which must be reentrant. Locks are acquired in the order of registration."""
    _locks.append(lock)
    return lock


def _is_importing_for_texpr(innermost_frame: FrameType) -> bool:
    """Return whether the stack of `innermost_frame` has an import started by texpr, which holds a module lock."""
    is_importing = False
    for frame, _ in traceback.walk_stack(innermost_frame):
        is_importing = is_importing or frame.f_code.co_filename.startswith("<frozen importlib")
        if is_importing and frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
            return True
    return False


def _is_other_thread_importing() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_importing_for_texpr, frames.values()))


def _acquire_locks() -> None:
    deadline = time.monotonic() + _IMPORT_TIMEOUT_SECONDS
    while True:
        with ExitStack() as lock_stack:
            for lock in _locks:
                lock_stack.enter_context(lock)
            _imp.acquire_lock()  # No import can start until the global import lock is released.
            lock_stack.callback(_imp.release_lock)
            if not _is_other_thread_importing() or time.monotonic() > deadline:
                _forking_thread.lock_stack = lock_stack.pop_all()
                return
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _release_locks() -> None:
    vars(_forking_thread).pop("lock_stack", ExitStack()).close()


os.register_at_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)
