"""Classification of code by its module, which decides whether its reads are recorded."""

import functools
import os
import sys
from collections.abc import Mapping
from enum import Enum, auto


class Origin(Enum):
    USER = auto()
    """Any module that is not listed below. All of its reads are recorded."""
    LIBRARY = auto()
    """NumPy and the standard library. Their reads of the user's objects are recorded, but not of their globals."""
    OPAQUE = auto()
    """texpr and its dependencies. Their objects are immutable, and only their callbacks are recorded."""
    IGNORED = auto()
    """Diagnostics, imports and type checks. Nothing that they call is recorded."""


_STDLIB_DIRECTORY = os.path.dirname(functools.__file__)
_OPAQUE_PACKAGES = frozenset({"texpr", "sympy", "mpmath", "islpy", "llvmlite"})
_IGNORED_STDLIB_MODULES = frozenset(
    {"logging", "warnings", "_py_warnings", "traceback", "pdb", "bdb", "abc", "typing", "importlib"}
    | {"_frozen_importlib", "_frozen_importlib_external"}
)


def classify_namespace(namespace: Mapping[str, object]) -> Origin:
    """Return the origin of the code whose globals are `namespace`."""
    return _classify_module(str(namespace.get("__name__")), str(namespace.get("__file__") or ""))


def classify_class(cls: type) -> Origin:
    module = sys.modules.get(str(cls.__module__))
    return classify_namespace(getattr(module, "__dict__", {}))


@functools.cache
def _classify_module(name: str, path: str) -> Origin:
    package = name.partition(".")[0]
    if package in _OPAQUE_PACKAGES:
        return Origin.OPAQUE
    # A user's module may have the name of a standard one, such as `code`.
    if package in sys.stdlib_module_names and (not path or path.startswith(_STDLIB_DIRECTORY)):
        return Origin.IGNORED if package in _IGNORED_STDLIB_MODULES else Origin.LIBRARY
    return Origin.LIBRARY if package == "numpy" else Origin.USER
