"""`jit`: trace a function of tensors when it is called with arrays, and reuse the kernel while it stays valid."""

import functools
import inspect
import os
from annotationlib import Format
from collections.abc import Callable, Hashable, Mapping
from sys import modules
from typing import Protocol, overload

from texpr.codegen.backend import Target, resolve_target
from texpr.driver.backends import EmulatedTarget, HostTarget
from texpr.driver.dynamo import DYNAMO_MODULE, call_without_dynamo, exclude_from_dynamo, is_dynamo_active
from texpr.driver.emulated_kernel import EmulatedKernel
from texpr.driver.host_kernel import HostKernel
from texpr.driver.jit.arguments import SymbolicArgument, compute_arguments_key
from texpr.driver.jit.monitor import active_monitors
from texpr.driver.jit.specializations import Specialization, SpecializationCache
from texpr.driver.jit.tracing import Tracer
from texpr.driver.kernel import Kernel, KernelResult
from texpr.driver.signature import Array
from texpr.errors import ArgumentError
from texpr.lang import Tensor


class JitFunction[KernelType: Kernel, ResultType = object](Protocol):
    """A function that `jit` has wrapped. `ResultType` is the return type of the wrapped function."""

    @overload
    def __call__(self, tensor: Tensor, /, *args: object, **keywords: object) -> ResultType: ...
    @overload
    def __call__(self, /, *args: object, **keywords: object) -> KernelResult: ...
    def __call__(self, /, *args: object, **keywords: object) -> object:
        """Run the kernel for these arguments. If one of them is a tensor, call the wrapped function instead."""

    def kernel(self, /, *args: object, **keywords: object) -> KernelType:
        """Return the kernel that a call with these arguments runs. It takes only the arrays."""


class JitDecorator[KernelType: Kernel](Protocol):
    """The decorator that `jit` returns if it is called with only keyword arguments."""

    def __call__[ResultType](self, function: Callable[..., ResultType], /) -> JitFunction[KernelType, ResultType]: ...


@overload
def jit[ResultType](
    function: Callable[..., ResultType],
    /,
    *,
    target: HostTarget = "host",
    database: str | os.PathLike[str] | None = None,
) -> JitFunction[HostKernel, ResultType]: ...
@overload
def jit[ResultType](
    function: Callable[..., ResultType], /, *, target: EmulatedTarget, database: str | os.PathLike[str] | None = None
) -> JitFunction[EmulatedKernel, ResultType]: ...
@overload
def jit[ResultType](
    function: Callable[..., ResultType], /, *, target: str | Target, database: str | os.PathLike[str] | None = None
) -> JitFunction[Kernel, ResultType]: ...
@overload
def jit(
    function: None = None, /, *, target: HostTarget = "host", database: str | os.PathLike[str] | None = None
) -> JitDecorator[HostKernel]: ...
@overload
def jit(
    function: None = None, /, *, target: EmulatedTarget, database: str | os.PathLike[str] | None = None
) -> JitDecorator[EmulatedKernel]: ...
@overload
def jit(
    function: None = None, /, *, target: str | Target, database: str | os.PathLike[str] | None = None
) -> JitDecorator[Kernel]: ...
def jit(
    function: Callable[..., object] | None = None,
    /,
    *,
    target: str | Target = "host",
    database: str | os.PathLike[str] | None = None,
) -> object:
    """Wrap `function`, a function of tensors, so that it takes arrays and runs as a kernel compiled for `target`.

    It is traced and built once for each combination of the arrays' shapes and dtypes, the types and values of the other
    arguments, and the values of the globals, closure variables and attributes that it reads. NumPy scalars are inputs.
    Arrays may be inside lists, tuples and dictionaries.
    """
    resolved_target = resolve_target(target)
    if function is None:
        return functools.partial(jit, target=resolved_target, database=database)
    if not callable(function):
        raise ArgumentError(f"function must be callable, got {function!r}; pass target= and database= by keyword")
    cache = SpecializationCache(resolved_target, database)
    active_specializations = cache.active_specializations
    previous_specialization: Specialization | None = None
    repeated_specialization: Specialization | None = None  # It is set if the last two calls used it.
    parameters = _get_parameters(function)
    positional_names = [
        name for name, parameter in parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]

    def select_specialization(
        key: Hashable, arrays: list[Array], args: tuple[object, ...], keywords: dict[str, object]
    ) -> Specialization:
        return cache.select_specialization(key, arrays, lambda: Tracer(function, positional_names, args, keywords))

    @exclude_from_dynamo
    def get_kernel(*args: object, **keywords: object) -> Kernel:
        """Return the kernel that a call with these arguments runs. It takes only the arrays."""
        arrays: list[Array] = []
        try:
            key = _compute_call_key(args, keywords, arrays)
        except SymbolicArgument:
            raise ArgumentError(
                f"kernel() takes arrays, not tensors, got args={args!r:.200} and keywords={keywords!r:.200};"
                " use tx.build for a definition"
            ) from None
        return select_specialization(key, arrays, args, keywords).kernel

    @functools.wraps(function)
    def call_kernel(*args: object, **keywords: object) -> object:
        nonlocal previous_specialization, repeated_specialization
        if DYNAMO_MODULE in modules and is_dynamo_active():
            return call_without_dynamo(call_kernel, args, keywords)
        # Most calls have the shapes of the previous call, and `check_call` is faster than computing a key.
        if (
            (specialization := repeated_specialization)
            and not keywords
            and not active_monitors
            and specialization.check_call(args)
        ):
            return specialization.run_kernel(*args)
        out = keywords.pop("out", None) if keywords and "out" not in parameters else None
        arrays: list[Array] = []
        try:
            key = _compute_call_key(args, keywords, arrays) if keywords else compute_arguments_key(args, arrays)
        except SymbolicArgument:
            return function(*args, **keywords)
        specialization = active_specializations.get(key)
        if specialization is None or active_monitors or not specialization.check_guards(arrays):
            specialization = select_specialization(key, arrays, args, keywords)
        repeated_specialization = (
            specialization if specialization is previous_specialization and specialization.takes_only_arrays else None
        )
        previous_specialization = specialization
        return specialization.run_kernel(*arrays) if out is None else specialization.kernel(*arrays, out=out)

    vars(call_kernel)["kernel"] = get_kernel
    return call_kernel


def _compute_call_key(args: tuple[object, ...], keywords: dict[str, object], arrays: list[Array]) -> Hashable:
    if keywords:
        return compute_arguments_key((*args, *keywords.values()), arrays), *keywords
    return compute_arguments_key(args, arrays)


def _get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        # The default format evaluates annotations, which may name types that only a type checker imports.
        return inspect.signature(function, annotation_format=Format.STRING).parameters
    except ValueError:  # A builtin function may have no signature.
        return {}
