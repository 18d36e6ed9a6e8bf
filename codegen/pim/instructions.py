"""The instruction table shared by the compiler, the listing printer, the loader and the emulator.

Operand names are pimsim-nn's JSON keys. Costs cover only the arithmetic; the emulator adds memory latency.
"""

import operator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from texpr.codegen.accelerator.isa import Cost, Field, Instruction
from texpr.codegen.accelerator.rounding import divide_ceil
from texpr.codegen.pim import machine, semantics
from texpr.codegen.pim.machine import MATRIX, SCALAR, TRANSFER, VECTOR
from texpr.codegen.pim.semantics import Semantics, create_elementwise_semantics
from texpr.limits import MAX_PIM_CORES, MAX_PIM_MEMORY_BYTES


@dataclass(frozen=True)
class RegisterField(Field):
    """A register operand.

    The register contains a local address, a scalar, or the high half of a global address
    whose low half is in the next register.
    """

    max_value: int = machine.REGISTER_COUNT - 1
    content_kind: Literal["local", "global", "scalar"] = "local"


_RD, _RS1, _RS2 = (RegisterField(name) for name in ("rd", "rs1", "rs2"))
_RESULT, _SCALAR1, _SCALAR2 = (RegisterField(name, content_kind="scalar") for name in ("rd", "rs1", "rs2"))
_GLOBAL_DESTINATION, _GLOBAL_SOURCE = (
    RegisterField("rd", content_kind="global"),
    RegisterField("rs1", content_kind="global"),
)
_IMM = Field("imm", 2**32 - 1, -(2**31))
_LEN, _SIZE = Field("len", MAX_PIM_MEMORY_BYTES, 1), Field("size", MAX_PIM_MEMORY_BYTES, 1)
_OFFSET_VALUE = Field("offset_value", 2**31 - 1, -(2**31))
_OFFSET = _OFFSET_VALUE, Field("offset_select", 7)
_CORE, _EVENT = Field("core", MAX_PIM_CORES - 1), Field("event_register", machine.EVENT_COUNT - 1)
_WEIGHT_FIELDS = Field("mbiw", 64, 1), Field("relu", 1), Field("group", 2**16 - 1)

OFFSET_FIELDS = tuple(field.name for field in _OFFSET)
OPERAND_ALIASES = {"lldi": ("size", "len"), "lmv": ("size", "len"), "send": ("rs1", "rd")}
"""For each instruction, an operand and the second JSON key under which pimsim-nn also reads it."""

_COSTS = {
    SCALAR: Cost(1),
    VECTOR: Cost(0, lambda fields, _: divide_ceil(fields["len"], machine.VECTOR_LANES) * machine.CYCLES_PER_BATCH),
    MATRIX: Cost(0, lambda _, itemsize: 8 * itemsize * machine.CYCLES_PER_INPUT_BIT),
    TRANSFER: Cost(1),
}

_BINARY_FIELDS, _UNARY_FIELDS = (_RD, _RS1, _RS2, _LEN, *_OFFSET), (_RD, _RS1, _LEN, *_OFFSET)
_DEFINITIONS: dict[str, dict[str, tuple[tuple[Field, ...], Semantics]]] = {
    SCALAR: {
        "sldi": ((_RESULT, _IMM), semantics.execute_sldi),
        "sld": ((_RESULT, _GLOBAL_SOURCE, _OFFSET_VALUE), semantics.execute_sld),
        "sadd": ((_RESULT, _SCALAR1, _SCALAR2), semantics.create_scalar_semantics(operator.add)),
        "ssub": ((_RESULT, _SCALAR1, _SCALAR2), semantics.create_scalar_semantics(operator.sub)),
        "smul": ((_RESULT, _SCALAR1, _SCALAR2), semantics.create_scalar_semantics(operator.mul)),
        "saddi": ((_RESULT, _SCALAR1, _IMM), semantics.create_scalar_semantics(operator.add)),
        "smuli": ((_RESULT, _SCALAR1, _IMM), semantics.create_scalar_semantics(operator.mul)),
        "setbw": ((Field("ibiw", 64, 1), Field("obiw", 64, 1)), semantics.execute_setbw),
        "nop": ((), lambda state: None),  # pimsim-nn adds `nop` to the 31 instructions of the ISA.
    },
    MATRIX: {"mvmul": ((_RD, _RS1, *_WEIGHT_FIELDS), semantics.execute_mvmul)},
    VECTOR: {
        "vvadd": (_BINARY_FIELDS, create_elementwise_semantics(np.add, 2, preserves_width=True)),
        "vvsub": (_BINARY_FIELDS, create_elementwise_semantics(np.subtract, 2, preserves_width=True)),
        "vvmax": (_BINARY_FIELDS, create_elementwise_semantics(np.maximum, 2, preserves_width=True)),
        "vvmul": (_BINARY_FIELDS, create_elementwise_semantics(semantics.compute_product, 2, preserves_width=False)),
        "vvdmul": (_BINARY_FIELDS, semantics.execute_vvdmul),
        "vvsll": (_BINARY_FIELDS, semantics.create_shift_semantics(np.left_shift)),
        "vvsra": (_BINARY_FIELDS, semantics.create_shift_semantics(np.right_shift)),
        "vavg": ((_RD, _RS1, _SCALAR2, _LEN, _OFFSET_VALUE), semantics.execute_vavg),
        "vrelu": (_UNARY_FIELDS, create_elementwise_semantics(semantics.compute_relu, 1, preserves_width=True)),
        "vtanh": (_UNARY_FIELDS, create_elementwise_semantics(semantics.compute_tanh, 1, preserves_width=False)),
        "vsigm": (_UNARY_FIELDS, create_elementwise_semantics(semantics.compute_sigmoid, 1, preserves_width=False)),
        "vmv": ((_RD, _RS1, _SCALAR2, _LEN), semantics.execute_vmv),
        "vrsu": ((_RD, _RS1, _SCALAR2, _LEN, *_OFFSET), semantics.create_resize_semantics(np.minimum)),
        "vrsl": ((_RD, _RS1, _SCALAR2, _LEN, *_OFFSET), semantics.create_resize_semantics(np.maximum)),
    },
    TRANSFER: {
        "ld": ((_RD, _GLOBAL_SOURCE, _SIZE, *_OFFSET), semantics.execute_ld),
        "st": ((_GLOBAL_DESTINATION, _RS1, _SIZE, *_OFFSET), semantics.execute_st),
        "lldi": ((_RD, Field("imm", 255, -128), _SIZE, _OFFSET_VALUE), semantics.execute_lldi),
        "lmv": ((_RD, _RS1, _SIZE, *_OFFSET), semantics.execute_lmv),
        "send": ((_RS1, _CORE, _SIZE, _OFFSET_VALUE), semantics.execute_send),
        "recv": ((_RD, _CORE, _SIZE, _OFFSET_VALUE), semantics.execute_recv),
        "wait": ((_EVENT, Field("wait_value", 2**31 - 1)), semantics.execute_wait),
        "sync": ((_EVENT, _CORE), semantics.execute_sync),
    },
}

INSTRUCTIONS = {
    name: Instruction(name, operands, unit, _COSTS[unit], implementation)
    for unit, definitions in _DEFINITIONS.items()
    for name, (operands, implementation) in definitions.items()
}
