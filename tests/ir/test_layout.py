"""Tests of offsets and strides, against an enumeration of the elements of NumPy arrays."""

import numpy as np
import pytest

from texpr.ir.affine import get_affine_form
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.dtypes import INT64
from texpr.ir.expr import Buffer, create_axis, create_const, get_size_variable
from texpr.ir.layout import (
    StridedLayout,
    compute_row_major_offset,
    compute_row_major_strides,
    estimate_stride,
    split_lane_offsets,
)
from texpr.ir.simplify import simplify_node

OFFSETS = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize("view", [OFFSETS, OFFSETS.T, OFFSETS[:, ::-1, 1::2], np.broadcast_to(OFFSETS[1, 1], (2, 4))])
def test_strided_offsets_match_numpy_views(view):
    axes = [create_axis(f"i{dim}", extent) for dim, extent in enumerate(view.shape)]
    layout = StridedLayout([stride // view.itemsize for stride in view.strides], create_const(int(view.flat[0])))
    for index, expected in np.ndenumerate(view):
        assert fold_at_point(layout.compute_offset(axes), dict(zip(axes, index))) == expected


def test_row_major_offsets_with_symbolic_extents_and_split_indices_match_numpy():
    n, i, t = get_size_variable("n"), create_axis("i", 2), create_axis("t", 12)
    indices = [simplify_node(index) for index in (i, t // n, t % n)]
    offset = compute_row_major_offset(indices, [create_const(2), create_const(3), n])
    for (row, column), expected in np.ndenumerate(OFFSETS.reshape(2, 12)):
        assert fold_at_point(offset, {n: 4, i: row, t: column}) == expected
    assert compute_row_major_strides(OFFSETS.shape) == tuple(stride // OFFSETS.itemsize for stride in OFFSETS.strides)


@pytest.mark.parametrize("compute_index", [lambda j: j * 3, lambda j: 9 - j, lambda j: j % 5 * 2, lambda j: j * j])
def test_strides_and_lane_offsets_match_enumerated_offsets(compute_index):
    i, j = create_axis("i", 4), create_axis("j", 8)
    affine_form = get_affine_form(simplify_node(i * 100 + compute_index(j)))
    expected = [200 + compute_index(lane) for lane in range(8)]
    base_offset, lane_offsets = split_lane_offsets(affine_form, j, 8)
    assert [fold_at_point(base_offset.to_node(), {i: 2}) + lane_offset for lane_offset in lane_offsets] == expected
    assert estimate_stride(affine_form, j, lambda variables: dict.fromkeys(variables, 2)) == expected[3] - expected[2]


def test_data_dependent_stride_is_none():
    j = create_axis("j", 8)
    affine_form = get_affine_form(simplify_node(Buffer("indices", (create_const(8),), INT64)[j]))
    assert estimate_stride(affine_form, j, lambda variables: dict.fromkeys(variables, 2)) is None
