"""Describes the memory layout of a non-contiguous argument, so that a kernel variant can read it in place."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from texpr.ir.expr import Node, Var, create_const, get_size_variable
from texpr.ir.simplify import simplify_node

MIN_IN_PLACE_BYTES = 64 * 1024
"""The size below which an argument is copied. Copying it ten thousand times takes as long as compiling a variant."""
_MAX_SHORT_STRIDE = 16
"""The maximum stride that is always a constant, since the vector code for short rows depends on its value."""

type StridePattern = tuple[int | Literal["+", "-"], ...]
"""The stride of each axis in elements. "+" and "-" are the signs of strides whose magnitudes are run-time sizes."""


def get_element_strides(array: np.ndarray, dtype: np.dtype) -> tuple[int, ...] | None:
    """Return the strides of `array` in elements, or None if it is contiguous or is better copied."""
    if array.flags.c_contiguous or array.nbytes < MIN_IN_PLACE_BYTES:
        return None
    if array.dtype != dtype or not array.flags.aligned or any(stride % array.itemsize for stride in array.strides):
        return None
    strides = tuple(stride // array.itemsize * (extent > 1) for stride, extent in zip(array.strides, array.shape))
    # Without a short stride, every vector load would be a gather, and a copy performs each gather only once.
    return strides if any(0 < abs(stride) <= 2 for stride in strides) or not array.strides[-1] else None


def generalize_strides(strides: Sequence[int]) -> StridePattern:
    """Return the pattern that matches `strides` and all layouts that differ from it only in long strides."""
    return tuple(stride if abs(stride) <= _MAX_SHORT_STRIDE else "+" if stride > 0 else "-" for stride in strides)


def _get_stride_variable(input_index: int, dim: int) -> Var:
    return get_size_variable(f"stride {input_index}.{dim}")  # A user's size name is an identifier.


def create_stride_nodes(input_index: int, pattern: StridePattern) -> tuple[Node, ...]:
    return tuple(
        create_const(stride)
        if isinstance(stride, int)
        else simplify_node(_get_stride_variable(input_index, dim) * (1 if stride == "+" else -1))
        for dim, stride in enumerate(pattern)
    )


def bind_stride_variables(strides_by_input: Iterable[Sequence[int] | None]) -> dict[Var, int]:
    return {
        _get_stride_variable(input_index, dim): abs(stride)
        for input_index, strides in enumerate(strides_by_input)
        for dim, stride in enumerate(strides or ())
    }


def get_lowest_element(array: np.ndarray) -> np.ndarray:
    """Return a view of the element of `array` at the lowest address, which a kernel takes as its base address."""
    return array[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in array.strides)]
