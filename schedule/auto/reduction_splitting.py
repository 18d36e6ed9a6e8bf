"""Split a long reduction into blocks with `rfactor`. Each scheduler selects its own block size."""

import math
from collections.abc import Sequence

from texpr.ir.expr import Var
from texpr.limits import MAX_EXTENT
from texpr.schedule.auto.context import CPUContext, SchedulerContext
from texpr.schedule.auto.cost_model import find_contiguous_axes
from texpr.schedule.auto.features import StageFeatures, estimate_extent, get_axis_names, has_static_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.tiling import fuse_loops
from texpr.schedule.stage import Stage


def factor_reduction(
    stage: Stage, loops: Sequence[str], factor: int | None, outer_loops: Sequence[str] = (), dtype: str | None = None
) -> Stage:
    """Return a new stage with one partial result per iteration of `outer_loops` and `factor` iterations of `loops`.

    If `factor` is None, `loops` are not split, so each of their iterations has a partial result.
    """
    block_loop = fuse_loops(stage, loops)
    if factor is not None:
        block_loop = stage.split(block_loop, factor)[0].name
    return stage.rfactor(fuse_loops(stage, [*outer_loops, block_loop]), dtype)


def split_reduction(context: SchedulerContext, features: StageFeatures, block_size: int) -> Stage:
    """Split the reduction into blocks of at most `block_size` terms, and return the per-block stage."""
    stage, axes = context.get_stage(features), features.reduction_axes
    axis_names = get_axis_names(axes)
    # Fuse only contiguous axes within a block; otherwise each lane would need a division to compute its index.
    contiguous_start = len(axes) - len(find_contiguous_axes(FusedStage(features), axes, len(axes) - 1))
    split_index = next(index for index in range(len(axes)) if _count_terms(axes[index + 1 :]) <= block_size)
    if split_index == 0 or split_index < contiguous_start:
        factor = block_size // int(_count_terms(axes[split_index + 1 :]))
        return factor_reduction(stage, [axis_names[split_index]], factor, axis_names[:split_index])
    return factor_reduction(stage, axis_names[contiguous_start:], block_size, axis_names[:contiguous_start])


def _count_terms(axes: Sequence[Var]) -> float:
    return math.prod(estimate_extent(var) if has_static_extent(var) else math.inf for var in axes)


def split_float32_sum(
    context: CPUContext, features: StageFeatures, terms_per_step: float = 1, block_terms: int | None = None
) -> list[str]:
    """Split a float32 sum to bound its rounding error, and return the resulting stage names, consumers first.

    `terms_per_step` is the number of independent accumulators. `block_terms` overrides the terms per accumulator.
    """
    costs, has_static_extents = context.costs, all(map(has_static_extent, features.reduction_axes))
    block_terms = block_terms or costs.sum_block_terms
    block_size = int(block_terms * terms_per_step)
    if has_static_extents and features.term_count <= block_size * costs.max_accumulated_terms / costs.sum_block_terms:
        return [features.name]
    stage, block_stage = context.get_stage(features), split_reduction(context, features, block_size)
    if has_static_extents and stage.axes[-1].extent <= costs.max_float32_blocks + costs.sum_block_terms - block_terms:
        return [features.name, block_stage.name]
    float64_stage = factor_reduction(stage, [stage.axes[-1].name], MAX_EXTENT, dtype="float64")
    return [features.name, float64_stage.name, block_stage.name]
