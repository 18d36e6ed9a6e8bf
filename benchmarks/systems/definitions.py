"""Workload implementations for texpr, with the automatic schedule."""

from functools import partial

import numpy as np

import texpr as tx
from texpr import ops


def define_workload(workload, arrays):
    """Return the outputs and placeholders of `workload`. Convolution weights are constants, as in ONNX models."""
    inputs = [tx.placeholder(array.shape, array.dtype) for array in arrays]
    x, y, options = inputs[0], inputs[-1], workload.options
    match workload.kind:
        case "max_pool" | "avg_pool":
            kernel_shape = (options["k"],) * (x.ndim - 2)
            result = getattr(ops, workload.kind)(
                x, kernel_shape, options["s"], options["p"], channels_last="channels_last" in options
            )
        case "global_avg_pool":
            result = ops.mean(x, (2, 3), keepdims=True)
        case "argmax" | "softmax" | "logsumexp":
            result = getattr(ops, workload.kind)(x, options["axis"])
        case "topk":
            result = ops.topk(x, options["k"])
        case "argsort" | "sort" | "layer_norm" | "matmul":
            result = getattr(ops, workload.kind)(*inputs)
        case "rms_norm_of_sum":
            residual_sum = x + inputs[1]
            result = residual_sum * tx.rsqrt(ops.mean(residual_sum * residual_sum, -1, keepdims=True) + 1e-5) * y
        case "variance":
            result = ops.var(x, options["axis"])
        case "cosine":
            result = ops.sum(x * y, -1) / tx.sqrt(ops.sum(x * x, -1) * ops.sum(y * y, -1))
        case "nearest":
            result = ops.argmin(ops.sum((x[:, None] - y) ** 2, -1), -1)
        case "conv":
            return ops.conv(x, tx.constant(arrays[1]), None, options["s"], options["p"], group=options["group"]), [x]
    return result, inputs


def prepare_texpr(workload, arrays):
    outputs, inputs = define_workload(workload, arrays)
    return partial(tx.build(outputs, inputs), *arrays[: len(inputs)])


def prepare_stream(workload, arrays):
    """Return a memory-bandwidth baseline that reads as many bytes as the inputs and writes as many as the outputs."""
    outputs, _ = define_workload(workload, arrays)
    write_count = sum(
        np.prod(out.shape) * out.dtype.itemsize for out in (outputs if isinstance(outputs, tuple) else [outputs])
    )
    chunk_count, lane_count = 16, 64
    read_count, write_count = (
        max(int(byte_count) // (4 * chunk_count * lane_count), 1)
        for byte_count in (sum(a.nbytes for a in arrays), write_count)
    )
    source, k = tx.placeholder((chunk_count, read_count, lane_count), "int32"), tx.reduce_axis(read_count)
    maxima = tx.compute((chunk_count, lane_count), lambda share, lane: tx.max(source[share, k, lane], k))
    output = tx.compute((chunk_count, write_count, lane_count), lambda share, row, lane: maxima[share, lane])
    s = tx.Schedule(output)
    s[maxima].compute_at(output, "share")
    s[maxima].reorder(k, "lane")
    s[maxima].vectorize("lane")
    s[output].vectorize("lane")
    s[output].parallel("share")
    return partial(tx.build(s, [source]), np.ones(source.shape, "int32"))
