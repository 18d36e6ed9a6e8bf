"""Memory layouts: the offset of an element, and its stride along a variable. All quantities are in elements."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from texpr.ir.affine import AffineForm
from texpr.ir.constant_folding import fold_at_point, fold_at_points
from texpr.ir.expr import ONE, ZERO, Buffer, Load, Node, Operand, Var
from texpr.ir.simplify import simplify_node


@dataclass(frozen=True)
class StridedLayout:
    """A layout that stores an element at `base + sum(index * stride)`. A stride may be symbolic, zero or negative."""

    strides: Sequence[Operand]
    base: Node = ZERO

    def compute_offset(self, indices: Sequence[Node]) -> Node:
        return sum((index * stride for index, stride in zip(indices, self.strides)), self.base)


def compute_row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def compute_row_major_offset(indices: Sequence[Node], shape: Sequence[Node]) -> Node:
    """Return the simplified offset of `indices` in a dense row-major buffer of `shape`.

    It is in Horner form, which needs fewer multiplications than explicit strides if extents are symbolic.
    """
    offset = ZERO
    for index, extent in _merge_split_indices(indices, shape):
        offset = simplify_node(offset * extent + index)
    return offset


def compute_flat_offset(load: Load) -> Node:
    """Return the offset of the element that `load` addresses from the lowest address of its buffer."""
    buffer = load.buffer
    if buffer.strides is None:
        return compute_row_major_offset(load.args, buffer.shape)
    base = sum((stride * (1 - extent) for stride, extent in zip(buffer.strides, buffer.shape) if stride.lo < 0), ZERO)
    return simplify_node(StridedLayout(buffer.strides, base).compute_offset(load.args))


def compute_storage_length(buffer: Buffer) -> Node:
    """Return the number of elements from the lowest to the highest address of `buffer`, including gaps."""
    if buffer.strides is None:
        return simplify_node(math.prod(buffer.shape, start=ONE))
    magnitudes = (-stride if stride.lo < 0 else stride for stride in buffer.strides)
    return simplify_node(sum((stride * (extent - 1) for stride, extent in zip(magnitudes, buffer.shape)), ONE))


def _merge_split_indices(indices: Sequence[Node], shape: Sequence[Node]) -> list[tuple[Node, Node]]:
    """Return the (index, extent) pairs. `t // n` and `t % n`, on an axis of extent `n`, merge into `t`."""
    merged_indices: list[tuple[Node, Node]] = []
    for index, extent in zip(indices, shape):
        if merged_indices and index.op == "mod" and index.args[1] is extent and not extent.is_const:
            outer_index, outer_extent = merged_indices[-1]
            if outer_index is simplify_node(index.args[0] // extent):
                merged_indices[-1] = index.args[0], simplify_node(outer_extent * extent)
                continue
        merged_indices.append((index, extent))
    return merged_indices


def _split_dependent_terms(offset: AffineForm, var: Var | None) -> tuple[AffineForm, AffineForm]:
    return offset.partition_terms(lambda atom, _: var in atom.free_variables)


def estimate_stride(
    offset: AffineForm, var: Var, create_sample_point: Callable[[frozenset[Var]], Mapping[Var, int]]
) -> int | None:
    """Return the stride of `offset` along `var`, or None if it is data-dependent.

    The stride is exact if `offset` is affine in `var`. Otherwise it is the difference at the point that
    `create_sample_point` returns for the given variables, with 1 in place of 0 because `offset` still depends on `var`.
    """
    if (coefficient_split := offset.extract_coefficient(var)) is not None:
        return coefficient_split[0]
    dependent_offset = _split_dependent_terms(offset, var)[0].to_node()
    point = create_sample_point(dependent_offset.free_variables)
    current_offset = fold_at_point(dependent_offset, point)
    next_offset = fold_at_point(dependent_offset, {**point, var: point[var] + 1})
    return None if current_offset is None or next_offset is None else next_offset - current_offset or 1


def split_lane_offsets(
    form: AffineForm, lane_variable: Var | None, lane_count: int
) -> tuple[AffineForm, Sequence[int] | None]:
    """Split `form` into its terms that do not depend on `lane_variable`, and the constant offset of each lane.

    The offsets are None if the terms that depend on `lane_variable` are not constant in each lane.
    """
    lane_terms, base_offset = _split_dependent_terms(form, lane_variable)
    if lane_variable is None or not lane_terms.terms:
        return base_offset, [0]
    if lane_terms.terms.keys() == {lane_variable}:
        return base_offset, range(0, lane_count * lane_terms.terms[lane_variable], lane_terms.terms[lane_variable])
    return base_offset, fold_at_points(lane_terms.to_node(), {lane_variable: range(lane_count)}, lane_count)
