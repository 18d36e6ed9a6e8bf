"""Batch, group, instance and local response normalization."""

import numpy as np

from tests.support import check_all_schedules, generate_normal
from texpr import ops


def test_channel_normalizations_match_numpy():
    x, scale, bias = generate_normal(2, 6, 5), abs(generate_normal(6)), generate_normal(7)[1:]

    def compute_expected(group_count):
        grouped_input = x.reshape(2, group_count, -1)
        standardized_input = (grouped_input - grouped_input.mean(-1, keepdims=True)) / np.sqrt(
            grouped_input.var(-1, keepdims=True) + 1e-5
        )
        return standardized_input.reshape(x.shape) * scale[:, None] + bias[:, None]

    check_all_schedules(ops.instance_norm, [x, scale, bias], compute_expected(6), 1e-5)
    check_all_schedules(lambda X, S, B: ops.group_norm(X, 2, S, B), [x, scale, bias], compute_expected(2), 1e-5)
    expected = (x - bias[:, None]) / np.sqrt(scale[:, None] + 1e-5) * scale[:, None] + bias[:, None]
    check_all_schedules(lambda X, S, B: ops.batch_norm(X, S, B, B, S), [x, scale, bias], expected, 1e-5)
    window_square_sums = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(6)], 1)
    for beta in 0.75, 0.6:
        check_all_schedules(
            lambda X, beta=beta: ops.local_response_norm(X, 4, 2.0, beta),
            [x],
            x / (1 + window_square_sums / 2) ** beta,
            1e-5,
        )
