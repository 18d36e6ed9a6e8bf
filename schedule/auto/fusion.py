"""Producer-consumer fusion: group each stage with the producers that can be computed inside its tiles."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import takewhile

from texpr.analysis.intervals import ScaledInterval, estimate_scaled_interval
from texpr.ir.expr import Buffer, Load, Node, Var
from texpr.ir.stage import SliceStage
from texpr.schedule.auto.context import VectorContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.register_tiles import find_reuse_axes


@dataclass(frozen=True)
class AxisMapping:
    """The producer axis that corresponds to one axis of the group's root."""

    axis: Var
    halo: int = 0  # the number of elements that adjacent tiles share
    scale: Fraction = Fraction(1)  # the number of producer elements per root element; a reshape can make it below 1


@dataclass(frozen=True)
class FusionGroup:
    """The stages that are computed inside the tiles of `root`."""

    root: StageFeatures
    axes: list[Var]  # the root's axes along which every member can be tiled
    axis_mappings: Mapping[StageFeatures, Mapping[Var, AxisMapping]]
    fused_stages: Mapping[StageFeatures, FusedStage]  # the `FusedStage` of each top-level stage
    sibling_outputs: tuple[StageFeatures, ...] = ()  # other outputs, which share the root's tiles
    members: tuple[StageFeatures, ...] = ()

    @staticmethod
    def create_from_root(root: StageFeatures) -> FusionGroup:
        mappings = {var: AxisMapping(var) for var in root.tileable_axes}
        return FusionGroup(root, root.tileable_axes, {root: mappings}, {root: FusedStage(root)})

    def copy_with_mappings(self, features: StageFeatures, mappings: Mapping[Var, AxisMapping]) -> FusionGroup:
        """Return a copy that maps the root's axes to those of `features`, and is tiled only along `mappings`."""
        return replace(self, axes=list(mappings), axis_mappings={**self.axis_mappings, features: mappings})

    def copy_with_fused_stage(self, fused_stage: FusedStage) -> FusionGroup:
        """Return a copy in which a top-level stage has the elementwise producers of `fused_stage`."""
        axis_mappings, worklist = dict(self.axis_mappings), [fused_stage]
        for consumer in worklist:
            worklist += consumer.producers
            for producer in consumer.producers:
                axis_mappings[producer.features] = {
                    var: replace(mapping, axis=producer.consumer_axis_map[mapping.axis])
                    for var, mapping in axis_mappings[consumer.features].items()
                }
        return replace(
            self, axis_mappings=axis_mappings, fused_stages={**self.fused_stages, fused_stage.features: fused_stage}
        )

    def get_halo(self, var: Var) -> int:
        return max(mappings[var].halo for mappings in self.axis_mappings.values())

    def get_tile_granularity(self, var: Var) -> int:
        """Return the required divisor of the tile size along `var`, so that no two tiles compute the same element."""
        return math.lcm(*(mappings[var].scale.denominator for mappings in self.axis_mappings.values()))

    def is_axis_separable(self, var: Var) -> bool:
        """Return whether different iterations of `var` access disjoint elements."""
        return self.get_halo(var) == 0 and self.get_tile_granularity(var) == 1

    def map_root_axes(self, features: StageFeatures, axes: Sequence[Var]) -> list[Var]:
        """Return the axes of `features` that correspond to the root's `axes`."""
        return [self.axis_mappings[features][var].axis for var in axes]

    @property
    def top_level_stages(self) -> list[StageFeatures]:
        return [self.root, *self.sibling_outputs, *self.members]

    @property
    def all_stages(self) -> list[StageFeatures]:
        return [stage for features in self.top_level_stages for stage in self.fused_stages[features].all_stages]

    @property
    def max_cost_stage(self) -> StageFeatures:
        return max(self.all_stages, key=lambda features: features.iteration_count * features.operation_count)


class DataflowGraph:
    """Producer-consumer relations between stages, after expanding inlined stages."""

    def __init__(
        self, context: VectorContext, stages: list[StageFeatures], unfused_names: Set[str] = frozenset()
    ) -> None:
        self.unfused_names = unfused_names
        self.context, self.costs, self.stages = context, context.costs, stages
        self.outputs = [features for features in stages if features.is_output]
        self.stage_indices = {features: i for i, features in enumerate(stages)}
        self.writers = {out: features for features in stages for out in features.stage.outputs}
        self.readers: dict[Buffer, list[tuple[StageFeatures, Load]]] = defaultdict(list)
        self.assigned_stages: set[StageFeatures] = set()
        for features in stages:
            for load in features.loads:
                if load.buffer not in features.stage.outputs:
                    self.readers[load.buffer].append((features, load))

    def get_uses(self, features: StageFeatures) -> list[tuple[StageFeatures, Load]]:
        return [use for out in features.stage.outputs for use in self.readers[out]]

    def get_fusible_producers(self, features: StageFeatures) -> list[StageFeatures]:
        producers = dict.fromkeys(self.writers[load.buffer] for load in features.loads if load.buffer in self.writers)
        return [
            producer
            for producer in producers
            if producer not in self.assigned_stages
            and not producer.is_output
            and producer.name not in self.unfused_names
        ]

    def match_elementwise_axes(self, producer: StageFeatures, consumer: StageFeatures) -> dict[Var, Var] | None:
        """Return the map from `consumer` axes to `producer` axes if they can be fused elementwise, or else None.

        Elementwise fusion requires `consumer` to be the only reader and to read one distinct element per iteration.
        """
        uses = self.get_uses(producer)
        has_column_axis = producer.column_axis is not None or consumer.column_axis is not None
        is_read_once = len({(features, load.args) for features, load in uses}) == 1
        if producer.untileable_axes or has_column_axis or isinstance(consumer.stage, SliceStage) or not is_read_once:
            return None
        index_axis_pairs = [
            (index, var) for index, var in zip(uses[0][1].args, producer.stage.axes) if var in producer.spatial_axes
        ]
        axis_map = {index: var for index, var in index_axis_pairs if isinstance(index, Var)}
        return (
            axis_map
            if len(axis_map) == len(index_axis_pairs)
            and axis_map.keys() == {*consumer.spatial_axes, *consumer.reduction_axes}
            else None
        )

    def find_contraction(self, features: StageFeatures) -> FusedStage | None:
        """Return `features` if it is a contraction, or the contraction whose epilogue it is, or None."""
        if find_reuse_axes(self.context, features):
            return FusedStage(features)
        for producer in self.get_fusible_producers(features) if features.is_pointwise else ():
            if (axis_map := self.match_elementwise_axes(producer, features)) is not None and find_reuse_axes(
                self.context, producer
            ):
                return FusedStage(producer, consumer_axis_map=axis_map)
        return None

    def fuse_elementwise_producers(
        self, consumer: StageFeatures, has_enough_parallelism: bool, nesting_depth: int = 0
    ) -> FusedStage:
        """Return `consumer` with its elementwise producers fused into it, recursively.

        The producers of a reduction stay separate unless `has_enough_parallelism`, so that they can run in parallel.
        """
        producers = []
        for producer in (
            self.get_fusible_producers(consumer)
            if nesting_depth < self.costs.max_nesting_depth and (has_enough_parallelism or not consumer.reduction_axes)
            else ()
        ):
            axis_map = self.match_elementwise_axes(producer, consumer)
            if (
                axis_map is not None
                and not self.find_contraction(producer)
                and self.context.choose_flag(producer.name, "follow", True)
            ):
                self.assigned_stages.add(producer)
                fused_producer = self.fuse_elementwise_producers(producer, has_enough_parallelism, nesting_depth + 1)
                private_buffers = fused_producer.private_buffers.union(producer.stage.outputs)
                producers.append(replace(fused_producer, consumer_axis_map=axis_map, private_buffers=private_buffers))
        private_buffers = frozenset(
            out for fused_producer in producers for out in fused_producer.features.stage.outputs
        )
        return FusedStage(consumer, tuple(producers), private_buffers=private_buffers)

    def build_group(self, root: StageFeatures) -> FusionGroup:
        producer_heap: list[int] = []

        def expand_stage(group: FusionGroup, features: StageFeatures) -> FusionGroup:
            fused_stage = self.fuse_elementwise_producers(features, self._has_enough_parallelism(features, group))
            for stage in fused_stage.all_stages:
                for producer in self.get_fusible_producers(stage):
                    heapq.heappush(producer_heap, -self.stage_indices[producer])
            return group.copy_with_fused_stage(fused_stage)

        group = self._fuse_sibling_outputs(FusionGroup.create_from_root(root))
        for features in group.top_level_stages:
            group = expand_stage(group, features)
        while producer_heap and len(group.members) < self.costs.max_group_members:
            producer = self.stages[-heapq.heappop(producer_heap)]
            if producer in self.assigned_stages or not all(
                features in group.axis_mappings for features, _ in self.get_uses(producer)
            ):
                continue
            mappings = self._compute_axis_mappings(producer, group)
            if mappings and self.context.choose_flag(
                producer.name, "fuse", self._is_fusion_profitable(producer, mappings, group)
            ):
                self.assigned_stages.add(producer)
                group = replace(group.copy_with_mappings(producer, mappings), members=(*group.members, producer))
                group = expand_stage(group, producer)
        return group

    def _is_sink(self, features: StageFeatures) -> bool:
        return (
            features.is_output
            and not features.untileable_axes
            and not self.context.graph.get_consumers(self.context.graph[features.name])
        )

    def _find_ancestors(self, features: StageFeatures) -> set[StageFeatures]:
        """Return the nearest transitive producers that could be computed inside the tiles of `features`."""
        worklist = [features]
        for reader in worklist:
            unvisited_producers = (
                producer
                for producer in self.get_fusible_producers(reader)
                if producer not in worklist and not self.find_contraction(producer)
            )
            worklist += unvisited_producers if len(worklist) < self.costs.max_group_members else ()
        return set(worklist[1:])

    def _fuse_sibling_outputs(self, group: FusionGroup) -> FusionGroup:
        """Return `group` with the outputs that share a producer with its root and have the same leading extents."""
        root, core_count = group.root, self.context.machine.core_count
        ancestors = self._find_ancestors(root) if self._is_sink(root) else set()
        for features in self.outputs if ancestors else ():
            if (
                features in self.assigned_stages
                or not self._is_sink(features)
                or ancestors.isdisjoint(self._find_ancestors(features))
            ):
                continue
            matching_axes = takewhile(
                lambda axis_pair: axis_pair[0].extent is axis_pair[1].extent, zip(group.axes, features.tileable_axes)
            )
            mappings = {var: AxisMapping(sibling_axis) for var, sibling_axis in matching_axes}
            can_fuse = (
                mappings
                and not self.find_contraction(features)
                and len(group.sibling_outputs) < self.costs.max_group_members
            )
            if can_fuse and self.context.choose_flag(
                features.name, "join", math.prod(map(estimate_extent, mappings)) >= core_count
            ):
                sibling_outputs = (*group.sibling_outputs, features)
                group = replace(group.copy_with_mappings(features, mappings), sibling_outputs=sibling_outputs)
                self.assigned_stages.add(features)
        return group

    def _has_enough_parallelism(self, features: StageFeatures, group: FusionGroup) -> bool:
        output_count = math.prod(map(estimate_extent, group.axes))
        is_one_vector = output_count <= self.context.get_lane_count(features) and any(
            estimate_extent(var) == output_count for var in features.spatial_axes[-1:]
        )
        is_last_axis_dense = features.spatial_axes and any(
            access.get_stride(features.spatial_axes[-1]) == 1 for access in features.accesses[:-1]
        )
        return output_count >= self.context.machine.core_count and not (is_one_vector and is_last_axis_dense)

    def _compute_axis_mappings(self, producer: StageFeatures, group: FusionGroup) -> dict[Var, AxisMapping]:
        mappings: dict[Var, AxisMapping] = {}
        for var in group.axes if not self.find_contraction(producer) else ():
            for dim, producer_axis in enumerate(producer.stage.axes):
                index_ranges = [
                    _analyze_index(load.args[dim], group.axis_mappings[features][var], features)
                    for features, load in self.get_uses(producer)
                ]
                valid_ranges = [index_range for index_range in index_ranges if index_range is not None]
                if (
                    producer_axis in producer.tileable_axes
                    and len(valid_ranges) == len(index_ranges)
                    and len({scale for scale, _, _ in valid_ranges}) == 1
                ):
                    halo = max(hi for _, _, hi in valid_ranges) - min(lo for _, lo, _ in valid_ranges)
                    if all(
                        mapping.axis is not producer_axis for mapping in mappings.values()
                    ) and halo * self.costs.min_tile_to_halo_ratio < estimate_extent(producer_axis):
                        mappings[var] = AxisMapping(producer_axis, halo, valid_ranges[0][0])
        return mappings

    def _estimate_upstream_iterations(self, features: StageFeatures, remaining_depth: int) -> int:
        """Return the largest iteration count among `features` and the producers that could be fused with it."""
        producer_iteration_counts = (
            self._estimate_upstream_iterations(producer, remaining_depth - 1)
            for producer in self.get_fusible_producers(features)[: self.costs.max_visited_producers]
            if remaining_depth and producer.column_axis is None
        )
        return max(features.iteration_count, *producer_iteration_counts, 0)

    def _is_fusion_profitable(
        self, producer: StageFeatures, mappings: dict[Var, AxisMapping], group: FusionGroup
    ) -> bool:
        """Return whether to fuse `producer` into `group`.

        If fusion removes tileable axes, enough parallelism must remain and `producer` must have a significant cost.
        """
        parallelism_before, parallelism_after = (
            math.prod(map(estimate_extent, axes)) for axes in (group.axes, mappings)
        )
        is_negligible = self._estimate_upstream_iterations(
            producer, self.costs.max_nesting_depth
        ) * self.costs.negligible_work_ratio < max(features.iteration_count for features in group.all_stages)
        # A pointwise producer does not justify traversing the whole group by columns.
        if producer.is_pointwise and len(group.axes) > 1 and list(mappings) == group.root.spatial_axes[-1:]:
            return False
        return parallelism_after == parallelism_before or (
            parallelism_after >= self.context.machine.core_count and not is_negligible
        )


def _analyze_index(index: Node, mapping: AxisMapping, reader: StageFeatures) -> ScaledInterval | None:
    """Return the interval of `index` relative to a tile of the root axis that `mapping` maps to an axis of `reader`."""
    term_axes = [reader.stage.slice_axis] if isinstance(reader.stage, SliceStage) else reader.reduction_axes
    interval = estimate_scaled_interval(index, mapping.axis, set(term_axes), mapping.halo)
    return None if interval is None else interval._replace(scale=interval.scale * mapping.scale)
