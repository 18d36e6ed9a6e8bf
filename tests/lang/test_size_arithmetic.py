"""Tests of `tx.Size`, against Python's integers."""

import copy
import itertools
import math
import operator
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import sympy

import texpr as tx
from tests.support import assert_arrays_match, create_float32_array, select_random_cases
from texpr import ops

n, m = tx.size("n"), tx.size("m")
OPERATORS = [operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod]


def define_scalar(value):
    """Return a 0-d tensor of `value`, and a placeholder whose shape binds both sizes."""
    return tx.compute((), lambda: value), tx.placeholder((n, m), "bool")


def evaluate_at_sizes(value, n_value, m_value):
    result, size_placeholder = define_scalar(value)
    return tx.evaluate(result, {size_placeholder: np.broadcast_to(False, (n_value, m_value))})


def create_random_function(rng, tree_depth):
    if not tree_depth:
        constant = rng.choice([-5, -2, -1, 1, 2, 3, 4, 6])
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: constant])
    binary_operator = rng.choice(OPERATORS)
    compute_lhs, compute_rhs = (create_random_function(rng, rng.randrange(tree_depth)) for _ in range(2))
    return lambda n, m: binary_operator(compute_lhs(n, m), compute_rhs(n, m))


@pytest.mark.parametrize("seed", select_random_cases(range(12)))
def test_random_expressions_match_python_integers(seed):
    rng = random.Random(seed)
    for _ in range(40):
        compute_size, expected = create_random_function(rng, 5), {}
        for point in [(0, 1), (1, 0), (2, 3), (3, 3), (7, 2), (12, 29)]:
            try:
                expected[point] = compute_size(*point)
            except ZeroDivisionError:
                continue
        if not expected:
            continue
        size = compute_size(n, m)
        formula = sympy.sympify(size)
        for point, value in expected.items():
            assert evaluate_at_sizes(size, *point) == evaluate_at_sizes(formula, *point) == value, (size, point)
            assert formula.subs(zip((n, m), point)) == value, (size, point)
        for comparison_operator in (operator.lt, operator.le, operator.eq):
            try:
                decided_result = bool(comparison_operator(size, n))
            except tx.DefinitionError:
                continue
            assert all(comparison_operator(value, point[0]) == decided_result for point, value in expected.items()), (
                size
            )


@pytest.mark.parametrize(
    "compute_size",
    [
        lambda n, m: (n << 2) - (n >> 1) + (1 << m) + (100 >> m) + (n & 5) + (n | m) + (n ^ 3) + ~m,
        lambda n, m: abs(n - m) + round(n) + math.ceil(m) + sum(divmod(-n, m) + divmod(7, m)) + (+n) + pow(n, 2, 5),
        lambda n, m: n**0 + n**3 + 2**n + (-3) ** m + (-1) ** n + 0**n + n**m,
        lambda n, m: n * np.int8(3) + np.uint8(3) * m + np.int32(7) // m + np.prod((n, m)),
        lambda n, m: n * 2**40 // 2**40 + (n * m * 768) // (m * 12),
        lambda n, m: n / m + m**-2 + 2**-n + m**0.5 + n // 2.5 + n % 1.5,
    ],
)
def test_every_operator_matches_python(compute_size):
    result, size_placeholder = define_scalar(compute_size(n, m))
    kernel = tx.build(result, [size_placeholder])
    for point in [(0, 1), (3, 2), (4, 9), (17, 5)]:
        expected = compute_size(*point)
        dtype = "int64" if result.dtype.kind == "i" else "float32"
        assert_arrays_match(kernel(np.zeros(point, bool)), np.array(expected, dtype), 1e-6)


def test_nested_remainder_is_valid_extent():
    kernel = tx.build(tx.compute(((3 * (n % 4)) % 5,), lambda i: i), [])
    assert [len(kernel(n=value)) for value in range(8)] == [3 * (value % 4) % 5 for value in range(8)]


def test_integer_size_arithmetic_keeps_int64():
    x, X = np.arange(14).reshape(7, 2) + 2**60, tx.placeholder((n, m), "int64")
    assert_arrays_match(tx.build([X + n // m, X % (n - m), X * n**2], [X])(x), (x + 3, x % 5, x * 49))


def test_out_of_range_arithmetic_is_rejected():
    for create_size in (
        lambda: n // 0,
        lambda: n % 0,
        lambda: n * 2**40 * 2**40,
        lambda: n + sys.maxsize,
        lambda: n**64,
        lambda: int(n),
    ):
        with pytest.raises(tx.DefinitionError):
            create_size()
    for value, point in [
        (2**n, (64, 1)),
        (3**n, (50, 1)),
        (2 ** (n - 3), (1, 1)),
        (n**m, (10, 19)),
        (n * 2**40, (2**24, 1)),
    ]:
        with pytest.raises(tx.ArgumentError):
            evaluate_at_sizes(value, *point)


def test_overflowing_size_product_is_rejected():
    with pytest.raises(tx.ArgumentError, match="2\\*\\*56"):
        evaluate_at_sizes(n * n, 2**32, 1)


def test_bool_of_size_independent_condition_is_decided():
    X = tx.placeholder((n, m))
    assert X.shape == ops.softmax(X).shape == (n, m) and X.reshape(-1, m).shape == (n, m) and X.size == m * n
    assert X[1:].shape == X[:-1].shape and X[::2].shape[0] == (n + 1) // 2 and X.shape != (n + 1, m)
    assert n == n and n >= 0 and n + 1 and 2 * n == n + n and (n + 1) // 2 <= n + 1 and n % 2 < 2 and n != -1
    assert n * (m + 1) == n * m + n and (n + 1) ** 2 > 2 * n and n * n >= n and n // (m + 1) <= n and 2 * n != 7
    assert n // 2 + (n + 1) // 2 == n and n * 50176 >= 0 and (n > 3) | (n < 5) and tx.minimum(n, 3) <= 3
    assert n / 2 <= n and n < math.inf and n > -0.5 and n != 2.5 and n < sys.maxsize and n not in (None, -1)
    assert max(n, n + 1) == n + 1 and not n < 0 and 2 * n != 2 * m + 1 and n != "n" and not (n > 3) & (n < 2)


def test_bool_of_size_dependent_condition_raises():
    for condition in (n == 7, n != 7, n == m, n, n > 0, n % 2 == 1, n * m >= n, n / 2 > 3, n < 2**30, n * 50176 > 0):
        with pytest.raises(tx.DefinitionError, match="depends on sizes"):
            bool(condition)
    X = tx.placeholder((n,))
    with pytest.raises(tx.DefinitionError, match="n == 7 depends on sizes"):
        tx.compute((n,), lambda i: X[i] if n == 7 else -X[i])


def test_size_comparisons_are_evaluated_at_call_time():
    def select_values(xp, x, n):
        is_selected = (n == 7) | (n % 2 != 1) & True
        return xp.where(is_selected, x, -x), x * (n == 7), (n != 7) & (x > 1), xp.where(False, x, n)

    X = tx.placeholder((n,))
    kernel = tx.build(select_values(tx, X, n), [X])
    for element_count in (4, 5, 7):
        x = np.arange(element_count, dtype="float32")
        assert_arrays_match(kernel(x), select_values(np, x, element_count))
    with pytest.raises(tx.ArgumentError, match="not seven"):
        tx.evaluate(tx.compute((n,), lambda i: i, requires=[(n != 7, "not seven"), (True, "")]), {}, n=7)


def test_sizes_hash_pickle_and_copy():
    names_by_size = {n: "n", m: "m", n * m + 1: "product", 7: "seven"}
    assert (names_by_size[tx.size("n")], names_by_size[1 + m * n]) == ("n", "product") and n + 1 not in names_by_size
    for size in (n, (n + 1) // 2, 3 * n * m, 2**n):
        assert pickle.loads(pickle.dumps(size)) == size == copy.deepcopy(size)


def test_sympy_accepts_sizes_and_its_formulas_are_extents():
    x = sympy.Symbol("x")
    extents = [sympy.Min(n, 3), sympy.ceiling(n / 4), sympy.floor(n * sympy.Rational(2, 3)), sympy.Max(n - m, 1) + n]
    assert tx.evaluate(tx.compute(extents, lambda *indices: 0), {}, n=5, m=9).shape == (3, 2, 3, 6)
    formula = sympy.Piecewise(
        (n * x / sympy.sqrt(n), (n > 3) & (x > 0)), (x + n / 2, sympy.And(n < 9, m > 0)), (0, True)
    )
    for value, expected in ((3.0, 6), (-3.0, -1)):
        assert evaluate_at_sizes(tx.from_sympy(formula, {x: value}), 4, 1) == expected
    assert evaluate_at_sizes(tx.from_sympy(sympy.sqrt(n) + m, {n: 16}), 1, 2) == 6
    assert n == sympy.sympify(n) and sympy.diff(n**2, sympy.sympify(n)) == 2 * n


def test_repr_matches_sympy_format_of_definition_keys():
    for compute_size in (
        lambda n, m: 3 * n * m,
        lambda n, m: (n + 1) // 2,
        lambda n, m: 1 - n,
        lambda n, m: n**2 - m + 2,
    ):
        assert repr(compute_size(n, m)) == str(compute_size(*map(sympy.sympify, (n, m))))


def test_sizes_import_neither_sympy_nor_masked_arrays():
    script = """
import sys, numpy as np, texpr as tx
X = tx.placeholder((tx.size("n"), tx.size("m")))
Y = tx.ops.max_pool(tx.ops.softmax(X - X[:1]), (2,), 2) * [2.0]
tx.build(Y.reshape(Y.size).mean(), [X])(np.ones((3, 4), "float32"))
print([name for name in ("sympy", "numpy.ma") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).strip() == "[]"


@pytest.mark.parametrize(
    "apply_operator",
    [
        lambda xp, x: x - x[:1],
        lambda xp, x: x[-1:] * x[:, 1:2] + x,
        lambda xp, x: x[:1] + x[1:2] + x[:1, :1],
        lambda xp, x: x[:, :1] + np.arange(3, dtype="float32"),
        lambda xp, x: x[:1, None, :] @ x[:, :, None],
        lambda xp, x: xp.broadcast_to(x[-1:], x.shape),
        lambda xp, x: xp.einsum("ij,ij,ij->i", x[:1], x, x[:, :1]),
        lambda xp, x: xp.take_along_axis(x, xp.argsort(x[:1]), 1),
    ],
)
def test_extents_of_at_most_one_broadcast(apply_operator):
    X = tx.placeholder((n, m))
    kernel = tx.build(apply_operator(ops, X), [X])
    for shape in [(7, 4), (1, 2), (2, 40), (0, 3)]:
        x = np.arange(math.prod(shape), dtype="float32").reshape(shape)
        assert_arrays_match(kernel(x), apply_operator(np, x))


def test_empty_slice_does_not_broadcast_to_larger_extent():
    X, Y = tx.placeholder((n,)), tx.placeholder((m,))
    with pytest.raises(tx.ArgumentError, match="cannot broadcast"):
        tx.build(X + Y[:1], [X, Y])(create_float32_array([1, 2]), create_float32_array([]))


def test_slices_with_extreme_bounds_and_steps_match_numpy():
    slice_bounds = [None, 2, 2**63 - 1, -(2**63), 10**30, np.int64(2**63 - 1), np.uint64(2**64 - 1), np.int8(-2)]
    slice_steps = [2**63 - 1, -(2**63 - 1), -(10**30), np.int64(-(2**63)), np.array(-1), 2**48]
    keys = [
        slice(*slice_arguments) for slice_arguments in itertools.product(slice_bounds, slice_bounds[:4], slice_steps)
    ]
    for extent in (5, n):
        X = tx.placeholder((extent,), "int64")
        slices, x = [X[key] for key in keys], np.arange(5)
        assert_arrays_match(tx.evaluate(slices, {X: x}), tuple(x[key] for key in keys))
        assert_arrays_match(tx.build(slices[:6], [X])(x), tuple(x[key] for key in keys[:6]))


def test_deep_copy_of_a_tensor_keeps_its_sizes():
    X = tx.placeholder((tx.size("n"), 2), "int64")
    copied_tensor = copy.deepcopy(X + 1)
    assert copied_tensor.shape == X.shape
    assert tx.evaluate(copied_tensor + X, {X: np.array([[1, 2]])}).tolist() == [[3, 5]]
