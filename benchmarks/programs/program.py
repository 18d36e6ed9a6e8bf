"""A benchmark program: a function for `tx.jit`, and the same computation in the libraries of a specialist."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import texpr as tx

_FIELD_NAMES = {system: system.lower() for system in ("texpr", "NumPy", "SciPy", "OpenCV", "Bottleneck", "pandas")}
_FIELD_NAMES |= {"PyTorch": "torch", "torch.compile": "torch", "XLA": "jax"}


@dataclass(frozen=True)
class Program:
    """Each peer's function takes the library's module and then the arrays. `numpy` takes only the arrays."""

    name: str
    array_factories: Sequence[Callable]
    texpr: Callable
    numpy: Callable | None = None
    scipy: Callable | None = None
    opencv: Callable | None = None
    bottleneck: Callable | None = None
    pandas: Callable | None = None
    torch: Callable | None = None
    jax: Callable | None = None
    is_torch_compiled: bool = False
    """Whether to also time `torch.compile`, which calls the eager kernel for contractions, sorts and scans."""
    tolerance: float = 1e-4
    """The maximum difference from a peer's result, relative to the largest magnitude in that result."""

    def create_arrays(self):
        rng = np.random.default_rng(0)
        return [create_array(rng) for create_array in self.array_factories]

    def has_implementation(self, system):
        is_excluded = system == "torch.compile" and not self.is_torch_compiled
        return system in _FIELD_NAMES and not is_excluded and getattr(self, _FIELD_NAMES[system]) is not None

    def prepare_call(self, system, arrays):
        """Return the callable to time for `system`."""
        function = getattr(self, _FIELD_NAMES[system])
        match system:
            case "texpr":
                call = partial(tx.jit(function), *arrays)
                call()  # The first call compiles the function.
                return call
            case "NumPy":
                return partial(function, *arrays)
            case "PyTorch" | "torch.compile":
                return _prepare_torch_call(function, arrays, is_compiled=system == "torch.compile")
            case "XLA":
                return _prepare_xla_call(function, arrays)
        return partial(function, importlib.import_module("cv2" if system == "OpenCV" else system.lower()), *arrays)


def _prepare_torch_call(function, arrays, is_compiled):
    import torch

    torch.set_grad_enabled(False)
    torch.compiler.reset()
    tensors = [
        torch.from_numpy(array.view("int16")).view(torch.bfloat16)
        if array.dtype.name == "bfloat16"
        else torch.from_numpy(array)
        for array in arrays
    ]
    return partial(torch.compile(function, dynamic=False) if is_compiled else function, torch, *tensors)


def _prepare_xla_call(function, arrays):
    import jax

    jax.config.update("jax_enable_x64", any(array.itemsize == 8 for array in arrays))
    compiled_function, device_arrays = jax.jit(partial(function, jax)), jax.device_put(arrays)
    return lambda: jax.block_until_ready(compiled_function(*device_arrays))


def sample_normal(*shape, dtype=np.float32):
    return lambda rng: rng.standard_normal(shape, "float64" if dtype == "float64" else "float32").astype(dtype)


def sample_uniform(*shape, bounds=(0, 1), dtype="float32"):
    return lambda rng: rng.uniform(*bounds, shape).astype(dtype)


def sample_integers(*shape, stop=256, dtype="uint8"):
    return lambda rng: rng.integers(0, stop, shape, dtype)


def sample_view(create_array, create_view):
    return lambda rng: create_view(create_array(rng))
