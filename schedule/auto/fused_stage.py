"""The fusion and tiling decisions for one stage, stored separately from its `StageFeatures`."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace

from texpr.ir.expr import Buffer, Var
from texpr.schedule.auto.features import StageFeatures


@dataclass(frozen=True, eq=False)
class FusedStage:
    """A stage and the producers that are computed element by element where it reads them."""

    features: StageFeatures
    producers: tuple[FusedStage, ...] = ()
    consumer_axis_map: Mapping[Var, Var] = field(default_factory=dict)
    """For a fused producer, the map from its consumer's axes to its own."""
    private_buffers: frozenset[Buffer] = frozenset()
    """The buffers of which each lane has its own copy."""
    tile_extents: Mapping[Var, int] = field(default_factory=dict)
    """The extent per tile of each tiled axis."""

    @property
    def all_stages(self) -> list[StageFeatures]:
        return [self.features, *(features for producer in self.producers for features in producer.all_stages)]

    @property
    def element_bytes(self) -> int:
        """The size of the narrowest element type of the stage and its producers."""
        return min(features.element_bytes for features in self.all_stages)

    def get_extent(self, var: Var) -> int:
        """Return the extent of `var` in one tile."""
        return self.tile_extents[var] if var in self.tile_extents else self.features.get_extent(var)

    def copy_with_private_buffers(self, buffers: Set[Buffer]) -> FusedStage:
        """Return a copy in which `buffers` are also private, in this stage and in its producers."""
        producers = tuple(producer.copy_with_private_buffers(buffers) for producer in self.producers)
        return replace(self, producers=producers, private_buffers=self.private_buffers | buffers)

    def copy_with_tile_extents(self, extents: Mapping[StageFeatures, Mapping[Var, int]]) -> FusedStage:
        """Return a copy in which this stage and its producers have the tile extents in `extents`."""
        producers = tuple(producer.copy_with_tile_extents(extents) for producer in self.producers)
        return replace(self, producers=producers, tile_extents=extents[self.features])
