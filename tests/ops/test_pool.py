"""Pooling operators, compared with a reference implementation of the ONNX specification."""

import itertools
import math
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest

import texpr as tx
from tests.support import (
    DTYPES,
    RUNNABLE_HOSTS,
    assert_arrays_match,
    assert_raises_with_substrings,
    check_all_schedules,
    create_float32_array,
    generate_array,
    inf,
    is_float,
    nan,
    run_all_schedules,
    select_random_cases,
)
from texpr import ops

X = tx.placeholder((4, 8), name="X")
N = tx.placeholder((4,), "uint8", name="N")


def compute_window_geometry(input_extent, kernel_extent, stride, dilation, pad_before, pad_after, ceil_mode, auto_pad):
    """Return the output extent and both pads of one axis, using the formulas of the ONNX specification."""
    dilated_extent = dilation * (kernel_extent - 1) + 1
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        output_extent = math.ceil(input_extent / stride)
        total_padding = max((output_extent - 1) * stride + dilated_extent - input_extent, 0)
        pad_before = total_padding // 2 if auto_pad == "SAME_UPPER" else total_padding - total_padding // 2
        return output_extent, pad_before, total_padding - pad_before
    round_quotient = math.ceil if ceil_mode and auto_pad != "VALID" else math.floor
    output_extent = round_quotient((input_extent + pad_before + pad_after - dilated_extent) / stride) + 1
    return (
        output_extent - (ceil_mode and (output_extent - 1) * stride >= input_extent + pad_before),
        pad_before,
        pad_after,
    )


def enumerate_windows(x, kernel_shape, strides, pads, dilations, ceil_mode=False, auto_pad=None, channels_last=False):
    """Return for each output element its in-bounds input indices, and its tap count including padding."""
    rank = len(kernel_shape)
    spatial_dims = range(x.ndim - rank - channels_last, x.ndim - channels_last)
    taps = [[([i], 1) for i in range(n)] for n in x.shape]
    for spatial_index, dim in enumerate(spatial_dims):
        input_extent, kernel_extent, stride, dilation = (
            x.shape[dim],
            kernel_shape[spatial_index],
            strides[spatial_index],
            dilations[spatial_index],
        )
        output_extent, pad_before, pad_after = compute_window_geometry(
            input_extent,
            kernel_extent,
            stride,
            dilation,
            pads[spatial_index],
            pads[spatial_index + rank],
            ceil_mode,
            auto_pad,
        )
        window_indices = [
            [o * stride - pad_before + j * dilation for j in range(kernel_extent)] for o in range(output_extent)
        ]
        taps[dim] = [
            ([i for i in tap_indices if 0 <= i < input_extent], sum(i < input_extent + pad_after for i in tap_indices))
            for tap_indices in window_indices
        ]
    windows = np.empty([len(axis) for axis in taps], object)
    for output_index in np.ndindex(windows.shape):
        axis_taps = [axis[i] for axis, i in zip(taps, output_index)]
        windows[output_index] = (
            list(itertools.product(*(input_indices for input_indices, _ in axis_taps))),
            math.prod(tap_count for _, tap_count in axis_taps),
        )
    return windows


def map_windows(windows, function, dtype):
    return np.array([function(*window) for window in windows.flat], dtype).reshape(windows.shape)


def compute_rounded_mean(values, divisor):
    mean = Fraction(sum(map(int, values)), divisor)
    return int(math.copysign(1, mean)) * math.floor(abs(mean) + Fraction(1, 2))


def generate_case(seed):
    rng = np.random.default_rng(seed)
    rank, auto_pad = (rng.choice([1, 2, 2, 2, 3]), rng.choice([None] * 5 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    kernel_shape = [int(k) for k in rng.choice([1, 2, 3, 3, 4, 5, 11 if rank < 3 else 2], rank)]
    options = {
        "kernel_shape": kernel_shape,
        "strides": rng.choice([1, 1, 2, 2, 3], rank).tolist(),
        "pads": [0 if auto_pad else int(rng.integers(k)) for k in kernel_shape * 2],
        "dilations": rng.choice([1, 1, 1, 2], rank).tolist(),
        "ceil_mode": bool(rng.random() < 0.4),
        "auto_pad": auto_pad,
        "channels_last": bool(rng.random() < 0.3),
    }
    spatial_shape = [*rng.integers(3, 13, rank - 1), rng.integers(2, 70 // rank + 8)]
    batch_size, channel_count = rng.integers(1, 3), rng.choice([1, 2, 3, 19] if rank < 3 else [1, 2])
    shape = (
        [batch_size, *spatial_shape, channel_count]
        if options["channels_last"]
        else [batch_size, channel_count, *spatial_shape]
    )
    dtype = rng.choice(DTYPES[1:] + ["float32"] * 6)
    return generate_array(rng, shape, dtype, special_value_probability=rng.choice([0, 0.02])), options, rng


def check_result_or_empty_window_error(define_output, x, windows, compute_expected, **options):
    if windows.size == 0 or not all(taps for taps, _ in windows.flat):
        with pytest.raises(tx.DefinitionError, match=r"wider than|only padding"):
            define_output(tx.placeholder(x.shape, x.dtype))
    else:
        with np.errstate(all="ignore"):
            check_all_schedules(define_output, [x], compute_expected(), **options)


@pytest.mark.parametrize("seed", select_random_cases(range(60)))
def test_max_pool_matches_reference(seed):
    x, options, _ = generate_case(seed)
    windows = enumerate_windows(x, **options)

    def compute_expected():
        comparable_input = x.astype("float64") if is_float(x.dtype) else x
        max_indices = map_windows(
            windows,
            lambda taps, _: np.ravel_multi_index(taps[np.argmax([comparable_input[t] for t in taps])], x.shape),
            "int64",
        )
        return (x.flat[max_indices], max_indices) if seed % 2 else x.flat[max_indices]

    targets = [RUNNABLE_HOSTS[seed % len(RUNNABLE_HOSTS)]]
    check_result_or_empty_window_error(
        lambda X: ops.max_pool(X, **options, return_indices=seed % 2), x, windows, compute_expected, targets=targets
    )


@pytest.mark.parametrize("seed", select_random_cases(range(100, 150)))
def test_avg_pool_matches_reference(seed):
    x, options, _ = generate_case(seed)
    windows, count_include_pad = enumerate_windows(x, **options), bool(seed % 2)

    def compute_mean(taps, padded_tap_count):
        values, divisor = [x[tap] for tap in taps], padded_tap_count if count_include_pad else len(taps)
        return sum(map(float, values)) / divisor if is_float(x.dtype) else compute_rounded_mean(values, divisor)

    check_result_or_empty_window_error(
        lambda X: ops.avg_pool(X, **options, count_include_pad=count_include_pad),
        x,
        windows,
        lambda: map_windows(windows, compute_mean, x.dtype),
        tolerance={2: 1e-2, 4: 1e-6}.get(x.itemsize, 1e-14),
        targets=[RUNNABLE_HOSTS[seed % len(RUNNABLE_HOSTS)]],
    )


@pytest.mark.parametrize("seed", select_random_cases(range(200, 215)))
def test_lp_pool_matches_reference(seed):
    x, options, rng = generate_case(seed)
    x, p = generate_array(rng, x.shape, "float32"), [1, 2, 3, 2.5, 5][seed % 5]
    windows = enumerate_windows(x, **options)

    def compute_expected():
        return map_windows(windows, lambda taps, _: sum(abs(float(x[tap])) ** p for tap in taps) ** (1 / p), "float32")

    check_result_or_empty_window_error(
        lambda X: ops.lp_pool(X, **options, p=p), x, windows, compute_expected, tolerance=2e-6
    )


def test_ceil_mode_drops_window_that_starts_out_of_bounds():
    x = np.arange(42, dtype="float32").reshape(6, 7)
    check_all_schedules(lambda X: ops.max_pool(X, (1, 1), 2, ceil_mode=True), [x], x[::2, ::2])


def test_ceil_mode_does_not_count_taps_beyond_padding():
    x = np.arange(1, 17, dtype="float32").reshape(4, 4)
    expected = create_float32_array([[14 / 9, 30 / 9, 2], [57 / 9, 11, 6], [4.5, 7.5, 4]])
    check_all_schedules(
        lambda X: ops.avg_pool(X, (3, 3), 2, 1, ceil_mode=True, count_include_pad=True), [x], expected, 1e-7
    )


@pytest.mark.parametrize("prefix_length", [0, 26, 64])
def test_out_of_bounds_tap_is_skipped_not_clamped(prefix_length):
    x = create_float32_array([0] * (prefix_length + 5) + [9])
    check_all_schedules(
        lambda X: ops.max_pool(X, (2,), 2, dilations=2, ceil_mode=True),
        [x],
        create_float32_array([0] * (3 + prefix_length // 2)),
    )


def test_avg_pool_supports_tree_reduction():
    X = tx.placeholder((4,))
    s = tx.Schedule(ops.avg_pool(X, (4,), name="Y"))
    s["Y.r0"].tree("kw")
    assert tx.build(s, [X])(create_float32_array([1, 2, 3, 4])).tolist() == [2.5]


@pytest.mark.parametrize("width", [2, 34, 70])
def test_max_pool_of_negative_infinities_returns_first_index(width):
    x = np.full((2, width), -inf, "float32")
    expected = x[:1, ::2], np.arange(0, width, 2)[None]
    check_all_schedules(lambda X: ops.max_pool(X, (2, 2), 2, return_indices=True), [x], expected)


@pytest.mark.parametrize("element_count", [3, 19, 50])
def test_max_pool_propagates_nan_at_every_index(element_count):
    x = np.where(np.eye(element_count, dtype=bool), nan, create_float32_array([5, 3, 1] * 20)[:element_count])
    expected = np.lib.stride_tricks.sliding_window_view(x, 3, 1).max(-1)
    check_all_schedules(lambda X: ops.max_pool(X, (3,)), [x], expected, targets=RUNNABLE_HOSTS)


@pytest.mark.parametrize("repeat_count", [1, 40])
def test_max_pool_ignores_padding(repeat_count):
    x = np.array([-5, -7] * repeat_count, "int8")
    check_all_schedules(lambda X: ops.max_pool(X, (2,), pads=1), [x], np.array([-5] * 2 * repeat_count + [-7], "int8"))


def has_empty_window(element_count, stride, pad_width, dilation):
    windows = enumerate_windows(np.empty(element_count), [2], [stride], [pad_width, pad_width], [dilation])
    return windows.size == 0 or not all(taps for taps, _ in windows)


def test_dilated_window_with_only_padding_is_rejected():
    small_cases = itertools.product([1, 2, 3, 5], [1, 2, 3], [0, 2, 5, 6], [1, 4, 6])
    for element_count, *options in [*small_cases, (1500, 1, 2000, 2000), (1500, 1, 1000, 2000), (2000, 1, 2000, 2000)]:
        rejection_context = pytest.raises(tx.DefinitionError, match=r"wider than|only padding")
        with rejection_context if has_empty_window(element_count, *options) else nullcontext():
            ops.max_pool(tx.placeholder((element_count,)), (2,), *options)


def test_dilated_window_with_only_padding_is_rejected_at_call_time():
    X = tx.placeholder((tx.size("n"),))
    Y = ops.max_pool(X, (2,), 1, 1100, 1100)
    assert has_empty_window(1050, 1, 1100, 1100) and not has_empty_window(1100, 1, 1100, 1100)
    with pytest.raises(tx.ArgumentError, match="only padding"):
        tx.evaluate(Y, {X: np.ones(1050, "float32")})
    assert_arrays_match(tx.evaluate(Y, {X: np.ones(1100, "float32")}), np.ones(2200, "float32"))


def test_window_wider_than_input_is_rejected():
    with pytest.raises(tx.DefinitionError, match=r"axis 0.*wider than the padded input"):
        ops.max_pool(tx.placeholder((4,)), (3,), dilations=2)


@pytest.mark.parametrize("outlier", [inf, nan, 1e30])
@pytest.mark.parametrize("method", ["direct", "doubling", "blocks", None])
def test_outlier_affects_only_windows_that_contain_it(outlier, method):
    x = np.where(np.eye(90, dtype=bool), create_float32_array(outlier), create_float32_array(1))
    X = tx.placeholder(x.shape)
    Y = ops.avg_pool(X, (31,), pads=15, name="Y")
    s = tx.Schedule(Y) if method else tx.auto_schedule(Y)
    if method:
        s["Y.r0"].separate("kw", method)
    contains_outlier = abs(np.arange(90)[:, None] - np.arange(90)) <= 15
    np.testing.assert_array_equal(tx.build(s, [X])(x) != 1, contains_outlier)


def test_max_pool_handles_non_square_images_and_partial_channel_vectors():
    x = generate_array(np.random.default_rng(0), (3, 11, 29, 21), "float32")
    for channels_last in (False, True):
        windows = enumerate_windows(x, (3, 2), (2, 1), (1, 0, 1, 1), (1, 1), channels_last=channels_last)
        expected = map_windows(windows, lambda taps, _: max(x[tap] for tap in taps), "float32")
        check_all_schedules(
            lambda X, channels_last=channels_last: ops.max_pool(
                X, (3, 2), (2, 1), (1, 0, 1, 1), channels_last=channels_last
            ),
            [x],
            expected,
        )


@pytest.mark.parametrize(("shape", "output_shape"), [((2, 10, 7), (3, 7)), ((2, 5, 33), (8, 4)), ((3, 6, 6), (1, 1))])
def test_adaptive_pools_match_numpy(shape, output_shape):
    x = generate_array(np.random.default_rng(0), shape, "float32")
    row_slices, column_slices = (
        [slice(o * n // m, -(-(o + 1) * n // m)) for o in range(m)] for n, m in zip(shape[1:], output_shape)
    )
    for pool_operator, reference_reduction in ((ops.adaptive_max_pool, np.max), (ops.adaptive_avg_pool, np.mean)):
        expected = create_float32_array(
            [[[reference_reduction(plane[r, c]) for c in column_slices] for r in row_slices] for plane in x]
        )
        check_all_schedules(lambda X, pool_operator=pool_operator: pool_operator(X, output_shape), [x], expected, 1e-6)


def test_max_unpool_scatters_maxima_to_original_indices():
    x = np.random.default_rng(0).permutation(2 * 3 * 6 * 8).reshape(2, 3, 6, 8).astype("float32")
    maxima = x.reshape(2, 3, 3, 2, 4, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    check_all_schedules(
        lambda X: ops.max_unpool(*ops.max_pool(X, (2, 2), 2, return_indices=True), x.shape),
        [x],
        np.where(x == maxima, x, 0),
    )


@pytest.mark.parametrize(("dtype", "magnitudes"), [("float32", (1e-40, 1e37)), ("float64", (1e-310, 1e307))])
@pytest.mark.parametrize("p", [4, 30])
def test_lp_pool_does_not_overflow_or_underflow(dtype, magnitudes, p):
    scales = np.array([0, *np.geomspace(*magnitudes, 200), inf, nan], dtype)[:, None]
    x = scales * np.array([3, -4], dtype)
    for actual in run_all_schedules(lambda X: ops.lp_pool(X, (2,), p=p), x):
        np.testing.assert_allclose(actual, scales * (3**p + 4**p) ** (1 / p), 1e-6, np.finfo(dtype).smallest_subnormal)


@pytest.mark.parametrize(
    ("raising_function", "expected_substrings"),
    [
        (lambda: ops.max_unpool(N, N, None), ["max_unpool has extent None"]),
        (lambda: ops.lp_pool(X, (2,), p="inf"), ["p='inf'"]),
    ],
)
def test_definition_error_names_cause(raising_function, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, raising_function, *expected_substrings)
