"""Compiles a loop nest to machine code."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.codegen.executable import CompilationUnit
from texpr.codegen.host import jit
from texpr.codegen.host.compiled import CompiledCode
from texpr.codegen.host.emit import ModuleBuilder
from texpr.codegen.host.passes import SPLIT_CONSTANT_PROGRAM
from texpr.codegen.host.target import Host
from texpr.ir.constant_folding import evaluate_shape
from texpr.ir.expr import Buffer, Var, collect_loads
from texpr.ir.pass_manager import run_pass
from texpr.ir.statements import Program, collect_expressions


def compile_program(program: Program, unit: CompilationUnit, host: Host) -> CompiledCode:
    """Compile `program`, the lowered `unit`, for `host`. The code does not depend on the values of `unit.constants`."""
    inputs, sizes, constants = unit.inputs, unit.sizes, unit.constants
    lookup_tables = [buffer for buffer in program.sources if buffer.is_constant and buffer not in constants]
    constant_program, program = run_pass(SPLIT_CONSTANT_PROGRAM, program) or (None, program)
    all_constants = [*constants, *lookup_tables, *(constant_program.outputs if constant_program else ())]
    return replace(
        _compile_module(program, inputs, sizes, all_constants, host),
        lookup_tables=[buffer.constant_data for buffer in lookup_tables],
        constant_code=_compile_module(
            constant_program, (), (), [*constants, *lookup_tables], host if host.can_run_locally else Host()
        )
        if constant_program
        else None,
        constant_result_types=[(buffer.dtype.name, evaluate_shape(buffer, {})) for buffer in constant_program.outputs]
        if constant_program
        else (),
    )


def _compile_module(
    program: Program, inputs: Sequence[Buffer], sizes: Sequence[Var], all_constants: Sequence[Buffer], host: Host
) -> CompiledCode:
    used_buffers = {load.buffer for load in collect_loads(collect_expressions(program.body))}
    constant_indices = [index for index, buffer in enumerate(all_constants) if buffer in used_buffers]
    module_builder = ModuleBuilder(
        host, program, (*inputs, *program.outputs), [all_constants[index] for index in constant_indices], sizes
    )
    module_source = module_builder.create_source()
    return CompiledCode(
        [jit.compile_to_object(module_text, host) for module_text in module_source.iterate_modules()],
        module_source.compress_text(),
        module_builder.access_descriptions,
        constant_indices,
    )
