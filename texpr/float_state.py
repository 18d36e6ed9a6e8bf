"""Isolates Python code from the thread's rounding mode and flush-to-zero setting, which any library can change."""

import ctypes
import functools
from collections.abc import Callable

_libm = ctypes.PyDLL(None)  # The Python interpreter is linked against libm.
_FE_DFL_ENV = ctypes.c_void_p(-1)
_FloatEnvironment = ctypes.c_int64 * 8
"""A buffer type that is at least as large as `fenv_t`."""


def use_default_float_state[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to round to nearest and keep subnormals, in Python, NumPy and LLVM's constant folding."""

    @functools.wraps(function)
    def call_function(*args: P.args, **keywords: P.kwargs) -> R:
        saved_state = _FloatEnvironment()
        _libm.fegetenv(saved_state)
        try:
            _libm.fesetenv(_FE_DFL_ENV)
            return function(*args, **keywords)
        finally:
            _libm.fesetenv(saved_state)

    return call_function
