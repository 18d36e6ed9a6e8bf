"""Parameters common to all PIM machines. Memory and vector throughputs are those of pimsim-nn's example chip."""

REGISTER_COUNT = 32
EVENT_COUNT = 32
UNITS = SCALAR, VECTOR, MATRIX, TRANSFER = "scalar", "vector", "matrix", "transfer"

FORMATS = {
    8: ("int8", "uint8"),
    16: ("int16", "uint16", "float16"),
    32: ("int32", "uint32", "float32"),
    64: ("int64", "uint64"),
}
"""The element types of each bit width. A program declares one format per width; the first is the default."""

VECTOR_LANES = 16
CYCLES_PER_BATCH = 4
LOCAL_BYTES_PER_CYCLE = 64
GLOBAL_BYTES_PER_CYCLE = 16

# The remaining values are assumptions, not published figures.
FLIT_BYTES = 16
CYCLES_PER_INPUT_BIT = 4
"""The crossbar latency per input bit. Crossbar inputs are bit-serial."""
MAX_IN_FLIGHT_INSTRUCTIONS = 16
"""The maximum number of vector, matrix and transfer instructions that one core can have in flight."""
