"""The emulator's listing language, array arguments and report."""

import json
import re
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest

import texpr as tx
from tests.support import ROOT
from texpr.codegen.davinci.instructions import INSTRUCTIONS
from texpr.codegen.davinci.machine import C_NAMES

AKG_STYLE_LISTING = """\
#ifdef __CCE_KT_TEST__
#define __aicore__
#else
#define __aicore__ [aicore]
#endif

extern "C"  __global__ __aicore__ void double_kernel0(__gm__ half* __restrict__ x, __gm__ half* __restrict__ y) {
set_vector_mask((uint64_t)-1, (uint64_t)-1);
__ubuf__   half* x_local_UB = (__ubuf__  half *)(0);
  int32_t reg0[1] __attribute__((aligned(8))) = {0};
  for (int32_t cc0 = 0; cc0 < 2; ++cc0) {  /* two "tiles" */
    /// \\param Insn_name dma_copy
    /// \\code
    copy_gm_to_ubuf(((__ubuf__ half *)x_local_UB + cc0 * 128), ((__gm__ half *)x + (cc0 * 128)), 0, 1, 8, 0, 0);
    /// \\endcode
  }
  set_flag(PIPE_MTE2, PIPE_V, EVENT_ID0);
  wait_flag(PIPE_MTE2, PIPE_V, (event_t)0);
  vmuls((__ubuf__ half *)x_local_UB, (__ubuf__ half *)x_local_UB, (half)2.000000e+00f, (uint8_t)2, 1, 1, 8, 8);
  set_flag(PIPE_V, PIPE_MTE3, EVENT_ID0);
  wait_flag(PIPE_V, PIPE_MTE3, EVENT_ID0);
  copy_ubuf_to_gm((__gm__ half *)y + reg0[0], (__ubuf__ half *)x_local_UB, 0, 1, 16, 0, 0);
  pipe_barrier(PIPE_ALL);
  uint64_t status[1] = {0};
  status[0] = (get_status() << 32) >> 32;
  if (status[0] & 0x5B8) {
    uint64_t *record = (uint64_t *)get_imm(0x40000);
    record[0] = 0xFFFFFFFFFFFFFFFF;
    record[1] = block_idx;
  }
}
"""


def run_doubling_kernel(listing=AKG_STYLE_LISTING):
    x, y = np.arange(256, dtype="float16"), np.zeros(256, "float16")
    report = tx.emulate(listing, [x, y])
    np.testing.assert_array_equal(y, 2 * x)
    return report


def test_akg_style_listing_accepts_bom_tabs_and_crlf():
    reformatted_listing = "\ufeff" + AKG_STYLE_LISTING.replace("  ", "\t").replace("\n", " \r\n").rstrip()
    assert run_doubling_kernel(reformatted_listing).spans == run_doubling_kernel().spans


def evaluate_expression(expression, dtype, setup_code=""):
    y = np.zeros(1, dtype)
    tx.emulate(f"void k(__gm__ {C_NAMES[dtype]}* y) {{ {setup_code} y[0] = {expression}; }}", [y])
    return y[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-7 / 2 * 100 + -7 % 2 * 10 + 7 % -2", -309),
        ("2147483647 + 1", -(2**31)),
        ("2147483648 + 1", 2**31 + 1),
        ("0xffffffff + 1", 0),
        ("9223372036854775807LL * 2", -2),
        ("(uint8_t)200 + (uint8_t)100", 300),
        ("(int8_t)200", -56),
        ("(-1 < 1u) * 2 + (-1L < 1u)", 1),
        ("(uint64_t)-1 >> 60", 15),
        ("-16 >> 2", -4),
        ("1 << 31", -(2**31)),
        ("~0u ^ 010 | 1 & 3", 2**32 - 9),
        ("!5 + !0 + (bool)7 + true", 3),
        ("(0 && 1 / 0) + (2 || 1 / 0) + (1 ? 4 : 1 / 0)", 5),
        ("1 ? -1 : 0u", 2**32 - 1),
        ("(int32_t)-2.9f + (int8_t)1e9 + (uint8_t)-5.0 + (int32_t)NAN", 125),
        ("(int64_t)INFINITY", 2**63 - 1),
        ("(half)2048 + (half)1", 2048),
        ("(half)2048 + 1.0f", 2049),
        ("(bfloat16_t)256 + (bfloat16_t)1", 256),
        ("(float)0x1000001000000001LL", 2**60 + 2**37),
        ("0x1.8p1f * 2", 6),
        ("min(3, -4) + max(2u, 7u) + abs(-10)", 13),
        ("(max(NAN, 1) != max(1, NAN)) + (min(1, NAN) == 1) + (min(NAN, 1) == 1)", 1),
        ("floor(-1.5f) * 1000 + ceil(1.2) * 100 + rint((half)2.5) * 10 + sqrt(9.0f)", -1777),
        ("fma(4097.0f, 4097.0f, -16785408.0f) + fma(134217729.0, 134217729.0, -18014398777917440.0)", 2),
        ("fma(4097.0f, 4097.0f, 1e-30f)", 16785410),
        ("as_uint16((half)1) + as_int16(-(half)0)", 0x3C00 - 0x8000),
        ("as_float(0x40400000) + as_half(0x4000) + as_double(as_int64(4.0))", 9),
        ("as_uint32(1.0f / 0) + as_int32(0.0f) + as_uint64(0.0)", 0x7F800000),
        ("(uint64_t)((__ubuf__ float*)64 + 3) + sizeof(half)", 78),
        ("&y[5] - (y + 1)", 4),
    ],
)
def test_scalar_arithmetic_follows_c_semantics(expression, expected):
    assert evaluate_expression(expression, "int64") == expected


def test_statements_follow_c_semantics():
    setup_code = """
        int square_sum = 0, squares[5] = {9}; const int last_index = 4; uint8_t byte = 250;
        for (int i = 0;; i++) { if (i == 2) continue; else if (i > last_index) break; squares[i] += i * i; }
        int i = 0;
        while (i < 5) { int square_sum = 1000; { square_sum = 0; } i += square_sum + 1; }
        do square_sum += squares[--i]; while (i);
        squares[i++] <<= 1; byte += 10;"""
    assert (
        evaluate_expression("square_sum * 1000 + squares[0] * 10 + i + byte; return; y[0] = 0", "int32", setup_code)
        == 35185
    )


@pytest.mark.parametrize("dtype", C_NAMES)
def test_scalar_moves_are_bit_exact(dtype):
    c_name, numpy_dtype = C_NAMES[dtype], np.dtype(getattr(ml_dtypes, dtype, dtype))
    byte_patterns = [0, 1] if dtype == "bool" else [0x01, 0x7C, 0x81, 0x7F, 0x01, 0x00, 0xF0, 0x7F] * 2 + [0xFF] * 8
    x = np.array(byte_patterns, "uint8").view(numpy_dtype)
    y = np.zeros_like(x)
    body = f"""__ubuf__ {c_name}* u = 0;
        for (int i = 0; i < {len(x)}; ++i) {{ {c_name} v = x[i]; *(u + i) = v; y[i] = u[i]; }}"""
    report = tx.emulate(f"void k(__gm__ {c_name}* x, __gm__ {c_name}* y) {{ {body} }}", [x, y])
    assert (y.tobytes(), report.scalar_accesses, report.cycles) == (x.tobytes(), 4 * len(x), 208 * len(x))


def test_kernels_run_in_order_and_share_only_global_memory():
    listing = r"""
        __gm__ int32_t partial_sums[4];
        __gm__ const uint8_t bytes[] = "\x01\x00" /* "no" */
                                       "\0\0" "A\n"; __gm__ const int16_t offsets[4] = {-3, 2 * 4};
        void write_partial_sums(__gm__ int32_t* y) {
            partial_sums[block_idx] = block_idx + *(__gm__ int32_t*)bytes; y += 1;
        }
        void read_partial_sums(__gm__ int32_t* y) {
            y[block_idx] = partial_sums[3 - block_idx] * 1000 + bytes[4 + block_idx % 2] + offsets[block_idx];
        }"""
    y = np.zeros(4, "int32")
    assert tx.emulate(listing, [y], cores=4).cycles == 600
    assert y.tolist() == [4062, 3018, 2065, 1010]
    with pytest.raises(tx.EmulationError, match="uninitialised"):
        tx.emulate("void a() { *(__ubuf__ int*)0 = 1; } void b(void) { int i = *(__ubuf__ int*)0; }", [])


INCREMENT_LISTING = "void k(__gm__ int32_t* x, __gm__ int32_t* y) { for (int i = 0; i < 6; ++i) y[i] = x[i] + 1; }"


def test_emulate_accepts_any_array_strides():
    x, base_array = np.broadcast_to(np.arange(3, dtype=">i4"), (2, 3)), np.zeros((3, 4), "int32")
    assert tx.emulate(INCREMENT_LISTING, [x, base_array[:, ::2].T]).written == (1,)
    assert base_array.tolist() == [[1, 0, 1, 0], [2, 0, 2, 0], [3, 0, 3, 0]]
    tx.emulate(INCREMENT_LISTING, [base_array, base_array])
    assert base_array.ravel()[:7].tolist() == [2, 1, 2, 1, 3, 1, 2]
    with pytest.raises(tx.EmulationError, match="read-only"):
        tx.emulate(INCREMENT_LISTING, [base_array, x])


def test_emulate_rejects_invalid_arguments():
    x = np.zeros(8, "int32")
    for arguments, expected_message in [
        ((INCREMENT_LISTING, [x]), r"takes 2 arrays \(x, y\), not 1"),
        ((INCREMENT_LISTING, [x, x.astype("int64")]), "array 2 must be int32, not int64"),
        ((INCREMENT_LISTING, [x, [0] * 8]), "array 2 is a list"),
        ((INCREMENT_LISTING, [x[:6], x[2:]]), "cannot partly overlap"),
        ((INCREMENT_LISTING, x), "must be a list"),
        ((INCREMENT_LISTING, [x, x], 33), "from 1 to 32"),
        ((42, [x, x]), "text of a listing"),
    ]:
        with pytest.raises(tx.ArgumentError, match=expected_message):
            tx.emulate(*arguments)
    assert not x.any()


def test_report_counts_cycles_instructions_and_memory():
    report = run_doubling_kernel()
    load_cycles, multiply_cycles, store_cycles = 100 + 1 + 4, 10 + 2, 100 + 1 + 8
    assert report.cycles == 2 * load_cycles + 2 + multiply_cycles + 2 + store_cycles + 1
    busy_cycles = {
        "PIPE_S": 1,
        "PIPE_V": multiply_cycles + 3,
        "PIPE_MTE2": 2 * load_cycles + 1,
        "PIPE_MTE3": store_cycles + 1,
    }
    assert report.pipes == {"PIPE_M": 0, "PIPE_MTE1": 0, **busy_cycles}
    assert report.instructions["copy_gm_to_ubuf"] == report.instructions["set_flag"] == 2
    assert (report.peak_memory["ub"], report.mask_use, report.scalar_accesses) == (512, 1, 0)
    assert re.search(r"336 modelled cycles.*PIPE_MTE2 +211 +63%.*vmuls +1", str(report), re.DOTALL)


def test_pipes_overlap_and_scalar_pipe_stalls_issue():
    def emulate_body(body, core_count=1):
        return tx.emulate(
            f"void k(__gm__ half* x) {{ __ubuf__ half* u = 0; {body} }}", [np.ones(32, "float16")], core_count
        )

    load_statement, fill_statement = "copy_gm_to_ubuf(u, x, 0, 1, 2, 0, 0);", "vector_dup(u + 128, 0, 50, 1, 1, 8, 8);"
    assert emulate_body(load_statement + fill_statement).cycles == 102
    assert emulate_body(fill_statement + "half h = x[0];").cycles == 100
    assert emulate_body("half h = x[0];" + fill_statement).cycles == 160
    assert (
        emulate_body(
            load_statement + "set_flag(PIPE_MTE2, PIPE_S, 0); wait_flag(PIPE_MTE2, PIPE_S, 0);" + fill_statement
        ).cycles
        == 164
    )
    report = emulate_body(
        f"if (block_idx == 1) {{ {load_statement} set_vector_mask(0, 0xffffffff); }} {fill_statement}", core_count=3
    )
    assert (report.cycles, report.pipes["PIPE_V"], report.instructions["vector_dup"]) == (102, 61, 3)
    assert report.mask_use == 0.75


@pytest.mark.parametrize(
    ("name", "fields", "dtype", "expected_cycles"),
    [
        ("vexp", {"repeat": 3}, "float16", 22),
        ("vdiv", {"repeat": 3}, "float32", 16),
        ("vcadd", {"repeat": 2}, "float32", 24),
        ("vbitsort", {"repeat": 2}, "float16", 26),
        ("vmrgsort4", {"repeat": 1, "len0": 30, "len1": 10, "len2": 99, "valid": 3}, "float16", 30),
        ("vtranspose", {}, "float16", 12),
        ("copy_ubuf_to_gm", {"nBurst": 4, "lenBurst": 3}, "float16", 110),
        ("copy_matrix_cc_to_ubuf", {"nBurst": 2, "lenBurst": 3}, "float32", 34),
        ("load_cbuf_to_cb", {"repeat": 5}, "float16", 30),
        ("mad", {"m": 17, "k": 64, "n": 48}, "float16", 34),
        ("mad", {"m": 17, "k": 64, "n": 48}, "int8", 22),
    ],
)
def test_estimate_cycles_matches_cost_model(name, fields, dtype, expected_cycles):
    assert INSTRUCTIONS[name].estimate_cycles(fields, dtype) == expected_cycles


def test_save_trace_writes_instruction_events(tmp_path):
    run_doubling_kernel().save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (multiply_event,) = [event for event in events if event["name"] == "vmuls"]
    assert (multiply_event["ph"], multiply_event["ts"], multiply_event["dur"], multiply_event["args"]) == (
        "X",
        212,
        12,
        {"line": 19},
    )
    assert [event["args"] for event in events if event["ph"] == "M" and event.get("tid") == multiply_event["tid"]] == [
        {"name": "PIPE_V"}
    ]


def test_timeline_size_is_bounded():
    report = tx.emulate("void k() { for (int i = 0; i < 4000; ++i) pipe_barrier(PIPE_V); }", [], cores=6)
    assert "core 3 PIPE_V" in ElementTree.fromstring(report.timeline()).itertext()
    assert len(report.timeline()) < 200_000
    assert ElementTree.fromstring(tx.emulate("void k() {}", [])._repr_html_()).tag == "div"


def test_documented_example_matches_report():
    page_text = (ROOT / "docs" / "emulator.md").read_text("utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page_text, re.DOTALL)[1], namespace)
    assert str(namespace["report"]) in page_text
