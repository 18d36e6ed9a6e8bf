"""Converters for data movement operators."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from texpr import ops
from texpr.errors import DefinitionError
from texpr.lang import Tensor
from texpr.lang.tensor import slice_tensor
from texpr.onnx.node import Converter, NodeContext, get_constant_value
from texpr.onnx.tensors import get_static_shape
from texpr.ops.axes import normalize_axes, normalize_axis


def _index_axes(x: Tensor, subscripts: Mapping[int, object], name: str) -> Tensor:
    """Index `x` with `subscripts`, which maps dimensions to slices or integers. Other dimensions are unchanged."""
    return slice_tensor(x, [subscripts.get(dim, slice(None)) for dim in range(x.ndim)], name)


def _group_values_by_axis(
    x: Tensor, axes: Sequence[int], **per_axis_values: Sequence[int]
) -> dict[int, tuple[int, ...]]:
    normalize_axes(x, axes)  # This call raises if `axes` has a duplicate.
    for name, values in per_axis_values.items():
        if len(values) != len(axes):
            raise DefinitionError(f"{name} {values} must have an entry for each of the axes {list(axes)}")
    return {normalize_axis(x, axis): tuple(values) for axis, *values in zip(axes, *per_axis_values.values())}


def _translate_reshape(node: NodeContext) -> Tensor:
    x, shape = node.x, node.get_static_values("shape")
    if not node.attributes.get("allowzero"):
        if 0 in shape[x.ndim :]:
            raise DefinitionError(f"a 0 in the shape {shape} refers to an axis beyond the input rank {x.ndim}")
        shape = [extent or x.shape[dim] for dim, extent in enumerate(shape)]
    return ops.reshape(x, shape, node.name)


def _translate_flatten(node: NodeContext) -> Tensor:
    x = node.x
    split_dim = x.ndim if node["axis"] == x.ndim else normalize_axis(x, node["axis"])
    return ops.reshape(x, [math.prod(x.shape[:split_dim]), math.prod(x.shape[split_dim:])], node.name)


def _translate_squeeze(node: NodeContext) -> Tensor:
    x = node.x
    dims = normalize_axes(x, node.get_static_values("axes", [dim for dim, extent in enumerate(x.shape) if extent == 1]))
    if any(x.shape[dim] != 1 for dim in dims):
        raise DefinitionError(f"axes {dims} must have extent 1 in the input shape {x.shape}")
    return _index_axes(x, dict.fromkeys(dims, 0), node.name)


def _translate_unsqueeze(node: NodeContext) -> Tensor:
    x, axes = node.x, node.get_static_values("axes")
    rank = x.ndim + len(axes)
    dims = {normalize_axis(x, axis, rank) for axis in axes}
    if len(dims) < len(axes):
        raise DefinitionError(f"the axes {axes} contain a duplicate")
    return slice_tensor(x, [None if dim in dims else slice(None) for dim in range(rank)], node.name)


def _translate_split(node: NodeContext) -> list[Tensor]:
    x, chunk_count = node.x, node.attributes.get("num_outputs", node.output_count)
    dim = normalize_axis(x, node["axis"])
    extent = x.shape[dim]
    chunk_size = -(-extent // chunk_count)
    split_sizes = node.get_static_values("split") or [
        min(chunk_size, max(extent - output_index * chunk_size, 0)) for output_index in range(chunk_count)
    ]
    if len(split_sizes) != node.output_count or min(split_sizes) < 0 or sum(split_sizes) != extent:
        raise DefinitionError(
            f"the split sizes {split_sizes} must sum to the extent {extent},"
            f" with a non-negative size for each of the {node.output_count} outputs"
        )
    index_ranges = pairwise(accumulate(split_sizes, initial=0))
    return [
        _index_axes(x, {dim: slice(*index_range)}, node.format_stage_name(str(output_index)))
        for output_index, index_range in enumerate(index_ranges)
    ]


def _create_clamped_slice(extent: int, start: int, stop: int, step: int) -> slice:
    """Return the equivalent Python slice. Unlike Python, ONNX clamps the start of a backward slice to index 0."""
    if abs(step) > extent:
        step = (extent + 1) * (1 if step > 0 else -1)
    return slice(max(start, -extent) if step < 0 else start, stop, step)


def _translate_slice(node: NodeContext) -> Tensor:
    x, starts = node.x, node.get_static_values("starts")
    axes, steps = node.get_static_values("axes", range(len(starts))), node.get_static_values("steps", [1] * len(starts))
    bounds = _group_values_by_axis(x, axes, starts=starts, ends=node.get_static_values("ends"), steps=steps)
    return _index_axes(
        x,
        {dim: _create_clamped_slice(get_static_shape(x)[dim], *axis_bounds) for dim, axis_bounds in bounds.items()},
        node.name,
    )


def _crop_negative_pads(x: Tensor, pad_widths: Mapping[int, tuple[int, ...]], name: str) -> Tensor:
    """Return `x` without the elements that the negative entries of `pad_widths` remove."""
    index_ranges = {
        dim: (max(-pad_before, 0), x.shape[dim] + min(pad_after, 0))
        for dim, (pad_before, pad_after) in pad_widths.items()
        if min(pad_before, pad_after) < 0
    }
    if any(start > stop for start, stop in index_ranges.values()):
        raise DefinitionError(f"the negative pads {dict(pad_widths)} exceed the extents of the shape {x.shape}")
    return (
        _index_axes(x, {dim: slice(*index_range) for dim, index_range in index_ranges.items()}, name)
        if index_ranges
        else x
    )


def _translate_pad(node: NodeContext) -> Tensor:
    x, pads, mode = node.x, node.get_static_values("pads"), node["mode"]
    axes = node.get_static_values("axes", range(x.ndim))
    if len(pads) != 2 * len(axes):
        raise DefinitionError(f"pads {pads} must have a leading and a trailing width for each of the axes {list(axes)}")
    pad_widths = _group_values_by_axis(x, axes, leading_pads=pads[: len(axes)], trailing_pads=pads[len(axes) :])
    positive_widths = np.maximum([pad_widths.get(dim, (0, 0)) for dim in range(x.ndim)], 0).reshape(-1, 2)
    if mode != "constant":
        return ops.pad(
            _crop_negative_pads(x, pad_widths, node.format_stage_name("cropped")), positive_widths, mode, name=node.name
        )
    fill_value = node.get_scalar("constant_value" if node.version >= 11 else "value", 0)
    return _crop_negative_pads(
        ops.pad(x, positive_widths, mode, fill_value, node.name), pad_widths, node.format_stage_name("cropped")
    )


def _translate_expand(node: NodeContext) -> Tensor:
    return ops.broadcast_to(
        node.x, np.broadcast_shapes(node.x.shape, tuple(node.get_static_values("shape"))), node.name
    )


def _translate_tile(node: NodeContext) -> Tensor:
    if len(repeats := node.get_static_values("repeats")) != node.x.ndim:
        raise DefinitionError(f"repeats {repeats} must have an entry for each of the {node.x.ndim} input axes")
    return ops.tile(node.x, repeats, node.name)


def _translate_gather(node: NodeContext) -> Tensor:
    x, indices = node.inputs
    # A constant scalar index needs no run-time bounds check.
    if indices.ndim == 0 and (index := get_constant_value(indices)) is not None:
        return _index_axes(x, {normalize_axis(x, node["axis"]): int(index)}, node.name)
    return ops.take(x, indices, normalize_axis(x, node["axis"]), node.name)


def _translate_gather_elements(node: NodeContext) -> Tensor:
    """Translate GatherElements. On an axis where `indices` is shorter, ONNX crops the data; NumPy would broadcast."""
    x, indices = node.inputs
    gather_dim = normalize_axis(x, node["axis"])
    subscripts = {
        dim: slice(n) for dim, (n, m) in enumerate(zip(indices.shape, x.shape)) if dim != gather_dim and n < m
    }
    return ops.take_along_axis(
        _index_axes(x, subscripts, node.format_stage_name("data")) if subscripts else x, indices, gather_dim, node.name
    )


CONVERTERS: dict[str, Converter] = {
    "Reshape": _translate_reshape,
    "Flatten": _translate_flatten,
    "Squeeze": _translate_squeeze,
    "Unsqueeze": _translate_unsqueeze,
    "Transpose": lambda node: ops.transpose(node.x, node.get_static_values("perm"), node.name),
    "Concat": lambda node: ops.concatenate(node.inputs, node["axis"], node.name),
    "Split": _translate_split,
    "Slice": _translate_slice,
    "Pad": _translate_pad,
    "Expand": _translate_expand,
    "Tile": _translate_tile,
    "Gather": _translate_gather,
    "GatherElements": _translate_gather_elements,
    "Trilu": lambda node: (ops.triu if node["upper"] else ops.tril)(node.x, node.get_scalar("k", 0), node.name),
}
