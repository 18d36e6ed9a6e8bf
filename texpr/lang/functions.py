"""Math functions of expressions. On tensors they apply elementwise, and broadcast as in NumPy.

The scalar overload of each function comes first, because mypy selects the first one for a lambda's parameters.
"""

from functools import partial
from typing import overload

from texpr.ir.expr import create_node
from texpr.lang.scalar import Expr, ScalarLike, apply_binary_op, apply_unary_op, select_expr
from texpr.lang.tensor import ExprLike, Tensor, TensorLike, apply_elementwise


def _map_unary_op(op: str, x: ExprLike) -> Tensor | Expr:
    return apply_elementwise(op, partial(apply_unary_op, op), x)


def _map_binary_op(name: str, op: str, a: TensorLike, b: TensorLike) -> Tensor | Expr:
    return apply_elementwise(name, partial(apply_binary_op, op), a, b)


@overload
def where(cond: ScalarLike, a: ScalarLike, b: ScalarLike) -> Expr: ...
@overload
def where(cond: Tensor, a: TensorLike, b: TensorLike) -> Tensor: ...
@overload
def where(cond: TensorLike, a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def where(cond: TensorLike, a: TensorLike, b: Tensor) -> Tensor: ...
def where(cond: TensorLike, a: TensorLike, b: TensorLike) -> Tensor | Expr:
    """Return `a` where `cond` holds, else `b`. Only the selected operand is evaluated, so `cond` can guard an index."""
    return apply_elementwise("where", select_expr, cond, a, b)


@overload
def maximum(a: ScalarLike, b: ScalarLike) -> Expr: ...
@overload
def maximum(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def maximum(a: TensorLike, b: Tensor) -> Tensor: ...
def maximum(a: TensorLike, b: TensorLike) -> Tensor | Expr:
    """Return the maximum of `a` and `b`, or NaN if either is NaN."""
    return _map_binary_op("maximum", "max", a, b)


@overload
def minimum(a: ScalarLike, b: ScalarLike) -> Expr: ...
@overload
def minimum(a: Tensor, b: TensorLike) -> Tensor: ...
@overload
def minimum(a: TensorLike, b: Tensor) -> Tensor: ...
def minimum(a: TensorLike, b: TensorLike) -> Tensor | Expr:
    """Return the minimum of `a` and `b`, or NaN if either is NaN."""
    return _map_binary_op("minimum", "min", a, b)


def _create_multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    total = apply_binary_op("add", apply_binary_op("mul", a, b), c)
    node = total.node
    if total.weak_kind or not node.dtype.is_float or node.args[0].op != "mul":
        return total
    return Expr(create_node("fma", node.dtype, (*node.args[0].args, node.args[1])), total.ir_dtype)


@overload
def fma(a: ScalarLike, b: ScalarLike, c: ScalarLike) -> Expr: ...
@overload
def fma(a: Tensor, b: TensorLike, c: TensorLike) -> Tensor: ...
@overload
def fma(a: TensorLike, b: Tensor, c: TensorLike) -> Tensor: ...
@overload
def fma(a: TensorLike, b: TensorLike, c: Tensor) -> Tensor: ...
def fma(a: TensorLike, b: TensorLike, c: TensorLike) -> Tensor | Expr:
    """Return `a * b + c`. A target that has a fused multiply-add instruction rounds the result only once."""
    return apply_elementwise("fma", _create_multiply_add, a, b, c)


@overload
def clip(x: ScalarLike, lo: ScalarLike | None, hi: ScalarLike | None) -> Expr: ...
@overload
def clip(x: Tensor, lo: TensorLike | None, hi: TensorLike | None) -> Tensor: ...
@overload
def clip(x: TensorLike, lo: Tensor, hi: TensorLike | None) -> Tensor: ...
@overload
def clip(x: TensorLike, lo: TensorLike | None, hi: Tensor) -> Tensor: ...
def clip(x: TensorLike, lo: TensorLike | None, hi: TensorLike | None) -> TensorLike:
    """Return `x` clamped to the range from `lo` to `hi`. Either bound may be None."""
    x = x if lo is None else _map_binary_op("maximum", "max", x, lo)
    return x if hi is None else _map_binary_op("minimum", "min", x, hi)


@overload
def abs(x: ScalarLike) -> Expr: ...
@overload
def abs(x: Tensor) -> Tensor: ...
def abs(x: ExprLike) -> Tensor | Expr:
    """Return the absolute value of `x`. The minimum value of a signed integer type wraps to itself."""
    return _map_unary_op("abs", x)


@overload
def floor(x: ScalarLike) -> Expr: ...
@overload
def floor(x: Tensor) -> Tensor: ...
def floor(x: ExprLike) -> Tensor | Expr:
    """Round `x` toward negative infinity, preserving its dtype."""
    return _map_unary_op("floor", x)


@overload
def ceil(x: ScalarLike) -> Expr: ...
@overload
def ceil(x: Tensor) -> Tensor: ...
def ceil(x: ExprLike) -> Tensor | Expr:
    """Round `x` toward positive infinity, preserving its dtype."""
    return _map_unary_op("ceil", x)


@overload
def round(x: ScalarLike) -> Expr: ...
@overload
def round(x: Tensor) -> Tensor: ...
def round(x: ExprLike) -> Tensor | Expr:
    """Round `x` to the nearest integer, with ties to even, preserving its dtype."""
    return _map_unary_op("round", x)


@overload
def sqrt(x: ScalarLike) -> Expr: ...
@overload
def sqrt(x: Tensor) -> Tensor: ...
def sqrt(x: ExprLike) -> Tensor | Expr:
    """Return the square root of `x`."""
    return _map_unary_op("sqrt", x)


@overload
def rsqrt(x: ScalarLike) -> Expr: ...
@overload
def rsqrt(x: Tensor) -> Tensor: ...
def rsqrt(x: ExprLike) -> Tensor | Expr:
    """Return `1 / sqrt(x)`."""
    return apply_elementwise("rsqrt", lambda value: 1 / apply_unary_op("sqrt", value), x)


@overload
def exp(x: ScalarLike) -> Expr: ...
@overload
def exp(x: Tensor) -> Tensor: ...
def exp(x: ExprLike) -> Tensor | Expr:
    """Return e raised to the power `x`."""
    return _map_unary_op("exp", x)


@overload
def log(x: ScalarLike) -> Expr: ...
@overload
def log(x: Tensor) -> Tensor: ...
def log(x: ExprLike) -> Tensor | Expr:
    """Return the natural logarithm of `x`."""
    return _map_unary_op("log", x)


@overload
def tanh(x: ScalarLike) -> Expr: ...
@overload
def tanh(x: Tensor) -> Tensor: ...
def tanh(x: ExprLike) -> Tensor | Expr:
    """Return the hyperbolic tangent of `x`."""
    return _map_unary_op("tanh", x)


@overload
def erf(x: ScalarLike) -> Expr: ...
@overload
def erf(x: Tensor) -> Tensor: ...
def erf(x: ExprLike) -> Tensor | Expr:
    """Return the error function of `x`."""
    return _map_unary_op("erf", x)


@overload
def sigmoid(x: ScalarLike) -> Expr: ...
@overload
def sigmoid(x: Tensor) -> Tensor: ...
def sigmoid(x: ExprLike) -> Tensor | Expr:
    """Return `1 / (1 + exp(-x))`, computed without overflow."""
    return _map_unary_op("sigmoid", x)


@overload
def sin(x: ScalarLike) -> Expr: ...
@overload
def sin(x: Tensor) -> Tensor: ...
def sin(x: ExprLike) -> Tensor | Expr:
    """Return the sine of the angle `x`, in radians."""
    return _map_unary_op("sin", x)


@overload
def cos(x: ScalarLike) -> Expr: ...
@overload
def cos(x: Tensor) -> Tensor: ...
def cos(x: ExprLike) -> Tensor | Expr:
    """Return the cosine of the angle `x`, in radians."""
    return _map_unary_op("cos", x)


@overload
def isnan(x: ScalarLike) -> Expr: ...
@overload
def isnan(x: Tensor) -> Tensor: ...
def isnan(x: ExprLike) -> Tensor | Expr:
    """Return whether `x` is NaN."""
    return apply_elementwise("isnan", lambda value: value != value, x)
