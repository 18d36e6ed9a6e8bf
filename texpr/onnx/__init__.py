"""Compile and run ONNX models. The onnx package is imported on first use."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from texpr.codegen.backend import Target, resolve_target
from texpr.errors import Error
from texpr.onnx.errors import ModelError, UnsupportedError

if TYPE_CHECKING:
    from onnx import ModelProto

    from texpr.onnx.backend import Backend
    from texpr.onnx.model import Model

__all__ = ["Backend", "ModelError", "UnsupportedError", "compile"]


def _require_onnx() -> None:
    if find_spec("onnx") is None:
        raise Error('ONNX models require the onnx package; install it with: pip install ".[onnx]"')


def compile(
    model_or_path: ModelProto | bytes | str | os.PathLike[str],
    target: str | Target = "host",
    *,
    database: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Model:
    """Load and validate an ONNX model, and return a callable `Model` that maps input arrays to a tuple of outputs.

    `model_or_path` is a path, the bytes of a model file, or an `onnx.ModelProto`. `target` and `database` have the same
    meaning as in `tx.build`. The first call with each set of input shapes builds a kernel, and shows a progress bar if
    `progress` is true.

    Raises `UnsupportedError` if the model uses an operator or type that texpr does not support, and `ModelError` if the
    model is unreadable or invalid.
    """
    _require_onnx()
    from texpr.onnx.loader import load_graph
    from texpr.onnx.model import Model

    resolved_target = resolve_target(target)
    return Model(load_graph(model_or_path), resolved_target, database, progress)


if not TYPE_CHECKING:  # A type checker that sees `__getattr__` accepts any attribute name.

    def __getattr__(name: str) -> type[Backend]:
        if name != "Backend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require_onnx()
        from texpr.onnx.backend import Backend

        return Backend
