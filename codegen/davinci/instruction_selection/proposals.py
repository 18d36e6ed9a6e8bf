"""Emit the instructions that process a group of 16 region proposals per repeat."""

from collections.abc import Sequence

from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import PROPOSAL_ELEMENTS, PROPOSALS_PER_REPEAT
from texpr.codegen.davinci.machine_ir import MachineIRBuilder, offset_address
from texpr.ir.dtypes import UINT64
from texpr.ir.expr import TRUE, Load, Operand
from texpr.ir.simplify import simplify_node

GROUP_SIZE = PROPOSALS_PER_REPEAT
GROUP_ELEMENTS = GROUP_SIZE * PROPOSAL_ELEMENTS


def emit_proposal_call(
    builder: MachineIRBuilder,
    instruction_name: str,
    pointers: Sequence[tuple[Load, int]],
    group_count: Operand,
    **fields: int,
) -> None:
    """Emit `instruction_name` for `group_count` groups. `pointers` holds (address, elements per repeat) pairs."""
    instruction = INSTRUCTIONS[instruction_name]
    single_repeat_config = instruction.pack_fields(repeat=1, **dict.fromkeys(fields, 0))
    with (
        builder.emit_issue_group(TRUE, "rpn", Compute_type=instruction_name),
        builder.emit_chunk_loop(simplify_node(group_count), instruction.get_field_limit("repeat")) as (
            chunk_start,
            repeat_count,
        ),
    ):
        config = repeat_count.cast(UINT64) * single_repeat_config + instruction.pack_fields(repeat=0, **fields)
        builder.emit_call(
            instruction_name, *(offset_address(pointer, chunk_start * stride) for pointer, stride in pointers), config
        )
