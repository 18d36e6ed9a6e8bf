"""Tests of `IntegerSet`, bounds checking and loop partitioning, against enumeration and against each other."""

import operator
import random

import pytest

import texpr as tx
from tests.ir.random_indices import DOMAIN_POINTS, EXTENTS, INTEGER_FUNCTIONS, generate_case, generate_index_function
from texpr.analysis.isl import IntegerSet
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.expr import create_axis, create_const
from texpr.ir.simplify import simplify_node
from texpr.ir.statements import For, If
from texpr.schedule.passes.partition import find_interior


@pytest.mark.parametrize("seed", range(40))
def test_isl_bounds_and_projection_match_enumeration(seed):
    variables, node, values = generate_case(seed)
    assert IntegerSet([], variables).compute_bounds(node) == (min(values.values()), max(values.values()))
    projection = IntegerSet([node < 2], variables).compute_projection(variables[:1])
    for i in range(EXTENTS[0]):
        assert fold_at_point(projection, {variables[0]: i}) == any(
            value < 2 for indices, value in values.items() if indices[0] == i
        )


@pytest.mark.parametrize("seed", range(80))
def test_read_is_rejected_only_when_out_of_bounds(seed):
    rng, X = random.Random(seed), tx.placeholder((12,))
    index_function, guard_function = generate_index_function(rng, rng.randint(0, 2)), generate_index_function(rng, 1)
    symbolic_functions = tx.minimum, tx.maximum, tx.where, abs

    def define_guarded_read():
        return tx.compute(
            EXTENTS,
            lambda *indices: tx.where(
                guard_function(indices, symbolic_functions) > 3, X[index_function(indices, symbolic_functions)], 0
            ),
        )

    if all(
        0 <= index_function(indices, INTEGER_FUNCTIONS) < 12
        for indices in DOMAIN_POINTS
        if guard_function(indices, INTEGER_FUNCTIONS) > 3
    ):
        assert "BoundsError" not in tx.lower(define_guarded_read())
    else:
        with pytest.raises(tx.DefinitionError, match="out of bounds"):
            define_guarded_read()


@pytest.mark.parametrize("seed", range(40))
def test_find_interior_matches_isl_bounds(seed):
    rng, outer_axis, lane_axis = random.Random(seed), create_axis("outer", 30), create_axis("lane", 8)
    index = outer_axis * rng.choice([1, 2, 8, 16, -8]) + lane_axis * rng.choice([1, 2, -1]) + rng.randint(-9, 9)
    lo, hi = index.lo + rng.randint(1, 9), index.hi - rng.randint(1, 9)
    guard = simplify_node(operator.and_(index >= lo, index <= hi))
    vector_loop = For(lane_axis, create_const(0), create_const(8), (If(guard, ()),), "vectorized")
    interior_range = find_interior(For(outer_axis, create_const(0), create_const(30), (vector_loop,)))
    assert (interior_range.start.integer_value, interior_range.stop.integer_value - 1) == IntegerSet(
        [~IntegerSet([~guard]).compute_projection([outer_axis])]
    ).compute_bounds(outer_axis)
