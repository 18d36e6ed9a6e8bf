"""Tests of `ops.einsum` and `ops.conv`."""

from functools import partial

import numpy as np
import pytest

import texpr as tx
from tests.support import check_all_schedules, create_float32_array, generate_normal, select_random_cases
from texpr import ops


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,kj", [(20, 30), (25, 30)]),
        ("ii->i", [(4, 4)]),
        ("b...i,...i->b...", [(2, 3, 4, 5), (1, 5)]),
        ("i,ij,j->", [(3,), (3, 4), (4,)]),
        ("ba", [(2, 3)]),
    ],
)
def test_einsum_matches_numpy(subscripts, shapes):
    arrays = [generate_normal(*shape) for shape in shapes]
    check_all_schedules(lambda *xs: ops.einsum(subscripts, *xs), arrays, np.einsum(subscripts, *arrays), 1e-5)


@pytest.mark.parametrize("seed", select_random_cases(range(16)))
def test_conv_matches_reference(seed):
    rng = np.random.default_rng(seed)
    rank, group_count, channels_per_group, filters_per_group = (
        int(rng.choice(options)) for options in ([1, 2, 2, 3], [1, 1, 3], [1, 4, 35], [1, 5, 18])
    )
    stride, pad_width, dilation = (int(rng.integers(min_value, 3)) for min_value in (1, 0, 1))
    x, w = (
        generate_normal(2, group_count * channels_per_group, *rng.integers(5, 40 // rank, rank)),
        generate_normal(group_count * filters_per_group, channels_per_group, *rng.integers(1, 4, rank)),
    )
    bias, padded_input = (
        generate_normal(len(w)),
        np.pad(x, [(0, 0)] * 2 + [(pad_width, pad_width)] * rank).astype("float64"),
    )
    output_extents = [(n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(padded_input.shape[2:], w.shape[2:])]
    expected = np.zeros((2, len(w), *output_extents))
    for f, c, *taps in np.ndindex(w.shape):
        window = (
            slice(tap * dilation, tap * dilation + (output_extent - 1) * stride + 1, stride)
            for tap, output_extent in zip(taps, output_extents)
        )
        expected[:, f] += w[f, c, *taps] * padded_input[:, f // filters_per_group * channels_per_group + c, *window]
    check_all_schedules(
        lambda X, W: ops.conv(X, W, None, stride, pad_width, dilation, group_count),
        [x, w],
        create_float32_array(expected),
        1e-4,
    )
    check_all_schedules(
        lambda X: ops.conv(X, w, bias, stride, pad_width, dilation, group_count),
        [x],
        create_float32_array((expected.T + bias[:, None]).T),
        1e-4,
    )


def test_int8_conv_with_float32_bias_returns_float32():
    x, w, bias = np.full((1, 1, 3), 100, "int8"), np.full((1, 1, 3), 100, "int8"), create_float32_array([0.5])
    check_all_schedules(ops.conv, [x, w, bias], create_float32_array([[[30000.5]]]))


@pytest.mark.parametrize(
    ("subscripts", "shapes"), [("ii->i", [(3, 1)]), ("ii", [(1, 3)]), ("i,iji", [(3,), (1, 2, 3)])]
)
def test_einsum_rejects_broadcasting_within_one_operand(subscripts, shapes):
    with pytest.raises(tx.DefinitionError, match="repeats the label i"):
        ops.einsum(subscripts, *map(tx.placeholder, shapes))


def test_einsum_broadcasts_diagonal_against_another_operand():
    check_all_schedules(
        partial(ops.einsum, "ii,i->i"),
        [create_float32_array([[2]]), create_float32_array([1, 2, 3])],
        create_float32_array([2, 4, 6]),
    )
