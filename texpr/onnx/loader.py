"""Load a validated `ModelGraph` from a path, bytes or a `ModelProto`."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, numpy_helper

from texpr.errors import ArgumentError, DefinitionError
from texpr.lang import constant
from texpr.onnx.errors import ModelError
from texpr.onnx.graph import GraphBody, InputDeclaration, ModelGraph, collect_opsets, normalize_domain
from texpr.onnx.tensors import DTYPES, get_element_type, load_tensor
from texpr.onnx.validation import check_graph


def load_graph(model_or_path: object) -> ModelGraph:
    if not isinstance(model_or_path, ModelProto | bytes | str | os.PathLike):
        raise ArgumentError(
            f"model_or_path must be a path, bytes or an onnx.ModelProto, got {type(model_or_path).__name__}"
        )
    path = None if isinstance(model_or_path, ModelProto | bytes) else Path(model_or_path)
    try:
        model = model_or_path if isinstance(model_or_path, ModelProto) else _parse_model(_read_bytes(model_or_path))
        graph = _create_graph(model, path.parent if path else None)
        check_graph(graph)
    except (ModelError, DefinitionError) as error:
        error_type = type(error) if isinstance(error, ModelError) else ModelError
        raise error_type(f"{path}: {error}" if path else str(error)) from None
    return graph


def _read_bytes(model_or_path: bytes | str | os.PathLike[str]) -> bytes:
    try:
        return model_or_path if isinstance(model_or_path, bytes) else Path(model_or_path).read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read the model file: {error.strerror}") from None


def _parse_model(data: bytes) -> ModelProto:
    if not data:
        raise ModelError("the model data is empty")
    if data.startswith(b"version https://git-lfs"):
        raise ModelError("the model data is a Git LFS pointer; fetch the model with: git lfs pull")
    try:
        model: ModelProto = ModelProto.FromString(data)
    except DecodeError:
        raise ModelError(
            f"the model data ({len(data)} bytes) is not an ONNX model, or is corrupt or truncated"
        ) from None
    return model


def _create_graph(model: ModelProto, model_directory: Path | None) -> ModelGraph:
    graph = model.graph
    if not graph.output or not model.opset_import:
        empty_field_name = "opset_import" if graph.output else "graph.output"
        raise ModelError(f"the ONNX model is incomplete: {empty_field_name} is empty")
    initializers = _collect_initializers(graph)
    inputs = {value_info.name: _create_input_declaration(value_info) for value_info in graph.input}
    nodes, functions = list(map(copy.deepcopy, graph.node)), list(map(copy.deepcopy, model.functions))
    outputs, opsets = [value_info.name for value_info in graph.output], collect_opsets(model.opset_import)
    _check_utf8([*inputs, *initializers, *outputs, *opsets])
    for node in (*nodes, *(node for function in functions for node in function.node)):
        _check_utf8([node.name, node.op_type, node.domain, *node.input, *node.output])
        _load_attributes(node, model_directory)
    initializer_types = {name: get_element_type(tensor) for name, tensor in initializers.items()}
    return ModelGraph(
        GraphBody([name for name in inputs if name not in initializers], outputs, nodes, opsets),
        inputs,
        {
            name: constant(load_tensor(tensor, model_directory), name)
            for name, tensor in initializers.items()
            if initializer_types[name] in DTYPES
        },
        {name: declaration.element_type for name, declaration in inputs.items()} | initializer_types,
        {(normalize_domain(function.domain), function.name, function.overload): function for function in functions},
    )


def _collect_initializers(graph: GraphProto) -> dict[str, TensorProto | SparseTensorProto]:
    return {t.name: t for t in graph.initializer} | {t.values.name: t for t in graph.sparse_initializer}


def _check_utf8(names: Iterable[str | bytes]) -> None:
    """Raise if any of `names` is bytes, which protobuf returns for a string that is not valid UTF-8."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the model is corrupt: the name {name!r} is not UTF-8")


def _create_input_declaration(value_info: ValueInfoProto) -> InputDeclaration:
    tensor_type = value_info.type.tensor_type
    extents = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param or "?")
        for dim in tensor_type.shape.dim
    )
    return InputDeclaration(
        value_info.name, tensor_type.elem_type, tuple(extents) if tensor_type.HasField("shape") else None
    )


def _load_attributes(node: NodeProto, model_directory: Path | None) -> None:
    """Load the tensor attributes of `node` eagerly, to detect corruption early and avoid file access in later calls."""
    for attribute in node.attribute:
        sparse_tensor = attribute.sparse_tensor
        for tensor in (attribute.t, sparse_tensor.values, sparse_tensor.indices):
            if tensor.data_type in DTYPES:
                tensor.CopyFrom(numpy_helper.from_array(load_tensor(tensor, model_directory), tensor.name))
