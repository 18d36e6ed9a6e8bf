"""Broadcast a value that the scalar pipe computes to all lanes of a row."""

from texpr.codegen.davinci.instruction_selection.iteration_domain import (
    IterationDomain,
    emit_serial_loops,
    restrict_domain,
    split_into_cases,
)
from texpr.codegen.davinci.instruction_selection.vector import emit_elementwise_op
from texpr.codegen.davinci.instruction_selection.views import allocate_view, emit_scalar_copy
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, estimate_value, reinterpret_address
from texpr.ir.affine import extract_affine_constraint
from texpr.ir.dtypes import FLOAT16, INT64, UNSIGNED_DTYPES
from texpr.ir.expr import Load, Node, Var, create_conjunction, iterate_postorder
from texpr.ir.simplify import ConstraintSet, simplify_node


def emit_broadcast(builder: MachineIRBuilder, dst: Load, value: Node, domain: IterationDomain, lane: Var) -> None:
    """Fill `dst` with `value`, which must not depend on `lane`. Rows with the same value are filled together."""
    if not (dependent_variables := domain.get_dependent_variables(value)):
        return _emit_vector_dup(builder, dst, value, domain, lane)
    var = dependent_variables[0]
    interior_conds = _find_interior_conditions(value, var, domain)
    interior_value = ConstraintSet(interior_conds).simplify_nodes([value])[0]
    boundary_cases = split_into_cases(create_conjunction(interior_conds), expected_value=False)
    if var in interior_value.free_variables or boundary_cases is None:
        boundary_cases = [[]]
    else:
        with restrict_domain(builder, domain, interior_conds, lane) as subdomain:
            emit_broadcast(builder, dst, interior_value, subdomain, lane)
    for conds in boundary_cases:
        with (
            restrict_domain(builder, domain, conds, lane) as subdomain,
            emit_serial_loops(builder, subdomain, subdomain.keep_axes([var])) as row_domain,
        ):
            emit_broadcast(builder, dst, value, row_domain, lane)
    return None


def _find_interior_conditions(value: Node, var: Var, domain: IterationDomain) -> list[Node]:
    """Return the conditions that the clamps and comparisons in `value` satisfy at the midpoint of `var`."""
    conds = []
    for node in iterate_postorder([value]):
        if (
            node.op in ("min", "max", "le")
            and node.args[0].dtype is INT64
            and domain.get_dependent_variables(node) == [var]
            and not node.has_load
        ):
            a, b = node.args
            cond = simplify_node(
                a <= b if estimate_value(a - b) < (node.op == "le") else b < a if node.op == "le" else b <= a
            )
            conds += [cond] * (extract_affine_constraint(cond) is not None)
    return list(dict.fromkeys(conds))


def _emit_vector_dup(builder: MachineIRBuilder, dst: Load, value: Node, domain: IterationDomain, lane: Var) -> None:
    if dst.dtype.name in INSTRUCTIONS["vector_dup"].element_types:
        emit_elementwise_op(builder, "vector_dup", domain, lane, [dst], value)
    elif dst.dtype.size_bytes == 2:
        emit_elementwise_op(
            builder,
            "vector_dup",
            domain,
            lane,
            [reinterpret_address(dst, UNSIGNED_DTYPES[16])],
            value.bitcast(UNSIGNED_DTYPES[16]),
        )
    elif dst.dtype.size_bytes == 1:
        lane_domain = domain.keep_axes([lane])
        float16_view = allocate_view(builder, "halves", FLOAT16, lane_domain, lane)
        _emit_vector_dup(builder, float16_view, value.cast(FLOAT16), lane_domain, lane)
        instruction_name = "vconv_f162s8" if dst.dtype.kind == "int" else "vconv_f162u8"
        emit_elementwise_op(builder, instruction_name, domain, lane, [dst, float16_view])
    else:
        emit_scalar_copy(builder, dst, value, domain)
