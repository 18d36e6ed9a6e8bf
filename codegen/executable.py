"""The compilation unit that a back end compiles, and the executable that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from texpr.codegen.timing import measure_call_seconds
from texpr.ir.constant_folding import evaluate_shape
from texpr.ir.expr import Buffer, Var
from texpr.schedule.state.stage_graph import StageGraph

if TYPE_CHECKING:
    from texpr.codegen.accelerator.report import Report

type KernelFunction = Callable[..., Sequence[np.ndarray]]
"""A function that takes one array for each input, and returns a new array for each output."""


@dataclass(frozen=True)
class CompilationUnit:
    """The parameters of a kernel, in call order, and its scheduled stages."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    sizes: Sequence[Var]
    constants: Sequence[Buffer]
    get_graph: Callable[[], StageGraph]
    """A function that returns the stage graph. Its first call may run the automatic scheduler, unlike a cache hit."""

    def allocate_outputs(self, sizes: Mapping[Var, int]) -> list[np.ndarray]:
        return [np.empty(evaluate_shape(buffer, sizes), buffer.dtype.numpy) for buffer in self.outputs]


class Executable(ABC):
    """The loaded code of a kernel. The driver validates the dtypes and shapes of all arrays before it passes them."""

    @abstractmethod
    def bind_sizes(self, sizes: Mapping[Var, int]) -> KernelFunction:
        """Return the function that runs the code with `sizes` as the values of the symbolic sizes."""

    @abstractmethod
    def format_listing(self) -> str: ...

    def measure_cost(self, inputs: Sequence[np.ndarray], sizes: Mapping[Var, int], budget_seconds: float) -> float:
        """Return the cost of one call, in the back end's `cost_unit`. The default measures for `budget_seconds`."""
        return measure_call_seconds(partial(self.bind_sizes(sizes), *inputs), budget_seconds)


class EmulatedExecutable(Executable):
    """Code with static shapes that runs on an emulator. Its cost is in cycles."""

    def __init__(self, unit: CompilationUnit) -> None:
        self.unit = unit

    @abstractmethod
    def run_emulator(self, arrays: Sequence[np.ndarray]) -> Report:
        """Run the code in place on `arrays`, which are the inputs followed by the outputs."""

    @abstractmethod
    def format_listing(self, comment_level: int = 0) -> str: ...

    @abstractmethod
    def export_program(self, path: Path) -> None: ...

    def bind_sizes(self, sizes: Mapping[Var, int]) -> KernelFunction:
        def compute_outputs(*inputs: np.ndarray) -> list[np.ndarray]:
            outputs = self.unit.allocate_outputs(sizes)
            self.run_emulator([*inputs, *outputs])
            return outputs

        return compute_outputs

    def create_report(self, inputs: Sequence[np.ndarray]) -> Report:
        return self.run_emulator([*inputs, *self.unit.allocate_outputs({})])

    def measure_cost(self, inputs: Sequence[np.ndarray], sizes: Mapping[Var, int], budget_seconds: float) -> float:
        return float(self.create_report(inputs).cycles)
