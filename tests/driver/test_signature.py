"""Validation of a kernel's inputs at build time, and of its arguments at call time."""

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings

X = tx.placeholder((4, 8), name="X")
x = np.zeros((4, 8), "float32")


@pytest.mark.parametrize(
    ("trigger_error", "expected_substrings"),
    [
        (lambda: tx.build(X + 1, [tx.placeholder(X.shape, name="X")]), ["another placeholder"]),
        (lambda: tx.build(X + 1, [x]), ["array of shape (4, 8) is not a placeholder"]),
        (lambda: tx.build(X + 1, []), ["placeholder X", "add it to the inputs"]),
        (lambda: tx.evaluate(X + 1, {}), ["placeholder X"]),
        (lambda: tx.build(X + 1, [X, X]), ["X is listed twice"]),
        (lambda: tx.build(X + 1, [X + 2]), ["not a placeholder"]),
    ],
)
def test_definition_error_names_cause(trigger_error, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, trigger_error, *expected_substrings)


class NegativeViewStub:
    def is_neg(self):
        return True


class RequiresGradStub:
    requires_grad = True


@pytest.fixture(scope="module")
def kernel():
    return tx.build(tx.compute(X.shape, lambda i, j: X[i, j] + 1, name="Y"), [X])


@pytest.mark.parametrize(
    ("arrays", "keywords", "expected_substrings"),
    [
        ([], {}, ["takes 1 arrays (X) by position", "got 0"]),
        ([x, x], {}, ["got 2"]),
        ([x.astype("float64")], {}, ["argument 1 (X)", "float64", 'astype("float32")']),
        ([x[:, :7]], {}, ["argument 1 (X)", "axis 1 must have extent 8", "tx.size"]),
        ([x.ravel()], {}, ["argument 1 (X)", "(32,)", "(4, 8)"]),
        ([x.tolist()], {}, ["argument 1 (X) is a list"]),
        ([RequiresGradStub()], {}, ["argument 1 (X)", "detach"]),
        ([np.ma.array(x)], {}, ["masked"]),
        ([x], {"out": x[:3]}, ["out (Y)", "axis 0"]),
        ([x], {"out": x.astype("int32")}, ["out (Y)", "int32"]),
        ([x], {"out": np.broadcast_to(x, x.shape)}, ["out (Y) is read-only"]),
        ([x], {"out": (x, x)}, ["out must have 1 arrays"]),
        ([x], {"out": np.lib.stride_tricks.as_strided(x, strides=(0, 4))}, ["out (Y) overlaps itself"]),
        ([NegativeViewStub()], {}, ["argument 1 (X)", "resolve_neg"]),
        ([x], {"output": x}, ["no keyword output"]),
    ],
)
def test_invalid_argument_error_names_argument_and_cause(kernel, arrays, keywords, expected_substrings):
    assert_raises_with_substrings(tx.ArgumentError, lambda: kernel(*arrays, **keywords), *expected_substrings)
