"""Mappings of a layer's weights to cores. Weights are stationary, so all layers must fit in the crossbars together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.auto.features import PIMStageFeatures, TileSizes
from texpr.codegen.pim.instruction_selection.grid import count_points, get_extent
from texpr.codegen.pim.instructions import INSTRUCTIONS
from texpr.codegen.pim.resources import check_weight_width
from texpr.ir.expr import Var


class Layer:
    def __init__(self, features: PIMStageFeatures) -> None:
        assert features.product and features.column_grouping
        self.features, self.product, self.machine = features, features.product, features.machine
        self.column_axis, self.group_size = features.column_grouping
        self.weight_bits = features.product.weight.dtype.bits
        check_weight_width(features.name, self.machine.target, self.weight_bits)
        self.batch_axes = [
            var
            for var in features.spatial_axes
            if var in features.product.weight.free_variables and var is not self.column_axis
        ]
        """The axes that index separate weight matrices."""
        self.pixel_axes = [var for var in features.spatial_axes if var not in features.product.weight.free_variables]
        self.longest_reduction_axis = features.product.axes[-1]

    def _enumerate_column_counts(self) -> set[int]:
        if self.group_size < get_extent(self.column_axis):
            return {
                column_count for column_count in range(2, self.group_size + 1) if self.group_size % column_count == 0
            }
        columns_per_crossbar = self.machine.target.count_weight_columns(self.weight_bits)
        crossbar_count = divide_ceil(self.group_size, columns_per_crossbar)
        return {
            min(max(divide_ceil(crossbar_count, block_count) * columns_per_crossbar, 2), self.group_size)
            for block_count in range(1, crossbar_count + 1)
        }

    def _enumerate_row_partitions(self) -> Iterator[tuple[int, bool]]:
        """Yield (rows per core, whether the reduction axes are fused so that the rows fill whole crossbars)."""
        term_count, axis_extent, crossbar_rows = (
            self.features.term_count,
            get_extent(self.longest_reduction_axis),
            self.machine.target.rows,
        )
        core_counts = range(1, min(self.machine.core_count, divide_ceil(term_count, crossbar_rows) * 2 - 1) + 1)
        axis_aligned_row_counts = {
            divide_ceil(axis_extent, core_count) * (term_count // axis_extent) for core_count in core_counts
        }
        crossbar_aligned_row_counts = {
            min(divide_ceil(divide_ceil(term_count, crossbar_rows), core_count) * crossbar_rows, term_count)
            for core_count in core_counts
        } - axis_aligned_row_counts
        yield from ((row_count, False) for row_count in sorted(axis_aligned_row_counts))
        yield from ((row_count, axis_extent < term_count) for row_count in sorted(crossbar_aligned_row_counts))

    @cached_property
    def mappings(self) -> list[WeightMapping]:
        """The mappings with one replica of the weights, ordered by increasing crossbar use."""
        mappings = [
            WeightMapping(self, column_count, *row_partition, 1)
            for column_count in sorted(self._enumerate_column_counts())
            for row_partition in self._enumerate_row_partitions()
        ]
        return sorted(
            mappings, key=lambda mapping: (mapping.core_count * mapping.crossbars_per_core, mapping.crossbars_per_core)
        )

    def enumerate_replicated_mappings(self) -> Iterator[WeightMapping]:
        for mapping in self.mappings:
            max_replica_count = min(self.machine.core_count // mapping.core_count, count_points(self.pixel_axes))
            for replica_count in sorted(
                {max_replica_count, *(1 << exponent for exponent in range(max_replica_count.bit_length()))}
            ):
                yield WeightMapping(
                    self, mapping.column_count, mapping.row_count, mapping.has_fused_reduction_axes, replica_count
                )


@dataclass(frozen=True)
class WeightMapping:
    """An assignment of a layer's weights to cores.

    A block is `column_count` columns of one matrix. A core group has one core per `row_count` rows of its blocks.
    """

    layer: Layer
    column_count: int
    row_count: int
    has_fused_reduction_axes: bool
    replica_count: int

    def __str__(self) -> str:
        return f"{self.replica_count} of {self.row_count}x{self.column_count}"

    @cached_property
    def partition_count(self) -> int:
        return divide_ceil(self.layer.features.term_count, self.row_count)

    @cached_property
    def block_count(self) -> int:
        return divide_ceil(get_extent(self.layer.column_axis), self.column_count) * count_points(self.layer.batch_axes)

    @cached_property
    def blocks_per_core_group(self) -> int:
        return divide_ceil(self.block_count, self.layer.machine.core_count // self.partition_count)

    @cached_property
    def core_count(self) -> int:
        return divide_ceil(self.block_count, self.blocks_per_core_group) * self.partition_count * self.replica_count

    @cached_property
    def crossbars_per_core(self) -> int:
        """The crossbars that this mapping occupies on each of its cores."""
        return self.blocks_per_core_group * self.layer.machine.target.count_crossbars(
            self.row_count, self.column_count, self.layer.weight_bits
        )

    @cached_property
    def split_factor(self) -> int:
        """The factor by which the reduction loop is split."""
        layer = self.layer
        return (
            self.row_count
            if self.has_fused_reduction_axes
            else self.row_count // (layer.features.term_count // get_extent(layer.longest_reduction_axis))
        )

    @cached_property
    def tile_sizes(self) -> TileSizes:
        """The tile sizes of one core's partition of one block, over all pixels."""
        layer = self.layer
        reduction_sizes: dict[Var, int] = (
            {} if self.has_fused_reduction_axes else {layer.longest_reduction_axis: self.split_factor}
        )
        return {layer.column_axis: self.column_count, **dict.fromkeys(layer.batch_axes, 1), **reduction_sizes}

    def estimate_pixel_cost(self, lane_count: int) -> tuple[float, float]:
        """Return (cycles on a core group's first core, instructions on all its cores) for one pixel."""
        features, dtype = self.layer.features, self.layer.product.data.dtype
        product_count = divide_ceil(self.row_count, self.layer.machine.target.rows)
        gather_count = divide_ceil(
            self.row_count,
            get_extent(self.layer.longest_reduction_axis) if self.has_fused_reduction_axes else self.split_factor,
        )
        vector_operation_count = product_count + self.partition_count - 2 + features.operation_count
        vector_unit_cycles = (
            features.machine.estimate_vector_cycles(self.row_count)
            + gather_count * features.machine.costs.issue_cycles
            + vector_operation_count * features.machine.estimate_vector_cycles(lane_count)
        )
        message_cycles = (self.partition_count - 1) * (
            divide_ceil(lane_count * features.max_element_bytes, features.machine.flit_bytes)
            + 2 * features.machine.costs.issue_cycles
        )
        cycles = (
            max(vector_unit_cycles, product_count * INSTRUCTIONS["mvmul"].estimate_cycles({}, dtype.name))
            + message_cycles
        )
        return cycles, self.partition_count * (gather_count + 2 * product_count + 2) + features.operation_count

    @cached_property
    def estimated_cost(self) -> float:
        """The estimated cycles, plus a small penalty per instruction because program length is limited."""
        features, pixel_count = self.layer.features, count_points(self.layer.pixel_axes)
        cycles, instruction_count = self.estimate_pixel_cost(self.column_count)
        memory_cycles = features.estimate_transfer_cycles(self.tile_sizes)[0] * self.block_count * self.partition_count
        compute_cycles = cycles * self.blocks_per_core_group * divide_ceil(pixel_count, self.replica_count)
        return (
            compute_cycles
            + memory_cycles
            + instruction_count * pixel_count * self.block_count / features.machine.costs.issue_cycles
            + self.core_count
        )

    @property
    def fits_local_memory(self) -> bool:
        features = self.layer.features
        return (
            features.estimate_local_bytes(
                {**self.tile_sizes, **dict.fromkeys(self.layer.pixel_axes, 1)}, self.column_count
            )
            <= features.machine.target.local_memory
        )

    def can_allocate(self, free_crossbar_counts: Sequence[int]) -> bool:
        """Return whether this mapping fits in `free_crossbar_counts`, which is sorted in descending order."""
        return free_crossbar_counts[self.core_count - 1] >= self.crossbars_per_core

    def subtract_crossbars(self, free_crossbar_counts: Sequence[int]) -> list[int]:
        return sorted(
            (
                free_crossbar_count - self.crossbars_per_core * (index < self.core_count)
                for index, free_crossbar_count in enumerate(free_crossbar_counts)
            ),
            reverse=True,
        )
