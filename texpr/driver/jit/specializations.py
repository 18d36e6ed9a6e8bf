"""Caches the kernels of one `jit` function, by argument key and by the captured state of their trace."""

import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable

from texpr.codegen.backend import Target
from texpr.driver.build import build
from texpr.driver.compile_request import CompileRequest
from texpr.driver.jit.guards import NEVER_VALID, Guard, compile_guards, count_snapshot_bytes, create_signature_guards
from texpr.driver.jit.monitor import inherit_guards
from texpr.driver.jit.tracing import Trace, Tracer
from texpr.driver.kernel import Kernel
from texpr.driver.signature import Array
from texpr.limits import MAX_INACTIVE_JIT_BYTES, MAX_SPECIALIZATIONS

_thread_state = threading.local()


class Specialization:
    """A kernel, and the conditions under which it computes the function."""

    __slots__ = (
        "byte_count",
        "check_call",
        "check_guards",
        "guards",
        "kernel",
        "run_kernel",
        "static_scalar_indices",
        "takes_only_arrays",
    )

    def __init__(self, trace: Trace, kernel: Kernel, arrays: list[Array], constant_bytes: int) -> None:
        self.kernel, self.guards, self.static_scalar_indices = kernel, trace.guards, trace.static_scalar_indices
        scalar_guards = [
            Guard("arrays[{0}].tobytes() == {1}", (index, arrays[index].tobytes()))
            for index in trace.static_scalar_indices
        ]
        self.check_guards = compile_guards([*scalar_guards, *trace.guards])
        self.takes_only_arrays = trace.takes_only_arrays
        # Unlike `check_guards`, `check_call` also checks the arguments, so a call that satisfies it needs no key.
        self.check_call = compile_guards(
            [*create_signature_guards(arrays), *trace.guards] if trace.takes_only_arrays else [NEVER_VALID]
        )
        self.byte_count = constant_bytes + count_snapshot_bytes(trace.guards)
        self.run_kernel: Callable[..., object] = kernel.__call__  # A host kernel's is its native entry point.
        if create_result := getattr(trace.result_type, "_make", None):  # The result is a named tuple.
            self.run_kernel = lambda *arrays: create_result(kernel(*arrays))


class SpecializationCache:
    def __init__(self, target: Target, database: str | os.PathLike[str] | None) -> None:
        self._target, self._database = target, database
        self.active_specializations: dict[Hashable, Specialization] = {}
        """The most recently used specialization of each key."""
        self._keys_by_specialization: dict[Specialization, Hashable] = {}  # The oldest specialization is first.
        self._specializations_by_key: dict[Hashable, tuple[Specialization, ...]] = {}
        self._kernels: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()
        self._build_locks: dict[Hashable, threading.Lock] = {}

    def select_specialization(
        self, key: Hashable, arrays: list[Array], create_tracer: Callable[[], Tracer]
    ) -> Specialization:
        """Return a specialization for `key` whose guards hold for `arrays`, building one if none exists."""
        specialization = self._find_specialization(key, arrays) or self._find_or_build_specialization(
            key, arrays, create_tracer()
        )
        inherit_guards(specialization.guards)
        return specialization

    def _find_specialization(self, key: Hashable, arrays: list[Array]) -> Specialization | None:
        if (active_specialization := self.active_specializations.get(key)) and active_specialization.check_guards(
            arrays
        ):
            return active_specialization
        for specialization in self._specializations_by_key.get(key, ()):
            if specialization is not active_specialization and specialization.check_guards(arrays):
                self.active_specializations[key] = specialization
                return specialization
        return None

    def _find_or_build_specialization(self, key: Hashable, arrays: list[Array], tracer: Tracer) -> Specialization:
        """Build a specialization, unless another thread is building one for `key` and its result is valid."""
        if getattr(_thread_state, "is_building", False):  # A nested build acquires no lock, to avoid deadlock.
            return self._build_specialization(key, arrays, tracer)
        build_key = os.getpid(), key  # A forked child must not wait for a thread of its parent.
        with (lock := threading.Lock()):
            try:
                _thread_state.is_building = True
                while (other_lock := self._build_locks.setdefault(build_key, lock)) is not lock:
                    with other_lock:
                        pass
                return self._find_specialization(key, arrays) or self._build_specialization(key, arrays, tracer)
            finally:
                _thread_state.is_building = False
                if self._build_locks.get(build_key) is lock:
                    del self._build_locks[build_key]

    def _build_specialization(self, key: Hashable, arrays: list[Array], tracer: Tracer) -> Specialization:
        active_specialization = self.active_specializations.get(key)
        trace = tracer.trace_function(
            active_specialization.static_scalar_indices if active_specialization else frozenset()
        )
        request = CompileRequest.from_outputs_or_schedule(trace.outputs, trace.inputs, self._target)
        constants = [buffer.constant_data for buffer in request.encoding.constants]
        # State that changes without changing the definition needs new guards, but no new kernel.
        digests = (hashlib.sha256(array.reshape(-1).view("uint8")).digest() for array in constants)
        kernel_key = request.encoding.digest, request.returns_tuple, len(trace.inputs), *digests
        if (kernel := self._kernels.get(kernel_key)) is None:
            kernel = self._kernels[kernel_key] = build(trace.outputs, trace.inputs, self._target, self._database)
        specialization = Specialization(trace, kernel, arrays, sum(array.nbytes for array in constants))
        self._keys_by_specialization[specialization] = key
        self._specializations_by_key[key] = (specialization, *self._specializations_by_key.get(key, ()))
        self.active_specializations[key] = specialization
        self._evict_oldest_specializations()
        return specialization

    def _evict_oldest_specializations(self) -> None:
        entries = list(self._keys_by_specialization.copy().items())
        for specialization, key in entries[:-MAX_SPECIALIZATIONS]:
            self._remove_specialization(specialization, key)
        inactive_bytes = 0
        for specialization, key in reversed(entries):
            if self.active_specializations.get(key) is not specialization:
                inactive_bytes += specialization.byte_count
                if inactive_bytes > MAX_INACTIVE_JIT_BYTES and specialization.byte_count:
                    self._remove_specialization(specialization, key)

    def _remove_specialization(self, specialization: Specialization, key: Hashable) -> None:
        """Remove `specialization` without a lock: a data race can only drop a kernel, which is then rebuilt."""
        self._keys_by_specialization.pop(specialization, None)
        if self.active_specializations.get(key) is specialization:
            self.active_specializations.pop(key, None)
        if remaining_specializations := tuple(
            candidate for candidate in self._specializations_by_key.get(key, ()) if candidate is not specialization
        ):
            self._specializations_by_key[key] = remaining_specializations
        else:
            self._specializations_by_key.pop(key, None)
