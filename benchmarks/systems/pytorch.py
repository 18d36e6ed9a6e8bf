"""Workload implementations for PyTorch, in eager mode and with `torch.compile`."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.systems.formulas import get_formula

torch.set_grad_enabled(False)


def _get_function(workload):
    options, rank = workload.options, len(workload.shapes[0]) - 2

    def compute_pool(x):
        extra_options = {"count_include_pad": False} if workload.kind == "avg_pool" else {}
        apply_pool = partial(
            getattr(F, f"{workload.kind}{rank}d"),
            kernel_size=options["k"],
            stride=options["s"],
            padding=options["p"],
            **extra_options,
        )
        return apply_pool(x.movedim(-1, 1)).movedim(1, -1) if "channels_last" in options else apply_pool(x)

    return {
        "max_pool": compute_pool,
        "avg_pool": compute_pool,
        "topk": lambda x: tuple(x.topk(options["k"])),
        "sort": lambda x: x.sort().values,
        "softmax": lambda x: x.softmax(options["axis"]),
        "logsumexp": lambda x: x.logsumexp(options["axis"]),
        "variance": lambda x: x.var(options["axis"], correction=0),
        "layer_norm": lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias),
        "conv": lambda x, w: F.conv2d(x, w, None, options["s"], options["p"], groups=options["group"]),
    }.get(workload.kind) or get_formula(torch, workload)


def prepare_eager(workload, arrays):
    return partial(_get_function(workload), *map(torch.from_numpy, arrays))


def prepare_compiled(workload, arrays):
    torch.compiler.reset()
    function = _get_function(workload)
    return partial(torch.compile(lambda *tensors: function(*tensors), dynamic=False), *map(torch.from_numpy, arrays))
