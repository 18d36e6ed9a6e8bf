"""The machine description that the DaVinci scheduler reads.

The fixed sizes of the instruction set and its cycle counts are in `davinci/machine.py`, which the emulator shares.
"""

from dataclasses import dataclass

from texpr.codegen.davinci.machine import BLOCK_BYTES, REPEAT_BYTES
from texpr.schedule.auto.context import VectorContext
from texpr.schedule.machine import CostParameters, VectorMachine


@dataclass(frozen=True, kw_only=True)
class DaVinciCostParameters(CostParameters):
    max_sum_terms: int = 16384
    """The maximum float32 term count per stage. With tiles of at least 64 terms, the documented error bound holds."""
    min_terms_per_core: int = 8192
    """The minimum number of reduction terms that are assigned to each core."""
    min_columns_per_core: int = 1024
    """The minimum element count per core of a strided reduction, which prevents short DMA bursts."""
    cube_tile_shapes: tuple[tuple[int, int], ...] = (
        *((256, 256), (128, 256), (128, 128), (64, 128), (64, 64)),
        *((32, 64), (32, 32), (16, 32), (16, 16)),
    )
    """The (rows, columns) of a product tile, in search order: from the capacity of L0C to one fractal."""
    max_strip_elements: int = 8192
    """The maximum element count of one copy from L0C, so that the copy and its epilogue fit in UB."""
    tile_element_counts: tuple[int, ...] = tuple(
        factor << exponent for exponent in range(14, 4, -1) for factor in (4, 3)
    )
    """The candidate element counts of a vector tile's largest buffer, in search order, two per power of two."""
    recurrence_lane_counts: tuple[int, ...] = (4096, 1024, 256, 64)
    """The candidate numbers of recurrence slices that are vectorized together, in search order."""
    min_aligned_units: int = 4
    """The minimum repeat or block count at which a tile size is aligned to that unit, which limits padding overhead."""
    max_steps_without_improvement: int = 2
    """The number of consecutive slower candidates, none memory-limited, that terminates the tile size search."""


@dataclass(frozen=True, kw_only=True)
class DaVinciMachine(VectorMachine):
    vector_bytes: int = REPEAT_BYTES
    block_lanes: int = BLOCK_BYTES // 2
    """The float16 element count of a block. For every wider dtype, it is a multiple of the block's element count."""
    costs: DaVinciCostParameters = DaVinciCostParameters()


@dataclass(frozen=True)
class DaVinciContext(VectorContext):
    machine: DaVinciMachine

    @property
    def costs(self) -> DaVinciCostParameters:
        return self.machine.costs
