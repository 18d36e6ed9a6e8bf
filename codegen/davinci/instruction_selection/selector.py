"""Traverse a kernel's statements, and dispatch each to the instruction selection routine for its kind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from texpr.codegen.accelerator.rounding import round_down_to_power_of_two, round_up
from texpr.codegen.davinci.cost import estimate_cycles
from texpr.codegen.davinci.instruction_selection import cube, dropout, fractal_copies, overlaps, sort, suppression
from texpr.codegen.davinci.instruction_selection.iteration_domain import (
    IterationDomain,
    merge_adjacent_axes,
    restrict_domain,
)
from texpr.codegen.davinci.instruction_selection.narrowing import narrow_types
from texpr.codegen.davinci.instruction_selection.stores import add_to_global_memory
from texpr.codegen.davinci.instruction_selection.values import VectorEvaluator, select_default_lane
from texpr.codegen.davinci.machine import FRACTAL_ROWS
from texpr.codegen.davinci.machine_ir import CachedLoad, FlatBuffer, MachineIRBuilder, get_block_lane_count, get_stride
from texpr.codegen.davinci.storage import Storage
from texpr.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Load,
    Node,
    Var,
    as_load,
    as_var,
    collect_loads,
    create_axis,
    iterate_postorder,
    split_conjuncts,
)
from texpr.ir.reduction import Reduce
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.statements import (
    Allocate,
    Assign,
    Block,
    For,
    If,
    SortStatement,
    Stmt,
    TileAssign,
    While,
    create_if,
    get_expressions,
    replace_expressions,
)

_MAX_TERMS_PER_ELEMENT = 8
"""The maximum number of reduction terms per tile element for which strip mining reserves memory."""
_MIN_TRANSPOSED_EXTENT = 8


class _LaneCandidate(NamedTuple):
    """The code selected for one choice of vector axis, and the side effects of selecting it."""

    body: Block
    load_cache: Mapping[object, CachedLoad]
    zeroed_buffers: Sequence[FlatBuffer]


class InstructionSelector:
    def __init__(self, storage: Storage, max_tile_elements: int) -> None:
        """Create a selector that strip-mines tiles of more than `max_tile_elements` elements."""
        self.builder, self.storage, self.max_tile_elements = MachineIRBuilder(), storage, max_tile_elements

    def select_block(self, body: Block) -> Block:
        with self.builder.capture_statements() as selected_stmts:
            for stmt in body:
                self._select_statement(stmt)
        return tuple(selected_stmts)

    def _select_statement(self, stmt: Stmt) -> None:
        match stmt:
            case Allocate():
                self.emit_allocate(stmt)
            case TileAssign():
                self.select_tile(stmt)
            case SortStatement():
                sort.emit_sort(self, stmt)
            case _:
                self._select_scalar_statement(stmt)

    def emit_allocate(self, stmt: Allocate) -> None:
        buffer, rank = stmt.buffer, len(stmt.buffer.shape)
        if buffer.scope == "l1" and buffer not in self.storage.fractal_layouts:
            self.storage.assign_fractal_layout(
                buffer, rank - 1, [rank - 2] * (rank > 1), get_block_lane_count(buffer.dtype)
            )
        self.builder.emit_statements(
            stmt if self.storage.is_register(buffer) else Allocate(self.storage.get_flat_buffer(buffer))
        )

    def _select_scalar_statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Assign):
            fractal_copies.check_scalar_stores(stmt.targets)
        stmt = replace_expressions(
            stmt, self.storage.flatten_loads(fractal_copies.copy_cube_loads_to_ub(self, get_expressions(stmt), ()))
        )
        if isinstance(stmt, If):
            self.builder.emit_statements(
                *create_if(stmt.cond, self.select_block(stmt.body), self.select_block(stmt.else_body))
            )
        elif isinstance(stmt, For | While):
            self.builder.emit_statements(replace(stmt, body=self.select_block(stmt.body)))
        else:
            self.builder.emit_statements(stmt)

    def emit_assign(self, axes: Sequence[Var], target: Load, value: Node, cond: Node = TRUE) -> None:
        """Select instructions for the assignment `target = value` over `axes`, where `cond` holds."""
        self.select_tile(
            TileAssign(tuple(axes), simplify_node(cond), (simplify_node(target),), (simplify_node(value),))
        )

    def create_evaluator(self, target: Load) -> VectorEvaluator:
        return VectorEvaluator(self.builder, target.buffer.name, self.max_tile_elements)

    def select_tile(self, tile: TileAssign) -> None:
        if tile.cond is FALSE or any(var.extent.hi <= 0 for var in tile.axes):
            return
        if tile.instruction == "mad":
            cube.emit_matmul(self, tile)
        elif tile.instruction == "rpn_cor":
            suppression.emit_suppression(self, tile)
        elif _estimate_tile_elements(tile) > self.max_tile_elements and any(var.hi for var in tile.axes):
            self._strip_mine_tile(tile)
        else:
            if tile.instruction in overlaps.BOX_INSTRUCTIONS:
                tile = overlaps.apply_box_instructions(self, tile)
            tile = replace(
                tile, values=fractal_copies.copy_cube_loads_to_ub(self, narrow_types(tile.values), tile.axes)
            )
            if tile.targets[0].buffer.scope == "l1":
                fractal_copies.emit_l1_store(self, tile)
            else:
                self._select_vector_tile(tile)

    def _strip_mine_tile(self, tile: TileAssign) -> None:
        var = next(var for var in tile.axes if var.hi)
        strip_axis = create_axis(
            var.name, round_down_to_power_of_two(self.max_tile_elements * (var.hi + 1) // _estimate_tile_elements(tile))
        )
        with self.builder.emit_for("strip", create_ceil_div(var.hi + 1, strip_axis.hi + 1)) as strip_index:
            original_index = strip_index * (strip_axis.hi + 1) + strip_axis
            strip_tile = replace_expressions(tile, substitute_variables(get_expressions(tile), {var: original_index}))
            assert isinstance(strip_tile, TileAssign)
            axes = tuple(strip_axis if axis is var else axis for axis in tile.axes)
            self.select_tile(
                replace(strip_tile, axes=axes, cond=simplify_node(strip_tile.cond & (original_index <= var.hi)))
            )

    def _select_vector_tile(self, tile: TileAssign) -> None:
        cond, *nodes = self.storage.flatten_loads(get_expressions(tile))
        domain, (cond, *nodes) = _split_divided_axes(
            IterationDomain.from_axes(var for var in tile.axes if var.hi), [cond, *nodes]
        )
        domain = domain.order_by_strides(as_load(nodes[0]))
        with restrict_domain(self.builder, domain, split_conjuncts(cond), next(reversed(list(domain)), None)) as domain:
            domain, merged_nodes = merge_adjacent_axes(domain, nodes)
            targets, values = tuple(map(as_load, merged_nodes[: len(tile.targets)])), merged_nodes[len(tile.targets) :]
            if tile.instruction == "atomic_add":
                return self._emit_atomic_add(targets[0], values[0], domain)
            if tile.instruction == "set_cmpmask":
                dropout.check_packed_bits(targets[0], values, domain)
            lane_candidates = _list_lane_candidates(targets, values, domain)
            if len(lane_candidates) == 1:
                return self._emit_vectorized_assign(targets, values, domain, lane_candidates[0])
            candidates = (self._create_candidate(targets, values, domain, lane) for lane in lane_candidates)
            return self._commit_candidate(min(candidates, key=lambda candidate: estimate_cycles(candidate.body)))

    def _create_candidate(
        self, targets: Sequence[Load], values: Sequence[Node], domain: IterationDomain, lane: Var | None
    ) -> _LaneCandidate:
        uninitialized_buffers = [
            buffer for buffer, *_ in self.storage.flat_layouts.values() if not buffer.is_zero_initialized
        ]
        with self.builder.capture_statements() as body:
            self._emit_vectorized_assign(targets, values, domain, lane)
            load_cache = self.builder.load_cache.maps[0]
        candidate = _LaneCandidate(
            tuple(body), load_cache, [buffer for buffer in uninitialized_buffers if buffer.is_zero_initialized]
        )
        for buffer in candidate.zeroed_buffers:
            buffer.is_zero_initialized = False
        return candidate

    def _commit_candidate(self, candidate: _LaneCandidate) -> None:
        self.builder.emit_statements(*candidate.body)
        self.builder.load_cache.update(candidate.load_cache)
        for buffer in candidate.zeroed_buffers:
            buffer.is_zero_initialized = True

    def _emit_vectorized_assign(
        self, targets: Sequence[Load], values: Sequence[Node], domain: IterationDomain, lane: Var | None
    ) -> None:
        evaluator = self.create_evaluator(targets[0])
        if lane is not None and targets[0].args and _is_full_row_store(targets[0], domain, lane, self.storage):
            evaluator.row_ends[targets[0]] = domain[lane][1]
        evaluator.emit_assign(targets, values, domain, lane)

    def _emit_atomic_add(self, target: Load, value: Node, domain: IterationDomain) -> None:
        """Atomically add `value` to `target`. Lanes outside `domain` add -0, the additive identity."""
        evaluator = self.create_evaluator(target)
        lane = next((var for var in domain if get_stride(target, var) == 1), create_axis("lane", 1))
        padded_lane = create_axis("lane", round_up(lane.hi + 1, get_block_lane_count(value.dtype)))
        padded_domain = domain.drop_axes(lane).add_axes(padded_lane)
        padded_view = evaluator.emit_copy(value.coerce_operand(-0.0), padded_domain, padded_lane)
        evaluator.emit_assign(
            substitute_variables([padded_view], {padded_lane: lane}), [value], domain, lane if lane in domain else None
        )
        row_start = substitute_variables([target], {lane: ZERO})[0]
        add_to_global_memory(
            self.builder,
            row_start.buffer[simplify_node(row_start.args[0] + padded_lane)],
            padded_view,
            padded_domain,
            padded_lane,
        )


def _estimate_tile_elements(tile: TileAssign) -> int:
    term_counts = [
        math.prod(var.hi + 1 for var in node.reducer.axes)
        for node in iterate_postorder(tile.values)
        if isinstance(node, Reduce)
    ]
    return math.prod(var.hi + 1 for var in tile.axes) * min(max(term_counts, default=1), _MAX_TERMS_PER_ELEMENT)


def _is_full_row_store(target: Load, domain: IterationDomain, lane: Var, storage: Storage) -> bool:
    start, stop = domain[lane]
    return start is ZERO and stop.is_const and storage.row_lengths.get(target.buffer) == stop.integer_value


def _split_divided_axes(domain: IterationDomain, nodes: Sequence[Node]) -> tuple[IterationDomain, Sequence[Node]]:
    """Split each variable of `domain` that an index divides by a constant, as after a reshape or a loop fusion."""
    while True:
        index_nodes = (
            node for load in collect_loads(nodes) if load.dtype.bits > 8 for node in iterate_postorder(load.args)
        )
        divisions = (node.args for node in index_nodes if node.op in ("floordiv", "mod") and node.args[0] in domain)
        axis_split = next(
            (
                (as_var(var), divisor.integer_value)
                for var, divisor in divisions
                if divisor.is_const and (var.hi + 1) % divisor.integer_value == 0
            ),
            None,
        )
        if axis_split is None:
            return domain, nodes
        var, factor = axis_split
        outer_axis, inner_axis = create_axis(var.name, (var.hi + 1) // factor), create_axis(var.name, factor)
        domain, nodes = (
            domain.drop_axes(var).add_axes(outer_axis, inner_axis),
            substitute_variables(nodes, {var: outer_axis * factor + inner_axis}),
        )


def _list_lane_candidates(targets: Sequence[Load], values: Sequence[Node], domain: IterationDomain) -> list[Var | None]:
    """Return the candidate vector axes: the axis along which `targets[0]` is contiguous, and at most one other.

    A non-contiguous axis may cost fewer cycles, because only the results need a transpose and a reduction has few.
    """
    dense_axis = next(
        (var for var in domain if get_stride(targets[0], var) == 1), select_default_lane(values[0], domain)
    )
    dependent_loads = [load for load in collect_loads(values) if load.args and dense_axis in load.free_variables]
    term_loads = [load for load in dependent_loads if any(var.role == "reduce" for var in load.free_variables)]
    if any(target.dtype.size_bytes not in (2, 4) for target in targets):
        return [
            dense_axis,
            *[
                var
                for var in domain
                if var is not dense_axis and any(get_stride(load, var) == 1 for load in term_loads)
            ][:1],
        ]
    wide_loads = [load for load in dependent_loads if load.dtype.size_bytes > 2]
    has_sliding_window = any(
        var.role == "reduce" and 0 < get_stride(load, var) < FRACTAL_ROWS
        for load in dependent_loads
        for var in load.free_variables
    )
    other_axes = [
        var for var in domain if var is not dense_axis and len(domain.get_value_range(var)) >= _MIN_TRANSPOSED_EXTENT
    ]
    unit_stride_axes = [
        var for var in other_axes if any(get_stride(load, var) == 1 for load in (*wide_loads, *term_loads))
    ]
    return [dense_axis, *(unit_stride_axes or other_axes * has_sliding_window)[:1]]
