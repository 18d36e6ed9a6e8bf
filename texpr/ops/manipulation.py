"""Data movement operators, which rearrange elements without changing their values."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import accumulate
from numbers import Integral
from typing import SupportsIndex

import numpy as np

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, ShapeLike, Tensor, TensorLike
from texpr.lang.dispatch import register_operator
from texpr.lang.inplace import mark_as_view
from texpr.lang.scalar import as_expr, is_axis
from texpr.lang.shapes import get_broadcast_condition, is_broadcast_extent
from texpr.lang.sizes import is_same_extent, is_same_shape
from texpr.lang.tensor import IntegersLike, PreconditionPairs, as_tensor, slice_tensor
from texpr.limits import MAX_EXTENT
from texpr.ops.axes import (
    IndexValue,
    convert_to_builtin,
    convert_to_list,
    define_tensor,
    get_extent,
    is_float,
    normalize_axes,
    normalize_axis,
    replace_item,
    validate_shape,
)
from texpr.ops.creation import convert_fill_value, require_representable


def flatten_index(index: Sequence[IndexValue], shape: Sequence[IndexValue]) -> IndexValue:
    flat_index: IndexValue = 0
    for coordinate, extent in zip(index, shape):
        flat_index = coordinate + flat_index * extent
    return flat_index


def unravel_index(flat_index: IndexValue, shape: Sequence[IndexValue]) -> list[IndexValue]:
    index = []
    for extent in shape[:0:-1]:
        index.append(flat_index % extent)
        flat_index = flat_index // extent
    return [flat_index, *index[::-1]][: len(shape)]


def broadcast_index(x: Tensor, index: Sequence[IndexValue]) -> tuple[Expr | int, ...]:
    index_extent_pairs = zip(map(as_expr, index[len(index) - x.ndim :]), x.shape)
    return tuple(0 if is_broadcast_extent(n, i.extent if is_axis(i) else n) else i for i, n in index_extent_pairs)


def require_broadcastable(x: Tensor, shape: Sequence[IndexValue], name: str) -> PreconditionPairs:
    message = f"{name} cannot broadcast {x} to {tuple(shape)}: each extent must match, or be 1"
    yield as_expr(x.ndim) <= len(shape), message
    for extent, target_extent in zip(x.shape[::-1], shape[::-1]):
        if not is_same_extent(extent, 1):
            yield get_broadcast_condition(extent, target_extent), message


@register_operator
@mark_as_view
def reshape(x: TensorLike, shape: ShapeLike, name: str | None = None) -> Tensor:
    """Return the elements of `x`, in row-major order, as a tensor of `shape`.

    `shape` must have as many elements as `x`. One extent may be -1, and is then inferred from the others.
    """
    x, name = as_tensor(x), name or "reshape"
    shape = convert_to_list(shape)
    validate_shape([extent for extent in shape if not (isinstance(extent, int) and extent == -1)], name)
    message = f"cannot reshape {x} to {tuple(shape)}: the element counts differ"
    if inferred_dims := [dim for dim, extent in enumerate(shape) if is_same_extent(extent, -1)]:
        known_element_count = math.prod(extent for dim, extent in enumerate(shape) if dim not in inferred_dims)
        if len(inferred_dims) > 1 or is_same_extent(known_element_count, 0):
            raise DefinitionError(f"cannot reshape {x} to shape={tuple(shape)}: the extent for -1 is ambiguous")
        shape[inferred_dims[0]] = math.prod(x.shape) // known_element_count
    # Leading and trailing axes common to both shapes are indexed directly, which is affine even for symbolic extents.
    min_rank = min(x.ndim, len(shape))
    leading_rank = next((d for d in range(min_rank) if not is_same_extent(x.shape[d], shape[d])), min_rank)
    trailing_rank = next(
        (d for d in range(min_rank - leading_rank) if not is_same_extent(x.shape[-1 - d], shape[-1 - d])),
        min_rank - leading_rank,
    )

    def compute_element(*index: Expr) -> Expr:
        reshaped_dims = slice(leading_rank, len(shape) - trailing_rank)
        inner_index = unravel_index(
            flatten_index(index[reshaped_dims], shape[reshaped_dims]), x.shape[leading_rank : x.ndim - trailing_rank]
        )
        return x[(*index[:leading_rank], *inner_index, *index[reshaped_dims.stop :])]

    return define_tensor(shape, compute_element, name, [(as_expr(math.prod(x.shape)) == math.prod(shape), message)])


def select_axis_or_flatten(x: TensorLike, axis: SupportsIndex | None, name: str) -> tuple[Tensor, int]:
    """Return `x` and the non-negative index of `axis`. As in NumPy, `x` is flattened if it is 0-d or `axis` is None."""
    x = as_tensor(x)
    if axis is None or not x.ndim:
        x = reshape(x, [-1], f"{name}.flat")
    return x, normalize_axis(x, 0 if axis is None else axis)


@register_operator
@mark_as_view
def transpose(x: TensorLike, axes: IntegersLike | None = None, name: str | None = None) -> Tensor:
    """Permute the axes of `x`, so that axis `d` of the result is axis `axes[d]` of `x`.

    If `axes` is None, the order of the axes is reversed.
    """
    x = as_tensor(x)
    axis_order = (
        list(range(x.ndim))[::-1] if axes is None else [normalize_axis(x, dim) for dim in convert_to_list(axes)]
    )
    if sorted(axis_order) != list(range(x.ndim)):
        raise DefinitionError(f"cannot transpose {x} with axes={axes}: each axis must occur exactly once")
    shape = [x.shape[dim] for dim in axis_order]
    return define_tensor(
        shape, lambda *index: x[tuple(index[axis_order.index(d)] for d in range(x.ndim))], name or "transpose"
    )


@mark_as_view
def broadcast_to(x: TensorLike, shape: ShapeLike, name: str | None = None) -> Tensor:
    """Broadcast `x` to `shape`, by repeating it along new leading axes and along its axes of extent 1."""
    x, name = as_tensor(x), name or "broadcast_to"
    shape = validate_shape(shape, name)
    if x.ndim > len(shape):
        raise DefinitionError(f"{name}: shape must have at least the {x.ndim} axes of {x}, got shape={tuple(shape)}")
    return define_tensor(
        shape, lambda *index: x[broadcast_index(x, index)], name, require_broadcastable(x, shape, name)
    )


def flip(x: TensorLike, axis: IntegersLike | None = None, name: str | None = None) -> Tensor:
    """Reverse the order of the elements of `x` along `axis`: an integer, a tuple of integers, or None for all axes."""
    x = as_tensor(x)
    dims = normalize_axes(x, axis)
    return slice_tensor(x, [slice(None, None, -1 if dim in dims else 1) for dim in range(x.ndim)], name or "flip")


def roll(
    x: TensorLike, shift: TensorLike | Sequence[ExprLike], axis: IntegersLike | None = None, name: str | None = None
) -> Tensor:
    """Shift the elements of `x` cyclically by `shift` positions along `axis`.

    `shift` and `axis` may each be a sequence; a single value is paired with every entry of the other. If `axis` is
    None, `x` is flattened, shifted and restored to its shape. A shift may be a 0-d integer tensor or an expression,
    which is evaluated at run time.
    """
    x, name = as_tensor(x), name or "roll"
    if axis is None:
        return reshape(roll(reshape(x, -1, f"{name}.flat"), shift, 0, f"{name}.rolled"), x.shape, name)
    shifts, dims = _list_shifts(shift), [normalize_axis(x, dim) for dim in convert_to_list(axis)]
    if len(shifts) == 1:
        shifts *= len(dims)
    if len(dims) == 1:
        dims *= len(shifts)
    if len(shifts) != len(dims):
        raise DefinitionError(
            f"{name} of {x.name} requires one shift, or one for each entry of axis={axis}, got shift={shift}"
        )
    offsets = [_reduce_shift(axis_shift, get_extent(x, dim), name) for axis_shift, dim in zip(shifts, dims)]

    def compute_element(*index: Expr) -> Expr:
        for offset, dim in zip(offsets, dims):
            index = replace_item(index, dim, (index[dim] - offset) % get_extent(x, dim))
        return x[index]

    return define_tensor(x.shape, compute_element, name)


def _list_shifts(shift: object) -> list[object]:
    """Convert `shift` to a list like `convert_to_list`, but keep tensors as run-time values."""
    if isinstance(shift, Tensor):
        return list(shift) if shift.ndim else [shift]
    if isinstance(shift, list | tuple):
        return [
            axis_shift if isinstance(axis_shift, Tensor) else convert_to_builtin(axis_shift) for axis_shift in shift
        ]
    return list(convert_to_list(shift))


def _reduce_shift(shift: object, extent: Expr, name: str) -> Expr | int:
    """Return an offset congruent to `shift` modulo `extent`, which an index can subtract without overflow."""
    if isinstance(shift, int):
        if abs(shift) <= MAX_EXTENT:
            return shift
        high_bits, low_bits = divmod(shift, 2**14)  # A remainder below 2**48 times 2**14 fits in int64.
        return (_reduce_shift(high_bits, extent, name) * 2**14 + low_bits) % extent
    value = as_expr(shift)
    if is_float(value):
        raise DefinitionError(f"{name}: shift must be an integer, got {shift}")
    if not value.node.has_load:
        return value
    compute_dtype = "uint64" if value.dtype == np.uint64 else "int64"
    return (value.astype(compute_dtype) % extent.astype(compute_dtype)).astype("int64")


def tile(x: TensorLike, reps: ShapeLike, name: str | None = None) -> Tensor:
    """Repeat `x` `reps[d]` times along each axis `d`.

    The entries of `reps` are non-negative integers or symbolic sizes. If `reps` and `x.shape` differ in length, the
    shorter is padded with leading ones.
    """
    x, name = as_tensor(x), name or "tile"
    reps = convert_to_list(reps)
    if not all(
        isinstance(repeat_count, tx.Size) or (isinstance(repeat_count, int) and repeat_count >= 0)
        for repeat_count in reps
    ):
        raise DefinitionError(f"{name} of {x.name} got reps={reps}; reps must be non-negative integers")
    extents, reps = [1] * (len(reps) - x.ndim) + list(x.shape), [1] * (x.ndim - len(reps)) + reps

    def compute_element(*index: Expr) -> Expr:
        input_index = [
            i if is_same_extent(repeat_count, 1) else i % extent
            for i, extent, repeat_count in zip(index, extents, reps)
        ]
        return x[tuple(input_index[len(index) - x.ndim :])]

    preconditions = [
        (repeat_count >= 0, f"{name}: reps must be at least 0, got {repeat_count}")
        for repeat_count in reps
        if isinstance(repeat_count, tx.Size)
    ]
    return define_tensor(
        [extent * repeat_count for extent, repeat_count in zip(extents, reps)], compute_element, name, preconditions
    )


def _convert_join_operands(tensors: object, name: str, common_property: str) -> list[Tensor]:
    operands = [as_tensor(x) for x in tensors] if isinstance(tensors, Iterable) else []
    if not operands or any(x.ndim != operands[0].ndim for x in operands):
        raise DefinitionError(
            f"{name} requires a list of one or more tensors with the same {common_property},"
            f" got tensors={operands or tensors}"
        )
    return operands


def concatenate(tensors: Sequence[TensorLike], axis: SupportsIndex = 0, name: str | None = None) -> Tensor:
    """Join `tensors` along the existing axis `axis`.

    The tensors must have the same rank, and equal extents on all other axes. Their dtypes are promoted to a common one.
    """
    name = name or "concatenate"
    operands = _convert_join_operands(tensors, name, "rank")
    first_operand, dim = operands[0], normalize_axis(operands[0], axis)
    start_indices = [0, *accumulate(x.shape[dim] for x in operands)]
    preconditions = [
        (
            get_extent(x, d) == get_extent(first_operand, d),
            f"cannot concatenate {first_operand} and {x}: they differ along axis {d}",
        )
        for x in operands
        for d in range(x.ndim)
        if d != dim
    ]

    # Promotion is not associative. With the floats first, int16, uint16 and float32 give float32, as in NumPy.
    dtypes = dict.fromkeys(x.dtype for x in sorted(operands, key=is_float, reverse=True))
    dtype = reduce(operator.add, (as_expr(operand_dtype.type(0)) for operand_dtype in dtypes)).dtype

    def select_operand(index: Sequence[Expr], start_operand_index: int, stop_operand_index: int) -> Expr:
        if stop_operand_index - start_operand_index == 1:
            value = operands[start_operand_index][
                replace_item(index, dim, index[dim] - start_indices[start_operand_index])
            ]
            return value.astype(dtype) if len(dtypes) > 2 else value
        middle_operand_index = (start_operand_index + stop_operand_index) // 2
        return tx.where(
            index[dim] < start_indices[middle_operand_index],
            select_operand(index, start_operand_index, middle_operand_index),
            select_operand(index, middle_operand_index, stop_operand_index),
        )

    return define_tensor(
        replace_item(first_operand.shape, dim, start_indices[-1]),
        lambda *index: select_operand(index, 0, len(operands)),
        name,
        preconditions,
    )


def stack(tensors: Sequence[TensorLike], axis: SupportsIndex = 0, name: str | None = None) -> Tensor:
    """Join `tensors`, which must have the same shape, along a new axis at index `axis` of the result."""
    name = name or "stack"
    operands = _convert_join_operands(tensors, name, "shape")
    subscripts = [*[slice(None)] * normalize_axis(operands[0], axis, operands[0].ndim + 1), None]
    return concatenate([slice_tensor(x, subscripts, f"{name}.part") for x in operands], axis, name)


def _reflect_index(i: Expr, period: Expr, index_sum: Expr) -> Expr:
    return tx.minimum(i % period, index_sum - i % period)


_PAD_INDEX_FUNCTIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "edge": lambda i, n: i,
    "wrap": lambda i, n: i % n,
    "reflect": lambda i, n: _reflect_index(i, 2 * n - 2, 2 * n - 2),
    "symmetric": lambda i, n: _reflect_index(i, 2 * n, 2 * n - 1),
}


def pad(
    x: TensorLike,
    pad_width: ShapeLike | Sequence[ShapeLike],
    mode: str = "constant",
    constant_values: ExprLike = 0,
    name: str | None = None,
) -> Tensor:
    """Pad each axis of `x` at both ends.

    `pad_width` is one non-negative width for all sides, one (before, after) pair for all axes, or a pair for each axis.
    `mode` is `"constant"`, `"edge"`, `"wrap"`, `"reflect"` or `"symmetric"`, as in `numpy.pad`. In constant mode, the
    scalar `constant_values` fills all sides, and must be in the range of the dtype of `x`.
    """
    x, name = as_tensor(x), name or "pad"
    if mode != "constant" and mode not in _PAD_INDEX_FUNCTIONS:
        raise DefinitionError(f"{name}: mode must be one of constant, {', '.join(_PAD_INDEX_FUNCTIONS)}, got {mode!r}")
    try:
        widths = np.broadcast_to(np.array(convert_to_builtin(pad_width), dtype=object), (x.ndim, 2)).tolist()
    except ValueError:
        raise DefinitionError(
            f"{name} of {x} requires an integer, a pair, or a pair per axis, got pad_width={pad_width}"
        ) from None
    if not all(as_expr(width).dtype.kind in "iu" for width_pair in widths for width in width_pair):
        raise DefinitionError(f"{name} of {x.name} requires integer widths, got pad_width={pad_width}")
    if any(isinstance(width, int) and width > MAX_EXTENT for width_pair in widths for width in width_pair):
        raise DefinitionError(f"{name}: pad_width {pad_width} exceeds the limit of 2**48 for an extent")
    if isinstance(constant_values, Sequence) or getattr(constant_values, "ndim", 0) > 0:
        raise DefinitionError(
            f"{name} of {x.name} takes one constant value, got constant_values={constant_values};"
            " call pad once for each value"
        )
    fill_value = convert_fill_value(constant_values, x.dtype, f"{name}: constant_values")
    padded_dims = [dim for dim, width_pair in enumerate(widths) if not is_same_shape(width_pair, [0, 0])]
    preconditions = [
        (as_expr(w) >= 0, f"{name} of {x.name} has the negative width {w}") for width_pair in widths for w in width_pair
    ]
    preconditions += require_representable(as_expr(constant_values), x.dtype, f"{name}: constant_values")

    def compute_element(*index: Expr) -> Expr:
        input_index: list[Expr] = [i - pad_before for i, (pad_before, _) in zip(index, widths)]
        is_in_bounds = as_expr(True)
        for dim in padded_dims:
            i, n = input_index[dim], get_extent(x, dim)
            if mode == "constant":
                is_in_bounds = is_in_bounds & (i >= 0) & (i < n)
            else:
                input_index[dim] = tx.clip(_PAD_INDEX_FUNCTIONS[mode](i, n), 0, n - 1)
        return tx.where(is_in_bounds, x[tuple(input_index)], fill_value)

    return define_tensor(
        [n + pad_before + pad_after for n, (pad_before, pad_after) in zip(x.shape, widths)],
        compute_element,
        name,
        preconditions,
    )


def _define_triangular_tensor(x: TensorLike, k: ExprLike, is_in_triangle: Callable[..., Expr], name: str) -> Tensor:
    x = as_tensor(x)
    if isinstance(k, Integral) and abs(int(k)) > MAX_EXTENT:
        k = MAX_EXTENT if int(k) > 0 else -MAX_EXTENT  # No diagonal offset exceeds MAX_EXTENT in magnitude.
    if x.ndim < 2:
        raise DefinitionError(f"{name}: x must have at least 2 axes, got {x}")
    return define_tensor(
        x.shape, lambda *index: tx.where(is_in_triangle(index[-1] - index[-2], k), x[index], x.dtype.type(0)), name
    )


def tril(x: TensorLike, k: ExprLike = 0, name: str | None = None) -> Tensor:
    """Return `x` with zeros above the `k`-th diagonal of its last two axes.

    `k` is 0 for the main diagonal and positive above it. It may be a 0-d tensor, which is read at run time.
    """
    return _define_triangular_tensor(x, k, operator.le, name or "tril")


def triu(x: TensorLike, k: ExprLike = 0, name: str | None = None) -> Tensor:
    """Return `x` with zeros below the `k`-th diagonal of its last two axes.

    `k` is 0 for the main diagonal and positive above it. It may be a 0-d tensor, which is read at run time.
    """
    return _define_triangular_tensor(x, k, operator.ge, name or "triu")
