"""Recognize contractions, and select their register tiles.

A contraction is a reduction in which each operand is reused along an axis that indexes the other operand.
"""

import math
from dataclasses import dataclass

from texpr.analysis.contraction import find_reuse_pairs
from texpr.ir.expr import Var
from texpr.schedule.auto.context import CPUContext, VectorContext
from texpr.schedule.auto.features import StageFeatures, StridedAccess, estimate_extent
from texpr.schedule.cpu_machine import CPUCostParameters


@dataclass(frozen=True)
class RegisterTile:
    """An accumulator tile: `row_count` rows along `broadcast_axis` by `vector_count` vectors along `vector_axis`."""

    vector_axis: Var
    vector_count: int
    lane_count: int
    broadcast_axis: Var
    row_count: int
    efficiency: float

    @property
    def width(self) -> int:
        return self.vector_count * self.lane_count

    @property
    def label(self) -> str:
        return f"{self.broadcast_axis.name}:{self.row_count},{self.vector_axis.name}:{self.width}"


def get_operands(features: StageFeatures) -> list[StridedAccess]:
    return [
        access
        for access in features.accesses[: len(features.loads)]
        if any(var in access.strides for var in features.reduction_axes)
    ]


def find_reuse_axes(context: VectorContext, features: StageFeatures) -> list[tuple[Var, Var]]:
    """Return the valid (vector axis, broadcast axis) pairs for a register tile, or [] for a non-contraction."""
    if (
        features.reduction is None
        or len(features.reduction.identity) > 1
        or features.operation_count > context.costs.max_term_operations
        or features.term_count < context.costs.min_contraction_terms
        or not features.iteration_count
    ):
        return []
    operands, graph = get_operands(features), context.graph
    has_only_reduction_consumers = not features.is_output and all(
        consumer.stage.reduction and math.prod(map(estimate_extent, consumer.stage.loop_axes)) <= features.element_count
        for consumer in graph.get_consumers(graph[features.name])
    )
    if any(None in access.strides.values() for access in operands) or (
        has_only_reduction_consumers and features.term_count < context.costs.min_terms_with_reduction_consumers
    ):
        return []
    return [
        (vector_axis, broadcast_axis)
        for vector_axis, broadcast_axis in find_reuse_pairs(
            features.spatial_axes, [access.strides for access in operands]
        )
        if estimate_extent(vector_axis) * 2 >= context.get_lane_count(features)
    ]


def find_constant_operand_axes(context: CPUContext, features: StageFeatures) -> list[Var]:
    """Return the spatial axes of a contraction's constant operand, or [] if the last one cannot be the vector axis.

    A constant operand is packed at build time.
    """
    constant_accesses = [access for access in get_operands(features) if context.is_constant(access.buffer)]
    axes = [var for var in features.spatial_axes if any(var in access.strides for access in constant_accesses)]
    return axes if any([vector_axis] == axes[-1:] for vector_axis, _ in find_reuse_axes(context, features)) else []


def has_distant_terms(context: CPUContext, features: StageFeatures, axis: Var) -> bool:
    """Return whether consecutive terms of an operand that `axis` indexes are too far apart to be cached well."""
    return any(
        abs(access.get_stride(features.reduction_axes[-1]) or 0) * access.buffer.dtype.size_bytes
        >= context.costs.large_stride_bytes
        for access in get_operands(features)
        if axis in access.strides
    )


def _estimate_step_cycles(costs: CPUCostParameters, vector_count: int, row_count: int) -> float:
    """Return the estimated cycles for one reduction step of a register tile."""
    load_count = vector_count + row_count
    bottleneck_cycles = max(
        vector_count * row_count / costs.multiply_adds_per_cycle,
        costs.multiply_add_latency,
        load_count / costs.loads_per_cycle,
    )
    return bottleneck_cycles + costs.load_overhead_cycles * load_count + costs.loop_overhead_cycles


def _enumerate_tiles(
    context: CPUContext, features: StageFeatures, vector_axis: Var, broadcast_axis: Var
) -> list[RegisterTile]:
    machine, costs = context.machine, context.costs
    register_count = machine.register_count - costs.reserved_registers - machine.register_count // 32
    lane_count = context.machine.vector_bytes // features.stage.outputs[0].dtype.arithmetic_dtype.size_bytes
    vector_operands = [access for access in get_operands(features) if vector_axis in access.strides]
    reuse_count = math.prod(
        estimate_extent(var)
        for var in features.spatial_axes
        if not any(var in access.strides for access in vector_operands)
    )
    has_no_packing_cost = all(
        access.get_stride(vector_axis) == 1 or context.is_constant(access.buffer) for access in vector_operands
    )
    packing_cost = 0 if has_no_packing_cost else costs.packing_cycles / reuse_count
    store_cost = (
        0
        if vector_axis is features.spatial_axes[-1]
        else (
            costs.transposed_store_cost if broadcast_axis is features.spatial_axes[-1] else costs.scattered_store_cost
        )
        / features.term_count
    )
    row_axes = [var for var in features.spatial_axes if var is not vector_axis]
    row_stride_cost = costs.row_stride_cost * (len(row_axes) - row_axes.index(broadcast_axis))
    if len(features.reduction_axes) == 1 and has_distant_terms(context, features, broadcast_axis):
        packing_cost += costs.packing_cycles / estimate_extent(vector_axis)
    # Rows that are a multiple of the page size apart compete for one set of the L1 cache.
    has_set_conflicts = any(
        (stride := access.get_stride(broadcast_axis))
        and stride * access.buffer.dtype.size_bytes % machine.page_bytes == 0
        for access in get_operands(features)
    )
    max_rows = min(machine.l1_ways if has_set_conflicts else costs.max_tile_rows, estimate_extent(broadcast_axis))
    tiles = []
    for vector_count in range(1, costs.max_tile_vectors + 1):
        for row_count in range(1, min((register_count - vector_count) // vector_count, max_rows) + 1):
            full_tile_count, tail_rows = divmod(estimate_extent(broadcast_axis), row_count)
            cycles = full_tile_count * _estimate_step_cycles(costs, vector_count, row_count) + (
                _estimate_step_cycles(costs, vector_count, tail_rows) if tail_rows else 0
            )
            utilization = (
                estimate_extent(vector_axis)
                * estimate_extent(broadcast_axis)
                / lane_count
                / costs.multiply_adds_per_cycle
                / (cycles * -(-estimate_extent(vector_axis) // (vector_count * lane_count)))
            )
            tiles.append(
                RegisterTile(
                    vector_axis,
                    vector_count,
                    lane_count,
                    broadcast_axis,
                    row_count,
                    utilization / (1 + packing_cost + store_cost + row_stride_cost),
                )
            )
    return tiles


def select_register_tile(context: CPUContext, features: StageFeatures) -> RegisterTile:
    tiles = [tile for pair in find_reuse_axes(context, features) for tile in _enumerate_tiles(context, features, *pair)]
    tiles.sort(key=lambda tile: -tile.efficiency)
    tiles_by_label = {tile.label: tile for tile in tiles[: context.costs.max_tile_candidates]}
    return tiles_by_label[context.choose_option(f"{features.name}.tile", list(tiles_by_label), tiles[0].label)]
