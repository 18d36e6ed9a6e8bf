"""Wavefront vectorization of a recurrence along its last axis: by rows if legal, and otherwise by diagonals."""

from collections.abc import Callable, Iterator
from functools import partial

from texpr.errors import ScheduleError
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, estimate_extent, get_axis_names, has_static_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.loops import LoopScheduler
from texpr.schedule.stage import Stage

WavefrontTransform = Callable[[Stage], None]


def schedule_wavefronts(context: CPUContext) -> set[str]:
    """Vectorize the eligible recurrences and return the names of the scheduled stages."""
    scheduled_names = set()
    for name in [
        stage_schedule.name
        for stage_schedule in context.graph.get_ordered_stages()
        if stage_schedule.stage.is_recurrence
    ]:
        features = context.extract_features(name)
        transform, is_skewed = next(
            (
                candidate
                for candidate in _enumerate_transforms(context, features)
                if _is_transform_legal(context, features, candidate[0])
            ),
            (None, False),
        )
        if transform is not None and context.choose_flag(name, "wave", True):
            features = (
                context.extract_features(context.get_stage(features).cache_write().name)
                if is_skewed and features.is_output
                else features
            )
            loop_scheduler = LoopScheduler(context, FusedStage(features))
            loop_scheduler.reorder_loops(
                *get_axis_names(features.tileable_axes), *get_axis_names(features.untileable_axes)
            )
            transform(loop_scheduler.stage)
            loop_scheduler.parallelize_loops(
                get_axis_names(features.tileable_axes),
                features.iteration_count * features.operation_count / context.get_lane_count(features),
            )
            scheduled_names.add(features.name)
    return scheduled_names


def _enumerate_transforms(context: CPUContext, features: StageFeatures) -> Iterator[tuple[WavefrontTransform, bool]]:
    lane_count = context.get_lane_count(features)
    if len(features.untileable_axes) < 2 or features.spatial_axes[-1:] != features.untileable_axes[-1:]:
        return
    row_axis, column_axis = features.untileable_axes[-2:]
    if 2 * estimate_extent(column_axis) >= lane_count:
        yield partial(_vectorize_rows, column_axis.name, lane_count), False
    if (
        has_static_extent(row_axis)
        and has_static_extent(column_axis)
        and min(estimate_extent(row_axis), estimate_extent(column_axis)) >= lane_count
    ):
        # The width of skewed storage is the extent of the vector axis, so try the shorter axis first.
        for vector_axis, skewed_axis in sorted(
            [(row_axis, column_axis), (column_axis, row_axis)], key=lambda axis_pair: estimate_extent(axis_pair[0])
        ):
            max_extent = context.costs.max_wavefront_aspect_ratio * estimate_extent(skewed_axis)
            for slope in context.costs.wavefront_slopes if estimate_extent(vector_axis) <= max_extent else ():
                yield partial(_vectorize_diagonals, vector_axis.name, skewed_axis.name, slope, lane_count), True


def _is_transform_legal(context: CPUContext, features: StageFeatures, transform: WavefrontTransform) -> bool:
    trial_stage = context.schedule.copy()[features.name]
    try:
        transform(trial_stage.cache_write() if features.is_output else trial_stage)
    except ScheduleError:
        return False
    return True


def _vectorize_rows(column_axis: str, lane_count: int, stage: Stage) -> None:
    stage.vectorize(stage.split(column_axis, lane_count)[1])


def _vectorize_diagonals(vector_axis: str, skewed_axis: str, slope: int, lane_count: int, stage: Stage) -> None:
    stage.reorder(stage.skew(vector_axis, skewed_axis, slope), vector_axis)
    _vectorize_rows(vector_axis, lane_count, stage)
    stage.reorder_storage(stage.skew_storage(vector_axis, skewed_axis, slope), vector_axis)
