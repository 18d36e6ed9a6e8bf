"""Records which state of its arguments a call reads, depending on the kind of function called."""

import importlib
import operator
import sys
import warnings
from collections import deque
from collections.abc import Sequence
from types import BuiltinMethodType, FunctionType, MethodDescriptorType, MethodType
from typing import NamedTuple

from texpr.driver.jit.attributes import AttributeRecorder
from texpr.driver.jit.guards import MISSING, NEVER_VALID
from texpr.driver.jit.keys import is_builtin_class
from texpr.driver.jit.origins import Origin, classify_namespace
from texpr.driver.jit.state import UNKNOWN, CapturedState, Operand, Read, merge_reads

_MUTATING_METHODS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "discard", "remove", "clear", "sort", "reverse"}
)
"""The methods of builtin containers that return None, so their result does not depend on the contents."""
_IDENTITY_FUNCTIONS = frozenset({"isinstance", "issubclass", "id", "callable", "type", "super", "eval", "exec"})
"""The builtins that read neither the contents nor the attributes of an argument, except in monitored code."""
_ATTRIBUTE_READERS = (getattr, hasattr, vars, operator.attrgetter, operator.methodcaller)
_PROTOCOL_FUNCTIONS = frozenset({"len", "iter", "next", "hash", "abs", "sum", "min", "max", "sorted", "__setattr__"})
"""The builtins that read a Python object only through its special methods, which are monitored."""


class TracedCall(NamedTuple):
    """A call in monitored code.

    `callee` is the called expression. If `function` is an unbound method, `first_argument` is its receiver, which
    `arguments` excludes.
    """

    function: object
    first_argument: object
    callee: Operand
    arguments: Sequence[Operand]
    is_result_discarded: bool


class CallRecorder:
    def __init__(self, state: CapturedState, attributes: AttributeRecorder) -> None:
        self._state, self._attributes = state, attributes

    def record_call(self, call: TracedCall) -> Operand:
        """Record what `call` reads, other than in monitored code, and return its result."""
        function = _resolve_function(call.function)
        if (function is importlib.import_module or function is __import__) and type(call.first_argument) is str:
            self._record_import(call.first_argument)
        origin = classify_namespace(function.__globals__) if type(function) is FunctionType else None
        if function is print or function is warnings.warn or (origin is Origin.IGNORED and call.is_result_discarded):
            return Operand()
        if origin in (Origin.USER, Origin.LIBRARY):
            self._state.commit_reads(merge_reads(call.callee, *call.arguments))
            if type(call.callee.value) is not MethodType or self._state.is_captured(call.callee.value):
                self._state.use_value(call.callee.value)
            return Operand()
        result = self._record_builtin_function(call) or self._record_container_method(call)
        if result is None:
            self._record_unmonitored_call(call, is_builtin=origin is None)
        return result or Operand()

    def consume_iterator(self, value: object) -> None:
        """Disable reuse of the kernel if `value` is a captured iterator, which yields other values in the next call."""
        if self._state.is_captured(value) and is_builtin_class(type(value)) and hasattr(type(value), "__next__"):
            self._state.guards.append(NEVER_VALID)

    def _record_import(self, name: str) -> None:
        """Record the modules that an import of `name` may return. `__import__` returns the top-level package."""
        self._attributes.imported_module_names |= {name, name.partition(".")[0]}
        if name.startswith("."):
            suffix = "." + name.lstrip(".")
            self._attributes.imported_module_names.update(
                module_name for module_name in list(sys.modules) if module_name.endswith(suffix)
            )

    def _record_builtin_function(self, call: TracedCall) -> Operand | None:
        function = call.function
        if not (type(function) is BuiltinMethodType or type(function) is type) or function.__module__ != "builtins":
            return None
        name, arguments = function.__name__, call.arguments
        if name in _IDENTITY_FUNCTIONS:
            return Operand(UNKNOWN, merge_reads(call.callee, *arguments))
        if name == "next" and call.is_result_discarded:  # The iterator only counts traces.
            return Operand()
        target, reads = call.first_argument, merge_reads(call.callee, *arguments)
        if name == "len" and (type(target) is list or type(target) is dict) and self._state.is_captured(target):
            length = self._state.read_length(target)
            return Operand(length.value, reads + length.reads)
        attribute_name = arguments[1].value if len(arguments) > 1 else None
        if name in ("getattr", "hasattr", "setattr") and type(attribute_name) is str:
            for argument in arguments[2:]:
                self._state.use_value(argument.value)
            if name == "setattr":
                self._attributes.write_attribute(target, attribute_name, reads)
                return Operand()
            attribute = self._attributes.read_attribute(target, attribute_name)
            return Operand(attribute.value if name == "getattr" else UNKNOWN, reads + attribute.reads)
        return None

    def _record_container_method(self, call: TracedCall) -> Operand | None:
        arguments, receiver = call.arguments, _get_builtin_receiver(call)
        if not self._state.is_captured(receiver) or not issubclass(type(receiver), (list, dict, set, deque)):
            return None
        reads: tuple[Read, ...] = merge_reads(call.callee, *arguments)
        for argument in arguments:
            self._state.use_value(argument.value)
        method_name = getattr(call.function, "__name__", None)
        if method_name == "get" and arguments:
            item = self._state.read_subscript(receiver, arguments[0].value)
            return Operand(UNKNOWN if item.value is MISSING else item.value, reads + item.reads)
        if method_name == "clear":
            self._state.record_clear(receiver)
        elif method_name in _MUTATING_METHODS or call.is_result_discarded:
            self._state.record_mutation(receiver, reads)
        else:
            return None
        return Operand()

    def _record_unmonitored_call(self, call: TracedCall, is_builtin: bool) -> None:
        function, receiver = call.function, _get_builtin_receiver(call)
        self._state.consume_operands(call.callee, *call.arguments)
        values = [call.first_argument, *(argument.value for argument in call.arguments)]
        for value in () if call.is_result_discarded else (receiver, *values):
            self.consume_iterator(value)
        # An attribute reader may be a callback, as in `map(vars, objects)`.
        callbacks = [*values, function] if isinstance(function, type) else values
        if any(callback is reader for callback in callbacks for reader in _ATTRIBUTE_READERS):
            self._state.has_attribute_getter = True
        reads_attributes = (
            is_builtin
            and not isinstance(function, type)
            and not issubclass(type(receiver), (list, dict, set, deque))
            and getattr(function, "__name__", None) not in _PROTOCOL_FUNCTIONS
        )
        for value in values:
            (self._attributes.expose_attributes if reads_attributes else self._state.use_value)(value)


def _resolve_function(function: object) -> object:
    """Return the Python function that a call of a bound method or a callable object runs, or else `function`."""
    if type(function) is MethodType:
        return function.__func__
    return method if type(method := type(function).__call__) is FunctionType else function


def _get_builtin_receiver(call: TracedCall) -> object:
    if type(call.function) is BuiltinMethodType:
        return call.function.__self__
    return call.first_argument if type(call.function) is MethodDescriptorType else None
