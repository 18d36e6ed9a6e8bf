"""Packed dot products of 8-bit and 16-bit integers, which `algorithm("words")` selects."""

import random
from contextlib import suppress
from itertools import product

import numpy as np
import pytest

import texpr as tx
from tests.fuzzing.schedules import generate_call
from tests.guard_pages import copy_with_guard_pages
from tests.support import (
    RUNNABLE_HOSTS,
    assert_arrays_match,
    check_all_schedules,
    create_placeholders,
    select_random_cases,
)
from texpr import ops

BYTE_DTYPES = ["int8", "uint8"]
PACKING_CASES = [(*dtypes, 4) for dtypes in product(BYTE_DTYPES, BYTE_DTYPES)] + [
    (*dtypes, 2) for dtypes in product([*BYTE_DTYPES, "int16"], repeat=2)
]


def generate_integers_with_extrema(seed, dtype, *shape):
    rng, dtype_info = np.random.default_rng(seed), np.iinfo(dtype)
    uniform_values = rng.integers(dtype_info.min, dtype_info.max, shape, dtype, endpoint=True)
    return np.where(
        rng.random(shape) < 0.4, rng.choice(np.array([dtype_info.min, dtype_info.max], dtype), shape), uniform_values
    )


def compute_int32_matmul(a, b):
    return (a.astype("int64") @ b.astype("int64")).astype("int32")


def compute_int32_convolution(x, w, stride):
    padded_input = np.pad(x.astype("int64"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded_input, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("nchwij,fcij->nfhw", windows, w.astype("int64")).astype("int32")


@pytest.mark.parametrize(("lhs_dtype", "rhs_dtype", "terms_per_word"), PACKING_CASES)
def test_packed_dot_supports_all_dtype_pairs_and_reduction_extents(lhs_dtype, rhs_dtype, terms_per_word):
    reduction_extent = tx.size("term_count")
    A, B = tx.placeholder((3, reduction_extent), lhs_dtype), tx.placeholder((reduction_extent, 19), rhs_dtype)
    s = tx.Schedule(ops.matmul(A, B, "int32", name="C"))
    s["C"].algorithm("words", size=terms_per_word)
    s["C.shifted" if terms_per_word == 4 and lhs_dtype == rhs_dtype else "C"].vectorize("i1")
    for target in RUNNABLE_HOSTS:
        kernel = tx.build(s, [A, B], target)
        for term_count in (0, 1, 3, 4, 6, 37):
            a, b = (
                generate_integers_with_extrema(term_count, lhs_dtype, 3, term_count),
                generate_integers_with_extrema(term_count + 1, rhs_dtype, term_count, 19),
            )
            assert_arrays_match(kernel(copy_with_guard_pages(a), copy_with_guard_pages(b)), compute_int32_matmul(a, b))


@pytest.mark.parametrize(("lhs_dtype", "rhs_dtype"), [*product(BYTE_DTYPES, BYTE_DTYPES), ("int16", "int16")])
def test_auto_schedule_uses_packed_dot_for_matmul_and_padded_convolution(lhs_dtype, rhs_dtype):
    a, b = generate_integers_with_extrema(0, lhs_dtype, 37, 51), generate_integers_with_extrema(1, rhs_dtype, 51, 70)
    check_all_schedules(
        lambda A, B: A.astype("int32") @ B.astype("int32"),
        [a, b],
        compute_int32_matmul(a, b),
        targets=RUNNABLE_HOSTS[:3:2],
    )
    x, w = (
        generate_integers_with_extrema(2, lhs_dtype, 1, 7, 9, 11),
        generate_integers_with_extrema(3, rhs_dtype, 32, 7, 3, 3),
    )
    check_all_schedules(lambda X: ops.conv(X, w, strides=2, pads=1), [x], compute_int32_convolution(x, w, 2))
    A, B = create_placeholders(a, b)
    assert "pmaddw" in tx.build(A @ B, [A, B], tx.Host(cpu="x86-64-v3")).assembly()


@pytest.mark.parametrize(("dtype", "fits_int32"), [("int8", True), ("int16", False)])
def test_int64_sum_uses_packed_dot_only_when_result_fits_int32(dtype, fits_int32):
    a, b, k = (
        generate_integers_with_extrema(0, dtype, 40, 30),
        generate_integers_with_extrema(1, dtype, 30, 50),
        tx.reduce_axis(30),
    )

    def define_matmul(A, B):
        return tx.compute((40, 50), lambda i, j: tx.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), k))

    check_all_schedules(define_matmul, [a, b], a.astype("int64") @ b.astype("int64"))
    assert (
        "words" in tx.auto_schedule(define_matmul(*create_placeholders(a, b)), tx.Host(cpu="x86-64")).script()
    ) == fits_int32


@pytest.mark.parametrize("seed", select_random_cases(range(12)))
def test_packed_dot_is_correct_after_random_primitives(seed):
    rng, (lhs_dtype, rhs_dtype, terms_per_word) = random.Random(seed), PACKING_CASES[seed % 6]
    x, w = (
        generate_integers_with_extrema(seed, lhs_dtype, 1, 5, 4, 6),
        generate_integers_with_extrema(seed + 1, rhs_dtype, 3, 5, 3, 3),
    )
    X, W = create_placeholders(x, w)
    s = tx.Schedule(ops.conv(X, W, pads=1, name="Y"))
    s["Y"].algorithm("words", size=terms_per_word)
    for stage, primitive, args, options in filter(None, (generate_call(rng, s) for _ in range(10))):
        candidate_schedule = s.copy()
        with suppress(tx.ScheduleError):
            getattr(candidate_schedule[stage], primitive)(*args, **options)
            tx.lower(candidate_schedule)
            s = candidate_schedule
    assert_arrays_match(
        tx.build(s, [X, W])(copy_with_guard_pages(x), copy_with_guard_pages(w)), compute_int32_convolution(x, w, 1)
    )


def test_packed_dot_compiles_for_aarch64_and_is_rejected_on_accelerators():
    A = tx.placeholder((16, 16), "int8")
    s = tx.Schedule(ops.matmul(A, A, name="C"))
    s["C"].algorithm("words", size=4)
    assert "x86" not in tx.build(s, [A], tx.Host(triple="aarch64-linux-gnu")).listing()
    for target, message in (
        ("davinci", "with packed dot products on an accelerator"),
        ("pim", "cannot build input.words for PIM"),
    ):
        with pytest.raises(tx.ScheduleError, match=message):
            tx.build(s, [A], target)


@pytest.mark.parametrize(
    ("dtype", "terms_per_word", "define_term"),
    [
        ("int16", 4, lambda A, k: A[k].astype("int32") * A[k].astype("int32")),
        ("uint16", 2, lambda A, k: A[k].astype("int32") * A[k].astype("int32")),
        ("int8", 3, lambda A, k: A[k].astype("int32") * A[k].astype("int32")),
        ("int8", 2, lambda A, k: A[k] * A[k]),
        ("int8", 2, lambda A, k: A[k].astype("int32") * A[7 - k].astype("int32")),
        ("int8", 2, lambda A, k: A[k].astype("uint8").astype("int32") * A[k].astype("int32")),
    ],
)
def test_packed_dot_rejects_unsupported_terms_and_sizes(dtype, terms_per_word, define_term):
    A, k = tx.placeholder((8,), dtype), tx.reduce_axis(8)
    s = tx.Schedule(tx.compute((), lambda: tx.sum(define_term(A, k), k, dtype="int32"), name="dot_product"))
    with pytest.raises(tx.ScheduleError, match='"words" algorithm'):
        s["dot_product"].algorithm("words", size=terms_per_word)
