"""Select the instructions for bounding box areas, intersections and pairwise sums. Each step rounds to float16."""

from collections.abc import Sequence
from dataclasses import replace

from texpr.codegen.accelerator.rounding import divide_ceil, round_up
from texpr.codegen.davinci.instruction_selection.context import SelectionContext
from texpr.codegen.davinci.instruction_selection.mismatch import create_tensorize_error
from texpr.codegen.davinci.instruction_selection.narrowing import convert_exactly_to_float16, narrow_types
from texpr.codegen.davinci.instruction_selection.proposals import GROUP_ELEMENTS, GROUP_SIZE, emit_proposal_call
from texpr.codegen.davinci.machine import PROPOSAL_ELEMENTS
from texpr.codegen.davinci.machine_ir import FlatBuffer
from texpr.ir.dtypes import FLOAT16, FLOAT32
from texpr.ir.expr import (
    TRUE,
    Constant,
    Node,
    Var,
    collect_unconditional_nodes,
    create_axis,
    create_conjunction,
    create_const,
    create_select,
    rebuild_node,
    rewrite_nodes,
    split_conjuncts,
)
from texpr.ir.simplify import simplify_node, substitute_variables
from texpr.ir.statements import TileAssign

BOX_INSTRUCTIONS = ("viou", "vrpac", "vaadd")
_PATTERN_DESCRIPTIONS = {
    "viou": "max(min(x2) - max(x1) + o, 0) * max(min(y2) - max(y1) + o, 0) of float16 boxes along two axes",
    "vrpac": "(x2 - x1 + o) * (y2 - y1 + o) of float16 boxes along one axis",
    "vaadd": "a sum of two float16 values that each depend on one of two axes",
}


def apply_box_instructions(selector: SelectionContext, tile: TileAssign) -> TileAssign:
    """Return `tile` with subexpressions replaced by the results of `BOX_INSTRUCTIONS`.

    Raise `ScheduleError` if no subexpression matches `tile.instruction`.
    """
    matcher = _BoxPatternMatcher(selector, tile)
    unconditional_nodes = collect_unconditional_nodes(tile.values)
    values = rewrite_nodes(
        tile.values, lambda node, args: matcher.replace_node(rebuild_node(node, args), node in unconditional_nodes)
    )
    if tile.instruction not in matcher.used_instructions:
        raise create_tensorize_error(tile, f"The stage does not contain {_PATTERN_DESCRIPTIONS[tile.instruction]}.")
    return replace(tile, values=tuple(map(simplify_node, values)), instruction="")


def _match_side_length(node: Node) -> tuple[Node, Node, float, bool] | None:
    """Match `node` as `upper_bound - lower_bound + offset`, optionally clamped at 0.

    Return (lower_bound, upper_bound, offset, is_clamped), or None if `node` does not match.
    """
    is_clamped = node.op == "max" and node.args[1] is node.coerce_operand(0)
    node = node.args[0] if is_clamped else node
    offset = node.args[1].value if node.op == "add" and isinstance(node.args[1], Constant) else 0.0
    node = node.args[0] if offset else node
    return (node.args[1], node.args[0], offset, is_clamped) if node.op == "sub" else None


class _BoxPatternMatcher:
    def __init__(self, selector: SelectionContext, tile: TileAssign) -> None:
        self.selector, self.builder, self.tile = selector, selector.builder, tile
        self.used_instructions: set[str] = set()

    def _get_axes(self, node: Node) -> list[Var]:
        return [var for var in self.tile.axes if var in node.free_variables]

    def replace_node(self, node: Node, is_unconditional: bool) -> Node:
        replacement = None
        if is_unconditional and node.dtype is FLOAT32 and node.op in ("mul", "add"):
            replacement = self._match_product(node) if node.op == "mul" else self._match_pair_sum(node)
        return node if replacement is None else replacement.cast(FLOAT32)

    def _match_product(self, node: Node) -> Node | None:
        x_side, y_side = map(_match_side_length, node.args)
        if x_side is None or y_side is None or x_side[2:] != y_side[2:]:
            return None
        corners, (offset, is_clamped), axes = (
            [x_side[0], y_side[0], x_side[1], y_side[1]],
            x_side[2:],
            self._get_axes(node),
        )
        if len(axes) == 1 and not (is_clamped and offset):
            upper_corners = [
                upper_bound.max(lower_bound) if is_clamped else upper_bound
                for lower_bound, upper_bound in zip(corners[:2], corners[2:])
            ]
            return self._emit_areas([*corners[:2], *upper_corners], axes[0], offset)
        if len(axes) != 2 or not is_clamped or [corner.op for corner in corners] != ["max", "max", "min", "min"]:
            return None
        boxes = [[arg for corner in corners for arg in corner.args if self._get_axes(arg) == [var]] for var in axes]
        if any(len(box) != len(corners) for box in boxes) or None in map(
            convert_exactly_to_float16, narrow_types([*boxes[0], *boxes[1]])
        ):
            return None
        self._set_offset(offset)
        return self._emit_pairwise_op(
            "viou", [self._emit_proposals(box, var) for box, var in zip(boxes, axes)], axes, PROPOSAL_ELEMENTS
        )

    def _match_pair_sum(self, node: Node) -> Node | None:
        axes, terms = self._get_axes(node), [convert_exactly_to_float16(term) for term in narrow_types(node.args)]
        terms_by_axis = [[term for term in terms if term is not None and self._get_axes(term) == [var]] for var in axes]
        if len(axes) != 2 or not all(terms_by_axis):
            return None
        return self._emit_pairwise_op(
            "vaadd",
            [self._emit_dense_buffer(axis_terms[0], var) for axis_terms, var in zip(terms_by_axis, axes)],
            axes,
            1,
        )

    def _emit_dense_buffer(self, value: Node, var: Var) -> FlatBuffer:
        """Return a new buffer that holds `value` along `var`, zero-padded to whole groups."""
        padded_axis = create_axis(var.name, round_up(var.hi + 1, GROUP_SIZE))
        guards = [cond for cond in split_conjuncts(self.tile.cond) if set(self._get_axes(cond)) <= {var}]
        guard, value = substitute_variables(
            [create_conjunction(guards), narrow_types([value])[0].cast(FLOAT16)], {var: padded_axis}
        )
        buffer = self.builder.allocate_scratch_buffer("corner", FLOAT16, padded_axis.hi + 1)
        self.selector.emit_assign(
            [padded_axis], buffer[padded_axis], create_select(guard & (padded_axis <= var.hi), value, 0)
        )
        return buffer

    def _emit_proposals(self, corners: Sequence[Node], var: Var) -> FlatBuffer:
        group_count = divide_ceil(var.hi + 1, GROUP_SIZE)
        proposals = self.builder.allocate_scratch_buffer("boxes", FLOAT16, group_count * GROUP_SIZE * PROPOSAL_ELEMENTS)
        for field, corner in enumerate(corners):
            pointers = (proposals[0], GROUP_ELEMENTS), (self._emit_dense_buffer(corner, var)[0], GROUP_SIZE)
            emit_proposal_call(self.builder, "vconcat", pointers, group_count, field=field)
        return proposals

    def _set_offset(self, offset: float) -> None:
        with self.builder.emit_issue_group(TRUE, "rpn"):
            self.builder.emit_call("set_rpn_offset", create_const(offset, FLOAT16))

    def _emit_areas(self, corners: Sequence[Node], var: Var, offset: float) -> Node | None:
        if None in map(convert_exactly_to_float16, narrow_types(corners)):
            return None
        self._set_offset(offset)
        proposals = self._emit_proposals(corners, var)
        areas = self.builder.allocate_scratch_buffer("areas", FLOAT16, round_up(var.hi + 1, GROUP_SIZE))
        emit_proposal_call(
            self.builder, "vrpac", [(areas[0], GROUP_SIZE), (proposals[0], GROUP_ELEMENTS)], var.hi // GROUP_SIZE + 1
        )
        self.used_instructions.add("vrpac")
        return areas[var]

    def _emit_pairwise_op(
        self, instruction_name: str, source_buffers: Sequence[FlatBuffer], axes: Sequence[Var], elements_per_box: int
    ) -> Node:
        """Emit `instruction_name` for all pairs of boxes, and return the result in row-major order.

        Each call pairs one group of `axes[0]` with all of `axes[1]`, and writes square tiles.
        """
        row_group_count, column_group_count = (var.hi // GROUP_SIZE + 1 for var in axes)
        tiled_buffer, row_major_buffer = (
            self.builder.allocate_scratch_buffer(
                instruction_name, FLOAT16, row_group_count * column_group_count * GROUP_SIZE**2
            )
            for _ in range(2)
        )
        self.used_instructions.add(instruction_name)
        with self.builder.emit_for("group", row_group_count) as group_index:
            pointers = (
                (tiled_buffer[group_index * column_group_count * GROUP_SIZE**2], GROUP_SIZE**2),
                (source_buffers[1][0], GROUP_SIZE * elements_per_box),
                (source_buffers[0][group_index * GROUP_SIZE * elements_per_box], 0),
            )
            emit_proposal_call(self.builder, instruction_name, pointers, column_group_count)
        row_group, i, column_group, j = (
            create_axis("i", extent) for extent in (row_group_count, GROUP_SIZE, column_group_count, GROUP_SIZE)
        )
        self.selector.emit_assign(
            [row_group, i, column_group, j],
            row_major_buffer[((row_group * GROUP_SIZE + i) * column_group_count + column_group) * GROUP_SIZE + j],
            tiled_buffer[((row_group * column_group_count + column_group) * GROUP_SIZE + i) * GROUP_SIZE + j],
        )
        return row_major_buffer[axes[0] * column_group_count * GROUP_SIZE + axes[1]]
