"""Select the vector width, which may span several registers."""

from collections.abc import Sequence

from texpr.ir.expr import Node, iterate_postorder
from texpr.ir.op_table import is_math_function
from texpr.ir.stage import Scatter, Sort
from texpr.limits import MAX_LANES
from texpr.schedule.auto import cost_model
from texpr.schedule.auto.context import CPUContext
from texpr.schedule.auto.cost_model import ContiguousAxes
from texpr.schedule.auto.features import StageFeatures
from texpr.schedule.auto.fused_stage import FusedStage
from texpr.schedule.auto.jamming import select_jam_factor
from texpr.schedule.cpu_machine import CPUCostParameters


def _compute_chain_length(features: StageFeatures) -> int:
    """Return the number of operations in the longest dependency chain from a load to a result of the stage."""
    lengths: dict[Node, int] = {}
    for node in iterate_postorder(features.body, lambda node: node.has_load):
        lengths[node] = 1 + max((lengths.get(arg, 0) for arg in node.args), default=0)
    return max(lengths.values(), default=0)


def _should_interleave_vectors(costs: CPUCostParameters, features: StageFeatures) -> bool:
    """Return whether to interleave several vectors to hide the latency of a math function or a long formula.

    The extra compile time is justified only for a small loop body with many iterations.
    """
    has_math_function = any(is_math_function(node.op) for node in iterate_postorder(features.body))
    return (
        (has_math_function or _compute_chain_length(features) > costs.max_short_formula_steps)
        and features.operation_count <= costs.max_interleaved_operations
        and features.iteration_count >= costs.min_interleaving_iterations
    )


def _has_independent_terms(costs: CPUCostParameters, features: StageFeatures) -> bool:
    """Return whether the stage is a sorting network or a jammed window, neither of which is one dependency chain."""
    is_jammed = any(
        select_jam_factor(costs, features, var) >= costs.wide_window_jam_factor for var in features.spatial_axes
    )
    return is_jammed or (isinstance(features.stage, Sort) and bool(features.stage.ranks))


def select_vector_width(
    context: CPUContext,
    fused_stage: FusedStage,
    contiguous_axes: ContiguousAxes,
    stages: Sequence[StageFeatures],
    task_count: int = 1,
    traverses_columns: bool = False,
) -> int:
    """Return the vector width in lanes: one register, or several to hide the latency of a long dependency chain."""
    costs, features = context.costs, fused_stage.features
    lane_count, extent, var = (
        context.get_lane_count(fused_stage),
        cost_model.compute_fused_extent(fused_stage, contiguous_axes),
        contiguous_axes[-1],
    )
    if var in features.reduction_axes:
        default_width = cost_model.compute_reduction_width(costs, fused_stage, contiguous_axes, lane_count)
    else:
        has_dependency_chain = any(
            (stage.term_count > costs.max_short_chain_steps and not _has_independent_terms(costs, stage))
            or stage.stage.is_recurrence
            for stage in stages
        )
        # A column traversal also needs several registers: one register would load only one cache line per page.
        has_dependency_chain |= (
            traverses_columns
            and features.element_count > costs.max_short_chain_steps * extent
            and extent * features.element_bytes >= context.machine.page_bytes
        )
        available_registers = (
            context.machine.register_count
            // costs.registers_per_wide_register
            // max(1 + stage.is_arg_reduction for stage in stages)
        )
        if isinstance(features.stage, Scatter):
            # The accumulators are in memory, so the width only determines the length of each contiguous read.
            available_registers = costs.min_strip_bytes // context.machine.vector_bytes
        elif any(None in access.strides.values() for access in features.accesses):
            available_registers *= 2  # Each pass over a gathered row repeats its index computation.
        if not has_dependency_chain and any(_should_interleave_vectors(costs, stage) for stage in stages):
            has_dependency_chain, available_registers = True, min(available_registers, costs.max_interleaved_vectors)
        uses_multiple_registers = (
            has_dependency_chain and var is features.spatial_axes[-1] and cost_model.is_dense_axis(fused_stage, var)
        )
        max_element_bytes = max(out.dtype.size_bytes for stage in stages for out in stage.stage.outputs)
        register_count = (
            max(
                min(
                    available_registers,
                    -(-extent // lane_count) // task_count,
                    costs.max_vector_bytes // (max_element_bytes * lane_count),
                ),
                1,
            )
            if uses_multiple_registers
            else 1
        )
        default_width = min(lane_count << register_count.bit_length() - 1, 1 << (extent - 1).bit_length(), MAX_LANES)
    # The accuracy of a float32 sum depends on its width, so that width is not tunable. Wide strided vectors are
    # excluded too, because they compile slowly and run no faster.
    option_count = (
        0
        if features.is_float32_sum and var in features.reduction_axes
        else costs.width_option_count
        if cost_model.is_dense_axis(fused_stage, var)
        else 1
    )
    alternative_widths = (min(lane_count << i, MAX_LANES) for i in range(option_count))
    return context.choose_option(f"{features.name}.width", sorted({default_width, *alternative_widths}), default_width)
