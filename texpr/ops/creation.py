"""Operators that create tensors from scalars."""

import math
from collections.abc import Sequence

import numpy as np

import texpr.lang as tx
from texpr.errors import DefinitionError
from texpr.lang import DTypeLike, Expr, ExprLike, ShapeLike, Tensor
from texpr.lang.inplace import active_tracker
from texpr.lang.masked import check_not_masked
from texpr.lang.scalar import as_expr, get_literal_value
from texpr.limits import MAX_EXTENT
from texpr.ops.axes import convert_to_builtin, define_tensor, is_float


def _resolve_dtype(dtype_spec: DTypeLike) -> np.dtype:
    """Return the NumPy dtype that `dtype_spec` names, or raise if texpr does not support it."""
    dtype: np.dtype = as_expr(0).astype(dtype_spec).dtype
    return dtype


def _wrap_to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def check_representable(value: float, dtype: DTypeLike, description: str) -> None:
    """Raise if converting `value` to `dtype` would wrap, saturate or overflow. Rounding and truncation are allowed."""
    dtype = _resolve_dtype(dtype)
    if dtype.kind in "iu":
        is_representable = np.iinfo(dtype).min - 1 < value < np.iinfo(dtype).max + 1
    else:
        with np.errstate(over="ignore"):
            is_representable = not math.isfinite(value) or math.isfinite(np.array(float(value)).astype(dtype))
    if not is_representable:
        raise DefinitionError(
            f"{description} {value} does not fit in {dtype}; use a wider dtype, or a value in its range"
        )


def require_representable(value: Expr, dtype: DTypeLike, description: str) -> list[tuple[Expr, str]]:
    """Return the precondition under which an integer expression of sizes fits in an integer `dtype`."""
    dtype = _resolve_dtype(dtype)
    if (
        value.weak_kind != "index"
        or value.node.has_load
        or is_float(value)
        or dtype.kind not in "iu"
        or dtype == np.int64
    ):
        return []
    is_in_range = (value >= np.iinfo(dtype).min) & (value <= min(np.iinfo(dtype).max, 2**63 - 1))
    return [(is_in_range, f"{description} {value} does not fit in {dtype}")]


def convert_fill_value(value: ExprLike, dtype: DTypeLike, description: str) -> Expr:
    """Return `value` as an expression of `dtype`, after checking its range if it is a constant."""
    check_not_masked(value, description)
    fill_value = as_expr(value)
    if (literal := get_literal_value(fill_value)) is not None:
        check_representable(literal, dtype, description)
    return fill_value.astype(dtype)


def full(shape: ShapeLike, fill_value: ExprLike, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return a tensor of `shape` in which every element is `fill_value`.

    `dtype` defaults to the dtype of `fill_value`, which is bool, int64 or float32 for a Python scalar. A constant
    `fill_value` outside the range of `dtype` raises `DefinitionError`.
    """
    name = name or "full"
    value = as_expr(fill_value) if dtype is None else convert_fill_value(fill_value, dtype, f"{name}: fill_value")
    preconditions = require_representable(as_expr(fill_value), value.dtype, f"{name}: fill_value")
    result = define_tensor(convert_to_builtin(shape), lambda *index: value, name, preconditions)
    if tracker := active_tracker.get():
        tracker.record_array(result)
    return result


def zeros(shape: ShapeLike, dtype: DTypeLike = "float32", name: str | None = None) -> Tensor:
    """Return a tensor of `shape` and `dtype` in which every element is 0."""
    return full(shape, 0, dtype, name or "zeros")


def arange(
    start: ExprLike,
    stop: ExprLike | None = None,
    step: ExprLike = 1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return the vector of the values `start + i * step` from `start` up to but excluding `stop`.

    If `stop` is None, the range is from 0 to `start`. `step` must not be 0. Integer arguments may be symbolic sizes.
    `dtype` defaults to int64 if all arguments are integers, and otherwise to float32. An element outside the range of
    `dtype` raises `DefinitionError`.
    """
    name = name or "arange"
    arguments: list[ExprLike] = [0, start, step] if stop is None else [start, stop, step]
    bounds: list[ExprLike] = [convert_to_builtin(argument) for argument in arguments]
    constant_bounds = [value for value in bounds if isinstance(value, int | float)]
    if len(constant_bounds) == len(bounds):
        return _define_constant_range(constant_bounds, dtype, name)
    return _define_symbolic_range(bounds, _resolve_dtype("int64" if dtype is None else dtype), name)


def _define_constant_range(bounds: Sequence[float], dtype: DTypeLike | None, name: str) -> Tensor:
    start, stop, step = bounds
    if not all(isinstance(value, int) or math.isfinite(value) for value in bounds) or step == 0:
        raise DefinitionError(f"{name}: start, stop and step must be finite, and step must not be 0, got {bounds}")
    has_integer_bounds = all(isinstance(value, int) for value in bounds)
    quotient = -((start - stop) // step) if has_integer_bounds else (stop - start) / step
    if quotient > MAX_EXTENT:
        raise DefinitionError(f"{name}: start, stop and step {bounds} give more than the limit of 2**48 elements")
    element_count = math.ceil(max(quotient, 0))
    dtype = _resolve_dtype(("int64" if has_integer_bounds else "float32") if dtype is None else dtype)
    endpoints = (start, start + (element_count - 1) * step) if element_count else ()
    for value in endpoints:
        check_representable(value, dtype, f"{name}: the element")
    if has_integer_bounds and (dtype.kind in "iu" or all(-(2**63) <= value < 2**63 for value in endpoints)):
        # Wrapping arithmetic is exact, since the elements fit in `dtype`.
        compute_dtype, start, step = "int64", _wrap_to_int64(int(start)), _wrap_to_int64(int(step))
    else:
        compute_dtype, start, step = "float64", float(start), float(step)
    return define_tensor([element_count], lambda i: (start + i.astype(compute_dtype) * step).astype(dtype), name)


def _define_symbolic_range(bounds: Sequence[ExprLike], dtype: np.dtype, name: str) -> Tensor:
    start, stop, step = values = [as_expr(value) for value in bounds]
    if any(is_float(value) or value.node.has_load for value in values):
        raise DefinitionError(
            f"{name}: start, stop and step must be constant scalars, or all integers and sizes, got {bounds}"
        )
    if any(isinstance(value, int) and abs(value) > 2**61 for value in bounds):
        raise DefinitionError(f"{name}: the integer bounds of a symbolic range must be within 2**61 of 0, got {bounds}")
    element_count = tx.maximum(-((start - stop) // step), 0)
    preconditions: list[tuple[Expr, str]] = [(step != 0, f"{name}: step must not be 0, got {bounds[2]}")]
    # The first and last elements must fit in `dtype`, unless the range is empty.
    for value in (start, start + (element_count - 1) * step):
        preconditions += require_representable(tx.minimum(element_count, 1) * value, dtype, f"{name}: the element")
    return define_tensor([element_count], lambda i: (start + i * step).astype(dtype), name, preconditions)
