"""Stage features for the PIM scheduler, with inlined stages expanded, and per-tile traffic and memory estimates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from texpr.analysis.intervals import estimate_interval_extent
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.auto.machine import PIMMachine
from texpr.codegen.pim.constant_evaluator import ConstantEvaluator
from texpr.codegen.pim.instruction_selection.grid import get_extent
from texpr.codegen.pim.instruction_selection.products import CrossbarProduct
from texpr.codegen.pim.instruction_selection.storage import MAX_COALESCED_STRIDE
from texpr.codegen.pim.legality import DATA_MOVEMENT_OPS
from texpr.codegen.pim.legalization import legalize_nodes
from texpr.ir.expr import Load, Node, Var, collect_loads, iterate_postorder
from texpr.ir.reduction import Reduction
from texpr.ir.simplify import substitute_variables
from texpr.schedule.auto.context import SchedulerContext
from texpr.schedule.auto.features import BaseStageFeatures, get_axis_names
from texpr.schedule.auto.tiling import split_loops
from texpr.schedule.stage import Stage

type TileSizes = Mapping[Var, int]
"""Tile sizes by axis. An axis that is absent is not tiled."""

_NON_ARITHMETIC_OPS = (*DATA_MOVEMENT_OPS, "cast")


@dataclass(frozen=True)
class PIMContext(SchedulerContext):
    machine: PIMMachine
    constant_evaluator: ConstantEvaluator

    def extract_features(self, name: str) -> PIMStageFeatures:
        return PIMStageFeatures(self.graph, name, self)


@dataclass(frozen=True, eq=False)
class PIMStageFeatures(BaseStageFeatures):
    context: PIMContext

    def get_extent(self, var: Var) -> int:
        return get_extent(var)

    @property
    def machine(self) -> PIMMachine:
        return self.context.machine

    @property
    def constant_evaluator(self) -> ConstantEvaluator:
        return self.context.constant_evaluator

    @property
    def stage_handle(self) -> Stage:
        """The object that applies schedule primitives to the stage."""
        return self.context.get_stage(self)

    @cached_property
    def spatial_axes(self) -> list[Var]:
        return [var for var in self.stage.axes if get_extent(var) > 1]

    @cached_property
    def reduction(self) -> Reduction | None:
        """The reduction that is evaluated at run time. It may belong to an inlined producer."""
        return next(iter(self.constant_evaluator.collect_runtime_reductions(self.body)), None)

    @property
    def reduction_axes(self) -> tuple[Var, ...]:
        return self.reduction.axes if self.reduction else ()

    @cached_property
    def product(self) -> CrossbarProduct | None:
        is_product_candidate = (
            self.reduction and self.term_count and self.element_count and not self.stage.is_recurrence
        )
        return (
            CrossbarProduct.from_reduction(self.reduction, self.constant_evaluator)
            if self.reduction and is_product_candidate
            else None
        )

    @cached_property
    def column_grouping(self) -> tuple[Var, int] | None:
        """The axis that is mapped to crossbar columns, and the number of its iterations that share an input vector."""
        if self.product is None:
            return None
        candidates = [(var, self._count_columns_per_input(self.product, var)) for var in reversed(self.spatial_axes)]
        return max(
            (candidate for candidate in candidates if candidate[1] > 1),
            key=lambda candidate: candidate[1],
            default=None,
        )

    @staticmethod
    def _count_columns_per_input(product: CrossbarProduct, var: Var) -> int:
        if product.is_column_index_set({var}):
            return get_extent(var)
        for node in (
            iterate_postorder([product.data])
            if var in product.weight.free_variables - product.row_predicate.free_variables
            else ()
        ):
            is_group_index = node.op == "floordiv" and node.args[0] is var and node.args[1].is_const
            if (
                is_group_index
                and var not in substitute_variables([product.data], {node: node.coerce_operand(0)})[0].free_variables
            ):
                return node.args[1].integer_value
        return 1

    @cached_property
    def _data_nodes(self) -> list[Node]:
        return list(self.constant_evaluator.iterate_runtime_nodes(legalize_nodes(self.body, self.constant_evaluator)))

    @cached_property
    def operation_count(self) -> int:
        return sum(node.op not in _NON_ARITHMETIC_OPS for node in self._data_nodes)

    @cached_property
    def max_element_bytes(self) -> int:
        return max(node.dtype.size_bytes for node in (*self._data_nodes, *self.body))

    @cached_property
    def loads(self) -> list[Load]:
        """The stage's loads, excluding weights that are stored in crossbars."""
        weights = collect_loads([self.product.weight]) if self.product and self.column_grouping else []
        return [load for load in collect_loads(self.body) if load not in weights]

    @cached_property
    def window_axes(self) -> set[Var]:
        """The spatial axes that occur in a load index together with a reduction axis, or in the reduction guard."""
        indices = [
            index
            for load in self.loads
            for index in load.args
            if not index.free_variables.isdisjoint(self.reduction_axes)
        ]
        guards = [self.reduction.where] if self.reduction else []
        return {var for node in (*indices, *guards) for var in node.free_variables if var in self.spatial_axes}

    def count_tiles(self, tile_sizes: TileSizes) -> int:
        return math.prod(
            divide_ceil(get_extent(var), tile_sizes.get(var, get_extent(var))) for var in self.spatial_axes
        )

    def count_tile_elements(self, tile_sizes: TileSizes) -> int:
        return math.prod(tile_sizes.get(var, get_extent(var)) for var in self.spatial_axes)

    def split_axes(self, axes: Sequence[Var], tile_sizes: TileSizes) -> tuple[list[str], list[str]]:
        """Split `axes` by `tile_sizes`, and return the loops over tiles and the inner loop of each axis."""
        loop_sizes = dict(zip(get_axis_names(axes), (tile_sizes.get(var, get_extent(var)) for var in axes)))
        return split_loops(self.stage_handle, loop_sizes, keep_unit_loops=True)

    def estimate_traffic_bytes(self, tile_sizes: TileSizes) -> int:
        """Return the bytes that one tile of `tile_sizes` loads and stores."""
        return sum(
            _compute_footprint(access, tile_sizes)[0] * access.dtype.size_bytes for access in self.memory_accesses
        )

    def estimate_transfer_cycles(self, tile_sizes: TileSizes) -> tuple[float, float]:
        """Return (global memory cycles, core cycles) for the transfers of one tile of `tile_sizes`."""
        memory_cycles = issue_cycles = 0.0
        for access in self.memory_accesses:
            element_count, burst_length = _compute_footprint(access, tile_sizes)
            memory_cycles += (
                element_count
                / burst_length
                * divide_ceil(burst_length * access.dtype.size_bytes, self.machine.global_bytes_per_cycle)
            )
            issue_cycles += element_count / burst_length * self.machine.costs.issue_cycles
        return memory_cycles, memory_cycles + issue_cycles

    def estimate_local_bytes(self, tile_sizes: TileSizes, lane_count: int) -> int:
        """Return a conservative estimate of the local memory, in bytes, of one tile of `tile_sizes`.

        The estimate includes the inputs of this tile and the previous tile, a gathered or converted copy, the results
        before and after transposition, and several vectors of `lane_count` elements for intermediate values.
        """
        term_bytes = self.reduction.terms[0].dtype.size_bytes if self.reduction and not self.column_grouping else 0
        input_bytes = sum(
            _compute_footprint(load, tile_sizes)[0]
            * (2 * load.dtype.size_bytes + max(load.dtype.size_bytes, term_bytes))
            for load in self.loads
        )
        result_count = 3 * self.count_tile_elements(tile_sizes) * len(self.body)
        return (
            input_bytes
            + (result_count + lane_count * (self.operation_count + self.term_count.bit_length() + 2))
            * self.max_element_bytes
        )


def _count_tile_points(node: Node, tile_sizes: TileSizes) -> int:
    return math.prod(tile_sizes.get(var, var.hi + 1) for var in node.free_variables)


def _compute_footprint(load: Load, tile_sizes: TileSizes) -> tuple[int, int]:
    """Return the number of elements that `load` accesses in one tile, and the length of each contiguous burst."""
    element_count, burst_length, is_contiguous, max_stride = 1, 1, True, MAX_COALESCED_STRIDE
    for index, dim_extent in reversed(list(zip(load.args, load.buffer.shape))):
        accessed_extent = max(
            min(
                estimate_interval_extent(index, tile_sizes),
                _count_tile_points(index, tile_sizes) * max_stride,
                dim_extent.hi,
            ),
            1,
        )
        element_count, burst_length = (
            element_count * accessed_extent,
            burst_length * accessed_extent if is_contiguous else burst_length,
        )
        is_contiguous, max_stride = is_contiguous and accessed_extent == dim_extent.hi, 1
    element_count = max(min(element_count, _count_tile_points(load, tile_sizes) * MAX_COALESCED_STRIDE), 1)
    return element_count, min(burst_length, element_count)
