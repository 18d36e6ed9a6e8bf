"""Zero-initialize, at kernel entry, buffers whose padding is read by instructions but never written."""

from collections import defaultdict

from texpr.codegen.davinci.instruction_selection.dma import copy_rows
from texpr.codegen.davinci.instruction_selection.iteration_domain import IterationDomain
from texpr.codegen.davinci.instruction_selection.vector import emit_elementwise_op
from texpr.codegen.davinci.machine import FRACTAL_ELEMENTS, PIPE_ALL
from texpr.codegen.davinci.machine_ir import FlatBuffer, MachineIRBuilder
from texpr.codegen.davinci.memory import MemoryPlan
from texpr.ir.dtypes import FLOAT32
from texpr.ir.expr import TRUE, create_axis, create_const
from texpr.ir.statements import Block

_ZERO_SOURCE_ELEMENTS = 8 * FRACTAL_ELEMENTS
"""The number of float32 zeros at the start of UB, which are copied to zero the other memories."""


def create_zero_initialization(memory_plan: MemoryPlan) -> Block:
    """Return code that zeroes the buffers that are read in whole blocks or fractals but only partly written."""
    builder, address_ranges = MachineIRBuilder(), defaultdict(list)
    for buffer in sorted(memory_plan.addresses, key=memory_plan.addresses.__getitem__):
        if buffer.is_zero_initialized:
            address_ranges[buffer.scope].append(memory_plan.get_address_range(buffer))
    if not address_ranges:
        return ()
    if address_ranges.keys() - {"ub"}:
        address_ranges["ub"].insert(0, range(_ZERO_SOURCE_ELEMENTS * FLOAT32.size_bytes))
    zero_buffer = None
    for scope in sorted(address_ranges, key=lambda scope: scope != "ub"):
        for address_range in _merge_address_ranges(address_ranges[scope]):
            region = builder.allocate_scratch_buffer(
                "cleared", FLOAT32, len(address_range) // FLOAT32.size_bytes, scope
            )
            memory_plan.addresses[region], zero_buffer = address_range.start, zero_buffer or region
            _emit_zero_fill(builder, region, zero_buffer)
        builder.emit_call("pipe_barrier", PIPE_ALL)
    return builder.get_block()


def _merge_address_ranges(address_ranges: list[range]) -> list[range]:
    merged_ranges: list[range] = []
    for address_range in address_ranges:
        if merged_ranges and address_range.start <= merged_ranges[-1].stop:
            merged_ranges[-1] = range(merged_ranges[-1].start, max(merged_ranges[-1].stop, address_range.stop))
        else:
            merged_ranges.append(address_range)
    return merged_ranges


def _emit_zero_fill(builder: MachineIRBuilder, region: FlatBuffer, zero_buffer: FlatBuffer) -> None:
    if region.scope == "ub":
        lane = create_axis("lane", region.shape[0])
        return emit_elementwise_op(
            builder, "vector_dup", IterationDomain.from_axes([lane]), lane, [region[lane]], create_const(0, FLOAT32)
        )
    with builder.emit_chunk_loop(region.shape[0], _ZERO_SOURCE_ELEMENTS) as (chunk_start, element_count):
        if region.scope == "l1":
            copy_rows(builder, TRUE, region[chunk_start], zero_buffer[0], element_count, [])
        else:
            builder.emit_call(
                "copy_matrix_ubuf_to_cc",
                region[chunk_start],
                zero_buffer[0],
                0,
                1,
                element_count // FRACTAL_ELEMENTS,
                0,
                0,
                "CRMODE_NONE",
            )
    return None
