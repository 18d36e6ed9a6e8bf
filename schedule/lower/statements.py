"""Emit assignments whose values may contain reductions, from a recurrence or an inlined stage."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from texpr.ir.builder import BlockBuilder
from texpr.ir.dtypes import FLOAT32, FLOAT64
from texpr.ir.expr import (
    FALSE,
    Load,
    Node,
    create_conjunction,
    iterate_postorder,
    rebuild_node,
    rewrite_nodes,
    split_conjuncts,
)
from texpr.ir.reduction import Reduce, Reduction, ReductionItem, create_builtin_reduction
from texpr.ir.simplify import simplify_node, substitute_variables


def is_pure_expression(node: Node) -> bool:
    """Return whether `node` contains no reduction or bounds check, either of which lowers to statements."""
    return not any(descendant.op in ("reduce", "fail") for descendant in iterate_postorder([node]))


def remove_empty_reductions(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Replace each reduction that has no terms with its identity. The buffers that it names may not be allocated."""

    def replace_item(node: Node, args: tuple[Node, ...]) -> Node:
        node = rebuild_node(node, args)
        if isinstance(node, ReductionItem):
            reduction = Reduction.from_node(node.reduce_node)
            has_terms = create_conjunction(axis.extent > 0 for axis in reduction.axes) & reduction.where
            return reduction.identity[node.index] if simplify_node(has_terms) is FALSE else node
        return node

    return rewrite_nodes(roots, replace_item, lambda node: node.has_load)


def emit_assignment(builder: BlockBuilder, targets: Sequence[Load], values: Sequence[Node]) -> None:
    builder.emit_tuple_assign(targets, _lower_reductions(builder, values, {}))


@contextmanager
def open_guards(builder: BlockBuilder, conds: Sequence[Node]) -> Iterator[None]:
    """Open one nested `if` for each of `conds`, in order, since each may guard the reads of the next."""
    with ExitStack() as stack:
        for cond in conds:
            stack.enter_context(builder.emit_if(_lower_reductions(builder, [cond], {})[0]))
        yield


def _lower_reductions(
    builder: BlockBuilder, roots: Sequence[Node], outer_lowered_nodes: dict[Node, Node]
) -> list[Node]:
    """Emit loops for the reductions in `roots`, each in the branch that uses it, and return the rewritten roots."""
    nodes_with_reductions: set[Node] = set()
    for node in iterate_postorder(roots):
        if isinstance(node, Reduce) or not nodes_with_reductions.isdisjoint(node.args):
            nodes_with_reductions.add(node)
    if nodes_with_reductions and (new_roots := remove_empty_reductions(roots)) != tuple(roots):
        return _lower_reductions(builder, new_roots, outer_lowered_nodes)
    lowered_nodes = dict(outer_lowered_nodes)

    def should_visit_operands(node: Node) -> bool:
        if node not in nodes_with_reductions or node in lowered_nodes:
            return False
        if isinstance(node, ReductionItem):
            reduction = Reduction.from_node(node.reduce_node)
            lowered_nodes.update(zip(reduction.create_results(), _emit_reduction(builder, reduction)))
        elif node.op == "select" and not nodes_with_reductions.isdisjoint(node.args[1:]):
            lowered_nodes[node] = _lower_select(builder, node, lowered_nodes)
        return node not in lowered_nodes

    for node in iterate_postorder(roots, should_visit_operands):
        lowered_nodes[node] = rebuild_node(node, tuple(lowered_nodes.get(arg, arg) for arg in node.args))
    return [lowered_nodes.get(root, root) for root in roots]


def _lower_select(builder: BlockBuilder, select_node: Node, lowered_nodes: dict[Node, Node]) -> Node:
    is_taken = builder.allocate_scalar("taken", _lower_reductions(builder, select_node.args[:1], lowered_nodes)[0])
    result = builder.allocate_array("chosen", select_node.dtype)[()]
    for cond, branch_value in ((is_taken, select_node.args[1]), (~is_taken, select_node.args[2])):
        with builder.emit_if(cond):
            builder.emit_assign(result, _lower_reductions(builder, [branch_value], lowered_nodes)[0])
    return result


def _emit_reduction(builder: BlockBuilder, reduction: Reduction) -> Sequence[Node]:
    term = reduction.terms[0]
    if reduction.reducer.kind == "sum" and term.dtype is FLOAT32:
        # No schedule can split this sum into blocks, so use a wider accumulator to limit rounding error.
        return [
            _emit_reduction(
                builder, create_builtin_reduction("sum", reduction.axes, term.cast(FLOAT64), reduction.where)
            )[0].cast(FLOAT32)
        ]
    accumulators = [builder.allocate_array("acc", identity.dtype)[()] for identity in reduction.identity]
    emit_assignment(builder, accumulators, reduction.identity)
    with ExitStack() as loop_stack:
        loop_variables = {
            var: loop_stack.enter_context(builder.emit_for(var.name, var.extent)) for var in reduction.axes
        }
        where, *updates = substitute_variables(
            [reduction.where, *reduction.apply_combine(accumulators, reduction.terms)], loop_variables
        )
        with open_guards(builder, split_conjuncts(where)):
            emit_assignment(builder, accumulators, updates)
    return accumulators
