"""Conversions between element types."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from texpr.codegen.accelerator.isa import Effect, Instruction
from texpr.codegen.accelerator.patterns import Array
from texpr.codegen.davinci.instructions.call import IntrinsicCall, decode_float16
from texpr.codegen.davinci.instructions.elementwise import ArrayFunction, prepare_elementwise
from texpr.codegen.davinci.instructions.float16 import widen_values
from texpr.codegen.davinci.instructions.lanes import DST, SRC, UNARY_FIELDS, LaneMask, create_masked_instruction

DTYPES_BY_SHORT_NAME = {"f16": "float16", "f32": "float32", "s32": "int32", "s8": "int8", "u8": "uint8"}
SHORT_NAMES_BY_DTYPE = {name: short_name for short_name, name in DTYPES_BY_SHORT_NAME.items()}
_ROUNDING_MODES: dict[str, ArrayFunction] = {
    "": np.rint,
    "r": np.rint,
    "a": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "f": np.floor,
    "c": np.ceil,
    "z": np.trunc,
}
_INTEGER_ROUNDING_SUFFIXES = {
    ("f16", "s8"): ["", *"afcz"],
    ("f16", "u8"): ["", *"afcz"],
    ("f16", "s32"): [*"rafcz"],
    ("f32", "s32"): [*"rafcz"],
}


def _convert_to_integer(round_values: ArrayFunction, dtype: str, x: Array) -> Array:
    limits, exact_values = np.iinfo(dtype), widen_values(x).astype(np.float64, copy=False)
    return np.where(np.isnan(exact_values), 0, round_values(exact_values).clip(limits.min, limits.max))


def _round_to_odd_float16(x: Array) -> Array:
    nearest_values = x.astype(np.float16)
    truncated_bits = nearest_values.view(np.uint16) - (np.abs(nearest_values) > np.abs(x))
    rounded_bits: Array = truncated_bits | ((nearest_values != x) & ~np.isnan(x))
    return rounded_bits.view(np.float16)


def create_dequantizer(call: IntrinsicCall) -> ArrayFunction:
    scale = float(decode_float16(call.registers.deqscale))
    return lambda x: x * scale


def _prepare_dequantization(call: IntrinsicCall, lane_mask: LaneMask) -> Effect:
    return prepare_elementwise(create_dequantizer(call), ("src",), call, lane_mask)


def _create_conversion(
    source_short_name: str, target_short_name: str, suffix: str, function: ArrayFunction
) -> Instruction[IntrinsicCall]:
    name, signature = (
        f"vconv_{source_short_name}2{target_short_name}{suffix}",
        (DTYPES_BY_SHORT_NAME[target_short_name], DTYPES_BY_SHORT_NAME[source_short_name]),
    )
    return create_masked_instruction(
        name, (DST, SRC, *UNARY_FIELDS), [signature], partial(prepare_elementwise, function, ("src",))
    )


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    for source_short_name, target_short_name in (("f32", "f16"), ("s32", "f32"), ("s8", "f16"), ("u8", "f16")):
        yield _create_conversion(source_short_name, target_short_name, "", np.asarray)
    yield _create_conversion("f16", "f32", "", widen_values)
    yield _create_conversion("f32", "f16", "o", _round_to_odd_float16)
    for (source_short_name, target_short_name), suffixes in _INTEGER_ROUNDING_SUFFIXES.items():
        for suffix in suffixes:
            yield _create_conversion(
                source_short_name,
                target_short_name,
                suffix,
                partial(_convert_to_integer, _ROUNDING_MODES[suffix], DTYPES_BY_SHORT_NAME[target_short_name]),
            )
    yield create_masked_instruction(
        "vconv_deq", (DST, SRC, *UNARY_FIELDS), [("float16", "int32")], _prepare_dequantization, registers=("deqscale",)
    )
