"""The passes of the host back end, in order."""

from collections.abc import Sequence

from texpr.ir.pass_manager import Pass, ProgramPass, create_body_pass
from texpr.ir.printer import format_program
from texpr.ir.statements import Program
from texpr.ir.verifier import verify_program
from texpr.schedule.lower import LOWERING_PASSES
from texpr.schedule.passes.align import align_rows
from texpr.schedule.passes.constants import split_constant_program
from texpr.schedule.passes.modulo import rewrite_modulo_as_select
from texpr.schedule.passes.outlining import outline_loop_nests
from texpr.schedule.passes.partition import partition_loops
from texpr.schedule.passes.private import privatize_buffers
from texpr.schedule.passes.reassociate import reassociate_reductions
from texpr.schedule.passes.scalar_replacement import promote_carried_loads
from texpr.schedule.passes.speculate import speculate_loops
from texpr.schedule.passes.unroll import legalize_vector_widths, unroll_loops


def _format_split_programs(programs: tuple[Program, Program] | None) -> str:
    if programs is None:
        return "# no stage depends only on constants"
    return f"# at build time\n{format_program(programs[0])}\n# at run time\n{format_program(programs[1])}"


def _verify_split_programs(programs: tuple[Program, Program] | None) -> None:
    for program in programs or ():
        verify_program(program)


SPLIT_CONSTANT_PROGRAM = Pass(
    "split_constant_program", split_constant_program, _format_split_programs, _verify_split_programs
)
"""The pass that follows `LOWERING_PASSES`. The subsequent passes run on each of its two output programs."""
OUTLINE_LOOP_NESTS = create_body_pass(outline_loop_nests)
MODULE_PASSES: Sequence[ProgramPass] = (create_body_pass(align_rows), OUTLINE_LOOP_NESTS)
NEST_PASSES: Sequence[ProgramPass] = (
    create_body_pass(rewrite_modulo_as_select),
    create_body_pass(legalize_vector_widths),
    create_body_pass(promote_carried_loads),
    create_body_pass(partition_loops),
    create_body_pass(unroll_loops),
    create_body_pass(reassociate_reductions),
    create_body_pass(speculate_loops),
    create_body_pass(privatize_buffers),
)
"""The passes for the program, and for each outlined nest as it is emitted, so only one nest is in memory at a time."""
PASSES: Sequence[ProgramPass] = (*LOWERING_PASSES, *MODULE_PASSES, *NEST_PASSES)
