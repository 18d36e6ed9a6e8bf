"""Instructions on region proposals (a bounding box and its score): sorting, intersection and suppression."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from texpr.codegen.accelerator.isa import (
    AddressArrayOperand,
    Cost,
    Effect,
    Field,
    Fields,
    Instruction,
    Operand,
    PointerOperand,
    WordOperand,
)
from texpr.codegen.accelerator.memory import READ, WRITE, Fault, MemoryRegion
from texpr.codegen.accelerator.patterns import AccessPattern, Array, create_dense_pattern, create_strided_pattern
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions.aliasing import check_aliasing, check_regions_disjoint
from texpr.codegen.davinci.instructions.call import IntrinsicCall, create_pointer, decode_float16
from texpr.codegen.davinci.instructions.control import CONTROL_COST
from texpr.codegen.davinci.instructions.float16 import widen_values
from texpr.codegen.davinci.instructions.lanes import (
    DEFAULT_COST,
    DST,
    REPEAT,
    SOURCES,
    SRC,
    create_per_repeat_cost,
    create_uniform_signatures,
)
from texpr.codegen.davinci.machine import BLOCK_BYTES, PIPE_V, PROPOSAL_BYTES, PROPOSAL_ELEMENTS, PROPOSAL_FIELDS
from texpr.codegen.davinci.machine import PROPOSALS_PER_REPEAT as GROUP_SIZE

_SCORE_INDEX, _COORDINATE_COUNT, _MAX_MERGE_LISTS = PROPOSAL_FIELDS.index("score"), 4, 4
_REPEAT_BIT_FIELD = (REPEAT, 56, 8)
_CONFIG = WordOperand("cfg", (_REPEAT_BIT_FIELD,))
_FIELD_CONFIG = WordOperand("cfg", (_REPEAT_BIT_FIELD, (Field("field", len(PROPOSAL_FIELDS) - 1), 16, 8)))
_STRIDES_CONFIG = WordOperand(
    "cfg", (_REPEAT_BIT_FIELD, (Field("mStride", 65535), 16, 16), (Field("supStride", 65535), 32, 16))
)
_BIT_VALUES = 1 << np.arange(GROUP_SIZE)


def _create_field_pattern(group_count: int, group_size: int, field_count: int) -> AccessPattern:
    """Return the pattern of `field_count` adjacent fields per proposal, in `group_count` groups of `group_size`."""
    return create_strided_pattern(
        (group_count, group_size, field_count), (group_size * PROPOSAL_BYTES, PROPOSAL_BYTES, 2), 2
    )


def _prepare_concat(call: IntrinsicCall) -> Effect:
    src = call.declare_read("src", create_dense_pattern((call["repeat"], GROUP_SIZE, 1), 2))
    address = call["dst"] + 2 * call["field"]
    dst = call.declare_access("ub", address, _create_field_pattern(call["repeat"], GROUP_SIZE, 1), np.float16, WRITE)
    return _prepare_move(dst, src)


def _prepare_extract(call: IntrinsicCall) -> Effect:
    src = call.declare_access(
        "ub", call["src"] + 2 * call["field"], _create_field_pattern(call["repeat"], GROUP_SIZE, 1), np.float16, READ
    )
    return _prepare_move(call.declare_write("dst", create_dense_pattern((call["repeat"], GROUP_SIZE, 1), 2)), src)


def _prepare_channel_merge(call: IntrinsicCall) -> Effect:
    shape = (call["repeat"], machine.REPEAT_BLOCKS, 4)
    src = call.declare_read("src", create_strided_pattern(shape, (machine.REPEAT_BYTES, BLOCK_BYTES, 2), 2))
    return _prepare_move(call.declare_write("dst", create_dense_pattern(shape, 2)), src)


def _prepare_move(dst: MemoryRegion, src: MemoryRegion) -> Effect:
    check_aliasing(dst, src, "src")
    return partial(dst.store_values, src.values)


def _declare_sort_input(call: IntrinsicCall, address: int, pattern: AccessPattern) -> MemoryRegion:
    """Return the region of the proposals at `address`.

    Only the scores are declared as read, so the other fields may be uninitialized.
    """
    score_pattern = create_strided_pattern(pattern.shape[:2], pattern.strides[:2], 2)
    memory = call.declare_access("ub", address + 2 * _SCORE_INDEX, score_pattern, np.float16, READ).memory
    return MemoryRegion(memory, address, pattern, np.dtype(np.float16))


def _compute_sort_keys(proposals: Array) -> Array:
    """Return ascending keys that sort `proposals` by descending score. NaN sorts first, and -0.0 equals 0.0."""
    bits = proposals[..., _SCORE_INDEX].view(np.int16)
    magnitude = bits & 0x7FFF
    return np.where(magnitude > 0x7C00, np.int16(-0x7FFF), np.where(bits < 0, magnitude, -magnitude))


def _permute_proposals(proposals: Array, permutation: Array) -> Array:
    row_offsets = np.arange(0, permutation.size, permutation.shape[1])[:, None]
    return proposals.reshape(-1, PROPOSAL_ELEMENTS).take(permutation + row_offsets, axis=0)


def _prepare_sort(call: IntrinsicCall) -> Effect:
    pattern = _create_field_pattern(call["repeat"], GROUP_SIZE, PROPOSAL_ELEMENTS)
    src, dst = _declare_sort_input(call, call["src"], pattern), call.declare_write("dst", pattern)
    check_aliasing(dst, src, "src")
    return lambda: dst.store_values(
        _permute_proposals(src.values, np.argsort(_compute_sort_keys(src.values), kind="stable"))
    )


def _get_list_lengths(fields: Fields) -> list[int]:
    return [fields[f"len{list_index}"] for list_index in range(fields["valid"].bit_length())]


def _check_merge_operands(call: IntrinsicCall, list_lengths: list[int]) -> None:
    if call["valid"] not in (3, 7, 15):
        raise Fault(f"valid is {call['valid']}, but must be 3, 7 or 15")
    adjacent_addresses = tuple(
        call.get_addresses("addrs")[0] + list_index * list_lengths[0] * PROPOSAL_BYTES
        for list_index in range(_MAX_MERGE_LISTS)
    )
    if call["repeat"] > 1 and (
        list_lengths != list_lengths[:1] * _MAX_MERGE_LISTS
        or call.get_addresses("addrs") != adjacent_addresses
        or call["stopOnExhaust"]
    ):
        raise Fault(
            f"repeat = {call['repeat']} requires four equal, adjacent lists, valid = 15 and stopOnExhaust = 0, got"
            f" lengths {list_lengths}, addrs = {call.get_addresses('addrs')}, valid = {call['valid']}"
            f" and stopOnExhaust = {call['stopOnExhaust']}"
        )


def _prepare_merge(call: IntrinsicCall) -> Effect | None:
    list_lengths, repeat_count, stop_on_exhaust = _get_list_lengths(call.fields), call["repeat"], call["stopOnExhaust"]
    _check_merge_operands(call, list_lengths)
    if not (total_length := sum(list_lengths)):
        return None
    strides = (total_length * PROPOSAL_BYTES, PROPOSAL_BYTES, 2)
    input_regions = [
        _declare_sort_input(
            call, address, create_strided_pattern((repeat_count, length, PROPOSAL_ELEMENTS), strides, 2)
        )
        for address, length in zip(call.get_addresses("addrs"), list_lengths)
        if length
    ]
    dst = call.declare_write("dst", _create_field_pattern(repeat_count, total_length, PROPOSAL_ELEMENTS))
    check_regions_disjoint(dst, *input_regions)
    last_indices = np.cumsum([length for length in list_lengths if length]) - 1

    def merge_lists() -> None:
        proposals = np.concatenate([region.values for region in input_regions], axis=1)
        sort_keys = _compute_sort_keys(proposals)
        is_out_of_order = sort_keys[:, 1:] < sort_keys[:, :-1]
        is_out_of_order[:, last_indices[:-1]] = False
        if is_out_of_order.any():
            repeat_index, proposal_index = np.argwhere(is_out_of_order)[0]
            raise Fault(
                f"a list in addrs is not in descending order of score: in repeat {repeat_index},"
                f" input proposal {proposal_index + 1} sorts before input proposal {proposal_index}"
            )
        permutation = np.argsort(sort_keys, kind="stable")
        output_count = np.isin(permutation[0], last_indices).argmax() + 1 if stop_on_exhaust else total_length
        dst.values[:, :output_count] = _permute_proposals(proposals, permutation)[:, :output_count]

    return merge_lists


def _compute_extents(lower_bounds: Array, upper_bounds: Array, offset: np.float16) -> Array:
    return np.asarray(upper_bounds - lower_bounds + offset)


def _prepare_areas(call: IntrinsicCall) -> Effect:
    src, offset = (
        call.declare_read("src", _create_field_pattern(call["repeat"], GROUP_SIZE, _COORDINATE_COUNT)),
        decode_float16(call.registers.rpn_offset),
    )
    dst = call.declare_write("dst", create_dense_pattern((call["repeat"], GROUP_SIZE), 2))
    check_aliasing(dst, src, "src")
    x1, y1, x2, y2 = np.moveaxis(src.values, 2, 0)
    return lambda: dst.store_values(_compute_extents(x1, x2, offset) * _compute_extents(y1, y2, offset))


def _declare_pairwise_operands(
    call: IntrinsicCall, create_pattern: Callable[[int], AccessPattern]
) -> tuple[MemoryRegion, Array, Array]:
    """Declare the operands of `call`.

    Return dst, indexed by (repeat, src1 item, src0 item), and views of src0 and src1 that broadcast to it.
    """
    per_repeat_source, shared_source = (
        call.declare_read("src0", create_pattern(call["repeat"])),
        call.declare_read("src1", create_pattern(1)),
    )
    dst = call.declare_write("dst", create_dense_pattern((call["repeat"], GROUP_SIZE, GROUP_SIZE), 2))
    check_regions_disjoint(dst, per_repeat_source, shared_source)
    return dst, per_repeat_source.values[:, None], shared_source.values[:, :, None]


def _prepare_intersections(call: IntrinsicCall) -> Effect:
    dst, a, b = _declare_pairwise_operands(
        call, lambda group_count: _create_field_pattern(group_count, GROUP_SIZE, _COORDINATE_COUNT)
    )
    offset = decode_float16(call.registers.rpn_offset)

    def compute_side_length(axis: int) -> Array:
        lower_bounds, upper_bounds = (
            np.maximum(a[..., axis], b[..., axis]),
            np.minimum(a[..., axis + 2], b[..., axis + 2]),
        )
        return np.maximum(_compute_extents(lower_bounds, upper_bounds, offset), 0)

    return lambda: dst.store_values(compute_side_length(0) * compute_side_length(1))


def _prepare_pairwise_sums(call: IntrinsicCall) -> Effect:
    dst, a, b = _declare_pairwise_operands(call, lambda group_count: create_dense_pattern((group_count, GROUP_SIZE), 2))
    return lambda: dst.store_values(widen_values(a) + widen_values(b))


def _prepare_suppression_mask_write(call: IntrinsicCall) -> Effect:
    return partial(setattr, call.registers, "suppression_mask", call["value"])


def _prepare_suppression(call: IntrinsicCall) -> Effect:
    overlap_masks, suppression_flags = (
        call.declare_read(
            name,
            create_strided_pattern((call["repeat"], GROUP_SIZE), (call[stride_field] * BLOCK_BYTES, 2), 2),
            np.uint16,
        ).values
        for name, stride_field in (("M", "mStride"), ("sup", "supStride"))
    )
    registers = call.registers

    def suppress_boxes() -> None:
        unsuppressed_mask = (suppression_flags == 0) @ _BIT_VALUES
        registers.suppression_mask |= int((overlap_masks & unsuppressed_mask[:, None]).any(axis=0) @ _BIT_VALUES)

    return suppress_boxes


def _prepare_diagonal_suppression(call: IntrinsicCall) -> Effect:
    word_pattern, registers = create_dense_pattern((GROUP_SIZE,), 2), call.registers
    overlap_masks, dst = (
        call.declare_read("M", word_pattern, np.uint16),
        call.declare_write("dst", word_pattern, np.uint16),
    )

    def suppress_boxes() -> None:
        unsuppressed_mask = 0
        for box_index, overlap_mask in enumerate(overlap_masks.values.tolist()):
            if not (registers.suppression_mask >> box_index & 1 or overlap_mask & unsuppressed_mask):
                unsuppressed_mask |= 1 << box_index
        dst.store_values(unsuppressed_mask & _BIT_VALUES == 0)

    return suppress_boxes


def _create_repeated_instruction(
    name: str,
    operands: tuple[Operand, ...],
    semantics: Callable[[IntrinsicCall], Effect | None],
    cost: Cost = DEFAULT_COST,
) -> Instruction[IntrinsicCall]:
    pointer_count = sum(isinstance(operand, PointerOperand) for operand in operands)
    signatures = () if name == "rpn_cor" else create_uniform_signatures(("float16",), pointer_count)
    registers = ("rpn_offset",) if name in ("vrpac", "viou") else ()
    return Instruction(
        name, operands, PIPE_V, cost, lambda call: semantics(call) if call["repeat"] else None, signatures, registers
    )


def _estimate_merge_cycles(fields: Fields, itemsize: int) -> float:
    return fields["repeat"] * sum(_get_list_lengths(fields)) / machine.SORTED_PROPOSALS_PER_CYCLE


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    yield _create_repeated_instruction("vconcat", (DST, SRC, _FIELD_CONFIG), _prepare_concat)
    yield _create_repeated_instruction("vextract", (DST, SRC, _FIELD_CONFIG), _prepare_extract)
    yield _create_repeated_instruction("vmergech", (DST, SRC, _CONFIG), _prepare_channel_merge)
    yield _create_repeated_instruction(
        "vbitsort",
        (DST, SRC, _CONFIG),
        _prepare_sort,
        create_per_repeat_cost(GROUP_SIZE / machine.SORTED_PROPOSALS_PER_CYCLE),
    )
    address_operands = (
        PointerOperand("dst", "ub", "w", PROPOSAL_BYTES),
        AddressArrayOperand("addrs", "ub", _MAX_MERGE_LISTS, PROPOSAL_BYTES),
    )
    length_fields = (Field(f"len{list_index}", 4095) for list_index in range(_MAX_MERGE_LISTS))
    operands: tuple[Operand, ...] = (
        *address_operands,
        REPEAT,
        *length_fields,
        Field("stopOnExhaust", 1),
        Field("valid", 15, 3),
    )
    yield _create_repeated_instruction(
        "vmrgsort4", operands, _prepare_merge, Cost(machine.VECTOR_START_CYCLES, _estimate_merge_cycles)
    )
    yield _create_repeated_instruction("vrpac", (DST, SRC, _CONFIG), _prepare_areas)
    yield _create_repeated_instruction("viou", (DST, *SOURCES, _CONFIG), _prepare_intersections)
    yield _create_repeated_instruction("vaadd", (DST, *SOURCES, _CONFIG), _prepare_pairwise_sums)
    overlap_operand = create_pointer("M", "ub", "r")
    single_repeat_cost = Cost(machine.VECTOR_START_CYCLES, lambda *_: machine.VECTOR_CYCLES_PER_REPEAT)
    yield _create_repeated_instruction(
        "rpn_cor", (overlap_operand, create_pointer("sup", "ub", "r"), _STRIDES_CONFIG), _prepare_suppression
    )
    yield Instruction("rpn_cor_diag", (DST, overlap_operand), PIPE_V, single_repeat_cost, _prepare_diagonal_suppression)
    yield Instruction("set_rpn_cor_ir", (Field("value", 65535),), PIPE_V, CONTROL_COST, _prepare_suppression_mask_write)
