"""Hoist math function calls that are invariant along an axis into a precomputed table."""

import math

from texpr.ir.expr import iterate_postorder
from texpr.ir.op_table import is_math_function
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import estimate_extent, has_static_extent
from texpr.schedule.primitives.invariants import find_invariants


def hoist_functions(context: CPUContext) -> None:
    worklist = [stage_schedule.name for stage_schedule in context.graph.get_ordered_stages()]
    for name in worklist:
        stage = context.graph[name].stage
        if not any(is_math_function(node.op) for node in iterate_postorder(stage.body)):
            continue
        for var in (var for var in stage.loop_axes if estimate_extent(var) >= context.costs.min_hoisted_evaluations):
            invariant_expressions = find_invariants(stage, var)
            table_axes = [
                axis
                for axis in stage.loop_axes
                if any(axis in expression.free_variables for expression in invariant_expressions)
            ]
            is_bounded_by_output = context.graph.is_output(context.graph[name]) and set(table_axes) <= set(stage.axes)
            is_small_table = is_bounded_by_output or (
                all(map(has_static_extent, table_axes))
                and math.prod(map(estimate_extent, table_axes)) <= context.costs.max_hoisted_elements
            )
            if (
                is_small_table
                and any(is_math_function(node.op) for node in iterate_postorder(invariant_expressions))
                and context.choose_flag(name, "hoist", True)
            ):
                worklist.append(context.schedule[name].hoist(var.name).name)
                break
