"""texpr: a tensor-expression compiler that separates definitions from schedules and rejects illegal schedules."""

import sys
from typing import TYPE_CHECKING

if sys.platform != "linux":
    raise ImportError(f"texpr supports only Linux, but the operating system is {sys.platform!r}", name="texpr")

from texpr import lang, onnx, ops
from texpr.codegen.davinci.target import DaVinci
from texpr.codegen.host.target import Host
from texpr.codegen.pim.target import PIM
from texpr.driver.build import auto_schedule, build, evaluate, lower
from texpr.driver.emulate import emulate
from texpr.driver.emulated_kernel import EmulatedKernel
from texpr.driver.host_kernel import HostKernel
from texpr.driver.jit import JitFunction, jit
from texpr.driver.kernel import Kernel
from texpr.driver.runtime import set_num_threads
from texpr.errors import (
    AllocationError,
    ArgumentError,
    BoundsError,
    DefinitionError,
    EmulationError,
    Error,
    IRError,
    ScheduleError,
    TrapError,
)
from texpr.lang import *  # noqa: F403
from texpr.schedule.schedule import Schedule
from texpr.schedule.stage import Axis, Stage
from texpr.tuning import tune

__version__ = "0.1.0"
__all__ = [
    "Host",
    "HostKernel",
    "Kernel",
    "Schedule",
    "auto_schedule",
    "build",
    "evaluate",
    "lower",
    "ops",
    "set_num_threads",
]
__all__ += ["AllocationError", "ArgumentError", "BoundsError", "DefinitionError", "Error", "ScheduleError"]
__all__ += ["PIM", "DaVinci", "EmulationError", "IRError", "TrapError", "emulate", "jit", "onnx", "tune"]
__all__ += ["Axis", "EmulatedKernel", "JitFunction", "Stage"]
__all__ += lang.__all__


if not TYPE_CHECKING:  # With `__getattr__`, a type checker would accept any attribute name.

    def __getattr__(name: str) -> None:
        hint = f"; use tx.ops.{name}" if name in ops.__all__ else ""
        raise AttributeError(f"module 'texpr' has no attribute {name!r}{hint}")
