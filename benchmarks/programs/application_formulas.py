"""The application kernels as whole-array formulas, for NumPy and for XLA. `xp` is `numpy` or `jax.numpy`."""

import functools

WINDOW_LENGTH, BIN_COUNT, DISPARITY_COUNT = 30, 256, 32


def compute_masked_attention(xp, q, k, v):
    scores = q @ k.transpose(0, 2, 1) / q.shape[-1] ** 0.5
    scores = xp.where(xp.tri(q.shape[1], dtype=bool), scores, -xp.inf)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def compute_bin_indices(xp, values):
    return xp.clip((values * BIN_COUNT).astype("int32"), 0, BIN_COUNT - 1)


def compute_resize(xp, image):
    """Upscale `image` by 1.5 with bilinear interpolation, along rows first and then along columns."""
    for axis, length in enumerate(image.shape[:2]):
        position = xp.clip((xp.arange(length * 3 // 2, dtype="float32") + 0.5) / 1.5 - 0.5, 0, length - 1)
        lower_index = xp.clip(position.astype("int32"), 0, length - 2)
        fraction = (position - lower_index.astype("float32")).reshape(-1, *[1] * (2 - axis))
        image = xp.take(image, lower_index, axis) * (1 - fraction) + xp.take(image, lower_index + 1, axis) * fraction
    return image


def compute_k_means_step(xp, points, centroids):
    nearest_centroid_indices = ((centroids**2).sum(-1) - 2 * points @ centroids.T).argmin(-1)
    membership_matrix = (nearest_centroid_indices == xp.arange(len(centroids))[:, None]).astype("float32")
    return membership_matrix @ points / xp.maximum(membership_matrix.sum(-1, keepdims=True), 1)


def reduce_windows(combine, x, window_size):
    """Reduce square windows of extent `window_size` in the last two axes of `x` with `combine`, one axis at a time."""
    vertical_reduction = functools.reduce(
        combine, (x[..., i : x.shape[-2] - window_size + 1 + i, :] for i in range(window_size))
    )
    return functools.reduce(
        combine, (vertical_reduction[..., i : x.shape[-1] - window_size + 1 + i] for i in range(window_size))
    )


def compute_opening(xp, image):
    eroded_image = reduce_windows(xp.minimum, xp.pad(image, 2, mode="edge"), 5)
    return reduce_windows(xp.maximum, xp.pad(eroded_image, 2, mode="edge"), 5)


def compute_stereo(xp, left_image, right_image, disparity_count):
    left_image, right_image, width = left_image.astype("int16"), right_image.astype("int16"), left_image.shape[1]
    differences = (
        xp.abs(left_image[:, disparity_count:] - right_image[:, disparity_count - d : width - d])
        for d in range(disparity_count)
    )
    return xp.stack([reduce_windows(xp.add, difference, 5) for difference in differences]).argmin(0)


def compute_stencil_3d(xp, u):
    interior_slice = slice(1, -1)
    z_sum, y_sum = (
        u[2:, interior_slice, interior_slice] + u[:-2, interior_slice, interior_slice],
        u[interior_slice, 2:, interior_slice] + u[interior_slice, :-2, interior_slice],
    )
    return 0.4 * u[interior_slice, interior_slice, interior_slice] + 0.1 * (
        z_sum + y_sum + u[interior_slice, interior_slice, 2:] + u[interior_slice, interior_slice, :-2]
    )
