"""Converters for softmax, normalization and dropout operators, in inference mode."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

import texpr.lang as tx
from texpr import ops
from texpr.errors import DefinitionError
from texpr.lang import Tensor
from texpr.onnx.errors import UnsupportedError
from texpr.onnx.node import Converter, NodeContext
from texpr.onnx.tensors import DTYPES, get_static_shape
from texpr.ops.axes import normalize_axes, normalize_axis, widen_to_float32
from texpr.ops.reduce import compute_l2_norm

_TRAINING_MODE_MESSAGE = "texpr does not support training mode; export the model for inference"


def check_inference_mode(node: NodeProto, attributes: Mapping[str, object], is_constant_true: Sequence[bool]) -> None:
    """Raise if `node` is in training mode. `is_constant_true[i]` is whether input `i` is the constant True."""
    if node.op_type == "BatchNormalization" and (attributes.get("training_mode") or any(node.output[1:])):
        raise UnsupportedError(_TRAINING_MODE_MESSAGE)
    if node.op_type == "Dropout" and any(is_constant_true[2:]):
        raise UnsupportedError(_TRAINING_MODE_MESSAGE)


def _translate_dropout(node: NodeContext) -> list[Tensor]:
    if node.get_static_scalar("training_mode", False):
        raise UnsupportedError(_TRAINING_MODE_MESSAGE)
    mask_value = np.ones((), bool if node.version >= 10 else node.x.dtype)
    return [node.x, ops.broadcast_to(mask_value, node.x.shape, node.format_stage_name("mask"))]


def _get_trailing_axes(node: NodeContext) -> range:
    return range(normalize_axis(node.x, node["axis"]), node.x.ndim)


def _get_softmax_axes(node: NodeContext) -> Sequence[int]:
    """Return the axes to normalize over. Before opset 13, all axes from `axis` to the last are flattened into one."""
    return _get_trailing_axes(node)[: 1 if node.version >= 13 else None]


def _translate_slicewise_operator(function: Callable[..., Tensor], node: NodeContext) -> Tensor:
    return function(node.x, _get_softmax_axes(node), node.name)


def _translate_softmax(node: NodeContext) -> Tensor:
    """Translate Softmax. float16 rounds at each step, as in ONNX's function body, unless the sum could overflow."""
    x, axes = node.x, _get_softmax_axes(node)
    if x.dtype != np.float16 or not 0 < math.prod(x.shape[axis] for axis in axes) <= float(np.finfo(x.dtype).max):
        return _translate_slicewise_operator(ops.softmax, node)
    shifted_input = node.map_elements(
        operator.sub, x, ops.max(x, axes, True, node.format_stage_name("max")), suffix="shifted"
    )
    exponentials = node.map_elements(tx.exp, shifted_input, suffix="exp")
    return node.map_elements(
        operator.truediv, exponentials, ops.sum(exponentials, axes, True, name=node.format_stage_name("sum"))
    )


def _widen_to_stash_type(node: NodeContext) -> Tensor:
    """Return the input in its `stash_type`. Only float64 needs a conversion, since `tx.ops` uses at least float32."""
    is_float64 = node.attributes.get("stash_type") == TensorProto.DOUBLE
    return node.cast_tensor(node.x, "float64", "stash") if is_float64 else node.x


def _translate_layer_norm(node: NodeContext) -> list[Tensor]:
    axes, eps = _get_trailing_axes(node), node["epsilon"]
    x = _widen_to_stash_type(node)
    result = ops.layer_norm(x, node.inputs[1], node.get_input("B"), eps, node.name, axis=axes)
    result = node.cast_tensor(result, node.x.dtype, "result")
    if node.output_count == 1:
        return [result]
    x, stash_dtype = node.map_elements(widen_to_float32, x, suffix="wide"), DTYPES[node["stash_type"]]
    mean, variance = (
        ops.mean(x, axes, True, node.format_stage_name("mean")),
        ops.var(x, axes, True, name=node.format_stage_name("variance")),
    )
    inverse_std = node.map_elements(
        lambda value: tx.rsqrt(value + eps).astype(stash_dtype), variance, suffix="inv_std_dev"
    )
    return [result, node.cast_tensor(mean, stash_dtype, "stashed_mean"), inverse_std]


def _translate_rms_norm(node: NodeContext) -> Tensor:
    x, scale = _widen_to_stash_type(node), node.inputs[1]
    return node.cast_tensor(
        ops.rms_norm(x, scale, node["epsilon"], node.name, axis=_get_trailing_axes(node)), scale.dtype
    )


def _translate_batch_norm(node: NodeContext) -> Tensor:
    x, scale, bias, mean, variance = node.inputs
    if x.ndim != 1:
        return ops.batch_norm(x, scale, bias, mean, variance, node["epsilon"], node.name)
    column = ops.reshape(x, [x.shape[0], 1], node.format_stage_name("column"))  # A 1-D input is a single channel.
    result = ops.batch_norm(column, scale, bias, mean, variance, node["epsilon"], node.format_stage_name("norm"))
    return ops.reshape(result, x.shape, node.name)


def _translate_instance_norm(node: NodeContext) -> Tensor:
    x, scale, bias = node.inputs
    return ops.instance_norm(x, scale, bias, node["epsilon"], node.name)


def _translate_group_norm(node: NodeContext) -> Tensor:
    (x, scale, bias), group_count = node.inputs, node["num_groups"]
    if node.version < 21:
        if scale.shape != (group_count,) or bias.shape != (group_count,):
            raise DefinitionError(
                f"before opset 21, scale and bias must have one value for each of the {group_count} groups,"
                f" got the shapes {scale.shape} and {bias.shape}"
            )
        channel_count = get_static_shape(x)[1]
        group_indices = np.arange(channel_count) * group_count // channel_count
        scale, bias = (
            ops.take(parameter, group_indices, 0, node.format_stage_name("by_channel")) for parameter in (scale, bias)
        )
    result = ops.group_norm(_widen_to_stash_type(node), group_count, scale, bias, node["epsilon"], node.name)
    return node.cast_tensor(result, x.dtype, "result")


def _translate_mean_variance_norm(node: NodeContext) -> Tensor:
    """Translate MeanVarianceNormalization without its ONNX function body, which is numerically unstable.

    The body subtracts squares before opset 29, and divides the rounding error of the mean by `epsilon`.
    """
    axes, epsilon = normalize_axes(node.x, node["axes"] or None), node.attributes.get("epsilon", 1e-9)
    deviations = node.map_elements(widen_to_float32, node.x, suffix="wide")
    for suffix in ("centered", "corrected"):  # The second pass removes the rounding error of the first mean.
        mean = ops.mean(deviations, axes, True, node.format_stage_name(f"{suffix}_mean"))
        deviations = node.map_elements(operator.sub, deviations, mean, suffix=suffix)
    norm = compute_l2_norm(deviations, axes, True, node.format_stage_name("norm"))
    scale = max(math.prod(node.x.shape[axis] for axis in axes), 1) ** -0.5
    return node.map_elements(
        lambda value, norm: (value / (norm * scale + epsilon)).astype(node.x.dtype), deviations, norm
    )


CONVERTERS: dict[str, Converter] = {
    "Softmax": _translate_softmax,
    "LogSoftmax": partial(_translate_slicewise_operator, ops.log_softmax),
    "Hardmax": partial(_translate_slicewise_operator, ops.hardmax),
    "LayerNormalization": _translate_layer_norm,
    "RMSNormalization": _translate_rms_norm,
    "BatchNormalization": _translate_batch_norm,
    "InstanceNormalization": _translate_instance_norm,
    "GroupNormalization": _translate_group_norm,
    "MeanVarianceNormalization": _translate_mean_variance_norm,
    "LRN": lambda node: ops.local_response_norm(node.x, name=node.name, **node.attributes),
    "Dropout": _translate_dropout,
}
