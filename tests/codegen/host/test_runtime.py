"""Tests kernel calls and builds with `fork`, signals, small stacks and non-default floating-point state."""

import ctypes
import os
import pickle
import platform
import signal
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match
from texpr import ops
from texpr.codegen.host import caches, cgroup
from texpr.codegen.host.target import get_default_thread_count

PRELUDE = """
import gc, os, signal, sys, threading, time
import numpy as np
import texpr as tx

def assert_true_in_child_process(function):
    if (process_id := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if function() else 1)
    assert os.waitpid(process_id, 0)[1] == 0

def build_and_check_max_pool(extent=9):
    X = tx.placeholder((tx.size("n"), extent))
    Y = tx.compute((X.shape[0] // 2, extent), lambda i, j: X[2 * i + 1, j] + 1)
    return (tx.build(tx.ops.max_pool(Y, (3,), 2, 1), [X])(np.ones((4, extent), "float32")) == 2).all()
"""


def run_script(script, **environment):
    """Run `script` in a subprocess, so that a crash or deadlock fails only one test. Return its stdout."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_child_builds_after_fork_during_first_build():
    script = """
        thread = threading.Thread(target=build_and_check_max_pool)
        thread.start()
        for _ in range(4):
            time.sleep(0.02)
            assert_true_in_child_process(build_and_check_max_pool)
    """
    run_script(script, TEXPR_CACHE_BYTES="0")


def test_child_builds_after_fork_during_finalizers():
    run_script("""
        def build_kernels_and_collect_garbage():
            while not is_done:
                build_and_check_max_pool()
                gc.collect()

        build_and_check_max_pool()
        gc.freeze()
        is_done = False
        threading.Thread(target=build_kernels_and_collect_garbage).start()
        try:
            for _ in range(25):
                assert_true_in_child_process(build_and_check_max_pool)
        finally:
            is_done = True
    """)


class TimerError(Exception):
    pass


@contextmanager
def install_timer_handler(handler, interval_seconds=0.0):
    previous_handler = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02, interval_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def raise_timer_error(*_):
    raise TimerError


def define_long_sum(X, extents):
    axes = [tx.reduce_axis(extent) for extent in extents]
    return tx.compute(X.shape, lambda i: tx.sum(tx.tanh(X[i] * sum(axes)), axes), name="Y")


def create_imbalanced_schedule(X):
    k = tx.reduce_axis(2**40)
    schedule = tx.Schedule(tx.compute((2,), lambda i: tx.sum(tx.tanh(X[i] * k), k, where=k < i * 2**40), name="Y"))
    schedule["Y"].parallel("i")
    return schedule


LONG_RUNNING_KERNELS = {
    "automatic": (lambda X: define_long_sum(X, [2**31]), {}),
    "serial": (lambda X: tx.Schedule(define_long_sum(X, [2**40])), {}),
    "short loops": (lambda X: tx.Schedule(define_long_sum(X, [40] * 7)), {}),
    "symbolic": (lambda X: tx.Schedule(define_long_sum(X, [tx.size("n")])), {"n": 2**40}),
    "short symbolic loops": (lambda X: tx.Schedule(define_long_sum(X, [tx.size("n")] * 7)), {"n": 40}),
    "imbalanced parallel loop": (create_imbalanced_schedule, {}),
    "sorted and gathered": (lambda X: X[ops.argsort(define_long_sum(X, [2**31]))], {}),
}


@pytest.mark.parametrize("kernel_name", LONG_RUNNING_KERNELS)
def test_signal_handler_exception_interrupts_kernel(kernel_name):
    create_definition, sizes = LONG_RUNNING_KERNELS[kernel_name]
    X = tx.placeholder((1024,))
    kernel = tx.build(create_definition(X), [X])
    with pytest.raises(TimerError), install_timer_handler(raise_timer_error):
        kernel(np.ones(1024, "float32"), **sizes)


def test_kernel_is_usable_after_keyboard_interrupt():
    run_script("""
        X, k = tx.placeholder((64,), "int64"), tx.reduce_axis(tx.size("n"))
        schedule = tx.Schedule(tx.compute((64,), lambda i: tx.sum(X[i] * k % 7, k), name="Y"))
        schedule["Y"].parallel("i")
        kernel, x = tx.build(schedule, [X]), np.arange(64)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            kernel(x, n=2**40)
        except KeyboardInterrupt:
            sys.exit(not np.array_equal(kernel(x, n=1000), (x[:, None] * np.arange(1000) % 7).sum(1)))
        sys.exit(1)
    """)


def test_kernel_continues_after_handler_that_returns():
    X, k = tx.placeholder((4,), "int64"), tx.reduce_axis(tx.size("n"))
    schedule = tx.Schedule(tx.compute((4,), lambda i: tx.sum(X[i] * k % 7, k), name="Y"))
    schedule["Y"].parallel("i")
    kernel, x, out = tx.build(schedule, [X]), np.arange(1, 5), np.zeros(4, "int64")
    observations, period_count = [], 2**20

    def record_observation(*_):
        observations.append((kernel(x, n=7).tolist(), out.tolist()))

    # Each period of 7 terms sums to 21. `period_count` doubles until the handler observes a partial `out`.
    while not any(partial_out != out.tolist() and any(partial_out) for _, partial_out in observations):
        observations.clear()
        out[:], period_count = 0, period_count * 2
        with install_timer_handler(record_observation, interval_seconds=0.02):
            kernel(x, out=out, n=7 * period_count)
        assert out.tolist() == [21 * period_count] * 4
        assert all(result == [21] * 4 for result, _ in observations) and period_count < 2**30


@pytest.mark.parametrize("extent", [0, 1, 2**21 + 3])
def test_strip_mined_loop_runs_each_iteration_once(extent):
    k = tx.reduce_axis(tx.size("n"))
    assert (
        tx.build(tx.Schedule(tx.compute((), lambda: tx.sum(k * k, k))), [])(n=extent) == (np.arange(extent) ** 2).sum()
    )


def test_results_are_correct_with_more_threads_than_cpus():
    run_script("""
        X, k = tx.placeholder((100,), "int64"), tx.reduce_axis(tx.size("n"))
        schedule = tx.Schedule(tx.compute((100,), lambda i: tx.sum(X[i] * k % 7, k), name="Y"))
        schedule["Y"].parallel("i")
        kernel = tx.build(schedule, [X])
        for thread_count in (32, 3, 256, 2):
            tx.set_num_threads(thread_count)
            for index, period_count in enumerate([1] * 200 + [200_000] + [1] * 200):
                x = np.arange(100) + index
                assert np.array_equal(kernel(x, n=7 * period_count), 21 * period_count * (x % 7 > 0))
    """)


def test_short_loops_do_not_wake_surplus_workers():
    script = """
        X, x = tx.placeholder((256, 8)), np.ones((256, 8), "float32")
        schedule = tx.Schedule(tx.compute(X.shape, lambda i, j: X[i, j] + 1, name="Y"))
        schedule["Y"].parallel("i")
        kernel = tx.build(schedule, [X])
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        tx.set_num_threads(32)
        other_threads, blocked_worker_counts = set(os.listdir("/proc/self/task")), []
        for _ in range(20):
            time.sleep(0.01)
            kernel(x)
            workers = set(os.listdir("/proc/self/task")) - other_threads
            stat_texts = [open(f"/proc/self/task/{worker}/stat").read() for worker in workers]
            blocked_worker_counts.append(sum(") S " in stat_text for stat_text in stat_texts))
        print(max(blocked_worker_counts))
    """
    assert run_script(script) == "31"


def create_v1_quota_files(directory, quota_microseconds):
    return {f"{directory}/cpu.cfs_quota_us": str(quota_microseconds), f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup_text", "mountinfo_text", "quota_files", "expected_thread_count"),
    [
        ("0::/", "", {"sys/fs/cgroup/cpu.max": "100000 100000"}, 1),
        ("0::/", "", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ("0::/", "", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ("0::/", "", {"sys/fs/cgroup/cpu.max": "1000 100000"}, 1),
        ("0::/", "", {"sys/fs/cgroup/cpu.max": "5 0"}, 64),
        ("0::/a/b", "", {"sys/fs/cgroup/a/cpu.max": "200 100", "sys/fs/cgroup/a/b/cpu.max": "800 100"}, 2),
        ("0::/a/b", "", {"sys/fs/cgroup/a/c/cpu.max": "100 100"}, 64),
        ("0::/a", "9 1 0:9 / /my\\040groups rw - cgroup2 none rw", {"my groups/a/cpu.max": "400 100"}, 4),
        ("3:cpu,cpuacct:/docker/id", "", create_v1_quota_files("sys/fs/cgroup/cpu", 200000), 2),
        ("3:cpu:/", "", create_v1_quota_files("sys/fs/cgroup/cpu", -1), 64),
        ("4:cpuset:/a\n3:cpu:/", "", create_v1_quota_files("sys/fs/cgroup/cpu/a", 100000), 64),
        ("3:cpu:/id/a", "9 1 0:9 /id /v1 rw shared:2 - cgroup none rw,cpu", create_v1_quota_files("v1/a", 300000), 3),
        ("", "", {}, 64),
    ],
)
def test_default_thread_count_is_limited_by_cgroup_quota(
    cgroup_text, mountinfo_text, quota_files, expected_thread_count, tmp_path, monkeypatch
):
    for name, text in {"proc/self/cgroup": cgroup_text, "proc/self/mountinfo": mountinfo_text, **quota_files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.delenv("TEXPR_NUM_THREADS", raising=False)
    assert get_default_thread_count() == expected_thread_count
    monkeypatch.setenv("TEXPR_NUM_THREADS", "5")
    assert get_default_thread_count() == 5


@contextmanager
def set_nondefault_float_state():
    """Set the flush-to-zero and rounding mode bits of MXCSR or FPCR through glibc's `fenv_t`."""
    libm, word_index, control_bits = (
        ctypes.CDLL("libm.so.6"),
        *((7, 0xC040) if platform.machine() == "x86_64" else (0, 0x1400000)),
    )
    original_environment, modified_environment = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(original_environment), libm.fegetenv(modified_environment)
    modified_environment[word_index] |= control_bits
    libm.fesetenv(modified_environment)
    try:
        yield
        libm.fegetenv(modified_environment)
    finally:
        libm.fesetenv(original_environment)
    assert modified_environment[word_index] & control_bits == control_bits, "the caller's state must be restored"


@pytest.mark.parametrize("target", ["host", "davinci"])
def test_results_do_not_depend_on_float_state(target, monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_BYTES", "0")
    values = np.resize([1e-40, 0.3, 1 / 3, 5e-39, 7.1], 2**18 if target == "host" else 64).tolist()
    x = np.float32(values)
    expected = x + x, x * np.float32(0.7) + np.float32(1e-40), x + x * np.float32(0.7)
    X = tx.placeholder(x.shape)
    with set_nondefault_float_state():
        outputs = X + X, X * 0.7 + 1e-40, X + tx.constant(values) * 0.7
        kernel = tx.build(outputs, [X], target)
        results = [kernel(x), pickle.loads(pickle.dumps(kernel))(x), tx.evaluate(outputs, {X: x})]
    for result in (*results, kernel(x)):
        assert_arrays_match(result, expected)


def test_workers_do_not_inherit_float_state():
    run_script("""
        import ctypes, platform
        x, scale_array = np.full(2**22, 1 / 3, "float32"), tx.jit(lambda x: x * 0.7)
        expected, libm = x * np.float32(0.7), ctypes.CDLL("libm.so.6")
        for rounding_mode in (1, 2):  # the rounding modes FE_UPWARD and FE_DOWNWARD, in either order
            libm.fesetround(rounding_mode << (10 if platform.machine() == "x86_64" else 22))
            assert (scale_array(x) == expected).all()
        libm.fesetround(0)
        assert (scale_array(x) == expected).all()
    """)


def test_finalizer_in_reference_cycle_can_call_kernel():
    script = """
        class KernelOwner:
            def __del__(self):
                print(self.kernel(np.ones(3, "float32")))

        for extent in (3, tx.size("n")):
            X = tx.placeholder((extent,))
            kernel = tx.build(X + 1, [X])
            owner = KernelOwner()
            owner.kernel, owner.cycle = kernel, owner
            del kernel, owner
            gc.collect()
    """
    assert run_script(script).splitlines() == ["[2. 2. 2.]"] * 2


def test_garbage_collected_kernels_free_memory():
    script = """
        def measure_resident_bytes(build_count):
            for _ in range(build_count):
                assert tx.build(X + 1, [X])(x)[0] == 2
                gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        X, x = tx.placeholder((3,)), np.ones(3, "float32")
        first_kernel = tx.build(X + 1, [X])
        gc.freeze()
        initial_bytes = measure_resident_bytes(100)
        print((measure_resident_bytes(400) - initial_bytes) // 400)
        assert first_kernel(x)[0] == 2
    """
    assert int(run_script(script)) < 2048


@pytest.mark.parametrize("triple_suffix", ["pc-windows-msvc", "pc-windows-gnu", "apple-darwin", "unknown-freebsd"])
def test_kernel_for_other_operating_system_rejects_call_and_export(triple_suffix, tmp_path):
    X = tx.placeholder((256, 256))
    kernel = tx.build(
        tx.exp(X) + tx.constant(np.ones(256, "float32")) * 2, [X], tx.Host(triple=f"x86_64-{triple_suffix}")
    )
    assert "texpr.kernel" in kernel.assembly()
    with pytest.raises(tx.Error, match="cannot run"):
        kernel(np.ones(X.shape, "float32"))
    with pytest.raises(tx.Error, match="Linux triple"):
        kernel.export(tmp_path / "kernel")


@pytest.mark.parametrize(
    "triple", ["x86_64-unknown-linux-gnux32", "aarch64-unknown-linux-gnu_ilp32", "x86_64-ibm-aix-xcoff"]
)
def test_unsupported_abi_is_rejected(triple):
    with pytest.raises(tx.ArgumentError, match="not supported"):
        tx.Host(triple=triple)


@pytest.mark.parametrize("triple_suffix", ["", "-linux-gnu", "-unknown-linux-musl"])
def test_kernel_for_linux_triple_runs(triple_suffix):
    X = tx.placeholder((3,))
    assert (
        tx.build(X + 1, [X], tx.Host(triple=platform.machine() + triple_suffix))(np.ones(3, "float32")).tolist()
        == [2] * 3
    )


def test_thread_with_small_stack_builds_and_calls_kernels():
    script = """
        def build_and_call_kernels():
            x = np.random.default_rng(0).standard_normal((1, 8, 200, 200), "float32")
            windows = np.lib.stride_tricks.sliding_window_view(x, (13, 13), (2, 3))
            X = tx.placeholder(x.shape)
            print(np.array_equal(tx.build(tx.ops.max_pool(X, (13, 13), 1), [X])(x), windows.max((4, 5))))
            Row, rows = tx.placeholder((15_000,)), []
            for index in range(3):  # the three temporaries use 180 KB of stack
                rows.append(tx.compute(Row.shape, lambda i: (rows or [Row])[-1][14_999 - i] + 1))
            kernel = tx.build(tx.Schedule(rows[0] + rows[1] + rows[2]), [Row])
            print((kernel(np.ones(15_000, "float32")) == 9).all())
            try:
                tx.build(X, [])
            except tx.Error:
                print(True)

        threading.stack_size(128 * 1024)
        threading.Thread(target=build_and_call_kernels).start()
    """
    assert run_script(script, TEXPR_CACHE_BYTES="0").split() == ["True"] * 3


def test_main_thread_with_small_stack_is_interruptible():
    run_script("""
        import resource
        resource.setrlimit(resource.RLIMIT_STACK, (2**19, resource.getrlimit(resource.RLIMIT_STACK)[1]))
        k = tx.reduce_axis(2**40)
        kernel = tx.build(tx.compute((), lambda: tx.sum(tx.tanh(k * 0.5), k)), [])
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(repr([[[0]]]) != "[[[0]]]"))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        kernel()
        sys.exit(1)
    """)


@pytest.mark.parametrize("extent", [2, 17, 1000])
def test_uneven_parallel_loop_runs_each_iteration_once(extent):
    x, k = np.arange(extent * 50).reshape(extent, 50), tx.reduce_axis(extent)
    X = tx.placeholder(x.shape, "int64")
    schedule = tx.Schedule(tx.compute(x.shape, lambda i, j: tx.sum(X[k, j], k, where=k <= i), name="Y"))
    schedule["Y"].parallel("i")
    kernel = tx.build(schedule, [X])
    for offset in range(30):
        assert_arrays_match(kernel(x + offset), (x + offset).cumsum(0))


def test_cache_parameters_are_read_for_data_caches(tmp_path, monkeypatch):
    entries = [
        (1, "Data", "48K", 12),
        (1, "Instruction", "32K", 8),
        (2, "Unified", "1280K", 0),
        (3, "Unified", "9K", 4),
    ]
    for index, values in enumerate(entries):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("level", "type", "size", "ways_of_associativity"), values):
            (tmp_path / f"index{index}" / name).write_text(f"{value}\n")
    monkeypatch.setattr(caches, "_CACHE_DIRECTORY", tmp_path)
    assert caches.read_cache_parameters.__wrapped__() == {"l1_bytes": 49152, "l1_ways": 12, "l2_bytes": 1310720}
