"""Scheduling of stages that compute a whole 1-D slice at a time: sorts, scatters and recurrences."""

from functools import partial

from texpr.codegen.davinci.auto.search import Candidate, CandidateSearch
from texpr.codegen.davinci.machine import FRACTAL_ROWS
from texpr.ir.dtypes import BOOL, FLOAT16
from texpr.ir.stage import Sort
from texpr.lang.tensor import Tensor
from texpr.schedule.auto.features import StageFeatures, estimate_extent, get_axis_names
from texpr.schedule.auto.tiling import compute_balanced_size, tile_stage
from texpr.schedule.schedule import Schedule


def schedule_slice_stage(search: CandidateSearch, features: StageFeatures) -> None:
    stage, core_count = features.stage, search.core_count
    candidates: dict[str, Candidate] = {
        "plain": partial(_distribute_slices, features, core_count),
        "cached": partial(_cache_slices, features, core_count),
    }
    if isinstance(stage, Sort) and (stage.body[0].dtype is FLOAT16 or stage.body[0].dtype.bits <= 8):
        candidates = {"proposal": partial(_apply_proposal_sort, features, core_count)}
    elif stage.is_recurrence and stage.outputs[0].dtype is BOOL and stage.axes[-1] in features.untileable_axes:
        candidates["rpn_cor"] = partial(_tensorize_suppression, features, core_count)
    candidate_groups = [{label: candidate} for label, candidate in candidates.items()]
    if stage.is_recurrence and features.spatial_axes[-1] in features.tileable_axes:
        lane_counts = dict.fromkeys(
            compute_balanced_size(estimate_extent(features.spatial_axes[-1]), lane_count, FRACTAL_ROWS)
            for lane_count in search.machine.costs.recurrence_lane_counts
        )
        candidate_groups.append(
            {
                f"lanes:{lane_count}": partial(_vectorize_across_slices, features, lane_count, core_count)
                for lane_count in lane_counts
            }
        )
    if not search.apply_best_candidate([features.name], candidate_groups, allow_fallback_budgets=True):
        _distribute_slices(features, core_count, search.context.schedule)


def _distribute_slices(features: StageFeatures, core_count: int, schedule: Schedule) -> None:
    tile_stage(schedule[features.name], dict.fromkeys(get_axis_names(features.tileable_axes), 1), core_count)


def _apply_proposal_sort(features: StageFeatures, core_count: int, schedule: Schedule) -> None:
    schedule[features.name].algorithm("proposal")
    _distribute_slices(features, core_count, schedule)


def _tensorize_suppression(features: StageFeatures, core_count: int, schedule: Schedule) -> None:
    _distribute_slices(features, core_count, schedule)
    schedule[features.name].tensorize(features.stage.axes[-1].name, "rpn_cor")


def _vectorize_across_slices(features: StageFeatures, lane_count: int, core_count: int, schedule: Schedule) -> None:
    stage = schedule[features.name]
    tile_stage(
        stage,
        {**dict.fromkeys(get_axis_names(features.tileable_axes), 1), features.spatial_axes[-1].name: lane_count},
        core_count,
    )
    stage.vectorize([axis for axis in stage.axes if axis.extent > 1][-1])


def _cache_slices(features: StageFeatures, core_count: int, schedule: Schedule) -> None:
    """Compute each slice in UB with scalar code, with vectorized copies from and to global memory."""
    stage = schedule[features.name]
    local_stage = stage.cache_write("ub")
    outer_loops, inner_loops = tile_stage(stage, dict.fromkeys(get_axis_names(features.tileable_axes), 1), core_count)
    stage.vectorize(inner_loops[0])
    copy_stages = [local_stage.cache_read(Tensor(buffer), "ub") for buffer in features.stage.inputs if buffer.shape]
    for cache_stage in (local_stage, *copy_stages) if outer_loops else ():
        cache_stage.compute_at(stage, outer_loops[0])
    for copy_stage in copy_stages:
        copy_stage.vectorize(copy_stage.axes[0])
