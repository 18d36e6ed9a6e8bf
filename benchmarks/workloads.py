"""The benchmark workloads: a standard set, and random samples that detect heuristics overfitted to its shapes."""

import math
import random
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Workload:
    family: str
    kind: str
    shapes: tuple
    options: dict = field(default_factory=dict)
    dtype: str = "float32"

    @property
    def name(self):
        options = [key if value is True else f"{key}={value}" for key, value in self.options.items()]
        return " ".join(
            [self.kind, *options, *[self.dtype] * (self.dtype != "float32"), "x".join(map(str, self.shapes[0]))]
        )

    def create_arrays(self):
        rng = np.random.default_rng(0)
        if self.dtype.startswith("float"):
            return [rng.standard_normal(shape).astype(self.dtype) for shape in self.shapes]
        return [rng.integers(0, 127, shape).astype(self.dtype) for shape in self.shapes]


@dataclass(frozen=True)
class ModelWorkload:
    path: str
    feeds: dict

    def create_arrays(self):
        return self.feeds


@dataclass(frozen=True)
class ProgramWorkload:
    """The name of a program in `benchmarks.programs`, whose functions cannot be sent to a worker process."""

    family: str
    name: str

    @property
    def program(self):
        from benchmarks.programs import PROGRAMS_BY_FAMILY

        return PROGRAMS_BY_FAMILY[self.family][self.name]

    def create_arrays(self):
        return self.program.create_arrays()


def create_pool_workload(kind, shape, k, s=1, p=0, dtype="float32", **options):
    return Workload("pool", kind, (shape,), {"k": k, "s": s, "p": p, **options}, dtype)


def create_order_workload(kind, shape, dtype="float32", **options):
    return Workload("order", kind, (shape,), options, dtype)


def create_fused_workload(kind, *shapes, **options):
    return Workload("fused", kind, shapes, options)


def create_dense_workload(kind, *shapes, **options):
    return Workload("dense", kind, shapes, options)


STANDARD_WORKLOADS = [
    create_pool_workload("max_pool", (1, 64, 112, 112), 3, 2, 1),
    create_pool_workload("max_pool", (1, 128, 112, 112), 2, 2),
    create_pool_workload("max_pool", (1, 256, 20, 20), 5, 1, 2),
    create_pool_workload("max_pool", (1, 512, 19, 19), 13, 1, 6),
    create_pool_workload("max_pool", (1, 112, 112, 64), 3, 2, 1, channels_last=True),
    create_pool_workload("max_pool", (1, 64, 112, 112), 3, 2, 1, "uint8"),
    create_pool_workload("max_pool", (1, 32, 16, 56, 56), 3, 2, 1),
    create_pool_workload("avg_pool", (1, 256, 35, 35), 3, 1, 1),
    create_pool_workload("avg_pool", (4, 1, 352, 352), 31, 1, 15),
    Workload("pool", "global_avg_pool", ((8, 2048, 7, 7),)),
    create_order_workload("argmax", (32, 50257), axis=1),
    create_order_workload("argmax", (1, 21, 256, 256), axis=1),
    create_order_workload("argmax", (100000, 10), axis=1),
    create_order_workload("topk", (256, 1000), k=5),
    create_order_workload("topk", (8, 50257), k=50),
    create_order_workload("argsort", (4096, 64)),
    create_order_workload("argsort", (32, 8192)),
    create_order_workload("sort", (65536, 16)),
    create_fused_workload("softmax", (12, 256, 256), axis=-1),
    create_fused_workload("layer_norm", (512, 768), (768,), (768,)),
    create_fused_workload("rms_norm_of_sum", (256, 2048), (256, 2048), (2048,)),
    create_fused_workload("logsumexp", (32, 32000), axis=-1),
    create_fused_workload("variance", (4096, 256), axis=0),
    create_fused_workload("cosine", (4096, 384), (4096, 384)),
    create_fused_workload("nearest", (16384, 8), (64, 8)),
    create_dense_workload("matmul", (64, 64), (64, 64)),
    create_dense_workload("matmul", (1024, 1024), (1024, 1024)),
    create_dense_workload("conv", (1, 64, 56, 56), (64, 64, 3, 3), s=1, p=1, group=1),
    create_dense_workload("conv", (1, 144, 56, 56), (144, 1, 3, 3), s=1, p=1, group=144),
]
EVERYDAY_CONVOLUTIONS = [
    Workload("everyday", "conv", ((1, 256, 28, 28), (256, 256, 3, 3)), {"s": 1, "p": 1, "group": 1}),
    Workload("everyday", "conv", ((1, 256, 56, 56), (64, 256, 1, 1)), {"s": 1, "p": 0, "group": 1}),
    Workload("everyday", "conv", ((1, 3, 224, 224), (64, 3, 7, 7)), {"s": 2, "p": 3, "group": 1}),
    Workload("everyday", "conv", ((1, 240, 28, 28), (240, 1, 5, 5)), {"s": 2, "p": 2, "group": 240}),
]


def list_workloads():
    from benchmarks.programs import PROGRAMS_BY_FAMILY

    programs = [ProgramWorkload(family, name) for family, names in PROGRAMS_BY_FAMILY.items() for name in names]
    return [*STANDARD_WORKLOADS, *EVERYDAY_CONVOLUTIONS, *programs]


def sample_workloads(workload_count, seed):
    rng = random.Random(seed)

    def sample_log_uniform(lo, hi):
        return int(math.exp(rng.uniform(math.log(lo), math.log(hi + 1))))

    def sample_matrix_shape():
        column_count = sample_log_uniform(3, 40000)
        return max(sample_log_uniform(20_000, 3_000_000) // column_count, 1), column_count

    def sample_pool_workload():
        k, image_extent, kind = (
            rng.choice([2, 3, 3, 5, 7, 9, 15]),
            sample_log_uniform(16, 200),
            rng.choice(["max_pool", "avg_pool"]),
        )
        batch_size, channel_count, is_channels_last = (
            rng.choice([1, 1, 2, 3]),
            max(sample_log_uniform(50_000, 1_500_000) // image_extent**2, 1),
            rng.random() < 0.25,
        )
        shape = (
            (batch_size, image_extent, image_extent + 1, channel_count)
            if is_channels_last
            else (batch_size, channel_count, image_extent, image_extent + 1)
        )
        dtype = rng.choice(["float32"] * 4 + ["uint8", "float64"]) if kind == "max_pool" else "float32"
        return create_pool_workload(
            kind,
            shape,
            k,
            rng.choice([1, 2, min(k, 3)]),
            rng.choice([0, k // 2]),
            dtype,
            **{"channels_last": True} if is_channels_last else {},
        )

    def sample_order_workload():
        kind, shape = rng.choice(["argmax", "argmax", "topk", "argsort", "sort"]), sample_matrix_shape()
        options = {
            "argmax": {"axis": rng.choice([0, 1, 1])},
            "topk": {"k": sample_log_uniform(1, min(shape[1], 100))},
        }.get(kind, {})
        return create_order_workload(kind, shape, rng.choice(["float32"] * 4 + ["int32", "float64"]), **options)

    def sample_fused_workload():
        shape, axis = sample_matrix_shape(), rng.choice([0, -1, -1])
        row_shape, feature_count = shape[1:], sample_log_uniform(2, 32)
        return rng.choice(
            [
                *(create_fused_workload(kind, shape, axis=axis) for kind in ("softmax", "logsumexp", "variance")),
                create_fused_workload("layer_norm", shape, row_shape, row_shape),
                create_fused_workload("rms_norm_of_sum", shape, shape, row_shape),
                create_fused_workload("cosine", shape, shape),
                create_fused_workload(
                    "nearest",
                    (sample_log_uniform(1000, 20000), feature_count),
                    (sample_log_uniform(4, 100), feature_count),
                ),
            ]
        )

    def sample_dense_workload():
        m, k, n = (sample_log_uniform(20, 900) for _ in range(3))
        image_extent, channel_count, window_size = (
            sample_log_uniform(10, 80),
            sample_log_uniform(8, 128),
            rng.choice([1, 3, 3, 5]),
        )
        group_count, filter_count = rng.choice([(1, sample_log_uniform(8, 128)), (channel_count, channel_count)])
        image_shape, weight_shape = (
            (1, channel_count, image_extent, image_extent),
            (filter_count, channel_count // group_count, window_size, window_size),
        )
        return rng.choice(
            [
                create_dense_workload("matmul", (m, k), (k, n)),
                create_dense_workload(
                    "conv", image_shape, weight_shape, s=rng.choice([1, 1, 2]), p=window_size // 2, group=group_count
                ),
            ]
        )

    return [
        [sample_pool_workload, sample_order_workload, sample_fused_workload, sample_dense_workload][i % 4]()
        for i in range(workload_count)
    ]
