"""A target that is defined outside the package. It compiles to Python, and counts one cycle for each assignment.

Tuning workers import this module when they unpickle a `Toy`, which registers the back end there too.
"""

import re
from dataclasses import dataclass
from itertools import product

import numpy as np

import texpr as tx
from texpr.codegen.backend import Backend, register_backend
from texpr.codegen.executable import Executable
from texpr.ir.pass_manager import run_passes
from texpr.ir.printer import format_expression
from texpr.ir.statements import Allocate, Assign, For, If, TileAssign
from texpr.schedule.lower import LOWERING_PASSES, create_tile_program
from texpr.schedule.target import Intrinsic, MemoryScope


@dataclass(frozen=True)
class Toy:
    lane_count: int = 8

    @property
    def identity(self):
        return repr(self)


def format_nodes(*nodes):
    return ", ".join(map(format_expression, nodes))


def emit_block(block, indent_level=0):
    for stmt in block:
        yield from ("    " * indent_level + line for line in emit_statement(stmt))


def emit_statement(stmt):
    match stmt:
        case Allocate(buffer=buffer):
            yield f"{buffer.name} = np.empty([{format_nodes(*buffer.shape)}], '{buffer.dtype}')  # {buffer.scope}"
        case For():
            yield f"for {format_nodes(stmt.var)} in range({format_nodes(stmt.start, stmt.stop)}):"
            yield from emit_block(stmt.body, 1)
        case If(else_body=()):
            yield f"if {format_nodes(stmt.cond)}:"
            yield from emit_block(stmt.body, 1)
        case Assign():
            yield f"{format_nodes(*stmt.targets)} = {format_nodes(*stmt.values)}; cycles += 1"
        case TileAssign():
            ranges = ", ".join(f"range({axis.hi + 1})" for axis in stmt.axes)
            yield f"for [{format_nodes(*stmt.axes)}] in product({ranges}):  # {stmt.instruction or 'tile'}"
            yield f"    if {format_nodes(stmt.cond)}: {format_nodes(*stmt.targets)} = {format_nodes(*stmt.values)}"
            yield "cycles += 1"
        case _:
            raise tx.ScheduleError(f"Toy cannot compile a {type(stmt).__name__}")


class ToyExecutable(Executable):
    def __init__(self, unit, source_code):
        self.unit, self.source_code = unit, source_code

    def execute_source_code(self, inputs, sizes):
        outputs = self.unit.allocate_outputs(sizes)
        variables = {"np": np, "product": product, "cycles": 0}
        variables |= {format_nodes(var): value for var, value in sizes.items()}
        variables |= zip((buffer.name for buffer in (*self.unit.inputs, *self.unit.outputs)), (*inputs, *outputs))
        exec(self.source_code, variables)
        return outputs, variables["cycles"]

    def bind_sizes(self, sizes):
        return lambda *inputs: self.execute_source_code(inputs, sizes)[0]

    def format_listing(self):
        return self.source_code

    def measure_cost(self, inputs, sizes, budget_seconds):
        return self.execute_source_code(inputs, sizes)[1]


class ToyBackend(Backend):
    name = "toy"
    cost_unit = "cycles"
    scopes = (MemoryScope("toy_sram"),)
    intrinsics = (Intrinsic("toy_simd"),)

    def __init__(self, target):
        self.target = target

    def create_schedule(self, outputs, choose):
        schedule = tx.Schedule(outputs)
        lane_count = choose("lanes", [1, 2, self.target.lane_count], 2)
        for stage in schedule:
            stage.tensorize(stage.split(stage.axes[-1], lane_count)[1], "toy_simd")
        return schedule

    def compile_program(self, unit):
        program = run_passes(LOWERING_PASSES, create_tile_program(unit.get_graph()))
        # Derived names, such as i.outer, are not Python identifiers.
        return [re.sub(r"(?<!np)\.(?=[a-z])", "_", "\n".join(emit_block(program.body))).encode()]

    def load_executable(self, unit, blobs):
        return ToyExecutable(unit, blobs[0].decode())


register_backend(ToyBackend, Toy())
