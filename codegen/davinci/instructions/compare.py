"""Comparisons, the CMPMASK register, and selection."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from texpr.codegen.accelerator.isa import Cost, Effect, Instruction, PointerOperand
from texpr.codegen.accelerator.patterns import create_dense_pattern
from texpr.codegen.davinci.instructions.aliasing import check_aliasing
from texpr.codegen.davinci.instructions.call import IntrinsicCall
from texpr.codegen.davinci.instructions.lanes import (
    BINARY_FIELDS,
    DEFAULT_COST,
    DST,
    FLOAT_TYPES,
    SOURCES,
    LaneMask,
    create_masked_instruction,
    create_uniform_signatures,
    declare_source,
    declare_vector_operands,
    get_lane_mask,
)
from texpr.codegen.davinci.machine import CONTROL_CYCLES, FULL_MASK, MASK_LANES, PIPE_V

_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_MASK_PATTERN = create_dense_pattern((MASK_LANES // 8,), 1)
_MASK_ALIGNMENT = 8
"""The mask size in bytes of one float32 repeat, so that each repeat of a packed mask is addressable."""


def _prepare_comparison(function: np.ufunc, call: IntrinsicCall, lane_mask: LaneMask) -> Effect:
    a, b = declare_source(call, "src0", lane_mask), declare_source(call, "src1", lane_mask)
    registers, enabled_mask = call.registers, True if lane_mask.enabled_mask is None else lane_mask.enabled_mask
    return lambda: np.copyto(
        lane_mask.get_lane_view(registers.cmpmask), function(a.values[-1], b.values[-1]), where=enabled_mask
    )


def _prepare_comparison_to_memory(function: np.ufunc, call: IntrinsicCall) -> Effect | None:
    repeat_count, element_size = call["repeat"], call.types["src0"].itemsize
    if not repeat_count:
        return None
    lane_mask = get_lane_mask(FULL_MASK, element_size, element_size)
    a, b = declare_source(call, "src0", lane_mask), declare_source(call, "src1", lane_mask)
    dst = call.declare_write("dst", create_dense_pattern((repeat_count, lane_mask.lane_count // 8), 1), np.uint8)
    check_aliasing(dst, a, "src0")
    check_aliasing(dst, b, "src1")
    return lambda: dst.store_values(
        np.packbits(function(a.values, b.values).reshape(repeat_count, -1), 1, bitorder="little")
    )


def _prepare_selection(call: IntrinsicCall, lane_mask: LaneMask) -> Effect:
    (dst, (a, b)), registers = declare_vector_operands(call, lane_mask, "src0", "src1"), call.registers
    return lambda: dst.store_values(np.where(lane_mask.get_lane_view(registers.cmpmask), a, b))


def _prepare_mask_load(call: IntrinsicCall) -> Effect:
    mask_region, registers = call.declare_read("src", _MASK_PATTERN, np.uint8), call.registers
    return lambda: np.copyto(registers.cmpmask, np.unpackbits(mask_region.values, bitorder="little").view(bool))


def _prepare_mask_store(call: IntrinsicCall) -> Effect:
    mask_region, registers = call.declare_write("dst", _MASK_PATTERN, np.uint8), call.registers
    return lambda: mask_region.store_values(np.packbits(registers.cmpmask, bitorder="little"))


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    mask_signatures = tuple((None, name, name) for name in FLOAT_TYPES)
    for suffix, function in _COMPARISONS.items():
        yield create_masked_instruction(
            f"vcmp_{suffix}",
            (*SOURCES, *BINARY_FIELDS),
            create_uniform_signatures(FLOAT_TYPES, 2),
            partial(_prepare_comparison, function),
        )
        semantics = partial(_prepare_comparison_to_memory, function)
        yield Instruction(
            f"vcmpv_{suffix}", (DST, *SOURCES, *BINARY_FIELDS), PIPE_V, DEFAULT_COST, semantics, mask_signatures
        )
    yield create_masked_instruction(
        "vsel", (DST, *SOURCES, *BINARY_FIELDS), create_uniform_signatures(FLOAT_TYPES, 3), _prepare_selection
    )
    cost = Cost(CONTROL_CYCLES)
    yield Instruction(
        "set_cmpmask", (PointerOperand("src", "ub", "r", _MASK_ALIGNMENT),), PIPE_V, cost, _prepare_mask_load
    )
    yield Instruction(
        "get_cmpmask", (PointerOperand("dst", "ub", "w", _MASK_ALIGNMENT),), PIPE_V, cost, _prepare_mask_store
    )
