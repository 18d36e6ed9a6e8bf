"""The tuning loop: propose, evaluate and record candidates, then measure the lowest-cost candidates again."""

import math
import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral, Real

from tqdm.auto import tqdm

from texpr.codegen.backend import Target, get_backend
from texpr.driver.backends import create_kernel
from texpr.driver.compile_request import CompileRequest
from texpr.driver.database import TrialRecord, TuningDatabase, compute_definition_key
from texpr.driver.runtime import count_concurrent_workers, get_thread_count_override
from texpr.driver.signature import Inputs
from texpr.errors import ArgumentError, Error
from texpr.schedule.schedule import Outputs, Schedule
from texpr.tuning import sandbox
from texpr.tuning.problem import Problem
from texpr.tuning.result import History, Result, format_cost
from texpr.tuning.sandbox import TrialJob, TrialOutcome
from texpr.tuning.spaces import AutomaticSpace, SearchSpace, TemplateSpace, TrialCandidate

_MAX_CONSECUTIVE_DUPLICATES = 40
"""The search space is considered exhausted after this many consecutive duplicate proposals."""
_MIN_STAGNATION_DUPLICATES = 3
"""After this many consecutive duplicates, the search space switches to more random proposals."""
_FINAL_CANDIDATE_COUNT, _FINAL_ROUND_COUNT = 6, 7
_MAX_REPLACEMENT_COST_RATIO = 0.99
"""A candidate replaces the automatic schedule only if its time is below this fraction of that schedule's time."""
_RUN_TIMEOUT_FACTOR = 200
"""A run times out at this multiple of the best time, but not before `_MIN_RUN_TIMEOUT_SECONDS`."""
_MIN_RUN_TIMEOUT_SECONDS = 5
_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class TuningSettings:
    trials: int
    seconds: float | None
    seed: int
    timeout: float
    workers: int | None
    progress: bool | None

    def __post_init__(self) -> None:
        count_arguments = {"trials": self.trials, "workers": 1 if self.workers is None else self.workers}
        duration_arguments = {"seconds": 1 if self.seconds is None else self.seconds, "timeout": self.timeout}
        for name, value in (*count_arguments.items(), *duration_arguments.items()):
            if not isinstance(value, Integral if name in count_arguments else Real) or not value > 0:
                raise ArgumentError(
                    f"{name} must be a positive {'integer' if name in count_arguments else 'number'}, not {value!r}"
                )
        if not isinstance(self.seed, Integral):
            raise ArgumentError(f"seed must be an integer, not {self.seed!r}")


class Tuner:
    def __init__(
        self,
        outputs_or_template: Outputs | Callable[..., Schedule],
        inputs: Inputs,
        target: Target,
        settings: TuningSettings,
    ) -> None:
        self.settings, self.start_time = settings, time.monotonic()
        self.records: list[TrialRecord] = []
        self.seen_keys: set[object] = set()
        self.pending_candidates: list[TrialCandidate] = []
        seed = int(settings.seed)
        if isinstance(outputs_or_template, Schedule):
            raise ArgumentError(
                "outputs_or_template must be output tensors or a function from an Optuna trial to a Schedule, "
                "got a Schedule"
            )
        template_space = TemplateSpace(outputs_or_template, seed) if callable(outputs_or_template) else None
        self.request = CompileRequest.from_outputs_or_schedule(
            self._find_template_outputs(template_space) if template_space else outputs_or_template, inputs, target
        )
        automatic_space = AutomaticSpace(self.request, seed)
        self.search_space: SearchSpace = template_space or automatic_space
        self.definition_key = compute_definition_key(self.request.signature.outputs)
        self.cost_unit = get_backend(target).cost_unit
        self.is_timed = self.cost_unit == "seconds"
        self.automatic_schedule_json = self.request.schedule.to_json()
        self.pending_candidates.insert(
            0, TrialCandidate(self.request.schedule, {}) if template_space else automatic_space.create_candidate({})
        )

    def _find_template_outputs(self, template_space: TemplateSpace) -> Outputs:
        while (candidate := template_space.propose_candidate((), is_stagnant=False)).schedule is None:
            self.pending_candidates.append(candidate)
            if len(self.pending_candidates) >= max(self.settings.trials, _MAX_CONSECUTIVE_DUPLICATES):
                raise Error(
                    f"the template returned no schedule in {len(self.pending_candidates)} trials; "
                    f"last error: {candidate.rejection_reason}"
                )
        self.pending_candidates.append(candidate)
        return candidate.schedule.outputs if candidate.schedule.returns_tuple else candidate.schedule.outputs[0]

    def run_tuning(
        self, arrays: Iterable[object] | None, database_path: str | os.PathLike[str] | None, executor: Executor | None
    ) -> Result:
        problem = Problem.from_request(self.request, arrays, int(self.settings.seed))
        self.study_name = f"{self.search_space.name} on {[array.shape for array in problem.arrays]}"
        self.base_job = self._create_base_job(problem)
        self.worker_count = self.settings.workers or count_concurrent_workers(_MAX_DEFAULT_WORKERS)
        with ExitStack() as exit_stack:
            self.executor = executor or exit_stack.enter_context(ThreadPoolExecutor(self.worker_count))
            exit_stack.callback(sandbox.terminate_workers, self.base_job.problem_key)
            self.machine_identity = self._probe_machine()
            self.database = (
                None
                if database_path is None
                else TuningDatabase(database_path, self.definition_key, self.machine_identity)
            )
            self._run_trials()
            schedule_json, cost, automatic_cost = self._select_best_schedule()
        if self.database:
            self.database.set_best_schedule(schedule_json)
        request, history = (
            self.request.replace_schedule(schedule_json),
            History(self.records, self.cost_unit, self.search_space.choice_objects),
        )
        return Result(request.schedule.copy(), create_kernel(request), history, cost, automatic_cost)

    def _create_base_job(self, problem: Problem) -> TrialJob:
        """Return a job with no schedules. Workers use their default thread count unless this process overrides it."""
        return TrialJob(
            problem_key=uuid.uuid4().hex,
            pickled_problem=pickle.dumps(problem),
            thread_count=get_thread_count_override() if self.is_timed else None,
            is_timed=self.is_timed,
            schedule_jsons=[],
            round_count=1,
            build_timeout=self.settings.timeout,
            run_timeout=self.settings.timeout,
        )

    def _probe_machine(self) -> str:
        """Return the identity of the machine on which the executor runs jobs, which keys the results."""
        outcomes = [
            _get_outcome(future)
            for future in [self.executor.submit(sandbox.run_job, self.base_job) for _ in range(self.worker_count)]
        ]
        if not (machine_identities := [outcome.machine_identity for outcome in outcomes if outcome.status == "ok"]):
            raise Error(f"cannot start a tuning worker: {outcomes[0].detail}")
        return machine_identities[0]

    @property
    def _ranked_records(self) -> list[TrialRecord]:
        return sorted(
            (record for record in self.records if record.cost is not None), key=lambda record: record.cost or 0
        )

    def _add_records(self, records: list[TrialRecord]) -> None:
        for record in records:
            self.records.append(record)
            self.seen_keys.add(record.schedule or str(record.choices))
            if record.choices:
                self.search_space.add_record(
                    record, max((other_record.cost or 0 for other_record in self.records), default=1) or 1
                )

    def _save_record(self, record: TrialRecord) -> None:
        if self.database:
            self.database.add_trial(self.study_name, record)
            self._load_new_records()
        else:
            self._add_records([record])

    def _load_new_records(self) -> None:
        """Load the records that this or another tuner added to the database since the last call."""
        if self.database:
            self._add_records(self.database.load_trials(self.study_name, len(self.records)))

    def _check_definition(self, schedule: Schedule) -> None:
        definition_key = compute_definition_key([output.buffer for output in schedule.outputs])
        if definition_key != self.definition_key:
            raise ArgumentError(
                f"a template must schedule the same definition in every trial, but the outputs {schedule.outputs} have"
                f" the definition key {definition_key:.12}, expected {self.definition_key:.12}"
            )

    def _propose_new_candidate(self) -> TrialCandidate | None:
        duplicate_count = 0
        while duplicate_count < _MAX_CONSECUTIVE_DUPLICATES:
            is_pending = bool(self.pending_candidates)
            candidate = (
                self.pending_candidates.pop(0)
                if is_pending
                else self.search_space.propose_candidate(
                    self._ranked_records, is_stagnant=duplicate_count >= _MIN_STAGNATION_DUPLICATES
                )
            )
            if candidate.schedule:
                self._check_definition(candidate.schedule)
            candidate_key = candidate.schedule.to_json() if candidate.schedule else str(candidate.choices)
            if candidate_key not in self.seen_keys:
                self.seen_keys.add(candidate_key)
                return candidate
            duplicate_count += not is_pending
        return None

    def _submit_candidate(self, candidate: TrialCandidate) -> Future[TrialOutcome]:
        if candidate.schedule is None:
            future: Future[TrialOutcome] = Future()
            future.set_result(TrialOutcome("refused", self.machine_identity, detail=candidate.rejection_reason))
            return future
        best_cost = self._ranked_records[0].cost if self.is_timed and self._ranked_records else None
        timeout = min(
            self.base_job.run_timeout, max(_RUN_TIMEOUT_FACTOR * (best_cost or math.inf), _MIN_RUN_TIMEOUT_SECONDS)
        )
        return self.executor.submit(
            sandbox.run_job, replace(self.base_job, schedule_jsons=[candidate.schedule.to_json()], run_timeout=timeout)
        )

    def _create_record(self, candidate: TrialCandidate, outcome: TrialOutcome) -> TrialRecord:
        if outcome.status == "ok" and outcome.machine_identity != self.machine_identity:
            outcome = TrialOutcome(
                "refused", detail=f"the trial ran on {outcome.machine_identity}, expected {self.machine_identity}"
            )
        schedule_json = candidate.schedule.to_json() if candidate.schedule else None
        return TrialRecord(
            outcome.status,
            outcome.costs[0] if outcome.costs else None,
            schedule_json,
            outcome.detail,
            candidate.choices,
        )

    def _run_trials(self) -> None:
        settings, running_candidates = self.settings, dict[Future[TrialOutcome], TrialCandidate]()
        is_progress_disabled = None if settings.progress is None else not settings.progress
        self._load_new_records()
        # Reseed, so that a resumed run or a second tuner does not repeat the earlier random sequence.
        self.search_space.rng.seed(f"{settings.seed} {len(self.records)}")
        with tqdm(
            desc="tuning", total=settings.trials, initial=len(self.records), unit="trial", disable=is_progress_disabled
        ) as progress_bar:
            while True:
                while self._can_start_trial(len(running_candidates)) and (candidate := self._propose_new_candidate()):
                    running_candidates[self._submit_candidate(candidate)] = candidate
                if not running_candidates:
                    return
                for future in wait(running_candidates, return_when=FIRST_COMPLETED).done:
                    self._save_record(self._create_record(running_candidates.pop(future), _get_outcome(future)))
                progress_bar.update(len(self.records) - progress_bar.n)
                if self._ranked_records:
                    progress_bar.set_postfix_str(f"best {format_cost(self._ranked_records[0].cost, self.cost_unit)}")

    def _can_start_trial(self, running_count: int) -> bool:
        """Return whether another trial may start. The first trial runs alone and ignores the deadline."""
        if not self.records:
            return not running_count
        is_before_deadline = time.monotonic() < self.start_time + (self.settings.seconds or math.inf)
        return is_before_deadline and running_count < min(self.worker_count, self.settings.trials - len(self.records))

    def _select_best_schedule(self) -> tuple[str, float, float | None]:
        """Return (best schedule JSON, its cost, automatic schedule's cost), timing the top candidates round-robin."""
        costs = {record.schedule: record.cost or 0 for record in reversed(self._ranked_records) if record.schedule}
        if not costs:
            raise Error(f"no trial succeeded; trial 0 has status {self.records[0].status!r}: {self.records[0].detail}")
        final_candidates = [
            *sorted(costs, key=costs.__getitem__)[:_FINAL_CANDIDATE_COUNT],
            *[self.automatic_schedule_json] * (self.automatic_schedule_json in costs),
        ]
        stored_schedule_json = self.database.find_best_schedule() if self.database else None
        # The second iteration omits the stored schedule, which may no longer compile.
        for extra_candidate in dict.fromkeys([stored_schedule_json, None]):
            schedule_jsons = list(dict.fromkeys([*final_candidates, *filter(None, [extra_candidate])]))
            final_job = replace(
                self.base_job, schedule_jsons=schedule_jsons, round_count=_FINAL_ROUND_COUNT if self.is_timed else 1
            )
            if (outcome := _get_outcome(self.executor.submit(sandbox.run_job, final_job))).status == "ok":
                costs = dict(zip(schedule_jsons, outcome.costs))
                break
        automatic_cost_factor = _MAX_REPLACEMENT_COST_RATIO if self.is_timed else 1
        best_schedule_json = min(
            costs,
            key=lambda schedule_json: (
                costs[schedule_json] * (automatic_cost_factor if schedule_json == self.automatic_schedule_json else 1),
                schedule_json != self.automatic_schedule_json,
            ),
        )
        return best_schedule_json, costs[best_schedule_json], costs.get(self.automatic_schedule_json)


def _get_outcome(future: Future[TrialOutcome]) -> TrialOutcome:
    try:
        return future.result()
    except BrokenExecutor:
        raise
    except Exception as error:  # For example, a worker process of the executor has terminated.
        return TrialOutcome("crashed", detail=f"{type(error).__name__}: {error}")
