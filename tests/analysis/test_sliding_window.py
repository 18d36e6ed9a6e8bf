"""Tests of sliding-window detection, against an enumeration of outputs and taps."""

from itertools import product

import pytest

from texpr.analysis.sliding_window import find_sliding_window, find_static_window
from texpr.ir.constant_folding import fold_at_point
from texpr.ir.dtypes import FLOAT32
from texpr.ir.expr import TRUE, Buffer, create_axis, create_const
from texpr.ir.simplify import simplify_node

OUTPUT_AXIS, TAP_AXIS = create_axis("i", 5), create_axis("k", 3, "reduce")
INPUT_BUFFER = Buffer("X", (create_const(64),), FLOAT32)


@pytest.mark.parametrize("find_window", [find_sliding_window, find_static_window])
def test_window_reads_the_same_element_for_every_output_and_tap(find_window):
    for stride, dilation in product((-2, 1, 2, 3), (-1, 1, 2, 3)):
        load = simplify_node(INPUT_BUFFER[OUTPUT_AXIS * stride + TAP_AXIS * dilation + 20])
        window = find_window([TRUE, load], TAP_AXIS, [OUTPUT_AXIS])
        is_static = min(stride, dilation) == 1 or stride == dilation
        assert (window is not None) == (find_window is find_sliding_window or is_static)
        if window is None:
            continue
        element_indices = []
        for i, k in product(range(5), range(3)):
            element_indices.append(fold_at_point(window.index, {OUTPUT_AXIS: i, TAP_AXIS: k}))
            actual = fold_at_point(window.operands[1].args[0], {window.element_axis: element_indices[-1]})
            assert actual == i * stride + k * dilation + 20
        assert (min(element_indices), max(element_indices)) == (0, window.element_axis.hi)


@pytest.mark.parametrize("find_window", [find_sliding_window, find_static_window])
def test_term_that_also_depends_on_the_tap_alone_is_not_a_window(find_window):
    assert (
        find_window(
            [TRUE, simplify_node(INPUT_BUFFER[OUTPUT_AXIS + TAP_AXIS] * INPUT_BUFFER[TAP_AXIS])],
            TAP_AXIS,
            [OUTPUT_AXIS],
        )
        is None
    )


def test_window_with_an_out_of_bounds_element_is_rejected():
    assert (
        find_sliding_window([TRUE, simplify_node(INPUT_BUFFER[OUTPUT_AXIS + TAP_AXIS + 60])], TAP_AXIS, [OUTPUT_AXIS])
        is None
    )
