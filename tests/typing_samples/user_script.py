"""A user's script for mypy to check. It is never run.

Each `type: ignore` marks a type error that mypy must report, since strict mode rejects an unused one.
"""

from typing import assert_type

import numpy as np
import optuna

import texpr as tx
from texpr import Expr, Size, Tensor

n = tx.size("n")
X = tx.placeholder((n, 8), np.float32, name="X")
k = tx.reduce_axis(X.shape[1], "k")
x = np.ones((4, 8), X.dtype)


def check_sizes() -> None:
    assert_type((n + 1) // 2, Size)
    assert_type(2 * n, Size)
    assert_type(n * 0.5, Expr)
    assert_type(n % 2 == 1, Expr)
    assert_type(X.shape[0], int | Size)
    assert_type(X / n, Tensor)
    assert_type(n * X, Tensor)


def check_expressions(i: Expr) -> None:
    assert_type(X[i, k] * 2 + i, Expr)
    assert_type(X[0, k].astype("float64"), Expr)
    assert_type(-(X[i, 0] ** 2), Expr)
    assert_type(tx.where((i > 0) & (i != n), tx.exp(X[i, k]), 0), Expr)
    assert_type(tx.sum(X[i, k], axis=[k], where=k < i), Expr)
    assert_type(tx.ops.relu(X[i, k]), Expr)
    assert_type(tx.reducer(lambda a, b: a + b, 0)(X[i, k], k), Expr)
    assert_type(tx.reducer(lambda a, b: (a[0] + b, a[1] + 1), (0, 0))(X[i, k], k), tuple[Expr, ...])


def check_tensors(i: Expr) -> None:
    assert_type(X[:, None], Tensor)
    assert_type(X[..., 0], Tensor)
    assert_type(X[[0, 1]], Tensor)
    print(X[0].sum(), X[0, 0] + i)
    assert_type(1 - X @ x.T, Tensor)
    assert_type(i + X, Tensor)
    assert_type(np.float32(2) * X, Tensor)
    assert_type(tx.where(X > 0, 1, 0), Tensor)
    assert_type(tx.clip(X, 0, None), Tensor)
    assert_type(X.sum(0, keepdims=True).reshape(-1, 2).T, Tensor)
    assert_type(tx.ops.topk(X, 3)[1], Tensor)
    assert_type(tx.ops.max_pool(X, X.shape[1:]), Tensor)
    assert_type(tx.ops.max_pool(X, (2,), return_indices=True), tuple[Tensor, Tensor])
    accumulator = X
    accumulator += 1
    assert_type(accumulator, Tensor)


def check_definitions() -> None:
    assert_type(tx.compute(X.shape, lambda i, j: X[i, j] + 1), Tensor)
    assert_type(tx.compute(n, lambda i: tx.sqrt(tx.sum(X[i, k], k)), requires=[(n > 0, "n must be positive")]), Tensor)
    assert_type(tx.compute((n,), lambda i: (X[i, 0], X[i, 1])), tuple[Tensor, ...])
    assert_type(tx.recurrence((n,), lambda y, t: tx.where(t > 0, y[t - 1], 0)), Tensor)
    assert_type(tx.recurrence((n,), lambda y, t: (t, t), ("int64", "int64")), tuple[Tensor, ...])


def create_schedule(trial: optuna.Trial) -> tx.Schedule:
    schedule = tx.Schedule(output := X + 1)
    outer_axis, inner_axis = schedule[output].split("i1", trial.suggest_int("factor", 1, 8))
    assert_type(inner_axis, tx.Axis)
    assert_type(schedule[output].cache_read(X, axes=[outer_axis, inner_axis]), tx.Stage)
    return schedule


@tx.jit
def normalize_rows(rows: Tensor) -> Tensor:
    return rows / rows.sum(1, keepdims=True)


def check_kernels(target_name: str) -> None:
    assert_type(kernel := tx.build(X + 1, [X]), tx.HostKernel)
    assert_type(tx.build(tx.auto_schedule(X + 1), [X], "davinci"), tx.EmulatedKernel)
    assert_type(tx.build([X + 1, X - 1], [X], target=tx.PIM()), tx.EmulatedKernel)
    assert_type(tx.build(X + 1, [X], target_name), tx.Kernel)
    assert_type(normalize_rows.kernel(x), tx.HostKernel)
    assert_type(tx.jit(target="pim")(lambda rows: rows + 1).kernel(x).profile(x).cycles, int)
    assert_type(tx.tune(create_schedule, [X]).kernel, tx.HostKernel)
    assert_type(tx.lower(X + 1), str)
    assert_type(tx.emulate("", [x]).cycles, int)
    assert_type(tx.onnx.compile("model.onnx").define(x)[0], list[Tensor])
    values, indices = kernel(x, n=4)
    print(kernel(x).shape, normalize_rows(x).shape, values, indices, tx.evaluate(X + 1, {X: x}).shape)


def check_type_errors(i: Expr) -> None:
    X.summ()  # type: ignore[attr-defined]
    X.sum(0, True)  # type: ignore[call-arg]
    X.cumsum(keepdims=True)  # type: ignore[call-arg]
    print(X + "1")  # type: ignore[arg-type]
    print(X[i, k].shape)  # type: ignore[attr-defined]
    print(X[0.5])  # type: ignore[call-overload]
    tx.placeholder((4.0, 4))  # type: ignore[arg-type]
    tx.placeholder((4,), 32)  # type: ignore[arg-type]
    tx.compute((4,), lambda i: None)  # type: ignore[type-var]
    tx.sum(X[i, k], axis=0)  # type: ignore[arg-type]
    tx.ops.softmax(X, axis="rows")  # type: ignore[arg-type]
    print(tx.ops.topk(X, 3).shape)  # type: ignore[attr-defined]
    tx.build(X + 1, [X], "pim").assembly()  # type: ignore[attr-defined]
    print(tx.build(X + 1, [X])(x).shap)  # type: ignore[union-attr]
    tx.Schedule(X + 1)["add"].split("i0", "8")  # type: ignore[arg-type]
    tx.onnx.compiled("model.onnx")  # type: ignore[attr-defined]
