"""Greedy suppression, `dead[j] = any(M[j, i] & ~dead[i], i < j)`, with `rpn_cor` on groups of 16 boxes."""

from texpr.analysis.accesses import collect_guarded_reads, compute_bounds_conditions
from texpr.codegen.davinci.instruction_selection.context import SelectionContext
from texpr.codegen.davinci.instruction_selection.mismatch import create_tensorize_error
from texpr.codegen.davinci.instruction_selection.proposals import GROUP_SIZE, emit_proposal_call
from texpr.codegen.davinci.machine import REPEAT_BLOCKS
from texpr.codegen.davinci.machine_ir import FlatBuffer
from texpr.ir.dtypes import FLOAT16, UNSIGNED_DTYPES
from texpr.ir.expr import (
    TRUE,
    Node,
    Var,
    collect_loads,
    create_axis,
    create_conjunction,
    create_select,
    split_conjuncts,
)
from texpr.ir.reduction import Reduction, ReductionItem
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.ir.statements import TileAssign

_MAX_BATCH_GROUPS = 16
"""The maximum number of groups of preceding boxes that are compared in one batch."""


def _match_recurrence(tile: TileAssign) -> tuple[Var, Var, Node, bool] | None:
    """Return (j, i, M[j, i], whether the result marks kept boxes), or None if `tile` is not this recurrence."""
    target, value = tile.targets[0], tile.values[0]
    is_keep_mask = value.op == "not"
    reduction_item = value.args[0] if is_keep_mask else value
    if (
        len(tile.axes) != 1
        or len(tile.targets) != 1
        or not isinstance(reduction_item, ReductionItem)
        or tile.cond is not TRUE
    ):
        return None
    (j,), reduction = tile.axes, Reduction.from_node(reduction_item.reduce_node)
    if reduction.reducer.kind != "any" or len(reduction.axes) != 1 or reduction.axes[0].hi != j.hi:
        return None
    (i,) = reduction.axes
    previous_result = substitute_variables([target], {j: i})[0]
    required_conds = {simplify_node(i < j), simplify_node(previous_result if is_keep_mask else ~previous_result)}
    conds = [*split_conjuncts(reduction.where), *split_conjuncts(reduction.terms[0])]
    overlap_cond = create_conjunction(cond for cond in conds if cond not in required_conds)
    is_guarded = all(
        set(compute_bounds_conditions(read.load)) <= set(read.guards) for read in collect_guarded_reads([overlap_cond])
    )
    is_independent = all(load.buffer is not target.buffer for load in collect_loads([overlap_cond]))
    return (
        (j, i, overlap_cond, is_keep_mask) if required_conds <= set(conds) and is_guarded and is_independent else None
    )


def emit_suppression(selector: SelectionContext, tile: TileAssign) -> None:
    if (recurrence := _match_recurrence(tile)) is None:
        reason = (
            "The stage is not `dead[j] = any(M[j, i] & ~dead[i], i, where=i < j)`, or the equivalent for kept boxes, "
            "with every access to M in bounds."
        )
        raise create_tensorize_error(tile, reason)
    builder, (j, i, overlap_cond, is_keep_mask) = selector.builder, recurrence
    for load in collect_loads([overlap_cond]):
        if not selector.storage.is_shared(load.buffer) and load.args:
            selector.storage.get_flat_buffer(load.buffer).is_zero_initialized = True
    group_count = j.hi // GROUP_SIZE + 1
    groups_per_batch = min(group_count, _MAX_BATCH_GROUPS, max(selector.max_tile_elements // GROUP_SIZE**2, 1))
    suppression_flags = builder.allocate_scratch_buffer(
        f"{tile.targets[0].buffer.name}.dead", UNSIGNED_DTYPES[16], group_count * GROUP_SIZE
    )
    with builder.emit_for("group", group_count) as group_index:
        overlap_words = builder.allocate_scratch_buffer("overlaps", UNSIGNED_DTYPES[16], groups_per_batch * GROUP_SIZE)
        with builder.emit_issue_group(TRUE, "rpn"):
            builder.emit_call("set_rpn_cor_ir", 0)
        with builder.emit_for("batch", group_index // groups_per_batch + 1) as batch_index:
            row, column = create_axis("j", GROUP_SIZE), create_axis("i", groups_per_batch * GROUP_SIZE)
            box_indices = {j: group_index * GROUP_SIZE + row, i: batch_index * groups_per_batch * GROUP_SIZE + column}
            is_in_bounds = create_conjunction(box_index <= j.hi for box_index in box_indices.values())
            _pack_flags(
                selector,
                overlap_words,
                create_select(is_in_bounds, substitute_variables([overlap_cond], box_indices)[0].cast(FLOAT16), 0),
                row,
                column,
            )
            pointers = (
                (overlap_words[0], GROUP_SIZE),
                (suppression_flags[batch_index * groups_per_batch * GROUP_SIZE], GROUP_SIZE),
            )
            emit_proposal_call(
                builder,
                "rpn_cor",
                pointers,
                (group_index - batch_index * groups_per_batch).min(groups_per_batch),
                mStride=1,
                supStride=1,
            )
        with builder.emit_issue_group(TRUE, "rpn", Compute_type="rpn_cor_diag"):
            builder.emit_call(
                "rpn_cor_diag",
                suppression_flags[group_index * GROUP_SIZE],
                overlap_words[group_index % groups_per_batch * GROUP_SIZE],
            )
    flag = suppression_flags.get_alias(FLOAT16)[j]
    selector.emit_assign([j], tile.targets[0], flag.eq(0) if is_keep_mask else flag.ne(0))


def _pack_flags(selector: SelectionContext, overlap_words: FlatBuffer, flag: Node, row: Var, column: Var) -> None:
    """Pack `flag` into `overlap_words`: word `16 * g + row` has one bit for each column of group `g`."""
    builder, column_count = selector.builder, column.hi + 1
    row_major_buffer, tiled_buffer = (
        builder.allocate_scratch_buffer("flags", FLOAT16, GROUP_SIZE * column_count) for _ in range(2)
    )
    zero_buffer = builder.allocate_scratch_buffer("zeros", FLOAT16, GROUP_SIZE)
    group_axis = create_axis("group", column_count // GROUP_SIZE)
    lane = create_axis("lane", GROUP_SIZE)
    selector.emit_assign([row, column], row_major_buffer[row * column_count + column], flag)
    selector.emit_assign(
        [group_axis, row, lane],
        tiled_buffer[(group_axis * GROUP_SIZE + row) * GROUP_SIZE + lane],
        row_major_buffer[row * column_count + group_axis * GROUP_SIZE + lane],
    )
    selector.emit_assign([lane], zero_buffer[lane], flag.coerce_operand(0))
    with builder.emit_issue_group(TRUE, "binary_vector", Compute_type="vcmpv"):
        builder.emit_call(
            "vcmpv_ne",
            overlap_words[0],
            tiled_buffer[0],
            zero_buffer[0],
            column_count // REPEAT_BLOCKS,
            1,
            1,
            0,
            0,
            REPEAT_BLOCKS,
            0,
        )
