"""Lowering for accelerators, where the nest rooted at a vectorized axis becomes one `TileAssign`."""

from collections.abc import Sequence, Set
from dataclasses import replace

from texpr.errors import ScheduleError
from texpr.ir.expr import (
    DOT_PRODUCT_LENGTHS,
    TRUE,
    ZERO,
    Buffer,
    Failure,
    Load,
    Node,
    Var,
    copy_axis,
    create_conjunction,
    create_select,
    create_short_circuit_and,
    is_size,
    iterate_postorder,
    split_conjuncts,
)
from texpr.ir.reduction import Reduce
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.ir.stage import SliceStage, Stage
from texpr.ir.statements import Allocate, Block, For, TileAssign
from texpr.schedule.lower.assemble import create_stage_lowering
from texpr.schedule.lower.bounds_inference import infer_bounds
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.stage_lowering import StageLowering
from texpr.schedule.lower.statements import is_pure_expression, remove_empty_reductions
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import Loop, StageSchedule, quote_name
from texpr.schedule.target import get_intrinsic, get_scope


def find_symbolic_size(stage: Stage) -> str | None:
    """Return the name of a symbolic size that `stage` depends on, or None. Accelerators require static shapes."""
    nodes = [*stage.body, *(extent for buffer in (*stage.inputs, *stage.outputs) for extent in buffer.shape)]
    nodes += [
        var.extent for node in iterate_postorder(stage.body) if isinstance(node, Reduce) for var in node.reducer.axes
    ]
    return min((var.name for node in nodes for var in node.free_variables if is_size(var)), default=None)


def create_tile_lowerings(graph: StageGraph) -> list[StageLowering]:
    scalar_graph = graph.copy()
    for stage_schedule in graph.stage_schedules.values():
        if any(node.op in DOT_PRODUCT_LENGTHS for node in iterate_postorder(stage_schedule.stage.body)):
            raise ScheduleError(
                f"cannot compute {stage_schedule.name} with packed dot products on an accelerator,"
                " which has no such instruction\n"
                "  Legal instead: build for a CPU, or leave that step out of the schedule."
            )
        scalar_graph.set_stage(_remove_vector_annotations(stage_schedule))
    nests = infer_bounds(scalar_graph)
    variables_by_stage = {
        nest.stage_schedule.name: {
            var
            for loop, var in zip(graph[nest.stage_schedule.name].loops, nest.variables)
            if loop.kind == "vectorized" or loop.intrinsic_kind == "sequential"
        }
        for nest in nests
    }
    vectorized_variables = set[Var]().union(*variables_by_stage.values())
    attachment_variables = {var for nest in nests for var in nest.outer_variables}
    return [
        _create_lowering(
            nest,
            _find_tile_depth(nest, vectorized_variables),
            variables_by_stage[nest.stage_schedule.name],
            sum(var in attachment_variables for var in nest.variables),
        )
        for nest in nests
    ]


def _remove_vector_annotations(stage_schedule: StageSchedule) -> StageSchedule:
    """Return `stage_schedule` with only serial and parallel loops. Tiles have no lanes, so lane rules do not apply."""

    def convert_loop(loop: Loop) -> Loop:
        if loop.intrinsic_kind == "atomic_sum":
            return replace(loop, kind="parallel")
        return replace(loop, kind="parallel" if loop.kind == "parallel" else "serial", speculate=False)

    return replace(
        stage_schedule,
        loops=tuple(map(convert_loop, stage_schedule.loops)),
        algorithm=stage_schedule.algorithm if stage_schedule.has_sort_intrinsic else ("serial", {}),
        prefetches=(),
        required_cond=TRUE,
    )


def _create_lowering(
    nest: Nest, tile_depth: int | None, vectorized_variables: Set[Var], attachment_depth: int
) -> StageLowering:
    """Create the lowering of `nest`. Its first `attachment_depth` loops contain other stages, so they remain loops.

    `vectorized_variables` excludes loops that only a `compute_with` sibling vectorizes, which may carry a dependence.
    """
    stage_schedule = nest.stage_schedule
    tensorized_loop = next((loop for loop in stage_schedule.loops if loop.instruction), None)
    roots = [nest.reduction.to_node()] if nest.reduction else nest.body
    has_bounds_check = any(isinstance(node, Failure) for node in iterate_postorder(roots))
    if tile_depth is None or has_bounds_check or isinstance(stage_schedule.stage, SliceStage) or not nest.outputs:
        if tensorized_loop and nest.outputs:
            raise create_mismatch_error(
                stage_schedule, tensorized_loop, "It sorts, scatters, or checks an index at run time."
            )
        return create_stage_lowering(nest)
    if (
        tensorized_loop
        and tensorized_loop.intrinsic_kind != "atomic_sum"
        and stage_schedule.get_loop_depth(tensorized_loop.name) < attachment_depth
    ):
        raise create_mismatch_error(stage_schedule, tensorized_loop, "Another stage is computed inside that nest.")
    if tensorized_loop and tensorized_loop.intrinsic_kind in ("sum", "atomic_sum") and not nest.reduction:
        raise create_mismatch_error(stage_schedule, tensorized_loop, "The stage is not a sum.")
    loop_depth = max(tile_depth, attachment_depth)
    return (
        _ReductionTileLowering(nest, loop_depth, tensorized_loop)
        if nest.reduction
        else _ElementwiseTileLowering(nest, loop_depth, tensorized_loop, vectorized_variables)
    )


def create_mismatch_error(stage_schedule: StageSchedule, loop: Loop, reason: str) -> ScheduleError:
    return ScheduleError(
        f"cannot tensorize axis {loop.name} of {stage_schedule.name} with {loop.instruction}\n  {reason}\n"
        f"  Legal instead: {stage_schedule.script_reference}.vectorize({quote_name(loop.name)})."
    )


def _find_tile_depth(nest: Nest, vectorized_variables: Set[Var]) -> int | None:
    """Return the loop depth at which the tile of `nest` starts, or None.

    Cache copies and reductions nested in a recurrence form tiles without a vectorize annotation.
    """
    loops = nest.stage_schedule.loops
    is_atomic = any(loop.intrinsic_kind == "atomic_sum" for loop in loops)
    for loop_depth, var in enumerate(nest.variables):
        if var in vectorized_variables:
            return max(loop_depth, is_atomic)
    if is_atomic or get_scope(nest.stage_schedule.scope).is_written_by_tiles or _is_cache_copy(nest):
        return max((loop_depth + 1 for loop_depth, loop in enumerate(loops) if loop.kind == "parallel"), default=0)
    return (
        len(loops) if nest.stage_schedule.stage.is_recurrence and not all(map(is_pure_expression, nest.body)) else None
    )


def _is_cache_copy(nest: Nest) -> bool:
    stage, graph = nest.stage_schedule.stage, nest.graph
    is_data_movement = all(
        node.op in ("load", "select", "cast") for node in iterate_postorder(nest.body, lambda node: node.has_load)
    )
    scopes = {
        stage_schedule.scope for stage_schedule in (nest.stage_schedule, *graph.get_producers(nest.stage_schedule))
    }
    return is_data_movement and not stage.is_recurrence and stage.reduction is None and scopes != {"global"}


def _wrap_in_loops(variables: Sequence[Var], body: Block) -> Block:
    for var in reversed(variables):
        body = (For(var, ZERO, var.extent, body),)
    return body


class _TileLowering(StageLowering):
    def __init__(self, nest: Nest, loop_depth: int, tensorized_loop: Loop | None) -> None:
        super().__init__(nest)
        self.loop_depth, self.instruction = loop_depth, tensorized_loop.instruction if tensorized_loop else ""
        self.targets = nest.substitute_axes([out[nest.stage_schedule.stage.axes] for out in nest.outputs])

    def _emit_tile(
        self,
        axes: Sequence[Var],
        enclosing_guards: Set[Node],
        targets: Sequence[Load],
        values: Sequence[Node],
        instruction: str = "",
    ) -> Block:
        cond = simplify_node(create_conjunction(guard for guard in self.nest.guards if guard not in enclosing_guards))
        values = tuple(map(simplify_node, values if instruction else remove_empty_reductions(values)))
        return (TileAssign(tuple(axes), cond, tuple(targets), values, instruction),)

    @property
    def _outer_guards(self) -> Set[Node]:
        return set(self.get_guards(self.loop_depth))


class _ElementwiseTileLowering(_TileLowering):
    def __init__(
        self, nest: Nest, loop_depth: int, tensorized_loop: Loop | None, vectorized_variables: Set[Var]
    ) -> None:
        super().__init__(nest, loop_depth, tensorized_loop)
        # In a recurrence, only vectorized loops are proven independent. The other loops enclose the tile.
        self.axes = [
            var
            for var in nest.variables[loop_depth:]
            if var in vectorized_variables or not nest.stage_schedule.stage.is_recurrence
        ]

    def emit_body(self) -> Block:
        values = self.nest.substitute_axes(self.nest.body)
        tile = self._emit_tile(self.axes, self._outer_guards, self.targets, values, self.instruction)
        return _wrap_in_loops([var for var in self.nest.variables[self.loop_depth :] if var not in self.axes], tile)


class _ReductionTileLowering(_TileLowering):
    """Lowers a reduction stage to tiles.

    Reduction loops inside the tile become a reduction in its value. Those outside it require accumulators.
    """

    def __init__(self, nest: Nest, loop_depth: int, tensorized_loop: Loop | None) -> None:
        super().__init__(nest, loop_depth, tensorized_loop)
        assert nest.reduction is not None and nest.first_reduction_depth is not None
        self.reduction, self.accumulator_depth = (
            nest.reduction.map_operands(nest.substitute_axes),
            min(nest.first_reduction_depth, loop_depth),
        )
        reduction_variables = {var for loop, var in zip(nest.stage_schedule.loops, nest.variables) if loop.is_reduction}
        self.accumulator_axes = [
            var for var in nest.variables[self.accumulator_depth :] if var not in reduction_variables
        ]
        self.axes = [var for var in nest.variables[loop_depth:] if var not in reduction_variables]
        self.outer_reduction_axes = [var for var in nest.variables[:loop_depth] if var in reduction_variables]
        self.inner_reduction_axes = [var for var in nest.variables[loop_depth:] if var in reduction_variables]
        self.intrinsic_kind = tensorized_loop.intrinsic_kind if tensorized_loop else None
        if tensorized_loop:
            self._check_instruction(tensorized_loop)
        scope = get_intrinsic(self.instruction).accumulator_scope if self.instruction else "local"
        shape = tuple(simplify_node(var.extent.max(1)) for var in self.accumulator_axes)
        self.is_in_place = self.intrinsic_kind == "sum" and nest.stage_schedule.scope == scope
        self.buffers = [
            Buffer(f"{nest.stage_schedule.name}.acc", shape, identity_value.dtype, scope=scope)
            for identity_value in self.reduction.identity
        ]
        self.accumulators = (
            self.targets if self.is_in_place else tuple(buffer[self.accumulator_axes] for buffer in self.buffers)
        )

    def _check_instruction(self, tensorized_loop: Loop) -> None:
        stage_schedule, is_sum = self.nest.stage_schedule, self.reduction.reducer.kind == "sum"
        if tensorized_loop.intrinsic_kind == "sum" and not (
            is_sum and self.inner_reduction_axes and all(var.extent.hi for var in self.outer_reduction_axes)
        ):
            raise create_mismatch_error(
                stage_schedule, tensorized_loop, "The nest does not contain the reduction axis of a non-empty sum."
            )
        if tensorized_loop.intrinsic_kind == "atomic_sum":
            intrinsic = get_intrinsic(tensorized_loop.instruction)
            if not (
                is_sum and intrinsic.can_accept_dtype(self.reduction.terms[0].dtype) and tensorized_loop.is_reduction
            ):
                description = f"{intrinsic.format_dtypes()} sum".lstrip()
                raise create_mismatch_error(stage_schedule, tensorized_loop, f"It is not an axis of a {description}.")
            if (
                self.nest.outer_variables
                or stage_schedule.compute_with_level
                or stage_schedule.get_loop_depth(tensorized_loop.name)
            ):
                raise create_mismatch_error(
                    stage_schedule,
                    tensorized_loop,
                    "It is distributed across cores, so it must be the outermost loop of a root stage.",
                )

    def _emit_initialization(self, enclosing_guards: Set[Node]) -> Block:
        if self.is_in_place:
            return ()
        initialization = (
            ()
            if self.intrinsic_kind == "sum"
            else self._emit_tile(self.accumulator_axes, enclosing_guards, self.accumulators, self.reduction.identity)
        )
        return (*map(Allocate, self.buffers), *initialization)

    def _emit_result_store(
        self, axes: Sequence[Var], enclosing_guards: Set[Node], results: Sequence[Node], instruction: str = ""
    ) -> Block:
        body = substitute_variables(self.nest.substitute_axes(self.nest.body), dict(zip(self.nest.results, results)))
        return () if self.is_in_place else self._emit_tile(axes, enclosing_guards, self.targets, body, instruction)

    def emit_prologue(self, loop_depth: int, enclosing_guards: Set[Node]) -> Block:
        return self._emit_initialization(enclosing_guards) if loop_depth == self.accumulator_depth else ()

    def emit_epilogue(self, loop_depth: int, enclosing_guards: Set[Node]) -> Block:
        return (
            self._emit_result_store(self.accumulator_axes, enclosing_guards, self.accumulators)
            if loop_depth == self.accumulator_depth
            else ()
        )

    def _create_partial_reduction(self, axes: Sequence[Var], initial_values: Sequence[Node]) -> tuple[Node, ...]:
        """Return the reduction over only `axes`, starting from `initial_values`."""
        reduction, bound_axes = self.reduction, {var: copy_axis(var, "reduce") for var in axes}
        where, *terms = substitute_variables(
            [create_short_circuit_and(create_conjunction(self.nest.term_guards), reduction.where), *reduction.terms],
            bound_axes,
        )
        if axes:
            return replace(
                reduction.replace_terms(list(bound_axes.values()), terms, where), identity=tuple(initial_values)
            ).create_results()
        updates = reduction.apply_combine(initial_values, terms)
        for cond in reversed(split_conjuncts(where)):
            updates = tuple(
                create_select(cond, update, initial_value) for update, initial_value in zip(updates, initial_values)
            )
        return updates

    def _create_update(self) -> Sequence[Node]:
        reduction = self.reduction
        if self.intrinsic_kind == "atomic_sum":
            return self._create_partial_reduction(self.inner_reduction_axes, reduction.identity)
        if self.intrinsic_kind == "sum":
            is_first_iteration = create_conjunction(var <= 0 for var in self.outer_reduction_axes)
            return [
                create_select(is_first_iteration, 0, self.accumulators[0])
                + self._create_partial_reduction(self.inner_reduction_axes, reduction.identity)[0]
            ]
        if self.inner_reduction_axes and reduction.reducer.kind != "custom":
            return reduction.apply_combine(
                self.accumulators, self._create_partial_reduction(self.inner_reduction_axes, reduction.identity)
            )
        return self._create_partial_reduction(self.inner_reduction_axes, self.accumulators)

    def emit_body(self) -> Block:
        enclosing_guards = self._outer_guards
        if not self.outer_reduction_axes and self.intrinsic_kind != "sum":
            return self._emit_result_store(
                self.axes,
                enclosing_guards,
                self._create_partial_reduction(self.inner_reduction_axes, self.reduction.identity),
                self.instruction,
            )
        update = self._emit_tile(
            self.axes, enclosing_guards, self.accumulators, self._create_update(), self.instruction
        )
        return (
            update
            if self.outer_reduction_axes
            else (
                *self._emit_initialization(enclosing_guards),
                *update,
                *self._emit_result_store(self.axes, enclosing_guards, self.accumulators),
            )
        )
