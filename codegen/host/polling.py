"""Inserts calls of `texpr_poll` into a kernel, so that a signal can interrupt it.

Cost is measured in expression nodes. A function subtracts the cost of the code that it executes from a budget, and
polls when the budget is negative. A loop whose total cost fits in one budget is unchanged, and its cost is added to the
enclosing loop. Any other loop is strip-mined and decrements the budget once per chunk, not in every iteration.

That overhead is still measurable in a nest whose inner loop has a small symbolic trip count. A small nest therefore has
a second version, selected at run time if the inner loops are short, in which only the outer loop is strip-mined.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from texpr.analysis.isl import IntegerSet, IslBudgetError
from texpr.codegen.host.llvm_builder import Value, create_i64, create_pointer
from texpr.codegen.host.system import emit_atomic_load
from texpr.codegen.host.values import ExpressionEmitter
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import Node, create_conjunction, iterate_postorder
from texpr.ir.op_table import get_op_definition
from texpr.ir.statements import Block, For, If, Stmt, collect_expressions, get_expressions, iterate_statements

_POLL_BUDGET = 2**22
"""The cost between polls: about a millisecond of typical code."""
_CALL_COST = _POLL_BUDGET // 8
"""The cost of a call. The callee has a separate budget, and this value estimates the part used without polling."""
_LANES_PER_COST = 8
_MAX_SHORT_LOOP_COST = 1024
_MAX_VERSIONED_COST = 64
_STATUS_BLOCK = create_pointer("%status")
_UNLIKELY_BRANCH_WEIGHTS = '!prof !{!"branch_weights", i32 1, i32 1000000}'


def _estimate_expression_cost(roots: Sequence[Node]) -> int:
    return sum(get_op_definition(node.op).cost for node in iterate_postorder(roots))


def _compute_max_trip_count(loop: For) -> int:
    loop_extent = get_affine_form(loop.stop - loop.start).to_node()
    trip_count = min(loop_extent.hi, loop.stop.hi - loop.start.lo, loop.var.hi - loop.var.lo + 1)
    is_remainder = not loop.start.is_const and not loop.start.free_variables.isdisjoint(loop.stop.free_variables)
    if trip_count > _MAX_SHORT_LOOP_COST and is_remainder and not loop_extent.has_load:
        with suppress(IslBudgetError):
            trip_count = min(trip_count, (IntegerSet().compute_bounds(loop_extent) or (0, 0))[1])
    return max(trip_count, 0)


class PollEmitter:
    """Emits the polls of one function. An interrupted function jumps to `exit_label`."""

    def __init__(self, expression_emitter: ExpressionEmitter, exit_label: str) -> None:
        self._builder, self._expression_emitter, self._exit_label = (
            expression_emitter.builder,
            expression_emitter,
            exit_label,
        )
        self._iteration_costs: dict[For, int] = {}
        self._max_trip_counts: dict[For, int] = {}

    @cached_property
    def _budget_slot(self) -> Value:
        budget = self._builder.emit_alloca("i64")
        self._builder.allocas.append(f"  store i64 {_POLL_BUDGET}, {budget}")
        return budget

    def _get_max_trip_count(self, loop: For) -> int:
        if loop not in self._max_trip_counts:
            self._max_trip_counts[loop] = _compute_max_trip_count(loop)
        return self._max_trip_counts[loop]

    def _estimate_block_cost(self, body: Block) -> int:
        """Return an upper bound on the cost of the statements of `body` that have no budget check of their own."""
        nodes = [node for stmt in body for node in get_expressions(stmt)]
        return 1 + _estimate_expression_cost(nodes) + sum(map(self._estimate_nested_cost, body))

    def _estimate_nested_cost(self, stmt: Stmt) -> int:
        match stmt:
            case If():
                return self._estimate_block_cost(stmt.body) + self._estimate_block_cost(stmt.else_body)
            case For(kind="vectorized"):
                return self._estimate_iteration_cost(stmt) * -(-self._get_max_trip_count(stmt) // _LANES_PER_COST)
            case For() if stmt.kind != "parallel" and not self._is_long_loop(stmt):
                return self._estimate_iteration_cost(stmt) * self._get_max_trip_count(stmt)
        return 0

    def _estimate_iteration_cost(self, loop: For) -> int:
        if loop not in self._iteration_costs:
            self._iteration_costs[loop] = self._estimate_block_cost(loop.body)
        return self._iteration_costs[loop]

    def _is_long_loop(self, loop: For) -> bool:
        return self._estimate_iteration_cost(loop) * self._get_max_trip_count(loop) > _POLL_BUDGET

    @contextmanager
    def _emit_budget_check(self, cost: Value) -> Iterator[None]:
        """Subtract `cost` from the budget, and poll if it is negative.

        The `with` body runs after a poll that does not exit the function.
        """
        builder = self._builder
        poll_label, end_label = builder.create_unique_name("poll"), builder.create_unique_name("end")
        remaining_budget = builder.emit_binary_op("sub", builder.emit_load("i64", self._budget_slot), cost)
        builder.emit_store(remaining_budget, self._budget_slot)
        builder.emit_instruction(
            f"br {builder.emit_binary_op('icmp slt', remaining_budget, 0)}, label %{poll_label}, label"
            f" %{end_label}, {_UNLIKELY_BRANCH_WEIGHTS}"
        )
        builder.start_block(poll_label)
        builder.emit_jump_if(builder.emit_call("i1", "@texpr_poll", _STATUS_BLOCK), self._exit_label)
        builder.emit_store(create_i64(_POLL_BUDGET), self._budget_slot)
        yield
        builder.emit_jump(end_label)
        builder.start_block(end_label)

    def emit_block_poll(self, body: Block) -> None:
        """Subtract the cost of `body`, one iteration of a loop that has no trip count, and poll if necessary."""
        with self._emit_budget_check(create_i64(self._estimate_block_cost(body))):
            pass

    def emit_call_poll(self) -> None:
        """Emit the status check and poll that follow a call.

        A callee that exited early leaves its results undefined, so the caller must exit before it reads them.
        """
        self._builder.emit_jump_if(
            self._builder.emit_binary_op("icmp slt", emit_atomic_load(self._builder, _STATUS_BLOCK), 0),
            self._exit_label,
        )
        with self._emit_budget_check(create_i64(_CALL_COST)):
            pass

    def emit_loop(self, loop: For, emit_body: Callable[[Value], None]) -> None:
        """Emit serial `loop`, with polls if its cost exceeds `_POLL_BUDGET`. `emit_body(index)` may be called twice."""
        builder, (start, stop) = self._builder, self._expression_emitter.emit_expressions([loop.start, loop.stop])
        if not self._is_long_loop(loop):
            with builder.emit_counted_loop(start, stop) as index:
                emit_body(index)
        elif inner_loops := self._find_long_inner_loops(loop):
            max_trip_counts = {
                inner_loop: _MAX_SHORT_LOOP_COST // self._estimate_iteration_cost(inner_loop) + 1
                for inner_loop in inner_loops
            }
            (are_inner_loops_short,) = self._expression_emitter.emit_expressions(
                [
                    create_conjunction(
                        inner_loop.stop - inner_loop.start <= max_trip_count
                        for inner_loop, max_trip_count in max_trip_counts.items()
                    )
                ]
            )
            with builder.emit_if(are_inner_loops_short), self._assume_trip_counts(max_trip_counts):
                self._emit_chunks(loop, start, stop, emit_body)
            with builder.emit_if(builder.emit_binary_op("xor", are_inner_loops_short, 1)):
                self._emit_chunks(loop, start, stop, emit_body)
        else:
            self._emit_chunks(loop, start, stop, emit_body)

    def _find_long_inner_loops(self, loop: For) -> list[For]:
        """Return the long loops inside a small nest, if they are innermost and their bounds are invariant in it."""
        nested_loops = [stmt for stmt in iterate_statements(loop.body) if isinstance(stmt, For)]
        inner_loops = [
            nested_loop
            for nested_loop in nested_loops
            if nested_loop.kind != "vectorized" and self._is_long_loop(nested_loop)
        ]
        loop_variables = {loop.var, *(nested_loop.var for nested_loop in nested_loops)}
        if not inner_loops or any(
            bound.has_load or bound.free_variables & loop_variables
            for inner_loop in inner_loops
            for bound in (inner_loop.start, inner_loop.stop)
        ):
            return []
        are_innermost = set(inner_loops).isdisjoint(
            iterate_statements(stmt for inner_loop in inner_loops for stmt in inner_loop.body)
        )
        return (
            inner_loops
            if are_innermost and _estimate_expression_cost(collect_expressions(loop.body)) <= _MAX_VERSIONED_COST
            else []
        )

    @contextmanager
    def _assume_trip_counts(self, max_trip_counts: Mapping[For, int]) -> Iterator[None]:
        saved_estimates = self._max_trip_counts, self._iteration_costs
        self._max_trip_counts, self._iteration_costs = {**self._max_trip_counts, **max_trip_counts}, {}
        yield
        self._max_trip_counts, self._iteration_costs = saved_estimates

    def _emit_chunks(self, loop: For, start: Value, stop: Value, emit_body: Callable[[Value], None]) -> None:
        builder, iteration_cost = self._builder, self._estimate_iteration_cost(loop)
        chunk_slot = builder.emit_alloca("[3 x i64]")

        def store_chunk(chunk_start: Value) -> None:
            """Store the bounds and cost of the chunk at `chunk_start`.

            A full chunk exceeds the budget, so only the path that polls needs to check for another chunk.
            """
            remaining_iterations = builder.emit_intrinsic(
                "smax", builder.emit_binary_op("sub", stop, chunk_start), create_i64(0)
            )
            chunk_length = builder.emit_intrinsic(
                "smin", remaining_iterations, create_i64(_POLL_BUDGET // iteration_cost + 1)
            )
            field_values = (
                chunk_start,
                builder.emit_binary_op("add", chunk_start, chunk_length),
                builder.emit_binary_op("mul", chunk_length, iteration_cost),
            )
            for field_index, value in enumerate(field_values):
                builder.emit_store(value, chunk_slot, field_index)

        store_chunk(start)
        builder.emit_jump(header_label := builder.create_unique_name("chunk"))
        builder.start_block(header_label)
        chunk_start, chunk_stop, chunk_cost = (
            builder.emit_load("i64", chunk_slot, field_index) for field_index in range(3)
        )
        with builder.emit_counted_loop(chunk_start, chunk_stop) as index:
            emit_body(index)
        with self._emit_budget_check(chunk_cost):
            store_chunk(chunk_stop)
            builder.emit_jump_if(builder.emit_binary_op("icmp slt", chunk_stop, stop), header_label)
