"""`arange`, `full` and `zeros`, and the conversion of fill values."""

import numpy as np
import pytest

import texpr as tx
from tests.ops.support import INT64_MAX, INT64_MIN, evaluate_function
from tests.support import assert_arrays_match, check_all_schedules, create_float32_array, inf, nan
from texpr import ops


def test_arange_matches_numpy():
    expected_ranges = np.arange(4), np.arange(9, 1, -3), create_float32_array(np.arange(0, 1, 0.3)), np.arange(3, 1)
    check_all_schedules(
        lambda: (ops.arange(4), ops.arange(9, 1, -3), ops.arange(0, 1, 0.3), ops.arange(3, 1)), [], expected_ranges
    )


def test_full_and_zeros_match_numpy():
    expected = np.zeros((2, 3), "float32"), np.full(3, 7), create_float32_array([0.5, 0.5]), np.full(2, 7, "uint8")
    check_all_schedules(
        lambda: (ops.zeros((2, 3)), ops.full(3, 7), ops.full(2, 0.5), ops.full(2, 7, "uint8")), [], expected
    )


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(300, "uint8"), (-1, "uint64"), (2**63, "int64"), (np.int64(128), "int8"), (nan, "int32"), (1e5, "float16")],
)
def test_fill_value_out_of_range_is_rejected(value, dtype):
    x = tx.placeholder((2,), dtype)
    for define_output in (
        lambda: ops.full((2,), value, dtype),
        lambda: ops.pad(x, 1, constant_values=value),
        lambda: ops.scatter(x, [0], [value]),
        lambda: ops.scatter_add(x, [0], np.array([value])),
    ):
        with pytest.raises(tx.DefinitionError, match=f"does not fit in {dtype}"):
            define_output()


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(255, "uint8"), (2**64 - 1, "uint64"), (-2.5, "int8"), (-inf, "float16"), (65519, "float16"), (0.1, "float64")],
)
def test_fill_value_in_range_matches_numpy(value, dtype):
    def define_outputs(X):
        return ops.full(1, value, dtype), ops.pad(X[:0], (1, 0), constant_values=value), ops.scatter(X, [0], [value])

    assert_arrays_match(evaluate_function(define_outputs, np.zeros(1, dtype)), (np.full(1, value, dtype),) * 3)


@pytest.mark.parametrize(
    ("bounds", "dtype"),
    [
        ((INT64_MIN, INT64_MAX, 2**62), "int64"),
        ((INT64_MAX, INT64_MIN, INT64_MIN), "int64"),
        ((5, 6, 2**70), "int64"),
        ((2**64 - 1, 2**63, -(2**62)), "uint64"),
        ((0, 2**65, 2**63), "float64"),
    ],
)
def test_arange_matches_python_range_at_the_integer_limits(bounds, dtype):
    check_all_schedules(lambda: ops.arange(*bounds, dtype), [], np.array(list(range(*bounds)), dtype))


def test_arange_accepts_symbolic_sizes():
    n = tx.size("n")
    X = tx.placeholder((n,), "int64")
    bounds_functions = [lambda n: (2, n), lambda n: (n, -n, -3), lambda n: (n // 2, 9, 2), lambda n: (0, 20, n + 1)]
    kernel = tx.build((ops.arange(n) * X, *(ops.arange(*get_bounds(n)) for get_bounds in bounds_functions)), [X])
    for element_count in (0, 1, 7, 30):
        x = np.arange(element_count) + 3
        assert_arrays_match(
            kernel(x),
            (np.arange(element_count) * x, *(np.arange(*get_bounds(element_count)) for get_bounds in bounds_functions)),
        )
