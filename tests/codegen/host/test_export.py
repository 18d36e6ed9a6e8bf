"""Tests exported kernels in C programs, and the profiling of host kernels."""

import ctypes
import os
import platform
import shutil
import subprocess

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match
from texpr import ops
from texpr.codegen.host import cgroup

MAIN_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
#include "layer.h"
#include "gather.h"
static float x[40][64], y[40][48];
static int64_t topk_indices[40][3], index[2] = {4, 1};
static uint16_t row_maxima[40];
int main(void) {
  if (fread(x, sizeof x, 1, stdin) != 1 || layer(x[0], y[0], topk_indices[0], row_maxima)) return 1;
  texpr_set_num_threads(3);
  if (layer(x[0], y[0], topk_indices[0], row_maxima)) return 2;
  fwrite(y, sizeof y, 1, stdout), fwrite(topk_indices, sizeof topk_indices, 1, stdout);
  fwrite(row_maxima, sizeof row_maxima, 1, stdout);
  float gathered_values[2];
  if (gather(x[0], index, gathered_values, 5)) return 3;
  if (gathered_values[0] != x[0][4] + x[0][2] || gathered_values[1] != x[0][1] + x[0][2]) return 3;
  return gather(x[0], index, gathered_values, 4) <= 0 ? 4 : gather(x[0], index, gathered_values, 2) != -2 ? 5
       : gather(0, 0, 0, -1) != -2;
}
"""
TOOLCHAINS = {
    "native": (tx.Host(), ["gcc"], []),
    "aarch64": (tx.Host(triple="aarch64-unknown-linux-gnu"), ["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"]),
}


def require_tools(*tools):
    missing_tools = [tool for tool in tools if not shutil.which(tool)]
    if missing_tools and not os.environ.get("CI"):
        pytest.skip(f"requires {missing_tools[0]}")


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_c_program_links_two_kernels_with_only_system_libraries(toolchain, tmp_path):
    target, compiler, emulator_command = TOOLCHAINS[toolchain]
    require_tools(compiler[0], *emulator_command)
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((40, 64), "float32"), rng.standard_normal((64, 48), "float32")
    X, Vector, Index = (
        tx.placeholder(x.shape, name="*/ int"),
        tx.placeholder((tx.size("n"),)),
        tx.placeholder((2,), "int64"),
    )
    outputs = ops.softmax(X @ tx.constant(w)) ** 1.5, ops.topk(X, 3)[1], ops.max(X, 1).astype("float16")
    schedule = tx.auto_schedule(outputs, target)
    schedule[outputs[2]].parallel(schedule[outputs[2]].axes[0])
    assert [path.name for path in tx.build(schedule, [X], target).export(tmp_path / "layer")] == ["layer.o", "layer.h"]
    tx.build(ops.take(Vector, Index) + Vector[2], [Vector, Index], target).export(str(tmp_path / "gather.o"))
    (tmp_path / "main.c").write_text(MAIN_SOURCE)
    compiler_flags = ["-std=c99", "-Wall", "-Werror", "main.c", "layer.o", "gather.o", "-lm", "-lpthread", "-o", "main"]
    subprocess.run([*compiler, *compiler_flags], cwd=tmp_path, check=True)
    stdout = subprocess.check_output([*emulator_command, tmp_path / "main"], input=x.tobytes())
    expected_arrays, byte_offset = tx.evaluate(outputs, {X: x}), 0
    for expected in expected_arrays:
        assert_arrays_match(
            np.frombuffer(stdout, expected.dtype, expected.size, byte_offset).reshape(expected.shape), expected, 1e-4
        )
        byte_offset += expected.nbytes


@pytest.mark.skipif(platform.machine() == "aarch64", reason="the other tests run this code natively")
def test_aarch64_export_matches_reference_for_all_stage_kinds(tmp_path):
    target, compiler, emulator_command = TOOLCHAINS["aarch64"]
    require_tools(compiler[0], *emulator_command)
    x = np.random.default_rng(0).standard_normal((5, 23, 70), "float32")
    x[1, 3, 5] = np.nan
    X = tx.placeholder(x.shape)
    outputs = [ops.max_pool(X, (3, 3), 2, 1), ops.avg_pool(X, (9, 9), 1, 4), ops.argmax(X, 1), ops.argmax(X, 2)]
    outputs += [ops.argsort(X), ops.sort(X, 0), ops.cumsum(X, 1), tx.erf(X) + tx.sin(X), (X * 50).astype("int8") // 3]
    outputs += [X.astype("bfloat16").astype("float16"), ops.layer_norm(X, X[0, 0], None), X.T + 1]
    tx.build(outputs, [X], target).export(tmp_path / "all_stages")
    expected_arrays = tx.evaluate(outputs, {X: x})
    byte_counts = [array.nbytes for array in (x, *expected_arrays)]
    call_arguments = ", ".join(f"arrays[{i}]" for i in range(len(byte_counts)))
    (tmp_path / "main.c").write_text(
        f'#include <stdio.h>\n#include <stdlib.h>\n#include "all_stages.h"\n'
        f"size_t byte_counts[] = {{{str(byte_counts)[1:-1]}}};\n"
        f"int main(void) {{ void *arrays[{len(byte_counts)}];\n"
        f"for (int i = 0; i < {len(byte_counts)}; i++) arrays[i] = malloc(byte_counts[i]);\n"
        f"if (!fread(arrays[0], byte_counts[0], 1, stdin) || all_stages({call_arguments})) return 1;\n"
        f"for (int i = 1; i < {len(byte_counts)}; i++) fwrite(arrays[i], byte_counts[i], 1, stdout); }}"
    )
    subprocess.run([*compiler, "main.c", "all_stages.o", "-lm", "-lpthread", "-o", "main"], cwd=tmp_path, check=True)
    stdout = subprocess.check_output([*emulator_command, tmp_path / "main"], input=x.tobytes())
    for expected, byte_offset in zip(expected_arrays, np.cumsum([0, *byte_counts[1:]])):
        assert_arrays_match(
            np.frombuffer(stdout, expected.dtype, expected.size, byte_offset).reshape(expected.shape), expected, 1e-5
        )


@pytest.mark.parametrize("function_name", ["exp", "int", "2d", "main", "a b", "é"])
def test_export_rejects_invalid_c_function_name(function_name, tmp_path):
    X = tx.placeholder((2,))
    with pytest.raises(tx.ArgumentError, match="name="):
        tx.build(X + 1, [X]).export(tmp_path / "kernel", function_name)
    assert not list(tmp_path.iterdir())


def test_profile_lists_each_stage_once_and_sums_to_total():
    X, x = tx.placeholder((64, 4096)), np.ones((64, 4096), "float32")
    A = tx.compute(X.shape, lambda i, j: tx.erf(X[i, j]), name="A")
    B = tx.compute(X.shape, lambda i, j: A[i, j] + 1, name="B")
    C = tx.compute(X.shape, lambda i, j: B[i, j] * 2, name="C")
    schedule = tx.Schedule(ops.sum(C, 0, name="D"))
    schedule[A].compute_at(C, "i")
    schedule[B].compute_at(C, "j")
    schedule[C].parallel("i")
    profile = tx.build(schedule, [X]).profile(x)
    assert sorted(profile.stages) == ["A", "B + C", "D"] and min(profile.stages.values()) > 0
    assert sum(profile.stages.values()) == pytest.approx(profile.seconds) and "total" in str(profile)


@pytest.mark.parametrize("output_offset", [0, 3, -5, 98, 99, -100])
def test_exported_kernel_allows_output_to_overlap_input(output_offset, tmp_path):
    require_tools("gcc")
    X = tx.placeholder((tx.size("n"),))
    tx.build(X[::-1] + 1, [X]).export(tmp_path / "reverse")
    subprocess.run(["gcc", "-shared", "reverse.o", "-o", "reverse.so", "-lm", "-lpthread"], cwd=tmp_path, check=True)
    memory = np.arange(300, dtype="float32")
    expected = memory.copy()
    expected[100 + output_offset : 199 + output_offset] = memory[100:199][::-1] + 1
    addresses = (ctypes.c_void_p(memory[start_index:].ctypes.data) for start_index in (100, 100 + output_offset))
    assert ctypes.CDLL(tmp_path / "reverse.so").reverse(*addresses, ctypes.c_int64(99)) == 0
    assert_arrays_match(memory, expected)


LIBRARY_LOADER_SOURCE = """
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
#define CHECK(condition) if (!(condition)) { fprintf(stderr, "line %d\\n", __LINE__); _exit(1); }
static float x[8][15000], y[8][15000], expected;
static int (*kernel)(float *, float *);
static int count_threads(void) {
  DIR *directory = opendir("/proc/self/task");
  int thread_count = -2;
  while (readdir(directory)) thread_count++;
  closedir(directory);
  return thread_count;
}
static void *check_kernel(void *argument) {
  CHECK(kernel(x[0], y[0]) == 0);
  for (int i = 0; i < 8 * 15000; i++) CHECK(y[i / 15000][i % 15000] == expected);
  return argument;
}
int main(void) {
  for (int i = 0; i < 8 * 15000; i++) x[i / 15000][i % 15000] = 1.0f / 3;
  float a = x[0][0] * 0.7f, b = a * 0.7f, c = b * 0.7f;
  expected = a + b + c;
  int initial_thread_count = count_threads();
  for (int iteration = 0; iteration < 6; iteration++) {
    void *library_a = dlopen("./library_a.so", RTLD_NOW | (iteration % 2 ? RTLD_GLOBAL : RTLD_LOCAL));
    void *library_b = dlopen("./library_b.so", RTLD_NOW);
    CHECK(library_a && library_b && (kernel = dlsym(library_a, "scale")));
    fesetround(iteration % 2 ? FE_UPWARD : FE_DOWNWARD);
    check_kernel(0);
    CHECK(fegetround() != FE_TONEAREST);
    if (iteration == 0) printf("%d", count_threads() - initial_thread_count + 1), fflush(stdout);
    ((void (*)(int))dlsym(library_b, "texpr_set_num_threads"))(4);
    CHECK((kernel = dlsym(library_b, "scale")) && !dlclose(library_a));
    pthread_t thread;
    pthread_attr_t attributes;
    CHECK(!pthread_attr_init(&attributes) && !pthread_attr_setstacksize(&attributes, 128 * 1024));
    CHECK(!pthread_create(&thread, &attributes, check_kernel, 0) && !pthread_join(thread, 0));
#ifndef EMULATED /* QEMU cannot start threads in the child of a threaded process */
    int exit_status;
    if (!fork()) check_kernel(0), _exit(dlclose(library_b));
    CHECK(wait(&exit_status) > 0 && exit_status == 0);
#endif
    CHECK(!dlclose(library_b) && !dlopen("./library_a.so", RTLD_NOW | RTLD_NOLOAD));
    for (int retry_count = 0; count_threads() != initial_thread_count; retry_count++) {
      CHECK(retry_count < 5000);
      usleep(1000);
    }
  }
}
"""


@pytest.mark.parametrize(
    ("toolchain", "quota_files", "cpu_quota"),
    [
        ("native", {"a/cpu.max": "max 100000"}, 8),
        ("native", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("aarch64", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_shared_library_is_independent_of_caller_state_and_unloads(
    toolchain, quota_files, cpu_quota, tmp_path, monkeypatch
):
    """Test the library with a directed rounding mode, a 128 KiB stack, the cgroup quota, `fork` and `dlclose`."""
    target, (compiler, *_), emulator_command = TOOLCHAINS[toolchain]
    require_tools(compiler, *emulator_command)
    files = {f"sys/fs/cgroup/{name}": text for name, text in quota_files.items()}
    for name, text in (
        files | {"proc/self/cgroup": "2:cpu,cpuacct:/c\n0::/a/b\n", "main.c": LIBRARY_LOADER_SOURCE}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    stages = [tx.placeholder((8, 15000))]
    for _ in range(3):
        stages.append(tx.compute((8, 15000), lambda i, j: stages[-1][i, 14999 - j] * 0.7))
    schedule = tx.Schedule(tx.compute((8, 15000), lambda i, j: sum(stage[i, j] for stage in stages[1:]), name="Y"))
    schedule["Y"].parallel("i")
    for stage in reversed(stages[1:]):
        schedule[stage].compute_at("Y", "i")
    kernel = tx.build(schedule, stages[:1], target)
    monkeypatch.setattr(cgroup, "_ROOT", tmp_path)
    monkeypatch.delenv("TEXPR_NUM_THREADS", raising=False)
    monkeypatch.setenv("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu")
    kernel.export(tmp_path / "scale")
    link_arguments = [["-shared", "scale.o", "-o", name] for name in ("library_a.so", "library_b.so")]
    for arguments in (
        *link_arguments,
        ["main.c", "-o", "main", "-ffp-contract=off", "-ldl", *["-DEMULATED"] * bool(emulator_command)],
    ):
        subprocess.run([compiler, *arguments, "-lm", "-lpthread"], cwd=tmp_path, check=True)
    thread_count = int(subprocess.check_output([*emulator_command, "./main"], cwd=tmp_path, timeout=120))
    assert thread_count == min(cpu_quota, os.process_cpu_count())
