"""Expand unrolled reductions into trees of binary operations, in which adjacent reductions share common terms.

After unroll-and-jam, the windows of J rows with K taps each take about K + J log J operations instead of J * K.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from itertools import groupby

from texpr.ir.expr import Node, iterate_postorder, rewrite_nodes
from texpr.ir.op_table import UNROLLED_REDUCTION_OPS
from texpr.ir.simplify import rebuild_simplified_node, simplify_node
from texpr.ir.statements import Allocate, Assign, Block, collect_expressions, map_child_blocks, map_expressions

_BINARY_OPS = dict(zip(UNROLLED_REDUCTION_OPS.values(), ("add", "max", "min")))
_MAX_CHAIN_TERMS = 8
"""The term count above which a reduction is split into two independent chains, to hide latency."""


def reassociate_reductions(body: Block) -> Block:
    if not any(node.op in _BINARY_OPS for node in iterate_postorder(collect_expressions(body))):
        return body
    return _rewrite_block(body)


def _rewrite_block(body: Block) -> Block:
    new_body: Block = ()
    for is_straight_line, group in groupby(body, lambda stmt: isinstance(stmt, Assign | Allocate)):
        if is_straight_line:
            new_body += map_expressions(tuple(group), _expand_reductions)
        else:
            new_body += tuple(new_stmt for stmt in group for new_stmt in map_child_blocks(stmt, _rewrite_block))
    return new_body


def _expand_reductions(roots: Sequence[Node]) -> Sequence[Node]:
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in iterate_postorder(roots):
        if node.op in _BINARY_OPS:
            groups[node.op, node.dtype].append(node)
    trees: dict[Node, Node] = {}
    for nodes in groups.values():
        op = _BINARY_OPS[nodes[0].op]
        trees.update(zip(nodes, _share_terms(op, [_count_terms(op, node) for node in nodes], [])))
    if not trees:
        return roots
    return rewrite_nodes(
        roots, lambda node, args: simplify_node(trees[node]) if node in trees else rebuild_simplified_node(node, args)
    )


def _count_terms(op: str, node: Node) -> Counter[Node]:
    """Return the terms of `node`, without the identities that guards have left."""
    identity, *terms = node.args
    counts = Counter(term for term in terms if term is not identity) or Counter([identity])
    return counts if op == "add" else Counter(counts.keys())


def _share_terms(op: str, term_counts: list[Counter[Node]], shared_results: list[Node]) -> Iterator[Node]:
    """Yield the reduction of each of `term_counts` and `shared_results`. Common terms are reduced only once."""
    common_terms = reduce(Counter.__and__, term_counts)
    if common_terms:
        shared_results = [_combine_terms(op, [*shared_results, *common_terms.elements()])]
    if len(term_counts) == 1:
        yield shared_results[0]
        return
    remaining_terms, half = [counts - common_terms for counts in term_counts], len(term_counts) // 2
    yield from _share_terms(op, remaining_terms[:half], shared_results)
    yield from _share_terms(op, remaining_terms[half:], shared_results)


def _combine_terms(op: str, terms: list[Node]) -> Node:
    if len(terms) > _MAX_CHAIN_TERMS:
        half = len(terms) // 2 | 1
        terms = [_combine_terms(op, terms[:half]), _combine_terms(op, terms[half:])]
    return reduce(lambda a, b: a.apply_binary(op, b), terms)
