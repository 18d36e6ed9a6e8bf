"""The `separate` primitive: reduce one window axis in its own stage, so that adjacent windows share results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from texpr.analysis.sliding_window import SlidingWindow, find_sliding_window
from texpr.errors import ScheduleError
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import TRUE, Node, Var, copy_axis, create_axis, create_select, create_short_circuit_and
from texpr.ir.reduction import IDEMPOTENT_KINDS, Reduction
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.stage import Stage
from texpr.schedule.analysis.inlining import expand_inlined_loads
from texpr.schedule.primitives.rfactor import (
    create_reduction_results,
    get_associative_reduction,
    replace_reduction_results,
)
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule, quote_name

SEPARATION_METHODS = ("direct", "doubling", "blocks")
ElementLookup = Callable[[Node], Sequence[Node]]


def get_window_operands(graph: StageGraph, stage_schedule: StageSchedule, tap_axis: Var) -> tuple[Node, ...]:
    """Return the condition and the terms of a reduction. Inlined stages are expanded if that reveals the window."""
    stage = stage_schedule.stage
    assert stage.reduction is not None
    operands = (stage.reduction.where, *stage.reduction.terms)
    expanded_operands = expand_inlined_loads(graph, stage.name, operands)
    is_hidden = (
        expanded_operands != operands
        and not find_sliding_window(operands, tap_axis, stage.axes)
        and find_sliding_window(expanded_operands, tap_axis, stage.axes)
    )
    return expanded_operands if is_hidden else operands


def separate_window_axis(graph: StageGraph, stage_schedule: StageSchedule, name: str, method: str) -> StageSchedule:
    if method not in SEPARATION_METHODS:
        raise ScheduleError(f"separate: method must be one of {', '.join(SEPARATION_METHODS)}, got {method!r}")
    reduction = get_associative_reduction(stage_schedule, name, "separate", may_reorder=True)
    if name not in stage_schedule.root_axes:
        raise ScheduleError(
            f"cannot separate axis {name} of {stage_schedule.name}\n  It is not an axis of the definition.\n"
            "  Legal instead: separate before splitting,"
            f" or {stage_schedule.script_reference}.rfactor({quote_name(name)})."
        )
    tap_axis, assumptions = stage_schedule.root_axes[name], [precondition.cond for precondition in graph.preconditions]
    other_axes = [var for var in reduction.axes if var is not tap_axis]
    operands = get_window_operands(graph, stage_schedule, tap_axis)
    # `read_indices` maps each axis of the new stage to the index at which `stage_schedule` reads it.
    read_indices: dict[Var, Node] = {var: var for var in stage_schedule.stage.axes}
    for other_axis in other_axes:
        window = find_sliding_window(
            operands, other_axis, [var for var in stage_schedule.stage.axes if var in read_indices], assumptions
        )
        if window is None:
            read_indices[other_axis] = other_axis
        else:
            operands = window.operands
            read_indices = dict(
                (window.element_axis, window.index) if var is window.output_axis else (var, index)
                for var, index in read_indices.items()
            )
    body: Sequence[Node]
    if method == "direct":
        body = reduction.replace_terms([tap_axis], operands[1:], operands[0]).create_results()
    else:
        body = _WindowReduction.create_from_reduction(
            graph, stage_schedule, reduction, tap_axis, operands, list(read_indices), method
        ).reduce_window(method)
    separated_stage = graph.define_stage(f"{stage_schedule.name}.{name}", list(read_indices), body)
    terms = [out[list(read_indices.values())] for out in separated_stage.stage.outputs]
    graph.redefine_stage(
        stage_schedule,
        replace_reduction_results(stage_schedule, create_reduction_results(reduction, other_axes, terms, TRUE)),
    )
    return separated_stage


@dataclass(frozen=True)
class _WindowReduction:
    """A reduction along one window axis, with the doubling and block algorithms for wide windows."""

    graph: StageGraph
    name: str
    reduction: Reduction
    axes: list[Var]
    access: SlidingWindow
    start: Node  # the index of a window's first element
    tap_count: int
    dilation: int

    @staticmethod
    def create_from_reduction(
        graph: StageGraph,
        stage_schedule: StageSchedule,
        reduction: Reduction,
        tap_axis: Var,
        operands: Sequence[Node],
        axes: list[Var],
        method: str,
    ) -> _WindowReduction:
        name, tap_count = tap_axis.name, simplify_node(tap_axis.extent)
        access = find_sliding_window(
            operands, tap_axis, axes, [precondition.cond for precondition in graph.preconditions]
        )
        if access is None or not tap_count.is_const:
            raise ScheduleError(
                f"cannot separate axis {name} of {stage_schedule.name} by {method}\n"
                "  It requires a window of constant width,"
                f" whose terms depend on {name} and one output axis only through"
                f" `stride * output + dilation * {name}`.\n"
                f"  Legal instead: {stage_schedule.script_reference}.separate({quote_name(name)})."
            )
        dilation, start = get_affine_form(access.index).extract_coefficient(tap_axis) or (
            1,
            get_affine_form(access.index),
        )
        return _WindowReduction(
            graph,
            f"{stage_schedule.name}.{name}",
            reduction,
            axes,
            access,
            start.to_node(),
            tap_count.integer_value,
            dilation,
        )

    def reduce_window(self, method: str) -> Sequence[Node]:
        return self._reduce_window_by_doubling() if method == "doubling" else self._reduce_window_by_blocks()

    def _create_term(self, element_index: Node, is_valid: Node) -> Sequence[Node]:
        where, *terms = substitute_variables(self.access.operands, {self.access.element_axis: element_index})
        return create_reduction_results(self.reduction, [], terms, create_short_circuit_and(is_valid, where))

    def _create_index[N: Node](self, element_index: N) -> list[N | Var]:
        return [element_index if var is self.access.output_axis else var for var in self.axes]

    def _create_lookup(self, stage: Stage) -> ElementLookup:
        return lambda element_index: [out[self._create_index(element_index)] for out in stage.outputs]

    def _reduce_window_by_doubling(self) -> Sequence[Node]:
        """Reduce runs of 2, 4, 8... taps, each from two runs of half the length, and combine runs into a window."""
        element_count = self.access.element_axis.extent
        lookups_by_run_length: dict[int, ElementLookup] = {
            1: lambda element_index: self._create_term(element_index, TRUE)
        }
        while (run_length := max(lookups_by_run_length)) * 2 < self.tap_count:
            element_index = copy_axis(
                self.access.element_axis,
                extent=simplify_node((element_count - (2 * run_length - 1) * self.dilation).max(0)),
            )
            body = self.reduction.apply_combine(
                lookups_by_run_length[run_length](element_index),
                lookups_by_run_length[run_length](element_index + run_length * self.dilation),
            )
            lookups_by_run_length[2 * run_length] = self._create_lookup(
                self.graph.define_stage(
                    f"{self.name}.run{2 * run_length}", self._create_index(element_index), body
                ).stage
            )
        window_values, covered_taps = lookups_by_run_length[run_length](self.start), run_length
        while covered_taps < self.tap_count:
            if self.reduction.reducer.kind in IDEMPOTENT_KINDS:
                covered_taps = self.tap_count - run_length
            else:
                run_length = max(
                    candidate_length
                    for candidate_length in lookups_by_run_length
                    if candidate_length <= self.tap_count - covered_taps
                )
            window_values = self.reduction.apply_combine(
                window_values, lookups_by_run_length[run_length](self.start + covered_taps * self.dilation)
            )
            covered_taps += run_length
        return window_values

    def _reduce_window_by_blocks(self) -> Sequence[Node]:
        """Combine a suffix scan of one block with a prefix scan of the next. This requires no inverse operation."""
        element_count, block_length = self.access.element_axis.extent, self.tap_count * self.dilation
        padded_length = simplify_node(create_ceil_div(element_count, block_length) * block_length)
        load_prefix = self._define_block_scan(
            "prefix",
            padded_length,
            lambda element_index: self._create_term(element_index, element_index < element_count),
        )
        load_suffix = self._define_block_scan(
            "suffix",
            padded_length,
            lambda element_index: self._create_term(
                padded_length - 1 - element_index, padded_length - 1 - element_index < element_count
            ),
        )
        suffix_values = load_suffix(padded_length - 1 - self.start)
        combined_values = self.reduction.apply_combine(
            suffix_values, load_prefix(self.start + block_length - self.dilation)
        )
        return [
            create_select(self.start % block_length < self.dilation, a, b)
            for a, b in zip(suffix_values, combined_values)
        ]

    def _define_block_scan(self, name_suffix: str, length: Node, get_terms: ElementLookup) -> ElementLookup:
        """Add a recurrence stage that scans `get_terms` over `length` elements, restarting at each block."""
        element_index = create_axis(self.access.element_axis.name, length)
        name, axes, terms = (
            self.graph.create_unique_name(f"{self.name}.{name_suffix}"),
            self._create_index(element_index),
            get_terms(element_index),
        )
        stage = Stage(name=name, outputs=self.graph.create_output_buffers(name, axes, terms), axes=tuple(axes), body=())
        accumulated_values = self.reduction.apply_combine(
            self._create_lookup(stage)(element_index - self.dilation), terms
        )
        is_block_start = element_index % (self.tap_count * self.dilation) < self.dilation
        body = tuple(simplify_node(create_select(is_block_start, a, b)) for a, b in zip(terms, accumulated_values))
        return self._create_lookup(
            self.graph.set_stage(StageSchedule.create_default_schedule(replace(stage, body=body))).stage
        )
