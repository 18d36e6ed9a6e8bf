"""The dispatch table, through which `Tensor` and `Expr` call the operators that are defined in terms of them.

The modules that define these operators import the classes, so a direct call would create an import cycle. Importing
`texpr` fills the table. An operator that has a NumPy equivalent is registered under NumPy's name.
"""

from collections.abc import Callable

_OPERATORS: dict[str, Callable[..., object]] = {}


def register_operator[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to add it to the dispatch table under its name."""
    _OPERATORS[function.__name__] = function
    return function


def call_operator[R](name: str, result_type: type[R], /, *args: object, **options: object) -> R:
    """Call the operator that is registered as `name`, which must return a `result_type`."""
    result = _OPERATORS[name](*args, **options)
    assert isinstance(result, result_type), f"{name} returned a {type(result).__name__}"
    return result
