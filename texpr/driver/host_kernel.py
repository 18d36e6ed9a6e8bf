"""The host kernel, and the slow path for calls that its native entry point does not accept."""

import ctypes
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from texpr.codegen.executable import Executable
from texpr.codegen.host.executable import HostExecutable
from texpr.codegen.host.python_entry import EntryFunction
from texpr.codegen.timing import measure_call_seconds
from texpr.driver.compile_request import CompileRequest
from texpr.driver.dynamo import exclude_from_dynamo
from texpr.driver.environment import use_compiler_environment
from texpr.driver.kernel import DisplayText, Kernel, KernelResult, load_executable, make_contiguous
from texpr.driver.strides import (
    StridePattern,
    bind_stride_variables,
    generalize_strides,
    get_element_strides,
    get_lowest_element,
)
from texpr.ir.expr import Var

if TYPE_CHECKING:
    from texpr.driver.profile import Profile

_MAX_CONSTANT_STRIDE_VARIANTS = 2
"""The number of layouts that are compiled with constant strides. Later layouts share variants with run-time strides."""


class HostKernel(Kernel):
    """A kernel compiled to machine code, which `build` returns for a host target."""

    _executable: HostExecutable

    def __init__(self, request: CompileRequest, executable: HostExecutable) -> None:
        super().__init__(request, executable)
        self._get_specialization = lru_cache(maxsize=64)(self._create_specialization)
        self._get_strided_entry = lru_cache(maxsize=64)(self._create_strided_entry)
        self._variants: dict[tuple[StridePattern | None, ...], Executable] = {}
        self._entry_function: EntryFunction = self._call_slow_path
        if executable.host.can_run_locally and not self._signature.sizes:
            self._entry_function = self._bind_sizes({})

    def _bind_sizes(self, sizes: Mapping[Var, int]) -> EntryFunction:
        return self._executable.bind_sizes(sizes, self._returns_tuple, self._call_slow_path)

    if TYPE_CHECKING:

        def __call__(self, /, *arrays: object, out: object = None, **sizes: int) -> KernelResult: ...

    else:
        # The entry point is a built-in function, so a call runs no Python code.
        __call__ = property(attrgetter("_entry_function"))

    def listing(self) -> str:
        """Return the LLVM IR, before LLVM's optimization passes."""
        return super().listing()

    @use_compiler_environment
    def assembly(self) -> str:
        """Return the assembly code."""
        return DisplayText(self._executable.format_assembly())

    @use_compiler_environment
    def profile(self, /, *arrays: object, **sizes: int) -> Profile:
        """Measure the time of a call with `arrays` and `sizes`, and the time of each stage."""
        from texpr.codegen.host.emit import TIMERS_SYMBOL
        from texpr.driver.profile import StageProfiler

        call_seconds = measure_call_seconds(lambda: self(*arrays, **sizes))
        profiler = StageProfiler(self._request.schedule.graph)
        inputs, size_values = self._validate_inputs(arrays, sizes)
        timer_values = []
        for program in profiler.create_programs():
            executable = self._executable.compile_variant(program, [TIMERS_SYMBOL])
            measure_call_seconds(partial(executable.bind_sizes(size_values), *inputs))
            timers = (ctypes.c_int64 * len(profiler.timed_groups)).from_address(
                executable.get_symbol_address(TIMERS_SYMBOL)
            )
            timer_values.append(list(timers))
        return profiler.create_profile(call_seconds, *timer_values)

    @use_compiler_environment
    def export(self, path: str | os.PathLike[str], name: str | None = None) -> tuple[Path, Path]:
        """Write an object file and a C header at `path`, and return their paths. `name` is the C function's name."""
        stem = Path(path)
        stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
        return self._executable.export_object(stem, re.sub(r"\W", "_", stem.name) if name is None else name)

    def _create_specialization(
        self, shapes: tuple[tuple[int, ...], ...], explicit_sizes: tuple[tuple[Var, int], ...]
    ) -> tuple[dict[Var, int], EntryFunction]:
        sizes = self._signature.solve_sizes(shapes, dict(explicit_sizes))
        return sizes, self._bind_sizes(sizes)

    @use_compiler_environment
    def _create_strided_entry(
        self, strides_by_input: tuple[tuple[int, ...] | None, ...], sizes: tuple[tuple[Var, int], ...]
    ) -> EntryFunction:
        """Return the entry point of the variant that reads inputs with `strides_by_input` in place."""
        patterns: tuple[StridePattern | None, ...] = strides_by_input
        if patterns not in self._variants and len(self._variants) >= _MAX_CONSTANT_STRIDE_VARIANTS:
            patterns = tuple(strides and generalize_strides(strides) for strides in strides_by_input)
        if patterns not in self._variants:
            self._variants[patterns] = load_executable(self._request.create_strided_variant(patterns))
        executable = self._variants[patterns]
        assert isinstance(executable, HostExecutable)
        return executable.bind_sizes(dict(sizes) | bind_stride_variables(strides_by_input), self._returns_tuple)

    @exclude_from_dynamo
    def _call_slow_path(self, /, *values: object, out: object = None, **keywords: object) -> object:
        arrays = self._signature.convert_inputs(values)
        explicit_sizes = self._signature.parse_size_keywords(keywords)
        sizes, entry_function = self._get_specialization(
            tuple(array.shape for array in arrays), tuple(explicit_sizes.items())
        )
        if not keywords:
            self._entry_function = entry_function  # The next call with these shapes bypasses the slow path.
        out_arrays = None if out is None else self._signature.convert_out(out, sizes)
        dtypes = [buffer.dtype.numpy for buffer in self._signature.inputs]
        strides_by_input = tuple(map(get_element_strides, arrays, dtypes))
        arguments = arrays = [
            array.view(dtype) if strides else make_contiguous(array, dtype)
            for array, dtype, strides in zip(arrays, dtypes, strides_by_input)
        ]
        if any(strides_by_input):
            entry_function = self._get_strided_entry(strides_by_input, tuple(sizes.items()))
            arguments = [get_lowest_element(x) if strides else x for x, strides in zip(arrays, strides_by_input)]
        if out_arrays is None:
            return entry_function(*arguments)
        if self._can_write_directly(out_arrays, arrays):
            entry_function(*arguments, out=tuple(out_arrays) if self._returns_tuple else out_arrays[0])
        else:
            results = entry_function(*arguments)
            for out_array, result in zip(out_arrays, results if self._returns_tuple else [results]):
                out_array[...] = result
        return self._convert_out_to_result(out)

    def _can_write_directly(self, out_arrays: Sequence[np.ndarray], inputs: Sequence[np.ndarray]) -> bool:
        return all(
            out_array.size
            and out_array.flags.carray
            and out_array.dtype is buffer.dtype.numpy
            and not any(
                other_array.size == 0 or np.may_share_memory(out_array, other_array)
                for other_array in (*inputs, *out_arrays[:i])
            )
            for i, (out_array, buffer) in enumerate(zip(out_arrays, self._signature.outputs))
        )
