"""Generates the CPython entry point: one `METH_FASTCALL` function in LLVM IR that calls any kernel through a table.

It accepts only arguments that need no conversion: contiguous, aligned arrays of the exact type `numpy.ndarray`, with
the expected dtype and shape. It forwards any other call to Python code, which converts the arguments or raises an
error. It reads NumPy's array struct, whose layout is part of NumPy's ABI, because the buffer protocol is slower and
lacks bfloat16.
"""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i32, create_i64, create_pointer
from texpr.codegen.host.status import INTERRUPTED, OUT_OF_MEMORY, StatusField, emit_status_block

_HEADER_WORD_COUNT = object.__basicsize__ // 8
_TYPE_OFFSET, _DATA_OFFSET, _NDIM_OFFSET, _SHAPE_OFFSET, _DESCR_OFFSET, _FLAGS_OFFSET = (
    _HEADER_WORD_COUNT - 1,
    _HEADER_WORD_COUNT,
    _HEADER_WORD_COUNT + 1,
    _HEADER_WORD_COUNT + 2,
    _HEADER_WORD_COUNT + 5,
    _HEADER_WORD_COUNT + 6,
)
_CONTIGUOUS_ALIGNED_FLAGS, _WRITEABLE_FLAG = 0x101, 0x400
_NUMPY_API_INDICES = {"numpy.NewFromDescr": 94, "numpy.SetBaseObject": 282}
"""The index of each imported function in NumPy's C API table."""
_MIN_ALIGNED_RESULT_BYTES = 4096
"""The minimum size of a cache-line-aligned result, which requires a base array. NumPy aligns to 16 bytes."""


class _TableField(IntEnum):
    KERNEL, INPUT_COUNT, OUTPUT_COUNT, RETURNS_TUPLE, CONSTANTS, SIZES, FALLBACK, FAULT_HANDLER, ARRAY_SPECS = range(9)


class _ArraySpecField(IntEnum):
    DESCR, NDIM, SHAPE, BYTE_COUNT, WORD_COUNT = range(5)


_DECLARATIONS = """
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyTuple_New(i64)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare void @Py_IncRef(ptr)
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()
declare ptr @numpy.NewFromDescr(ptr, ptr, i32, ptr, ptr, ptr, i32, ptr)
declare i32 @numpy.SetBaseObject(ptr, ptr)
@fault_argument_format = internal constant [4 x i8] c"LLL\\00"
"""


get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


_OUT_KEYWORD = sys.intern("out")
_IMPORTED_OBJECTS = {"ndarray": np.ndarray, "tuple": tuple, "bytes": np.dtype(np.uint8), "out": _OUT_KEYWORD}


def get_entry_imports() -> dict[str, int]:
    """Return the addresses of the symbols that the entry point imports. Resolving them at link time allows caching."""
    api_table = get_capsule_pointer(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
    function_addresses = {
        name: ctypes.c_size_t.from_address(api_table + 8 * index).value for name, index in _NUMPY_API_INDICES.items()
    }
    return {**function_addresses, **{f"python.{name}": id(value) for name, value in _IMPORTED_OBJECTS.items()}}


class _CPythonBuilder(FunctionBuilder):
    def emit_jump_unless(self, cond: Value, label: str) -> None:
        self.emit_jump_if(self.emit_binary_op("xor", cond, 1), label)

    def emit_equality_test(self, a: Value, b: Value | int) -> Value:
        return self.emit_binary_op("icmp eq", a, b)

    def emit_type_test(self, obj: Value, expected_type: type) -> Value:
        return self.emit_equality_test(
            self.emit_load("ptr", obj, _TYPE_OFFSET), create_pointer(f"@python.{expected_type.__name__}")
        )

    def emit_new_array(self, descr: Value, ndim: Value, shape: Value, data: Value) -> Value:
        self.emit_call("void", "@Py_IncRef", descr)
        flags = self.emit_select(
            self.emit_equality_test(data, NULL), create_i32(0), create_i32(_CONTIGUOUS_ALIGNED_FLAGS | _WRITEABLE_FLAG)
        )
        ndim = self.emit_cast("trunc", ndim, "i32")
        return self.emit_call(
            "ptr", "@numpy.NewFromDescr", create_pointer("@python.ndarray"), descr, ndim, shape, NULL, data, flags, NULL
        )


def _define_match_array_spec() -> FunctionBuilder:
    builder = _CPythonBuilder("internal i1 @match_array_spec(ptr %obj, ptr %spec, i32 %required_flags)")
    obj, spec, required_flags = create_pointer("%obj"), create_pointer("%spec"), Value("i32", 1, "%required_flags")
    builder.emit_jump_unless(builder.emit_type_test(obj, np.ndarray), "mismatch")
    builder.emit_jump_unless(
        builder.emit_equality_test(
            builder.emit_load("ptr", obj, _DESCR_OFFSET), builder.emit_load("ptr", spec, _ArraySpecField.DESCR)
        ),
        "mismatch",
    )
    builder.emit_jump_unless(
        builder.emit_equality_test(
            builder.emit_binary_op("and", builder.emit_load("i32", obj, 2 * _FLAGS_OFFSET), required_flags),
            required_flags,
        ),
        "mismatch",
    )
    ndim = builder.emit_load("i64", spec, _ArraySpecField.NDIM)
    builder.emit_jump_unless(
        builder.emit_equality_test(
            builder.emit_cast("sext", builder.emit_load("i32", obj, 2 * _NDIM_OFFSET), "i64"), ndim
        ),
        "mismatch",
    )
    with builder.emit_counted_loop(create_i64(0), ndim) as dim:
        extents = (
            builder.emit_load("i64", builder.emit_load("ptr", *shape_field), dim)
            for shape_field in ((obj, _SHAPE_OFFSET), (spec, _ArraySpecField.SHAPE))
        )
        builder.emit_jump_unless(builder.emit_equality_test(*extents), "mismatch")
    builder.emit_instruction("ret i1 true")
    builder.start_block("mismatch")
    builder.emit_instruction("ret i1 false")
    return builder


def _define_allocate_array() -> FunctionBuilder:
    builder, spec = _CPythonBuilder("internal ptr @allocate_array(ptr %spec)"), create_pointer("%spec")
    byte_count, padded_length_slot = (
        builder.emit_load("i64", spec, _ArraySpecField.BYTE_COUNT),
        builder.emit_alloca("i64"),
    )
    array_type = (
        builder.emit_load("ptr", spec, _ArraySpecField.DESCR),
        builder.emit_load("i64", spec, _ArraySpecField.NDIM),
        builder.emit_load("ptr", spec, _ArraySpecField.SHAPE),
    )
    builder.emit_jump_if(
        builder.emit_binary_op("icmp slt", byte_count, _MIN_ALIGNED_RESULT_BYTES), "allocate_unaligned"
    )
    builder.emit_store(builder.emit_binary_op("add", byte_count, 64), padded_length_slot)
    base_array = builder.emit_new_array(create_pointer("@python.bytes"), create_i64(1), padded_length_slot, NULL)
    builder.emit_jump_if(builder.emit_equality_test(base_array, NULL), "allocation_failure")
    aligned_data = builder.emit_call(
        "ptr",
        "@llvm.ptrmask",
        builder.emit_gep(builder.emit_load("ptr", base_array, _DATA_OFFSET), "i8", 63),
        create_i64(-64),
    )
    array = builder.emit_new_array(*array_type, aligned_data)
    with builder.emit_if(builder.emit_equality_test(array, NULL)):
        builder.emit_call("void", "@Py_DecRef", base_array)
    builder.emit_jump_if(builder.emit_equality_test(array, NULL), "allocation_failure")
    builder.emit_call("i32", "@numpy.SetBaseObject", array, base_array)
    builder.emit_instruction(f"ret {array}")
    builder.start_block("allocate_unaligned")
    builder.emit_instruction(f"ret {builder.emit_new_array(*array_type, NULL)}")
    builder.start_block("allocation_failure")
    builder.emit_instruction("ret ptr null")
    return builder


class _EntryBuilder(_CPythonBuilder):
    def __init__(self) -> None:
        super().__init__("ptr @texpr_entry(ptr %self, ptr %args, i64 %argument_count, ptr %keywords)")
        self.table = self.emit_load("ptr", create_pointer("%self"), _DATA_OFFSET)
        self.input_count, self.output_count = (
            self.emit_load("i64", self.table, field) for field in (_TableField.INPUT_COUNT, _TableField.OUTPUT_COUNT)
        )
        self.returns_tuple = self.emit_binary_op(
            "icmp ne", self.emit_load("i64", self.table, _TableField.RETURNS_TUPLE), 0
        )
        self.data_pointers = self.emit_value(
            "ptr", 1, f"alloca ptr, {self.emit_binary_op('add', self.input_count, self.output_count)}"
        )
        self.result_slot, self.status_block = self.emit_alloca("ptr"), emit_status_block(self)
        self.emit_bind_inputs()
        self.emit_bind_out_argument()
        self.emit_allocate_outputs()
        self.emit_kernel_call()

    def emit_spec_address(self, array_index: Value) -> Value:
        return self.emit_gep(
            self.emit_gep(self.table, "i64", _TableField.ARRAY_SPECS),
            f"[{_ArraySpecField.WORD_COUNT} x i64]",
            array_index,
        )

    def emit_bind_array(self, obj: Value, array_index: Value, flags: int) -> None:
        self.emit_jump_unless(
            self.emit_call("i1", "@match_array_spec", obj, self.emit_spec_address(array_index), create_i32(flags)),
            "fallback",
        )
        self.emit_store(self.emit_load("ptr", obj, _DATA_OFFSET), self.data_pointers, array_index)

    def emit_bind_inputs(self) -> None:
        self.emit_jump_unless(self.emit_equality_test(Value("i64", 1, "%argument_count"), self.input_count), "fallback")
        with self.emit_counted_loop(create_i64(0), self.input_count) as i:
            self.emit_bind_array(self.emit_load("ptr", create_pointer("%args"), i), i, _CONTIGUOUS_ALIGNED_FLAGS)

    def emit_bind_out_argument(self) -> None:
        keywords = create_pointer("%keywords")
        self.emit_jump_if(self.emit_equality_test(keywords, NULL), "allocate_outputs")
        self.emit_jump_unless(self.emit_equality_test(self.emit_call("i64", "@PyTuple_Size", keywords), 1), "fallback")
        self.emit_jump_unless(
            self.emit_equality_test(
                self.emit_call("ptr", "@PyTuple_GetItem", keywords, create_i64(0)), create_pointer("@python.out")
            ),
            "fallback",
        )
        out = self.emit_load("ptr", create_pointer("%args"), self.input_count)
        with self.emit_if(self.returns_tuple):
            self.emit_jump_unless(self.emit_type_test(out, tuple), "fallback")
            self.emit_jump_unless(
                self.emit_equality_test(self.emit_call("i64", "@PyTuple_Size", out), self.output_count), "fallback"
            )
        with self.emit_counted_loop(create_i64(0), self.output_count) as i:
            array_index = self.emit_binary_op("add", self.input_count, i)
            self.emit_store(out, self.result_slot)
            with self.emit_if(self.returns_tuple):
                self.emit_store(self.emit_call("ptr", "@PyTuple_GetItem", out, i), self.result_slot)
            self.emit_bind_array(
                self.emit_load("ptr", self.result_slot), array_index, _CONTIGUOUS_ALIGNED_FLAGS | _WRITEABLE_FLAG
            )
            with self.emit_counted_loop(create_i64(0), array_index) as other_index:
                self.emit_jump_if(
                    self.emit_binary_op(
                        "and",
                        self.emit_end_after_start_test(array_index, other_index),
                        self.emit_end_after_start_test(other_index, array_index),
                    ),
                    "fallback",
                )
        self.emit_call("void", "@Py_IncRef", out)
        self.emit_store(out, self.result_slot)
        self.emit_jump("run_kernel")

    def emit_end_after_start_test(self, array_index: Value, other_array_index: Value) -> Value:
        """Emit a test of whether the array at `array_index` ends after the array at `other_array_index` starts."""
        end_address = self.emit_gep(
            self.emit_load("ptr", self.data_pointers, array_index),
            "i8",
            self.emit_load("i64", self.emit_spec_address(array_index), _ArraySpecField.BYTE_COUNT),
        )
        return self.emit_binary_op(
            "icmp ugt", end_address, self.emit_load("ptr", self.data_pointers, other_array_index)
        )

    def emit_allocate_outputs(self) -> None:
        self.start_block("allocate_outputs")
        self.emit_store(NULL, self.result_slot)
        with self.emit_if(self.returns_tuple):
            self.emit_store(self.emit_call("ptr", "@PyTuple_New", self.output_count), self.result_slot)
            self.emit_jump_if(self.emit_equality_test(self.emit_load("ptr", self.result_slot), NULL), "return")
        with self.emit_counted_loop(create_i64(0), self.output_count) as i:
            array_index = self.emit_binary_op("add", self.input_count, i)
            array = self.emit_call("ptr", "@allocate_array", self.emit_spec_address(array_index))
            with self.emit_if(self.emit_equality_test(array, NULL)):
                self.emit_call("void", "@PyErr_Clear")
                self.emit_store(create_i64(OUT_OF_MEMORY), self.status_block)
                for word_index in (1, 2):
                    self.emit_store(
                        self.emit_load("i64", self.emit_spec_address(array_index), _ArraySpecField.BYTE_COUNT),
                        self.status_block,
                        word_index,
                    )
            self.emit_jump_if(self.emit_equality_test(array, NULL), "fault")
            self.emit_store(self.emit_load("ptr", array, _DATA_OFFSET), self.data_pointers, array_index)
            with self.emit_if(self.returns_tuple):
                self.emit_call("i32", "@PyTuple_SetItem", self.emit_load("ptr", self.result_slot), i, array)
            self.emit_store(
                self.emit_select(self.returns_tuple, self.emit_load("ptr", self.result_slot), array), self.result_slot
            )
        self.emit_jump("run_kernel")

    def emit_kernel_call(self) -> None:
        self.start_block("run_kernel")
        kernel, constants, sizes = (
            self.emit_load("ptr", self.table, table_field)
            for table_field in (_TableField.KERNEL, _TableField.CONSTANTS, _TableField.SIZES)
        )
        thread_state = self.emit_call("ptr", "@PyEval_SaveThread")
        self.emit_store(thread_state, self.status_block, StatusField.THREAD_STATE)
        self.emit_call("void", "@texpr_launch_kernel", kernel, self.data_pointers, constants, sizes, self.status_block)
        self.emit_call("void", "@PyEval_RestoreThread", thread_state)
        self.emit_branch(self.emit_equality_test(self.emit_load("i64", self.status_block), 0), "return", "fault")
        self.start_block("return")
        self.emit_instruction(f"ret {self.emit_load('ptr', self.result_slot)}")
        self.start_block("fault")
        self.emit_call("void", "@Py_DecRef", self.emit_load("ptr", self.result_slot))
        self.emit_store(NULL, self.result_slot)
        # If the code is `INTERRUPTED`, a signal handler has already set the Python exception.
        self.emit_jump_if(self.emit_equality_test(self.emit_load("i64", self.status_block), INTERRUPTED), "return")
        fault_arguments = ", ".join(
            str(self.emit_load("i64", self.status_block, word_index)) for word_index in range(3)
        )
        handler = self.emit_load("ptr", self.table, _TableField.FAULT_HANDLER)
        handler_result = self.emit_value(
            "ptr",
            1,
            f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({handler}, ptr @fault_argument_format,"
            f" {fault_arguments})",
        )
        self.emit_instruction(f"ret {handler_result}")
        self.start_block("fallback")
        fallback = self.emit_load("ptr", self.table, _TableField.FALLBACK)
        fallback_result = self.emit_call(
            "ptr", "@PyObject_Vectorcall", fallback, "ptr %args", "i64 %argument_count", "ptr %keywords"
        )
        self.emit_instruction(f"ret {fallback_result}")


def generate_entry_ir() -> str:
    object_declarations = "".join(f"@python.{name} = external global i8\n" for name in _IMPORTED_OBJECTS)
    return (
        f"{_define_match_array_spec()}{_define_allocate_array()}{_EntryBuilder()}{_DECLARATIONS}{object_declarations}"
    )


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


type EntryFunction = Callable[..., Any]
"""A built-in function that returns an array or a tuple of arrays, as its table specifies. ctypes leaves it untyped."""


class _KernelTable(np.ndarray):
    """The table of one kernel. `referents` keeps alive the objects whose addresses it stores."""

    referents: object


class EntryPoint:
    """Creates built-in functions from the compiled entry point."""

    def __init__(self, address: int) -> None:
        fastcall_with_keywords = 0x82
        self._method_definition = _MethodDef(b"kernel", address, fastcall_with_keywords, None)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        self._create_builtin_function = signature(("PyCFunction_NewEx", ctypes.pythonapi))

    def create_function(
        self,
        kernel_address: int,
        array_types: Sequence[tuple[np.dtype, tuple[int, ...]]],
        output_count: int,
        returns_tuple: bool,
        constants: Sequence[np.ndarray],
        sizes: Sequence[int],
        fallback: Callable[..., object] | None,
        fault_handler: Callable[[int, int, int], object],
    ) -> EntryFunction:
        """Return a function that calls the kernel at `kernel_address`.

        `array_types` specifies the dtype and shape of each array, of which the last `output_count` are the outputs.
        """
        integer_lists = [[array.ctypes.data for array in constants], sizes, *(shape for _, shape in array_types)]
        integer_arrays = [np.array(values, np.int64) for values in integer_lists]
        constants_address, sizes_address, *shape_addresses = (array.ctypes.data for array in integer_arrays)
        table_words = [
            kernel_address,
            len(array_types) - output_count,
            output_count,
            returns_tuple,
            constants_address,
            sizes_address,
            id(fallback),
            id(fault_handler),
        ]
        for (dtype, shape), shape_address in zip(array_types, shape_addresses):
            table_words += [id(dtype), len(shape), shape_address, min(math.prod(shape) * dtype.itemsize, 2**62)]
        table = np.array(table_words, np.int64).view(_KernelTable)
        table.referents = self, integer_arrays, array_types, constants, fallback, fault_handler
        function: EntryFunction = self._create_builtin_function(ctypes.addressof(self._method_definition), table, None)
        return function
