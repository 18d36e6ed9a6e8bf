"""VA mode: vector instructions that read their block addresses from the VA registers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from texpr.codegen.accelerator.isa import AddressArrayOperand, Cost, Effect, Field, Instruction, get_numpy_type
from texpr.codegen.accelerator.memory import READ, WRITE, Fault
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.davinci.instructions.aliasing import check_addresses
from texpr.codegen.davinci.instructions.call import IntrinsicCall
from texpr.codegen.davinci.instructions.control import create_register_write
from texpr.codegen.davinci.instructions.convert import DTYPES_BY_SHORT_NAME
from texpr.codegen.davinci.instructions.elementwise import BINARY_OPS, TRANSPOSE_CYCLES
from texpr.codegen.davinci.instructions.lanes import REPEAT, create_per_repeat_cost, resolve_lane_mask
from texpr.codegen.davinci.machine import BLOCK_BYTES, PIPE_V, REPEAT_BLOCKS

_REGISTER_NAMES = tuple(f"VA{register_index}" for register_index in range(8))
_TYPE_SHORT_NAMES = ("f16", "f32", "s32")


def _replace_va_register(call: IntrinsicCall) -> tuple[tuple[int, ...] | None, ...]:
    return tuple(
        call.get_addresses("array") if register_index == call["VAn"] else current_addresses
        for register_index, current_addresses in enumerate(call.registers.va)
    )


def _compute_addresses(
    call: IntrinsicCall, name: str, stride_field: str, itemsize: int, register_count: int = 1
) -> Array:
    """Return the byte address of each (repeat, block, lane) of the operand `name`, with stride field `stride_field`."""
    base_addresses: list[int] = []
    for register_index in range(call[name], call[name] + register_count):
        if (block_addresses := call.registers.va[register_index]) is None:
            raise Fault(f"{name} refers to the uninitialised register VA{register_index}")
        base_addresses += block_addresses
    repeat_offsets = np.arange(call["repeat"])[:, None, None] * call[stride_field] * BLOCK_BYTES
    addresses: Array = repeat_offsets + np.array(base_addresses)[:, None] + np.arange(0, BLOCK_BYTES, itemsize)
    return addresses


def _prepare_binary_op(name: str, call: IntrinsicCall) -> Effect | None:
    (function, types, _), dtype = (
        BINARY_OPS[name],
        get_numpy_type(DTYPES_BY_SHORT_NAME[_TYPE_SHORT_NAMES[call["type"]]]),
    )
    if dtype.name not in types:
        raise Fault(f"the type {_TYPE_SHORT_NAMES[call['type']]} is not supported")
    if not (lane_mask := resolve_lane_mask(call, dtype.itemsize, dtype.itemsize)):
        return None
    dst, a, b = (
        _compute_addresses(call, register, stride_field, dtype.itemsize)[:, lane_mask.lane_grid[:, 0]]
        for register, stride_field in (("VAdst", "dStride"), ("VAsrc0", "s0Stride"), ("VAsrc1", "s1Stride"))
    )
    for addresses, access_kind in ((a, READ), (b, READ), (dst, WRITE)):
        memory = call.declare_scattered_access("ub", addresses, dtype, access_kind)
    check_addresses(dst, a, "VAsrc0")
    check_addresses(dst, b, "VAsrc1")
    return lambda: memory.__setitem__(dst, function(memory[a], memory[b]))


def _prepare_transpose(call: IntrinsicCall) -> Effect | None:
    if call["VAdst"] % 2 or call["VAsrc"] % 2:
        raise Fault(
            "VAdst and VAsrc each start a pair of registers, so they must be even, "
            f"got VA{call['VAdst']} and VA{call['VAsrc']}"
        )
    if not (repeat_count := call["repeat"]):
        return None
    dst, src = _compute_addresses(call, "VAdst", "dStride", 2, 2), _compute_addresses(call, "VAsrc", "sStride", 2, 2)
    for addresses, access_kind in ((src, READ), (dst, WRITE)):
        memory = call.declare_scattered_access("ub", addresses, np.dtype(np.uint16), access_kind)
    check_addresses(dst.reshape(repeat_count, -1), src.reshape(repeat_count, -1), "VAsrc")
    return lambda: memory.__setitem__(dst, memory[src.swapaxes(1, 2)])


def _create_typed_cost(cost: Cost) -> Cost:
    itemsizes = [get_numpy_type(DTYPES_BY_SHORT_NAME[name]).itemsize for name in _TYPE_SHORT_NAMES]
    return Cost(
        cost.startup_cycles,
        lambda fields, itemsize: cost.compute_variable_cycles(
            fields, itemsizes[fields["type"]] if "type" in fields else itemsize
        ),
    )


def _create_operands(register_fields: tuple[str, ...], stride_fields: tuple[str, ...]) -> tuple[Field, ...]:
    return (
        *(Field.from_symbols(name, _REGISTER_NAMES) for name in register_fields),
        REPEAT,
        *(Field(name, 65535) for name in stride_fields),
    )


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    register_operands = (
        Field.from_symbols("VAn", _REGISTER_NAMES),
        AddressArrayOperand("array", "ub", REPEAT_BLOCKS, BLOCK_BYTES),
    )
    yield create_register_write(
        "set_va_reg_sb", register_operands, PIPE_V, "va", _replace_va_register, reads_register=True
    )
    operands = (
        Field.from_symbols("type", _TYPE_SHORT_NAMES),
        *_create_operands(("VAdst", "VAsrc0", "VAsrc1"), ("dStride", "s0Stride", "s1Stride")),
    )
    for name in ("vadd", "vsub", "vmul", "vmax", "vmin", "vdiv"):
        cost = _create_typed_cost(BINARY_OPS[name][2])
        yield Instruction(
            f"scatter_{name}", operands, PIPE_V, cost, partial(_prepare_binary_op, name), registers=("mask", "va")
        )
    operands, cost = (
        _create_operands(("VAdst", "VAsrc"), ("dStride", "sStride")),
        create_per_repeat_cost(TRANSPOSE_CYCLES),
    )
    yield Instruction("scatter_vnchwconv_b16", operands, PIPE_V, cost, _prepare_transpose, registers=("va",))
