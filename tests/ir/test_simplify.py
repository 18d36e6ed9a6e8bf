"""Tests of simplification and interval analysis, against Python integer arithmetic."""

import pytest

from tests.ir.random_indices import generate_case
from texpr.analysis.intervals import compute_interval
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.simplify import simplify_node


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 400, 100)])
def test_simplify_preserves_values_and_intervals_contain_them(seeds):
    for seed in seeds:
        variables, node, expected_values = generate_case(seed)
        simplified_node, (lo, hi) = simplify_node(node), compute_interval(node, set(variables[1:]))
        for indices, expected_value in list(expected_values.items())[seed % 3 :: 3]:
            point = dict(zip(variables, indices))
            assert fold_at_point(simplified_node, point) == expected_value
            assert simplified_node.lo <= fold_at_point(simplified_node, point) <= simplified_node.hi
            assert (
                fold_at_point(lo, {variables[0]: indices[0]})
                <= expected_value
                <= fold_at_point(hi, {variables[0]: indices[0]})
            )
