"""Draw the order in which a stage's elements are stored."""

import colorsys
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from texpr.errors import ScheduleError
from texpr.ir.stage import SliceStage
from texpr.visualization.nest import StageInNest
from texpr.visualization.svg import (
    TEXT_COLOR,
    Panel,
    Picture,
    draw_caption,
    draw_grid,
    draw_label,
    draw_rectangle,
    stack_horizontally,
    stack_vertically,
    truncate_text,
)
from texpr.visualization.trace import ElementIndex, Trace, TracedStore

MAX_ELEMENTS = 1024
MAX_EXTENT = 64
_SQUARE_PIXELS = 26
_INITIAL_HUE, _HUE_STEP = 0.58, 0.382
"""Hues start at blue and advance by the golden angle, which keeps any number of them distinct."""
_ERROR_HINT = "the same schedule on smaller tensors"


@dataclass(frozen=True)
class Visit:
    """One store of an element: `thread` is the iteration of the parallel loop, and `step` is the time within it."""

    thread: int
    step: int


class OrderPicture(Picture):
    """A drawing of the store order. `visits` maps each element index to the times at which the element is stored."""

    def __init__(self, name: str, shape: Sequence[int], stores: Sequence[TracedStore]) -> None:
        self.visits = _compute_visits(stores)
        step_counts: dict[int, int] = defaultdict(int)
        for visit in (visit for visits in self.visits.values() for visit in visits):
            step_counts[visit.thread] = max(step_counts[visit.thread], visit.step + 1)
        planes = [
            self._draw_plane(name, shape, leading_indices, step_counts)
            for leading_indices in product(*map(range, shape[:-2]))
        ]
        summary = f"the order of {name}"
        notes = draw_caption(
            f"The step at which each element of {truncate_text(name, 40)} is finished.", *self._create_notes(stores)
        )
        super().__init__(stack_vertically([notes, stack_horizontally(planes)], gap=8), summary)

    def _create_notes(self, stores: Sequence[TracedStore]) -> list[str]:
        loop_kinds = {kind for store in stores for kind, _ in store.loops}
        notes = {
            "The lanes of a vector share a step.": "vectorized" in loop_kinds,
            "Each parallel iteration has a colour, and counts its own steps.": "parallel" in loop_kinds,
            "An element with a marked corner is computed more than once.": any(
                len(visits) > 1 for visits in self.visits.values()
            ),
        }
        return [note for note, is_applicable in notes.items() if is_applicable]

    def _draw_plane(
        self, name: str, shape: Sequence[int], leading_indices: ElementIndex, step_counts: Mapping[int, int]
    ) -> Panel:
        row_count, column_count = (1, 1, *shape)[-2:]
        squares, step_labels = [], []
        for element, (first_visit, *repeated_visits) in self.visits.items():
            if element[:-2] == leading_indices:
                y, x = (_SQUARE_PIXELS * (index or 0) for index in (0, 0, *element)[-2:])
                squares.append(
                    draw_rectangle(
                        x,
                        y,
                        _SQUARE_PIXELS,
                        _SQUARE_PIXELS,
                        _compute_color(first_visit, step_counts[first_visit.thread]),
                    )
                )
                squares += [f'<path d="M{x + _SQUARE_PIXELS} {y}v8l-8-8z" fill="{TEXT_COLOR}"/>'] * bool(
                    repeated_visits
                )
                step_labels.append(
                    draw_label(x + _SQUARE_PIXELS // 2, y + 17, str(first_visit.step), "middle", TEXT_COLOR)
                )
        markup = (
            f"{''.join(squares)}{draw_grid(row_count, column_count, _SQUARE_PIXELS)}<g"
            f' font-size="10">{"".join(step_labels)}</g>'
        )
        plane = Panel(column_count * _SQUARE_PIXELS, row_count * _SQUARE_PIXELS, markup)
        title = f"{truncate_text(name, 24)}[{', '.join(map(str, leading_indices))}]"
        return stack_vertically([draw_caption(title), plane]) if math.prod(shape[:-2]) > 1 else plane


def draw_order(nest: StageInNest, sizes: Mapping[str, int]) -> OrderPicture:
    stage, trace = nest.stage, Trace(nest, nest.resolve_sizes(sizes), _ERROR_HINT)
    tensor = next((output_buffer for output_buffer in stage.outputs if output_buffer in nest.tensors), stage.outputs[0])
    shape, message_prefix = trace.evaluate_shape(tensor), f"cannot draw the order of {stage.name}"
    if isinstance(stage, SliceStage):
        raise ScheduleError(
            f"{message_prefix}\n  The order of a sort or a scatter is data-dependent.\n  Legal instead: draw_footprint."
        )
    if math.prod(max(extent, 1) for extent in shape) > MAX_ELEMENTS or max(shape, default=0) > MAX_EXTENT:
        raise ScheduleError(
            f"{message_prefix}\n  Its shape is {shape}; the limit is {MAX_ELEMENTS:,} elements, {MAX_EXTENT}"
            f" per axis.\n"
            f"  Legal instead: {_ERROR_HINT}, or draw_footprint."
        )
    trace.run_block(nest.extract_stores())
    return OrderPicture(stage.name, shape, [store for store in trace.stores if store.tensor is tensor])


def _compute_visits(stores: Sequence[TracedStore]) -> dict[ElementIndex, list[Visit]]:
    """Return the visits of each element.

    As in a compiled kernel, only the outermost parallel loop and the innermost vectorized loop take effect.
    """
    steps_by_thread: dict[int, dict[ElementIndex, int]] = defaultdict(dict)
    visits = defaultdict(list)
    for store in stores:
        loop_kinds = [kind for kind, _ in store.loops]
        vector_depth = max(
            (loop_depth for loop_depth, kind in enumerate(loop_kinds) if kind == "vectorized"), default=len(loop_kinds)
        )
        thread_index = next((value or 0 for kind, value in store.loops[:vector_depth] if kind == "parallel"), 0)
        timestamp = tuple(value for loop_depth, (_, value) in enumerate(store.loops) if loop_depth != vector_depth)
        visits[store.element_index].append(
            Visit(thread_index, steps_by_thread[thread_index].setdefault(timestamp, len(steps_by_thread[thread_index])))
        )
    return dict(visits)


def _compute_color(visit: Visit, step_count: int) -> str:
    """Return a color whose hue identifies the thread and which darkens with the step but keeps dark text legible."""
    hue, lightness = (_INITIAL_HUE + _HUE_STEP * visit.thread) % 1, 0.94 - 0.3 * visit.step / max(step_count - 1, 1)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in colorsys.hls_to_rgb(hue, lightness, 0.75))
