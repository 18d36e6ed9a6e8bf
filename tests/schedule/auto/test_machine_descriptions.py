"""The automatic schedulers read their parameters from the machine description."""

from dataclasses import replace

import texpr as tx
from texpr.schedule.auto import create_schedule
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.fusion import DataflowGraph
from texpr.schedule.choices import choose_default

MACHINE = tx.Host(cpu="x86-64-v3").machine


def list_primitives(output, **cost_overrides):
    machine = replace(MACHINE, costs=replace(MACHINE.costs, **cost_overrides))
    return [step.primitive for step in create_schedule(output, machine).steps]


def test_min_parallel_cost_determines_parallelization():
    output = tx.placeholder((1024,), "float32") + 1
    assert "parallel" not in list_primitives(output)
    assert "parallel" in list_primitives(output, min_parallel_cost=1)


def test_max_accumulated_terms_determines_reduction_splitting():
    output = tx.ops.sum(tx.placeholder((100_000,), "float32"))
    assert "rfactor" in list_primitives(output)
    assert "rfactor" not in list_primitives(output, max_accumulated_terms=100_000)


def test_fusion_result_is_independent_of_earlier_fusion_of_same_features():
    context = CPUContext(tx.Schedule(tx.placeholder((64, 64), "float32") * 2 + 1), MACHINE, choose_default)
    stages = [context.extract_features(stage.name) for stage in context.schedule.stages]
    for _ in range(2):
        dataflow = DataflowGraph(context, stages)
        dataflow.assigned_stages.add(stages[-1])
        group = dataflow.build_group(stages[-1])
        assert group.all_stages == stages[::-1]
