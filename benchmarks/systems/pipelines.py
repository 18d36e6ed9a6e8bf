"""Pool and argmax workloads for Halide: separable definitions, static shapes, Adams2019, and a preallocated output."""

import os
import time
from functools import cache
from pathlib import Path

import halide as hl
import numpy as np


@cache
def _load_autoscheduler():
    hl.load_plugin(str(next(Path(hl.install_dir()).rglob("*autoschedule_adams2019.*"))))


def _replace_item(index, dim, value):
    return [*index[:dim], value, *index[dim + 1 :]]


def _define_pool(workload, image, shape, index):
    """Return the pooled expression and the output shape. `shape` and `index` are in Halide's order, innermost first."""
    kernel_size, stride, pad_width, is_max_pool = (
        workload.options["k"],
        workload.options["s"],
        workload.options["p"],
        workload.kind == "max_pool",
    )
    spatial_dims = [dim + ("channels_last" in workload.options) for dim in range(len(shape) - 2)]
    padding_value = image.type().min() if is_max_pool else hl.cast(image.type(), 0)
    stage, tap_count = hl.BoundaryConditions.constant_exterior(image, padding_value) if pad_width else image, 1
    for dim in reversed(spatial_dims):
        window_start, reduction_stage = index[dim] * stride - pad_width, hl.Func()
        if kernel_size <= 5:
            first_tap, *remaining_taps = (
                stage[_replace_item(index, dim, window_start + tap)] for tap in range(kernel_size)
            )
            reduction_stage[index] = (
                hl.max(first_tap, *remaining_taps) if is_max_pool else sum(remaining_taps, first_tap)
            )
        else:
            reduction_stage[index] = (hl.maximum if is_max_pool else hl.sum)(
                stage[_replace_item(index, dim, window_start + hl.RDom([(0, kernel_size)]).x)]
            )
        stage, tap_count = (
            reduction_stage,
            tap_count * (hl.min(window_start + kernel_size, shape[dim]) - hl.max(window_start, 0)),
        )
        shape = _replace_item(shape, dim, (shape[dim] + 2 * pad_width - kernel_size) // stride + 1)
    return stage[index] if is_max_pool else stage[index] / hl.cast(image.type(), tap_count), shape


def prepare_halide(workload, arrays):
    if workload.family != "pool" and workload.kind != "argmax":
        return None
    _load_autoscheduler()
    x, shape = arrays[0], list(arrays[0].shape[::-1])
    input_buffer = hl.Buffer(x)
    image, index = hl.ImageParam(input_buffer.type(), x.ndim), [hl.Var() for _ in shape]
    _set_static_shape(image, shape)
    if workload.kind == "argmax":
        dim = x.ndim - 1 - workload.options["axis"]
        value = hl.argmax(image[_replace_item(index, dim, hl.RDom([(0, shape[dim])]).x)])[0]
        del shape[dim], index[dim]
    elif workload.kind == "global_avg_pool":
        spatial_domain = hl.RDom([(0, shape[0]), (0, shape[1])])
        value, shape = (
            hl.sum(image[[spatial_domain.x, spatial_domain.y, *index[2:]]]) / (shape[0] * shape[1]),
            [1, 1, *shape[2:]],
        )
    else:
        value, shape = _define_pool(workload, image, shape, index)
    output_stage = hl.Func()
    output_stage[index] = value
    output_stage.set_estimates([(0, extent) for extent in shape])
    for var, extent in zip(index, shape):
        output_stage.bound(var, 0, extent)
    _set_static_shape(output_stage.output_buffer(), shape)
    pipeline, target = hl.Pipeline(output_stage), hl.get_host_target()
    pipeline.apply_autoscheduler(
        target, hl.AutoschedulerParams("Adams2019", {"parallelism": str(os.process_cpu_count())})
    )
    compiled_pipeline, output_array = (
        pipeline.compile_to_callable([image], target),
        np.empty(shape[::-1], "int32" if workload.kind == "argmax" else x.dtype),
    )
    output_buffer = hl.Buffer(output_array)

    def run_pipeline():
        compiled_pipeline(input_buffer, output_buffer)
        return output_array

    return run_pipeline


def _set_static_shape(buffer, shape):
    for dim, extent in enumerate(shape):
        buffer.dim(dim).set_bounds(0, extent).set_stride(int(np.prod(shape[:dim]))).set_estimate(0, extent)


def measure_pool_build_seconds():
    """Return the time to define, schedule manually and compile a padded 3x3 max pool of stride 2."""
    start_time = time.perf_counter()
    image, output_stage, (x, y, c) = hl.ImageParam(hl.Float(32), 3), hl.Func(), (hl.Var() for _ in range(3))
    _set_static_shape(image, [112, 112, 64])
    padded_image, window = hl.BoundaryConditions.constant_exterior(image, image.type().min()), range(-1, 2)
    output_stage[x, y, c] = hl.max(*(padded_image[2 * x + dx, 2 * y + dy, c] for dy in window for dx in window))
    _set_static_shape(output_stage.output_buffer(), [56, 56, 64])
    output_stage.vectorize(x, 8).parallel(c).compile_to_callable([image], hl.get_host_target())
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(min(measure_pool_build_seconds() for _ in range(5)))
