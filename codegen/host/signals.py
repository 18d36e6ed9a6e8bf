"""Generates `texpr_poll`, which long loops call to run Python's signal handlers on the main thread.

It returns whether the kernel must exit. If a handler raises an exception, the call ends with that exception. Otherwise
the kernel resumes.
"""

from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, create_pointer
from texpr.codegen.host.status import FORKED, INTERRUPTED, StatusField
from texpr.codegen.host.system import CLOCK_MONOTONIC_COARSE, SystemFunctionBuilder, emit_atomic_load, emit_read_clock

_CHECK_INTERVAL_NANOSECONDS = 200_000_000
"""The interval between signal checks. A check acquires the GIL, which takes 5 ms if another Python thread runs."""
_STATUS_BLOCK = create_pointer("%status")
_DECLARATIONS = """
@texpr_main_thread = global i64 0
declare i32 @PyErr_CheckSignals()
declare i32 @getpid()
"""


def _define_run_handlers(is_arm: bool) -> FunctionBuilder:
    """Define `texpr.run_handlers`, which runs signal handlers in the caller's floating-point state.

    It has the signature of a kernel, as `texpr.call_on_stack` requires.
    """
    builder = SystemFunctionBuilder(
        "internal void @texpr.run_handlers(ptr %unused0, ptr %unused1, ptr %unused2, ptr %status)", is_arm
    )
    process_id = builder.emit_call("i32", "@getpid")
    builder.emit_restore_float_control(builder.emit_load("i64", _STATUS_BLOCK, StatusField.FLOAT_CONTROL))
    builder.emit_call(
        "void", "@PyEval_RestoreThread", builder.emit_load("ptr", _STATUS_BLOCK, StatusField.THREAD_STATE)
    )
    has_raised = builder.emit_binary_op("icmp ne", builder.emit_call("i32", "@PyErr_CheckSignals"), 0)
    builder.emit_call("ptr", "@PyEval_SaveThread")
    builder.emit_store(builder.emit_reset_float_control(), _STATUS_BLOCK, StatusField.FLOAT_CONTROL)
    has_forked = builder.emit_binary_op("icmp ne", builder.emit_call("i32", "@getpid"), process_id)
    for condition, fault_code in ((has_forked, FORKED), (has_raised, INTERRUPTED)):
        with builder.emit_if(condition):
            builder.emit_instruction(f"store atomic i64 {fault_code}, {_STATUS_BLOCK} seq_cst, align 8")
    builder.emit_instruction("ret void")
    return builder


def _define_poll() -> FunctionBuilder:
    builder, arguments = FunctionBuilder("i1 @texpr_poll(ptr %status)"), (NULL, NULL, NULL, _STATUS_BLOCK)
    builder.emit_jump_if(builder.emit_binary_op("icmp slt", emit_atomic_load(builder, _STATUS_BLOCK), 0), "exit")
    main_thread = builder.emit_load("i64", create_pointer("@texpr_main_thread"))
    builder.emit_jump_if(
        builder.emit_binary_op("icmp ne", builder.emit_call("i64", "@pthread_self"), main_thread), "exit"
    )
    deadline = builder.emit_load("i64", _STATUS_BLOCK, StatusField.SIGNAL_DEADLINE)
    builder.emit_jump_if(
        builder.emit_binary_op("icmp slt", emit_read_clock(builder, CLOCK_MONOTONIC_COARSE), deadline), "exit"
    )
    # The first poll of a call only sets the deadline.
    with builder.emit_if(builder.emit_binary_op("icmp ne", deadline, 0)):
        # CPython detects recursion by the stack pointer, so it must run on the thread's own stack.
        caller_stack = builder.emit_load("ptr", _STATUS_BLOCK, StatusField.CALLER_STACK)
        with builder.emit_if(builder.emit_binary_op("icmp eq", caller_stack, NULL)):
            builder.emit_call("void", "@texpr.run_handlers", *arguments)
        with builder.emit_if(builder.emit_binary_op("icmp ne", caller_stack, NULL)):
            builder.emit_call(
                "void", "@texpr.call_on_stack", caller_stack, create_pointer("@texpr.run_handlers"), *arguments
            )
    next_deadline = builder.emit_binary_op(
        "add", emit_read_clock(builder, CLOCK_MONOTONIC_COARSE), _CHECK_INTERVAL_NANOSECONDS
    )
    builder.emit_store(next_deadline, _STATUS_BLOCK, StatusField.SIGNAL_DEADLINE)
    builder.emit_jump("exit")
    builder.start_block("exit")
    builder.emit_instruction(f"ret {builder.emit_binary_op('icmp slt', emit_atomic_load(builder, _STATUS_BLOCK), 0)}")
    return builder


def generate_signals_ir(is_arm: bool) -> str:
    return f"{_define_run_handlers(is_arm)}{_define_poll()}{_DECLARATIONS}"
