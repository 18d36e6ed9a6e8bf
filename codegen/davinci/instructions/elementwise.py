"""Element-wise vector instructions, and `vtranspose`."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from texpr.codegen.accelerator.isa import Cost, Effect, Instruction, ScalarOperand
from texpr.codegen.accelerator.patterns import Array, create_dense_pattern
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions import float16
from texpr.codegen.davinci.instructions.aliasing import check_aliasing
from texpr.codegen.davinci.instructions.call import IntrinsicCall
from texpr.codegen.davinci.instructions.float16 import apply_function_by_lookup, widen_values
from texpr.codegen.davinci.instructions.lanes import (
    BINARY_FIELDS,
    DEFAULT_COST,
    DST,
    FLOAT_TYPES,
    READ_WRITE_DST,
    SOURCES,
    SRC,
    TRANSCENDENTAL_COST,
    UNARY_FIELDS,
    LaneMask,
    create_masked_instruction,
    create_uniform_signatures,
    declare_destination,
    declare_source,
    declare_vector_operands,
)

type ArrayFunction = Callable[..., Array]
_BITWISE_TYPES, _ARITHMETIC_TYPES = ("int16", "uint16"), (*FLOAT_TYPES, "int32")
_SCALAR = ScalarOperand("scalar")
TRANSPOSE_CYCLES = machine.FRACTAL_ELEMENTS / machine.TRANSPOSED_ELEMENTS_PER_CYCLE


def _reduce_precision(x: Array) -> Array:
    significand, exponent = np.frexp(x)
    return np.asarray(np.ldexp(np.rint(significand * 2**machine.APPROXIMATE_BITS), exponent - machine.APPROXIMATE_BITS))


def compute_relu(x: Array) -> Array:
    return np.maximum(x, 0)


_UNARY_OPS: dict[str, tuple[ArrayFunction, tuple[str, ...], Cost]] = {
    "vabs": (np.abs, FLOAT_TYPES, DEFAULT_COST),
    "vexp": (np.exp, FLOAT_TYPES, TRANSCENDENTAL_COST),
    "vln": (np.log, FLOAT_TYPES, TRANSCENDENTAL_COST),
    "vsqrt": (np.sqrt, FLOAT_TYPES, TRANSCENDENTAL_COST),
    "vrec": (lambda x: _reduce_precision(1 / x), FLOAT_TYPES, DEFAULT_COST),
    "vrsqrt": (lambda x: _reduce_precision(1 / np.sqrt(x)), FLOAT_TYPES, DEFAULT_COST),
    "vrelu": (compute_relu, ("float16",), DEFAULT_COST),
    "vnot": (np.invert, _BITWISE_TYPES, DEFAULT_COST),
}
BINARY_OPS: dict[str, tuple[ArrayFunction, tuple[str, ...], Cost]] = {
    "vadd": (np.add, _ARITHMETIC_TYPES, DEFAULT_COST),
    "vsub": (np.subtract, _ARITHMETIC_TYPES, DEFAULT_COST),
    "vmul": (np.multiply, _ARITHMETIC_TYPES, DEFAULT_COST),
    "vmax": (float16.compute_maximum, _ARITHMETIC_TYPES, DEFAULT_COST),
    "vmin": (float16.compute_minimum, _ARITHMETIC_TYPES, DEFAULT_COST),
    "vdiv": (np.divide, FLOAT_TYPES, TRANSCENDENTAL_COST),
    "vand": (np.bitwise_and, _BITWISE_TYPES, DEFAULT_COST),
    "vor": (np.bitwise_or, _BITWISE_TYPES, DEFAULT_COST),
}
_TERNARY_OPS: dict[str, ArrayFunction] = {
    "vmla": lambda dst, a, b: widen_values(a) * widen_values(b) + widen_values(dst),
    "vmadd": lambda dst, a, b: widen_values(a) * widen_values(dst) + widen_values(b),
    "vmaddrelu": lambda dst, a, b: compute_relu(widen_values(a) * widen_values(dst) + widen_values(b)),
}


def _fold_rows_sequentially(function: np.ufunc, rows: Array) -> Array:
    # `reduce` may add pairwise or in a wider type; `accumulate` rounds after each row, as the repeats do.
    return np.asarray(function.accumulate(rows, dtype=rows.dtype)[-1])


def _fold_rows_pairwise(function: ArrayFunction, rows: Array) -> Array:
    while len(rows) > 1:
        half_row_count = (len(rows) + 1) // 2
        rows = function(rows[:half_row_count], rows[-half_row_count:])
    return np.asarray(rows[0])


_FOLD_FUNCTIONS: dict[str, ArrayFunction] = {
    "vadd": partial(_fold_rows_sequentially, np.add),
    "vmul": partial(_fold_rows_sequentially, np.multiply),
    "vsub": lambda rows: reduce(lambda accumulator, row: row - accumulator, rows),
    "vmax": partial(_fold_rows_pairwise, float16.compute_maximum),
    "vmin": partial(_fold_rows_pairwise, float16.compute_minimum),
}
"""For each instruction that may accumulate in src1, its fold over the accumulator and then the repeats of src0."""


def prepare_elementwise(
    function: ArrayFunction, operand_names: tuple[str, ...], call: IntrinsicCall, lane_mask: LaneMask
) -> Effect:
    """Return the effect that stores `function` of `operand_names`, followed by any scalar operand, in dst."""
    dst, values = declare_vector_operands(call, lane_mask, *operand_names)
    if "scalar" in call.operands:
        values.append(np.frombuffer(call.get_scalar_bytes("scalar"), call.types["dst"]))
    return lambda: dst.store_values(function(*values))


def _prepare_binary_op(name: str, call: IntrinsicCall, lane_mask: LaneMask) -> Effect:
    is_in_place = call["dst"] == call["src1"] and (lane_mask.shape[0] == 1 or (call["dM0"] or 1) == call["s1M0"])
    if is_in_place and name in _FOLD_FUNCTIONS and call["repeat"] > 1 and call["dM1"] == call["s1M1"] == 0:
        return _prepare_accumulation(_FOLD_FUNCTIONS[name], call, lane_mask)
    return prepare_elementwise(BINARY_OPS[name][0], ("src0", "src1"), call, lane_mask)


def _prepare_accumulation(fold_rows: ArrayFunction, call: IntrinsicCall, lane_mask: LaneMask) -> Effect:
    term_region, accumulator = (
        declare_source(call, "src0", lane_mask),
        declare_source(call, "src1", lane_mask).values[:1],
    )
    dst = declare_destination(call, lane_mask)
    check_aliasing(dst, term_region, "src0")
    return lambda: np.copyto(
        accumulator, fold_rows(np.concatenate([accumulator, term_region.values])), where=dst.pattern.where_mask
    )


def _prepare_transpose(call: IntrinsicCall) -> Effect:
    tile_pattern = create_dense_pattern((1, machine.FRACTAL_ROWS, machine.FRACTAL_ROWS), 2)
    src, dst = call.declare_read("src", tile_pattern, np.uint16), call.declare_write("dst", tile_pattern, np.uint16)
    check_aliasing(dst, src, "src")
    return lambda: dst.store_values(src.values.swapaxes(1, 2).copy())


def _create_scalar_operand_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    for name, function in (("vadds", np.add), ("vmuls", np.multiply)):
        yield create_masked_instruction(
            name,
            (DST, SRC, _SCALAR, *UNARY_FIELDS),
            create_uniform_signatures(FLOAT_TYPES, 2),
            partial(prepare_elementwise, function, ("src",)),
        )
    axpy_semantics = partial(
        prepare_elementwise, lambda dst, x, a: widen_values(a) * widen_values(x) + widen_values(dst), ("dst", "src")
    )
    yield create_masked_instruction(
        "vaxpy",
        (READ_WRITE_DST, SRC, _SCALAR, *UNARY_FIELDS),
        create_uniform_signatures(FLOAT_TYPES, 2),
        axpy_semantics,
    )
    dup_signatures = create_uniform_signatures((*FLOAT_TYPES, "uint16", "int32", "uint32"), 1)
    yield create_masked_instruction(
        "vector_dup", (DST, _SCALAR, *UNARY_FIELDS), dup_signatures, partial(prepare_elementwise, np.asarray, ())
    )


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    for name, (function, types, cost) in _UNARY_OPS.items():
        semantics = partial(prepare_elementwise, partial(apply_function_by_lookup, function), ("src",))
        yield create_masked_instruction(
            name, (DST, SRC, *UNARY_FIELDS), create_uniform_signatures(types, 2), semantics, cost
        )
    yield from _create_scalar_operand_instructions()
    for name, (_, types, cost) in BINARY_OPS.items():
        yield create_masked_instruction(
            name,
            (DST, *SOURCES, *BINARY_FIELDS),
            create_uniform_signatures(types, 3),
            partial(_prepare_binary_op, name),
            cost,
        )
    for name, function in _TERNARY_OPS.items():
        semantics = partial(prepare_elementwise, function, ("dst", "src0", "src1"))
        yield create_masked_instruction(
            name, (READ_WRITE_DST, *SOURCES, *BINARY_FIELDS), create_uniform_signatures(FLOAT_TYPES, 3), semantics
        )
    cost = Cost(machine.VECTOR_START_CYCLES, lambda fields, itemsize: TRANSPOSE_CYCLES)
    yield Instruction(
        "vtranspose",
        (DST, SRC),
        machine.PIPE_V,
        cost,
        _prepare_transpose,
        create_uniform_signatures(("float16", "bfloat16", *_BITWISE_TYPES), 2),
    )
