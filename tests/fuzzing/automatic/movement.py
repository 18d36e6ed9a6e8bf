"""Operators that copy elements: views, padding, concatenation, gathers and scatters."""

import math

import numpy as np

from tests.fuzzing.automatic.pointwise import require_numeric_dtype
from tests.fuzzing.automatic.values import apply_monotonic_function, apply_polynomial, require_precondition
from texpr import ops


def apply_numpy_equivalent(operator_name, x, *arguments):
    """Apply `operator_name` from `tx.ops`, with the NumPy function of the same name as the reference."""
    return apply_monotonic_function(
        getattr(ops, operator_name)(x.tensor, *arguments), lambda a: getattr(np, operator_name)(a, *arguments), x
    )


def transpose_axes(program, x):
    require_precondition(x.ndim > 1)
    return apply_numpy_equivalent("transpose", x, program.rng.sample(range(x.ndim), x.ndim))


def reshape_axes(program, x):
    """Merge two adjacent axes, split one, or insert an axis of extent 1."""
    rng, axis = program.rng, program.choose_axis(x)
    is_merge = axis > 0 and rng.random() < 0.5
    is_static_extent = isinstance(x.tensor.shape[axis], int)
    split_factor = (
        rng.choice([divisor for divisor in (1, 2, 3, 4, 7, 8, 12, 16, 64) if x.shape[axis] % divisor == 0])
        if is_static_extent
        else 1
    )
    require_precondition(is_merge or x.ndim < 5)
    factor_order_stride = rng.choice([1, -1])

    def compute_shape(shape):
        if is_merge:
            return (*shape[: axis - 1], shape[axis - 1] * shape[axis], *shape[axis + 1 :])
        return (*shape[:axis], *(shape[axis] // split_factor, split_factor)[::factor_order_stride], *shape[axis + 1 :])

    tensor = x.tensor.reshape(compute_shape(x.tensor.shape))
    return apply_monotonic_function(tensor, lambda a: a.reshape(compute_shape(a.shape)), x)


def slice_axes(program, x):
    rng, index = program.rng, [slice(None)] * x.ndim
    for axis in {program.choose_axis(x), program.choose_axis(x)}:
        half_extent, strided_slices = x.shape[axis] // 2, [slice(None, None, stride) for stride in (2, 3, -1)]
        index[axis] = rng.choice(
            [0, -1, slice(1, None), slice(1, -1), slice(half_extent + 1), slice(half_extent, None), *strided_slices]
        )
    require_precondition(x.expected[*index].size and any(isinstance(subscript, slice) for subscript in index))
    return apply_monotonic_function(x.tensor[*index], lambda a: a[*index], x)


def permute_axis_elements(program, x):
    if program.rng.random() < 0.3:
        return apply_numpy_equivalent("flip", x, program.choose_axis(x))
    return apply_numpy_equivalent("roll", x, program.rng.choice([1, -1, 3, -7, 50]), program.choose_axis(x))


def pad_axes(program, x):
    rng, pad_widths = program.rng, [(0, 0)] * x.ndim
    mode = rng.choice(["constant", "constant", "edge", "reflect", "wrap", "symmetric"])
    for axis in {program.choose_axis(x), program.choose_axis(x)}:
        pad_widths[axis] = tuple(min(rng.randint(0, 3), x.shape[axis] - 1) for _ in range(2))
    return apply_numpy_equivalent("pad", x, pad_widths, mode)


def concatenate_operands(program, x):
    rng, axis = program.rng, program.choose_axis(x)
    operator_name = "stack" if x.ndim < 5 and rng.random() < 0.3 else "concatenate"
    compatible_values = [
        value for value in program.values if (str(value.tensor.shape), value.dtype) == (str(x.tensor.shape), x.dtype)
    ]
    shape = [
        program.choose_extent() if dim == axis and operator_name != "stack" else dim_extent
        for dim, dim_extent in enumerate(x.shape)
    ]
    other_operands = (
        rng.choices(compatible_values, k=rng.randint(1, 2))
        if rng.random() < 0.5
        else [program.create_operand(shape, x)]
    )
    tensor = getattr(ops, operator_name)([operand.tensor for operand in (x, *other_operands)], axis)
    return apply_monotonic_function(
        tensor, lambda *arrays: getattr(np, operator_name)(arrays, axis), x, *other_operands
    )


def tile_or_mask_tensor(program, x):
    if x.ndim > 1 and program.rng.random() < 0.5:
        return apply_numpy_equivalent(program.rng.choice(["tril", "triu"]), x, program.rng.choice([0, 0, 1, -2]))
    axis = program.choose_axis(x)
    return apply_numpy_equivalent("tile", x, [program.rng.randint(2, 3) if dim == axis else 1 for dim in range(x.ndim)])


def generate_indices(program, shape, extent):
    require_precondition(math.prod(shape) <= program.profile.max_elements)
    array = program.numpy_rng.integers(extent, size=shape, dtype=program.rng.choice(["int64", "int64", "int32"]))
    return program.wrap_array(array, may_be_constant=True).tensor, array


def gather_elements(program, x):
    rng, axis = program.rng, program.choose_axis(x)
    if rng.random() < 0.3:
        operator_name, shape = (
            "take_along_axis",
            [program.choose_extent() if dim == axis else dim_extent for dim, dim_extent in enumerate(x.shape)],
        )
    else:
        operator_name, shape = "take", [program.choose_extent() for _ in range(rng.choice([1, 1, 2]))]
        require_precondition(x.expected.size // x.shape[axis] * math.prod(shape) <= 2 * program.profile.max_elements)
    indices, index_array = generate_indices(program, shape, x.shape[axis])
    is_subscript = operator_name == "take" and rng.random() < 0.5
    tensor = (
        x.tensor[*[slice(None)] * axis, indices]
        if is_subscript
        else getattr(ops, operator_name)(x.tensor, indices, axis)
    )
    return apply_monotonic_function(tensor, lambda a: getattr(np, operator_name)(a, index_array, axis), x)


def scatter_elements(program, x):
    require_numeric_dtype(x)
    axis, extent = program.choose_axis(x), program.choose_extent()
    destination = program.create_input(
        [extent if dim == axis else dim_extent for dim, dim_extent in enumerate(x.shape)], x.dtype.name
    )
    indices, index_array = generate_indices(program, x.shape, extent)
    destination_indices = tuple(
        index_array if dim == axis else index for dim, index in enumerate(np.indices(x.shape, sparse=True))
    )

    def add_updates(initial_values, updates):
        result = initial_values.copy()
        np.add.at(result, destination_indices, updates)
        return result

    return apply_polynomial(ops.scatter_add(destination.tensor, indices, x.tensor, axis), add_updates, destination, x)
