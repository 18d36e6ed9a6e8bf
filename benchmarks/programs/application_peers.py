"""The application kernels for NumPy or SciPy and for XLA: a specialized implementation, or else the shared formula."""

from functools import partial

import numpy as np

from benchmarks.programs import application_formulas as formulas
from benchmarks.programs.application_formulas import BIN_COUNT, DISPARITY_COUNT, WINDOW_LENGTH


def _compute_time_warping_by_diagonals(a, b):
    second_previous_costs, previous_costs = np.full((2, len(a) + 1), np.inf, "float32")
    second_previous_costs[0], reversed_b = 0, b[::-1]
    for diagonal_index in range(len(a) + len(b) - 1):
        lo, hi = max(diagonal_index - len(b) + 1, 0), min(diagonal_index + 1, len(a))
        current_costs, offset = np.full_like(previous_costs, np.inf), len(b) - 1 - diagonal_index
        min_cost = np.minimum(
            np.minimum(previous_costs[lo:hi], second_previous_costs[lo:hi]), previous_costs[lo + 1 : hi + 1]
        )
        current_costs[lo + 1 : hi + 1] = np.abs(a[lo:hi] - reversed_b[offset + lo : offset + hi]) + min_cost
        second_previous_costs, previous_costs = previous_costs, current_costs
    return previous_costs[-1]


def _compute_median_filter(image):
    from scipy import ndimage

    return ndimage.median_filter(image, 3, mode="nearest")


def get_numpy_function(kernel_name):
    specialized_kernels = {
        "median_filter": _compute_median_filter,
        "rolling_std": lambda series: np.lib.stride_tricks.sliding_window_view(series, WINDOW_LENGTH, -1).std(-1),
        "time_warping": _compute_time_warping_by_diagonals,
        "histogram": lambda values: np.bincount(formulas.compute_bin_indices(np, values), minlength=BIN_COUNT),
        "stereo": partial(formulas.compute_stereo, np, disparity_count=DISPARITY_COUNT),
    }
    return specialized_kernels.get(kernel_name) or partial(getattr(formulas, f"compute_{kernel_name}"), np)


def compute_with_jax(kernel_name, jax, *arrays):
    jnp = jax.numpy

    def compute_median_filter(image):
        padded_image, (height, width) = jnp.pad(image, 1, mode="edge"), image.shape
        windows = jnp.stack([padded_image[y : y + height, x : x + width] for y in range(3) for x in range(3)], -1)
        return jnp.sort(windows)[..., 4]

    def compute_rolling_std(series):
        shifted_series = [series[:, k : series.shape[1] - WINDOW_LENGTH + 1 + k] for k in range(WINDOW_LENGTH)]
        mean = sum(shifted_series) / WINDOW_LENGTH
        return jnp.sqrt(sum((values - mean) ** 2 for values in shifted_series) / WINDOW_LENGTH)

    def compute_time_warping(a, b):
        reversed_b, boundary_cost = jnp.pad(b[::-1], len(a), constant_values=jnp.inf), jnp.full(1, jnp.inf)

        def compute_diagonal(state, diagonal_index):
            second_previous_costs, previous_costs = state
            distances = jnp.abs(a - jax.lax.dynamic_slice(reversed_b, [len(a) + len(b) - 1 - diagonal_index], a.shape))
            return (
                previous_costs,
                jnp.concatenate(
                    [
                        boundary_cost,
                        distances
                        + jnp.minimum(jnp.minimum(previous_costs[:-1], second_previous_costs[:-1]), previous_costs[1:]),
                    ]
                ),
            ), None

        initial_costs = jnp.full(len(a) + 1, jnp.inf)
        return jax.lax.scan(
            compute_diagonal, (initial_costs.at[0].set(0), initial_costs), jnp.arange(len(a) + len(b) - 1)
        )[0][1][-1]

    specialized_kernels = {
        "median_filter": compute_median_filter,
        "rolling_std": compute_rolling_std,
        "time_warping": compute_time_warping,
        "histogram": lambda values: jnp.bincount(formulas.compute_bin_indices(jnp, values), length=BIN_COUNT),
        "stereo": partial(formulas.compute_stereo, jnp, disparity_count=DISPARITY_COUNT),
    }
    function = specialized_kernels.get(kernel_name) or partial(getattr(formulas, f"compute_{kernel_name}"), jnp)
    return function(*arrays)
