"""The sample inputs and expected outputs against which each tuning candidate is verified."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from texpr.driver.build import evaluate
from texpr.driver.compile_request import CompileRequest
from texpr.driver.kernel import KernelResult
from texpr.driver.signature import Array
from texpr.errors import ArgumentError, BoundsError
from texpr.ir.constant_folding import evaluate_shape
from texpr.ir.dtypes import as_dtype
from texpr.ir.expr import Buffer, iterate_postorder
from texpr.ir.op_table import is_math_function
from texpr.ir.reduction import Reduce
from texpr.ir.stage import collect_stages
from texpr.lang.tensor import Tensor

_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "float64": 1e-10}
"""Tolerances by dtype, relative to the largest finite magnitude in an output."""
_MAX_INTEGER_MISMATCH_FRACTION = 1e-3
"""The fraction of an integer output that may differ if it depends on inexact floating-point results."""
_MAX_SAMPLE_INTEGER = 99


@dataclass(frozen=True)
class Problem:
    request: CompileRequest
    arrays: Sequence[Array]
    expected_outputs: Sequence[Array]

    @staticmethod
    def from_request(request: CompileRequest, sample_inputs: Iterable[object] | None, seed: int) -> Problem:
        signature = request.signature
        inputs = list(map(Tensor, signature.inputs))
        if isinstance(sample_inputs, Mapping):
            arrays_by_buffer = {getattr(key, "buffer", None): array for key, array in sample_inputs.items()}
            sample_inputs = [arrays_by_buffer[buffer] for buffer in signature.inputs if buffer in arrays_by_buffer]
        if sample_inputs is None and signature.sizes:
            raise ArgumentError(
                f"tuning needs sample inputs to determine the size {signature.sizes[0].name}; pass arrays="
            )
        rng = np.random.default_rng(seed % 2**32)
        arrays = (
            [_create_random_array(rng, buffer) for buffer in signature.inputs]
            if sample_inputs is None
            else signature.convert_inputs(list(sample_inputs))
        )
        arrays = [np.require(array, buffer.dtype.numpy, "C") for array, buffer in zip(arrays, signature.inputs)]
        try:
            expected_outputs = evaluate(list(map(Tensor, signature.outputs)), dict(zip(inputs, arrays)))
        except BoundsError as error:
            if sample_inputs is not None:
                raise
            raise ArgumentError(
                f"arrays is None, and with random inputs {error}; pass arrays= with sample inputs"
            ) from None
        return Problem(request, arrays, expected_outputs)

    def describe_mismatch(self, results: KernelResult) -> str:
        """Return a description of how `results` differ from the expected outputs, or "" if they match."""
        outputs = self.request.signature.outputs
        for buffer, actual, expected in zip(
            outputs, results if self.request.returns_tuple else [results], self.expected_outputs
        ):
            mismatch_mask = _compute_mismatch_mask(buffer, actual, expected)
            max_mismatch_count = (
                0
                if buffer.dtype.is_float or not _find_inexact_dtypes(buffer)
                else math.floor(_MAX_INTEGER_MISMATCH_FRACTION * expected.size)
            )
            if (mismatch_count := int(mismatch_mask.sum())) > max_mismatch_count:
                index = tuple(map(int, np.argwhere(mismatch_mask)[0]))
                return (
                    f"{mismatch_count} elements of {buffer.name} differ from evaluate: "
                    f"got {actual[index]}, expected {expected[index]} at index {index}"
                )
        return ""


def _create_random_array(rng: np.random.Generator, buffer: Buffer) -> Array:
    shape, dtype = evaluate_shape(buffer, {}), buffer.dtype
    if dtype.is_float:
        return np.asarray(rng.standard_normal(shape)).astype(dtype.numpy)
    max_value = min(dtype.limits[1], _MAX_SAMPLE_INTEGER)
    return np.asarray(rng.integers(0, max_value + 1, shape)).astype(dtype.numpy)


def _find_inexact_dtypes(output: Buffer) -> set[str]:
    """Return the float dtypes that `output` depends on, if a schedule can change its rounding, or else an empty set."""
    stages = collect_stages([output])
    nodes = list(iterate_postorder(value for stage in stages for value in stage.body))
    rounding_reductions = (
        node for node in nodes if isinstance(node, Reduce) and node.reducer.kind in ("sum", "prod", "custom")
    )
    is_inexact = any(is_math_function(node.op) for node in nodes) or any(
        node.args[1].dtype.is_float for node in rounding_reductions
    )
    return {node.dtype.name for node in nodes if node.dtype.is_float} if is_inexact else set()


def _compute_mismatch_mask(buffer: Buffer, actual: Array, expected: Array) -> Array:
    if not as_dtype(expected.dtype).is_float:
        return np.asarray(actual != expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    tolerance = max(_TOLERANCES[name] for name in (buffer.dtype.name, *_find_inexact_dtypes(buffer)))
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.asarray(~np.isclose(actual, expected, rtol=0, atol=tolerance * max_magnitude, equal_nan=True))
