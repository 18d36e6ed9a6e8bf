"""Reductions over axes given by index."""

import math
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import texpr.lang as tx
from texpr.lang import DTypeLike, Expr, Tensor, TensorLike
from texpr.lang.dispatch import register_operator
from texpr.lang.tensor import IntegersLike, as_tensor
from texpr.ops.axes import (
    convert_coefficient,
    convert_to_float,
    define_reduction,
    define_tensor,
    get_float_dtype,
    is_float,
    normalize_axes,
    replace_item,
    require_nonempty,
)
from texpr.ops.manipulation import select_axis_or_flatten


def _reduce_axes(
    x: TensorLike, axis: IntegersLike | None, keepdims: bool, reducer: Callable[[Expr, list[Expr]], Expr], name: str
) -> Tensor:
    x = as_tensor(x)
    dims = normalize_axes(x, axis)
    preconditions = require_nonempty(x, dims, name) if reducer in (tx.max, tx.min) else ()
    return define_reduction(x, dims, keepdims, lambda index, axes: reducer(x[index], axes), name, preconditions)


def _count_terms(axes: Sequence[Expr]) -> Expr | int:
    return math.prod(axis.extent for axis in axes)


def compute_mean(value: Expr, axes: list[Expr]) -> Expr:
    """Return the mean of `value` over `axes`. Integers narrower than 64 bits are summed exactly before the division."""
    if not is_float(value) and value.dtype.itemsize < 8:
        return tx.sum(value, axes).astype(get_float_dtype(value)) / (_count_terms(axes) * 1.0)
    return tx.sum(convert_to_float(value), axes) / (_count_terms(axes) * 1.0)


def divide_sum_exactly(
    sum_terms: Callable[[Callable[[Expr], Expr]], Expr], term_count: Expr, dtype: DTypeLike
) -> tuple[Expr, Expr]:
    """Return the quotient and uint64 remainder of the 64-bit integer sum from `sum_terms` divided by `term_count`."""
    # No wider type exists, so the 32-bit halves are summed separately and then combined by long division.
    (high_quotient, high_remainder), divisor = (
        divmod(sum_terms(lambda value: value >> 32), term_count.astype(dtype)),
        term_count.astype("uint64"),
    )
    low_dividend = sum_terms(lambda value: value & 0xFFFFFFFF).astype("uint64") + (
        high_remainder.astype("uint64") << 32
    )
    return (high_quotient << 32) + (low_dividend // divisor).astype(dtype), low_dividend % divisor


def _compute_variance(value: Expr, axes: list[Expr], ddof: float = 0) -> Expr:
    """Return the variance of `value` over `axes` in two passes, which avoids catastrophic cancellation."""
    return tx.sum((convert_to_float(value) - compute_mean(value, axes)) ** 2, axes) / tx.maximum(
        _count_terms(axes) - convert_coefficient(ddof, value) * 1.0, 0
    )


def can_powers_overflow(x: Tensor, exponent: float) -> bool:
    """Return whether `abs(x) ** exponent` overflows for smaller values than the squares in a variance do."""
    return exponent > (4 if not is_float(x) or x.dtype.name == "float16" else 2)


def compute_lp_norm(
    reduce_terms: Callable[[Callable[..., Expr], Callable[[Expr], Expr]], Expr], exponent: float
) -> Expr:
    """Return the p-norm of the floats that `reduce_terms(reducer, compute_term)` reduces, scaled against overflow."""
    maximum = reduce_terms(tx.max, tx.abs)
    scale = tx.where((maximum > 0) & (maximum < math.inf), maximum, 1)
    return reduce_terms(tx.sum, lambda value: (tx.abs(value) / scale) ** exponent) ** (1 / exponent) * scale


def compute_l2_norm(x: Tensor, axis: IntegersLike | None, keepdims: bool, name: str) -> Tensor:
    """Return the Euclidean norm of the floats in `x` over `axis`."""

    def compute_element(value: Expr, axes: list[Expr]) -> Expr:
        # A power of two scales without rounding, and needs no division for each term.
        unscaled_square_sum = tx.sum(value**2, axes)
        threshold, factor = (2.0**800, 2.0**600) if unscaled_square_sum.dtype.itemsize == 8 else (2.0**80, 2.0**88)
        scale = tx.where(
            unscaled_square_sum > threshold, 1 / factor, tx.where(unscaled_square_sum < 1 / threshold, factor, 1.0)
        )
        return tx.sqrt(tx.sum((value * scale) ** 2, axes)) / scale

    return _reduce_axes(x, axis, keepdims, compute_element, name)


@register_operator
def sum(
    x: TensorLike,
    axis: IntegersLike | None = None,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return the sum of `x` over `axis`.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. `dtype` is the dtype of the result; by default, integers accumulate in 64 bits.
    """
    return _reduce_axes(x, axis, keepdims, lambda value, axes: tx.sum(value, axes, dtype=dtype), name or "sum")


@register_operator
def prod(
    x: TensorLike,
    axis: IntegersLike | None = None,
    keepdims: bool = False,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return the product of `x` over `axis`.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. `dtype` is the dtype of the result; by default, integers accumulate in 64 bits.
    """
    return _reduce_axes(x, axis, keepdims, lambda value, axes: tx.prod(value, axes, dtype=dtype), name or "prod")


@register_operator
def mean(x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Return the arithmetic mean of `x` over `axis`.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. Integers of 32 or 64 bits give float64. Bools and narrower integers give float32.
    """
    return _reduce_axes(x, axis, keepdims, compute_mean, name or "mean")


@register_operator
def max(x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Return the maximum of `x` over `axis`, or NaN if any reduced element is NaN.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. Reducing an empty axis is an error.
    """
    return _reduce_axes(x, axis, keepdims, tx.max, name or "max")


@register_operator
def min(x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Return the minimum of `x` over `axis`, or NaN if any reduced element is NaN.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. Reducing an empty axis is an error.
    """
    return _reduce_axes(x, axis, keepdims, tx.min, name or "min")


@register_operator
def any(x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Return whether any element of `x` over `axis` is nonzero.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1.
    """
    return _reduce_axes(x, axis, keepdims, tx.any, name or "any")


@register_operator
def all(x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, name: str | None = None) -> Tensor:
    """Return whether every element of `x` over `axis` is nonzero.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1.
    """
    return _reduce_axes(x, axis, keepdims, tx.all, name or "all")


@register_operator
def var(
    x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, ddof: float = 0, name: str | None = None
) -> Tensor:
    """Return the variance of `x` over `axis`.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. The sum of squared deviations is divided by the element count minus `ddof`. An integer `x` gives a float
    result, as in `mean`.
    """
    return _reduce_axes(x, axis, keepdims, lambda value, axes: _compute_variance(value, axes, ddof), name or "var")


@register_operator
def std(
    x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, ddof: float = 0, name: str | None = None
) -> Tensor:
    """Return the standard deviation of `x` over `axis`: the square root of `var(x, axis, keepdims, ddof)`."""
    return _reduce_axes(
        x, axis, keepdims, lambda value, axes: tx.sqrt(_compute_variance(value, axes, ddof)), name or "std"
    )


def logsumexp(
    x: TensorLike, axis: IntegersLike | None = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Return `log(sum(exp(x)))` over `axis`, without intermediate overflow.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1.
    """

    def compute_element(value: Expr, axes: list[Expr]) -> Expr:
        maximum = tx.max(convert_to_float(value), axes)
        shift = tx.where(tx.abs(maximum) == math.inf, 0, maximum)
        return shift + tx.log(tx.sum(tx.exp(convert_to_float(value) - shift), axes))

    return _reduce_axes(x, axis, keepdims, compute_element, name or "logsumexp")


@register_operator
def cumsum(
    x: TensorLike, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return the inclusive prefix sums of `x` along `axis`.

    If `axis` is None, `x` is flattened first. `dtype` is the dtype of the result; by default, integers accumulate in 64
    bits. Floats accumulate in float64, and each sum is then rounded to the dtype of the result.
    """
    name = name or "cumsum"
    x, dim = select_axis_or_flatten(x, axis, name)
    result_dtype = tx.sum(x[(0,) * x.ndim], tx.reduce_axis(1), dtype=dtype).dtype

    def define_prefix_sum(accumulator_dtype: DTypeLike, stage_name: str) -> Tensor:
        def compute_element(self: Tensor, *index: Expr) -> Expr:
            term = x[index].astype(accumulator_dtype)
            return tx.where(index[dim] > 0, self[replace_item(index, dim, index[dim] - 1)] + term, term)

        prefix_sums: Tensor = tx.recurrence(x.shape, compute_element, accumulator_dtype, stage_name)
        return prefix_sums

    if "float" not in result_dtype.name or result_dtype.itemsize == 8:
        return define_prefix_sum(result_dtype, name)
    # Blocked summation would change the earlier prefix sums, so float64 accumulation limits the rounding error instead.
    float64_sums = define_prefix_sum("float64", f"{name}.wide")
    return define_tensor(x.shape, lambda *index: float64_sums[index].astype(result_dtype), name)
