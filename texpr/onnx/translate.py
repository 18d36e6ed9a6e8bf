"""Translate a `ModelGraph` to tensor expressions, specialized on the input arrays of one call."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter

from onnx import NodeProto, TypeProto, helper

from texpr.driver.build import build, evaluate
from texpr.driver.signature import Array
from texpr.errors import AllocationError, BoundsError, DefinitionError
from texpr.ir.expr import Buffer
from texpr.ir.stage import Stage
from texpr.lang import Tensor, constant, placeholder
from texpr.lang.tensor import slice_tensor
from texpr.onnx.errors import ModelError, UnsupportedError
from texpr.onnx.graph import GraphBody, ModelGraph, describe_node, get_node_name
from texpr.onnx.node import NodeContext, PaddedResult, get_constant_value
from texpr.onnx.operators import ResolvedOperator
from texpr.onnx.tensors import get_static_shape
from texpr.progress import track_progress
from texpr.schedule.initialization import collect_sources

type GraphValue = Tensor | PaddedResult
type Guard = Callable[[Sequence[Array]], Array]
"""A function that computes a shape-determining value from the input arrays of a call."""

_MAX_FOLDED_ELEMENTS = 2**16
"""The element limit for constant folding with NumPy. Compiled code is faster above it, and also runs at build time."""


@dataclass(frozen=True)
class ModelDefinition:
    """A translated model. It is valid for any call with the same input shapes and the same value of each guard."""

    inputs: list[Tensor]
    outputs: list[GraphValue]
    guards: list[tuple[Guard, Array]]

    @property
    def tensors(self) -> list[Tensor]:
        """The kernel's outputs: the model's outputs, followed by the row count of each padded output."""
        row_counts = [value.row_count for value in self.outputs if isinstance(value, PaddedResult)]
        return [value.rows if isinstance(value, PaddedResult) else value for value in self.outputs] + row_counts


def translate_graph(graph: ModelGraph, arrays: Mapping[str, Array]) -> ModelDefinition:
    translator = _Translator(graph, arrays)
    values: dict[str, GraphValue] = {**graph.weights, **dict(zip(arrays, translator.inputs))}
    for node in track_progress("reading nodes", graph.body.nodes):
        translator.translate_node(node, graph.body, values, ())
    return ModelDefinition(translator.inputs, [values[name] for name in graph.body.outputs], translator.guards)


class _Translator:
    def __init__(self, graph: ModelGraph, arrays: Mapping[str, Array]) -> None:
        self.graph, self.arrays = graph, list(arrays.values())
        self.inputs = [placeholder(array.shape, array.dtype, name) for name, array in arrays.items()]
        self.guards: list[tuple[Guard, Array]] = []
        self._evaluated_values: dict[Buffer, Array] = {}
        self._unfolded_buffers = {tensor.buffer for tensor in self.inputs}

    def translate_node(
        self, node: NodeProto, body: GraphBody, values: dict[str, GraphValue], caller_names: tuple[str, ...]
    ) -> None:
        call_path = (*caller_names, get_node_name(node))
        inputs = [self._trim_padding(values[name]) if name in values else None for name in node.input]
        with _add_node_context(node, inputs):
            results = self._translate_operator(
                ResolvedOperator.from_node(node, body.opsets, self.graph), inputs, call_path
            )
            if any(node.output[len(results) :]):
                raise DefinitionError(
                    f"the node has {len(node.output)} outputs, but its operator produces only {len(results)}"
                )
            values.update(
                {name: self._fold_constant(v) for name, v in zip(node.output, results) if name and v is not None}
            )

    def _translate_operator(
        self, operator: ResolvedOperator, inputs: Sequence[Tensor | None], call_path: tuple[str, ...]
    ) -> Sequence[GraphValue | None]:
        if operator.schema is not None and (converter := operator.converter) is not None:
            results = converter(
                NodeContext(operator.node, operator.schema, "/".join(call_path), inputs, self._evaluate_tensor)
            )
            if results is not None:
                return [results] if isinstance(results, Tensor | PaddedResult) else results
        body = operator.expand_function(list(map(_create_type_proto, inputs)), len(call_path))
        if body is None:
            raise UnsupportedError(f"ONNX has no function body for {operator.node.op_type} with inputs={inputs}")
        values: dict[str, GraphValue] = {
            name: tensor for name, tensor in zip(body.inputs, inputs) if tensor is not None
        }
        for node in body.nodes:
            self.translate_node(node, body, values, call_path)
        return [values.get(name) for name in body.outputs]

    def _trim_padding(self, value: GraphValue) -> Tensor:
        """Return `value` as a tensor. A padded result is sliced to its row count, which specializes the kernel."""
        if isinstance(value, Tensor):
            return value
        return slice_tensor(
            value.rows, [slice(int(self._evaluate_tensor(value.row_count)))], f"{value.rows.name}.trimmed"
        )

    def _evaluate_tensor(self, tensor: Tensor) -> Array:
        """Return the value of `tensor` in this call, and record a guard if the value depends on the inputs."""
        if (value := get_constant_value(tensor)) is not None:
            return value
        if tensor.buffer not in self._evaluated_values:
            guard = self._create_guard(tensor)
            self._evaluated_values[tensor.buffer] = value = guard(self.arrays)
            if any(buffer.data_source is None for buffer in collect_sources([tensor.buffer])):
                self.guards.append((guard, value))
        return self._evaluated_values[tensor.buffer]

    def _create_guard(self, tensor: Tensor) -> Guard:
        if tensor.buffer.data_source is None:
            return itemgetter([input_tensor.buffer for input_tensor in self.inputs].index(tensor.buffer))
        kernel = build(tensor, self.inputs)
        return lambda arrays: kernel(*arrays)

    def _fold_constant(self, value: GraphValue) -> GraphValue:
        if isinstance(value, PaddedResult) or get_constant_value(value) is not None:
            return value
        if self._can_fold_buffer(value.buffer):
            return constant(evaluate(value), value.name)
        self._unfolded_buffers.add(value.buffer)
        return value

    def _can_fold_buffer(self, buffer: Buffer) -> bool:
        """Return whether `buffer` can be constant-folded.

        The recursion visits the stages of one node only: each earlier result is a constant or in `_unfolded_buffers`.
        """
        if buffer in self._unfolded_buffers or (buffer.element_count or 0) > _MAX_FOLDED_ELEMENTS:
            return False
        return not isinstance(buffer.data_source, Stage) or all(map(self._can_fold_buffer, buffer.data_source.inputs))


def _create_type_proto(tensor: Tensor | None) -> TypeProto:
    if tensor is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), get_static_shape(tensor))


@contextmanager
def _add_node_context(node: NodeProto, inputs: Sequence[Tensor | None]) -> Iterator[None]:
    """Re-raise errors from translating `node` with its description in the message.

    Built-in exceptions become `ModelError` too, because invalid attribute values in the model can cause them.
    """
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{describe_node(node)}: {error}") from None
    except MemoryError:
        raise AllocationError(f"cannot allocate the result of {describe_node(node)}") from None
    except (DefinitionError, BoundsError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        input_types = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs if tensor is not None)
        raise ModelError(f"{describe_node(node)} is invalid for the input types ({input_types}): {error}") from error
