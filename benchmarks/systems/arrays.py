"""Workload implementations for NumPy, and for XLA through JAX."""

from functools import partial

import numpy as np

from benchmarks.systems.formulas import get_formula


def prepare_numpy(workload, arrays):
    def compute_topk(x):
        indices = np.argpartition(x, -workload.options["k"])[:, -workload.options["k"] :]
        indices = np.take_along_axis(indices, np.argsort(-np.take_along_axis(x, indices, 1)), 1)
        return np.take_along_axis(x, indices, 1), indices

    function = compute_topk if workload.kind == "topk" else get_formula(np, workload)
    return function and partial(function, *arrays)


def prepare_xla(workload, arrays):
    import jax
    from jax import lax

    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    options, x = workload.options, arrays[0]

    def reduce_window(values, initial_value, combine):
        def expand_to_axes(value, non_spatial_value):
            spatial_values = [value] * (x.ndim - 2)
            return (
                [non_spatial_value, *spatial_values, non_spatial_value]
                if "channels_last" in options
                else [non_spatial_value, non_spatial_value, *spatial_values]
            )

        geometry = (
            expand_to_axes(options["k"], 1),
            expand_to_axes(options["s"], 1),
            expand_to_axes((options["p"], options["p"]), (0, 0)),
        )
        return lax.reduce_window(values, x.dtype.type(initial_value), combine, *geometry)

    if workload.kind == "avg_pool":
        # Precompute `tap_counts` as a NumPy array, because XLA would take minutes to constant-fold them.
        tap_counts = np.asarray(
            reduce_window(np.ones_like(x[:1, ..., :1] if "channels_last" in options else x[:1, :1]), 0, lax.add)
        )
    function = {
        "max_pool": lambda x: reduce_window(x, -np.inf if x.dtype.kind == "f" else 0, lax.max),
        "avg_pool": lambda x: reduce_window(x, 0, lax.add) / tap_counts,
        "topk": lambda x: lax.top_k(x, options["k"]),
        "conv": lambda x, w: lax.conv_general_dilated(
            x, w, [options["s"]] * 2, [(options["p"], options["p"])] * 2, feature_group_count=options["group"]
        ),
    }.get(workload.kind) or get_formula(jax.numpy, workload)
    compiled_function, device_arrays = jax.jit(function), jax.device_put(arrays)
    if workload.kind == "topk":
        return lambda: jax.block_until_ready(compiled_function(*device_arrays))
    return lambda: compiled_function(*device_arrays).block_until_ready()
