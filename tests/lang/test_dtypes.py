"""Tests of numeric semantics and accuracy for every dtype."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import (
    DTYPES,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    RUNNABLE_HOSTS,
    assert_arrays_match,
    check_all_schedules,
    create_float32_array,
    generate_array,
    inf,
    is_float,
    nan,
)
from texpr import ops

pytestmark = pytest.mark.filterwarnings(*(f"ignore::RuntimeWarning:{name}" for name in (__name__, "tests.support")))


def create_edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        dtype_info = np.iinfo(dtype)
        return np.array(
            [
                v
                for v in (dtype_info.min, -7, -2, -1, 0, 1, 2, 3, 7, dtype_info.bits, dtype_info.max)
                if v >= dtype_info.min
            ],
            dtype,
        )
    dtype_info = ml_dtypes.finfo(dtype)
    magnitudes = [
        0.0,
        0.5,
        1,
        1.5,
        2.5,
        7,
        127.9,
        300,
        2.0**31,
        2.0**63,
        dtype_info.smallest_subnormal,
        dtype_info.max,
        inf,
        nan,
    ]
    return np.array([sign * float(value) for value in magnitudes for sign in (1, -1)]).astype(dtype)


def create_edge_value_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(create_edge_values(dtype), create_edge_values(dtype))]


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_integer_division_near_exact_multiples(dtype):
    rng, dtype_info = np.random.default_rng(0), np.iinfo(dtype)
    random_values = rng.integers(dtype_info.min, dtype_info.max, (2, 5000), dtype, endpoint=True)
    b = random_values[0] >> rng.integers(0, dtype_info.bits - 1, 5000, dtype) | 1
    a = random_values[1] // b * b - rng.integers(0, 2, 5000, dtype)
    check_all_schedules(lambda A, B: divmod(A, B), [a, b], divmod(a, b), targets=RUNNABLE_HOSTS)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_integer_operators_wrap_floor_and_never_trap(dtype):
    a, b = create_edge_value_pairs(dtype)
    dtype_info = np.iinfo(dtype)
    reference_functions = {
        **{op: op for op in (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor)},
        operator.floordiv: lambda x, y: x // y if y else 0,
        operator.mod: lambda x, y: x % y if y else 0,
        operator.lshift: lambda x, y: x << y if 0 <= y < 64 else 0,
        operator.rshift: lambda x, y: x >> (y if 0 <= y < 64 else 64),
        tx.maximum: max,
        tx.minimum: min,
        lambda x, y: -x + abs(y) + ~x: None,
        lambda x, y: x // 3 + y % 7 + x // 4 + y % 8 + x**3: None,
    }
    expected = tuple(
        np.array(
            [
                ((reference_function or op)(x, y) - dtype_info.min) % 2**dtype_info.bits + dtype_info.min
                for x, y in zip(a.tolist(), b.tolist())
            ],
            dtype,
        )
        for op, reference_function in reference_functions.items()
    )
    check_all_schedules(
        lambda A, B: tuple(op(A, B) for op in reference_functions), [a, b], expected, targets=RUNNABLE_HOSTS[:3:2]
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_float_operators_match_numpy(dtype):
    a, b = create_edge_value_pairs(dtype)
    arithmetic_dtype = "float64" if dtype == "float64" else "float32"

    def apply_operators(xp, x, y):
        arithmetic_results = (
            x + y,
            x - y,
            x * y,
            x / y,
            x % y,
            -x,
            xp.maximum(x, y),
            xp.minimum(x, y),
            xp.maximum(x, 0),
        )
        return (*arithmetic_results, xp.abs(x), xp.floor(x), xp.ceil(x), xp.round(x), xp.sqrt(x), x // 2, 7 // y)

    expected = tuple(
        value.astype(dtype) for value in apply_operators(np, a.astype(arithmetic_dtype), b.astype(arithmetic_dtype))
    )
    check_all_schedules(lambda A, B: apply_operators(tx, A, B), [a, b], expected, targets=RUNNABLE_HOSTS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_comparisons_match_numpy(dtype):
    a, b = create_edge_value_pairs(dtype)
    comparisons = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    check_all_schedules(
        lambda A, B: (*(op(A, B) for op in comparisons), tx.isnan(A)),
        [a, b],
        (*(op(a, b) for op in comparisons), a != a),
    )


def test_signed_and_unsigned_64_bit_compare_exactly():
    a, b = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], "uint64")
    check_all_schedules(lambda A, B: (A < B, A == B, B <= A), [a, b], (a < b, a == b, b <= a))


@pytest.mark.parametrize("source_dtype", DTYPES)
def test_casts_truncate_saturate_and_round(source_dtype):
    x = create_edge_values(source_dtype)

    def compute_expected_cast(dtype):
        if not is_float(source_dtype) or np.dtype(dtype).kind not in "iu":
            return x.astype(dtype)
        dtype_info = np.iinfo(dtype)
        return np.array(
            [0 if v != v else int(min(max(v, dtype_info.min), dtype_info.max)) for v in map(float, x)], dtype
        )

    check_all_schedules(
        lambda X: tuple(X.astype(dtype) for dtype in DTYPES),
        [x],
        tuple(map(compute_expected_cast, DTYPES)),
        targets=RUNNABLE_HOSTS,
    )


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
def test_16_bit_float_casts_match_numpy_at_every_value_and_rounding_boundary(dtype):
    all_values = np.arange(2**16, dtype="uint16").view(dtype)
    widened_values = all_values.astype("float32")
    check_all_schedules(lambda X: X.astype("float32"), [all_values], widened_values, targets=RUNNABLE_HOSTS)
    midpoints = create_float32_array((widened_values[:-1].astype("float64") + widened_values[1:]) / 2)
    boundary_values = np.concatenate([midpoints, np.nextafter(midpoints, inf), np.nextafter(midpoints, -inf)])
    check_all_schedules(
        lambda X: X.astype(dtype), [boundary_values], boundary_values.astype(dtype), targets=RUNNABLE_HOSTS
    )


def test_float64_rounds_to_float16_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40])
    check_all_schedules(
        lambda X: X.astype("float16"), [x], np.array([1 + 2.0**-10] * 2, "float16"), targets=RUNNABLE_HOSTS
    )


@pytest.mark.parametrize(
    ("dtype", "compute_element", "expected_dtype"),
    [
        ("float16", lambda x, i: x * i + 2.5, "float16"),
        ("float16", lambda x, i: x + tx.where(x > 0, 0.0, -inf), "float16"),
        ("float16", lambda x, i: x * np.float32(2), "float32"),
        ("uint8", lambda x, i: x + 1, "uint8"),
        ("uint8", lambda x, i: x + i, "int64"),
        ("int64", lambda x, i: x * 0.5, "float64"),
        ("int32", lambda x, i: x / x, "float64"),
        ("int32", lambda x, i: tx.exp(x), "float64"),
        ("bool", lambda x, i: x + 1, "int64"),
        ("float64", lambda x, i: tx.where(x > 0, 0.0, -inf), "float32"),
        ("float64", lambda x, i: tx.where(x > 0, 1, i), "int64"),
        ("int8", lambda x, i: tx.sum(x, tx.reduce_axis(2)), "int64"),
        ("uint8", lambda x, i: tx.prod(x, tx.reduce_axis(2)), "uint64"),
        ("int8", lambda x, i: tx.sum(x, tx.reduce_axis(2), dtype="int16"), "int16"),
    ],
)
def test_result_dtype_of_weak_operands_and_reductions(dtype, compute_element, expected_dtype):
    X = tx.placeholder((3,), dtype)
    assert tx.compute((3,), lambda i: compute_element(X[i], i)).dtype == expected_dtype


def test_weak_float_takes_precision_of_other_operand():
    check_all_schedules(
        lambda X: tx.compute((3,), lambda i: X[i] * (i * 0.1 + tx.where(i > 0, 0.7, 0.3))),
        [np.ones(3)],
        np.arange(3) * 0.1 + [0.3, 0.7, 0.7],
    )


def test_float16_stage_computes_in_float32_and_rounds_even_when_inlined():
    x = np.array([2048] * 20, "float16")
    check_all_schedules(lambda X: (tx.compute(X.shape, lambda i: X[i] + 1 - 2048), X + 1 - 2048), [x], (x / x, x * 0))


def test_products_outside_sums_are_not_contracted():
    x = generate_array(np.random.default_rng(1), (3, 50), "float32") / create_float32_array(3)
    check_all_schedules(lambda X: X[0] * X[1] + X[2], [x], x[0] * x[1] + x[2])


def test_index_arithmetic_floors_and_wraps():
    i, multiplier = np.arange(40), 6364136223846793005
    expected = (i - 17) // 5, (i - 17) % 5, (i - 9) // (i - 3 + (i == 3)) * (i != 3), i * multiplier % 7
    check_all_schedules(
        lambda: tx.compute((40,), lambda i: ((i - 17) // 5, (i - 17) % 5, (i - 9) // (i - 3), i * multiplier % 7)),
        [],
        expected,
    )


def test_empty_reduction_returns_identity():
    def define_outputs(X):
        k = tx.reduce_axis(3)
        reducers = tx.sum, tx.prod, tx.max, tx.min, tx.any, tx.all, tx.argmax, tx.argmin
        return tx.compute((), lambda: tuple(reducer(X[k + 99], k, where=k > 5) for reducer in reducers))

    check_all_schedules(
        define_outputs,
        [create_float32_array([1, 2, 3])],
        (
            create_float32_array(0),
            create_float32_array(1),
            create_float32_array(-inf),
            create_float32_array(inf),
            False,
            True,
            -1,
            -1,
        ),
    )


def test_innermost_reduction_binds_reused_axis():
    x, k = create_float32_array([[1, 2, 3], [4, 0, 1]]), tx.reduce_axis(3)
    check_all_schedules(
        lambda X: tx.compute((2,), lambda i: tx.sum(X[i, k] * tx.max(X[i, k], k), k)),
        [x],
        create_float32_array([18, 20]),
    )


def test_custom_reducer_computes_welford_moments():
    def merge_moments(a, b):
        sample_count, delta = a[0] + b[0], b[1] - a[1]
        weight = tx.where(sample_count > 0, b[0] / sample_count, 0)
        return sample_count, a[1] + delta * weight, a[2] + b[2] + delta * delta * a[0] * weight

    moments_reducer, k = (
        tx.reducer(merge_moments, (0.0, 0.0, 0.0), associative=True, commutative=True),
        tx.reduce_axis(500),
    )
    x = generate_array(np.random.default_rng(0), (3, 500), "float32") + 5
    expected = create_float32_array([500] * 3), x.mean(1), x.var(1) * 500
    check_all_schedules(
        lambda X: tx.compute((3,), lambda i: moments_reducer((1.0, X[i, k], 0.0), k)), [x], expected, 1e-5
    )


def test_reducer_accumulator_type_may_differ_from_term_type():
    longest_run_reducer, k = (
        tx.reducer(lambda acc, x: (tx.where(x, acc[0] + 1, 0), tx.maximum(acc[1], tx.where(x, acc[0] + 1, 0))), (0, 0)),
        tx.reduce_axis(7),
    )
    check_all_schedules(lambda X: longest_run_reducer(X[k], k)[1], [np.array([1, 1, 0, 1, 1, 1, 0], bool)], np.int64(3))


def compute_ulp_error(actual, exact_values):
    rounded_values = exact_values.astype(actual.dtype)
    is_equal = (actual == rounded_values) | (np.isnan(actual) & np.isnan(exact_values))
    ulp = np.spacing(np.minimum(np.abs(rounded_values), np.nextafter(np.finfo(actual.dtype).max, 0)))
    return np.where(is_equal, 0, np.nan_to_num(np.abs(actual - exact_values) / ulp, nan=inf))


REFERENCE_FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp", "log", "tanh", "sin", "cos", "sqrt")},
    "erf": lambda x: np.array([math.erf(value) for value in x]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}


@pytest.mark.parametrize("function_name", REFERENCE_FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_are_within_three_and_a_half_ulp(function_name, dtype):
    rng, bit_width = np.random.default_rng(0), np.finfo(dtype).bits
    random_bit_patterns = rng.integers(0, 2**bit_width, 200_000, f"uint{bit_width}").view(dtype)
    uniform_samples = [rng.uniform(-max_magnitude, max_magnitude, 100_000) for max_magnitude in (2, 10, 110, 750)]
    x = np.concatenate(
        [random_bit_patterns, create_edge_values(dtype), np.arange(30_000) * np.pi / 2, *uniform_samples]
    ).astype(dtype)
    exact_values = REFERENCE_FUNCTIONS[function_name](
        x.astype("float64" if dtype == "float32" or function_name == "erf" else "longdouble")
    )
    X = tx.placeholder(x.shape, dtype)
    for target in RUNNABLE_HOSTS:
        assert compute_ulp_error(tx.build(getattr(tx, function_name)(X), [X], target)(x), exact_values).max() <= 3.5


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arctan_and_arctan2_are_within_three_and_a_half_ulp(dtype):
    rng, dtype_info = np.random.default_rng(0), np.finfo(dtype)
    random_bit_patterns = rng.integers(0, 2**dtype_info.bits, (2, 200_000), f"uint{dtype_info.bits}").view(dtype)
    uniform_samples = [
        rng.uniform(-1, 1, (2, 200_000)) * float(max_magnitude)
        for max_magnitude in (3, dtype_info.max, 99 * dtype_info.smallest_subnormal)
    ]
    y, x = np.concatenate([random_bit_patterns, create_edge_value_pairs(dtype), *uniform_samples], axis=1).astype(dtype)
    Y, X = tx.placeholder(y.shape, dtype), tx.placeholder(x.shape, dtype)
    exact_angles = np.arctan2(y.astype("longdouble"), x.astype("longdouble")), np.arctan(y.astype("longdouble"))
    for target in RUNNABLE_HOSTS:
        for angles, expected in zip(tx.build((ops.arctan2(Y, X), ops.arctan(Y)), [Y, X], target)(y, x), exact_angles):
            assert compute_ulp_error(angles, expected).max() <= 3.5
            assert (np.signbit(angles) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize(
    ("dtype", "expected_dtype"), [("int8", "float32"), ("bool", "float32"), ("float16", "float16")]
)
def test_arctan2_promotes_narrow_dtypes(dtype, expected_dtype):
    y, x = create_edge_value_pairs(dtype)
    check_all_schedules(
        ops.arctan2,
        [y, x],
        np.arctan2(create_float32_array(y), create_float32_array(x)).astype(expected_dtype),
        4 * np.finfo(expected_dtype).eps,
    )


def test_float32_powers_are_within_one_ulp():
    rng, edge_values = (
        np.random.default_rng(0),
        create_float32_array([0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-45, 3e38, inf, -inf, nan]),
    )
    random_bit_patterns = rng.integers(0, 2**32, 100_000, "uint32").view("float32")
    x = np.concatenate(
        [np.repeat(edge_values, len(edge_values)), random_bit_patterns, rng.uniform(0.99, 1.01, 100_000)],
        dtype="float32",
    )
    y = np.concatenate(
        [np.tile(edge_values, len(edge_values)), rng.uniform(-2, 2, 100_000), rng.uniform(-9e3, 9e3, 100_000)],
        dtype="float32",
    )
    X, Y, exact_powers = tx.placeholder(x.shape), tx.placeholder(y.shape), x.astype("float64") ** y
    for target in RUNNABLE_HOSTS:
        powers = tx.build(X**Y, [X, Y], target)(x, y)
        assert (
            compute_ulp_error(powers, exact_powers).max() <= 1
            and (np.signbit(powers) == np.signbit(exact_powers))[~np.isnan(exact_powers)].all()
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_remainders_are_exact(dtype):
    rng, edge_values = np.random.default_rng(0), create_edge_values(dtype)
    divisors = np.exp(rng.uniform(-100, 40, 200_000)).astype(dtype) * rng.choice([-1, 1], 200_000).astype(dtype)
    multiples = divisors * np.round(2 ** rng.uniform(-2, np.finfo(dtype).nmant + 3, 200_000)).astype(dtype)
    a = np.concatenate(
        [np.repeat(edge_values, len(edge_values)), multiples, np.nextafter(multiples, 0), -multiples * 1.1]
    )
    b = np.concatenate([np.tile(edge_values, len(edge_values)), divisors, divisors, divisors])
    A, B = tx.placeholder(a.shape, dtype), tx.placeholder(b.shape, dtype)
    for target in RUNNABLE_HOSTS:
        assert_arrays_match(tx.build([A % B, ops.fmod(A, B)], [A, B], target)(a, b), (a % b, np.fmod(a, b)))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
def test_comparison_rounds_literal_to_16_bit_float_dtype(dtype):
    check_all_schedules(
        lambda X: (X == 0.1, X < 1e6), [np.array([0.1, 0.2], dtype)], (np.array([True, False]), np.array([True] * 2))
    )
