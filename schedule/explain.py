"""Report the computation and storage of each stage under a schedule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.ir.expr import Node, iterate_postorder
from texpr.ir.reduction import Reduce
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import SliceStage, Sort
from texpr.lang.size_sympy import SympyObject, convert_to_sympy
from texpr.schedule.analysis.footprint import compute_bounding_interval
from texpr.schedule.lower.bounds_inference import infer_bounds
from texpr.schedule.lower.nest import Nest
from texpr.schedule.lower.storage import compute_storage_shape
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import ROOT, StageSchedule

type Count = int | SympyObject
"""An integer, or a SymPy formula if the count depends on symbolic sizes."""

_NON_ARITHMETIC_OPS = frozenset({"const", "var", "load", "item", "reduce", "within", "fail", "cast"})


def count_arithmetic_ops(roots: Sequence[Node]) -> int:
    """Return the number of operations on data in one evaluation of `roots`, excluding index arithmetic."""
    return sum(node.op not in _NON_ARITHMETIC_OPS for node in iterate_postorder(roots, lambda node: node.has_load))


@dataclass(frozen=True)
class ReportRow:
    """The metrics of one stage. Counts are integers or SymPy expressions of sizes, and include tail iterations."""

    stage: str
    placement: str
    footprint: tuple[Count, ...] = ()  # the shape of the region computed in one iteration of the enclosing loops
    buffer_shape: tuple[Count, ...] = ()
    buffer_bytes: Count = 0
    computed: Count = 0  # the total number of elements computed
    recomputation: float | SympyObject | None = None  # `computed` divided by the tensor's element count
    operations: Count = 0


class Report(dict[str, ReportRow]):
    """Rows keyed by stage name, in topological order. Its `repr` is a table."""

    def __repr__(self) -> str:
        def format_shape(shape: Sequence[Count]) -> str:
            return "x".join(map(str, shape)) or "1"

        table = [["stage", "computed", "footprint", "buffer", "bytes", "recomputation", "operations"]]
        for row in self.values():
            ratio_text = f"{row.recomputation:.2f}x" if isinstance(row.recomputation, float) else str(row.recomputation)
            columns = [
                format_shape(row.footprint),
                format_shape(row.buffer_shape),
                str(row.buffer_bytes),
                ratio_text,
                str(row.operations),
            ]
            table.append([row.stage, row.placement, *(columns if row.recomputation is not None else [""] * 5)])
        column_widths = [max(map(len, column)) for column in zip(*table)]
        return "\n".join("  ".join(map(str.ljust, line, column_widths)).rstrip() for line in table)


def create_report(graph: StageGraph) -> Report:
    nests = {nest.stage_schedule.name: nest for nest in infer_bounds(graph)}
    rows = (
        _create_row(nests[stage_schedule.name])
        if stage_schedule.name in nests
        else ReportRow(stage_schedule.name, _format_placement(stage_schedule, False))
        for stage_schedule in graph.get_ordered_stages()
    )
    return Report({row.stage: row for row in rows})


def _format_placement(stage_schedule: StageSchedule, is_computed: bool = True) -> str:
    if not is_computed:
        return "inline" if stage_schedule.is_inlined else "never"
    if stage_schedule.compute_with_level:
        return f"with {stage_schedule.compute_with_level.stage}"
    return (
        "at root"
        if stage_schedule.compute_level is ROOT
        else f"at {stage_schedule.compute_level.loop} of {stage_schedule.compute_level.stage}"
    )


def _convert_extent(node: Node) -> Count:
    """Return an int or a SymPy formula. Unlike a size, a formula can exceed 64 bits and be divided exactly."""
    return node.integer_value if node.is_const else convert_to_sympy(node)


def _create_row(nest: Nest) -> ReportRow:
    stage = nest.stage_schedule.stage
    footprint = tuple(_convert_extent(interval.extent) for interval in nest.region)
    storage_shape = tuple(map(_convert_extent, compute_storage_shape(nest)))
    element_count = math.prod(_convert_extent(var.extent) for var in stage.axes)
    outer_variables, computed_shape = nest.outer_variables, list(footprint)
    if nest.sliding_window is not None:
        outer_variables, computed_shape[nest.sliding_window.dim] = (
            outer_variables[: nest.sliding_window.storage_depth],
            _compute_sliding_extent(nest),
        )
    computed_count = math.prod(_convert_extent(var.extent) for var in outer_variables) * math.prod(computed_shape)
    if nest.reduction is not None:
        term_count = math.prod(_convert_extent(var.extent) for var in nest.reduction.axes)
        ops_per_element = term_count * count_arithmetic_ops(
            nest.reduction.apply_combine(nest.reduction.identity, nest.reduction.terms)
        )
    elif isinstance(stage, SliceStage):
        # Operations per result element: about log2(result_extent) comparisons per sort key, or one update per scatter
        # term.
        term_count, result_extent = _convert_extent(stage.slice_axis.extent), stage.axes[stage.dim].extent
        comparison_count = result_extent.hi.bit_length() if isinstance(stage, Sort) and result_extent.is_const else 1
        ops_per_element = (
            term_count
            * (comparison_count + count_arithmetic_ops(nest.body))
            // _convert_extent(simplify_node(result_extent.max(1)))
        )
    else:
        ops_per_element = _count_ops_with_reductions(nest.body)
    buffer_bytes = math.prod(storage_shape) * sum(out.dtype.size_bytes for out in nest.outputs)
    recomputation_ratio = computed_count / element_count if element_count != 0 else 1.0
    return ReportRow(
        stage.name,
        _format_placement(nest.stage_schedule),
        footprint,
        storage_shape,
        buffer_bytes,
        computed_count,
        recomputation_ratio,
        computed_count * ops_per_element,
    )


def _compute_sliding_extent(nest: Nest) -> Count:
    """Return the total extent that the sliding window of `nest` covers along its sliding dimension."""
    assert nest.sliding_window is not None
    interval, axis_extent = (
        nest.region[nest.sliding_window.dim],
        nest.stage_schedule.stage.axes[nest.sliding_window.dim].extent,
    )
    fixed_variables = set(nest.outer_variables[: nest.sliding_window.storage_depth])
    return _convert_extent(
        compute_bounding_interval([interval.first_index, interval.last_index], fixed_variables, axis_extent).extent
    )


def _count_ops_with_reductions(body: Sequence[Node]) -> Count:
    reductions = (node for node in iterate_postorder(body) if isinstance(node, Reduce))
    op_counts = (
        math.prod(_convert_extent(var.extent) for var in node.reducer.axes) * (count_arithmetic_ops([node]) + 1)
        for node in reductions
    )
    return sum(op_counts) or count_arithmetic_ops(body)
