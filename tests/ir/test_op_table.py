"""Tests of extension ops, and of the errors for ops and statements that a component has no rule for."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

import texpr as tx
from tests.support import ROOT
from texpr.codegen.davinci.listing import Listing, SelectedKernel
from texpr.codegen.davinci.memory import MemoryPlan
from texpr.codegen.host.emit import ModuleBuilder
from texpr.codegen.pim.resources import Resources
from texpr.codegen.pim.unroll import Unroller
from texpr.errors import IRError
from texpr.ir.dtypes import FLOAT32, FLOAT64
from texpr.ir.expr import ONE, Buffer, create_node
from texpr.ir.op_table import (
    OpDefinition,
    has_uniform_float_type,
    has_uniform_integer_type,
    has_uniform_numeric_type,
    register_op,
)
from texpr.ir.printer import format_program
from texpr.ir.statements import Program, TargetStatement, get_expressions, replace_expressions
from texpr.lang.extension_ops import apply_op
from texpr.visualization.nest import StageInNest
from texpr.visualization.trace import Trace

HYPOT = OpDefinition(
    "hypot",
    2,
    has_uniform_float_type,
    evaluate=np.hypot,
    decompose=lambda x, y: (x * x + y * y).apply_unary("sqrt"),
    is_math_function=True,
)
register_op(HYPOT)
register_op(OpDefinition("square", 1, has_uniform_numeric_type, evaluate=np.square, decompose=lambda x: x * x))
register_op(
    OpDefinition(
        "fourth_power",
        1,
        has_uniform_numeric_type,
        evaluate=lambda x: x**4,
        decompose=lambda x: x.apply_unary("square").apply_unary("square"),
    )
)
register_op(
    OpDefinition(
        "low_bits",
        1,
        has_uniform_integer_type,
        range_rule=lambda _: (0, 7),
        evaluate=lambda x: x % 8,
        decompose=lambda x: x & 7,
    )
)
register_op(OpDefinition("no_rules", 2, has_uniform_numeric_type))
register_op(OpDefinition("recursive", 1, has_uniform_float_type, decompose=lambda x: x.apply_unary("recursive") + 1))
register_op(OpDefinition("mistyped", 1, has_uniform_float_type, decompose=lambda x: x.cast(FLOAT64)))

INPUT_ARRAY = np.linspace(-3, 3, 4 * 64, dtype="float32").reshape(4, 64)


def test_extension_op_is_evaluated_and_printed():
    X = tx.placeholder(INPUT_ARRAY.shape, name="X")
    Y = tx.compute(X.shape, lambda i, j: apply_op("hypot", X[i, j], 2), "Y")
    np.testing.assert_array_equal(
        tx.evaluate(Y, {X: INPUT_ARRAY}), np.hypot(INPUT_ARRAY.astype("float64"), 2).astype("float32")
    )
    assert "Y[i, j] = hypot(X[i, j], 2.0)" in tx.lower(Y)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 2e-3), ("int16", 1e-6)])
@pytest.mark.parametrize(
    ("target", "vector_sqrt_pattern"), [("host", r"sqrt\w*\(<\d+ x float>"), ("davinci", r"vsqrt\(")]
)
def test_extension_op_is_vectorized_by_the_automatic_schedule(target, vector_sqrt_pattern, dtype, tolerance):
    input_array = INPUT_ARRAY.astype(dtype)
    X, row = tx.placeholder(input_array.shape, dtype), tx.placeholder((64,), dtype)
    kernel = tx.build(apply_op("hypot", X, row), [X, row], target)
    np.testing.assert_allclose(
        kernel(input_array, input_array[0]), np.hypot(input_array, input_array[0], dtype="float64"), tolerance
    )
    assert re.search(vector_sqrt_pattern, re.sub(r"sqrt\.", "sqrt", kernel.listing()))


@pytest.mark.parametrize("target", ["host", "davinci", "pim"])
def test_decomposition_may_contain_extension_ops(target):
    X = tx.placeholder(INPUT_ARRAY.shape)
    np.testing.assert_allclose(tx.build(apply_op("fourth_power", X), [X], target)(INPUT_ARRAY), INPUT_ARRAY**4, 1e-6)


@pytest.mark.parametrize("target", ["host", "davinci"])
def test_range_rule_removes_bounds_check(target):
    table, indices = tx.placeholder((8,)), tx.placeholder((16,), "int32")
    Y = tx.compute((16,), lambda i: table[apply_op("low_bits", indices[i])])
    assert "BoundsError" not in tx.lower(Y)
    index_data = np.arange(-8, 8, dtype="int32") * 3
    np.testing.assert_array_equal(
        tx.build(Y, [table, indices], target)(INPUT_ARRAY[0, :8], index_data), INPUT_ARRAY[0, index_data % 8]
    )


CACHE_SCRIPT = """
import sys
import numpy as np
import texpr as tx
from texpr.codegen.host import jit
from texpr.ir.op_table import OpDefinition, has_uniform_type, register_op
from texpr.lang.extension_ops import apply_op

factor = int(sys.argv[1])
register_op(OpDefinition("inner", 1, has_uniform_type, decompose=lambda x: x * factor))
register_op(OpDefinition("outer", 1, has_uniform_type, decompose=lambda x: x.apply_unary("inner")))
register_op(OpDefinition("ranged", 1, has_uniform_type, range_rule=lambda _: (0, factor), decompose=lambda x: x))
X, ones = tx.placeholder((8,), "int32"), np.ones(8, "int32")
tx.set_num_threads(1)
compile_calls, compile_to_object = [], jit.compile_to_object
jit.compile_to_object = lambda *args: compile_calls.append(args) or compile_to_object(*args)
print(tx.build(apply_op("outer", X), [X])(ones)[0], len(compile_calls))
print(tx.build(tx.minimum(apply_op("ranged", X), 2), [X])(ones * factor)[0])
"""


def test_disk_cache_distinguishes_definitions_of_one_op_name(tmp_path):
    def run_script(factor):
        environment = {**os.environ, "TEXPR_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", CACHE_SCRIPT, str(factor)]
        return subprocess.run(command, env=environment, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    # Each run prints the result of `outer`, its compilation count, and the clamped result of `ranged`.
    assert [run_script(factor).split() for factor in (2, 3, 2)] == [["2", "1", "2"], ["3", "1", "2"], ["2", "0", "2"]]


@pytest.mark.parametrize(("name", "error_pattern"), [("hypot", "already"), ("add", "already"), ("stage", "identifier")])
def test_register_op_rejects_unavailable_name(name, error_pattern):
    with pytest.raises(tx.DefinitionError, match=error_pattern):
        register_op(replace(HYPOT, name=name))


def test_apply_op_rejects_invalid_operands():
    X = tx.placeholder((8,))
    with pytest.raises(tx.DefinitionError, match="hypot takes 2 operands, got 1"):
        apply_op("hypot", X)
    with pytest.raises(tx.DefinitionError, match="low_bits is not defined for operands of type float32"):
        apply_op("low_bits", X)
    with pytest.raises(tx.DefinitionError, match="'exp' is built in"):
        apply_op("exp", X)


@pytest.mark.parametrize(("op", "error_pattern"), [("recursive", "is recursive"), ("mistyped", "a float32 node")])
def test_build_rejects_invalid_decomposition(op, error_pattern):
    X = tx.placeholder((8,))
    with pytest.raises(IRError, match=error_pattern):
        tx.build(apply_op(op, X), [X])


def test_create_node_rejects_unregistered_op():
    with pytest.raises(IRError, match="unknown op 'unregistered'"):
        create_node("unregistered", FLOAT32, (ONE,))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_op_without_rules_is_rejected_by_interpreter_and_back_ends(dtype):
    X = tx.placeholder((8,), dtype)
    Y = apply_op("no_rules", X, X)
    with pytest.raises(IRError, match=f"the reference interpreter has no rule for the op 'no_rules' on {dtype}"):
        tx.evaluate(Y, {X: np.ones(8, dtype)})
    for target, backend_name in [("host", "host"), ("davinci", "DaVinci")]:
        with pytest.raises(IRError, match=f"the {backend_name} back end has no rule for the op 'no_rules' on {dtype}"):
            tx.build(Y, [X], target)
    with pytest.raises(tx.ScheduleError, match="no no_rules instruction"):
        tx.build(Y, [X], "pim")


@dataclass(frozen=True, eq=False)
class UnknownStatement(TargetStatement):
    pass


OUTPUT = Buffer("output", (ONE,), FLOAT32)
STATEMENT_CONSUMERS = {
    "the host back end": lambda body: ModuleBuilder(tx.Host(), Program((), (OUTPUT,), (), body), [OUTPUT], [], []),
    "the DaVinci back end": lambda body: Listing([OUTPUT], [SelectedKernel(body, MemoryPlan())], 0),
    "the PIM back end": lambda body: Unroller(body, [], [], Resources(tx.PIM())).unroll_program(),
    "the access tracer": lambda body: Trace(StageInNest(None, body, {}, (), {}, (), set()), {}, "").run_block(body),
}


@pytest.mark.parametrize("component", STATEMENT_CONSUMERS)
def test_unknown_target_statement_is_rejected(component):
    with pytest.raises(IRError, match=f"{component} has no rule for the statement UnknownStatement"):
        STATEMENT_CONSUMERS[component]((UnknownStatement(),))


@pytest.mark.parametrize(
    "consume_statement",
    [
        get_expressions,
        lambda stmt: replace_expressions(stmt, ()),
        lambda stmt: format_program(Program((), (), (), (stmt,))),
    ],
)
def test_object_that_is_not_a_statement_is_rejected(consume_statement):
    with pytest.raises(AssertionError, match="unreachable"):
        consume_statement(object())
