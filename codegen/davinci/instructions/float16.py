"""Fast float16 arithmetic that matches NumPy's results but avoids its scalar float16 loops."""

from collections.abc import Callable
from functools import cache

import numpy as np

from texpr.codegen.accelerator.patterns import Array

_MIN_FAST_PATH_ELEMENTS = 2048
"""Below this element count, the several passes of the fast path cost more than one scalar float16 pass."""
_POSITIVE_INFINITY_BITS, _NEGATIVE_INFINITY_BITS = 0x7C00, 0xFC00


@cache
def _build_lookup_table(function: Callable[[Array], Array], dtype: type) -> Array:
    all_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    return function(all_values.astype(np.float32)).astype(dtype)


def apply_function_by_lookup(function: Callable[[Array], Array], x: Array) -> Array:
    """Return `function(x)`. For float16, read a lookup table that is computed in float32 and rounded."""
    return _build_lookup_table(function, np.float16).take(x.view(np.uint16)) if x.dtype == np.float16 else function(x)


def widen_values(x: Array) -> Array:
    """Convert `x` to float32 if it is float16, or else to float64, so that products are exact."""
    if x.dtype != np.float16:
        return x.astype(np.float64)
    return _build_lookup_table(np.asarray, np.float32).take(x.view(np.uint16))


def _compute_extremum(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    if a.dtype == np.float16 and a.size >= _MIN_FAST_PATH_ELEMENTS:
        x, y = a.view(np.int16), b.view(np.int16)
        max_bits = np.maximum(x, y)
        if (
            max_bits.max() <= _POSITIVE_INFINITY_BITS
            and np.maximum(a.view(np.uint16), b.view(np.uint16)).max() <= _NEGATIVE_INFINITY_BITS
        ):
            # Without NaN, the bit patterns compare like integers, in reverse order if both values are negative.
            result_bits: Array = (max_bits if ufunc is np.maximum else np.minimum(x, y)) ^ ((x ^ y) & (max_bits >> 15))
            return result_bits.view(np.float16)
    return np.asarray(ufunc(a, b))


def compute_maximum(a: Array, b: Array) -> Array:
    return _compute_extremum(np.maximum, a, b)


def compute_minimum(a: Array, b: Array) -> Array:
    return _compute_extremum(np.minimum, a, b)
