"""The passes of the PIM back end, in order, from a scheduled stage graph to a program."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from texpr.codegen.pim.assemble import assemble_phases
from texpr.codegen.pim.legality import check_inputs
from texpr.codegen.pim.legalization import expand_fma
from texpr.codegen.pim.listing import format_listing
from texpr.codegen.pim.machine_ir import format_phases
from texpr.codegen.pim.program import ArrayParameter, PimProgram
from texpr.codegen.pim.resources import Resources
from texpr.codegen.pim.target import PIM
from texpr.codegen.pim.unroll import Unroller
from texpr.ir.constant_folding import evaluate_shape
from texpr.ir.decomposition import decompose_extension_ops
from texpr.ir.expr import Buffer
from texpr.ir.pass_manager import Pass, ProgramPass, create_body_pass, run_pass, run_passes
from texpr.ir.statements import Block, Program, map_expressions
from texpr.schedule.lower import LEGALIZE_LOOP_KINDS, LOWERING_PASSES, create_tile_program
from texpr.schedule.state.stage_graph import StageGraph


def expand_extension_ops(body: Block) -> Block:
    return map_expressions(body, decompose_extension_ops)


def expand_fma_ops(body: Block) -> Block:
    return map_expressions(body, expand_fma)


PASSES: Sequence[ProgramPass] = (
    # Nested parallel loops remain parallel, since each runs on a group of cores.
    *(lowering_pass for lowering_pass in LOWERING_PASSES if lowering_pass is not LEGALIZE_LOOP_KINDS),
    create_body_pass(expand_extension_ops),
    create_body_pass(expand_fma_ops),
)


def compile_graph(graph: StageGraph, inputs: Sequence[Buffer], machine: PIM) -> PimProgram:
    """Compile `graph`, which must have passed `check_stages`."""
    check_inputs(inputs)
    program = run_passes(PASSES, create_tile_program(graph))
    unrolled_program = run_pass(
        Pass("unroll_program", partial(_unroll_program, inputs, machine), _format_unrolled_program), program
    )
    return run_pass(
        Pass("assemble_program", _assemble_program, lambda pim_program: format_listing(pim_program, 1)),
        unrolled_program,
    )


@dataclass(frozen=True)
class _UnrolledProgram:
    resources: Resources
    parameters: list[ArrayParameter]


def _unroll_program(inputs: Sequence[Buffer], machine: PIM, program: Program) -> _UnrolledProgram:
    resources = Resources(machine)
    unroller = Unroller(program.body, inputs, program.outputs, resources)
    unroller.unroll_program()
    parameters = [
        ArrayParameter(
            buffer.name,
            buffer.dtype.name,
            evaluate_shape(buffer, {}),
            unroller.global_buffers[buffer].address,
            buffer not in inputs,
        )
        for buffer in (*inputs, *program.outputs)
    ]
    return _UnrolledProgram(resources, parameters)


def _format_unrolled_program(unrolled_program: _UnrolledProgram) -> str:
    return format_phases(unrolled_program.resources.code.phases)


def _assemble_program(unrolled_program: _UnrolledProgram) -> PimProgram:
    resources, machine = unrolled_program.resources, unrolled_program.resources.machine
    instructions_by_core = assemble_phases(resources.code.phases, machine)
    global_bytes, array_groups_by_core = resources.global_bytes, resources.array_groups_by_core
    return PimProgram(
        machine,
        resources.formats,
        global_bytes,
        unrolled_program.parameters,
        instructions_by_core,
        array_groups_by_core,
        resources.data_addresses,
        resources.weights,
    )
