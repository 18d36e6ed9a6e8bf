"""Computes the memory address of each lane of a vector access."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from texpr.ir.affine import AffineForm, get_affine_form
from texpr.ir.expr import Buffer, Load, Node, Var
from texpr.ir.layout import compute_flat_offset, split_lane_offsets


@dataclass(frozen=True)
class Address:
    """The address of a vector access.

    Lane `l` accesses element `base + lane_offsets[l]`. If `lane_offsets` is None, the lanes' offsets from `base` are
    not constant, and only the expression `offset` gives the address.
    """

    buffer: Buffer
    offset: Node
    base: AffineForm
    lane_offsets: Sequence[int] | None

    @property
    def stride(self) -> int | None:
        """The distance between adjacent lanes, if it is constant."""
        if self.lane_offsets is None or self.lane_offsets[0]:
            return None
        lane_stride = self.lane_offsets[1] if len(self.lane_offsets) > 1 else 0
        return (
            lane_stride
            if all(lane_offset == lane * lane_stride for lane, lane_offset in enumerate(self.lane_offsets))
            else None
        )

    @property
    def row_key(self) -> Hashable:
        """A key that is equal for accesses that differ only by a constant offset."""
        return self.buffer, frozenset(self.base.terms.items()), self.stride


def compute_address(load: Load, lane_var: Var | None, lane_count: int) -> Address:
    offset = compute_flat_offset(load)
    return Address(load.buffer, offset, *split_lane_offsets(get_affine_form(offset), lane_var, lane_count))
