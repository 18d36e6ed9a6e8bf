"""Traversal of directed graphs whose edges are given by a function."""

from collections.abc import Callable, Hashable, Iterable


def compute_topological_order[T: Hashable](roots: Iterable[T], get_dependencies: Callable[[T], Iterable[T]]) -> list[T]:
    """Return `roots` and their transitive dependencies, with each dependency before its users.

    The order is the depth-first postorder, computed without recursion. A cycle is not an error: each of its vertices
    occurs once, and at least one precedes a dependency.
    """
    ordered_vertices: list[T] = []
    visited_vertices: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        vertex, is_expanded = stack.pop()
        if is_expanded:
            ordered_vertices.append(vertex)
        elif vertex not in visited_vertices:
            visited_vertices.add(vertex)
            stack.append((vertex, True))
            stack.extend((dependency, False) for dependency in reversed(list(get_dependencies(vertex))))
    return ordered_vertices
