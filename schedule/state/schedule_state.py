"""The mutable state of a schedule: its stage graph, and the trace of primitive calls that produced the graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import quote_name


@dataclass(frozen=True)
class ScheduleStep:
    """One call of a primitive, with every stage and axis given by name."""

    stage: str
    primitive: str
    args: Sequence[object]
    options: dict[str, object]

    def __str__(self) -> str:
        def format_value(value: object) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(format_value, value))}]"
            return quote_name(value) if isinstance(value, str) else repr(value)

        arguments = [
            *map(format_value, self.args),
            *(f"{name}={format_value(value)}" for name, value in self.options.items()),
        ]
        return f"s[{quote_name(self.stage)}].{self.primitive}({', '.join(arguments)})"


class ScheduleState:
    """The part of a `Schedule` that its stages read and update."""

    def __init__(self, graph: StageGraph) -> None:
        self.graph = graph
        self.steps: list[ScheduleStep] = []

    @contextmanager
    def record_step(self, stage: str, primitive: str, *args: object, **options: object) -> Iterator[StageGraph]:
        """Yield a copy of the graph. If the block raises no exception, commit the copy and record the step."""
        graph = self.graph.copy()
        yield graph
        self.graph = graph
        self.steps.append(ScheduleStep(stage, primitive, args, options))
