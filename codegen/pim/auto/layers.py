"""Scheduling of products with constant weights.

Weight columns are distributed over cores, pixels over weight replicas, and weight rows over cores by `rfactor`.
"""

from collections.abc import Sequence
from itertools import islice

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim.auto.features import PIMStageFeatures
from texpr.codegen.pim.auto.mappings import Layer, WeightMapping
from texpr.codegen.pim.auto.search import TileSearch
from texpr.codegen.pim.instruction_selection.grid import count_points, get_extent
from texpr.codegen.pim.resources import create_weight_capacity_error
from texpr.schedule.auto.reduction_splitting import factor_reduction
from texpr.schedule.auto.tiling import fuse_loops, reorder_and_vectorize_loops
from texpr.schedule.stage import Stage


def schedule_layers(stages: Sequence[PIMStageFeatures]) -> None:
    """Assign each of `stages` the fastest weight mapping after which the subsequent stages still fit."""
    layers = [Layer(features) for features in stages]
    free_crossbar_counts = (
        [stages[0].machine.target.crossbars_per_core] * stages[0].machine.core_count if stages else []
    )
    for index, layer in enumerate(layers):
        ranked_mappings = sorted(
            (
                mapping
                for mapping in layer.enumerate_replicated_mappings()
                if mapping.can_allocate(free_crossbar_counts)
            ),
            key=lambda mapping: (not mapping.fits_local_memory, mapping.estimated_cost),
        )
        if not ranked_mappings:
            raise _create_capacity_error(layer, free_crossbar_counts)
        feasible_mappings = (
            mapping
            for mapping in ranked_mappings
            if _can_place_layers(layers[index + 1 :], mapping.subtract_crossbars(free_crossbar_counts))
        )
        candidate_mappings = list(islice(feasible_mappings, layer.machine.costs.max_mapping_options)) or [
            next(mapping for mapping in layer.mappings if mapping.can_allocate(free_crossbar_counts))
        ]
        mappings_by_label = {str(mapping): mapping for mapping in candidate_mappings}
        mapping = mappings_by_label[
            layer.features.context.choose_option(
                f"{layer.features.name}.weights", list(mappings_by_label), str(candidate_mappings[0])
            )
        ]
        _apply_mapping(mapping)
        free_crossbar_counts = mapping.subtract_crossbars(free_crossbar_counts)


def _can_place_layers(layers: Sequence[Layer], free_crossbar_counts: Sequence[int]) -> bool:
    for layer in layers:
        if (
            smallest_mapping := next(
                (mapping for mapping in layer.mappings if mapping.can_allocate(free_crossbar_counts)), None
            )
        ) is None:
            return False
        free_crossbar_counts = smallest_mapping.subtract_crossbars(free_crossbar_counts)
    return True


def _create_capacity_error(layer: Layer, free_crossbar_counts: Sequence[int]) -> Exception:
    machine, matrix_count = (
        layer.machine,
        count_points(layer.batch_axes) * get_extent(layer.column_axis) // layer.group_size,
    )
    required_crossbar_count = matrix_count * machine.target.count_crossbars(
        layer.features.term_count, layer.group_size, layer.weight_bits
    )
    total_crossbar_count = machine.core_count * machine.target.crossbars_per_core
    error_cause = (
        f"they need {required_crossbar_count:,} crossbars, "
        f"and {sum(free_crossbar_counts):,} of the machine's {total_crossbar_count:,} are free"
    )
    return create_weight_capacity_error(
        _find_sum_stage(layer.features).name,
        error_cause + ", but no uniform mapping fits" * (required_crossbar_count <= sum(free_crossbar_counts)),
    )


def _find_sum_stage(features: PIMStageFeatures) -> Stage:
    """Return the stage that contains the sum: that of `features`, or a producer that is inlined into it."""
    graph, worklist = features.graph, [features.stage_handle.stage_schedule]
    for stage_schedule in worklist:
        worklist += [
            producer
            for producer in graph.get_producers(stage_schedule)
            if producer.is_inlined and producer not in worklist
        ]
    return features.context.schedule[
        next(stage_schedule.name for stage_schedule in worklist if stage_schedule.stage.reduction)
    ]


def _apply_mapping(mapping: WeightMapping) -> None:
    layer = mapping.layer
    features, stage = layer.features, layer.features.stage_handle
    terms_per_result = (
        divide_ceil(mapping.row_count, mapping.column_count)
        + divide_ceil(features.term_count, layer.machine.target.rows)
        + mapping.partition_count
    )
    tile_search = TileSearch(
        features,
        layer.column_axis,
        mapping.core_count // mapping.partition_count,
        mapping.estimate_pixel_cost,
        terms_per_result,
    )
    tile_sizes = tile_search.select_tile_sizes(mapping.tile_sizes, layer.pixel_axes)
    partial_stage = _create_partial_sum_stage(mapping) if mapping.partition_count > 1 else None
    block_loops, column_loops = features.split_axes([*layer.batch_axes, layer.column_axis], tile_sizes)
    tile_loops, pixel_loops = features.split_axes(layer.pixel_axes, tile_sizes)
    if not block_loops and not tile_loops and partial_stage:
        tile_loops, column_loops[-1] = _fuse_and_split(stage, column_loops[-1:], mapping.column_count)
    reorder_and_vectorize_loops(stage, [*block_loops, *tile_loops], [*pixel_loops, *column_loops])
    group_loops, serial_block_loops = _distribute_loops(stage, block_loops, mapping.blocks_per_core_group)
    replica_loops, serial_tile_loops = _distribute_loops(
        stage, tile_loops, divide_ceil(features.count_tiles(tile_sizes) // mapping.block_count, mapping.replica_count)
    )
    if serial_block_loops and replica_loops:
        stage.reorder(*replica_loops, *serial_block_loops)
    parallel_loops = [fuse_loops(stage, [*group_loops, *replica_loops])] if group_loops or replica_loops else []
    if parallel_loops:
        stage.parallel(parallel_loops[0])
    if partial_stage:
        partial_stage.compute_at(stage, [*parallel_loops, *serial_block_loops, *serial_tile_loops][-1])


def _fuse_and_split(stage: Stage, loops: Sequence[str], split_factor: int) -> tuple[list[str], str]:
    outer_loop, inner_loop = stage.split(fuse_loops(stage, loops), split_factor)
    return [outer_loop.name], inner_loop.name


def _distribute_loops(stage: Stage, loops: Sequence[str], iterations_per_group: int) -> tuple[list[str], list[str]]:
    """Fuse and split `loops` into a loop over core groups and a serial loop of `iterations_per_group`.

    Each loop is returned in a list, which is empty if `loops` is empty.
    """
    if not loops:
        return [], []
    group_loop, serial_loop = _fuse_and_split(stage, loops, iterations_per_group)
    return group_loop, [serial_loop]


def _create_partial_sum_stage(mapping: WeightMapping) -> Stage:
    """Return a stage of partial sums that is distributed over cores, so that reading it uses `send` and `recv`."""
    features = mapping.layer.features
    sum_stage = _find_sum_stage(features)
    reduction = sum_stage.stage_schedule.stage.reduction
    assert reduction is not None
    axis_names = [var.name for var in sorted(reduction.axes, key=get_extent)]
    if mapping.has_fused_reduction_axes:
        sum_stage.reorder(*axis_names)
    partial_stage = factor_reduction(
        sum_stage, axis_names if mapping.has_fused_reduction_axes else axis_names[-1:], mapping.split_factor
    )
    column_grouping = features.context.extract_features(partial_stage.name).column_grouping
    assert column_grouping is not None
    reorder_and_vectorize_loops(
        partial_stage, [partial_stage.stage_schedule.stage.axes[-1].name], [column_grouping[0].name]
    )
    partial_stage.parallel(partial_stage.axes[0])
    partial_stage.buffer("local")
    return partial_stage
