"""Lower a reduction stage: initialize and update the accumulators, combine partial results, and store."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import product

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import BOOL, UNSIGNED_DTYPES
from texpr.ir.expr import (
    DOT_PRODUCT_LENGTHS,
    ONE,
    ZERO,
    Buffer,
    Load,
    Node,
    Var,
    create_conjunction,
    create_const,
    create_node,
    create_select,
    create_short_circuit_and,
    get_loop_variables,
    split_conjuncts,
)
from texpr.ir.op_table import UNROLLED_REDUCTION_OPS
from texpr.ir.reduction import Reduction, is_strict_extremum, specialize_for_sequential_order
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.statements import Allocate, Block, For, LoopKind, create_if
from texpr.limits import MAX_LANES, STRIP_LANES
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.stage_lowering import StageLowering
from texpr.schedule.lower.statements import emit_assignment, is_pure_expression, open_guards
from texpr.schedule.primitives.rfactor import is_dense_arg_reduction
from texpr.schedule.state.stage_schedule import is_row_major_order


class ReductionLowering(StageLowering):
    """Lowers a reduction stage.

    Accumulators span the spatial loops inside the outermost reduction loop, and form a register tile if small. A
    vectorized or tree reduction loop adds a dimension of partial results, which the epilogue reduces.
    """

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        assert nest.reduction is not None and nest.first_reduction_depth is not None
        self.reduction_depth = nest.first_reduction_depth
        self.reduction = nest.reduction.map_operands(nest.substitute_axes)
        inner_loops = list(zip(nest.stage_schedule.loops, nest.variables))[self.reduction_depth :]
        accumulator_loops = [
            (loop, var)
            for loop, var in inner_loops
            if not loop.is_reduction or loop.is_tree_reduction or loop.kind == "vectorized"
        ]
        accumulator_loops.sort(key=lambda pair: pair[0].kind == "vectorized")
        self.loops = {var: loop for loop, var in accumulator_loops}
        self.widths = {
            var: _compute_accumulator_width(var, loop.kind == "vectorized", loop.is_reduction)
            for loop, var in accumulator_loops
        }
        shape = tuple(self.widths.values())
        self.buffers = [
            Buffer(
                f"{nest.stage_schedule.name}.acc",
                shape,
                identity.dtype,
                scope="local",
                ignores_inactive_lanes=not self._has_masked_terms,
            )
            for identity in self.reduction.identity
        ]

    @cached_property
    def _conditions(self) -> list[Node]:
        return [*self.nest.term_guards, *split_conjuncts(self.reduction.where)]

    @cached_property
    def _has_masked_terms(self) -> bool:
        """Whether a lane may be masked for individual terms, rather than for all terms of an unstored element."""
        loop_variable_pairs = list(zip(self.nest.stage_schedule.loops, self.nest.variables))
        scalar_variables = {var for loop, var in loop_variable_pairs if loop.is_reduction and loop.kind != "vectorized"}
        scalar_variables.update(var for var in self.nest.outer_variables if var not in self.nest.outer_lane_variables)
        has_vector_reduction = any(loop.is_reduction and loop.kind == "vectorized" for loop, _ in loop_variable_pairs)
        return has_vector_reduction or any(
            cond.has_load or get_loop_variables(cond) - scalar_variables for cond in self._conditions
        )

    def get_guards(self, loop_depth: int) -> list[Node]:
        term_conditions = [cond for cond in self._conditions if loop_depth > self.reduction_depth and not cond.has_load]
        pure_conditions = [cond for cond in term_conditions if is_pure_expression(cond)]
        return [*super().get_guards(loop_depth), *self._filter_testable_guards(pure_conditions, loop_depth)]

    def _load_accumulators(self, index: dict[Var, Node]) -> list[Load]:
        return [buffer[[index.get(var, var) for var in self.widths]] for buffer in self.buffers]

    def _wrap_in_spatial_loops(self, body: Block) -> Block:
        inner_loops = list(zip(self.nest.stage_schedule.loops, self.nest.variables))[self.reduction_depth :]
        for loop, var in reversed(inner_loops):
            if not loop.is_reduction:
                body = (For(var, ZERO, var.extent, body, loop.kind),)
        return body

    @contextmanager
    def _open_partial_loops(self, builder: BlockBuilder, variables: Sequence[Var]) -> Iterator[dict[Var, Node]]:
        with ExitStack() as stack:
            kinds: dict[Var, LoopKind] = {
                var: "vectorized" if self.loops[var].kind == "vectorized" else "serial" for var in variables
            }
            yield {
                var: stack.enter_context(builder.emit_for(var.name, self.widths[var], kinds[var])) for var in variables
            }

    @property
    def _partial_variables(self) -> list[Var]:
        return [var for var, loop in self.loops.items() if loop.is_reduction]

    def emit_prologue(self, loop_depth: int, enclosing_guards: Set[Node]) -> Block:
        if loop_depth != self.reduction_depth:
            return ()
        builder = BlockBuilder()
        with self._open_partial_loops(builder, self._partial_variables) as index:
            emit_assignment(builder, self._load_accumulators(index), self.reduction.identity)
        is_constant_identity = not any(identity.has_load for identity in self.reduction.identity)
        initialization = (
            builder.get_block() if is_constant_identity else self._wrap_in_guards(builder.get_block(), enclosing_guards)
        )
        return (*map(Allocate, self.buffers), *self._wrap_in_spatial_loops(initialization))

    def _wrap_in_guards(self, body: Block, enclosing_guards: Set[Node]) -> Block:
        return create_if(create_conjunction(guard for guard in self.nest.guards if guard not in enclosing_guards), body)

    def emit_body(self) -> Block:
        builder, reduction = BlockBuilder(), self.reduction
        accumulators = self._load_accumulators(
            {var: var % self.widths[var] for var in self._partial_variables if self.loops[var].kind == "vectorized"}
        )
        specialized_reduction = (
            specialize_for_sequential_order(reduction) if self._has_increasing_positions else reduction
        )
        with open_guards(builder, [cond for cond in self._conditions if cond.has_load or not is_pure_expression(cond)]):
            emit_assignment(
                builder,
                accumulators,
                _create_fused_update(reduction, accumulators)
                or specialized_reduction.apply_combine(accumulators, reduction.terms),
            )
        return builder.get_block()

    @cached_property
    def _has_increasing_positions(self) -> bool:
        """Whether this is a dense arg-reduction in which each accumulator receives positions in increasing order."""
        stage_schedule, reduction = self.nest.stage_schedule, self.nest.reduction
        if reduction is None or not is_dense_arg_reduction(reduction):
            return False
        return is_row_major_order(reduction.axes, *stage_schedule.filter_loops(is_reduction=True))

    def emit_epilogue(self, loop_depth: int, enclosing_guards: Set[Node]) -> Block:
        if loop_depth != self.reduction_depth:
            return ()
        builder, partial_variables = BlockBuilder(), self._partial_variables
        for i, var in enumerate(partial_variables):
            reduced_indices = dict.fromkeys(partial_variables[:i], ZERO)
            if var is partial_variables[-1] and self.loops[var].kind == "vectorized":
                self._emit_lane_reduction(builder, var, reduced_indices)
            else:
                self._emit_tree_reduction(builder, var, reduced_indices, partial_variables[i + 1 :])
        results = list[Node](self._load_accumulators(dict.fromkeys(partial_variables, ZERO)))
        if self._has_increasing_positions:
            has_terms = create_conjunction(var.extent > 0 for var in self.reduction.axes)
            results[1] = create_select(has_terms, results[1].max(0), -1)
        builder.emit_statements(
            *self._emit_store(substitute_variables(self.nest.body, dict(zip(self.nest.results, results))))
        )
        return self._wrap_in_spatial_loops(self._wrap_in_guards(builder.get_block(), enclosing_guards))

    def _emit_lane_reduction(self, builder: BlockBuilder, var: Var, reduced_indices: dict[Var, Node]) -> None:
        lane_count, reducer = self.widths[var].integer_value, self.reduction.reducer
        with builder.emit_for("lane", lane_count, "vectorized") as lane:
            accumulators = self._load_accumulators({**reduced_indices, var: lane})
            if reducer.is_arg_reduction:
                _emit_lane_arg_reduction(builder, lane, reducer.kind, *accumulators)
            else:
                _emit_butterfly_reduction(builder, lane, accumulators, self.reduction.apply_combine)

    def _emit_tree_reduction(
        self, builder: BlockBuilder, var: Var, reduced_indices: dict[Var, Node], remaining_variables: Sequence[Var]
    ) -> None:
        """Reduce the partial results along `var` by combining adjacent pairs, which preserves the order of terms."""
        width = self.widths[var]
        level_count = max(width.hi - 1, 0).bit_length()
        with builder.emit_for("level", level_count, "unrolled" if level_count <= 6 else "serial") as level:
            distance = create_const(1) << level
            with (
                builder.emit_for("pair", create_ceil_div(width - distance, 2 * distance)) as pair_index,
                self._open_partial_loops(builder, remaining_variables) as index,
            ):
                left_accumulators, right_accumulators = (
                    self._load_accumulators({**reduced_indices, **index, var: distance * (2 * pair_index + i)})
                    for i in (0, 1)
                )
                emit_assignment(
                    builder, left_accumulators, self.reduction.apply_combine(left_accumulators, right_accumulators)
                )


class UnrolledReductionLowering(StageLowering):
    """Lowers a reduction whose loops are innermost and unrolled to one expression, which a later pass reassociates."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        assert nest.first_reduction_depth is not None
        self.loop_depth = nest.first_reduction_depth

    @staticmethod
    def can_lower_nest(nest: Nest, nest_counts: Mapping[Var, int]) -> bool:
        """Return whether this class applies. `nest_counts` has the number of nests inside each loop."""
        reduction, stage_schedule = nest.reduction, nest.stage_schedule
        if reduction is None:
            return False
        loops, term = stage_schedule.loops[nest.first_reduction_depth :], reduction.terms[0]
        return (
            reduction.reducer.kind in UNROLLED_REDUCTION_OPS
            and all(loop.is_reduction and not loop.is_tree_reduction for loop in loops)
            and all(loop.kind == "unrolled" or nest.extents[loop.name] is ONE for loop in loops)
            and not _create_fused_update(reduction, reduction.terms)
            and term.dtype is not BOOL
            and is_pure_expression(term)
            and is_pure_expression(reduction.where)
            and nest_counts[nest.variables[-len(loops)]] == 1
        )

    def emit_body(self) -> Block:
        nest, reduction = self.nest, self.nest.reduction
        assert reduction is not None
        where, term, identity = nest.substitute_axes([reduction.where, *reduction.terms, *reduction.identity])
        term = create_select(create_short_circuit_and(create_conjunction(nest.term_guards), where), term, identity)
        variables = nest.variables[self.loop_depth :]
        terms = (
            substitute_variables([term], dict(zip(variables, map(create_const, point))))[0]
            for point in product(*(range(var.extent.integer_value) for var in variables))
        )
        result = create_node(UNROLLED_REDUCTION_OPS[reduction.reducer.kind], term.dtype, (identity, *terms))
        return self._emit_store(substitute_variables(nest.body, {nest.results[0]: result}))


def _emit_butterfly_reduction(
    builder: BlockBuilder,
    lane: Node,
    accumulators: Sequence[Load],
    combine_values: Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]],
) -> None:
    """Reduce `accumulators` across lanes with `combine_values`, leaving the result in every lane."""
    lane_count = lane.hi + 1
    with builder.emit_for("step", lane_count.bit_length() - 1, "unrolled") as step_index:
        source_lane = lane ^ create_const(lane_count // 2) >> step_index
        emit_assignment(
            builder,
            accumulators,
            combine_values(accumulators, [create_node("shuffle", x.dtype, (x, source_lane)) for x in accumulators]),
        )


def _emit_lane_arg_reduction(builder: BlockBuilder, lane: Node, kind: str, value: Load, position: Load) -> None:
    """Reduce `value` across lanes to its extremum, then `position` to the lowest position of that extremum.

    The two dependency chains are shorter than the one that comparing (value, position) pairs would form.
    """
    lane_value, unsigned_dtype = builder.allocate_scalar("lane_value", value), UNSIGNED_DTYPES[position.dtype.bits]
    _emit_butterfly_reduction(builder, lane, [value], lambda a, b: [a[0].apply_binary(kind.removeprefix("arg"), b[0])])
    builder.emit_assign(
        position, create_select(is_strict_extremum(kind, value, lane_value), position.coerce_operand(-1), position)
    )
    _emit_butterfly_reduction(
        builder,
        lane,
        [position],
        lambda a, b: [a[0].cast(unsigned_dtype).min(b[0].cast(unsigned_dtype)).cast(position.dtype)],
    )


def _create_fused_update(reduction: Reduction, accumulators: Sequence[Node]) -> list[Node]:
    """Return the fused multiply-add or dot update of `accumulators` for a sum of products, or else an empty list.

    No other float arithmetic is contracted.
    """
    term = reduction.terms[0]
    fused_op = (
        "fma" if term.op == "mul" and term.dtype.is_float else term.op if term.op in DOT_PRODUCT_LENGTHS else None
    )
    return (
        [create_node(fused_op, term.dtype, (*term.args[:2], accumulators[0]))]
        if fused_op and reduction.reducer.kind == "sum"
        else []
    )


def _compute_accumulator_width(var: Var, is_vector: bool, is_reduction: bool) -> Node:
    """Return the accumulator extent along `var`.

    It is rounded up to full vectors, so that accesses need no mask, and is at least 1, to store the identity.
    """
    extent = var.extent
    if is_vector and extent.is_const and extent.integer_value <= MAX_LANES:
        return create_const(1 << max(extent.integer_value - 1, 0).bit_length())
    return create_const(STRIP_LANES) if is_vector and is_reduction else simplify_node(extent.max(1))
