"""Special cases of the automatic scheduler, such as matrices with few columns and non-contiguous slices."""

import numpy as np
import pytest

import texpr as tx
from tests.support import RUNNABLE_HOSTS, check_all_schedules, create_placeholders, generate_array
from texpr import ops

AVX512_HOST = tx.Host(cpu="x86-64-v4")


def has_gather_or_scatter(define_output, *arrays):
    inputs = create_placeholders(*arrays)
    listing = tx.build(define_output(*inputs), inputs, AVX512_HOST).listing()
    return "masked.gather" in listing or "masked.scatter" in listing


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((257, 2), "float64"), ((70_001, 3), "float32"), ((2, 999, 6), "uint8"), ((20_003, 13), "int32")],
)
def test_column_reduction_of_narrow_matrix_matches_numpy(shape, dtype):
    x = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    expected = x.sum(-2), x.min(-2), x.argmax(-2), x - x.max(-2, keepdims=True)
    check_all_schedules(
        lambda X: (X.sum(-2), X.min(-2), X.argmax(-2), X - X.max(-2, keepdims=True)),
        [x],
        expected,
        targets=RUNNABLE_HOSTS[::3],
    )


def test_column_reduction_of_narrow_matrix_propagates_nan_is_accurate_and_unrolls_columns():
    x = generate_array(np.random.default_rng(1), (3000, 5), "float32", special_value_probability=0.001)
    check_all_schedules(lambda X: (X.max(0), X.argmax(0)), [x], (x.max(0), x.argmax(0)))
    constant_matrix = np.full((2_000_000, 3), 0.1, "float32")
    assert np.allclose(tx.jit(lambda X: X.sum(0))(constant_matrix), constant_matrix.sum(0, "float64"), 2e-5, 0)
    assert '.unroll("i0")' in tx.auto_schedule(create_placeholders(constant_matrix)[0].sum(0), AVX512_HOST).script()


@pytest.mark.parametrize("shape", [(3, 200, 301), (2, 3, 40_001), (700, 9, 40), (5, 6, 50, 130)])
def test_reduction_of_large_slice_emits_no_gather(shape):
    x = np.random.default_rng(0).integers(-3, 9, shape).astype("float32")
    input_slice = x[..., 1:, 2:-1]
    check_all_schedules(
        lambda X: (X[..., 1:, 2:-1].sum(), X[..., 1:, 2:-1].argmin()), [x], (input_slice.sum(), input_slice.argmin())
    )
    assert not has_gather_or_scatter(lambda X: X[..., 1:, 2:-1].sum(), x)


def test_per_channel_expression_emits_no_scatter():
    def mix_channels(xp, x):
        r, g, b = (x[..., channel].astype("int32") for channel in range(3))
        return xp.stack([(i * r + 150 * g - 29 * b >> 8) + (r ^ g | b) * i for i in range(3, 6)], -1).astype("uint8")

    x = np.random.default_rng(0).integers(0, 256, (7, 128, 3), "uint8")
    check_all_schedules(lambda X: mix_channels(ops, X), [x], mix_channels(np, x))
    assert not has_gather_or_scatter(lambda X: mix_channels(ops, X), x)


@pytest.mark.parametrize("matrix_size", [2, 3, 4])
def test_batched_matmul_of_small_matrices_matches_numpy(matrix_size):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 101, matrix_size, matrix_size)).astype("float32")
    check_all_schedules(lambda A, B: A @ B, [a, b], a @ b)


def test_weighted_mean_computes_each_weight_once():
    x, k = np.random.default_rng(0).random(300, "float32"), tx.reduce_axis(25)

    def compute_weighted_mean(X):
        def compute_element(i):
            weight = tx.exp(-((X[i + k] - X[i]) ** 2))
            return tx.sum(weight * X[i + k], k) / tx.sum(weight, k)

        return tx.compute((276,), compute_element)

    windows = np.lib.stride_tricks.sliding_window_view(x, 25)
    weights = np.exp(-((windows - x[:276, None]) ** 2))
    check_all_schedules(compute_weighted_mean, [x], (weights * windows).sum(1) / weights.sum(1), 1e-5)
    assert "compute_with" in tx.auto_schedule(compute_weighted_mean(*create_placeholders(x)), AVX512_HOST).script()


def test_common_producer_of_inlined_stages_is_inlined():
    y = tx.exp(tx.placeholder((1000,)))
    assert [stage_report.placement for stage_report in tx.auto_schedule((y + 1) * (y - 2)).explain().values()][:-1] == [
        "inline"
    ] * 3


@pytest.mark.parametrize(
    ("shape", "define_output"),
    [
        ((128, 3, 3), lambda xp, x: x.transpose(0, 2, 1) + x),
        ((71, 2), lambda xp, x: xp.stack([x[:, 0] + x[:, 1]] * 2, -1)),
    ],
)
def test_interleaved_uint8_addition_compiles(shape, define_output):
    """LLVM 22 does not terminate on these programs for AVX-512 unless the shuffles have an optimization barrier."""
    x = np.random.default_rng(0).integers(0, 256, shape, "uint8")
    assert not has_gather_or_scatter(lambda X: define_output(ops, X), x)
    check_all_schedules(lambda X: define_output(ops, X), [x], define_output(np, x))
