"""Tests of symbolic sizes: one kernel accepts every value of a size."""

import numpy as np
import pytest
import sympy

import texpr as tx
from tests.guard_pages import copy_with_guard_pages
from tests.support import (
    assert_arrays_match,
    check_all_schedules,
    create_float32_array,
    create_placeholders,
    generate_array,
)
from texpr import ops

n, m = tx.size("n"), tx.size("m")
OPERATORS = {
    "max_pool": lambda X: ops.max_pool(X, (3, 3), 2, 1, return_indices=True),
    "same_avg_pool": lambda X: ops.avg_pool(X, (2, 4), 3, auto_pad="SAME_UPPER"),
    "ceil_pool": lambda X: ops.max_pool(X, (11,), 1, 5, ceil_mode=True),
    "softmax": ops.softmax,
    "sort": ops.sort,
    "argmax_by_sort": lambda X: ops.argsort(X, descending=True)[..., 0],
    "sorted_prefix": lambda X: ops.sort(X, 0)[:3],
    "variance": lambda X: ops.var(X, 0),
    "gram_matrix": lambda X: X @ X.T,
    "reversed_flatten": lambda X: ops.reshape(X, -1)[::-2],
    "broadcast": lambda X: ops.broadcast_to(X[:, None], (2, X.shape[0], 3, X.shape[1])),
    "einsum": lambda X: ops.einsum("ijk,ijk->i", X[:, None], X[:, None]),
    "concatenate": lambda X: ops.concatenate([X, ops.cumsum(X, 1)], 1),
}


@pytest.mark.parametrize("operator_name", OPERATORS)
def test_symbolic_kernel_matches_fixed_shape_definition(operator_name):
    X = tx.placeholder((n, m))
    kernel = tx.build(OPERATORS[operator_name](X), [X])
    for shape in [(1, 1), (2, 70), (65, 3), (40, 333), (2, 70)]:
        x = generate_array(np.random.default_rng(0), shape, "float32")
        (fixed_shape_input,) = create_placeholders(x)
        assert_arrays_match(
            kernel(copy_with_guard_pages(x)),
            tx.evaluate(OPERATORS[operator_name](fixed_shape_input), {fixed_shape_input: x}),
            1e-4,
        )


def test_symbolic_max_pool_is_vectorized_and_parallelized():
    X = tx.placeholder((n, m))
    loop_nest = tx.lower(tx.auto_schedule(ops.max_pool(X, (3, 3), 2, 1)))
    assert "parallel(" in loop_nest and "vectorized(" in loop_nest


def test_symbolic_softmax_is_fused():
    *intermediate_reports, _ = tx.auto_schedule(ops.softmax(tx.placeholder((n, m)))).explain().values()
    assert all(report.placement != "at root" for report in intermediate_reports)


def test_shapes_are_size_expressions():
    X = tx.placeholder((n, 4))
    Y = tx.compute(((n + 1) // 2,), lambda i: X[n - 1 - 2 * i, 0] / n)
    assert isinstance(n, tx.Size) and Y.shape == ((n + 1) // 2,)
    kernel = tx.build(Y, [X])
    for row_count in (0, 1, 4, 5):
        x = np.arange(4 * row_count, dtype="float32").reshape(row_count, 4)
        assert_arrays_match(kernel(x), x[::-2, 0] / create_float32_array(row_count))


def test_size_not_inferable_from_shapes_is_keyword_argument():
    X = tx.placeholder((2 * n + 1,), name="X")
    values, _ = ops.topk(X, m)
    kernel, x = tx.build(values, [X]), create_float32_array([3, 9, 1, 7, 5])
    assert_arrays_match(
        (kernel(x, m=2), tx.evaluate(values, {X: x}, m=3)),
        (create_float32_array([9, 7]), create_float32_array([9, 7, 5])),
    )
    for input_array, sizes, error_pattern in [
        (x, {}, "pass it as m="),
        (x, {"m": 6}, "m=6.*cannot take"),
        (x[:4], {"m": 1}, "axis 0"),
        (x, {"m": -1}, "integer"),
    ]:
        with pytest.raises(tx.ArgumentError, match=error_pattern):
            kernel(input_array, **sizes)


def test_size_preconditions_are_checked_at_call_time():
    A, B = tx.placeholder((n,), name="A"), tx.placeholder((m,), name="B")
    kernel = tx.build(tx.compute((n - 1,), lambda i: A[i + 1] + B[2 * i], name="Y"), [A, B])
    assert_arrays_match(
        kernel(create_float32_array([0, 1, 2]), create_float32_array([5, 6, 7])), create_float32_array([6, 9])
    )
    with pytest.raises(tx.ArgumentError, match=r"m=2, n=3: Y reads B\["):
        kernel(create_float32_array([0, 1, 2]), create_float32_array([5, 6]))
    with pytest.raises(tx.ArgumentError, match="negative extent"):
        kernel(create_float32_array([]), create_float32_array([5]))


def test_read_out_of_bounds_for_all_sizes_is_rejected_at_definition():
    A = tx.placeholder((n,), name="A")
    with pytest.raises(tx.DefinitionError, match=r"i=0, n=1 that is A\[1\]"):
        tx.compute((n,), lambda i: A[i + 1])


def test_from_sympy_matches_sympy_and_rejects_unsupported_formulas():
    x, y = sympy.symbols("x y")
    formula = sympy.Piecewise(
        (sympy.diff(sympy.exp(-(x**2)) * sympy.sin(y), x), x > y), (sympy.sqrt(abs(y)) / 3 + sympy.pi / x, True)
    )
    a, b = np.random.default_rng(0).standard_normal((2, 40))
    expected = np.array([float(formula.subs({x: u, y: v})) for u, v in zip(a, b)])
    check_all_schedules(
        lambda A, B: tx.compute((40,), lambda i: tx.from_sympy(formula, {x: A[i], y: B[i]})), [a, b], expected, 1e-13
    )
    check_all_schedules(
        lambda A, B: tx.from_sympy(formula, {"x": A, "y": B}),
        [create_float32_array(a), create_float32_array(b)],
        create_float32_array(expected),
        1e-5,
    )
    for invalid_formula, error_pattern in (
        (sympy.gamma(x), "unsupported function gamma"),
        (x + y, "y has no binding"),
        (x * sympy.I, "not a real"),
    ):
        with pytest.raises(tx.DefinitionError, match=error_pattern):
            tx.from_sympy(invalid_formula, {x: 1.0})


def test_size_equality_is_usable_as_predicate():
    S, x = tx.placeholder((n,)), np.arange(7, dtype="float32")
    Y = tx.compute((n,), lambda i: tx.where(sympy.Eq(n % 2, 1), S[i], 0) * (i + 1 != n) * ~(n == i))
    assert_arrays_match(tx.build(Y, [S])(x), create_float32_array([0, 1, 2, 3, 4, 5, 0]))
    with pytest.raises(tx.DefinitionError, match=r"tx\.maximum"):
        tx.compute((n,), lambda i: sympy.Max(n, i))


def test_sympy_relations_combine_with_predicates():
    Y = tx.compute((n,), lambda i: ((i > 1) | sympy.Eq(n, 3), sympy.Ne(n, 3) & (i > 1)))
    kernel = tx.build(Y, [])
    for element_count in (3, 4):
        i = np.arange(element_count)
        assert_arrays_match(kernel(n=element_count), ((i > 1) | (element_count == 3), (element_count != 3) & (i > 1)))


def test_symbolic_slice_bound_must_keep_its_sign():
    S, x = tx.placeholder((n,), name="S"), np.arange(7, dtype="float32")
    kernel = tx.build([S[-(n // 2) :], S[:-m], S[: n - 3]], [S])
    assert_arrays_match(kernel(x, m=2), (x[-3:], x[:-2], x[:4]))
    for input_array, m_value in ((x, 0), (x[:2], 1)):
        with pytest.raises(tx.ArgumentError, match="slice bound"):
            kernel(input_array, m=m_value)


@pytest.mark.parametrize("shift", [-41, -20, -1, 1, 19, 40, 85])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_periodic_boundary_matches_roll(shift, is_symbolic):
    x = np.arange(17 * 40, dtype="float32").reshape(17, 40)
    height, width = (tx.size("height"), n) if is_symbolic else x.shape
    X = tx.placeholder((height, width))
    Y = tx.compute(X.shape, lambda i, j: X[(i - 1) % height, (j + shift) % width] + X[i, (j - 2) % width])
    assert_arrays_match(tx.build(Y, [X])(x), np.roll(x, (1, -shift), (0, 1)) + np.roll(x, 2, 1))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(
    "define_tensor",
    [
        lambda x: x + x[::-1],
        lambda x: x.max(0),
        lambda x: x.sum((1, 2)),
        lambda x: x.sum((0, 2)),
        lambda x: x.reshape(-1) * 2,
        lambda x: x.reshape(x.shape[0], -1).max(1),
    ],
)
def test_vectorization_across_symbolic_rows_emits_no_gather_or_bounds_check(define_tensor, dtype):
    X = tx.placeholder((tx.size("planes"), tx.size("rows"), n), dtype)
    kernel = tx.build(define_tensor(X), [X])
    assert "masked.gather" not in kernel.listing() and "BoundsError" not in tx.lower(define_tensor(X))
    for shape in [(1, 1, 1), (5, 40, 3), (2, 3, 20_000)]:
        x = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
        np.testing.assert_array_equal(kernel(x), define_tensor(x))


def test_prefetch_preserves_tightened_loop_bound():
    X = tx.placeholder((n,), name="X")
    s = tx.Schedule(ops.sum(X, name="sum_output"))
    vector_index_axis, lane_axis = s["sum_output"].split(s["sum_output"].split("k", 4096)[1], 16)
    s["sum_output"].vectorize(lane_axis)
    s["sum_output"].prefetch(X, vector_index_axis, 2)
    assert "k.inner.outer in range(min(256," in tx.lower(s)
