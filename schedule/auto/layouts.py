"""Store intermediate tensors with the vector axis innermost, so that a chain of stages needs no transposition.

A contraction with a constant operand is vectorized along that operand's axis, such as a convolution's filters. The
layout propagates to consumers, which store their axes in the order in which they read them.
"""

from contextlib import suppress

from texpr.errors import ScheduleError
from texpr.ir.expr import Var, collect_loads
from texpr.ir.stage import SliceStage
from texpr.lang.tensor import Tensor
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, StridedAccess, estimate_extent, get_axis_names
from texpr.schedule.auto.register_tiles import find_constant_operand_axes, find_reuse_axes


def select_layouts(context: CPUContext) -> None:
    """Select a layout for each stage without a layout. A second call processes the stages that later passes added."""
    for name in [
        stage_schedule.name
        for stage_schedule in context.graph.get_ordered_stages()
        if not stage_schedule.is_inlined and not stage_schedule.layout
    ]:
        _select_layout(context, name)


def _select_layout(context: CPUContext, name: str) -> None:
    _materialize_reshaped_inputs(context, context.extract_features(name))
    features = context.extract_features(name)
    if (
        features.is_output
        or features.untileable_axes
        or isinstance(features.stage, SliceStage)
        or len(features.spatial_axes) < 2
    ):
        return
    is_contraction = bool(find_reuse_axes(context, features))
    storage_order = (
        _compute_contraction_order(context, features)
        if is_contraction
        else _compute_propagated_order(context, features)
    )
    if storage_order == features.spatial_axes or 2 * estimate_extent(storage_order[-1]) < context.get_lane_count(
        features
    ):
        return
    if context.choose_flag(name, "lanes_last", True):
        context.get_stage(features).reorder_storage(*get_axis_names(storage_order))
        if not is_contraction:
            _pack_constants(context, features, storage_order)


def _compute_contraction_order(context: CPUContext, features: StageFeatures) -> list[Var]:
    """Return the storage order of a contraction's result.

    The constant operand's axes are innermost only if a reduction is downstream; otherwise the output would immediately
    need a transposition.
    """
    has_downstream_reduction = any(
        consumer.stage.reduction
        for consumer in context.graph.iterate_transitive_consumers(context.graph[features.name])
    )
    innermost_axes = find_constant_operand_axes(context, features) if has_downstream_reduction else []
    return sorted(features.spatial_axes, key=lambda var: var in innermost_axes)


def _has_layout(context: CPUContext, access: StridedAccess) -> bool:
    writer = context.graph.get_writer(access.buffer)
    return writer is not None and bool(writer.layout)


def _compute_propagated_order(context: CPUContext, features: StageFeatures) -> list[Var]:
    largest_access = max(
        features.accesses[: len(features.loads)], key=lambda access: access.buffer.element_count or 0, default=None
    )
    if largest_access is None:
        return features.spatial_axes
    # The axis order of a nested reduction is arbitrary, so follow the order of its input.
    strides = {largest_access.get_stride(var) for var in features.spatial_axes}
    is_permuted = (
        features.reduction_axes
        and largest_access.is_affine
        and len(strides - {0}) == len(features.spatial_axes)
        and 1 in strides
    )
    return (
        largest_access.sort_axes_by_stride(features.spatial_axes)
        if is_permuted or _has_layout(context, largest_access)
        else features.spatial_axes
    )


def _materialize_reshaped_inputs(context: CPUContext, features: StageFeatures) -> None:
    """Store inlined reshapes of tensors that have a layout. A reshape of data that is not row-major is a gather."""
    for load in collect_loads(features.stage.body) if features.reduction_axes else ():
        graph = context.graph
        writer_name = graph.writers.get(load.buffer)
        if (
            writer_name is None
            or not graph[writer_name].is_inlined
            or features.iteration_count < context.costs.min_reads_for_reordered_copy * (load.buffer.element_count or 0)
        ):
            continue
        source_accesses = [
            StridedAccess.create_from_load(graph, source_load)
            for source_load in collect_loads(expand_inlined_loads(graph, features.name, [load]))
        ]
        if any(
            _has_layout(context, source_access) and not source_access.is_affine for source_access in source_accesses
        ):
            context.schedule[writer_name].compute_root()
            _select_layout(context, writer_name)


def _pack_constants(context: CPUContext, features: StageFeatures, storage_order: list[Var]) -> None:
    for load in collect_loads(features.stage.body):
        if context.is_constant(load.buffer) and StridedAccess.create_from_load(context.graph, load).get_stride(
            storage_order[-1]
        ) not in (0, 1):
            layout_axes = [
                var
                for var in (*storage_order[:-1], *features.reduction_axes, storage_order[-1])
                if var in load.free_variables
            ]
            with suppress(ScheduleError):
                context.get_stage(features).cache_read(Tensor(load.buffer), axes=get_axis_names(layout_axes))
