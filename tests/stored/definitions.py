"""Definitions whose keys, stage names and schedules are stored. Editing one invalidates its stored data."""

import numpy as np
import onnx
import sympy

import texpr as tx
from texpr import ops

DEFINITIONS = {}
"""Maps a name to a function that returns (outputs, inputs)."""
SYMBOLIC_SIZE_VALUES = {"n": 19, "m": 12}
"""The values of the symbolic sizes in sample inputs."""

# A definition key depends on the order in which a process first uses symbolic sizes, so use `n` and `m` at import.
tx.placeholder((tx.size("n"), tx.size("m")))


def register_definition(name, define_outputs, *input_specs, dtype="float32"):
    """Add `define_outputs` to `DEFINITIONS` under `name`, with one placeholder for each entry of `input_specs`.

    An entry of `input_specs` is a shape, or a (shape, dtype) pair. A string extent names a symbolic size.
    """

    def create_definition():
        inputs = []
        for index, input_spec in enumerate(input_specs):
            shape, input_dtype = input_spec if input_spec and isinstance(input_spec[0], tuple) else (input_spec, dtype)
            extents = [tx.size(extent) if isinstance(extent, str) else extent for extent in shape]
            inputs.append(tx.placeholder(extents, input_dtype, f"x{index}"))
        return define_outputs(*inputs), inputs

    DEFINITIONS[name] = create_definition


def create_constant(shape, dtype="float32"):
    return tx.constant((np.arange(np.prod(shape)) % 7 - 3).reshape(shape).astype(dtype))


MATRIX_SHAPE, IMAGE_SHAPE, CHANNEL_SHAPE, INDEX_INPUT_SPEC = (12, 40), (1, 4, 12, 18), (4,), ((12, 5), "int64")

for name in ("relu", "leaky_relu", "elu", "hard_sigmoid", "hard_swish", "softplus", "log1p", "expm1", "arctan"):
    register_definition(name, getattr(ops, name), MATRIX_SHAPE)
for name in ("sign", "isinf", "softmax", "log_softmax", "hardmax", "sort", "argsort", "tril", "triu", "transpose"):
    register_definition(name, getattr(ops, name), MATRIX_SHAPE)
for name in ("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos", "sqrt", "rsqrt", "abs", "floor", "ceil", "round"):
    register_definition(name, getattr(tx, name), MATRIX_SHAPE)
for name in ("sum", "mean", "prod", "max", "min", "var", "std", "logsumexp", "cumsum", "median", "argmax", "argmin"):
    register_definition(name, lambda x, name=name: getattr(ops, name)(x, 1), MATRIX_SHAPE)
    register_definition(f"{name}_flat", getattr(ops, name), MATRIX_SHAPE)
for name in ("arctan2", "fmod", "trunc_divide"):
    register_definition(name, getattr(ops, name), MATRIX_SHAPE, MATRIX_SHAPE)

for name, define_outputs, *input_specs in [
    ("arithmetic", lambda x, y: (x * 2 - y / 3 + 1) ** 2 + -x % 2.5 + x // 0.5, MATRIX_SHAPE, (40,)),
    ("power", lambda x, y: tx.abs(x) ** y + tx.abs(x) ** 0.5, MATRIX_SHAPE, MATRIX_SHAPE),
    (
        "where",
        lambda x, y: tx.where((x > y) & ~tx.isnan(x), tx.clip(x, -1, 1), tx.minimum(x, y)),
        MATRIX_SHAPE,
        MATRIX_SHAPE,
    ),
    ("any_all", lambda x: [ops.any(x > 2, 1), ops.all(x < 2, 0)], MATRIX_SHAPE),
    ("astype", lambda x: x.astype("float16").astype("float64"), MATRIX_SHAPE),
    ("max_pool", lambda x: ops.max_pool(x, (3, 3), 2, 1), IMAGE_SHAPE),
    ("max_pool_wide", lambda x: ops.max_pool(x, (9, 9), 1, 4), IMAGE_SHAPE),
    ("max_pool_indices", lambda x: ops.max_pool(x, (2, 2), 2, ceil_mode=True, return_indices=True), IMAGE_SHAPE),
    (
        "max_unpool",
        lambda x: ops.max_unpool(*ops.max_pool(x, (2, 2), 2, return_indices=True), IMAGE_SHAPE),
        IMAGE_SHAPE,
    ),
    ("avg_pool", lambda x: ops.avg_pool(x, (3, 3), 1, 1), IMAGE_SHAPE),
    ("avg_pool_channels_last", lambda x: ops.avg_pool(x, (2, 2), 2, channels_last=True), IMAGE_SHAPE),
    ("lp_pool", lambda x: ops.lp_pool(x, (2, 2), 2), IMAGE_SHAPE),
    ("adaptive_avg_pool", lambda x: ops.adaptive_avg_pool(x, (5, 5)), IMAGE_SHAPE),
    ("adaptive_max_pool", lambda x: ops.adaptive_max_pool(x, (5, 5)), IMAGE_SHAPE),
    ("conv", lambda x, w, b: ops.conv(x, w, b, pads=1), IMAGE_SHAPE, (8, 4, 3, 3), (8,)),
    ("conv_depthwise", lambda x, w: ops.conv(x, w, strides=2, pads=1, group=4), IMAGE_SHAPE, (4, 1, 3, 3)),
    ("conv_constant", lambda x: ops.relu(ops.conv(x, create_constant((16, 4, 3, 3)), pads=1)), IMAGE_SHAPE),
    ("matmul", lambda a, b: a @ b, (48, 40), (40, 56)),
    ("matmul_batched", ops.matmul, (3, 20, 16), (3, 16, 24)),
    ("matmul_vector", ops.matmul, MATRIX_SHAPE, (40,)),
    ("matmul_constant", lambda a: a @ create_constant((40, 24)), MATRIX_SHAPE),
    ("einsum", lambda a, b: ops.einsum("bik,bjk->bij", a, b), (3, 20, 16), (3, 24, 16)),
    ("einsum_trace", lambda a: ops.einsum("ii->i", a), (12, 12)),
    ("attention", lambda q, k, v: ops.softmax(q @ k.T * 0.25) @ v, MATRIX_SHAPE, (20, 40), (20, 16)),
    ("topk", lambda x: ops.topk(x, 5), (6, 300)),
    ("argmax_by_sort", lambda x: ops.argsort(x, descending=True)[..., 0], (4, 3000)),
    ("iou", ops.iou, (9, 4), (7, 4)),
    ("nms", lambda boxes, scores: ops.nms(boxes, scores, 0.5), (9, 4), (9,)),
    ("layer_norm", ops.layer_norm, MATRIX_SHAPE, (40,), (40,)),
    ("rms_norm", ops.rms_norm, MATRIX_SHAPE, (40,)),
    ("batch_norm", ops.batch_norm, IMAGE_SHAPE, CHANNEL_SHAPE, CHANNEL_SHAPE, CHANNEL_SHAPE, CHANNEL_SHAPE),
    ("instance_norm", ops.instance_norm, IMAGE_SHAPE, CHANNEL_SHAPE, CHANNEL_SHAPE),
    ("group_norm", lambda x, scale, bias: ops.group_norm(x, 2, scale, bias), IMAGE_SHAPE, CHANNEL_SHAPE, CHANNEL_SHAPE),
    ("local_response_norm", lambda x: ops.local_response_norm(x, 3), IMAGE_SHAPE),
    (
        "creation",
        lambda x: x + ops.arange(40, dtype="float32") + ops.zeros(MATRIX_SHAPE) + ops.full((40,), 1.5),
        MATRIX_SHAPE,
    ),
    ("reshape", lambda x: ops.reshape(x, (8, -1)).T.ravel(), MATRIX_SHAPE),
    ("broadcast_to", lambda x: ops.broadcast_to(x, (3, 12, 40)), MATRIX_SHAPE),
    ("slices", lambda x: x[1:-1, ::2] - x[2:, None, ::-2][:, 0] + x[0, 20:], MATRIX_SHAPE),
    ("flip_roll_tile", lambda x: ops.tile(ops.roll(ops.flip(x, 0), 3, 1), (2, 1)), MATRIX_SHAPE),
    ("concatenate_stack", lambda x, y: [ops.concatenate([x, y], 1), ops.stack([x, y])], MATRIX_SHAPE, MATRIX_SHAPE),
    (
        "pad",
        lambda x: [ops.pad(x, 2, mode) for mode in ("constant", "edge", "wrap", "reflect", "symmetric")],
        MATRIX_SHAPE,
    ),
    ("take", lambda x, i: ops.take(x, i, 1), MATRIX_SHAPE, INDEX_INPUT_SPEC),
    ("take_along_axis", lambda x, i: ops.take_along_axis(x, i, 1), MATRIX_SHAPE, INDEX_INPUT_SPEC),
    ("index_array", lambda x, i: x[i], MATRIX_SHAPE, INDEX_INPUT_SPEC),
    ("scatter", lambda x, i, y: ops.scatter(x, i, y, 1), MATRIX_SHAPE, INDEX_INPUT_SPEC, (12, 5)),
    ("scatter_add", lambda x, i, y: ops.scatter_add(x, i, y, 1), MATRIX_SHAPE, INDEX_INPUT_SPEC, (12, 5)),
    ("bincount", lambda i, weights: ops.bincount(i, 12, weights), ((40,), "int64"), (40,)),
    ("dropout", ops.dropout, MATRIX_SHAPE, ((60,), "uint8")),
    ("symbolic_softmax", ops.softmax, ("n", "m")),
    ("symbolic_mean", lambda x: x.mean(0), ("n", "m")),
    ("symbolic_var", lambda x: x.var(1), ("n", "m")),
    ("symbolic_matmul", ops.matmul, ("n", 40), (40, "m")),
    ("symbolic_layer_norm", ops.layer_norm, ("n", 40), (40,), (40,)),
    ("symbolic_max_pool", lambda x: ops.max_pool(x, (3, 3), 2, 1), (1, 4, "n", "m")),
    ("symbolic_conv", lambda x, w: ops.conv(x, w, pads=1), ("n", 4, 6, 6), (8, 4, 3, 3)),
    ("symbolic_topk", lambda x: ops.topk(x, 3), ("m", "n")),
    ("symbolic_argmax", lambda x: ops.argmax(x, 1), ("n", "m")),
    ("symbolic_slices", lambda x: x[1:] - x[:-1], ("n",)),
    ("symbolic_broadcast", lambda x, y: x + y, ("n", "m"), ("m",)),
    ("symbolic_reshape", lambda x: x.reshape(-1), ("n", "m")),
    ("symbolic_concatenate", lambda x, y: ops.concatenate([x, y]), ("n",), ("m",)),
    ("symbolic_cumsum", ops.cumsum, ("n",)),
]:
    register_definition(name, define_outputs, *input_specs)

register_definition("half_softmax", ops.softmax, (32, 64), dtype="float16")
register_definition("half_matmul", lambda a, b: ops.matmul(a, b, name="C"), (32, 48), (48, 32), dtype="float16")
register_definition("half_max_pool", lambda x: ops.max_pool(x, (3, 3), 2, 1), IMAGE_SHAPE, dtype="float16")
register_definition("half_topk", lambda x: ops.topk(x, 4), (2, 64), dtype="float16")
register_definition(
    "int8_matmul", lambda a: ops.matmul(a, create_constant((256, 16), "int8"), name="M"), ((6, 256), "int8")
)


def register_typed_definition(*input_specs):
    return lambda define_outputs: register_definition(
        define_outputs.__name__.replace("define", "typed"), define_outputs, *input_specs
    )


@register_typed_definition(IMAGE_SHAPE)
def define_pool(X):
    kh, kw = tx.reduce_axis(3, "kh"), tx.reduce_axis(3, "kw")

    def reduce_window(n, c, h, w):
        y, x = 2 * h + kh - 1, 2 * w + kw - 1
        return tx.max(X[n, c, y, x], axis=[kh, kw], where=(y >= 0) & (x >= 0))

    return tx.compute((1, 4, 6, 9), reduce_window, name="Y")


@register_typed_definition(MATRIX_SHAPE)
def define_stencil(X):
    A = tx.compute(MATRIX_SHAPE, lambda i, j: X[i, j] * 2, name="A")
    return tx.compute((11, 40), lambda y, x: A[y, x] + A[y + 1, x], name="B")


@register_typed_definition(MATRIX_SHAPE)
def define_siblings(X):
    return [
        tx.compute(MATRIX_SHAPE, lambda i, j: X[i, j] * tx.cos(j * 0.5), name="A"),
        tx.compute(MATRIX_SHAPE, lambda i, j: X[i, j] + i / 4, name="B"),
    ]


@register_typed_definition(MATRIX_SHAPE)
def define_row_max(X):
    k = tx.reduce_axis(40, "k")
    return tx.compute((12,), lambda i: tx.max(X[i, k], k), name="M")


@register_typed_definition(MATRIX_SHAPE)
def define_box_filter(X):
    u, v = tx.reduce_axis(3, "u"), tx.reduce_axis(8, "v")
    return tx.compute((10, 33), lambda y, x: tx.sum(X[y + u, x + v], [u, v]), name="W")


@register_typed_definition(MATRIX_SHAPE)
def define_tuple(X):
    k = tx.reduce_axis(40, "k")
    return tx.compute((12,), lambda i: (tx.sqrt(tx.sum(X[i, k] ** 2, k)), tx.argmin(X[i, k], k)), name="T")


@register_typed_definition(MATRIX_SHAPE)
def define_reducer(X):
    k = tx.reduce_axis(40, "k")
    max_magnitude_reducer = tx.reducer(lambda a, b: tx.maximum(a, tx.abs(b)), 0.0)
    return tx.compute((12,), lambda i: max_magnitude_reducer(X[i, k], k))


@register_typed_definition(MATRIX_SHAPE)
def define_wavefront(X):
    def compute_cost(D, i, j):
        return X[i, j] + tx.minimum(tx.where(i > 0, D[i - 1, j], 0.0), tx.where(j > 0, D[i, j - 1], 0.0))

    return tx.recurrence(MATRIX_SHAPE, compute_cost, name="D")


@register_typed_definition(MATRIX_SHAPE)
def define_formula(X):
    symbol = sympy.Symbol("s")
    return tx.from_sympy(symbol**2 + sympy.sin(symbol), {symbol: X})


@register_typed_definition(("n",))
def define_symbolic_recurrence(X):
    return tx.recurrence(X.shape, lambda y, t: tx.where(t > 0, 0.5 * y[t - 1] + 0.5 * X[t], X[t]))


@register_typed_definition(("n",))
def define_symbolic_pairs(X):
    (n,) = X.shape
    return tx.compute(((n + 1) // 2,), lambda i: X[2 * i] + X[tx.minimum(2 * i + 1, n - 1)], name="P")


@register_typed_definition(("n", "m"))
def define_symbolic_mean(X):
    n, m = X.shape
    k = tx.reduce_axis(m, "k")
    return tx.compute((n,), lambda i: tx.sum(X[i, k], k) / m, name="M", requires=[(m > 0, "m must be positive")])


ONNX_MODEL = """<ir_version: 10, opset_import: ["": 21]>
network (float[batch, 4, 12, 18] x) => (float[batch, 3] scores, int64[batch, 3] classes) <int64[1] k = {3}> {
    [conv] features = Conv<pads = [1, 1, 1, 1]>(x, filters)
    [norm] normalized = BatchNormalization(features, scale, scale, scale, scale)
    activated = Relu(normalized)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(activated)
    averaged = GlobalAveragePool(pooled)
    flat = Flatten(averaged)
    [dense] logits = Gemm<transB = 1>(flat, weights, scale)
    [softmax] probabilities = Softmax(logits)
    [top] scores, classes = TopK(probabilities, k)
}"""


def define_onnx_network():
    model, rng = onnx.parser.parse_model(ONNX_MODEL), np.random.default_rng(0)
    for name, shape in {"filters": (8, 4, 3, 3), "scale": (8,), "weights": (8, 8)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, "float32"), name))
    return tx.onnx.compile(model).define(np.zeros((2, 4, 12, 18), "float32"))


DEFINITIONS["onnx_network"] = define_onnx_network
