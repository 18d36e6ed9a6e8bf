"""The automatic scheduler for DaVinci. It selects the fastest candidate tiling that fits in memory."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace

from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.davinci.auto.cube import schedule_product
from texpr.codegen.davinci.auto.machine import DaVinciContext, DaVinciMachine
from texpr.codegen.davinci.auto.search import CandidateSearch
from texpr.codegen.davinci.auto.sort_scatter import schedule_slice_stage
from texpr.codegen.davinci.auto.tiles import schedule_tiles
from texpr.codegen.davinci.compile import check_stages
from texpr.codegen.davinci.target import DaVinci
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import Var
from texpr.schedule.auto.features import StageFeatures
from texpr.schedule.auto.fusion import DataflowGraph, FusionGroup
from texpr.schedule.auto.inlining import inline_cheap_stages
from texpr.schedule.auto.reduction_splitting import split_reduction
from texpr.schedule.auto.register_tiles import find_reuse_axes
from texpr.schedule.choices import ChoiceFunction, choose_default
from texpr.schedule.schedule import Outputs, Schedule


def create_schedule(outputs: Outputs, target: DaVinci, choose: ChoiceFunction = choose_default) -> Schedule:
    schedule = Schedule(outputs)
    check_stages(schedule.graph)
    context = DaVinciContext(schedule, DaVinciMachine(core_count=target.cores), choose)
    inline_cheap_stages(context)
    reduction_names = [
        stage_schedule.name
        for stage_schedule in context.graph.get_ordered_stages()
        if stage_schedule.stage.reduction and stage_schedule.stage.reduction.is_reorderable
    ]
    _schedule_groups(
        context,
        {block_stage_name for name in reduction_names for block_stage_name in _block_long_reduction(context, name)},
    )
    return schedule


def _block_long_reduction(context: DaVinciContext, name: str) -> Iterator[str]:
    """Split the reduction `name` into blocks if its term count is large, and yield the block stage names.

    Blocking bounds the error of a float32 sum and uses more cores if there are fewer rows than cores.
    """
    costs, features = context.costs, context.extract_features(name)
    if not features.reduction_axes or (
        find_reuse_axes(context, features) and any(load.dtype.bits <= 16 for load in features.loads)
    ):
        return
    is_reduction_dense = any(access.get_stride(features.reduction_axes[-1]) == 1 for access in features.accesses)
    row_count = (
        features.element_count
        if is_reduction_dense
        else divide_ceil(features.element_count, costs.min_columns_per_core)
    )
    task_count = min(
        context.machine.core_count // max(row_count, 1),
        features.iteration_count // costs.min_terms_per_core // max(row_count, 1),
    )
    block_size = 1 << (features.term_count // max(task_count, 1) - 1).bit_length()
    block_size = min(block_size, costs.max_sum_terms) if features.is_float32_sum else block_size
    if 2 * block_size <= features.term_count or (features.is_float32_sum and block_size < features.term_count):
        block_stage = split_reduction(context, features, block_size)
        if not is_reduction_dense:
            # Store the block axis outermost, so that partial results have the same row layout as the terms.
            block_stage.reorder_storage(-1, *range(len(features.stage.axes)))
        yield block_stage.name
        if features.term_count // block_size > costs.max_sum_terms:
            yield from _block_long_reduction(context, name)


def _schedule_groups(context: DaVinciContext, unfused_names: Set[str]) -> None:
    features_by_name = {
        stage_schedule.name: context.extract_features(stage_schedule.name)
        for stage_schedule in context.graph.get_ordered_stages()
        if not stage_schedule.is_inlined
    }

    def choose_supported_option[T](name: str, options: Sequence[T], default: T) -> T:
        """Disable elementwise fusion, and allow tile fusion only if all reads from UB would be block-aligned."""
        stage_name, _, choice_name = name.rpartition(".")
        is_supported = (
            choice_name == "fuse"
            and stage_name not in unfused_names
            and _has_block_aligned_reads(features_by_name[stage_name], dataflow, context.machine.block_lanes)
        )
        return context.choose_option(name, options, default) if is_supported else options[0]

    dataflow = DataflowGraph(replace(context, choose_option=choose_supported_option), list(features_by_name.values()))
    search = CandidateSearch(context)
    for features in reversed(features_by_name.values()):
        if features in dataflow.assigned_stages or not (features.is_output or dataflow.get_uses(features)):
            continue
        dataflow.assigned_stages.add(features)
        if features.untileable_axes:
            schedule_slice_stage(search, features)
        elif not schedule_product(search, dataflow, features):
            group = dataflow.build_group(features)
            if not group.members or not schedule_tiles(search, group):
                dataflow.assigned_stages.difference_update(group.members)
                schedule_tiles(search, FusionGroup.create_from_root(features))


def _has_block_aligned_reads(producer: StageFeatures, dataflow: DataflowGraph, block_lanes: int) -> bool:
    """Return whether all reads of `producer` are valid vector operands: unit-stride and block-aligned."""
    if producer.untileable_axes or not producer.spatial_axes:
        return not producer.untileable_axes
    last_dim = producer.stage.axes.index(producer.spatial_axes[-1])
    forms = (get_affine_form(load.args[last_dim]) for _, load in dataflow.get_uses(producer))
    return all(
        form.offset == 0
        and all(isinstance(atom, Var) for atom in form.terms)
        and _has_aligned_strides(form.terms.values(), block_lanes)
        for form in forms
    )


def _has_aligned_strides(coefficients: Iterable[int], block_lanes: int) -> bool:
    strides = sorted(coefficients)
    return not strides or (strides[0] == 1 and all(stride % block_lanes == 0 for stride in strides[1:]))
