"""Builds kernels, prints loop nests and evaluates definitions with the reference interpreter."""

import os
from collections.abc import Mapping, Sequence
from typing import overload

from texpr.codegen.backend import Target, get_backend, resolve_target
from texpr.driver.backends import EmulatedTarget, HostTarget, create_kernel
from texpr.driver.compile_request import CompileRequest
from texpr.driver.emulated_kernel import EmulatedKernel
from texpr.driver.environment import use_compiler_environment
from texpr.driver.host_kernel import HostKernel
from texpr.driver.kernel import DisplayText, Kernel
from texpr.driver.signature import Array, Inputs, Signature
from texpr.errors import AllocationError, ArgumentError
from texpr.ir import interpreter
from texpr.ir.pass_manager import run_passes
from texpr.ir.printer import format_program
from texpr.lang import Tensor
from texpr.lang.scalar import Scalar
from texpr.schedule.choices import choose_default
from texpr.schedule.lower import LOWERING_PASSES, create_loop_program
from texpr.schedule.schedule import Outputs, Schedule, normalize_outputs


@use_compiler_environment
def auto_schedule(outputs: Outputs, target: str | Target = "host") -> Schedule:
    """Return an optimized schedule of `outputs` for `target`. It uses only public primitives, and can be edited."""
    backend = get_backend(resolve_target(target))
    tensors, returns_tuple = normalize_outputs(outputs)
    return backend.create_schedule(tensors if returns_tuple else tensors[0], choose_default)


@overload
def build(
    outputs_or_schedule: Outputs | Schedule,
    inputs: Inputs,
    target: HostTarget = "host",
    database: str | os.PathLike[str] | None = None,
) -> HostKernel: ...
@overload
def build(
    outputs_or_schedule: Outputs | Schedule,
    inputs: Inputs,
    target: EmulatedTarget,
    database: str | os.PathLike[str] | None = None,
) -> EmulatedKernel: ...
@overload
def build(
    outputs_or_schedule: Outputs | Schedule,
    inputs: Inputs,
    target: str | Target = "host",
    database: str | os.PathLike[str] | None = None,
) -> Kernel: ...
@use_compiler_environment
def build(
    outputs_or_schedule: Outputs | Schedule,
    inputs: Inputs,
    target: str | Target = "host",
    database: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Compile a schedule, or outputs with their automatic schedule. The kernel takes `inputs` in the order listed.

    `database` is a file that `tune` has written. If it has a schedule for these outputs and `target`, that schedule is
    used.
    """
    request = CompileRequest.from_outputs_or_schedule(outputs_or_schedule, inputs, resolve_target(target))
    if database is not None and request.schedule_json is None:
        from texpr.driver.database import load_tuned_schedule

        request = request.replace_schedule(load_tuned_schedule(database, request))
    return create_kernel(request)


@use_compiler_environment
def lower(schedule: Outputs | Schedule, optimised: bool = False) -> str:
    """Return the loop nest of `schedule` as Python-like text. Outputs without a schedule get the default loops.

    With `optimised`, return it after the host's loop passes, such as loop partitioning and unrolling.
    """
    from texpr.codegen.host.passes import OUTLINE_LOOP_NESTS, PASSES

    # Outlining changes no loop, and would replace each repeated nest by a call.
    passes = (
        [host_pass for host_pass in PASSES if host_pass is not OUTLINE_LOOP_NESTS] if optimised else LOWERING_PASSES
    )
    graph = (schedule if isinstance(schedule, Schedule) else Schedule(schedule)).graph
    program = run_passes(passes, create_loop_program(graph))
    return DisplayText(format_program(program))


@overload
def evaluate(outputs: Tensor | Scalar, arrays: Mapping[Tensor, object] | None = None, /, **sizes: int) -> Array: ...
@overload
def evaluate(
    outputs: Sequence[Tensor | Scalar], arrays: Mapping[Tensor, object] | None = None, /, **sizes: int
) -> tuple[Array, ...]: ...
@use_compiler_environment
def evaluate(
    outputs: Outputs, arrays: Mapping[Tensor, object] | None = None, /, **sizes: int
) -> Array | tuple[Array, ...]:
    """Evaluate `outputs` with NumPy. `arrays` maps each placeholder to its array. Float sums accumulate in float64."""
    arrays = {} if arrays is None else arrays
    if not isinstance(arrays, Mapping):
        raise ArgumentError(f"arrays must be a dictionary {{placeholder: array}}, got a {type(arrays).__name__}")
    tensors, returns_tuple = normalize_outputs(outputs)
    signature = Signature([tensor.buffer for tensor in tensors], list(arrays))
    input_arrays = signature.convert_inputs(list(arrays.values()))
    size_values = signature.solve_sizes([array.shape for array in input_arrays], signature.parse_size_keywords(sizes))
    try:
        results = interpreter.interpret_definition(
            signature.outputs, dict(zip(signature.inputs, input_arrays)), size_values
        )
    except MemoryError:
        raise AllocationError(
            f"cannot allocate the stages of {tensors[0].name}, which evaluate stores in full"
        ) from None
    return tuple(results) if returns_tuple else results[0]
