"""Non-contiguous arguments are read in place, and give the results of their contiguous copies."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import texpr as tx
from tests.guard_pages import copy_with_guard_pages
from tests.support import assert_arrays_match, select_random_cases
from texpr import ops
from texpr.driver import host_kernel

VIEWS = {
    "fortran_order": lambda x: x.T,
    "rotated_axes": lambda x: x.transpose(2, 0, 1),
    "crop": lambda x: x[1:, 2:, 3:],
    "stepped_rows": lambda x: x[:, ::2],
    "reversed_rows": lambda x: x[::-1, ::-1],
    "reversed_columns": lambda x: x[..., ::-1],
    "stepped_columns": lambda x: x[..., ::2],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, None, -1].T, x.shape),
    "overlapping_windows": lambda x: sliding_window_view(x[-9:, -3:].reshape(9, -1), 90, 1),
}
FUNCTIONS = {
    "increment": (lambda x: x + 1,) * 2,
    "column_maxima": (lambda x: x.max(1),) * 2,
    "row_maxima": (lambda x: x.max(2),) * 2,
    "sort": (ops.sort, np.sort),
    "padded_pool": (
        lambda x: ops.max_pool(x, (3, 3), 2, 1),
        lambda x: sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))[:, ::2, ::2].max((3, 4)),
    ),
}


def create_array(dtype, shape=(53, 53, 61)):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


@pytest.fixture
def variant_requests(monkeypatch):
    requests, load_executable = [], host_kernel.load_executable
    monkeypatch.setattr(
        host_kernel, "load_executable", lambda request: requests.append(request) or load_executable(request)
    )
    return requests


@pytest.mark.parametrize("view_name", VIEWS)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_view_gives_the_result_of_its_copy(view_name, dtype, variant_requests):
    function_names = np.random.default_rng(len(view_name)).permutation(list(FUNCTIONS)).tolist()
    for function_name in select_random_cases(function_names):
        define_result, compute_expected = FUNCTIONS[function_name]
        function = tx.jit(define_result)
        for at_end in (False, True):
            view = VIEWS[view_name](copy_with_guard_pages(create_array(dtype), at_end=at_end))
            assert_arrays_match(function(view), compute_expected(view))
    assert variant_requests


def test_large_view_is_not_copied():
    view, function = create_array("float32", (1000, 1000))[5:, 7:].T, tx.jit(lambda x: x.max(0))
    function(view)
    tracemalloc.start()
    result = function(view)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < view.nbytes // 20
    assert_arrays_match(result, view.max(0))


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_many_row_strides_share_one_variant(variant_requests, is_symbolic):
    X = tx.placeholder((tx.size("m"), tx.size("n")) if is_symbolic else (200, 150))
    kernel = tx.build([X.sum(1), X.T * 2, X @ X.T], [X])
    for row_length in (151, 152, 512, 160, 999):
        for step in (1, -1):
            view = create_array("float32", (200, row_length))[::step, :150]
            assert_arrays_match(kernel(view), (view.sum(1), view.T * 2, view @ view.T))
    assert len(variant_requests) == 4  # There are two constant layouts, and one variant for each sign of the stride.


def test_small_view_is_copied_without_compiling(variant_requests):
    view = create_array("float32", (30, 20)).T
    assert_arrays_match(tx.jit(lambda x: x * 2)(view), view * 2)
    assert not variant_requests


def test_out_may_overlap_a_strided_input():
    x, X = create_array("float32", (300, 300)), tx.placeholder((300, 300))
    expected = x.T + 1
    tx.build(X + 1, [X])(x.T, out=x)
    assert_arrays_match(x, expected)


def test_explicit_schedule_is_kept_for_a_crop(variant_requests):
    X = tx.placeholder((300, 200))
    s = tx.Schedule(ops.sum(X, 1, name="total"))
    s["total"].parallel("i0")
    view = create_array("float32", (300, 300))[:, 50:250]
    assert_arrays_match(tx.build(s, [X])(view), view.sum(1))
    assert [request.schedule_json for request in variant_requests] == [s.to_json()]
