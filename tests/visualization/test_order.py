"""`draw_order`, compared with reference loops."""

from itertools import product

import numpy as np
import pytest

import texpr as tx
from tests.visualization.support import create_stencil_schedule, extract_text, parse_markup


def test_draw_order_matches_reference_loops_for_partial_tiles(tmp_path):
    s = create_stencil_schedule()
    s["B"].tile("y", "x", 3, 5)
    tiled_indices = [
        (3 * tile_y + y, 5 * tile_x + x) for tile_y, tile_x, y, x in product(range(3), range(3), range(3), range(5))
    ]
    expected = {
        index: [step] for step, index in enumerate(index for index in tiled_indices if index[0] < 8 and index[1] < 12)
    }
    diagram = s.draw_order("B")
    assert {index: [visit.step for visit in visits] for index, visits in diagram.visits.items()} == expected

    diagram.save(tmp_path / "order.svg")
    step_labels = [
        element
        for element in parse_markup((tmp_path / "order.svg").read_text("utf-8")).iter()
        if (element.text or "").isdigit()
    ]
    step_labels.sort(key=lambda element: (float(element.get("y")), float(element.get("x"))))
    assert [[int(element.text)] for element in step_labels] == [expected[index] for index in sorted(expected)]


def test_draw_order_counts_steps_per_vector_and_per_thread():
    X, k = tx.placeholder((2, 3, 10, 5)), tx.reduce_axis(5, "k")
    s = tx.Schedule(tx.compute((2, 3, 10), lambda n, y, x: tx.sum(X[n, y, x, k], axis=k), name="S"))
    outer_axis, inner_axis = s["S"].split("x", 4)
    s["S"].reorder(outer_axis, k, inner_axis)
    s["S"].vectorize(inner_axis)
    s["S"].parallel("n")
    visits = {index: (visit.thread, visit.step) for index, (visit,) in s.draw_order("S").visits.items()}
    assert visits == {(n, y, x): (n, 3 * y + x // 4) for n, y, x in np.ndindex(2, 3, 10)}


def test_draw_order_shows_wavefront_diagonals_for_symbolic_size():
    n = tx.size("n")
    D = tx.recurrence((n, 5), lambda D, i, j: tx.where((i > 0) & (j > 0), D[i - 1, j] + D[i, j - 1], 1), name="D")
    s = tx.Schedule(D)
    s[D].reorder(s[D].skew("i", "j"), "i")
    s[D].vectorize("i")
    steps = {index: visit.step for index, (visit,) in s.draw_order(D, n=4).visits.items()}
    assert steps == {(i, j): i + j for i, j in np.ndindex(4, 5)}
    assert s.draw_order(D, n=0).visits == {}
    for sizes in ({}, {"n": -1}, {"n": 2.5}, {"n": 4, "m": 4}):
        with pytest.raises(tx.ArgumentError, match="this schedule has n"):
            s.draw_order(D, **sizes)


def test_draw_order_shows_recomputation_only_without_sliding_window():
    s = create_stencil_schedule()
    s["A"].compute_at("B", "y")
    assert [len(s.draw_order("A").visits[y, 0]) for y in range(10)] == [1, 2, 3, 3, 3, 3, 3, 3, 2, 1]
    assert "more than once" in extract_text(s.draw_order("A").svg)
    s["A"].store_root()
    assert [len(visits) for visits in s.draw_order("A").visits.values()] == [1] * 120
