"""The PIM back end."""

from collections.abc import Sequence

from texpr.codegen.backend import Backend, CostUnit, Outputs
from texpr.codegen.executable import CompilationUnit, Executable
from texpr.codegen.pim.target import PIM
from texpr.schedule.choices import ChoiceFunction
from texpr.schedule.schedule import Schedule
from texpr.schedule.state.stage_graph import StageGraph


class PIMBackend(Backend):
    name = "pim"
    cost_unit: CostUnit = "cycles"

    def __init__(self, target: PIM) -> None:
        self._target = target

    def create_schedule(self, outputs: Outputs, choose: ChoiceFunction) -> Schedule:
        from texpr.codegen.pim import auto

        return auto.create_schedule(outputs, self._target, choose)

    def check_schedule(self, graph: StageGraph) -> None:
        from texpr.codegen.pim.legality import check_stages

        check_stages(graph)

    def compile_program(self, unit: CompilationUnit) -> Sequence[bytes]:
        from texpr.codegen.pim.compile import compile_graph
        from texpr.codegen.pim.files import serialize_weights
        from texpr.codegen.pim.program import serialize_program

        program = compile_graph(unit.get_graph(), unit.inputs, self._target)
        return serialize_program(program).encode(), serialize_weights(program.weights)

    def load_executable(self, unit: CompilationUnit, blobs: Sequence[bytes]) -> Executable:
        from texpr.codegen.pim.executable import PIMExecutable

        program_json, serialized_weights = blobs
        return PIMExecutable(unit, program_json.decode(), serialized_weights)

    def get_cache_key(self, unit: CompilationUnit) -> str | None:
        """A program embeds the values of its constants, which may be private or large."""
        return None if unit.constants else ""
