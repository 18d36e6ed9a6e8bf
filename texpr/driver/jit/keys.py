"""Hashable keys that distinguish values by type and exact value, where `==` equates 2, 2.0 and True."""

import struct
from collections.abc import Hashable, Iterable
from enum import Enum
from types import BuiltinMethodType, MethodType
from typing import TypeGuard

import numpy as np

from texpr.driver.jit.origins import Origin, classify_class
from texpr.lang.scalar import OperatorMixin

EXACT_TYPES: frozenset[type] = frozenset({int, bool, str, bytes, type(None), type(Ellipsis)})
"""Two values of one of these types are interchangeable if they are equal."""
SCALAR_TYPES = EXACT_TYPES | {float, complex}
_IMMUTABLE_TYPE_FLAG = 1 << 8  # CPython names this flag `Py_TPFLAGS_IMMUTABLETYPE`.

pack_float = struct.Struct("d").pack
"""Returns the bits of a float, which distinguish -0.0 from 0.0 and make NaN equal to itself."""


class _IdentityKey:
    """Compares by identity, and keeps the object alive so that its `id` is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _IdentityKey and other.value is self.value


def has_type[T](value: object, cls: type[T]) -> TypeGuard[T]:
    """Return `isinstance(value, cls)`, without reading `value.__class__`, which could run user code."""
    return issubclass(type(value), cls)


def is_builtin_class(cls: type) -> bool:
    """Return whether `cls` is defined in C, so that its attributes cannot be assigned."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def compute_value_key(value: object, ancestor_ids: tuple[int, ...] = ()) -> Hashable:
    """Return a key for `value`: its contents if its class hashes by value, and otherwise its identity.

    `ancestor_ids` holds the ids of the objects that contain `value`, to detect a reference cycle.
    """
    cls = type(value)
    if cls in EXACT_TYPES:
        return cls, value
    if cls is float:
        return cls, pack_float(value)
    if cls.__eq__ is object.__eq__ and cls.__hash__ is object.__hash__:
        return cls, value
    is_keyed_by_identity = cls.__hash__ is None or cls.__eq__ is object.__eq__ or issubclass(cls, Enum | OperatorMixin)
    if is_keyed_by_identity:
        return _IdentityKey(value)
    if id(value) in ancestor_ids:
        return ancestor_ids.index(id(value))
    if issubclass(type(value), np.generic) and isinstance(value, np.generic):
        return _combine_keys(cls, value.dtype, value.tobytes())
    if issubclass(cls, np.dtype | BuiltinMethodType) or (
        not is_builtin_class(cls) and classify_class(cls) is Origin.OPAQUE
    ):
        return cls, value
    ancestor_ids += (id(value),)
    base_class = next(base_class for base_class in cls.__mro__ if is_builtin_class(base_class))
    attributes = [] if base_class is cls else _list_attributes(value)
    attribute_keys = tuple((name, compute_value_key(item, ancestor_ids)) for name, item in attributes)
    return _combine_keys(cls, _compute_builtin_key(value, base_class, ancestor_ids), attribute_keys)


def _combine_keys(*keys: object) -> Hashable:
    """Return `keys` as a tuple. mypy does not accept a tuple literal that contains a class as `Hashable`."""
    return keys


def _compute_builtin_key(value: object, base_class: type[object], ancestor_ids: tuple[int, ...]) -> Hashable:
    """Return a key for the part of `value` that its builtin class `base_class` stores."""
    if base_class is object:
        return None
    items: Iterable[object]
    if issubclass(base_class, tuple) and has_type(value, tuple):
        items = tuple.__iter__(value)
    elif issubclass(base_class, frozenset) and has_type(value, frozenset):
        items = frozenset.__iter__(value)  # A set's iteration order can affect the trace.
    elif type(value) is slice:
        items = value.start, value.stop, value.step
    elif type(value) is MethodType:
        items = value.__func__, _IdentityKey(value.__self__)
    elif base_class.__hash__ in (None, object.__hash__):
        return _IdentityKey(value)
    else:
        return value, base_class.__repr__(value)  # The repr distinguishes Decimal("1.0") from Decimal("1.00").
    return tuple(item if type(item) is _IdentityKey else compute_value_key(item, ancestor_ids) for item in items)


def _list_attributes(value: object) -> list[tuple[str, object]]:
    """Return the names and values in the `__dict__` and `__slots__` of `value`."""
    try:
        state = object.__getstate__(value)
    except TypeError:
        return list(getattr(value, "__dict__", {}).items())
    namespaces = state if type(state) is tuple else [state]
    return [item for namespace in namespaces if isinstance(namespace, dict) for item in namespace.items()]
