"""Views, which are UB loads that are valid vector operands, and the temporary buffers that store them."""

from collections.abc import Mapping

from texpr.codegen.accelerator.rounding import round_up
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.machine import BLOCK_BYTES
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, get_block_lane_count
from texpr.ir.affine import get_affine_form
from texpr.ir.dtypes import DType
from texpr.ir.expr import ZERO, Load, Node, Operand, Var, as_index
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.schedule.lower.statements import emit_assignment


def allocate_view(
    builder: MachineIRBuilder,
    name: str,
    dtype: DType,
    domain: IterationDomain,
    lane: Var | None,
    multiples: Mapping[Var, int] | None = None,
) -> Load:
    """Allocate a temporary for `domain` and return its view. `lane` has unit stride, and lane 0 is block-aligned."""
    offset, element_count = ZERO, 1
    ordered_axes = sorted(domain, key=lambda var: var is lane)
    for var in reversed(ordered_axes):
        value_range = domain.get_value_range(var)
        alignment = get_block_lane_count(dtype) if var is lane else (multiples or {}).get(var, 1)
        # A conversion starts at a block boundary of its narrowest operand.
        aligned_start = value_range.start - value_range.start % (BLOCK_BYTES if var is lane else alignment)
        offset, element_count = (
            offset + (var - aligned_start) * element_count,
            element_count * round_up(value_range.stop - aligned_start, alignment),
        )
    return simplify_node(builder.allocate_scratch_buffer(name, dtype, element_count)[offset])


def substitute_point(view: Load, point: Mapping[Var, Operand]) -> Load:
    return substitute_variables([view], {var: as_index(coordinate) for var, coordinate in point.items()})[0]


def is_aligned_load(load: Load, domain: IterationDomain, excluded_variable: Var) -> bool:
    """Return whether `load` is in UB, has constant strides, and is block-aligned where `excluded_variable` is 0."""
    if not load.args or load.buffer.scope != "ub" or load.args[0].has_load or domain.get_nonaffine_variables(load):
        return False
    form, lane_count = get_affine_form(load.args[0]), get_block_lane_count(load.dtype)
    return form.offset % lane_count == 0 and all(
        stride % lane_count == 0 for atom, stride in form.terms.items() if atom is not excluded_variable
    )


def is_view(load: Node, domain: IterationDomain, lane: Var) -> bool:
    return (
        isinstance(load, Load)
        and is_aligned_load(load, domain, lane)
        and get_affine_form(load.args[0]).terms.get(lane) == 1
    )


def emit_scalar_copy(builder: MachineIRBuilder, dst: Load, value: Node, domain: IterationDomain) -> None:
    with builder.emit_issue_group(domain.nonempty_cond, "scalar"), emit_serial_loops(builder, domain, domain):
        emit_assignment(builder, [dst], [value])
