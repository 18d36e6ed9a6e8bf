"""Search spaces, sampled with Optuna: the automatic scheduler's choices, or a user's template."""

import hashlib
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import optuna
from optuna.distributions import CategoricalDistribution, distribution_to_json, json_to_distribution
from optuna.trial import TrialState, create_trial

from texpr.codegen.backend import get_backend
from texpr.driver.compile_request import CompileRequest
from texpr.driver.database import ParameterValue, TrialChoices, TrialRecord
from texpr.errors import ArgumentError, ScheduleError
from texpr.schedule.schedule import Schedule
from texpr.tuning.parameters import ChoiceObjects, TrialAdapter, qualify_parameter_name

_MUTATION_PROBABILITY = 0.7
"""The probability of mutating one or two choices of a low-cost trial instead of resampling all choices.

Most choices of such a trial are already optimal, so full resampling rarely reduces the cost.
"""


@dataclass(frozen=True)
class TrialCandidate:
    schedule: Schedule | None  # `schedule` is None if its creation failed.
    choices: TrialChoices
    rejection_reason: str = ""


class SearchSpace:
    name: str
    """Distinguishes the studies of one definition in the database."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.choice_objects: ChoiceObjects = {}
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32))
        optuna.logging.set_verbosity(verbosity)

    def add_record(self, record: TrialRecord, max_cost: float) -> None:
        """Add `record` to the study. A failed trial costs `2 * max_cost`, so the sampler avoids similar ones."""
        distributions, values = {}, {}
        for name, (value, distribution_json) in record.choices.items():
            distribution = json_to_distribution(distribution_json)
            qualified_name = qualify_parameter_name(name, distribution)
            distributions[qualified_name], values[qualified_name] = distribution, value
        cost = 2 * max_cost if record.cost is None else record.cost
        self.study.add_trial(create_trial(params=values, distributions=distributions, value=cost))

    def _sample_candidate(self, create_schedule: Callable[[TrialAdapter], Schedule]) -> TrialCandidate:
        """Return a candidate that `create_schedule` builds from a new Optuna trial.

        The trial itself is discarded: results enter the study through `add_record`, like those of other tuners.
        """
        trial, schedule, rejection_reason = self.study.ask(), None, ""
        adapter = TrialAdapter(trial, self.choice_objects)
        try:
            schedule = create_schedule(adapter)
        except (ScheduleError, optuna.TrialPruned) as error:
            rejection_reason = str(error) or "the template raised optuna.TrialPruned"
        self.study.tell(trial, state=TrialState.FAIL)
        return TrialCandidate(schedule, adapter.serialize_choices(), rejection_reason)

    def propose_candidate(self, ranked_records: Sequence[TrialRecord], is_stagnant: bool) -> TrialCandidate:
        """Return the next candidate to evaluate.

        `ranked_records` are the successful trials, best first. `is_stagnant` means that recent proposals were
        duplicates.
        """
        raise NotImplementedError


class TemplateSpace(SearchSpace):
    def __init__(self, template: Callable[[TrialAdapter], Schedule], seed: int) -> None:
        super().__init__(seed)
        self.template, self.sampler = template, self.study.sampler
        code = getattr(inspect.unwrap(getattr(template, "func", template)), "__code__", None)
        constants = code and [value for value in code.co_consts if not inspect.iscode(value)]
        code_fingerprint = repr([code.co_code, code.co_names, constants]) if code else type(template).__qualname__
        self.name = f"template {hashlib.sha256(code_fingerprint.encode()).hexdigest()[:16]}"

    def _run_template(self, trial: TrialAdapter) -> Schedule:
        if not isinstance(schedule := self.template(trial), Schedule):
            raise ArgumentError(f"a template must return a tx.Schedule, got {schedule!r:.100}")
        return schedule

    def propose_candidate(self, ranked_records: Sequence[TrialRecord], is_stagnant: bool) -> TrialCandidate:
        self.study.sampler = optuna.samplers.RandomSampler(self.rng.getrandbits(32)) if is_stagnant else self.sampler
        return self._sample_candidate(self._run_template)


class AutomaticSpace(SearchSpace):
    name = "automatic"

    def __init__(self, request: CompileRequest, seed: int) -> None:
        super().__init__(seed)
        self.request = request

    def _create_schedule(self, select_label: Callable[[str, list[str], str], str]) -> Schedule:
        """Run the automatic scheduler, with `select_label` making each choice.

        A parameter's name includes its options, because Optuna requires a fixed set of options per name.
        """

        def choose_option[T](name: str, options: Sequence[T], default: T) -> T:
            options_by_label = {str(option): option for option in (*options, default)}
            labels = sorted(options_by_label)
            return (
                options_by_label[select_label(f"{name} of {'/'.join(labels)}", labels, str(default))]
                if len(labels) > 1
                else default
            )

        return get_backend(self.request.target).create_schedule(self.request.outputs, choose_option)

    def create_candidate(self, overrides: Mapping[str, ParameterValue]) -> TrialCandidate:
        """Return the automatic schedule with the choices in `overrides` replacing the defaults."""
        choices = {}

        def select_label(name: str, labels: list[str], default_label: str) -> str:
            label = overrides.get(name, default_label)
            choices[name] = label, distribution_to_json(CategoricalDistribution(labels))
            return str(label)

        try:
            return TrialCandidate(self._create_schedule(select_label), choices)
        except ScheduleError as error:
            return TrialCandidate(None, choices, str(error))

    def propose_candidate(self, ranked_records: Sequence[TrialRecord], is_stagnant: bool) -> TrialCandidate:
        if not ranked_records or (self.rng.random() > _MUTATION_PROBABILITY and not is_stagnant):
            return self._sample_candidate(
                lambda trial: self._create_schedule(lambda name, labels, _: trial.suggest_categorical(name, labels))
            )
        parent_record = self.rng.choice(ranked_records if is_stagnant else ranked_records[: self.rng.choice([1, 1, 3])])
        selected_labels = {name: value for name, (value, _) in parent_record.choices.items()}
        for name in self.rng.sample(
            sorted(selected_labels), min(self.rng.choice([1, 1, 2]) + is_stagnant, len(selected_labels))
        ):
            distribution = json_to_distribution(parent_record.choices[name][1])
            assert isinstance(distribution, CategoricalDistribution)
            selected_labels[name] = self.rng.choice(
                [label for label in distribution.choices if label != selected_labels[name]]
            )
        return self.create_candidate(selected_labels)
