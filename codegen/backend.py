"""The interface between the driver and a target's compiler, and the registry of back ends."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from texpr.codegen.executable import CompilationUnit, Executable
from texpr.errors import ArgumentError, ScheduleError
from texpr.lang.tensor import Tensor
from texpr.schedule.choices import ChoiceFunction
from texpr.schedule.schedule import Schedule
from texpr.schedule.state.stage_graph import StageGraph
from texpr.schedule.state.stage_schedule import StageSchedule
from texpr.schedule.target import COMMON_SCOPE_NAMES, Intrinsic, MemoryScope, register_records

type CostUnit = Literal["seconds", "cycles"]
type Outputs = Tensor | list[Tensor]
"""The outputs of a kernel: a list if it returns a tuple."""


class Target(Protocol):
    """The configuration of one target machine. It must be picklable, and its class selects the back end."""

    @property
    def identity(self) -> str:
        """A string with every option that affects the generated code. It keys the cache and the tuning database."""


class Backend(Protocol):
    """The compiler for one `Target`. Its methods import their dependencies lazily, so that registration is fast."""

    name: str
    """The value of `target=` that selects the default target."""
    scopes: Sequence[MemoryScope] = ()
    intrinsics: Sequence[Intrinsic] = ()
    cost_unit: CostUnit = "seconds"

    @property
    def display_name(self) -> str:
        """The name of the machine in error messages."""
        return self.name

    @abstractmethod
    def create_schedule(self, outputs: Outputs, choose: ChoiceFunction) -> Schedule:
        """Return the automatic schedule of `outputs`. The calls of `choose` define the tuner's search space."""

    def check_schedule(self, graph: StageGraph) -> None:
        """Raise `ScheduleError` if `graph` uses a scope or an intrinsic that this back end does not declare."""
        for stage_schedule in graph.stage_schedules.values():
            _check_scope(self, stage_schedule)
            _check_intrinsics(self, stage_schedule)

    @abstractmethod
    def compile_program(self, unit: CompilationUnit) -> Sequence[bytes]:
        """Run the passes on `unit`, and return the code as binary blobs that are valid in any process."""

    @abstractmethod
    def load_executable(self, unit: CompilationUnit, blobs: Sequence[bytes]) -> Executable:
        """Load the `blobs` that `compile_program` returned for `unit`, possibly in another process."""

    def get_cache_key(self, unit: CompilationUnit) -> str | None:
        """Return a string with the other inputs of `compile_program`, or None to bypass the disk cache.

        The cache covers the definition, the schedule, the target's `identity` and texpr's source files. It does not
        cover the values of constants.
        """
        return None


def _check_scope(backend: Backend, stage_schedule: StageSchedule) -> None:
    if stage_schedule.scope not in (*COMMON_SCOPE_NAMES, *(scope.name for scope in backend.scopes)):
        raise ScheduleError(
            f"cannot store {stage_schedule.name} in {stage_schedule.scope} on {backend.display_name},"
            " which has no such memory\n"
            f'  Legal instead: {stage_schedule.script_reference}.buffer("local").'
        )


def _check_intrinsics(backend: Backend, stage_schedule: StageSchedule) -> None:
    intrinsic_names = [loop.instruction for loop in stage_schedule.loops if loop.instruction]
    if stage_schedule.has_sort_intrinsic:
        intrinsic_names.append(stage_schedule.algorithm[0])
    for name in intrinsic_names:
        if not _has_intrinsic(backend, name):
            other_backends = (get_backend(entry.default_target) for entry in _registry.values())
            other_backend_name = next(
                other_backend.name for other_backend in other_backends if _has_intrinsic(other_backend, name)
            )
            raise ScheduleError(
                f"cannot compute {stage_schedule.name} with {name} on {backend.display_name},"
                " which has no such instruction\n"
                f'  Legal instead: build for target="{other_backend_name}", or remove that primitive from the schedule.'
            )


def _has_intrinsic(backend: Backend, name: str) -> bool:
    return any(intrinsic.name == name for intrinsic in backend.intrinsics)


@dataclass(frozen=True)
class _RegistryEntry:
    default_target: Target
    create_backend: Callable[[object], Backend | None]
    """A factory that returns None for a target that is not an instance of the class of `default_target`."""


_registry: dict[str, _RegistryEntry] = {}


def register_backend[T: Target](create_backend: Callable[[T], Backend], default_target: T) -> None:
    """Register `create_backend` for the class of `default_target`. The back end's `name` selects `default_target`."""
    backend, target_class = create_backend(default_target), type(default_target)
    for name, entry in _registry.items():
        if name == backend.name or type(entry.default_target) is target_class:
            raise ArgumentError(
                f"cannot register the back end {backend.name!r} for {target_class.__name__}:"
                f" {name!r} is already registered for {type(entry.default_target).__name__}"
            )
    register_records(backend.scopes, backend.intrinsics)
    _registry[backend.name] = _RegistryEntry(
        default_target, lambda target: create_backend(target) if isinstance(target, target_class) else None
    )


def get_backend(target: Target) -> Backend:
    """Return the back end of `target`. The latest registration has priority, so a target subclass can override it."""
    for entry in reversed(_registry.values()):
        if (backend := entry.create_backend(target)) is not None:
            return backend
    raise _create_unknown_target_error(target)


def resolve_target(target: str | Target) -> Target:
    """Return the default target of the back end named `target`, or `target` itself if it has a back end."""
    if not isinstance(target, str):
        get_backend(target)
        return target
    if target not in _registry:
        raise _create_unknown_target_error(target)
    return _registry[target].default_target


def _create_unknown_target_error(target: object) -> ArgumentError:
    target_classes = (type(entry.default_target) for entry in _registry.values())
    constructor_names = (f"{'tx.' * cls.__module__.startswith('texpr.')}{cls.__name__}(...)" for cls in target_classes)
    valid_targets = ", ".join([*map('"{}"'.format, _registry), *constructor_names])
    return ArgumentError(f"there is no target {target!r}; use one of {valid_targets}")
