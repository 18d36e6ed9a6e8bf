"""Resolve a node to its implementation: a converter or a function body."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, defs
from onnx.shape_inference import InferenceError

from texpr.onnx.converters import CONVERTERS, NEWEST_OPSET, OLDEST_OPSET
from texpr.onnx.errors import ModelError, UnsupportedError
from texpr.onnx.graph import GraphBody, ModelGraph, collect_opsets, describe_node, normalize_domain
from texpr.onnx.node import Converter

_MAX_CALL_DEPTH = 64
"""The maximum nesting depth of function calls."""

_FIRST_BODY_OPSETS = {"DepthToSpace": 28, "SpaceToDepth": 28}
"""The first opset with a function body, for operators whose earlier versions have the same semantics but no body."""


@dataclass(frozen=True)
class ResolvedOperator:
    """The operator of `node`: either an ONNX `schema`, or a `function` that the model defines."""

    node: NodeProto
    opsets: Mapping[str, int]
    schema: defs.OpSchema | None = None
    function: FunctionProto | None = None

    @staticmethod
    def from_node(node: NodeProto, opsets: Mapping[str, int], graph: ModelGraph) -> ResolvedOperator:
        domain = normalize_domain(node.domain)
        if (function := graph.functions.get((domain, node.op_type, node.overload))) is not None:
            return ResolvedOperator(node, opsets, function=function)
        if not domain and not 0 < opsets.get(domain, 0) <= defs.onnx_opset_version():
            supported_range = f"the installed onnx supports opsets 1 to {defs.onnx_opset_version()}"
            raise UnsupportedError(f"the model imports opset {opsets.get(domain, 'none')}, and {supported_range}")
        try:
            return ResolvedOperator(node, opsets, defs.get_schema(node.op_type, opsets[domain], domain))
        except defs.SchemaError, KeyError, TypeError:
            specification = "ONNX" if domain else f"opset {opsets[domain]}"
            raise UnsupportedError(
                f"neither {specification} nor the model defines the operator {node.op_type!r}"
            ) from None

    @property
    def converter(self) -> Converter | None:
        schema = self.schema
        if schema is None or schema.domain or schema.name not in CONVERTERS or schema.since_version > NEWEST_OPSET:
            return None
        oldest_supported_schema = defs.get_schema(schema.name, max(self.opsets[""], OLDEST_OPSET))
        if oldest_supported_schema.since_version != schema.since_version:
            raise UnsupportedError(
                f"operator versions before opset {OLDEST_OPSET} are unsupported, got version {schema.since_version};"
                " use onnx.version_converter"
            )
        return CONVERTERS[schema.name]

    def expand_function(self, input_types: Sequence[TypeProto], call_depth: int) -> GraphBody | None:
        """Return the function body of the node, or None if ONNX cannot generate it from `input_types`."""
        if call_depth > _MAX_CALL_DEPTH:
            raise ModelError(f"{describe_node(self.node)} calls itself, or exceeds the call depth of {_MAX_CALL_DEPTH}")
        function = self.function or self._get_standard_function(input_types)
        if function is None:
            return None
        if len(self.node.input) > len(function.input) or len(self.node.output) > len(function.output):
            raise ModelError(
                f"{describe_node(self.node)} has {len(self.node.input)} inputs and {len(self.node.output)} outputs,"
                f" but its function has {len(function.input)} and {len(function.output)}"
            )
        nodes = [_bind_attributes(node, self._collect_attributes(function)) for node in function.node]
        return GraphBody(
            function.input, function.output, nodes, {**self.opsets, **collect_opsets(function.opset_import)}
        )

    def _collect_attributes(self, function: FunctionProto) -> dict[str, AttributeProto]:
        declarations = self.schema.attributes if self.schema else {}
        defaults = {
            name: attribute.default_value for name, attribute in declarations.items() if attribute.default_value.type
        }
        return defaults | {attribute.name: attribute for attribute in (*function.attribute_proto, *self.node.attribute)}

    def _get_standard_function(self, input_types: Sequence[TypeProto]) -> FunctionProto | None:
        schema: Any = self.schema  # The type stubs of onnx omit the function members of `OpSchema`.
        opset = self.opsets[schema.domain]
        if opset < (first_opset := _FIRST_BODY_OPSETS.get(schema.name, 0)):
            schema = defs.get_schema(schema.name, first_opset)
        static_versions, context_dependent_versions = (
            schema.function_opset_versions,
            schema.context_dependent_function_opset_versions,
        )
        if not (versions := [*static_versions, *context_dependent_versions]):
            raise UnsupportedError(f"texpr does not support the operator {schema.name!r}")
        # A body imports its own opset, so a body defined for a later opset is also valid.
        version = max((body_version for body_version in versions if body_version <= opset), default=min(versions))
        if version in static_versions:
            return _parse_function(schema.get_function_with_opset_version(version))
        serialized_node, serialized_input_types = (
            self.node.SerializeToString(),
            [input_type.SerializeToString() for input_type in input_types],
        )
        try:
            return _parse_function(
                schema.get_context_dependent_function_with_opset_version(
                    version, serialized_node, serialized_input_types
                )
            )
        except InferenceError, ValueError, RuntimeError, IndexError:
            return None


def _parse_function(data: bytes) -> FunctionProto | None:
    function: FunctionProto = FunctionProto.FromString(data)
    return function if function.node else None


def _bind_attributes(node: NodeProto, caller_attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """Return `node` with its attribute references replaced by `caller_attributes`. Unresolved ones are omitted."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    bound_node = copy.deepcopy(node)
    del bound_node.attribute[:]
    for attribute in node.attribute:
        if (
            value := caller_attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        ) is not None:
            bound_node.attribute.append(value)
            bound_node.attribute[-1].name = attribute.name
    return bound_node
