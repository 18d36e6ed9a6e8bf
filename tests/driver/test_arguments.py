"""Calling a host kernel: array layouts, `out`, threads and memory."""

import gc
import multiprocessing
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import ROOT, assert_arrays_match, check_all_schedules, create_float32_array
from texpr import ops


@pytest.fixture(scope="module")
def flip_kernel():
    X = tx.placeholder((6, 20), name="X")
    return tx.build(tx.compute(X.shape, lambda i, j: X[5 - i, 19 - j] + 1, name="Y"), [X])


@pytest.fixture(scope="module")
def parallel_sort_case():
    X = tx.placeholder((64, 3000), name="X")
    s = tx.Schedule(ops.sort(X, name="Y"))
    s["Y"].parallel("i0")
    x = np.random.default_rng(0).standard_normal(X.shape).astype("float32")
    return tx.build(s, [X]), x, np.sort(x)


def create_input():
    return np.arange(120, dtype="float32").reshape(6, 20)


class DLPackOnlyTensor:
    """A tensor that implements only the DLPack protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_indices_are_64_bit():
    check_all_schedules(lambda: tx.compute((40,), lambda i: i * 10**9), [], np.arange(40) * 10**9)


def test_kernel_indexes_tensor_with_over_two_billion_elements():
    x = np.zeros(2**31 + 77, "uint8")  # The pages of `x` are not resident until they are written.
    x[2**31 + 5] = 9
    X = tx.placeholder(x.shape, "uint8")
    argmax_index, tail_slice, strided_slice = tx.build([ops.argmax(X), X[-100:], X[5 :: 2**28]], [X])(x)
    assert argmax_index == 2**31 + 5
    assert_arrays_match((tail_slice, strided_slice), (x[-100:], x[5 :: 2**28]))


def create_unaligned_copy(x):
    unaligned_copy = np.zeros(x.nbytes + 1, "uint8")[1:].view(x.dtype).reshape(x.shape)
    unaligned_copy[...] = x
    return unaligned_copy


LAYOUTS = {
    "reversed": lambda x: x[::-1, ::-1],
    "offset": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "broadcast": lambda x: np.broadcast_to(x[2], x.shape),
    "fortran": np.asfortranarray,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": create_unaligned_copy,
    "byte-swapped": lambda x: x.astype(">f4"),
    "subclass": lambda x: x.view(np.recarray),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_of_any_layout_matches_contiguous_copy(flip_kernel, layout):
    x = LAYOUTS[layout](create_input())
    assert_arrays_match(flip_kernel(x), create_float32_array(x.tolist())[::-1, ::-1] + 1)


@pytest.mark.parametrize("layout", ["reversed", "offset", "fortran", "unaligned", "byte-swapped"])
def test_out_accepts_any_layout(flip_kernel, layout):
    out = LAYOUTS[layout](create_input() * 0)
    assert flip_kernel(create_input(), out=out) is out
    np.testing.assert_array_equal(out, create_input()[::-1, ::-1] + 1)


@pytest.mark.parametrize("element_offset", [0, 1, -7, 119])
def test_out_may_overlap_input(flip_kernel, element_offset):
    memory = np.arange(400, dtype="float32")
    x, out = (memory[start_index : start_index + 120].reshape(6, 20) for start_index in (120, 120 + element_offset))
    expected = x[::-1, ::-1] + 1
    assert_arrays_match(flip_kernel(x, out=out), expected)


def test_dlpack_tensors_are_accepted_as_input_and_out(flip_kernel):
    out = np.zeros((20, 6), "float32").T
    flip_kernel(DLPackOnlyTensor(create_input()[::-1]), out=DLPackOnlyTensor(out))
    assert_arrays_match(out, create_input()[:, ::-1] + 1)


def test_multiple_outputs_are_returned_as_tuple():
    X = tx.placeholder((3,), ml_dtypes.bfloat16)
    x = np.array([1, 2, 3], ml_dtypes.bfloat16)
    Y = X * 2
    assert_arrays_match(tx.build([Y], [X])(x), (x * 2,))
    kernel, out = tx.build((Y, X, Y), [X]), tuple(np.zeros_like(x) for _ in range(3))
    assert kernel(x, out=out) is out
    assert_arrays_match(out, (x * 2, x, x * 2))


def test_calls_leak_no_references(flip_kernel):
    x, out = create_input(), create_input()
    initial_reference_counts = [sys.getrefcount(value) for value in (x, out, x.dtype)]
    for _ in range(100):
        flip_kernel(x), flip_kernel(x, out=out), flip_kernel(x[::-1], out=out)
    assert [sys.getrefcount(value) for value in (x, out, x.dtype)] == initial_reference_counts


def test_constant_copies_its_data():
    data = create_float32_array([1, 2])
    C = tx.constant(data)
    data[0] = 9
    check_all_schedules(lambda: C * 2, [], create_float32_array([2, 4]))


def _check_kernel_and_exit(kernel, x, expected):
    sys.exit(0 if all(np.array_equal(kernel(x), expected) for _ in range(5)) else 1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_calls_kernel_concurrently_with_parent(parallel_sort_case):
    kernel, x, expected = parallel_sort_case
    assert_arrays_match(kernel(x), expected)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: [kernel(x) for _ in range(100)][-1])
        child_process = multiprocessing.get_context("fork").Process(
            target=_check_kernel_and_exit, args=parallel_sort_case
        )
        child_process.start()
        child_process.join(60)
        child_process.kill()
        assert child_process.exitcode == 0
        assert_arrays_match(future.result(), expected)


def test_concurrent_calls_return_correct_results(parallel_sort_case):
    kernel, x, expected = parallel_sort_case
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda i: np.array_equal(kernel(x + i), expected + i), range(64)))


def test_concurrent_builds_return_correct_kernels():
    def build_and_call_kernel(row_count):
        X = tx.placeholder((row_count, 9))
        return tx.build(ops.max_pool(X, (3,), 2, 1), [X])(np.full((row_count, 9), row_count, "float32")).sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build_and_call_kernel, range(1, 9))) == [
            5 * row_count * row_count for row_count in range(1, 9)
        ]


def test_call_releases_gil():
    """The kernel reads a value that another Python thread writes during the call."""
    X, k = tx.placeholder((2, 64), "int32"), tx.reduce_axis(2**22)
    kernel = tx.build(tx.Schedule(tx.compute((16,), lambda i: tx.max(X[k % 2, (k * k + i) % 64], k))), [X])
    x, out, finished_event = np.zeros(X.shape, "int32"), np.full(16, -1, "int32"), threading.Event()

    def write_input_after_first_output():
        while out[0] < 0 and not finished_event.is_set():
            time.sleep(0)
        x[...] = 1

    thread = threading.Thread(target=write_input_after_first_output)
    thread.start()
    kernel(x, out=out)
    finished_event.set()
    thread.join()
    assert (out[0], out[-1]) == (0, 1)


@pytest.mark.parametrize("thread_count", ["1", "5"])
def test_thread_count_is_set_by_environment_or_set_num_threads(thread_count, monkeypatch):
    monkeypatch.setenv("TEXPR_NUM_THREADS", thread_count)
    script = """
import os, numpy, texpr as tx
s = tx.Schedule(tx.compute((23,), lambda i: i, name="Y"))
s["Y"].parallel("i")
kernel = tx.build(s, [])
initial_thread_count = len(os.listdir("/proc/self/task"))
for _ in range(2):
    assert (kernel() == numpy.arange(23)).all()
    print(len(os.listdir("/proc/self/task")) - initial_thread_count + 1)
    tx.set_num_threads(7)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [thread_count, "7"]


def test_import_does_not_load_slow_dependencies():
    module_names = ("sympy", "islpy", "optuna", "ml_dtypes")
    script = f"import sys, texpr; print([name for name in {module_names} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_unreferenced_recurrence_is_freed_with_its_constants():
    table = tx.constant(np.ones(100, "float32"))
    weak_reference = weakref.ref(table.buffer.data_source)
    assert tx.build(tx.ops.cumsum(table), [])()[-1] == 100
    del table
    gc.collect()
    assert weak_reference() is None


def test_repeated_calls_cause_few_page_faults():
    """Count the page fault_counts in a subprocess, in which no large array has been freed yet."""
    script = """if True:
        import resource, numpy as np, texpr as tx
        x = np.ones(60_000, "float32")
        kernel = tx.jit(lambda x: (x + 1, x[::-1] + 2, x * x[::-1], x.cumsum(0)))
        fault_counts = []
        for _ in range(2):
            for _ in range(50):
                kernel(x)
            fault_counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(fault_counts[1] - fault_counts[0])
    """
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) < 500
