"""The public `Schedule` class: a stage graph and the trace of primitive calls that produced it."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from texpr.errors import DefinitionError, ScheduleError
from texpr.lang.scalar import Scalar
from texpr.lang.tensor import Tensor, as_tensor, convert_to_sequence
from texpr.schedule.explain import Report, create_report
from texpr.schedule.initialization import create_initial_graph
from texpr.schedule.lower.assemble import assemble_stages, create_stage_lowering
from texpr.schedule.lower.bounds_inference import infer_bounds
from texpr.schedule.stage import PRIMITIVES, Axis, AxisLike, Stage, get_stage
from texpr.schedule.state.schedule_state import ScheduleState, ScheduleStep

if TYPE_CHECKING:
    from texpr.visualization.footprint import FootprintPicture
    from texpr.visualization.nest import StageInNest
    from texpr.visualization.order import OrderPicture

FORMAT_VERSION = 1

type Outputs = Tensor | Scalar | Sequence[Tensor | Scalar]


def normalize_outputs(outputs: object) -> tuple[list[Tensor], bool]:
    """Return `outputs` as a list of tensors, and whether it was a list or tuple."""
    is_sequence = isinstance(outputs, list | tuple)
    values = convert_to_sequence(outputs)
    if not values or not all(isinstance(value, Tensor | Scalar) for value in values):
        raise DefinitionError(f"outputs must be a tensor or a non-empty list of tensors, not {outputs!r:.200}")
    return [as_tensor(value) for value in values], is_sequence


class Schedule(ScheduleState):
    """A schedule for `outputs`, initially with serial loops for every stage. `s[tensor]` exposes the primitives."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs, self.returns_tuple = normalize_outputs(outputs)
        super().__init__(create_initial_graph([tensor.buffer for tensor in self.outputs]))

    @property
    def stages(self) -> list[Stage]:
        """All stages, in topological order."""
        return [Stage(self, stage_schedule.name) for stage_schedule in self.graph.get_ordered_stages()]

    def __getitem__(self, key: Stage | Tensor | str) -> Stage:
        return get_stage(self, key)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    def __repr__(self) -> str:
        return f"Schedule({', '.join(tensor.name for tensor in self.outputs)}; {len(self.steps)} steps)"

    def copy(self) -> Schedule:
        """Return an independent copy of this schedule, with the same steps."""
        schedule_copy = copy.copy(self)
        schedule_copy.steps = list(self.steps)
        return schedule_copy

    def script(self) -> str:
        """Return Python source that rebuilds this schedule when `s` is bound to a new schedule of the same outputs."""
        return "".join(f"{step}\n" for step in self.steps)

    def to_json(self) -> str:
        """Serialize the steps as JSON for `from_json`."""
        step_records = [asdict(step) for step in self.steps]
        return json.dumps({"format": "texpr.schedule", "version": FORMAT_VERSION, "steps": step_records}, indent=1)

    @staticmethod
    def from_json(outputs: Outputs, text: str | bytes) -> Schedule:
        """Return a schedule of `outputs` with the steps in `text` replayed. Each step is validated again."""
        schedule = Schedule(outputs)
        for step_number, step in enumerate(_parse_steps(text), 1):
            try:
                getattr(schedule[step.stage], step.primitive)(*step.args, **step.options)
            except (ScheduleError, TypeError) as error:
                raise ScheduleError(f"step {step_number} of the stored schedule, {step}, failed: {error}") from None
        return schedule

    def explain(self) -> Report:
        """Return each stage's footprint, buffer size, recomputation ratio and operation count."""
        return create_report(self.graph)

    def draw_order(self, stage: Stage | Tensor | str, /, **sizes: int) -> OrderPicture:
        """Return a picture of the order in which the elements of `stage` are computed. `stage` must be small."""
        from texpr.visualization.order import draw_order

        return draw_order(_create_stage_in_nest(self[stage]), sizes)

    def draw_footprint(
        self,
        stage: Stage | Tensor | str,
        axis: AxisLike,
        /,
        at: Mapping[str, int] | Mapping[Axis, int] | None = None,
        **sizes: int,
    ) -> FootprintPicture:
        """Return a picture of the elements that one iteration of `axis` computes and reads.

        `at` selects the iteration, as in {"y": 3}.
        """
        from texpr.visualization.footprint import draw_footprint

        selected_stage = self[stage]
        nest, inner_loop_count = (
            _create_stage_in_nest(selected_stage),
            len(selected_stage.stage_schedule.loops)
            - 1
            - selected_stage.stage_schedule.get_loop_depth(selected_stage._resolve_axis_name(axis)),
        )
        return draw_footprint(nest, len(nest.enclosing_loops) - inner_loop_count, at, sizes)


def _create_stage_in_nest(stage: Stage) -> StageInNest:
    """Lower the schedule of `stage` and describe the result with IR types only, as visualization requires."""
    from texpr.visualization.nest import StageInNest

    graph = stage.schedule.graph
    nests = {nest.stage_schedule.name: nest for nest in infer_bounds(graph)}
    if (stage_nest := nests.get(stage.name)) is None:
        raise ScheduleError(f"cannot draw {stage.name}\n  It is inlined or never read, so it has no loops.")
    buffer_names = {buffer: name for name, buffer in graph.sources.items()}
    buffer_names |= {out: graph.get_buffer_name(out) for nest in nests.values() for out in nest.outputs}
    body = assemble_stages([create_stage_lowering(nest) for nest in nests.values()], None)
    window_index_buffers = {
        nest.sliding_window.first_uncomputed_index for nest in nests.values() if nest.sliding_window
    }
    return StageInNest(
        stage_nest.stage_schedule.stage,
        body,
        buffer_names,
        stage_nest.path,
        stage_nest.point,
        stage_nest.guards,
        window_index_buffers,
    )


def _parse_steps(text: str | bytes) -> list[ScheduleStep]:
    try:
        document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if document["format"] != "texpr.schedule":
            raise ValueError(f"format must be 'texpr.schedule', got {document['format']!r}")
        if document["version"] != FORMAT_VERSION:
            raise ValueError(f"unsupported format version {document['version']!r}; expected {FORMAT_VERSION}")
        parsed_steps = [
            ScheduleStep(
                step_record["stage"], step_record["primitive"], list(step_record["args"]), dict(step_record["options"])
            )
            for step_record in document["steps"]
        ]
        for step in parsed_steps:
            if step.primitive not in PRIMITIVES or not isinstance(step.stage, str):
                raise ValueError(f"{step.stage!r} has no primitive {step.primitive!r}")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"the document has no field {error}" if isinstance(error, KeyError) else error
        raise ScheduleError(f"cannot read the text as a schedule from to_json: {reason}") from None
    return parsed_steps
