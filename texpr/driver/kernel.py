"""The kernel of any target: it validates the arguments of a call, and runs an executable."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from texpr.codegen.backend import get_backend
from texpr.codegen.executable import Executable
from texpr.driver.cache import get_or_create_entry
from texpr.driver.compile_request import CompileRequest
from texpr.driver.dynamo import exclude_from_dynamo
from texpr.driver.environment import use_compiler_environment
from texpr.errors import AllocationError
from texpr.ir.expr import Var
from texpr.ir.pass_manager import is_dump_enabled
from texpr.lang.shapes import format_shape

type KernelResult = np.ndarray | Any
"""An array, a tuple of arrays if the outputs are a sequence, or the `out` argument.

`Any` types the latter two: `out` may be a tensor of an untyped library, and a union would require narrowing every call.
"""


class DisplayText(str):
    """A string that a notebook or the REPL displays without quotes or escapes."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        from texpr.visualization.highlight import highlight_code

        return highlight_code(self)


class Kernel:
    """A compiled kernel. Call it with one array for each input: `kernel(*arrays, out=None, **sizes)`."""

    def __init__(self, request: CompileRequest, executable: Executable) -> None:
        self._request, self._signature, self._returns_tuple = request, request.signature, request.returns_tuple
        self._executable = executable

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[object, ...]]:
        """Pickle the definition and the schedule, so that the kernel is rebuilt on the machine that loads it."""
        return _unpickle_kernel, (type(self), self._request)

    @exclude_from_dynamo
    def __call__(self, /, *arrays: object, out: object = None, **sizes: int) -> KernelResult:
        inputs, size_values = self._validate_inputs(arrays, sizes)
        out_arrays = None if out is None else self._signature.convert_out(out, size_values)
        results = self._compute_outputs(inputs, size_values)
        if out_arrays is None:
            return tuple(results) if self._returns_tuple else results[0]
        for out_array, result in zip(out_arrays, results):
            out_array[...] = result
        return self._convert_out_to_result(out)

    def _validate_inputs(
        self, values: Sequence[object], sizes: Mapping[str, int]
    ) -> tuple[list[np.ndarray], dict[Var, int]]:
        """Return `values` as contiguous arrays, and the value of each symbolic size."""
        signature = self._signature
        arrays = signature.convert_inputs(values)
        size_values = signature.solve_sizes([array.shape for array in arrays], signature.parse_size_keywords(sizes))
        return self._make_inputs_contiguous(arrays), size_values

    def _make_inputs_contiguous(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [make_contiguous(array, buffer.dtype.numpy) for array, buffer in zip(arrays, self._signature.inputs)]

    @use_compiler_environment
    def _compute_outputs(self, inputs: Sequence[np.ndarray], sizes: Mapping[Var, int]) -> Sequence[np.ndarray]:
        return self._executable.bind_sizes(sizes)(*inputs)

    def listing(self) -> str:
        """Return the generated code."""
        return DisplayText(self._executable.format_listing())

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{buffer.name}: {buffer.dtype}{format_shape(buffer.shape)}" for buffer in buffers)
            for buffers in (self._signature.inputs, self._signature.outputs)
        )
        return f"Kernel({inputs} -> {outputs})"

    @property
    def sizes(self) -> tuple[str, ...]:
        """The names of the symbolic sizes. A size that no input shape determines is a keyword argument of the call."""
        return tuple(var.name for var in self._signature.sizes)

    def _convert_out_to_result(self, out: object) -> object:
        return tuple(out) if self._returns_tuple and isinstance(out, list) else out


def load_executable(request: CompileRequest) -> Executable:
    """Compile `request`, or read its code from the disk cache, and load the code."""
    backend, unit = get_backend(request.target), request.create_compilation_unit()

    def compile_request() -> Sequence[bytes]:
        backend.check_schedule(unit.get_graph())
        return backend.compile_program(unit)

    backend_key, extension_ops = backend.get_cache_key(unit), request.encoding.describe_extension_ops()
    if backend_key is None or extension_ops is None or is_dump_enabled():
        return backend.load_executable(unit, compile_request())
    definition_key = request.encoding.digest, *extension_ops, len(unit.outputs), request.schedule_json
    key = *definition_key, backend.name, request.target.identity, backend_key, repr(request.stride_patterns)
    return backend.load_executable(unit, get_or_create_entry(key, compile_request))


@use_compiler_environment
def measure_kernel_cost(kernel: Kernel, arrays: Sequence[np.ndarray], budget_seconds: float) -> float:
    """Return the cost of `kernel(*arrays)`, in the `cost_unit` of its back end."""
    return kernel._executable.measure_cost(*kernel._validate_inputs(arrays, {}), budget_seconds)


@use_compiler_environment
def _unpickle_kernel(kernel_class: type[Kernel], request: CompileRequest) -> Kernel:
    return kernel_class(request, load_executable(request))


def make_contiguous(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    try:
        return np.require(array, dtype, ["C", "A", "E"]).view(dtype)
    except MemoryError:
        raise AllocationError(f"cannot allocate a contiguous copy of an argument of shape {array.shape}") from None
