"""The disk cache and pickled kernels."""

import multiprocessing
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import texpr as tx
from tests.fuzzing.programs import Program
from tests.support import assert_arrays_match, create_float32_array, select_random_cases
from texpr import ops
from texpr.codegen.host import jit as compiler
from texpr.schedule import auto


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    tx.set_num_threads(2)  # Load the runtime first, so that its cache entry is not in the test's cache directory.
    monkeypatch.setenv("TEXPR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compile_calls(monkeypatch, cache_directory):
    calls, compile_to_object = [], compiler.compile_to_object
    monkeypatch.setattr(compiler, "compile_to_object", lambda *args: calls.append(args) or compile_to_object(*args))
    return calls


def define_scaled_tensor(factor=2.0, length=8, dtype="float32"):
    X = tx.placeholder((length,), dtype)
    return X * factor, [X]


def list_cache_entries(cache_directory):
    return sorted(cache_directory.rglob("*.texpr"))


def test_cache_hit_skips_scheduling_and_compilation(compile_calls, monkeypatch):
    compiled_kernel = tx.build(*define_scaled_tensor())
    monkeypatch.setattr(auto, "create_schedule", None)
    cached_kernel = tx.build(*define_scaled_tensor())
    assert len(compile_calls) == 1 and cached_kernel.listing() == compiled_kernel.listing()
    assert cached_kernel(np.ones(8, "float32")).tolist() == [2] * 8


def test_cache_key_covers_every_input_of_code_generation(compile_calls):
    X, Y, x, y = tx.placeholder((8,)), tx.placeholder((8,)), np.ones(8, "float32"), np.zeros(8, "float32")
    assert tx.build(X - Y, [X, Y])(x, y)[0] == 1 and tx.build(X - Y, [Y, X])(x, y)[0] == -1
    assert [np.signbit(tx.build(*define_scaled_tensor(zero))(x)[0]) for zero in (0.0, -0.0)] == [False, True]
    assert tx.build(*define_scaled_tensor(length=9))(np.ones(9, "float32")).shape == (9,)
    assert tx.build(*define_scaled_tensor(dtype="float64"))(np.ones(8)).dtype == "float64"
    assert isinstance(tx.build([X - Y], [X, Y])(x, y), tuple)
    assert "zmm" not in tx.build(X - Y, [X, Y], tx.Host(cpu="x86-64")).assembly()
    s = tx.Schedule(X - Y)
    default_listing = tx.build(s, [X, Y]).listing()
    s["sub"].vectorize("i0")
    assert tx.build(s, [X, Y]).listing() != default_listing
    assert len(compile_calls) == 9


def test_constant_data_is_not_stored_in_cache(compile_calls, cache_directory):
    rng = np.random.default_rng(0)
    x, compilation_counts = rng.standard_normal((40, 64), "float32"), []
    for w in rng.standard_normal((2, 64, 48), "float32"):
        X = tx.placeholder(x.shape)
        product, sorted_indices = tx.build((X @ tx.constant(w), ops.argsort(X)), [X])(x)
        assert_arrays_match((product, sorted_indices), (x @ w, x.argsort(kind="stable")), 1e-4)
        tx.build(X @ tx.constant(w), [X], "davinci")
        compilation_counts.append(len(compile_calls))
        assert not any(w[0, :4].tobytes() in path.read_bytes() for path in list_cache_entries(cache_directory))
    assert compilation_counts[0] == compilation_counts[1] and len(list_cache_entries(cache_directory)) == 1


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
)
def test_corrupt_entry_is_rebuilt(compile_calls, cache_directory, corrupt_bytes):
    tx.build(*define_scaled_tensor())
    (path,) = list_cache_entries(cache_directory)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    assert [tx.build(*define_scaled_tensor())(np.ones(8, "float32"))[0] for _ in range(2)] == [2, 2]
    assert len(compile_calls) == 2


def test_world_writable_entry_is_not_loaded(compile_calls, cache_directory):
    tx.build(*define_scaled_tensor())
    list_cache_entries(cache_directory)[0].chmod(0o666)
    tx.build(*define_scaled_tensor())
    assert len(compile_calls) == 2 and list_cache_entries(cache_directory)[0].stat().st_mode & 0o077 == 0


def test_build_recompiles_when_cache_directory_is_unwritable(compile_calls, cache_directory):
    cache_directory.write_text("a regular file at the path of the cache directory")
    assert [tx.build(*define_scaled_tensor())(np.ones(8, "float32"))[0] for _ in range(2)] == [2, 2]
    assert len(compile_calls) == 2


def test_eviction_bounds_cache_size_and_preserves_unrelated_files(cache_directory, monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_BYTES", str(max_cache_bytes := 16 * 4000))
    unrelated_paths = [cache_directory / f"kernels-{digit:x}" / "notes.txt" for digit in range(16)]
    for path in unrelated_paths:
        path.parent.mkdir(parents=True)
        path.write_text("unrelated")
    for factor in range(60):
        tx.build(*define_scaled_tensor(factor + 0.5))
    assert (
        0 < sum(path.stat().st_size for path in list_cache_entries(cache_directory)) <= max_cache_bytes
        and len(list_cache_entries(cache_directory)) < 60
    )
    assert all(path.read_text() == "unrelated" for path in unrelated_paths)
    monkeypatch.setenv("TEXPR_CACHE_BYTES", "1 GB")
    with pytest.raises(tx.ArgumentError, match="TEXPR_CACHE_BYTES"):
        tx.build(*define_scaled_tensor())


def test_cache_entry_is_reused_across_processes(cache_directory):
    script = (
        "import sys, numpy as np, texpr as tx; X = tx.placeholder((2, 8, 8))\n"
        "print(tx.build(tx.ops.softmax(tx.ops.max_pool(X, (3, 3), 2, 1)), [X])(np.ones(X.shape, 'f')).sum(),"
        " 'texpr.schedule.auto' in sys.modules)"
    )
    outputs = [
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "12"
    ]
    assert [output.split() for output in outputs] == [[b"8.0", b"True"], [b"8.0", b"False"]]


@pytest.mark.parametrize("seed", select_random_cases(range(40)))
def test_kernel_round_trips_through_pickle(seed, monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_BYTES", "0")
    program = Program(random.Random(seed))
    kernel = tx.build(tx.auto_schedule(program.outputs) if seed % 2 else program.outputs, list(program.arrays))
    unpickled_kernel, sizes = pickle.loads(pickle.dumps(kernel)), {name: program.sizes[name] for name in kernel.sizes}
    assert unpickled_kernel.listing() == kernel.listing()
    assert_arrays_match(
        unpickled_kernel(*program.arrays.values(), **sizes), tx.evaluate(program.outputs, program.arrays, **sizes)
    )


@tx.jit
def double_values(x):
    return x * 2


def test_kernels_and_jit_functions_run_in_spawned_process():
    X, x = tx.placeholder((3,)), create_float32_array([1, 2, 3])
    kernels = [tx.build(X * tx.constant(x), [X], target) for target in ("host", "davinci")]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [pool.apply(kernel, [x]).tolist() for kernel in kernels] == [[1, 4, 9]] * 2
        assert pool.apply(double_values, [x]).tolist() == [2, 4, 6]
