"""Operators that reshape, reorder, pad and concatenate tensors."""

import numpy as np
import pytest

import texpr as tx
from tests.ops.support import MATRIX
from tests.support import (
    RUNNABLE_HOSTS,
    assert_arrays_match,
    assert_raises_with_substrings,
    check_all_schedules,
    create_float32_array,
    generate_normal,
)
from texpr import ops

X = tx.placeholder((4, 8), name="X")
N = tx.placeholder((4,), "uint8", name="N")


MANIPULATIONS = {
    "reshape": lambda xp, x: xp.reshape(x, (7, -1, 3)),
    "transpose": lambda xp, x: xp.transpose(x, (2, 0, 1)),
    "T": lambda xp, x: x.T,
    "broadcast_to": lambda xp, x: xp.broadcast_to(x[:, :1], (2, 3, 4, 35)),
    "broadcast_to_integer_shape": lambda xp, x: xp.broadcast_to(x[0, 0, :1], 5),
    "concatenate": lambda xp, x: xp.concatenate([x, x[..., :0], x[..., 3:9], x], -1),
    "tril": lambda xp, x: xp.tril(x, 2),
    "triu": lambda xp, x: xp.triu(x, -1),
    "slices": lambda xp, x: x[::-1, None, -30:99:4, ..., 30:2:-3],
    "integers": lambda xp, x: x[-1, :, 4],
    "pad": lambda xp, x: xp.pad(x, ((0, 0), (1, 2), (20, 3)), constant_values=7),
    **{mode: lambda xp, x, mode=mode: xp.pad(x, (4, 2), mode) for mode in ("edge", "wrap", "reflect", "symmetric")},
    "take": lambda xp, x: xp.take(x, np.array([[1, -1], [0, 17]]), 1),
    "take_flat": lambda xp, x: xp.take(x, np.array([5, 1000, -2])),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argsort(x, 1)[:1, :5], 1),
}


@pytest.mark.parametrize("name", MANIPULATIONS)
def test_manipulation_matches_numpy(name):
    x = generate_normal(3, 18, 35)
    check_all_schedules(
        lambda X: MANIPULATIONS[name](ops, X), [x], MANIPULATIONS[name](np, x), targets=RUNNABLE_HOSTS[:3:2]
    )


def test_flip_and_tile_match_numpy():
    x = generate_normal(2, 3, 4)
    check_all_schedules(lambda X: (ops.flip(X), ops.flip(X, (0, -1))), [x], (np.flip(x), np.flip(x, (0, -1))))
    check_all_schedules(
        lambda X: (ops.tile(X, 2), ops.tile(X, (2, 1, 3, 1))), [x], (np.tile(x, 2), np.tile(x, (2, 1, 3, 1)))
    )


@pytest.mark.parametrize(("shift", "axis"), [(2, None), (-7, -1), ((1, -2), (0, 1)), (1, (0, 1)), ((1, 2), 1)])
def test_roll_matches_numpy(shift, axis):
    x = generate_normal(4, 5)
    check_all_schedules(lambda X: ops.roll(X, shift, axis), [x], np.roll(x, shift, axis))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stack_matches_numpy(axis):
    x = generate_normal(4, 5)
    check_all_schedules(lambda X: ops.stack([X, -X, X * 2], axis), [x], np.stack([x, -x, x * 2], axis))


def test_concatenate_promotes_three_dtypes_as_numpy_does():
    arrays = create_float32_array([0.5]), np.int16([-1]), np.uint16([65535])
    check_all_schedules(lambda *operands: ops.concatenate(operands), arrays, np.concatenate(arrays))


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_roll_reads_its_shift_at_run_time(dtype):
    X, Shift = tx.placeholder((3, tx.size("n"))), tx.placeholder((), dtype)
    kernel = tx.build((ops.roll(X, Shift, 0), ops.roll(X, (1, Shift), (0, 1)), ops.roll(X, Shift)), [X, Shift])
    for shift in (0, 11, np.iinfo(dtype).min, np.iinfo(dtype).max):
        expected = np.roll(MATRIX, shift % 3, 0), np.roll(MATRIX, (1, shift % 5), (0, 1)), np.roll(MATRIX, shift % 15)
        assert_arrays_match(kernel(MATRIX, np.array(shift, dtype)), expected)


def test_roll_accepts_numpy_integer_under_jit():
    roll_rows_backward = tx.jit(lambda x, shift: ops.roll(x, -shift, 0))
    for shift in np.int64([1, 11, -2]):
        assert_arrays_match(roll_rows_backward(MATRIX, shift), np.roll(MATRIX, -shift, 0))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_triangle_offset_does_not_overflow_at_run_time(dtype):
    compute_triangles = tx.jit(lambda x, k: (ops.tril(x, k), ops.triu(x, k)))
    for k in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        clamped_offset = max(-9, min(k, 9))
        assert_arrays_match(
            compute_triangles(MATRIX, np.array(k, dtype)),
            (np.tril(MATRIX, clamped_offset), np.triu(MATRIX, clamped_offset)),
        )


@pytest.mark.parametrize(
    ("raising_function", "expected_substrings"),
    [
        (lambda: ops.roll(X, (1, 2, 3), (0, 1)), ["one shift, or one for each"]),
        (lambda: ops.stack([X, N]), ["stack requires", "the same shape"]),
        (lambda: ops.reshape(X, None), ["reshape has extent None"]),
        (lambda: ops.broadcast_to(X, None), ["broadcast_to has extent None"]),
        (lambda: ops.concatenate(3), ["a list of one or more tensors"]),
        (lambda: ops.pad(X, 1, constant_values=(0, 1)), ["one constant value"]),
        (lambda: ops.pad(X, 1.5), ["integer widths"]),
        (lambda: ops.reshape(X, (5, -1)), ["X", "counts differ"]),
    ],
)
def test_definition_error_names_cause(raising_function, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, raising_function, *expected_substrings)
