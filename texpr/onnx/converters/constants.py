"""Converters for operators whose results are constant once the input shapes are known."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from texpr import ops
from texpr.errors import DefinitionError
from texpr.lang import Tensor, constant
from texpr.onnx.node import Converter, NodeContext
from texpr.onnx.tensors import get_static_shape, load_tensor


def create_filled_constant(shape: Sequence[int], value: ArrayLike, name: str) -> Tensor:
    return constant(np.broadcast_to(value, shape), name)


def _translate_constant(node: NodeContext) -> Tensor:
    if len(node.attributes) != 1:
        raise DefinitionError(f"Constant must have exactly one value attribute, got {list(node.attributes)}")
    ((attribute_name, value),) = node.attributes.items()
    if attribute_name in ("value", "sparse_value"):
        return constant(load_tensor(value), node.name)
    return constant(np.array(value, "int64" if attribute_name.startswith("value_int") else "float32"), node.name)


def _translate_constant_of_shape(node: NodeContext) -> Tensor:
    value = load_tensor(node["value"]).reshape(()) if "value" in node.attributes else np.float32(0)
    return create_filled_constant(node.get_static_values("input"), value, node.name)


def _translate_shape(node: NodeContext) -> Tensor:
    extents = node.x.shape[node.attributes.get("start") : node.attributes.get("end")]
    return constant(np.array(extents, "int64"), node.name)


def _translate_range(node: NodeContext) -> Tensor:
    start, limit, delta = map(node.get_static_scalar, ("start", "limit", "delta"))
    return ops.arange(start, limit, delta, node.x.dtype, node.name)


CONVERTERS: dict[str, Converter] = {
    "Constant": _translate_constant,
    "ConstantOfShape": _translate_constant_of_shape,
    "Shape": _translate_shape,
    "Size": lambda node: constant(np.int64(math.prod(get_static_shape(node.x))), node.name),
    "Range": _translate_range,
}
