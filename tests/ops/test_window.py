"""Validation of sliding window options."""

import pytest

import texpr as tx
from tests.support import assert_raises_with_substrings
from texpr import ops

X = tx.placeholder((4, 8), name="X")


@pytest.mark.parametrize(
    ("raising_function", "expected_substrings"),
    [
        (lambda: ops.max_pool(X, 3), ["kernel_shape=3", "(3, 3)"]),
        (lambda: ops.max_pool(X, (2, 2), strides=0), ["strides=0"]),
        (lambda: ops.max_pool(X, (2,), pads=2), ["axis 1", "only padding"]),
    ],
)
def test_definition_error_names_cause(raising_function, expected_substrings):
    assert_raises_with_substrings(tx.DefinitionError, raising_function, *expected_substrings)
