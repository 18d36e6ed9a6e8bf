"""The operator library: functions from tensors to tensors, written in the public language.

Names and defaults follow NumPy, and sliding windows follow ONNX. Every operator takes `name`, which names its output
stage and prefixes the names of its intermediate stages. `name` defaults to the name of the operator.
"""

from texpr.lang.matmul import matmul
from texpr.ops.channels import batch_norm, group_norm, instance_norm, local_response_norm
from texpr.ops.contraction import conv, einsum
from texpr.ops.creation import arange, full, zeros
from texpr.ops.detection import iou, nms
from texpr.ops.indexing import bincount, dropout, scatter, scatter_add, take, take_along_axis
from texpr.ops.manipulation import (
    broadcast_to,
    concatenate,
    flip,
    pad,
    reshape,
    roll,
    stack,
    tile,
    transpose,
    tril,
    triu,
)
from texpr.ops.methods import attach_methods
from texpr.ops.normalization import layer_norm, log_softmax, rms_norm, softmax
from texpr.ops.pointwise import (
    arctan,
    arctan2,
    elu,
    expm1,
    fmod,
    gelu,
    hard_sigmoid,
    hard_swish,
    isinf,
    leaky_relu,
    log1p,
    relu,
    sign,
    softplus,
    trunc_divide,
)
from texpr.ops.pool import adaptive_avg_pool, adaptive_max_pool, avg_pool, lp_pool, max_pool, max_unpool
from texpr.ops.reduce import all, any, cumsum, logsumexp, max, mean, min, prod, std, sum, var
from texpr.ops.sorting import argmax, argmin, argsort, hardmax, median, sort, topk

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "all",
    "any",
    "arange",
    "arctan",
    "arctan2",
    "argmax",
    "argmin",
    "argsort",
    "avg_pool",
    "batch_norm",
    "bincount",
    "broadcast_to",
    "concatenate",
    "conv",
    "cumsum",
    "dropout",
    "einsum",
    "elu",
    "expm1",
    "flip",
    "fmod",
    "full",
    "gelu",
    "group_norm",
    "hard_sigmoid",
    "hard_swish",
    "hardmax",
    "instance_norm",
    "iou",
    "isinf",
    "layer_norm",
    "leaky_relu",
    "local_response_norm",
    "log1p",
    "log_softmax",
    "logsumexp",
    "lp_pool",
    "matmul",
    "max",
    "max_pool",
    "max_unpool",
    "mean",
    "median",
    "min",
    "nms",
    "pad",
    "prod",
    "relu",
    "reshape",
    "rms_norm",
    "roll",
    "scatter",
    "scatter_add",
    "sign",
    "softmax",
    "softplus",
    "sort",
    "stack",
    "std",
    "sum",
    "take",
    "take_along_axis",
    "tile",
    "topk",
    "transpose",
    "tril",
    "triu",
    "trunc_divide",
    "var",
    "zeros",
]

attach_methods()
