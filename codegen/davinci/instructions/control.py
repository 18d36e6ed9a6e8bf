"""Flags, barriers, and writes to the control registers that configure other instructions."""

from collections.abc import Callable, Iterator
from functools import partial

from texpr.codegen.accelerator.isa import Cost, Effect, Field, Instruction, Operand, ScalarOperand, WordOperand
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions.call import IntrinsicCall
from texpr.codegen.davinci.machine import ATOMIC_SHIFT, PIPE_MTE1, PIPE_S, PIPE_V, PIPES

CONTROL_COST = Cost(machine.CONTROL_CYCLES)
_PADDING_FIELDS = tuple(
    (Field(name, 255), 32 + 8 * index, 8) for index, name in enumerate(("left", "right", "top", "bottom"))
)
FMATRIX = WordOperand("config", ((Field("W", 65535), 0, 16), (Field("H", 65535), 16, 16), *_PADDING_FIELDS))


def create_register_write(
    name: str,
    operands: tuple[Operand, ...],
    pipe: str,
    register: str,
    compute_value: Callable[[IntrinsicCall], object],
    reads_register: bool = False,
) -> Instruction[IntrinsicCall]:
    def prepare_write(call: IntrinsicCall) -> Effect:
        return partial(setattr, call.registers, register, compute_value(call))

    read_registers = (register,) if reads_register else ()
    return Instruction(name, operands, pipe, CONTROL_COST, prepare_write, registers=read_registers, sets_register=True)


def _get_operand(name: str, call: IntrinsicCall) -> object:
    return call.operands[name]


def _replace_atomic_mode(mode: int, call: IntrinsicCall) -> int:
    return call.registers.ctrl & ~(3 << ATOMIC_SHIFT) | mode << ATOMIC_SHIFT


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    flag_operands = (
        Field.from_symbols("src", PIPES),
        Field.from_symbols("dst", PIPES),
        Field.from_symbols("id", machine.EVENT_IDS),
    )
    yield Instruction("set_flag", flag_operands, None, CONTROL_COST)
    yield Instruction("wait_flag", flag_operands, None, CONTROL_COST)
    yield Instruction("pipe_barrier", (Field.from_symbols("pipe", (*PIPES, machine.PIPE_ALL)),), None, CONTROL_COST)
    mask_operands = (WordOperand("hi"), WordOperand("lo"))
    yield create_register_write(
        "set_vector_mask", mask_operands, PIPE_V, "mask", lambda call: call["hi"] << 64 | call["lo"]
    )
    direct_registers: dict[str, tuple[Operand, str]] = {
        "ctrl": (WordOperand("value"), PIPE_S),
        "fmatrix": (FMATRIX, PIPE_MTE1),
        "padding": (WordOperand("value"), PIPE_MTE1),
        "deqscale": (ScalarOperand("value", "float16"), PIPE_V),
        "rpn_offset": (ScalarOperand("value", "float16"), PIPE_V),
    }
    for register, (operand, pipe) in direct_registers.items():
        yield create_register_write(f"set_{register}", (operand,), pipe, register, partial(_get_operand, operand.name))
    for name, mode in (("open", 1), ("close", 0)):
        yield create_register_write(
            f"set_atomic_add_{name}", (), PIPE_S, "ctrl", partial(_replace_atomic_mode, mode), True
        )
