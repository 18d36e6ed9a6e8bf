"""Strided loops, which are either encoded in an instruction's fields or emitted as serial loops around it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache

from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, get_stride, offset_address
from texpr.ir.expr import FALSE, ONE, TRUE, ZERO, Load, Node, Var, create_const
from texpr.ir.simplify import simplify_node


@dataclass(frozen=True, eq=False)
class StridedLoop:
    """A loop that advances each operand by its stride, in elements."""

    trip_count: Node
    strides: tuple[int, ...]
    is_within_row: bool = False  # The loop iterates over the same axis as the lanes of one repeat.

    def merge_outer_loop(self, outer_loop: StridedLoop) -> StridedLoop | None:
        """Return this loop fused with `outer_loop`, or None unless the two are contiguous for every operand."""
        if self.trip_count.is_const and outer_loop.strides == tuple(
            stride * self.trip_count.integer_value for stride in self.strides
        ):
            return replace(self, trip_count=simplify_node(self.trip_count * outer_loop.trip_count))
        return None


@dataclass(frozen=True)
class Segment:
    """A range of `group_count` groups from `first_group`, with indices [`start`, `stop`) active in each group."""

    first_group: Node
    group_count: Node
    start: Node
    stop: Node
    cond: Node


def split_into_segments(start: Node, stop: Node, group_size: int) -> Sequence[Segment]:
    """Split [`start`, `stop`) into head, body and tail segments of groups of `group_size`. Requires `start < width`."""
    if stop.hi <= group_size:
        return [Segment(ZERO, ONE, start, stop, TRUE)]
    if start is ZERO and stop.is_const:
        return _split_constant_range(stop.integer_value, group_size)
    full_group_count = simplify_node(stop // group_size)
    tail_length = simplify_node(stop % group_size)
    head_count = create_const(start is not ZERO)
    segments = [
        Segment(ZERO, ONE, start, simplify_node(stop.min(group_size)), FALSE if start is ZERO else TRUE),
        Segment(
            head_count,
            simplify_node(full_group_count - head_count),
            ZERO,
            create_const(group_size),
            simplify_node(full_group_count > head_count),
        ),
        Segment(
            full_group_count,
            ONE,
            ZERO,
            tail_length,
            simplify_node((tail_length > 0) & (full_group_count >= head_count)),
        ),
    ]
    return [segment for segment in segments if segment.cond is not FALSE]


@lru_cache(maxsize=1024)
def _split_constant_range(stop: int, group_size: int) -> Sequence[Segment]:
    full_group_count, tail_length = map(create_const, divmod(stop, group_size))
    body_segment = Segment(ZERO, full_group_count, ZERO, create_const(group_size), TRUE)
    tail_segment = Segment(full_group_count, ONE, ZERO, tail_length, TRUE)
    return (body_segment,) if tail_length is ZERO else (body_segment, tail_segment)


def compute_row_dims(domain: IterationDomain, lane: Var | None, views: Sequence[Load]) -> list[StridedLoop]:
    """Return the loops of `domain` other than `lane`, fusing those that are contiguous in all `views`."""
    dims: list[StridedLoop] = []
    for var in sorted((v for v in domain if v is not lane), key=lambda var: abs(get_stride(views[0], var))):
        dim = StridedLoop(domain.get_extent(var), tuple(get_stride(view, var) for view in views))
        if dims and (merged_dim := dims[-1].merge_outer_loop(dim)):
            dims[-1] = merged_dim
        elif dim.trip_count.hi > 1:
            dims.append(dim)
    return dims


def advance_addresses(addresses: Sequence[Load], iteration_count: Node, strides: Sequence[int]) -> list[Load]:
    """Return each of `addresses` advanced by `iteration_count` times its entry in `strides`."""
    return [
        offset_address(address, iteration_count * stride if stride and iteration_count is not ZERO else 0)
        for address, stride in zip(addresses, strides)
    ]


def enter_loops(
    builder: MachineIRBuilder, loop_stack: ExitStack, dims: Sequence[StridedLoop], addresses: Sequence[Load]
) -> list[Load]:
    """Open a serial loop for each of `dims`, and return `addresses` offset by the loop indices."""
    for dim in reversed(dims):
        loop_index = loop_stack.enter_context(builder.emit_for("i", dim.trip_count))
        addresses = advance_addresses(addresses, loop_index, dim.strides)
    return list(addresses)
