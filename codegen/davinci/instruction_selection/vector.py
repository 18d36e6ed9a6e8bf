"""Map an element-wise operation over a domain to repeats, block strides and masks, in the cheapest pattern."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from texpr.codegen.accelerator.isa import Instruction
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.davinci.instruction_selection.dims import (
    StridedLoop,
    advance_addresses,
    compute_row_dims,
    enter_loops,
    split_into_segments,
)
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.instructions.call import IntrinsicCall
from texpr.codegen.davinci.instructions.convert import SHORT_NAMES_BY_DTYPE
from texpr.codegen.davinci.machine import BLOCK_BYTES, CONTROL_CYCLES, PIPE_V, REPEAT_BLOCKS, REPEAT_BYTES
from texpr.codegen.davinci.machine_ir import (
    AddressList,
    MachineIRBuilder,
    create_block_mask_word,
    estimate_value,
    get_block_lane_count,
    get_flat_buffer,
    get_stride,
    is_multiple,
    offset_address,
)
from texpr.ir.dtypes import DType
from texpr.ir.expr import FALSE, ONE, ZERO, Load, Node, Var, create_axis, create_const
from texpr.ir.simplify import simplify_node, substitute_variables

_RATE_LABELS = {"1d_pattern": "rate1d", "2d_pattern": "rate2d", "partial_3d_pattern": "rate2db", "3d_pattern": "rate3d"}
_SKIPPED_SEGMENT_WEIGHT = 0.01
"""The cost weight of a segment that a typical iteration skips."""


@dataclass(frozen=True)
class _MaskedSegment:
    """A region of the domain whose instructions share one mask."""

    offsets: tuple[tuple[Node, Sequence[int]], ...]  # Each (iteration count, strides) pair offsets the addresses.
    block_strides: tuple[int, ...]
    dims: tuple[StridedLoop, ...]
    lane_range: tuple[Node, Node]
    cond: Node
    block_lane_range: tuple[Node, Node] | None = None  # If a repeat spans rows, these block lanes are active.


@dataclass(frozen=True)
class _RepeatChoice:
    segment: _MaskedSegment
    repeat_dim: StridedLoop | None
    uses_va_registers: bool  # The call uses VA mode, whose strides have no 8-bit limit.
    cycles: float


CallEmitter = Callable[[Sequence[Load], Node, Sequence[int], Sequence[int]], None]
"""A callback that emits the calls, given the addresses, repeat count, block strides and repeat strides."""


def emit_elementwise_op(
    builder: MachineIRBuilder,
    name: str,
    domain: IterationDomain,
    lane: Var,
    views: Sequence[Load],
    *scalars: Node,
    lane_mask: Node | None = None,
) -> None:
    """Emit the element-wise instruction `name` over `domain`.

    `views` holds the destination and then the sources. Each is aligned, and is either contiguous along `lane` or one
    broadcast block. `lane_mask` is a mask word, with the same pattern in each block, that disables some lanes.
    """

    def emit_calls(
        addresses: Sequence[Load], repeat_count: Node, block_strides: Sequence[int], repeat_strides: Sequence[int]
    ) -> None:
        placeholder_strides = [0] * (len(addresses) == 1)
        builder.emit_call(
            name,
            *addresses,
            *scalars,
            repeat_count,
            *block_strides,
            *placeholder_strides,
            *repeat_strides,
            *placeholder_strides,
        )

    is_broadcast = len(views) == 1 or any(not get_stride(view, lane) for view in views)
    group_kind = "binary_vector" if len(views) == 3 else "single_vector"
    annotations = {"Compute_type": "broadcast" if is_broadcast else "elewise"}
    _RepeatMapper(builder, INSTRUCTIONS[name], domain, lane, views, lane_mask).emit_instructions(
        emit_calls, group_kind, annotations
    )


def emit_compare_and_select(
    builder: MachineIRBuilder, comparison: str, domain: IterationDomain, lane: Var, views: Sequence[Load]
) -> None:
    """Emit a comparison and a `vsel` for each repeat, because CMPMASK holds the result of only one repeat.

    `views` holds the destination, the two compared values, and the two values to select from.
    """

    def emit_calls(
        addresses: Sequence[Load], repeat_count: Node, block_strides: Sequence[int], _: Sequence[int]
    ) -> None:
        builder.emit_call(f"vcmp_{comparison}", *addresses[1:3], repeat_count, 1, *block_strides[1:3], 0, 0, 0)
        if get_flat_buffer(views[0]).root in (get_flat_buffer(view).root for view in views[1:3]):
            builder.emit_call("pipe_barrier", PIPE_V)
        builder.emit_call(
            "vsel", addresses[0], *addresses[3:], repeat_count, block_strides[0], *block_strides[3:], 0, 0, 0
        )

    _RepeatMapper(builder, INSTRUCTIONS["vsel"], domain, lane, views).emit_instructions(
        emit_calls, "multi_vector", {"Compute_type": "elewise"}
    )


class _RepeatMapper:
    def __init__(
        self,
        builder: MachineIRBuilder,
        instruction: Instruction[IntrinsicCall],
        domain: IterationDomain,
        lane: Var,
        views: Sequence[Load],
        lane_mask: Node | None = None,
    ) -> None:
        self.builder, self.instruction, self.domain, self.lane_mask = builder, instruction, domain, lane_mask
        self.element_sizes = [view.dtype.size_bytes for view in views]
        self.dtype = max((view.dtype for view in views), key=lambda dtype: dtype.size_bytes)
        self.lane_strides = tuple(get_stride(view, lane) for view in views)
        start, stop = domain[lane]
        alignment = BLOCK_BYTES // min(self.element_sizes)
        aligned_start = start if is_multiple(start, alignment) else simplify_node(start // alignment * alignment)
        self.start, self.stop = simplify_node(start - aligned_start), simplify_node(stop - aligned_start)
        self.addresses = substitute_variables(
            [domain.substitute_starts(view, excluded_variable=lane) for view in views], {lane: aligned_start}
        )
        self.dims = compute_row_dims(domain, lane, views)
        self.unmerged_stop_and_dims = self.stop, self.dims
        is_block_aligned = self.start is ZERO and self.stop.is_const and is_multiple(self.stop, alignment)
        if (
            is_block_aligned
            and self.dims
            and self.dims[0].strides == tuple(stride * self.stop.integer_value for stride in self.lane_strides)
        ):
            self.stop, self.dims = simplify_node(self.stop * self.dims[0].trip_count), self.dims[1:]

    def _compute_start_addresses(self, segment: _MaskedSegment) -> Sequence[Load]:
        addresses: Sequence[Load] = self.addresses
        for iteration_count, strides in segment.offsets:
            addresses = advance_addresses(addresses, iteration_count, strides)
        return addresses

    def _convert_strides_to_blocks(self, strides: Sequence[int]) -> list[int]:
        return [stride * element_size // BLOCK_BYTES for stride, element_size in zip(strides, self.element_sizes)]

    def _split_within_rows(self) -> Iterator[_MaskedSegment]:
        """Yield segments in which a repeat covers 256 consecutive bytes of one row."""
        lanes_per_repeat = REPEAT_BYTES // self.dtype.size_bytes
        strides = tuple(stride * lanes_per_repeat for stride in self.lane_strides)
        for lane_segment in split_into_segments(self.start, self.stop, lanes_per_repeat):
            dims = (StridedLoop(lane_segment.group_count, strides, is_within_row=True), *self.dims)
            yield _MaskedSegment(
                ((lane_segment.first_group, strides),),
                self.lane_strides,
                dims,
                (lane_segment.start, lane_segment.stop),
                lane_segment.cond,
            )

    def _split_across_rows(
        self, row_dim: StridedLoop, stop: Node, other_dims: Sequence[StridedLoop]
    ) -> Iterator[_MaskedSegment]:
        """Yield segments in which a repeat covers one block from each of eight rows."""
        lanes_per_block = get_block_lane_count(self.dtype)
        strides = tuple(stride * lanes_per_block for stride in self.lane_strides)
        group_strides = tuple(stride * REPEAT_BLOCKS for stride in row_dim.strides)
        row_segments = split_into_segments(ZERO, row_dim.trip_count, REPEAT_BLOCKS)
        for lane_segment in split_into_segments(self.start, stop, lanes_per_block):
            for row_segment in row_segments:
                yield _MaskedSegment(
                    ((lane_segment.first_group, strides), (row_segment.first_group, group_strides)),
                    tuple(self._convert_strides_to_blocks(row_dim.strides)),
                    (
                        StridedLoop(lane_segment.group_count, strides),
                        StridedLoop(row_segment.group_count, group_strides, is_within_row=True),
                        *other_dims,
                    ),
                    (ZERO, simplify_node(row_segment.stop * lanes_per_block)),
                    simplify_node(lane_segment.cond & row_segment.cond),
                    (lane_segment.start, lane_segment.stop),
                )

    def _iterate_layouts(self) -> Iterator[list[_MaskedSegment]]:
        yield list(self._split_within_rows())
        stop, dims = self.unmerged_stop_and_dims
        for row_dim in dims if len(set(self.element_sizes)) == 1 and (self.dims or stop is self.stop) else ():
            if min(row_dim.strides) >= 0 and row_dim.strides[0] > 0:
                yield list(self._split_across_rows(row_dim, stop, [dim for dim in dims if dim is not row_dim]))

    def _iterate_choices(self, segment: _MaskedSegment) -> Iterator[_RepeatChoice]:
        """Yield each valid assignment of one loop of `segment`, or of none, to the repeat field."""
        instruction, scatter_instruction = self.instruction, INSTRUCTIONS.get(f"scatter_{self.instruction.name}")
        trip_counts = {dim: max(estimate_value(dim.trip_count, self.domain.sample_point), 1) for dim in segment.dims}
        weight = 1 if estimate_value(segment.cond, self.domain.sample_point) else _SKIPPED_SEGMENT_WEIGHT
        for dim in (None, *(dim for dim in segment.dims if dim.trip_count.hi > 1 and instruction.name != "vsel")):
            pitches, repeat_count = (
                self._convert_strides_to_blocks(dim.strides) if dim else [1],
                trip_counts[dim] if dim else 1,
            )
            is_encodable = max(segment.block_strides) <= instruction.get_field_limit("dM0") and max(
                pitches
            ) <= instruction.get_field_limit("dM1")
            if min(pitches) < 0 or pitches[0] == 0 or not (is_encodable or scatter_instruction):
                continue
            startup_cycles = instruction.cost.startup_cycles + (
                0 if is_encodable else len(self.element_sizes) * CONTROL_CYCLES
            )
            call_count = divide_ceil(repeat_count, instruction.get_field_limit("repeat"))
            cycles_per_iteration = call_count * startup_cycles + repeat_count * instruction.estimate_cycles_per_repeat(
                self.dtype.name
            )
            yield _RepeatChoice(
                segment,
                dim,
                not is_encodable,
                weight * (CONTROL_CYCLES + cycles_per_iteration * math.prod(trip_counts.values()) / repeat_count),
            )

    def _iterate_plans(self) -> Iterator[list[_RepeatChoice]]:
        for layout in self._iterate_layouts():
            best_choices = [
                min(self._iterate_choices(segment), key=lambda choice: choice.cycles, default=None)
                for segment in layout
            ]
            if None not in best_choices:
                yield [choice for choice in best_choices if choice]

    def emit_instructions(self, emit_calls: CallEmitter, group_kind: str, annotations: dict[str, str]) -> None:
        if self.domain.nonempty_cond is FALSE:
            return
        plans = sorted(self._iterate_plans(), key=lambda plan: sum(choice.cycles for choice in plan))
        repeat_count = self.domain.point_count * self.dtype.size_bytes / REPEAT_BYTES
        rates = {
            _RATE_LABELS[_classify_pattern(plan)]: repeat_count / sum(repeat_choice.cycles for repeat_choice in plan)
            for plan in reversed(plans)
            if plan
        }
        plan = plans[0]
        annotations = {
            **annotations,
            "Pattern": _classify_pattern(plan),
            "Mask_rate": ", ".join(f"{label} {rate:.3f}" for label, rate in sorted(rates.items())),
            "Alignment": str(get_block_lane_count(self.dtype)),
            "Contain_tail": str(any(_has_inactive_lanes(choice.segment, self.dtype) for choice in plan)).lower(),
        }
        with self.builder.emit_issue_group(
            self.domain.nonempty_cond,
            "scatter" if any(repeat_choice.uses_va_registers for repeat_choice in plan) else group_kind,
            **annotations,
        ):
            for choice in plan:
                with self.builder.emit_if(choice.segment.cond):
                    self._emit_segment(choice, emit_calls)

    def _emit_segment(self, choice: _RepeatChoice, emit_calls: CallEmitter) -> None:
        segment, dim = choice.segment, choice.repeat_dim or StridedLoop(ONE, (0,) * len(self.element_sizes))
        mask_words = [create_block_mask_word(*segment.block_lane_range, self.dtype)] if segment.block_lane_range else []
        self.builder.emit_mask(*segment.lane_range, *mask_words, *([] if self.lane_mask is None else [self.lane_mask]))
        with ExitStack() as loop_stack:
            addresses = enter_loops(
                self.builder,
                loop_stack,
                [other_dim for other_dim in segment.dims if other_dim is not dim],
                self._compute_start_addresses(segment),
            )
            chunk_start, repeat_count = loop_stack.enter_context(
                self.builder.emit_chunk_loop(dim.trip_count, self.instruction.get_field_limit("repeat"))
            )
            addresses = advance_addresses(addresses, chunk_start, dim.strides)
            emit_function = self._emit_va_mode_call if choice.uses_va_registers else emit_calls
            emit_function(addresses, repeat_count, segment.block_strides, self._convert_strides_to_blocks(dim.strides))

    def _emit_va_mode_call(
        self, addresses: Sequence[Load], repeat_count: Node, block_strides: Sequence[int], repeat_strides: Sequence[int]
    ) -> None:
        block, registers = create_axis("block", REPEAT_BLOCKS), [f"VA{index}" for index in range(len(addresses))]
        for register, address, stride in zip(registers, addresses, block_strides):
            element = offset_address(address, block * stride * get_block_lane_count(self.dtype))
            self.builder.emit_call("set_va_reg_sb", register, AddressList((element,), register == "VA0", block))
        self.builder.emit_call(
            f"scatter_{self.instruction.name}",
            SHORT_NAMES_BY_DTYPE[self.dtype.name],
            *registers,
            repeat_count,
            *repeat_strides,
        )


def _classify_pattern(plan: Sequence[_RepeatChoice]) -> str:
    dominant_choice = max(plan, key=lambda choice: choice.cycles, default=None)
    is_one_axis = (
        dominant_choice is None or dominant_choice.repeat_dim is None or dominant_choice.repeat_dim.is_within_row
    )
    if dominant_choice is None or dominant_choice.segment.block_lane_range is None:
        return "1d_pattern" if is_one_axis else "2d_pattern"
    return "partial_3d_pattern" if is_one_axis else "3d_pattern"


def _has_inactive_lanes(segment: _MaskedSegment, dtype: DType) -> bool:
    has_gaps = segment.block_lane_range not in (None, (ZERO, create_const(get_block_lane_count(dtype))))
    return has_gaps or segment.lane_range != (ZERO, create_const(REPEAT_BYTES // dtype.size_bytes))
