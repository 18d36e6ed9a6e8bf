"""Sorting and selection operators."""

import math
from collections.abc import Callable
from typing import SupportsIndex

import texpr.lang as tx
from texpr.lang import Expr, Tensor, TensorLike
from texpr.lang.dispatch import register_operator
from texpr.lang.scalar import as_expr
from texpr.lang.sort_scatter import create_sort
from texpr.lang.tensor import ExtentLike, IntegersLike, as_tensor
from texpr.ops.axes import (
    convert_to_builtin,
    define_reduction,
    define_tensor,
    get_extent,
    normalize_axes,
    normalize_axis,
    replace_item,
    require_nonempty,
)
from texpr.ops.manipulation import broadcast_index, flatten_index, reshape, select_axis_or_flatten, transpose


def _define_sort(x: TensorLike, axis: SupportsIndex | None, descending: bool, field: str, name: str) -> Tensor:
    x, dim = select_axis_or_flatten(x, axis, name)
    return create_sort(x, dim, bool(descending), (field,), name)[0]


def sort(x: TensorLike, axis: SupportsIndex | None = -1, descending: bool = False, name: str | None = None) -> Tensor:
    """Sort `x` along `axis` in ascending order, or in descending order if `descending` is true.

    If `axis` is None, `x` is flattened first. The sort is stable. NaN compares greater than every other value, and -0.0
    compares equal to 0.0.
    """
    return _define_sort(x, axis, descending, "values", name or "sort")


def argsort(
    x: TensorLike, axis: SupportsIndex | None = -1, descending: bool = False, name: str | None = None
) -> Tensor:
    """Return the int64 indices along `axis` that sort `x`, in the order of `sort(x, axis, descending)`.

    Equal elements keep their input order in both directions. If `axis` is None, `x` is flattened first.
    """
    return _define_sort(x, axis, descending, "indices", name or "argsort")


def topk(
    x: TensorLike, k: ExtentLike, axis: SupportsIndex = -1, largest: bool = True, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return the pair (values, indices) of the `k` largest elements of `x` along `axis`.

    If `largest` is false, the `k` smallest are selected. The results are the first `k` elements of `sort` and `argsort`
    with `descending=largest`, so equal elements keep their input order. `k` must not exceed the extent of `axis`.
    """
    x, k, name = as_tensor(x), convert_to_builtin(k), name or "topk"
    dim = normalize_axis(x, axis)
    values, indices = create_sort(x, dim, bool(largest), ("values", "indices"), f"{name}.sort")
    message = f"{name} cannot take {k} elements along axis {dim} of {x}; lower k"
    preconditions = [(as_expr(k) <= get_extent(x, dim), message)]
    top_values, top_indices = tx.compute(
        replace_item(x.shape, dim, k), lambda *index: (values[index], indices[index]), name, requires=preconditions
    )
    return top_values, top_indices


def _define_arg_reduction(
    reducer: Callable[..., Expr],
    x: TensorLike,
    axis: SupportsIndex | None,
    keepdims: bool,
    select_last_index: bool,
    name: str,
) -> Tensor:
    x = as_tensor(x)
    dims = normalize_axes(x, normalize_axis(x, axis) if axis is not None and x.ndim else axis)

    def compute_element(index: tuple[Expr, ...], axes: list[Expr]) -> Expr:
        if not select_last_index:
            return reducer(x[index], axes)
        reversed_index = tuple(get_extent(x, dim) - 1 - i if dim in dims else i for dim, i in enumerate(index))
        return as_expr(math.prod(x.shape[dim] for dim in dims)) - 1 - reducer(x[reversed_index], axes)

    return define_reduction(x, dims, keepdims, compute_element, name, require_nonempty(x, dims, name))


@register_operator
def argmax(
    x: TensorLike,
    axis: SupportsIndex | None = None,
    keepdims: bool = False,
    select_last_index: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the int64 index of the maximum of `x` along `axis`, where NaN counts as the maximum.

    Among equal maxima, the first is selected, or the last with `select_last_index`. If `axis` is None, the index refers
    to the flattened `x`. With `keepdims`, the reduced axes remain with extent 1. Reducing an empty axis is an error.
    """
    return _define_arg_reduction(tx.argmax, x, axis, keepdims, select_last_index, name or "argmax")


@register_operator
def argmin(
    x: TensorLike,
    axis: SupportsIndex | None = None,
    keepdims: bool = False,
    select_last_index: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the int64 index of the minimum of `x` along `axis`, where NaN counts as the minimum.

    Among equal minima, the first is selected, or the last with `select_last_index`. If `axis` is None, the index refers
    to the flattened `x`. With `keepdims`, the reduced axes remain with extent 1. Reducing an empty axis is an error.
    """
    return _define_arg_reduction(tx.argmin, x, axis, keepdims, select_last_index, name or "argmin")


def hardmax(x: TensorLike, axis: IntegersLike = -1, name: str | None = None) -> Tensor:
    """Return a tensor with the shape and dtype of `x` that is 1 at the `argmax` over `axis` and 0 elsewhere.

    `axis` is an integer or a tuple of integers.
    """
    x, name = as_tensor(x), name or "hardmax"
    dims = normalize_axes(x, axis)
    argmax_index = define_reduction(x, dims, True, lambda index, axes: tx.argmax(x[index], axes), f"{name}.argmax")

    def compute_element(*index: Expr) -> Expr:
        slice_index = flatten_index([index[dim] for dim in dims], [x.shape[dim] for dim in dims])
        return (argmax_index[broadcast_index(argmax_index, index)] == slice_index).astype(x.dtype)

    return define_tensor(x.shape, compute_element, name)


def _merge_axes(x: Tensor, dims: list[int], name: str) -> Tensor:
    """Return `x` with the axes `dims` flattened into a single last axis."""
    other_dims = [dim for dim in range(x.ndim) if dim not in dims]
    shape = [*(x.shape[dim] for dim in other_dims), math.prod(x.shape[dim] for dim in dims)]
    return reshape(transpose(x, other_dims + dims, f"{name}.moved"), shape, f"{name}.flat")


def median(
    x: TensorLike, axis: IntegersLike | None = None, name: str | None = None, *, keepdims: bool = False
) -> Tensor:
    """Return the median of `x` over `axis`, or NaN if any reduced element is NaN.

    `axis` is an integer, a tuple of integers, or None for all axes. With `keepdims`, the reduced axes remain with
    extent 1. The median of an even number of elements is the mean of the middle two. An integer `x` gives a float
    result, as in `mean`. Reducing an empty axis is an error.
    """
    x, name = as_tensor(x), name or "median"
    dims = normalize_axes(x, axis)
    if keepdims:
        shape = [1 if dim in dims else extent for dim, extent in enumerate(x.shape)]
        return reshape(median(x, dims, f"{name}.middle"), shape, name)
    slices, dim = (x, dims[0]) if len(dims) == 1 else (_merge_axes(x, dims, name), x.ndim - len(dims))
    sorted_slices = sort(slices, dim, name=f"{name}.sort")
    n = get_extent(sorted_slices, dim)

    def compute_element(index: tuple[Expr, ...], _: list[Expr]) -> Expr:
        lower_median, upper_median, maximum = (
            sorted_slices[replace_item(index, dim, i)] * 1.0 for i in ((n - 1) // 2, n // 2, n - 1)
        )
        median_sum = lower_median + upper_median
        median_value = tx.where(tx.abs(median_sum) == math.inf, lower_median / 2 + upper_median / 2, median_sum / 2)
        return tx.where(tx.isnan(maximum), maximum, median_value)

    return define_reduction(sorted_slices, [dim], False, compute_element, name, require_nonempty(x, dims, name))
