"""The documented limits. Input that exceeds a limit is rejected early, with an error that names the limit."""

MAX_RANK = 32
MAX_EXTENT = 2**48
"""The maximum element count of one axis. This limit prevents 64-bit overflow in index computations."""
MAX_ELEMENTS = 2**56
MAX_UNROLLED_COPIES = 4096
"""The maximum number of copies of one statement that a nest of unrolled loops may generate."""
MAX_LANES = 256
"""The maximum lane count of one vector. A longer vectorized loop is strip-mined into vectors of `STRIP_LANES` lanes."""
STRIP_LANES = 32
MAX_VECTORIZED_EXTENT = 65_536
"""The maximum constant extent of a vectorized loop."""
MAX_LOOP_DEPTH = 100
MAX_INLINED_COPIES = 20_000
"""The maximum number of copies of inlined stage bodies in one stage."""
MAX_THREADS = 256
DEFAULT_CACHE_BYTES = 2**29
MAX_SPECIALIZATIONS = 1024
"""The maximum number of kernels that one `jit` function caches. The oldest is evicted first."""
MAX_INACTIVE_JIT_BYTES = 2**26
"""The maximum size in bytes of the constants that one `jit` function keeps for earlier values of its captured state."""
MAX_ISL_OPERATIONS = 100_000
"""The maximum number of operations in one isl query, as counted by isl."""
MAX_EMULATED_STEPS = 50_000_000
"""The maximum step count of one emulated core in one kernel. A step costs about as much as one scalar statement."""
MAX_TRACED_SPANS = 250_000
"""The maximum number of instructions in a report's timeline and trace. The report's totals include all instructions."""
MAX_REGISTER_ARRAY_ELEMENTS = 65_536
"""The maximum element count of an array declared inside a listing's kernel."""
MAX_WORKSPACE_BYTES = 2**32
"""The maximum size in bytes of one global array declared by a listing."""
MAX_PIM_INSTRUCTIONS = 400_000
"""The maximum number of vector, matrix and transfer instructions of a fully unrolled PIM program, over all cores."""
MAX_PIM_TILE_TERMS = 2**24
"""The maximum product of a PIM tile's element count and the terms per element that the vector unit reduces."""
MAX_PIM_CORES = 1024
MAX_PIM_MEMORY_BYTES = 2**30
"""The maximum size in bytes of a PIM machine's global memory, and of a core's local memory."""
