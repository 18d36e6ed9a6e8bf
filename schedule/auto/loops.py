"""Schedule the loops of one stage and of the producers that are fused into it elementwise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from texpr.ir.expr import Buffer, Var, iterate_postorder
from texpr.ir.op_table import is_math_function
from texpr.ir.stage import SliceStage
from texpr.lang.tensor import Tensor
from texpr.schedule.auto import cost_model
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.cost_model import ContiguousAxes
from texpr.schedule.auto.features import StageFeatures, estimate_extent, has_static_extent
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.jamming import JAM_FACTORS, select_jam_factor, select_row_jam_factor
from texpr.schedule.auto.tiling import fuse_loops, set_loop_order
from texpr.schedule.auto.widths import select_vector_width
from texpr.schedule.cpu_machine import CPUCostParameters
from texpr.schedule.stage import Stage
from texpr.schedule.target import CACHE_LINE_BYTES


@dataclass(frozen=True)
class VectorLoop:
    """The outer loop that remains after `axis` is split into vectors of `width` lanes."""

    loop: str
    axis: Var
    width: int


def select_vectorization(
    context: CPUContext, fused_stage: FusedStage, spatial_axes: Sequence[Var]
) -> cost_model.VectorizationOption:
    options = {
        option.label: option
        for option in cost_model.enumerate_vectorizations(
            context.costs, fused_stage, context.get_lane_count(fused_stage), spatial_axes
        )
    }
    return options[context.choose_option(f"{fused_stage.features.name}.vector", list(options), next(iter(options)))]


def _can_unroll_chunk(costs: CPUCostParameters, var: Var, code_size: int) -> bool:
    """Return whether a chunk of `var` can be unrolled. A smaller extent allows a larger `code_size`."""
    return (
        code_size * min(estimate_extent(var), costs.transposed_columns)
        <= costs.max_chunked_operations * costs.transposed_columns
    )


def _can_unroll_block(costs: CPUCostParameters, axes: Sequence[Var], code_size: int) -> bool:
    """Return whether `axes` span a block within the limits for full unrolling, such as one 3x3 matrix of a batch.

    After unrolling, all accesses of the block share one transposition.
    """
    element_count = math.prod(map(estimate_extent, axes))
    is_within_element_limit = (
        all(map(has_static_extent, axes)) and element_count <= costs.max_fully_unrolled_block_elements
    )
    return (
        len(axes) > 1 and is_within_element_limit and code_size * element_count <= costs.max_shared_unrolled_operations
    )


class LoopScheduler:
    """Transforms the loops of one stage, and tracks the innermost loop derived from each axis."""

    def __init__(self, context: CPUContext, fused_stage: FusedStage, *, has_tile_loops: bool = False) -> None:
        """If `has_tile_loops`, the stage's loops cover all tiles. Otherwise they cover one tile."""
        features = fused_stage.features
        self.context, self.costs, self.fused_stage, self.features = context, context.costs, fused_stage, features
        self.lane_count = context.get_lane_count(fused_stage)
        # `vector_loops` has entries for this stage and for its fused producers.
        self.vector_loops: dict[StageFeatures, VectorLoop] = {}
        get_extent = features.get_extent if has_tile_loops else fused_stage.get_extent
        self.stage: Stage = context.get_stage(features)
        # `loop_names` maps each axis to the innermost loop derived from it.
        self.loop_names: dict[Var, str] = {var: var.name for var in features.stage.loop_axes}
        self.trip_counts: dict[str, int] = {var.name: get_extent(var) for var in features.stage.loop_axes}

    def split_axes(self, contiguous_axes: ContiguousAxes, factor: int) -> str:
        """Fuse `contiguous_axes`, split by `factor`, map the last axis to the inner loop, and return the outer loop."""
        loop_names = [self.loop_names.pop(var) for var in contiguous_axes]
        fused_loop = fuse_loops(self.stage, loop_names)
        outer_loop, inner_loop = (axis.name for axis in self.stage.split(fused_loop, factor))
        trip_count = math.prod(self.trip_counts[name] for name in loop_names)
        self.loop_names[contiguous_axes[-1]], self.trip_counts[outer_loop], self.trip_counts[inner_loop] = (
            inner_loop,
            -(-trip_count // factor),
            min(factor, trip_count),
        )
        return outer_loop

    def split_loop(self, name: str, factor: int) -> tuple[str, str]:
        outer_loop, inner_loop = (axis.name for axis in self.stage.split(name, factor))
        self.trip_counts[outer_loop] = -(-self.trip_counts[name] // factor)
        return outer_loop, inner_loop

    def _split_vector_loop(self, contiguous_axes: ContiguousAxes, width: int) -> str:
        vector_loop = self.split_axes(contiguous_axes, width)
        self.vector_loops[self.features] = VectorLoop(vector_loop, contiguous_axes[-1], width)
        return vector_loop

    def get_loop_names(self, axes: Sequence[Var]) -> list[str]:
        return [self.loop_names[var] for var in axes if var in self.loop_names]

    def reorder_loops(self, *loops: str) -> None:
        """Make `loops` the innermost loops, in the given order. All other loops have one iteration and move outward."""
        axes = self.stage.axes
        reduction_loops = [axis.name for axis in axes if axis.is_reduction]
        first_reduction_depth = next(
            (loop_depth for loop_depth, name in enumerate(loops) if name in reduction_loops), len(loops)
        )
        unit_loops = [axis.name for axis in axes if axis.name not in loops]
        loop_order = [
            *(loop_name for loop_name in unit_loops if loop_name not in reduction_loops),
            *loops[:first_reduction_depth],
            *(loop_name for loop_name in unit_loops if loop_name in reduction_loops),
            *loops[first_reduction_depth:],
        ]
        set_loop_order(self.stage, loop_order)

    def schedule_lane_loops(self, vector_axis: Var, spatial_axes: Sequence[Var]) -> list[str]:
        """Unroll the loops inside the vectorized loop where profitable, and return them, outermost first."""
        features = self.features
        strided_accesses = [
            access
            for access in features.accesses
            if access.buffer not in self.fused_stage.private_buffers and (access.get_stride(vector_axis) or 0) > 1
        ]
        unit_stride_axis = next(
            (
                var
                for access in strided_accesses
                if (var := cost_model.find_unit_stride_axis(features, access, vector_axis)) is not None
            ),
            None,
        )
        code_size = cost_model.estimate_code_size(self.costs, self.fused_stage, vector_axis, self.lane_count)
        chunk_axis, unrolled_loops = unit_stride_axis, []
        if unit_stride_axis in features.reduction_axes and strided_accesses[-1] is features.accesses[-1]:
            # Unrolling the reduction transposes the loads, but the stores need their own transposition.
            chunk_axis = (
                cost_model.find_unit_stride_axis(features, strided_accesses[-1], vector_axis)
                if code_size * features.term_count <= self.costs.max_chunked_operations
                else None
            )
        if (
            strided_accesses
            and not features.untileable_axes
            and _can_unroll_block(self.costs, spatial_axes, code_size * features.term_count)
        ):
            unrolled_loops = self._unroll_axes(spatial_axes)
        elif (
            chunk_axis in spatial_axes
            and chunk_axis is not None
            and not features.untileable_axes
            and _can_unroll_chunk(self.costs, chunk_axis, code_size)
        ):
            unrolled_loops = self._split_and_unroll_axis(spatial_axes, chunk_axis)
        reduction_loops = (
            self.get_loop_names(features.reduction_axes)
            if self.fused_stage.producers or not features.reduction_axes
            else self._schedule_reduction_loops(unit_stride_axis, code_size)
        )
        return [
            *(name for name in self.get_loop_names(spatial_axes) if name not in unrolled_loops),
            *unrolled_loops,
            *reduction_loops,
        ]

    def _schedule_reduction_loops(self, unit_stride_axis: Var | None, code_size: int) -> list[str]:
        """Return the reduction loops, after unrolling all axes, the last axis, a chunk of the last axis, or no axis."""
        features, (*leading_axes, last_axis) = self.features, self.features.reduction_axes
        is_within_unroll_limit = features.term_count * code_size <= (
            self.costs.max_shared_unrolled_operations
            if unit_stride_axis in features.reduction_axes or leading_axes
            else self.costs.max_unrolled_operations
        )
        # The weights of a larger window would be spilled, which is only worth it to remove guards or shuffles.
        is_within_unroll_limit &= (
            features.term_count <= self.costs.max_jammed_taps
            or not leading_axes
            or unit_stride_axis is not None
            or bool(features.guarded_axes)
        )
        # Unrolled loads from many rows would map to a few cache sets. Jammed rows are loaded only once.
        has_cache_conflicts = (
            features.term_count > self.context.machine.l1_ways
            and not leading_axes
            and any(
                (stride := access.get_stride(last_axis)) and stride % self.costs.conflict_stride_elements == 0
                for access in features.accesses
            )
            and not any(select_jam_factor(self.costs, features, var) > 1 for var in features.spatial_axes)
        )
        can_unroll = (
            all(map(has_static_extent, features.reduction_axes))
            and features.term_count * code_size <= self.costs.max_tunable_unrolled_operations
        )
        if can_unroll and self.context.choose_flag(
            features.name, "unroll", is_within_unroll_limit and not has_cache_conflicts
        ):
            return self._unroll_axes(features.reduction_axes)
        if unit_stride_axis is last_axis:
            return [*self.get_loop_names(leading_axes), *self._split_and_unroll_axis([last_axis], last_axis)]
        should_unroll_last_axis = (
            bool(leading_axes)
            and has_static_extent(last_axis)
            and estimate_extent(last_axis) * code_size <= self.costs.max_unrolled_row_operations
        )
        return self.get_loop_names(leading_axes) + (
            self._unroll_axes([last_axis]) if should_unroll_last_axis else self.get_loop_names([last_axis])
        )

    def _unroll_axes(self, axes: Sequence[Var]) -> list[str]:
        for name in self.get_loop_names(axes):
            self.stage.unroll(name)
        return self.get_loop_names(axes)

    def _split_and_unroll_axis(self, axes: Sequence[Var], var: Var) -> list[str]:
        contiguous_axes = cost_model.find_contiguous_axes(self.fused_stage, axes, axes.index(var))
        return [
            self.split_axes(contiguous_axes, min(self.lane_count, self.costs.transposed_columns)),
            *self._unroll_axes([var]),
        ]

    def attach_fused_producers(self, loop_level: tuple[str, str] | None, vector_axis: Var | None) -> None:
        """Schedule the fused producers in this stage's innermost loop, or at `loop_level` if it has no loops."""
        axes = self.stage.axes
        producer_level = (self.features.name, axes[-1].name) if axes else loop_level
        for producer in self.fused_stage.producers:
            producer_scheduler = LoopScheduler(
                self.context, replace(producer, tile_extents=dict.fromkeys(producer.features.spatial_axes, 1))
            )
            if producer_level:
                producer_scheduler.stage.compute_at(*producer_level)
            if vector_axis is None:
                producer_scheduler.vectorize_tile([], producer_level)
            else:
                producer_scheduler.schedule_inside_vector_loop(
                    producer.consumer_axis_map[vector_axis], [], producer_level
                )
            self.vector_loops |= producer_scheduler.vector_loops
        producers = self.fused_stage.producers
        _fuse_sibling_reductions(
            self.context, producers if vector_axis is None else _filter_stages_with_common_functions(producers)
        )

    def schedule_inside_vector_loop(
        self, vector_axis: Var, spatial_axes: Sequence[Var], loop_level: tuple[str, str] | None
    ) -> None:
        """Schedule a stage that is computed inside the vectorized loop of another stage."""
        self.reorder_loops(*self.schedule_lane_loops(vector_axis, spatial_axes))
        self.attach_fused_producers(loop_level, vector_axis)

    def vectorize_tile(
        self, spatial_axes: Sequence[Var], loop_level: tuple[str, str] | None, task_count: int = 1
    ) -> list[str]:
        """Vectorize and order the loops of a tile, and return the spatial loops outside the vectorized loop."""
        features = self.features
        contiguous_axes = select_vectorization(
            self.context, self.fused_stage, [var for var in spatial_axes if var not in features.untileable_axes]
        ).axes
        outer_loops = self.get_loop_names(spatial_axes)
        if not contiguous_axes:
            self.reorder_loops(*outer_loops, *self.get_loop_names(features.reduction_axes))
        elif contiguous_axes[-1] in features.reduction_axes:
            width = select_vector_width(self.context, self.fused_stage, contiguous_axes, self.fused_stage.all_stages)
            jam_factor = select_row_jam_factor(self.context, self.fused_stage, spatial_axes, contiguous_axes[-1])
            if jam_factor > 1 and features.term_count <= self.costs.max_accumulated_terms * width // 2:
                width = max(width // 2, min(width, self.lane_count))  # The rows provide independent accumulators.
            vector_loop = self._split_vector_loop(contiguous_axes, width)
            lane_loop = self.loop_names.pop(contiguous_axes[-1])
            column_loops = self._unroll_axes([var for var in spatial_axes if var is features.column_axis])
            outer_loops = [name for name in outer_loops if name not in column_loops]
            if jam_factor > 1:
                outer_loops[-1] = self.split_axes((spatial_axes[-1],), jam_factor)
                column_loops = self._unroll_axes(spatial_axes[-1:])
            self.reorder_loops(
                *outer_loops, *self.get_loop_names(features.reduction_axes), vector_loop, lane_loop, *column_loops
            )
            self.stage.vectorize(lane_loop)
        elif strip_length := self._select_strip_length(contiguous_axes, spatial_axes, task_count):
            outer_loops = self._schedule_strips(contiguous_axes, spatial_axes, strip_length)
        elif self._has_long_recurrence_rows(contiguous_axes, spatial_axes):
            outer_loops = self._schedule_recurrence_strips(contiguous_axes, spatial_axes)
        else:
            outer_loops = self._vectorize_elements(contiguous_axes, spatial_axes, task_count)
        self.attach_fused_producers(loop_level, contiguous_axes[-1] if contiguous_axes else None)
        return outer_loops

    def _select_strip_length(
        self, contiguous_axes: ContiguousAxes, spatial_axes: Sequence[Var], task_count: int
    ) -> int:
        """Return the strip length for strip-mining a strided reduction, or 0 for no strip-mining.

        With few registers, each pass reads too few bytes per row to saturate the memory bandwidth.
        """
        features, machine = self.features, self.context.machine
        is_eligible = (
            len(features.reduction_axes) == 1
            and not self.fused_stage.producers
            and contiguous_axes[-1] is spatial_axes[-1]
            and has_static_extent(contiguous_axes[-1])
        )
        strip_length = min(
            self.costs.strip_bytes // features.element_bytes,
            cost_model.compute_fused_extent(self.fused_stage, contiguous_axes) // task_count,
        )
        if (
            not is_eligible
            or not cost_model.is_dense_axis(self.fused_stage, contiguous_axes[-1])
            or strip_length * features.element_bytes < self.costs.min_strip_bytes
        ):
            return 0
        has_large_stride = features.term_count > self.context.machine.l1_ways and any(
            (access.get_stride(features.reduction_axes[0]) or 0) >= strip_length for access in features.accesses
        )
        has_few_registers = machine.register_count * machine.vector_bytes <= self.costs.min_strip_bytes
        # Windows that overlap this much find most of their rows in the cache.
        has_cached_rows = all(
            features.iteration_count > self.costs.strip_rows * (load.buffer.element_count or math.inf)
            for load in features.loads
        )
        use_strips = has_large_stride and self.context.choose_flag(
            features.name, "strips", has_few_registers and not has_cached_rows
        )
        return strip_length + -strip_length % self.lane_count if use_strips else 0

    def _schedule_strips(
        self, contiguous_axes: ContiguousAxes, spatial_axes: Sequence[Var], strip_length: int
    ) -> list[str]:
        """Strip-mine the reduction so that its accumulators stay in the L1 cache, with `strip_rows` rows per pass."""
        outer_loops = [
            *self.get_loop_names([var for var in spatial_axes if var not in contiguous_axes]),
            self.split_axes(contiguous_axes, strip_length),
        ]
        vector_loop, row_loop = (
            self.split_axes(contiguous_axes[-1:], self.lane_count),
            self.split_axes((*self.features.reduction_axes,), self.costs.strip_rows),
        )
        lane_loop = self.loop_names.pop(contiguous_axes[-1])
        self.reorder_loops(
            *outer_loops, row_loop, vector_loop, lane_loop, *self._unroll_axes(self.features.reduction_axes)
        )
        self.stage.vectorize(lane_loop)
        for buffer, row_stride in self._find_streamed_inputs():
            # Prefetched rows would compete with the current rows for one cache set.
            has_set_conflicts = row_stride * buffer.dtype.size_bytes % self.context.machine.page_bytes == 0
            if self.context.choose_flag(self.features.name, "prefetch", not has_set_conflicts):
                term_loop = self.loop_names[self.features.reduction_axes[0]]
                self.stage.prefetch(Tensor(buffer), term_loop, along=row_loop)
        return outer_loops

    def _find_streamed_inputs(self) -> list[tuple[Buffer, int]]:
        """Return each input that exceeds the L2 caches and has a row for each term, with the stride of its rows."""
        features, machine = self.features, self.context.machine
        return [
            (access.buffer, row_stride)
            for access in features.accesses
            if access.buffer not in self.context.graph.writers
            and (row_stride := access.get_stride(features.reduction_axes[0]))
            and (access.buffer.element_count or 0) * access.buffer.dtype.size_bytes
            > machine.core_count * machine.l2_bytes
        ]

    def _schedule_recurrence_strips(self, contiguous_axes: ContiguousAxes, spatial_axes: Sequence[Var]) -> list[str]:
        """Step through the recurrence for a strip of columns at a time, which accesses memory in order."""
        features, core_count = self.features, self.context.machine.core_count
        batch_axes = [var for var in spatial_axes if var not in (*contiguous_axes, *features.untileable_axes)]
        task_count = -(-core_count // math.prod(map(self.fused_stage.get_extent, batch_axes)))
        extent = cost_model.compute_fused_extent(self.fused_stage, contiguous_axes)
        strip_count = task_count * -(
            -extent * features.element_bytes // (task_count * 2 * self.context.machine.page_bytes)
        )
        granularity = max(self.lane_count, CACHE_LINE_BYTES // features.element_bytes)
        strip_loop = self.split_axes(contiguous_axes, -(-extent // (strip_count * granularity)) * granularity)
        vector_loop = self._split_vector_loop(contiguous_axes[-1:], self.lane_count)
        lane_loop, outer_loops = (
            self.loop_names.pop(contiguous_axes[-1]),
            [*self.get_loop_names(batch_axes), strip_loop],
        )
        self.reorder_loops(*outer_loops, *self.get_loop_names(features.untileable_axes), vector_loop, lane_loop)
        self.stage.vectorize(lane_loop)
        return outer_loops

    def _has_long_recurrence_rows(self, contiguous_axes: ContiguousAxes, spatial_axes: Sequence[Var]) -> bool:
        features, extent = self.features, cost_model.compute_fused_extent(self.fused_stage, contiguous_axes)
        return (
            features.stage.is_recurrence
            and contiguous_axes[-1] is spatial_axes[-1]
            and cost_model.is_dense_axis(self.fused_stage, contiguous_axes[-1])
            and extent * features.element_bytes >= self.costs.min_strip_bytes
            and self.context.choose_flag(features.name, "strips", True)
        )

    def _vectorize_elements(
        self, contiguous_axes: ContiguousAxes, spatial_axes: Sequence[Var], task_count: int
    ) -> list[str]:
        features = self.features
        vector_index = spatial_axes.index(contiguous_axes[-1])
        inner_axes = [
            var
            for var in spatial_axes
            if var in features.untileable_axes
            or (spatial_axes.index(var) > vector_index and not self._is_outer_input_axis(var, contiguous_axes[-1]))
            or self._is_transpose_axis(var, contiguous_axes)
        ]
        vector_loop = self._split_vector_loop(
            contiguous_axes,
            select_vector_width(
                self.context, self.fused_stage, contiguous_axes, self.fused_stage.all_stages, task_count
            ),
        )
        lane_loop = self.loop_names.pop(contiguous_axes[-1])
        inner_loops = self.schedule_lane_loops(contiguous_axes[-1], inner_axes)
        # Move the loop over transposition chunks outside the vectorized loop, so that it can be parallelized.
        is_chunked = bool(inner_axes) and not features.untileable_axes and inner_axes[0] in spatial_axes[:vector_index]
        outer_axes = [var for var in spatial_axes if var not in inner_axes and var in self.loop_names]
        can_jam = outer_axes and not self.get_loop_names(inner_axes)
        jammed_loops = self._unroll_and_jam_axis(outer_axes[-1]) if can_jam else []
        outer_loops = [*self.get_loop_names(outer_axes), *inner_loops[:is_chunked], vector_loop]
        self.reorder_loops(*outer_loops, lane_loop, *jammed_loops, *inner_loops[is_chunked:])
        self.stage.vectorize(lane_loop)
        if outer_axes and features.reduction_axes and not self.fused_stage.producers:
            self._prefetch_gathered_rows(contiguous_axes[-1], outer_axes[-1], inner_loops[-1])
        return outer_loops

    def _prefetch_gathered_rows(self, vector_axis: Var, row_axis: Var, term_loop: str) -> None:
        """Prefetch the rows that the next output row gathers from a large input, since no hardware prefetcher can."""
        for access in self.features.accesses:
            buffer = access.buffer
            size_bytes = (buffer.element_count or math.inf) * buffer.dtype.size_bytes
            if (
                access.get_stride(row_axis) is None
                and access.get_stride(vector_axis) == 1
                and buffer not in self.context.graph.writers
                and self.context.choose_flag(self.features.name, "prefetch", size_bytes > self.context.machine.l2_bytes)
            ):
                self.stage.prefetch(Tensor(buffer), term_loop, along=self.loop_names[row_axis])

    def _unroll_and_jam_axis(self, var: Var) -> list[str]:
        """Unroll and jam `var` if the windows of adjacent rows overlap and share loads. Return the unrolled loops."""
        window_features, row_axis = self.features, var
        if self.fused_stage.producers and not window_features.reduction_axes:
            window_features, row_axis = (
                self.fused_stage.producers[0].features,
                self.fused_stage.producers[0].consumer_axis_map[var],
            )
        jam_factor = select_jam_factor(self.costs, window_features, row_axis)
        if jam_factor == 1:
            return []
        default_factor = 1 if self.fused_stage.get_extent(var) < self.costs.min_jammed_extent else jam_factor
        unroll_factor = self.context.choose_option(
            f"{self.features.name}.jam", sorted({*JAM_FACTORS, jam_factor}), default_factor
        )
        if unroll_factor == 1:
            return []
        outer_loop = self.split_axes((var,), unroll_factor)
        jammed_loops = self._unroll_axes([var])
        self.loop_names[var] = outer_loop
        return jammed_loops

    def _is_outer_input_axis(self, var: Var, vector_axis: Var) -> bool:
        """Return whether `var` belongs outside the vector loop, although the output stores it inside `vector_axis`.

        That holds for the outer axes of an input that is dense along `vector_axis`, which is then read only once.
        """
        return var is not self.features.spatial_axes[-1] and any(
            access.get_stride(vector_axis) == 1 and access.get_stride(var)
            for features in self.fused_stage.all_stages[:1]
            for access in features.accesses[: len(features.loads)]
        )

    def _is_transpose_axis(self, var: Var, contiguous_axes: ContiguousAxes) -> bool:
        features = self.features
        strided_accesses = [
            access
            for access in features.accesses
            if (access.get_stride(contiguous_axes[-1]) or 0) > self.costs.max_shuffled_stride
        ]
        is_pointwise = (
            not features.reduction_axes
            and not self.fused_stage.producers
            and not isinstance(features.stage, SliceStage)
        )
        return (
            var not in contiguous_axes
            and is_pointwise
            and bool(strided_accesses)
            and cost_model.find_unit_stride_axis(features, strided_accesses[0], contiguous_axes[-1]) is var
        )

    def parallelize_loops(self, outer_loops: Sequence[str], cost: float) -> dict[str, str]:
        """Fuse and parallelize a prefix of `outer_loops`, and return a map from each to the fused loop's name."""
        core_count, task_count = self.context.machine.core_count, 1
        parallel_loops: list[str] = []
        extents, vector_loop = self.stage.stage_schedule.full_extents, self.vector_loops.get(self.features)
        for name in outer_loops:
            is_static, is_vector_loop = (extents[name].is_const, vector_loop is not None and vector_loop.loop == name)
            if (
                task_count % core_count == 0
                or task_count >= self.costs.tasks_per_core * core_count
                or (parallel_loops and is_vector_loop and not is_static)
            ):
                break
            if self.trip_counts[name] > 1:
                # A symbolic extent may be 1 at run time, so fuse two such loops to provide enough tasks.
                parallel_loops, task_count = (
                    [*parallel_loops, name],
                    task_count * (self.trip_counts[name] if is_static else 2 * core_count + 1),
                )
        if not parallel_loops or not self.context.choose_flag(
            self.features.name, "parallel", cost >= self.costs.min_parallel_cost
        ):
            return {}
        fused_loop = fuse_loops(self.stage, parallel_loops)
        self.stage.parallel(fused_loop)
        return dict.fromkeys(parallel_loops, fused_loop)


def compute_loop_signature(stage: Stage) -> object:
    """Return a key that is equal for stages whose loop nests can be fused without changes."""
    return tuple((axis.extent, replace(loop, name="")) for axis, loop in zip(stage.axes, stage.stage_schedule.loops))


def _filter_stages_with_common_functions(siblings: Sequence[FusedStage]) -> list[FusedStage]:
    """Return the `siblings` that share a math function with another sibling, as in the two sums of a weighted mean."""
    functions_by_stage = {
        fused_stage: {node.op for node in iterate_postorder(fused_stage.features.body) if is_math_function(node.op)}
        for fused_stage in siblings
    }
    return [
        fused_stage
        for fused_stage in siblings
        if any(
            functions_by_stage[fused_stage] & functions_by_stage[other_stage]
            for other_stage in siblings
            if other_stage is not fused_stage
        )
    ]


def _fuse_sibling_reductions(context: CPUContext, siblings: Sequence[FusedStage]) -> None:
    """Fuse the loops of sibling reductions with equal loop signatures, so that they read their data once."""
    stages_by_signature: dict[object, Stage] = {}
    for fused_stage in siblings:
        features = fused_stage.features
        stage = context.get_stage(features)
        if features.reduction_axes and not fused_stage.producers:
            target_stage = stages_by_signature.setdefault(compute_loop_signature(stage), stage)
            if target_stage is not stage and context.choose_flag(features.name, "share_loops", True):
                stage.compute_with(target_stage, target_stage.axes[-1])
