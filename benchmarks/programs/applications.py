"""Ten application kernels that are not library operators, each at a small and a large size."""

from functools import partial

import texpr as tx
from benchmarks.programs.application_formulas import BIN_COUNT, DISPARITY_COUNT, WINDOW_LENGTH, compute_stencil_3d
from benchmarks.programs.application_peers import compute_with_jax, get_numpy_function
from benchmarks.programs.program import Program, sample_integers, sample_uniform
from texpr import ops


def define_median_filter(image):
    padded_image = ops.pad(image, 1, mode="edge")
    windows = tx.compute((*image.shape, 9), lambda y, x, k: padded_image[y + k // 3, x + k % 3])
    return ops.median(windows, -1)


def define_opening(image):
    def reduce_windows(reducer, source):
        padded_image, dy, dx = ops.pad(source, 2, mode="edge"), tx.reduce_axis(5), tx.reduce_axis(5)
        return tx.compute(source.shape, lambda y, x: reducer(padded_image[y + dy, x + dx], [dy, dx]))

    return reduce_windows(tx.max, reduce_windows(tx.min, image))


def define_rolling_std(series):
    row_count, step_count = series.shape
    return ops.std(
        tx.compute((row_count, step_count - WINDOW_LENGTH + 1, WINDOW_LENGTH), lambda row, t, k: series[row, t + k]), -1
    )


def define_masked_attention(q, k, v):
    scores = ops.einsum("hid,hjd->hij", q, k) / q.shape[-1] ** 0.5
    masked_scores = tx.compute(scores.shape, lambda h, i, j: tx.where(j <= i, scores[h, i, j], -float("inf")))
    return ops.softmax(masked_scores) @ v


def define_time_warping(a, b):
    def compute_cost(total, i, j):
        def load_predecessor(di, dj):
            return tx.where((i >= di) & (j >= dj), total[i - di, j - dj], float("inf"))

        min_cost = tx.minimum(tx.minimum(load_predecessor(1, 0), load_predecessor(1, 1)), load_predecessor(0, 1))
        return tx.abs(a[i] - b[j]) + tx.where(i + j > 0, min_cost, 0)

    return tx.recurrence((*a.shape, *b.shape), compute_cost)[-1, -1]


def define_histogram(values):
    bin_indices = tx.clip((values * BIN_COUNT).astype("int32"), 0, BIN_COUNT - 1)
    return ops.bincount(bin_indices, BIN_COUNT)


def define_resize(image):
    height, width, channel_count = image.shape

    def compute_sample_position(index, length):
        position = tx.clip((index + 0.5) / 1.5 - 0.5, 0, length - 1)
        lower_index = tx.clip(position.astype("int32"), 0, length - 2)
        return lower_index, position - lower_index.astype("float32")

    def interpolate_pixel(y, x, c):
        (top_row, y_fraction), (left_column, x_fraction) = (
            compute_sample_position(y, height),
            compute_sample_position(x, width),
        )
        top_row_value, bottom_row_value = (
            image[row, left_column, c] * (1 - x_fraction) + image[row, left_column + 1, c] * x_fraction
            for row in (top_row, top_row + 1)
        )
        return top_row_value * (1 - y_fraction) + bottom_row_value * y_fraction

    return tx.compute((height * 3 // 2, width * 3 // 2, channel_count), interpolate_pixel)


def define_k_means_step(points, centroids):
    nearest_centroid_indices = ops.argmin(ops.sum((points[:, None] - centroids) ** 2, -1), -1)
    cluster_sums = ops.scatter_add(
        centroids * 0, ops.broadcast_to(nearest_centroid_indices[:, None], points.shape), points
    )
    return (
        cluster_sums
        / tx.maximum(ops.bincount(nearest_centroid_indices, centroids.shape[0]), 1).astype("float32")[:, None]
    )


def define_stereo(left_image, right_image):
    height, width = left_image.shape
    left_image, right_image = left_image.astype("int16"), right_image.astype("int16")
    d, dy, dx = tx.reduce_axis(DISPARITY_COUNT), tx.reduce_axis(5), tx.reduce_axis(5)
    difference = tx.compute(
        (DISPARITY_COUNT, height, width - DISPARITY_COUNT),
        lambda d, y, x: tx.abs(left_image[y, x + DISPARITY_COUNT] - right_image[y, x + DISPARITY_COUNT - d]),
    )
    return tx.compute(
        (height - 4, width - DISPARITY_COUNT - 4),
        lambda y, x: tx.argmin(tx.sum(difference[d, y + dy, x + dx], [dy, dx], dtype="int16"), d),
    )


def define_stencil_3d(u):
    return compute_stencil_3d(ops, u)


def _create_program(kernel_name, shapes):
    sample_array = sample_integers if kernel_name in ("opening", "stereo") else sample_uniform
    return Program(
        f"{kernel_name} {'x'.join(map(str, shapes[0]))}",
        [sample_array(*shape) for shape in shapes],
        globals()[f"define_{kernel_name}"],
        numpy=get_numpy_function(kernel_name),
        jax=partial(compute_with_jax, kernel_name),
        # In k_means_step, a point equidistant from two centroids may be assigned to either cluster.
        # In resize, a float32 sample position near 1,000 has a rounding error of 1e-4.
        tolerance=2e-3 if kernel_name in ("k_means_step", "resize") else 1e-4,
    )


SHAPES_BY_KERNEL = {
    "median_filter": ([(60, 70)], [(1080, 1920)]),
    "opening": ([(60, 70)], [(1080, 1920)]),
    "rolling_std": ([(3, 500)], [(100, 10_000)]),
    "masked_attention": ([(2, 40, 24)] * 3, [(8, 500, 64)] * 3),
    "time_warping": ([(50,), (60,)], [(1500,), (2000,)]),
    "histogram": ([(3000,)], [(5_000_000,)]),
    "resize": ([(30, 40, 3)], [(720, 1280, 3)]),
    "k_means_step": ([(300, 3), (5, 3)], [(100_000, 20), (50, 20)]),
    "stereo": ([(30, 70)] * 2, [(375, 1242)] * 2),
    "stencil_3d": ([(14, 15, 17)], [(150, 160, 170)]),
}
PROGRAMS = [_create_program(kernel_name, shapes) for kernel_name, sizes in SHAPES_BY_KERNEL.items() for shapes in sizes]
