"""Algebraic rewrites of contractions: factoring, symmetry, and splitting the terms among threads."""

import math
from collections.abc import Sequence
from itertools import combinations

from texpr.ir.expr import Node, Var
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.features import (
    StageFeatures,
    estimate_extent,
    estimate_size,
    get_axis_names,
    has_static_extent,
)
from texpr.schedule.auto.reduction_splitting import factor_reduction
from texpr.schedule.auto.register_tiles import find_reuse_axes
from texpr.schedule.primitives.factoring import find_factors
from texpr.schedule.primitives.symmetry import is_symmetric


def rewrite_contractions(context: CPUContext) -> None:
    for rewrite_stage in (_factor_sum, _rewrite_product):
        for stage_schedule in context.graph.get_ordered_stages():
            if stage_schedule.stage.reduction and not stage_schedule.is_inlined:
                rewrite_stage(context, context.extract_features(stage_schedule.name))


def _plan_factoring(features: StageFeatures, factors: Sequence[Node]) -> list[list[Var]]:
    """Return the groups of axes to sum, in the order of opt_einsum's contraction path."""
    import opt_einsum

    axes = [*features.spatial_axes, *features.reduction_axes]
    symbols = {var: opt_einsum.get_symbol(i) for i, var in enumerate(axes)}
    operand_axes = [[var for var in axes if var in factor.free_variables] for factor in factors]
    output_axes = [var for var in features.spatial_axes if any(var in variables for variables in operand_axes)]
    *inputs, output = ("".join(map(symbols.__getitem__, variables)) for variables in (*operand_axes, output_axes))
    shapes = [tuple(map(features.get_extent, variables)) for variables in operand_axes]
    _, path_info = opt_einsum.contract_path(f"{','.join(inputs)}->{output}", *shapes, shapes=True)
    groups = [[var for var in axes if symbols[var] in step[1]] for step in path_info.contraction_list]
    return [group for group in groups if group]


def _count_tensor_elements(features: StageFeatures) -> list[int]:
    return [math.prod(map(estimate_size, access.buffer.shape)) for access in features.accesses]


def _estimate_factored_cost(features: StageFeatures, factors: Sequence[Node], groups: list[list[Var]]) -> float:
    """Return the iteration count of the factored sums, or infinity if one is much larger than the stage's tensors."""

    def count_points(variables: frozenset[Var]) -> int:
        return math.prod(features.get_extent(var) for var in features.stage.loop_axes if var in variables)

    operand_variables, cost = [factor.free_variables for factor in factors], float(features.element_count)
    for group in groups:
        dependent_operands = [variables for variables in operand_variables if not variables.isdisjoint(group)]
        variables = frozenset(group).union(*dependent_operands)
        operand_variables = [variables.difference(group), *(v for v in operand_variables if v.isdisjoint(group))]
        is_too_large = count_points(operand_variables[0]) > max(2**24, 4 * max(_count_tensor_elements(features)))
        cost += math.inf if is_too_large else count_points(variables)
    return cost


def _factor_sum(context: CPUContext, features: StageFeatures) -> None:
    costs = context.costs
    if len(features.reduction_axes) < 2 or features.iteration_count < costs.min_factored_iterations:
        return
    # A convolution has two factors, and needs no further analysis.
    if len(features.loads) < 3 or not (factors := find_factors(context.graph, features.stage_schedule)):
        return
    groups = _plan_factoring(features, factors)
    # Without a gain in iterations, factoring still turns a sum that has no register tile into a matrix product.
    min_gain = costs.min_factoring_gain if find_reuse_axes(context, features) or features.element_count < 16 else 0.9
    is_profitable = _estimate_factored_cost(features, factors, groups) * min_gain <= features.iteration_count
    is_profitable &= features.iteration_count > costs.min_factoring_gain * max(_count_tensor_elements(features))
    if len(groups) > 1 and context.choose_flag(features.name, "factor", is_profitable):
        context.get_stage(features).factor(*map(get_axis_names, groups[:-1]))


def _rewrite_product(context: CPUContext, features: StageFeatures) -> None:
    costs, reuse_axes = context.costs, find_reuse_axes(context, features)
    if not reuse_axes:
        return
    if features.term_count >= costs.min_mirrored_terms:
        for a, b in combinations(features.spatial_axes, 2):
            if (
                (b, a) in reuse_axes
                and estimate_extent(a) >= costs.min_mirrored_vectors * context.get_lane_count(features)
                and is_symmetric(context.graph, context.graph[features.name], a, b)
                and context.choose_flag(features.name, "mirror", True)
            ):
                stage = context.get_stage(features)
                triangle, consumers = stage.mirror(a.name, b.name), context.graph.get_consumers(stage.stage_schedule)
                if not features.is_output and all(consumer.stage.is_pure_definition for consumer in consumers):
                    stage.compute_inline()
                features = context.extract_features(triangle.name)
                break
    _split_terms(context, features)


def _split_terms(context: CPUContext, features: StageFeatures) -> None:
    """Give each thread its own terms if the output is small, so that the operands are read from memory only once."""
    costs, core_count, (axis, *other_axes) = context.costs, context.machine.core_count, features.reduction_axes
    assert features.reduction is not None
    if other_axes or not has_static_extent(axis) or not features.reduction.is_reorderable:
        return
    # The partial results must be small compared with the operands.
    min_terms = max(costs.min_part_terms, 4 * math.isqrt(features.element_count))
    part_count = min(features.term_count // min_terms, 4 * core_count)
    is_small_output = features.element_count <= costs.max_block_rows**2 * core_count
    if part_count > 1 and context.choose_flag(features.name, "split_terms", is_small_output):
        part_count -= part_count % core_count if part_count > core_count else 0
        stage = factor_reduction(context.get_stage(features), [axis.name], -(-features.term_count // part_count))
        *outer_axes, part_axis = get_axis_names(stage.stage_schedule.stage.axes)
        stage.reorder_storage(part_axis, *outer_axes)
