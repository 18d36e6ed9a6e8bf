"""Pooling operators, which reduce over sliding windows."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from numbers import Real
from operator import and_
from typing import Literal, SupportsIndex, overload

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, ShapeLike, Tensor, TensorLike
from texpr.lang.scalar import as_expr
from texpr.lang.sizes import is_same_shape
from texpr.lang.tensor import IntegersLike, as_tensor
from texpr.ops.axes import (
    IndexValue,
    convert_to_builtin,
    convert_to_float,
    define_tensor,
    get_extent,
    is_float,
    require_nonempty,
    validate_shape,
)
from texpr.ops.indexing import scatter
from texpr.ops.manipulation import flatten_index, reshape, unravel_index
from texpr.ops.reduce import can_powers_overflow, compute_lp_norm, divide_sum_exactly
from texpr.ops.window import Window


def _define_pool(window: Window, compute_element: Callable[..., ExprLike], name: str) -> Tensor:
    return define_tensor(window.shape, compute_element, name, window.iterate_preconditions())


@overload
def max_pool(
    x: TensorLike,
    kernel_shape: Sequence[SupportsIndex],
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    ceil_mode: bool = False,
    auto_pad: str | None = None,
    channels_last: bool = False,
    return_indices: Literal[False] = False,
    name: str | None = None,
) -> Tensor: ...
@overload
def max_pool(
    x: TensorLike,
    kernel_shape: Sequence[SupportsIndex],
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    ceil_mode: bool = False,
    auto_pad: str | None = None,
    channels_last: bool = False,
    *,
    return_indices: Literal[True],
    name: str | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def max_pool(
    x: TensorLike,
    kernel_shape: Sequence[SupportsIndex],
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    ceil_mode: bool = False,
    auto_pad: str | None = None,
    channels_last: bool = False,
    return_indices: bool = False,
    name: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...
def max_pool(
    x: TensorLike,
    kernel_shape: Sequence[SupportsIndex],
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    ceil_mode: bool = False,
    auto_pad: str | None = None,
    channels_last: bool = False,
    return_indices: bool = False,
    name: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return the maximum of each sliding window of `x`. Padding is excluded from the maximum.

    `kernel_shape` has one extent for each window axis. The window axes are the last axes of `x`, or with
    `channels_last` those before the last. `strides`, `dilations` and `pads` are each one integer for all window axes or
    a sequence with one per axis. `pads` may also list the leading padding of every axis followed by the trailing
    padding of every axis. Instead of `pads`, `auto_pad` may be `"VALID"`, `"SAME_UPPER"` or `"SAME_LOWER"`, as in ONNX.
    `ceil_mode` rounds the output extents up instead of down. A window that contains only padding is an error.

    With `return_indices`, the result is the pair (values, indices), where each int64 index locates a maximum in the
    flattened `x`.
    """
    x, name = as_tensor(x), name or "max_pool"
    window = Window(name, x, kernel_shape, strides, pads, dilations, ceil_mode, auto_pad, channels_last)
    values = _define_pool(window, lambda *index: window.reduce_taps(tx.max, index, lambda value: value), name)
    if not return_indices:
        return values

    def compute_argmax_index(*index: Expr) -> IndexValue:
        argmax_tap = tx.clip(
            window.reduce_taps(tx.argmax, index, lambda value: value), 0, math.prod(window.kernel_shape) - 1
        )
        return flatten_index(window.compute_input_index(index, unravel_index(argmax_tap, window.kernel_shape)), x.shape)

    return values, _define_pool(window, compute_argmax_index, f"{name}.indices")


def avg_pool(
    x: TensorLike,
    kernel_shape: Sequence[SupportsIndex],
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    ceil_mode: bool = False,
    auto_pad: str | None = None,
    channels_last: bool = False,
    count_include_pad: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the mean of each sliding window of `x`.

    `kernel_shape`, `strides`, `pads`, `dilations`, `ceil_mode`, `auto_pad` and `channels_last` define the windows as in
    `max_pool`. With `count_include_pad`, the padding counts toward the divisor. An integer `x` gives a result of the
    same dtype, rounded to nearest with ties away from zero.
    """
    x, name = as_tensor(x), name or "avg_pool"
    window = Window(name, x, kernel_shape, strides, pads, dilations, ceil_mode, auto_pad, channels_last)

    def compute_element(*index: Expr) -> Expr:
        tap_counts = [
            window_axis.count_taps(index[dim], count_include_pad) for window_axis, dim in zip(window.axes, window.dims)
        ]
        return _compute_mean(
            x,
            lambda compute_term: window.reduce_taps(tx.sum, index, compute_term),
            tap_counts,
            math.prod(window.kernel_shape),
        )

    return _define_pool(window, compute_element, name)


def _compute_mean(
    x: Tensor,
    sum_terms: Callable[[Callable[[Expr], Expr]], Expr],
    tap_counts: Sequence[IndexValue],
    max_term_count: IndexValue,
) -> Expr:
    """Return the mean, in the dtype of `x`, of the `prod(tap_counts)` terms that `sum_terms` adds.

    `max_term_count` is an upper bound on the number of terms.
    """
    if is_float(x):
        return sum_terms(lambda value: value) / math.prod(tap_count * 1.0 for tap_count in tap_counts)
    if x.dtype.kind == "b":
        raise DefinitionError(f"average pooling requires an integer or float x, got {x}; convert it with .astype")
    term_count = as_expr(math.prod(tap_counts))
    if x.dtype.itemsize < 8:
        is_doubled_sum_in_int32 = isinstance(max_term_count, int) and max_term_count << 8 * x.dtype.itemsize < 2**30
        compute_dtype = "int32" if is_doubled_sum_in_int32 else "int64"
        term_sum, term_count = sum_terms(lambda value: value).astype(compute_dtype), term_count.astype(compute_dtype)
        magnitude = (2 * tx.abs(term_sum) + term_count) // (2 * term_count)
        return tx.where(term_sum < 0, -magnitude, magnitude).astype(x.dtype)
    floor_quotient, remainder = divide_sum_exactly(sum_terms, term_count, x.dtype)
    doubled_remainder, divisor = 2 * remainder, term_count.astype("uint64")
    return floor_quotient + ((doubled_remainder > divisor) | ((doubled_remainder == divisor) & (floor_quotient >= 0)))


def lp_pool(
    x: TensorLike,
    kernel_shape: Sequence[SupportsIndex],
    strides: IntegersLike = 1,
    pads: IntegersLike = 0,
    dilations: IntegersLike = 1,
    ceil_mode: bool = False,
    auto_pad: str | None = None,
    channels_last: bool = False,
    p: float = 2,
    name: str | None = None,
) -> Tensor:
    """Return the p-norm `sum(abs(x) ** p) ** (1 / p)` of each sliding window of `x`.

    `kernel_shape`, `strides`, `pads`, `dilations`, `ceil_mode`, `auto_pad` and `channels_last` define the windows as in
    `max_pool`. `p` is a finite positive scalar. The terms are scaled if their powers could overflow. An integer `x`
    gives a float result, as in `mean`.
    """
    x, name = as_tensor(x), name or "lp_pool"
    window = Window(name, x, kernel_shape, strides, pads, dilations, ceil_mode, auto_pad, channels_last)
    if not isinstance(p := convert_to_builtin(p), Real) or not 0 < float(p) < math.inf:
        raise DefinitionError(f"{name} of {x.name} got p={p!r}; p must be a finite positive scalar")
    exponent = float(p)

    def compute_element(*index: Expr) -> Expr:
        if not can_powers_overflow(x, exponent):
            return window.reduce_taps(tx.sum, index, lambda value: tx.abs(value * 1.0) ** exponent) ** (1 / exponent)
        return compute_lp_norm(
            lambda reducer, compute_term: window.reduce_taps(
                reducer, index, lambda v: compute_term(convert_to_float(v))
            ),
            exponent,
        )

    return _define_pool(window, compute_element, name)


def _define_adaptive_pool(
    x: TensorLike, output_shape: Sequence[SupportsIndex], name: str, reduce_window: Callable[..., Expr]
) -> Tensor:
    """Define an adaptive pool whose windows are reduced by `reduce_window`.

    With input extent `n` and output extent `m`, output `o` covers `range(floor(o * n / m), ceil((o + 1) * n / m))`.
    """
    x, shape_option = as_tensor(x), convert_to_builtin(output_shape)
    shape_entries = shape_option if isinstance(shape_option, Sequence) else ()
    output_extents = [m for m in shape_entries if isinstance(m, int) and m > 0]
    if not 1 <= len(shape_entries) == len(output_extents) <= x.ndim:
        raise DefinitionError(f"{name} of {x} got output_shape={shape_option!r}; expected a positive integer per axis")
    dims = range(x.ndim - len(output_extents), x.ndim)
    if any(isinstance(n, int) and (n + 1) * m >= 2**63 for n, m in zip(x.shape[dims.start :], output_extents)):
        raise DefinitionError(f"{name}: an extent of {x} times that of output_shape={shape_option} overflows int64")
    extents = [get_extent(x, dim) for dim in dims]
    max_widths = [n // m + tx.minimum(n % m, 2) for n, m in zip(extents, output_extents)]
    taps = [tx.reduce_axis(tx.minimum(width, n), f"k{dim}") for width, n, dim in zip(max_widths, extents, dims)]

    def compute_element(*index: Expr) -> Expr:
        start_indices = [index[dim] * n // m for dim, n, m in zip(dims, extents, output_extents)]
        stop_indices = [((index[dim] + 1) * n + m - 1) // m for dim, n, m in zip(dims, extents, output_extents)]
        input_index = [start + tap for start, tap in zip(start_indices, taps)]
        is_in_window = reduce(and_, ((i < stop) & (i < n) for i, stop, n in zip(input_index, stop_indices, extents)))
        value = x[(*index[: dims.start], *input_index)]
        return reduce_window(
            x, value, taps, is_in_window, [stop - start for start, stop in zip(start_indices, stop_indices)]
        )

    shape = (*x.shape[: dims.start], *output_extents)
    return define_tensor(shape, compute_element, name, require_nonempty(x, dims, name))


def adaptive_max_pool(x: TensorLike, output_shape: Sequence[SupportsIndex], name: str | None = None) -> Tensor:
    """Max-pool the last `len(output_shape)` axes of `x` to the extents `output_shape`.

    Along an axis with input extent `n` and output extent `m`, output `o` is the maximum of the inputs in
    `range(floor(o * n / m), ceil((o + 1) * n / m))`.
    """
    return _define_adaptive_pool(
        x,
        output_shape,
        name or "adaptive_max_pool",
        lambda x, value, taps, is_in_window, _: tx.max(value, taps, is_in_window),
    )


def adaptive_avg_pool(x: TensorLike, output_shape: Sequence[SupportsIndex], name: str | None = None) -> Tensor:
    """Average-pool the last `len(output_shape)` axes of `x` to the extents `output_shape`.

    The windows are those of `adaptive_max_pool`. An integer `x` gives a result of the same dtype, rounded as in
    `avg_pool`.
    """

    def compute_window_mean(
        x: Tensor, value: Expr, taps: list[Expr], is_in_window: Expr, tap_counts: list[Expr]
    ) -> Expr:
        return _compute_mean(
            x,
            lambda compute_term: tx.sum(compute_term(value), taps, is_in_window),
            tap_counts,
            math.prod(x.shape[-len(taps) :]),
        )

    return _define_adaptive_pool(x, output_shape, name or "adaptive_avg_pool", compute_window_mean)


def max_unpool(x: TensorLike, indices: TensorLike, output_shape: ShapeLike, name: str | None = None) -> Tensor:
    """Return a tensor of `output_shape` with the elements of `x` at `indices` and zeros elsewhere.

    `indices` has the shape of `x` and indexes the flattened result, like the indices that `max_pool` returns. If an
    index is repeated, the result is the last element with that index.
    """
    x, indices, name = as_tensor(x), as_tensor(indices), name or "max_unpool"
    if not is_same_shape(x.shape, indices.shape):
        raise DefinitionError(f"{name}: x and indices must have the same shape, got {x} and {indices}")
    zeros = define_tensor([math.prod(validate_shape(output_shape, name))], lambda i: x.dtype.type(0), f"{name}.zeros")
    flat_operands = reshape(indices, [-1], f"{name}.indices"), reshape(x, [-1], f"{name}.values")
    return reshape(scatter(zeros, *flat_operands, name=f"{name}.flat"), output_shape, name)
