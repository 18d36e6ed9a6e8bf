"""Reductions across the lanes of a repeat, or of each block."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from texpr.codegen.accelerator.isa import Effect, Field, Instruction, PointerOperand
from texpr.codegen.accelerator.patterns import MAX_CACHED_PATTERNS, AccessPattern, Array, create_strided_pattern
from texpr.codegen.davinci.instructions.aliasing import check_aliasing
from texpr.codegen.davinci.instructions.call import IntrinsicCall
from texpr.codegen.davinci.instructions.float16 import widen_values
from texpr.codegen.davinci.instructions.lanes import (
    FLOAT_TYPES,
    REPEAT,
    SRC,
    LaneMask,
    create_masked_instruction,
    create_per_repeat_cost,
    create_uniform_signatures,
    declare_source,
)
from texpr.codegen.davinci.machine import REDUCTION_CYCLES_PER_REPEAT, REPEAT_BLOCKS

_FIELDS = (REPEAT, Field("dstRepStride", 65535), Field("sM0", 65535), Field("sM1", 65535))


def _fill_masked_lanes(values: Array, lane_mask: LaneMask, identity: float) -> Array:
    """Return `values` as a (repeat, block, lane) array over all lanes, with `identity` in the disabled lanes."""
    if lane_mask.enabled_lane_count == lane_mask.lane_count:
        return values[:, :, 0]
    padded_values = np.full((len(values), *lane_mask.lane_grid.shape), identity, values.dtype)
    np.copyto(
        padded_values[(slice(None), *lane_mask.bounding_box)], values, where=lane_mask.lane_grid[lane_mask.bounding_box]
    )
    return padded_values[:, :, 0]


def _compute_pairwise_sum(x: Array) -> Array:
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x


def _sum_lanes(values: Array, lane_mask: LaneMask) -> Array:
    return _compute_pairwise_sum(_fill_masked_lanes(values, lane_mask, -0.0).reshape(len(values), -1))


def _find_extremum_and_lane(find_index: Callable[..., Array], values: Array, lane_mask: LaneMask) -> Array:
    rows = values.reshape(len(values), -1)
    if lane_mask.enabled_mask is not None:
        rows = rows[:, lane_mask.enabled_mask.ravel()]
    extremum_indices = find_index(widen_values(rows), axis=1)
    value_lane_pairs = np.empty((len(rows), 2), np.float16)
    value_lane_pairs[:, 0], value_lane_pairs.view(np.uint16)[:, 1] = (
        rows[np.arange(len(rows)), extremum_indices],
        np.flatnonzero(lane_mask.lane_grid)[extremum_indices],
    )
    return value_lane_pairs


def _sum_blocks(values: Array, lane_mask: LaneMask) -> Array:
    return _compute_pairwise_sum(_fill_masked_lanes(values, lane_mask, -0.0))[:, : lane_mask.shape[0], 0]


def _compute_block_extrema(function: np.ufunc, identity: float, values: Array, lane_mask: LaneMask) -> Array:
    # With the lane axis outermost, NumPy combines whole rows instead of starting a loop for each block.
    lane_major_values = widen_values(np.moveaxis(_fill_masked_lanes(values, lane_mask, identity), 2, 0))
    return np.asarray(function.reduce(lane_major_values))[:, : lane_mask.shape[0]]


@lru_cache(MAX_CACHED_PATTERNS)
def _create_block_result_pattern(
    lane_mask: LaneMask, repeat_count: int, repeat_stride_bytes: int, itemsize: int
) -> AccessPattern:
    is_written = np.asarray(lane_mask.lane_grid.any(axis=(1, 2)))[: lane_mask.shape[0]]
    return AccessPattern(
        (repeat_count, len(is_written)),
        (repeat_stride_bytes, itemsize),
        itemsize,
        None if is_written.all() else is_written,
    )


def _prepare_reduction(
    function: Callable[[Array, LaneMask], Array], result_count: int, call: IntrinsicCall, lane_mask: LaneMask
) -> Effect:
    src, repeat_count, itemsize = declare_source(call, "src", lane_mask), call["repeat"], lane_mask.max_itemsize
    repeat_stride_bytes = call["dstRepStride"] * result_count * itemsize
    if result_count == REPEAT_BLOCKS:
        dst = call.declare_write(
            "dst", _create_block_result_pattern(lane_mask, repeat_count, repeat_stride_bytes, itemsize)
        )
    else:
        dst = call.declare_write(
            "dst", create_strided_pattern((repeat_count, result_count), (repeat_stride_bytes, itemsize), itemsize)
        )
    check_aliasing(dst, src, "src", allow_partial_overlap=True)
    return lambda: dst.store_values(function(src.values, lane_mask))


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    reductions: dict[str, tuple[Callable[[Array, LaneMask], Array], int]] = {
        "vcadd": (_sum_lanes, 1),
        "vcmax": (partial(_find_extremum_and_lane, np.argmax), 2),
        "vcmin": (partial(_find_extremum_and_lane, np.argmin), 2),
        "vcgadd": (_sum_blocks, REPEAT_BLOCKS),
        "vcgmax": (partial(_compute_block_extrema, np.maximum, -np.inf), REPEAT_BLOCKS),
        "vcgmin": (partial(_compute_block_extrema, np.minimum, np.inf), REPEAT_BLOCKS),
    }
    for name, (function, result_count) in reductions.items():
        operands = (PointerOperand("dst", "ub", "w", align_elements=result_count), SRC, *_FIELDS)
        signatures = create_uniform_signatures(FLOAT_TYPES if name == "vcadd" else ("float16",), 2)
        yield create_masked_instruction(
            name,
            operands,
            signatures,
            partial(_prepare_reduction, function, result_count),
            create_per_repeat_cost(REDUCTION_CYCLES_PER_REPEAT),
        )
