"""Exports a kernel as an object file and a C header that depend only on libc, libm and pthreads."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pycparser import c_parser

from texpr.codegen.c_text import sanitize_c_identifier
from texpr.codegen.host import jit
from texpr.codegen.host.cgroup import generate_quota_ir
from texpr.codegen.host.compiled import CompiledCode
from texpr.codegen.host.launch import emit_delete_stack_keys, generate_launch_ir
from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i64, create_pointer
from texpr.codegen.host.overlap import redirect_overlapping_outputs
from texpr.codegen.host.status import OUT_OF_MEMORY, emit_status_block
from texpr.codegen.host.target import Host
from texpr.codegen.host.thread_pool import generate_pool_ir
from texpr.codegen.host.values import ExpressionEmitter
from texpr.errors import ArgumentError
from texpr.ir.dtypes import DType
from texpr.ir.expr import TRUE, ZERO, Buffer, Var, create_conjunction
from texpr.ir.printer import format_expression
from texpr.ir.statements import BoundsCheck, Program, create_if
from texpr.limits import MAX_EXTENT, MAX_THREADS

_INVALID_SIZES_CODE = -2
_SIZE_CHECK_DESCRIPTION = "sizes"
_OBJECT_COUNT = create_pointer("@texpr_object_count")
_DECLARATIONS = """
@texpr.thread_count_variable = private constant [18 x i8] c"TEXPR_NUM_THREADS\\00"
@texpr_object_count = weak global i64 0
declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
@texpr.constructor = internal global ptr @texpr.initialize, section ".init_array", align 8
@texpr.destructor = internal global ptr @texpr.finalize, section ".fini_array", align 8
@llvm.used = appending global [2 x ptr] [ptr @texpr.constructor, ptr @texpr.destructor], section "llvm.metadata"
; A C program handles its own signals.
define internal i1 @texpr_poll(ptr %status) {
  ret i1 false
}
"""


def check_function_name(name: str) -> None:
    try:
        is_identifier = re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) and c_parser.CParser().parse(f"int {name}(void);")
    except c_parser.ParseError:
        is_identifier = False
    if not is_identifier or name == "main" or name.startswith("texpr_") or hasattr(ctypes.CDLL("libm.so.6"), name):
        raise ArgumentError(f"name {name!r} is not a valid C function name, or is reserved; pass a different name=")


def add_size_checks(program: Program) -> Program:
    """Return `program` with a run-time check of its preconditions, since no Python code validates an exported call."""
    are_sizes_valid = create_conjunction(precondition.cond for precondition in program.preconditions)
    return replace(
        program,
        body=create_if(are_sizes_valid, program.body, (BoundsCheck(TRUE, ZERO, ZERO, _SIZE_CHECK_DESCRIPTION),)),
    )


def generate_object_file(
    name: str,
    compiled_code: CompiledCode,
    constants: Sequence[np.ndarray],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    sizes: Sequence[Var],
    host: Host,
) -> bytes:
    """Return an object file that defines the function `name`.

    Every object file contains the thread pool as weak symbols, so the linker keeps one copy for all kernels.
    """
    kernel_ir = re.sub(r"declare \w+ @texpr_(run_parallel|poll).*", "", compiled_code.llvm_ir)
    kernel_ir = kernel_ir.replace("define void @", "define internal void @")
    runtime_ir = generate_pool_ir(host.is_arm) + generate_launch_ir(host.is_arm)
    runtime_ir = re.sub(r"^define (?!internal)", "define weak ", runtime_ir, flags=re.M).replace(
        "= global", "= weak global"
    )
    constants_ir = "".join(
        f"@texpr.constant.{index} = private constant [{array.nbytes} x i8]"
        f' c"{_escape_bytes(array.tobytes())}", align 64\n'
        for index, array in enumerate(constants)
    )
    functions = (
        _define_entry(name, compiled_code, inputs, outputs, sizes, host),
        _define_set_num_threads(),
        _define_default_thread_count(),
    )
    definitions = (
        kernel_ir,
        runtime_ir,
        constants_ir,
        *functions,
        _define_constructor(),
        _define_destructor(),
        generate_quota_ir(),
    )
    return jit.compile_to_object("".join(map(str, definitions)) + _DECLARATIONS, host)


def _escape_bytes(data: bytes) -> str:
    return "\\" + data.hex("\\") if data else ""


def _emit_byte_count(expression_emitter: ExpressionEmitter, buffer: Buffer) -> Value:
    builder, byte_count = expression_emitter.builder, create_i64(buffer.dtype.size_bytes)
    for extent in expression_emitter.emit_expressions(buffer.shape):
        byte_count = builder.emit_binary_op("mul", byte_count, builder.emit_intrinsic("smax", extent, create_i64(0)))
    return byte_count


def _define_entry(
    name: str,
    compiled_code: CompiledCode,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    sizes: Sequence[Var],
    host: Host,
) -> FunctionBuilder:
    pointers = [create_pointer(f"%array{i}") for i in range(len(inputs) + len(outputs))]
    size_values = [Value("i64", 1, f"%size{i}") for i in range(len(sizes))]
    constants = [create_pointer(f"@texpr.constant.{i}") for i in range(len(compiled_code.constant_indices))]
    builder = FunctionBuilder(f"i32 @{name}({', '.join(map(str, [*pointers, *size_values]))})")
    for size_value in size_values:
        builder.emit_jump_if(builder.emit_binary_op("icmp ugt", size_value, MAX_EXTENT), "invalid_sizes")
    with builder.emit_if(
        builder.emit_binary_op("icmp eq", builder.emit_load("i64", create_pointer("@texpr_threads")), 0)
    ):
        builder.emit_call("void", "@texpr_set_num_threads", builder.emit_call("i32", "@texpr.get_default_thread_count"))
    kernel_arguments = []
    for values in (pointers, constants, size_values):
        kernel_arguments.append(builder.emit_alloca(f"[{len(values)} x i64]"))
        for index, value in enumerate(values):
            builder.emit_store(value, kernel_arguments[-1], index)
    kernel_arguments.append(emit_status_block(builder))
    expression_emitter = ExpressionEmitter(builder, host)
    with expression_emitter.enter_scope(dict(zip(sizes, size_values))):
        byte_counts = [_emit_byte_count(expression_emitter, buffer) for buffer in (*inputs, *outputs)]
    with redirect_overlapping_outputs(builder, kernel_arguments[0], byte_counts, len(inputs), kernel_arguments[-1]):
        builder.emit_call("void", "@texpr_launch_kernel", create_pointer("@texpr.kernel"), *kernel_arguments)
    fault_code = builder.emit_load("i64", kernel_arguments[-1])
    if _SIZE_CHECK_DESCRIPTION in compiled_code.access_descriptions:
        builder.emit_jump_if(
            builder.emit_binary_op(
                "icmp eq", fault_code, compiled_code.access_descriptions.index(_SIZE_CHECK_DESCRIPTION) + 1
            ),
            "invalid_sizes",
        )
    builder.emit_instruction(f"ret {builder.emit_cast('trunc', fault_code, 'i32')}")
    builder.start_block("invalid_sizes")
    builder.emit_instruction(f"ret i32 {_INVALID_SIZES_CODE}")
    return builder


def _define_set_num_threads() -> FunctionBuilder:
    builder = FunctionBuilder("weak void @texpr_set_num_threads(i32 %thread_count)")
    thread_count = builder.emit_intrinsic(
        "smax", builder.emit_cast("sext", Value("i32", 1, "%thread_count"), "i64"), create_i64(1)
    )
    builder.emit_store(
        builder.emit_intrinsic("smin", thread_count, create_i64(MAX_THREADS)), create_pointer("@texpr_threads")
    )
    builder.emit_instruction("ret void")
    return builder


def _define_default_thread_count() -> FunctionBuilder:
    """Define the function that returns the default thread count.

    As in `get_default_thread_count`, it is `TEXPR_NUM_THREADS`, or else the number of CPUs that the affinity mask and
    the cgroup quota allow.
    """
    builder = FunctionBuilder("internal i32 @texpr.get_default_thread_count() noinline")
    environment_value = builder.emit_call("ptr", "@getenv", create_pointer("@texpr.thread_count_variable"))
    builder.emit_jump_if(builder.emit_binary_op("icmp eq", environment_value, NULL), "count_cpus")
    builder.emit_instruction(
        f"ret {builder.emit_cast('trunc', builder.emit_call('i64', '@atol', environment_value), 'i32')}"
    )
    builder.start_block("count_cpus")
    thread_count = builder.emit_intrinsic(
        "smin", builder.emit_call("i64", "@texpr.count_cpus"), builder.emit_call("i64", "@texpr.read_cpu_quota")
    )
    builder.emit_instruction(f"ret {builder.emit_cast('trunc', thread_count, 'i32')}")
    return builder


def _define_constructor() -> FunctionBuilder:
    """Define the constructor, which registers a fork handler. libc unregisters it when the library is unloaded."""
    builder = FunctionBuilder("internal void @texpr.initialize()")
    builder.emit_instruction(f"atomicrmw add {_OBJECT_COUNT}, i64 1 seq_cst")
    builder.emit_call("i32", "@pthread_atfork", NULL, NULL, create_pointer("@texpr_reset_pool"))
    builder.emit_instruction("ret void")
    return builder


def _define_destructor() -> FunctionBuilder:
    """Define the destructor, which runs at `dlclose` or exit, once for each object file.

    The last destructor among the object files that share a thread pool stops the pool.
    """
    builder = FunctionBuilder("internal void @texpr.finalize()")
    with builder.emit_if(
        builder.emit_binary_op(
            "icmp eq", builder.emit_value("i64", 1, f"atomicrmw sub {_OBJECT_COUNT}, i64 1 seq_cst"), 1
        )
    ):
        builder.emit_call("void", "@texpr_stop_workers")
        emit_delete_stack_keys(builder)
    builder.emit_instruction("ret void")
    return builder


def _get_c_type(dtype: DType) -> str:
    if dtype.is_float:
        return {16: "uint16_t", 32: "float", 64: "double"}[dtype.bits]
    return f"{dtype.name}_t" if dtype.is_integer else "bool"


def _format_comment_line(text: str) -> str:
    """Format `text` as one line of a C comment, sanitized so that tensor names cannot end the comment or the line."""
    return " * " + re.sub(r"[^ -~]|[\\?]", "_", text).replace("*/", "* /").replace("/*", "/ *")


def generate_header(
    name: str, inputs: Sequence[Buffer], program: Program, sizes: Sequence[Var], access_descriptions: Sequence[str]
) -> str:
    arrays = [(buffer, "const ", f"in{i}") for i, buffer in enumerate(inputs)]
    arrays += [(buffer, "", f"out{i}") for i, buffer in enumerate(program.outputs)]
    parameters = [
        f"{qualifier}{_get_c_type(buffer.dtype)} *{sanitize_c_identifier(buffer.name)}_{suffix}"
        for buffer, qualifier, suffix in arrays
    ]
    parameters += [f"int64_t {sanitize_c_identifier(var.name)}_size{i}" for i, var in enumerate(sizes)]
    comment_lines = [
        "Arrays are row-major and aligned to their element size. An output may overlap an input.",
        *(
            f"  {sanitize_c_identifier(buffer.name)}_{suffix}:"
            f" {buffer.dtype}[{', '.join(map(format_expression, buffer.shape))}]"
            for buffer, _, suffix in arrays
        ),
        f"Returns 0, or {OUT_OF_MEMORY} if an allocation failed, or {_INVALID_SIZES_CODE}"
        " for sizes that are negative or violate a precondition:",
        *(f"  {precondition.message}" for precondition in program.preconditions),
        "A positive result identifies an out-of-bounds access:",
        *(
            f"  {fault_code}: {description}"
            for fault_code, description in enumerate(access_descriptions, 1)
            if description != _SIZE_CHECK_DESCRIPTION
        ),
    ]
    lines = [
        *("#pragma once", "#include <stdbool.h>", "#include <stdint.h>", ""),
        *("#ifdef __cplusplus", 'extern "C" {', "#endif", ""),
        *("/*", *map(_format_comment_line, comment_lines), " */", f"int {name}({', '.join(parameters)});", ""),
        "/* Sets the thread count of all exported kernels. Default: TEXPR_NUM_THREADS, or the usable CPU count. */",
        *("void texpr_set_num_threads(int thread_count);", "", "#ifdef __cplusplus", "}", "#endif", ""),
    ]
    return "\n".join(lines)
