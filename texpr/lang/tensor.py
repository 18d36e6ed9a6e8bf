"""The `Tensor` class and the functions that define tensors."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NoReturn, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike

from texpr.analysis.bounds_checking import check_stage_bounds
from texpr.errors import DefinitionError
from texpr.float_state import use_default_float_state
from texpr.ir.dtypes import FLOAT32, FLOAT64, DType, as_dtype, promote_to_float, promote_types
from texpr.ir.expr import FALSE, TRUE, ZERO, Buffer, Node, Producer, Var, create_axis, get_loop_variables, sort_nodes
from texpr.ir.printer import format_expression
from texpr.ir.simplify import simplify_node
from texpr.ir.stage import Precondition, Stage
from texpr.lang.dispatch import call_operator
from texpr.lang.inplace import InPlaceOperators, mark_as_view
from texpr.lang.masked import check_not_masked
from texpr.lang.scalar import (
    DTypeLike,
    Expr,
    OperatorMixin,
    Scalar,
    ScalarLike,
    as_expr,
    coerce_to_dtype,
    convert_to_condition,
    create_index_expr,
    resolve_weak_type,
)
from texpr.lang.shapes import (
    Shape,
    as_shape,
    broadcast_shapes,
    compute_view,
    convert_index,
    format_shape,
    is_broadcast,
    is_index,
)
from texpr.lang.size_sympy import SympyFormula
from texpr.lang.sizes import Extent, Size, to_extent

# NumPy converts a nested list of any element type. `list` is invariant, so `list[object]` would reject a `list[int]`.
type TensorLike = Tensor | ScalarLike | np.ndarray | list[Any]
"""A `Tensor`, or a value that converts to one: a scalar, or an array or a nested list, which becomes a constant."""

type ExprLike = ScalarLike | Tensor
"""A value that converts to a single `Expr`: a scalar or a 0-d tensor."""

type ExtentLike = int | np.integer | Scalar | SympyFormula
type ShapeLike = ExtentLike | Sequence[ExtentLike] | np.ndarray
"""A sequence of extents, or the extent of a vector. An extent is an integer or an integer expression of sizes."""

type IntegersLike = SupportsIndex | Sequence[SupportsIndex]
type PreconditionPairs = Iterable[tuple[ScalarLike, str]]

type FixedIndex = int | np.integer | Size
type AxisSubscript = FixedIndex | Expr | slice | EllipsisType | Tensor | np.ndarray | list[Any] | None
type Subscript = AxisSubscript | tuple[AxisSubscript, ...]
type ElementOrSubtensor = Any
"""An `Expr` if every axis is indexed, and otherwise a `Tensor`. A tensor's rank is not part of its static type."""


class Tensor(OperatorMixin[TensorLike, "Tensor"], InPlaceOperators):
    """A symbolic, immutable array: a placeholder, a constant or the output of a stage."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    @property
    def name(self) -> str:
        """The name that identifies the tensor in schedules, listings and messages."""
        return self.buffer.name

    @property
    def shape(self) -> tuple[Extent, ...]:
        """An int for each fixed extent, and a `Size` for each symbolic one."""
        return tuple(map(to_extent, self.buffer.shape))

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of the elements."""
        return self.buffer.dtype.numpy

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.buffer.shape)

    @property
    def size(self) -> Extent:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    @mark_as_view
    def T(self) -> Tensor:
        """The transpose, with the axes in reverse order."""
        return create_tensor_from_nodes(
            self.buffer.shape[::-1], lambda indices: self.load_element(indices[::-1]), "transpose"
        )

    def __repr__(self) -> str:
        return f"Tensor({self.name}: {self.buffer.dtype}{format_shape(self.buffer.shape)})"

    def _repr_html_(self) -> str:
        from texpr.visualization.definition import render_definition

        return render_definition(self.buffer)

    def load_element(self, indices: Sequence[Node]) -> Expr:
        """Return the element at `indices`, which are IR nodes. User definitions use `tensor[i, j]` instead."""
        dtype = self.buffer.dtype
        return Expr(self.buffer[indices].cast(dtype.arithmetic_dtype), dtype)

    @overload
    def __getitem__(self, key: Expr | tuple[Expr, *tuple[Expr | FixedIndex, ...]]) -> Expr: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: FixedIndex | tuple[FixedIndex, ...]) -> ElementOrSubtensor: ...
    @overload
    def __getitem__(self, key: tuple[Expr | FixedIndex, ...]) -> Expr: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Subscript) -> Tensor: ...
    def __getitem__(self, key: Subscript) -> Tensor | Expr:
        """Index as in NumPy, but not by a mask. One integer or expression for every axis selects one element."""
        keys = key if isinstance(key, tuple) else (key,)
        if any(_is_array(k) or (isinstance(k, Tensor) and k.ndim) for k in keys):
            return call_operator("gather_tensor", Tensor, self, keys)
        if len(keys) == self.ndim and all(map(is_index, keys)):
            if any(isinstance(k, Expr) and get_loop_variables(k.node) for k in keys):
                keys = tuple(as_expr(k) if isinstance(k, Tensor) else k for k in keys)  # Computed indices never wrap.
            return self.load_element([convert_index(self.buffer, dim, k) for dim, k in enumerate(keys)])
        return slice_tensor(self, keys, "slice")

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise DefinitionError(f"{self.name} is immutable; define a new tensor with tx.compute or tx.where")

    def __len__(self) -> int:
        if not self.ndim or not self.buffer.shape[0].is_const:
            raise DefinitionError(
                f"{self} does not support len() or iteration, which require a constant extent on axis 0"
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[ElementOrSubtensor]:
        return (self[i] for i in range(len(self)))

    def __pos__(self) -> Tensor:
        return Tensor(self.buffer)  # NumPy returns a copy, which an in-place operator may modify.

    def __matmul__(self, other: TensorLike) -> Tensor:
        return call_operator("matmul", Tensor, self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return call_operator("matmul", Tensor, other, self)

    def reshape(self, *shape: ShapeLike, name: str | None = None) -> Tensor:
        """Return the elements in row-major order with a new `shape`: a tuple or separate extents. One may be -1."""
        return call_operator("reshape", Tensor, self, shape[0] if len(shape) == 1 else shape, name)

    def transpose(self, *axes: IntegersLike | None, name: str | None = None) -> Tensor:
        """Permute the axes into the order `axes`: a tuple or separate integers. The default order is reversed."""
        return call_operator("transpose", Tensor, self, axes[0] if len(axes) == 1 else axes or None, name)

    def ravel(self, *, name: str | None = None) -> Tensor:
        """Return the elements as a vector, in row-major order."""
        return self.reshape(-1, name=name)

    # Options are keyword-only, because the parameter after `axis` is `dtype` in NumPy but `keepdims` in `tx.ops`.

    def sum(
        self,
        axis: IntegersLike | None = None,
        *,
        keepdims: bool = False,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Return the sum over `axis`. See [`tx.ops.sum`][texpr.ops.sum] for the parameters."""
        return call_operator("sum", Tensor, self, axis, keepdims=keepdims, dtype=dtype, name=name)

    def prod(
        self,
        axis: IntegersLike | None = None,
        *,
        keepdims: bool = False,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Tensor:
        """Return the product over `axis`. See [`tx.ops.prod`][texpr.ops.prod] for the parameters."""
        return call_operator("prod", Tensor, self, axis, keepdims=keepdims, dtype=dtype, name=name)

    def mean(self, axis: IntegersLike | None = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
        """Return the arithmetic mean over `axis`. See [`tx.ops.mean`][texpr.ops.mean] for the parameters."""
        return call_operator("mean", Tensor, self, axis, keepdims=keepdims, name=name)

    def var(
        self, axis: IntegersLike | None = None, *, keepdims: bool = False, ddof: float = 0, name: str | None = None
    ) -> Tensor:
        """Return the variance over `axis`. See [`tx.ops.var`][texpr.ops.var] for the parameters."""
        return call_operator("var", Tensor, self, axis, keepdims=keepdims, ddof=ddof, name=name)

    def std(
        self, axis: IntegersLike | None = None, *, keepdims: bool = False, ddof: float = 0, name: str | None = None
    ) -> Tensor:
        """Return the standard deviation over `axis`. See [`tx.ops.std`][texpr.ops.std] for the parameters."""
        return call_operator("std", Tensor, self, axis, keepdims=keepdims, ddof=ddof, name=name)

    def cumsum(
        self, axis: SupportsIndex | None = None, *, dtype: DTypeLike | None = None, name: str | None = None
    ) -> Tensor:
        """Return the inclusive prefix sums along `axis`. See [`tx.ops.cumsum`][texpr.ops.cumsum] for the parameters."""
        return call_operator("cumsum", Tensor, self, axis, dtype=dtype, name=name)

    def any(self, axis: IntegersLike | None = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
        """Return whether any element over `axis` is nonzero. See [`tx.ops.any`][texpr.ops.any] for the parameters."""
        return call_operator("any", Tensor, self, axis, keepdims=keepdims, name=name)

    def all(self, axis: IntegersLike | None = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
        """Return whether every element over `axis` is nonzero. See [`tx.ops.all`][texpr.ops.all] for the parameters."""
        return call_operator("all", Tensor, self, axis, keepdims=keepdims, name=name)

    def max(self, axis: IntegersLike | None = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
        """Return the maximum over `axis`. See [`tx.ops.max`][texpr.ops.max] for the parameters."""
        return call_operator("max", Tensor, self, axis, keepdims=keepdims, name=name)

    def min(self, axis: IntegersLike | None = None, *, keepdims: bool = False, name: str | None = None) -> Tensor:
        """Return the minimum over `axis`. See [`tx.ops.min`][texpr.ops.min] for the parameters."""
        return call_operator("min", Tensor, self, axis, keepdims=keepdims, name=name)

    def argmax(
        self,
        axis: SupportsIndex | None = None,
        *,
        keepdims: bool = False,
        select_last_index: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Return the int64 index of the maximum along `axis`.

        See [`tx.ops.argmax`][texpr.ops.argmax] for the parameters.
        """
        return call_operator(
            "argmax", Tensor, self, axis, keepdims=keepdims, select_last_index=select_last_index, name=name
        )

    def argmin(
        self,
        axis: SupportsIndex | None = None,
        *,
        keepdims: bool = False,
        select_last_index: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Return the int64 index of the minimum along `axis`.

        See [`tx.ops.argmin`][texpr.ops.argmin] for the parameters.
        """
        return call_operator(
            "argmin", Tensor, self, axis, keepdims=keepdims, select_last_index=select_last_index, name=name
        )

    def _get_element(self) -> Expr:
        if self.ndim:
            raise DefinitionError(f"{self} has ndim={self.ndim}, but a scalar expression is required; index every axis")
        return self.load_element(())

    def _apply_operator(self, name: str, function: Callable[..., Expr], *operands: object) -> Tensor | Expr:
        return apply_elementwise(name, function, *operands)


def _is_array(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def convert_to_sequence(value: object) -> Sequence[object]:
    """Return `value` if it is a tuple or a list, and otherwise `[value]`."""
    return value if isinstance(value, tuple | list) else [value]


def validate_name(name: object, default_name: str) -> str:
    if name is not None and not (isinstance(name, str) and name):
        raise DefinitionError(f"name must be a non-empty string, got {name!r}")
    return default_name if name is None else name


def placeholder(shape: ShapeLike, dtype: DTypeLike = "float32", name: str | None = None) -> Tensor:
    """Return an input tensor of `shape` and `dtype`, whose data is passed at call time."""
    name = validate_name(name, "input")
    return Tensor(Buffer(name, as_shape(shape, name), as_dtype(dtype)))


def constant(array: ArrayLike, name: str | None = None) -> Tensor:
    """Return a tensor that holds a copy of `array`, as a build-time constant. Python floats become float32."""
    return _create_constant(array, validate_name(name, "constant"), FLOAT32)


@use_default_float_state
def _create_constant(array: object, name: str, float_dtype: DType) -> Tensor:
    """Return a constant tensor that holds a copy of `array`, with Python floats converted to `float_dtype`."""
    check_not_masked(array, f"the data of {name}")
    try:
        source_array = np.asanyarray(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DefinitionError(f"the data of {name} is not an array that NumPy can read: {error}") from None
    check_not_masked(source_array, f"the data of {name}")  # `__array__` may return a masked array.
    has_python_floats = source_array.dtype == np.float64 and not hasattr(array, "dtype")
    dtype = float_dtype if has_python_floats else as_dtype(source_array.dtype)
    with np.errstate(over="ignore"):
        data = np.array(source_array, dtype.numpy, order="C")
    if has_python_floats and (overflowed_values := source_array[np.isinf(data) & np.isfinite(source_array)]).size:
        raise DefinitionError(
            f"the literal {overflowed_values[0]} in {name} does not fit in {dtype}; pass a float64 array"
        )
    data.flags.writeable = False
    return Tensor(Buffer(name, as_shape(data.shape, name), dtype, data))


def convert_array_operands(operands: Sequence[object]) -> list[object]:
    """Convert each array or list in `operands` to a constant.

    Python floats are not rounded to float32 if the result is float64.
    """
    dtypes = (as_dtype(value.dtype) for value in operands if isinstance(value, Tensor))
    float_dtype = FLOAT64 if FLOAT64 in map(promote_to_float, dtypes) else FLOAT32
    return [_create_constant(value, "constant", float_dtype) if _is_array(value) else value for value in operands]


# The type parameters make mypy select the first overload when it cannot infer the result of `fn`.
@overload
def compute[Element: ExprLike](
    shape: ShapeLike, fn: Callable[..., Element], name: str | None = None, *, requires: PreconditionPairs = ()
) -> Tensor: ...
@overload
def compute[Elements: tuple[ExprLike, ...]](
    shape: ShapeLike, fn: Callable[..., Elements], name: str | None = None, *, requires: PreconditionPairs = ()
) -> tuple[Tensor, ...]: ...
def compute(
    shape: ShapeLike,
    fn: Callable[..., ExprLike | tuple[ExprLike, ...]],
    name: str | None = None,
    *,
    requires: PreconditionPairs = (),
) -> Tensor | tuple[Tensor, ...]:
    """Return the tensor of `shape` whose elements are `fn(*indices)`, or a tuple of tensors if `fn` returns a tuple.

    `requires` holds (condition on sizes, message) pairs, which are checked at definition time if possible, and
    otherwise at call time.
    """
    name = validate_name(name, "compute")
    axes = _create_axes(fn, as_shape(shape, name), name, leading_parameter_count=0)
    result = fn(*map(create_index_expr, axes))
    values = [resolve_weak_type(value) for value in _convert_body_values(result, name)]
    outputs = create_output_buffers(name, axes, [value.ir_dtype for value in values])
    body = tuple(value.node.cast(value.ir_dtype) for value in values)
    preconditions = tuple(Precondition(convert_to_condition(cond), message) for cond, message in requires)
    stage = Stage(name=name, outputs=outputs, axes=axes, body=body, preconditions=preconditions)
    tensors = finalize_stage(stage)
    return tensors if isinstance(result, tuple) else tensors[0]


@overload
def recurrence(
    shape: ShapeLike, fn: Callable[..., ExprLike], dtype: DTypeLike = "float32", name: str | None = None
) -> Tensor: ...
@overload
def recurrence(
    shape: ShapeLike,
    fn: Callable[..., tuple[ExprLike, ...]],
    dtype: tuple[DTypeLike, ...] | list[DTypeLike],
    name: str | None = None,
) -> tuple[Tensor, ...]: ...
def recurrence(
    shape: ShapeLike,
    fn: Callable[..., ExprLike | tuple[ExprLike, ...]],
    dtype: DTypeLike | tuple[DTypeLike, ...] | list[DTypeLike] = "float32",
    name: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Return a tensor like `compute`, where `fn(self, *indices)` may read earlier elements of `self`.

    Elements are computed in row-major order. If `dtype` is a tuple, `self` and the result are tuples of coupled
    tensors.
    """
    name, is_coupled = validate_name(name, "recurrence"), isinstance(dtype, tuple | list)
    axes = _create_axes(fn, as_shape(shape, name), name, leading_parameter_count=1)
    dtype_specs = dtype if isinstance(dtype, tuple | list) else [dtype]
    outputs = create_output_buffers(name, axes, [as_dtype(dtype_spec) for dtype_spec in dtype_specs])
    tensors = tuple(map(Tensor, outputs))
    for output_buffer in outputs:
        output_buffer.data_source = _PENDING_RECURRENCE
    values = _convert_body_values(fn(tensors if is_coupled else tensors[0], *map(create_index_expr, axes)), name)
    if len(values) != len(outputs):
        raise DefinitionError(f"{name} has {len(outputs)} dtypes, but fn returns {len(values)} values")
    body = tuple(_cast_to_output(output_buffer, value) for output_buffer, value in zip(outputs, values))
    stage = Stage(name=name, outputs=outputs, axes=axes, body=body)
    finalize_stage(stage)
    return tensors if is_coupled else tensors[0]


_PENDING_RECURRENCE = Producer()
"""The `data_source` of a recurrence's output buffers while its `fn` is being called."""


def _cast_to_output(output_buffer: Buffer, value: Expr) -> Node:
    if value.weak_kind:
        is_assignable = (
            output_buffer.dtype.is_float
            or value.ir_dtype.kind == "bool"
            or (value.ir_dtype.is_integer and output_buffer.dtype.is_integer)
        )
    else:
        is_assignable = promote_types(value.ir_dtype, output_buffer.dtype) is output_buffer.dtype
    if not is_assignable:
        raise DefinitionError(
            f"the body of {output_buffer.name} is {value.ir_dtype}, wider than its dtype {output_buffer.dtype};"
            f' pass dtype="{value.ir_dtype}", or narrow the body with .astype("{output_buffer.dtype}")'
        )
    return coerce_to_dtype(value, output_buffer.dtype).cast(output_buffer.dtype)


def _create_axes(fn: Callable[..., object], shape: Shape, name: str, leading_parameter_count: int) -> tuple[Var, ...]:
    """Return one axis for each extent of `shape`, named after the parameters of `fn`.

    The first `leading_parameter_count` parameters are skipped.
    """
    try:
        signature = inspect.signature(fn, annotation_format=Format.STRING)
        signature.bind(*range(leading_parameter_count + len(shape)))
    except TypeError, ValueError:
        expected_parameters = "self and " * leading_parameter_count + f"{len(shape)} indices"
        raise DefinitionError(
            f"{name} has shape {format_shape(shape)}, so fn must accept {expected_parameters}"
        ) from None
    parameter_names = [
        parameter.name for parameter in signature.parameters.values() if parameter.kind < parameter.VAR_POSITIONAL
    ][leading_parameter_count:]
    return tuple(
        create_axis(parameter_names[dim] if dim < len(parameter_names) else f"i{dim}", extent)
        for dim, extent in enumerate(shape)
    )


def _convert_body_values(result: object, name: str) -> list[Expr]:
    if result is None or (isinstance(result, tuple) and not result):
        raise DefinitionError(f"fn of {name} returned {result!r}; it must return the value of an element")
    return [as_expr(value) for value in (result if isinstance(result, tuple) else [result])]


def create_output_buffers(name: str, axes: Sequence[Var], dtypes: Sequence[DType]) -> tuple[Buffer, ...]:
    shape = tuple(var.extent for var in axes)
    names = [name] if len(dtypes) == 1 else [f"{name}.v{i}" for i in range(len(dtypes))]
    return tuple(Buffer(output_name, shape, dtype) for output_name, dtype in zip(names, dtypes))


def finalize_stage(stage: Stage, bound_variables: Sequence[Var] = ()) -> tuple[Tensor, ...]:
    """Validate `stage`, set it as the source of its output buffers, and return them as tensors."""
    used_variables = frozenset().union(*map(get_loop_variables, stage.body))
    for unbound_variable in sort_nodes(used_variables.difference(stage.axes, bound_variables)):
        hint = (
            f"reduce over it, as in tx.sum(..., axis={unbound_variable.name})"
            if unbound_variable.role == "reduce"
            else "it belongs to another definition; use the parameters of this definition's fn"
        )
        raise DefinitionError(f"{stage.name} uses the axis {unbound_variable.name}, which is unbound: {hint}")
    for buffer in stage.inputs:
        if buffer.data_source is _PENDING_RECURRENCE:
            raise DefinitionError(
                f"{stage.name} is a tensor computed from the recurrence {buffer.name}, which is still being"
                f" defined; read {buffer.name} one element at a time"
            )
    for precondition in stage.preconditions:
        if simplify_node(precondition.cond) is FALSE:
            raise DefinitionError(precondition.message)
        if precondition.cond.has_load or get_loop_variables(precondition.cond):
            raise DefinitionError(
                f"{stage.name} has a condition in requires= that depends on data or on an axis:"
                f" {format_expression(precondition.cond)}"
            )
    stage = check_stage_bounds(stage)
    for output_buffer in stage.outputs:
        output_buffer.data_source = stage
    return tuple(map(Tensor, stage.outputs))


def create_tensor_from_nodes(
    shape: Shape,
    compute_element: Callable[[Sequence[Var]], Expr],
    name: str,
    preconditions: Sequence[Precondition] = (),
) -> Tensor:
    """Return a tensor like `compute`, with `shape` and the indices passed to `compute_element` as IR nodes."""
    precondition_pairs = [
        (Expr(precondition.cond), precondition.message)
        for precondition in preconditions
        if precondition.cond is not TRUE
    ]
    extents = [create_index_expr(extent) for extent in shape]
    return compute(
        extents, lambda *indices: compute_element([i.node for i in indices]), name, requires=precondition_pairs
    )


@mark_as_view
def slice_tensor(tensor: Tensor, keys: Sequence[object], name: str) -> Tensor:
    """Return `tensor[keys]` as a stage named `name`."""
    preconditions: list[Precondition] = []
    shape, map_indices = compute_view(tensor.buffer, keys, preconditions)
    return create_tensor_from_nodes(
        shape, lambda indices: tensor.load_element(map_indices(indices)), name, preconditions
    )


def as_tensor(value: object) -> Tensor:
    """Return `value` as a tensor. An array becomes a constant, and a closed expression becomes a 0-d tensor."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Scalar):
        return create_tensor_from_nodes((), lambda _: as_expr(value), "scalar")
    if isinstance(value, np.ndarray | np.generic | list | int | float):
        return constant(value)
    raise DefinitionError(f"expected a tensor, got {type(value).__name__}")


def load_broadcast_element(tensor: Tensor, indices: Sequence[Var]) -> Expr:
    """Return the element of `tensor` that broadcasts to `indices`, the axes of the result."""
    trailing_indices = indices[len(indices) - tensor.ndim :]
    return tensor.load_element(
        [ZERO if is_broadcast(extent, i.extent) else i for i, extent in zip(trailing_indices, tensor.buffer.shape)]
    )


def apply_elementwise(name: str, function: Callable[..., Expr], *operands: object) -> Tensor | Expr:
    """Apply `function` to `operands`, elementwise with broadcasting if any operand is a tensor."""
    tensors = [value for value in operands if isinstance(value, Tensor)]
    has_loop_variables = any(isinstance(value, Expr) and get_loop_variables(value.node) for value in operands)
    if not tensors or has_loop_variables:
        return function(*map(as_expr, operands))
    values = convert_array_operands(operands)
    shape, preconditions = broadcast_shapes([value.buffer for value in values if isinstance(value, Tensor)])

    def compute_element(indices: Sequence[Var]) -> Expr:
        return function(*(load_broadcast_element(v, indices) if isinstance(v, Tensor) else as_expr(v) for v in values))

    return create_tensor_from_nodes(shape, compute_element, name, preconditions)
