"""Pack or pad the operands of a contraction, and schedule the copies."""

import math
from contextlib import suppress
from dataclasses import dataclass

from texpr.errors import ScheduleError
from texpr.ir.expr import Constant, Load, Var, collect_loads, iterate_postorder
from texpr.lang.tensor import Tensor
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import StageFeatures, StridedAccess, estimate_extent, estimate_size, get_axis_names
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.loops import LoopScheduler
from texpr.schedule.auto.register_tiles import RegisterTile
from texpr.schedule.stage import Stage


@dataclass(frozen=True)
class OperandCopy:
    """A cache stage that replaces `load`. It is packed into panels if `is_packed`, and otherwise only padded."""

    stage: Stage
    load: Load
    is_packed: bool
    is_constant: bool


def _find_padding_value(features: StageFeatures, load: Load) -> float | None:
    """Return the constant that replaces `load` where its guard is false, or None if there is none."""
    for node in iterate_postorder(features.stage.body):
        if (
            node.op == "select"
            and isinstance(node.args[2], Constant)
            and load in (node.args[1], *node.args[1].args[:1])
        ):
            return float(node.args[2].value)
    return None


def copy_operands(
    context: CPUContext,
    features: StageFeatures,
    tile: RegisterTile,
    packing_loops: list[str],
    packs_rows: bool,
    is_streaming: bool,
) -> list[OperandCopy]:
    """Pack the vector operand, and with `packs_rows` the other. Pad each guarded operand. Return the copies."""
    costs = context.costs
    operand_copies: list[OperandCopy] = []
    for load in collect_loads(features.stage.body):
        index_variables, fill_value = load.free_variables, _find_padding_value(features, load)
        source_accesses = [
            StridedAccess.create_from_load(context.graph, source_load)
            for source_load in collect_loads(expand_inlined_loads(context.graph, features.name, [load]))
        ]
        if (
            not source_accesses
            or index_variables.isdisjoint(features.reduction_axes)
            or index_variables >= {tile.vector_axis, tile.broadcast_axis}
        ):
            continue
        is_constant = all(context.is_constant(source_access.buffer) for source_access in source_accesses)
        size_bytes = (
            math.prod(estimate_extent(var) for var in features.stage.loop_axes if var in index_variables)
            * load.dtype.size_bytes
        )
        is_window_access = size_bytes > 1.5 * math.prod(map(estimate_size, load.buffer.shape)) * load.dtype.size_bytes
        stride_bytes = (
            max(abs(access.get_stride(features.reduction_axes[-1]) or 0) for access in source_accesses)
            * load.dtype.size_bytes
        )
        reuse_count = estimate_extent(tile.broadcast_axis) / tile.row_count
        is_reused = reuse_count > (
            costs.large_stride_reuse_threshold
            if stride_bytes >= costs.large_stride_bytes
            else costs.small_stride_reuse_threshold
        )
        is_profitable = (
            size_bytes > costs.min_packed_l1_multiple * context.machine.l1_bytes and is_reused and not is_window_access
        )
        should_pack = (
            is_constant
            or is_profitable
            or (load.dtype.arithmetic_dtype is not load.dtype and reuse_count > costs.large_stride_reuse_threshold)
            or any(access.get_stride(tile.vector_axis) not in (0, 1) for access in source_accesses)
        )
        is_vector_operand = tile.vector_axis in index_variables
        is_packed = (
            context.choose_flag(features.name, f"pack.{len(operand_copies)}", should_pack and not is_streaming)
            if is_vector_operand
            else packs_rows
        )
        batch_axes = [var for var in features.spatial_axes if var in index_variables and var is not tile.vector_axis]
        layout_axes = [
            *get_axis_names(batch_axes),
            *packing_loops[:1] * is_vector_operand,
            *get_axis_names(var for var in features.reduction_axes if var in index_variables),
            *packing_loops[1:] * is_vector_operand,
        ]
        # A constant that is read only a few times is limited by memory bandwidth, so it keeps its narrow type.
        should_widen = load.dtype.arithmetic_dtype is not load.dtype and (
            not is_constant or not is_vector_operand or reuse_count > costs.large_stride_reuse_threshold
        )
        with suppress(ScheduleError):
            if is_packed or fill_value is not None:
                cache_stage = context.get_stage(features).cache_read(
                    Tensor(load.buffer), axes=layout_axes if is_packed else None, fill=fill_value, widen=should_widen
                )
                operand_copies.append(OperandCopy(cache_stage, load, is_packed, is_constant))
                if not is_packed:
                    _copy_source_layout(context, cache_stage)
    return operand_copies


def _copy_source_layout(context: CPUContext, cache_stage: Stage) -> None:
    """Set the storage order of `cache_stage` to that of the buffer that it copies."""
    features = context.extract_features(cache_stage.name)
    if (storage_order := features.accesses[0].sort_axes_by_stride(features.spatial_axes)) != features.spatial_axes:
        cache_stage.reorder_storage(*get_axis_names(storage_order))


def schedule_copy(
    context: CPUContext, operand_copy: OperandCopy, loop_level: tuple[str, str] | None, parallel_axes: set[Var]
) -> None:
    """Schedule `operand_copy` at `loop_level`, or at the root if `loop_level` is None.

    A padded copy is parallelized over the contraction's `parallel_axes`, so that each thread reads the data it wrote.
    """
    features = context.extract_features(operand_copy.stage.name)
    distributed_axes = (
        []
        if operand_copy.is_packed
        else [
            var
            for var, index in zip(features.stage.axes, operand_copy.load.args)
            if index.free_variables & parallel_axes
        ]
    )
    loop_scheduler = LoopScheduler(context, FusedStage(features))
    outer_loops = loop_scheduler.vectorize_tile(
        sorted(features.spatial_axes, key=lambda var: var not in distributed_axes or var is features.spatial_axes[-1]),
        loop_level,
    )
    if loop_level is None:
        loop_scheduler.parallelize_loops(
            outer_loops, context.costs.copy_operations * features.iteration_count / context.get_lane_count(features)
        )
    else:
        operand_copy.stage.compute_at(*loop_level)
