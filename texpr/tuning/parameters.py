"""Trial parameters as stored in Optuna and the database, where categorical choices are JSON scalars."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeGuard

from optuna.distributions import BaseDistribution, CategoricalDistribution, distribution_to_json
from optuna.trial import Trial

from texpr.driver.database import ParameterValue, TrialChoices

type ChoiceObjects = dict[tuple[str, str], object]
"""Maps a parameter name and a label to the categorical choice that the label represents."""

_JSON_SCALAR_TYPES = (type(None), bool, int, float, str)


def qualify_parameter_name(name: str, distribution: BaseDistribution) -> str:
    """Return the name in the Optuna study, which rejects a parameter whose categorical choices change."""
    return f"{name} {distribution.choices!r}" if isinstance(distribution, CategoricalDistribution) else name


def restore_choice(choice_objects: ChoiceObjects, name: str, value: object) -> object:
    return choice_objects.get((name, value), value) if isinstance(value, str) else value


def _is_json_scalar(value: object) -> TypeGuard[ParameterValue]:
    return type(value) in _JSON_SCALAR_TYPES


def _create_labels(choices: Iterable[object]) -> list[str]:
    """Return distinct labels without memory addresses, so that another process derives the same labels."""
    choice_reprs = [re.sub(r" at 0x[0-9a-f]+", "", repr(choice)) for choice in choices]
    occurrence_counts = Counter(choice_reprs)
    return [
        f"{choice_repr} #{index}" if occurrence_counts[choice_repr] > 1 else choice_repr
        for index, choice_repr in enumerate(choice_reprs)
    ]


class TrialAdapter:
    """An Optuna trial whose categorical choices may be any objects, and may differ between trials."""

    def __init__(self, trial: Trial, choice_objects: ChoiceObjects) -> None:
        self._trial, self._choice_objects = trial, choice_objects
        self._template_parameter_names: dict[str, str] = {}  # The keys are the qualified names.

    def __getattr__(self, attribute_name: str) -> object:
        return getattr(self._trial, attribute_name)

    def suggest_categorical[T](self, name: str, choices: Iterable[T]) -> T:
        choice_list = list(choices)
        labels: list[ParameterValue] = [choice for choice in choice_list if _is_json_scalar(choice)]
        if len(labels) < len(choice_list):
            text_labels = _create_labels(choice_list)
            self._choice_objects.update({(name, label): choice for label, choice in zip(text_labels, choice_list)})
            labels = [*text_labels]
        distribution = CategoricalDistribution(labels)
        self._template_parameter_names[qualified_name := qualify_parameter_name(name, distribution)] = name
        label = self._trial.suggest_categorical(qualified_name, labels)
        return choice_list[int(distribution.to_internal_repr(label))]

    @property
    def params(self) -> dict[str, object]:
        choices = self.serialize_choices()
        return {name: restore_choice(self._choice_objects, name, value) for name, (value, _) in choices.items()}

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {
            self._template_parameter_names.get(name, name): value for name, value in self._trial.distributions.items()
        }

    def serialize_choices(self) -> TrialChoices:
        """Return the parameters that the trial has suggested, in the format of `TrialRecord.choices`."""
        distributions = self._trial.distributions
        return {
            self._template_parameter_names.get(name, name): (value, distribution_to_json(distributions[name]))
            for name, value in self._trial.params.items()
        }
