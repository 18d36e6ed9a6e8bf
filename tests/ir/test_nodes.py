"""Tests of the node classes: interning, rebuilding, checked accessors and serialization."""

import gc
import math
import weakref

import pytest

from texpr.ir.dtypes import FLOAT32, INT64
from texpr.ir.expr import (
    ONE,
    ZERO,
    Buffer,
    as_constant,
    as_load,
    as_var,
    assume_range,
    create_axis,
    create_const,
    create_failure,
    create_loop_variable,
    create_node,
    iterate_postorder,
    replace_nodes,
)
from texpr.ir.reduction import as_reduce, create_builtin_reduction, create_reduction_item
from texpr.ir.serialization import DefinitionEncoding, decode_definition
from texpr.ir.stage import Stage

INPUT_BUFFER = Buffer("input", (create_const(8),), FLOAT32)
OTHER_INPUT_BUFFER = Buffer("input", INPUT_BUFFER.shape, FLOAT32)
AXIS, REDUCTION_AXIS = create_axis("i", 4), create_axis("k", 4, "reduce")
ARGMAX_REDUCTION = create_builtin_reduction("argmax", [REDUCTION_AXIS], INPUT_BUFFER[AXIS + REDUCTION_AXIS])


@pytest.mark.parametrize(
    ("create_tested_node", "field_value", "other_field_value"),
    [
        (lambda value: create_const(value, FLOAT32), 0.0, -0.0),
        (lambda value: create_const(value, FLOAT32), math.nan, math.inf),
        (lambda buffer: buffer[AXIS], INPUT_BUFFER, OTHER_INPUT_BUFFER),
        (lambda description: create_failure(FLOAT32, AXIS, ONE, description), "first read", "second read"),
        (lambda hi: assume_range(AXIS, 0, hi), 1, 2),
        (lambda index: create_reduction_item(FLOAT32, ARGMAX_REDUCTION.to_node(), index), 0, 1),
    ],
)
def test_nodes_are_identical_only_if_fields_are_equal(create_tested_node, field_value, other_field_value):
    assert create_tested_node(field_value) is create_tested_node(field_value)
    assert create_tested_node(field_value) is not create_tested_node(other_field_value)


@pytest.mark.parametrize(
    "create_tested_node",
    [
        lambda index: index + 1,
        lambda index: INPUT_BUFFER[index],
        lambda index: create_failure(FLOAT32, index, ONE, "first read"),
        lambda index: assume_range(index, 1, 2),
        lambda index: ARGMAX_REDUCTION.replace_terms(
            ARGMAX_REDUCTION.axes, [INPUT_BUFFER[index], ARGMAX_REDUCTION.terms[1]]
        ).create_results()[1],
    ],
)
def test_replacing_operands_preserves_fields(create_tested_node):
    other_axis = create_axis("j", 4)
    assert replace_nodes([create_tested_node(AXIS)], {AXIS: other_axis})[0] is create_tested_node(other_axis)


def test_reduction_binds_its_variables():
    assert ARGMAX_REDUCTION.to_node().free_variables == {AXIS}


@pytest.mark.parametrize(
    ("access_field", "error_pattern"),
    [
        (lambda: AXIS.integer_value, "expected an integer constant"),
        (lambda: create_const(1, FLOAT32).integer_value, "expected an integer constant"),
        (lambda: create_loop_variable("j", 0, 3).extent, "j has no extent"),
        (lambda: INPUT_BUFFER.constant_data, "input is not a constant"),
        (lambda: as_constant(AXIS), "expected a constant"),
        (lambda: as_load(AXIS), "expected a load"),
        (lambda: as_var(ZERO), "expected a variable"),
        (lambda: as_reduce(ZERO), "expected a reduction"),
    ],
)
def test_checked_accessor_rejects_other_nodes(access_field, error_pattern):
    with pytest.raises(TypeError, match=error_pattern):
        access_field()


def test_interning_does_not_retain_a_recurrence():
    output = Buffer("output", (create_const(4),), INT64)
    output.data_source = Stage(name="output", outputs=(output,), axes=(AXIS,), body=(output[AXIS - 1] + 1,))
    weak_reference = weakref.ref(output)
    del output
    gc.collect()
    assert weak_reference() is None


def test_serialization_preserves_every_node_class():
    output = Buffer("output", (create_const(4),), FLOAT32)
    value = ARGMAX_REDUCTION.create_results()[0] + INPUT_BUFFER[assume_range(AXIS, 1, 2)] * -0.0
    body = (create_node("select", FLOAT32, (AXIS < 3, value, create_failure(FLOAT32, AXIS, ONE, "first read"))),)
    output.data_source = Stage(name="output", outputs=(output,), axes=(AXIS,), body=body)
    encoding = DefinitionEncoding([output])
    (decoded_output,) = decode_definition(encoding.rows, [])
    assert DefinitionEncoding([decoded_output]).rows == encoding.rows
    assert list(map(type, iterate_postorder(decoded_output.data_source.body))) == list(
        map(type, iterate_postorder(body))
    )
