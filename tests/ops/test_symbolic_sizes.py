"""Each operator with symbolic extents computes the same result as with fixed extents."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match
from texpr import ops


def create_indices(x):
    return (x > 0).astype("int64")


OPERATOR_CALLS = {
    "reductions": lambda x: (ops.mean(x, (0, 2)), ops.std(x, 1, True, x.shape[0] // 9), ops.logsumexp(x), x.min(0)),
    "softmax": lambda x: (ops.softmax(x, (0, 1)), ops.log_softmax(x, 1), ops.hardmax(x, (1, 2))),
    "sorting": lambda x: (ops.sort(x, None), ops.argmax(x, None, True, True), *ops.topk(x, x.shape[2] // 2)),
    "median": lambda x: (ops.median(x, (0, 2), keepdims=True), ops.median(x), ops.cumsum(x)),
    "norms": lambda x: (ops.layer_norm(x, x[0], x[0, 0]), ops.rms_norm(x, x[:1, :1], axis=2)),
    "batch_norm": lambda x: ops.batch_norm(x, *[tx.abs(x[0, :, 0])] * 4),
    "channels": lambda x: (ops.instance_norm(x, *[x[0, :, 0]] * 2), ops.group_norm(x, 2, *[x[0, :, 0]] * 2)),
    "local_response_norm": lambda x: ops.local_response_norm(x, 3),
    "max_pool": lambda x: ops.max_pool(x, (2, 3), 2, 1, ceil_mode=True, return_indices=True),
    "pools": lambda x: (ops.avg_pool(x, (3,), 2, auto_pad="SAME_LOWER"), ops.lp_pool(x, (2,))),
    "integer_pool": lambda x: ops.adaptive_avg_pool((x * 50).astype("int8"), (2, 3)),
    "adaptive": lambda x: (ops.adaptive_avg_pool(x, (3,)), ops.adaptive_max_pool(x, (3, 2))),
    "max_unpool": lambda x: ops.max_unpool(*ops.max_pool(x, (2,), 2, return_indices=True), x.shape),
    "conv": lambda x: ops.conv(x, ops.broadcast_to(x[:, :, 0, None], (*x.shape[:2], 3)), x[:, 0, 0], pads=1),
    "einsum": lambda x: (ops.einsum("...i,...i", x, x[:1]), ops.einsum("bii->bi", x @ x.transpose(0, 2, 1))),
    "reshape": lambda x: (x.reshape(-1, x.shape[1]), x.reshape(x.shape[::-1]), x.reshape(x.shape[0], 2, -1)),
    "roll": lambda x: (ops.roll(x, x.shape[0], 2), ops.roll(x, -x.shape[1]), ops.roll(x, x.shape[:2], (1, 2))),
    "tile": lambda x: (ops.tile(x, (2, 1)), ops.tile(x[0, 0], x.shape[0])),
    "pad": lambda x: tuple(
        ops.pad(x, [(0, 0), (x.shape[0], 0), (1, -x.shape[2] % 4)], mode) for mode in ("constant", "reflect", "wrap")
    ),
    "pad_all": lambda x: ops.pad(x, x.shape[0], constant_values=x.shape[1]),
    "concatenate": lambda x: (ops.concatenate([x, x[:1], x]), ops.stack([x, ops.flip(x)], 1)),
    "triangles": lambda x: (ops.tril(x, x.shape[2] - x.shape[1]), ops.triu(x, -x.shape[0])),
    "take": lambda x: (ops.take(x, [0, -1], 1), ops.take_along_axis(x, create_indices(x[:1]), 2)),
    "scatter": lambda x: (ops.scatter(x, create_indices(x), -x, 1), ops.scatter_add(x, create_indices(x), x, 2)),
    "bincount": lambda x: (ops.bincount(create_indices(x), x.shape[1], x), ops.bincount(create_indices(x), 2)),
    "dropout": lambda x: ops.dropout(x, ops.full((x.size + 7) // 8, 0b10110, "uint8")),
    "nms": lambda x: ops.nms(ops.stack([x[:, :, 0], x[:, :, 1], x[:, :, 0] + 2, x[:, :, 1] + 2], 2), x[..., 2], 0.3),
    "creation": lambda x: (ops.zeros(x.shape), ops.full(x.shape, x.shape[0] / 2), ops.arange(x.size, dtype="int32")),
    "pointwise": lambda x: (ops.leaky_relu(x, 1 / x.shape[0]), ops.fmod(x, x.shape[0]), ops.elu(x, x.shape[1])),
}


@pytest.mark.parametrize("name", OPERATOR_CALLS)
def test_symbolic_extents_match_fixed_extents(name):
    symbolic_input = tx.placeholder([tx.size(size_name) for size_name in "nch"])
    outputs = OPERATOR_CALLS[name](symbolic_input)
    for shape in (1, 2, 3), (3, 4, 7):
        x, fixed_shape_input = np.random.default_rng(0).standard_normal(shape, "float32"), tx.placeholder(shape)
        assert_arrays_match(
            tx.evaluate(outputs, {symbolic_input: x}),
            tx.evaluate(OPERATOR_CALLS[name](fixed_shape_input), {fixed_shape_input: x}),
            1e-6,
        )
