"""A shadow stack for one frame, which provides the operands of each instruction before it runs.

`sys.monitoring` reports an instruction but not its operands. The shadow stack holds only the top of the value stack.
An instruction that has no handler consumes the entire shadow stack, which is conservative for any bytecode version.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.util import resolve_name
from types import FrameType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import ClassVar

import numpy as np

from texpr.driver.jit.attributes import AttributeRecorder
from texpr.driver.jit.calls import CallRecorder, TracedCall
from texpr.driver.jit.functions import FunctionRecorder
from texpr.driver.jit.guards import MISSING
from texpr.driver.jit.state import UNKNOWN, CapturedState, Operand, is_valid_key, merge_reads

_RESULT_COUNTS = {
    **dict.fromkeys(["NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME", "JUMP_FORWARD"], 0),
    **dict.fromkeys(["COMPARE_OP", "TO_BOOL", "UNARY_NEGATIVE", "UNARY_NOT", "UNARY_INVERT", "BINARY_SLICE"], 1),
    **dict.fromkeys(["BUILD_LIST", "BUILD_MAP", "BUILD_SET", "CONVERT_VALUE", "FORMAT_WITH_SPEC"], 1),
    **dict.fromkeys(["PUSH_NULL", "LOAD_COMMON_CONSTANT", "MAKE_FUNCTION"], 1),
}
"""The number of results of each instruction that only uses its operands."""
_CONTAINER_TYPES = (dict, list, tuple)
_BUILTIN_METHOD_TYPES = (MethodDescriptorType, WrapperDescriptorType)


class Recorders:
    """The recorders that the frames of one trace share."""

    def __init__(self) -> None:
        self.state = CapturedState()
        self.attributes = AttributeRecorder(self.state)
        self.functions = FunctionRecorder(self.state, self.attributes)
        self.calls = CallRecorder(self.state, self.attributes)


class ShadowFrame:
    """The shadow stack of one frame. It has no reference to the frame, whose local variables must be freed as usual."""

    def __init__(self, recorders: Recorders, records_globals: bool) -> None:
        self._state, self._attributes = recorders.state, recorders.attributes
        self._functions, self._calls = recorders.functions, recorders.calls
        self.records_globals = records_globals
        self.called_function: object = None  # It is None unless a call is in progress.
        self._stack: list[Operand] = []
        self._call_operands: list[Operand] = []
        self._imported_module_name = ""

    def execute_instruction(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self.called_function = None
        if handler := self._HANDLERS.get(instruction.opname):
            handler(self, frame, instruction)
        elif (result_count := _RESULT_COUNTS.get(instruction.opname)) is not None:
            operands = self._pop_operands(result_count - dis.stack_effect(instruction.opcode, instruction.arg))
            self._stack += [self._combine_operands(operands)] * result_count
        else:
            self.flush_stack()

    def flush_stack(self) -> None:
        for operand in self._stack:
            self._state.consume_operands(operand)
        self._stack.clear()

    def start_call(
        self, frame: FrameType, function: object, first_argument: object, is_result_discarded: bool
    ) -> list[object]:
        """Record the call that the current instruction makes, and return the known values of its arguments."""
        operands, self._call_operands = self._call_operands, []
        callee, implicit_argument, *arguments = operands or [Operand(), Operand()]
        # Python passes `implicit_argument` to a decorator or a generator expression.
        self._state.consume_operands(implicit_argument)
        result = self._calls.record_call(TracedCall(function, first_argument, callee, arguments, is_result_discarded))
        if operands:
            self._stack.append(Operand(frame.f_globals) if function is globals else result)
        else:  # After `f(*args)` or `super().name`, the shadow stack is empty.
            self._state.consume_operands(result)
        self.called_function = function
        return [argument.value for argument in arguments]

    def _pop_operand(self) -> Operand:
        return self._stack.pop() if self._stack else Operand()

    def _pop_operands(self, operand_count: int) -> list[Operand]:
        return [self._pop_operand() for _ in range(operand_count)][::-1]

    def _push_operand(self, operand: Operand, *dependencies: Operand) -> None:
        value = UNKNOWN if operand.value is MISSING else operand.value
        self._stack.append(
            Operand(value, merge_reads(operand, *dependencies)) if dependencies else Operand(value, operand.reads)
        )

    def _combine_operands(self, operands: list[Operand], value: object = UNKNOWN) -> Operand:
        for operand in operands:
            self._state.use_value(operand.value)
        return Operand(value, merge_reads(*operands))

    def _load_constant(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self._stack.append(Operand(instruction.argval))

    def _load_locals(self, frame: FrameType, instruction: dis.Instruction) -> None:
        for name in instruction.argval if type(instruction.argval) is tuple else [instruction.argval]:
            self._load_local(frame, name)

    def _load_local(self, frame: FrameType, name: str) -> None:
        is_cell = name in frame.f_code.co_cellvars or name in frame.f_code.co_freevars
        self._stack.append(Operand(UNKNOWN if is_cell else frame.f_locals.get(name, UNKNOWN)))

    def _store_locals(self, frame: FrameType, instruction: dis.Instruction) -> None:
        """Commit the reads of the stored operands. A later load gets the value from the frame."""
        operand_count = -dis.stack_effect(instruction.opcode, instruction.arg)
        self._state.commit_reads(merge_reads(*self._pop_operands(operand_count)))

    def _store_and_load_locals(self, frame: FrameType, instruction: dis.Instruction) -> None:
        stored_name, loaded_name = instruction.argval
        self._state.commit_reads((stored_operand := self._pop_operand()).reads)
        if stored_name == loaded_name:
            self._stack.append(Operand(stored_operand.value))
        else:
            self._load_local(frame, loaded_name)

    def _load_cell(self, frame: FrameType, instruction: dis.Instruction) -> None:
        value = frame.f_locals.get(name := instruction.argval, MISSING)
        self._push_operand(
            Operand(value, self._functions.read_cell(name, value) if name in frame.f_code.co_freevars else ())
        )

    def _store_cell(self, frame: FrameType, instruction: dis.Instruction) -> None:
        name, reads = instruction.argval, self._pop_operand().reads
        if name in frame.f_code.co_freevars:
            self._functions.write_cell(frame.f_code, name, frame.f_locals.get(name, MISSING), reads)
        else:
            self._state.commit_reads(reads)

    def _load_global(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self._push_operand(self._read_global(frame, instruction.argval))
        self._stack += [Operand()] * (dis.stack_effect(instruction.opcode, instruction.arg) - 1)

    def _read_global(self, frame: FrameType, name: str) -> Operand:
        if not self.records_globals:
            return Operand(frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN)))
        self._state.capture_object(frame.f_globals)
        item = self._state.read_item(frame.f_globals, name)
        if item.value is not MISSING:
            return item
        if callable(builtin_value := frame.f_builtins.get(name, MISSING)):
            return Operand(builtin_value, item.reads)
        self._state.capture_object(frame.f_builtins)
        builtin_item = self._state.read_item(frame.f_builtins, name)
        return Operand(builtin_item.value, item.reads + builtin_item.reads)

    def _load_name(self, frame: FrameType, instruction: dis.Instruction) -> None:
        """Record the load of a name in a class body, or in code that `eval` runs."""
        self.flush_stack()
        self._state.consume_operands(self._read_global(frame, instruction.argval))
        self._state.use_value(frame.f_locals.get(instruction.argval))
        self._functions.use_cells(instruction.argval)

    def _store_global(self, frame: FrameType, instruction: dis.Instruction) -> None:
        reads = self._pop_operand().reads
        if self.records_globals:
            self._state.capture_object(frame.f_globals)
            self._state.write_item(frame.f_globals, instruction.argval, reads)
        else:
            self._state.commit_reads(reads)

    def _load_attribute(self, frame: FrameType, instruction: dis.Instruction) -> None:
        owner = self._pop_operand()
        if self.records_globals or not isinstance(owner.value, ModuleType):
            self._push_operand(self._attributes.read_attribute(owner.value, instruction.argval), owner)
        else:
            self._push_operand(Operand(), owner)
        self._stack += [Operand()] * dis.stack_effect(instruction.opcode, instruction.arg)

    def _load_super_attribute(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self.flush_stack()
        self._attributes.read_super_attribute(instruction.argval)

    def _store_attribute(self, frame: FrameType, instruction: dis.Instruction) -> None:
        value, owner = self._pop_operands(2)
        self._state.use_value(value.value)
        self._attributes.write_attribute(owner.value, instruction.argval, merge_reads(value, owner))

    def _apply_binary_operator(self, frame: FrameType, instruction: dis.Instruction) -> None:
        lhs, rhs = operands = self._pop_operands(2)
        symbol = instruction.argrepr
        if symbol == "[]":
            self._push_operand(self._read_subscript(lhs.value, rhs.value), lhs, rhs)
        elif symbol in ("+=", "|=") and type(lhs.value) in (list, set) and self._state.is_captured(lhs.value):
            self._state.use_value(rhs.value)
            self._state.record_mutation(lhs.value, merge_reads(lhs, rhs))
            self._stack.append(lhs)
        elif symbol in ("+", "-") and type(lhs.value) is int and type(rhs.value) is int:
            # Integer arithmetic is evaluated, since its result may be an index.
            self._stack.append(
                self._combine_operands(operands, lhs.value + (rhs.value if symbol == "+" else -rhs.value))
            )
        else:
            self._stack.append(self._combine_operands(operands))

    def _read_subscript(self, container: object, key: object) -> Operand:
        self._state.use_value(key)
        if _has_builtin_method(container, "__getitem__"):
            if isinstance(container, defaultdict):
                self._state.consume_operands(self._attributes.read_attribute(container, "default_factory"))
            return self._state.read_subscript(container, key)
        indices = key if type(key) is tuple else (key,)
        if type(container) is np.ndarray and self._state.is_captured(container) and all(map(_is_basic_index, indices)):
            return self._read_array_view(container, indices)
        self._state.use_value(container)
        return Operand()

    def _read_array_view(self, array: np.ndarray, indices: tuple[int | slice, ...]) -> Operand:
        """Guard only the elements that `indices` select, since `array` may be much larger."""
        try:
            view = array[(*indices, ...)]
        except IndexError, ValueError:
            view = array
        self._state.capture_object(view)
        self._state.use_value(view)
        return Operand(UNKNOWN, self._attributes.read_attribute(array, "shape").reads)

    def _store_subscript(self, frame: FrameType, instruction: dis.Instruction) -> None:
        value, container, key = operands = self._pop_operands(3)
        self._state.use_value(value.value)
        self._state.use_value(key.value)
        if not self._state.is_captured(container.value) or not _has_builtin_method(container.value, "__setitem__"):
            self._state.consume_operands(*operands)
        elif is_valid_key(container.value, key.value) and not (type(key.value) is int and key.value < 0):
            self._state.write_item(container.value, key.value, merge_reads(*operands))
        else:
            self._state.record_mutation(container.value, merge_reads(*operands))

    def _test_membership(self, frame: FrameType, instruction: dis.Instruction) -> None:
        key, container = operands = self._pop_operands(2)
        if type(container.value) is dict and is_valid_key(container.value, key.value):
            self._push_operand(Operand(UNKNOWN, self._state.read_item(container.value, key.value).reads), *operands)
        else:
            self._stack.append(self._combine_operands(operands))

    def _test_identity(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self._push_operand(Operand(), *self._pop_operands(2))

    def _build_tuple(self, frame: FrameType, instruction: dis.Instruction) -> None:
        items = self._pop_operands(instruction.argval)
        self._push_operand(Operand(tuple(item.value for item in items)), *items)

    def _build_string(self, frame: FrameType, instruction: dis.Instruction) -> None:
        """Evaluate an f-string of integers and strings, since it may be a key or an attribute name."""
        parts = self._pop_operands(instruction.arg or 1)
        is_known = all(type(part.value) in (str, int) for part in parts)
        self._stack.append(
            self._combine_operands(parts, "".join(str(part.value) for part in parts) if is_known else UNKNOWN)
        )

    def _copy_operand(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self._stack.append(self._stack[-instruction.argval] if instruction.argval <= len(self._stack) else Operand())

    def _swap_operands(self, frame: FrameType, instruction: dis.Instruction) -> None:
        operands = self._pop_operands(instruction.argval)
        operands[0], operands[-1] = operands[-1], operands[0]
        self._stack += operands

    def _prepare_call(self, frame: FrameType, instruction: dis.Instruction) -> None:
        if instruction.opname == "CALL_KW":
            self._pop_operand()  # Discard the tuple of keyword names.
        self._call_operands = self._pop_operands(instruction.argval + 2)

    def _iterate_operand(self, frame: FrameType, instruction: dis.Instruction) -> None:
        for operand in self._stack[-1:]:
            self._calls.consume_iterator(operand.value)
        self.flush_stack()

    def _match_class(self, frame: FrameType, instruction: dis.Instruction) -> None:
        subject, *_ = operands = self._pop_operands(3)
        self._state.has_attribute_getter |= subject.value is UNKNOWN
        self._attributes.expose_attributes(subject.value)
        self._state.consume_operands(*operands)
        self.flush_stack()

    def _import_module(self, frame: FrameType, instruction: dis.Instruction) -> None:
        import_level, _ = self._pop_operands(2)
        name = "." * (import_level.value if type(import_level.value) is int else 0) + instruction.argval
        self.flush_stack()
        try:
            self._imported_module_name = resolve_name(name, frame.f_globals.get("__package__"))
        except ImportError:  # The traced code is about to raise the same exception.
            self._imported_module_name = ""

    def _import_attribute(self, frame: FrameType, instruction: dis.Instruction) -> None:
        self.flush_stack()
        if self.records_globals and (module := sys.modules.get(self._imported_module_name)) is not None:
            self._state.consume_operands(self._attributes.read_attribute(module, instruction.argval))

    _HANDLERS: ClassVar[dict[str, Callable[[ShadowFrame, FrameType, dis.Instruction], None]]] = {
        **dict.fromkeys(["LOAD_CONST", "LOAD_SMALL_INT"], _load_constant),
        **dict.fromkeys(["LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_FAST_LOAD_FAST"], _load_locals),
        "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _load_locals,
        **dict.fromkeys(["STORE_FAST", "STORE_FAST_STORE_FAST", "POP_TOP"], _store_locals),
        **dict.fromkeys(["POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"], _store_locals),
        **dict.fromkeys(["POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"], _store_locals),
        "STORE_FAST_LOAD_FAST": _store_and_load_locals,
        "LOAD_DEREF": _load_cell,
        "STORE_DEREF": _store_cell,
        "LOAD_GLOBAL": _load_global,
        **dict.fromkeys(["LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "LOAD_FROM_DICT_OR_DEREF"], _load_name),
        "STORE_GLOBAL": _store_global,
        "LOAD_ATTR": _load_attribute,
        "LOAD_SUPER_ATTR": _load_super_attribute,
        "STORE_ATTR": _store_attribute,
        "BINARY_OP": _apply_binary_operator,
        "STORE_SUBSCR": _store_subscript,
        "CONTAINS_OP": _test_membership,
        "IS_OP": _test_identity,
        "BUILD_TUPLE": _build_tuple,
        **dict.fromkeys(["BUILD_STRING", "FORMAT_SIMPLE"], _build_string),
        "COPY": _copy_operand,
        "SWAP": _swap_operands,
        **dict.fromkeys(["CALL", "CALL_KW"], _prepare_call),
        **dict.fromkeys(["GET_ITER", "FOR_ITER", "UNPACK_SEQUENCE", "LIST_EXTEND"], _iterate_operand),
        "MATCH_CLASS": _match_class,
        "IMPORT_NAME": _import_module,
        "IMPORT_FROM": _import_attribute,
    }


def _has_builtin_method(container: object, name: str) -> bool:
    """Return whether `container` is a dict, list or tuple whose class does not override the method `name`."""
    cls = type(container)
    return issubclass(cls, _CONTAINER_TYPES) and type(getattr(cls, name, None)) in _BUILTIN_METHOD_TYPES


def _is_basic_index(index: object) -> bool:
    if type(index) is slice:
        return all(bound is None or type(bound) is int for bound in (index.start, index.stop, index.step))
    return type(index) is int
