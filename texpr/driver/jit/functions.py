"""Records the state of captured functions: their code, default arguments and closure cells.

A frame exposes its code but not its function or cells, so those are looked up among the captured objects.
"""

from collections import defaultdict
from types import CellType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType

from texpr.driver.jit.attributes import AttributeRecorder
from texpr.driver.jit.guards import get_attribute
from texpr.driver.jit.keys import has_type, is_builtin_class
from texpr.driver.jit.origins import Origin, classify_class, classify_namespace
from texpr.driver.jit.state import CapturedState, Read


class FunctionRecorder:
    def __init__(self, state: CapturedState, attributes: AttributeRecorder) -> None:
        self._state, self._attributes = state, attributes
        self._indexed_object_count = 0
        # The keys are ids, because code objects compare by value.
        self._code_ids: set[int] = set()
        self._unguarded_functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        self._special_method_reads: defaultdict[int, list[Read]] = defaultdict(list)
        self._cells_by_name: defaultdict[str, dict[int, CellType]] = defaultdict(dict)
        self._cells_by_code: defaultdict[tuple[int, str], dict[int, CellType]] = defaultdict(dict)

    def is_code_captured(self, code: CodeType) -> bool:
        self._index_new_objects()
        return id(code) in self._code_ids

    def enter_function(self, code: CodeType) -> None:
        """Record that a function with the code object `code` starts to run."""
        self._index_new_objects()
        self._state.commit_reads(self._special_method_reads.pop(id(code), ()))
        for function in self._unguarded_functions.pop(id(code), ()):
            self._read_function_attribute(function, "__code__")
            if function.__defaults__:
                self._read_function_attribute(function, "__defaults__")
                for value in function.__defaults__:
                    self._state.capture_object(value)
            if keyword_defaults := function.__kwdefaults__:
                self._read_function_attribute(function, "__kwdefaults__")
                for name in keyword_defaults:
                    self._state.commit_reads(self._state.read_item(keyword_defaults, name).reads)

    def read_cell(self, name: str, value: object) -> tuple[Read, ...]:
        """Record the read of `value` from the free variable `name`, in each captured cell that matches both."""
        self._index_new_objects()
        cells = _select_cells(self._cells_by_name[name], value)
        return tuple(
            read for cell in cells for read in self._attributes.read_builtin_attribute(cell, "cell_contents").reads
        )

    def use_cells(self, name: str) -> None:
        """Record a use of the free variable `name` whose value is not known."""
        self._index_new_objects()
        for cell in list(self._cells_by_name[name].values()):
            self._state.consume_operands(self._attributes.read_builtin_attribute(cell, "cell_contents"))

    def write_cell(self, code: CodeType, name: str, previous_value: object, reads: tuple[Read, ...]) -> None:
        """Record a write to the free variable `name` of a value that depends on `reads`."""
        self.read_cell(name, previous_value)
        cells = _select_cells(self._cells_by_code[id(code), name] or self._cells_by_name[name], previous_value)
        for cell in cells:
            self._state.record_write((id(cell), "attribute", "cell_contents"), reads)
        if not cells:
            self._state.commit_reads(reads)

    def _read_function_attribute(self, function: FunctionType, name: str) -> None:
        self._state.commit_reads(self._attributes.read_builtin_attribute(function, name).reads)

    def _index_new_objects(self) -> None:
        objects = self._state.objects
        while self._indexed_object_count < len(objects):
            value = objects[self._indexed_object_count]
            self._indexed_object_count += 1
            if type(value) is FunctionType:
                self._index_function(value)
            elif has_type(value, type) and not is_builtin_class(value):
                self._index_special_methods(value)

    def _index_function(self, function: FunctionType) -> None:
        code, origin = function.__code__, classify_namespace(function.__globals__)
        self._code_ids.add(id(code))
        if origin is Origin.USER:
            self._unguarded_functions[id(code)].append(function)
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if origin is not Origin.OPAQUE:
                self._state.capture_object(cell)
                self._cells_by_name[name][id(cell)] = self._cells_by_code[id(code), name][id(cell)] = cell
            elif callable(callback := get_attribute(cell, "cell_contents")):
                # An example of `callback` is the function that `jit` wraps.
                self._state.capture_object(callback)
                self._state.use_value(callback)

    def _index_special_methods(self, cls: type) -> None:
        """Capture the methods that Python calls without an attribute read, such as `__call__`."""
        if classify_class(cls) is not Origin.USER:
            return
        namespace = self._attributes.get_class_namespace(cls)
        for name, value in list(namespace.items()):
            is_method = callable(value) or hasattr(type(value), "__get__")
            if not name.startswith("__") or not is_method or type(value) in _SLOT_TYPES:
                continue
            method = self._state.read_item(namespace, name)
            if type(value) is FunctionType and classify_namespace(value.__globals__) is not Origin.OPAQUE:
                self._special_method_reads[id(value.__code__)] += method.reads
            else:
                self._state.consume_operands(method)


_SLOT_TYPES = (GetSetDescriptorType, MemberDescriptorType)


def _select_cells(cells: dict[int, CellType], value: object) -> list[CellType]:
    return [cell for cell in cells.values() if get_attribute(cell, "cell_contents") is value]
