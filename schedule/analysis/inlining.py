"""Replace the loads of inlined stages by their expressions."""

from collections.abc import Sequence

from texpr.errors import ScheduleError
from texpr.ir.expr import Load, Node
from texpr.ir.simplify import rebuild_simplified_node, simplify_node, substitute_variables
from texpr.limits import MAX_INLINED_COPIES
from texpr.schedule.state.stage_graph import StageGraph


def expand_inlined_loads(graph: StageGraph, consumer_name: str, roots: Sequence[Node]) -> tuple[Node, ...]:
    """Return `roots` with every load of an inlined stage replaced by that stage's expression.

    Expansion proceeds from consumer to producer, so that a chain of n stages takes O(n) time.
    """
    inlined_values: dict[Node, Node] = {}
    rewritten_nodes: dict[Node, Node] = {}

    def get_operands(node: Node) -> Sequence[Node]:
        if not isinstance(node, Load) or (writer := graph.get_writer(node.buffer)) is None or not writer.is_inlined:
            return node.args
        if node not in inlined_values:
            stage = writer.stage
            value = stage.body[stage.outputs.index(node.buffer)]
            (inlined_values[node],) = substitute_variables([value], dict(zip(stage.axes, node.args)))
        return (inlined_values[node],)

    stack = [root for root in roots if root.has_load]
    while stack:
        node = stack[-1]
        if pending_operands := [arg for arg in get_operands(node) if arg.has_load and arg not in rewritten_nodes]:
            stack += pending_operands
            continue
        args = tuple(rewritten_nodes.get(arg, arg) for arg in get_operands(stack.pop()))
        rewritten_nodes[node] = args[0] if node in inlined_values else rebuild_simplified_node(node, args)
        if len(inlined_values) > MAX_INLINED_COPIES:
            raise ScheduleError(
                f"inlining into {consumer_name} copies more than {MAX_INLINED_COPIES} expressions, which is the limit\n"
                "  Legal instead: compute_root() or compute_at(...) for a stage that is read at several indices."
            )
    return tuple(simplify_node(rewritten_nodes.get(root, root)) for root in roots)
