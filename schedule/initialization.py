"""Build the initial stage graph of a schedule from tensor definitions."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.analysis.accesses import iterate_guarded_operands
from texpr.analysis.bounds_checking import can_speculate
from texpr.ir import expr
from texpr.ir.expr import (
    TRUE,
    Buffer,
    Node,
    RangeAssumption,
    Var,
    collect_loads,
    create_axis,
    create_short_circuit_and,
    get_loop_variables,
    iterate_postorder,
    rebuild_node,
    sort_nodes,
)
from texpr.ir.printer import format_expression
from texpr.ir.reduction import Reduce, Reduction, ReductionItem
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import Precondition, SliceStage, Sort, Stage, collect_stages
from texpr.limits import MAX_ELEMENTS
from texpr.schedule.primitives.selection import shrink_sort
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule, create_unique_name


def create_initial_graph(outputs: Sequence[Buffer]) -> StageGraph:
    graph = StageGraph()
    stages = collect_stages(outputs)
    graph.preconditions = collect_preconditions(outputs)
    for buffer in collect_sources(outputs):
        graph.sources[graph.create_unique_name(buffer.name)] = buffer
    for stage in stages:
        _add_stage(graph, replace(stage, name=graph.create_unique_name(stage.name)), {})
    for buffer in outputs:
        if buffer not in graph.writers or buffer in graph.outputs:
            axes = [create_axis(f"i{dim}", extent) for dim, extent in enumerate(buffer.shape)]
            (buffer,) = graph.define_stage(f"{buffer.name}.copy", axes, [buffer[axes]]).stage.outputs
        graph.outputs += (buffer,)
    for stage_schedule in reversed(graph.get_ordered_stages()):
        if isinstance(stage_schedule.stage, Sort):
            shrink_sort(graph, graph[stage_schedule.name])
    return graph


def collect_sources(outputs: Sequence[Buffer]) -> list[Buffer]:
    """Return the placeholders and constants that `outputs` depend on."""
    inputs = [buffer for stage in collect_stages(outputs) for buffer in stage.inputs]
    return [buffer for buffer in dict.fromkeys((*inputs, *outputs)) if not isinstance(buffer.data_source, Stage)]


def collect_preconditions(outputs: Sequence[Buffer]) -> tuple[Precondition, ...]:
    """Return the preconditions on sizes that the definition of `outputs` requires."""
    messages: dict[Node, str] = {}
    for stage in collect_stages(outputs):
        for precondition in stage.preconditions:
            messages.setdefault(simplify_node(precondition.cond), precondition.message)
        reduction_axes = [
            var for node in iterate_postorder(stage.body) if isinstance(node, Reduce) for var in node.reducer.axes
        ]
        extents = [var.extent for var in (*stage.axes, *reduction_axes)]
        for extent in extents:
            messages.setdefault(simplify_node(extent >= 0), f"an axis of {stage.name} would have a negative extent")
        for node in iterate_postorder([*stage.body, *extents]):
            if isinstance(node, RangeAssumption):
                messages.setdefault(*_get_range_precondition(node, stage.name))
    return tuple(Precondition(cond, message) for cond, message in messages.items() if cond is not TRUE)


def _get_range_precondition(assumption: RangeAssumption, stage_name: str) -> tuple[Node, str]:
    """Return the condition under which the range assumption `assumption` holds, and its error message."""
    (value,), (lo, hi) = assumption.args, assumption.bounds
    condition = (value >= lo) & (value <= hi)
    if value.op == "mul":  # a product that overflows may wrap into the range
        a, b = value.args
        condition = condition & (b.eq(0) | (value // b).eq(a))
    if hi == MAX_ELEMENTS:
        return condition, f"{stage_name} exceeds the limit of 2**56 elements"
    return (
        condition,
        f"{stage_name} needs {format_expression(value)} to be from {lo} to {hi}, so that its size arithmetic is exact",
    )


ExtractedReductions = dict[Reduce, tuple[StageSchedule, list[Var]]]
"""A map from each extracted reduction of one definition to its stage and the axes that index that stage."""


def _add_stage(graph: StageGraph, stage: Stage, extracted_reductions: ExtractedReductions) -> None:
    stage = _rename_duplicate_axes(stage)
    extractor = _ReductionExtractor(graph, stage, extracted_reductions)
    if stage.reduction is None:
        body = extractor.extract_reductions(stage.body, TRUE)
    else:
        node = stage.reduction.to_node()
        body = expr.replace_nodes(stage.body, {node: extractor.extract_from_operands(node, TRUE)})
    graph.set_stage(StageSchedule.create_default_schedule(replace(stage, body=tuple(map(simplify_node, body)))))


def _rename_duplicate_axes(stage: Stage) -> Stage:
    """Return `stage` with duplicate axis names made unique, because loops are identified by name."""
    reduction = stage.reduction
    renamed_axes: dict[Var, Var] = {}
    used_names: set[str] = set()
    for var in (*stage.axes, *(reduction.axes if reduction else ())):
        name = create_unique_name(var.name, used_names)
        used_names.add(name)
        if name != var.name:
            renamed_axes[var] = create_axis(name, var.extent, var.role, var.origin)
    if not renamed_axes:
        return stage
    body = stage.body
    if reduction is not None:
        rebound_reduction = reduction.replace_terms(
            [renamed_axes.get(var, var) for var in reduction.axes], reduction.terms, reduction.where
        )
        body = expr.replace_nodes(body, {reduction.to_node(): rebound_reduction.to_node()})
    return replace(
        stage, axes=tuple(renamed_axes.get(var, var) for var in stage.axes), body=expr.replace_nodes(body, renamed_axes)
    )


class _ReductionExtractor:
    """Extracts each nested reduction of a stage body into a separate stage over the axes that it uses."""

    def __init__(self, graph: StageGraph, stage: Stage, extracted_reductions: ExtractedReductions) -> None:
        self.graph, self.stage = graph, stage
        self.stage_count = 0
        self.rewritten_nodes: dict[tuple[Node, Node], Node] = {}
        self.extracted_reductions = extracted_reductions
        # `needs_guard` has an entry for each node that contains a reduction.
        self.needs_guard: dict[Node, bool] = {}
        for node in iterate_postorder(stage.body):
            operand_flags = [self.needs_guard[arg] for arg in node.args if arg in self.needs_guard]
            if isinstance(node, Reduce) and not (stage.reduction and node.reducer is stage.reduction.reducer):
                self.needs_guard[node] = any(operand_flags) or not can_speculate(node)
            elif operand_flags:
                self.needs_guard[node] = any(operand_flags)

    def extract_reductions(self, roots: Sequence[Node], guard: Node) -> tuple[Node, ...]:
        """Replace the reductions in `roots` by loads from new stages.

        A reduction that is in bounds only under `guard` gets `guard` as part of its condition.
        """

        def get_cache_key(node: Node) -> tuple[Node, Node]:
            return node, guard if self.needs_guard.get(node) else TRUE

        def should_visit_operands(node: Node) -> bool:
            if node not in self.needs_guard or get_cache_key(node) in self.rewritten_nodes:
                return False
            if isinstance(node, ReductionItem):
                self.rewritten_nodes[get_cache_key(node)] = self._extract_result(node, get_cache_key(node)[1])
            elif node.op == "select" and any(self.needs_guard.get(arg) for arg in node.args[1:]):
                self.rewritten_nodes[get_cache_key(node)] = self.extract_from_operands(node, guard)
            return get_cache_key(node) not in self.rewritten_nodes

        for node in iterate_postorder(roots, should_visit_operands):
            self.rewritten_nodes[get_cache_key(node)] = rebuild_node(
                node, tuple(self.rewritten_nodes.get(get_cache_key(arg), arg) for arg in node.args)
            )
        return tuple(self.rewritten_nodes.get(get_cache_key(root), root) for root in roots)

    def extract_from_operands(self, node: Node, guard: Node) -> Node:
        """Return `node` with reductions extracted from each operand, under `guard` and the operand's own condition."""
        node = rebuild_node(node, (*self.extract_reductions(node.args[:1], guard), *node.args[1:]))
        args = (
            self.extract_reductions([arg], create_short_circuit_and(guard, cond))[0]
            for arg, cond in iterate_guarded_operands(node)
        )
        return rebuild_node(node, tuple(args))

    def _extract_result(self, item: ReductionItem, guard: Node) -> Node:
        node = item.reduce_node
        if not self._can_extract_node(node) or not self._can_extract_node(guard):
            return rebuild_node(item, (self.extract_from_operands(node, guard),))
        reduction = Reduction.from_node(node)
        reduction = reduction.replace_terms(
            reduction.axes, reduction.terms, create_short_circuit_and(guard, reduction.where)
        )
        node = reduction.to_node()
        if node not in self.extracted_reductions:
            stage_axes = [*self.stage.axes, *([self.stage.slice_axis] if isinstance(self.stage, SliceStage) else [])]
            used_variables = get_loop_variables(node)
            axes = [
                *(var for var in stage_axes if var in used_variables),
                *sort_nodes(used_variables.difference(stage_axes)),
            ]
            name = self.graph.create_unique_name(f"{self.stage.name}.r{self.stage_count}")
            self.stage_count += 1
            body = reduction.create_results()
            _add_stage(
                self.graph,
                Stage(
                    name=name, outputs=self.graph.create_output_buffers(name, axes, body), axes=tuple(axes), body=body
                ),
                self.extracted_reductions,
            )
            self.extracted_reductions[node] = self.graph[name], axes
        stage_schedule, axes = self.extracted_reductions[node]
        return stage_schedule.stage.outputs[item.index][axes]

    def _can_extract_node(self, node: Node) -> bool:
        has_self_load = any(load.buffer in self.stage.outputs for load in collect_loads([node]))
        return not has_self_load and all(var.optional_extent is not None for var in get_loop_variables(node))
