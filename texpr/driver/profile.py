"""Profiles a host kernel, using instrumented copies that read a timer before and after each stage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from texpr.codegen.host.emit import TimerStatement
from texpr.ir.expr import Node
from texpr.ir.statements import Block, For, Program, Stmt, rewrite_statements
from texpr.schedule.lower import lower_graph
from texpr.schedule.lower.nest import Nest
from texpr.schedule.state.stage_graph import StageGraph

_MIN_TIMED_ITERATIONS = 1024
"""A stage with fewer iterations per execution is timed with its parent stage, since the timer overhead would dominate.
"""


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of one call in `seconds`, and of each stage in `stages`. Interleaved stages share one entry."""

    seconds: float
    stages: dict[str, float]

    def __repr__(self) -> str:
        name_width = max(map(len, [*self.stages, "total"]))
        rows = [*self.stages.items(), ("total", self.seconds)]
        return "\n".join(
            f"{name:<{name_width}}  {elapsed_seconds * 1e6:12.1f} µs  {elapsed_seconds / self.seconds:5.0%}"
            for name, elapsed_seconds in rows
        )


class StageProfiler:
    """Inserts one timer for each group of stages that can be timed separately."""

    def __init__(self, graph: StageGraph) -> None:
        self.timed_groups: list[Sequence[Nest]] = []
        self.untimed_nests: list[Nest] = []
        self.program = lower_graph(graph, self._insert_timers)

    def _insert_timers(self, group: Sequence[Nest], body: Block) -> Block:
        iteration_count = max(math.prod(extent.hi for extent in _list_extents(nest)) for nest in group)
        if group[0].outer_variables and (group[0].outer_lane_variables or iteration_count < _MIN_TIMED_ITERATIONS):
            self.untimed_nests += group
            return body
        self.timed_groups.append(group)
        return (
            TimerStatement(len(self.timed_groups) - 1, is_start=True),
            *body,
            TimerStatement(len(self.timed_groups) - 1, is_start=False),
        )

    def _find_parent_group(self, nest: Nest) -> int | None:
        enclosing_groups = [
            group_index
            for group_index, group in enumerate(self.timed_groups)
            if any(var in nest.outer_variables for member_nest in group for var in member_nest.variables)
        ]
        return max(enclosing_groups, key=lambda index: len(self.timed_groups[index][0].outer_variables), default=None)

    def create_programs(self) -> list[Program]:
        """Return a parallel program that times only the outermost stages, and a serial program that times all stages.

        In a parallel loop, every thread would add its own time to the timer of an inner stage.
        """

        def rewrite_statement(is_parallel: bool, stmt: Stmt) -> Block:
            if isinstance(stmt, TimerStatement):
                is_inner = bool(self.timed_groups[stmt.timer_index][0].outer_variables)
                return () if is_parallel and is_inner else (replace(stmt, timer_count=len(self.timed_groups)),)
            is_serial = isinstance(stmt, For) and stmt.kind == "parallel" and not is_parallel
            return (replace(stmt, kind="serial") if isinstance(stmt, For) and is_serial else stmt,)

        body = self.program.body
        return [
            replace(self.program, body=rewrite_statements(body, partial(rewrite_statement, is_parallel)))
            for is_parallel in (True, False)
        ]

    def create_profile(
        self, call_seconds: float, parallel_times: Sequence[int], serial_times: Sequence[int]
    ) -> Profile:
        parent_indices = [self._find_parent_group(group[0]) for group in self.timed_groups]
        weights = {}
        for group_index, group in enumerate(self.timed_groups):
            root_index = group_index
            while (parent_index := parent_indices[root_index]) is not None:
                root_index = parent_index
            exclusive_time = serial_times[group_index] - sum(
                serial_times[child_index]
                for child_index, parent_index in enumerate(parent_indices)
                if parent_index == group_index
            )
            names = [
                nest.stage_schedule.name
                for nest in (
                    *(
                        untimed_nest
                        for untimed_nest in self.untimed_nests
                        if self._find_parent_group(untimed_nest) == group_index
                    ),
                    *group,
                )
            ]
            weights[" + ".join(names)] = (
                max(exclusive_time, 0) * parallel_times[root_index] / max(serial_times[root_index], 1)
            )
        total_weight = sum(weights.values()) or 1
        return Profile(call_seconds, {name: call_seconds * weight / total_weight for name, weight in weights.items()})


def _list_extents(nest: Nest) -> list[Node]:
    slice_axis = getattr(nest.stage_schedule.stage, "slice_axis", None)
    return [var.extent for var in (*nest.variables, *([] if slice_axis is None else [slice_axis]))]
