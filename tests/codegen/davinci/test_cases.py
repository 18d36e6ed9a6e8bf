"""Edge cases from bugs in other compilers, run on DaVinci with several extents and offsets in float16 and float32."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import texpr as tx
from tests.support import assert_arrays_match, create_placeholders, inf, nan
from texpr import ops

TARGET = tx.DaVinci(3)


@pytest.fixture(params=["float16", "float32"])
def dtype(request):
    return request.param


def generate_small_integers(shape, dtype):
    return np.random.default_rng(0).integers(-5, 6, shape).astype(dtype)


def build_and_run_kernel(define_outputs, *arrays):
    inputs = create_placeholders(*arrays)
    return tx.build(define_outputs(*inputs), inputs, TARGET)(*arrays)


def run_scalar_and_vectorized_kernels(s, X, x):
    """Yield the result of schedule `s`, then its result after vectorizing the innermost loop of every stage."""
    yield tx.build(s, [X], TARGET)(x)
    for stage in s.stages:
        if stage.axes:
            stage.vectorize(stage.axes[-1])
    yield tx.build(s, [X], TARGET)(x)


def check_schedule(s, X, x, expected):
    for actual in run_scalar_and_vectorized_kernels(s, X, x):
        assert_arrays_match(actual, np.asarray(expected, actual.dtype))


def run_pool_in_both_layouts(define_pool, image, channel_count):
    """Yield the pooled `channel_count` copies of `image`, in channels-first and then channels-last layout."""
    channels_first_input = np.broadcast_to(image, (1, channel_count, *image.shape))
    yield build_and_run_kernel(lambda X: define_pool(X, channels_last=False), channels_first_input)[0]
    yield np.moveaxis(
        build_and_run_kernel(lambda X: define_pool(X, channels_last=True), np.moveaxis(channels_first_input, 1, -1))[0],
        -1,
        0,
    )


def test_reduction_in_partial_tile_guards_initialization(dtype):
    X, k, x = tx.placeholder((101, 101), dtype), tx.reduce_axis(101), generate_small_integers((101, 101), dtype)
    row_sums = tx.compute((101,), lambda i: tx.sum(X[i, k], k))
    s = tx.Schedule(tx.compute((101,), lambda i: row_sums[i], name="Y"))
    s[row_sums].compute_at("Y", s["Y"].split("i", 100)[1])
    check_schedule(s, X, x, x.sum(1))


@pytest.mark.parametrize("length", [48, 33, 300])
def test_compute_at_supports_unrelated_split_factors(length, dtype):
    X, x = tx.placeholder((length,), dtype), generate_small_integers(length, dtype)
    P = tx.compute((length,), lambda i: X[i])
    s = tx.Schedule(tx.compute((length,), lambda i: P[i], name="Y"))
    s[P].split("i", 10)
    s[P].compute_at("Y", s["Y"].split("i", 32)[0])
    check_schedule(s, X, x, x)


@pytest.mark.parametrize("length", [128, 77, 1000])
def test_vectorized_reduction_axis_sums_all_elements(length, dtype):
    X = tx.placeholder((length,), dtype)
    check_schedule(tx.Schedule(ops.sum(X)), X, np.ones(length, dtype), length)


def test_parallel_reduction_axis_requires_rfactor(dtype):
    A, x = tx.placeholder((8, 8), dtype), generate_small_integers((8, 8), dtype)
    s = tx.Schedule(ops.matmul(A, A, name="C"))
    with pytest.raises(tx.ScheduleError, match="rfactor"):
        s["C"].parallel("k")
    s["C"].rfactor("k").parallel("k")
    assert_arrays_match(tx.build(s, [A], TARGET)(x), x @ x)


@pytest.mark.parametrize("axis", ["k.outer", "k.inner.outer", "k.inner.inner"])
def test_rfactor_supports_nested_splits(axis, dtype):
    X, x = tx.placeholder((13, 47), dtype), generate_small_integers((13, 47), dtype)
    s = tx.Schedule(ops.sum(X, 1, name="Y"))
    s["Y"].split("i0", 4)
    s["Y"].split(s["Y"].split("k", 10)[1], 3)
    s["Y"].rfactor(axis)
    check_schedule(s, X, x, x.sum(1))


def test_fused_and_split_loop_computes_each_producer_element_once(dtype):
    X, x = tx.placeholder((12, 6), dtype), generate_small_integers((12, 6), dtype)
    P = tx.compute((12, 6), lambda i, j: X[i, j] + 1, name="P")
    s = tx.Schedule(tx.compute((12, 6), lambda i, j: P[i, j] * 2, name="Y"))
    s[P].compute_at("Y", s["Y"].split(s["Y"].fuse("i", "j"), 12)[0])
    s[P].buffer("ub")
    # Each of the 2 stages loads and stores each of the 72 elements once.
    assert tx.build(s, [X], TARGET).profile(x).scalar_accesses == 4 * 72
    check_schedule(s, X, x, (x + 1) * 2)


@pytest.mark.parametrize("split_axis", ["h", "w"])
def test_store_root_with_compute_at_split_loop_matches_numpy(split_axis, dtype):
    X, x, a, b = (
        tx.placeholder((11, 21), dtype),
        generate_small_integers((11, 21), dtype),
        tx.reduce_axis(5),
        tx.reduce_axis(5),
    )
    P = tx.compute(X.shape, lambda h, w: X[h, w] * 2)
    s = tx.Schedule(tx.compute((7, 17), lambda h, w: tx.sum(P[h + a, w + b], [a, b]), name="Y"))
    s[P].compute_at("Y", s["Y"].split(split_axis, 4)[1])
    s[P].store_root()
    check_schedule(s, X, x, sliding_window_view(x * 2, (5, 5)).sum((2, 3)))


@pytest.mark.parametrize("shape", [(64,), (64, 3), (64, 200)])
def test_non_associative_reducer_preserves_term_order(shape, dtype):
    subtract_terms, k = tx.reducer(lambda accumulator, x: accumulator - x, 0), tx.reduce_axis(64)
    result = build_and_run_kernel(
        lambda X: tx.compute(shape[1:], lambda *indices: subtract_terms(X[(k, *indices)], k)), np.ones(shape, dtype)
    )
    assert (result == -64).all()


@pytest.mark.parametrize("length", [4, 16, 131])
def test_negative_modulo_index_matches_python(length, dtype):
    x = np.arange(length).astype(dtype)
    assert_arrays_match(
        build_and_run_kernel(lambda X: tx.compute((length,), lambda i: X[(i - 1) % length]), x), np.roll(x, 1)
    )


def test_pool_supports_ceil_mode(dtype):
    image, channel_count = generate_small_integers((6, 7), dtype), 19
    for y in run_pool_in_both_layouts(
        lambda X, **layout_options: ops.max_pool(X, (1, 1), 2, ceil_mode=True, **layout_options), image, channel_count
    ):
        assert y.shape == (channel_count, 3, 4) and (y == image[::2, ::2]).all()

    def define_average_pool(X, **layout_options):
        return ops.avg_pool(X, (3, 3), 2, 1, ceil_mode=True, count_include_pad=True, **layout_options)

    expected = np.array([[14 / 9, 30 / 9, 2], [57 / 9, 11, 6], [4.5, 7.5, 4]], dtype)
    for y in run_pool_in_both_layouts(define_average_pool, np.arange(1, 17, dtype=dtype).reshape(4, 4), channel_count):
        assert_arrays_match(y, np.broadcast_to(expected, y.shape), 2e-7)


@pytest.mark.parametrize(("prefix_length", "row_count"), [(0, 1), (26, 5), (260, 17)])
def test_max_pool_skips_out_of_bounds_window_element(prefix_length, row_count, dtype):
    x = np.array([[0] * (prefix_length + 5) + [9]] * row_count, dtype)
    y = build_and_run_kernel(lambda X: ops.max_pool(X, (2,), 2, dilations=2, ceil_mode=True), x)
    assert_arrays_match(y, np.zeros((row_count, 3 + prefix_length // 2), dtype))


def test_avg_pool_supports_tree_reduction(dtype):
    X = tx.placeholder((4,), dtype)
    s = tx.Schedule(ops.avg_pool(X, (4,), name="Y"))
    s["Y.r0"].tree("kw")
    check_schedule(s, X, np.array([1, 2, 3, 4], dtype), [2.5])


@pytest.mark.parametrize("width", [2, 34, 270])
def test_max_pool_returns_first_index_for_negative_infinity_window(width, dtype):
    x = np.full((2, width), -inf, dtype)
    y = build_and_run_kernel(lambda X: ops.max_pool(X, (2, 2), 2, return_indices=True), x)
    assert_arrays_match(y, (x[:1, ::2], np.arange(0, width, 2)[None]))


@pytest.mark.parametrize("length", [3, 18, 70])
def test_max_propagates_nan_from_every_index(length, dtype):
    x = np.where(np.eye(length, dtype=bool), nan, generate_small_integers((length, length), dtype))
    assert_arrays_match(build_and_run_kernel(lambda X: ops.max_pool(X, (3,)), x), sliding_window_view(x, 3, 1).max(-1))
    assert np.isnan(build_and_run_kernel(lambda X: (ops.max(X, 0), ops.min(X, 1)), x)).all()
    assert_arrays_match(
        build_and_run_kernel(lambda X: (ops.argmax(X, 0), ops.argmin(X, 1)), x), (np.arange(length),) * 2
    )


@pytest.mark.parametrize(("repeat_count", "row_count"), [(1, 1), (20, 3), (150, 18)])
def test_max_pool_ignores_padding(repeat_count, row_count):
    y = build_and_run_kernel(lambda X: ops.max_pool(X, (2,), pads=1), np.int8([[-5, -7] * repeat_count] * row_count))
    assert_arrays_match(y, np.int8([[-5] * 2 * repeat_count + [-7]] * row_count))


@pytest.mark.parametrize("outlier", [inf, nan, 1e30])
def test_avg_pool_outlier_affects_only_containing_windows(outlier, dtype):
    x = np.where(np.eye(45), min(outlier, 6e4) if dtype == "float16" and outlier < inf else outlier, 1).astype(dtype)
    contains_outlier = abs(np.arange(45)[:, None] - np.arange(45)) <= 10
    assert_arrays_match(build_and_run_kernel(lambda X: ops.avg_pool(X, (21,), pads=10), x) != 1, contains_outlier)


def test_max_pool_supports_non_square_batches_with_unaligned_channels(dtype):
    x = generate_small_integers((3, 11, 14, 21), dtype)
    expected = sliding_window_view(x, (3, 2), (2, 3))[:, :, ::2, ::2].max((-2, -1))
    assert_arrays_match(build_and_run_kernel(lambda X: ops.max_pool(X, (3, 2), 2), x), expected)
    channels_last_result = build_and_run_kernel(
        lambda X: ops.max_pool(X, (3, 2), 2, channels_last=True), x.transpose(0, 2, 3, 1)
    )
    assert_arrays_match(channels_last_result, expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(("prefix_length", "row_count"), [(0, 1), (0, 70), (14, 70), (126, 1), (1030, 3)])
def test_argmax_returns_first_nan_or_first_maximum(prefix_length, row_count, dtype):
    x = np.array([[0] * prefix_length + row for row in ([2, nan, 7, 4, 1, nan], [2, 4, 3, 2, 4, 4])] * row_count, dtype)
    assert (build_and_run_kernel(lambda X: ops.argmax(X, 1), x) == prefix_length + 1).all()
    assert (build_and_run_kernel(lambda X: ops.argmax(X, 0), x.T) == prefix_length + 1).all()


@pytest.mark.parametrize("factor", [2, 4, 16])
@pytest.mark.parametrize("is_parallel", [False, True])
def test_argmax_returns_first_maximum_after_split_and_rfactor(is_parallel, factor, dtype):
    X = tx.placeholder((10,), dtype)
    s = tx.Schedule(ops.argmax(X, name="A"))
    _, inner_axis = s["A"].split("k", factor)
    if is_parallel:
        partial_stage = s["A"].rfactor(inner_axis)
        partial_stage.parallel(inner_axis)
    check_schedule(s, X, np.array([2, 4, 3, 2, 4, 4, 3, 4, 4, 3], dtype), 1)


@pytest.mark.parametrize("matrix_size", [2, 19])
def test_flattened_argmin_returns_logical_index_in_any_loop_order(matrix_size, dtype):
    x = np.pad(np.array([[1.5, -0.3], [-2.2, 0.6]], dtype), (0, matrix_size - 2))
    x[0, -1] = x[0, -1] if matrix_size == 2 else x[1, 0]
    assert build_and_run_kernel(lambda X: ops.argmin(X.T), x) == 1
    (X,) = create_placeholders(x)
    s = tx.Schedule(ops.argmin(X.T, name="A"))
    s["A"].reorder("k1", "k0")
    check_schedule(s, X, x, 1)


@pytest.mark.parametrize("suffix_length", [0, 14, 100])
def test_sort_orders_nan_signed_zeros_and_infinities(suffix_length, dtype):
    x = np.array([2, nan, 1] + [3] * suffix_length, dtype)
    assert build_and_run_kernel(lambda X: (ops.argsort(X)[0], ops.argmin(X)), x) == (2, 1)
    signed_zeros = np.array([0.0, -0.0] * (suffix_length + 1), dtype)
    assert_arrays_match(
        build_and_run_kernel(lambda X: (ops.argsort(X), ops.argsort(X, descending=True)), signed_zeros),
        (np.arange(len(signed_zeros)),) * 2,
    )
    non_finite_values = np.array([-nan, nan, -inf, inf] * (suffix_length + 1), dtype)
    assert_arrays_match(
        build_and_run_kernel(ops.sort, non_finite_values),
        np.array([-inf, inf, nan, nan], dtype).repeat(suffix_length + 1),
    )
    negative_infinities = np.array([-inf, 0, -inf, -inf] + [-inf] * suffix_length, dtype)
    assert build_and_run_kernel(lambda X: ops.topk(X, 3), negative_infinities)[1].tolist() == [1, 0, 2]


def test_topk_supports_zero_rows(dtype):
    assert [output.shape for output in build_and_run_kernel(lambda X: ops.topk(X, 3), np.zeros((0, 5), dtype))] == [
        (0, 3)
    ] * 2


def test_local_buffer_may_exceed_on_chip_memory():
    x = np.random.default_rng(0).standard_normal(150_000).astype("float16")
    (X,) = create_placeholders(x)
    s = tx.Schedule(ops.sort(X, name="S")[::1000])
    s["S"].buffer("local")
    s["S"].algorithm("proposal")
    assert_arrays_match(tx.build(s, [X], TARGET)(x), np.sort(x)[::1000])


def test_mean_of_long_columns_is_accurate():
    x = np.full((1_000_000, 3), 0.51, "float32")
    assert_arrays_match(build_and_run_kernel(lambda X: ops.mean(X, 0), x), x[0], 1e-5)
    assert build_and_run_kernel(ops.mean, np.ones(100_000, "float16")) == 1


@pytest.mark.parametrize(("repeat_count", "row_count"), [(1, 1), (1, 40), (33, 3)])
def test_layer_norm_is_accurate_for_large_mean(repeat_count, row_count):
    x, scale = (
        np.tile(np.arange(80000, 80004, dtype="float32"), (row_count, repeat_count)),
        np.ones(4 * repeat_count, "float32"),
    )
    expected = np.tile(np.float32([-1.3416, -0.4472, 0.4472, 1.3416]), (row_count, repeat_count))
    assert_arrays_match(build_and_run_kernel(ops.layer_norm, x, scale, scale * 0), expected, 1e-4)


@pytest.mark.parametrize("length", [2, 129, 70_000])
def test_softmax_supports_negative_infinity_prefix(length, dtype):
    is_last_element = np.arange(length) == length - 1
    assert_arrays_match(
        build_and_run_kernel(ops.softmax, np.where(is_last_element, 0, -inf).astype(dtype)),
        is_last_element.astype(dtype),
    )


def test_reduction_supports_empty_axis_and_scalar_input(dtype):
    assert_arrays_match(
        build_and_run_kernel(ops.matmul, np.ones((4, 0), dtype), np.ones((0, 4), dtype)), np.zeros((4, 4), dtype)
    )
    assert build_and_run_kernel(ops.sum, np.array(7, dtype)) == 7


def test_indices_are_64_bit():
    assert_arrays_match(build_and_run_kernel(lambda: tx.compute((40,), lambda i: i * 10**9)), np.arange(40) * 10**9)
    X = tx.placeholder((2**32 + 64,), "uint8")
    assert hex(2**32) in tx.build(X[-64:], [X], TARGET).listing()


def test_kernel_accepts_any_input_strides(dtype):
    base_array = generate_small_integers((18, 40), dtype)
    (X,) = create_placeholders(base_array[:9, :20])
    kernel, read_only_array = tx.build(X * 2, [X], TARGET), base_array[:9, :20].copy()
    read_only_array.flags.writeable = False
    for x in (
        base_array[::-2, ::-2],
        base_array[1:10, 3:23],
        np.broadcast_to(base_array[0, :20], (9, 20)),
        read_only_array.T.copy().T,
        read_only_array,
    ):
        assert_arrays_match(kernel(x), x * 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kernel_runs_in_threads_and_forked_child():
    x = generate_small_integers((8, 40, 300), "float16")
    (X,) = create_placeholders(x[0])
    kernel = tx.build(ops.max(X, 1), [X], TARGET)
    with ThreadPoolExecutor(8) as executor:
        assert_arrays_match(np.stack(list(executor.map(kernel, x))), x.max(2))
    child_process = multiprocessing.get_context("fork").Process(
        target=lambda: assert_arrays_match(kernel(x[0]), x[0].max(1))
    )
    child_process.start()
    child_process.join(60)
    assert child_process.exitcode == 0


@pytest.mark.parametrize("core_count", [np.int64(4), np.uint8(5)])
def test_core_count_accepts_numpy_integer(core_count):
    X = tx.placeholder((100_000,))
    assert tx.build(ops.sum(X), [X], tx.DaVinci(core_count))(np.ones(X.shape, "float32")) == 100_000


def test_mad_rejects_reduction_extent_above_limit():
    a, b = generate_small_integers((16, 4096), "int8"), generate_small_integers((4096, 16), "int8")
    inputs = create_placeholders(a, b)
    C = ops.matmul(*inputs)

    def build_tensorized_kernel(term_count):
        s = tx.Schedule(C)
        accumulator_stage = s[C].cache_write("l0c")
        row_axis, column_axis, _ = accumulator_stage.axes
        outer_axis, inner_axis = accumulator_stage.split("k", term_count)
        accumulator_stage.reorder(outer_axis, row_axis, column_axis, inner_axis)
        accumulator_stage.tensorize(row_axis, "mad")
        s[C].vectorize(s[C].axes[0])
        return tx.build(s, inputs, TARGET)

    with pytest.raises(tx.ScheduleError, match="extent is 4,096, but the limit of mad is 4,095"):
        build_tensorized_kernel(4096)
    assert_arrays_match(build_tensorized_kernel(4095)(a, b), a.astype("int32") @ b.astype("int32"))


@pytest.mark.parametrize("term_count", [0, 5])
def test_reduction_without_loads(term_count):
    x, k = generate_small_integers((3, 40), "float32"), tx.reduce_axis(term_count)
    result = build_and_run_kernel(lambda X: tx.compute(x.shape, lambda i, j: tx.sum(k + i + 0.5, k) + X[i, j]), x)
    assert_arrays_match(result, x + (np.arange(term_count) + np.arange(3)[:, None] + 0.5).sum(1)[:, None].astype("f"))


def test_vectorized_sibling_does_not_vectorize_a_recurrence():
    x = generate_small_integers((6, 6, 17), "float32")
    X = tx.placeholder(x.shape)
    R = tx.recurrence(x.shape, lambda R, i, j, k: X[i, j, k] + tx.where(j > 0, R[i, j - 1, k], 0), name="R")
    Y = tx.compute(x.shape, lambda i, j, k: X[i, j, k] * 2, name="Y")
    s = tx.Schedule([R, Y])
    s[Y].vectorize("j")
    s[Y].compute_with(R, "k")
    s[R].vectorize("i")
    sums, doubles = tx.build(s, [X], TARGET)(x)
    assert_arrays_match(sums, x.cumsum(1))
    assert_arrays_match(doubles, x * 2)
