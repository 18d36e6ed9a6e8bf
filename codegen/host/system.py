"""CPU and libc primitives for the runtime's LLVM IR."""

from texpr.codegen.host.llvm_builder import FunctionBuilder, Value, create_i32, create_i64

STACK_BYTES = 8 * 2**20
"""The size of a worker thread's stack and of a temporary stack. It equals the usual limit for the main thread."""
MIN_FREE_STACK_BYTES = 2 * 2**20
"""The free stack size below which a thread runs kernels and the compiler on another stack."""
CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE = 1, 6
THREAD_ATTRIBUTES_WORDS = 16
"""An upper bound on the size of a `pthread_attr_t`, in 64-bit words."""

_DEFAULT_MXCSR, _MXCSR_EXCEPTION_FLAGS = 0x1F80, 0x3F

LIBC_DECLARATIONS = """
declare noalias ptr @malloc(i64)
declare void @free(ptr)
declare i32 @clock_gettime(i32, ptr)
"""
"""The functions that both kernels and the runtime call. A module may declare each only once."""


class SystemFunctionBuilder(FunctionBuilder):
    """Builds a runtime function for x86-64 or AArch64."""

    def __init__(self, header: str, is_arm: bool) -> None:
        super().__init__(header)
        self.is_arm = is_arm

    def emit_pause(self) -> None:
        self.emit_instruction(
            "call void @llvm.aarch64.hint(i32 1)" if self.is_arm else "call void @llvm.x86.sse2.pause()"
        )

    def emit_read_float_control(self) -> Value:
        if self.is_arm:
            return self.emit_call("i64", "@llvm.aarch64.get.fpcr")
        register_slot = self.emit_alloca("i32")
        self.emit_call("void", "@llvm.x86.sse.stmxcsr", register_slot)
        return self.emit_cast("zext", self.emit_load("i32", register_slot), "i64")

    def emit_write_float_control(self, control_word: Value) -> None:
        if self.is_arm:
            self.emit_call("void", "@llvm.aarch64.set.fpcr", control_word)
            return
        register_slot = self.emit_alloca("i32")
        self.emit_store(self.emit_cast("trunc", control_word, "i32"), register_slot)
        self.emit_call("void", "@llvm.x86.sse.ldmxcsr", register_slot)

    def emit_reset_float_control(self) -> Value:
        """Select round-to-nearest, subnormal support and no traps. Return the previous control register value."""
        control_word = self.emit_read_float_control()
        with self.emit_if(self._emit_nondefault_control_test(control_word)):
            self.emit_write_float_control(create_i64(0 if self.is_arm else _DEFAULT_MXCSR))
        return control_word

    def emit_restore_float_control(self, control_word: Value) -> None:
        """Restore `control_word`, a value that `emit_reset_float_control` returned."""
        with self.emit_if(self._emit_nondefault_control_test(control_word)):
            self.emit_write_float_control(control_word)

    def _emit_nondefault_control_test(self, control_word: Value) -> Value:
        if self.is_arm:
            return self.emit_binary_op("icmp ne", control_word, 0)
        return self.emit_binary_op(
            "icmp ne", self.emit_binary_op("and", control_word, ~_MXCSR_EXCEPTION_FLAGS), _DEFAULT_MXCSR
        )


def emit_read_clock(builder: FunctionBuilder, clock_id: int) -> Value:
    """Emit a read of the clock `clock_id`, in nanoseconds."""
    timespec = builder.emit_alloca("[2 x i64]")
    builder.emit_call("i32", "@clock_gettime", create_i32(clock_id), timespec)
    return builder.emit_binary_op(
        "add",
        builder.emit_binary_op("mul", builder.emit_load("i64", timespec), 10**9),
        builder.emit_load("i64", timespec, 1),
    )


def emit_atomic_load(builder: FunctionBuilder, address: Value, ordering: str = "monotonic") -> Value:
    return builder.emit_value("i64", 1, f"load atomic i64, {address} {ordering}, align 8")
