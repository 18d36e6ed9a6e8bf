"""The host back end, which compiles for a CPU with LLVM."""

from collections.abc import Callable, Sequence

from texpr.codegen.backend import Backend, Outputs
from texpr.codegen.executable import CompilationUnit, Executable
from texpr.codegen.host.compiled import CompiledCode
from texpr.codegen.host.executable import HostExecutable
from texpr.codegen.host.jit import Runtime
from texpr.codegen.host.target import Host
from texpr.schedule.choices import ChoiceFunction
from texpr.schedule.lower import lower_graph
from texpr.schedule.schedule import Schedule


class HostBackend(Backend):
    name = "host"
    display_name = "the host"

    def __init__(self, target: Host, get_runtime: Callable[[], Runtime]) -> None:
        self._target, self._get_runtime = target, get_runtime

    def create_schedule(self, outputs: Outputs, choose: ChoiceFunction) -> Schedule:
        from texpr.schedule import auto

        return auto.create_schedule(outputs, self._target.machine, choose)

    def compile_program(self, unit: CompilationUnit) -> Sequence[bytes]:
        from texpr.codegen.host.compile import compile_program

        return compile_program(lower_graph(unit.get_graph()), unit, self._target).serialize_to_blobs()

    def load_executable(self, unit: CompilationUnit, blobs: Sequence[bytes]) -> Executable:
        return HostExecutable(unit, self._target, CompiledCode.deserialize_blobs(blobs), self._get_runtime)

    def get_cache_key(self, unit: CompilationUnit) -> str:
        """Return the cache sizes, and for a cross-compiled kernel the local CPU, which computes its constants."""
        return repr(self._target.cache_sizes) if self._target.can_run_locally else Host().identity
