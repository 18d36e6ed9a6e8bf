"""Definitions that programs from several fields share."""

import texpr as tx
from texpr import ops


def define_windows(x, length, step=1):
    """Return the sliding windows of the last axis of `x`, as a new last axis."""
    shape = (*x.shape[:-1], (x.shape[-1] - length) // step + 1, length)
    return tx.compute(shape, lambda *index: x[(*index[:-2], index[-2] * step + index[-1])])


def define_correlation(x, taps, step=1):
    return ops.sum(define_windows(x, taps.shape[0], step) * taps, -1)


def define_image_windows(image, size):
    """Return the square neighborhood of each pixel, with clamped edges, as two new last axes."""
    padded_image = ops.pad(image, [(size // 2,) * 2] * 2 + [(0, 0)] * (image.ndim - 2), mode="edge")
    return tx.compute(
        (*image.shape, size, size), lambda y, x, *index: padded_image[(y + index[-2], x + index[-1], *index[:-2])]
    )


def define_filter(image, weights):
    return ops.sum(define_image_windows(image, weights.shape[0]) * weights, (-2, -1))


def define_scan(x, combine, axis=-1):
    """Return the recurrence `y[t] = combine(y[t - 1], x[t])` along `axis`, which starts with `x[0]`."""

    def compute_element(y, *index):
        previous_index = list(index)
        previous_index[axis] -= 1
        return tx.where(index[axis] > 0, combine(y[tuple(previous_index)], x[index]), x[index])

    return tx.recurrence(x.shape, compute_element, x.dtype)


def define_search_sorted(edges, values):
    """Return the number of `edges` that are at most each of `values`, by binary search."""
    position = ops.zeros(values.shape, "int32")
    for bit in reversed(range(edges.shape[0].bit_length())):
        candidate = position + (1 << bit)
        edge = ops.take(edges, tx.minimum(candidate, edges.shape[0]) - 1)
        position = tx.where((candidate <= edges.shape[0]) & (edge <= values), candidate, position)
    return position
