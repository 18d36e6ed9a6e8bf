"""Validates the arguments of a kernel call, and infers the symbolic sizes from their shapes."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np

from texpr.driver.dlpack import from_dlpack, is_dlpack_tensor
from texpr.driver.pytorch import increment_torch_version
from texpr.errors import ArgumentError, DefinitionError
from texpr.ir.affine import get_affine_form
from texpr.ir.constant_folding import evaluate_shape, fold_at_point
from texpr.ir.expr import Buffer, Node, Var, create_const, is_size, iterate_postorder
from texpr.ir.printer import format_expression
from texpr.ir.reduction import Reduce
from texpr.ir.simplify import substitute_variables
from texpr.ir.stage import Precondition, collect_stages
from texpr.lang.masked import check_not_masked
from texpr.lang.shapes import format_shape
from texpr.lang.tensor import Tensor
from texpr.limits import MAX_EXTENT
from texpr.schedule.initialization import collect_preconditions, collect_sources

type Inputs = Tensor | Sequence[Tensor]
Array = np.ndarray


def convert_to_array(value: object, description: str) -> Array:
    """Return a NumPy view of `value`: an array, a NumPy scalar or a CPU DLPack tensor. The dtype is unchanged."""
    if type(value) is np.ndarray:
        return value
    check_not_masked(value, description, ArgumentError)
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if getattr(value, "requires_grad", False):
        raise ArgumentError(f"{description} requires gradients, which a kernel does not compute; pass its .detach()")
    try:
        if hasattr(value, "is_neg") and value.is_neg():
            raise ArgumentError(
                f"{description} has a pending negation, which DLPack would drop; pass its .resolve_neg()"
            )
        if not is_dlpack_tensor(value):
            raise ArgumentError(f"{description} is a {type(value).__name__}; pass a NumPy array or a CPU DLPack tensor")
        return from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{description} cannot be read as a CPU array: {error}") from None


class Signature:
    def __init__(self, outputs: Sequence[Buffer], inputs: object) -> None:
        input_tensors = [inputs] if isinstance(inputs, Tensor) else inputs
        if not isinstance(input_tensors, Iterable):
            raise DefinitionError(f"inputs must be a list of placeholders, got {inputs!r}")
        self.inputs, self.outputs = _validate_inputs(list(input_tensors), outputs), tuple(outputs)
        self.preconditions: tuple[Precondition, ...] = collect_preconditions(outputs)
        nodes = [extent for buffer in (*self.inputs, *outputs) for extent in buffer.shape]
        nodes += [stride for buffer in self.inputs for stride in buffer.strides or ()]
        for stage in collect_stages(outputs):
            nodes += [*stage.body, *(var.extent for var in stage.axes)]
        nodes += [precondition.cond for precondition in self.preconditions]
        self.sizes = _collect_size_variables(nodes)

    def describe_argument(self, index: int) -> str:
        return f"argument {index + 1} ({self.inputs[index].name})"

    def convert_inputs(self, values: Sequence[object]) -> list[Array]:
        if len(values) != len(self.inputs):
            names = ", ".join(buffer.name for buffer in self.inputs)
            raise ArgumentError(
                f"the kernel takes {len(self.inputs)} arrays ({names}) by position, but got {len(values)}"
            )
        arrays = [convert_to_array(value, self.describe_argument(i)) for i, value in enumerate(values)]
        for i, (array, buffer) in enumerate(zip(arrays, self.inputs)):
            check_dtype_and_rank(array, buffer, self.describe_argument(i))
        return arrays

    def solve_sizes(self, shapes: Sequence[tuple[int, ...]], explicit_sizes: Mapping[Var, int]) -> dict[Var, int]:
        """Infer the sizes from the input `shapes` and `explicit_sizes`, and check every precondition."""
        size_values = dict(explicit_sizes)
        equations = [
            extent_pair for buffer, shape in zip(self.inputs, shapes) for extent_pair in zip(buffer.shape, shape)
        ]
        while solution := next(filter(None, (_solve_extent(*equation, size_values) for equation in equations)), None):
            size_values.update(solution)
        if missing_names := [var.name for var in self.sizes if var not in size_values]:
            raise ArgumentError(
                f"no input shape determines the size {missing_names[0]}; pass it as {missing_names[0]}=..."
            )
        size_text = ", ".join(f"{var.name}={size_values[var]}" for var in self.sizes)
        for i, (buffer, shape) in enumerate(zip(self.inputs, shapes)):
            check_shape(shape, buffer, size_values, self.describe_argument(i))
        for precondition in self.preconditions:
            if not fold_at_point(precondition.cond, size_values):
                raise ArgumentError(f"with {size_text}: {precondition.message}")
        return size_values

    def convert_out(self, out: object, sizes: Mapping[Var, int]) -> list[Array]:
        """Validate `out` and return its NumPy views. The caller is about to write them, so versions are incremented."""
        outputs = self.outputs
        values = out if isinstance(out, tuple | list) else [out]
        if len(values) != len(outputs):
            names = ", ".join(buffer.name for buffer in outputs)
            raise ArgumentError(f"out must have {len(outputs)} arrays ({names}), got {len(values)}")
        out_arrays = []
        for value, buffer in zip(values, outputs):
            description = f"out ({buffer.name})"
            out_arrays.append(out_array := convert_to_array(value, description))
            check_dtype_and_rank(out_array, buffer, description)
            check_shape(out_array.shape, buffer, sizes, description)
            if not out_array.flags.writeable or isinstance(value, np.generic):
                raise ArgumentError(f"{description} is read-only; pass a writeable array, or omit out=")
            is_broadcast = any(stride == 0 and extent > 1 for stride, extent in zip(out_array.strides, out_array.shape))
            if out_array.size and (
                is_broadcast or any(np.shares_memory(out_array, other_array) for other_array in out_arrays[:-1])
            ):
                raise ArgumentError(
                    f"{description} overlaps itself or another output; pass arrays whose elements do not share memory"
                )
        for value in values:
            increment_torch_version(value)
        return out_arrays

    def parse_size_keywords(self, keywords: Mapping[str, object]) -> dict[Var, int]:
        variables_by_name = {var.name: var for var in self.sizes}
        size_values = {}
        for name, value in keywords.items():
            if name not in variables_by_name:
                raise ArgumentError(
                    f"the kernel has no keyword {name}; it takes {', '.join(['out', *variables_by_name])}"
                )
            if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= MAX_EXTENT:
                raise ArgumentError(f"the size {name} must be an integer from 0 to 2**48, not {value!r}")
            size_values[variables_by_name[name]] = int(value)
        return size_values


def _collect_size_variables(nodes: Iterable[Node]) -> list[Var]:
    size_variables: set[Var] = set()
    for node in iterate_postorder(nodes):
        extents = [var.extent for var in node.reducer.axes] if isinstance(node, Reduce) else []
        size_variables.update(
            var for expression in (node, *extents) for var in expression.free_variables if is_size(var)
        )
    return sorted(size_variables, key=lambda var: var.name)


def _validate_inputs(inputs: list[object], outputs: Sequence[Buffer]) -> tuple[Buffer, ...]:
    buffers: list[Buffer] = []
    for value in inputs:
        if not isinstance(value, Tensor) or value.buffer.data_source is not None:
            description = f"array of shape {value.shape}" if isinstance(value, np.ndarray) else f"{value!r:.100}"
            raise DefinitionError(f"the input {description} is not a placeholder; list only results of tx.placeholder")
        buffers.append(value.buffer)
    if len(set(buffers)) < len(buffers):
        duplicate_buffer = next(buffer for buffer in buffers if buffers.count(buffer) > 1)
        raise DefinitionError(f"the input {duplicate_buffer.name} is listed twice; list each placeholder once")
    for source_buffer in collect_sources(outputs):
        if source_buffer.data_source is None and source_buffer not in buffers:
            consumer_name = next(
                (stage.name for stage in collect_stages(outputs) if source_buffer in stage.inputs), "an output"
            )
            has_same_name = any(buffer.name == source_buffer.name for buffer in buffers)
            raise DefinitionError(
                f"{consumer_name} reads the placeholder {source_buffer.name}, which is missing; add it to the inputs"
                + "\n  The input of that name is another placeholder: each tx.placeholder call creates a new one."
                * has_same_name
            )
    return tuple(buffers)


def _solve_extent(extent: Node, actual_extent: int, size_values: Mapping[Var, int]) -> dict[Var, int] | None:
    """Solve `extent == actual_extent`. Return None unless `extent` is affine in exactly one unknown size."""
    unknown_sizes = [var for var in extent.free_variables if var not in size_values]
    if len(unknown_sizes) != 1:
        return None
    (var,) = unknown_sizes
    if extent is var:
        return {var: actual_extent}
    affine_form = get_affine_form(
        substitute_variables([extent], {size: create_const(value) for size, value in size_values.items()})[0]
    )
    if affine_form.terms.keys() != {var}:
        return None
    return {var: max((actual_extent - affine_form.offset) // affine_form.terms[var], 0)}


def check_dtype_and_rank(array: Array, buffer: Buffer, description: str) -> None:
    if array.dtype.newbyteorder("=") != buffer.dtype.numpy:
        raise ArgumentError(
            f"{description} has dtype {array.dtype}, but the kernel takes {buffer.dtype};"
            f' convert it with .astype("{buffer.dtype}"), or declare the tensor as {array.dtype}'
        )
    if array.ndim != len(buffer.shape):
        raise ArgumentError(
            f"{description} has shape {array.shape}, but the kernel takes {format_shape(buffer.shape)}; reshape it"
        )


def check_shape(shape: tuple[int, ...], buffer: Buffer, sizes: Mapping[Var, int], description: str) -> None:
    for dim, (actual_extent, expected_extent) in enumerate(zip(shape, evaluate_shape(buffer, sizes))):
        if actual_extent != expected_extent:
            is_static = buffer.shape[dim].is_const
            expected_text = (
                str(expected_extent) if is_static else f"{format_expression(buffer.shape[dim])} = {expected_extent}"
            )
            raise ArgumentError(
                f"{description} has shape {shape}, but the kernel takes {format_shape(buffer.shape)}:"
                f" axis {dim} must have extent {expected_text}"
                + "; build for this shape, or declare the extent with tx.size"
                * is_static
            )
