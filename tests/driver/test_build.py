"""`tx.build`: allocation failures, invalid options and special characters in names."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings


def test_output_allocation_failure_raises_memory_error():
    oversized_tensor = tx.compute((2**24, 2**24), lambda i, j: i + j, name="oversized_tensor")
    assert_raises_with_substrings(MemoryError, tx.build(oversized_tensor, []), "oversized_tensor", f"{2**51:,} bytes")
    assert_raises_with_substrings(MemoryError, lambda: tx.evaluate(oversized_tensor, {}), "oversized_tensor")


@pytest.mark.parametrize("is_parallel", [False, True])
def test_temporary_allocation_failure_raises_allocation_error(is_parallel):
    oversized_tensor, r = tx.compute((2, 2**47), lambda i, j: i + j, name="oversized_tensor"), tx.reduce_axis(2**47)
    s = tx.Schedule(tx.compute((2,), lambda i: tx.max(oversized_tensor[i, r], r), name="Y"))
    if is_parallel:
        s[oversized_tensor].compute_at("Y", "i")
        s["Y"].parallel("i")
    assert_raises_with_substrings(tx.AllocationError, tx.build(s, []), "Y", "compute_inline")


def test_invalid_target_cpu_and_thread_count_are_rejected():
    X = tx.placeholder((4, 8), name="X")
    assert_raises_with_substrings(tx.ArgumentError, lambda: tx.build(X + 1, [X], target="gpu"), "gpu", "host")
    assert_raises_with_substrings(tx.ArgumentError, lambda: tx.Host(cpu="pentium9"), "pentium9")
    assert_raises_with_substrings(tx.ArgumentError, lambda: tx.set_num_threads(0), "from 1 to")


@pytest.mark.parametrize("name", ['a"b\nc', "%0 = {[x]}", "for", "名前", "v0"])
def test_special_characters_in_names_are_escaped(name):
    A, r = tx.placeholder((9,), name=name), tx.reduce_axis(3, name)
    Y = tx.compute((4,), lambda i: tx.sum(A[(2 * i + r) // 2 * 2], r), name=name)
    s = tx.auto_schedule(Y)
    compile(tx.lower(s), "listing", "exec")
    replayed_schedule = tx.Schedule(Y)
    exec(s.script(), {"s": replayed_schedule})
    assert tx.build(replayed_schedule, [A])(np.ones(9, "float32")).tolist() == [3] * 4
