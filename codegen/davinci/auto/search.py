"""Select among candidate schedules by compiling each one and estimating its cycles."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from texpr.codegen.davinci.auto.machine import DaVinciContext
from texpr.codegen.davinci.compile import estimate_graph_cycles
from texpr.errors import ScheduleError
from texpr.schedule.primitives.placement import get_storage_axes
from texpr.schedule.schedule import Schedule
from texpr.schedule.state.stage_graph import StageGraph

type Candidate = Callable[[Schedule], None]


class CandidateSearch:
    def __init__(self, context: DaVinciContext) -> None:
        self.context, self.machine, self.core_count = context, context.machine, context.machine.core_count

    def apply_best_candidate(
        self,
        stage_names: Sequence[str],
        candidate_groups: Iterable[Mapping[str, Candidate]],
        allow_fallback_budgets: bool = False,
    ) -> bool:
        """Apply the fastest candidate and return True, or return False if no candidate compiles.

        Each of `candidate_groups` is ordered by decreasing tile size. `stage_names` starts with the root.
        """
        candidates: dict[str, Candidate] = {}
        estimates: dict[str, tuple[float, bool]] = {}
        for candidate_group in candidate_groups:
            candidates.update(candidate_group)
            best_cycles, steps_without_improvement = math.inf, 0
            for label, candidate in candidate_group.items():
                cycles, is_memory_limited = estimates[label] = estimates.get(label) or self._estimate_cycles(
                    stage_names, candidate, allow_fallback_budgets
                )
                best_cycles, steps_without_improvement = (
                    min(best_cycles, cycles),
                    steps_without_improvement + 1 if cycles > best_cycles and not is_memory_limited else 0,
                )
                if steps_without_improvement == self.machine.costs.max_steps_without_improvement:
                    break
        best_label = min(estimates, key=estimates.__getitem__, default=None)
        if best_label is None or estimates[best_label][0] == math.inf:
            return False
        candidates[self.context.choose_option(f"{stage_names[0]}.tiles", list(candidates), best_label)](
            self.context.schedule
        )
        return True

    def _estimate_cycles(
        self, stage_names: Sequence[str], candidate: Candidate, allow_fallback_budgets: bool
    ) -> tuple[float, bool]:
        trial_schedule, existing_names = self.context.schedule.copy(), self.context.graph.stage_schedules.keys()
        try:
            candidate(trial_schedule)
            trial_names = [*stage_names, *(trial_schedule.graph.stage_schedules.keys() - existing_names)]
            return estimate_graph_cycles(
                _extract_subgraph(trial_schedule.graph, trial_names), self.core_count, allow_fallback_budgets
            )
        except ScheduleError:
            return math.inf, True


def _extract_subgraph(graph: StageGraph, stage_names: Sequence[str]) -> StageGraph:
    """Return the subgraph of `stage_names`, with `stage_names[0]` as output. Other stored stages become inputs."""
    subgraph = graph.copy()
    root = graph[stage_names[0]]
    if root.layout:
        # An output is stored row-major, so express the layout by permuting its axes.
        axes = tuple(root.root_axes[name] for name in get_storage_axes(root))
        outputs = subgraph.create_output_buffers(root.name, axes, root.stage.outputs)
        root = subgraph.set_stage(replace(root, stage=replace(root.stage, axes=axes, outputs=outputs), layout=()))
    subgraph.outputs = root.stage.outputs
    for buffer, writer in graph.writers.items():
        if writer not in stage_names and not graph.stage_schedules[writer].is_inlined:
            subgraph.sources[subgraph.create_unique_name(buffer.name)] = buffer
            del subgraph.writers[buffer]
    subgraph.readers = {
        buffer: tuple(
            reader_name
            for reader_name in readers
            if reader_name in stage_names or graph.stage_schedules[reader_name].is_inlined
        )
        for buffer, readers in graph.readers.items()
    }
    return subgraph
