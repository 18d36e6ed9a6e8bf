"""Detection of calls that generate random numbers, which a kernel would repeat as constants."""

import sys
from functools import partial
from types import BuiltinMethodType, MethodType

from texpr.driver.pytorch import is_torch_tensor
from texpr.errors import DefinitionError

_GENERATOR_CLASSES = {"numpy.random": ("Generator", "RandomState", "BitGenerator"), "_random": ("Random",)}
_STATE_METHODS = frozenset({"seed", "spawn", "get_state", "set_state", "getstate", "setstate", "advance", "jumped"})
_TORCH_FUNCTION_PREFIXES = ("rand", "normal", "bernoulli", "multinomial", "poisson")
_TORCH_METHODS = ("random_", "normal_", "uniform_", "bernoulli_", "exponential_", "bernoulli", "multinomial")


def check_call_is_deterministic(function: object, receiver: object) -> None:
    """Raise `DefinitionError` if `function` generates random numbers. `receiver` is its first argument."""
    while type(function) is partial:
        receiver, function = next(iter(function.args), receiver), function.func
    if type(function) is MethodType:
        receiver, function = function.__self__, function.__func__
    elif type(function) is BuiltinMethodType:
        receiver = function.__self__
        if function.__module__ == "torch" and function.__name__.startswith(_TORCH_FUNCTION_PREFIXES):
            _reject_random_call(f"torch.{function.__name__}")
    if is_torch_tensor(receiver) and (method_name := getattr(function, "__name__", None)) in _TORCH_METHODS:
        _reject_random_call(f"torch.Tensor.{method_name}")
    if not issubclass(cls := type(receiver), _get_generator_classes()):
        return
    name = getattr(function, "__name__", "_")
    if getattr(cls, name, None) is not None and not name.startswith("_") and name not in _STATE_METHODS:
        _reject_random_call(f"{cls.__name__}.{name}")


def _get_generator_classes() -> tuple[type, ...]:
    """Return the generator classes that are imported. A module that is still importing may lack them."""
    classes = (
        getattr(sys.modules.get(module_name), name, None)
        for module_name, class_names in _GENERATOR_CLASSES.items()
        for name in class_names
    )
    return tuple(cls for cls in classes if cls is not None)


def _reject_random_call(function_name: str) -> None:
    raise DefinitionError(
        f"{function_name} draws random numbers while jit traces the function, so every call would reuse the"
        " same values; generate them outside the function, and pass them as an argument"
    )
