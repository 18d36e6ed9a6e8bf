"""Guards: conditions under which a kernel is still valid, and their compilation into one function."""

import contextvars
import weakref
from collections import OrderedDict, deque
from collections.abc import Buffer, Callable, Iterable, Sequence
from operator import is_
from types import MappingProxyType, MethodType
from typing import NamedTuple

import numpy as np

from texpr.driver.jit.keys import SCALAR_TYPES, compute_value_key, has_type
from texpr.driver.signature import Array, convert_to_array

MISSING = object()
"""The value of an item or attribute that does not exist."""
MUTABLE_CONTAINERS: tuple[type[Iterable[object]], ...] = (OrderedDict, dict, list, set, deque, MappingProxyType)
REFERENCE_TYPES = (weakref.ref, contextvars.ContextVar)
_VALUE_TYPES: tuple[type, ...] = (*SCALAR_TYPES, np.number, np.bool_, np.dtype, range, slice)


class Guard(NamedTuple):
    """A Python expression over this module's names, in which `{0}`, `{1}`, ... denote `operands`."""

    template: str
    operands: tuple[object, ...] = ()


NEVER_VALID = Guard("False")


def create_value_guard(expression: str, operands: tuple[object, ...], expected: object) -> Guard:
    """Return the guard that `expression`, a template over `operands`, evaluates to `expected`."""
    replacement_field = f"{{{len(operands)}}}"
    template = f"{expression} is {replacement_field}"
    if issubclass(type(expected), (*_VALUE_TYPES, tuple, MethodType)):
        template += f" or is_same_value({expression}, {replacement_field})"
    return Guard(template, (*operands, expected))


def create_item_guard(container: object, key: object, expected: object) -> Guard:
    if isinstance(container, dict) and type(container) is not dict:  # The guard must not call `__missing__`.
        return create_value_guard("dict.get({0}, {1}, MISSING)", (container, key), expected)
    if expected is MISSING:
        return Guard("{1} not in {0}", (container, key))
    return create_value_guard("{0}[{1}]", (container, key), expected)


def create_attribute_guard(owner: object, name: str, expected: object) -> Guard:
    if expected is MISSING or not name.isidentifier():
        return create_value_guard("get_attribute({0}, {1})", (owner, name), expected)
    return create_value_guard(f"{{0}}.{name}", (owner,), expected)


def create_contents_guard(container: object, expected: Sequence[object]) -> Guard:
    return Guard("has_same_items(list_contents({0}), {1})", (container, expected))


def create_array_guard(value: object) -> Guard:
    """Return the guard that an array, a DLPack tensor or a buffer has its current shape, dtype and bytes."""
    array = view_as_array(value)
    snapshot = bytearray(array.tobytes())
    expression = "{0}" if array is value else "view_as_array({0})"
    return Guard(f"has_same_data({expression}, {{1}}, {{2}}, {{3}})", (value, array.shape, array.dtype, snapshot))


def create_signature_guards(arrays: Sequence[Array]) -> list[Guard]:
    """Return the guards that a call has as many NumPy arrays as `arrays`, with the same shapes and dtypes."""
    template = "type(array := arrays[{0}]) is {1} and array.shape == {2} and array.dtype is {3}"
    guards = [Guard(template, (index, np.ndarray, array.shape, array.dtype)) for index, array in enumerate(arrays)]
    return [Guard("len(arrays) == {0}", (len(arrays),)), *guards]


def count_snapshot_bytes(guards: Iterable[Guard]) -> int:
    return sum(len(operand) for guard in guards for operand in guard.operands if type(operand) is bytearray)


def get_attribute(owner: object, name: str) -> object:
    """Return an attribute that a builtin descriptor stores, or `MISSING`. `__getattr__` is not called."""
    try:
        return type(owner).__getattribute__(owner, name)
    except AttributeError, ValueError:  # An empty cell raises ValueError.
        return MISSING


def is_same_value(actual: object, expected: object) -> bool:
    """Compare immutable values by type and exact value, and all other objects by identity."""
    cls = type(actual)
    if actual is expected or cls is not type(expected):
        return actual is expected
    if has_type(actual, tuple) and has_type(expected, tuple):
        return not cls.__dictoffset__ and has_same_items(actual, expected)
    if cls is MethodType:
        return bool(actual == expected)
    return issubclass(cls, _VALUE_TYPES) and compute_value_key(actual) == compute_value_key(expected)


def has_same_items(actual: Sequence[object], expected: Sequence[object]) -> bool:
    return len(actual) == len(expected) and (
        all(map(is_, actual, expected)) or all(map(is_same_value, actual, expected))
    )


def list_contents(container: object) -> list[object]:
    """Return the contents of `container`: an object array, or one of `MUTABLE_CONTAINERS` or `REFERENCE_TYPES`."""
    if type(container) is list:
        return container.copy()
    if type(container) is dict or type(container) is MappingProxyType:
        return [*container, *container.values()]
    if has_type(container, np.ndarray):
        return [container.shape, *container.flat]
    if type(container) is contextvars.ContextVar:
        return [container.get(MISSING)]
    if has_type(container, weakref.ref):
        return [weakref.ref.__call__(container)]
    dictionary_values = dict.values(container) if has_type(container, dict) else ()
    for base_class in MUTABLE_CONTAINERS:
        if has_type(container, base_class):
            return [*base_class.__iter__(container), *dictionary_values]
    raise TypeError(f"container must be a builtin container or reference, got a {type(container).__name__}")


def view_as_array(value: object) -> Array:
    if isinstance(value, (np.ndarray, np.void)):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        if getattr(value, "requires_grad", False) and hasattr(value, "detach"):
            value = value.detach()
        return convert_to_array(value, "a captured tensor")
    if not isinstance(value, Buffer):
        raise TypeError(f"value must be an array, a DLPack tensor or a buffer, got a {type(value).__name__}")
    return np.asarray(memoryview(value))


def has_same_data(array: Array, shape: tuple[int, ...], dtype: np.dtype, snapshot: bytearray) -> bool:
    if array.shape != shape or (array.dtype is not dtype and array.dtype != dtype):
        return False
    # A bytearray compares itself with a contiguous buffer by memcmp, without a copy.
    is_equal = snapshot.__eq__(array)
    return snapshot == array.tobytes() if is_equal is NotImplemented else is_equal


def compile_guards(guards: Iterable[Guard]) -> Callable[[Sequence[object]], bool]:
    """Return a function of a call's `arrays` that evaluates all of `guards` as straight-line code."""
    namespace = dict(globals())
    lines = ["def check_guards(arrays):", "    try:"]
    for guard in guards:
        names = [f"operand_{id(operand)}" for operand in guard.operands]
        namespace.update(zip(names, guard.operands))
        lines.append(f"        if not ({guard.template.format(*names)}): return False")
    # An exception means that an item or attribute was deleted.
    lines += ["        return True", "    except Exception:", "        return False"]
    exec(compile("\n".join(lines), "<jit guards>", "exec"), namespace)
    check_guards: Callable[[Sequence[object]], bool] = namespace.pop("check_guards")
    return check_guards
