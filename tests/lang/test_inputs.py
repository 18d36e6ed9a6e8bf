"""Tests of the conversion and validation of indices, literals, SymPy formulas, reducers and masked arrays."""

import numpy as np
import pytest
import sympy

import texpr as tx
from tests.support import assert_arrays_match, check_all_schedules, create_float32_array

s, t = sympy.symbols("s t")


@pytest.mark.parametrize(
    "key", [[], [[]], (slice(None), []), ([], []), np.int8(-1), np.uint64(1), np.array(-2), (np.array(-1), slice(1))]
)
def test_empty_lists_and_numpy_integers_index_as_in_numpy(key):
    x = np.arange(6.0).reshape(3, 2)
    check_all_schedules(lambda X: X[key], [x], x[key])


def test_negative_scalar_tensor_index_is_relative_to_end():
    x = np.arange(6.0).reshape(3, 2)
    check_all_schedules(lambda X, K: (X[K], X[K, K] * X), [x, np.array(-1, "int8")], (x[-1], x[-1, -1] * x))


@pytest.mark.parametrize("index", [2**63, -(2**63), 2**64 - 1, 10**30, np.uint64(2**64 - 1)])
def test_index_beyond_element_limit_is_out_of_bounds(index):
    for shape in [(5,), (tx.size("n"), 2)]:
        with pytest.raises(tx.DefinitionError, match=f"{index} is out of bounds"):
            tx.placeholder(shape)[index]


def test_float_list_is_not_rounded_with_float64_operand():
    def apply_list_operands(x, integers):
        return x - [0.1, 0.2], [0.1, 0.2] * integers, [[0.1, 0.0]] @ x

    arrays = [np.ones(2), np.int32([1, 3])]
    check_all_schedules(apply_list_operands, arrays, apply_list_operands(*arrays))
    assert (tx.placeholder((2,)) * [0.1, 0.2]).dtype == np.float32


def test_constant_rejects_float32_overflow():
    with pytest.raises(tx.DefinitionError, match="does not fit in float32"):
        tx.constant([1.0, np.inf, 1e300])


def test_float_arithmetic_on_large_indices_and_sizes_preserves_precision():
    def compute_values(xp, i, n):
        comparisons = ((n + i) / 2 > n / 2, n + i == 2.0**30 + 2)
        integers = (((n + i) * 0.5).astype("int64"), (i * 1_000_000_001.0).astype("int64"))
        floats = ((n + i) * 1.0 - n, (n + i) % 2.5, xp.sin(n + i), (-1.0) ** (n + i))
        return *comparisons, *integers, *(value.astype("float32") for value in floats)

    kernel = tx.build(tx.compute((20,), lambda i: compute_values(tx, i, tx.size("n"))), [])
    assert_arrays_match(kernel(n=2**30 + 1), compute_values(np, np.arange(20), 2**30 + 1), 1e-6)


def test_float_arithmetic_on_small_indices_stays_float32():
    n = tx.size("n")
    X = tx.placeholder((n, 64))
    Y = tx.compute(X.shape, lambda i, j: tx.where(j * 0.5 < 7, X[i, j] * (i / (n - 1.0)), tx.sin(j * 0.1)))
    assert "float64" not in tx.lower(Y)


@pytest.mark.parametrize(
    ("formula", "values"),
    [
        (s / (1 + sympy.exp(-s)), [100, -100, 0.5]),
        (s * (1 + 1 / s), [1e30, 3]),
        ((1 + 1 / s**2) / (2 + 1 / s**2), [1e30, 2]),
        (3 * s / 4, [3e38]),
        (s / (s + 1) / (s + 2), [1e30]),
        (s * sympy.exp(-s) / 2, [200, 1]),
        (sympy.floor(2 * s / 49), [49, 98, 147]),
        (sympy.Mul(s, sympy.Pow(s, -1), evaluate=False), [1e-40, 5]),
    ],
)
def test_from_sympy_does_not_reassociate(formula, values):
    X = tx.placeholder((len(values),))
    expected = [float(formula.subs(s, sympy.Float(float(value), 50))) for value in create_float32_array(values)]
    np.testing.assert_allclose(
        tx.build(tx.from_sympy(formula, {s: X}), [X])(create_float32_array(values)), expected, 1e-6, 1e-37
    )


def test_from_sympy_divides_integers_without_wrapping():
    x = np.int8([100, -50])
    expected = create_float32_array(3 * create_float32_array(x) / 4 + 1 / create_float32_array(x) ** 2)
    check_all_schedules(lambda X: tx.from_sympy(3 * s / 4 + t**-2, {s: X, t: X}), [x], expected, 1e-6)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize(
    ("combine", "identity", "error_pattern"),
    [
        (lambda a, b: a - b, 0, "associative"),
        (lambda a, b: a + b * b, 0, "associative"),
        (lambda a, b: (a + b) / 2, 0, "associative"),
        (lambda a, b: a + b, 10, "identity"),
        (lambda a, b: tx.where(b != 0, b, a), 0, "commutative"),
    ],
)
def test_reducer_rejects_violated_algebraic_property(combine, identity, error_pattern, dtype):
    X, k = tx.placeholder((9,), dtype), tx.reduce_axis(9)
    with pytest.raises(tx.DefinitionError, match=error_pattern):
        tx.reducer(combine, identity, associative=True, commutative=True)(X[k], k)


def test_reducer_accepts_properties_that_hold_on_its_domain():
    def sum_last_segment(a, b):
        return tx.maximum(a[0], b[0]), b[1] + a[1] * (1 - b[0])

    def define_outputs(X, flags):
        k = tx.reduce_axis(4)
        max_value = tx.reducer(tx.maximum, 0.5, associative=True, commutative=True)(X[k], k)
        return max_value, tx.reducer(sum_last_segment, (0.0, 0.0), associative=True)((flags[k], X[k]), k)[1]

    check_all_schedules(
        define_outputs,
        [create_float32_array([1, 8, 2, 4]), create_float32_array([1, 0, 1, 0])],
        (create_float32_array(8), create_float32_array(6)),
    )


@pytest.mark.parametrize(
    "define_tensor",
    [
        lambda X, masked_array: tx.constant(masked_array),
        lambda X, masked_array: tx.constant([[masked_array], (masked_array,)]),
        lambda X, masked_array: tx.constant([1.0, np.ma.masked]),
        lambda X, masked_array: X + masked_array,
        lambda X, masked_array: X * [masked_array],
        lambda X, masked_array: X - np.ma.masked,
        lambda X, masked_array: X @ masked_array,
        lambda X, masked_array: tx.where(masked_array, X, 0),
        lambda X, masked_array: tx.maximum(X[0], np.ma.array(1.0, mask=True)),
        lambda X, masked_array: X[masked_array],
        lambda X, masked_array: X[np.ma.array(1, mask=True)],
        lambda X, masked_array: X[: np.ma.array(1, mask=True)],
        lambda X, masked_array: tx.ops.concatenate([X, masked_array]),
        lambda X, masked_array: tx.placeholder(masked_array),
    ],
)
def test_masked_array_is_rejected(define_tensor):
    with pytest.raises(tx.DefinitionError, match="masked array"):
        define_tensor(tx.placeholder((2,)), np.ma.array([0, 1], mask=[False, True]))


def test_masked_array_as_left_operand_is_rejected():
    with pytest.raises(tx.DefinitionError):
        np.ma.array([0, 1], mask=[False, True]) + tx.placeholder((2,))
