"""Normalization operators for tensors of shape (batch, channels, ...)."""

from numbers import Integral, Real
from typing import SupportsIndex

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, Tensor, TensorLike
from texpr.lang.sizes import is_same_shape
from texpr.lang.tensor import as_tensor
from texpr.ops.axes import (
    convert_coefficient,
    convert_to_builtin,
    define_tensor,
    get_extent,
    is_float,
    replace_item,
    widen_to_float32,
)
from texpr.ops.manipulation import reshape
from texpr.ops.normalization import layer_norm


def _convert_channel_operands(name: str, x: TensorLike, *vectors: TensorLike) -> list[Tensor]:
    x, *channel_vectors = map(as_tensor, (x, *vectors))
    if x.ndim < 2 or not is_float(x):
        raise DefinitionError(f"{name}: x must be a float tensor of shape (batch, channels, ...), got {x}")
    for vector in channel_vectors:
        if not is_same_shape(vector.shape, x.shape[1:2]):
            raise DefinitionError(
                f"{name}: each per-channel operand must have shape ({x.shape[1]},) for x={x}, got {vector}"
            )
    return [x, *channel_vectors]


def batch_norm(
    x: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    eps: ExprLike = 1e-5,
    name: str | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(var + eps) * scale + bias`, the inference form of batch normalization.

    `x` is a float tensor of shape (batch, channels, ...). `scale`, `bias`, `mean` and `var` have shape (channels,). The
    result has the shape and dtype of `x`.
    """
    name = name or "batch_norm"
    x, scale, bias, mean, var = _convert_channel_operands(name, x, scale, bias, mean, var)

    def compute_coefficients(c: Expr) -> tuple[Expr, Expr]:
        slope = scale[c] * tx.rsqrt(widen_to_float32(var[c]) + convert_coefficient(eps, var[c]))
        return slope, bias[c] - mean[c] * slope

    factor, shift = tx.compute(scale.shape, compute_coefficients, f"{name}.line")
    return define_tensor(x.shape, lambda *index: (x[index] * factor[index[1]] + shift[index[1]]).astype(x.dtype), name)


def instance_norm(
    x: TensorLike, scale: TensorLike, bias: TensorLike, eps: ExprLike = 1e-5, name: str | None = None
) -> Tensor:
    """Normalize each channel of each batch item of `x` to zero mean and unit variance.

    `x` is a float tensor of shape (batch, channels, ...). `eps` is added to the variance. The normalized values are
    multiplied by `scale` and offset by `bias`, both of shape (channels,).
    """
    name = name or "instance_norm"
    x, scale, bias = _convert_channel_operands(name, x, scale, bias)
    parameter_shape = (x.shape[1], *[1] * (x.ndim - 2))
    scale, bias = reshape(scale, parameter_shape, f"{name}.scale"), reshape(bias, parameter_shape, f"{name}.bias")
    return layer_norm(x, scale, bias, eps, name, axis=range(2, x.ndim))


def group_norm(
    x: TensorLike,
    groups: SupportsIndex,
    scale: TensorLike,
    bias: TensorLike,
    eps: ExprLike = 1e-5,
    name: str | None = None,
) -> Tensor:
    """Normalize each group of consecutive channels of each batch item of `x` to zero mean and unit variance.

    `x` is a float tensor of shape (batch, channels, ...). `groups` is the number of groups, and must divide the channel
    count. `eps` is added to the variance. The normalized values are multiplied by `scale` and offset by `bias`, both of
    shape (channels,).
    """
    name, group_count = name or "group_norm", convert_to_builtin(groups)
    x, scale, bias = _convert_channel_operands(name, x, scale, bias)
    if (
        not isinstance(group_count, int)
        or group_count < 1
        or (isinstance(x.shape[1], int) and x.shape[1] % group_count)
    ):
        raise DefinitionError(
            f"{name}: groups must be a positive divisor of the channel count of {x}, got {group_count!r}"
        )
    channel_shape = group_count, x.shape[1] // group_count
    grouped_input = reshape(x, (x.shape[0], *channel_shape, *x.shape[2:]), f"{name}.groups")
    parameter_shape = (*channel_shape, *[1] * (x.ndim - 2))
    scale, bias = reshape(scale, parameter_shape, f"{name}.scale"), reshape(bias, parameter_shape, f"{name}.bias")
    return reshape(
        layer_norm(grouped_input, scale, bias, eps, f"{name}.norm", axis=range(2, grouped_input.ndim)), x.shape, name
    )


def local_response_norm(
    x: TensorLike,
    size: SupportsIndex,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    name: str | None = None,
) -> Tensor:
    """Return `x / (bias + alpha / size * sum(x ** 2)) ** beta`, as ONNX's LRN does.

    `x` is a float tensor of shape (batch, channels, ...). The sum for channel `c` covers the existing channels from
    `c - (size - 1) // 2` to `c + size // 2`, inclusive.
    """
    name, window_size = name or "local_response_norm", convert_to_builtin(size)
    (x,) = _convert_channel_operands(name, x)
    if not isinstance(window_size, int) or window_size < 1:
        raise DefinitionError(f"{name} of {x.name} got size={window_size!r}; size must be a positive integer")
    if not isinstance(convert_to_builtin(alpha), Real):
        raise DefinitionError(f"{name} of {x.name} got alpha={alpha!r}; alpha must be a real scalar")
    alpha, beta = (
        convert_to_builtin(value) if isinstance(value, Integral | Tensor) else value for value in (alpha, beta)
    )
    k = tx.reduce_axis(window_size, "k")

    def compute_element(*index: Expr) -> Expr:
        channel = index[1] + k - (window_size - 1) // 2
        square_sum = tx.sum(
            x[replace_item(index, 1, channel)] ** 2, k, where=(channel >= 0) & (channel < get_extent(x, 1))
        )
        base = convert_coefficient(bias, square_sum) + alpha / window_size * square_sum
        # The default beta of 0.75 needs only square roots, which are hardware instructions.
        return x[index] / (tx.sqrt(base) * tx.sqrt(tx.sqrt(base)) if beta == 0.75 else base**beta)

    return define_tensor(x.shape, compute_element, name)
