"""Validates shapes, and implements NumPy's rules for broadcasting and basic indexing."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from numbers import Integral
from typing import SupportsIndex

import numpy as np

from texpr.errors import DefinitionError
from texpr.ir.dtypes import INT64
from texpr.ir.expr import ONE, ZERO, Buffer, Node, create_const, create_select, get_loop_variables
from texpr.ir.printer import format_expression
from texpr.ir.simplify import create_ceil_div, simplify_node
from texpr.ir.stage import Precondition
from texpr.lang.masked import check_not_masked
from texpr.lang.scalar import Expr, OperatorMixin, Scalar, ScalarLike, as_expr
from texpr.lang.size_conditions import decide_condition
from texpr.lang.size_sympy import is_sympy
from texpr.limits import MAX_ELEMENTS, MAX_EXTENT, MAX_RANK

Shape = tuple[Node, ...]


def format_shape(shape: Shape) -> str:
    return f"({', '.join(map(format_expression, shape))}{',' * (len(shape) == 1)})"


def as_extent(value: object, description: str) -> Node:
    """Return `value` as a node that depends only on sizes. `description` identifies it in error messages."""
    is_scalar = isinstance(value, Integral | OperatorMixin) or is_sympy(value)
    if isinstance(value, int) and not 0 <= value <= MAX_EXTENT:
        raise DefinitionError(f"{description} has extent {value}; an extent must be from 0 to the limit of 2**48")
    if is_scalar and not isinstance(value, bool) and (extent := as_expr(value)).ir_dtype.is_integer:
        node = simplify_node(extent.node.cast(INT64))
        if node.is_const and not isinstance(value, int):
            return as_extent(node.integer_value, description)
        if not node.has_load and not get_loop_variables(node):
            return node
    raise DefinitionError(
        f"{description} has extent {value!r}; an extent must be an integer or an integer expression of tx.size symbols."
        " For a variable bound, use the maximum extent and a where= condition"
    )


def as_shape(shape: object, description: str) -> Shape:
    check_not_masked(shape, f"the shape of {description}")
    dimensions = list(shape) if isinstance(shape, Sequence | np.ndarray) else [shape]
    if len(dimensions) > MAX_RANK:
        raise DefinitionError(f"{description} has {len(dimensions)} axes; the limit is {MAX_RANK}")
    extents = tuple(as_extent(extent, f"axis {dim} of {description}") for dim, extent in enumerate(dimensions))
    if math.prod(extent.integer_value or 1 for extent in extents if extent.is_const) > MAX_ELEMENTS:
        raise DefinitionError(f"{description} has shape {format_shape(extents)}; the limit is 2**56 elements")
    return extents


def is_broadcast(extent: Node, target_extent: Node) -> bool:
    """Return whether an axis of `extent` is read at index 0 for every index in `range(target_extent)`.

    Only the constant 1 and symbolic extents that never exceed 1, such as the `min(n, 1)` of `x[:1]`, broadcast.
    """
    if extent is target_extent or extent.is_const or target_extent is ONE:
        return extent is ONE
    return decide_condition(extent <= 1) is True and not decide_condition(extent.eq(target_extent))


def is_broadcast_extent(extent: ScalarLike, target_extent: ScalarLike) -> bool:
    """Return `is_broadcast(extent, target_extent)` for the ints and sizes of `Tensor.shape`."""
    return is_broadcast(*(as_expr(value).node.cast(INT64) for value in (extent, target_extent)))


def get_broadcast_condition(extent: ScalarLike, target_extent: ScalarLike) -> Expr:
    """Return the condition on sizes for `extent` to broadcast to `target_extent`."""
    value = as_expr(extent)
    return (
        (value == target_extent) | (value == 1)
        if is_broadcast_extent(extent, target_extent)
        else value == target_extent
    )


def _join_extents(a: Node, b: Node) -> Node:
    """Return the extent that `a` and `b` broadcast to, assuming that they are compatible."""
    if not is_broadcast(a, b):
        return a
    return simplify_node(a.min(b)) if is_broadcast(b, a) else b


def broadcast_shapes(buffers: Sequence[Buffer]) -> tuple[Shape, list[Precondition]]:
    """Return the common shape of `buffers`, and the conditions for them to broadcast to it."""
    shape, preconditions = [], []
    for dim in range(-max(len(buffer.shape) for buffer in buffers), 0):
        non_unit_buffers = [buffer for buffer in buffers if len(buffer.shape) >= -dim and buffer.shape[dim] is not ONE]
        common_extent = (
            reduce(_join_extents, (buffer.shape[dim] for buffer in non_unit_buffers)) if non_unit_buffers else ONE
        )
        shape.append(common_extent)
        reference_buffer = next((buffer for buffer in non_unit_buffers if buffer.shape[dim] is common_extent), None)
        for other_buffer in non_unit_buffers:
            if reference_buffer is not None and (extent := other_buffer.shape[dim]) is not common_extent:
                operands_text = " and ".join(
                    f"{buffer.name} {format_shape(buffer.shape)}" for buffer in (reference_buffer, other_buffer)
                )
                message = (
                    f"cannot broadcast {operands_text}:"
                    f" their extents along axis {dim} must be equal, or one be fixed at 1"
                )
                is_equal = common_extent.eq(extent)
                is_compatible = is_equal | extent.eq(1) if is_broadcast(extent, common_extent) else is_equal
                preconditions.append(Precondition(is_compatible, message))
    return tuple(shape), preconditions


def _get_integer_literal(key: object) -> int | None:
    """Return a Python or NumPy integer, or a 0-d integer array, as an int."""
    if isinstance(key, np.ndarray) and not key.ndim:
        check_not_masked(key, "an index")
        key = key[()]
    return int(key) if isinstance(key, Integral) else None


def convert_index(buffer: Buffer, dim: int, key: object) -> Node:
    """Return `key` as an index into axis `dim` of `buffer`.

    A negative literal, or a negative value of a 0-d tensor, is relative to the end of the axis.
    """
    literal = _get_integer_literal(key)
    if literal is not None and abs(literal) > MAX_ELEMENTS:
        raise _create_index_error(buffer, dim, literal)
    index, extent = as_expr(key), buffer.shape[dim]
    if not index.ir_dtype.is_integer:
        raise DefinitionError(
            f"axis {dim} of {buffer.name} is indexed by {index}, which is {index.ir_dtype};"
            " an index must be an integer. Divide with //, or convert with .astype('int64')"
        )
    if literal is not None and literal < 0:
        return simplify_node(extent + literal)
    node = index.node.cast(INT64)
    if _is_tensor(key) and index.ir_dtype.kind == "int":
        return create_select((node < 0) & (node >= -extent), node + extent, node)
    return node


def _is_tensor(key: object) -> bool:
    return isinstance(key, OperatorMixin) and not isinstance(key, Scalar)


def _create_index_error(buffer: Buffer, dim: int, index: int) -> DefinitionError:
    extent = format_expression(buffer.shape[dim])
    return DefinitionError(f"the index {index} is out of bounds: axis {dim} of {buffer.name} has extent {extent}")


def is_index(key: object) -> bool:
    """Return whether `key` is an index, as opposed to a slice, None or `...`."""
    return not (key is None or key is Ellipsis or isinstance(key, slice))


def expand_ellipsis(buffer: Buffer, keys: Sequence[object]) -> list[object]:
    """Return `keys` with an explicit full slice for each axis of `buffer` that they omit or cover with `...`."""
    indexed_axis_count = sum(key is not None and key is not Ellipsis for key in keys)
    ellipsis_indices = [key_index for key_index, key in enumerate(keys) if key is Ellipsis]
    if indexed_axis_count > len(buffer.shape) or len(ellipsis_indices) > 1:
        raise DefinitionError(
            f"too many indices for {buffer.name}, of shape {format_shape(buffer.shape)}:"
            f" got {indexed_axis_count} indices and {len(ellipsis_indices)} ellipses"
        )
    ellipsis_index = ellipsis_indices[0] if ellipsis_indices else len(keys)
    return [
        *keys[:ellipsis_index],
        *[slice(None)] * (len(buffer.shape) - indexed_axis_count),
        *keys[ellipsis_index + 1 :],
    ]


def compute_view(
    buffer: Buffer, keys: Sequence[object], preconditions: list[Precondition]
) -> tuple[Shape, Callable[[Sequence[Node]], list[Node]]]:
    """Return the shape of `buffer[keys]`, and a function that maps its indices to indices of `buffer`.

    Conditions on symbolic slice bounds are appended to `preconditions`.
    """
    shape: list[Node] = []
    axis_mappings: list[tuple[Node, int, int]] = []  # Each axis of `buffer` has a (start, step, result axis) tuple.
    for key in expand_ellipsis(buffer, keys):
        if key is None:
            shape.append(ONE)
        elif isinstance(key, slice):
            start, step, slice_extent = _resolve_slice(buffer, len(axis_mappings), key, preconditions)
            axis_mappings.append((start, step, len(shape)))
            shape.append(slice_extent)
        else:
            _check_literal_index(buffer, len(axis_mappings), key)
            axis_mappings.append((_convert_invariant_index(buffer, len(axis_mappings), key), 0, 0))
    return tuple(shape), lambda indices: [
        start + indices[dim] * step if step else start for start, step, dim in axis_mappings
    ]


def _check_literal_index(buffer: Buffer, dim: int, key: object) -> None:
    extent, literal = buffer.shape[dim], _get_integer_literal(key)
    if literal is not None and extent.is_const and not -extent.integer_value <= literal < extent.integer_value:
        raise _create_index_error(buffer, dim, literal)


def _convert_invariant_index(buffer: Buffer, dim: int, key: object) -> Node:
    index = convert_index(buffer, dim, key)
    if get_loop_variables(index):
        raise DefinitionError(
            f"{buffer.name} has shape {format_shape(buffer.shape)}, so with the computed index"
            f" {format_expression(index)}"
            f" it needs an index for each of its {len(buffer.shape)} axes, and no slice\n"
            "  To reduce a row or a window, index it with a tx.reduce_axis and apply a reduction such as tx.sum."
        )
    return index


def _get_slice_literal(value: object) -> int | None:
    """Return a constant slice bound or step as an int, or None.

    Under `jit`, `operator.index` reads the value of a NumPy integer argument.
    """
    if _is_tensor(value) and isinstance(value, SupportsIndex):
        with suppress(TypeError):
            return operator.index(value)
    return _get_integer_literal(value)


def _resolve_slice(buffer: Buffer, dim: int, key: slice, preconditions: list[Precondition]) -> tuple[Node, int, Node]:
    extent, step = buffer.shape[dim], 1 if key.step is None else _get_slice_literal(key.step)
    if not step:
        raise DefinitionError(
            f"a slice of axis {dim} of {buffer.name} requires a nonzero integer step, got {key.step!r}"
        )
    min_bound, max_bound = (ZERO, extent) if step > 0 else (create_const(-1), extent - 1)

    def clamp_bound(bound: object, default_bound: Node) -> Node:
        if bound is None:
            return default_bound
        if (literal := _get_slice_literal(bound)) is not None:
            bound = max(-MAX_EXTENT - 1, min(literal, MAX_EXTENT))
        index = _convert_invariant_index(buffer, dim, bound)
        if index.has_load:
            raise DefinitionError(
                f"a slice of {buffer.name} cannot depend on data, got the bound {format_expression(index)};"
                " use tx.compute"
            )
        if not isinstance(bound, Integral) and (index := simplify_node(index)).lo < 0:
            # The sign of the bound is fixed at definition time, so that the index remains affine.
            is_from_end = index.hi <= 0
            sign_text = "negative" if is_from_end else "at least 0"
            message = f"the slice bound {format_expression(index)} on axis {dim} of {buffer.name} must be {sign_text}"
            preconditions.append(Precondition((index < 0 if is_from_end else index >= 0) | extent.eq(0), message))
            index = index + extent if is_from_end else index
        return index.max(min_bound).min(max_bound)

    start, stop = (
        clamp_bound(key.start, min_bound if step > 0 else max_bound),
        clamp_bound(key.stop, max_bound if step > 0 else min_bound),
    )
    distance = stop - start if step > 0 else start - stop
    if abs(step) > MAX_EXTENT:  # The slice has at most one element, and `distance + abs(step)` could overflow.
        return simplify_node(start), 1, simplify_node(distance.min(1).max(0))
    return simplify_node(start), step, simplify_node(create_ceil_div(distance, abs(step)).max(0))
