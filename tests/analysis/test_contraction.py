"""Tests of contraction matching, against enumerations of values and iterations."""

from itertools import permutations, product

import numpy as np

from texpr.analysis.contraction import (
    find_exclusive_axes,
    find_reuse_pairs,
    match_integer_product,
    match_sum_of_products,
    strip_range_preserving_casts,
    strip_widening_casts,
)
from texpr.ir.dtypes import INT32, SIGNED_DTYPES, UNSIGNED_DTYPES
from texpr.ir.expr import Buffer, create_axis, create_const, create_select
from texpr.ir.reduction import create_builtin_reduction


def test_cast_is_stripped_exactly_when_it_preserves_every_value():
    dtypes = [dtypes_by_bits[bits] for dtypes_by_bits in (SIGNED_DTYPES, UNSIGNED_DTYPES) for bits in (8, 16)]
    for source_dtype, target_dtype in permutations(dtypes, 2):
        values = np.arange(source_dtype.limits[0], source_dtype.limits[1] + 1)
        is_exact = np.array_equal(values.astype(target_dtype.numpy), values)
        load = Buffer("A", (), source_dtype)[()]
        assert (strip_range_preserving_casts(load.cast(target_dtype)) is load) == is_exact
        assert (strip_widening_casts(load.cast(target_dtype)) is load) == is_exact


def count_elements(operand, tile_axes):
    """Return the number of distinct elements of `operand` in a tile with extent 2 along each of `tile_axes`."""
    points = (dict(zip(tile_axes, values)) for values in product(range(2), repeat=len(tile_axes)))
    return len({tuple(point.get(var, 0) for var in operand) for point in points})


def test_axis_roles_match_the_elements_that_a_tile_reads():
    axes = [create_axis(name, 2) for name in "ijk"]
    axis_subsets = [
        [var for var, is_used in zip(axes, usage_flags) if is_used] for usage_flags in product((False, True), repeat=3)
    ]
    for operands in product(axis_subsets, repeat=2):
        element_counts = {var: [count_elements(operand, [var]) for operand in operands] for var in axes}
        assert find_exclusive_axes(axes, operands, 0) == [var for var in axes if element_counts[var] == [2, 1]]
        assert find_reuse_pairs(axes, operands) == [
            axis_pair
            for axis_pair in permutations(axes, 2)
            if all(2 in element_counts[var] for var in axis_pair)
            and all(count_elements(operand, axis_pair) < 4 for operand in operands)
        ]


def test_only_sums_of_products_match_and_guards_require_allow_guards():
    k = create_axis("k", 4, "reduce")
    a, b = (Buffer(name, (create_const(4),), INT32)[k] for name in "AB")
    for reducer_kind, value, fill_value in product(("sum", "max"), (a * b, a + b), (None, 0, 1)):
        guards = () if fill_value is None else (k < 3,)
        reduction = create_builtin_reduction(
            reducer_kind, [k], create_select(k < 3, value, fill_value) if guards else value
        )
        is_match = reducer_kind == "sum" and value is a * b and fill_value != 1
        expected = (value, guards) if is_match else None
        assert match_sum_of_products(reduction, strip_widening_casts, allow_guards=True) == expected
        assert match_integer_product(reduction) is (value if is_match and not guards else None)
