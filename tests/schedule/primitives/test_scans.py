"""Scans and private scatters, against sequential loops."""

from itertools import accumulate

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, check_all_schedules, generate_normal
from texpr import ops

STEPS = {
    "sum": lambda xp, state, x: state + x,
    "difference": lambda xp, state, x: x - state,
    "maximum": lambda xp, state, x: xp.maximum(x, state),
    "reset": lambda xp, state, x: xp.where(x > 2, x, state + x),
    "sign_flip": lambda xp, state, x: xp.where(x > 0, -state, state) + 1,
    "forward_fill": lambda xp, state, x: xp.where(x == 0, state, x),
}


def define_recurrence(X, compute_step):
    return tx.recurrence(
        X.shape, lambda y, t: tx.where(t > 0, compute_step(tx, y[t - 1], X[t]), X[t]), X.dtype, name="y"
    )


def compute_recurrence(x, compute_step):
    with np.errstate(all="ignore"):
        return np.array(list(accumulate(x, lambda state, value: compute_step(np, state, value))), x.dtype)


def build_scan(dtype, compute_step, **options):
    X = tx.placeholder((tx.size("n"),), dtype)
    s = tx.Schedule(define_recurrence(X, compute_step))
    s["y"].algorithm("scan", **options)
    return tx.build(s, [X])


@pytest.mark.parametrize("step_name", STEPS)
@pytest.mark.parametrize(("dtype", "lanes", "threads"), [("float32", 8, 1), ("int16", 16, 3), ("float64", 4, 2)])
def test_scan_matches_sequential_loop(step_name, dtype, lanes, threads):
    kernel = build_scan(dtype, STEPS[step_name], lanes=lanes, threads=threads)
    for length in (0, 1, 2, 9, 33, 2049, 5000):
        x = np.random.default_rng(length).integers(-3, 4, length).astype(dtype)
        assert_arrays_match(kernel(x), compute_recurrence(x, STEPS[step_name]))


@pytest.mark.parametrize("threads", [1, 4])
def test_linear_scan_keeps_defined_results_near_nonfinite_values(threads):
    x = np.ones(10_000, "float32")
    x[[100, 3000, 3001, 9000]], x[[200, 2999, 3500]] = (np.nan, np.inf, -np.inf, np.nan), 3
    assert_arrays_match(
        build_scan("float32", STEPS["reset"], threads=threads)(x), compute_recurrence(x, STEPS["reset"])
    )

    def compute_growth(xp, state, value):
        return state * np.float32(1e10) + value

    x = np.zeros(10_000, "float32")  # The composed scale overflows, although the state stays 0.
    x[-3] = 1
    assert_arrays_match(
        build_scan("float32", compute_growth, threads=threads)(x), compute_recurrence(x, compute_growth)
    )


def test_scan_rejects_a_nonlinear_recurrence():
    with pytest.raises(tx.ScheduleError, match="associative or linear"):
        build_scan("float32", lambda xp, state, x: state * state + x)


@pytest.mark.parametrize("shape", [(300_000,), (3, 1001)])
def test_automatic_cumsum_is_one_scan(shape):
    x, X = generate_normal(*shape), tx.placeholder(shape)
    schedule = tx.auto_schedule(ops.cumsum(X, -1))
    assert [stage.name for stage in schedule.stages] == ["cumsum"]
    assert_arrays_match(tx.build(schedule, [X])(x), np.cumsum(x, -1, "float64").astype("float32"), 1e-6)


@pytest.mark.parametrize("options", [{"copies": 4}, {"parts": 3}, {"parts": 2, "copies": 3, "lanes": 8}])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_private_scatter_adds_every_update_and_checks_bounds(options, dtype):
    n = tx.size("n")
    inputs = [tx.placeholder((7,), dtype), tx.placeholder((n,), "int32"), tx.placeholder((n,), dtype)]
    s = tx.Schedule(ops.scatter_add(*inputs, name="totals"))
    s["totals"].algorithm("private", **options)
    kernel, rng = tx.build(s, inputs), np.random.default_rng(0)
    for length in (0, 1, 5, 1000):
        initial_values, indices = np.arange(7, dtype=dtype), rng.integers(-7, 7, length, "int32")
        expected, updates = initial_values.copy(), rng.integers(-9, 9, length).astype(dtype)
        np.add.at(expected, indices, updates)
        assert_arrays_match(kernel(initial_values, indices, updates), expected)
    indices[-2] = 7
    with pytest.raises(tx.BoundsError):
        kernel(initial_values, indices, updates)


def test_automatic_histograms_and_row_scatters():
    rng = np.random.default_rng(0)
    bins, rows = rng.integers(0, 50, 100_003), rng.integers(-9, 9, (100_003, 5)).astype("float32")
    expected_sums = np.zeros((50, 5), "float32")
    np.add.at(expected_sums, bins, rows)
    check_all_schedules(
        lambda bins, rows: [
            ops.bincount(bins, 50),
            ops.scatter_add(ops.zeros((50, 5), "float32"), ops.broadcast_to(bins[:, None], rows.shape), rows),
        ],
        [bins, rows],
        (np.bincount(bins), expected_sums),
    )
