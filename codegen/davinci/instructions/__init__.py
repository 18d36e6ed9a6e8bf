"""The instruction table: each intrinsic's operands, limits, types, pipe, cost and semantics."""

from texpr.codegen.accelerator.isa import Instruction
from texpr.codegen.davinci.instructions import (
    compare,
    control,
    convert,
    cube,
    dma,
    elementwise,
    proposals,
    reductions,
    scatter,
)
from texpr.codegen.davinci.instructions.call import IntrinsicCall

INSTRUCTIONS: dict[str, Instruction[IntrinsicCall]] = {
    instruction.name: instruction
    for module in (control, dma, cube, elementwise, scatter, convert, compare, reductions, proposals)
    for instruction in module.create_instructions()
}
