"""Tiling of a sum of products for the cube unit, together with its pointwise epilogue."""

import math
from functools import partial

from texpr.codegen.accelerator.rounding import round_down_to_power_of_two
from texpr.codegen.davinci.auto.machine import DaVinciMachine
from texpr.codegen.davinci.auto.search import CandidateSearch
from texpr.codegen.davinci.instruction_selection.products import MatrixProduct, match_matrix_product
from texpr.codegen.davinci.machine import FRACTAL_ROWS, SCOPES
from texpr.codegen.davinci.machine_ir import get_block_lane_count
from texpr.ir.expr import Var
from texpr.ir.reduction import Reduction, as_reduce
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.auto.features import StageFeatures, estimate_extent
from texpr.schedule.auto.fusion import DataflowGraph
from texpr.schedule.auto.tiling import compute_balanced_size, tile_stage
from texpr.schedule.schedule import Schedule


def schedule_product(search: CandidateSearch, dataflow: DataflowGraph, root: StageFeatures) -> bool:
    """Schedule `root` if it is a cube-unit product or the epilogue of one, and return whether it was scheduled."""
    product_candidates = [(root, dict(zip(root.spatial_axes, root.spatial_axes)))]
    for producer in dataflow.get_fusible_producers(root) if not root.reduction else ():
        if (producer_axes := dataflow.match_elementwise_axes(producer, root)) is not None:
            product_candidates.append((producer, producer_axes))
    for features, axis_mapping in product_candidates:
        if (product := _match_product(search, features)) is not None:
            candidates = {}
            for max_row_count, max_column_count in search.machine.costs.cube_tile_shapes:
                tile_sizes = _compute_tile_sizes(product, features, max_row_count, max_column_count)
                label = ",".join(f"{var.name}:{tile_size}" for var, tile_size in tile_sizes.items())
                candidates[label] = partial(_apply_tiling, root, features, axis_mapping, tile_sizes, search.machine)
            if search.apply_best_candidate(list(dict.fromkeys([root.name, features.name])), [candidates]):
                dataflow.assigned_stages.add(features)
                return True
    return False


def _match_product(search: CandidateSearch, features: StageFeatures) -> MatrixProduct | None:
    if features.reduction is None or features.reduction.reducer.kind != "sum" or not features.reduction_axes:
        return None
    term = Reduction.from_node(
        as_reduce(expand_inlined_loads(search.context.graph, features.name, [features.reduction.to_node()])[0])
    ).terms[0]
    product = match_matrix_product(term, features.spatial_axes, features.reduction_axes)
    return None if isinstance(product, str) else product


def _compute_tile_sizes(
    product: MatrixProduct, features: StageFeatures, max_row_count: int, max_column_count: int
) -> dict[Var, int]:
    """Return the tile size of each axis. Operand tiles use at most half of L0A or L0B, for double buffering."""
    tile_sizes = dict.fromkeys([*features.spatial_axes, *features.reduction_axes], 1)
    tile_sizes[product.column_axis] = compute_balanced_size(
        estimate_extent(product.column_axis), max_column_count, FRACTAL_ROWS
    )
    for var in reversed(product.row_axes):
        tile_sizes[var] = compute_balanced_size(
            estimate_extent(var), max(max_row_count, 1), FRACTAL_ROWS if var is product.row_axes[-1] else 1
        )
        max_row_count //= tile_sizes[var]
    tile_sizes.update({window.tap: estimate_extent(window.tap) for window in product.windows})
    tap_count = math.prod(estimate_extent(window.tap) for window in product.windows)
    max_tile_extent = max(
        math.prod(tile_sizes[var] for var in product.row_axes), tile_sizes[product.column_axis], FRACTAL_ROWS
    )
    max_depth = (SCOPES["l0a"].capacity_bytes or 0) // 2 // product.a.dtype.size_bytes // max_tile_extent // tap_count
    if product.depth_axis in tile_sizes:
        tile_sizes[product.depth_axis] = compute_balanced_size(
            estimate_extent(product.depth_axis), max(max_depth, 1), get_block_lane_count(product.a.dtype)
        )
    return tile_sizes


def _apply_tiling(
    root: StageFeatures,
    features: StageFeatures,
    axis_mapping: dict[Var, Var],
    tile_sizes: dict[Var, int],
    machine: DaVinciMachine,
    schedule: Schedule,
) -> None:
    root_stage = schedule[root.name]
    accumulator = root_stage.cache_write("l0c") if features is root else schedule[features.name]
    if features is not root:
        accumulator.buffer("l0c")
    outer_loops, inner_loops = tile_stage(
        root_stage, {var.name: tile_sizes[axis_mapping[var]] for var in root.spatial_axes}, machine.core_count
    )
    if outer_loops:
        accumulator.compute_at(root_stage, outer_loops[0])
    accumulator.tensorize(
        tile_stage(accumulator, {var.name: tile_sizes[var] for var in features.reduction_axes}, 1)[1][0], "mad"
    )
    extents = {axis.name: axis.extent for axis in root_stage.axes}
    non_unit_loops = [name for name in inner_loops if extents[name] > 1]
    rows_per_strip = (
        machine.costs.max_strip_elements
        * extents[non_unit_loops[0]]
        // math.prod(extents[name] for name in non_unit_loops)
        if non_unit_loops
        else 0
    )
    if len(non_unit_loops) > 1 and rows_per_strip < extents[non_unit_loops[0]]:
        inner_loops = [root_stage.split(non_unit_loops[0], round_down_to_power_of_two(int(rows_per_strip)))[1].name]
    root_stage.vectorize(inner_loops[0])
