"""Fully unrolls loop nests, because the machine has no branches, and distributes parallel loops over the cores."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.codegen.pim.instruction_selection.grid import LaneGrid, count_points
from texpr.codegen.pim.instruction_selection.selector import InstructionSelector, check_tile_size, compute_flat_indices
from texpr.codegen.pim.instruction_selection.storage import GlobalBuffer, LocalBuffer
from texpr.codegen.pim.instruction_selection.vectors import VectorEmitter
from texpr.codegen.pim.legality import create_program_length_error, legalize_and_check_nodes
from texpr.codegen.pim.resources import Resources
from texpr.codegen.pim.target import MAX_CROSSBARS, PIM
from texpr.errors import create_bounds_error, create_unsupported_statement_error
from texpr.ir.constant_folding import evaluate_shape
from texpr.ir.expr import TRUE, Buffer, Node, Var, collect_loads
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    BoundsCheck,
    For,
    If,
    Prefetch,
    Stmt,
    TileAssign,
    collect_expressions,
    collect_written_buffers,
    get_child_blocks,
)
from texpr.limits import MAX_PIM_INSTRUCTIONS

_SAMPLE_INSTRUCTION_COUNT = 4000
"""The instruction count after which a nest's total length is extrapolated, to reject long programs early."""
_ESTIMATE_MARGIN = 1.25
"""The factor by which an estimated length must exceed the limit, to allow for estimation error."""
_MIN_INSTRUCTIONS_FOR_ESTIMATE = 8 * _SAMPLE_INSTRUCTION_COUNT
"""The estimated instruction count above which all nests are sampled before unrolling continues."""


@dataclass(frozen=True)
class _UnrollContext:
    point: Mapping[Var, Array]
    core_group: Sequence[int]
    """The cores assigned to these iterations. The first core runs the serial statements."""
    completed_fraction: float = 0
    iteration_fraction: float = 1
    """The fraction of the nest's iterations in this context. `completed_fraction` is the fraction before it."""


def _compute_max_parallelism(body: Block) -> int:
    """Return the maximum number of cores that `body` can use concurrently."""

    def compute_parallelism(stmt: Stmt) -> int:
        trip_count = stmt.stop.hi - stmt.start.lo if isinstance(stmt, For) and stmt.kind == "parallel" else 1
        return max(trip_count, 1) * max(map(_compute_max_parallelism, get_child_blocks(stmt)), default=1)

    return max(map(compute_parallelism, body), default=1)


def _check_program_length(stage_name: str, estimated_instruction_count: float) -> None:
    if estimated_instruction_count > _ESTIMATE_MARGIN * MAX_PIM_INSTRUCTIONS:
        raise create_program_length_error(stage_name, estimated_instruction_count)


class Unroller:
    def __init__(self, body: Block, inputs: Sequence[Buffer], outputs: Sequence[Buffer], resources: Resources) -> None:
        self._body, self._resources, self._code, self._evaluator = (
            body,
            resources,
            resources.code,
            ConstantEvaluator.from_nest(body),
        )
        root_buffers = (
            stmt.buffer
            for stmt in body
            if isinstance(stmt, Allocate) and not self._evaluator.is_constant_buffer(stmt.buffer)
        )
        global_buffers = (*inputs, *outputs, *(buffer for buffer in root_buffers if buffer.scope == "global"))
        self.global_buffers = {buffer: GlobalBuffer(buffer, resources, buffer in inputs) for buffer in global_buffers}
        self._buffers: dict[Buffer, GlobalBuffer | LocalBuffer] = dict(self.global_buffers)
        self._legalize_values = cache(
            lambda values: legalize_and_check_nodes(self._code.stage_name, values, self._evaluator)
        )
        self._instruction_count_before_nest = self._statement_count = 0
        self._parameters, self._has_size_estimate = (inputs, outputs), False

    def unroll_program(self) -> None:
        """Unroll each top-level nest, after a barrier if it reads a buffer that was written since the last barrier."""
        unsynchronized_buffers: set[Buffer] = set()
        for stmt in self._body:
            if not unsynchronized_buffers.isdisjoint(
                load.buffer for load in collect_loads(collect_expressions([stmt]))
            ):
                self._code.emit_barrier()
                unsynchronized_buffers.clear()
            unsynchronized_buffers |= collect_written_buffers([stmt]) & self.global_buffers.keys()
            self._unroll_nest(stmt)

    def _unroll_nest(self, stmt: Stmt) -> None:
        """Unroll the top-level statement `stmt`, preferring the cores with the most free crossbars."""
        for buffer in self.global_buffers.values():
            buffer.invalidate_copies()
        self._instruction_count_before_nest, self._statement_count = self._code.instruction_count, 0
        core_group = sorted(range(self._resources.machine.cores), key=self._resources.used_crossbar_counts.__getitem__)
        self._unroll_block((stmt,), _UnrollContext({}, core_group))

    def _unroll_block(self, body: Block, context: _UnrollContext) -> None:
        for stmt in body:
            match stmt:
                case For():
                    self._unroll_loop(stmt, context)
                case If():
                    self._unroll_block(
                        stmt.body if self._evaluate_integers(context, stmt.cond)[0] else stmt.else_body, context
                    )
                case Allocate():
                    self._allocate_buffer(stmt.buffer)
                case BoundsCheck():
                    is_out_of_bounds, index, extent = self._evaluate_integers(
                        context, stmt.failure_cond, stmt.index, stmt.extent
                    )
                    if is_out_of_bounds:
                        raise create_bounds_error(stmt.access_description, index, extent)
                case Assign():
                    self._emit_tile(TileAssign((), TRUE, stmt.targets, stmt.values), context)
                case TileAssign():
                    self._emit_tile(stmt, context)
                case Prefetch():
                    pass  # A prefetch is a no-op, because the machine has no cache.
                case _:
                    raise create_unsupported_statement_error("the PIM back end", stmt)

    def _evaluate_integers(self, context: _UnrollContext, *nodes: Node) -> list[int]:
        assert all(node in self._evaluator for node in nodes)
        return list(map(int, self._evaluator.evaluate_nodes(nodes, context.point)))

    def _unroll_loop(self, loop: For, context: _UnrollContext) -> None:
        """Unroll `loop`.

        Each core group is assigned a contiguous range of iterations, because adjacent iterations share data.
        """
        loop_values, core_count = (
            range(*self._evaluate_integers(context, loop.start, loop.stop)),
            len(context.core_group),
        )
        group_size = min(_compute_max_parallelism(loop.body), core_count) if loop.kind == "parallel" else core_count
        group_count, iteration_fraction = (
            min(core_count // group_size, len(loop_values)),
            context.iteration_fraction / max(len(loop_values), 1),
        )
        for iteration_index, loop_value in enumerate(loop_values):
            first_core_index = iteration_index * group_count // len(loop_values) * group_size
            point, core_group = (
                {**context.point, loop.var: np.array(loop_value)},
                context.core_group[first_core_index : first_core_index + group_size],
            )
            self._unroll_block(
                loop.body,
                _UnrollContext(
                    point,
                    core_group,
                    context.completed_fraction + iteration_index * iteration_fraction,
                    iteration_fraction,
                ),
            )
            self._extrapolate_program_length(context.completed_fraction + (iteration_index + 1) * iteration_fraction)

    def _extrapolate_program_length(self, completed_fraction: float) -> None:
        emitted_instruction_count = max(
            self._code.instruction_count - self._instruction_count_before_nest, self._statement_count
        )
        if emitted_instruction_count > _SAMPLE_INSTRUCTION_COUNT:
            self._check_length_estimate(
                self._instruction_count_before_nest + emitted_instruction_count / completed_fraction
            )

    def _check_length_estimate(self, estimated_instruction_count: float) -> None:
        """Check `estimated_instruction_count`, which covers the program up to the end of the current nest."""
        _check_program_length(self._code.stage_name, estimated_instruction_count)
        if estimated_instruction_count > _MIN_INSTRUCTIONS_FOR_ESTIMATE and not self._has_size_estimate:
            self._has_size_estimate = True
            _SizeEstimator(self._body, *self._parameters, self._resources.machine).unroll_program()

    def _allocate_buffer(self, buffer: Buffer) -> None:
        if buffer in self.global_buffers:
            return
        check_tile_size(buffer.name, buffer.element_count or 0)
        if self._evaluator.is_constant_buffer(buffer):
            self._evaluator.arrays[buffer] = np.zeros(evaluate_shape(buffer, {}), buffer.dtype.numpy)
        else:
            self._buffers[buffer] = LocalBuffer(buffer)

    def _emit_tile(self, tile: TileAssign, context: _UnrollContext) -> None:
        self._code.stage_name = tile.targets[0].buffer.name
        self._statement_count += 1
        check_tile_size(self._code.stage_name, count_points(tile.axes))
        grid = LaneGrid.from_axes(tile.axes, context.point)
        grid = grid.apply_mask(self._evaluator.evaluate_node(tile.cond, grid.point))
        if not grid.active_mask.any():
            return
        grid = grid.remove_inactive_elements()
        destinations = [(target.buffer, compute_flat_indices(target, grid, self._evaluator)) for target in tile.targets]
        if self._evaluator.is_constant_statement(tile):
            results = [
                np.broadcast_to(values, grid.shape)[grid.active_mask]
                for values in self._evaluator.evaluate_nodes(tile.values, grid.point)
            ]
            for (buffer, element_indices), result in zip(destinations, results):
                self._evaluator.arrays[buffer].flat[element_indices] = result
            return
        emitter = VectorEmitter(self._resources, context.core_group[0])
        results = InstructionSelector(emitter, self._evaluator, self._buffers).emit_nodes(
            self._legalize_values(tile.values), grid
        )
        for (buffer, element_indices), result in zip(destinations, results):
            self._buffers[buffer].store_elements(emitter, element_indices, result[grid.active_mask])


class _SampleComplete(Exception):
    """Stops unrolling a nest once more than `_SAMPLE_INSTRUCTION_COUNT` of its instructions have been sampled."""


class _SizeEstimator(Unroller):
    """Samples the start of every nest, to reject a program early if a later nest or the total exceeds the limit."""

    def __init__(self, body: Block, inputs: Sequence[Buffer], outputs: Sequence[Buffer], machine: PIM) -> None:
        # Truncating nests changes the placement of weights, so only the full unrolling checks crossbar capacity.
        super().__init__(body, inputs, outputs, Resources(replace(machine, crossbars_per_core=MAX_CROSSBARS)))
        self._constant_tables = {
            stmt.buffer
            for stmt in body
            if isinstance(stmt, Allocate) and self._evaluator.is_constant_buffer(stmt.buffer)
        }
        self._skipped_instruction_count, self._can_skip_nest = 0.0, False

    def _unroll_nest(self, stmt: Stmt) -> None:
        # A nest that writes a constant table is unrolled completely, since later nests may load indices from the table.
        self._can_skip_nest = self._constant_tables.isdisjoint(collect_written_buffers([stmt]))
        with suppress(_SampleComplete):
            super()._unroll_nest(stmt)
        for buffer in collect_written_buffers([stmt]) & self.global_buffers.keys():
            self.global_buffers[buffer].mark_elements_written()
        _check_program_length(self._code.stage_name, self._skipped_instruction_count + self._code.instruction_count)

    def _check_length_estimate(self, estimated_instruction_count: float) -> None:
        if self._can_skip_nest:
            self._skipped_instruction_count += estimated_instruction_count - self._code.instruction_count
            raise _SampleComplete
        _check_program_length(self._code.stage_name, self._skipped_instruction_count + estimated_instruction_count)
