"""Autotuning. Optuna is imported when `tune` is first called."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, overload

from texpr.codegen.backend import Target, resolve_target
from texpr.driver.backends import DEFAULT_TARGET, EmulatedTarget, HostTarget
from texpr.driver.emulated_kernel import EmulatedKernel
from texpr.driver.host_kernel import HostKernel
from texpr.driver.kernel import Kernel
from texpr.driver.signature import Inputs
from texpr.errors import Error
from texpr.lang import Tensor
from texpr.schedule.schedule import Outputs, Schedule

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from optuna import Trial

    from texpr.tuning.result import Result

type Template = Callable[[Trial], Schedule]
type SampleArrays = Sequence[object] | Mapping[Tensor, object]


@overload
def tune(
    outputs_or_template: Outputs | Template,
    inputs: Inputs,
    target: HostTarget = DEFAULT_TARGET,
    trials: int = 64,
    seconds: float | None = None,
    database: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    arrays: SampleArrays | None = None,
    *,
    timeout: float = 60,
    workers: int | None = None,
    progress: bool | None = None,
) -> Result[HostKernel]: ...
@overload
def tune(
    outputs_or_template: Outputs | Template,
    inputs: Inputs,
    target: EmulatedTarget,
    trials: int = 64,
    seconds: float | None = None,
    database: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    arrays: SampleArrays | None = None,
    *,
    timeout: float = 60,
    workers: int | None = None,
    progress: bool | None = None,
) -> Result[EmulatedKernel]: ...
@overload
def tune(
    outputs_or_template: Outputs | Template,
    inputs: Inputs,
    target: str | Target = DEFAULT_TARGET,
    trials: int = 64,
    seconds: float | None = None,
    database: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    arrays: SampleArrays | None = None,
    *,
    timeout: float = 60,
    workers: int | None = None,
    progress: bool | None = None,
) -> Result[Kernel]: ...
def tune(
    outputs_or_template: Outputs | Template,
    inputs: Inputs,
    target: str | Target = DEFAULT_TARGET,
    trials: int = 64,
    seconds: float | None = None,
    database: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    arrays: SampleArrays | None = None,
    *,
    timeout: float = 60,
    workers: int | None = None,
    progress: bool | None = None,
) -> Result[Kernel]:
    """Search for the fastest schedule, verifying each candidate's output.

    The result is never slower than the automatic schedule. If `outputs_or_template` is outputs, the search space is the
    automatic scheduler's choices. A template is a function from an Optuna trial to a `Schedule`.

    The search ends after `trials` trials, including those already in `database`, or after `seconds`. `arrays` are
    sample inputs. `timeout` limits each build and each run, in seconds, and `workers` is the number of concurrent
    trials.
    """
    try:
        from texpr.tuning.tuner import Tuner, TuningSettings
    except ModuleNotFoundError as error:
        raise Error(f'tuning needs {error.name}; install it with: pip install ".[tune]"') from None
    settings = TuningSettings(trials, seconds, seed, timeout, workers, progress)
    return Tuner(outputs_or_template, inputs, resolve_target(target), settings).run_tuning(arrays, database, executor)
