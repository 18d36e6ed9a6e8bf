"""Each intrinsic, run from a minimal listing and compared with reference loops or NumPy."""

import itertools
import math
import operator
from functools import cache

import numpy as np
import pytest

import texpr as tx
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import C_NAMES

F16, F32 = "float16", "float32"
BARRIER_ALL = "pipe_barrier(PIPE_ALL);"
SPARSE_MASK = 0xF0F0_0000_FFFF_0137_8000_00FF_0000_5A5B
MASKS = [(1 << 128) - 1, (1 << 37) - 1, 0x0007_0007_0007, SPARSE_MASK]
CASES = []
_reports = []


def register_cases(*parameters):
    """Return a decorator that adds a check function to `CASES` once for each element of `parameters`."""

    def register_check(check_function):
        CASES.extend(
            (check_function, arguments if isinstance(arguments, tuple) else (arguments,))
            for arguments in parameters or [()]
        )

    return register_check


def emulate_body_in_ub(body, **arrays):
    """Emulate `body` with each of `arrays` in UB under its keyword name. Return the final arrays by name."""
    arrays = {name: np.array(array) for name, array in arrays.items()}
    parameters, loads, stores, address = [], [], [], 0
    for name, array in arrays.items():
        c_name, block_count = C_NAMES[array.dtype.name], array.nbytes // 32
        parameters.append(f"__gm__ {c_name}* {name}_gm")
        loads.append(f"__ubuf__ {c_name}* {name} = (__ubuf__ {c_name}*){address};")
        loads.append(f"copy_gm_to_ubuf({name}, {name}_gm, 0, 1, {block_count}, 0, 0);")
        stores.append(f"copy_ubuf_to_gm({name}_gm, {name}, 0, 1, {block_count}, 0, 0);")
        address += array.nbytes
    listing = "\n".join([f"void k({', '.join(parameters)}) {{", *loads, BARRIER_ALL, body, BARRIER_ALL, *stores, "}"])
    _reports.append(tx.emulate(listing, list(arrays.values())))
    return arrays


def generate_values(shape, dtype, seed=0, min_value=-8, max_value=8):
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.uniform(min_value, max_value, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def format_set_mask(mask):
    return f"set_vector_mask({mask >> 64:#x}ULL, {mask % 2**64:#x}ULL);"


def compute_element_indices(dtype, mask, repeat_count, block_stride, repeat_stride, lane_count=None):
    """Return the element index of each lane that `mask` enables, with one row per repeat."""
    elements_per_block = 32 // np.dtype(dtype).itemsize
    enabled_lanes = [lane for lane in range(lane_count or 8 * elements_per_block) if mask >> lane & 1]
    return np.array(
        [
            [
                elements_per_block * (repeat_index * repeat_stride + lane // elements_per_block * block_stride)
                + lane % elements_per_block
                for lane in enabled_lanes
            ]
            for repeat_index in range(repeat_count)
        ]
    )


def assert_arrays_equal(actual, expected):
    np.testing.assert_array_equal(actual, np.asarray(expected).astype(actual.dtype))


def assert_arrays_close(actual, expected, tolerance=0):
    np.testing.assert_allclose(actual, expected, rtol=max(tolerance, 2 * np.finfo(actual.dtype).eps), atol=1e-7)


def expand_dtypes(*case_rows):
    return [(name, dtype, *case_arguments) for name, dtypes, *case_arguments in case_rows for dtype in dtypes]


@register_cases(
    *expand_dtypes(
        ("vabs", (F16, F32), "", lambda x, dst: abs(x), 0),
        ("vexp", (F16, F32), "", lambda x, dst: np.exp(x), 0),
        ("vln", (F16, F32), "", lambda x, dst: np.log(x), 0),
        ("vsqrt", (F16, F32), "", lambda x, dst: x**0.5, 0),
        ("vrec", (F16, F32), "", lambda x, dst: 1 / x, 2**-8),
        ("vrsqrt", (F16, F32), "", lambda x, dst: x**-0.5, 2**-8),
        ("vrelu", (F16,), "", lambda x, dst: x * (x > 0), 0),
        ("vadds", (F16, F32), "(half)1.5e+00f,", lambda x, dst: x + 1.5, 0),
        ("vmuls", (F16, F32), "-3,", lambda x, dst: x * -3, 0),
        ("vaxpy", (F16, F32), "0.25f,", lambda x, dst: dst + x / 4, 0),
    )
)
def check_unary_operation(name, dtype, scalar_operand, reference_function, tolerance):
    x, dst = (
        generate_values(1024, dtype, min_value=0.1 if name in ("vln", "vsqrt", "vrsqrt") else -8),
        generate_values(1024, dtype, 1),
    )
    for mask in MASKS:
        write_indices, read_indices, expected = (
            compute_element_indices(dtype, mask, 3, 2, 17),
            compute_element_indices(dtype, mask, 3, 3, 2),
            dst.astype(float),
        )
        expected[write_indices] = reference_function(x[read_indices].astype(float), expected[write_indices])
        result = emulate_body_in_ub(
            f"{format_set_mask(mask)} {name}(d, x, {scalar_operand} 3, 2, 3, 17, 2);", d=dst, x=x
        )["d"]
        assert_arrays_close(result, expected, tolerance)
        if tolerance:
            assert all(math.frexp(value)[0] * 256 % 1 == 0 for value in result[write_indices].ravel())


@register_cases("int16", "uint16")
def check_bitwise_not(dtype):
    x = generate_values(128, dtype)
    assert_arrays_equal(emulate_body_in_ub("vnot(x, x, 1, 1, 1, 8, 8);", x=x)["x"], -1 - x.astype(int))


@register_cases(F16, F32, "uint16", "int32", "uint32")
def check_vector_dup(dtype):
    expected = (dst := generate_values(512, dtype)).copy()
    expected[compute_element_indices(dtype, SPARSE_MASK, 2, 1, 9)] = 77
    assert_arrays_equal(
        emulate_body_in_ub(f"{format_set_mask(SPARSE_MASK)} vector_dup(d, 77, 2, 0, 0, 9, 0);", d=dst)["d"], expected
    )


BINARY_OPERATIONS = [
    ("vadd", (F16, F32, "int32"), operator.add),
    ("vsub", (F16, F32, "int32"), operator.sub),
    ("vmul", (F16, F32, "int32"), operator.mul),
    ("vmax", (F16, F32, "int32"), np.maximum),
    ("vmin", (F16, F32, "int32"), np.minimum),
    ("vdiv", (F16, F32), operator.truediv),
]


@register_cases(
    *expand_dtypes(*BINARY_OPERATIONS, ("vand", ("int16", "uint16"), operator.and_), ("vor", ("uint16",), operator.or_))
)
def check_binary_operation(name, dtype, reference_function):
    a, b, dst = (generate_values(1024, dtype, seed) for seed in range(3))
    for mask in MASKS:
        expected = dst.copy()
        expected[compute_element_indices(dtype, mask, 3, 2, 16)] = reference_function(
            a[compute_element_indices(dtype, mask, 3, 1, 9)], b[compute_element_indices(dtype, mask, 3, 0, 1)]
        )
        assert_arrays_equal(
            emulate_body_in_ub(f"{format_set_mask(mask)} {name}(d, a, b, 3, 2, 1, 0, 16, 9, 1);", d=dst, a=a, b=b)["d"],
            expected,
        )


@register_cases(
    *(
        (name, reference_function, special_bit_pattern)
        for name, _, reference_function in BINARY_OPERATIONS
        for special_bit_pattern in (0, 0x7C00, 0x7E00, 0xFE00)
    )
)
def check_float16_bit_patterns_at_max_repeat(name, reference_function, special_bit_pattern):
    a, b = (generate_values(128 * 255, "uint16", seed).view(F16) for seed in range(2))
    a[np.isnan(a)], b[np.isnan(b)] = 0, -0.0
    a.view("uint16")[::97] = special_bit_pattern
    with np.errstate(all="ignore"):
        assert_arrays_equal(
            emulate_body_in_ub(f"{name}(a, a, b, 255, 1, 1, 1, 8, 8, 8);", a=a, b=b)["a"], reference_function(a, b)
        )


@register_cases(*expand_dtypes(*BINARY_OPERATIONS[:5]))
def check_accumulation_in_src1(name, dtype, reference_function):
    x, initial_values = generate_values(128 * 41, dtype, min_value=0.7, max_value=1.3), generate_values(128, dtype, 1)
    for mask in MASKS:
        expected, element_indices = initial_values.copy(), compute_element_indices(dtype, mask, 41, 1, 8)
        for repeat_indices in element_indices:
            expected[element_indices[0]] = reference_function(x[repeat_indices], expected[element_indices[0]])
        assert_arrays_equal(
            emulate_body_in_ub(
                f"{format_set_mask(mask)} {name}(t, x, t, 41, 1, 1, 1, 0, 8, 0);", t=initial_values, x=x
            )["t"],
            expected,
        )


@register_cases()
def check_last_repeat_overwrites_destination():
    x = generate_values(384, F16)
    assert_arrays_equal(emulate_body_in_ub("vabs(d, x, 3, 1, 1, 0, 8);", d=x[:128], x=x)["d"], abs(x[256:]))


@register_cases(
    *expand_dtypes(
        ("vmla", (F16, F32), lambda dst, a, b: a * b + dst),
        ("vmadd", (F16, F32), lambda dst, a, b: a * dst + b),
        ("vmaddrelu", (F16, F32), lambda dst, a, b: (a * dst + b).clip(0)),
    )
)
def check_multiply_add(name, dtype, reference_function):
    dst, a, b = (generate_values(256, dtype, seed) for seed in range(3))
    result = emulate_body_in_ub(f"{name}(d, a, b, {dst.nbytes // 256}, 1, 1, 1, 8, 8, 8);", d=dst, a=a, b=b)["d"]
    assert_arrays_close(result, reference_function(*(operand.astype(float) for operand in (dst, a, b))))


@register_cases()
def check_transpose():
    x = generate_values((16, 16), "uint16")
    assert_arrays_equal(emulate_body_in_ub("vtranspose(x, x);", x=x)["x"], x.T)


def format_address_register(register_index, pointer_name, block_indices, elements_per_block=16):
    addresses = ", ".join(
        f"(uint64_t)({pointer_name} + {block_index * elements_per_block})" for block_index in block_indices
    )
    return f"uint64_t va{register_index}[8] = {{{addresses}}}; set_va_reg_sb(VA{register_index}, va{register_index});"


@register_cases(*expand_dtypes(*BINARY_OPERATIONS))
def check_scatter_arithmetic(name, dtype, reference_function):
    elements_per_block, type_suffix = 32 // np.dtype(dtype).itemsize, {F16: "f16", F32: "f32", "int32": "s32"}[dtype]
    dst, a, b = (generate_values((32, elements_per_block), dtype, seed) for seed in range(3))
    block_indices = [[14, 0, 2, 4, 12, 10, 8, 6], [3, 1, 4, 1, 5, 9, 2, 6], [7, 6, 5, 4, 3, 2, 1, 0]]
    setup_code = "".join(
        format_address_register(
            register_index, "dab"[register_index], block_indices[register_index], elements_per_block
        )
        for register_index in range(3)
    )
    expected = dst.copy()
    for repeat_index, (block, lane) in itertools.product(range(2), np.ndindex(8, elements_per_block)):
        if SPARSE_MASK >> block * elements_per_block + lane & 1:
            operands = a[[block_indices[1][block] + 10 * repeat_index], lane], b[[block_indices[2][block]], lane]
            expected[block_indices[0][block] + repeat_index, lane] = reference_function(*operands)[0]
    body = f"{setup_code} {format_set_mask(SPARSE_MASK)} scatter_{name}({type_suffix}, VA0, VA1, VA2, 2, 1, 10, 0);"
    assert_arrays_equal(emulate_body_in_ub(body, d=dst, a=a, b=b)["d"], expected)


@register_cases()
def check_scatter_transpose():
    x = generate_values((16, 32), F16)
    setup_code = (
        format_address_register(0, "d", range(8))
        + format_address_register(1, "d", range(8, 16))
        + format_address_register(2, "x", range(0, 16, 2))
        + format_address_register(3, "x", range(16, 32, 2))
    )
    assert_arrays_equal(
        emulate_body_in_ub(f"{setup_code} scatter_vnchwconv_b16(VA0, VA2, 2, 16, 1);", d=np.zeros((32, 16), F16), x=x)[
            "d"
        ],
        x.T,
    )


def run_conversion(name, x, dtype, mask=MASKS[0], setup_code=""):
    """Run the conversion `name` for two contiguous repeats. Return the enabled lanes of the source and the result."""
    max_itemsize = max(x.itemsize, np.dtype(dtype).itemsize)
    dst_repeat_stride, src_repeat_stride, x = (
        8 * np.dtype(dtype).itemsize // max_itemsize,
        8 * x.itemsize // max_itemsize,
        np.resize(x, 512 // max_itemsize),
    )
    body = f"{setup_code} {format_set_mask(mask)} {name}(d, x, 2, 1, 1, {dst_repeat_stride}, {src_repeat_stride});"
    result, element_indices = (
        emulate_body_in_ub(body, d=np.full(len(x), 99, dtype), x=x)["d"],
        compute_element_indices(dtype, mask, 2, 1, dst_repeat_stride, 256 // max_itemsize),
    )
    assert (np.delete(result, element_indices) == 99).all()
    return x[element_indices.ravel()], result[element_indices.ravel()]


DTYPES_BY_SUFFIX = {"f16": F16, "f32": F32, "s32": "int32", "s8": "int8", "u8": "uint8"}
ROUNDING_FUNCTIONS = {"": round, "r": round, "f": math.floor, "c": math.ceil, "z": math.trunc}
ROUNDING_FUNCTIONS["a"] = lambda x: math.copysign(math.floor(abs(x) + 0.5), x)


@register_cases(
    *itertools.product(["f16"], ["s8", "u8"], ["", *"afcz"]), *itertools.product(["f16", "f32"], ["s32"], "rafcz")
)
def check_conversion_to_integer(source_suffix, target_suffix, rounding_suffix):
    x = np.array(
        [0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.49, 7.7, -7.7, 300, -300, np.inf, -np.inf, np.nan, 0],
        DTYPES_BY_SUFFIX[source_suffix],
    )
    x, result = run_conversion(
        f"vconv_{source_suffix}2{target_suffix}{rounding_suffix}", x, DTYPES_BY_SUFFIX[target_suffix]
    )
    limits = np.iinfo(DTYPES_BY_SUFFIX[target_suffix])
    assert_arrays_equal(
        result,
        [
            ROUNDING_FUNCTIONS[rounding_suffix](min(max(value, limits.min), limits.max)) if value == value else 0
            for value in x.tolist()
        ],
    )


@register_cases(("f32", "f16"), ("f16", "f32"), ("s32", "f32"), ("s8", "f16"), ("u8", "f16"))
def check_conversion_to_float(source_suffix, target_suffix):
    for mask in MASKS:
        x, result = run_conversion(
            f"vconv_{source_suffix}2{target_suffix}",
            generate_values(256, DTYPES_BY_SUFFIX[source_suffix]),
            DTYPES_BY_SUFFIX[target_suffix],
            mask,
        )
        assert_arrays_equal(result, x)


@register_cases()
def check_round_to_odd_and_dequantization():
    x = np.array([1, 1 + 2**-12, 1 + 2**-10 + 2**-11, -1 - 2**-9 - 2**-20, 1e9, np.inf, np.nan, 1e-20], F32)
    expected = [1, 1 + 2**-10, 1 + 2**-10, -1 - 3 * 2**-10, 65504, np.inf, np.nan, 2**-24]
    assert_arrays_equal(run_conversion("vconv_f322f16o", x, F16)[1][:8], expected)
    x, result = run_conversion(
        "vconv_deq", np.arange(-9000, 9000, 131, "int32"), F16, setup_code="set_deqscale((half)0.25);"
    )
    assert_arrays_equal(result, x / 4)


@register_cases(*itertools.product(["eq", "ne", "lt", "le", "gt", "ge"], [F16, F32]))
def check_compare_and_select(comparison, dtype):
    lane_count = 256 // np.dtype(dtype).itemsize
    a, b = (generate_values(2 * lane_count, dtype, seed, -2, 2).round() for seed in range(2))
    a[5] = np.nan
    predicate, strides = getattr(operator, comparison)(a, b), "1, 1, 1, 8, 8, 8"
    body = f"""vcmp_{comparison}(a, b, 1, {strides}); vsel(d, a, b, 2, {strides}); get_cmpmask(m);
               set_vector_mask(0, 1); vcmpv_{comparison}(bits, a, b, 2, {strides});"""
    result = emulate_body_in_ub(body, a=a, b=b, d=a * 0, m=np.zeros(32, "uint8"), bits=np.zeros(32, "uint8"))
    assert_arrays_equal(result["d"], np.where(np.tile(predicate[:lane_count], 2), a, b))
    for name, bit_count in (("m", lane_count), ("bits", 2 * lane_count)):
        assert_arrays_equal(
            predicate[:bit_count], [result[name][lane // 8] >> lane % 8 & 1 for lane in range(bit_count)]
        )


@register_cases()
def check_dropout():
    x, mask_bytes = generate_values(128, F16), generate_values(32, "uint8")
    result = emulate_body_in_ub(
        "set_cmpmask(m + 16); vsel(x, x, z, 1, 1, 1, 0, 8, 8, 0);", x=x, m=mask_bytes, z=np.zeros(16, F16)
    )
    assert_arrays_equal(result["x"], [x[lane] * (mask_bytes[16 + lane // 8] >> lane % 8 & 1) for lane in range(128)])


def compute_tree_sum(values):
    return (
        values[0]
        if len(values) == 1
        else compute_tree_sum(values[: len(values) // 2]) + compute_tree_sum(values[len(values) // 2 :])
    )


@register_cases(*itertools.product([F16, F32], MASKS))
def check_lane_sum(dtype, mask):
    x, expected = generate_values((3, 256 // np.dtype(dtype).itemsize), dtype), np.ones(16, dtype)
    expected[1:7:2] = [compute_tree_sum([value * (mask >> lane & 1) for lane, value in enumerate(row)]) for row in x]
    assert_arrays_equal(
        emulate_body_in_ub(f"{format_set_mask(mask)} vcadd(d + 1, x, 3, 2, 1, 8);", d=np.ones(16, dtype), x=x)["d"],
        expected,
    )


@register_cases(*itertools.product([("vcmax", max), ("vcmin", min)], MASKS))
def check_lane_extremum(instruction, mask):
    (name, find_extremum), x = instruction, generate_values((3, 128), F16).round()
    x[2, [16, 32, 33]] = np.nan
    result = emulate_body_in_ub(f"{format_set_mask(mask)} {name}(d + 2, x, 3, 2, 1, 8);", d=np.zeros(16, F16), x=x)["d"]
    for repeat_index, row in enumerate(x):
        enabled_lanes = [lane for lane in range(128) if mask >> lane & 1]
        lane = next(
            (lane for lane in enabled_lanes if np.isnan(row[lane])), find_extremum(enabled_lanes, key=row.__getitem__)
        )
        assert_arrays_equal(result[2 + 4 * repeat_index], row[lane])
        assert result.view("uint16")[3 + 4 * repeat_index] == lane


@register_cases(*itertools.product([("vcgadd", None), ("vcgmax", max), ("vcgmin", min)], MASKS))
def check_block_reduction(instruction, mask):
    (name, find_extremum), x, expected = instruction, generate_values((2, 8, 16), F16), np.full((4, 8), 99, F16)
    for repeat_index, block in np.ndindex(2, 8):
        if (lane_mask := np.array([mask >> 16 * block + lane & 1 for lane in range(16)], bool)).any():
            expected[1 + 2 * repeat_index, block] = (
                find_extremum(x[repeat_index, block, lane_mask])
                if find_extremum
                else compute_tree_sum(x[repeat_index, block] * lane_mask)
            )
    assert_arrays_equal(
        emulate_body_in_ub(f"{format_set_mask(mask)} {name}(d + 8, x, 2, 2, 1, 8);", d=np.full((4, 8), 99, F16), x=x)[
            "d"
        ],
        expected,
    )


@register_cases()
def check_strided_burst_copies():
    x, expected = generate_values((16, 32), "uint8"), np.zeros((16, 32), "uint8")
    body = f"""__cbuf__ uint8_t* l1 = (__cbuf__ uint8_t*)64;
        copy_gm_to_cbuf(l1, x_gm + 3, 0, 2, 2, 1, 0, PAD_NONE);
        copy_ubuf_to_cbuf(l1 + 128, x, 0, 2, 1, 4, 0); {BARRIER_ALL}
        copy_cbuf_to_ubuf(d, l1, 0, 3, 2, 0, 1); copy_ubuf_to_ubuf(d + 320, x + 32, 0, 2, 1, 2, 3);"""
    expected[[0, 1, 3, 4]] = x.ravel()[3:163].reshape(5, 32)[[0, 1, 3, 4]]
    expected[[6, 7, 10, 14]] = x[[0, 5, 1, 4]]
    assert_arrays_equal(emulate_body_in_ub(body, d=x * 0, x=x)["d"], expected)


@register_cases(
    ("set_atomic_add_open();", "set_atomic_add_close();"),
    ("set_ctrl(get_ctrl() | (1ULL << 60));", "set_ctrl(get_ctrl() & 0xcfffffffffffffff);"),
)
def check_atomic_add(enable_statement, disable_statement):
    x, atomic_sum, copy_destination = np.arange(32, dtype=F32), np.ones(8, F32), np.ones(32, F32)
    listing = f"""void k(__gm__ float* x, __gm__ float* atomic_sum, __gm__ float* copy_destination) {{
        __ubuf__ float* u = 0; copy_gm_to_ubuf(u, x + 8 * block_idx, 0, 1, 1, 0, 0); {BARRIER_ALL}
        {enable_statement} copy_ubuf_to_gm(atomic_sum, u, 0, 1, 1, 0, 0);
        copy_ubuf_to_gm(atomic_sum, u, 0, 1, 1, 0, 0); {disable_statement}
        copy_ubuf_to_gm(copy_destination + 8 * block_idx, u, 0, 1, 1, 0, 0); }}"""
    _reports.append(tx.emulate(listing, [x, atomic_sum, copy_destination], cores=4))
    assert_arrays_equal(atomic_sum, 1 + 2 * x.reshape(4, 8).sum(0))
    assert_arrays_equal(copy_destination, x)


@register_cases(
    ("NONE", F32, F32),
    ("NONE_RELU", F16, F16),
    ("F32toF16_NONE", F32, F16),
    ("F32toF16_RELU", F32, F16),
    ("S32toF16_NONE", "int32", F16),
    ("F16toF32_NONE", F16, F32),
)
def check_converting_copy(conversion_mode, source_dtype, target_dtype):
    x, expected = (
        generate_values((3, 256), F32, min_value=-900, max_value=900).astype(source_dtype),
        np.zeros(1024, target_dtype),
    )
    body = f"""__cc__ {C_NAMES[source_dtype]}* c = 0; copy_matrix_ubuf_to_cc(c, x, 0, 3, 1, 0, 1, CRMODE_NONE);
        pipe_barrier(PIPE_V); copy_matrix_cc_to_ubuf(d, c, 0, 2, 1, 3, 1, CRMODE_{conversion_mode});"""
    second_burst_start = 256 + 32 // expected.itemsize
    expected[:256], expected[second_burst_start : second_burst_start + 256] = x[0], x[2]
    assert_arrays_equal(
        emulate_body_in_ub(body, d=expected * 0, x=x)["d"], expected.clip(0) if "RELU" in conversion_mode else expected
    )


def pack_fractals(matrix, fractal_width, axis_order):
    padded_matrix = np.pad(matrix, [(0, -len(matrix) % 16), (0, -matrix.shape[1] % fractal_width)], constant_values=77)
    return (
        padded_matrix.reshape(-1, 16, padded_matrix.shape[1] // fractal_width, fractal_width)
        .transpose(axis_order)
        .copy()
    )


def unpack_product(c, m, n):
    return c.reshape(-(-n // 16), -1, 16).transpose(1, 0, 2).reshape(-1, n + -n % 16)[:m, :n]


@register_cases(
    *itertools.product(
        [
            (F16, F16, F16),
            (F32, F16, F16),
            ("int32", "int8", "int8"),
            ("int32", "uint8", "int8"),
            ("uint32", "uint8", "uint8"),
        ],
        [(32, 64, 48), (19, 37, 21)],
    )
)
def check_matmul(dtypes, extents):
    (m, k, n), (c_name, a_name, b_name) = extents, (C_NAMES[name] for name in dtypes)
    a, b = (
        generate_values(shape, dtype, 1, -3, 3).round() for shape, dtype in (((m, k), dtypes[1]), ((k, n), dtypes[2]))
    )
    packed_a, packed_b = (
        pack_fractals(a, 32 // a.itemsize, (0, 2, 1, 3)),
        pack_fractals(b.T, 32 // b.itemsize, (2, 0, 1, 3)),
    )
    dst = np.zeros((m + -m % 16) * (n + -n % 16), dtypes[0])
    body = f"""__ca__ {a_name}* l0a = 0; __cb__ {b_name}* l0b = 0; __cc__ {c_name}* c = 0;
        load_gm_to_ca(l0a, a_gm, 0, {packed_a.nbytes // 512}, 1, 0);
        load_gm_to_cb(l0b, b_gm, 0, {packed_b.nbytes // 512}, 1, 0);
        set_flag(PIPE_MTE2, PIPE_M, EVENT_ID3); wait_flag(PIPE_MTE2, PIPE_M, (event_t)3);
        mad(c, l0a, l0b, {m}, {k}, {n}, 1); pipe_barrier(PIPE_M); mad(c, l0a, l0b, {m}, {k}, {n}, 0);
        mad(c, l0a, l0b, {m}, 0, {n}, 1); {BARRIER_ALL}
        copy_matrix_cc_to_ubuf(d, c, 0, 1, {dst.size // 256}, 0, 0, CRMODE_NONE);"""
    assert_arrays_equal(
        unpack_product(emulate_body_in_ub(body, d=dst, a=packed_a, b=packed_b)["d"], m, n),
        2 * a.astype(int) @ b.astype(int),
    )


def run_cube_matmul(loads, x, k):
    """Return the product of the 16 x `k` and `k` x 16 float16 matrices that `loads` read from `x` in L1."""
    body = f"""__ca__ half* a = 0; __cb__ half* b = 0; __cc__ float* c = 0; __cbuf__ half* l1 = 0;
        copy_ubuf_to_cbuf(l1, x, 0, 1, {x.size // 16}, 0, 0); {BARRIER_ALL} {loads} {BARRIER_ALL}
        mad(c, a, b, 16, {k}, 16, 1); {BARRIER_ALL} copy_matrix_cc_to_ubuf(d, c, 0, 1, 1, 0, 0, 0);"""
    return emulate_body_in_ub(body, d=np.zeros((16, 16), F32), x=x)["d"]


@register_cases()
def check_strided_and_transposed_load():
    x = generate_values((6, 16, 16), F16).round()
    result = run_cube_matmul("load_cbuf_to_ca(a, l1, 1, 2, 3, 0, 0); load_cbuf_to_cb(b, l1, 0, 2, 2, 0, 1);", x, 32)
    assert_arrays_equal(result, x[1] @ x[0] + x[4] @ x[2])


@register_cases()
def check_img2col_to_cube_operands():
    x, fields = generate_values((1, 17, 16), F16).round(), "l1, 0, 0, 0, 0, 0, 1, 1, 2, 1, 1, 1, 1, 0, 2, 0"
    loads = f"set_fmatrix(17 | 1 << 16); img2col_cbuf_to_ca(a, {fields}); img2col_cbuf_to_cb(b, {fields});"
    windows = np.hstack([x[0, :16], x[0, 1:]]).astype(F32)
    assert_arrays_equal(run_cube_matmul(loads, x, 32), windows @ windows.T)


@register_cases(0, 1)
def check_img2col(repeat_mode):
    x, repeat_count = generate_values((2, 13, 9, 16), F16), 3 if repeat_mode else 8
    padded_input = np.pad(x, [(0, 0), (2, 0), (1, 2), (0, 0)], constant_values=1.0)
    window_origins = [(row, column) for row in range(0, 13, 1) for column in range(0, 10, 2)][1:]
    taps = list(np.ndindex(2, 2, 3))[4:]
    body = f"""__cbuf__ half* l1 = 0; copy_ubuf_to_cbuf(l1, x, 0, 1, {x.size // 16}, 0, 0); {BARRIER_ALL}
        set_fmatrix(0x00020201000d0009); set_padding(0x3c00);
        img2col_cbuf_to_ub(d, l1, 1, 1, 1, -2, 0, 2, 1, 3, 2, 1, 2, 2, {repeat_mode}, {repeat_count}, 0);"""
    expected = np.zeros((16, 16, 16), F16)
    for repeat_index, i in np.ndindex(repeat_count, 16):
        (plane, tap_row, tap_column), (row, column) = (
            (taps[0], window_origins[16 * repeat_index + i]) if repeat_mode else (taps[repeat_index], window_origins[i])
        )
        expected[2 * repeat_index, i] = padded_input[plane, row + 2 * tap_row, column + tap_column]
    assert_arrays_equal(emulate_body_in_ub(body, d=expected * 0, x=x)["d"], expected)


@register_cases()
def check_proposal_fields():
    proposals, x, blocks = generate_values((32, 8), F16), generate_values(32, F16, 1), generate_values((16, 16), F16, 2)
    body = """vextract(e, p, 2ULL << 56 | 1 << 16); pipe_barrier(PIPE_V); vconcat(p, x, 2ULL << 56 | 4 << 16);
              vmergech(m, blocks, 2ULL << 56);"""
    result = emulate_body_in_ub(body, p=proposals, x=x, e=x, blocks=blocks, m=np.zeros((16, 4), F16))
    assert_arrays_equal(result["e"], proposals[:, 1])
    assert_arrays_equal(result["p"], np.column_stack([proposals[:, :4], x, proposals[:, 5:]]))
    assert_arrays_equal(result["m"], blocks[:, :4])


def generate_proposals(proposal_count):
    proposals = generate_values((proposal_count, 8), F16, max_value=3, min_value=-3)
    proposals[:, 4] = proposals[:, 4].round()
    proposals[[3, 9, 11, 12], 4] = np.nan, -np.nan, np.inf, -np.inf
    return proposals


def sort_proposals_by_descending_score(proposals):
    return np.array(sorted(proposals, key=lambda row: (0, 0) if np.isnan(row[4]) else (1, -row[4])))


@register_cases()
def check_sort_and_merge():
    proposals = generate_proposals(128)
    body = """vbitsort(s, p, 8ULL << 56); pipe_barrier(PIPE_V);
              __ubuf__ half* lists[4] = {s, s + 128, s + 256, s + 384};
              vmrgsort4(d, lists, 2, 16, 16, 16, 16, 0, 15);"""
    result = emulate_body_in_ub(body, p=proposals, s=proposals, d=proposals)
    assert_arrays_equal(
        result["s"], np.vstack([sort_proposals_by_descending_score(group) for group in np.split(proposals, 8)])
    )
    assert_arrays_equal(
        result["d"], np.vstack([sort_proposals_by_descending_score(group) for group in np.split(proposals, 2)])
    )


@register_cases(0, 1)
def check_merge_of_unequal_length_lists(stop_on_exhaust):
    proposals = generate_proposals(16)
    proposals[:10, 4] = 9, 5, 1, 7, 5, 8, 6, 4, 3, 2
    body = f"""uint64_t lists[4] = {{(uint64_t)p, (uint64_t)(p + 24), (uint64_t)(p + 40)}};
               vmrgsort4(d + 8, lists, 1, 3, 2, 5, 99, {stop_on_exhaust}, 7);"""
    expected, merged_count = np.zeros_like(proposals), 6 if stop_on_exhaust else 10
    expected[1 : 1 + merged_count] = sort_proposals_by_descending_score(proposals[:10])[:merged_count]
    assert_arrays_equal(emulate_body_in_ub(body, p=proposals, d=np.zeros_like(proposals))["d"], expected)


@register_cases(("", 1), ("set_rpn_offset(0);", 0))
def check_areas_and_intersections(setup_code, offset):
    proposals = generate_values((48, 8), F16, min_value=0, max_value=12).round()
    proposals[:, 2:4] += proposals[:, :2]
    body = f"""{setup_code} vrpac(area, p, 3ULL << 56); pipe_barrier(PIPE_V);
               vaadd(sums, area, area + 32, 2ULL << 56); viou(intersections, p, p + 256, 2ULL << 56);"""
    result = emulate_body_in_ub(
        body,
        p=proposals,
        area=proposals[:, 0],
        sums=np.zeros((2, 16, 16), F16),
        intersections=np.zeros((2, 16, 16), F16),
    )
    areas = [(x2 - x1 + offset) * (y2 - y1 + offset) for x1, y1, x2, y2 in proposals[:, :4]]
    assert_arrays_equal(result["area"], areas)
    for repeat_index, j, i in np.ndindex(2, 16, 16):
        a, b = proposals[16 * repeat_index + i], proposals[32 + j]
        side_lengths = [max(0, min(a[axis + 2], b[axis + 2]) - max(a[axis], b[axis]) + offset) for axis in (0, 1)]
        assert result["intersections"][repeat_index, j, i] == side_lengths[0] * side_lengths[1]
        assert result["sums"][repeat_index, j, i] == areas[16 * repeat_index + i] + areas[32 + j]


@register_cases()
def check_suppression():
    overlap_matrix = np.random.default_rng(3).random((48, 48)) < 0.05
    suppression_flags = []
    for j in range(48):
        suppression_flags.append(any(overlap_matrix[j, i] and not suppression_flags[i] for i in range(j)))
    overlap_bitmasks = (
        (overlap_matrix.reshape(3, 16, 3, 16) @ (1 << np.arange(16))).transpose(0, 2, 1).astype("uint16", order="C")
    )
    body = """for (int g = 0; g < 3; ++g) {
        set_rpn_cor_ir(0); rpn_cor(m + 48 * g, suppressed, (uint64_t)g << 56 | 1ULL << 32 | 1 << 16);
        rpn_cor_diag(suppressed + 16 * g, m + 64 * g); pipe_barrier(PIPE_V); }"""
    assert 8 < sum(suppression_flags) < 40
    assert_arrays_equal(
        emulate_body_in_ub(body, m=overlap_bitmasks, suppressed=np.full(48, 7, "uint16"))["suppressed"],
        suppression_flags,
    )


@cache
def run_case(case_index):
    """Run `CASES[case_index]` and return the names of the instructions that it executed."""
    check_function, parameters = CASES[case_index]
    _reports.clear()
    check_function(*parameters)
    return {name for report in _reports for name in report.instructions}


def format_case_id(case_index):
    check_function, parameters = CASES[case_index]
    return "-".join(
        [
            check_function.__name__,
            *(parameter for parameter in parameters if isinstance(parameter, str) and parameter.isalnum()),
        ]
    )


@pytest.mark.parametrize("case_index", range(len(CASES)), ids=format_case_id)
def test_intrinsic_matches_reference(case_index):
    assert run_case(case_index)


def test_cases_cover_all_intrinsics():
    assert set().union(*map(run_case, range(len(CASES)))) == set(INSTRUCTIONS)
