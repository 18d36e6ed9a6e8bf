"""Conversion and validation of axes and other operator options."""

import numpy as np
import pytest

import texpr as tx
from tests.ops.support import MATRIX, evaluate_function
from tests.support import assert_arrays_match, assert_raises_with_substrings
from texpr import ops

X = tx.placeholder((4, 8), name="X")


def test_options_accept_numpy_integers_and_arrays():
    X, uint8 = tx.placeholder((400,)), np.uint8
    assert ops.pad(X, uint8(200)).shape == (800,)
    assert ops.reshape(X, (uint8(20), -1)).shape == ops.reshape(X, np.array([20, 20], uint8)).shape == (20, 20)
    assert ops.topk(X, uint8(2))[0].shape == ops.adaptive_max_pool(X, np.array([2])).shape == (2,)
    assert ops.avg_pool(X, np.array([200], uint8), np.array([100]), np.array([50, 50])).shape == (4,)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: ops.std(x, 1, ddof=k),
        lambda x, k: ops.layer_norm(x, None, None, k),
        lambda x, k: ops.batch_norm(x, x[0], x[1], x[2], x[0] * x[0], k),
        lambda x, k: ops.leaky_relu(x, k),
        lambda x, k: ops.elu(x, k),
        lambda x, k: ops.hard_sigmoid(x / 10, k, k),
        lambda x, k: ops.local_response_norm(x, k, k, k, k),
        lambda x, k: ops.topk(x, k, k - 1),
        lambda x, k: ops.cumsum(ops.tile(ops.pad(x, k), (k, 1)), k - 2),
        lambda x, k: ops.max_pool(x, (k,), k, k - 1, k),
        lambda x, k: (
            ops.reshape(x, (k + 3, -1)) + ops.arange(k + 1, dtype="float32") + ops.full((k + 1,), k, "float32")
        ),
    ],
)
def test_numpy_integer_option_is_equivalent_to_int(function):
    x = MATRIX - 7
    expected = evaluate_function(lambda X: function(X, 2), x)
    assert_arrays_match(evaluate_function(lambda X: function(X, np.int64(2)), x), expected)
    assert_arrays_match(tx.jit(function)(x, np.int64(2)), expected, 1e-6)


@pytest.mark.parametrize(
    ("raising_function", "expected_substrings"),
    [(lambda: ops.sum(X, [0, [1]]), ["no axis [1]"]), (lambda: ops.sort(X, 2), ["X", "no axis 2"])],
)
def test_definition_error_names_cause(raising_function, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, raising_function, *expected_substrings)
