"""`draw_footprint`, compared with explicit index sets."""

from itertools import product

import pytest

import texpr as tx
from tests.visualization.support import create_stencil_schedule, extract_text
from texpr import ops


def create_index_set(*ranges):
    return set(product(*ranges))


@pytest.mark.parametrize(("output_row", "tile_index"), [(0, 0), (20, 1), (55, 3)])
def test_pool_footprint_excludes_padding_and_tail_iterations(output_row, tile_index):
    X = tx.placeholder((1, 64, 112, 112), name="X")
    s = tx.Schedule(ops.max_pool(X, (3, 3), 2, 1, name="Y"))
    outer_axis, _ = s["Y"].split("i3", 16)
    diagram = s.draw_footprint("Y", outer_axis, at={"i1": 7, "i2": output_row, outer_axis: tile_index})
    columns = range(16 * tile_index, min(16 * tile_index + 16, 56))
    window_indices = {
        (0, 7, 2 * output_row + dy, 2 * w + dx) for w in columns for dy in (-1, 0, 1) for dx in (-1, 0, 1)
    }
    assert diagram.computed == {"Y": create_index_set([0], [7], [output_row], columns)}
    assert diagram.read == {"X": {index for index in window_indices if min(index) >= 0}}
    assert f"Y[0, 7, {output_row}, {columns.start}:{columns.stop}]" in extract_text(diagram.svg)


@pytest.mark.parametrize(
    ("tile_index", "row_index", "expected_rows"), [(0, 0, [0, 1, 2]), (0, 3, [5]), (1, 0, [4, 5, 6]), (1, 1, [7])]
)
def test_sliding_window_footprint_contains_only_new_rows(tile_index, row_index, expected_rows):
    s = create_stencil_schedule()
    tile_axis, row_axis = s["B"].split("y", 4)
    s["A"].compute_at("B", row_axis)
    s["A"].store_at("B", tile_axis)
    diagram, y, column_indices = (
        s.draw_footprint("B", row_axis, {tile_axis: tile_index, row_axis: row_index}),
        4 * tile_index + row_index,
        range(12),
    )
    assert diagram.computed == {
        "A": create_index_set(expected_rows, column_indices),
        "B": create_index_set([y], column_indices),
    }
    assert diagram.read == {
        "X": create_index_set({*expected_rows, *(index + 2 for index in expected_rows)}, column_indices),
        "A": create_index_set(range(y, y + 3), column_indices),
    }


def test_channels_last_footprint_shows_spatial_axes():
    s = tx.Schedule(ops.max_pool(tx.placeholder((1, 40, 40, 2)), (3, 3), 2, channels_last=True, name="Y"))
    assert "axes 1 and 2 are drawn" in extract_text(s.draw_footprint("Y", s["Y"].tile("i1", "i2", 3, 4)[1]).svg)


def test_draw_footprint_accepts_lowered_loop_names():
    s = create_stencil_schedule()
    s["A"].compute_at("B", "y")
    assert "for y_1 in" in tx.lower(s)
    assert s.draw_footprint("A", "y", {"y": 5, "y_1": 2}).computed == {"A": create_index_set([7], range(12))}


def test_matmul_reduction_step_footprint_is_outer_product():
    A, B, k = tx.placeholder((512, 512), name="A"), tx.placeholder((512, 512), name="B"), tx.reduce_axis(512, "k")
    s = tx.Schedule(tx.compute((512, 512), lambda i, j: tx.sum(A[i, k] * B[k, j], axis=k), name="C"))
    row_tile_axis, column_tile_axis, row_axis, column_axis = s["C"].tile("i", "j", 4, 8)
    s["C"].reorder(row_tile_axis, column_tile_axis, k, row_axis, column_axis)
    diagram = s.draw_footprint("C", k, {row_tile_axis: 1, column_tile_axis: 2, k: 9})
    assert diagram.read == {"A": create_index_set(range(4, 8), [9]), "B": create_index_set([9], range(16, 24))}
    assert diagram.computed == {"C": create_index_set(range(4, 8), range(16, 24))}


def test_footprint_of_data_dependent_index_covers_entire_axis():
    T, indices = tx.placeholder((10_000, 4), name="T"), tx.placeholder((6,), "int32", name="indices")
    diagram = tx.Schedule(tx.compute((6, 4), lambda i, j: T[indices[i], j], name="G")).draw_footprint("G", "i")
    assert diagram.read == {"indices": {(2,)}, "T": create_index_set([None], range(4))}
    assert "read at data-dependent indices" in extract_text(diagram.svg) and len(diagram.svg) < 10_000


def test_sort_footprint_covers_entire_slice():
    s = tx.Schedule(ops.sort(tx.placeholder((3, 40), name="X"), name="S"))
    assert s.draw_footprint("S", "i0").read["X"] == create_index_set([1], range(40))
    with pytest.raises(tx.ScheduleError, match="order of a sort or a scatter is data-dependent"):
        s.draw_order("S")
