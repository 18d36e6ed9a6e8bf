"""Loads compiled code into this process, and binds it to array shapes."""

import math
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from texpr.codegen.host.compiled import CompiledCode
from texpr.codegen.host.jit import Runtime
from texpr.codegen.host.python_entry import EntryFunction
from texpr.codegen.host.status import FORKED, OUT_OF_MEMORY
from texpr.errors import AllocationError, Error, create_bounds_error
from texpr.ir.dtypes import DTYPES_BY_NAME

ArrayType = tuple[np.dtype, tuple[int, ...]]
_PROBE_BLOCK_COUNT = 8
_MAX_PROBE_BLOCK_BYTES = 31 * 2**20


def compute_constant_arrays(
    compiled_code: CompiledCode, definition_constants: Sequence[np.ndarray], runtime: Runtime
) -> list[np.ndarray]:
    """Return the constant arrays that `compiled_code` takes, derived from `definition_constants`."""
    all_constants = [*definition_constants, *compiled_code.lookup_tables]
    if compiled_code.constant_code is not None:
        result_types = [
            (DTYPES_BY_NAME[name].numpy, tuple(shape)) for name, shape in compiled_code.constant_result_types
        ]
        loaded_code = LoadedCode(
            compiled_code.constant_code,
            compute_constant_arrays(compiled_code.constant_code, all_constants, runtime),
            runtime,
            "the kernel's constants",
        )
        all_constants += loaded_code.bind_shapes([], result_types, [], True, None)()
    return [all_constants[index] for index in compiled_code.constant_indices]


def _increase_heap_trim_threshold(output_types: Sequence[ArrayType]) -> None:
    """Increase glibc's heap trim threshold, so that a call does not page-fault on memory that the previous call freed.

    glibc trims the heap when its free space exceeds twice the largest block ever freed, and outputs of `output_types`
    plus temporaries of similar size exceed that threshold. Freeing a larger block increases it. The block is never
    accessed, so it uses no physical memory.
    """
    block_bytes = 2 * sum(dtype.itemsize * math.prod(shape) for dtype, shape in output_types)
    # Only a block allocated with mmap increases the threshold, and the first blocks may come from free heap space.
    blocks = [np.empty(min(block_bytes, _MAX_PROBE_BLOCK_BYTES), np.uint8) for _ in range(_PROBE_BLOCK_COUNT)]
    blocks.clear()


class LoadedCode:
    def __init__(
        self,
        compiled_code: CompiledCode,
        constants: Sequence[np.ndarray],
        runtime: Runtime,
        result_description: str,
        exported_symbols: Sequence[str] = (),
    ) -> None:
        self._access_descriptions, self._constants, self._runtime, self._result_description = (
            compiled_code.access_descriptions,
            constants,
            runtime,
            result_description,
        )
        self.library = runtime.load_library(compiled_code.object_files, exported_symbols)

    def bind_shapes(
        self,
        input_types: Sequence[ArrayType],
        output_types: Sequence[ArrayType],
        sizes: Sequence[int],
        returns_tuple: bool,
        fallback: Callable[..., object] | None,
    ) -> EntryFunction:
        """Return a built-in function for `input_types` and `output_types`.

        It forwards calls whose arguments require conversion to `fallback`.
        """
        _increase_heap_trim_threshold(output_types)
        kernel_address, array_types = self.library["texpr.kernel"], [*input_types, *output_types]
        return self._runtime.entry.create_function(
            kernel_address,
            array_types,
            len(output_types),
            returns_tuple,
            self._constants,
            sizes,
            fallback,
            self._raise_fault,
        )

    def _raise_fault(self, fault_code: int, index: int, extent: int) -> NoReturn:
        if fault_code == OUT_OF_MEMORY:
            raise AllocationError(
                f"cannot allocate {index:,} bytes to compute {self._result_description}; use smaller tensors, or"
                " reduce the size of the temporaries that schedule.explain() lists with compute_at or compute_inline"
            )
        if fault_code == FORKED:
            raise Error(
                f"a signal handler forked while {self._result_description} was being computed; call the kernel again"
            )
        raise create_bounds_error(self._access_descriptions[fault_code - 1], index, extent)
