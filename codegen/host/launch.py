"""Generates `texpr_launch_kernel`, which runs a kernel with the default floating-point state and sufficient stack."""

from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i64, create_pointer
from texpr.codegen.host.status import OUT_OF_MEMORY, StatusField
from texpr.codegen.host.system import MIN_FREE_STACK_BYTES, STACK_BYTES, THREAD_ATTRIBUTES_WORDS, SystemFunctionBuilder

_KERNEL_PARAMETERS = "ptr %arrays", "ptr %constants", "ptr %sizes", "ptr %status"
_SWITCH_FRAME_BYTES = 1024
"""An upper bound on the stack frame size of `texpr.call_on_stack`."""
_LOWER_BOUND, _UPPER_BOUND = 0, 1
_STACK_BOUND_KEYS = create_pointer("@texpr_stack_keys")
_DECLARATIONS = """
@texpr_stack_keys = global [2 x i32] [i32 -1, i32 -1]
@texpr_stack_keys_once = global i32 0
declare i64 @pthread_self()
declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare i32 @pthread_key_delete(i32)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare i32 @pthread_getattr_np(i64, ptr)
declare i32 @pthread_attr_getstack(ptr, ptr, ptr)
"""


def _define_call_on_stack() -> FunctionBuilder:
    """Define `texpr.call_on_stack`, which calls a function on another stack.

    The dynamic `alloca` makes LLVM address the frame through the frame pointer, so the stack pointer may change.
    """
    parameters = ", ".join(["ptr %stack_top", "ptr %function", *_KERNEL_PARAMETERS])
    builder = FunctionBuilder(
        f'internal void @texpr.call_on_stack({parameters}) noinline optnone "frame-pointer"="all"'
    )
    dynamic_slot = builder.emit_value("ptr", 1, f"alloca i8, {builder.emit_opaque_value(create_i64(16))}")
    builder.emit_instruction(f"store volatile i8 0, {dynamic_slot}")
    saved_stack_pointer = builder.emit_call("ptr", "@llvm.stacksave")
    builder.emit_call(
        "void",
        "@llvm.stackrestore",
        builder.emit_call("ptr", "@llvm.ptrmask", create_pointer("%stack_top"), create_i64(-16)),
    )
    builder.emit_call("void", "%function", *_KERNEL_PARAMETERS)
    builder.emit_call("void", "@llvm.stackrestore", saved_stack_pointer)
    builder.emit_instruction("ret void")
    return builder


def _define_create_keys() -> FunctionBuilder:
    builder = FunctionBuilder("internal void @texpr.create_stack_keys()")
    for bound in (_LOWER_BOUND, _UPPER_BOUND):
        builder.emit_call("i32", "@pthread_key_create", builder.emit_gep(_STACK_BOUND_KEYS, "i32", bound), NULL)
    builder.emit_instruction("ret void")
    return builder


def emit_delete_stack_keys(builder: FunctionBuilder) -> None:
    """Emit the deletion of the pthread keys, which repeated loading of a shared library would otherwise exhaust."""
    for bound in (_LOWER_BOUND, _UPPER_BOUND):
        key = builder.emit_load("i32", _STACK_BOUND_KEYS, bound)
        builder.emit_instruction(f"store i32 -1, {builder.emit_gep(_STACK_BOUND_KEYS, 'i32', bound)}")
        builder.emit_call("i32", "@pthread_key_delete", key)


def _emit_load_stack_bound(builder: FunctionBuilder, bound: int) -> Value:
    return builder.emit_call("ptr", "@pthread_getspecific", builder.emit_load("i32", _STACK_BOUND_KEYS, bound))


def _emit_record_stack_bounds(builder: FunctionBuilder) -> None:
    """Emit code that records the thread's stack bounds, or an empty range if libc cannot report them."""
    attributes, stack_address_slot, stack_size_slot = (
        builder.emit_alloca(f"[{THREAD_ATTRIBUTES_WORDS} x i64]"),
        builder.emit_alloca("ptr"),
        builder.emit_alloca("i64"),
    )
    builder.emit_store(create_i64(1), stack_address_slot)
    builder.emit_store(create_i64(0), stack_size_slot)
    error_code = builder.emit_call("i32", "@pthread_getattr_np", builder.emit_call("i64", "@pthread_self"), attributes)
    with builder.emit_if(builder.emit_binary_op("icmp eq", error_code, 0)):
        builder.emit_call("i32", "@pthread_attr_getstack", attributes, stack_address_slot, stack_size_slot)
        builder.emit_call("i32", "@pthread_attr_destroy", attributes)
    stack_start = builder.emit_load("ptr", stack_address_slot)
    for bound, address in (
        (_LOWER_BOUND, stack_start),
        (_UPPER_BOUND, builder.emit_gep(stack_start, "i8", builder.emit_load("i64", stack_size_slot))),
    ):
        builder.emit_call("i32", "@pthread_setspecific", builder.emit_load("i32", _STACK_BOUND_KEYS, bound), address)


def _define_has_free_stack() -> FunctionBuilder:
    """Define `texpr_has_free_stack`.

    It returns false for a stack pointer outside the thread's bounds, which belongs to a coroutine with an unknown stack
    size.
    """
    builder = FunctionBuilder("i32 @texpr_has_free_stack()")
    builder.emit_call(
        "i32", "@pthread_once", create_pointer("@texpr_stack_keys_once"), create_pointer("@texpr.create_stack_keys")
    )
    with builder.emit_if(builder.emit_binary_op("icmp eq", _emit_load_stack_bound(builder, _LOWER_BOUND), NULL)):
        _emit_record_stack_bounds(builder)
    stack_pointer = builder.emit_call("ptr", "@llvm.stacksave")
    is_above_lower_bound = builder.emit_binary_op(
        "icmp uge",
        stack_pointer,
        builder.emit_gep(_emit_load_stack_bound(builder, _LOWER_BOUND), "i8", MIN_FREE_STACK_BYTES),
    )
    is_below_upper_bound = builder.emit_binary_op(
        "icmp ult", stack_pointer, _emit_load_stack_bound(builder, _UPPER_BOUND)
    )
    has_free_stack = builder.emit_binary_op("and", is_above_lower_bound, is_below_upper_bound)
    builder.emit_instruction(f"ret {builder.emit_cast('zext', has_free_stack, 'i32')}")
    return builder


def _emit_temporary_stack_call(builder: FunctionBuilder, status_block: Value) -> None:
    stack = builder.emit_call("ptr", "@malloc", create_i64(STACK_BYTES))
    is_allocated = builder.emit_binary_op("icmp ne", stack, NULL)
    with builder.emit_if(builder.emit_binary_op("xor", is_allocated, 1)):
        builder.emit_store(create_i64(OUT_OF_MEMORY), status_block, StatusField.FAULT_CODE)
        builder.emit_store(create_i64(STACK_BYTES), status_block, StatusField.INDEX)
    with builder.emit_if(is_allocated):
        caller_stack_top = builder.emit_gep(builder.emit_call("ptr", "@llvm.stacksave"), "i8", -_SWITCH_FRAME_BYTES)
        builder.emit_store(caller_stack_top, status_block, StatusField.CALLER_STACK)
        stack_top = builder.emit_gep(stack, "i8", STACK_BYTES)
        builder.emit_call("void", "@texpr.call_on_stack", stack_top, "ptr %kernel", *_KERNEL_PARAMETERS)
        builder.emit_call("void", "@free", stack)


def _define_launch(is_arm: bool) -> FunctionBuilder:
    """Define `texpr_launch_kernel`.

    It is `noinline`, so that LLVM cannot move the kernel's arithmetic across writes to the control register.
    """
    builder = SystemFunctionBuilder(
        f"void @texpr_launch_kernel(ptr %kernel, {', '.join(_KERNEL_PARAMETERS)}) noinline", is_arm
    )
    status_block = create_pointer("%status")
    builder.emit_store(builder.emit_reset_float_control(), status_block, StatusField.FLOAT_CONTROL)
    has_free_stack = builder.emit_binary_op("icmp ne", builder.emit_call("i32", "@texpr_has_free_stack"), 0)
    with builder.emit_if(has_free_stack):
        builder.emit_call("void", "%kernel", *_KERNEL_PARAMETERS)
    with builder.emit_if(builder.emit_binary_op("xor", has_free_stack, 1)):
        _emit_temporary_stack_call(builder, status_block)
    builder.emit_restore_float_control(builder.emit_load("i64", status_block, StatusField.FLOAT_CONTROL))
    builder.emit_instruction("ret void")
    return builder


def generate_launch_ir(is_arm: bool) -> str:
    functions = _define_call_on_stack(), _define_create_keys(), _define_has_free_stack(), _define_launch(is_arm)
    return "".join(map(str, functions)) + _DECLARATIONS
