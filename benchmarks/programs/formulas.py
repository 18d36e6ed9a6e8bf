"""Programs that are written once, over an array namespace, for texpr, NumPy and XLA."""

from functools import partial
from types import SimpleNamespace

import numpy as np

import texpr as tx
from benchmarks.programs.program import Program
from texpr import ops

TEXPR_NAMESPACE = SimpleNamespace(**{**vars(tx), **{name: getattr(ops, name) for name in ops.__all__}})


def create_formula_program(name, array_factories, formula, **options):
    """Return the program of `formula`, whose first parameter is an array namespace."""
    return Program(
        name,
        array_factories,
        partial(formula, TEXPR_NAMESPACE),
        **{"numpy": partial(formula, np), "jax": lambda jax, *arrays: formula(jax.numpy, *arrays), **options},
    )
