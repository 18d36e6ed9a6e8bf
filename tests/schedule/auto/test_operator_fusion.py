"""Fusion of library operators by the automatic scheduler."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, check_all_schedules, generate_normal
from texpr import ops


def test_fused_reductions_allocate_no_full_size_temporary():
    X, Y, C = tx.placeholder((512, 768)), tx.placeholder((512, 768)), tx.placeholder((64, 768))
    residual_sum = X + Y
    for output in (
        ops.softmax(X),
        ops.layer_norm(X, Y[0], Y[1]),
        residual_sum * tx.rsqrt(ops.mean(residual_sum * residual_sum, -1, keepdims=True)),
        ops.sum(X * Y, -1) / tx.sqrt(ops.sum(X * X, -1) * ops.sum(Y * Y, -1)),
        ops.argmin(ops.sum((X[:, None, :8] - C[:, :8]) ** 2, -1), -1),
        tx.tanh(ops.max_pool(tx.exp(ops.reshape(X, (96, 64, 64))), (3, 3), 2, 1)),
    ):
        reports = list(tx.auto_schedule(output).explain().values())
        assert max(report.buffer_bytes for report in reports[:-1]) <= 512 * 768 * 4 / 32


def test_sibling_reductions_share_one_loop():
    x = generate_normal(40, 500)
    X = tx.placeholder(x.shape)
    for outputs in ([ops.sum(X, 1), ops.max(X, 1)], ops.sum(X, 1) * ops.max(X, 1)):
        assert tx.lower(tx.auto_schedule(outputs)).count("for k.outer in") == 1
    check_all_schedules(lambda X: (ops.sum(X, 1), ops.max(X, 1)), [x], (x.sum(1), x.max(1)), 1e-4)


def test_reductions_fuse_through_reshapes_and_transposes():
    def define_group_norm(X):
        groups = ops.reshape(tx.exp(X), (8, -1))
        return ops.reshape((groups - ops.mean(groups, 1, True)) / ops.std(groups, 1, True), X.shape)

    def define_transposed_softmax(X):
        return ops.transpose(ops.softmax(ops.transpose(X, (1, 0, 2))), (1, 0, 2))

    x = generate_normal(32, 30, 40)
    groups, exponentials = np.exp(x).reshape(8, -1), np.exp(x)
    expected_group_norm = ((groups - groups.mean(1, keepdims=True)) / groups.std(1, keepdims=True)).reshape(x.shape)
    for define_output, expected in (
        (define_group_norm, expected_group_norm),
        (define_transposed_softmax, exponentials / exponentials.sum(-1, keepdims=True)),
    ):
        *intermediate_reports, _ = tx.auto_schedule(define_output(tx.placeholder(x.shape))).explain().values()
        assert all(
            report.placement != "at root" and (report.recomputation or 1) < 1.1 for report in intermediate_reports
        )
        check_all_schedules(define_output, [x], expected, 1e-4)


@pytest.mark.parametrize("shape", [(3, 101, 768), (1001, 7)])
def test_dependent_outputs_share_one_loop_nest_without_large_temporary(shape):
    x, residual = np.random.default_rng(0).standard_normal((2, *shape), "float32")
    X, Residual = tx.placeholder(shape), tx.placeholder(shape)
    residual_sum = X + Residual
    mean = ops.mean(residual_sum, -1, True)
    variance = ops.mean((residual_sum - mean) ** 2, -1, True)
    s = tx.auto_schedule((residual_sum, (residual_sum - mean) * tx.rsqrt(variance), mean, variance))
    top_level_lines = [line for line in tx.lower(s).splitlines()[1:] if line[4] != " "]
    assert len(top_level_lines) == 1 and top_level_lines[0].startswith("    for ")
    expected_sum = (x + residual).astype("float64")
    expected_mean, expected_variance = expected_sum.mean(-1, keepdims=True), expected_sum.var(-1, keepdims=True)
    assert_arrays_match(
        tx.build(s, [X, Residual])(x, residual),
        tuple(
            a.astype("float32")
            for a in (
                expected_sum,
                (expected_sum - expected_mean) / expected_variance**0.5,
                expected_mean,
                expected_variance,
            )
        ),
        1e-4,
    )
