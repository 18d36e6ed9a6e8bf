"""The interface through which automatic schedulers make tunable choices."""

from collections.abc import Sequence
from typing import Protocol


class ChoiceFunction(Protocol):
    """A callback that selects one of `options` for the choice `name`. A tuner supplies one to override `default`."""

    def __call__[T](self, name: str, options: Sequence[T], default: T) -> T: ...


def choose_default[T](name: str, options: Sequence[T], default: T) -> T:
    return default
