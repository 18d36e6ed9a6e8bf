"""The types of the listing language."""

from dataclasses import dataclass

from texpr.codegen.accelerator.memory import Fault
from texpr.codegen.davinci.machine import C_NAMES, DTYPE_NAMES, SCOPES
from texpr.ir.dtypes import FLOAT32, INT32, INT64, UINT64, DType, as_dtype

SCOPES_BY_QUALIFIER = {scope.qualifier: scope.name for scope in SCOPES.values()}
NAMED_TYPES = {
    **dict.fromkeys(("event_t", "pipe_t", "pad_t", "ConvRelu_t"), "int32"),
    **DTYPE_NAMES,
    "size_t": "uint64",
}
_INTEGER_SPECIFIER_BITS = {"char": 8, "short": 16, "long": 64, "int": 32, "signed": 32, "unsigned": 32}


@dataclass(frozen=True)
class PointerType:
    """A pointer, represented by a byte address. With no `scope`, it supports arithmetic but not dereferencing."""

    scope: str | None
    element: Type


@dataclass(frozen=True)
class ArrayType:
    """An array in the registers of the scalar pipe, represented by a list."""

    element: Type
    length: int


type Type = DType | PointerType | ArrayType


def format_type(type_: Type) -> str:
    if isinstance(type_, PointerType):
        return f"{SCOPES[type_.scope].qualifier + ' ' if type_.scope else ''}{format_type(type_.element)}*"
    if isinstance(type_, ArrayType):
        return f"{format_type(type_.element)}[{type_.length}]"
    return C_NAMES[type_.name]


def compute_type_size(type_: Type) -> int:
    if isinstance(type_, ArrayType):
        return type_.length * compute_type_size(type_.element)
    return UINT64.size_bytes if isinstance(type_, PointerType) else type_.size_bytes


def resolve_specifiers(specifiers: list[str]) -> DType:
    """Return the type for `specifiers` such as `half` or `unsigned long`. `void` maps to uint8."""
    if specifiers == ["void"]:
        return as_dtype("uint8")
    if len(specifiers) == 1 and specifiers[0] in NAMED_TYPES:
        return as_dtype(NAMED_TYPES[specifiers[0]])
    if not set(specifiers) <= _INTEGER_SPECIFIER_BITS.keys():
        raise Fault(f"the type {' '.join(specifiers)} is not supported")
    bit_width = next(bit_width for specifier, bit_width in _INTEGER_SPECIFIER_BITS.items() if specifier in specifiers)
    return as_dtype(f"{'u' * ('unsigned' in specifiers)}int{bit_width}")


def promote_type(dtype: DType) -> DType:
    return INT32 if not dtype.is_float and dtype.bits < INT32.bits else dtype


def compute_common_type(a: DType, b: DType) -> DType:
    """Return the common type of `a` and `b` under C's usual arithmetic conversions."""
    a, b = promote_type(a), promote_type(b)
    if a is not b and a.is_float and b.is_float and a.bits == b.bits:
        return FLOAT32
    return max(a, b, key=lambda dtype: (dtype.is_float, dtype.bits, dtype.kind == "uint"))


def infer_literal_type(value: int, suffix: str, is_decimal: bool) -> DType:
    candidate_dtypes = [INT32, as_dtype("uint32"), INT64, UINT64][2 * ("l" in suffix) :]
    for dtype in candidate_dtypes:
        is_allowed = dtype.kind == "uint" if "u" in suffix else dtype.kind == "int" or not is_decimal or dtype is UINT64
        if is_allowed and value <= dtype.limits[1]:
            return dtype
    raise Fault(f"the integer literal {value} does not fit in 64 bits")
