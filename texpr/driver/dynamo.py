"""Prevents `torch.compile` from tracing texpr's code. PyTorch is used only if the caller has imported it.

TorchDynamo compiles every Python frame below a compiled function, and replaces its NumPy calls by PyTorch's.
"""

import functools
import sys
from collections.abc import Callable, Mapping

DYNAMO_MODULE = "torch._dynamo"


def is_dynamo_active() -> bool:
    """Return whether Dynamo is tracing the caller, or would trace the next frame. `DYNAMO_MODULE` must be imported."""
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback())


def call_without_dynamo[T](function: Callable[..., T], args: tuple[object, ...], keywords: Mapping[str, object]) -> T:
    """Call `function` as ordinary Python. In a compiled function, this is a graph break."""
    result: T = sys.modules["torch"].compiler.disable(_call_function)(function, args, keywords)
    return result


def _call_function[T](function: Callable[..., T], args: tuple[object, ...], keywords: Mapping[str, object]) -> T:
    return function(*args, **keywords)


def exclude_from_dynamo[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call_function(*args: P.args, **keywords: P.kwargs) -> T:
        if DYNAMO_MODULE in sys.modules and is_dynamo_active():
            return call_without_dynamo(function, args, keywords)
        return function(*args, **keywords)

    return call_function
