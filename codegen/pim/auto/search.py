"""Selects the fastest tile sizes by a cost model, subject to limits on local memory and redundant loads."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.auto.features import PIMStageFeatures, TileSizes
from texpr.codegen.pim.instruction_selection.grid import get_extent
from texpr.ir.expr import Var


@dataclass(frozen=True)
class TileSearch:
    features: PIMStageFeatures
    vector_axis: Var
    core_count: int
    estimate_row_cost: Callable[[int], tuple[float, float]]
    """Returns (cycles, instructions) for one vector of the given number of results."""
    terms_per_result: int
    """The number of terms that are evaluated for each result."""

    def _get_lane_count(self, tile_sizes: TileSizes) -> int:
        return tile_sizes.get(self.vector_axis, get_extent(self.vector_axis))

    def _estimate_compute_cost(self, tile_sizes: TileSizes) -> tuple[float, float]:
        row_count = self.features.count_tile_elements(tile_sizes) // self._get_lane_count(tile_sizes)
        cycles, instruction_count = self.estimate_row_cost(self._get_lane_count(tile_sizes))
        return row_count * cycles, row_count * instruction_count

    def estimate_cycles(self, tile_sizes: TileSizes) -> float:
        """Return the larger of the core time and the global memory time for tiles of `tile_sizes`."""
        (memory_cycles, transfer_cycles), compute_cycles, tile_count = (
            self.features.estimate_transfer_cycles(tile_sizes),
            self._estimate_compute_cost(tile_sizes)[0],
            self.features.count_tiles(tile_sizes),
        )
        utilization = self.features.element_count / (tile_count * self.features.count_tile_elements(tile_sizes))
        tiles_per_core, queue_cycles = (
            max(divide_ceil(tile_count, self.core_count) * utilization, 1),
            memory_cycles * (min(tile_count, self.core_count) - 1) / 2,
        )
        return max(
            tiles_per_core * (transfer_cycles + compute_cycles) + queue_cycles * utilization,
            tile_count * utilization * memory_cycles + compute_cycles,
        )

    def is_within_limits(self, tile_sizes: TileSizes) -> bool:
        is_within_instruction_limit = (
            self._estimate_compute_cost(tile_sizes)[1] <= self.features.machine.costs.max_tile_instructions
        )
        is_within_term_limit = (
            self.features.count_tile_elements(tile_sizes) * self.terms_per_result
            <= self.features.machine.costs.max_tile_terms
        )
        return (
            is_within_instruction_limit
            and is_within_term_limit
            and self.features.estimate_local_bytes(tile_sizes, self._get_lane_count(tile_sizes))
            <= self.features.machine.target.local_memory
        )

    def _enumerate_smaller_tiles(self, tile_sizes: TileSizes, axes: Sequence[Var]) -> Iterator[TileSizes]:
        for var in axes:
            if (tile_size := tile_sizes.get(var, get_extent(var))) > 1:
                tile_count = divide_ceil(get_extent(var), tile_size)
                yield {
                    **tile_sizes,
                    var: min(divide_ceil(get_extent(var), max(tile_count + 1, tile_count * 4 // 3)), tile_size - 1),
                }

    def _iterate_tile_sizes(
        self, tile_sizes: TileSizes, axes: Sequence[Var], fallback_axes: Sequence[Var]
    ) -> Iterator[TileSizes]:
        """Yield decreasing tile sizes. Each step shrinks the axis with the least slowdown per added tile."""
        while True:
            yield tile_sizes
            is_within_limits = self.is_within_limits(tile_sizes)
            candidate_tiles = list(self._enumerate_smaller_tiles(tile_sizes, axes)) or list(
                self._enumerate_smaller_tiles(tile_sizes, () if is_within_limits else fallback_axes)
            )
            if not candidate_tiles or (
                is_within_limits
                and self.features.count_tiles(tile_sizes)
                >= self.features.machine.costs.tiles_per_core * self.core_count
            ):
                return
            tile_sizes = min(candidate_tiles, key=partial(self._compute_relative_slowdown, tile_sizes))

    def _compute_relative_slowdown(self, current_sizes: TileSizes, candidate_sizes: TileSizes) -> float:
        """Return the relative slowdown from `current_sizes` to `candidate_sizes` per relative tile count increase."""
        slowdown = (
            self._estimate_cycles_per_result(candidate_sizes) / self._estimate_cycles_per_result(current_sizes) - 1
        )
        return slowdown / (
            self.features.count_tile_elements(current_sizes) / self.features.count_tile_elements(candidate_sizes) - 1
        )

    def _estimate_cycles_per_result(self, tile_sizes: TileSizes) -> float:
        """Return the cycles per result element, ignoring partial tiles."""
        return (
            self.features.estimate_transfer_cycles(tile_sizes)[1] + self._estimate_compute_cost(tile_sizes)[0]
        ) / self.features.count_tile_elements(tile_sizes)

    def select_tile_sizes(
        self, initial_sizes: TileSizes, axes: Sequence[Var], fallback_axes: Sequence[Var] = ()
    ) -> TileSizes:
        features, candidate_tiles = self.features, list(self._iterate_tile_sizes(initial_sizes, axes, fallback_axes))
        valid_tiles = [
            tile_sizes for tile_sizes in candidate_tiles if self.is_within_limits(tile_sizes)
        ] or candidate_tiles[-1:]

        def compute_traffic_per_result(tile_sizes: TileSizes) -> float:
            return features.estimate_traffic_bytes(tile_sizes) / features.count_tile_elements(tile_sizes)

        max_traffic = (
            math.inf
            if features.column_grouping
            else self.features.machine.costs.max_traffic_ratio * compute_traffic_per_result(initial_sizes)
        )
        low_traffic_tiles = [
            tile_sizes for tile_sizes in valid_tiles if compute_traffic_per_result(tile_sizes) <= max_traffic
        ] or valid_tiles[:1]
        tile_sizes_by_label = {self._format_label(tile_sizes): tile_sizes for tile_sizes in valid_tiles}
        return tile_sizes_by_label[
            features.context.choose_option(
                f"{features.name}.tile",
                list(tile_sizes_by_label),
                self._format_label(min(low_traffic_tiles, key=self.estimate_cycles)),
            )
        ]

    def _format_label(self, tile_sizes: TileSizes) -> str:
        return "x".join(str(tile_sizes.get(var, get_extent(var))) for var in self.features.spatial_axes)
