"""The operators that are attached to `Tensor` as methods."""

import numpy as np
import pytest

from tests.support import check_all_schedules, generate_normal


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sum(), x.prod(0), x.mean(axis=(0, 2), keepdims=True), x.var(-1, ddof=1), x.std(1), x.cumsum(1)),
        lambda x: (x.max(1), x.min(), x.argmax(), x.argmin(-1, keepdims=True), (x > 1).any(0), (x > -1).all(2)),
        lambda x: (x.reshape(6, -1), x.reshape((4, 6)), x.reshape(x.size), x.ravel()),
        lambda x: (x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1))),
    ],
)
def test_tensor_methods_match_ndarray_methods(function):
    x = generate_normal(2, 3, 4)
    check_all_schedules(function, [x], tuple(map(np.asarray, function(x))), 1e-5)
