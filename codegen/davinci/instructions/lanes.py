"""Masked vector addressing: an operand consists of repeats, blocks and lanes."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np

from texpr.codegen.accelerator.isa import Cost, Effect, Field, Instruction, Operand
from texpr.codegen.accelerator.memory import MemoryRegion
from texpr.codegen.accelerator.patterns import MAX_CACHED_PATTERNS, AccessPattern, Array
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions.aliasing import check_aliasing
from texpr.codegen.davinci.instructions.call import IntrinsicCall, create_pointer
from texpr.codegen.davinci.machine import BLOCK_BYTES, MASK_LANES

FLOAT_TYPES = ("float16", "float32")
DST, SRC = create_pointer("dst", "ub", "w"), create_pointer("src", "ub", "r")
READ_WRITE_DST = create_pointer("dst", "ub", "rw")
SOURCES = (create_pointer("src0", "ub", "r"), create_pointer("src1", "ub", "r"))
REPEAT = Field("repeat", 255)
UNARY_FIELDS = (REPEAT, Field("dM0", 65535), Field("sM0", 65535), Field("dM1", 255), Field("sM1", 255))
BINARY_FIELDS = (REPEAT, *(Field(name, 255) for name in ("dM0", "s0M0", "s1M0", "dM1", "s0M1", "s1M1")))
_STRIDE_FIELDS_BY_OPERAND = {
    "dst": ("dM0", "dM1"),
    "src": ("sM0", "sM1"),
    "src0": ("s0M0", "s0M1"),
    "src1": ("s1M0", "s1M1"),
}


def create_per_repeat_cost(cycles: float) -> Cost:
    return Cost(machine.VECTOR_START_CYCLES, lambda fields, itemsize: fields["repeat"] * cycles)


DEFAULT_COST = create_per_repeat_cost(machine.VECTOR_CYCLES_PER_REPEAT)
TRANSCENDENTAL_COST = Cost(
    machine.VECTOR_START_CYCLES,
    lambda fields, itemsize: (
        fields["repeat"] * machine.get_repeat_lane_count(itemsize) / machine.TRANSCENDENTAL_ELEMENTS_PER_CYCLE
    ),
)


def unpack_mask(mask: int) -> Array:
    bits = np.frombuffer(mask.to_bytes(MASK_LANES // 8, "little"), np.uint8)
    return np.unpackbits(bits, bitorder="little").view(bool)


class LaneMask:
    """The enabled lanes of a repeat, indexed by (block of the narrower type, block of the wider type within it, lane).

    Access patterns cover only the bounding box of the enabled lanes, so common masks need no element-wise masking.
    """

    def __init__(self, mask: int, min_itemsize: int, max_itemsize: int) -> None:
        self.min_itemsize, self.max_itemsize, self.lane_count = (
            min_itemsize,
            max_itemsize,
            machine.get_repeat_lane_count(max_itemsize),
        )
        self.lane_grid = unpack_mask(mask)[: self.lane_count].reshape(
            -1, max_itemsize // min_itemsize, BLOCK_BYTES // max_itemsize
        )
        self.enabled_lane_count = int(self.lane_grid.sum())
        self.shape = tuple(int(indices.max(initial=0)) + 1 for indices in np.nonzero(self.lane_grid))
        self.bounding_box = tuple(slice(length) for length in self.shape)
        self.enabled_mask = None if self.lane_grid[self.bounding_box].all() else self.lane_grid[self.bounding_box]

    def get_lane_view(self, lane_values: Array) -> Array:
        """Return a view of `lane_values`, which has one entry per lane, with the shape of one repeat of an operand."""
        return lane_values[: self.lane_count].reshape(self.lane_grid.shape)[self.bounding_box]


get_lane_mask = lru_cache(MAX_CACHED_PATTERNS)(LaneMask)


@lru_cache(MAX_CACHED_PATTERNS)
def create_lane_pattern(
    lane_mask: LaneMask, repeat_count: int, block_stride: int, repeat_stride: int, itemsize: int
) -> AccessPattern:
    block_stride_bytes, width_ratio = block_stride * BLOCK_BYTES, lane_mask.max_itemsize // lane_mask.min_itemsize
    outer_stride, inner_stride = (
        (width_ratio * block_stride_bytes, block_stride_bytes)
        if itemsize == lane_mask.max_itemsize
        else (block_stride_bytes, BLOCK_BYTES // width_ratio)
    )
    strides = (repeat_stride * BLOCK_BYTES if repeat_count > 1 else 0, outer_stride, inner_stride, itemsize)
    return AccessPattern((repeat_count, *lane_mask.shape), strides, itemsize, lane_mask.enabled_mask)


def resolve_lane_mask(call: IntrinsicCall, min_itemsize: int, max_itemsize: int) -> LaneMask | None:
    """Record the lane counts of `call` and return its mask, or None if it has no enabled lane or no repeat."""
    lane_mask, repeat_count = get_lane_mask(call.registers.mask, min_itemsize, max_itemsize), call["repeat"]
    call.lane_counts = (lane_mask.enabled_lane_count * repeat_count, lane_mask.lane_count * repeat_count)
    return lane_mask if lane_mask.enabled_lane_count and repeat_count else None


def _create_operand_pattern(call: IntrinsicCall, name: str, lane_mask: LaneMask) -> AccessPattern:
    block_stride_field, repeat_stride_field = _STRIDE_FIELDS_BY_OPERAND[name]
    operands = call.fields
    stride_blocks = operands[block_stride_field] or int(name == "dst")
    return create_lane_pattern(
        lane_mask, operands["repeat"], stride_blocks, operands[repeat_stride_field], call.types[name].itemsize
    )


def declare_source(call: IntrinsicCall, name: str, lane_mask: LaneMask) -> MemoryRegion:
    return call.declare_read(name, _create_operand_pattern(call, name, lane_mask))


def declare_destination(call: IntrinsicCall, lane_mask: LaneMask) -> MemoryRegion:
    return call.declare_write("dst", _create_operand_pattern(call, "dst", lane_mask))


def declare_vector_operands(
    call: IntrinsicCall, lane_mask: LaneMask, *source_names: str
) -> tuple[MemoryRegion, list[Array]]:
    """Declare dst and the sources `source_names`, check their aliasing, and return dst and the source values."""
    source_regions = [declare_source(call, name, lane_mask) for name in source_names]
    dst = declare_destination(call, lane_mask)
    for name, region in zip(source_names, source_regions):
        check_aliasing(dst, region, name)
    return dst, [region.values for region in source_regions]


def create_masked_instruction(
    name: str,
    operands: tuple[Operand, ...],
    signatures: Iterable[tuple[str | None, ...]],
    semantics: Callable[[IntrinsicCall, LaneMask], Effect],
    cost: Cost = DEFAULT_COST,
    registers: tuple[str, ...] = (),
) -> Instruction[IntrinsicCall]:
    """Return a vector pipe instruction that calls `semantics` with the lanes that the mask register enables."""

    def prepare_masked_call(call: IntrinsicCall) -> Effect | None:
        itemsizes = [dtype.itemsize for dtype in call.types.values()]
        lane_mask = resolve_lane_mask(call, min(itemsizes), max(itemsizes))
        return semantics(call, lane_mask) if lane_mask else None

    return Instruction(
        name, operands, machine.PIPE_V, cost, prepare_masked_call, tuple(signatures), ("mask", *registers)
    )


def create_uniform_signatures(types: Iterable[str], pointer_count: int) -> tuple[tuple[str, ...], ...]:
    """Return one signature for each of `types`, in which all `pointer_count` pointers have that type."""
    return tuple((name,) * pointer_count for name in types)
