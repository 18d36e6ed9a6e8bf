"""Tests of `tx.recurrence`: definitions, dependence checks and schedules."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, check_all_schedules, create_float32_array, select_random_cases
from texpr import ops
from texpr.analysis import isl
from texpr.limits import MAX_ISL_OPERATIONS

rng = np.random.default_rng(0)


def test_integral_image_matches_cumsum():
    def define_integral_image(X):
        def compute_element(S, i, j):
            def read_padded_element(y, x):
                return tx.where((y >= 0) & (x >= 0), S[y, x], 0)

            return (
                X[i, j]
                + read_padded_element(i - 1, j)
                + read_padded_element(i, j - 1)
                - read_padded_element(i - 1, j - 1)
            )

        return tx.recurrence(X.shape, compute_element, "int32")

    x = rng.integers(0, 255, (19, 37), "uint8")
    check_all_schedules(define_integral_image, [x], x.cumsum(0).cumsum(1).astype("int32"))


def define_first_order_filter(X):
    return tx.recurrence(X.shape, lambda Y, t, c: X[t, c] + tx.where(t > 0, Y[t - 1, c] * 0.9, 0), name="Y")


def test_filter_vectorizes_channel_axis_but_not_carried_axis():
    x = rng.standard_normal((50, 21)).astype("float32")
    expected = x.copy()
    for t in range(1, 50):
        expected[t] += expected[t - 1] * create_float32_array(0.9)
    X = tx.placeholder(x.shape)
    s = tx.Schedule(define_first_order_filter(X))
    with pytest.raises(tx.ScheduleError) as exception_info:
        s["Y"].vectorize("t")
    assert str(exception_info.value).splitlines()[:2] == [
        "cannot vectorize axis t of Y",
        "  Y[1, 0] reads Y[0, 0], which the same vector would write.",
    ]
    assert 'Legal instead: s["Y"].vectorize("c")' in str(exception_info.value)
    s["Y"].vectorize(s["Y"].split("c", 8)[1])
    assert "<8 x float>" in tx.build(s, [X]).listing()
    assert_arrays_match(tx.build(s, [X])(x), expected)
    check_all_schedules(define_first_order_filter, [x], expected)


def define_edit_distances(A, B):
    def compute_element(D, i, j):
        min_cost = tx.minimum(tx.minimum(D[i - 1, j], D[i, j - 1]) + 1, D[i - 1, j - 1] + (A[i - 1] != B[j - 1]))
        return tx.where((i > 0) & (j > 0), min_cost, (i + j).astype("int32"))

    return tx.recurrence((A.shape[0] + 1, B.shape[0] + 1), compute_element, "int32", name="D")


def compute_reference_edit_distances(a, b):
    distances = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1)).astype("int32")
    for i, j in np.ndindex(len(a), len(b)):
        distances[i + 1, j + 1] = min(
            distances[i, j + 1] + 1, distances[i + 1, j] + 1, distances[i, j] + (a[i] != b[j])
        )
    return distances


@pytest.mark.parametrize("sequence_lengths", [(23, 40), (tx.size("n"), tx.size("m"))])
@pytest.mark.parametrize("primitive", ["vectorize", "parallel"])
def test_suggested_skew_parallelizes_edit_distance(sequence_lengths, primitive):
    A, B = (tx.placeholder((n,), "uint8") for n in sequence_lengths)
    s = tx.Schedule(define_edit_distances(A, B))
    with pytest.raises(tx.ScheduleError, match=r"D\[1, 1\] reads D\[1, 0\]") as exception_info:
        getattr(s["D"], primitive)("j")
    exec(str(exception_info.value).split("Legal instead: ")[1].rstrip("."), {"s": s})
    assert [axis.name for axis in s["D"].axes] == ["j.skewed", "i"] and f"for i in {primitive}" in tx.lower(s)
    a, b = rng.integers(0, 4, 23, "uint8"), rng.integers(0, 4, 40, "uint8")
    assert_arrays_match(tx.build(s, [A, B])(a, b), compute_reference_edit_distances(a, b))


def test_illegal_reorder_error_suggests_legalizing_skew():
    R = tx.recurrence((6, 7), lambda R, i, j: tx.where((i > 0) & (j < 6), R[i - 1, j + 1] + j, 1), "int64", name="R")
    s = tx.Schedule(R)
    with pytest.raises(tx.ScheduleError, match="would be computed after it"):
        s[R].tile("i", "j", 2, 2)
    with pytest.raises(tx.ScheduleError, match=r"R\[1, 0\] reads R\[0, 1\]") as exception_info:
        s[R].reorder("j", "i")
    exec(str(exception_info.value).split("Legal instead: ")[1].rstrip("."), {"s": s})
    assert [axis.name for axis in s[R].axes] == ["j.skewed", "i"]
    assert_arrays_match(tx.build(s, [])(), tx.evaluate(R, {}))


@pytest.mark.parametrize(
    ("compute_element", "error_pattern"),
    [
        (lambda R, i: tx.where(i < 4, R[i + 1], 0), r"R\[0\] reads R\[1\]"),
        (lambda R, i: R[i], r"R\[0\] reads R\[0\]"),
        (lambda R, i: R[i - 1], "out of bounds"),
        (lambda R, i: R[tx.clip(tx.placeholder((5,), "int64")[i], 0, 4)], "not proved to precede"),
        (lambda R, i: (R * 2)[0], "one element at a time"),
        (lambda R, i: np.float64(1), "float64, wider than its dtype float32"),
    ],
)
def test_invalid_recurrence_is_rejected_at_definition(compute_element, error_pattern):
    with pytest.raises(tx.DefinitionError, match=error_pattern):
        tx.recurrence((5,), compute_element, name="R")


def test_coupled_recurrence_reduces_over_previous_elements():
    def compute_element(state, n):
        (catalan_values, parity), k = state, tx.reduce_axis(12)
        value = tx.where(n == 0, 1, tx.sum(catalan_values[k] * catalan_values[n - 1 - k], k, where=k < n))
        return value, tx.where(n > 0, parity[n - 1], False) ^ (value % 2 == 1)

    catalan_numbers = np.array([1, 1, 2, 5, 14, 42, 132, 429, 1430, 4862, 16796, 58786])
    check_all_schedules(
        lambda: tx.recurrence((12,), compute_element, ("int64", "bool")),
        [],
        (catalan_numbers, np.cumsum(catalan_numbers) % 2 == 1),
    )


def test_recurrence_footprint_covers_full_carried_axis():
    X = tx.placeholder((30, 12))
    Y = define_first_order_filter(X)
    s = tx.Schedule(tx.compute(X.shape, lambda t, c: Y[t, c] * 2, name="Z"))
    s["Y"].compute_at("Z", s["Z"].tile("t", "c", 10, 4)[1])
    assert s.explain()["Y"].footprint == (30, 4)


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_cumsum_matches_numpy(axis, dtype):
    x = rng.integers(-100, 100, (33, 21)).astype(dtype)
    check_all_schedules(lambda X: ops.cumsum(X, axis), [x], x.cumsum(axis))


@pytest.mark.parametrize("is_speculated", [False, True])
def test_running_maximum_updates_state_once_when_speculation_fails_on_nan(is_speculated):
    x = create_float32_array([3, 1, 8, 2, np.nan, 9, 4])
    X = tx.placeholder(x.shape)

    def compute_element(state, i):
        (running_maximum, update_count), is_first_element = state, i == 0
        return tx.where(is_first_element, X[i], tx.maximum(running_maximum[i - 1], X[i])), tx.where(
            is_first_element, 0, update_count[i - 1] + 1
        )

    s = tx.Schedule(tx.recurrence(x.shape, compute_element, ("float32", "int32"), name="R"))
    if is_speculated:
        s["R"].speculate("i")
    assert_arrays_match(tx.build(s, [X])(x), (np.maximum.accumulate(x), np.arange(7, dtype="int32")))


def test_exceeding_isl_operation_limit_rejects_schedule_and_emits_bounds_check():
    s, X = tx.Schedule(define_first_order_filter(tx.placeholder((50, 21)))), tx.placeholder((9,))

    def lower_definition():
        return tx.lower(tx.compute((9,), lambda i: X[i - i // 3 - i // 4]))

    assert "BoundsError" not in lower_definition()
    context = isl._get_context()
    context.set_max_operations(20)
    try:
        with pytest.raises(tx.ScheduleError, match="within its budget"):
            s["Y"].vectorize("c")
        assert "BoundsError" in lower_definition()
    finally:
        context.set_max_operations(MAX_ISL_OPERATIONS)


def test_scan_with_two_symbolic_batch_axes_is_scheduled():
    X, x = tx.placeholder((tx.size("n"), tx.size("m"), 17), "int32"), np.arange(102, dtype="int32").reshape(2, 3, 17)
    Y = tx.recurrence(X.shape, lambda state, a, b, i: X[a, b, i] + tx.where(i > 0, state[a, b, i - 1], 0), "int32")
    np.testing.assert_array_equal(tx.build(Y, [X])(x), x.cumsum(-1))


@pytest.mark.parametrize("sequence_lengths", select_random_cases([(70, 100), (131, 64), (65, 200)]))
def test_auto_schedule_stores_edit_distance_diagonals_contiguously(sequence_lengths):
    a, b = (rng.integers(0, 4, n, "uint8") for n in sequence_lengths)
    expected = compute_reference_edit_distances(a, b)
    check_all_schedules(define_edit_distances, [a, b], expected)
    check_all_schedules(lambda A, B: define_edit_distances(A, B)[-1, -1], [a, b], expected[-1, -1])
    inputs = [tx.placeholder((n,), "uint8") for n in sequence_lengths]
    s = tx.auto_schedule(define_edit_distances(*inputs)[-1, -1])
    assert s.explain()["D"].buffer_shape == (sum(sequence_lengths) + 1, min(sequence_lengths) + 1)
    assert "masked.gather" not in tx.build(s, inputs).listing()


def test_auto_schedule_vectorizes_rows_that_depend_only_on_previous_rows():
    def define_seam_costs(E):
        def compute_cost(C, y, b, x):
            previous_row = [C[y - 1, b, tx.clip(x + dx, 0, 69)] for dx in (-1, 0, 1)]
            return E[y, b, x] + tx.where(
                y > 0, tx.minimum(tx.minimum(previous_row[0], previous_row[1]), previous_row[2]), 0
            )

        return tx.recurrence(E.shape, compute_cost, "int32", name="C")

    energy = rng.integers(0, 9, (40, 3, 70), "int32")
    expected = energy.copy()
    for y in range(1, 40):
        previous_row = np.pad(expected[y - 1], [(0, 0), (1, 1)], "edge")
        expected[y] += np.min([previous_row[:, :-2], previous_row[:, 1:-1], previous_row[:, 2:]], 0)
    check_all_schedules(define_seam_costs, [energy], expected)
    assert 'vectorize("x.inner")' in tx.auto_schedule(define_seam_costs(tx.placeholder(energy.shape, "int32"))).script()


def test_skew_storage_rejects_repeated_axis_and_second_skew():
    A, B = tx.placeholder((5,), "uint8"), tx.placeholder((7,), "uint8")
    stage = tx.Schedule(define_edit_distances(A, B) + 1)["D"]
    with pytest.raises(tx.ScheduleError, match=r"outer=inner=.*: the axes must differ"):
        stage.skew_storage("i", "i")
    assert stage.skew_storage("i", "j", -2) == "j.skewed"
    assert stage.schedule.explain()["D"].buffer_shape == (6, 18)
    with pytest.raises(tx.ScheduleError, match="twice"):
        stage.skew_storage("j.skewed", "i")
