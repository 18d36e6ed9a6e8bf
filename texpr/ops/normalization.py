"""Normalization operators, which scale each element by reductions over the slice that contains it."""

from collections.abc import Callable, Sequence

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, Tensor, TensorLike
from texpr.lang.tensor import IntegersLike, PreconditionPairs, as_tensor
from texpr.ops.axes import (
    convert_coefficient,
    convert_to_float,
    create_reduction_axes,
    define_tensor,
    get_float_dtype,
    normalize_axes,
)
from texpr.ops.manipulation import broadcast_index, require_broadcastable
from texpr.ops.pointwise import log1p
from texpr.ops.reduce import compute_mean


def _define_slicewise_tensor(
    x: Tensor, dims: Sequence[int], compute_element: Callable[..., Expr], name: str, requires: PreconditionPairs = ()
) -> Tensor:
    """Define a tensor with the shape of `x` and the elements `compute_element(index, slice_element, axes)`.

    `axes` are reduction axes over `dims`. `slice_element` is `x`, as a float, at `index` with `axes` substituted for
    `dims`.
    """
    axes = create_reduction_axes(x, dims)

    def compute_output(*index: Expr) -> Expr:
        slice_element = x[tuple(axes.get(dim, i) for dim, i in enumerate(index))]
        return compute_element(index, convert_to_float(slice_element), list(axes.values()) or [tx.reduce_axis(1)])

    return define_tensor(x.shape, compute_output, name, requires)


def softmax(x: TensorLike, axis: IntegersLike = -1, name: str | None = None) -> Tensor:
    """Return `exp(x) / sum(exp(x))`, with the sum over `axis`, an integer or a tuple of integers.

    The maximum is subtracted first, so the exponentials do not overflow. An integer `x` gives a float result, as in
    `mean`.
    """
    x, name = as_tensor(x), name or "softmax"
    dims = normalize_axes(x, axis)
    result_dtype = get_float_dtype(x)
    compute_dtype = "float64" if result_dtype.name == "float64" else "float32"
    exponentials = _define_slicewise_tensor(
        x,
        dims,
        lambda index, slice_element, k: tx.exp(x[index].astype(compute_dtype) - tx.max(slice_element, k)),
        f"{name}.exp",
    )
    return _define_slicewise_tensor(
        exponentials,
        dims,
        lambda index, slice_element, k: (exponentials[index] * (1 / tx.sum(slice_element, k))).astype(result_dtype),
        name,
    )


def _compute_shifted_logsumexp(shifted_value: Expr, axes: list[Expr]) -> Expr:
    """Return `log(sum(exp(shifted_value)))`, where the maximum has already been subtracted from `shifted_value`."""
    # The term of the maximum, which is 1, is excluded from the sum, because it would absorb small terms in rounding.
    is_maximum, zero = shifted_value == 0, shifted_value.dtype.type(0)
    tie_count = tx.sum(tx.where(is_maximum, 1, zero), axes) - 1
    return log1p(tie_count + tx.sum(tx.where(is_maximum, zero, tx.exp(shifted_value)), axes))


def log_softmax(x: TensorLike, axis: IntegersLike = -1, name: str | None = None) -> Tensor:
    """Return the logarithm of `softmax(x, axis)`, without underflow. `axis` is an integer or a tuple of integers."""
    x = as_tensor(x)

    def compute_element(index: tuple[Expr, ...], slice_element: Expr, axes: list[Expr]) -> Expr:
        maximum = tx.max(slice_element, axes)
        return convert_to_float(x[index]) - maximum - _compute_shifted_logsumexp(slice_element - maximum, axes)

    return _define_slicewise_tensor(x, normalize_axes(x, axis), compute_element, name or "log_softmax")


def _define_normalization(
    x: TensorLike,
    scale: TensorLike | None,
    bias: TensorLike | None,
    axis: IntegersLike | None,
    name: str,
    normalize_element: Callable[[Expr, Expr, list[Expr]], Expr],
) -> Tensor:
    """Define `normalize_element(value, slice_element, axes) * scale + bias`.

    The slices extend over `axis`, which defaults to the last `scale.ndim` axes.
    """
    x = as_tensor(x)
    scale, bias = (None if value is None else as_tensor(value) for value in (scale, bias))
    affine_parameters = [tensor for tensor in (scale, bias) if tensor is not None]
    if not x.ndim or any(tensor.ndim > x.ndim for tensor in affine_parameters):
        raise DefinitionError(
            f"{name}: x.ndim must be at least 1, scale.ndim and bias.ndim, got x={x}, scale={scale} and bias={bias}"
        )
    normalized_rank = scale.ndim if scale is not None and scale.ndim else 1

    def compute_element(index: tuple[Expr, ...], slice_element: Expr, axes: list[Expr]) -> Expr:
        value = normalize_element(convert_to_float(x[index]), slice_element, axes)
        value = value if scale is None else value * scale[broadcast_index(scale, index)]
        return value if bias is None else value + bias[broadcast_index(bias, index)]

    preconditions = [
        precondition for tensor in affine_parameters for precondition in require_broadcastable(tensor, x.shape, name)
    ]
    return _define_slicewise_tensor(
        x, normalize_axes(x, range(-normalized_rank, 0) if axis is None else axis), compute_element, name, preconditions
    )


def layer_norm(
    x: TensorLike,
    scale: TensorLike | None,
    bias: TensorLike | None,
    eps: ExprLike = 1e-5,
    name: str | None = None,
    *,
    axis: IntegersLike | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + eps) * scale + bias`, with the mean and variance of `x` over `axis`.

    `axis` is an integer or a tuple of integers. It defaults to the last `scale.ndim` axes, or to the last axis if
    `scale` is None or 0-d. `scale` and `bias` broadcast to the shape of `x`, and either may be None to omit it.
    """

    def normalize_element(value: Expr, slice_element: Expr, axes: list[Expr]) -> Expr:
        mean = compute_mean(slice_element, axes)
        return (value - mean) * tx.rsqrt(
            compute_mean((slice_element - mean) ** 2, axes) + convert_coefficient(eps, value)
        )

    return _define_normalization(x, scale, bias, axis, name or "layer_norm", normalize_element)


def rms_norm(
    x: TensorLike,
    scale: TensorLike | None,
    eps: ExprLike = 1e-5,
    name: str | None = None,
    *,
    axis: IntegersLike | None = None,
) -> Tensor:
    """Return `x / sqrt(mean(x ** 2) + eps) * scale`, with the mean over `axis`.

    `axis` is an integer or a tuple of integers. It defaults to the last `scale.ndim` axes, or to the last axis if
    `scale` is None or 0-d. `scale` broadcasts to the shape of `x`, and may be None to omit it.
    """

    def normalize_element(value: Expr, slice_element: Expr, axes: list[Expr]) -> Expr:
        return value * tx.rsqrt(compute_mean(slice_element**2, axes) + convert_coefficient(eps, value))

    return _define_normalization(x, scale, None, axis, name or "rms_norm", normalize_element)
