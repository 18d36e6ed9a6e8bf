"""Estimate the cycles of machine IR with the emulator's cost model, to choose between alternatives."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from texpr.codegen.accelerator.isa import Field, WordOperand
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.davinci.buffering import collect_pipes_by_buffer, iterate_allocated_buffers
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import CONTROL_CYCLES, PIPE_S, PIPE_V, SCALAR_ACCESS_CYCLES
from texpr.codegen.davinci.machine_ir import (
    CHUNK_LOOP_NAME,
    BufferSwap,
    FlatBuffer,
    InstructionCall,
    IssueGroup,
    MachineIRBuilder,
    PipelinedLoad,
    estimate_value,
)
from texpr.ir.expr import Node, Var, collect_loads
from texpr.ir.statements import Block, For, If, Stmt, While, get_expressions

_ASSUMED_WHILE_TRIP_COUNT = 12
_MAX_ENUMERATED_CHUNKS = 4
"""Chunk loops up to this trip count are estimated per iteration, because the last chunk is often shorter."""


@dataclass
class _CycleCount:
    total_cycles: float = 0
    busy_cycles_by_pipe: Counter[str] = field(default_factory=Counter)


def estimate_cycles(body: Block, core_count: int = 1) -> float:
    return _CycleEstimator(core_count, {}).estimate_block(body).total_cycles


def emit_cheapest_alternative[T](builder: MachineIRBuilder, alternatives: Mapping[Callable[[], T], float]) -> T:
    """Emit the alternative with the lowest weighted cycle estimate, and return its result.

    `alternatives` maps each emitter function to its weight.
    """
    candidates = []
    for emit_alternative, weight in alternatives.items():
        with builder.capture_statements() as body:
            result = emit_alternative()
        candidates.append((estimate_cycles(tuple(body)) * weight, body, result))
    _, body, result = min(candidates, key=lambda candidate: candidate[0])
    builder.emit_statements(*body)
    return result


def _create_pipe_cost(pipe: str, cycles: int) -> _CycleCount:
    return _CycleCount(cycles, Counter({pipe: cycles}))


def _sum_costs(costs: Iterable[_CycleCount]) -> _CycleCount:
    total_cost = _CycleCount()
    for cost in costs:
        total_cost.total_cycles += cost.total_cycles
        total_cost.busy_cycles_by_pipe.update(cost.busy_cycles_by_pipe)
    return total_cost


@dataclass(frozen=True)
class _CycleEstimator:
    core_count: int
    loop_values: dict[Var, int]

    def estimate_block(self, body: Block) -> _CycleCount:
        return _sum_costs(map(self._estimate_statement, body))

    def _estimate_statement(self, stmt: Stmt) -> _CycleCount:
        match stmt:
            case InstructionCall():
                return _create_pipe_cost(INSTRUCTIONS[stmt.name].pipe or PIPE_S, self._estimate_call(stmt))
            case IssueGroup():
                block_cost = self.estimate_block(stmt.body)
                return _CycleCount(
                    block_cost.total_cycles + CONTROL_CYCLES * (block_cost.total_cycles > 0),
                    block_cost.busy_cycles_by_pipe,
                )
            case PipelinedLoad():
                return self.estimate_block(stmt.body) if stmt.phase else _CycleCount()
            case If():
                return self.estimate_block(
                    stmt.body if stmt.cond.has_load or estimate_value(stmt.cond, self.loop_values) else stmt.else_body
                )
            case For() if stmt.var.name == CHUNK_LOOP_NAME and stmt.var.hi < _MAX_ENUMERATED_CHUNKS:
                chunk_indices = range(estimate_value(stmt.stop, self.loop_values))
                return _sum_costs(
                    replace(self, loop_values={**self.loop_values, stmt.var: chunk_index}).estimate_block(stmt.body)
                    for chunk_index in chunk_indices
                )
            case For() | While():
                return self._estimate_loop(stmt)
        scopes = (
            load.buffer.scope for load in collect_loads(get_expressions(stmt)) if isinstance(load.buffer, FlatBuffer)
        )
        return _create_pipe_cost(PIPE_S, sum(SCALAR_ACCESS_CYCLES[scope] for scope in scopes))

    def _estimate_call(self, call: InstructionCall) -> int:
        instruction, fields, dtype = INSTRUCTIONS[call.name], {}, "float16"
        for operand_spec, operand in zip(instruction.operands, call.operands):
            if operand_spec is instruction.element_pointer and isinstance(operand, Node):
                dtype = operand.dtype.name
            elif isinstance(operand_spec, Field) and isinstance(operand, str):
                fields[operand_spec.name] = operand_spec.symbols.index(operand)
            elif isinstance(operand_spec, Field | WordOperand) and isinstance(operand, Node | int):
                value = estimate_value(operand, self.loop_values)
                fields.update(
                    operand_spec.unpack_fields(value)
                    if isinstance(operand_spec, WordOperand)
                    else {operand_spec.name: min(value, operand_spec.max_value)}
                )
        return instruction.estimate_cycles(fields, dtype)

    def _estimate_loop(self, loop: For | While) -> _CycleCount:
        trip_count, sample_points = _ASSUMED_WHILE_TRIP_COUNT, [self.loop_values]
        if isinstance(loop, For):
            trip_count = max(estimate_value(loop.stop - loop.start, self.loop_values), 0)
            if loop.kind == "parallel":
                # The slowest core runs mostly full tiles, but the middle iteration may be a partial tile.
                sample_points = [
                    {**self.loop_values, loop.var: index} for index in {loop.var.lo, (loop.var.lo + loop.var.hi) // 2}
                ]
                trip_count = divide_ceil(trip_count, self.core_count)
        iteration_cost = max(
            (replace(self, loop_values=sample_point).estimate_block(loop.body) for sample_point in sample_points),
            key=lambda block_cost: block_cost.total_cycles,
        )
        overlapped_cycles = sum(iteration_cost.busy_cycles_by_pipe[pipe] for pipe in _find_overlapping_pipes(loop))
        total_cycles = (
            iteration_cost.total_cycles
            + (trip_count - 1)
            * max(iteration_cost.total_cycles - overlapped_cycles, *iteration_cost.busy_cycles_by_pipe.values(), 0)
            if trip_count
            else 0
        )
        return _CycleCount(
            total_cycles,
            Counter({pipe: cycles * trip_count for pipe, cycles in iteration_cost.busy_cycles_by_pipe.items()}),
        )


def _find_overlapping_pipes(loop: For | While) -> set[str]:
    """Return the pipes that overlap the others in `loop`: all their shared buffers are double-buffered or reserved."""
    if not loop.body or not isinstance(buffer_swap := loop.body[-1], BufferSwap):
        return set()
    pipes_by_buffer = collect_pipes_by_buffer(loop)
    decoupled_buffers = buffer_swap.buffers | buffer_swap.reserved_buffers
    single_buffers = (
        buffer
        for buffer in iterate_allocated_buffers(loop.body)
        if buffer not in decoupled_buffers and len(pipes_by_buffer[buffer]) > 1
    )
    serialized_pipes = {PIPE_V, PIPE_S, *(pipe for buffer in single_buffers for pipe in pipes_by_buffer[buffer])}
    return {pipe for buffer in decoupled_buffers for pipe in pipes_by_buffer[buffer]} - serialized_pipes
