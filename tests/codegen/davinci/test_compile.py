"""Automatically scheduled operators on DaVinci, compared with `tx.evaluate` on seeded random shapes."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, create_placeholders, generate_array
from texpr import ops

FLOAT_DTYPES = ["float16", "float32"]


def build_and_check_kernel(define_outputs, arrays, core_count=3, tolerance=0):
    inputs = create_placeholders(*arrays)
    outputs = define_outputs(*inputs)
    kernel = tx.build(outputs, inputs, tx.DaVinci(core_count))
    assert_arrays_match(kernel(*arrays), tx.evaluate(outputs, dict(zip(inputs, arrays))), tolerance)
    return kernel


def get_tolerance(dtype):
    return 2e-3 if dtype == "float16" else 2e-5


def parametrize_rng(seed_count):
    return pytest.mark.parametrize(
        "rng", [pytest.param(np.random.default_rng(seed), id=str(seed)) for seed in range(seed_count)]
    )


@pytest.fixture
def dtype(rng):
    return FLOAT_DTYPES[rng.random() < 0.4]


def generate_extents(rng, *max_extents):
    return [int(rng.integers(1, max_extent + 1)) for max_extent in max_extents]


@parametrize_rng(16)
def test_pools_match_reference(rng, dtype):
    kernel_shape, strides, dilations = (
        generate_extents(rng, 4, 4),
        generate_extents(rng, 3, 3),
        generate_extents(rng, 1, 2),
    )
    pads, channels_last = [int(rng.integers(0, (k + 1) // 2)) for k in kernel_shape], rng.random() < 0.5
    batch_size, channel_count, height, width = generate_extents(rng, 2, 40, 20, 40)
    shape = (
        [batch_size, height + 7, width + 7, channel_count]
        if channels_last
        else [batch_size, channel_count, height + 7, width + 7]
    )
    options = {"ceil_mode": rng.random() < 0.3, "channels_last": channels_last}
    x = generate_array(rng, shape, dtype, special_value_probability=0.01)
    build_and_check_kernel(lambda X: ops.max_pool(X, kernel_shape, strides, pads, dilations, **options), [x])
    options["count_include_pad"] = rng.random() < 0.5
    build_and_check_kernel(
        lambda X: ops.avg_pool(X, kernel_shape, strides, pads, dilations, **options),
        [x],
        tolerance=get_tolerance(dtype),
    )


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "int32"])
def test_pools_support_indices_and_integer_dtypes(dtype):
    x = generate_array(np.random.default_rng(0), (1, 9, 11, 20), dtype, special_value_probability=0.05)
    build_and_check_kernel(lambda X: ops.max_pool(X, (3, 2), 2, 1, channels_last=True, return_indices=True), [x])
    build_and_check_kernel(lambda X: ops.avg_pool(X, (3, 2), 2, 1, channels_last=True), [x], tolerance=2e-3)


@parametrize_rng(12)
def test_argmax_and_argmin_match_reference(rng, dtype):
    x = generate_array(
        rng,
        generate_extents(rng, 20, rng.choice([20, 300, 5000])),
        dtype,
        special_value_probability=rng.choice([0, 0.001, 0.3]),
    )
    axis = [0, 1, 1, None][rng.integers(4)]
    build_and_check_kernel(
        lambda X: (ops.argmax(X, axis), ops.argmin(X, axis), ops.argsort(X, descending=True)[:, 0]), [x]
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("fill_value", [0, -np.inf])
def test_argmax_supports_large_extents_and_indices(dtype, fill_value):
    x = np.full((3, 200_003), fill_value, dtype)
    x[0, [70_001, 150_000]], x[1, [199_999, 200_002]] = 5, [np.inf, np.nan]
    X = tx.placeholder(x.shape, dtype)
    assert tx.build(ops.argmax(X, 1), [X], tx.DaVinci(2))(x).tolist() == [70_001, 200_002, 0]


@parametrize_rng(12)
def test_sorts_match_reference(rng, dtype):
    x = generate_array(
        rng,
        generate_extents(rng, 5, rng.choice([20, 200, 1500])),
        dtype,
        special_value_probability=rng.choice([0, 0.2]),
    )
    is_descending, k = rng.random() < 0.5, generate_extents(rng, x.shape[1])[0]
    kernel = build_and_check_kernel(
        lambda X: (ops.argsort(X, 1, is_descending), *ops.topk(X, k, largest=is_descending)), [x]
    )
    assert ("vbitsort" in kernel.listing()) == (dtype == "float16" and x.shape[1] > 1)
    build_and_check_kernel(lambda X: ops.sort(X, 0, is_descending), [x[:, :40]])


@pytest.mark.parametrize("is_descending", [False, True])
def test_topk_sorts_all_float16_values_in_global_memory(is_descending):
    x = np.random.default_rng(0).permutation(np.arange(70_001).astype("uint16")).view("float16")
    X = tx.placeholder(x.shape, x.dtype)
    values, sorted_indices = tx.build(ops.topk(X, len(x), largest=is_descending), [X], "davinci")(x)
    sort_keys = np.where(np.isnan(x), 1e9, x.astype("float64").clip(-1e8, 1e8))
    np.testing.assert_array_equal(sorted_indices, np.argsort(-sort_keys if is_descending else sort_keys, kind="stable"))
    np.testing.assert_array_equal(values.view("uint16"), x[sorted_indices].view("uint16"))
    build_and_check_kernel(lambda X: ops.topk(X, 7, largest=is_descending), [x])


def generate_boxes(rng, box_count, dtype):
    corners = rng.integers(0, 600, (box_count, 2))
    return np.hstack([corners, corners + rng.integers(0, 400, (box_count, 2))]).astype(dtype)


@parametrize_rng(4)
def test_iou_and_nms_match_reference(rng, dtype):
    a, b = (generate_boxes(rng, box_count, dtype) for box_count in generate_extents(rng, 300, 60))
    build_and_check_kernel(ops.iou, [a, b], tolerance=get_tolerance(dtype))
    kernel = build_and_check_kernel(lambda A, S: ops.nms(A, S, 0.3), [a, generate_array(rng, len(a), dtype)])
    assert len(a) < 100 or "rpn_cor" in kernel.listing()


@parametrize_rng(12)
def test_reductions_match_reference(rng, dtype):
    x = generate_array(rng, generate_extents(rng, 9, 40, 200), dtype, special_value_probability=rng.choice([0, 0.001]))
    axis = [0, 1, 2, (0, 2), (1, 2), None][rng.integers(6)]
    build_and_check_kernel(
        lambda X: (ops.max(X, axis), ops.min(X, axis), ops.any(X > 2, axis), ops.sum(X > 0, axis)), [x]
    )
    build_and_check_kernel(
        lambda X: (ops.mean(X, axis), ops.var(X, axis), ops.logsumexp(X, axis)), [x], tolerance=get_tolerance(dtype)
    )


@parametrize_rng(8)
def test_softmax_and_layer_norm_match_reference(rng, dtype):
    row_count, row_length = generate_extents(rng, 70, rng.choice([30, 1000]))
    x, scale, bias = (generate_array(rng, shape, dtype) for shape in [(row_count, row_length), row_length, row_length])
    build_and_check_kernel(lambda X: ops.softmax(X, int(rng.integers(2))), [x], tolerance=get_tolerance(dtype))
    build_and_check_kernel(ops.layer_norm, [x, scale, bias], tolerance=2 * get_tolerance(dtype))


@parametrize_rng(8)
def test_transpose_dropout_tril_and_triu_match_reference(rng, dtype):
    x = generate_array(rng, generate_extents(rng, 4, 70, 150), dtype, special_value_probability=0.05)
    build_and_check_kernel(lambda X: ops.transpose(X, rng.permutation(3).tolist()), [x])
    build_and_check_kernel(lambda X: ops.tril(X, 2) + ops.triu(X, 5), [x])
    kernel = build_and_check_kernel(ops.dropout, [x, rng.integers(0, 256, (x.size + 7) // 8, "uint8")])
    assert "set_cmpmask" in kernel.listing()


@parametrize_rng(10)
def test_matmul_matches_reference(rng):
    (m, k, n), dtype = generate_extents(rng, 300, 200, 300), rng.choice(["float16", "float16", "int8", "float32"])
    a, b, bias = (generate_array(rng, shape, dtype) for shape in [(m, k), (k, n), n])
    tolerance = 0 if dtype == "int8" else 4e-3
    kernel = build_and_check_kernel(lambda A, B, C: tx.maximum(A @ B + C, 0), [a, b, bias], tolerance=tolerance)
    assert ("mad(" in kernel.listing()) == (dtype != "float32" and k > 1)
    build_and_check_kernel(lambda A, B: A.T @ B.T, [a.T[:, :40].copy(), b.T[:50].copy()], tolerance=tolerance)
    build_and_check_kernel(
        lambda A, B: (A @ B[0], B[:, 0, 0] @ B[:, 0]),
        [a[None, :20].repeat(2, 0), b[None, :, :9].repeat(3, 0)],
        tolerance=tolerance,
    )


@parametrize_rng(10)
def test_conv_matches_reference(rng):
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    (batch_size, channel_count, filter_count), kernel_shape = (
        generate_extents(rng, 2, 40, 40),
        generate_extents(rng, *[3] * rank),
    )
    image_shape = [n + 5 for n in generate_extents(rng, *[2, 12, 30][-rank:])]
    x, w, bias = (
        generate_array(rng, shape, "float16")
        for shape in [
            (batch_size, channel_count, *image_shape),
            (filter_count, channel_count, *kernel_shape),
            filter_count,
        ]
    )
    options = {
        "strides": generate_extents(rng, *[2] * rank),
        "pads": int(rng.integers(3)),
        "dilations": int(rng.integers(1, 3)),
    }
    assert (
        "mad("
        in build_and_check_kernel(lambda X, W, B: ops.conv(X, W, B, **options), [x, w, bias], tolerance=4e-3).listing()
    )


def test_grouped_and_float32_convolutions_match_reference():
    rng = np.random.default_rng(0)
    for dtype, group_count in [("float16", 6), ("float16", 2), ("float32", 1)]:
        x, w = generate_array(rng, (1, 6, 9, 21), dtype), generate_array(rng, (6, 6 // group_count, 3, 3), dtype)
        build_and_check_kernel(
            lambda X, W, group_count=group_count: ops.conv(X, W, pads=1, group=group_count), [x, w], tolerance=4e-3
        )


def test_tensors_may_exceed_on_chip_memory():
    rng = np.random.default_rng(0)
    x = rng.random((3, 700_001), "float32")
    build_and_check_kernel(lambda X: (ops.softmax(X), X * 2 + 1), [x], core_count=32, tolerance=2e-5)
    build_and_check_kernel(lambda X: ops.mean(X, 0), [x.T.copy()], tolerance=2e-5)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_math_functions_match_reference(dtype):
    x = np.concatenate([np.linspace(-30, 30, 500), [0, -0.0, np.inf, -np.inf, np.nan, 1e4, 0.5, -2.5]]).astype(dtype)
    functions = [tx.exp, tx.log, tx.sqrt, tx.rsqrt, tx.tanh, tx.erf, tx.sigmoid, tx.sin, tx.cos, tx.abs, tx.isnan]
    functions += [lambda X: X**2.5, lambda X: X**-3.0, lambda X: X % 1.5, lambda X: X // 0.7]
    X = tx.placeholder(x.shape, dtype)
    outputs = [function(X) for function in [*functions, tx.floor, tx.ceil, tx.round]]
    for outputs_or_schedule in (outputs, tx.Schedule(outputs)):
        for actual, expected in zip(tx.build(outputs_or_schedule, [X], "davinci")(x), tx.evaluate(outputs, {X: x})):
            np.testing.assert_allclose(actual, expected, 1e-3 if dtype == "float16" else 5e-7)


@pytest.mark.parametrize("exponent", [1 / 3, 0.75, 0.999, -0.5, -0.999, 1e-6])
def test_fractional_power_is_vectorized_and_accurate_over_float32_range(exponent):
    x = np.random.default_rng(0).integers(1, 0x7F800000, 20_000, "int32").view("float32")
    x[:9] = 0, -0.0, np.inf, -np.inf, np.nan, -2, 1, 1e-45, np.finfo("float32").max
    (X,) = create_placeholders(x)
    kernel = tx.build(X**exponent, [X], "davinci")
    actual, expected = kernel(x), tx.evaluate(X**exponent, {X: x})
    is_finite = np.isfinite(expected)
    np.testing.assert_array_max_ulp(actual[is_finite], expected[is_finite], 3)
    assert_arrays_match(actual[~is_finite], expected[~is_finite])
    assert kernel.profile(x).scalar_accesses == 0


@pytest.mark.parametrize("function", [tx.floor, tx.ceil, tx.round, lambda x: x**0.3])
def test_legalized_vector_operation_supports_scalar_fallback(function):
    x, indices = np.linspace(-3, 50, 40, dtype="float32"), np.arange(45, -5, -1, dtype="int32")
    build_and_check_kernel(
        lambda X, A: tx.compute(A.shape, lambda i: function(X[tx.clip(A[i], 0, 39)])), [x, indices], tolerance=5e-7
    )


@pytest.mark.parametrize(
    "source_dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", *FLOAT_DTYPES]
)
def test_conversions_and_integer_arithmetic_match_reference(source_dtype):
    rng = np.random.default_rng(0)
    x, y = (generate_array(rng, (3, 50), source_dtype, special_value_probability=0.1) for _ in range(2))
    target_dtypes = ["bool", "int8", "uint8", "uint16", "int32", "int64", "bfloat16", "float64", *FLOAT_DTYPES]
    build_and_check_kernel(
        lambda X: [(X * 40 if "float" in source_dtype else X).astype(dtype) for dtype in target_dtypes], [x]
    )
    if "int" in source_dtype:
        build_and_check_kernel(
            lambda X, Y: [X + Y, X - Y, X * Y, X // Y, X % Y, -X, tx.abs(X), X & Y, X | ~Y, X ^ Y, X << Y, X >> Y],
            [x, y],
        )
    build_and_check_kernel(lambda X, Y: [tx.maximum(X, Y), tx.where(X < Y, X, Y), (X == Y) | (X > Y)], [x, y])


def test_documented_max_pool_example_matches_reference():
    X, kh, kw = tx.placeholder((1, 6, 112, 112)), tx.reduce_axis(3, "kh"), tx.reduce_axis(3, "kw")

    def compute_window_max(n, c, h, w):
        y, x = 2 * h + kh - 1, 2 * w + kw - 1
        return tx.max(X[n, c, y, x], axis=[kh, kw], where=(y >= 0) & (x >= 0))

    Y, x = (
        tx.compute((1, 6, 56, 56), compute_window_max),
        generate_array(np.random.default_rng(0), X.shape, "float32", 0.01),
    )
    kernel = tx.build(Y, [X], "davinci")
    assert_arrays_match(kernel(x), tx.evaluate(Y, {X: x}))
    assert kernel.profile(x).scalar_accesses < 6 * 56 * 56


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("shape", "define_outputs"),
    [
        ((1001, 3), lambda X: tx.exp(X) * X[0] + 1),
        ((700, 10), ops.softmax),
        ((500, 17), lambda X: ops.softmax(X, 0)),
        ((1500, 17), lambda X: ops.argmax(X, 0)),
        ((1, 21, 23, 17), lambda X: ops.max_pool(X, (3, 3), 2, 1, channels_last=True)),
        ((100, 53), lambda X: X.T),
        ((3, 1001), lambda X: X.T),
    ],
)
def test_short_and_unaligned_rows_avoid_per_element_scalar_accesses(shape, define_outputs, dtype):
    x = generate_array(np.random.default_rng(0), shape, dtype, special_value_probability=0.0005)
    assert build_and_check_kernel(define_outputs, [x], 2, get_tolerance(dtype)).profile(x).scalar_accesses < x.size / 5


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
@parametrize_rng(3)
def test_packed_and_transposed_rows_are_bit_exact(rng, dtype):
    x = rng.integers(
        0, 256, (*generate_extents(rng, 3, 900), generate_extents(rng, 35)[0] * np.dtype(dtype).itemsize), "uint8"
    ).view(dtype)
    build_and_check_kernel(lambda X: (X[::-1, 1:], X[..., 1:], ops.transpose(X, [0, 2, 1])), [x])
