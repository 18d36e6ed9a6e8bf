"""Tests of type promotion, against NumPy 2 and Python's integers."""

import itertools
import operator

import numpy as np
import pytest

import texpr as tx
from tests.support import DTYPES, assert_arrays_match, check_all_schedules, is_float

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:test_promotion")

ARITHMETIC_OPERATORS = [operator.add, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow]
COMPARISON_OPERATORS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
WIDE_INTEGER_DTYPES = ["int32", "uint32", "int64", "uint64"]


def get_expected_dtype(result, *operand_dtypes):
    """Return NumPy's dtype, except that bools and integers of up to 16 bits give float32 as their float type."""
    is_narrow = all(not is_float(dtype) and np.dtype(dtype).itemsize <= 2 for dtype in operand_dtypes)
    return np.dtype("float32") if is_narrow and is_float(result.dtype) else result.dtype


def create_large_values(dtype):
    if is_float(dtype):
        return np.array([0.5, 3, 2048, 60000], dtype)
    limits = np.iinfo(dtype)
    return np.array([limits.max, limits.max // 3, min(2**24 + 1, limits.max), limits.min or 1], dtype)


@pytest.mark.parametrize("lhs_dtype", DTYPES)
def test_tensor_operands_promote_as_in_numpy(lhs_dtype):
    for rhs_dtype, apply_operator in itertools.product(DTYPES, ARITHMETIC_OPERATORS):
        expected = get_expected_dtype(
            apply_operator(np.ones(2, lhs_dtype), np.ones(2, rhs_dtype)), lhs_dtype, rhs_dtype
        )
        assert apply_operator(tx.placeholder((2,), lhs_dtype), tx.placeholder((2,), rhs_dtype)).dtype == expected, (
            rhs_dtype,
            apply_operator,
        )


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if isinstance(dtype, str)])
def test_scalar_operands_promote_as_in_numpy(dtype):
    x, tensor = np.ones(2, dtype), tx.placeholder((2,), dtype)
    scalars = [3, 1.5, np.int8(3), np.int32(3), np.uint64(3), np.float16(3), np.float32(3), np.float64(3)]
    for scalar, apply_operator in itertools.product(scalars, ARITHMETIC_OPERATORS):
        dtypes = [dtype, scalar.dtype] if isinstance(scalar, np.generic) else [dtype]
        assert apply_operator(tensor, scalar).dtype == get_expected_dtype(apply_operator(x, scalar), *dtypes), (
            scalar,
            apply_operator,
        )
        assert apply_operator(scalar, tensor).dtype == get_expected_dtype(apply_operator(scalar, x), *dtypes), (
            scalar,
            apply_operator,
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_float_functions_promote_as_in_numpy(dtype):
    expected = get_expected_dtype(np.sqrt(np.ones(2, dtype)), dtype)
    for apply_operator in (tx.sqrt, tx.rsqrt, tx.exp, tx.log, tx.tanh, tx.erf, tx.sigmoid, tx.sin, tx.cos):
        assert apply_operator(tx.placeholder((2,), dtype)).dtype == expected


@pytest.mark.parametrize("dtype", WIDE_INTEGER_DTYPES)
def test_wide_integers_keep_their_precision_with_floats(dtype):
    def apply_operators(xp, x, float16_values, float32_values, int8_values):
        mixed_dtype_results = (
            x * float16_values,
            float32_values + x,
            x - int8_values,
            x / int8_values,
            x == float32_values,
            xp.maximum(x, float32_values),
        )
        return (
            *mixed_dtype_results,
            x / 1000,
            x * 0.5,
            1 / x,
            0.1 - x,
            x // 2.5,
            xp.sqrt(abs(x // 2)),
            xp.where(x > 5, x, 0.1),
        )

    x = create_large_values(dtype)
    arrays = [x, create_large_values("float16"), x.astype("float32"), create_large_values("int8")]
    check_all_schedules(lambda *tensors: apply_operators(tx, *tensors), arrays, apply_operators(np, *arrays))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integers_compare_with_float_literals_as_in_numpy(dtype):
    x = np.array([-1, 0, 1, 3, 2**24 - 1, 2**24, 2**24 + 1, 2**31 - 1], dtype)
    literals = [0.5, 0.1, 1e-60, 3 + 1e-9, 2.0**24, 2.0**24 + 1, 2.0**31, 1e300, np.inf, np.nan]

    def compare_with_literals(values):
        return tuple(
            apply_operator(values, literal) for apply_operator in COMPARISON_OPERATORS[::2] for literal in literals
        )

    check_all_schedules(compare_with_literals, [x], compare_with_literals(x))


def test_float_base_with_wide_integer_exponent_computes_in_float64():
    check_all_schedules(lambda X: (-1.0) ** X, [np.int64([16_777_217, 16_777_218])], np.float64([-1, 1]))
    X = tx.placeholder((2,), "int32")
    np.testing.assert_allclose(tx.build(10.0**X, [X])(np.int32([40, -50])), [1e40, 1e-50], 1e-14)


@pytest.mark.parametrize(
    ("dtype", "apply_operator", "expected_dtype"),
    [
        ("float16", operator.mul, "float16"),
        ("float32", operator.truediv, "float32"),
        ("bool", operator.truediv, "float32"),
        ("int16", operator.truediv, "float32"),
        ("int32", operator.truediv, "float64"),
        ("uint8", operator.add, "int64"),
        ("uint64", operator.mod, "uint64"),
    ],
)
def test_indices_are_weakly_typed(dtype, apply_operator, expected_dtype):
    X = tx.placeholder((3,), dtype)
    for result in tx.compute((3,), lambda i: (apply_operator(X[i], i), apply_operator(i, X[i]))):
        assert result.dtype == expected_dtype


def test_uint64_with_index_is_exact_modulo_2_to_the_64():
    x = np.uint64([2**63 + 5, 2**64 - 1, 12, 12345678901234567890, 7, 2**63, 1])
    implementation_pairs = [(operator.floordiv,) * 2, (operator.mod,) * 2, (tx.minimum, min), (tx.maximum, max)]

    def apply_functions(implementation_index, value, index):
        operand_pairs = [(value, 2 * index - 7), (2 * index - 7, value), (value, index + 1)]
        return tuple(
            implementations[implementation_index](*operands)
            for implementations in implementation_pairs
            for operands in operand_pairs
        )

    columns = zip(*(apply_functions(1, value, index) for index, value in enumerate(x.tolist())))
    expected = tuple(np.uint64([value % 2**64 for value in column]) for column in columns)
    check_all_schedules(lambda X: tx.compute(X.shape, lambda i: apply_functions(0, X[i], i)), [x], expected)


def test_uint64_modulo_size_is_exact():
    x, X = np.uint64([2**63 + 5, 2**64 - 1, 12345678901234567890]), tx.placeholder((tx.size("n"),), "uint64")
    assert_arrays_match(tx.build(X % X.shape[0], [X])(x), x % 3)


def test_bitwise_operator_rejects_uint64_with_signed_dtype():
    with pytest.raises(tx.DefinitionError, match="no common integer type"):
        tx.placeholder((2,), "uint64") & tx.placeholder((2,), "int8")
