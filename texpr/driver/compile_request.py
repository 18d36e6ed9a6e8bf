"""The inputs that determine a kernel. They form its cache key, and are the contents of its pickle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from texpr.codegen.backend import Outputs, Target, get_backend
from texpr.codegen.executable import CompilationUnit
from texpr.driver.signature import Signature
from texpr.driver.strides import StridePattern, create_stride_nodes
from texpr.ir.serialization import DefinitionEncoding, decode_definition
from texpr.lang.tensor import Tensor
from texpr.schedule.choices import choose_default
from texpr.schedule.schedule import Schedule, normalize_outputs


@dataclass(frozen=True, eq=False)
class CompileRequest:
    outputs: Outputs
    inputs: object  # The `signature` property validates `inputs`.
    target: Target
    schedule_json: str | None = None  # None selects the automatic schedule.
    stride_patterns: tuple[StridePattern | None, ...] = ()  # The pattern of a contiguous input is None.

    @staticmethod
    def from_outputs_or_schedule(outputs_or_schedule: object, inputs: object, target: Target) -> CompileRequest:
        if isinstance(outputs_or_schedule, Schedule):
            schedule = outputs_or_schedule.copy()
            request = CompileRequest(
                schedule.outputs if schedule.returns_tuple else schedule.outputs[0], inputs, target, schedule.to_json()
            )
            vars(request)["schedule"] = schedule  # Caching `schedule` avoids replaying and validating the JSON.
            return request
        tensors, returns_tuple = normalize_outputs(outputs_or_schedule)
        return CompileRequest(tensors if returns_tuple else tensors[0], inputs, target)

    @property
    def returns_tuple(self) -> bool:
        return isinstance(self.outputs, list)

    @cached_property
    def signature(self) -> Signature:
        return Signature([tensor.buffer for tensor in normalize_outputs(self.outputs)[0]], self.inputs)

    @cached_property
    def encoding(self) -> DefinitionEncoding:
        return DefinitionEncoding((*self.signature.outputs, *self.signature.inputs))

    @cached_property
    def schedule(self) -> Schedule:
        if self.schedule_json is None:
            return get_backend(self.target).create_schedule(self.outputs, choose_default)
        return Schedule.from_json(self.outputs, self.schedule_json)

    def create_compilation_unit(self) -> CompilationUnit:
        signature = self.signature
        return CompilationUnit(
            signature.inputs, signature.outputs, signature.sizes, self.encoding.constants, lambda: self.schedule.graph
        )

    def replace_schedule(self, schedule_json: str | None) -> CompileRequest:
        request = CompileRequest(self.outputs, list(map(Tensor, self.signature.inputs)), self.target, schedule_json)
        vars(request).update(signature=self.signature, encoding=self.encoding)
        return request

    def create_strided_variant(self, stride_patterns: tuple[StridePattern | None, ...]) -> CompileRequest:
        """Return a request for a copy of the definition whose inputs have `stride_patterns`.

        An explicit schedule is kept only if every last axis is still dense, since it was written for that layout.
        """
        rebuild_request, arguments = self.__reduce__()
        request = rebuild_request(*arguments)
        for input_index, (buffer, pattern) in enumerate(zip(request.signature.inputs, stride_patterns)):
            buffer.strides = None if pattern is None else create_stride_nodes(input_index, pattern)
        are_last_axes_dense = all(pattern is None or pattern[-1] in (0, 1) for pattern in stride_patterns)
        return replace(
            request, schedule_json=self.schedule_json if are_last_axes_dense else None, stride_patterns=stride_patterns
        )

    def __reduce__(self) -> tuple[Callable[..., CompileRequest], tuple[object, ...]]:
        constants = [buffer.constant_data for buffer in self.encoding.constants]
        output_count = len(self.signature.outputs)
        return _unpickle_request, (
            self.encoding.rows,
            constants,
            output_count,
            self.returns_tuple,
            self.target,
            self.schedule_json,
        )


def _unpickle_request(
    rows: Sequence[Sequence[object]],
    constants: Sequence[np.ndarray],
    output_count: int,
    returns_tuple: bool,
    target: Target,
    schedule_json: str | None,
) -> CompileRequest:
    tensors = list(map(Tensor, decode_definition(rows, constants)))
    return CompileRequest(
        tensors[:output_count] if returns_tuple else tensors[0], tensors[output_count:], target, schedule_json
    )
