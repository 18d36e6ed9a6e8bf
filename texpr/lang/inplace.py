"""The hooks through which `jit` observes in-place operators and views. Outside `jit` they have no effect."""

import functools
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, cast


class AliasTracker(Protocol):
    def record_view(self, view: object, base: object) -> None: ...

    def record_array(self, array: object) -> None: ...

    def apply_in_place(
        self, symbol: str, function: Callable[..., object], target: object, operand: object
    ) -> object: ...


active_tracker: ContextVar[AliasTracker | None] = ContextVar("active_tracker", default=None)


def mark_as_view[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function whose NumPy equivalent returns a view of its first argument."""
    base_parameter = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def create_view(*args: P.args, **keywords: P.kwargs) -> T:
        view = function(*args, **keywords)
        if tracker := active_tracker.get():
            tracker.record_view(view, args[0] if args else keywords[base_parameter])
        return view

    return create_view


def _create_operator[T](symbol: str, function: Callable[..., object]) -> Callable[[T, object], T]:
    def apply_operator(self: T, other: object) -> T:
        tracker = active_tracker.get()
        # Inside texpr, `a += b` always means `a = a + b`.
        if tracker is None or sys._getframe(1).f_globals.get("__name__", "").startswith("texpr."):
            return NotImplemented  # type: ignore[no-any-return]  # mypy allows NotImplemented only in a method
        return cast(T, tracker.apply_in_place(symbol, function, self, other))

    return apply_operator


class InPlaceOperators:
    """Python's augmented assignments. `NotImplemented` makes Python use the binary operator and rebind the name."""

    __iadd__ = _create_operator("+", operator.add)
    __isub__ = _create_operator("-", operator.sub)
    __imul__ = _create_operator("*", operator.mul)
    __itruediv__ = _create_operator("/", operator.truediv)
    __ifloordiv__ = _create_operator("//", operator.floordiv)
    __imod__ = _create_operator("%", operator.mod)
    __ipow__ = _create_operator("**", operator.pow)
    __imatmul__ = _create_operator("@", operator.matmul)
    __iand__ = _create_operator("&", operator.and_)
    __ior__ = _create_operator("|", operator.or_)
    __ixor__ = _create_operator("^", operator.xor)
    __ilshift__ = _create_operator("<<", operator.lshift)
    __irshift__ = _create_operator(">>", operator.rshift)
