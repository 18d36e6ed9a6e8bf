"""The target properties that scheduling primitives read: memory scopes and intrinsics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from texpr.errors import ArgumentError
from texpr.ir.dtypes import DType

CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class MemoryScope:
    """A memory that `buffer`, `cache_read` and `cache_write` accept by `name`."""

    name: str
    is_written_by_tiles: bool = False
    """Whether a stage in this scope is lowered to tiles even if it has no vectorized axis."""


type IntrinsicKind = Literal["vector", "sequential", "sum", "atomic_sum", "sort"]


@dataclass(frozen=True)
class Intrinsic:
    """An instruction that `tensorize` accepts by `name`, or that `algorithm` accepts if it sorts.

    `kind` determines the legality check and the lowering:

    - "vector" executes the iterations of its axis concurrently, as one tile.
    - "sequential" executes them in order, as one tile.
    - "sum" is a "vector" intrinsic that computes a sum, and clears its accumulator in the first step.
    - "atomic_sum" distributes a reduction axis across cores, which add their partial sums atomically.
    - "sort" sorts a 1-D slice.
    """

    name: str
    kind: IntrinsicKind = "vector"
    accumulator_scope: str = "local"
    dtypes: tuple[DType, ...] = ()
    """The legal dtypes of the terms of an "atomic_sum" or the keys of a "sort". If it is empty, all are legal."""

    @property
    def is_concurrent(self) -> bool:
        return self.kind in ("vector", "sum")

    def can_accept_dtype(self, dtype: DType) -> bool:
        return not self.dtypes or dtype in self.dtypes

    def format_dtypes(self) -> str:
        return " or ".join(dtype.name for dtype in self.dtypes)


COMMON_SCOPE_NAMES = ("global", "local")
"""The scopes that every target has."""
# A schedule is not bound to a target, so primitives accept the records of every registered back end.
_scopes = {name: MemoryScope(name) for name in COMMON_SCOPE_NAMES}
_intrinsics: dict[str, Intrinsic] = {}


def register_records(scopes: Sequence[MemoryScope], intrinsics: Sequence[Intrinsic]) -> None:
    """Make `scopes` and `intrinsics` available to schedules. Back ends may share a name if the records are equal."""
    _check_name_conflicts(_scopes, scopes)
    _check_name_conflicts(_intrinsics, intrinsics)
    _scopes.update({scope.name: scope for scope in scopes})
    _intrinsics.update({intrinsic.name: intrinsic for intrinsic in intrinsics})


def _check_name_conflicts[R: (MemoryScope, Intrinsic)](registry: dict[str, R], records: Sequence[R]) -> None:
    for record in records:
        if registry.get(record.name, record) != record:
            raise ArgumentError(
                f"cannot register {record}: name={record.name!r} is already registered as {registry[record.name]}"
            )


def list_scope_names() -> list[str]:
    return list(_scopes)


def get_scope(name: str) -> MemoryScope:
    return _scopes[name]


def list_intrinsic_names(is_sort: bool) -> list[str]:
    """Return the names that `algorithm` accepts if `is_sort`, and otherwise those that `tensorize` accepts."""
    return [name for name, intrinsic in _intrinsics.items() if (intrinsic.kind == "sort") == is_sort]


def get_intrinsic(name: str) -> Intrinsic:
    return _intrinsics[name]
