"""Sort with the region proposal instructions. A slice that does not fit in UB is merged through global memory."""

import math

import numpy as np

from texpr.codegen.accelerator.rounding import divide_ceil, round_up
from texpr.codegen.davinci.instruction_selection.context import SelectionContext
from texpr.codegen.davinci.instruction_selection.dma import copy_rows
from texpr.codegen.davinci.instruction_selection.proposals import GROUP_ELEMENTS, GROUP_SIZE, emit_proposal_call
from texpr.codegen.davinci.machine import PROPOSAL_ELEMENTS, PROPOSAL_FIELDS
from texpr.codegen.davinci.machine_ir import AddressList, FlatBuffer, reinterpret_address
from texpr.ir.dtypes import FLOAT16, FLOAT32, INT64, UNSIGNED_DTYPES
from texpr.ir.expr import (
    TRUE,
    ZERO,
    Buffer,
    Load,
    Node,
    Operand,
    Var,
    as_index,
    assume_range,
    create_axis,
    create_const,
    create_select,
)
from texpr.ir.reduction import is_strict_extremum
from texpr.ir.simplify import create_ceil_div, simplify_node, substitute_variables
from texpr.ir.statements import SortStatement

_INDEX_LOW_FIELD, _INDEX_HIGH_FIELD, _SCORE_FIELD, _LABEL_FIELD = map(
    PROPOSAL_FIELDS.index, ("x1", "y1", "score", "label")
)
_MERGE_FAN_IN = 4
_MAX_RUN_LENGTH = 4096
_MAX_MERGE_LENGTH = 2048


def emit_sort(selector: SelectionContext, sort_stmt: SortStatement) -> None:
    _SortEmitter(selector, sort_stmt).emit_instructions()


def _compute_reversed_score(key: Node) -> Node:
    """Return a float16 score that decreases as `key` increases, and is lowest for NaN.

    The instructions rank NaN above infinity, so the negated keys are shifted up by one ULP: a key of +inf maps to the
    lowest finite number, NaN to -inf, and -inf to NaN.
    """
    negated_key = (-key.cast(FLOAT32)).max(-(2**16))
    half_ulp = (negated_key.apply_unary("abs") * 2.0**-11).max(2.0**-25) * (1 + 2.0**-8)
    return create_select(key.eq(key), (negated_key + half_ulp + negated_key * 0).cast(FLOAT16), -math.inf)


class _SortEmitter:
    def __init__(self, selector: SelectionContext, sort_stmt: SortStatement) -> None:
        self.selector, self.builder, self.sort_stmt = selector, selector.builder, sort_stmt
        self.name = sort_stmt.targets[0].buffer.name
        self.slice_length = sort_stmt.slice_axis.hi + 1
        self.output_count = sort_stmt.position.hi + 1
        max_run_length = min(_MAX_RUN_LENGTH, selector.max_tile_elements)
        self.run_length = (
            round_up(self.slice_length, GROUP_SIZE)
            if self.slice_length <= max_run_length
            else min(max_run_length, _MAX_MERGE_LENGTH)
        )

    def _allocate_proposals(self, proposal_count: int) -> FlatBuffer:
        return self.builder.allocate_scratch_buffer(
            f"{self.name}.proposals", FLOAT16, proposal_count * PROPOSAL_ELEMENTS
        )

    def emit_instructions(self) -> None:
        if self.slice_length <= self.run_length:
            self._store_results(self._sort_run(ZERO), ZERO, self.output_count)
            return
        builder, run_count = self.builder, divide_ceil(self.slice_length, self.run_length)
        self.padded_length, self.retained_count = run_count * self.run_length, round_up(self.output_count, 2)
        self.spill_buffer, self.spill_offset = self.selector.storage.create_per_core_buffer(
            f"{self.name}.runs", FLOAT16, 2 * self.padded_length * PROPOSAL_ELEMENTS
        )
        with builder.emit_for("run", run_count) as run_index:
            self._copy_proposals(
                self._get_spill_address(0, run_index * self.run_length),
                self._sort_run(run_index * self.run_length)[0],
                min(self.run_length, self.retained_count),
            )
        pass_count = (run_count - 1).bit_length()
        with builder.emit_for("level", pass_count) as pass_index:
            merge_width = create_const(self.run_length) << pass_index
            with builder.emit_for("pair", create_ceil_div(self.padded_length, 2 * merge_width)) as pair_index:
                self._merge_runs(
                    pass_index % 2, assume_range(pair_index * 2 * merge_width, 0, self.padded_length), merge_width
                )
        chunk_length = min(self.run_length, round_up(self.output_count, GROUP_SIZE))
        with builder.emit_for("part", create_ceil_div(self.output_count, chunk_length)) as chunk_index:
            self._copy_proposals(
                (chunk_buffer := self._allocate_proposals(chunk_length))[0],
                self._get_spill_address(pass_count % 2, chunk_index * chunk_length),
                chunk_length,
            )
            self._store_results(chunk_buffer, chunk_index * chunk_length, chunk_length)

    def _get_spill_address(self, buffer_half: Operand, proposal_index: Operand) -> Load:
        return self.spill_buffer[
            self.spill_offset + (as_index(buffer_half) * self.padded_length + proposal_index) * PROPOSAL_ELEMENTS
        ]

    def _copy_proposals(self, dst: Load, src: Load, proposal_count: Operand) -> None:
        copy_rows(
            self.builder,
            TRUE,
            simplify_node(dst),
            simplify_node(src),
            simplify_node(as_index(proposal_count) * PROPOSAL_ELEMENTS),
            [],
        )

    def _compute_fields(self, start_index: Node, i: Var) -> dict[int, Node]:
        """Return the fields of proposal `start_index + i`. Padding has the lowest score, and is last among ties."""
        sort_stmt, is_in_bounds = self.sort_stmt, start_index + i < self.slice_length
        key = substitute_variables([sort_stmt.key], {sort_stmt.slice_axis: start_index + i})[0].cast(FLOAT16)
        keys = self.builder.allocate_scratch_buffer(f"{self.name}.keys", FLOAT16, self.run_length)[i]
        self.selector.emit_assign(
            [i], keys, create_select(is_in_bounds, key, -math.inf if sort_stmt.descending else math.nan)
        )
        fields: dict[int, Node] = (
            {_SCORE_FIELD: keys}
            if sort_stmt.descending
            else {_SCORE_FIELD: _compute_reversed_score(keys), _LABEL_FIELD: keys}
        )
        if "indices" in sort_stmt.fields:
            index_table = Buffer(
                "positions",
                (create_const(self.run_length),),
                UNSIGNED_DTYPES[16],
                np.arange(self.run_length, dtype=np.uint16),
            )
            fields[_INDEX_LOW_FIELD] = (
                simplify_node(index_table[i] | start_index.cast(index_table.dtype))
                if start_index is not ZERO
                else index_table[i]
            )
            fields.update(
                {_INDEX_HIGH_FIELD: (start_index >> 16).cast(index_table.dtype)} if self.slice_length > 2**16 else {}
            )
        return fields

    def _sort_run(self, start_index: Node) -> FlatBuffer:
        i = create_axis("i", self.run_length)
        sorted_buffer = self._allocate_proposals(self.run_length)
        scratch_buffer = self._allocate_proposals(self.run_length)
        for field, value in self._compute_fields(start_index, i).items():
            if field != _LABEL_FIELD or "values" in self.sort_stmt.fields:
                dense_view = (
                    value
                    if isinstance(value, Load) and value.dtype is FLOAT16
                    else self.builder.allocate_scratch_buffer(self.name, value.dtype, self.run_length)[i]
                )
                if dense_view is not value:
                    self.selector.emit_assign([i], dense_view, value)
                emit_proposal_call(
                    self.builder,
                    "vconcat",
                    [
                        (scratch_buffer[0], GROUP_ELEMENTS),
                        (reinterpret_address(dense_view.buffer[0], FLOAT16), GROUP_SIZE),
                    ],
                    self.run_length // GROUP_SIZE,
                    field=field,
                )
        emit_proposal_call(
            self.builder,
            "vbitsort",
            [(sorted_buffer[0], GROUP_ELEMENTS), (scratch_buffer[0], GROUP_ELEMENTS)],
            self.run_length // GROUP_SIZE,
        )
        merge_width = GROUP_SIZE
        while merge_width < self.run_length:
            self._emit_merge_pass(scratch_buffer, sorted_buffer, merge_width)
            sorted_buffer, scratch_buffer, merge_width = scratch_buffer, sorted_buffer, merge_width * _MERGE_FAN_IN
        return sorted_buffer

    def _emit_merge(self, dst: Load, input_lists: list[tuple[Load, Operand]], repeat_count: int = 1) -> None:
        padded_lists = [*input_lists, *[(input_lists[0][0], 0)] * (_MERGE_FAN_IN - len(input_lists))]
        addresses = AddressList(tuple(simplify_node(start_address) for start_address, _ in padded_lists))
        valid_mask = (1 << max(len(input_lists), 2)) - 1
        self.builder.emit_call(
            "vmrgsort4", dst, addresses, repeat_count, *(as_index(length) for _, length in padded_lists), 0, valid_mask
        )

    def _emit_merge_pass(self, dst: FlatBuffer, src: FlatBuffer, merge_width: int) -> None:
        group_count, tail_length = divmod(self.run_length, _MERGE_FAN_IN * merge_width)
        with self.builder.emit_issue_group(TRUE, "rpn", Compute_type="vmrgsort4"):
            for start_index, stop, repeat_count in (
                (0, _MERGE_FAN_IN * merge_width, group_count),
                (self.run_length - tail_length, self.run_length, tail_length > 0),
            ):
                list_starts = range(start_index, stop, merge_width)
                if repeat_count:
                    input_lists: list[tuple[Load, Operand]] = [
                        (src[list_start * PROPOSAL_ELEMENTS], min(merge_width, stop - list_start))
                        for list_start in list_starts
                    ]
                    self._emit_merge(dst[start_index * PROPOSAL_ELEMENTS], input_lists, int(repeat_count))

    def _merge_runs(self, buffer_half: Node, start: Node, merge_width: Node) -> None:
        """Merge two runs of `merge_width` at `start`. A binary search partitions the runs for each chunk."""
        builder, chunk_length = self.builder, self.run_length
        right_start = (start + merge_width).min(self.padded_length)
        left_length = (right_start - start).min(self.retained_count)
        right_length = (self.padded_length - right_start).min(merge_width).min(self.retained_count)
        merged_length = (left_length + right_length).min(self.retained_count)
        left_consumed_count = builder.allocate_scalar("taken", 0)
        with builder.emit_for("part", create_ceil_div(merged_length, chunk_length)) as chunk_index:
            chunk_start, chunk_stop = (
                chunk_index * chunk_length,
                (chunk_index * chunk_length + chunk_length).min(merged_length),
            )
            lower_bound = builder.allocate_scalar("low", (chunk_stop - right_length).max(left_consumed_count))
            upper_bound = builder.allocate_scalar(
                "high", (left_consumed_count + chunk_stop - chunk_start).min(left_length)
            )
            with builder.emit_while(lower_bound < upper_bound):
                probe_index = builder.allocate_scalar("probe", (lower_bound + upper_bound) // 2)
                proposal_addresses = [
                    self._get_spill_address(buffer_half, proposal_index)
                    for proposal_index in (right_start + chunk_stop - probe_index - 1, start + probe_index)
                ]
                is_right_first = builder.allocate_scalar(
                    "is_right_first",
                    is_strict_extremum(
                        "argmax",
                        *(
                            proposal_address.buffer[proposal_address.args[0] + _SCORE_FIELD]
                            for proposal_address in proposal_addresses
                        ),
                    ),
                )
                builder.emit_tuple_assign(
                    [lower_bound, upper_bound],
                    [
                        create_select(is_right_first, lower_bound, probe_index + 1),
                        create_select(is_right_first, probe_index, upper_bound),
                    ],
                )
            left_count = assume_range(lower_bound - left_consumed_count, 0, chunk_length)
            segments = (
                (start + left_consumed_count, left_count),
                (
                    right_start + chunk_start - left_consumed_count,
                    assume_range(chunk_stop - chunk_start - left_count, 0, chunk_length),
                ),
            )
            input_lists: list[tuple[Load, Operand]] = [
                (self._allocate_proposals(chunk_length)[0], proposal_count) for _, proposal_count in segments
            ]
            for (list_address, _), (proposal_index, proposal_count) in zip(input_lists, segments):
                self._copy_proposals(list_address, self._get_spill_address(buffer_half, proposal_index), proposal_count)
            merged_address = self._allocate_proposals(chunk_length)[0]
            with builder.emit_issue_group(TRUE, "rpn", Compute_type="vmrgsort4"):
                self._emit_merge(merged_address, input_lists)
            self._copy_proposals(
                self._get_spill_address(1 - buffer_half, start + chunk_start), merged_address, chunk_stop - chunk_start
            )
            builder.emit_assign(left_consumed_count, lower_bound)

    def _store_results(self, proposals: FlatBuffer, start_index: Node, result_count: int) -> None:
        sort_stmt, i = self.sort_stmt, create_axis("i", result_count)
        for field, target in zip(
            sort_stmt.fields, substitute_variables(sort_stmt.targets, {sort_stmt.position: start_index + i})
        ):
            if field == "values":
                chunk_length = round_up(result_count, GROUP_SIZE)
                dense_view = self.builder.allocate_scratch_buffer(f"{self.name}.values", FLOAT16, chunk_length)
                emit_proposal_call(
                    self.builder,
                    "vextract",
                    [(dense_view[0], GROUP_SIZE), (proposals[0], GROUP_ELEMENTS)],
                    chunk_length // GROUP_SIZE,
                    field=_SCORE_FIELD if sort_stmt.descending else _LABEL_FIELD,
                )
                value = dense_view[i].cast(target.dtype)
            else:
                index_dtype = UNSIGNED_DTYPES[32 if self.slice_length > 2**16 else 16]
                value = proposals.get_alias(index_dtype)[i * (PROPOSAL_ELEMENTS * 2 // index_dtype.size_bytes)].cast(
                    INT64
                )
            self.selector.emit_assign([i], target, value, start_index + i < self.output_count)
