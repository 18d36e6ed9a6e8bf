"""ONNX front end behavior that the ONNX conformance suite does not cover."""

import re
import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx import helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import texpr as tx
import texpr.onnx
from tests.support import ROOT, assert_arrays_match, create_float32_array, generate_normal, inf, nan
from texpr.onnx import Backend, ModelError, UnsupportedError
from texpr.onnx import model as model_module


def parse_model(graph, opset=21, **weights):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> g {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def compile_graph(graph, opset=21, **weights):
    return texpr.onnx.compile(parse_model(graph, opset, **weights))


def run_node(op, *inputs, opset=21, output_count=1, **attributes):
    input_names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    node = helper.make_node(op, input_names, [f"y{i}" for i in range(output_count)], **attributes)
    results = Backend.run_node(node, [np.asarray(array) for array in inputs if array is not None], opset_version=opset)
    return results[0] if output_count == 1 else tuple(results)


def compute_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def get_stage_names(model, *arrays):
    return [stage.name for stage in tx.Schedule(model.define(*arrays)[0]).stages]


X = generate_normal(2, 3, 4)
INT32_MATRIX = np.array([[7, -7, 6], [-1, 2, -9]], "int32")
AFFINE_GRAPH = "(float[n, 3] x) => (float[n, 2] y) { [product] p = MatMul(x, w)  [shift] y = Add(p, b) }"
WEIGHTS = {"w": generate_normal(3, 2), "b": generate_normal(2)}


@pytest.mark.parametrize(
    ("op", "inputs", "options", "expected"),
    [
        ("Softmax", [X], {"opset": 11}, compute_softmax(X, (1, 2))),
        ("LogSoftmax", [X], {"opset": 9, "axis": 0}, np.log(compute_softmax(X, None))),
        ("Hardmax", [X], {"opset": 11}, create_float32_array(X.max((1, 2), keepdims=True) == X)),
        ("Slice", [X], {"opset": 9, "starts": [1], "ends": [9], "axes": [2]}, X[..., 1:]),
        ("Slice", [X, [-99], [-99], [2], [-1]], {}, X[..., :1]),
        ("Slice", [X, [2**63 - 1], [-(2**63)], [1], [-(2**63)]], {}, X[:, 2:]),
        (
            "Pad",
            [create_float32_array([1, 2])],
            {"opset": 9, "pads": [1, 0], "value": 5.0},
            create_float32_array([5, 1, 2]),
        ),
        ("Pad", [create_float32_array([1, 2]), [-3, 3]], {}, create_float32_array([0, 0])),
        (
            "Pad",
            [create_float32_array([1, 2, 3, 4]), [-1, 3]],
            {"mode": "wrap"},
            create_float32_array([2, 3, 4, 2, 3, 4]),
        ),
        ("Clip", [X], {"opset": 9, "max": 0.5}, np.minimum(X, 0.5)),
        ("Squeeze", [X[:1, :, :1]], {"opset": 11}, X[0, :, 0]),
        ("Unsqueeze", [X], {"opset": 11, "axes": [-1, 0]}, X[None, ..., None]),
        ("Split", [X], {"opset": 11, "axis": 2, "split": [1, 3], "output_count": 2}, (X[..., :1], X[..., 1:])),
        (
            "TopK",
            [create_float32_array([1, 3, 2])],
            {"opset": 9, "k": 2, "output_count": 2},
            (create_float32_array([3, 2]), np.array([1, 2])),
        ),
        (
            "TopK",
            [create_float32_array([1, 3, 2]), [0]],
            {"output_count": 2},
            (create_float32_array([]), np.array([], "int64")),
        ),
        ("Dropout", [X], {"opset": 9, "output_count": 2}, (X, np.ones_like(X))),
        ("ReduceMean", [INT32_MATRIX], {"opset": 13, "axes": [1], "keepdims": 0}, np.array([2, -2], "int32")),
        (
            "ReduceMean",
            [[[2**63 - 1, 2**63 - 2], [-(2**63), -1]], [1]],
            {"keepdims": 0},
            np.array([2**63 - 2, -(2**62)]),
        ),
        ("ReduceMean", [np.uint64([2**64 - 1, 1])], {}, np.uint64([2**63])),
        ("Gemm", [[[2**53 + 1]], [[1]], [[1]]], {"beta": 2.0}, np.array([[2**53 + 3]])),
        ("Pow", [[3, -1], np.uint64(2**63 + 1)], {}, np.array([pow(3, 2**63 + 1, 2**64), -1])),
        ("Shrink", [[2**53 + 1]], {"bias": 1.0}, np.array([2**53])),
        ("ReduceL2", [INT32_MATRIX, [0]], {"keepdims": 0}, np.array([7, 7, 10], "int32")),
        ("ReduceL2", [np.array([300, 400], "float16")], {}, np.array([500], "float16")),
        ("ReduceMin", [INT32_MATRIX[:0], [0]], {}, np.full((1, 3), 2**31 - 1, "int32")),
        ("Div", [INT32_MATRIX, np.int32(-2)], {}, np.array([[-3, 3, -3], [0, -1, 4]], "int32")),
        ("Pow", [np.array([2, -1, 3]), np.array([-1, -3, 39])], {}, np.array([0, -1, 3**39])),
        ("Gemm", [INT32_MATRIX, INT32_MATRIX], {"transB": 1, "alpha": 2.0}, 2 * INT32_MATRIX @ INT32_MATRIX.T),
        ("Gemm", [X[0], X[1], create_float32_array([nan])], {"transB": 1, "beta": 0.0}, X[0] @ X[1].T),
        ("GatherElements", [INT32_MATRIX, [[2]]], {"axis": 1}, INT32_MATRIX[:1, 2:]),
        ("GlobalLpPool", [X], {"p": 1}, np.abs(X).sum(2, keepdims=True)),
        ("Concat", [X[:0], X, X[:0]], {"axis": 0}, X),
        ("CumSum", [X[:, :0], 1], {"exclusive": 1, "reverse": 1}, X[:, :0]),
        (
            "BatchNormalization",
            [create_float32_array([1, 5]), *create_float32_array([[3], [1], [1], [4]])],
            {"epsilon": 0.0},
            create_float32_array([1, 7]),
        ),
        (
            "GroupNormalization",
            [create_float32_array([[1, 3, 5, 9]]), create_float32_array([1, 2]), create_float32_array([0, 10])],
            {"opset": 18, "num_groups": 2, "epsilon": 0.0},
            create_float32_array([[-1, 1, 8, 12]]),
        ),
        ("Shrink", [create_float32_array([-2, 0, 2])], {"opset": 9, "bias": 0.5}, create_float32_array([-1.5, 0, 1.5])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_operator_handles_older_opsets_and_edge_cases(op, inputs, options, expected):
    assert_arrays_match(run_node(op, *inputs, **options), expected, 1e-6)


@pytest.mark.parametrize("opset", [9, 11, 13, 27, 28])
def test_depth_to_space_and_space_to_depth_match_numpy_at_each_opset(opset):
    x = generate_normal(2, 8, 2, 3)
    expected = x.reshape(2, 2, 2, 2, 2, 3).transpose(0, 3, 4, 1, 5, 2).reshape(2, 2, 4, 6)
    assert_arrays_match(run_node("DepthToSpace", x, opset=opset, blocksize=2), expected)
    assert_arrays_match(run_node("SpaceToDepth", expected, opset=opset, blocksize=2), x)


@pytest.mark.parametrize("opset", [9, 18, 29])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_mean_variance_normalization_avoids_catastrophic_cancellation(opset, dtype):
    offsets = np.arange(8.0).reshape(2, 1, 2, 2)
    x = np.concatenate([10000 + offsets, 1e25 * offsets], 1).astype(dtype)
    expected = np.repeat((offsets - offsets.mean()) / offsets.std(), 2, 1).astype(dtype)
    assert_arrays_match(run_node("MeanVarianceNormalization", x, opset=opset), expected, 1e-6)
    constant_channels = np.ones((3, 1, 7, 11), dtype) * np.array([0.1, 10000.7, -1e9 / 3], dtype)[:, None, None]
    assert_arrays_match(
        run_node("MeanVarianceNormalization", constant_channels, opset=opset), np.zeros_like(constant_channels)
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "exponent", [0.5, -0.5, -1.0, 3.0, np.int64(2**24 + 1), np.int32(-(2**24) - 1), np.int64(-3), np.uint8(2)]
)
def test_pow_matches_c_semantics_for_inputs_and_initializers(dtype, exponent):
    x, y = np.array([-inf, 9, -1, -0.0, 0, -2, inf, nan], dtype), np.array(exponent, getattr(exponent, "dtype", dtype))
    with np.errstate(all="ignore"):  # NumPy computes a square root for a scalar exponent, but not for an array.
        expected = np.power(x.astype("float64"), np.full(8, exponent, "float64")).astype(dtype)
    x_type, y_type = (onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(a.dtype)).lower() for a in (x, y))
    body = f"=> ({x_type}[8] z) {{ z = Pow(x, y) }}"
    for (actual,) in (
        compile_graph(f"({x_type}[8] x, {y_type} y) {body}")(x, y),
        compile_graph(f"({x_type}[8] x) {body}", y=y)(x),
        compile_graph(f"() {body}", x=x, y=y)(),
    ):
        assert_arrays_match(actual, expected, 1e-6)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


EXTREME_VALUES = create_float32_array([-1e-8, -1e-3, -20, 3e38])


@pytest.mark.parametrize(
    ("op", "inputs", "options", "expected"),
    [
        *(
            (
                "Selu",
                [EXTREME_VALUES],
                {"opset": opset, "alpha": 2.0, "gamma": 0.5},
                [*np.expm1(EXTREME_VALUES[:3]), 1.5e38],
            )
            for opset in (9, 22, 29)
        ),
        ("Celu", [EXTREME_VALUES], {"alpha": 0.5}, [*np.expm1(2 * EXTREME_VALUES[:3]) / 2, 3e38]),
        ("Mish", [create_float32_array([-80, 1e30])], {}, [-80 * np.exp(-80), 1e30]),
        ("Gelu", [create_float32_array([-6, -10])], {}, [-5.919526e-9, -7.619853e-23]),
        ("Shrink", [np.uint8([0, 1, 2, 200])], {"lambd": 1.5, "bias": 1.0}, [0, 0, 1, 199]),
        ("ReduceL2", [create_float32_array([[3e30, 4e30], [3e-30, 4e-30]]), [1]], {"keepdims": 0}, [5e30, 5e-30]),
        ("GlobalLpPool", [create_float32_array([[[100, 100]]])], {"p": 30}, [[[100 * 2 ** (1 / 30)]]]),
        (
            "LayerNormalization",
            [create_float32_array([-1e30, 1e30]), create_float32_array([1, 1])],
            {"stash_type": 11},
            [-1, 1],
        ),
        (
            "RMSNormalization",
            [create_float32_array([-1e30, 1e30]), create_float32_array([1, 1])],
            {"stash_type": 11, "opset": 23},
            [-1, 1],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_composite_operator_keeps_relative_accuracy(op, inputs, options, expected):
    actual = run_node(op, *inputs, **options)
    assert actual.dtype == inputs[0].dtype
    np.testing.assert_allclose(actual, expected, rtol=5e-6)


@pytest.mark.parametrize("op", ["DepthToSpace", "SpaceToDepth"])
def test_overflowing_blocksize_raises_model_error(op):
    with pytest.raises(ModelError, match=op):
        run_node(op, generate_normal(1, 4, 2, 2), blocksize=2**62 + 1)


def test_masked_arrays_are_rejected():
    masked_array = np.ma.array(create_float32_array([1, 2]), mask=[0, 1])
    model = parse_model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    for call_model in (
        lambda: texpr.onnx.compile(model)(masked_array),
        lambda: Backend.run_model(model, masked_array),
        lambda: Backend.run_node(model.graph.node[0], [masked_array]),
    ):
        with pytest.raises(tx.ArgumentError, match="masked array"):
            call_model()


def test_small_network_matches_reference_evaluator():
    graph = """(float[n, 4, 9, 9] x) => (float[n, 5] y) {
        c = Conv<auto_pad = "SAME_UPPER", group = 2, strides = [2, 2]>(x, w)
        b = BatchNormalization(c, scale, bias, bias, scale)
        r = Relu(b)
        m = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)
        s = Sum(m, b)
        j = Concat<axis = 1>(s, r)
        a = GlobalAveragePool(j)
        f = Flatten(a)
        g = Gemm<transB = 1>(f, dense)
        y = Softmax(g) }"""
    model = parse_model(
        graph,
        w=generate_normal(6, 2, 3, 3) / 4,
        scale=abs(generate_normal(6)) + 1,
        bias=generate_normal(6),
        dense=generate_normal(5, 12) / 9,
    )
    compiled_model = texpr.onnx.compile(model)
    for x in generate_normal(1, 4, 9, 9), generate_normal(3, 4, 9, 9):
        assert_arrays_match(compiled_model(x=x), tuple(ReferenceEvaluator(model).run(None, {"x": x})), 1e-5)


def test_model_compiles_one_kernel_per_shape_and_names_stages_after_nodes():
    model, x = compile_graph(AFFINE_GRAPH, **WEIGHTS), generate_normal(5, 3)
    assert (model.inputs, model.outputs) == (("x",), ("y",))
    for rows in x, x[:2], x[::-1], x[:0], x.astype(">f4"):
        assert_arrays_match(model(rows), (create_float32_array(rows @ WEIGHTS["w"] + WEIGHTS["b"]),), 1e-6)
    assert model.kernel(x) is model.kernel(x=x + 1) is not model.kernel(x[:2])
    assert get_stage_names(model, x) == ["product", "shift"]


def test_only_shape_determining_values_cause_recompilation():
    model = compile_graph("""(float[9] x, int64[2] k_candidates, float lower_bound) => (float[k] y) {
        k = ReduceMax(k_candidates)  top_values, indices = TopK(x, k)  y = Clip(top_values, lower_bound) }""")
    x, kernels = generate_normal(9), []
    for k_candidates, lower_bound in ([1, 3], 0), ([3, 2], -9), ([4, 2], 0), ([3, 3], 1):
        arrays = x, np.array(k_candidates), create_float32_array(lower_bound)
        assert_arrays_match(model(*arrays)[0], np.maximum(np.sort(x)[::-1][: max(k_candidates)], lower_bound))
        kernels.append(model.kernel(*arrays))
    assert kernels[0] is kernels[1] is kernels[3] is not kernels[2]


def test_least_recently_used_kernel_is_evicted(monkeypatch):
    monkeypatch.setattr(model_module, "MAX_CACHED_KERNELS", 2)
    model = compile_graph("(float[2, 3, 4] x, int64[1] axes) => (float[a, b, c] y) { y = ReduceSum(x, axes) }")
    axes = np.zeros(1, "int64")
    retained_kernel, evicted_kernel = model.kernel(X, axes), model.kernel(X, axes + 1)
    for axis in 0, 2, 0:
        axes[0] = axis
        assert_arrays_match(model(X, axes)[0], X.sum(axis, keepdims=True), 1e-6)
    assert model.kernel(X, axes) is retained_kernel and model.kernel(X, axes + 1) is not evicted_kernel


def test_shape_arithmetic_and_constants_are_folded():
    graph = """(float[a, b, c] x) => (float[a, m] y) {
        s = Shape(x)  a = Gather(s, zero)  u = Unsqueeze(a, axes)  t = Concat<axis = 0>(u, inferred_extent)
        [flat] f = Reshape(x, t)  root = Sqrt(w)  scale = CastLike(root, x)  [scaled] y = Mul(f, scale) }"""
    model = compile_graph(graph, zero=0, axes=[0], inferred_extent=[-1], w=np.arange(12.0))
    assert get_stage_names(model, X) == ["flat", "scaled"]
    assert_arrays_match(model(X)[0], X.reshape(2, 12) * create_float32_array(np.sqrt(np.arange(12))))


def test_large_constants_are_folded_and_not_embedded_in_code():
    w, x = generate_normal(300, 400).astype("float16"), generate_normal(2, 400)
    graph = "(float[2, 400] x) => (float[2, 300] y) { c = Cast<to = 1>(w)  t = Transpose(c)  y = MatMul(x, t) }"
    model = compile_graph(graph, w=w)
    assert_arrays_match(model(x)[0], x @ create_float32_array(w).T, 1e-4)
    assert len(model.kernel(x).listing()) < w.size


def compute_reference_nms(boxes, scores, max_box_count, iou_threshold, score_threshold):
    def compute_iou(a, b):
        intersection = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return intersection / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - intersection)

    rows = []
    for batch_index, class_index in np.ndindex(scores.shape[:2]):
        kept_indices = []
        for i in np.argsort(-scores[batch_index, class_index], kind="stable"):
            if scores[batch_index, class_index, i] > score_threshold and all(
                compute_iou(boxes[batch_index, i], boxes[batch_index, j]) <= iou_threshold for j in kept_indices
            ):
                kept_indices.append(i)
        rows += [(batch_index, class_index, i) for i in kept_indices[:max_box_count]]
    return np.array(rows, "int64").reshape(-1, 3)


@pytest.mark.parametrize("has_consumer", [False, True])
def test_nms_output_is_truncated_to_selected_box_count(has_consumer):
    graph = f"""(float[2, 20, 4] boxes, float[2, 3, 20] scores, float score_threshold)
        => (int64[n, 3] y, int64[n, 3] z) {{
        y = NonMaxSuppression(boxes, scores, max_box_count, iou_threshold, score_threshold)
        z = {"Neg(y)" if has_consumer else "Neg(max_box_count)"} }}"""
    model, rng, kernels = (
        compile_graph(graph, max_box_count=[6], iou_threshold=create_float32_array([0.3])),
        np.random.default_rng(0),
        set(),
    )
    for score_threshold in 0.0, 0.8, 2.0:
        corners = rng.random((2, 20, 2), "float32")
        boxes, scores = np.concatenate([corners, corners + 0.6], -1), rng.random((2, 3, 20), "float32").round(1)
        scores[0, 0, 3] = nan
        expected = compute_reference_nms(boxes, scores, 6, 0.3, create_float32_array(score_threshold))
        assert_arrays_match(
            model(boxes, scores, create_float32_array(score_threshold)),
            (expected, -expected if has_consumer else np.array([-6])),
        )
        kernels.add(model.kernel(boxes, scores, create_float32_array(score_threshold)))
    assert len(kernels) == (3 if has_consumer else 1)


def test_local_functions_nest_and_accept_attributes():
    model = compile_graph("""(float[2, 3, 4] x) => (float[2, 3, 4] y, float[2, 3, 4] z) {
            [outer] y = local.Outer<slope = 0.5>(x)  z = local.Activation(x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer <slope> (a) => (b) { [inner] c = local.Activation<alpha: float = @slope>(a)  b = Softsign(c) }
        <domain: "local", opset_import: ["": 21]>
        Activation <alpha: float = 0.25> (a, upper_bound) => (b) {
            [relu] c = LeakyRelu<alpha: float = @alpha>(a)  b = Clip(c, , upper_bound) }""")
    leaky_relu_values = np.maximum(X, X / 2)
    assert_arrays_match(model(X), (leaky_relu_values / (1 + abs(leaky_relu_values)), np.maximum(X, X / 4)), 1e-6)
    assert "outer/inner/relu" in get_stage_names(model, X)


def test_model_supports_default_inputs_sparse_initializers_and_passthrough_outputs():
    proto = parse_model(
        "(float[3] x, float[3] d) => (float[3] y, float[3] x, float[3] s) { y = Sum(x, d, s) }", d=X[0, :, 0]
    )
    values, indices = numpy_helper.from_array(create_float32_array([5]), "s"), numpy_helper.from_array(np.array([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    model, x, sparse_initializer_array = (
        texpr.onnx.compile(proto),
        create_float32_array([1, 2, 3]),
        create_float32_array([0, 5, 0]),
    )
    proto.graph.node[0].op_type = "Max"
    assert_arrays_match(model(x), (x + X[0, :, 0] + sparse_initializer_array, x, sparse_initializer_array))
    results = model(x, d=x)
    assert_arrays_match(results, (2 * x + sparse_initializer_array, x, sparse_initializer_array))
    assert not np.shares_memory(results[1], x)


@pytest.mark.parametrize("target", ["host", "davinci"])
@pytest.mark.parametrize("name", ["self", "out", "input.1", "0", 'a"b\\\n*/ %x @y;', "名前"])
def test_special_characters_in_names_are_escaped(name, target):
    proto = parse_model("(float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }")
    proto.graph.input[0].name = proto.graph.node[0].input[0] = proto.graph.node[0].name = name
    assert_arrays_match(texpr.onnx.compile(proto, target)(**{name: X})[0], compute_softmax(X, -1), 1e-5)


@pytest.mark.parametrize(
    ("args", "kwargs", "expected_message"),
    [
        ([], {}, "missing the inputs 'x'"),
        ([], {"z": X}, "'z' is not an input of Model.'x': float32.n, 3."),
        ([X], {"x": X}, "'x' is passed more than once"),
        ([X, X], {}, "got 2 arrays"),
        ([np.ones((1, 3))], {}, "got dtype float64"),
        ([X[0]], {}, r"got shape \[3, 4\]"),
        ([[1.0]], {}, "the input 'x' is a list"),
    ],
)
def test_invalid_arguments_are_rejected(args, kwargs, expected_message):
    with pytest.raises(tx.ArgumentError, match=expected_message):
        compile_graph(AFFINE_GRAPH, **WEIGHTS)(*args, **kwargs)


def test_unsupported_error_lists_every_unsupported_feature():
    graph = """(float[1, 1, 2] x, float[1] v, string[1] strings) => (float[1] y) {
            [a] a = Det(x)  r = Relu(x)  [b] b = local.Unknown(a)  [c] c = Cast<to = 17>(r)
            [d] d, mean, variance = BatchNormalization<training_mode = 1>(x, v, v, v, v)
            is_training = Constant<value = bool {1}>()  [e] e = Dropout(x, , is_training)
            [f] f = Bernoulli(x)  [g] y = local.Custom(b) }
        <domain: "local", opset_import: ["": 21]> Custom (a) => (b) { b = NonZero(a) }"""
    with pytest.raises(UnsupportedError) as exception_info:
        compile_graph(graph)
    expected_substrings = [
        *("'a' (Det)", "'b' (local.Unknown)", "'c' (Cast): texpr does not support the type float8e4m3fn"),
        *(
            "'d' (BatchNormalization): texpr does not support training",
            "'e' (Dropout): texpr does not support training",
        ),
        *(
            "'f' (Bernoulli): its function body requires RandomUniformLike",
            "'g' (local.Custom): its function body requires NonZero",
        ),
        "input 'strings': texpr does not support the type string",
    ]
    for line, expected_substring in zip(str(exception_info.value).splitlines()[1:], expected_substrings, strict=True):
        assert expected_substring in line
    assert not Backend.is_compatible(parse_model(graph)) and Backend.is_compatible(parse_model(AFFINE_GRAPH, **WEIGHTS))


@pytest.mark.parametrize(
    ("nodes", "opset", "expected_message"),
    [
        ("y = Add(x, x)", 6, "before opset 9"),
        ("y = Relu(x)", 9999, "opset 9999"),
        ("y = Add(x, missing)", 21, "reads 'missing', which no input"),
        ("z = Relu(x)", 21, "has the output 'y'"),
        ("y = Relu(x)  y = Neg(x)", 21, "already defined"),
        ("y = Add(x)", 21, "violates the ONNX specification"),
        ("y = Add(x, k)", 21, "violates the ONNX specification"),
        ("y = MaxPool(x)", 21, "kernel_shape"),
        (
            "[mm] y = MatMul(x, x)",
            21,
            r"node 'mm' \(MatMul\) is invalid for the input types \(float32\[2, 3, 4\], float32\[2, 3, 4\]\)",
        ),
        ("y = Reshape(x, k)", 21, "element counts differ"),
        ("y, z = Split(x, k)", 21, "must sum to the extent"),
        ("y = Softmax<axis = 3>(x)", 21, "no axis 3"),
        ("y = MaxPool<kernel_shape = [2, 2]>(x)", 21, "each of the 1 spatial axes"),
        ("y = Gather(k, k)", 21, "out of bounds"),
        ("y = Slice(x, k, k, zero, zero)", 21, "nonzero"),
        ('y = local.F(x) } <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a)', 21, "itself"),
    ],
)
def test_invalid_model_error_names_cause(nodes, opset, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        compile_graph(f"(float[2, 3, 4] x) => (float[n] y) {{ {nodes} }}", opset, k=[5], zero=[0])(X)


def test_out_of_bounds_index_raises_at_run_time():
    model = compile_graph(
        "(int64[1] i) => (float[1] y) { [lookup] y = Gather(table, i) }", table=create_float32_array([1, 2, inf])
    )
    assert model(np.array([-1]))[0] == inf
    with pytest.raises(tx.BoundsError, match="lookup"):
        model(np.array([3]))


@pytest.mark.parametrize(
    ("contents", "expected_message"),
    [
        (b"", "the model data is empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "No such file"),
    ],
)
def test_invalid_model_file_is_rejected(contents, expected_message, tmp_path):
    if contents is not None:
        (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=rf"m\.onnx: .*{expected_message}"):
        texpr.onnx.compile(tmp_path / "m.onnx")


def test_truncations_and_bit_flips_raise_only_documented_errors():
    graph = """(float[n, 3] x) => (float[n, 2] y) {
        c = Constant<value = float[2] {1, 2}>()  p = Gemm<alpha = 2.0>(x, w, c)  y = Softmax<axis = 1>(p) }"""
    model_bytes = parse_model(graph, w=WEIGHTS["w"]).SerializeToString()
    for prefix_length in range(model_bytes.index(b"local") - 10):
        with pytest.raises(ModelError):
            texpr.onnx.compile(model_bytes[:prefix_length])
    rejected_count = 0
    for byte_index, bit_index in np.ndindex(len(model_bytes), 8):
        try:
            texpr.onnx.compile(
                model_bytes[:byte_index]
                + bytes([model_bytes[byte_index] ^ 1 << bit_index])
                + model_bytes[byte_index + 1 :]
            ).define(X[0].T)
        except ModelError, tx.ArgumentError:
            rejected_count += 1
    assert rejected_count > len(model_bytes)


@pytest.fixture
def external_model_path(tmp_path):
    """The path of a model whose initializer and Constant node use external data in weights.bin."""
    proto, path = parse_model(AFFINE_GRAPH, w=WEIGHTS["w"]), tmp_path / "model" / "m.onnx"
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(WEIGHTS["b"])))
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0, convert_attribute=True)
    return path


def test_external_data_is_read_once(external_model_path):
    model, x = texpr.onnx.compile(str(external_model_path)), generate_normal(4, 3)
    external_model_path.with_name("weights.bin").unlink()
    assert_arrays_match(model(x)[0], x @ WEIGHTS["w"] + WEIGHTS["b"], 1e-6)
    with pytest.raises(ModelError, match=r"'weights\.bin' is missing"):
        texpr.onnx.compile(external_model_path)


def test_external_data_without_directory_or_truncated_is_rejected(external_model_path, monkeypatch):
    monkeypatch.chdir(external_model_path.parent)
    with pytest.raises(ModelError, match="pass the model's path"):
        texpr.onnx.compile(onnx.load(external_model_path, load_external_data=False))
    Path("weights.bin").write_bytes(Path("weights.bin").read_bytes()[:10])
    with pytest.raises(ModelError, match="cannot read the tensor"):
        texpr.onnx.compile("m.onnx")


@pytest.mark.parametrize("location", ["../outside.bin", "{root}/outside.bin", "link.bin"])
def test_external_data_outside_model_directory_is_rejected(location, external_model_path, tmp_path):
    (tmp_path / "outside.bin").write_bytes(external_model_path.with_name("weights.bin").read_bytes())
    external_model_path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    proto = onnx.load(external_model_path, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(root=tmp_path)
    external_model_path.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="is outside the model directory"):
        texpr.onnx.compile(external_model_path)


def test_backend_accepts_array_list_and_dict_inputs():
    prepared_model, x = Backend.prepare(parse_model(AFFINE_GRAPH, **WEIGHTS)), generate_normal(4, 3)
    for inputs in x, [x], {"x": x}:
        assert_arrays_match(prepared_model.run(inputs)["y"], x @ WEIGHTS["w"] + WEIGHTS["b"], 1e-6)
    assert Backend.supports_device("CPU") and not Backend.supports_device("CUDA:0")


@pytest.mark.filterwarnings("ignore")
def test_backend_passes_under_onnx_test_runner():
    suite = onnx.backend.test.BackendTest(Backend, __name__).include("test_maxpool_2d_default_cpu").test_suite
    result = unittest.TestResult()
    suite.run(result)
    assert result.wasSuccessful() and result.testsRun > len(result.skipped)


def test_progress_reports_every_compilation_phase(capsys, monkeypatch):
    monkeypatch.setenv("TEXPR_CACHE_BYTES", "0")
    texpr.onnx.compile(parse_model(AFFINE_GRAPH, **WEIGHTS), progress=True)(generate_normal(4, 3))
    stderr = capsys.readouterr().err
    assert all(phase in stderr for phase in ("reading nodes", "scheduling", "lowering", "generating code"))


def test_onnx_is_imported_only_when_needed():
    script = """if True:
        import sys, texpr.cli
        assert "onnx" not in sys.modules
        sys.modules["onnx"] = None
        texpr.onnx.compile("m.onnx")"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert "require the onnx package" in process.stderr


def test_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, namespace = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text("utf-8"), re.DOTALL),
        {},
    )
    assert examples
    for example in examples:
        exec(example, namespace)


@pytest.mark.parametrize("row_length", [65_504, 70_000])
def test_float16_softmax_of_long_uniform_row_does_not_overflow(row_length):
    assert_arrays_match(
        run_node("Softmax", np.zeros((1, row_length), "float16")), np.full((1, row_length), 1 / row_length, "float16")
    )
