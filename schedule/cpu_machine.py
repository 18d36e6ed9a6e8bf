"""The machine description of a CPU. An "operation" is one vector instruction with unit throughput."""

from dataclasses import dataclass

from texpr.schedule.machine import CostParameters, VectorMachine


@dataclass(frozen=True, kw_only=True)
class CPUCostParameters(CostParameters):
    # Hoisting, packed dot products and layouts
    min_hoisted_evaluations: int = 4
    """The minimum number of evaluations of an invariant function call for which a table lookup is cheaper."""
    max_hoisted_elements: int = 2**20
    """The maximum element count of a table. The axes of a reduction or an inlined stage can span more elements than
    any array.
    """
    min_packed_dot_uses: int = 16
    """The minimum number of uses of each operand element that amortizes packing it into words."""
    min_reads_for_reordered_copy: int = 4
    """The minimum number of reads per element for which a reordered copy is cheaper than a gather per read."""

    # Sorting
    min_threshold_selection_ratio: int = 8
    """The minimum ratio of input to selected items for which the threshold algorithm is faster than merging."""
    max_scalar_network_length: int = 8
    """The maximum slice length for which a sorting network is fastest even with too few slices to fill a vector."""
    max_dense_network_length: int = 128
    """The maximum unit-stride slice length for which a sorting network is fastest despite transposing the slices."""
    max_strided_network_length: int = 512
    """The maximum strided slice length for which a sorting network, with one slice per lane, is fastest."""
    merge_width_thresholds: tuple[int, ...] = (4, 16)
    """The slice lengths, in vectors, above each of which a merge uses twice as many registers to hide latency."""
    min_parallel_sort_length: int = 16384
    """The minimum slice length for which sorting one slice on several threads amortizes their synchronization."""
    min_partitioned_sort_length: int = 2048
    """The minimum slice length for which partitioning saves enough merge passes to amortize copying each part."""
    network_item_cost: int = 30
    """The cost of a sorting network, in operations per item."""
    quickselect_sample_items: int = 128
    """The typical item count of the sorts inside quickselect. A shorter prefix is selected faster without it."""

    # Scans and scatters
    min_scan_length: int = 32
    """The minimum length of a recurrence for which vectors of steps amortize the fixed cost of a scan."""
    min_parallel_scan_length: int = 2**18
    """The minimum length of a scan for which threads amortize a second pass over its input."""
    min_updates_per_bin: int = 4
    """The minimum number of updates per element of a private copy, which amortizes clearing and adding it."""
    max_scalar_index_operations: int = 4
    """The operation count of a scatter's index above which computing it with vector code is faster."""

    # Algebraic rewrites of contractions
    min_factored_iterations: int = 20_000
    """The minimum iteration count of a sum for which factoring justifies its additional stages."""
    min_factoring_gain: int = 3
    """The minimum ratio of the iteration counts before and after factoring, which amortizes the temporaries."""
    min_mirrored_terms: int = 128
    """The minimum term count for which computing a triangle saves more time than mirroring it takes."""
    min_mirrored_vectors: int = 6
    """The minimum extent, in vectors, at which enough register tiles lie outside a triangle."""
    min_part_terms: int = 1024
    """The minimum term count of one thread's part of a contraction."""

    # Sliding windows
    inner_doubling_taps: int = 8
    """The tap count per unit of stride on the innermost window axis above which doubling needs fewer operations."""
    outer_doubling_taps: int = 12
    """The tap count per unit of stride on an outer window axis that is not jammed, above which doubling is faster."""
    min_blocks_window_taps: int = 15
    """The minimum tap count for which the constant cost per element of the "blocks" method is profitable."""
    blocks_window_l1_divisor: int = 8
    """The rows of a window must fit in 1/divisor of the L1 cache, because the "blocks" method reads them twice."""
    max_unseparated_taps: int = 9
    """The maximum tap count of a window that, with lane masks, reuses loads in registers and needs no temporary."""
    separated_tap_cost: float = 1.4
    """The cost of one tap of a separated axis, relative to a tap of the unseparated window."""
    separation_overhead: int = 2
    """The cost, in taps, of storing and loading the temporary of a separated window."""

    # Reductions
    sum_block_terms: int = 256
    """The number of float32 terms that one accumulator sums before it is combined, which bounds rounding error."""
    max_float32_blocks: int = 40
    """The maximum number of block sums combined in float32. A larger count uses float64, to bound rounding error."""
    thread_block_terms: int = 16384
    """The term count per parallel block of a reduction with few outputs, which amortizes the cost of a task."""
    min_thread_blocks: int = 8
    """A reduction is split for parallelism only above this many blocks, which amortizes the combining stage."""
    min_parallel_rows_per_core: int = 4
    """The minimum row count per core for which an arg-reduction has enough parallelism without blocks."""
    min_search_vectors_many_rows: int = 4096
    """The minimum vector count per row for which block extrema and a search of one block amortize the fixed cost of
    the search.
    """
    min_search_vectors_few_rows: int = 128
    """The minimum vector count per row with few rows. It is lower, because blocks also add parallelism."""
    search_block_count: int = 16
    """The number of blocks per row of an arg-reduction. One block is read twice."""
    search_block_vectors: tuple[int, int] = (16, 128)
    """The minimum vectors per block, which amortize a horizontal reduction, and the maximum, which bound the search."""
    max_accumulators: int = 4
    """The maximum number of independent vector accumulators in a reduction, which hide the latency of each step."""
    max_latency_bound_step_operations: int = 12
    """The maximum operation count of a latency-bound reduction step. A longer step hides its own latency, so it needs
    half as many accumulators.
    """
    min_steps_per_accumulator: int = 2
    """The minimum number of reduction steps per accumulator that amortizes combining it."""
    min_steps_per_arg_accumulator: int = 20
    """The minimum number of reduction steps per (value, index) accumulator, which is slow to combine."""
    horizontal_reduction_cost: int = 14
    """The cost, in operations, of combining the lanes of a vector."""
    nan_aware_horizontal_reduction_cost: int = 32
    """The cost, in operations, of combining the lanes of a vector with a min or max that propagates NaN."""

    # Register tiles
    multiply_adds_per_cycle: int = 2
    """The number of vector multiply-adds that a core issues per cycle."""
    multiply_add_latency: int = 4
    """The number of cycles between dependent multiply-adds."""
    loads_per_cycle: float = 1.5
    """The sustained rate of vector loads and broadcasts."""
    load_overhead_cycles: float = 0.25
    """The number of cycles per load that do not overlap with arithmetic."""
    loop_overhead_cycles: float = 0.3
    """The number of cycles per reduction step for the loop counter and the branch."""
    reserved_registers: int = 2
    """The number of registers outside the tile: one for the broadcast value, and one that prevents LLVM spills.
    LLVM needs one more for the larger tiles of 32 registers.
    """
    max_tile_vectors: int = 5
    """The maximum number of vectors per tile row, which bounds the tile search."""
    max_tile_rows: int = 14
    """The maximum number of rows per tile, which bounds the tile search and the number of row addresses."""
    max_tile_candidates: int = 12
    """The maximum number of tile shapes that a tuner may choose from."""
    packing_cycles: int = 24
    """The number of cycles to pack one vector of an operand, amortized over its reuses."""
    transposed_store_cost: int = 12
    """The cost, in reduction terms, of storing a tile with strided lanes and unit-stride rows."""
    scattered_store_cost: int = 60
    """The cost, in reduction terms, of storing a tile with strided lanes and strided rows."""
    row_stride_cost: float = 0.01
    """The relative cost per storage dimension, which breaks ties in favor of rows that are adjacent in memory."""
    min_packed_l1_multiple: int = 2
    """An operand is packed for locality only if it is larger than this multiple of the L1 cache."""
    large_stride_bytes: int = 1024
    """The minimum stride between reduction terms, in bytes, at which an unpacked operand has poor cache locality."""
    large_stride_reuse_threshold: int = 4
    """The number of passes over an operand with a large stride above which packing it is profitable."""
    small_stride_reuse_threshold: int = 32
    """The number of passes over an operand with a small stride above which packing it is profitable."""
    max_block_rows: int = 384
    """The maximum row count of a cache block. At that count, packing a panel takes a negligible share of the time."""
    max_block_columns: int = 512
    """The maximum column count of a cache block, which bounds the size of its accumulators."""
    streamed_row_count: int = 8
    """The number of rows of an operand that are read at the same time. The hardware prefetcher tracks few streams."""
    max_streamed_row_tiles: int = 6
    """The maximum number of row tiles for which reading the vector operand in place is faster than packing it."""
    window_prefetch_distance: int = 3
    """The number of channels by which a convolution prefetches ahead, which covers the latency of the L3 cache."""
    l3_to_l2_ratio: int = 16
    """The assumed ratio of the L3 cache that a kernel can use to the L2 cache. Virtual machines share the L3 cache."""
    copy_operations: int = 6
    """The operation count per vector of an operand copy, which determines whether the copy runs in parallel."""

    # Vectorization
    broadcast_load_cost: float = 0.5
    """The cost, in operations, of a load with stride 0, which is often loop-invariant."""
    reversed_access_cost: int = 2
    """The cost, in operations, of an access with stride -1: a dense access and a shuffle."""
    gather_lane_cost: float = 1.5
    """The cost, in operations per lane, of a gather or a scatter."""
    max_shuffled_stride: int = 4
    """The maximum stride, in elements, for which dense accesses and shuffles are cheaper than a gather."""
    max_shuffled_vectors: int = 4
    """The stride, in vectors, above which the number of shuffles per access is constant."""
    transposed_columns: int = 16
    """The column count of one in-register transposition."""
    fused_axis_vectors: int = 16
    """The extent, in vectors, up to which contiguous axes are fused. At that extent, a partial last vector is
    negligible.
    """
    border_mask_cost_factor: float = 1.15
    """The relative cost of fusing guarded axes, which requires masks at the borders."""
    inaccurate_sum_cost_factor: float = 1e6
    """The relative cost of a scalar sum that exceeds the error bound, which ranks it below all other options."""
    column_traversal_cost_factor: float = 1.2
    """The relative cost of vectorizing a whole group along an axis that traverses memory by columns."""
    tie_break_cost_factor: float = 0.99
    """The relative cost of vectorizing a whole group along any other axis, which breaks ties with tiling."""
    max_short_chain_steps: int = 16
    """The maximum length of a dependency chain, in steps, for which a single vector is not latency-bound."""
    max_short_formula_steps: int = 24
    """The maximum length of a formula's dependency chain for which out-of-order execution overlaps its iterations."""
    registers_per_wide_register: int = 4
    """The number of registers that each register of a wide vector needs, including operands and temporaries."""
    max_interleaved_vectors: int = 4
    """The maximum number of vectors that are interleaved to hide the latency of a math function."""
    max_interleaved_operations: int = 250
    """The maximum operation count per iteration of an interleaved loop, which bounds the compile time."""
    min_interleaving_iterations: int = 200_000
    """The minimum iteration count for which the speedup of interleaving justifies the extra compile time."""
    max_vector_bytes: int = 1024
    """The maximum vector width, in bytes. LLVM can take many seconds to compile wider vectors."""
    width_option_count: int = 4
    """The number of successive powers of two that a tuner may choose from as the width of a dense vector."""
    wavefront_slopes: tuple[int, ...] = (1, 2)
    """The skew factors to try. Each factor requires a legality check."""
    max_wavefront_aspect_ratio: int = 2
    """The ratio of the vector axis to the skewed axis, which bounds the padding of skewed storage."""

    # Unrolling
    max_unrolled_operations: int = 200
    """The maximum operation count of an unrolled reduction, which bounds the compile time."""
    max_shared_unrolled_operations: int = 400
    """The maximum operation count of an unrolled block whose iterations share loads or a transposition."""
    max_tunable_unrolled_operations: int = 600
    """The maximum operation count of a reduction that a tuner may unroll."""
    max_unrolled_row_operations: int = 60
    """The maximum operation count of the unrolled innermost loop of a reduction with several axes."""
    max_chunked_operations: int = 50
    """The maximum operation count per iteration of a loop that is unrolled by `transposed_columns`."""
    max_fully_unrolled_block_elements: int = 32
    """The maximum element count of a block that is unrolled fully, so that its accesses share one transposition."""
    conflict_stride_elements: int = 512
    """A stride that is a multiple of this many elements maps the loads of an unrolled reduction to a few cache sets."""
    small_window_taps: int = 3 * 3
    """The maximum tap count for which a window with weights leaves enough registers for unroll-and-jam."""
    large_window_taps: int = 5 * 5
    """The maximum tap count for which a window without weights leaves enough registers for unroll-and-jam."""
    small_window_jam_factor: int = 4
    """The number of jammed rows for a window of at most `small_window_taps` taps."""
    large_window_jam_factor: int = 2
    """The number of jammed rows for a window above `small_window_taps`, which needs more registers per row."""
    wide_window_jam_factor: int = 8
    """The number of jammed rows for a window without weights that has about as many taps, or more."""
    max_jammed_taps: int = 32
    """The maximum tap count of a jammed window, which bounds the compile time."""
    max_jammed_rows: int = 24
    """The maximum row count of a plane whose rows are all jammed."""
    row_jam_factor: int = 4
    """The number of long rows that are reduced together."""
    min_jammed_extent: int = 8
    """The minimum row count per tile for which unroll-and-jam amortizes the cost of its remainder loop."""
    min_jammed_iterations: int = 200_000
    """The minimum iteration count for which the loads that unroll-and-jam saves justify the extra compile time."""

    # Tiling
    strip_bytes: int = 2048
    """The size of the accumulators of one strip of a strided reduction, which stay in the L1 cache."""
    min_strip_bytes: int = 512
    """The minimum strip size that saturates memory bandwidth. A register file up to this size needs strips."""
    strip_rows: int = 4
    """The number of rows added per pass over a strip, which amortizes loading and storing the accumulators."""
    target_tile_bytes: int = 8 * 1024
    """The data size of one stage per tile, chosen so that several stages fit in the L1 cache."""
    min_streamed_row_bytes: int = 384
    """The minimum size of a one-row tile. In a shorter row, unaligned loads would wait for the preceding stores."""
    max_window_terms: int = 32
    """The maximum term count of a window. A longer reduction is assumed to read distinct data for each term."""
    max_divisor_distance: int = 4096
    """The maximum number of tile sizes tested as divisors of the extent, which bounds the scheduling time."""
    min_prefetch_operations: int = 8
    """The minimum operation count per vector for which computation can hide the latency of a prefetch."""
    min_prefetched_l2_multiple: int = 2
    """A buffer is prefetched only if it is larger than this multiple of the L2 cache, so that it is not cached."""
    prefetch_distance_l2_divisor: int = 2
    """The prefetch distance is at most 1/divisor of the L2 cache, so that lines are not evicted before use."""
    speculation_iteration_threshold: int = 50_000
    """The iteration count of an arg-reduction above which speculation justifies a second copy of the code."""

    # Parallelism
    tasks_per_core: int = 6
    """The number of tasks per core at which a load imbalance of one task is acceptable."""
    min_parallel_cost: int = 12_000
    """The minimum cost, in operations, for which parallel execution amortizes the thread wake-up latency."""


@dataclass(frozen=True, kw_only=True)
class CPUMachine(VectorMachine):
    register_count: int
    has_lane_masks: bool
    """Whether masked operations have the same cost as unmasked operations, for every dtype."""
    terms_per_word: int
    """The maximum number of narrow integer products that one instruction accumulates per 32-bit lane."""
    l1_bytes: int = 32 * 1024
    l1_ways: int = 8
    l2_bytes: int = 512 * 1024
    page_bytes: int = 4096
    costs: CPUCostParameters = CPUCostParameters()
