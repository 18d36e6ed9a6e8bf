"""The emulator reports the line and cause of each fault, and accepts similar valid programs."""

import pickle
import random

import numpy as np
import pytest

import texpr as tx

PRELUDE = (
    "__gm__ half scratch[64]; __gm__ const half table[16] = {1}; void k(__gm__ half* x, __gm__ half* y) {"
    "__ubuf__ half *a = 0, *b = a + 1024, *uninit = a + 2048; __cbuf__ half* l1 = 0;"
    "__ca__ half* l0a = 0; __cb__ half* l0b = 0; __cc__ float* c = 0;"
    "copy_gm_to_ubuf(a, x, 0, 1, 128, 0, 0); pipe_barrier(PIPE_ALL);\n"
)
LOAD_A, STORE_A = "copy_gm_to_ubuf(a, x, 0, 1, 8, 0, 0);", "copy_ubuf_to_gm(y, a, 0, 1, 8, 0, 0);"
READ_A, WRITE_A = "vabs(b, a, 1, 1, 1, 8, 8);", "vector_dup(a, 1, 1, 1, 1, 8, 8);"
BARRIER_ALL, VECTOR_BARRIER = "pipe_barrier(PIPE_ALL);", "pipe_barrier(PIPE_V);"
LOAD_CUBE_OPERANDS = f"load_gm_to_ca(l0a, x, 0, 8, 1, 0); load_gm_to_cb(l0b, x, 0, 8, 1, 0); {BARRIER_ALL}"


def format_set_flag(src, dst, event_id=0):
    return f"set_flag(PIPE_{src}, PIPE_{dst}, EVENT_ID{event_id});"


def format_wait_flag(src, dst, event_id=0):
    return f"wait_flag(PIPE_{src}, PIPE_{dst}, EVENT_ID{event_id});"


def format_flag_pair(src, dst):
    return format_set_flag(src, dst) + format_wait_flag(src, dst)


def emulate_lines(lines, core_count=1, **options):
    """Emulate `PRELUDE` followed by `lines`, which start at line 2. Return the output array `y`."""
    x, y = np.arange(2048, dtype="float16"), np.zeros(1000, "float16")
    tx.emulate(PRELUDE + "\n".join(lines) + "\n}", [x, y], core_count, **options)
    return y


FAULTS = [
    (["vabs(b, a, 256, 1, 1, 8, 8);"], 2, "field over its limit: repeat is 256"),
    (["vadd(b, a, a, 1, 256, 1, 1, 8, 8, 8);"], 2, "dM0 is 256, but must be from 0 to 255"),
    (["copy_gm_to_ubuf(a, x, 0, 0, 1, 0, 0);"], 2, "nBurst is 0"),
    (["copy_gm_to_ubuf(a, x, 0, 1, 1, -1, 0);"], 2, "srcStride is -1"),
    (["vconcat(b, a, 1ULL << 56 | 6 << 16);"], 2, "field is 6"),
    (["set_flag(PIPE_V, PIPE_S, (event_t)4);"], 2, "id is 4"),
    (["vabs(b + 8, a, 1, 1, 1, 8, 8);"], 2, "misaligned address: dst is at byte 2064"),
    (["mad(c + 128, l0a, l0b, 16, 16, 16, 1);"], 2, "multiple of 1024"),
    (["vcmax(b + 1, a, 1, 1, 1, 8);"], 2, "multiple of 4"),
    (["*(__ubuf__ float*)(a + 1) = 1;"], 2, "misaligned"),
    (["uint64_t addresses[8] = {0, 48};", "set_va_reg_sb(VA0, addresses);"], 3, r"misaligned address: array\[1\]"),
    (["vabs(a + 131008, a, 1, 1, 1, 8, 8);"], 2, "out of range.* of UB"),
    (["vabs(b, a - 16, 1, 1, 1, 8, 8);"], 2, "out of range"),
    (
        ["copy_ubuf_to_gm(y + 985, a, 0, 1, 1, 0, 0);"],
        2,
        "out of range: the instruction writes bytes 1970 to 2001 of y",
    ),
    (["copy_gm_to_ubuf(a, y + 1000, 0, 1, 1, 0, 0);"], 2, "out of range"),
    (["half h = y[1000];"], 2, "out of range"),
    (["y[-1] = 0;"], 2, "out of range"),
    (["half h = *(__gm__ half*)64;"], 2, "not within any array"),
    (["int r[2];", "r[2] = 0;"], 3, "index 2 is out of range"),
    (["table[0] = 2;"], 2, "table, which is read-only"),
    (["vabs(b, uninit, 1, 1, 1, 8, 8);"], 2, "uninitialised.* byte 4096 of UB"),
    (["set_vector_mask(0, 7); vabs(uninit, a, 1, 1, 1, 8, 8);", BARRIER_ALL, "half h = uninit[3];"], 4, "byte 4102"),
    (["vconcat(uninit, a, 1ULL << 56);", VECTOR_BARRIER, "vbitsort(b, uninit, 1ULL << 56);"], 4, "uninitialised"),
    (["vmla(uninit, a, a, 1, 1, 1, 1, 8, 8, 8);"], 2, "uninitialised"),
    ([LOAD_CUBE_OPERANDS, "mad(c, l0a, l0b, 16, 16, 16, 0);"], 3, "uninitialised.* of L0C"),
    (["scratch[0] = 1;", "half h = scratch[1];"], 3, "uninitialised.* byte 2 of scratch"),
    (["scatter_vadd(f16, VA0, VA1, VA2, 1, 0, 0, 0);"], 2, "uninitialised register VA0"),
    ([LOAD_A, READ_A], 3, r"vabs: missing flag \(read after write\).*copy_gm_to_ubuf at line 2"),
    ([READ_A, LOAD_A], 3, r"missing flag \(write after read\).*vabs at line 2.*from PIPE_V to PIPE_MTE2"),
    ([WRITE_A, LOAD_A], 3, r"missing flag \(write after write\)"),
    ([format_set_flag("MTE2", "V"), LOAD_A, format_wait_flag("MTE2", "V"), READ_A], 5, "missing flag"),
    ([LOAD_A, format_flag_pair("V", "MTE2"), READ_A], 4, "missing flag"),
    ([LOAD_A, "pipe_barrier(PIPE_MTE2);", READ_A], 4, "missing flag"),
    (["a[127] = 1;", READ_A], 3, "missing flag.*scalar store at line 2"),
    ([WRITE_A, "half h = a[0];"], 3, "scalar load: missing flag"),
    ([STORE_A, "copy_gm_to_ubuf(b, y + 127, 0, 1, 1, 0, 0);"], 3, "missing flag.* of y"),
    ([WRITE_A, READ_A], 3, r"missing barrier.*vector_dup at line 2.*pipe_barrier\(PIPE_V\)"),
    ([WRITE_A, "set_vector_mask(-1, -1);", READ_A], 4, "missing barrier"),
    ([STORE_A, "copy_ubuf_to_gm(y + 127, a, 0, 1, 1, 0, 0);"], 3, "missing barrier"),
    (
        [LOAD_CUBE_OPERANDS, "mad(c, l0a, l0b, 64, 16, 32, 1);", "mad(c, l0a, l0b, 64, 16, 32, 0);"],
        4,
        "missing barrier",
    ),
    (
        [WRITE_A, "for (int i = 0; i < 9000; ++i) { vabs(b, b, 1, 1, 1, 8, 8);", VECTOR_BARRIER, "}", STORE_A],
        6,
        "at line 2",
    ),
    ([format_set_flag("V", "S"), format_set_flag("V", "S")], 3, "doubled flag.*line 2"),
    ([format_set_flag("V", "S"), BARRIER_ALL], 2, "unmatched flag"),
    ([format_set_flag("V", "MTE3", 1), format_wait_flag("V", "MTE3", 2), BARRIER_ALL], 3, "unmatched wait"),
    ([format_wait_flag("V", "S")], 2, "unmatched wait"),
    ([format_wait_flag("V", "S"), format_set_flag("V", "S")], 2, "deadlock.*set_flag at line 3"),
    ([format_wait_flag("V", "M"), BARRIER_ALL, format_set_flag("V", "M")], 2, "deadlock.*pipe_barrier at line 3"),
    (
        [format_wait_flag("V", "M"), format_wait_flag("M", "V"), format_set_flag("V", "M"), format_set_flag("M", "V")],
        2,
        "deadlock.*line 2.*line 3",
    ),
    ([format_set_flag("V", "V")], 2, "two different pipes"),
    (["vabs(a + 16, a, 1, 1, 1, 8, 8);"], 2, "coincide exactly or be disjoint"),
    (["vabs(a + 128, a, 2, 1, 1, 8, 8);"], 2, "in repeat 1, src reads bytes that an earlier repeat wrote"),
    (["vadd(a, a, b, 2, 1, 1, 1, 0, 0, 8);"], 2, "src0 reads bytes"),
    (["vdiv(a, b, a, 2, 1, 1, 1, 0, 8, 0);"], 2, "src1 reads bytes"),
    (["vconv_f162f32((__ubuf__ float*)a, a, 1, 1, 1, 8, 4);"], 2, "illegal overlap"),
    (["__ubuf__ half* l[4] = {a, b};", "vmrgsort4(b, l, 1, 1, 1, 0, 0, 0, 3);"], 3, "must be disjoint"),
    (["__ubuf__ half* l[4] = {a, b};", "vmrgsort4(uninit, l, 1, 2, 2, 0, 0, 0, 3);"], 3, "not in descending order"),
    (["__ubuf__ half* l[4] = {a, b};", "vmrgsort4(uninit, l, 2, 1, 1, 0, 0, 0, 3);"], 3, "four equal, adjacent"),
    (["copy_gm_to_cbuf(l1, x, 0, 1, 1, 0, 0, PAD_MODE2);"], 2, "PAD_MODE2 is not supported"),
    (["set_atomic_add_open();", STORE_A], 3, "float pointers only"),
    (["copy_matrix_cc_to_ubuf(a, c, 0, 1, 1, 0, 0, CRMODE_NONE);"], 2, "does not convert float to half"),
    (["img2col_cbuf_to_ca(l0a, l1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0);"], 2, "set_fmatrix must"),
    (["int zero = 0;", "if (1) {", "int q = 1 % zero;", "}"], 4, "division by zero"),
    (["int n = 64;", "uint64_t m = 1ULL << n;"], 3, "shift of a 64-bit integer by 64"),
    (["half h = *(half*)64;"], 2, "no scope qualifier"),
]


@pytest.mark.parametrize(
    ("lines", "expected_line", "expected_message"),
    FAULTS,
    ids=[expected_message[:30] for *_, expected_message in FAULTS],
)
def test_fault_reports_line_and_cause(lines, expected_line, expected_message):
    with pytest.raises(tx.EmulationError, match=f"^line {expected_line}: .*{expected_message}") as exception_info:
        emulate_lines(lines)
    assert exception_info.value.line == expected_line


@pytest.mark.parametrize(
    "lines",
    [
        [LOAD_A, format_flag_pair("MTE2", "M"), format_flag_pair("M", "V"), READ_A],
        [WRITE_A, format_flag_pair("V", "MTE3"), format_flag_pair("MTE3", "V"), READ_A],
        [READ_A, STORE_A, "half h = a[0];"],
        ["a[0] = 1; a[0] += a[1];"],
        ["copy_gm_to_ubuf(a + 16, x, 0, 4, 1, 0, 1);", "set_vector_mask(0, 0xffff0000ffff);", READ_A],
        ["copy_ubuf_to_gm(y + 501, a, 0, 2, 1, 0, 1);", "copy_ubuf_to_gm(y + 517, a, 0, 2, 1, 0, 1);"],
        ["uninit[2] = 1;", format_flag_pair("S", "V"), "set_vector_mask(0, 4); vabs(b, uninit, 1, 1, 1, 8, 8);"],
        ["set_vector_mask(0, 1); vabs(a + 131056, a, 1, 65535, 1, 8, 8);"],
        ["set_vector_mask(0, 0); vabs(b, uninit, 1, 1, 1, 8, 8);"],
        ["vconcat(uninit, a, 1ULL << 56 | 4 << 16);", VECTOR_BARRIER, "vbitsort(b, uninit, 1ULL << 56);"],
        ["vabs(a, a + 128, 3, 1, 1, 8, 8);"],
        ["vcadd(a, a, 4, 1, 1, 8);"],
        ["vcadd(a, a, block_idx == 0, (int)true, 1, 8);"],
        [LOAD_CUBE_OPERANDS, "mad(c, l0a, l0b, 48, 16, 48, 1);", "mad(c, l0a, l0b, 48, 16, 48, 0);"],
        ["if (false) { int unreachable = 1 / 0; }"],
    ],
)
def test_valid_program_runs_without_fault(lines):
    assert emulate_lines([*lines, BARRIER_ALL, "y[999] = 5;"])[999] == 5


def test_wait_flag_may_be_issued_before_set_flag():
    load_statement = "copy_gm_to_ubuf(a, x + 7, 0, 1, 8, 0, 0);"
    assert (
        emulate_lines([format_wait_flag("MTE2", "MTE3"), STORE_A, load_statement, format_set_flag("MTE2", "MTE3")])[0]
        == 7
    )


def test_out_of_bounds_read_returns_poison():
    y = emulate_lines(["copy_gm_to_ubuf(a, x + 2047, 0, 1, 1, 0, 0);", BARRIER_ALL, STORE_A])
    assert y[0] == 2047 and (y[1:16].view("uint16") == 0xFFFF).all()


@pytest.mark.parametrize(
    ("earlier_core_access", "later_core_access"),
    [
        (STORE_A, "y[127] = 1;"),
        (STORE_A, "copy_gm_to_ubuf(a, y + 100, 0, 1, 1, 0, 0);"),
        ("half h = y[3];", "y[3] += 1;"),
        (
            "set_atomic_add_open(); copy_ubuf_to_gm((__gm__ float*)y, (__ubuf__ float*)a, 0, 1, 1, 0, 0);",
            "half h = y[0];",
        ),
    ],
)
def test_race_between_cores_is_reported(earlier_core_access, later_core_access):
    with pytest.raises(tx.EmulationError, match=r"line 3: .*race between cores: on core 31 .* at line 2 .* on core 1"):
        emulate_lines(
            [f"if (block_idx == 1) {{ {earlier_core_access} }}", f"if (block_idx == 31) {{ {later_core_access} }}"],
            core_count=32,
        )


def test_cores_may_write_adjacent_bytes():
    y = emulate_lines(["for (int i = block_idx; i < 99; i += block_num) y[i] += x[i];"], core_count=32)
    assert y[:100].tolist() == [*range(99), 0]


def test_hazard_detection_matches_happens_before_graph():
    """Compare the hazards of random programs with reachability in the happens-before graph."""
    access_templates = {
        ("V", True): "vector_dup(a + {} * 128, 1, 1, 1, 1, 8, 8);",
        ("V", False): "vcmp_eq(a + {} * 128, b, 1, 1, 1, 1, 8, 8, 8);",
        ("MTE2", True): "copy_gm_to_ubuf(a + {} * 128, x, 0, 1, 8, 0, 0);",
        ("S", True): "a[{} * 128] = 1;",
        ("S", False): "a[{} * 128 + 64];",
    }
    outcomes, pipes = set(), ["V", "MTE2", "S"]
    for rng in map(random.Random, range(150)):
        lines, accesses, predecessors_by_pipe, expected_fault_line = [], [], {pipe: set() for pipe in pipes}, None
        while expected_fault_line is None and len(accesses) < 6:
            if rng.random() < 0.7:
                src, dst = rng.choice(pipes), rng.choice(pipes)
                lines.append(format_flag_pair(src, dst) if src != dst else f"pipe_barrier(PIPE_{src});")
                predecessors_by_pipe[dst] |= predecessors_by_pipe[src] | {
                    access for access in accesses if access[0] == src
                }
                continue
            (pipe, is_write), buffer_index = rng.choice(list(access_templates)), rng.randrange(2)
            lines.append(access_templates[pipe, is_write].format(buffer_index))
            conflicting_accesses = {
                previous_access
                for previous_access in accesses
                if previous_access[2] == buffer_index
                and (is_write or previous_access[1])
                and {pipe, previous_access[0]} != {"S"}
            }
            expected_fault_line = len(lines) + 1 if conflicting_accesses - predecessors_by_pipe[pipe] else None
            accesses.append((pipe, is_write, buffer_index, len(lines)))
        try:
            emulate_lines(lines)
            actual_fault_line = None
        except tx.EmulationError as error:
            actual_fault_line = error.line
        assert actual_fault_line == expected_fault_line, lines
        outcomes.add(actual_fault_line is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("loop_body", ["", READ_A + VECTOR_BARRIER, "continue;"])
def test_infinite_loop_exceeds_step_limit(loop_body):
    with pytest.raises(tx.EmulationError, match=r"line 3: .*step limit of 5,000"):
        emulate_lines(["", f"while (true) {{ {loop_body} }}"], max_steps=5000)


def test_trap_reports_values_and_leaves_arrays_unmodified():
    y = np.zeros(2, "int32")
    with pytest.raises(tx.TrapError, match=r"trap\(3, -9, 0.5\)") as exception_info:
        tx.emulate("void k(__gm__ int32_t* y) {\n y[0] = 1; trap(3, -9, 0.5f); }", [y])
    unpickled_error = pickle.loads(pickle.dumps(exception_info.value))
    assert (unpickled_error.line, unpickled_error.code, unpickled_error.values, y[0]) == (2, 3, (-9, 0.5), 0)


@pytest.mark.parametrize(
    ("source_line", "expected_column", "expected_message"),
    [
        ("int i = 1 int j;", 11, "syntax error: unexpected int"),
        ("/* note */ int i = ;", 20, "syntax error"),
        ("int i = 1 @ 2;", 11, "syntax error: illegal character"),
        ("  /* open", 3, "never closed"),
        ("int i = missing;", 9, "missing is not declared"),
        ("  vabz(b, a, 1, 1, 1, 8, 8);", 3, "vabz is not an intrinsic.*the closest name is vabs"),
        ("vabs(b, a, 1);", 1, r"vabs\(dst, src, repeat, .* takes 7 operands, not 3"),
        ("vabs(b, x, 1, 1, 1, 8, 8);", 1, "src of vabs must be a __ubuf__ pointer"),
        ("vand(b, a, a, 1, 1, 1, 1, 8, 8, 8);", 1, r"not \(half, half, half\)"),
        ("vabs(b, a, 1.0, 1, 1, 8, 8);", 1, "expected an integer"),
        ("a = (__ubuf__ half*)x;", 5, "cannot be converted to"),
        ("half h = l1[0];", 10, "can access only"),
        ("break;", 1, "outside any loop"),
        ("switch (1) {}", 1, "not part of the listing language"),
        ("int r[1 << 30];", 5, "length must be a constant"),
        ('__import__("os");', 12, "strings"),
    ],
)
def test_source_error_reports_line_and_column(source_line, expected_column, expected_message):
    with pytest.raises(tx.EmulationError, match=expected_message) as exception_info:
        emulate_lines([source_line])
    assert (exception_info.value.line, exception_info.value.column) == (2, expected_column)


@pytest.mark.parametrize(
    ("listing", "expected_message"),
    [
        ("", "no kernel"),
        ("void k() {", "end of input"),
        ("void k() {}}", "syntax error"),
        ("void k() {\n#if 0\nint i;\n#endif\n}", "line 3, column 1: .*cannot hold code"),
        ('__gm__ const uint8_t w[2] = "\\x123"; void k() {}', "not one byte"),
        ('__gm__ const uint8_t w[2] = "abc"; void k() {}', "cannot hold 3"),
        ("void k() { int i = " + "(" * 5000 + "1" + ")" * 5000 + "; }", "nests too deeply"),
        ("void k() { int i; i = " + "i + " * 5000 + "1; }", "nests too deeply"),
    ],
    ids=range(8),
)
def test_malformed_listing_is_rejected(listing, expected_message):
    with pytest.raises(tx.EmulationError, match=expected_message):
        tx.emulate(listing, [])
