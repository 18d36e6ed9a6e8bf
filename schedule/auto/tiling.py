"""Rectangular tiling of one stage's loop nest. A transformation with no effect adds no schedule step."""

from collections.abc import Mapping, Sequence

from texpr.lang.sizes import Extent
from texpr.schedule.stage import Stage


def fuse_loops(stage: Stage, loops: Sequence[str]) -> str:
    """Fuse `loops` and return the name of the result."""
    return stage.fuse(*loops).name if len(loops) > 1 else loops[0]


def set_loop_order(stage: Stage, loop_order: Sequence[str]) -> None:
    if list(loop_order) != [axis.name for axis in stage.axes]:
        stage.reorder(*loop_order)


def split_loops(
    stage: Stage, tile_sizes: Mapping[str, Extent], *, keep_unit_loops: bool
) -> tuple[list[str], list[str]]:
    """Split the loops in `tile_sizes`, in that order, and return (tile loops, inner loops).

    A tile size of 1 yields an inner loop only if `keep_unit_loops`.
    """
    extents = {axis.name: axis.extent for axis in stage.axes}
    outer_loops, inner_loops = list[str](), list[str]()
    for name, size in tile_sizes.items():
        if size >= extents[name]:
            inner_loops.append(name)
        elif size > 1 or keep_unit_loops:
            tile_loop, inner_loop = stage.split(name, size)
            outer_loops.append(tile_loop.name)
            inner_loops.append(inner_loop.name)
        else:
            outer_loops.append(name)
    return outer_loops, inner_loops


def tile_stage(stage: Stage, tile_sizes: Mapping[str, int], core_count: int) -> tuple[list[str], list[str]]:
    """Tile `stage` by `tile_sizes` and parallelize over the tiles. Return (outer spatial loops, inner loops)."""
    loop_sizes = {axis.name: tile_sizes.get(axis.name, axis.extent) for axis in stage.axes}
    tile_loops, inner_loops = split_loops(stage, loop_sizes, keep_unit_loops=False)
    reduction_loops = [axis.name for axis in stage.axes if axis.is_reduction and axis.name in tile_loops]
    outer_loops = [name for name in tile_loops if name not in reduction_loops]
    set_loop_order(stage, [*outer_loops, *reduction_loops, *inner_loops])
    outer_loops = [fuse_loops(stage, outer_loops)] if outer_loops else []
    if outer_loops and core_count > 1:
        stage.parallel(outer_loops[0])
    return outer_loops, inner_loops


def reorder_and_vectorize_loops(stage: Stage, outer_loops: Sequence[str], innermost_loops: Sequence[str]) -> None:
    """Move `outer_loops` outermost and vectorize the other loops as one tile, with lane axis `innermost_loops[-1]`."""
    other_loops = [axis for axis in stage.axes if axis.name not in (*outer_loops, *innermost_loops)]
    inner_loops = [*(axis.name for axis in other_loops if not axis.is_reduction), *innermost_loops]
    set_loop_order(stage, [*outer_loops, *inner_loops, *(axis.name for axis in other_loops if axis.is_reduction)])
    stage.vectorize(inner_loops[0])


def compute_balanced_size(extent: int, max_size: int, granularity: int = 1) -> int:
    """Return a tile size of at most about `max_size` that divides `extent` as evenly as possible."""
    if max_size >= extent:
        return extent
    max_size = max(max_size - max_size % granularity, granularity)
    divisors = (tile_size for tile_size in range(max_size, max_size * 2 // 3, -granularity) if extent % tile_size == 0)
    tile_count = -(-extent // max_size)
    tile_size = next(divisors, -(-extent // tile_count))
    return min(tile_size + -tile_size % granularity, extent)
