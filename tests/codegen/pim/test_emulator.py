"""Minimal PIM programs that test each instruction, each fault, and the cost model."""

import json
import math

import numpy as np
import pytest

import texpr as tx
from tests.support import assert_arrays_match, create_float32_array, inf, nan
from texpr.codegen.pim.instructions import INSTRUCTIONS

X_ADDRESS, Y_ADDRESS = 0, 512
INPUT_REGISTER, SECOND_INPUT_REGISTER, OUTPUT_REGISTER = 4, 5, 6
"""The registers with the local addresses of the input, its second half and the result."""


def create_instruction(name, **fields):
    return {"op": name, **fields}


def create_sldi(register, value):
    return create_instruction("sldi", rd=register, imm=value)


def create_offset(value, operand_mask=0):
    return {"offset_value": value, "offset_select": operand_mask}


def create_load_instructions(x):
    address_instructions = [
        create_sldi(1, X_ADDRESS),
        create_sldi(3, Y_ADDRESS),
        create_sldi(INPUT_REGISTER, 0),
        create_sldi(SECOND_INPUT_REGISTER, x.nbytes // 2),
        create_sldi(OUTPUT_REGISTER, 256),
    ]
    return [*address_instructions, create_instruction("ld", rd=INPUT_REGISTER, rs1=0, size=x.nbytes)]


def create_store_instructions(y):
    return [
        create_sldi(3, Y_ADDRESS),
        create_sldi(OUTPUT_REGISTER, 256),
        create_instruction("st", rd=2, rs1=OUTPUT_REGISTER, size=y.nbytes),
    ]


def serialize_program(instructions_by_core, x, y, crossbar_counts=(), **metadata):
    arrays = [
        {"name": "x", "dtype": x.dtype.name, "shape": x.shape, "address": X_ADDRESS},
        {"name": "y", "dtype": y.dtype.name, "shape": y.shape, "address": Y_ADDRESS, "output": True},
    ]
    formats = {8 * array.itemsize: array.dtype.name for array in (y, x)}
    config = {"core_cnt": len(instructions_by_core), "array_group_map": {"core0": crossbar_counts}}
    core_programs = {f"core{core_index}": instructions for core_index, instructions in enumerate(instructions_by_core)}
    return json.dumps({"config": config, "texpr": {"formats": formats, "arrays": arrays, **metadata}, **core_programs})


def emulate_single_core(instructions, x, output_template, weights=None, **metadata):
    y = np.zeros_like(output_template)
    setbw_instruction = create_instruction("setbw", ibiw=8 * x.itemsize, obiw=8 * y.itemsize)
    return y, tx.emulate(
        serialize_program(
            [[*create_load_instructions(x), setbw_instruction, *instructions, *create_store_instructions(y)]],
            x,
            y,
            **metadata,
        ),
        [x, y],
        weights=weights,
    )


def create_binary_instruction(name, element_count, **fields):
    return create_instruction(
        name, rd=OUTPUT_REGISTER, rs1=INPUT_REGISTER, rs2=SECOND_INPUT_REGISTER, len=element_count, **fields
    )


def create_scalar_operand_instructions(name, scalar, element_count, **fields):
    return [
        create_sldi(7, scalar),
        create_instruction(name, rd=OUTPUT_REGISTER, rs1=INPUT_REGISTER, rs2=7, len=element_count, **fields),
    ]


def create_indexed_copy(*instructions):
    """Return `instructions`, which compute an address in r7, followed by a copy of the input byte at that address."""
    return [
        create_sldi(8, 6),
        create_sldi(9, 2),
        *instructions,
        create_instruction("lmv", rd=OUTPUT_REGISTER, rs1=7, size=1),
    ]


BYTE_SEQUENCE = np.arange(16, dtype="int8")
INSTRUCTION_CASES = {
    "sldi": (create_indexed_copy(create_sldi(7, 11)), BYTE_SEQUENCE, np.int8([11])),
    "sld": (
        create_indexed_copy(create_instruction("sld", rd=7, rs1=0, offset_value=4)),
        np.int8([9, 8, 7, 6, 2, 0, 0, 0]),
        np.int8([7]),
    ),
    "sadd": (create_indexed_copy(create_instruction("sadd", rd=7, rs1=8, rs2=9)), BYTE_SEQUENCE, np.int8([8])),
    "ssub": (create_indexed_copy(create_instruction("ssub", rd=7, rs1=8, rs2=9)), BYTE_SEQUENCE, np.int8([4])),
    "smul": (create_indexed_copy(create_instruction("smul", rd=7, rs1=8, rs2=9)), BYTE_SEQUENCE, np.int8([12])),
    "saddi": (create_indexed_copy(create_instruction("saddi", rd=7, rs1=8, imm=-5)), BYTE_SEQUENCE, np.int8([1])),
    "smuli": (
        create_indexed_copy(create_instruction("smuli", rd=7, rs1=9, imm=2**31 + 7)),
        BYTE_SEQUENCE,
        np.int8([14]),
    ),
    "nop": (create_indexed_copy(create_sldi(7, 3), create_instruction("nop")), BYTE_SEQUENCE, np.int8([3])),
    "setbw": (
        [create_instruction("setbw", ibiw=16, obiw=16), create_binary_instruction("vvadd", 1)],
        np.int8([-1, 0, 1, 0]),
        np.int8([0, 1]),
    ),
    "vvadd": ([create_binary_instruction("vvadd", 2)], np.int8([1, 127, 2, 1]), np.int8([3, -128])),
    "vvadd with element offset": (
        [create_binary_instruction("vvadd", 1, offset=create_offset(1, 4))],
        create_float32_array([1, 2, 10, 20]),
        create_float32_array([21]),
    ),
    "vvsub": (
        [create_binary_instruction("vvsub", 2)],
        create_float32_array([1, inf, 2.5, inf]),
        create_float32_array([-1.5, nan]),
    ),
    "vvmax": (
        [create_binary_instruction("vvmax", 3)],
        create_float32_array([1, nan, -3, 2, 5, -inf]),
        create_float32_array([2, nan, -3]),
    ),
    "vvmul": ([create_binary_instruction("vvmul", 2)], np.int8([-128, 100, -128, 3]), np.int32([16384, 300])),
    "vvdmul": (
        [create_binary_instruction("vvdmul", 2, offset=create_offset(1, 7))],
        np.int8([9, 100, 3, 9, 100, -2]),
        np.int32([9994]),
    ),
    "vvsll": ([create_binary_instruction("vvsll", 3)], np.int8([1, -3, 5, 10, 1, 99]), np.int32([1024, -6, 0])),
    "vvsra": ([create_binary_instruction("vvsra", 3)], np.int32([1024, -7, -1, 4, 1, 99]), np.int8([64, -4, -1])),
    "vavg": (
        create_scalar_operand_instructions("vavg", 2, 2, offset=create_offset(1)),
        np.int8([9, -1, 9, -2]),
        np.int8([-2]),
    ),
    "vavg of floats": (
        create_scalar_operand_instructions("vavg", 1, 4),
        create_float32_array([1, 2, 3, 4]),
        create_float32_array([2.5]),
    ),
    "vrelu": (
        [create_instruction("vrelu", rd=OUTPUT_REGISTER, rs1=INPUT_REGISTER, len=3)],
        create_float32_array([-1, 2, nan]),
        create_float32_array([0, 2, nan]),
    ),
    "vtanh": (
        [create_instruction("vtanh", rd=OUTPUT_REGISTER, rs1=INPUT_REGISTER, len=2)],
        create_float32_array([0.5, -inf]),
        create_float32_array([math.tanh(0.5), -1]),
    ),
    "vsigm": (
        [create_instruction("vsigm", rd=OUTPUT_REGISTER, rs1=INPUT_REGISTER, len=3)],
        create_float32_array([0, 1, -1e4]),
        create_float32_array([0.5, 1 / (1 + 1 / math.e), 0]),
    ),
    "vmv": (
        create_scalar_operand_instructions("vmv", 3, 3),
        create_float32_array(range(8)),
        create_float32_array([0, 3, 6]),
    ),
    "vmv with negative stride": (
        [create_sldi(INPUT_REGISTER, 9), *create_scalar_operand_instructions("vmv", -4, 3)],
        BYTE_SEQUENCE,
        np.int8([9, 5, 1]),
    ),
    "vrsu": (create_scalar_operand_instructions("vrsu", 127, 3), np.int32([1000, -5, 127]), np.int8([127, -5, 127])),
    "vrsu of floats": (
        create_scalar_operand_instructions("vrsu", 0x40C00000, 2),
        create_float32_array([7, 1.5]),
        create_float32_array([6, 1.5]),
    ),
    "vrsl": (create_scalar_operand_instructions("vrsl", -3, 2), np.int8([-100, 100]), np.int32([-3, 100])),
    "vrsl to 64 bits": (
        create_scalar_operand_instructions("vrsl", 0xFF800000, 5),
        create_float32_array([inf, 2.0**63, -inf, nan, -2.5]),
        np.int64([2**63 - 1, 2**63 - 1, -(2**63), 0, -2]),
    ),
    "vrsl to unsigned": (
        create_scalar_operand_instructions("vrsl", 0xFF800000, 3),
        create_float32_array([1e30, -1, 2.0**63]),
        np.uint64([2**64 - 1, 0, 2**63]),
    ),
    "ld": (
        [create_instruction("ld", rd=OUTPUT_REGISTER, rs1=0, size=2, offset=create_offset(5, 2))],
        BYTE_SEQUENCE,
        np.int8([5, 6]),
    ),
    "st": (
        [
            create_instruction("st", rd=0, rs1=INPUT_REGISTER, size=2, offset=create_offset(3, 2)),
            create_instruction("ld", rd=OUTPUT_REGISTER, rs1=0, size=3),
        ],
        BYTE_SEQUENCE.copy(),
        np.int8([3, 4, 2]),
    ),
    "lldi": (
        [
            create_instruction("lldi", rd=OUTPUT_REGISTER, imm=1, size=4),
            create_instruction("lldi", rd=OUTPUT_REGISTER, len=1, offset=create_offset(3)),
        ],
        BYTE_SEQUENCE,
        np.int32([0x10101]),
    ),
    "lmv": (
        [create_instruction("lmv", rd=OUTPUT_REGISTER, rs1=SECOND_INPUT_REGISTER, size=2, offset=create_offset(1, 2))],
        BYTE_SEQUENCE,
        np.int8([9, 10]),
    ),
}


@pytest.mark.parametrize("case_name", INSTRUCTION_CASES)
def test_instruction_produces_expected_output(case_name):
    instructions, x, expected = INSTRUCTION_CASES[case_name]
    y, report = emulate_single_core(instructions, x, expected)
    assert_arrays_match(y, expected, 1e-7)
    assert report.instructions[case_name.split()[0]]


def test_cases_cover_all_instructions():
    assert {case_name.split()[0] for case_name in INSTRUCTION_CASES} | {
        "mvmul",
        "send",
        "recv",
        "wait",
        "sync",
    } == INSTRUCTIONS.keys()
    assert len(INSTRUCTIONS.keys() - {"nop"}) == 31


def run_mvmul(matrix, crossbar_counts=(1,), **fields):
    instruction = create_instruction("mvmul", rd=OUTPUT_REGISTER, rs1=INPUT_REGISTER, **{"mbiw": 8, **fields})
    metadata = {"matrices": {"core0": ["w"]}, "machine": {"crossbar": 2}}
    return emulate_single_core(
        [instruction],
        np.int8([100, -2]),
        np.int32([0, 0]),
        {"w": np.int8(matrix)},
        crossbar_counts=crossbar_counts,
        **metadata,
    )[0]


def test_mvmul_multiplies_and_validates_weights():
    assert run_mvmul([[100, -1], [3, 4]]).tolist() == [9994, -108]
    assert run_mvmul([[100, -1], [3, 4]], relu=True).tolist() == [9994, 0]
    for fields, expected_message in (({"group": 1}, "no array group 1"), ({"mbiw": 32}, "weights of group 0 are int8")):
        with pytest.raises(tx.EmulationError, match=expected_message):
            run_mvmul([[1, 2], [3, 4]], **fields)
    with pytest.raises(tx.EmulationError, match="capacity for 2 x 2"):
        run_mvmul([[1, 2, 3], [4, 5, 6]])


def emulate_cores(*instructions_by_core):
    y = np.zeros(4, "int8")
    return y, tx.emulate(serialize_program(instructions_by_core, BYTE_SEQUENCE, y), [BYTE_SEQUENCE, y])


LOAD_INPUT, STORE_OUTPUT = create_load_instructions(BYTE_SEQUENCE), create_store_instructions(np.int8([0] * 4))
FILL_OUTPUT = [create_sldi(OUTPUT_REGISTER, 256), create_instruction("lldi", rd=OUTPUT_REGISTER, imm=7, size=4)]
LOAD_OUTPUT = [create_sldi(3, Y_ADDRESS), create_instruction("ld", rd=OUTPUT_REGISTER, rs1=2, size=4)]


def test_send_and_recv_transfer_data():
    sender_instructions = [
        *LOAD_INPUT,
        create_instruction("send", rs1=SECOND_INPUT_REGISTER, core=1, size=4, offset=create_offset(1)),
    ]
    y, report = emulate_cores(
        sender_instructions,
        [
            create_sldi(OUTPUT_REGISTER, 256),
            create_instruction("recv", rd=OUTPUT_REGISTER, core=0, size=4),
            *STORE_OUTPUT,
        ],
    )
    assert y.tolist() == [9, 10, 11, 12]
    assert report.traffic == {"global reads": 16, "global writes": 4, "between cores": 4}


def test_wait_blocks_until_sync_count_is_reached():
    def create_writer_instructions(byte_offset):
        return [
            *FILL_OUTPUT,
            create_sldi(3, Y_ADDRESS + byte_offset),
            create_instruction("st", rd=2, rs1=OUTPUT_REGISTER, size=2),
            create_instruction("sync", event_register=5, core=0),
        ]

    wait_instruction = create_instruction("wait", event_register=5, wait_value=2)
    doubling_instructions = [
        create_sldi(OUTPUT_REGISTER, 256),
        *LOAD_OUTPUT,
        create_instruction("vvadd", rd=OUTPUT_REGISTER, rs1=OUTPUT_REGISTER, rs2=OUTPUT_REGISTER, len=4),
        *STORE_OUTPUT,
    ]
    assert (
        emulate_cores(
            [wait_instruction, *doubling_instructions], create_writer_instructions(0), create_writer_instructions(2)
        )[0].tolist()
        == [14] * 4
    )
    with pytest.raises(tx.EmulationError, match=r"(?s)deadlock.*core0\[1\].*counter at 0"):
        emulate_cores(
            [wait_instruction, wait_instruction], create_writer_instructions(0), create_writer_instructions(2)
        )


@pytest.mark.parametrize("last_reader_core", [1, 2])
def test_write_must_be_ordered_after_all_reads(last_reader_core):
    def create_reader_instructions(core, should_sync):
        delay_instructions = [create_instruction("nop")] * (50 if core == last_reader_core else 0)
        return [
            *delay_instructions,
            create_instruction("ld", rd=INPUT_REGISTER, rs1=0, size=4 * core),
            *[create_instruction("sync", core=0)] * should_sync,
        ]

    def emulate_without_sync(unsynchronized_core):
        writer_instructions = [
            *FILL_OUTPUT,
            create_instruction("wait", wait_value=2 - bool(unsynchronized_core)),
            *[create_instruction("nop")] * 99,
            create_instruction("st", rd=0, rs1=OUTPUT_REGISTER, size=4),
        ]
        x, y = BYTE_SEQUENCE.copy(), np.zeros(4, "int8")
        tx.emulate(
            serialize_program(
                [
                    writer_instructions,
                    *(create_reader_instructions(core, core != unsynchronized_core) for core in (1, 2)),
                ],
                x,
                y,
            ),
            [x, y],
        )
        return x

    assert emulate_without_sync(unsynchronized_core=None)[:5].tolist() == [7, 7, 7, 7, 4]
    for core in (1, 2):
        with pytest.raises(
            tx.EmulationError, match=f"race between cores: the instruction writes global byte 0, which core{core}"
        ):
            emulate_without_sync(unsynchronized_core=core)


@pytest.mark.parametrize(
    ("instructions_by_core", "expected_message"),
    [
        (
            [[create_sldi(4, 2**20 - 1), create_instruction("lldi", rd=4, size=2)]],
            r"core0\[1\] \(lldi L\[r4\].*out of range.*local memory",
        ),
        ([[create_sldi(4, -1), create_instruction("lldi", rd=4, size=1)]], "address out of range"),
        (
            [[create_sldi(0, 1), create_instruction("ld", rd=4, rs1=0, size=1)]],
            "bytes 4294967296 to .* of global memory",
        ),
        ([[*LOAD_INPUT, create_binary_instruction("vvadd", 9)]], "uninitialised.*byte 16 of local memory"),
        ([LOAD_OUTPUT], "uninitialised.*byte 512 of global memory"),
        ([[*LOAD_INPUT, create_instruction("lmv", rd=SECOND_INPUT_REGISTER, rs1=INPUT_REGISTER, size=9)]], "overlap"),
        (
            [
                [
                    *LOAD_INPUT,
                    create_sldi(7, 2),
                    create_instruction("vmv", rd=INPUT_REGISTER, rs1=INPUT_REGISTER, rs2=7, len=4),
                ]
            ],
            "overlap",
        ),
        (
            [
                [
                    *LOAD_INPUT,
                    create_instruction("setbw", ibiw=8, obiw=32),
                    create_instruction("vrsl", rd=INPUT_REGISTER, rs1=INPUT_REGISTER, len=4),
                ]
            ],
            "overlap",
        ),
        ([[create_instruction("setbw", ibiw=24, obiw=8)]], "not 24"),
        (
            [[create_instruction("recv", core=1, size=1)], [create_instruction("recv", core=0, size=1)]],
            "(?s)deadlock.*core0.*also blocked.*core1",
        ),
        ([[*LOAD_INPUT, create_instruction("send", core=1, size=1)], []], "(?s)deadlock.*core1, which has terminated"),
        (
            [[*LOAD_INPUT, create_instruction("send", core=1, size=2)], [create_instruction("recv", core=0, size=3)]],
            "but its peer",
        ),
        ([[create_instruction("sync")] * 2 + [create_instruction("wait", wait_value=1)]], "(?s)deadlock.*counter at 2"),
        ([[*FILL_OUTPUT, *STORE_OUTPUT], [*FILL_OUTPUT, *STORE_OUTPUT]], "race between cores.*core0"),
        (
            [[*FILL_OUTPUT, *STORE_OUTPUT], [create_instruction("nop")] * 50 + LOAD_OUTPUT],
            "race between cores: the instruction reads global byte 512",
        ),
        ([[create_instruction("jump")]], r"core0\[0\]: op 'jump' is not a valid instruction"),
        ([[create_instruction("nop"), create_instruction("ld", rs1=1, size=1)]], r"core0\[1\]: rs1 .* must be even"),
        ([[create_sldi(32, 0)]], "rd must be an integer from 0 to 31"),
        ([[create_sldi(1, "4")]], 'imm must be an integer .* not "4"'),
        ([[create_instruction("vrelu")]], "len must be"),
        ([[create_instruction("sync", core=1)]], "core must be an integer from 0 to 0"),
        ([[create_instruction("lldi", size=1, len=2)]], "differ"),
    ],
)
def test_fault_reports_location_and_leaves_arrays_unmodified(instructions_by_core, expected_message):
    y = np.ones(4, "int8")
    with pytest.raises(tx.EmulationError, match=expected_message):
        tx.emulate(serialize_program(instructions_by_core, BYTE_SEQUENCE, y), [BYTE_SEQUENCE, y])
    assert y.all()


@pytest.mark.parametrize(
    ("original_text", "replacement_text", "expected_message"),
    [
        ('"core0": [{', '"core0": [,{', "line 1, column .*not JSON"),
        ('"core0": [{', '"core1": [{', "'core1' is not one of the cores"),
        ('"core0": [{', '"core0": [], "core0": [{', "duplicate key 'core0'"),
        ('"core_cnt": 1', '"cores": 1', "config.core_cnt must be"),
        ('"core0": []', '"core0": [1]', "1 array groups, but texpr.matrices.core0 has length 0"),
        ('"8": "int8"', '"8": "float32"', "texpr.formats"),
        ('"address": 512', '"address": 8', "'x' and 'y' overlap"),
        ('"address": 512', '"address": 1048575', "but global_memory is 1048576"),
        ('"texpr": {', '"texpr": {"version": 2, ', "version 2"),
        ('"texpr": {', '"texpr": {"machine": {"local_memory": 0}, ', "local_memory"),
    ],
)
def test_malformed_program_is_rejected(original_text, replacement_text, expected_message):
    y = np.ones(4, "int8")
    with pytest.raises(tx.EmulationError, match=expected_message):
        tx.emulate(
            serialize_program([[create_instruction("nop")]], BYTE_SEQUENCE, y).replace(original_text, replacement_text),
            [BYTE_SEQUENCE, y],
        )


def test_emulate_validates_arrays_and_preserves_unwritten_elements():
    y = np.ones(8, "int8")[::2]
    program_json = serialize_program([[*FILL_OUTPUT, *create_store_instructions(y[:2])]], BYTE_SEQUENCE, y)
    assert tx.emulate(program_json, [BYTE_SEQUENCE, y]).written == (1,) and y.tolist() == [7, 7, 1, 1]
    for arrays, expected_message in (([y], "takes 2 arrays"), ([y, y], r"array 1 \(x\) is int8 of shape \(4,\)")):
        with pytest.raises(tx.ArgumentError, match=expected_message):
            tx.emulate(program_json, arrays)
    for core_count in (2, np.arange(2)):
        with pytest.raises(tx.ArgumentError, match="specifies 1 cores"):
            tx.emulate(program_json, [BYTE_SEQUENCE, y], core_count)
    with pytest.raises(tx.ArgumentError, match="read-only"):
        tx.emulate(program_json, [BYTE_SEQUENCE, np.broadcast_to(np.int8(0), 4)])


def test_units_overlap_only_without_memory_dependence():
    def measure_cycles(address):
        fill_instructions = [
            create_instruction("lldi", size=640),
            create_sldi(4, address),
            create_instruction("lldi", rd=4, size=640),
        ]
        return emulate_cores([*fill_instructions[:2], create_instruction("vrelu", len=640), fill_instructions[2]])[
            1
        ].cycles

    fill_cycles, relu_cycles = 1 + 640 // 64, 640 // 16 * 4 + 2 * 640 // 64
    assert (measure_cycles(640), measure_cycles(639)) == (
        fill_cycles + relu_cycles,
        fill_cycles + relu_cycles + fill_cycles,
    )


def test_global_memory_accesses_are_serialized_across_cores(tmp_path):
    x, y = np.zeros(512, "int8"), np.zeros(1, "int8")
    one_core_report, four_core_report = (
        tx.emulate(serialize_program([[create_instruction("ld", size=512)]] * core_count, x, y), [x, y])
        for core_count in (1, 4)
    )
    assert (four_core_report.cycles - one_core_report.cycles, four_core_report.pipes["global memory"]) == (
        3 * 512 // 16,
        4 * 512 // 16,
    )
    four_core_report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ts"] for event in events if event["name"] == "ld"] == [0, 32, 64, 96]
