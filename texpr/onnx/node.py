"""The interface through which a converter accesses an ONNX node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, defs, helper

from texpr.driver.signature import Array
from texpr.errors import DefinitionError
from texpr.lang import DTypeLike, Expr, Tensor
from texpr.lang.tensor import apply_elementwise

type SchemaValue = Any
"""The value of an attribute or input. The operator's schema determines its type, and onnx returns it untyped."""


@dataclass(frozen=True, eq=False)
class PaddedResult:
    """A result with a data-dependent length. Only the first `row_count` rows of `rows` are valid."""

    rows: Tensor
    row_count: Tensor


def get_constant_value(tensor: Tensor) -> Array | None:
    """Return the array of `tensor` if it is a constant, and otherwise None."""
    return tensor.buffer.constant_data if tensor.buffer.is_constant else None


def collect_attributes(node: NodeProto, schema: defs.OpSchema) -> dict[str, SchemaValue]:
    """Return the attribute values of `node`, with the defaults from `schema` for omitted attributes."""
    defaults = {
        name: attribute.default_value for name, attribute in schema.attributes.items() if attribute.default_value.type
    }
    attribute_protos = defaults | {
        attribute.name: attribute for attribute in node.attribute if not attribute.ref_attr_name
    }
    values = {name: helper.get_attribute_value(attribute) for name, attribute in attribute_protos.items()}
    return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}


class NodeContext:
    """The inputs and attributes of an ONNX node. `node["axis"]` returns an attribute.

    Later opsets replace many attributes with inputs, so most methods accept the name of either.
    """

    def __init__(
        self,
        proto: NodeProto,
        schema: defs.OpSchema,
        name: str,
        inputs: Sequence[Tensor | None],
        evaluate_tensor: Callable[[Tensor], Array],
    ) -> None:
        self.name, self.version, self.output_count = name, schema.since_version, len(proto.output)
        self.attributes = collect_attributes(proto, schema)
        self.inputs = [tensor for tensor in inputs if tensor is not None]
        self._inputs_by_name = {formal_input.name: tensor for formal_input, tensor in zip(schema.inputs, inputs)}
        self._evaluate_tensor = evaluate_tensor

    def __getitem__(self, attribute_name: str) -> SchemaValue:
        return self.attributes[attribute_name]

    @property
    def x(self) -> Tensor:
        return self.inputs[0]

    def format_stage_name(self, suffix: str) -> str:
        """Return the name of the intermediate stage `suffix` of this node."""
        return f"{self.name}.{suffix}"

    def get_input(self, name: str) -> Tensor | None:
        return self._inputs_by_name.get(name)

    def get_static_values(self, name: str, default: object = None) -> SchemaValue:
        """Return the shape-determining attribute or input `name` as a flat list. The kernel is specialized on it."""
        tensor = self.get_input(name)
        value = self.attributes.get(name) if tensor is None else self._evaluate_tensor(tensor)
        return default if value is None else np.ravel(value).tolist()

    def get_static_scalar(self, name: str, default: object = None) -> SchemaValue:
        values = self.get_static_values(name, [default])
        if len(values) != 1:
            raise DefinitionError(f"{name} must be a scalar, got {values}")
        return values[0]

    def get_scalar(self, name: str, default: object = None) -> SchemaValue:
        """Return the one-element attribute or input `name` as a literal if it is constant, or as a run-time load.

        The kernel is not specialized on the value, so it must not determine a shape.
        """
        tensor = self.get_input(name)
        if tensor is None:
            return self.attributes.get(name, default)
        if tensor.buffer.element_count != 1:
            raise DefinitionError(f"{name} must be a scalar, got {tensor}")
        return (tensor if (value := get_constant_value(tensor)) is None else value)[(0,) * tensor.ndim]

    def map_elements(self, function: Callable[..., Expr], *operands: Tensor, suffix: str | None = None) -> Tensor:
        """Define a stage that applies `function` elementwise to the broadcast `operands`, by default the node's inputs.

        A one-element constant becomes a literal, so that `x ** 2` simplifies to a product.
        """
        tensors = operands or self.inputs
        highest_rank_tensor = max(tensors, key=lambda tensor: (tensor.ndim, get_constant_value(tensor) is None))
        values = [tensor if tensor is highest_rank_tensor else _convert_to_literal(tensor) for tensor in tensors]
        result = apply_elementwise(self.format_stage_name(suffix) if suffix else self.name, function, *values)
        assert isinstance(result, Tensor)
        return result

    def cast_tensor(self, tensor: Tensor, dtype: DTypeLike, suffix: str | None = None) -> Tensor:
        return (
            tensor
            if tensor.dtype == dtype
            else self.map_elements(lambda value: value.astype(dtype), tensor, suffix=suffix)
        )


def _convert_to_literal(tensor: Tensor) -> object:
    value = get_constant_value(tensor)
    return value.flat[0] if value is not None and value.size == 1 else tensor


type Converter = Callable[[NodeContext], Tensor | PaddedResult | Sequence[Tensor] | None]
"""A function that translates a node, or returns None to fall back to the node's ONNX function body."""
