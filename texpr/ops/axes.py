"""Helpers shared by the operators: option validation, float promotion, and reductions over axes given by index."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import SupportsIndex, overload

import numpy as np

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import Expr, ExprLike, ShapeLike, Size, Tensor
from texpr.lang.masked import check_not_masked
from texpr.lang.scalar import as_expr
from texpr.lang.shapes import as_shape
from texpr.lang.tensor import ExtentLike, PreconditionPairs

type IndexValue = int | Size | Expr
"""An index or an extent."""


def define_tensor(
    shape: ShapeLike, compute_element: Callable[..., ExprLike], name: str, requires: PreconditionPairs = ()
) -> Tensor:
    """Call `tx.compute` with a return type of a single tensor."""
    result: Tensor = tx.compute(shape, compute_element, name, requires=requires)
    return result


def get_extent(x: Tensor, dim: int) -> Expr:
    """Return `x.shape[dim]` as an expression, so that callers handle static and symbolic extents uniformly."""
    return as_expr(x.shape[dim])


def is_float(x: Tensor | Expr) -> bool:
    return "float" in x.dtype.name


def get_float_dtype(x: Tensor | Expr) -> np.dtype:
    """Return the result dtype of a float function of `x`."""
    return (as_expr(x.dtype.type(0)) * 1.0).dtype


def convert_to_float(value: Expr) -> Expr:
    """Convert an integer or bool `value` to the result dtype of float functions. Weak typing is preserved."""
    if is_float(value):
        return value
    return value * 1.0 if value.weak_kind else value.astype(get_float_dtype(value))


def widen_to_float32(value: Expr) -> Expr:
    """Convert a 16-bit float `value` to float32, so that an intermediate stage does not round it."""
    return value.astype("float32") if is_float(value) and value.dtype.itemsize == 2 else value


def convert_coefficient(coefficient: ExprLike, data: Expr) -> Expr:
    """Convert a scalar option such as `eps`, so that a NumPy integer does not promote `data` to float64."""
    value = as_expr(coefficient)
    return value if value.weak_kind or is_float(value) else value.astype(get_float_dtype(data))


def normalize_axis(x: Tensor, axis: object, rank: int | None = None) -> int:
    """Return `axis` as a non-negative dimension index. `rank` defaults to `x.ndim`."""
    rank, axis = x.ndim if rank is None else rank, convert_to_builtin(axis)
    if not isinstance(axis, Integral) or not -rank <= int(axis) < rank:
        hint = f"axis must be an integer from {-rank} to {rank - 1}" if rank else "its rank is 0"
        raise DefinitionError(f"{x} has no axis {axis!r}; {hint}")
    return int(axis) % rank


def normalize_axes(x: Tensor, axis: object) -> list[int]:
    """Return `axis` as a sorted list of non-negative dimension indices. None selects every axis of `x`.

    As in NumPy's reductions, a 0-d tensor accepts the integer axes 0 and -1.
    """
    if not x.ndim and isinstance(axis := convert_to_builtin(axis), int) and axis in (0, -1):
        return []
    dims = [normalize_axis(x, dim) for dim in (range(x.ndim) if axis is None else convert_to_list(axis))]
    if len(set(dims)) < len(dims):
        raise DefinitionError(f"axis={axis!r} contains a duplicate axis of {x.name}")
    return sorted(dims)


def replace_item[T, U](values: Sequence[T], dim: int, value: U) -> tuple[T | U, ...]:
    return (*values[:dim], value, *values[dim + 1 :])


def require_nonempty(x: Tensor, dims: Sequence[int], operator_name: str) -> PreconditionPairs:
    return [(get_extent(x, dim) > 0, f"{operator_name} of {x.name} has no result: axis {dim} is empty") for dim in dims]


def create_reduction_axes(x: Tensor, dims: Sequence[int]) -> dict[int, Expr]:
    return {dim: tx.reduce_axis(x.shape[dim], "k" if len(dims) == 1 else f"k{dim}") for dim in dims}


def define_reduction(
    x: Tensor,
    dims: Sequence[int],
    keepdims: bool,
    compute_element: Callable[[tuple[Expr, ...], list[Expr]], Expr],
    name: str,
    requires: PreconditionPairs = (),
) -> Tensor:
    """Define a tensor that reduces `x` over `dims`, with elements `compute_element(input_index, reduction_axes)`."""
    reduction_axes = create_reduction_axes(x, dims)
    output_dims = [dim for dim in range(x.ndim) if keepdims or dim not in reduction_axes]

    def compute_output(*output_index: Expr) -> Expr:
        index = {**dict(zip(output_dims, output_index)), **reduction_axes}
        return compute_element(
            tuple(index[dim] for dim in range(x.ndim)), list(reduction_axes.values()) or [tx.reduce_axis(1)]
        )

    return define_tensor(
        [1 if d in reduction_axes else x.shape[d] for d in output_dims], compute_output, name, requires
    )


@overload
def convert_to_builtin[Option: (float, ExtentLike, ShapeLike, ExprLike)](value: Option) -> Option: ...
@overload
def convert_to_builtin(value: object) -> object: ...
def convert_to_builtin(value: object) -> object:
    """Convert the NumPy scalars and arrays in `value` to Python scalars and lists, whose arithmetic cannot wrap."""
    if isinstance(value, np.ndarray | np.generic):
        check_not_masked(value, "an operator's option")
        return value.tolist()
    if isinstance(value, Tensor) and not value.ndim and value.dtype.kind in "iu":
        return _get_static_integer(value)
    if type(value) is list or type(value) is tuple:
        return type(value)(map(convert_to_builtin, value))
    return value


def _get_static_integer(tensor: Tensor) -> int:
    """Return the value of the 0-d integer `tensor`.

    Under `jit`, a NumPy integer argument is a 0-d tensor, and `operator.index` specializes the kernel on its value.
    """
    if isinstance(tensor, SupportsIndex):
        with suppress(TypeError):
            return operator.index(tensor)
    raise DefinitionError(f"an operator option must be a compile-time integer, got the run-time tensor {tensor}")


@overload
def convert_to_list(value: ShapeLike) -> list[IndexValue]: ...
@overload
def convert_to_list(value: object) -> Sequence[object]: ...
def convert_to_list(value: object) -> Sequence[object]:
    """Return the option `value`, which is a scalar or a sequence, as a list."""
    value = convert_to_builtin(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else [value]


def validate_shape(shape: ShapeLike, name: str) -> list[IndexValue]:
    """Check `shape` and return it as a list, for operators that use its extents before `tx.compute` checks them."""
    extents = convert_to_list(shape)
    as_shape(extents, name)
    return extents
