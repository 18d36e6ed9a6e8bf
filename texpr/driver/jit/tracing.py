"""Traces a function for one call, to obtain its outputs, its placeholders and their guards."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from texpr.driver.jit.aliasing import InPlaceTracker
from texpr.driver.jit.arguments import replace_arrays
from texpr.driver.jit.guards import Guard
from texpr.driver.jit.monitor import TraceMonitor
from texpr.driver.signature import convert_to_array
from texpr.errors import DefinitionError
from texpr.lang.inplace import active_tracker
from texpr.lang.scalar import Scalar
from texpr.lang.tensor import Tensor, constant, convert_to_sequence, placeholder
from texpr.schedule.schedule import Outputs


@dataclass(frozen=True)
class Trace:
    """The definition that one call of a function produces.

    `result_type` is the type of the function's result. `static_scalar_indices` are the indices of the inputs whose
    values are constants of `outputs`. `takes_only_arrays` is true if all arguments are positional NumPy arrays.
    """

    outputs: Outputs
    result_type: type
    inputs: list[Tensor]
    guards: list[Guard]
    static_scalar_indices: frozenset[int]
    takes_only_arrays: bool


class _ScalarInput(Tensor):
    """The placeholder for a NumPy scalar. It is unhashable, so that `k in {1, 2}` fails and is traced by value."""

    def __hash__(self) -> NoReturn:
        raise TypeError(f"{self} has no hash, because it has no value until the kernel runs")


class Tracer:
    def __init__(
        self,
        function: Callable[..., object],
        parameter_names: Sequence[str],
        args: Sequence[object],
        keywords: dict[str, object],
    ) -> None:
        """Prepare to trace `function`, whose positional parameters are `parameter_names`."""
        self._function, self._args, self._keywords = function, args, keywords
        self._argument_names = [*parameter_names, *(f"args{index}" for index in range(len(parameter_names), len(args)))]
        self._scalar_indices: set[int] = set()

    def trace_function(self, static_scalar_indices: frozenset[int]) -> Trace:
        """Trace the function. The NumPy scalars at `static_scalar_indices`, and any others it needs, are constants."""
        try:
            return self._trace_with_scalars(static_scalar_indices)
        except Exception:
            if self._scalar_indices <= static_scalar_indices:
                raise
        trace = self._trace_with_scalars(frozenset(self._scalar_indices))
        candidate_indices = sorted(self._scalar_indices - static_scalar_indices)
        for index in candidate_indices if len(candidate_indices) > 1 else ():
            with contextlib.suppress(Exception):  # The function needs the value of this scalar.
                trace = self._trace_with_scalars(trace.static_scalar_indices - {index})
        return trace

    def _trace_with_scalars(self, static_scalar_indices: frozenset[int]) -> Trace:
        inputs: list[Tensor] = []
        array_arguments: list[Tensor] = []
        static_values: list[object] = []

        def create_input(value: object, name: str) -> object:
            array = convert_to_array(value, name)
            index = len(inputs)
            inputs.append(tensor := placeholder(array.shape, array.dtype, name))
            if not isinstance(value, np.generic):
                array_arguments.append(tensor)
                return tensor
            self._scalar_indices.add(index)
            return value if index in static_scalar_indices else _ScalarInput(tensor.buffer)

        args = [
            replace_arrays(value, name, create_input, static_values)
            for value, name in zip(self._args, self._argument_names)
        ]
        keywords = {
            name: replace_arrays(value, name, create_input, static_values) for name, value in self._keywords.items()
        }
        monitor = TraceMonitor()
        token = active_tracker.set(InPlaceTracker(array_arguments, monitor.state.is_captured))
        try:
            result = monitor.run_function(self._function, args, keywords, static_values)
        finally:
            active_tracker.reset(token)
        is_sequence = isinstance(result, list | tuple)
        outputs = [self._convert_output(value, inputs, static_scalar_indices) for value in convert_to_sequence(result)]
        takes_only_arrays = not keywords and all(type(value) is np.ndarray for value in self._args)
        return Trace(
            outputs if is_sequence else outputs[0],
            type(result),
            inputs,
            monitor.state.guards,
            static_scalar_indices,
            takes_only_arrays,
        )

    def _convert_output(
        self, value: object, inputs: list[Tensor], static_scalar_indices: frozenset[int]
    ) -> Tensor | Scalar:
        if static_scalar_indices and isinstance(value, np.generic):
            return constant(value)
        if not isinstance(value, Tensor | Scalar):
            name = getattr(self._function, "__name__", "the function")
            hint = "\n  No argument is an array. Lists and Python scalars are not traced; convert them with np.asarray."
            raise DefinitionError(
                f"{name} must return a tensor or a tuple of tensors, but its result has the type {type(value).__name__}"
                + hint * (not inputs)
            )
        return Tensor(value.buffer) if isinstance(value, Tensor) else value
