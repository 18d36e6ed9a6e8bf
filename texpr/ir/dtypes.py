"""Element types and their promotion."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import numpy.typing as npt

from texpr.errors import DefinitionError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One element type. There is one instance per type, so compare with `is`."""

    name: str
    kind: Literal["bool", "int", "uint", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def size_bytes(self) -> int:
        return max(self.bits // 8, 1)

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The minimum and maximum values of an integer or bool type."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @cached_property
    def numpy(self) -> np.dtype:
        if self is BFLOAT16:
            import ml_dtypes

            bfloat16: np.dtype = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.name)

    @cached_property
    def arithmetic_dtype(self) -> DType:
        """The type in which arithmetic on this type is performed: float32 for the 16-bit floats."""
        return FLOAT32 if self.is_float and self.bits == 16 else self

    def wrap_integer(self, value: int) -> int:
        """Return `value` wrapped to the range of this integer type, as in two's complement."""
        min_value = self.limits[0]
        return (value - min_value) % (1 << self.bits) + min_value


BOOL = DType("bool", "bool", 1)
SIGNED_DTYPES = {bits: DType(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64)}
UNSIGNED_DTYPES = {bits: DType(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64)}
FLOAT16 = DType("float16", "float", 16)
BFLOAT16 = DType("bfloat16", "float", 16)
FLOAT32 = DType("float32", "float", 32)
FLOAT64 = DType("float64", "float", 64)
INT32, INT64, UINT64 = SIGNED_DTYPES[32], SIGNED_DTYPES[64], UNSIGNED_DTYPES[64]

DTYPES_BY_NAME = {
    dtype.name: dtype
    for dtype in (BOOL, *SIGNED_DTYPES.values(), *UNSIGNED_DTYPES.values(), FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
}


def as_dtype(dtype_spec: npt.DTypeLike | None) -> DType:
    """Return the `DType` for `dtype_spec`, a type name or a NumPy type."""
    if isinstance(dtype_spec, str) and dtype_spec in DTYPES_BY_NAME:
        return DTYPES_BY_NAME[dtype_spec]
    try:
        return DTYPES_BY_NAME[np.dtype(dtype_spec).name if dtype_spec is not None else ""]
    except TypeError, ValueError, KeyError:
        raise DefinitionError(f"unknown dtype {dtype_spec!r}; use one of {', '.join(DTYPES_BY_NAME)}") from None


def promote_types(a: DType, b: DType) -> DType:
    """Return the common type of `a` and `b` under NumPy's rules, in which bfloat16 promotes as float16 does."""
    if a is b:
        return a
    if BFLOAT16 in (a, b):
        other_dtype = b if a is BFLOAT16 else a
        return BFLOAT16 if other_dtype.bits <= 8 else promote_types(FLOAT32, other_dtype)
    return DTYPES_BY_NAME[np.promote_types(a.numpy, b.numpy).name]


def promote_to_float(dtype: DType) -> DType:
    """Return the result type of a float function of `dtype`: float64 for integers that float32 cannot represent."""
    return dtype if dtype.is_float else promote_types(dtype, FLOAT32)
