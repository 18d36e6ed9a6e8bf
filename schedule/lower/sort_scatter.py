"""Lower sort and scatter stages, one 1-D slice at a time."""

import math
from collections.abc import Callable, Mapping
from functools import partial, reduce

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import BOOL, FLOAT64, INT32, INT64
from texpr.ir.expr import TRUE, ZERO, Buffer, Load, Node, Var, as_load, create_axis, create_conjunction, create_const
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.stage import Scatter, SliceStage, Sort
from texpr.ir.statements import Block, SortStatement, create_if
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.stage_lowering import StageLowering
from texpr.schedule.lower.statements import emit_assignment, is_pure_expression, open_guards
from texpr.schedule.sorting import merge, network, prefixes, quickselect, serial, threshold
from texpr.schedule.sorting.items import SortSlice

_SORT_EMITTERS: dict[str, Callable[..., None]] = {
    "merge": merge.emit_sort,
    "prefixes": prefixes.emit_sort,
    "quickselect": quickselect.emit_sort,
    "network": network.emit_sort,
    "threshold": threshold.emit_sort,
    "serial": serial.emit_sort,
}
_INDEX_BLOCK = 256
"""The number of target indices that vector code computes before scalar code applies their updates."""


class _SliceLowering(StageLowering):
    def _substitute_position(self, node: Node, position: Node) -> Node:
        """Return `node` evaluated at `position` in the current slice."""
        stage = self.nest.stage_schedule.stage
        assert isinstance(stage, SliceStage)
        return substitute_variables(
            [node], {**self.nest.point, stage.slice_axis: position, stage.axes[stage.dim]: position}
        )[0]

    def _create_output_accessor(self, out: Buffer) -> Callable[[Node], Load]:
        return lambda position: as_load(self._substitute_position(out[self.nest.stage_schedule.stage.axes], position))


class SortLowering(_SliceLowering):
    def emit_body(self) -> Block:
        builder, nest = BlockBuilder(), self.nest
        sort, (algorithm_name, options) = nest.stage_schedule.stage, nest.stage_schedule.algorithm
        assert isinstance(sort, Sort)
        slice_length, result_count = simplify_node(sort.slice_axis.extent), simplify_node(sort.axes[sort.dim].extent)
        result_count = simplify_node(reduce(Node.max, sort.ranks) + 1) if sort.ranks else result_count
        if ZERO in (slice_length, result_count) or not nest.outputs:
            return ()
        keys = nest.body[0]
        if not is_pure_expression(keys):
            # The algorithms require keys to be pure expressions, so compute any other keys into a buffer first.
            key_buffer = builder.allocate_array("keys", keys.dtype, slice_length)
            with builder.emit_for("k", slice_length) as k:
                emit_assignment(builder, [key_buffer[k]], [self._substitute_position(keys, k)])
            keys = key_buffer[sort.slice_axis]
        targets = {
            field: self._create_output_accessor(out)
            for field, out in zip(sort.fields, sort.outputs)
            if out in nest.outputs
        }
        read_key = partial(self._substitute_position, keys)
        if nest.stage_schedule.has_sort_intrinsic:
            slice_axis, position = create_axis("k", slice_length), create_axis("position", result_count)
            results = tuple(target(position) for target in targets.values())
            builder.emit_statements(
                SortStatement(slice_axis, read_key(slice_axis), position, results, tuple(targets), sort.descending)
            )
        else:
            sort_slice = SortSlice(
                builder,
                slice_length,
                result_count,
                sort.descending,
                read_key,
                targets.get("values"),
                targets.get("indices"),
                sort.ranks,
            )
            if algorithm_name == "prefixes" and len(sort_slice.word_dtypes) == 1:
                algorithm_name = "merge"  # An item is one word, so its prefix is the whole key.
            _SORT_EMITTERS[algorithm_name](sort_slice, **options)
            sort_slice.restore_lost_bits()
        return create_if(slice_length > 0 if sort.ranks else TRUE, builder.get_block())


class SelectionNetworkLowering(_SliceLowering):
    """Lowers the unrolled network of a few ranks. The slices of an innermost unrolled loop share one network."""

    def __init__(self, nest: Nest, nest_counts: Mapping[Var, int]) -> None:
        super().__init__(nest)
        loops = nest.stage_schedule.loops
        self.loop_depth -= bool(loops) and loops[-1].kind == "unrolled" and nest_counts[nest.variables[-1]] == 1

    @staticmethod
    def can_lower_nest(nest: Nest) -> bool:
        sort = nest.stage_schedule.stage
        return (
            isinstance(sort, Sort)
            and nest.stage_schedule.algorithm[0] == "network"
            and bool(nest.outputs and network.get_static_ranks(sort.ranks))
            and 0 < sort.slice_axis.extent.hi <= network.MAX_UNROLLED_SELECTION_LENGTH
            and is_pure_expression(nest.body[0])
        )

    def emit_body(self) -> Block:
        builder, jam_variables = BlockBuilder(), self.nest.variables[self.loop_depth :]
        slice_count = math.prod(var.extent.integer_value for var in jam_variables)

        def create_slice(slice_index: Node) -> tuple[SortSlice, Node]:
            values = dict.fromkeys(jam_variables, slice_index)
            (guard,) = substitute_variables([create_conjunction(self.nest.guards)], values)
            return self._create_slice(builder, values), guard

        sort_slices, guards = zip(*map(create_slice, map(create_const, range(slice_count))))
        for sort_slice, guard, items in zip(sort_slices, guards, network.select_static_ranks(sort_slices)):
            with builder.emit_if(guard):
                for position, item in enumerate(items):
                    sort_slice.store_result(create_const(position), item)
        with builder.emit_for("slice", slice_count) as slice_index:
            sort_slice, guard = create_slice(slice_index)
            with builder.emit_if(guard):
                sort_slice.restore_lost_bits()
        return builder.get_block()

    def _create_slice(self, builder: BlockBuilder, values: Mapping[Var, Node]) -> SortSlice:
        sort = self.nest.stage_schedule.stage
        assert isinstance(sort, Sort)

        def read_node(node: Node, position: Node) -> Node:
            return substitute_variables([self._substitute_position(node, position)], values)[0]

        def create_accessor(out: Buffer) -> Callable[[Node], Load]:
            return lambda position: as_load(read_node(out[sort.axes], position))

        targets = {
            field: create_accessor(out) for field, out in zip(sort.fields, sort.outputs) if out in self.nest.outputs
        }
        length = simplify_node(sort.slice_axis.extent)
        return SortSlice(
            builder,
            length,
            length,
            sort.descending,
            partial(read_node, self.nest.body[0]),
            targets.get("values"),
            targets.get("indices"),
            sort.ranks,
        )


class ScatterLowering(_SliceLowering):
    def emit_body(self) -> Block:
        builder, nest = BlockBuilder(), self.nest
        scatter, options = nest.stage_schedule.stage, nest.stage_schedule.algorithm[1]
        assert isinstance(scatter, Scatter)
        (out,), slice_length, copy_count = scatter.outputs, scatter.axes[scatter.dim].extent, options.get("copies", 1)
        get_output = self._create_output_accessor(out)
        # Scatter updates cannot be summed in blocks, so floats accumulate in a wider dtype to limit rounding error.
        dtype = FLOAT64 if scatter.accumulate and out.dtype.is_float else out.dtype
        get_accumulators: list[Callable[[Node], Load]] = [get_output]
        if dtype is not out.dtype or copy_count > 1:
            get_accumulators = [
                builder.allocate_array("totals", dtype, slice_length).__getitem__ for _ in range(copy_count)
            ]
        with builder.emit_for("i", slice_length) as i:
            initial_value = self._substitute_position(nest.body[0], i).cast(dtype)
            emit_assignment(
                builder,
                [get_accumulator(i) for get_accumulator in get_accumulators],
                [initial_value, *[create_const(-0.0, dtype)] * (copy_count - 1)],
            )
        self._emit_updates(builder, scatter, get_accumulators, options.get("lanes", 1))
        with builder.emit_for("i", 0 if get_accumulators == [get_output] else slice_length) as i:
            total = reduce(Node.__add__, list[Node](get_accumulator(i) for get_accumulator in get_accumulators))
            builder.emit_assign(get_output(i), total.cast(out.dtype))
        return builder.get_block() if nest.outputs else ()

    def _emit_updates(
        self, builder: BlockBuilder, scatter: Scatter, get_accumulators: list[Callable[[Node], Load]], lane_count: int
    ) -> None:
        """Emit the updates. Consecutive updates use different accumulators, so that they do not wait for each other."""
        (_, is_active, target_index, _), update_count = self.nest.body, scatter.slice_axis.extent

        def emit_range(start: Node, length: Node, get_index: Callable[[Node], Node]) -> None:
            with builder.emit_for("k", create_ceil_div(length, len(get_accumulators))) as k:
                for copy_index, get_accumulator in enumerate(get_accumulators):
                    offset = k * len(get_accumulators) + copy_index
                    with open_guards(builder, [offset < length, self._substitute_position(is_active, start + offset)]):
                        self._emit_update(builder, scatter, get_accumulator, start + offset, get_index(offset))

        if lane_count == 1:
            emit_range(ZERO, update_count, partial(self._substitute_position, target_index))
            return
        indices = builder.allocate_array(
            "indices", INT32 if scatter.axes[scatter.dim].hi < 2**31 else INT64, _INDEX_BLOCK
        )
        with builder.emit_for("block", create_ceil_div(update_count, _INDEX_BLOCK)) as block_index:
            start = block_index * _INDEX_BLOCK
            length = simplify_node((update_count - start).min(_INDEX_BLOCK))
            with (
                merge.open_position_loop(builder, length, lane_count) as offset,
                open_guards(builder, [self._substitute_position(is_active, start + offset)]),
            ):
                index = self._substitute_position(target_index, start + offset)
                emit_assignment(builder, [indices[offset]], [index.cast(indices.dtype)])
            emit_range(start, length, lambda offset: indices[offset].cast(INT64))

    def _emit_update(
        self, builder: BlockBuilder, scatter: Scatter, get_accumulator: Callable[[Node], Load], k: Node, index: Node
    ) -> None:
        target_index: Node = builder.allocate_array("index", index.dtype)[()]
        emit_assignment(builder, [as_load(target_index)], [index])
        lane_variables = self.nest.outer_lane_variables.union(
            var for var, loop in zip(self.nest.variables, self.nest.stage_schedule.loops) if loop.kind == "vectorized"
        )
        if lane_variables and lane_variables.isdisjoint(index.free_variables):
            target_index = index  # A variable has one value for each lane, which would make the accesses gathers.
        # A failed bounds check yields index 0, which is out of bounds for an empty slice.
        with builder.emit_if(scatter.axes[scatter.dim].extent > 0):
            accumulator = get_accumulator(target_index)
            value = self._substitute_position(self.nest.body[3], k).cast(accumulator.dtype)
            if scatter.accumulate:
                value = accumulator | value if accumulator.dtype is BOOL else accumulator + value
            emit_assignment(builder, [accumulator], [value])
