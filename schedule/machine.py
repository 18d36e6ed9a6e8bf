"""Machine descriptions: the hardware sizes and cost parameters that an automatic scheduler reads.

Each target extends one of these records. An "operation" is one vector instruction with unit throughput.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CostParameters:
    """The parameters of feature extraction, inlining and fusion, which all vector machines share."""

    # Features
    math_function_cost: int = 14
    """The extra cost, in operations, of a function such as `exp`, which expands to a polynomial."""
    division_cost: int = 4
    """The extra cost, in operations, of a division or a square root, which has a lower throughput."""
    arg_reduction_step_cost: int = 4
    """The operation count per term of an arg-reduction, which compares and selects a value and an index."""
    column_count_limit: int = 16
    """The extent below which a unit-stride axis cannot fill a vector, and is treated as table columns."""
    min_table_rows: int = 256
    """The minimum row count for which vectorizing across the rows of a table amortizes the final reduction."""
    max_accumulated_terms: int = 288
    """The maximum number of float32 additions per accumulator, which keeps the error below 2e-5 of the sum of
    magnitudes.
    """
    max_constant_stages: int = 12
    """The maximum number of buffers visited to prove that a buffer is constant, which bounds the scheduling time."""

    # Contractions
    max_term_operations: int = 16
    """The operation count per term above which arithmetic dominates the loads that a register tile eliminates."""
    min_contraction_terms: int = 4
    """The term count below which stores dominate the loads that a register tile eliminates."""
    min_terms_with_reduction_consumers: int = 64
    """The term count below which fusing a stage into its consumers is faster than register tiling."""

    # Inlining
    store_and_load_cost: int = 3
    """The cost, in operations, of one store and one load, which inlining saves."""
    transposed_load_cost: int = 5
    """The cost, in operations, of a load in a reduction over short rows, which is vectorized across rows and
    transposes each load.
    """
    clamped_load_cost: float = 0.25
    """The average cost, in operations, of clamping the index of a load, which makes it a gather at the borders."""
    max_short_row_length: int = 16
    """The maximum row length, in elements, for which a reduction is assumed to be vectorized across rows."""
    min_long_row_length: int = 32
    """The minimum term count for which a row reduction benefits from sharing the tiles of a stored consumer."""
    sort_scatter_pass_count: int = 3
    """The number of reads of each term by a sort or a scatter. Each read evaluates an inlined producer."""
    max_inlined_copies: int = 64
    """The maximum number of inlined copies of one expression, which bounds the code size."""
    max_inlining_depth: int = 200
    """The maximum number of stages inlined into one expression. Compile time is superlinear in basic block length."""

    # Fusion
    min_tile_to_halo_ratio: int = 8
    """The ratio of a tile's extent to its overlap with adjacent tiles, which bounds recomputation."""
    negligible_work_ratio: int = 32
    """A producer with less than 1/ratio of a group's iterations must not change the group's tiling."""
    max_group_members: int = 24
    """The maximum number of stages per fusion group, which bounds the code size and the scheduling time."""
    max_nesting_depth: int = 5
    """The maximum number of levels of elementwise fusion, which bounds the depth of the loop nest."""
    max_visited_producers: int = 3
    """The maximum number of producers per stage that the upstream cost estimate visits, since the search is
    exponential.
    """


@dataclass(frozen=True, kw_only=True)
class MachineDescription:
    """The hardware parameters that every automatic scheduler reads."""

    core_count: int


@dataclass(frozen=True, kw_only=True)
class VectorMachine(MachineDescription):
    """A machine whose vector instructions process a fixed number of bytes."""

    vector_bytes: int
    costs: CostParameters
