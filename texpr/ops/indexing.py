"""Operators with data-dependent indices: gathers, scatters and masking."""

import math
from collections.abc import Sequence
from typing import SupportsIndex

import numpy as np

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, Tensor, TensorLike
from texpr.lang.gather import normalize_negative_index
from texpr.lang.scalar import as_expr
from texpr.lang.shapes import is_broadcast_extent
from texpr.lang.sizes import is_same_shape
from texpr.lang.sort_scatter import create_scatter
from texpr.lang.tensor import ExtentLike, IntegersLike, as_tensor
from texpr.ops.axes import define_tensor, get_extent, is_float, normalize_axis, replace_item
from texpr.ops.creation import check_representable, full, zeros
from texpr.ops.manipulation import (
    broadcast_index,
    flatten_index,
    require_broadcastable,
    reshape,
    select_axis_or_flatten,
)

type IndicesLike = TensorLike | Sequence[IntegersLike]


def _convert_indices(indices: IndicesLike, name: str) -> Tensor:
    tensor = as_tensor(list(indices) if isinstance(indices, tuple | range) else indices)
    if isinstance(indices, Sequence) and tensor.buffer.element_count == 0:
        return tx.constant(np.zeros(tensor.shape, "int64"))  # An empty list does not determine a dtype.
    if tensor.dtype.kind not in "iu":
        raise DefinitionError(f"{name}: indices must be integers, got {tensor}; convert them with .astype")
    return tensor


def take(x: TensorLike, indices: IndicesLike, axis: SupportsIndex | None = None, name: str | None = None) -> Tensor:
    """Gather the elements of `x` at the integer `indices` along `axis`.

    The axes of `indices` replace `axis` in the result. If `axis` is None, `x` is flattened first. A negative index
    counts from the end, and an index that is out of range raises `BoundsError`.
    """
    x, name = as_tensor(x), name or "take"
    indices = _convert_indices(indices, name)
    x, dim = select_axis_or_flatten(x, axis, name)
    end_dim = dim + indices.ndim

    def compute_element(*index: Expr) -> Expr:
        return x[
            (*index[:dim], normalize_negative_index(indices[index[dim:end_dim]], get_extent(x, dim)), *index[end_dim:])
        ]

    return define_tensor((*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :]), compute_element, name)


def take_along_axis(
    x: TensorLike, indices: IndicesLike, axis: SupportsIndex | None = -1, name: str | None = None
) -> Tensor:
    """Gather from each 1-D slice of `x` along `axis` the elements at the matching slice of `indices`.

    `indices` is an integer tensor with the rank of `x`, and the axes other than `axis` broadcast. If `axis` is None,
    `x` is flattened first. A negative index counts from the end, and an index that is out of range raises
    `BoundsError`.
    """
    x, name = as_tensor(x), name or "take_along_axis"
    indices = _convert_indices(indices, name)
    if axis is None:
        return take(x, indices, None, name)
    if indices.ndim != x.ndim:
        raise DefinitionError(f"{name}: indices.ndim must equal x.ndim, got indices={indices} and x={x}")
    dim = normalize_axis(x, axis)
    shape = [n if d != dim and is_broadcast_extent(m, n) else m for d, (n, m) in enumerate(zip(x.shape, indices.shape))]

    def compute_element(*index: Expr) -> Expr:
        gathered_index = normalize_negative_index(indices[broadcast_index(indices, index)], get_extent(x, dim))
        return x[replace_item(broadcast_index(x, index), dim, gathered_index)]

    return define_tensor(
        shape, compute_element, name, require_broadcastable(x, replace_item(shape, dim, x.shape[dim]), name)
    )


def _convert_updates(updates: TensorLike, x: Tensor, name: str) -> Tensor:
    """Return `updates` as a tensor, after checking that constant values fit in the dtype of `x`."""
    tensor = as_tensor(updates)
    if isinstance(updates, list) and tensor.dtype == np.float32 and x.dtype != np.float32:
        tensor = tx.constant(np.array(updates))  # `as_tensor` has rounded the Python floats to float32.
    if tensor.buffer.is_constant and tensor.dtype != x.dtype:
        values = tensor.buffer.constant_data
        values = values[np.isfinite(values)] if is_float(x) else values
        for value in (values.min(), values.max()) if values.size else ():
            check_representable(value.item(), x.dtype, f"{name}: the update")
    return tensor


def _define_scatter(
    x: TensorLike, indices: IndicesLike, updates: TensorLike, axis: SupportsIndex, is_accumulating: bool, name: str
) -> Tensor:
    x, indices = as_tensor(x), _convert_indices(indices, name)
    updates = _convert_updates(updates, x, name)
    if not x.ndim == indices.ndim == updates.ndim:
        raise DefinitionError(
            f"{name}: x, indices and updates must have the same rank, got {x}, {indices} and {updates}"
        )
    return create_scatter(x, indices, updates, normalize_axis(x, axis), is_accumulating, name)


def scatter(
    x: TensorLike, indices: IndicesLike, updates: TensorLike, axis: SupportsIndex = 0, name: str | None = None
) -> Tensor:
    """Return a copy of `x` with `updates` written at `indices` along `axis`, as ONNX's ScatterElements does.

    `x`, `indices` and `updates` have the same rank. For a matrix and `axis=0`, `updates[i, j]` is written to the
    element `[indices[i, j], j]`. If several updates have the same destination, the result is the last one. A negative
    index counts from the end, and an index that is out of range raises `BoundsError`.
    """
    return _define_scatter(x, indices, updates, axis, False, name or "scatter")


def scatter_add(
    x: TensorLike, indices: IndicesLike, updates: TensorLike, axis: SupportsIndex = 0, name: str | None = None
) -> Tensor:
    """Return a copy of `x` with `updates` added at `indices` along `axis`.

    The arguments are those of `scatter`. Updates that have the same destination accumulate.
    """
    return _define_scatter(x, indices, updates, axis, True, name or "scatter_add")


def bincount(x: TensorLike, length: ExtentLike, weights: TensorLike | None = None, name: str | None = None) -> Tensor:
    """Count the occurrences of each value of `range(length)` in the integer tensor `x`.

    If `weights`, which has the shape of `x`, is not None, each bin is the sum of the weights of its elements. The
    result has shape (length,). Its dtype is that of `weights` if that is a float dtype or uint64, and otherwise int64.
    A value of `x` outside `range(length)` raises `BoundsError`.
    """
    name = name or "bincount"
    x = _convert_indices(x, name)
    weights = full(x.shape, 1, name=f"{name}.ones") if weights is None else as_tensor(weights)
    if not is_same_shape(weights.shape, x.shape):
        raise DefinitionError(f"{name}: weights and x must have the same shape, got {weights} and {x}")
    # The bins are unsigned, so that a negative value is out of range instead of counting from the end.
    bin_indices, weights = (reshape(tensor, [-1], f"{name}.flat") for tensor in (x.astype("uint64"), weights))
    dtype = weights.dtype if is_float(weights) or weights.dtype == np.uint64 else np.dtype("int64")
    return scatter_add(zeros([length], dtype, f"{name}.zeros"), bin_indices, weights, 0, name)


def dropout(x: TensorLike, mask: TensorLike, name: str | None = None) -> Tensor:
    """Return `x` with zeros where the corresponding bit of `mask` is 0.

    `mask` is a uint8 tensor with one bit for each element of `x` in row-major order, least significant bit first. The
    remaining elements are not rescaled.
    """
    x, mask, name = as_tensor(x), as_tensor(mask), name or "dropout"
    if mask.dtype != np.uint8:
        raise DefinitionError(f"{name}: mask must be a uint8 tensor of packed bits, got {mask}")
    zero: np.generic = x.dtype.type(0)
    packed_bits = mask if mask.ndim == 1 else reshape(mask, [-1], f"{name}.mask")

    def compute_element(*index: Expr) -> Expr:
        flat_index = as_expr(flatten_index(index, x.shape))
        return tx.where((packed_bits[flat_index // 8] >> (flat_index % 8).astype("uint8")) & 1, x[index], zero)

    message = f"{name} needs a bit in {mask} for each element of {x}"
    return define_tensor(
        x.shape, compute_element, name, [(get_extent(packed_bits, 0) * 8 >= math.prod(x.shape), message)]
    )
