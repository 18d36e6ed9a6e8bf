"""Runs the compiler independently of the calling thread's floating-point state and stack size."""

import contextvars
import ctypes
import functools
import threading
from collections.abc import Callable

from texpr.codegen.host.system import MIN_FREE_STACK_BYTES, STACK_BYTES, THREAD_ATTRIBUTES_WORDS
from texpr.errors import AllocationError
from texpr.float_state import use_default_float_state

_libc = ctypes.CDLL(None)
_libc.pthread_self.restype = ctypes.c_void_p
_ThreadAttributes = ctypes.c_int64 * THREAD_ATTRIBUTES_WORDS
_ThreadFunction = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_thread_state = threading.local()


def use_compiler_environment[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run in the default floating-point state, with enough stack for LLVM and isl."""
    isolated_function = use_default_float_state(function)

    @functools.wraps(function)
    def call_function(*args: P.args, **keywords: P.kwargs) -> R:
        if _get_stack_bytes() >= MIN_FREE_STACK_BYTES:
            return isolated_function(*args, **keywords)
        return _call_function_on_large_stack(functools.partial(isolated_function, *args, **keywords))

    return call_function


def _get_stack_bytes() -> int:
    """Return the calling thread's stack size. It is cached, since libc parses /proc/self/maps for the main thread."""
    if not hasattr(_thread_state, "stack_bytes"):
        attributes, stack_size = _ThreadAttributes(), ctypes.c_size_t(STACK_BYTES)
        if _libc.pthread_getattr_np(ctypes.c_void_p(_libc.pthread_self()), attributes) == 0:
            _libc.pthread_attr_getstacksize(attributes, ctypes.byref(stack_size))
            _libc.pthread_attr_destroy(attributes)
        _thread_state.stack_bytes = stack_size.value
    return int(_thread_state.stack_bytes)


def _call_function_on_large_stack[R](function: Callable[[], R]) -> R:
    """Call `function` on a new pthread with a large stack. `threading` has only a process-wide stack size."""
    context, results, errors = contextvars.copy_context(), list[R](), list[BaseException]()

    def run_function(_: object) -> None:
        try:
            results.append(context.run(function))
        except BaseException as error:
            errors.append(error)

    attributes, thread, callback = _ThreadAttributes(), ctypes.c_void_p(), _ThreadFunction(run_function)
    error_number = 0
    _libc.pthread_attr_init(attributes)
    _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
    try:
        error_number = _libc.pthread_create(ctypes.byref(thread), attributes, callback, None)
    finally:  # `callback` must outlive the thread, even after a KeyboardInterrupt.
        if thread and not error_number:
            _libc.pthread_join(thread, None)
        _libc.pthread_attr_destroy(attributes)
    if error_number:
        raise AllocationError(f"cannot start a compiler thread with a stack of {STACK_BYTES:,} bytes")
    if errors:
        raise errors.pop()
    return results[0]
