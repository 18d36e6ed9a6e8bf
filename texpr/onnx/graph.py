"""The in-memory representation of a loaded model: its nodes, weights and inputs, independent of the model file."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import FunctionProto, NodeProto, OperatorSetIdProto

from texpr.lang import Tensor
from texpr.onnx.tensors import get_type_name


@dataclass(frozen=True)
class GraphBody:
    """The nodes of the main graph, or of one call of a function."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[NodeProto]
    opsets: Mapping[str, int]


@dataclass(frozen=True)
class InputDeclaration:
    """A declared graph input.

    A dynamic extent in `shape` is its symbolic name, or "?" if it has none. `shape` is None if it is undeclared.
    """

    name: str
    element_type: int
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        extents = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.name!r}: {get_type_name(self.element_type)}[{extents}]"

    def is_shape_compatible(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(isinstance(m, str) or m == n for m, n in zip(self.shape, shape))


@dataclass(frozen=True)
class ModelGraph:
    body: GraphBody
    inputs: Mapping[str, InputDeclaration]
    weights: Mapping[str, Tensor]  # A weight that is also an input is that input's default value.
    element_types: Mapping[str, int]  # This maps every input and initializer, even if its type is unsupported.
    functions: Mapping[tuple[str, str, str], FunctionProto]  # The key is (domain, name, overload).


def normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def collect_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {normalize_domain(opset.domain): opset.version for opset in imports}


def get_operator_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if normalize_domain(node.domain) else node.op_type


def get_node_name(node: NodeProto) -> str:
    """Return the name of `node`, or `Operator:output` if it is unnamed, since output names are often only digits."""
    return node.name or f"{node.op_type}:{next(filter(None, node.output), '')}"


def describe_node(node: NodeProto) -> str:
    return f"node {get_node_name(node)!r} ({repr(get_operator_name(node))[1:-1]})"
