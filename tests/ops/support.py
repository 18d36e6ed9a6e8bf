"""Constants and reference implementations that the operator tests share."""

import math

import numpy as np

import texpr as tx
from tests.support import create_placeholders

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

MATRIX = np.arange(15, dtype="float32").reshape(3, 5)


def evaluate_function(function, *arrays):
    inputs = create_placeholders(*arrays)
    return tx.evaluate(function(*inputs), dict(zip(inputs, arrays)))


def compute_gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def compute_reference_argsort(x, axis, descending):
    """Apply Python's stable sort to each 1-D slice along `axis`."""

    def argsort_slice(values):
        keys = [(1, 0) if value != value else (0, value) for value in values.tolist()]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=descending), "int64")

    return np.apply_along_axis(argsort_slice, axis, x.astype("float32") if x.dtype.name == "bfloat16" else x)
