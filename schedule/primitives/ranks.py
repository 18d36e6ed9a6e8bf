"""The `select_ranks` primitive: make a sort compute only the few ranks that its consumers read."""

from dataclasses import replace

from texpr.analysis.intervals import compute_interval
from texpr.errors import ScheduleError
from texpr.ir.expr import Load, Node, collect_loads, copy_axis, get_loop_variables
from texpr.ir.simplify import map_loads, simplify_node
from texpr.ir.stage import Sort
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule

MAX_RANKS = 32


def _get_rank_range(index: Node) -> tuple[Node, int] | None:
    """Return the first rank and the rank count that `index` covers, or None if the count is not a constant."""
    first_rank, last_rank = compute_interval(index, get_loop_variables(index))
    rank_count = simplify_node(last_rank - first_rank + 1)
    return (first_rank, rank_count.integer_value) if rank_count.is_const and rank_count.lo > 0 else None


def find_read_ranks(graph: StageGraph, stage_schedule: StageSchedule) -> list[tuple[Node, int]] | None:
    """Return the ranges of ranks that the consumers of a sort read, or None if they may exceed `MAX_RANKS` ranks."""
    sort = stage_schedule.stage
    if not isinstance(sort, Sort) or sort.ranks or graph.is_output(stage_schedule):
        return None
    loads = collect_loads(node for consumer in graph.get_consumers(stage_schedule) for node in consumer.stage.body)
    read_ranges = dict.fromkeys(_get_rank_range(load.args[sort.dim]) for load in loads if load.buffer in sort.outputs)
    rank_ranges = [rank_range for rank_range in read_ranges if rank_range is not None]
    rank_ranges.sort(key=lambda rank_range: rank_range[0].hi)
    is_bounded = len(rank_ranges) == len(read_ranges) and 0 < sum(count for _, count in rank_ranges) <= MAX_RANKS
    return rank_ranges if is_bounded else None


def select_ranks(graph: StageGraph, stage_schedule: StageSchedule) -> StageSchedule:
    sort, rank_ranges = stage_schedule.stage, find_read_ranks(graph, stage_schedule)
    if rank_ranges is None or stage_schedule.has_sort_intrinsic or stage_schedule.layout:
        raise ScheduleError(
            f"cannot select the ranks of {stage_schedule.name}\n"
            f"  It must be a sort that is not an output, has no storage layout, is not a target's instruction,"
            f" and is read at no more than {MAX_RANKS} ranks that depend only on sizes."
        )
    assert isinstance(sort, Sort)
    ranks: list[Node] = []
    first_positions = {}
    for first_rank, rank_count in rank_ranges:
        first_positions[first_rank, rank_count] = len(ranks)
        # A guarded read may be out of range.
        ranks += [simplify_node((first_rank + i).min(sort.slice_axis.extent - 1).max(0)) for i in range(rank_count)]
    axes = (*sort.axes[: sort.dim], copy_axis(sort.axes[sort.dim], extent=len(ranks)), *sort.axes[sort.dim + 1 :])
    replacements = dict(zip(sort.outputs, graph.create_output_buffers(sort.name, axes, sort.outputs)))

    def redirect_load(load: Load) -> Node:
        if load.buffer not in replacements:
            return load
        index = list(load.args)
        rank_range = _get_rank_range(index[sort.dim])
        assert rank_range is not None
        index[sort.dim] += first_positions[rank_range] - rank_range[0]
        return replacements[load.buffer][index]

    for consumer in graph.get_consumers(stage_schedule):
        graph.redefine_stage(consumer, map_loads(consumer.stage.body, redirect_load))
    return replace(
        stage_schedule, stage=replace(sort, axes=axes, outputs=tuple(replacements.values()), ranks=tuple(ranks))
    )
