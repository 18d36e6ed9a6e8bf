"""The operators, dtypes and sizes that are sampled for each target."""

from tests.fuzzing.automatic import contractions, custom, movement, pointwise, reductions
from tests.fuzzing.automatic.program import Profile

_LINEAR_OPERATORS = {
    pointwise.add_or_multiply_operands: 8,
    pointwise.subtract_operands: 4,
    pointwise.apply_scale_and_shift: 2,
    pointwise.compute_extremum: 2,
    pointwise.apply_rectifier: 3,
    pointwise.apply_math_function: 3,
    reductions.reduce_sum: 8,
    reductions.reduce_extremum: 5,
    movement.transpose_axes: 5,
    movement.reshape_axes: 4,
    movement.slice_axes: 4,
    movement.permute_axis_elements: 2,
    movement.pad_axes: 3,
    movement.concatenate_operands: 3,
    movement.tile_or_mask_tensor: 2,
    contractions.multiply_matrices: 12,
    contractions.apply_einsum: 8,
    contractions.apply_einsum_chain: 2,
    contractions.apply_convolution: 20,  # The sampling weight is high, since most operands fail its preconditions.
    contractions.pool_windows: 10,
    custom.define_contraction: 3,
    custom.define_stencil: 3,
    custom.define_window: 3,
    custom.define_prefix_sum: 1,
}
_ALL_OPERATORS = _LINEAR_OPERATORS | {
    pointwise.divide_operands: 3,
    pointwise.apply_root_or_logarithm: 2,
    pointwise.apply_gelu_or_cosine: 2,
    pointwise.apply_comparison: 3,
    pointwise.convert_dtype: 3,
    pointwise.apply_bitwise_operator: 2,
    reductions.find_extremum_index: 4,
    reductions.compute_deviation: 3,
    reductions.normalize_rows: 3,
    reductions.apply_softmax: 5,
    reductions.compute_cumulative_sum: 2,
    reductions.sort_axis: 4,
    reductions.find_median: 1,
    movement.gather_elements: 5,
    movement.scatter_elements: 2,
    custom.define_distances: 4,
    custom.define_recurrence: 2,
}
_ALL_DTYPES = [
    *("bool", "float16", "bfloat16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]

PROFILES = {
    "host": Profile(
        _ALL_OPERATORS,
        [*_ALL_DTYPES, *["float32"] * 12, "float64", "uint8"],
        max_elements=400_000,
        max_iterations=60_000_000,
        symbolic_probability=0.25,
    ),
    # An emulator executes about 50,000 instructions per second, and DaVinci's scalar pipe executes several
    # instructions per element.
    "davinci": Profile(
        _ALL_OPERATORS, [*_ALL_DTYPES, *["float16"] * 12, *["float32"] * 8], max_elements=8000, max_iterations=150_000
    ),
    "pim": Profile(
        _LINEAR_OPERATORS,
        ["float32", "float32", "float32", "float16", "int8", "uint8", "int16", "int32", "int64"],
        max_elements=8000,
        max_iterations=150_000,
        is_linear=True,
    ),
}
