"""Selected ranks, quickselect, prefix sorts and parallel merges, against NumPy's stable sort."""

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import RUNNABLE_HOSTS, assert_arrays_match, generate_array
from texpr import ops


def iterate_slices(dtype, length):
    """Yield random, ordered, periodic and nearly constant slices."""
    rng = np.random.default_rng(length)
    x = generate_array(rng, length, dtype, 0.05)
    yield from (x, np.sort(x), np.sort(x)[::-1].copy(), np.resize(x[:3], length), np.resize(x[:1], length))
    yield (rng.permutation(length) * 7 % 65_000).astype(dtype)
    yield np.where(rng.random(length) < 0.49, x[0], x[-1])


def assert_bits_equal(actual, expected):
    assert actual.dtype == expected.dtype
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64", "float64"])
@pytest.mark.parametrize("define_sort", [ops.sort, ops.argsort])
def test_quickselect_finds_ranks_for_any_length(dtype, define_sort):
    n = tx.size("n")
    X = tx.placeholder((n,), dtype)
    ordered = define_sort(X, name="order")
    s = tx.Schedule([ordered[rank] for rank in (n // 10, (n - 1) // 2, n // 2, n - 1)])
    s["order"].select_ranks()
    s["order"].algorithm("quickselect")
    kernel = tx.build(s, [X], RUNNABLE_HOSTS[dtype == "int64"])
    for length in (1, 2, 255, 257, 1000, 30_001):
        for x in iterate_slices(dtype, length):
            indices = np.argsort(x, kind="stable")[[length // 10, (length - 1) // 2, length // 2, length - 1]]
            assert_bits_equal(np.array(kernel(x)), indices if define_sort is ops.argsort else x[indices])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "uint16", ml_dtypes.bfloat16, "float32"])
@pytest.mark.parametrize("is_descending", [False, True])
def test_pruned_network_keeps_exact_values(dtype, is_descending):
    x = generate_array(np.random.default_rng(1), (200, 25), dtype, 0.4)
    X = tx.placeholder(x.shape, dtype)
    schedule = tx.auto_schedule(ops.sort(X, descending=is_descending)[:, 11:13])
    assert "select_ranks" in schedule.script()
    keys = x.astype("float64")
    indices = (
        24 - np.argsort(keys[:, ::-1], kind="stable")[:, ::-1] if is_descending else np.argsort(keys, kind="stable")
    )
    assert_bits_equal(tx.build(schedule, [X])(x), np.take_along_axis(x, indices[:, 11:13], 1))


def test_median_of_long_rows_uses_quickselect():
    x = np.random.default_rng(0).standard_normal((5, 20_000), "float32")
    x[3, 77] = np.nan
    X = tx.placeholder(x.shape)
    schedule = tx.auto_schedule(ops.median(X, 1))
    assert "quickselect" in schedule.script()
    assert_arrays_match(tx.build(schedule, [X])(x), np.median(x, 1))


def test_select_ranks_rejects_a_sort_that_is_read_in_full():
    s = tx.Schedule(ops.sort(tx.placeholder((100,)), name="order") + 1)
    with pytest.raises(tx.ScheduleError, match="no more than 32 ranks"):
        s["order"].select_ranks()
    with pytest.raises(tx.ScheduleError, match=r"select_ranks\(\) first"):
        s["order"].algorithm("quickselect")


@pytest.mark.parametrize(("dtype", "thread_count"), [("float64", 1), ("float64", 5), ("int64", 2), ("uint64", 1)])
def test_prefix_sort_orders_keys_that_differ_only_in_low_bits(dtype, thread_count):
    X = tx.placeholder((tx.size("n"),), dtype)
    s = tx.Schedule(ops.argsort(X, name="order"))
    s["order"].algorithm("prefixes", lanes=8, threads=thread_count)
    kernel = tx.build(s, [X])
    assert kernel(np.zeros(0, dtype)).size == 0
    for length in (1, 9, 100, 5000):
        for x in iterate_slices(dtype, length):
            low_bits = np.random.default_rng(0).integers(0, 50, length, "uint64")
            for keys in (x, (np.resize(x[:4], length).view("uint64") ^ low_bits).view(dtype)):
                assert_arrays_match(kernel(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize(("dtype", "thread_count"), [("float32", 1), ("uint32", 3), ("int64", 2), ("float16", 1)])
@pytest.mark.parametrize("define_sort", [ops.sort, ops.argsort])
def test_partitioned_sort_is_stable_for_any_length(dtype, thread_count, define_sort):
    X = tx.placeholder((tx.size("n"),), dtype)
    s = tx.Schedule(define_sort(X, name="order"))
    s["order"].algorithm("merge", lanes=8, threads=thread_count, partition=1)
    kernel = tx.build(s, [X], RUNNABLE_HOSTS[dtype == "int64"])
    for length in (1, 256, 257, 777, 20_003):
        for x in iterate_slices(dtype, length):
            indices = np.argsort(x, kind="stable")
            assert_arrays_match(kernel(x), indices if define_sort is ops.argsort else x[indices])


@pytest.mark.parametrize(("width", "dtype"), [(3, "uint8"), (5, "uint8"), (3, "float32"), (5, "int16")])
def test_median_filter_matches_sorted_windows(width, dtype):
    x = generate_array(np.random.default_rng(width), (43, 150), dtype, 0.1)
    X = tx.placeholder(x.shape, dtype)
    shape = (*(extent - width + 1 for extent in x.shape), width**2)
    windows = tx.compute(shape, lambda i, j, k: X[i + k // width, j + k % width])
    expected = np.sort(np.lib.stride_tricks.sliding_window_view(x, (width, width)).reshape(shape))[..., width**2 // 2]
    assert_arrays_match(tx.build(ops.sort(windows)[..., width**2 // 2], [X])(x), expected)
