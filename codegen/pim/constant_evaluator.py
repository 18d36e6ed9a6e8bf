"""Build-time evaluation of indices, constants, and expressions that depend only on them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from texpr.codegen.accelerator.patterns import Array
from texpr.ir.expr import Buffer, Load, Node, Var, iterate_postorder
from texpr.ir.interpreter import Interpreter
from texpr.ir.reduction import Reduce, Reduction
from texpr.ir.statements import Allocate, Assign, Block, TileAssign, iterate_statements
from texpr.schedule.state.stage_graph import StageGraph


class ConstantEvaluator:
    """Evaluates build-time constants. `node in evaluator` tests whether `node` is independent of run-time data.

    `buffers` are the temporaries that are computed at build time.
    """

    def __init__(self, buffers: Iterable[Buffer] = ()) -> None:
        self.buffers = set(buffers)
        self.arrays: dict[Buffer, Array] = {}
        self._interpreter = Interpreter(self.arrays, {})
        self._reads_runtime_data: dict[Node, bool] = {}

    @staticmethod
    def from_graph(graph: StageGraph) -> ConstantEvaluator:
        evaluator = ConstantEvaluator()
        for stage_schedule in graph.get_ordered_stages():
            if not graph.is_output(stage_schedule) and all(
                map(evaluator.is_constant_buffer, stage_schedule.stage.inputs)
            ):
                evaluator.buffers.update(stage_schedule.stage.outputs)
        return evaluator

    @staticmethod
    def from_nest(body: Block) -> ConstantEvaluator:
        stores = [stmt for stmt in iterate_statements(body) if isinstance(stmt, Assign | TileAssign)]
        evaluator = ConstantEvaluator(stmt.buffer for stmt in iterate_statements(body) if isinstance(stmt, Allocate))
        while True:
            runtime_buffers = {
                target.buffer for stmt in stores for target in stmt.targets if not evaluator.is_constant_statement(stmt)
            }
            if evaluator.buffers.isdisjoint(runtime_buffers):
                return evaluator
            evaluator = ConstantEvaluator(evaluator.buffers - runtime_buffers)

    def is_constant_buffer(self, buffer: Buffer) -> bool:
        return buffer in self.buffers or buffer.is_constant

    def is_constant_statement(self, stmt: Assign | TileAssign) -> bool:
        return all(node in self for node in (*stmt.targets, *stmt.values))

    def __contains__(self, node: Node) -> bool:
        reads_runtime_data = self._reads_runtime_data
        if node not in reads_runtime_data:
            for subexpression in iterate_postorder(
                [node], lambda subexpression: subexpression not in reads_runtime_data
            ):
                is_runtime_load = isinstance(subexpression, Load) and not self.is_constant_buffer(subexpression.buffer)
                reads_runtime_data[subexpression] = is_runtime_load or any(
                    reads_runtime_data[arg] for arg in subexpression.args
                )
        return not reads_runtime_data[node] and all(var.role != "value" for var in node.free_variables)

    def iterate_runtime_nodes(self, roots: Iterable[Node]) -> Iterator[Node]:
        """Iterate in postorder over the subexpressions of `roots` that must be computed at run time."""
        return iterate_postorder(roots, lambda node: node not in self)

    def collect_runtime_reductions(self, roots: Iterable[Node]) -> list[Reduction]:
        return [Reduction.from_node(node) for node in self.iterate_runtime_nodes(roots) if isinstance(node, Reduce)]

    def evaluate_nodes(self, nodes: Sequence[Node], point: Mapping[Var, Array]) -> list[Array]:
        """Evaluate `nodes` at `point`.

        An out-of-bounds load returns an arbitrary element, which the caller must mask.
        """
        with np.errstate(all="ignore"):
            return [np.asarray(value.data) for value in self._interpreter.evaluate_nodes(nodes, point)]

    def evaluate_node(self, node: Node, point: Mapping[Var, Array]) -> Array:
        return self.evaluate_nodes([node], point)[0]
