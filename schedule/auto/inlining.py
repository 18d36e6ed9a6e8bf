"""Inline each pointwise stage that is cheaper to recompute than to store and load."""

import math
from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass, field

from texpr.ir.expr import Load, collect_loads, iterate_postorder
from texpr.ir.reduction import Reduce
from texpr.ir.stage import SliceStage, Stage
from texpr.schedule.auto.context import VectorContext
from texpr.schedule.auto.features import estimate_extent, estimate_operation_count, is_identity_access
from texpr.schedule.machine import CostParameters
from texpr.schedule.state.stage_schedule import StageSchedule


@dataclass
class _InliningCost:
    """How often, and in which reductions, a stage's expression would be evaluated if it were inlined."""

    evaluation_counts: dict[Hashable, int] = field(default_factory=dict)  # the evaluation count per inlined copy
    inlining_depth: int = 0
    reduction_lengths: frozenset[int] = frozenset()  # the term counts of the enclosing reductions

    @staticmethod
    def create_from_stored_stage(stage: Stage, costs: CostParameters) -> _InliningCost:
        reductions = (node.reducer for node in iterate_postorder(stage.body) if isinstance(node, Reduce))
        term_count = max((math.prod(map(estimate_extent, reducer.axes)) for reducer in reductions), default=1)
        pass_count = costs.sort_scatter_pass_count if isinstance(stage, SliceStage) else 1
        return _InliningCost(
            {stage: _count_elements(stage) * term_count * pass_count}, 0, frozenset({term_count} - {1})
        )

    def add_reader(self, reader: _InliningCost, load: Load | None) -> None:
        """Add the evaluations that `reader` causes through `load`.

        `load` is None for an identity access. All such accesses share one copy of the expression.
        """
        self.evaluation_counts |= {
            key if load is None else (key, load): evaluation_count
            for key, evaluation_count in reader.evaluation_counts.items()
        }
        self.inlining_depth = max(self.inlining_depth, reader.inlining_depth + 1)
        self.reduction_lengths |= reader.reduction_lengths


def inline_cheap_stages(context: VectorContext, stored_names: Set[str] = frozenset()) -> None:
    graph = context.graph
    stage_costs: defaultdict[str, _InliningCost] = defaultdict(_InliningCost)
    for stage_schedule in reversed(graph.get_ordered_stages()):
        stage, name, cost = stage_schedule.stage, stage_schedule.name, stage_costs[stage_schedule.name]
        is_within_inlining_limits = (
            len(cost.evaluation_counts) <= context.costs.max_inlined_copies
            and cost.inlining_depth < context.costs.max_inlining_depth
        )
        if (
            stage.is_pure_definition
            and is_within_inlining_limits
            and not stage_schedule.is_inlined
            and not graph.is_output(stage_schedule)
        ):
            is_profitable = (
                _is_recomputation_cheap(stage, cost, context.costs)
                and name not in stored_names
                and not _combines_row_reductions(context, stage_schedule)
            )
            if context.choose_flag(name, "inline", is_profitable):
                context.schedule[name].compute_inline()
        propagated_cost = (
            cost if context.graph[name].is_inlined else _InliningCost.create_from_stored_stage(stage, context.costs)
        )
        for load in collect_loads(stage.body):
            if (writer := graph.writers.get(load.buffer, name)) != name:
                stage_costs[writer].add_reader(propagated_cost, None if is_identity_access(load, stage) else load)


def _count_elements(stage: Stage) -> int:
    return max(math.prod(map(estimate_extent, stage.axes)), 1)


def _is_recomputation_cheap(stage: Stage, cost: _InliningCost, costs: CostParameters) -> bool:
    is_transposed = any(
        estimate_extent(var) <= costs.max_short_row_length and estimate_extent(var) in cost.reduction_lengths
        for var in stage.axes[-1:]
    )
    extra_load_cost: float = (len(collect_loads(stage.body)) - 1) * (costs.transposed_load_cost if is_transposed else 1)
    indices = [index for load in collect_loads(stage.body) for index in load.args]
    has_clamp = any(node.op in ("min", "max", "abs") for node in iterate_postorder(indices))
    extra_load_cost += costs.clamped_load_cost * has_clamp
    evaluations_per_element = sum(cost.evaluation_counts.values()) / _count_elements(stage)
    return (evaluations_per_element - 1) * (
        estimate_operation_count(stage.body, costs) + extra_load_cost
    ) <= costs.store_and_load_cost + 1


def _combines_row_reductions(context: VectorContext, stage_schedule: StageSchedule) -> bool:
    """Return whether the stage combines several long row reductions and is itself reduced to a few elements.

    An example is a per-row loss that is summed. Storing the stage lets the row reductions share its tiles.
    """
    graph, element_count = context.graph, _count_elements(stage_schedule.stage)
    consumers = [consumer.stage for consumer in graph.get_consumers(stage_schedule)]
    if not all(consumer.reduction and _count_elements(consumer) < context.machine.core_count for consumer in consumers):
        return False
    ancestors = [stage_schedule]
    for ancestor in ancestors:
        should_expand = not ancestor.stage.reduction and len(ancestors) < context.costs.max_inlined_copies
        ancestors += (
            [producer for producer in graph.get_producers(ancestor) if producer not in ancestors]
            if should_expand
            else []
        )
    iteration_counts = (
        math.prod(map(estimate_extent, ancestor.stage.loop_axes)) for ancestor in ancestors if ancestor.stage.reduction
    )
    return (
        sum(
            iteration_count >= context.costs.min_long_row_length * element_count for iteration_count in iteration_counts
        )
        > 1
    )
