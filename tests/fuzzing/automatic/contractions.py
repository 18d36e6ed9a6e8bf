"""Matrix products, einsums, convolutions and pools."""

import math
from functools import partial

import numpy as np

from tests.fuzzing.automatic.pointwise import require_numeric_dtype
from tests.fuzzing.automatic.values import apply_monotonic_function, apply_polynomial, is_float, require_precondition
from texpr import ops


def multiply_matrices(program, x):
    require_numeric_dtype(x)
    require_precondition(x.ndim)
    rng, column_count = program.rng, program.choose_extent()
    if x.ndim > 1 and rng.random() < 0.15:
        y = apply_monotonic_function(ops.transpose(x.tensor, [*range(x.ndim - 2), -1, -2]), lambda a: a.mT, x)
    else:
        batch_shape = [extent if rng.random() < 0.9 else 1 for extent in x.shape[:-2]] if rng.random() < 0.6 else []
        y = program.create_operand([*batch_shape, x.shape[-1], column_count] if rng.random() < 0.9 else x.shape[-1:], x)
    column_count = y.shape[-1] if y.ndim > 1 else 1
    program.require_iteration_limit(x.expected.size, column_count)
    require_precondition(x.expected.size // x.shape[-1] * column_count <= 2 * program.profile.max_elements)
    return apply_polynomial(x.tensor @ y.tensor, np.matmul, x, y)


def generate_contraction(program, x):
    """Return a right operand for `x`, and the einsum labels of `x`, of that operand and of the result."""
    require_numeric_dtype(x)
    require_precondition(x.ndim)
    rng, left_labels = program.rng, "abcdefg"[: x.ndim]
    extents = dict(zip(left_labels, x.shape)) | {
        label: program.choose_extent() for label in "yz"[: rng.choice([0, 1, 1, 1, 2])]
    }
    reduced_labels = rng.sample(left_labels, min(rng.choice([1, 1, 1, 2]), x.ndim))
    right_labels = [
        label for label in extents if label in reduced_labels or label not in left_labels or rng.random() < 0.4
    ]
    result_labels = [label for label in extents if label not in reduced_labels]
    for labels in (right_labels, result_labels):
        if rng.random() < 0.4:
            rng.shuffle(labels)
    program.require_iteration_limit(*extents.values())
    require_precondition(math.prod(extents[label] for label in result_labels) <= 2 * program.profile.max_elements)
    return (
        program.create_operand([extents[label] for label in right_labels], x),
        left_labels,
        "".join(right_labels),
        "".join(result_labels),
    )


def apply_einsum(program, x):
    y, left_labels, right_labels, result_labels = generate_contraction(program, x)
    subscripts = f"{left_labels},{right_labels}->{result_labels}"
    tensor = ops.einsum(subscripts, x.tensor, y.tensor)
    return apply_polynomial(tensor, partial(np.einsum, subscripts, optimize=True), x, y)


def apply_einsum_chain(program, x):
    require_numeric_dtype(x)
    require_precondition(x.ndim)
    inner_extent, column_count = program.choose_extent(), program.choose_extent()
    program.require_iteration_limit(x.expected.size, inner_extent, max(column_count / 16, 1))
    require_precondition(x.expected.size // x.shape[-1] * column_count <= 2 * program.profile.max_elements)
    y, z = (program.create_operand(shape, x) for shape in ([x.shape[-1], inner_extent], [inner_extent, column_count]))
    tensor = ops.einsum("...i,ij,jk->...k", x.tensor, y.tensor, z.tensor)
    return apply_polynomial(tensor, lambda a, b, c: a @ b @ c, x, y, z)


def extract_windows(array, axes, kernel_shape, stride, padding, dilation, fill_value=0.0):
    """Return a sliding window view of `array`, with one trailing window axis for each of `axes`."""
    pad_widths = [(padding, padding) if axis in axes else (0, 0) for axis in range(array.ndim)]
    dilated_extents = [(kernel_size - 1) * dilation + 1 for kernel_size in kernel_shape]
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(array, pad_widths, constant_values=fill_value), dilated_extents, axes
    )
    strides = [stride if axis in axes else 1 for axis in range(array.ndim)] + [dilation] * len(axes)
    return windows[*(slice(None, None, axis_stride) for axis_stride in strides)]


def choose_window_parameters(program, extents, kernel_sizes):
    """Return the kernel shape, the stride, the padding and the dilation."""
    rng = program.rng
    kernel_shape = (
        [rng.choice(kernel_sizes)] * len(extents) if rng.random() < 0.8 else rng.choices(kernel_sizes, k=len(extents))
    )
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3, kernel_shape[0]]), rng.choice([1, 1, 1, 1, 2])
    padding = rng.choice([0, min(kernel_shape) // 2])
    require_precondition(
        all(
            (kernel_size - 1) * dilation < extent + padding and extent >= dilation
            for kernel_size, extent in zip(kernel_shape, extents)
        )
    )
    return kernel_shape, stride, padding, dilation


def apply_convolution(program, x):
    require_numeric_dtype(x)
    require_precondition(3 <= x.ndim <= 5)
    rng, axes, (batch_size, channel_count) = program.rng, tuple(range(2, x.ndim)), x.shape[:2]
    kernel_shape, stride, padding, dilation = window_parameters = choose_window_parameters(
        program, x.shape[2:], [1, 1, 2, 3, 3, 3, 5, 7]
    )
    group_count = rng.choice([1, 1, 1, channel_count, math.gcd(channel_count, rng.choice([2, 4, 8]))])
    group_count = group_count if isinstance(x.tensor.shape[1], int) else 1
    filter_count = group_count * (rng.choice([1, 1, 2, 4, 16]) if group_count > 1 else program.choose_extent())
    position_count = x.expected.size // channel_count / stride ** len(axes)
    program.require_iteration_limit(position_count, filter_count, channel_count // group_count, *kernel_shape)
    require_precondition(
        max(filter_count, channel_count * math.prod(kernel_shape) / 8) * position_count
        <= 2 * program.profile.max_elements
    )
    weights = program.create_operand([filter_count, channel_count // group_count, *kernel_shape], x)
    require_precondition(
        all(isinstance(extent, int) for extent in (weights.tensor.shape[0], *weights.tensor.shape[2:]))
    )
    require_precondition(group_count == 1 or isinstance(weights.tensor.shape[1], int))

    def compute_convolution(input_array, weight_array):
        windows = extract_windows(input_array, axes, *window_parameters)
        output_shape = windows.shape[2 : x.ndim]
        windows = windows.reshape(batch_size, group_count, channel_count // group_count, -1, math.prod(kernel_shape))
        weight_array = weight_array.reshape(group_count, filter_count // group_count, channel_count // group_count, -1)
        return np.einsum("bgcpk,gfck->bgfp", windows, weight_array, optimize=True).reshape(
            batch_size, filter_count, *output_shape
        )

    tensor = ops.conv(x.tensor, weights.tensor, None, stride, padding, dilation, group_count)
    return apply_polynomial(tensor, compute_convolution, x, weights)


def pool_windows(program, x):
    require_numeric_dtype(x)
    rng = program.rng
    is_channels_last, rank = rng.random() < 0.3, rng.choice([1, 2, 2, 2, 3])
    require_precondition(rank + is_channels_last <= x.ndim)
    axes = tuple(range(x.ndim - rank - is_channels_last, x.ndim - is_channels_last))
    window_parameters = choose_window_parameters(
        program, [x.shape[axis] for axis in axes], [2, 2, 3, 3, 3, 4, 5, 7, 13, 31]
    )
    kernel_shape, stride = window_parameters[:2]
    program.require_iteration_limit(x.expected.size / stride**rank, 8, *kernel_shape)
    window_axes = tuple(range(-rank, 0))
    if rng.random() < 0.6 or not is_float(x.dtype):
        tensor = ops.max_pool(x.tensor, *window_parameters, channels_last=is_channels_last)
        return apply_monotonic_function(
            tensor, lambda a: extract_windows(a, axes, *window_parameters, fill_value=-np.inf).max(window_axes), x
        )
    element_counts = extract_windows(np.ones(x.shape), axes, *window_parameters).sum(window_axes)
    tensor = ops.avg_pool(x.tensor, *window_parameters, channels_last=is_channels_last)
    return apply_polynomial(
        tensor,
        lambda a: extract_windows(a, axes, *window_parameters).sum(window_axes) / element_counts,
        x,
        has_integer_coefficients=False,
    )
