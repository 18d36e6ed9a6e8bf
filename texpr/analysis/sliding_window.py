"""Sliding-window detection: terms that depend on an output axis and a reduction axis only through one element index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from texpr.analysis.accesses import GuardedRead, collect_guarded_reads
from texpr.analysis.bounds_checking import is_in_bounds
from texpr.analysis.intervals import compute_interval
from texpr.ir.affine import get_affine_form
from texpr.ir.expr import (
    ZERO,
    Failure,
    Node,
    Var,
    collect_loads,
    copy_axis,
    create_axis,
    create_loop_variable,
    create_select,
    iterate_postorder,
)
from texpr.ir.simplify import change_variables, simplify_node, substitute_variables


@dataclass(frozen=True)
class SlidingWindow:
    """Expressions that depend on `output_axis` and `tap` only through `stride * output_axis + dilation * tap`."""

    output_axis: Var
    tap: Var
    stride: int
    dilation: int  # The dilation is positive and coprime to `stride`.
    element_axis: Var  # This axis ranges over all elements that the windows cover.
    index: Node  # This is `element_axis` in terms of `output_axis` and `tap`.
    operands: tuple[Node, ...]  # These are the expressions in terms of `element_axis`.


def create_unit_window(output_axis: Var) -> SlidingWindow:
    """Return the window of one tap, whose elements are the iterations of `output_axis`."""
    return SlidingWindow(output_axis, create_axis("tap", 1), 1, 1, output_axis, output_axis, ())


def _collect_tap_indices(operands: Sequence[Node], tap: Var) -> list[dict[Node, int]]:
    """Return the affine terms of each load index in `operands` that has `tap` as a term."""
    forms = (get_affine_form(index) for load in collect_loads(operands) for index in load.args)
    return [form.terms for form in forms if tap in form.terms]


def _normalize_coefficients(stride: int, dilation: int) -> tuple[int, int]:
    """Divide `stride` and `dilation` by a common factor, so that they are coprime and `dilation` is positive."""
    divisor = math.gcd(stride, dilation) * (1 if dilation > 0 else -1)
    return stride // divisor, dilation // divisor


def find_sliding_window(
    operands: Sequence[Node], tap: Var, output_axes: Sequence[Var], assumptions: Sequence[Node] = ()
) -> SlidingWindow | None:
    """Return the window that `tap` forms with one of `output_axes`, or None.

    `operands` are a reduction's condition and terms. Extents may be symbolic, and coefficients may be negative. Under
    `assumptions`, the loads of the result are in bounds for all of `element_axis`, so a stage can compute them.
    """
    for terms in _collect_tap_indices(operands, tap):
        if len(matching_axes := [var for var in output_axes if var in terms]) == 1:
            stride, dilation = _normalize_coefficients(terms[matching_axes[0]], terms[tap])
            window = _solve_for_element_axis(operands, tap, matching_axes[0], stride, dilation)
            return window if window is not None and _can_evaluate_all_elements(window, assumptions) else None
    return None


def _solve_for_element_axis(
    operands: Sequence[Node], tap: Var, output_axis: Var, stride: int, dilation: int
) -> SlidingWindow | None:
    element_index = output_axis * stride + tap * dilation
    min_index, max_index = compute_interval(element_index, {output_axis, tap})
    element_axis = copy_axis(output_axis, extent=simplify_node((max_index - min_index + 1).max(0)))
    # Every (output, tap) that indexes an element is one particular solution plus a multiple of (dilation, -stride).
    # If that multiple cancels out, the terms depend only on the element index.
    stride_inverse, multiplier = pow(stride, -1, dilation), create_loop_variable("multiple", -(2**40), 2**40)
    solution = {
        output_axis: (element_axis + min_index) * stride_inverse + multiplier * dilation,
        tap: (element_axis + min_index) * ((1 - stride * stride_inverse) // dilation) - multiplier * stride,
    }
    rewritten_operands = substitute_variables(operands, solution)
    if any(multiplier in operand.free_variables for operand in rewritten_operands):
        return None
    return SlidingWindow(
        output_axis, tap, stride, dilation, element_axis, simplify_node(element_index - min_index), rewritten_operands
    )


def _can_evaluate_all_elements(window: SlidingWindow, assumptions: Sequence[Node]) -> bool:
    if any(isinstance(node, Failure) for node in iterate_postorder(window.operands)):
        return False
    mask, *terms = window.operands
    guarded_reads = collect_guarded_reads([create_select(mask, term, 0) for term in terms])
    return all(is_in_bounds(GuardedRead(read.load, (*assumptions, *read.guards))) for read in guarded_reads)


def find_static_window(operands: Sequence[Node], tap: Var, output_axes: Sequence[Var]) -> SlidingWindow | None:
    """Return the window that `tap` forms with the first possible axis of `output_axes`, or None.

    This variant is for lowered tiles: extents are constant, coefficients are positive, and the stride or the dilation
    is 1. It does not check bounds, so the caller must restrict `element_axis` to the elements that it reads.
    """
    tap_indices = _collect_tap_indices(operands, tap)
    for output_axis in output_axes:
        terms = next((terms for terms in tap_indices if output_axis in terms), None)
        if terms is None or min(terms[output_axis], terms[tap]) <= 0:
            continue
        stride, dilation = _normalize_coefficients(terms[output_axis], terms[tap])
        element_axis = create_axis(output_axis.name, stride * output_axis.hi + dilation * tap.hi + 1)
        index = output_axis * stride + tap * dilation
        inverse_substitution = (
            {output_axis: ZERO, tap: element_axis} if dilation == 1 else {output_axis: element_axis, tap: ZERO}
        )
        if rewritten_operands := change_variables(operands, element_axis, index, inverse_substitution):
            return SlidingWindow(output_axis, tap, stride, dilation, element_axis, index, rewritten_operands)
    return None
