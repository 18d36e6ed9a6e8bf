"""The machine description that the PIM scheduler reads. Instruction costs are in `pim/machine.py`."""

from dataclasses import dataclass

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.machine import CYCLES_PER_BATCH, FLIT_BYTES, GLOBAL_BYTES_PER_CYCLE, VECTOR_LANES
from texpr.codegen.pim.target import PIM
from texpr.limits import MAX_PIM_TILE_TERMS
from texpr.schedule.machine import MachineDescription


@dataclass(frozen=True, kw_only=True)
class PIMCostParameters:
    issue_cycles: int = 4
    """The approximate overhead of an instruction: register setup and arbitration for local memory."""
    max_inlined_nodes: int = 400
    """The maximum expression node count of an inlined stage, which bounds the program length."""
    max_reduction_terms: int = 4096
    """The maximum term count per reduction block, so that a long reduction is distributed over cores."""
    local_memory_safety_factor: int = 8
    """The number of copies of the terms of one result that local memory must hold, including intermediate values."""
    max_vector_length: int = 1024
    """The maximum element count per vector of a pointwise stage, at which the issue overhead is negligible."""
    min_elements_per_core: int = 64
    """The minimum number of elements of a pointwise stage to assign to each core."""
    border_cost_factor: int = 8
    """The divisor of the extent of a window axis, whose vectorization needs gathers and border handling."""
    max_traffic_ratio: float = 1.25
    """The maximum ratio of a tile's traffic per result to that of the largest tile, which has no redundant loads.

    The limit does not apply to layers, because they are crossbar-bound.
    """
    max_tile_instructions: int = 2**14
    """The maximum instruction count per tile, so that an oversized program is detected early."""
    max_tile_terms: int = MAX_PIM_TILE_TERMS // 4
    """The maximum term count per tile. It is below `MAX_PIM_TILE_TERMS`, because the term count is an estimate."""
    tiles_per_core: int = 4
    """The tile count per core at which the search stops reducing valid tile sizes, since the load is balanced."""
    max_mapping_options: int = 8
    """The maximum number of weight mappings per layer that a tuner may choose from."""


@dataclass(frozen=True, kw_only=True)
class PIMMachine(MachineDescription):
    target: PIM
    """The user-configurable parameters: the crossbar dimensions and the local memory capacity."""
    vector_lanes: int = VECTOR_LANES
    cycles_per_batch: int = CYCLES_PER_BATCH
    """The cycle count for `vector_lanes` elements of a vector instruction."""
    global_bytes_per_cycle: int = GLOBAL_BYTES_PER_CYCLE
    flit_bytes: int = FLIT_BYTES
    costs: PIMCostParameters = PIMCostParameters()

    def estimate_vector_cycles(self, lane_count: int) -> int:
        return divide_ceil(lane_count, self.vector_lanes) * self.cycles_per_batch + self.costs.issue_cycles
