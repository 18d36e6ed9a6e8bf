"""Sorting, selection and argmax operators."""

import numpy as np
import pytest

import texpr as tx
from tests.ops.support import compute_reference_argsort
from tests.support import (
    DTYPES,
    RUNNABLE_HOSTS,
    assert_arrays_match,
    assert_raises_with_substrings,
    check_all_schedules,
    create_float32_array,
    create_placeholders,
    generate_array,
    generate_normal,
    inf,
    nan,
    run_all_schedules,
    select_random_cases,
)
from texpr import ops
from texpr.schedule.sorting.network import generate_comparators


def create_int64_array(values):
    return np.array(values, "int64")


def generate_case(seed):
    rng = np.random.default_rng(seed)
    shape = [int(n) for n in rng.choice([1, 2, 3, 17, 40], rng.integers(0, 3))]
    axis = int(rng.integers(len(shape) + 1))
    shape.insert(axis, int(rng.choice([1, 2, 5, 16, 17, 64, 100, 300 if len(shape) > 1 else 2500])))
    dtype = [*DTYPES, "float32", "float32"][seed % 15]
    return (
        generate_array(rng, shape, dtype, special_value_probability=rng.choice([0, 0.1])),
        axis,
        bool(rng.random() < 0.5),
        rng,
    )


def assert_same_bits(actual, expected):
    assert_arrays_match(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"))


@pytest.mark.parametrize("seed", select_random_cases(range(45)))
def test_sort_and_argsort_match_reference(seed):
    x, axis, is_descending, _ = generate_case(seed)
    expected_indices, targets = (
        compute_reference_argsort(x, axis, is_descending),
        [RUNNABLE_HOSTS[seed % len(RUNNABLE_HOSTS)]],
    )
    check_all_schedules(lambda X: ops.argsort(X, axis, is_descending), [x], expected_indices, targets=targets)
    for values in run_all_schedules(lambda X: ops.sort(X, axis, is_descending), x, targets=targets):
        assert_same_bits(values, np.take_along_axis(x, expected_indices, axis))


@pytest.mark.parametrize("seed", select_random_cases(range(100, 130)))
def test_topk_matches_reference(seed):
    x, axis, selects_largest, rng = generate_case(seed)
    k = min(int(rng.choice([1, 2, 5, 40])), x.shape[axis])
    expected_indices = compute_reference_argsort(x, axis, selects_largest).take(range(k), axis)
    for values, indices in run_all_schedules(
        lambda X: ops.topk(X, k, axis, selects_largest), x, targets=[RUNNABLE_HOSTS[seed % len(RUNNABLE_HOSTS)]]
    ):
        assert_arrays_match(indices, expected_indices)
        assert_same_bits(values, np.take_along_axis(x, expected_indices, axis))


@pytest.mark.parametrize("seed", select_random_cases(range(200, 230)))
def test_argmax_and_argmin_match_numpy(seed):
    x, axis, keepdims, rng = generate_case(seed)
    axis, operator_name = None if seed % 4 == 0 else axis, rng.choice(["argmax", "argmin"])
    comparable_input = x.astype("float32") if x.dtype.name == "bfloat16" else x
    check_all_schedules(
        lambda X: getattr(ops, operator_name)(X, axis, keepdims),
        [x],
        getattr(np, operator_name)(comparable_input, axis, keepdims=keepdims),
    )
    last_index = (
        (x.size if axis is None else x.shape[axis])
        - 1
        - getattr(np, operator_name)(np.flip(comparable_input, axis), axis)
    )
    check_all_schedules(lambda X: getattr(ops, operator_name)(X, axis, select_last_index=True), [x], last_index)


@pytest.mark.parametrize("algorithm", ["merge", "network", "threshold"])
@pytest.mark.parametrize("dtype", ["float32", "uint32", "int64"])
def test_each_algorithm_sorts_ascending_descending_and_constant_inputs(algorithm, dtype):
    ascending_values = np.arange(333)
    x = np.array(
        [
            ascending_values,
            ascending_values[::-1],
            ascending_values * 0,
            ascending_values % 16,
            np.minimum(ascending_values, ascending_values[::-1]),
        ],
        dtype,
    )
    (X,) = create_placeholders(x)
    s = tx.Schedule(ops.argsort(X, name="order")[:, :7])
    s["order"].algorithm(algorithm)
    assert_arrays_match(tx.build(s, [X])(x), compute_reference_argsort(x, 1, False)[:, :7])


@pytest.mark.parametrize("is_descending", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_threshold_algorithm_handles_special_float_thresholds(dtype, is_descending):
    dtype_info, rng = np.finfo(dtype), np.random.default_rng(0)
    magnitudes = np.array([0, dtype_info.smallest_subnormal, dtype_info.max, inf, nan], dtype)
    special_values = np.concatenate([magnitudes, -magnitudes])
    probabilities = [0.01, 0.05, 0.5, 0.98]
    x = np.array(
        [
            np.where(rng.random(203) < probability, a, b)
            for a in special_values
            for b in special_values
            for probability in probabilities
        ]
    )
    (X,) = create_placeholders(x)
    s = tx.Schedule(ops.argsort(X, descending=is_descending, name="order")[:, :6])
    s["order"].algorithm("threshold", lanes=8)
    assert_arrays_match(tx.build(s, [X])(x), compute_reference_argsort(x, 1, is_descending)[:, :6])


@pytest.mark.parametrize("thread_count", [2, 3, 8])
def test_parallel_merge_sort_handles_any_extent(thread_count):
    X = tx.placeholder((tx.size("n"),))
    s = tx.Schedule(ops.argsort(X, name="order"))
    s["order"].algorithm("merge", lanes=4, threads=thread_count)
    kernel = tx.build(s, [X])
    for element_count in [*range(70), 1000, 40_001]:
        x = np.random.default_rng(element_count).integers(0, 50, element_count).astype("float32")
        assert_arrays_match(kernel(x), np.argsort(x, kind="stable"))


@pytest.mark.parametrize("element_count", range(1, 15))
def test_sorting_network_sorts_every_binary_sequence(element_count):
    sequences = np.arange(2**element_count) >> np.arange(element_count)[:, None] & 1
    for low_index, high_index in generate_comparators(element_count, range(element_count)):
        sequences[low_index], sequences[high_index] = (
            np.minimum(sequences[low_index], sequences[high_index]),
            np.maximum(sequences[low_index], sequences[high_index]),
        )
    assert (np.diff(sequences, axis=0) >= 0).all()


@pytest.mark.parametrize("prefix_length", [0, 13, 70, 5000])
def test_argmax_returns_first_nan_index(prefix_length):
    x = create_float32_array([[0] * prefix_length + [2, nan, 7, 4, 1] + [9, nan] * prefix_length] * 3)
    check_all_schedules(
        lambda X: ops.argmax(X, -1), [x], create_int64_array([prefix_length + 1] * 3), targets=RUNNABLE_HOSTS
    )
    check_all_schedules(
        lambda X: ops.argsort(X, descending=True)[..., 0], [x], create_int64_array([prefix_length + 1] * 3)
    )


@pytest.mark.parametrize("split_factor", [2, 3, 4, 16])
@pytest.mark.parametrize("strategy", ["vectorize", "parallel", "blocks"])
def test_argmax_returns_first_tied_index_under_any_schedule(strategy, split_factor):
    X = tx.placeholder((10,))
    s = tx.Schedule(ops.argmax(X, name="A"))
    if strategy == "blocks":
        s["A"].algorithm("blocks", size=split_factor)
    else:
        _, inner_axis = s["A"].split("k", split_factor)
        getattr(s["A"].rfactor(inner_axis) if strategy == "parallel" else s["A"], strategy)(inner_axis)
    assert tx.build(s, [X])(create_float32_array([2, 4, 3, 2, 4, 4, 3, 4, 4, 3])) == 1


@pytest.mark.parametrize("element_count", [1, 40, 5000])
def test_argmax_of_negative_infinities_returns_first_index(element_count):
    check_all_schedules(
        lambda X: ops.argmax(X, 1), [np.full((20, element_count), -inf, "float32")], create_int64_array([0] * 20)
    )


def test_flattened_argmin_returns_logical_index_in_any_loop_order():
    x = create_float32_array([[1.5, -0.3], [-2.2, 0.6]])
    check_all_schedules(lambda X: ops.argmin(X.T), [x], create_int64_array(1))
    (X,) = create_placeholders(x)
    s = tx.Schedule(ops.argmin(X.T, name="A"))
    s["A"].reorder("k1", "k0")
    kernel = tx.build(s, [X])
    assert (kernel(x), kernel(create_float32_array([[1, 0], [0, 1]]))) == (1, 1)


@pytest.mark.parametrize("suffix_length", [0, 50, 3000])
def test_ascending_argsort_and_argmin_differ_on_nan(suffix_length):
    check_all_schedules(
        lambda X: (ops.argsort(X)[..., 0], ops.argmin(X)),
        [create_float32_array([2, nan, 1] + [3] * suffix_length)],
        (create_int64_array(2), create_int64_array(1)),
    )


@pytest.mark.parametrize("repeat_count", [1, 30])
def test_signed_zeros_compare_equal_and_nans_sort_last(repeat_count):
    check_all_schedules(ops.argsort, [create_float32_array([0.0, -0.0] * repeat_count)], np.arange(2 * repeat_count))
    check_all_schedules(
        ops.sort,
        [create_float32_array([-nan, nan, -inf, inf] * repeat_count)],
        create_float32_array([-inf, inf, nan, nan]).repeat(repeat_count),
    )


@pytest.mark.parametrize("suffix_length", [0, 500])
def test_topk_selects_negative_infinities(suffix_length):
    check_all_schedules(
        lambda X: ops.topk(X, 3),
        [create_float32_array([-inf, 0, -inf, -inf] + [-inf] * suffix_length)],
        (create_float32_array([0, -inf, -inf]), create_int64_array([1, 0, 2])),
    )


def test_topk_rejects_k_above_extent_and_accepts_empty_batch():
    with pytest.raises(tx.DefinitionError, match="cannot take 6 elements along axis 1"):
        ops.topk(tx.placeholder((2, 5)), 6)
    check_all_schedules(
        lambda X: ops.topk(X, 3),
        [np.zeros((0, 5), "float32")],
        (np.zeros((0, 3), "float32"), np.zeros((0, 3), "int64")),
    )


def test_sort_supports_local_buffer_larger_than_stack():
    x = np.random.default_rng(0).standard_normal(1_000_000).astype("float32")
    (X,) = create_placeholders(x)
    sorted_tensor = ops.sort(X)
    s = tx.Schedule(sorted_tensor + 0)
    s[sorted_tensor].buffer("local")
    assert_arrays_match(tx.build(s, [X])(x), np.sort(x))


@pytest.mark.parametrize("element_index", [0, -1])
@pytest.mark.parametrize("is_descending", [False, True])
def test_first_or_last_element_of_sort_is_rewritten_to_reduction(element_index, is_descending):
    x = generate_array(np.random.default_rng(0), (4, 5000), "float32", special_value_probability=0.001)
    (X,) = create_placeholders(x)
    Y = ops.argsort(X, descending=is_descending, name="order")[..., element_index]
    assert [axis.is_reduction for axis in tx.Schedule(Y)["order"].axes] == [False, False, True]
    assert max(report.buffer_bytes for report in tx.auto_schedule(Y).explain().values()) < 500
    assert_arrays_match(tx.build(Y, [X])(x), compute_reference_argsort(x, 1, is_descending)[:, element_index])


def test_prefix_of_sort_is_rewritten_to_selection():
    s = tx.Schedule(ops.sort(tx.placeholder((4, 5000)), name="sorted")[..., :7])
    assert s.explain()["sorted"].buffer_shape == (4, 7)
    assert "threshold" in tx.lower(s)


@pytest.mark.parametrize("element_count", [1, 6, 7, 300])
def test_median_matches_numpy(element_count):
    x = generate_array(np.random.default_rng(element_count), (9, element_count), "float32")
    x[0, 0] = nan
    check_all_schedules(lambda X: ops.median(X, 1), [x], np.median(x, 1))


def test_hardmax_matches_numpy():
    x = generate_normal(2, 3, 4)
    check_all_schedules(lambda X: ops.hardmax(X, (0, 2)), [x], create_float32_array(x == x.max((0, 2), keepdims=True)))


@pytest.mark.parametrize(
    ("axis", "keepdims"), [(-1, False), (-3, True), (None, True), ((0, -1), False), ((1, 2), True)]
)
def test_median_matches_numpy_over_any_axes(axis, keepdims):
    x = generate_normal(4, 3, 5)
    check_all_schedules(
        lambda X: ops.median(X, axis, keepdims=keepdims), [x], np.median(x, axis, keepdims=keepdims), 1e-6
    )


@pytest.mark.parametrize(
    ("raising_function", "expected_substrings"),
    [
        (lambda: ops.median(tx.placeholder((3, 0), name="E")), ["median of E", "axis 1 is empty"]),
        (lambda: ops.argmax(tx.placeholder((0,), name="E")), ["E", "axis 0 is empty"]),
    ],
)
def test_definition_error_names_cause(raising_function, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, raising_function, *expected_substrings)
