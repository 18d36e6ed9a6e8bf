"""Machine description: memories, pipes, sizes, types and the cost model. Costs are assumed, not measured."""

from collections.abc import Mapping
from dataclasses import dataclass

MAX_CORES = 32
BLOCK_BYTES = 32
REPEAT_BLOCKS = 8
REPEAT_BYTES = REPEAT_BLOCKS * BLOCK_BYTES
MASK_LANES = 128
FULL_MASK = (1 << MASK_LANES) - 1
FRACTAL_ROWS = 16
FRACTAL_BYTES = FRACTAL_ROWS * BLOCK_BYTES
"""The size of a fractal in L1, L0A or L0B. An L0C fractal has `FRACTAL_ELEMENTS` elements of any size."""
FRACTAL_ELEMENTS = FRACTAL_ROWS * FRACTAL_ROWS
PROPOSAL_FIELDS = ("x1", "y1", "x2", "y2", "score", "label")
PROPOSAL_ELEMENTS = 8
PROPOSAL_BYTES = 2 * PROPOSAL_ELEMENTS
PROPOSALS_PER_REPEAT = 16
ATOMIC_SHIFT = 60
"""The offset of the control register's two-bit atomic mode field: 0 is off and 1 is atomic add."""
APPROXIMATE_BITS = 8
"""The precision of `vrec` and `vrsqrt`, in significant bits."""


@dataclass(frozen=True)
class AddressSpace:
    name: str
    qualifier: str
    capacity_bytes: int | None
    alignment: int
    """Operand alignment in bytes. In L0C it is one fractal, which is twice this value for 32-bit types."""
    label: str


SCOPES = {
    scope.name: scope
    for scope in (
        AddressSpace("global", "__gm__", None, 1, "GM"),
        AddressSpace("ub", "__ubuf__", 256 * 1024, BLOCK_BYTES, "UB"),
        AddressSpace("l1", "__cbuf__", 1024 * 1024, BLOCK_BYTES, "L1"),
        AddressSpace("l0a", "__ca__", 64 * 1024, FRACTAL_BYTES, "L0A"),
        AddressSpace("l0b", "__cb__", 64 * 1024, FRACTAL_BYTES, "L0B"),
        AddressSpace("l0c", "__cc__", 256 * 1024, FRACTAL_BYTES, "L0C"),
    )
}

PIPES = ("PIPE_S", "PIPE_V", "PIPE_M", "PIPE_MTE1", "PIPE_MTE2", "PIPE_MTE3")
PIPE_S, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3 = PIPES
PIPE_ALL = "PIPE_ALL"
EVENT_IDS = ("EVENT_ID0", "EVENT_ID1", "EVENT_ID2", "EVENT_ID3")

C_NAMES = {
    "bool": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": "half",
    "bfloat16": "bfloat16_t",
    "float32": "float",
    "float64": "double",
}
"""The C name of each element type, by its NumPy name."""
DTYPE_NAMES = {c_name: name for name, c_name in C_NAMES.items()}

DMA_START_CYCLES = 100
DMA_CYCLES_PER_BURST = 1
DMA_BYTES_PER_CYCLE = 64
COPY_START_CYCLES = 10
COPY_BYTES_PER_CYCLE = 256
L0B_BYTES_PER_CYCLE = 128
VECTOR_START_CYCLES = 10
VECTOR_CYCLES_PER_REPEAT = 1
TRANSCENDENTAL_ELEMENTS_PER_CYCLE = 32
"""The throughput of exp, ln, sqrt and div."""
REDUCTION_CYCLES_PER_REPEAT = 7
TRANSPOSED_ELEMENTS_PER_CYCLE = 128
SORTED_PROPOSALS_PER_CYCLE = 2
MAD_START_CYCLES = 10
MAD_CYCLES_PER_FRACTAL = 1
"""The cost of 16 x 16 x 16 multiplications, or 16 x 32 x 16 for 8-bit types."""
CONTROL_CYCLES = 1
"""The cost of a flag operation, a barrier, or a write to the mask or another register."""
SCALAR_ACCESS_CYCLES = {"ub": 4, "global": 100}


def get_repeat_lane_count(itemsize: int) -> int:
    return REPEAT_BYTES // itemsize


def is_barrier_required(pipe: str, previous_instruction: str = "", fields: Mapping[str, int] | None = None) -> bool:
    """Return whether `pipe` needs a barrier between `previous_instruction` and a later access to the same memory.

    `fields` holds the field values of `previous_instruction`.
    """
    if previous_instruction == "mad" and fields is not None:
        m, n = fields["m"], fields["n"]
        return not ((m > 64 and n > 16) or (m > 32 and n > 32))
    return pipe != PIPE_S
