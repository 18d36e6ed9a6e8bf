"""Tests of interval analysis, against an enumeration of index values."""

from itertools import product

import pytest

from texpr.analysis.intervals import compute_interval, estimate_interval_extent, estimate_scaled_interval
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.expr import create_axis
from texpr.ir.simplify import simplify_node

AXIS, TAP_AXIS = create_axis("i", 24), create_axis("k", 3, "reduce")
INCREASING_INDICES = [AXIS + TAP_AXIS - 1, AXIS * 2 + TAP_AXIS * 3 + 5, AXIS // 2]
AFFINE_INDICES = [*INCREASING_INDICES[:2], TAP_AXIS - AXIS * 3, AXIS - TAP_AXIS * 2]
NONAFFINE_INDICES = [
    (AXIS + TAP_AXIS) // 2,
    (AXIS + TAP_AXIS) % 5,
    (AXIS - TAP_AXIS).max(2) * TAP_AXIS,
    (AXIS - TAP_AXIS * 4).apply_unary("abs"),
]


def enumerate_bounds(index, axis_values):
    values = [fold_at_point(index, {AXIS: i, TAP_AXIS: k}) for i, k in product(axis_values, range(3))]
    return min(values), max(values)


@pytest.mark.parametrize("index", AFFINE_INDICES + NONAFFINE_INDICES)
def test_interval_contains_every_value_and_is_exact_for_affine_indices(index):
    for i in range(24):
        lo, hi = (fold_at_point(bound, {AXIS: i}) for bound in compute_interval(index, {TAP_AXIS}))
        min_value, max_value = enumerate_bounds(index, [i])
        assert lo <= min_value <= max_value <= hi
        assert index not in AFFINE_INDICES or (lo, hi) == (min_value, max_value)


@pytest.mark.parametrize("index", [*AFFINE_INDICES, AXIS // 2, (AXIS + TAP_AXIS) // 3])
def test_interval_extent_matches_the_first_tile(index):
    for tile_size in range(1, 9):
        min_value, max_value = enumerate_bounds(index, range(tile_size))
        assert estimate_interval_extent(simplify_node(index), {AXIS: tile_size}) == max_value - min_value + 1


@pytest.mark.parametrize("index", INCREASING_INDICES)
def test_scaled_interval_matches_aligned_tiles(index):
    for tile_start, halo in product((0, 4, 8), range(4)):
        scale, lo, hi = estimate_scaled_interval(simplify_node(index), AXIS, {TAP_AXIS}, halo)
        min_value, max_value = enumerate_bounds(index, range(tile_start, tile_start + 4 + halo))
        assert (scale * tile_start + lo, scale * (tile_start + 4) + hi) == (min_value, max_value + 1)


def test_scaled_interval_ignores_clamps_and_rejects_other_indices():
    def estimate_interval(index, relaxed_variables):
        return estimate_scaled_interval(simplify_node(index), AXIS, relaxed_variables)

    assert estimate_interval((AXIS + TAP_AXIS - 1).max(0).min(23), {TAP_AXIS}) == (1, -1, 1)
    assert estimate_interval(AXIS + TAP_AXIS, set()) is None
    assert estimate_interval(TAP_AXIS - AXIS, {TAP_AXIS}) is None
    assert estimate_interval(AXIS % 5, {TAP_AXIS}) is None
