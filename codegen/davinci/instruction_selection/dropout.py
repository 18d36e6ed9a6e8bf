"""Lower a `select` on packed bits, which `set_cmpmask` loads without unpacking."""

from collections.abc import Sequence

from texpr.codegen.davinci.instruction_selection import moves
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain, emit_serial_loops
from texpr.codegen.davinci.instruction_selection.mismatch import create_tensorize_error
from texpr.codegen.davinci.instruction_selection.views import allocate_view
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import MASK_LANES, REPEAT_BYTES
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, get_flat_buffer, get_stride, offset_address
from texpr.ir.affine import get_affine_form
from texpr.ir.dtypes import UNSIGNED_DTYPES
from texpr.ir.expr import TRUE, ZERO, Constant, Load, Node, Var, create_axis, iterate_postorder
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.statements import TileAssign


def _match_constant_operand(node: Node, op: str, constant: int) -> Node | None:
    variable_operands = [arg for arg in node.args if not (isinstance(arg, Constant) and arg.value == constant)]
    return variable_operands[0] if node.op == op and len(variable_operands) == 1 else None


def match_packed_bits(node: Node, domain: IterationDomain, lane: Var) -> list[Load]:
    """Return `[m[... + lane // 8]]` if `node` selects on `(m[... + lane // 8] >> lane % 8) & 1`, otherwise `[]`."""
    if node.op != "select" or node.dtype.name not in INSTRUCTIONS["vsel"].element_types or domain[lane][0] is not ZERO:
        return []
    cond = node.args[0]
    bit_node = cond.args[0] if cond.op == "cast" else _match_constant_operand(cond, "ne", 0)
    shift_node = None if bit_node is None else _match_constant_operand(bit_node, "and", 1)
    if (
        shift_node is None
        or shift_node.op != "shr"
        or not isinstance(shift_node.args[0], Load)
        or shift_node.dtype is not UNSIGNED_DTYPES[8]
    ):
        return []
    byte_load, shift_amount = shift_node.args[0], shift_node.args[1]
    base_form = (
        get_affine_form(byte_load.args[0]) - get_affine_form(simplify_node(lane // 8)) if byte_load.args else None
    )
    is_affine = base_form is not None and all(
        not domain.get_dependent_variables(atom) or atom in domain for atom in base_form.terms
    )
    is_bit_of_lane = shift_amount is simplify_node((lane % 8).cast(shift_amount.dtype))
    return (
        [byte_load]
        if base_form is not None and is_affine and is_bit_of_lane and lane not in base_form.to_node().free_variables
        else []
    )


def check_packed_bits(target: Load, values: Sequence[Node], domain: IterationDomain) -> None:
    if not any(
        match_packed_bits(node, domain, lane) for lane in list(domain)[-1:] for node in iterate_postorder(values)
    ):
        tile = TileAssign((), TRUE, (target,), (), "set_cmpmask")
        raise create_tensorize_error(
            tile, "The stage has no float select on `(m[i // 8] >> i % 8) & 1`, with `i` starting at a byte boundary."
        )


def emit_bitmask_select(
    builder: MachineIRBuilder, dst: Load, byte_load: Load, branches: Sequence[Load], domain: IterationDomain, lane: Var
) -> None:
    stop, lanes_per_repeat = domain[lane][1], REPEAT_BYTES // dst.dtype.size_bytes
    byte_axis = create_axis("byte", lane.hi // 8 + 1)
    packed_load = offset_address(substitute_variables([byte_load], {lane: ZERO})[0], byte_axis)
    byte_domain = domain.drop_axes(lane).set_range(byte_axis, 0, create_ceil_div(stop, 8))
    # Pad `mask_view`: the last repeat loads a full mask, even if it has fewer lanes.
    padded_axis = create_axis("byte", byte_axis.hi + 1 + MASK_LANES // 8)
    mask_view = substitute_variables(
        [allocate_view(builder, "bits", byte_load.dtype, domain.drop_axes(lane).add_axes(padded_axis), padded_axis)],
        {padded_axis: byte_axis},
    )[0]
    get_flat_buffer(mask_view).is_zero_initialized = True
    moves.materialize_load(builder, packed_load, byte_domain, byte_axis, mask_view, may_overwrite_tail=True)
    views = [dst, *branches]
    with (
        builder.emit_issue_group(domain.nonempty_cond, "multi_vector", Compute_type="dropout"),
        emit_serial_loops(builder, domain, [v for v in domain if v is not lane]),
        builder.emit_for("column", create_ceil_div(stop, lanes_per_repeat)) as repeat_index,
    ):
        builder.emit_mask(0, (stop - repeat_index * lanes_per_repeat).min(lanes_per_repeat))
        builder.emit_call(
            "set_cmpmask", substitute_variables([mask_view], {byte_axis: repeat_index * (lanes_per_repeat // 8)})[0]
        )
        addresses = substitute_variables(views, {lane: repeat_index * lanes_per_repeat})
        builder.emit_call("vsel", *addresses, 1, *(get_stride(view, lane) for view in views), 0, 0, 0)
