"""The verifier rejects each kind of malformed IR, and runs after every pass."""

from dataclasses import replace

import pytest

import texpr as tx
from texpr.codegen.davinci.machine_ir import FlatBuffer, InstructionCall, IssueGroup
from texpr.codegen.davinci.verifier import verify_machine_ir
from texpr.codegen.math_functions import build_float_divmod
from texpr.errors import IRError
from texpr.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32
from texpr.ir.expr import ONE, TRUE, ZERO, Buffer, create_axis, create_const, create_failure, create_node
from texpr.ir.pass_manager import create_body_pass, run_passes
from texpr.ir.reduction import create_builtin_reduction, create_reduction_item
from texpr.ir.stage import Precondition, Stage
from texpr.ir.statements import Allocate, Assign, BoundsCheck, For, If, Prefetch, Program, TileAssign, While
from texpr.ir.verifier import verify_definition, verify_program

EXTENT = create_const(8)
INPUT, OUTPUT, TEMPORARY = (Buffer(name, (EXTENT,), FLOAT32) for name in ("input", "output", "temporary"))
i, k = create_axis("i", 8), create_axis("k", 8, "reduce")
x = INPUT[i]
SUM_REDUCTION = create_builtin_reduction("sum", [k], INPUT[k])


def create_stage(value):
    return Stage(name="output", outputs=(OUTPUT,), axes=(i,), body=(value,))


def create_program(*statements):
    return Program((INPUT,), (OUTPUT,), (), (For(i, ZERO, EXTENT, statements),))


def create_store(value, target=OUTPUT[i]):
    return Assign((target,), (value,))


MALFORMED_EXPRESSIONS = [
    (create_node("sqrt", FLOAT32, (x, x)), "takes 1 operands, got 2"),
    (create_node("add", FLOAT32, (x, x, x)), "takes 2 operands, got 3"),
    (x + x.cast(FLOAT64), "'add' is not defined for the types"),
    (x & x, "'and' is not defined for the types"),
    ((i / i).cast(FLOAT32), "'div' is not defined for the types"),
    (create_node("lt", FLOAT32, (x, x)), "'lt' is not defined for the types"),
    (create_node("select", FLOAT32, (i, x, x)), "'select' is not defined for the types"),
    (i.bitcast(FLOAT32), "'bitcast' is not defined for the types"),
    (INPUT[i.cast(INT32)], "'load' is not defined for the types"),
    (INPUT[i, i], "input has rank 1, but is accessed with 2 indices"),
    (INPUT[k], "the variable k is not in scope"),
    (build_float_divmod(x, x)[1], "'fmod' is not legal at this level"),
    (x.cast(FLOAT64), r"must have the types \[float32\], got \[float64\]"),
]
MALFORMED_REDUCTIONS = [
    (replace(SUM_REDUCTION, where=k).create_results()[0], "the reduction mask"),
    (replace(SUM_REDUCTION, terms=(k,)).create_results()[0], "the reduction terms"),
    (replace(SUM_REDUCTION, combine=(ZERO,)).create_results()[0], "the reduction combiner"),
    (replace(SUM_REDUCTION, terms=()).create_results()[0], "takes 4 operands, got 3"),
    (replace(SUM_REDUCTION, terms=SUM_REDUCTION.reducer.items).create_results()[0], "only the combiner can use"),
    (create_reduction_item(FLOAT32, SUM_REDUCTION.to_node(), 1), "a reduction with a result 1"),
    (create_reduction_item(FLOAT32, x, 0), "a reduction with a result 0"),
    (create_reduction_item(FLOAT64, SUM_REDUCTION.to_node(), 0).cast(FLOAT32), "the reduction result"),
    (SUM_REDUCTION.to_node().cast(FLOAT32), "only an item node can use it"),
]


def test_verifier_accepts_well_formed_ir():
    (sum_result,) = SUM_REDUCTION.create_results()
    verify_definition([create_stage(x + sum_result + create_failure(FLOAT32, i, EXTENT, "input is read"))])
    verify_program(
        create_program(
            Allocate(TEMPORARY),
            TileAssign((), TRUE, (TEMPORARY[i],), (sum_result,)),
            If(i < 4, (create_store(create_node("fma", FLOAT32, (x, x, TEMPORARY[i]))),)),
        )
    )


@pytest.mark.parametrize(
    ("value", "error_pattern"),
    [*MALFORMED_EXPRESSIONS, *MALFORMED_REDUCTIONS, (x.apply_binary("fast_max", x), "'fast_max' is not legal")],
)
def test_verify_definition_rejects_malformed_expression(value, error_pattern):
    with pytest.raises(IRError, match=f"in the definition of output: .*{error_pattern}"):
        verify_definition([create_stage(value)])


@pytest.mark.parametrize(
    ("fields", "error_pattern"),
    [
        ({"axes": (i, k)}, "output has rank 1, but the stage has 2 axes"),
        ({"body": (x, x)}, "the body must have the types"),
        ({"preconditions": (Precondition(i < 4, "message"),)}, "the variable i is not in scope"),
        ({"preconditions": (Precondition(ONE, "message"),)}, "a precondition must have the types"),
    ],
)
def test_verify_definition_rejects_malformed_stage(fields, error_pattern):
    with pytest.raises(IRError, match=error_pattern):
        verify_definition([replace(create_stage(x), **fields)])


@pytest.mark.parametrize(
    ("statements", "error_pattern"),
    [
        *(([create_store(value)], error_pattern) for value, error_pattern in MALFORMED_EXPRESSIONS),
        ([create_store(SUM_REDUCTION.create_results()[0])], "'reduce' is not legal"),
        ([create_store(create_failure(FLOAT32, i, EXTENT, "input is read"))], "'fail' is not legal"),
        ([create_store(TEMPORARY[i])], "temporary is not allocated"),
        ([create_store(x, TEMPORARY[i]), Allocate(TEMPORARY)], "temporary is not allocated"),
        ([If(i < 4, (Allocate(TEMPORARY),)), create_store(TEMPORARY[i])], "temporary is not allocated"),
        ([Allocate(Buffer("row", (k,), FLOAT32))], "the variable k is not in scope"),
        ([For(k, ZERO, EXTENT, ()), create_store(INPUT[k])], "the variable k is not in scope"),
        ([For(k, ZERO, k, ())], "the variable k is not in scope"),
        ([If(i < 4, (), (create_store(INPUT[k]),))], "the variable k is not in scope"),
        ([For(i, ZERO, EXTENT, ())], "i is already bound"),
        ([For(i + 1, ZERO, EXTENT, ())], "must be an int64 variable"),
        ([For(k, ZERO, x, ())], "the loop bounds must have the types"),
        ([While(i, ())], "the condition must have the types"),
        ([BoundsCheck(i, i, EXTENT, "input is read")], "the failure condition must have the types"),
        ([TileAssign((k,), k, (OUTPUT[k],), (x,))], "the tile condition must have the types"),
        ([create_store(x, INPUT[i])], "input is read-only"),
        ([create_store(x, x + 1)], "expected a buffer element"),
        ([Prefetch(i)], "expected a buffer element"),
        ([Assign((OUTPUT[i],), (x, x))], "the stored values must have the types"),
    ],
)
def test_verify_program_rejects_malformed_statement(statements, error_pattern):
    with pytest.raises(IRError, match=error_pattern):
        verify_program(create_program(*statements))


def test_verify_machine_ir_checks_operands_of_nested_calls():
    buffer = FlatBuffer("tile", (EXTENT,), FLOAT32, scope="ub")

    def create_issue_group(index):
        return IssueGroup((InstructionCall("vector_dup", (buffer[index],)),), {})

    verify_machine_ir((Allocate(buffer), create_issue_group(ZERO)))
    with pytest.raises(IRError, match="tile is not allocated"):
        verify_machine_ir((create_issue_group(ZERO),))
    with pytest.raises(IRError, match="the variable k is not in scope"):
        verify_machine_ir((Allocate(buffer), create_issue_group(k)))


def test_run_passes_names_the_failing_pass_only_if_verification_is_enabled(monkeypatch):
    def remove_loop(body):
        return body[0].body

    passes, program = [create_body_pass(remove_loop)], create_program(create_store(x))
    monkeypatch.setenv("TEXPR_VERIFY_IR", "0")
    assert run_passes(passes, program).body == program.body[0].body
    monkeypatch.setenv("TEXPR_VERIFY_IR", "1")
    with pytest.raises(IRError, match="after remove_loop: the variable i is not in scope"):
        run_passes(passes, program)


def test_lowering_verifies_the_definition(monkeypatch):
    monkeypatch.setenv("TEXPR_VERIFY_IR", "1")
    X = tx.placeholder((8,))
    Y = tx.compute((8,), lambda i: tx.Expr(create_node("sqrt", BOOL, (X[i].node,))), "Y")
    with pytest.raises(IRError, match="in the definition of Y: the op 'sqrt' is not defined"):
        tx.lower(Y)
