"""Everyday programs: contractions, scans, order statistics, image filters and strided inputs."""

import numpy as np
from ml_dtypes import bfloat16

import texpr as tx
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_view
from texpr import ops

GAUSSIAN_TAPS = np.exp(-(np.arange(-3, 4) ** 2) / 4.5)
GAUSSIAN_TAPS = (GAUSSIAN_TAPS / GAUSSIAN_TAPS.sum()).astype("float32")


def define_exponential_average(x):
    return tx.recurrence(x.shape, lambda y, t: tx.where(t > 0, 0.9 * y[t - 1], 0) + 0.1 * x[t])


def define_gaussian_blur(image):
    (height, width, _), taps, k = image.shape, tx.constant(GAUSSIAN_TAPS), tx.reduce_axis(7)
    rows = tx.compute(image.shape, lambda y, x, c: tx.sum(image[y, tx.clip(x + k - 3, 0, width - 1), c] * taps[k], k))
    return tx.compute(image.shape, lambda y, x, c: tx.sum(rows[tx.clip(y + k - 3, 0, height - 1), x, c] * taps[k], k))


def define_median_filter(image, size=5):
    padded_image = ops.pad(image, size // 2, mode="edge")
    windows = tx.compute((*image.shape, size * size), lambda y, x, k: padded_image[y + k // size, x + k % size])
    return ops.sort(windows)[..., size * size // 2]


def define_rolling_mean(x, window_length=500):
    return ops.avg_pool(x, (window_length,))


PROGRAMS = [
    Program(
        "matmul, bfloat16 1024x1024",
        [sample_normal(1024, 1024, dtype=bfloat16)] * 2,
        lambda a, b: a @ b,
        numpy=lambda a, b: (a.astype("float32") @ b.astype("float32")).astype(a.dtype),
        tolerance=1e-2,
    ),
    Program(
        "matmul, float64 768x768",
        [sample_normal(768, 768, dtype="float64")] * 2,
        lambda a, b: a @ b,
        numpy=np.matmul,
        torch=lambda torch, a, b: a @ b,
        jax=lambda jax, a, b: a @ b,
    ),
    Program(
        "4096x4096 times a vector",
        [sample_normal(4096, 4096), sample_normal(4096)],
        lambda a, b: a @ b,
        numpy=np.matmul,
        torch=lambda torch, a, b: a @ b,
        jax=lambda jax, a, b: a @ b,
    ),
    Program(
        "100000 products of 4x4 matrices",
        [sample_normal(100_000, 4, 4)] * 2,
        lambda a, b: a @ b,
        numpy=np.matmul,
        torch=lambda torch, a, b: a @ b,
        jax=lambda jax, a, b: a @ b,
    ),
    Program(
        "x.T @ x, 20000x256",
        [sample_normal(20_000, 256)],
        lambda x: x.T @ x,
        numpy=lambda x: x.T @ x,
        torch=lambda torch, x: x.T @ x,
    ),
    Program(
        "einsum ij,jk,kl->il, 256x256",
        [sample_normal(256, 256)] * 3,
        lambda *operands: ops.einsum("ij,jk,kl->il", *operands),
        numpy=lambda *operands: np.einsum("ij,jk,kl->il", *operands, optimize=True),
        torch=lambda torch, *operands: torch.einsum("ij,jk,kl->il", *operands),
        jax=lambda jax, *operands: jax.numpy.einsum("ij,jk,kl->il", *operands),
    ),
    Program(
        "cumsum, int64 4M",
        [sample_integers(4_000_000, dtype="int64")],
        ops.cumsum,
        numpy=np.cumsum,
        torch=lambda torch, x: x.cumsum(0),
        tolerance=0,
    ),
    Program(
        "exponential average, 4M",
        [sample_normal(4_000_000)],
        define_exponential_average,
        scipy=lambda scipy, x: scipy.signal.lfilter(np.float32([0.1]), np.float32([1, -0.9]), x),
    ),
    Program(
        "bincount, uint8 8M",
        [sample_integers(2000, 4000)],
        lambda x: ops.bincount(x, 256),
        numpy=lambda x: np.bincount(x.ravel(), minlength=256),
        opencv=lambda cv2, x: cv2.calcHist([x], [0], None, [256], [0, 256]).ravel(),
        torch=lambda torch, x: x.ravel().bincount(minlength=256),
        tolerance=0,
    ),
    Program(
        "2048 sums of 32 gathered rows of 50000x128",
        [sample_normal(50_000, 128), sample_integers(2048, 32, stop=50_000, dtype="int64")],
        lambda table, indices: ops.sum(ops.take(table, indices, 0), 1),
        torch=lambda torch, table, indices: torch.nn.functional.embedding_bag(indices, table, mode="sum"),
        jax=lambda jax, table, indices: table[indices].sum(1),
    ),
    Program("sort, 1M", [sample_normal(1_000_000)], ops.sort, numpy=np.sort, tolerance=0),
    Program(
        "sort, int64 200x5000",
        [sample_integers(200, 5000, stop=2**62, dtype="int64")],
        ops.sort,
        numpy=np.sort,
        tolerance=0,
    ),
    Program(
        "argsort, float64 1M", [sample_normal(1_000_000, dtype="float64")], ops.argsort, numpy=np.argsort, tolerance=0
    ),
    Program(
        "median of each row of 100x20001",
        [sample_normal(100, 20_001)],
        lambda x: ops.median(x, 1),
        numpy=lambda x: np.partition(x, 10_000)[:, 10_000],
        bottleneck=lambda bottleneck, x: bottleneck.median(x, 1),
        torch=lambda torch, x: x.median(1).values,
        tolerance=0,
    ),
    Program(
        "top 1000 of each row of 4x1M",
        [sample_normal(4, 1_000_000)],
        lambda x: ops.topk(x, 1000)[0],
        numpy=lambda x: np.sort(np.partition(x, -1000)[:, -1000:])[:, ::-1],
        torch=lambda torch, x: x.topk(1000).values,
        tolerance=0,
    ),
    Program(
        "separable 7x7 Gaussian, 1080x1920x3",
        [sample_normal(1080, 1920, 3)],
        define_gaussian_blur,
        opencv=lambda cv2, x: cv2.sepFilter2D(x, -1, GAUSSIAN_TAPS, GAUSSIAN_TAPS, borderType=cv2.BORDER_REPLICATE),
    ),
    Program(
        "5x5 median filter, uint8 1080x1920",
        [sample_integers(1080, 1920)],
        define_median_filter,
        opencv=lambda cv2, x: cv2.medianBlur(x, 5),
        tolerance=0,
    ),
    Program(
        "15x15 maximum filter, uint8 1080x1920",
        [sample_integers(1080, 1920)],
        lambda x: ops.max_pool(x, (15, 15), 1, 7),
        opencv=lambda cv2, x: cv2.dilate(x, np.ones((15, 15), "uint8")),
        tolerance=0,
    ),
    Program(
        "uint8 1080x1920x3 to scaled float32 planes",
        [sample_integers(1080, 1920, 3)],
        lambda x: ops.transpose(x, (2, 0, 1)) * (1 / 255),
        numpy=lambda x: np.multiply(x.transpose(2, 0, 1), np.float32(1 / 255), order="C"),
        opencv=lambda cv2, x: cv2.dnn.blobFromImage(x, 1 / 255)[0],
        torch=lambda torch, x: x.permute(2, 0, 1).contiguous() * (1 / 255),
        is_torch_compiled=True,
    ),
    Program(
        "rolling mean of 500, float64 16x100000",
        [sample_normal(16, 100_000, dtype="float64")],
        define_rolling_mean,
        bottleneck=lambda bottleneck, x: bottleneck.move_mean(x, 500)[:, 499:],
    ),
    Program(
        "gelu, 512x3072",
        [sample_normal(512, 3072)],
        ops.gelu,
        torch=lambda torch, x: torch.nn.functional.gelu(x),
        jax=lambda jax, x: jax.nn.gelu(x, approximate=False),
        is_torch_compiled=True,
    ),
    Program(
        "softmax, bfloat16 2048x1000",
        [sample_normal(2048, 1000, dtype=bfloat16)],
        ops.softmax,
        torch=lambda torch, x: x.softmax(-1),
        is_torch_compiled=True,
        tolerance=1e-2,
    ),
    Program(
        "transpose, 4096x4096",
        [sample_normal(4096, 4096)],
        lambda x: x.T,
        opencv=lambda cv2, x: cv2.transpose(x),
        torch=lambda torch, x: x.T.contiguous(),
        tolerance=0,
    ),
    Program(
        "sum of two 64M vectors",
        [sample_normal(64_000_000)] * 2,
        lambda a, b: a + b,
        numpy=np.add,
        torch=lambda torch, a, b: a + b,
        tolerance=0,
    ),
    Program(
        "x.sum(0), 4000x4000 in Fortran order",
        [sample_view(sample_normal(4000, 4000), np.transpose)],
        lambda x: x.sum(0),
        numpy=lambda x: x.sum(0),
        torch=lambda torch, x: x.sum(0),
    ),
    Program(
        "x.max(1), 3800x3800 crop of 4000x4000",
        [sample_view(sample_normal(4000, 4000), lambda x: x[100:3900, 100:3900])],
        lambda x: x.max(1),
        numpy=lambda x: x.max(1),
        torch=lambda torch, x: x.amax(1),
        tolerance=0,
    ),
    Program(
        "max pool 3x3, stride 2, 8x64x112x112 view of channels-last memory",
        [sample_view(sample_normal(8, 112, 112, 64), lambda x: x.transpose(0, 3, 1, 2))],
        lambda x: ops.max_pool(x, (3, 3), 2, 1),
        torch=lambda torch, x: torch.nn.functional.max_pool2d(x, 3, 2, 1),
        is_torch_compiled=True,
        tolerance=0,
    ),
]
