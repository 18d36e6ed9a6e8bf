"""Validate a model before any shape is known, and report all its unsupported features in one pass."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import NodeProto, TypeProto, defs, helper
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_node_outputs

from texpr.onnx.converters.normalization import check_inference_mode
from texpr.onnx.errors import ModelError, UnsupportedError
from texpr.onnx.graph import GraphBody, ModelGraph, describe_node, get_operator_name
from texpr.onnx.node import collect_attributes
from texpr.onnx.operators import ResolvedOperator
from texpr.onnx.tensors import DTYPES, get_type_name, load_tensor


@dataclass(frozen=True)
class _ValueInfo:
    """The static properties of a graph value. `element_type` is 0, ONNX's UNDEFINED, if the type is unknown."""

    element_type: int = 0
    is_constant_true: bool = False  # A constant True input can enable training mode.

    @property
    def type_proto(self) -> TypeProto:
        return helper.make_tensor_type_proto(self.element_type, None) if self.element_type else TypeProto()

    @property
    def has_unsupported_type(self) -> bool:
        return self.element_type != 0 and self.element_type not in DTYPES


def check_graph(graph: ModelGraph) -> None:
    value_infos = {name: _ValueInfo(type_code) for name, type_code in graph.element_types.items()}
    for name, weight in graph.weights.items():
        if weight.dtype == bool and name not in graph.inputs:
            value_infos[name] = _ValueInfo(graph.element_types[name], bool(weight.buffer.constant_data.all()))
    unsupported_nodes = _validate_body(graph, graph.body, value_infos, 0)
    message_lines = [f"{describe_node(node)}: {reason}" for node, reason in unsupported_nodes]
    for name in dict.fromkeys((*graph.inputs, *graph.body.outputs)):
        if name in graph.element_types and (type_code := graph.element_types[name]) not in DTYPES:
            rejection_reason = (
                f"texpr does not support the type {get_type_name(type_code)}"
                if type_code
                else "the declared type is not a tensor type"
            )
            message_lines.append(f"{'input' if name in graph.inputs else 'output'} {name!r}: {rejection_reason}")
    if message_lines:
        raise UnsupportedError("\n  ".join(["the model uses features that texpr does not support:", *message_lines]))


def _validate_body(
    graph: ModelGraph, body: GraphBody, value_infos: dict[str, _ValueInfo], call_depth: int
) -> list[tuple[NodeProto, str]]:
    """Return the unsupported nodes of `body`, each with a reason, and add the node outputs to `value_infos`."""
    unsupported_nodes = []
    for node in body.nodes:
        _check_names_defined(node.input, value_infos, f"{describe_node(node)} reads")
        for name in filter(None, node.output):
            if name in value_infos:
                raise ModelError(f"{describe_node(node)} defines {name!r}, which is already defined")
            value_infos[name] = _ValueInfo()
        try:
            _validate_node(graph, ResolvedOperator.from_node(node, body.opsets, graph), value_infos, call_depth)
        except UnsupportedError as error:
            unsupported_nodes.append((node, str(error)))
    if not call_depth:
        _check_names_defined(body.outputs, value_infos, "the model has the output", allow_omitted=False)
    return unsupported_nodes


def _check_names_defined(
    names: Iterable[str], value_infos: Mapping[str, _ValueInfo], message_prefix: str, allow_omitted: bool = True
) -> None:
    for name in names:
        if name not in value_infos and (name or not allow_omitted):
            raise ModelError(f"{message_prefix} {name!r}, which no input, initializer or earlier node defines")


def _validate_node(
    graph: ModelGraph, operator: ResolvedOperator, value_infos: dict[str, _ValueInfo], call_depth: int
) -> None:
    node, schema = operator.node, operator.schema
    input_infos = [value_infos.get(name, _ValueInfo()) for name in node.input]
    if schema is not None:
        value_infos.update(_infer_output_infos(operator, schema, value_infos))
    if operator.converter is None:
        _validate_call(graph, operator, input_infos, value_infos, call_depth)
    operand_infos = (value_infos[name] for name in (*node.input, *node.output) if name)
    if unsupported_types := {get_type_name(info.element_type) for info in operand_infos if info.has_unsupported_type}:
        raise UnsupportedError(f"texpr does not support the type {' or '.join(sorted(unsupported_types))}")
    if schema is not None:
        check_inference_mode(node, collect_attributes(node, schema), [info.is_constant_true for info in input_infos])


def _validate_call(
    graph: ModelGraph,
    operator: ResolvedOperator,
    input_infos: Sequence[_ValueInfo],
    value_infos: dict[str, _ValueInfo],
    call_depth: int,
) -> None:
    body = operator.expand_function([info.type_proto for info in input_infos], call_depth)
    if body is None:
        return  # The body depends on the input ranks, so it is validated on the first call.
    callee_infos = dict.fromkeys(body.inputs, _ValueInfo()) | dict(zip(body.inputs, input_infos))
    unsupported_nodes = _validate_body(graph, body, callee_infos, call_depth + 1)
    for caller_name, name in zip(operator.node.output, body.outputs):
        if caller_name:
            _check_names_defined(
                [name],
                callee_infos,
                f"the function of {describe_node(operator.node)} has the output",
                allow_omitted=False,
            )
            value_infos[caller_name] = callee_infos[name]
    if unsupported_nodes:
        unsupported_operators = dict.fromkeys(
            f"{get_operator_name(node)} ({reason})" for node, reason in unsupported_nodes
        )
        raise UnsupportedError(f"its function body requires {', '.join(unsupported_operators)}")


def _infer_output_infos(
    operator: ResolvedOperator, schema: defs.OpSchema, value_infos: Mapping[str, _ValueInfo]
) -> dict[str, _ValueInfo]:
    """Check the node of `operator` against `schema`, and return the inferred properties of its outputs."""
    node = operator.node
    if schema.deprecated or any(attribute.HasField("g") for attribute in node.attribute):
        return {}  # ONNX rejects deprecated operators, and subgraph inference needs the enclosing scope.
    input_types = {name: value_infos[name].type_proto for name in node.input if name}
    opsets = [helper.make_opsetid(schema.domain, operator.opsets[schema.domain])]
    try:
        output_types = infer_node_outputs(schema, node, input_types, opset_imports=opsets)
    except (ValidationError, UnicodeDecodeError) as error:
        raise ModelError(f"{describe_node(node)} violates the ONNX specification: {error}") from None
    except InferenceError, ValueError, RuntimeError, IndexError:
        return {}
    type_codes = {name: inferred_type.tensor_type.elem_type for name, inferred_type in output_types.items() if name}
    return {name: _ValueInfo(type_code, _is_constant_true(node)) for name, type_code in type_codes.items()}


def _is_constant_true(node: NodeProto) -> bool:
    tensors = [attribute.t for attribute in node.attribute if node.op_type == "Constant"]
    return any(tensor.data_type == tensor.BOOL and load_tensor(tensor).all() for tensor in tensors)
