"""Emits a loop nest as an LLVM module.

`texpr.kernel(arrays, constants, sizes, status)` takes pointers to the inputs and then the outputs, pointers to the
constants, the sizes, and the call's status block.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, groupby

from texpr.codegen.host.arithmetic import LIBM_FUNCTIONS
from texpr.codegen.host.frame import find_outer_accumulators, plan_frame
from texpr.codegen.host.llvm_builder import NULL, FunctionBuilder, Value, create_i64, create_pointer
from texpr.codegen.host.memory import PADDING_BYTES, Storage, get_storage_type, intersect_masks
from texpr.codegen.host.module_splitting import CompressedRoutine, ModuleSource
from texpr.codegen.host.passes import MODULE_PASSES, NEST_PASSES
from texpr.codegen.host.polling import PollEmitter
from texpr.codegen.host.status import OUT_OF_MEMORY, StatusField
from texpr.codegen.host.system import CLOCK_MONOTONIC, LIBC_DECLARATIONS, emit_read_clock
from texpr.codegen.host.target import Host
from texpr.codegen.host.values import ExpressionEmitter
from texpr.errors import create_unsupported_statement_error
from texpr.ir.dtypes import INT64
from texpr.ir.expr import (
    Buffer,
    Load,
    Node,
    Var,
    collect_loads,
    create_conjunction,
    create_short_circuit_and,
    create_value_variable,
    sort_nodes,
    split_conjuncts,
)
from texpr.ir.layout import compute_flat_offset
from texpr.ir.pass_manager import run_passes
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    Prefetch,
    Program,
    Stmt,
    TargetStatement,
    While,
    collect_expressions,
    collect_written_buffers,
    iterate_statements,
)
from texpr.limits import MAX_LANES
from texpr.progress import report_progress
from texpr.schedule.passes.outlining import OutlinedCall
from texpr.schedule.target import CACHE_LINE_BYTES

TIMERS_SYMBOL = "texpr.timers"

_STATUS_BLOCK = create_pointer("%status")
_PRELUDE = f"""
@texpr.zeros = internal constant [{MAX_LANES * 8} x i8] zeroinitializer, align 64
declare void @texpr_run_parallel(ptr, ptr, i64, i64)
declare i1 @texpr_poll(ptr) cold nounwind memory(argmem: readwrite, inaccessiblemem: readwrite)
{LIBC_DECLARATIONS}
attributes #0 = {{ nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "no-builtins" }}
""" + "".join(
    f"declare {value_type} @{name}{suffix}({', '.join([value_type] * (2 if name == 'pow' else 1))})"
    " nounwind memory(none)\n"
    for name in LIBM_FUNCTIONS
    for value_type, suffix in (("float", "f"), ("double", ""))
)


@dataclass(frozen=True, eq=False)
class TimerStatement(TargetStatement):
    """Starts or stops a nanosecond timer in the array `TIMERS_SYMBOL`. It is not thread-safe."""

    timer_index: int
    is_start: bool
    timer_count: int = 0  # the number of timers in the program


def _create_nest_program(nest: For, outer_buffers: Collection[Buffer]) -> Program:
    """Return the program that runs `nest`, with `outer_buffers` as its parameters."""
    written_buffers = collect_written_buffers([nest])
    sources = tuple(buffer for buffer in outer_buffers if buffer not in written_buffers)
    return Program(sources, tuple(buffer for buffer in outer_buffers if buffer in written_buffers), (), (nest,))


def _hoist_uniform_conditions(guard: If, lane_var: Var | None) -> If:
    """Move the conditions of `guard` that do not depend on `lane_var` into an outer `If`.

    An accumulator whose inactive lanes are ignored is stored without a mask, so a condition that skips a term of the
    reduction must be a branch.
    """
    if (
        lane_var not in guard.cond.free_variables
        or guard.else_body
        or not any(buffer.ignores_inactive_lanes for buffer in collect_written_buffers(guard.body))
    ):
        return guard
    uniform_conds = [
        cond for cond in split_conjuncts(guard.cond) if lane_var not in cond.free_variables and not cond.has_load
    ]
    varying_cond = reduce(
        create_short_circuit_and, (cond for cond in split_conjuncts(guard.cond) if cond not in uniform_conds)
    )
    return If(create_conjunction(uniform_conds), (If(varying_cond, guard.body),)) if uniform_conds else guard


class ModuleBuilder:
    def __init__(
        self, host: Host, program: Program, arrays: Sequence[Buffer], constants: Sequence[Buffer], sizes: Sequence[Var]
    ) -> None:
        self.host = host
        self.functions: list[FunctionBuilder] = []
        self.access_descriptions: list[str] = []
        self.timer_count = max(
            (stmt.timer_count for stmt in iterate_statements(program.body) if isinstance(stmt, TimerStatement)),
            default=0,
        )
        self._routines: list[CompressedRoutine] = []
        self._nest_function_names: dict[For, str] = {}
        self._name_counter = count()
        program = run_passes(MODULE_PASSES, program)
        self._nest_count = len({stmt.nest for stmt in program.body if isinstance(stmt, OutlinedCall)})
        report_progress("optimizing loops")
        body = run_passes(NEST_PASSES, program).body
        builder = self.add_function("void @texpr.kernel(ptr %arrays, ptr %constants, ptr %sizes, ptr %status)")
        storage = {
            buffer: Storage(builder.emit_load("ptr", create_pointer("%arrays"), i)) for i, buffer in enumerate(arrays)
        }
        storage |= {
            buffer: Storage(builder.emit_load("ptr", create_pointer("%constants"), i))
            for i, buffer in enumerate(constants)
        }
        variable_values = {var: builder.emit_load("i64", create_pointer("%sizes"), i) for i, var in enumerate(sizes)}
        self.emit_body_call(builder, body, storage, variable_values)
        builder.emit_instruction("ret void")

    def create_source(self) -> ModuleSource:
        timers_definition = f"@{TIMERS_SYMBOL} = weak global [{self.timer_count} x i64] zeroinitializer"
        return ModuleSource(
            "\n".join(map(str, self.functions)), self._routines, _PRELUDE + timers_definition * (self.timer_count > 0)
        )

    def create_unique_name(self, prefix: str) -> str:
        return f"@{prefix}.{next(self._name_counter)}"

    def add_function(self, header: str) -> FunctionBuilder:
        self.functions.append(FunctionBuilder(f"{header} #0"))
        return self.functions[-1]

    def emit_body_call(
        self, caller: FunctionBuilder, body: Block, storage: dict[Buffer, Storage], variable_values: dict[Var, Value]
    ) -> None:
        # LLVM would optimize an inlined body a second time, which takes a fifth of the build time.
        name = self._define_function(body, storage, list(variable_values), " noinline")
        caller.emit_call(
            "void",
            name,
            *(buffer_storage.base_address for buffer_storage in storage.values()),
            *variable_values.values(),
            _STATUS_BLOCK,
        )

    def emit_nest_call(self, caller: FunctionBuilder, nest: For, storage: dict[Buffer, Storage]) -> None:
        if nest not in self._nest_function_names:
            report_progress("optimizing loops", len(self._nest_function_names), self._nest_count)
            first_function_index = len(self.functions)
            body = run_passes(NEST_PASSES, _create_nest_program(nest, storage)).body
            self._nest_function_names[nest] = self._define_function(body, storage, [])
            self._routines.append(CompressedRoutine(self.functions[first_function_index:]))
            del self.functions[first_function_index:]
        caller.emit_call(
            "void",
            self._nest_function_names[nest],
            *(buffer_storage.base_address for buffer_storage in storage.values()),
            _STATUS_BLOCK,
        )

    def _define_function(
        self, body: Block, storage: dict[Buffer, Storage], variables: Sequence[Var], attributes: str = ""
    ) -> str:
        """Define a function for `body` and return its name. Only function parameters can be declared `noalias`."""
        function_name = self.create_unique_name("body")
        pointers = {buffer: create_pointer(f"%buffer{i}") for i, buffer in enumerate(storage)}
        index_parameters = {var: Value("i64", 1, f"%index{i}") for i, var in enumerate(variables)}
        parameters = [
            *(f"ptr noalias {value.name}" for value in pointers.values()),
            *map(str, index_parameters.values()),
        ]
        header = f"internal void {function_name}({', '.join([*parameters, str(_STATUS_BLOCK)])}){attributes}"
        emitter = _StatementEmitter(self, self.add_function(header))
        emitter.storage.update(
            {buffer: Storage(address, storage[buffer].is_temporary) for buffer, address in pointers.items()}
        )
        with emitter.expression_emitter.enter_scope(index_parameters):
            emitter.emit_function(body)
        return function_name


class _StatementEmitter:
    def __init__(self, module_builder: ModuleBuilder, builder: FunctionBuilder) -> None:
        self.module_builder, self.builder = module_builder, builder
        self.expression_emitter = ExpressionEmitter(builder, module_builder.host)
        self.storage = self.expression_emitter.memory_emitter.storage
        self.poll_emitter = PollEmitter(self.expression_emitter, exit_label="release")

    def emit_function(self, body: Block) -> None:
        builder, frame_layout = self.builder, plan_frame(body)
        machine = self.module_builder.host.machine
        spilled_buffers = find_outer_accumulators(body, machine.register_count * machine.vector_bytes)
        for buffer in frame_layout.stack_buffers:
            padded_length = (buffer.element_count or 0) + PADDING_BYTES // buffer.dtype.size_bytes
            base_address = builder.emit_alloca(f"[{padded_length} x {get_storage_type(buffer)}]", alignment=64)
            # The lifetime marker disables the tree merge in LLVM 22's SROA, which creates invalid IR from out-of-order
            # stores.
            builder.emit_call("void", "@llvm.lifetime.start", base_address)
            self.storage[buffer] = Storage(
                base_address, is_temporary=True, is_private=True, is_spilled=buffer in spilled_buffers
            )
        heap_pointer = self._emit_heap_allocation(frame_layout.heap_slots) if frame_layout.heap_slots else None
        self.emit_block(body)
        builder.emit_jump("release")
        builder.start_block("release")
        if heap_pointer is not None:
            builder.emit_call("void", "@free", heap_pointer)
        builder.emit_jump("exit")
        builder.start_block("exit")
        builder.emit_instruction("ret void")

    def _emit_heap_allocation(self, slots: Sequence[Sequence[Buffer]]) -> Value:
        """Emit one heap allocation for all `slots`. Byte counts saturate, so an overflow makes `malloc` fail."""
        builder, total_bytes, offsets = self.builder, create_i64(0), []
        for slot in slots:
            offsets.append(total_bytes)
            slot_bytes = create_i64(0)
            for buffer in slot:
                buffer_bytes = create_i64(buffer.dtype.size_bytes)
                for extent in self.expression_emitter.emit_expressions(buffer.shape):
                    buffer_bytes = builder.emit_call(
                        "i64",
                        "@llvm.umul.fix.sat",
                        buffer_bytes,
                        builder.emit_intrinsic("smax", extent, create_i64(0)),
                        "i32 0",
                    )
                slot_bytes = builder.emit_intrinsic("umax", slot_bytes, buffer_bytes)
            padded_bytes = builder.emit_binary_op(
                "and", builder.emit_intrinsic("uadd.sat", slot_bytes, create_i64(PADDING_BYTES + 63)), -64
            )
            total_bytes = builder.emit_intrinsic("uadd.sat", total_bytes, padded_bytes)
        total_bytes = builder.emit_intrinsic("umin", total_bytes, create_i64(2**62))
        # glibc's aligned_alloc trims the ends of a block, so the freed block can be too small for the next call. Align
        # the result of malloc instead.
        heap_pointer = builder.emit_call("ptr", "@malloc", builder.emit_binary_op("add", total_bytes, 63))
        is_allocation_failure = builder.emit_binary_op("icmp eq", heap_pointer, NULL)
        with builder.emit_if(is_allocation_failure):
            self._emit_fault(OUT_OF_MEMORY, total_bytes, total_bytes)
        builder.emit_jump_if(is_allocation_failure, "exit")
        aligned_address = builder.emit_call(
            "ptr", "@llvm.ptrmask", builder.emit_gep(heap_pointer, "i8", 63), create_i64(-64)
        )
        for slot, offset in zip(slots, offsets):
            self.storage.update(
                dict.fromkeys(slot, Storage(builder.emit_gep(aligned_address, "i8", offset), is_temporary=True))
            )
        return heap_pointer

    def _emit_fault(self, fault_code: int, index: Value, extent: Value) -> None:
        """Emit code that records `fault_code` in the status block, unless any thread has already recorded a fault."""
        builder = self.builder
        exchange_result = builder.emit_value(
            "{i64, i1}", 1, f"cmpxchg {_STATUS_BLOCK}, i64 0, i64 {fault_code} seq_cst seq_cst"
        )
        with builder.emit_if(builder.emit_value("i1", 1, f"extractvalue {exchange_result}, 1")):
            builder.emit_store(index, _STATUS_BLOCK, StatusField.INDEX)
            builder.emit_store(extent, _STATUS_BLOCK, StatusField.EXTENT)

    def emit_block(self, body: Block) -> None:
        for is_straight_line, stmt_group in groupby(body, lambda stmt: isinstance(stmt, Assign | Allocate)):
            stmts = list(stmt_group)
            for stmt in stmts:
                self.emit_statement(stmt)
            if is_straight_line:
                self.expression_emitter.emit_assignments([stmt for stmt in stmts if isinstance(stmt, Assign)])

    def _emit_scoped_block(self, body: Block, variable_values: dict[Var, Value] | None = None) -> None:
        with self.expression_emitter.enter_scope(variable_values):
            self.emit_block(body)

    def emit_statement(self, stmt: Stmt) -> None:
        builder, expression_emitter = self.builder, self.expression_emitter
        match stmt:
            case Allocate():
                self.storage[stmt.buffer] = replace(self.storage[stmt.buffer], mask=expression_emitter.mask)
            case For(kind="vectorized") if stmt.trip_count is not None and stmt.trip_count > 1:
                with expression_emitter.enter_vector_loop(stmt.var, stmt.trip_count):
                    self.emit_block(stmt.body)
            case For(kind="parallel"):
                self._emit_parallel_loop(stmt)
                self.poll_emitter.emit_call_poll()
            case For():
                self._emit_serial_loop(stmt)
            case While():
                with builder.emit_infinite_loop() as exit_label, expression_emitter.enter_scope():
                    builder.emit_jump_if(builder.emit_binary_op("xor", self._emit_condition(stmt.cond), 1), exit_label)
                    self.emit_block(stmt.body)
                    self.poll_emitter.emit_block_poll(stmt.body)
            case If():
                stmt = _hoist_uniform_conditions(stmt, expression_emitter.lane_var)
                cond = self._emit_condition(stmt.cond)
                self._emit_conditional_block(cond, stmt.body)
                if stmt.else_body:
                    self._emit_conditional_block(builder.emit_binary_op("xor", cond, 1), stmt.else_body)
            case BoundsCheck():
                self._emit_bounds_check(stmt)
            case Prefetch():
                self._emit_prefetch(stmt.element)
            case TimerStatement():
                self._emit_timer(stmt)
            case OutlinedCall():
                self.module_builder.emit_nest_call(
                    builder,
                    stmt.nest,
                    {
                        parameter_buffer: self.storage[argument_buffer]
                        for parameter_buffer, argument_buffer in stmt.buffers.items()
                    },
                )
                self.poll_emitter.emit_call_poll()
            case Assign():
                pass  # `emit_block` emits consecutive assignments together
            case _:
                raise create_unsupported_statement_error("the host back end", stmt)

    def _emit_serial_loop(self, loop: For) -> None:
        self.poll_emitter.emit_loop(loop, lambda index: self._emit_scoped_block(loop.body, {loop.var: index}))

    def _emit_timer(self, timer: TimerStatement) -> None:
        builder, timers = self.builder, create_pointer(f"@{TIMERS_SYMBOL}")
        nanoseconds = emit_read_clock(builder, CLOCK_MONOTONIC)
        total_nanoseconds = builder.emit_binary_op(
            "sub" if timer.is_start else "add", builder.emit_load("i64", timers, timer.timer_index), nanoseconds
        )
        builder.emit_store(total_nanoseconds, timers, timer.timer_index)

    def _emit_condition(self, cond: Node) -> Value:
        """Emit `cond`, frozen if it contains a load.

        An uninitialized temporary may control a branch whose results are unused, and a branch on an undefined value is
        undefined behavior in LLVM.
        """
        (value,) = self.expression_emitter.emit_expressions([cond])
        return self.builder.emit_value("i1", value.lane_count, f"freeze {value}") if cond.has_load else value

    def _emit_conditional_block(self, cond: Value, body: Block) -> None:
        builder, expression_emitter, outer_mask = self.builder, self.expression_emitter, self.expression_emitter.mask
        if cond.lane_count == 1:
            with builder.emit_if(cond):
                self._emit_scoped_block(body)
            return
        mask = intersect_masks(builder, outer_mask, cond)
        assert mask is not None
        expression_emitter.mask = outer_mask if all(cond.constant_lanes or [False]) else mask
        if mask.constant_lanes is None and any(isinstance(stmt, For) for stmt in iterate_statements(body)):
            with builder.emit_if(builder.emit_any_lane_test(mask)):
                self._emit_scoped_block(body)
        elif any(mask.constant_lanes or [True]):
            self.emit_block(body)
        expression_emitter.mask = outer_mask

    def _emit_bounds_check(self, check: BoundsCheck) -> None:
        builder, access_descriptions = self.builder, self.module_builder.access_descriptions
        if check.access_description not in access_descriptions:
            access_descriptions.append(check.access_description)
        failure_mask, index, extent = self.expression_emitter.emit_expressions(
            [check.failure_cond, check.index, check.extent], is_unconditional=False
        )
        failure_mask = intersect_masks(builder, self.expression_emitter.mask, failure_mask) or failure_mask
        with builder.emit_if(builder.emit_any_lane_test(failure_mask)):
            if index.lane_count > 1:
                failure_bitmask = builder.emit_bitmask(builder.emit_splat(failure_mask, index.lane_count))
                lane = builder.emit_call(failure_bitmask.element_type, "@llvm.cttz", failure_bitmask, "i1 false")
                index = builder.emit_value("i64", 1, f"extractelement {index}, {lane}")
            self._emit_fault(access_descriptions.index(check.access_description) + 1, index, extent)

    def _emit_prefetch(self, element: Load) -> None:
        (offset,) = self.expression_emitter.emit_expressions([compute_flat_offset(element)], is_unconditional=False)
        line_elements, lane_count = CACHE_LINE_BYTES // element.dtype.size_bytes, offset.lane_count
        # A vector that is not aligned to a cache line ends in one more line.
        for lane in [*range(0, lane_count, line_elements), *[lane_count - 1] * (lane_count >= line_elements)]:
            lane_offset = offset if lane_count == 1 else self.builder.emit_shuffle(offset, None, [lane])
            address = self.builder.emit_gep(
                self.storage[element.buffer].base_address, get_storage_type(element.buffer), lane_offset
            )
            self.builder.emit_call("void", "@llvm.prefetch", address, "i32 0", "i32 3", "i32 1")

    def _emit_parallel_loop(self, loop: For) -> None:
        """Outline `loop` into a task function over a range of iterations, with its free values passed in a closure."""
        builder, nested_stmts = self.builder, list(iterate_statements([loop]))
        local_buffers = {stmt.buffer for stmt in nested_stmts if isinstance(stmt, Allocate)}
        nodes = collect_expressions(loop.body)
        accessed_buffers = dict.fromkeys(load.buffer for load in collect_loads(nodes))
        buffers = [buffer for buffer in accessed_buffers if buffer not in local_buffers]
        nodes += [
            extent
            for buffer in (*accessed_buffers, *local_buffers)
            for extent in (*buffer.shape, *(buffer.strides or ()))
        ]
        free_variables = frozenset().union(*(node.free_variables for node in nodes))
        variables = sort_nodes(free_variables - {stmt.var for stmt in nested_stmts if isinstance(stmt, For)})
        captured_values = [
            _STATUS_BLOCK,
            *(self.storage[buffer].base_address for buffer in buffers),
            *self.expression_emitter.emit_expressions(variables),
        ]
        closure = builder.emit_alloca(f"[{len(captured_values)} x i64]")
        for i, value in enumerate(captured_values):
            builder.emit_store(value, closure, i)
        task_name = self.module_builder.create_unique_name("task")
        builder.emit_call(
            "void",
            "@texpr_run_parallel",
            create_pointer(task_name),
            closure,
            *self.expression_emitter.emit_expressions([loop.start, loop.stop]),
        )

        task_builder = self.module_builder.add_function(
            f"internal void {task_name}(ptr %closure, i64 %start, i64 %stop)"
        )
        task_builder.emit_instruction(f"{_STATUS_BLOCK.name} = load ptr, ptr %closure")
        closure_values = [
            task_builder.emit_load(value.element_type, create_pointer("%closure"), i)
            for i, value in enumerate(captured_values)
            if i
        ]
        storage = {
            buffer: Storage(address, self.storage[buffer].is_temporary)
            for buffer, address in zip(buffers, closure_values)
        }
        start, stop = create_value_variable("start", INT64), create_value_variable("stop", INT64)
        variable_values = {
            **dict(zip(variables, closure_values[len(buffers) :])),
            start: Value("i64", 1, "%start"),
            stop: Value("i64", 1, "%stop"),
        }
        self.module_builder.emit_body_call(
            task_builder, (For(loop.var, start, stop, loop.body),), storage, variable_values
        )
        task_builder.emit_instruction("ret void")
