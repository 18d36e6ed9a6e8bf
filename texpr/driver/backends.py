"""Registers the built-in back ends, and wraps an executable in the kernel class that exposes its features."""

from functools import partial
from typing import Final, Literal

from texpr.codegen.backend import register_backend
from texpr.codegen.davinci.backend import DaVinciBackend
from texpr.codegen.davinci.target import DaVinci
from texpr.codegen.executable import EmulatedExecutable
from texpr.codegen.host.backend import HostBackend
from texpr.codegen.host.executable import HostExecutable
from texpr.codegen.host.target import Host
from texpr.codegen.pim.backend import PIMBackend
from texpr.codegen.pim.target import PIM
from texpr.driver.compile_request import CompileRequest
from texpr.driver.emulated_kernel import EmulatedKernel
from texpr.driver.environment import use_compiler_environment
from texpr.driver.host_kernel import HostKernel
from texpr.driver.kernel import Kernel, load_executable
from texpr.driver.runtime import get_runtime

DEFAULT_TARGET: Final = "host"

type HostTarget = Literal["host"] | Host
"""The targets whose kernels are `HostKernel`s."""
type EmulatedTarget = Literal["davinci", "pim"] | DaVinci | PIM
"""The targets whose kernels are `EmulatedKernel`s."""

register_backend(partial(HostBackend, get_runtime=get_runtime), Host())
register_backend(DaVinciBackend, DaVinci())
register_backend(PIMBackend, PIM())


@use_compiler_environment
def create_kernel(request: CompileRequest) -> Kernel:
    match executable := load_executable(request):
        case HostExecutable():
            return HostKernel(request, executable)
        case EmulatedExecutable():
            return EmulatedKernel(request, executable)
    return Kernel(request, executable)
