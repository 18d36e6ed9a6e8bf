"""Custom operators defined with `tx.compute` and `tx.recurrence`."""

from functools import partial

import numpy as np

import texpr as tx
from tests.fuzzing.automatic.contractions import extract_windows, generate_contraction
from tests.fuzzing.automatic.pointwise import require_numeric_dtype
from tests.fuzzing.automatic.values import (
    SUM_ERROR,
    apply_monotonic_function,
    apply_polynomial,
    create_value,
    is_float,
    require_precondition,
)


def replace_index(indices, axis, index):
    return (*indices[:axis], index, *indices[axis + 1 :])


def define_contraction(program, x):
    y, left_labels, right_labels, result_labels = generate_contraction(program, x)
    extents = dict(zip(right_labels, y.tensor.shape)) | dict(zip(left_labels, x.tensor.shape))
    reduction_axes = {
        label: tx.reduce_axis(extents[label], label) for label in left_labels if label not in result_labels
    }
    # In `tx.compute`, integer products wrap in the dtype of their operands.
    dtype = "float32" if program.profile.is_linear else "int32"
    is_integer = not is_float(x.dtype) and not is_float(y.dtype)
    require_precondition(not is_integer or max(np.abs(x.expected).max(), np.abs(y.expected).max()) < 2**15)

    def define_element(*indices):
        indices_by_label = dict(zip(result_labels, indices)) | reduction_axes
        a, b = (
            x.tensor[*(indices_by_label[label] for label in left_labels)],
            y.tensor[*(indices_by_label[label] for label in right_labels)],
        )
        return tx.sum(a.astype(dtype) * b.astype(dtype) if is_integer else a * b, list(reduction_axes.values()))

    require_precondition(not (is_integer and program.profile.is_linear))
    tensor = tx.compute([extents[label] for label in result_labels], define_element)
    return apply_polynomial(
        tensor, partial(np.einsum, f"{left_labels},{right_labels}->{result_labels}", optimize=True), x, y
    )


def define_stencil(program, x):
    """Define the sum of an element and its neighbors along one or two axes, with clamped or periodic indices."""
    require_numeric_dtype(x)
    axes, is_periodic = {program.choose_axis(x), program.choose_axis(x)}, program.rng.random() < 0.3
    offsets = [
        (axis, offset) for axis in sorted(axes) for offset in program.rng.choice([(-1, 1), (1, 2), (-2, -1, 1, 2)])
    ]

    def shift_index(clip_index, index, offset, extent):
        return (index + offset) % extent if is_periodic else clip_index(index + offset, 0, extent - 1)

    def define_element(*indices):
        neighbor_indices = (
            replace_index(indices, axis, shift_index(tx.clip, indices[axis], offset, x.tensor.shape[axis]))
            for axis, offset in offsets
        )
        return sum((x.tensor[neighbor_index] for neighbor_index in neighbor_indices), x.tensor[indices] * 2)

    def compute_stencil(a):
        index_ranges = [np.arange(extent) for extent in a.shape]
        return 2 * a + sum(
            a.take(shift_index(np.clip, index_ranges[dim], offset, a.shape[dim]), dim) for dim, offset in offsets
        )

    return apply_polynomial(tx.compute(x.tensor.shape, define_element), compute_stencil, x)


def define_window(program, x):
    """Define a predicated sliding sum or maximum along any axis."""
    require_numeric_dtype(x)
    rng, axis = program.rng, program.choose_axis(x)
    radius, stride, is_sum = rng.choice([1, 1, 2, 3, 10, 24]), rng.choice([1, 1, 2]), rng.random() < 0.5
    program.require_iteration_limit(x.expected.size, 2 * radius + 1, 8)
    extent, window_axis = x.tensor.shape[axis], tx.reduce_axis(2 * radius + 1, "tap")

    def define_element(*indices):
        index = stride * indices[axis] + window_axis - radius
        term = x.tensor[replace_index(indices, axis, index)]
        return (tx.sum if is_sum else tx.max)(term, window_axis, where=(index >= 0) & (index < extent))

    tensor = tx.compute(replace_index(x.tensor.shape, axis, (extent + stride - 1) // stride), define_element)
    get_windows = partial(
        extract_windows, axes=(axis,), kernel_shape=[2 * radius + 1], stride=stride, padding=radius, dilation=1
    )
    if is_sum:
        return apply_polynomial(tensor, lambda a: get_windows(a).sum(-1), x)
    return apply_monotonic_function(tensor, lambda a: get_windows(a, fill_value=-np.inf).max(-1), x)


def define_prefix_sum(program, x):
    """Define a sum over a triangular domain."""
    require_numeric_dtype(x)
    axis = program.choose_axis(x)
    program.require_iteration_limit(x.expected.size, x.shape[axis], 4)
    k = tx.reduce_axis(x.tensor.shape[axis], "k")
    tensor = tx.compute(x.tensor.shape, lambda *i: tx.sum(x.tensor[replace_index(i, axis, k)], k, where=k <= i[axis]))
    return apply_polynomial(tensor, lambda a: np.cumsum(a, axis), x)


def define_distances(program, x):
    """Define the L1 or squared distance from each row of `x` to each of a set of points."""
    require_precondition(x.ndim and x.dtype.name in ("float32", "float64") and x.is_exact)
    point_count, exponent = program.choose_extent(), program.rng.choice([1, 2])
    program.require_iteration_limit(x.expected.size, point_count, 16)
    points, k = (
        program.create_input([point_count, x.shape[-1]], x.dtype.name, True),
        tx.reduce_axis(x.tensor.shape[-1], "k"),
    )
    tensor = tx.compute(
        (*x.tensor.shape[:-1], points.tensor.shape[0]),
        lambda *i: tx.sum(abs(x.tensor[*i[:-1], k] - points.tensor[i[-1], k]) ** exponent, k),
    )
    expected = (np.abs(x.expected[..., None, :] - points.expected) ** exponent).sum(-1)
    is_exact = x.is_integral and points.is_integral and not (expected >= 2**24).any()
    return create_value(tensor, expected, None if is_exact else SUM_ERROR[x.dtype.name] * expected)


def define_recurrence(program, x):
    """Define an exponential moving sum, or a cumulative maximum, along any axis."""
    axis = program.choose_axis(x)
    require_precondition(x.shape[axis] <= 4096)
    is_linear = x.dtype.name in ("float32", "float64") and program.rng.random() < 0.6

    def define_element(state_tensor, *indices):
        previous_state, input_element = state_tensor[replace_index(indices, axis, indices[axis] - 1)], x.tensor[indices]
        updated_state = 0.5 * previous_state + input_element if is_linear else tx.maximum(previous_state, input_element)
        return tx.where(indices[axis] > 0, updated_state, input_element)

    def compute_moving_sum(a):
        result = np.moveaxis(a, axis, 0).copy()
        for index in range(1, len(result)):
            result[index] += 0.5 * result[index - 1]
        return np.moveaxis(result, 0, axis)

    tensor = tx.recurrence(x.tensor.shape, define_element, x.dtype)
    if is_linear:
        return apply_polynomial(tensor, compute_moving_sum, x, has_integer_coefficients=False)
    return apply_monotonic_function(tensor, lambda a: np.maximum.accumulate(a, axis), x)
