"""Properties common to all operators: dtype promotion, 0-d tensors, and out-of-range or masked arguments."""

import math
from functools import partial

import numpy as np
import pytest

import texpr as tx
from tests.ops.support import INT64_MAX, INT64_MIN, MATRIX, compute_gelu, evaluate_function
from tests.support import DTYPES, INTEGER_DTYPES, assert_arrays_match, is_float
from texpr import ops


def compute_logsumexp(x):
    return np.logaddexp.reduce(x, -1)


FLOAT_FUNCTIONS = {
    "mean": (ops.mean, np.mean),
    "var": (ops.var, np.var),
    "std": (ops.std, np.std),
    "median": (ops.median, np.median),
    "logsumexp": (ops.logsumexp, compute_logsumexp),
    "softmax": (ops.softmax, lambda x: np.exp(x - x.max() - compute_logsumexp(x - x.max()))),
    "log_softmax": (ops.log_softmax, lambda x: x - x.max() - compute_logsumexp(x - x.max())),
    "layer_norm": (lambda x: ops.layer_norm(x, None, None), lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5)),
    "rms_norm": (lambda x: ops.rms_norm(x, None), lambda x: x / np.sqrt((x * x).mean() + 1e-5)),
    "lp_pool": (lambda x: ops.lp_pool(x, x.shape)[0:1], lambda x: np.linalg.norm(x, keepdims=True)),
    "gelu": (ops.gelu, compute_gelu),
    "gelu_tanh": (
        partial(ops.gelu, approximate=True),
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    ),
    "elu": (partial(ops.elu, alpha=2), lambda x: np.where(x < 0, 2 * np.expm1(x), x)),
    "leaky_relu": (ops.leaky_relu, lambda x: np.maximum(x, x / 100)),
    "hard_sigmoid": (partial(ops.hard_sigmoid, alpha=3, beta=0), lambda x: np.clip(3 * x, 0, 1)),
    "hard_swish": (ops.hard_swish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "softplus": (ops.softplus, lambda x: np.logaddexp(x, 0)),
    "log1p": (ops.log1p, np.log1p),
    "expm1": (ops.expm1, np.expm1),
    "arctan": (ops.arctan, np.arctan),
    "arctan2": (lambda x: ops.arctan2(x, x[::-1]), lambda x: np.arctan2(x, x[::-1])),
}


@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_float_function_of_integers_matches_numpy(name):
    function, reference_function = FLOAT_FUNCTIONS[name]
    for dtype in ["bool", *INTEGER_DTYPES]:
        dtype_limits = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        x = np.array([*dtype_limits, *np.array([1, 50, 100, -3]).astype(dtype).tolist()], dtype)
        result_dtype, tolerance = ("float64", 1e-12) if x.itemsize > 2 else ("float32", 1e-5)
        with np.errstate(all="ignore"):
            expected = np.asarray(reference_function(x.astype("float64"))).astype(result_dtype)
        assert_arrays_match(evaluate_function(function, x), expected, tolerance)


@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_float_function_preserves_float_dtype(name):
    for dtype in filter(is_float, DTYPES):
        assert FLOAT_FUNCTIONS[name][0](tx.placeholder((6,), dtype)).dtype == dtype


ZERO_DIMENSIONAL_CALLS = {
    **{
        name: lambda xp, x, name=name: tuple(getattr(xp, name)(x, axis) for axis in (None, 0, -1))
        for name in ("sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "cumsum", "argsort")
    },
    "statistics": lambda xp, x: (xp.mean(x), xp.var(x), xp.std(x), xp.median(x), xp.median(x, keepdims=True)),
    "take": lambda xp, x: (xp.take(x, [0, -1]), xp.take(x, 0, 0), xp.take(x, [])),
    "movement": lambda xp, x: (xp.roll(x, 1), xp.flip(x), xp.tile(x, 2), xp.transpose(x), xp.stack([x, x])),
    "einsum": lambda xp, x: xp.einsum(",->", x, x),
}


@pytest.mark.parametrize("name", ZERO_DIMENSIONAL_CALLS)
def test_zero_dimensional_tensor_matches_numpy(name):
    call_operator, x = ZERO_DIMENSIONAL_CALLS[name], np.array(3, "float32")
    assert_arrays_match(tx.jit(lambda x: call_operator(ops, x))(x), call_operator(np, x))


@pytest.mark.parametrize("shape", [MATRIX.shape, (tx.size("n"), tx.size("m"))])
@pytest.mark.parametrize("large_integer", [INT64_MAX, INT64_MIN, 2**70 + 1])
def test_large_integer_arguments_do_not_overflow(shape, large_integer):
    X, stride = tx.placeholder(shape), abs(large_integer)
    outputs = (
        ops.roll(X, large_integer, 1),
        ops.tril(X, large_integer),
        ops.triu(X, large_integer),
        ops.max_pool(X, (2,), stride, ceil_mode=True),
        ops.avg_pool(X, (2,), stride, auto_pad="SAME_UPPER"),
        ops.max_pool(X, (1,), dilations=stride),
    )
    expected = (
        np.roll(MATRIX, large_integer % 5, 1),
        MATRIX * (large_integer > 0),
        MATRIX * (large_integer < 0),
        MATRIX[:, 1:2],
        MATRIX[:, :2].mean(1, keepdims=True),
        MATRIX,
    )
    assert_arrays_match(tx.build(outputs, [X])(MATRIX), expected)


@pytest.mark.parametrize("shape", [MATRIX.shape, (tx.size("n"), tx.size("m"))])
@pytest.mark.parametrize(
    "define_output",
    [
        lambda x: ops.pad(x, INT64_MAX),
        lambda x: ops.tile(x, (INT64_MAX // 3 * 2 + 2, 1)),
        lambda x: ops.tile(x, (2**62, 2**62)),
        lambda x: ops.tile(x, (-x.shape[0], 1)),
        lambda x: ops.tile(ops.broadcast_to(x[0, 0], x.shape[1] + 2**16 - 5), 2**48),
        lambda x: ops.topk(x, INT64_MAX),
        lambda x: ops.topk(x, 2**64 - 1),
        lambda x: ops.max_pool(x, (3,), dilations=INT64_MAX),
        lambda x: ops.avg_pool(x, (2,), INT64_MAX, INT64_MAX),
        lambda x: ops.reshape(x, (2**32, 2**32, -1)),
        lambda x: ops.arange(INT64_MIN, INT64_MAX),
        lambda x: ops.arange(INT64_MAX, INT64_MAX + 2),
        lambda x: ops.arange(-1e308, 1e308, 1e-308),
        lambda x: ops.arange(x.shape[0] * 100, dtype="uint8"),
        lambda x: ops.full(2, x.shape[0] * 100, "uint8"),
        lambda x: ops.pad(x.astype("uint8"), 1, constant_values=-x.shape[0]),
    ],
)
def test_argument_out_of_range_is_rejected(shape, define_output):
    X = tx.placeholder(shape)
    with pytest.raises(tx.Error):
        tx.build(define_output(X), [X])(MATRIX)


MASKED_VECTOR = np.ma.array([1, 1], mask=[False, True])

MASKED_SCALAR = np.ma.array(1, mask=True)


@pytest.mark.parametrize(
    "define_output",
    [
        lambda x: ops.sum(MASKED_VECTOR),
        lambda x: ops.concatenate([x[0], MASKED_VECTOR]),
        lambda x: ops.take(x, MASKED_VECTOR),
        lambda x: ops.take(x, [MASKED_VECTOR]),
        lambda x: ops.scatter(x[0], [0, 1], MASKED_VECTOR),
        lambda x: ops.leaky_relu(x, MASKED_VECTOR),
        lambda x: ops.relu(MASKED_SCALAR),
        lambda x: ops.full(2, np.ma.masked),
        lambda x: ops.pad(x, 1, constant_values=MASKED_SCALAR),
        lambda x: ops.pad(x, MASKED_VECTOR),
        lambda x: ops.roll(x, MASKED_VECTOR, (0, 1)),
        lambda x: ops.tril(x, MASKED_SCALAR),
    ],
)
def test_masked_array_is_rejected(define_output):
    with pytest.raises(tx.Error, match="masked array"):
        define_output(tx.placeholder((2, 2)))
