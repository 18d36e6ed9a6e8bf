"""The stage graph: the schedule of each stage, and the producer-consumer edges."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

from texpr.errors import ScheduleError
from texpr.ir.expr import Buffer, Node, Var
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import Precondition, Stage
from texpr.ir.traversal import compute_topological_order
from texpr.schedule.state.stage_schedule import StageSchedule, create_unique_name


class StageGraph:
    def __init__(self) -> None:
        self.stage_schedules: dict[str, StageSchedule] = {}
        self.outputs: tuple[Buffer, ...] = ()
        self.preconditions: tuple[Precondition, ...] = ()
        self.sources: dict[str, Buffer] = {}  # the placeholders and constants, keyed by name
        self.writers: dict[Buffer, str] = {}
        self.readers: dict[Buffer, tuple[str, ...]] = {}
        self._suffixes: dict[str, int] = {}

    def copy(self) -> StageGraph:
        graph_copy = StageGraph()
        vars(graph_copy).update({field: copy.copy(value) for field, value in vars(self).items()})
        return graph_copy

    def __contains__(self, name: object) -> bool:
        return name in self.stage_schedules or name in self.sources

    def __getitem__(self, name: str) -> StageSchedule:
        if name not in self.stage_schedules:
            description = "an input, which has no loops" if name in self.sources else "not a stage of this schedule"
            names = [stage_schedule.name for stage_schedule in self.get_ordered_stages()]
            raise ScheduleError(
                f"{name} is {description}\n  The stages are: {', '.join(names[:40])}{', ...' * (len(names) > 40)}."
            )
        return self.stage_schedules[name]

    def create_unique_name(self, base_name: str) -> str:
        """Return a unique name derived from `base_name`. A name is never returned twice, even if it is still unused."""
        suffix = self._suffixes.get(base_name, 0)
        self._suffixes[base_name] = suffix + 1
        return create_unique_name(base_name, self, suffix)

    def set_stage(self, stage_schedule: StageSchedule) -> StageSchedule:
        """Add `stage_schedule`, replacing any existing stage schedule with the same name."""
        previous_schedule, name = self.stage_schedules.get(stage_schedule.name), stage_schedule.name
        self.stage_schedules[name] = stage_schedule
        if previous_schedule is None or previous_schedule.stage is not stage_schedule.stage:
            for buffer in previous_schedule.stage.inputs if previous_schedule else ():
                self.readers[buffer] = tuple(reader for reader in self.readers[buffer] if reader != name)
            for buffer in stage_schedule.stage.inputs:
                self.readers[buffer] = (*self.readers.get(buffer, ()), name)
            self.writers.update(dict.fromkeys(stage_schedule.stage.outputs, name))
        return stage_schedule

    def create_output_buffers(
        self, name: str, axes: Sequence[Var], prototypes: Sequence[Node | Buffer]
    ) -> tuple[Buffer, ...]:
        shape = tuple(simplify_node(var.extent) for var in axes)
        names = [name] if len(prototypes) == 1 else [f"{name}.v{i}" for i in range(len(prototypes))]
        return tuple(Buffer(buffer_name, shape, prototype.dtype) for buffer_name, prototype in zip(names, prototypes))

    def define_stage(self, base_name: str, axes: Sequence[Var], body: Sequence[Node]) -> StageSchedule:
        """Add a stage that computes `body` over `axes`, with the default schedule."""
        name = self.create_unique_name(base_name)
        outputs = self.create_output_buffers(name, axes, body)
        stage = Stage(name=name, outputs=outputs, axes=tuple(axes), body=tuple(map(simplify_node, body)))
        return self.set_stage(StageSchedule.create_default_schedule(stage))

    def redefine_stage(self, stage_schedule: StageSchedule, body: Sequence[Node]) -> StageSchedule:
        """Replace the body of `stage_schedule`. Its loops are preserved, but new reduction axes get default loops."""
        stage = replace(stage_schedule.stage, body=tuple(map(simplify_node, body)))
        if stage.loop_axes == stage_schedule.stage.loop_axes:
            return self.set_stage(replace(stage_schedule, stage=stage))
        loops, relations = stage_schedule.filter_loops(is_reduction=False)
        loops += StageSchedule.create_default_schedule(stage).filter_loops(is_reduction=True)[0]
        return self.set_stage(replace(stage_schedule, stage=stage, loops=loops, relations=relations))

    def get_writer(self, buffer: Buffer) -> StageSchedule | None:
        """Return the stage that writes `buffer`, or None for a placeholder or a constant."""
        return self.stage_schedules[self.writers[buffer]] if buffer in self.writers else None

    def get_buffer_name(self, buffer: Buffer) -> str:
        """Return the name of `buffer` in scripts and visualizations."""
        if (stage_schedule := self.get_writer(buffer)) is None:
            return next(name for name, source_buffer in self.sources.items() if source_buffer is buffer)
        outputs = stage_schedule.stage.outputs
        return stage_schedule.name + f".v{outputs.index(buffer)}" * (len(outputs) > 1)

    def get_producers(self, stage_schedule: StageSchedule) -> list[StageSchedule]:
        names = dict.fromkeys(self.writers[buffer] for buffer in stage_schedule.stage.inputs if buffer in self.writers)
        return [self.stage_schedules[name] for name in names]

    def get_consumers(self, stage_schedule: StageSchedule) -> list[StageSchedule]:
        names = dict.fromkeys(name for out in stage_schedule.stage.outputs for name in self.readers.get(out, ()))
        return [self.stage_schedules[name] for name in names]

    def iterate_transitive_consumers(self, stage_schedule: StageSchedule) -> Iterator[StageSchedule]:
        """Yield the transitive consumers of `stage_schedule` in breadth-first order."""
        queue, visited_names = [stage_schedule], {stage_schedule.name}
        for producer in queue:
            for consumer in self.get_consumers(producer):
                if consumer.name not in visited_names:
                    visited_names.add(consumer.name)
                    queue.append(consumer)
                    yield consumer

    def is_output(self, stage_schedule: StageSchedule) -> bool:
        return any(buffer in self.outputs for buffer in stage_schedule.stage.outputs)

    def get_ordered_stages(self) -> list[StageSchedule]:
        """Return all stages that the outputs depend on, in topological order."""
        return compute_topological_order(
            (self.stage_schedules[self.writers[out]] for out in self.outputs), self.get_producers
        )
