"""The cube unit: loading fractals, img2col, and the matrix product."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np

from texpr.codegen.accelerator.isa import Cost, Effect, Field, Fields, Instruction, Operand
from texpr.codegen.accelerator.memory import READ, Fault
from texpr.codegen.accelerator.patterns import (
    MAX_CACHED_PATTERNS,
    AccessPattern,
    Array,
    create_dense_pattern,
    create_strided_pattern,
)
from texpr.codegen.accelerator.rounding import divide_ceil, round_up
from texpr.codegen.davinci import machine
from texpr.codegen.davinci.instructions.call import IntrinsicCall, create_pointer
from texpr.codegen.davinci.instructions.control import FMATRIX
from texpr.codegen.davinci.instructions.dma import SCOPES_BY_MNEMONIC, SID, estimate_dma_cycles
from texpr.codegen.davinci.instructions.float16 import widen_values
from texpr.codegen.davinci.instructions.lanes import REPEAT, create_uniform_signatures
from texpr.codegen.davinci.machine import BLOCK_BYTES, FRACTAL_BYTES, FRACTAL_ROWS, PIPE_MTE1, PIPE_MTE2

_LOAD_FIELDS = (Field("baseIdx", 65535), REPEAT, Field("srcStride", 65535), SID)
_IMG2COL_FIELDS: tuple[Field, ...] = (
    *(Field(name, 254) for name in ("fetchW", "fetchH")),
    *(Field(name, 32767, -255) for name in ("leftTopW", "leftTopH")),
    Field("c1", 4095),
    *(Field(name, 63, 1) for name in ("strideW", "strideH")),
    *(Field(name, 255, 1) for name in ("kW", "kH", "dilW", "dilH")),
    *(Field("jump", 127, 1), Field("repeatMode", 1), Field("repeat", 255, 1), Field("cSize", 1)),
)
_MAD_TYPES = (
    ("float16", "float16", "float16"),
    ("float32", "float16", "float16"),
    ("int32", "int8", "int8"),
    ("int32", "uint8", "int8"),
    ("uint32", "uint8", "uint8"),
)
_WORD_DTYPE = np.dtype(np.uint64)


def _prepare_load(source_scope: str, call: IntrinsicCall) -> Effect | None:
    repeat_count, is_transposed = call["repeat"], call.fields.get("transpose")
    if is_transposed and call.types["src"].itemsize != 2:
        raise Fault(f"transpose = 1 requires 16-bit elements, but src points to {call.types['src']}")
    if not repeat_count:
        return None
    shape, start_address = (repeat_count, FRACTAL_ROWS, FRACTAL_ROWS), call["src"] + call["baseIdx"] * FRACTAL_BYTES
    pattern = create_strided_pattern(shape, (call["srcStride"] * FRACTAL_BYTES, BLOCK_BYTES, 2), 2)
    src = call.declare_access(source_scope, start_address, pattern, np.uint16, READ).values
    return partial(
        call.declare_write("dst", create_dense_pattern(shape, 2), np.uint16).store_values,
        src.swapaxes(1, 2) if is_transposed else src,
    )


def _compute_window_origins(call: IntrinsicCall, image_fields: Fields, window_offsets: Array) -> tuple[Array, Array]:
    """Return the top row and left column of the windows at `window_offsets` from the first window of `call`."""
    dilated_width = call["dilW"] * (call["kW"] - 1) + 1
    windows_per_row = (image_fields["W"] + image_fields["left"] + image_fields["right"] - dilated_width) // call[
        "strideW"
    ] + 1
    first_window_index, remainder = divmod(call["leftTopW"] + image_fields["left"], call["strideW"])
    if remainder or not 0 <= first_window_index < windows_per_row:
        raise Fault(f"no window starts at leftTopW = {call['leftTopW']} in the image that set_fmatrix describes")
    rows, columns = np.divmod(first_window_index + window_offsets, windows_per_row)
    return call["leftTopH"] + rows * call["strideH"], columns * call["strideW"] - image_fields["left"]


def _compute_source_blocks(call: IntrinsicCall) -> tuple[Array, Array]:
    """Return, for each (repeat, window) of `call`, the source block index and whether it is inside the image."""
    image_fields = FMATRIX.unpack_fields(call.registers.fmatrix)
    repeat_indices, window_indices = np.arange(call["repeat"])[:, None], np.arange(FRACTAL_ROWS)
    if not image_fields["W"] or not image_fields["H"]:
        raise Fault(f"set_fmatrix must set nonzero W and H, got W = {image_fields['W']} and H = {image_fields['H']}")
    if call["fetchW"] >= call["kW"] or call["fetchH"] >= call["kH"]:
        raise Fault(
            f"fetchW and fetchH must be less than kW = {call['kW']} and kH = {call['kH']}, "
            f"got {call['fetchW']} and {call['fetchH']}"
        )
    tap_stride, window_stride = (0, FRACTAL_ROWS) if call["repeatMode"] else (1, 0)
    top_row, left_column = _compute_window_origins(call, image_fields, repeat_indices * window_stride + window_indices)
    row_offsets, fetch_w = np.divmod(call["fetchW"] + repeat_indices * tap_stride, call["kW"])
    plane_offsets, fetch_h = np.divmod(call["fetchH"] + row_offsets, call["kH"])
    row, column = top_row + fetch_h * call["dilH"], left_column + fetch_w * call["dilW"]
    is_in_bounds = (row >= 0) & (row < image_fields["H"]) & (column >= 0) & (column < image_fields["W"])
    return ((call["c1"] + plane_offsets) * image_fields["H"] + row) * image_fields["W"] + column, is_in_bounds


def _prepare_img2col(call: IntrinsicCall) -> Effect:
    if call["cSize"]:
        raise Fault("cSize = 1 is not supported, because its layout is undocumented")
    block_indices, is_in_bounds = _compute_source_blocks(call)
    addresses = (
        call["src"]
        + block_indices[is_in_bounds][:, None] * BLOCK_BYTES
        + np.arange(0, BLOCK_BYTES, _WORD_DTYPE.itemsize)
    )
    memory, element_size = call.declare_scattered_access("l1", addresses, _WORD_DTYPE, READ), call.types["src"].itemsize
    strides = (call["jump"] * FRACTAL_BYTES, BLOCK_BYTES, _WORD_DTYPE.itemsize)
    dst = call.declare_write(
        "dst",
        create_strided_pattern((*block_indices.shape, addresses.shape[1]), strides, _WORD_DTYPE.itemsize),
        _WORD_DTYPE,
    ).values
    padding = np.frombuffer(
        call.registers.padding.to_bytes(8, "little")[:element_size] * (8 // element_size), _WORD_DTYPE
    )

    def execute_img2col() -> None:
        dst[...] = padding
        dst[is_in_bounds] = memory[addresses]

    return execute_img2col


@lru_cache(MAX_CACHED_PATTERNS)
def _create_matrix_pattern(
    row_count: int, column_count: int, fractal_width: int, element_size: int, is_row_major: bool
) -> AccessPattern:
    """Return the pattern of a `row_count` x `column_count` matrix stored as fractals of `fractal_width` columns.

    Its axes are (fractal row, row within the fractal, fractal column, column within the fractal).
    """
    row_tile_count, column_tile_count, fractal_bytes = (
        divide_ceil(row_count, FRACTAL_ROWS),
        divide_ceil(column_count, fractal_width),
        FRACTAL_ROWS * fractal_width * element_size,
    )
    row_pitch, column_pitch = (
        (column_tile_count * fractal_bytes, fractal_bytes)
        if is_row_major
        else (fractal_bytes, row_tile_count * fractal_bytes)
    )
    shape, enabled_mask = (row_tile_count, FRACTAL_ROWS, column_tile_count, fractal_width), None
    if row_count % FRACTAL_ROWS or column_count % fractal_width:
        is_in_bounds = (np.arange(row_tile_count * FRACTAL_ROWS) < row_count)[:, None] & (
            np.arange(column_tile_count * fractal_width) < column_count
        )
        enabled_mask = is_in_bounds.reshape(shape)
    return AccessPattern(
        shape, (row_pitch, fractal_width * element_size, column_pitch, element_size), element_size, enabled_mask
    )


def _flatten_fractals(fractals: Array, row_count: int, column_count: int) -> Array:
    return widen_values(fractals).reshape(len(fractals) * FRACTAL_ROWS, -1)[:row_count, :column_count]


def _prepare_mad(call: IntrinsicCall) -> Effect | None:
    m, k, n, is_initializing = call["m"], call["k"], call["n"], call["init"]
    if not (m and k and n):
        return None
    element_size, dtype = call.types["a"].itemsize, call.types["c"]
    a = call.declare_read("a", _create_matrix_pattern(m, k, BLOCK_BYTES // element_size, element_size, True)).values
    b = call.declare_read("b", _create_matrix_pattern(n, k, BLOCK_BYTES // element_size, element_size, False)).values
    padded_shape = (round_up(m, FRACTAL_ROWS), round_up(n, FRACTAL_ROWS))
    # With `init`, whole fractals are written, so that a later copy of them reads no uninitialized bytes.
    pattern = _create_matrix_pattern(
        *(padded_shape if is_initializing else (m, n)), FRACTAL_ROWS, dtype.itemsize, False
    )
    if not is_initializing:
        call.declare_read("c", pattern)
    c = call.declare_write("c", pattern)

    def execute_mad() -> None:
        product = np.zeros(padded_shape, np.float32 if dtype.kind == "f" else np.int64)
        product[:m, :n] = _flatten_fractals(a, m, k) @ _flatten_fractals(b, n, k).T
        fractals = product.reshape(pattern.shape)
        c.store_values(fractals if is_initializing else fractals + c.values)

    return execute_mad


def _estimate_mad_cycles(fields: Fields, element_size: int) -> int:
    result_fractal_count = divide_ceil(fields["m"], FRACTAL_ROWS) * divide_ceil(fields["n"], FRACTAL_ROWS)
    return result_fractal_count * divide_ceil(fields["k"] * element_size, BLOCK_BYTES) * machine.MAD_CYCLES_PER_FRACTAL


def _create_load_cost(destination_mnemonic: str) -> Cost:
    bytes_per_cycle = machine.L0B_BYTES_PER_CYCLE if destination_mnemonic == "cb" else machine.COPY_BYTES_PER_CYCLE
    return Cost(machine.COPY_START_CYCLES, lambda fields, _: fields["repeat"] * FRACTAL_BYTES / bytes_per_cycle)


def create_instructions() -> Iterator[Instruction[IntrinsicCall]]:
    l1_source, global_source = create_pointer("src", "l1", "r"), create_pointer("src", "global", "r")
    global_cost = Cost(machine.DMA_START_CYCLES, lambda fields, _: estimate_dma_cycles(fields["repeat"], FRACTAL_BYTES))
    image_signatures = create_uniform_signatures(("float16", "bfloat16", "int16", "uint16", "int8", "uint8"), 2)
    operands: tuple[Operand, ...]
    for destination_mnemonic in ("ca", "cb", "ub"):
        dst, cost = (
            create_pointer("dst", SCOPES_BY_MNEMONIC[destination_mnemonic], "w"),
            _create_load_cost(destination_mnemonic),
        )
        name, operands = f"img2col_cbuf_to_{destination_mnemonic}", (dst, l1_source, *_IMG2COL_FIELDS)
        yield Instruction(name, operands, PIPE_MTE1, cost, _prepare_img2col, image_signatures, ("fmatrix", "padding"))
        if destination_mnemonic != "ub":
            operands = (dst, l1_source, *_LOAD_FIELDS, Field("transpose", 1))
            yield Instruction(
                f"load_cbuf_to_{destination_mnemonic}", operands, PIPE_MTE1, cost, partial(_prepare_load, "l1")
            )
            operands = (dst, global_source, *_LOAD_FIELDS)
            yield Instruction(
                f"load_gm_to_{destination_mnemonic}", operands, PIPE_MTE2, global_cost, partial(_prepare_load, "global")
            )
    matrix_pointers = (
        create_pointer("c", "l0c", "rw"),
        create_pointer("a", "l0a", "r"),
        create_pointer("b", "l0b", "r"),
    )
    operands = (*matrix_pointers, *(Field(name, 4095) for name in "mkn"), Field("init", 1))
    yield Instruction(
        "mad", operands, machine.PIPE_M, Cost(machine.MAD_START_CYCLES, _estimate_mad_cycles), _prepare_mad, _MAD_TYPES
    )
