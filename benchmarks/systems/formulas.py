"""Workload implementations that are identical in NumPy, JAX and PyTorch. `xp` is the array module."""


def get_formula(xp, workload):
    axis = workload.options.get("axis")

    def compute_rms_norm_of_sum(x, y, scale):
        residual_sum = x + y
        return residual_sum / xp.sqrt((residual_sum * residual_sum).mean(axis=-1, keepdims=True) + 1e-5) * scale

    def compute_layer_norm(x, scale, bias):
        centered_input = x - x.mean(axis=-1, keepdims=True)
        return (
            centered_input / xp.sqrt((centered_input * centered_input).mean(axis=-1, keepdims=True) + 1e-5) * scale
            + bias
        )

    def compute_softmax(x):
        exponentials = xp.exp(x - x.max(axis=axis, keepdims=True))
        return exponentials / exponentials.sum(axis=axis, keepdims=True)

    def compute_logsumexp(x):
        maximum = x.max(axis=axis, keepdims=True)
        return xp.log(xp.exp(x - maximum).sum(axis=axis)) + maximum.squeeze(axis)

    return {
        "rms_norm_of_sum": compute_rms_norm_of_sum,
        "layer_norm": compute_layer_norm,
        "softmax": compute_softmax,
        "logsumexp": compute_logsumexp,
        "global_avg_pool": lambda x: x.mean(axis=(2, 3), keepdims=True),
        "argmax": lambda x: x.argmax(axis),
        "argsort": xp.argsort,
        "sort": xp.sort,
        "variance": lambda x: x.var(axis),
        "cosine": lambda x, y: (x * y).sum(-1) / xp.sqrt((x * x).sum(-1) * (y * y).sum(-1)),
        "nearest": lambda x, y: ((x[:, None] - y) ** 2).sum(-1).argmin(-1),
        "matmul": xp.matmul,
    }.get(workload.kind)
