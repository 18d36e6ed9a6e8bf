"""Generates the LLVM IR of the thread pool, which uses pthreads.

Each thread has a mailbox. The caller splits a loop into equal shares, and posts one to each mailbox. A thread claims
its own share one chunk at a time, and then steals the unclaimed chunks of the others. So an even loop keeps its static
shares, and each core reuses its cached data, while an uneven loop is balanced. A call completes even if the workers are
blocked, could not be created, or do not exist after a `fork`. If the pool is busy, the caller runs its loop serially.

A *surplus* worker is one whose index is at least the number of CPUs. It never spins, and only a long loop wakes it. In
a short loop, the other threads steal its share.
"""

from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i64, create_pointer
from texpr.codegen.host.system import (
    CLOCK_MONOTONIC,
    STACK_BYTES,
    THREAD_ATTRIBUTES_WORDS,
    SystemFunctionBuilder,
    emit_atomic_load,
    emit_read_clock,
)
from texpr.limits import MAX_THREADS

_IDLE, _PENDING, _RUNNING, _STOPPED = 0, 1, 2, 3
_MAX_SPIN_COUNT = 20_000
"""The spin count before a worker blocks. It takes a few hundred microseconds, about ten typical kernel calls."""
_LONG_SHARE_NANOSECONDS = 500_000
"""The share duration above which surplus workers are woken. A wakeup and context switch cost a few percent of it."""
_CHUNKS_PER_SHARE = 8
_CPU_SET_WORD_COUNT = 128

# Mailbox fields are identified by word offset. Mailbox 0 belongs to the caller, and also stores the state of the pool.
_MAILBOX_WORD_COUNT = 64
_STATE, _TASK, _CLOSURE, _NEXT_ITERATION, _STOP, _IS_BLOCKED, _SHARE_COUNT, _CHUNK_LENGTH = range(8)
_THREAD, _CPU_COUNT, _IS_BUSY, _WORKER_COUNT, _MUTEX, _CONDITION = 8, 9, 48, 49, 16, 32
_STATE_BYTES = 8 * _MAILBOX_WORD_COUNT * MAX_THREADS

_DECLARATIONS = f"""
@texpr_mailboxes = global [{_STATE_BYTES} x i8] zeroinitializer, align 128
@texpr_threads = global i64 0
@texpr_worker_function = global ptr @texpr.worker
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @sched_getaffinity(i32, i64, ptr)
"""
_POOL = create_pointer("@texpr_mailboxes")


class _PoolBuilder(SystemFunctionBuilder):
    def emit_field_address(self, mailbox: Value, field: int) -> Value:
        return self.emit_gep(mailbox, "i64", field)

    def emit_mailbox_address(self, worker_index: Value) -> Value:
        return self.emit_gep(_POOL, f"[{_MAILBOX_WORD_COUNT} x i64]", worker_index)

    def emit_field_equality_test(self, mailbox: Value, field: int, value: int) -> Value:
        return self.emit_binary_op(
            "icmp eq", emit_atomic_load(self, self.emit_field_address(mailbox, field), "seq_cst"), value
        )

    def emit_atomic_store(self, mailbox: Value, field: int, value: int, ordering: str = "seq_cst") -> None:
        self.emit_instruction(
            f"store atomic i64 {value}, {self.emit_field_address(mailbox, field)} {ordering}, align 8"
        )

    def emit_compare_exchange(self, mailbox: Value, field: int, expected_value: int, desired_value: int) -> Value:
        exchange_result = self.emit_value(
            "{i64, i1}",
            1,
            f"cmpxchg {self.emit_field_address(mailbox, field)}, i64 {expected_value}, i64"
            f" {desired_value} seq_cst seq_cst",
        )
        return self.emit_value("i1", 1, f"extractvalue {exchange_result}, 1")

    def emit_wake_worker(self, mailbox: Value) -> None:
        with self.emit_if(self.emit_field_equality_test(mailbox, _IS_BLOCKED, 1)):
            self.emit_call("i32", "@pthread_mutex_lock", self.emit_field_address(mailbox, _MUTEX))
            self.emit_call("i32", "@pthread_cond_signal", self.emit_field_address(mailbox, _CONDITION))
            self.emit_call("i32", "@pthread_mutex_unlock", self.emit_field_address(mailbox, _MUTEX))


def _define_run_share() -> FunctionBuilder:
    """Define `texpr.run_share`, which claims and runs chunks from a mailbox until none is left."""
    builder, mailbox = FunctionBuilder("internal void @texpr.run_share(ptr %mailbox)"), create_pointer("%mailbox")
    counter_address = builder.emit_gep(mailbox, "i64", _NEXT_ITERATION)
    stop, chunk_length = (builder.emit_load("i64", mailbox, field) for field in (_STOP, _CHUNK_LENGTH))
    with builder.emit_infinite_loop() as exit_label:
        # Unlike the atomic addition, a load leaves the cache line of a finished share in the shared state.
        builder.emit_jump_if(
            builder.emit_binary_op("icmp sge", emit_atomic_load(builder, counter_address), stop), exit_label
        )
        chunk_start = builder.emit_value("i64", 1, f"atomicrmw add {counter_address}, {chunk_length} monotonic")
        builder.emit_jump_if(builder.emit_binary_op("icmp sge", chunk_start, stop), exit_label)
        chunk_stop = builder.emit_intrinsic("smin", builder.emit_binary_op("add", chunk_start, chunk_length), stop)
        task, closure = (builder.emit_load("ptr", mailbox, field) for field in (_TASK, _CLOSURE))
        builder.emit_call("void", task.name, closure, chunk_start, chunk_stop)
    builder.emit_instruction("ret void")
    return builder


def _emit_run_shares(builder: _PoolBuilder, first_index: Value, share_count: Value) -> None:
    """Emit a loop that runs the unclaimed chunks of every share, in cyclic order from `first_index`."""
    with builder.emit_counted_loop(first_index, builder.emit_binary_op("add", first_index, share_count)) as index:
        mailbox = builder.emit_mailbox_address(builder.emit_binary_op("urem", index, share_count))
        builder.emit_call("void", "@texpr.run_share", mailbox)


def _define_worker(is_arm: bool) -> FunctionBuilder:
    builder, worker_index = (
        _PoolBuilder("internal ptr @texpr.worker(i64 %worker_index)", is_arm),
        Value("i64", 1, "%worker_index"),
    )
    mailbox = builder.emit_mailbox_address(worker_index)
    builder.emit_reset_float_control()  # a thread inherits the floating-point state of its creator
    with builder.emit_infinite_loop() as exit_label:
        is_surplus = builder.emit_binary_op("icmp sge", worker_index, builder.emit_load("i64", mailbox, _CPU_COUNT))
        with builder.emit_counted_loop(
            create_i64(0), builder.emit_select(is_surplus, create_i64(0), create_i64(_MAX_SPIN_COUNT))
        ):
            builder.emit_jump_if(builder.emit_field_equality_test(mailbox, _STATE, _PENDING), "claim_share")
            builder.emit_pause()
        mutex = builder.emit_field_address(mailbox, _MUTEX)
        builder.emit_call("i32", "@pthread_mutex_lock", mutex)
        builder.emit_atomic_store(mailbox, _IS_BLOCKED, 1)
        with builder.emit_if(builder.emit_field_equality_test(mailbox, _STATE, _IDLE)):
            builder.emit_call("i32", "@pthread_cond_wait", builder.emit_field_address(mailbox, _CONDITION), mutex)
        builder.emit_atomic_store(mailbox, _IS_BLOCKED, 0)
        builder.emit_call("i32", "@pthread_mutex_unlock", mutex)
        builder.emit_jump_if(builder.emit_field_equality_test(mailbox, _STATE, _STOPPED), exit_label)
        builder.emit_jump("claim_share")
        builder.start_block("claim_share")
        with builder.emit_if(builder.emit_compare_exchange(mailbox, _STATE, _PENDING, _RUNNING)):
            _emit_run_shares(builder, worker_index, builder.emit_load("i64", mailbox, _SHARE_COUNT))
            builder.emit_atomic_store(mailbox, _STATE, _IDLE, "release")
    builder.emit_instruction("ret ptr null")
    return builder


def _define_count_cpus() -> FunctionBuilder:
    """Define `texpr.count_cpus`, which returns the size of the calling thread's affinity mask, or 1 on failure."""
    builder = FunctionBuilder("internal i64 @texpr.count_cpus()")
    affinity_mask, cpu_count_slot = builder.emit_alloca(f"[{_CPU_SET_WORD_COUNT} x i64]"), builder.emit_alloca("i64")
    builder.emit_store(create_i64(0), cpu_count_slot)
    error_code = builder.emit_call(
        "i32", "@sched_getaffinity", "i32 0", create_i64(8 * _CPU_SET_WORD_COUNT), affinity_mask
    )
    with (
        builder.emit_if(builder.emit_binary_op("icmp eq", error_code, 0)),
        builder.emit_counted_loop(create_i64(0), create_i64(_CPU_SET_WORD_COUNT)) as word_index,
    ):
        bit_count = builder.emit_intrinsic("ctpop", builder.emit_load("i64", affinity_mask, word_index))
        builder.emit_store(
            builder.emit_binary_op("add", builder.emit_load("i64", cpu_count_slot), bit_count), cpu_count_slot
        )
    builder.emit_instruction(
        f"ret {builder.emit_intrinsic('smax', builder.emit_load('i64', cpu_count_slot), create_i64(1))}"
    )
    return builder


def _emit_start_workers(builder: _PoolBuilder, share_count: Value) -> None:
    attributes = builder.emit_alloca(f"[{THREAD_ATTRIBUTES_WORDS} x i64]")
    with builder.emit_counted_loop(
        builder.emit_binary_op("add", builder.emit_load("i64", _POOL, _WORKER_COUNT), 1), share_count
    ) as worker_index:
        mailbox, cpu_count = builder.emit_mailbox_address(worker_index), builder.emit_call("i64", "@texpr.count_cpus")
        builder.emit_store(cpu_count, _POOL, _CPU_COUNT)
        builder.emit_store(cpu_count, mailbox, _CPU_COUNT)
        builder.emit_call("i32", "@pthread_mutex_init", builder.emit_field_address(mailbox, _MUTEX), NULL)
        builder.emit_call("i32", "@pthread_cond_init", builder.emit_field_address(mailbox, _CONDITION), NULL)
        builder.emit_call("i32", "@pthread_attr_init", attributes)
        builder.emit_call("i32", "@pthread_attr_setstacksize", attributes, create_i64(STACK_BYTES))
        # Loading the function from a global ensures that it is in the shared library that owns the mailboxes.
        function, argument = (
            builder.emit_load("ptr", create_pointer("@texpr_worker_function")),
            builder.emit_cast("inttoptr", worker_index, "ptr"),
        )
        error_code = builder.emit_call(
            "i32", "@pthread_create", builder.emit_field_address(mailbox, _THREAD), attributes, function, argument
        )
        builder.emit_call("i32", "@pthread_attr_destroy", attributes)
        with builder.emit_if(builder.emit_binary_op("icmp ne", error_code, 0)):
            builder.emit_store(create_i64(0), mailbox, _THREAD)
        builder.emit_store(worker_index, _POOL, _WORKER_COUNT)


def _define_run_parallel(is_arm: bool) -> FunctionBuilder:
    """Define `texpr_run_parallel`. The first word of its `closure` is the address of the call's status block."""
    builder = _PoolBuilder("void @texpr_run_parallel(ptr %task, ptr %closure, i64 %start, i64 %stop)", is_arm)
    start, stop, closure = Value("i64", 1, "%start"), Value("i64", 1, "%stop"), create_pointer("%closure")
    trip_count = builder.emit_binary_op("sub", stop, start)
    share_count = builder.emit_intrinsic("smin", trip_count, builder.emit_load("i64", create_pointer("@texpr_threads")))
    builder.emit_jump_if(builder.emit_binary_op("icmp sle", share_count, 1), "run_serially")
    builder.emit_jump_if(
        builder.emit_binary_op("xor", builder.emit_compare_exchange(_POOL, _IS_BUSY, 0, 1), 1), "run_serially"
    )
    _emit_start_workers(builder, share_count)
    cpu_count, start_time_slot = builder.emit_load("i64", _POOL, _CPU_COUNT), builder.emit_alloca("i64")
    has_surplus_workers = builder.emit_binary_op("icmp sgt", share_count, cpu_count)

    _emit_post_shares(builder, trip_count, share_count)
    with builder.emit_counted_loop(create_i64(1), share_count) as worker_index:
        mailbox = builder.emit_mailbox_address(worker_index)
        builder.emit_atomic_store(mailbox, _STATE, _PENDING)
        with builder.emit_if(builder.emit_binary_op("icmp slt", worker_index, cpu_count)):
            builder.emit_wake_worker(mailbox)
    with builder.emit_if(has_surplus_workers):
        builder.emit_store(emit_read_clock(builder, CLOCK_MONOTONIC), start_time_slot)
        builder.emit_call("void", "@texpr.run_share", _POOL)
        elapsed_nanoseconds = builder.emit_binary_op(
            "sub", emit_read_clock(builder, CLOCK_MONOTONIC), builder.emit_load("i64", start_time_slot)
        )
        is_long_share = builder.emit_binary_op("icmp sgt", elapsed_nanoseconds, _LONG_SHARE_NANOSECONDS)
        with builder.emit_if(is_long_share), builder.emit_counted_loop(cpu_count, share_count) as worker_index:
            builder.emit_wake_worker(builder.emit_mailbox_address(worker_index))
    _emit_run_shares(builder, create_i64(0), share_count)
    _emit_wait_for_workers(builder, share_count, closure)
    builder.emit_atomic_store(_POOL, _IS_BUSY, 0, "release")
    builder.emit_instruction("ret void")
    builder.start_block("run_serially")
    builder.emit_call("void", "%task", closure, start, stop)
    builder.emit_instruction("ret void")
    return builder


def _emit_post_shares(builder: _PoolBuilder, trip_count: Value, share_count: Value) -> None:
    """Emit the stores that describe every share. They precede any wakeup, since a worker reads all mailboxes."""

    def emit_share_start(share_index: Value) -> Value:
        offset = builder.emit_binary_op("udiv", builder.emit_binary_op("mul", trip_count, share_index), share_count)
        return builder.emit_binary_op("add", Value("i64", 1, "%start"), offset)

    chunk_count = builder.emit_binary_op("mul", share_count, _CHUNKS_PER_SHARE)
    chunk_length = builder.emit_binary_op(
        "add", builder.emit_binary_op("udiv", builder.emit_binary_op("sub", trip_count, 1), chunk_count), 1
    )
    with builder.emit_counted_loop(create_i64(0), share_count) as share_index:
        values_by_field = {
            _TASK: create_pointer("%task"),
            _CLOSURE: create_pointer("%closure"),
            _NEXT_ITERATION: emit_share_start(share_index),
            _STOP: emit_share_start(builder.emit_binary_op("add", share_index, 1)),
            _SHARE_COUNT: share_count,
            _CHUNK_LENGTH: chunk_length,
        }
        for field, value in values_by_field.items():
            builder.emit_store(value, builder.emit_mailbox_address(share_index), field)


def _emit_wait_for_workers(builder: _PoolBuilder, share_count: Value, closure: Value) -> None:
    """Emit code that cancels the workers that have not started, and waits for the others."""
    with builder.emit_counted_loop(create_i64(1), share_count) as worker_index:
        mailbox = builder.emit_mailbox_address(worker_index)
        with builder.emit_if(builder.emit_field_equality_test(mailbox, _STATE, _PENDING)):
            builder.emit_compare_exchange(mailbox, _STATE, _PENDING, _IDLE)
    with (
        builder.emit_counted_loop(create_i64(1), share_count) as worker_index,
        builder.emit_infinite_loop() as exit_label,
    ):
        with builder.emit_counted_loop(create_i64(0), create_i64(_MAX_SPIN_COUNT // 10)):
            builder.emit_jump_if(
                builder.emit_field_equality_test(builder.emit_mailbox_address(worker_index), _STATE, _IDLE), exit_label
            )
            builder.emit_pause()
        builder.emit_call("i1", "@texpr_poll", builder.emit_load("ptr", closure))
        builder.emit_call("i32", "@sched_yield")


def _define_reset_pool() -> FunctionBuilder:
    """Define `texpr_reset_pool`, which clears the pool's state in a forked child process, where no workers exist."""
    builder = FunctionBuilder("void @texpr_reset_pool()")
    builder.emit_call("void", "@llvm.memset", _POOL, "i8 0", create_i64(_STATE_BYTES), "i1 false")
    builder.emit_instruction("ret void")
    return builder


def _define_stop_workers(is_arm: bool) -> FunctionBuilder:
    """Define `texpr_stop_workers`. The next parallel loop restarts the workers.

    A busy pool is not stopped: its code is in use, so it is not being unloaded.
    """
    builder = _PoolBuilder("void @texpr_stop_workers()", is_arm)
    with builder.emit_if(builder.emit_compare_exchange(_POOL, _IS_BUSY, 0, 1)):
        thread_count = builder.emit_binary_op("add", builder.emit_load("i64", _POOL, _WORKER_COUNT), 1)
        with builder.emit_counted_loop(create_i64(1), thread_count) as worker_index:
            builder.emit_atomic_store(builder.emit_mailbox_address(worker_index), _STATE, _STOPPED)
            builder.emit_wake_worker(builder.emit_mailbox_address(worker_index))
        with builder.emit_counted_loop(create_i64(1), thread_count) as worker_index:
            thread = builder.emit_load("i64", builder.emit_mailbox_address(worker_index), _THREAD)
            with builder.emit_if(builder.emit_binary_op("icmp ne", thread, 0)):
                builder.emit_call("i32", "@pthread_join", thread, NULL)
            builder.emit_atomic_store(builder.emit_mailbox_address(worker_index), _STATE, _IDLE)
        builder.emit_store(create_i64(0), _POOL, _WORKER_COUNT)
        builder.emit_atomic_store(_POOL, _IS_BUSY, 0, "release")
    builder.emit_instruction("ret void")
    return builder


def generate_pool_ir(is_arm: bool) -> str:
    functions = _define_worker(is_arm), _define_run_parallel(is_arm), _define_stop_workers(is_arm)
    return (
        "".join(map(str, (*functions, _define_run_share(), _define_count_cpus(), _define_reset_pool()))) + _DECLARATIONS
    )
