"""Draw the elements that one iteration of a loop computes and reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from numbers import Integral

from texpr.errors import ScheduleError
from texpr.ir.expr import Buffer, Var
from texpr.visualization.element_grid import draw_elements, draw_legend
from texpr.visualization.nest import StageInNest
from texpr.visualization.svg import Picture, draw_caption, stack_horizontally, stack_vertically, truncate_text
from texpr.visualization.trace import ElementIndex, Trace

MAX_TENSORS = 16


class FootprintPicture(Picture):
    """A footprint. `computed` and `read` map tensor names to element indices; a data-dependent index is None."""

    def __init__(self, nest: StageInNest, trace: Trace, iteration: Mapping[str, int]) -> None:
        stored_elements: dict[Buffer, set[ElementIndex]] = defaultdict(set)
        for store in trace.stores:
            stored_elements[store.tensor].add(store.element_index)
        self.computed, self.read = (
            _group_elements_by_name(elements, nest, trace) for elements in (stored_elements, trace.loads)
        )
        accessed_tensors = {
            tensor: name for tensor, name in nest.tensors.items() if name in self.computed or name in self.read
        }
        panels = [
            draw_elements(
                name, trace.evaluate_shape(tensor), self.computed.get(name, set()), self.read.get(name, set())
            )
            for tensor, name in list(accessed_tensors.items())[-MAX_TENSORS:]
        ]
        iteration_text = ", ".join(f"{truncate_text(name, 24)} = {value}" for name, value in iteration.items())
        summary = f"{truncate_text(nest.stage.name, 40)} at {iteration_text}"
        notes = [f"One iteration of {summary}" + " accesses no elements." * (not accessed_tensors)]
        notes += [f"Only the last {MAX_TENSORS} of its {len(accessed_tensors)} tensors are drawn."] * (
            len(accessed_tensors) > MAX_TENSORS
        )
        super().__init__(
            stack_vertically([draw_caption(*notes), draw_legend(), stack_horizontally(panels)], gap=10),
            f"the footprint of {summary}",
        )


def draw_footprint(nest: StageInNest, loop_depth: int, at: object, sizes: Mapping[str, int]) -> FootprintPicture:
    """Draw one iteration of the outermost `loop_depth` loops around the stage. `at` gives their values by name."""
    trace = Trace(nest, nest.resolve_sizes(sizes), "an inner loop, or the same schedule on smaller tensors")
    loops = nest.enclosing_loops[:loop_depth]
    extents = dict(zip(_create_loop_names(loops), trace.evaluate_nodes([var.extent for var in loops])))
    iteration = _resolve_iteration(nest.stage.name, {name: extent or 0 for name, extent in extents.items()}, at)
    loop_values = list(iteration.values())
    trace.run_block(nest.extract_iteration(loop_values))
    if nest.stage.reduction and not any(store.tensor in nest.stage.outputs for store in trace.stores):
        trace.run_block(nest.create_accumulator_stores(loop_values))
    return FootprintPicture(nest, trace, iteration)


def _create_loop_names(loops: Sequence[Var]) -> list[str]:
    """Return unique names for `loops`, with duplicates numbered as `lower` prints them."""
    names: list[str] = []
    for var in loops:
        candidates = (var.name + f"_{suffix}" * bool(suffix) for suffix in range(len(loops)))
        names.append(next(name for name in candidates if name not in names))
    return names


def _resolve_iteration(stage_name: str, extents: Mapping[str, int], at: object) -> dict[str, int]:
    """Return the value of each loop. A loop absent from `at` takes its midpoint, to avoid boundary iterations."""
    iteration = {name: (extent - 1) // 2 for name, extent in extents.items()}
    if isinstance(at, Mapping):
        iteration.update({str(getattr(axis, "name", axis)): value for axis, value in at.items()})
    range_checks = (
        isinstance(value, Integral) and 0 <= int(value) < extents.get(name, 0) for name, value in iteration.items()
    )
    if not all(range_checks) or not (at is None or isinstance(at, Mapping)):
        loops_text = ", ".join(f"{name} in range({extent})" for name, extent in extents.items())
        raise ScheduleError(
            f"cannot draw the footprint of {stage_name} at {at!r:.200}\n"
            f"  `at` is not an iteration of the enclosing loops: {loops_text}.\n"
            "  Legal instead: a dict from loop names to values."
        )
    return {name: int(value) for name, value in iteration.items()}


def _group_elements_by_name(
    elements_by_tensor: Mapping[Buffer, Set[ElementIndex]], nest: StageInNest, trace: Trace
) -> dict[str, set[ElementIndex]]:
    """Return the in-bounds elements by tensor name. Only untaken data-dependent branches access other elements."""
    elements_by_name = {}
    for tensor, elements in elements_by_tensor.items():
        shape = trace.evaluate_shape(tensor)
        if in_bounds_elements := {
            element for element in elements if all(0 <= (index or 0) < extent for index, extent in zip(element, shape))
        }:
            elements_by_name[nest.tensors[tensor]] = in_bounds_elements
    return elements_by_name
