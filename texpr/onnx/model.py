"""A callable model that caches one kernel for each combination of input shapes and shape-determining values."""

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from texpr.codegen.backend import Target
from texpr.driver.build import build
from texpr.driver.kernel import Kernel
from texpr.driver.signature import Array, convert_to_array
from texpr.errors import ArgumentError
from texpr.lang import Tensor
from texpr.onnx.graph import ModelGraph
from texpr.onnx.node import PaddedResult
from texpr.onnx.progress_bar import show_progress_bar
from texpr.onnx.tensors import DTYPES
from texpr.onnx.translate import Guard, translate_graph

if TYPE_CHECKING:
    from texpr.codegen.accelerator.report import Report
    from texpr.driver.profile import Profile

MAX_CACHED_KERNELS = 64
"""The capacity of a model's LRU kernel cache. It is bounded because each kernel holds its own packed weights."""

_CacheKey = tuple[Hashable, ...]


@runtime_checkable
class _SupportsProfile(Protocol):
    def profile(self, /, *arrays: object) -> Profile | Report: ...


@dataclass(frozen=True)
class _Specialization:
    kernel: Kernel
    padded_output_indices: list[int]  # The kernel returns these outputs' row counts after the model's outputs.

    def __call__(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        results = list(self.kernel(*arrays))
        for index in reversed(self.padded_output_indices):
            results[index] = results[index][: int(results.pop())].copy()
        return tuple(results)


class Model:
    """A compiled ONNX model, as returned by `texpr.onnx.compile`.

    Call it with arrays, by input name or positionally in the order of `inputs`. It returns a tuple of arrays in the
    order of `outputs`. The arrays must have the declared dtypes and shapes; otherwise the call raises
    `tx.ArgumentError`.

    `inputs` and `outputs` are the names of the required inputs and of the outputs. `optional_inputs` are the names of
    the inputs that have an initializer, which can be passed only by name.
    """

    def __init__(
        self, graph: ModelGraph, target: Target, database: str | os.PathLike[str] | None, progress: bool
    ) -> None:
        self._graph, self._target, self._database, self._shows_progress = graph, target, database, progress
        self.inputs, self.outputs = tuple(graph.body.inputs), tuple(graph.body.outputs)
        self.optional_inputs = tuple(name for name in graph.inputs if name not in self.inputs)
        # A key is the input signature followed by the values of the guards already evaluated.
        # It maps either to the next guard or to a specialization.
        self._guards: dict[_CacheKey, Guard] = {}
        self._specializations: dict[_CacheKey, _Specialization] = {}

    def __repr__(self) -> str:
        inputs = ", ".join(str(self._graph.inputs[name]) for name in self.inputs)
        return f"Model({inputs} -> {', '.join(map(repr, self.outputs))})"

    def __reduce__(self) -> tuple[object, ...]:
        raise ArgumentError("a compiled model cannot be pickled; pass its path, and compile it in the other process")

    def __call__(self, /, *args: object, **kwargs: object) -> tuple[Array, ...]:
        arrays = self._bind_arguments(args, kwargs)
        return self._get_specialization(arrays)(list(arrays.values()))

    def kernel(self, /, *args: object, **kwargs: object) -> Kernel:
        """Return the kernel that `model(*args, **kwargs)` runs. Its parameters are in the model's declaration order."""
        return self._get_specialization(self._bind_arguments(args, kwargs)).kernel

    def profile(self, /, *args: object, **kwargs: object) -> Profile | Report:
        """Profile the kernel of `model(*args, **kwargs)`, and return its report. Stages are named after their nodes."""
        arrays = self._bind_arguments(args, kwargs)
        kernel = self._get_specialization(arrays).kernel
        if not isinstance(kernel, _SupportsProfile):
            raise AttributeError(f"the kernel for target={self._target!r} has no profile method")
        return kernel.profile(*arrays.values())

    def define(self, /, *args: object, **kwargs: object) -> tuple[list[Tensor], list[Tensor]]:
        """Return the output tensors and the placeholders of the kernel of `model(*args, **kwargs)`.

        They can be passed to `tx.Schedule`, `tx.tune` and `tx.evaluate`.
        """
        definition = translate_graph(self._graph, self._validate_arrays(self._bind_arguments(args, kwargs)))
        return definition.tensors, definition.inputs

    def _bind_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Array]:
        if len(args) > len(self.inputs):
            raise ArgumentError(f"{self} takes at most {len(self.inputs)} positional arrays, got {len(args)} arrays")
        arguments, declarations = dict(zip(self.inputs, args)), self._graph.inputs
        for name in kwargs:
            if name in arguments or name not in declarations:
                raise ArgumentError(
                    f"{name!r} is {'passed more than once to' if name in arguments else 'not an input of'} {self}"
                )
        arguments.update(kwargs)
        if missing_names := [name for name in self.inputs if name not in arguments]:
            raise ArgumentError(f"missing the inputs {', '.join(map(repr, missing_names))} of {self}")
        return {
            name: convert_to_array(arguments[name], f"the input {name!r}") for name in declarations if name in arguments
        }

    def _validate_arrays(self, arrays: dict[str, Array]) -> dict[str, Array]:
        for name, array in arrays.items():
            declaration, dtype = self._graph.inputs[name], DTYPES[self._graph.element_types[name]]
            if array.dtype.newbyteorder("=") != dtype:
                raise ArgumentError(
                    f'expected the input {declaration}, got dtype {array.dtype}; convert it with .astype("{dtype}")'
                )
            if not declaration.is_shape_compatible(array.shape):
                raise ArgumentError(f"expected the input {declaration}, got shape {list(array.shape)}")
        return arrays

    def _get_specialization(self, arrays: dict[str, Array]) -> _Specialization:
        signature = tuple([(name, array.shape, array.dtype) for name, array in arrays.items()])
        key: _CacheKey = (signature,)
        while (guard := self._guards.get(key)) is not None:
            key += (guard(list(arrays.values())).tobytes(),)
        if (specialization := self._specializations.get(key)) is None:
            key, specialization = self._build_specialization(signature, self._validate_arrays(arrays))
        self._specializations.pop(key, None)
        self._specializations[key] = specialization
        if len(self._specializations) > MAX_CACHED_KERNELS:
            self._evict_lru_specialization()
        return specialization

    def _build_specialization(self, signature: Hashable, arrays: dict[str, Array]) -> tuple[_CacheKey, _Specialization]:
        with show_progress_bar() if self._shows_progress else nullcontext():
            definition = translate_graph(self._graph, arrays)
            kernel = build(definition.tensors, definition.inputs, self._target, self._database)
        key: _CacheKey = (signature,)
        for guard, value in definition.guards:
            self._guards[key] = guard
            key += (value.tobytes(),)
        return key, _Specialization(
            kernel, [index for index, value in enumerate(definition.outputs) if isinstance(value, PaddedResult)]
        )

    def _evict_lru_specialization(self) -> None:
        evicted_key, *remaining_keys = list(self._specializations)
        self._specializations.pop(evicted_key, None)
        live_prefixes = {key[:prefix_length] for key in remaining_keys for prefix_length in range(len(key))}
        self._guards = {key: guard for key, guard in list(self._guards.items()) if key in live_prefixes}
