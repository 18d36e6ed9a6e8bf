"""The status block: zero-initialized 64-bit words that the threads of one kernel call share."""

from enum import IntEnum

from texpr.codegen.host.llvm_builder import FunctionBuilder, Value

OUT_OF_MEMORY, INTERRUPTED, FORKED = -1, -3, -4
"""Fault codes that end the call early. A positive code is the 1-based index of a failed bounds check."""


class StatusField(IntEnum):
    FAULT_CODE, INDEX, EXTENT = 0, 1, 2
    THREAD_STATE = 3  # the caller's PyThreadState
    SIGNAL_DEADLINE = 4  # the monotonic time, in nanoseconds, of the next check for signals
    FLOAT_CONTROL = 5  # the caller's MXCSR or FPCR
    CALLER_STACK = 6  # the top of the free part of the caller's stack, if the kernel runs on a temporary stack


def emit_status_block(builder: FunctionBuilder) -> Value:
    status_block = builder.emit_alloca(f"[{len(StatusField)} x i64]")
    builder.emit_instruction(f"store [{len(StatusField)} x i64] zeroinitializer, {status_block}")
    return status_block
