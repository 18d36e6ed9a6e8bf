"""Advanced indexing with integer arrays, under NumPy's rules."""

from collections.abc import Sequence

import numpy as np

from texpr.errors import DefinitionError
from texpr.ir.expr import Var
from texpr.lang.dispatch import register_operator
from texpr.lang.functions import where
from texpr.lang.scalar import Expr, create_index_expr
from texpr.lang.shapes import broadcast_shapes, expand_ellipsis, is_index
from texpr.lang.tensor import Tensor, as_tensor, create_tensor_from_nodes, load_broadcast_element, slice_tensor


def normalize_negative_index(index: Expr, extent: Expr) -> Expr:
    """Return `index + extent` for a negative `index`, and otherwise `index`.

    An index below `-extent` is unchanged, so that the bounds check reports its original value.
    """
    if index.dtype.kind == "u":
        return index
    return where((index < 0) & (index.astype("int64") >= -extent), index.astype("int64") + extent, index)


@register_operator
def gather_tensor(x: Tensor, subscript: Sequence[object]) -> Tensor:
    """Return `x[subscript]`, where some keys are arrays. The array and integer keys broadcast together."""
    keys = expand_ellipsis(x.buffer, subscript)
    index_tensors = {dim: _create_index_tensor(x, key) for dim, key in enumerate(keys) if is_index(key)}
    if not all(is_index(key) or _is_full_slice(key) for key in keys):
        x = slice_tensor(x, [slice(None) if is_index(key) else key for key in keys], "slice")
    index_shape, preconditions = broadcast_shapes([index.buffer for index in index_tensors.values()])
    sliced_shape = [extent for dim, extent in enumerate(x.buffer.shape) if dim not in index_tensors]
    # The broadcast axes replace the indexed axes if the indices are adjacent, and otherwise come first.
    key_indices = [key_index for key_index, key in enumerate(subscript) if is_index(key)]
    broadcast_start_dim = min(index_tensors) if key_indices[-1] - key_indices[0] < len(key_indices) else 0
    broadcast_stop_dim = broadcast_start_dim + len(index_shape)

    def compute_element(output_indices: Sequence[Var]) -> Expr:
        source_indices = [
            create_index_expr(node)
            for node in (*output_indices[:broadcast_start_dim], *output_indices[broadcast_stop_dim:])
        ]
        for dim, index in index_tensors.items():
            index_value = load_broadcast_element(index, output_indices[broadcast_start_dim:broadcast_stop_dim])
            source_indices.insert(dim, normalize_negative_index(index_value, create_index_expr(x.buffer.shape[dim])))
        return x[tuple(source_indices)]

    return create_tensor_from_nodes(
        (*sliced_shape[:broadcast_start_dim], *index_shape, *sliced_shape[broadcast_start_dim:]),
        compute_element,
        "gather",
        preconditions,
    )


def _is_full_slice(key: object) -> bool:
    return isinstance(key, slice) and key.start is None and key.stop is None and key.step is None


def _create_index_tensor(x: Tensor, key: object) -> Tensor:
    index = as_tensor(key)
    if isinstance(key, list) and index.buffer.element_count == 0:  # An empty list has no dtype.
        return as_tensor(np.zeros(index.shape, "int64"))
    if index.dtype.kind == "b":
        raise DefinitionError(
            f"{x.name} is indexed by a mask, so the result's shape would depend on data;"
            f" keep the shape with tx.where(mask, {x.name}, 0)"
        )
    if index.dtype.kind not in "iu":
        raise DefinitionError(
            f"{x.name} is indexed by {index}; an index tensor must have an integer dtype, so convert it with .astype"
        )
    return index
