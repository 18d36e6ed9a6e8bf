"""The targets and the tuning runs of the stored data."""

from dataclasses import dataclass

import numpy as np

import texpr as tx
from tests.stored.definitions import DEFINITIONS, SYMBOLIC_SIZE_VALUES

THREAD_COUNT = "2"
"""The value of TEXPR_NUM_THREADS for the stored data. A host's identity includes it."""
TRIAL_COUNT = 4
TARGET_FACTORIES = {
    "host": tx.Host,
    "sse2": lambda: tx.Host("x86-64", "x86_64-unknown-linux-gnu"),
    "avx2": lambda: tx.Host("x86-64-v3", "x86_64-unknown-linux-gnu"),
    "avx512": lambda: tx.Host("x86-64-v4", "x86_64-unknown-linux-gnu"),
    "arm": lambda: tx.Host(triple="aarch64-unknown-linux-gnu"),
    "davinci": lambda: tx.DaVinci(2),
    "pim": lambda: tx.PIM(cores=4),
}
"""Maps a target name to a factory rather than an instance, because a `Host` caches its core count."""
STUDIES = [
    ("max_pool", "host"),
    ("symbolic_softmax", "host"),
    ("softmax", "sse2"),
    ("half_softmax", "davinci"),
    ("typed_stencil", "davinci"),
    ("int8_matmul", "pim"),
]


@dataclass
class StencilTemplate:
    """A schedule template as a class, because a function's study name derives from version-dependent bytecode."""

    output: tx.Tensor

    def __call__(self, trial):
        schedule = tx.Schedule(self.output)
        schedule["A"].compute_inline()
        outer_axis, inner_axis = schedule["B"].split("y", trial.suggest_int("rows", 1, 11))
        schedule["B"].vectorize(inner_axis)
        if trial.suggest_categorical("is_parallel", [False, True]):
            schedule["B"].parallel(outer_axis)
        return schedule


def create_arrays(inputs):
    """Return sample arrays for `inputs`. Integers are valid indices for every definition."""
    rng, arrays = np.random.default_rng(0), []
    for tensor in inputs:
        shape = [SYMBOLIC_SIZE_VALUES.get(str(extent), extent) for extent in tensor.shape]
        is_float = "float" in str(tensor.dtype)
        arrays.append((rng.standard_normal(shape) if is_float else rng.integers(0, 12, shape)).astype(tensor.dtype))
    return arrays


def run_study(definition_name, target_name, database_path, trial_count):
    outputs, inputs = DEFINITIONS[definition_name]()
    search_space = StencilTemplate(outputs) if definition_name == "typed_stencil" else outputs
    target, arrays = TARGET_FACTORIES[target_name](), create_arrays(inputs)
    return tx.tune(search_space, inputs, target, trial_count, database=database_path, arrays=arrays, workers=1)
