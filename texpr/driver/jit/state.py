"""The state that exists before a trace, and the guards for the parts of it that the trace depends on.

An object is *captured* once the trace can reach it from the function, its arguments or a module. Any other object is a
temporary, and needs no guard. Reading an item or attribute of a captured object gives a `Read`, which holds the guard
for the initial value. A read is *committed* when its value may affect the result, and only committed reads
become guards: so `count += 1` and `print(self.step)` have none. A value is *used* when it reaches code that is not
monitored, which may read all of its contents.
"""

import gc
import operator
import os
from collections.abc import Buffer, Callable, Hashable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import NamedTuple

import numpy as np

from texpr.driver.jit import guards
from texpr.driver.jit.guards import MISSING, MUTABLE_CONTAINERS, REFERENCE_TYPES, Guard
from texpr.driver.jit.keys import SCALAR_TYPES, has_type, is_builtin_class
from texpr.errors import Error

UNKNOWN = object()
"""A value that is not available to the recorder, such as a call's result. If it is captured, it has been used."""
_IMMUTABLE_WRAPPERS = (tuple, frozenset, MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)


@dataclass(eq=False, slots=True)
class Read:
    """A read of captured state.

    `initial_items` are the contents of a container that is read as a whole. `dependencies` are the reads that the
    trace's writes to the same location depend on.
    """

    guard: Guard | None
    initial_value: object = None
    initial_items: Sequence[object] = ()
    dependencies: list[Read] = field(default_factory=list)
    is_committed: bool = False


class Operand(NamedTuple):
    """A value, and the uncommitted reads that it depends on."""

    value: object = UNKNOWN
    reads: tuple[Read, ...] = ()


def is_array_like(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, (np.generic, bytes)):
        return issubclass(cls, np.void)  # A record is a view of its array.
    return hasattr(cls, "__dlpack__") or issubclass(cls, Buffer)


class CapturedState:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.objects: list[object] = []  # The captured objects are in capture order.
        self.has_attribute_getter = False  # If it is true, C code may read any attribute of any object.
        self._captured_ids: set[int] = set()
        self._used_ids: set[int] = set()
        self._mutated_ids: set[int] = set()
        self._captured_contents: set[Read] = set()
        self._reads: dict[Hashable, Read] = {}
        self._writes: dict[Hashable, Read] = {}
        self.capture_object(os.environ)  # `os.getenv` reads `os.environ` through a global of the standard library.

    def is_captured(self, value: object) -> bool:
        return id(value) in self._captured_ids

    def capture_object(self, value: object) -> None:
        if type(value) in SCALAR_TYPES or value is MISSING or id(value) in self._captured_ids:
            return
        self._captured_ids.add(id(value))
        self.objects.append(value)
        for cls in value.__mro__[1:] if has_type(value, type) else ():
            self.capture_object(cls)
        if not is_builtin_class(type(value)):
            self.capture_object(type(value))

    def commit_reads(self, reads: Iterable[Read]) -> None:
        stack = list(reads)
        while stack:
            read = stack.pop()
            stack += read.dependencies
            if not read.is_committed and read.guard is not None:
                self.guards.append(read.guard)
            read.dependencies, read.is_committed = [], True

    def consume_operands(self, *operands: Operand) -> None:
        """Record that `operands` reach code that is not monitored."""
        for operand in operands:
            self.commit_reads(operand.reads)
            self.use_value(operand.value)

    def record_read(self, location: Hashable, value: object, create_guard: Callable[[], Guard]) -> Operand:
        """Record a read of `value` from `location`, which belongs to a captured object."""
        if (read := self._reads.get(location)) is None:
            read = self._reads[location] = Read(create_guard(), value)
        if (write := self._writes.get(location)) is None:
            self.capture_object(value)
            return Operand(value, (read,))
        return Operand(value, (write, read) if value is read.initial_value else (write,))

    def record_write(self, location: Hashable, reads: Iterable[Read]) -> None:
        """Record a write to `location`, which has been observed, of a value that depends on `reads`."""
        self._writes[location] = Read(None, dependencies=list(reads))

    def read_item(self, container: object, key: object) -> Operand:
        """Read `container[key]` of a dict, list or tuple. The value is `MISSING` if there is no such item."""
        value = _get_item(container, key)
        if not self.is_captured(container):
            return Operand(value)
        if isinstance(container, tuple):
            self.capture_object(value)
            return Operand(value)
        if id(container) in self._mutated_ids:
            return Operand(value, self.read_contents(container).reads)
        if value is MISSING and isinstance(container, list):
            self.commit_reads(self.read_length(container).reads)
            return Operand(value)
        create_guard = partial(guards.create_item_guard, container, key, value)
        return self.record_read((id(container), "item", key), value, create_guard)

    def read_subscript(self, container: object, key: object) -> Operand:
        """Read `container[key]` of a dict, list or tuple, where `key` may be unknown."""
        if is_valid_key(container, key):
            return self.read_item(container, key)
        if self.is_captured(container) and not isinstance(container, tuple):
            return self.read_contents(container)
        self.use_value(container)
        return Operand()

    def read_contents(self, container: object) -> Operand:
        """Read an unknown item of a captured container."""
        read = self._observe_contents(container)
        if read not in self._captured_contents:
            self._captured_contents.add(read)
            for item in read.initial_items:
                self.capture_object(item)
                self.use_value(item)
        return Operand(UNKNOWN, (read,))

    def write_item(self, container: object, key: object, reads: tuple[Read, ...]) -> None:
        """Record `container[key] = value` for a captured dict or list, where `value` depends on `reads`."""
        self.read_item(container, key)
        self.record_write((id(container), "item", key), reads)
        self._observe_contents(container).dependencies += reads

    def read_length(self, container: Sized) -> Operand:
        if id(container) in self._mutated_ids or (id(container), "contents") in self._reads:
            return Operand(len(container), self.read_contents(container).reads)
        length = len(container)
        return self.record_read(
            (id(container), "length"), length, lambda: Guard("len({0}) == {1}", (container, length))
        )

    def record_mutation(self, container: object, reads: Iterable[Read]) -> None:
        """Record that a builtin method changes a captured container, in a way that depends on `reads`."""
        self._observe_contents(container).dependencies += reads
        self._mutated_ids.add(id(container))

    def record_clear(self, container: object) -> None:
        """Record that a captured container is emptied, so that its initial contents are no longer read."""
        self._reads[id(container), "contents"] = Read(None)
        self._mutated_ids.add(id(container))

    def use_value(self, root: object) -> None:
        """Guard the contents of `root` and of the containers in it, but not the attributes of Python objects."""
        stack = [root]
        while stack:
            value = stack.pop()
            if not self.is_captured(value):
                if issubclass(type(value), (tuple, MethodType, BuiltinMethodType)):
                    stack += gc.get_referents(value)
                elif issubclass(type(value), ModuleType):  # A locally imported module is not a temporary.
                    self.capture_object(value)
            elif id(value) not in self._used_ids:
                self._used_ids.add(id(value))
                items = self._use_contents(value)
                for item in items:
                    self.capture_object(item)
                stack += items
            elif (read := self._reads.get((id(value), "contents"))) is not None:
                self.commit_reads([read])  # This commits the dependencies of the writes since the first use.

    def _use_contents(self, value: object) -> list[object]:
        """Commit the read of the contents of `value`, and return the objects that it contains."""
        cls = type(value)
        if issubclass(cls, (*MUTABLE_CONTAINERS, *REFERENCE_TYPES)) or (
            has_type(value, np.ndarray) and value.dtype == object
        ):
            self.commit_reads([read := self._observe_contents(value)])
            return list(read.initial_items)
        if is_array_like(value):
            try:
                self.guards.append(guards.create_array_guard(value))
            except Error, TypeError, ValueError:  # The contents of `value` cannot be compared.
                self.guards.append(guards.NEVER_VALID)
            return []
        if issubclass(cls, (operator.attrgetter, operator.methodcaller)):
            self.has_attribute_getter = True
        if issubclass(cls, (type, ModuleType, FunctionType, CodeType, CellType, GeneratorType)):
            return []
        if issubclass(cls, _IMMUTABLE_WRAPPERS):
            return gc.get_referents(value)
        if not is_builtin_class(cls):
            return []
        referents = gc.get_referents(value)
        if str(cls.__module__).partition(".")[0] != "numpy":
            return referents
        for referent in referents:  # `np.frompyfunc` holds a function, but no ufunc has state to guard.
            self.capture_object(referent)
        return []

    def _observe_contents(self, container: object) -> Read:
        location = id(container), "contents"
        if location not in self._reads:
            items = guards.list_contents(container)
            self._reads[location] = Read(guards.create_contents_guard(container, items), initial_items=items)
        return self._reads[location]


def _get_item(container: object, key: object) -> object:
    if isinstance(container, dict):
        return dict.get(container, key, MISSING)
    if isinstance(container, MappingProxyType):
        return container.get(key, MISSING)
    assert isinstance(container, list | tuple) and isinstance(key, int)
    try:
        return container[key]
    except LookupError:
        return MISSING


def merge_reads(*operands: Operand) -> tuple[Read, ...]:
    return tuple(
        dict.fromkeys(
            read for operand in operands for read in operand.reads if not read.is_committed or read.dependencies
        )
    )


def is_valid_key(container: object, key: object) -> bool:
    """Return whether `read_item` can read `container[key]`."""
    cls = type(container)
    if issubclass(cls, dict):
        return _is_known_hashable(key)
    return issubclass(cls, (list, tuple)) and type(key) is int


def _is_known_hashable(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_known_hashable, key))
    return key is not UNKNOWN and (type(key) in SCALAR_TYPES or isinstance(key, Enum | type))
