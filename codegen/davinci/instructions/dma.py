"""DMA instructions, which copy data between memory scopes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from texpr.codegen.accelerator.isa import Cost, Effect, Field, Fields, Instruction
from texpr.codegen.accelerator.memory import ATOMIC, Fault
from texpr.codegen.accelerator.patterns import AccessPattern, create_strided_pattern
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions.aliasing import check_aliasing
from texpr.codegen.davinci.instructions.call import IntrinsicCall, create_pointer
from texpr.codegen.davinci.instructions.convert import create_dequantizer
from texpr.codegen.davinci.instructions.elementwise import ArrayFunction, compute_relu
from texpr.codegen.davinci.machine import BLOCK_BYTES, FRACTAL_ELEMENTS, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_V

SCOPES_BY_MNEMONIC = {"gm": "global", "ubuf": "ub", "ub": "ub", "cbuf": "l1", "ca": "l0a", "cb": "l0b", "cc": "l0c"}
SID = Field("sid", 15)
_BURST_FIELDS = (
    SID,
    Field("nBurst", 4095, 1),
    Field("lenBurst", 65535),
    Field("srcStride", 65535),
    Field("dstStride", 65535),
)
_PAD_MODE = Field.from_symbols("padMode", ("PAD_NONE", *(f"PAD_MODE{mode_index}" for mode_index in range(1, 6))))
_SAME_TYPE_SIGNATURES = tuple((name, name) for name in ("float16", "float32", "int32", "uint32"))
CR_MODES = {
    "CRMODE_NONE": _SAME_TYPE_SIGNATURES,
    "CRMODE_F32toF16_NONE": (("float16", "float32"),),
    "CRMODE_F32toF16_RELU": (("float16", "float32"),),
    "CRMODE_S32toF16_NONE": (("float16", "int32"),),
    "CRMODE_F16toF32_NONE": (("float32", "float16"),),
    "CRMODE_NONE_RELU": _SAME_TYPE_SIGNATURES,
}
"""The (dst, src) element types that each crMode accepts."""
_CR_MODE = Field.from_symbols("crMode", tuple(CR_MODES))
_PIPES_BY_ROUTE = {
    ("gm", "ubuf"): PIPE_MTE2,
    ("gm", "cbuf"): PIPE_MTE2,
    ("ubuf", "gm"): PIPE_MTE3,
    ("ubuf", "cbuf"): PIPE_MTE3,
    ("ubuf", "ubuf"): PIPE_V,
    ("cbuf", "ubuf"): PIPE_MTE1,
}


def estimate_dma_cycles(burst_count: int, burst_bytes: int) -> float:
    return burst_count * machine.DMA_CYCLES_PER_BURST + burst_count * burst_bytes / machine.DMA_BYTES_PER_CYCLE


def _estimate_on_chip_cycles(fields: Fields, unit_bytes: int) -> float:
    return fields["nBurst"] * fields["lenBurst"] * unit_bytes / machine.COPY_BYTES_PER_CYCLE


_DMA_COST = Cost(
    machine.DMA_START_CYCLES, lambda fields, _: estimate_dma_cycles(fields["nBurst"], fields["lenBurst"] * BLOCK_BYTES)
)
_BLOCK_COPY_COST = Cost(machine.COPY_START_CYCLES, lambda fields, _: _estimate_on_chip_cycles(fields, BLOCK_BYTES))
_MATRIX_COPY_COST = Cost(
    machine.COPY_START_CYCLES, lambda fields, itemsize: _estimate_on_chip_cycles(fields, FRACTAL_ELEMENTS * itemsize)
)


def _create_burst_pattern(call: IntrinsicCall, element_count: int, itemsize: int, gap_bytes: int) -> AccessPattern:
    return create_strided_pattern(
        (call["nBurst"], element_count), (element_count * itemsize + gap_bytes, itemsize), itemsize
    )


def _create_block_pattern(call: IntrinsicCall, gap_field: str, itemsize: int) -> AccessPattern:
    return _create_burst_pattern(
        call, call["lenBurst"] * BLOCK_BYTES // itemsize, itemsize, call[gap_field] * BLOCK_BYTES
    )


def _prepare_copy(call: IntrinsicCall) -> Effect | None:
    if pad_mode := call.fields.get("padMode"):
        raise Fault(
            f"{_PAD_MODE.symbols[pad_mode]} is not supported, because its semantics are undocumented; use PAD_NONE"
        )
    if not call["lenBurst"]:
        return None
    src = call.declare_read("src", _create_block_pattern(call, "srcStride", 1), np.uint8)
    dst = call.declare_write("dst", _create_block_pattern(call, "dstStride", 1), np.uint8)
    check_aliasing(dst, src, "src")
    return partial(np.copyto, dst.values, src.values)


def _prepare_global_store(call: IntrinsicCall) -> Effect | None:
    atomic_mode = call.registers.ctrl >> machine.ATOMIC_SHIFT & 3
    if atomic_mode == 0 or not call["lenBurst"]:
        return _prepare_copy(call)
    if atomic_mode != 1:
        raise Fault(f"the control register holds atomic mode {atomic_mode}, but the only modes are 0 (off) and 1 (add)")
    if any(dtype != np.float32 for dtype in call.types.values()):
        raise Fault(
            f"atomic add is enabled and accepts float pointers only, but dst points to {call.types['dst']}"
            f" and src to {call.types['src']}"
        )
    src = call.declare_read("src", _create_block_pattern(call, "srcStride", 4)).values
    dst = call.declare_write("dst", _create_block_pattern(call, "dstStride", 4), access_kind=ATOMIC).values
    return partial(np.add, dst, src, dst)


def _prepare_matrix_copy(l0c_operand: str, call: IntrinsicCall) -> Effect | None:
    conversion_mode, actual_types = _CR_MODE.symbols[call["crMode"]], (call.types["dst"].name, call.types["src"].name)
    if actual_types not in CR_MODES[conversion_mode]:
        raise Fault(
            f"{conversion_mode} does not convert {machine.C_NAMES[actual_types[1]]} to"
            f" {machine.C_NAMES[actual_types[0]]}"
        )
    if not call["lenBurst"]:
        return None

    def create_pattern(name: str) -> AccessPattern:
        itemsize = call.types[name].itemsize
        unit_bytes = FRACTAL_ELEMENTS * itemsize if name == l0c_operand else BLOCK_BYTES
        return _create_burst_pattern(
            call, call["lenBurst"] * FRACTAL_ELEMENTS, itemsize, call[f"{name}Stride"] * unit_bytes
        )

    src, dst = call.declare_read("src", create_pattern("src")), call.declare_write("dst", create_pattern("dst"))
    convert_values: ArrayFunction = np.asarray
    if conversion_mode.endswith("RELU"):
        convert_values = compute_relu
    elif "S32" in conversion_mode:
        convert_values = create_dequantizer(call)
    return lambda: dst.store_values(convert_values(src.values))


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    for route, pipe in _PIPES_BY_ROUTE.items():
        src, dst = route
        operands = (
            create_pointer("dst", SCOPES_BY_MNEMONIC[dst], "w"),
            create_pointer("src", SCOPES_BY_MNEMONIC[src], "r"),
            *_BURST_FIELDS,
        )
        padding_fields = (_PAD_MODE,) if route == ("gm", "cbuf") else ()
        semantics, registers = (_prepare_global_store, ("ctrl",)) if dst == "gm" else (_prepare_copy, ())
        cost = _DMA_COST if "gm" in route else _BLOCK_COPY_COST
        yield Instruction(f"copy_{src}_to_{dst}", operands + padding_fields, pipe, cost, semantics, registers=registers)
    signatures = tuple(
        dict.fromkeys(signature for mode_signatures in CR_MODES.values() for signature in mode_signatures)
    )
    for src, dst, l0c_operand in (("cc", "ubuf", "src"), ("ubuf", "cc", "dst")):
        pointers = (
            create_pointer("dst", SCOPES_BY_MNEMONIC[dst], "w"),
            create_pointer("src", SCOPES_BY_MNEMONIC[src], "r"),
        )
        yield Instruction(
            f"copy_matrix_{src}_to_{dst}",
            (*pointers, *_BURST_FIELDS, _CR_MODE),
            PIPE_V,
            _MATRIX_COPY_COST,
            partial(_prepare_matrix_copy, l0c_operand),
            signatures,
            registers=("deqscale",),
            element_pointer_name=l0c_operand,
        )
