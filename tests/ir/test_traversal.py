"""Tests of the topological order, against an enumeration of small graphs."""

from itertools import combinations, product

from texpr.ir.traversal import compute_topological_order


def test_order_of_every_four_vertex_dag_has_each_reachable_vertex_once_after_its_dependencies():
    possible_edges = list(combinations(range(4), 2))
    for edge_flags in product((False, True), repeat=len(possible_edges)):
        edges = [edge for edge, is_present in zip(possible_edges, edge_flags) if is_present]
        dependencies = {
            vertex: [target_vertex for source_vertex, target_vertex in edges if source_vertex == vertex]
            for vertex in range(4)
        }
        for roots in product(range(4), repeat=2):
            reachable_vertices = set(roots)
            # `edges` is sorted by `source_vertex`, so one pass finds all reachable vertices.
            for source_vertex, target_vertex in edges:
                if source_vertex in reachable_vertices:
                    reachable_vertices.add(target_vertex)
            ordered_vertices = compute_topological_order(roots, dependencies.__getitem__)
            assert sorted(ordered_vertices) == sorted(reachable_vertices)
            assert all(
                ordered_vertices.index(target_vertex) < ordered_vertices.index(source_vertex)
                for source_vertex, target_vertex in edges
                if source_vertex in reachable_vertices
            )


def test_order_is_depth_first_postorder_and_terminates_on_a_cycle():
    dependencies = {"a": "cb", "b": "a", "c": "", "d": "c"}
    assert compute_topological_order("ad", dependencies.__getitem__) == list("cbad")


def test_chain_longer_than_the_recursion_limit_is_ordered():
    assert compute_topological_order([5000], lambda vertex: [vertex - 1] if vertex else []) == list(range(5001))
