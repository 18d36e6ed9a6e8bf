"""Checks the declared associativity and commutativity of a custom reducer on sample data."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from texpr.errors import DefinitionError
from texpr.ir.expr import Node, Var, create_value_variable, iterate_postorder, replace_nodes, sort_nodes
from texpr.ir.interpreter import Interpreter
from texpr.ir.reduction import Reduction

_TERM_COUNT, _TRIAL_COUNT = 4, 16
_RELATIVE_TOLERANCE = 1e-2
"""The relative tolerance of `_has_mismatch`. It greatly exceeds rounding error, to avoid rejecting a valid reducer."""


def check_reducer_properties(reduction: Reduction) -> None:
    """Raise if regrouping or reordering sample terms, as the declared properties allow, changes the result."""
    if any(node.op in ("load", "reduce") for node in iterate_postorder([*reduction.combine, *reduction.identity])):
        return
    sample_variables = {
        node: create_value_variable("sample", node.dtype)
        for node in iterate_postorder(reduction.terms)
        if node.op in ("load", "item")
    }
    terms = replace_nodes(reduction.terms, sample_variables)
    variables = sort_nodes(
        frozenset().union(*(node.free_variables for node in (*terms, *reduction.combine, *reduction.identity)))
    )
    data_variables = [variable for variable in sample_variables.values() if variable in variables]
    # One of several inputs may be a flag, for which the properties need to hold only at 0 and 1.
    with np.errstate(all="ignore"):
        violations = [
            _find_violation(reduction, terms, _create_samples(reduction, variables, data_variables, flag_variable))
            for flag_variable in (None, *(data_variables if len(data_variables) > 1 else ()))
        ]
    if all(violations):
        raise DefinitionError(violations[0])


def _create_samples(
    reduction: Reduction, variables: Sequence[Var], data_variables: Sequence[Var], flag_variable: Node | None
) -> dict[Var, np.ndarray]:
    """Return a value of shape (terms, trials) for each variable. Data values are small, positive and distinct."""
    rng, samples = random.Random(0), {}
    for variable in variables:
        values = np.full((_TERM_COUNT, _TRIAL_COUNT), 2.0)
        if variable in reduction.axes:
            values += np.arange(_TERM_COUNT)[:, None]
        elif variable in data_variables:
            values = np.transpose([rng.sample(range(1, 16), _TERM_COUNT) for _ in range(_TRIAL_COUNT)])
            is_flag = variable is flag_variable or variable.dtype.kind == "bool"
            values = values % 2 if is_flag else values / 16 if variable.dtype.is_float else values
        samples[variable] = values.astype(variable.dtype.numpy)
    return samples


def _find_violation(reduction: Reduction, terms: Sequence[Node], samples: Mapping[Var, np.ndarray]) -> str | None:
    interpreter, reducer = Interpreter({}, {}), reduction.reducer
    points = [{variable: values[index] for variable, values in samples.items()} for index in range(_TERM_COUNT)]

    def evaluate_nodes(nodes: Sequence[Node], point: Mapping[Var, np.ndarray]) -> list[np.ndarray]:
        return [np.broadcast_to(value.data, _TRIAL_COUNT) for value in interpreter.evaluate_nodes(nodes, point)]

    def reduce_items(items: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
        accumulators = evaluate_nodes(reduction.identity, points[0])
        for item in items:
            operands = dict(zip((*reducer.accumulators, *reducer.items), (*accumulators, *item)))
            accumulators = evaluate_nodes(reduction.combine, {**points[0], **operands})
        return accumulators

    items = [evaluate_nodes(terms, point) for point in points]
    expected = reduce_items(items)
    if _has_mismatch(reduce_items([reduce_items(items[:2]), reduce_items(items[2:])]), expected):
        return (
            "the reducer has associative=True, but combining partial results changes its result on sample terms;"
            " make combine associative and identity neutral, or pass associative=False"
        )
    if reducer.commutative and _has_mismatch(reduce_items(items[::-1]), expected):
        return "the reducer has commutative=True, but reversing sample terms changes its result; pass commutative=False"
    return None


def _has_mismatch(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> bool:
    """Return whether `actual` and `expected` differ in more than 25% of the trials, ignoring non-finite results."""
    mismatch_mask = np.zeros(_TRIAL_COUNT, bool)
    for a, b in zip(actual, expected):
        is_float = a.dtype.kind == "f"
        mismatch_mask |= np.abs(a - b) > _RELATIVE_TOLERANCE * (np.abs(a) + np.abs(b)) + 1e-5 if is_float else a != b
    return bool(mismatch_mask.mean() > 0.25)
