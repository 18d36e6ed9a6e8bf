"""Signal processing: filters, resampling, envelopes and spectra."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import texpr as tx
from benchmarks.programs.definitions import define_correlation, define_scan, define_windows
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_uniform
from texpr import ops


def define_biquad(x):
    def compute_sample(y, channel, t):
        def delay(signal, step_count):
            return tx.where(t >= step_count, signal[channel, t - step_count], 0)

        return 0.2 * x[channel, t] + 0.4 * delay(x, 1) + 0.2 * delay(x, 2) + 0.4 * delay(y, 1) - 0.2 * delay(y, 2)

    return tx.recurrence(x.shape, compute_sample)


def define_linear_resampling(x):
    def compute_sample(t):
        position = t * 147
        fraction = (position % 160).astype("float32") / 160
        return x[position // 160] * (1 - fraction) + x[position // 160 + 1] * fraction

    return tx.compute(((x.shape[0] - 2) * 160 // 147,), compute_sample)


def define_upsampling(x, taps):
    k = tx.reduce_axis(taps.shape[0] // 4)
    return tx.compute((4 * (x.shape[0] - 15),), lambda t: tx.sum(x[t // 4 + 15 - k] * taps[4 * k + t % 4], k))


def define_beamformer(x, delays):
    channel = tx.reduce_axis(x.shape[0])
    return tx.compute(
        (delays.shape[0], x.shape[1] - 100), lambda beam, t: tx.sum(x[channel, t + delays[beam, channel]], channel)
    )


def compute_beamformer(x, delays):
    return np.stack([sum(row[delay : delay - 100] for row, delay in zip(x, beam)) for beam in delays])


def compute_mu_law(xp, x):
    return (xp.sign(x) * xp.log1p(255 * abs(x)) * float(127 / np.log(256))).astype("int8")


def compute_haar_step(xp, x):
    return xp.concatenate([x[:, ::2] + x[:, 1::2], x[:, ::2] - x[:, 1::2]], 1) * 0.5**0.5


def compute_zero_crossings(x):
    return ((x[:, 1:] < 0) != (x[:, :-1] < 0)).sum(1)


PROGRAMS = [
    Program(
        "FIR filter, 101 taps, 1M",
        [sample_normal(1_000_000), sample_normal(101)],
        define_correlation,
        numpy=np.correlate,
        scipy=lambda scipy, x, taps: scipy.signal.oaconvolve(x, taps[::-1], "valid"),
        torch=lambda torch, x, taps: torch.conv1d(x[None, None], taps[None, None])[0, 0],
    ),
    Program(
        "decimation by 8, 64 taps, 8x250000",
        [sample_normal(8, 250_000), sample_normal(64)],
        lambda x, taps: define_correlation(x, taps, 8),
        scipy=lambda scipy, x, taps: scipy.signal.upfirdn(np.r_[taps[:1] * 0, taps[::-1]], x, 1, 8)[:, 8:31251],
        torch=lambda torch, x, taps: torch.conv1d(x[:, None], taps[None, None], stride=8)[:, 0],
    ),
    Program(
        "upsampling by 4, 64 taps, 250000",
        [sample_normal(250_000), sample_normal(64)],
        define_upsampling,
        scipy=lambda scipy, x, taps: scipy.signal.upfirdn(taps, x, 4)[60:1_000_000],
    ),
    Program(
        "biquad filter, 2x500000",
        [sample_normal(2, 500_000)],
        define_biquad,
        scipy=lambda scipy, x: scipy.signal.sosfilt(np.float32([[0.2, 0.4, 0.2, 1, -0.4, 0.2]]), x),
    ),
    Program(
        "biquad filter, 64x20000",
        [sample_normal(64, 20_000)],
        define_biquad,
        scipy=lambda scipy, x: scipy.signal.sosfilt(np.float32([[0.2, 0.4, 0.2, 1, -0.4, 0.2]]), x),
    ),
    Program(
        "autocorrelation, 256 lags of 200000",
        [sample_normal(200_000)],
        lambda x: define_correlation(x, x[:-255]),
        numpy=lambda x: np.correlate(x, x[:-255]),
        scipy=lambda scipy, x: scipy.signal.correlate(x, x[:-255], "valid"),
    ),
    Program(
        "frame energy, 400 by 160, 4M",
        [sample_normal(4_000_000)],
        lambda x: tx.sqrt(ops.mean(define_windows(x, 400, 160) ** 2, -1)),
        numpy=lambda x: np.sqrt(np.vecdot(*[sliding_window_view(x, 400)[::160]] * 2) / 400),
    ),
    Program(
        "windowed frames, 512 by 128, 1M",
        [sample_normal(1_000_000), sample_normal(512)],
        lambda x, window: define_windows(x, 512, 128) * window,
        numpy=lambda x, window: sliding_window_view(x, 512)[::128] * window,
        torch=lambda torch, x, window: x.unfold(0, 512, 128) * window,
    ),
    Program(
        "log-mel spectrum, 3000x257",
        [sample_normal(3000, 257, 2), sample_uniform(80, 257)],
        lambda spectrum, filters: tx.log((spectrum * spectrum).sum(-1) @ filters.T + 1e-6),
        numpy=lambda spectrum, filters: np.log(abs(spectrum.view("complex64")[..., 0]) ** 2 @ filters.T + 1e-6),
    ),
    Program(
        "median filter, 11 taps, 1M",
        [sample_normal(1_000_000)],
        lambda x: ops.median(define_windows(x, 11), -1),
        scipy=lambda scipy, x: scipy.ndimage.median_filter(x, 11)[5:-5],
        bottleneck=lambda bottleneck, x: bottleneck.move_median(x, 11)[10:],
    ),
    Program(
        "median filter, 101 taps, 200000",
        [sample_normal(200_000)],
        lambda x: ops.median(define_windows(x, 101), -1),
        scipy=lambda scipy, x: scipy.ndimage.median_filter(x, 101)[50:-50],
        bottleneck=lambda bottleneck, x: bottleneck.move_median(x, 101)[100:],
    ),
    Program(
        "peak envelope, 1000 taps, 2M",
        [sample_normal(2_000_000)],
        lambda x: ops.max(define_windows(abs(x), 1000), -1),
        bottleneck=lambda bottleneck, x: bottleneck.move_max(abs(x), 1000)[999:],
    ),
    Program(
        "peak hold, 4M", [sample_normal(4_000_000)], lambda x: define_scan(x, tx.maximum), numpy=np.maximum.accumulate
    ),
    Program(
        "linear resampling, 44.1 to 48 kHz, 1M",
        [sample_normal(1_000_000)],
        define_linear_resampling,
        numpy=lambda x: np.interp(np.arange((len(x) - 2) * 160 // 147) * (147 / 160), np.arange(len(x)), x),
    ),
    Program(
        "phase unwrapping, float64 1M",
        [sample_uniform(1_000_000, bounds=(-3, 3), dtype="float64")],
        lambda phase: phase[1:] - 2 * np.pi * ops.cumsum(tx.round((phase[1:] - phase[:-1]) / (2 * np.pi))),
        numpy=lambda phase: phase[1:] - 2 * np.pi * np.cumsum(np.round(np.diff(phase) / (2 * np.pi))),
    ),
    Program(
        "FM demodulation, 1M",
        [sample_normal(1_000_000, 2)],
        lambda z: ops.arctan2(z[1:, 1] * z[:-1, 0] - z[1:, 0] * z[:-1, 1], (z[1:] * z[:-1]).sum(1)),
        numpy=lambda z: np.angle(z[1:].view("complex64") * z[:-1].view("complex64").conj())[:, 0],
        tolerance=1e-3,
    ),
    Program(
        "mu-law encoding, 4M",
        [sample_uniform(4_000_000, bounds=(-1, 1))],
        lambda x: compute_mu_law(ops, x),
        numpy=lambda x: compute_mu_law(np, x),
        jax=lambda jax, x: compute_mu_law(jax.numpy, x),
        tolerance=1e-2,
    ),
    Program(
        "delay-and-sum, 32 beams of 16x50000",
        [sample_normal(16, 50_000), sample_integers(32, 16, stop=100, dtype="int64")],
        define_beamformer,
        numpy=compute_beamformer,
    ),
    Program(
        "Haar wavelet step, 64x32768",
        [sample_normal(64, 32_768)],
        lambda x: compute_haar_step(ops, x),
        numpy=lambda x: compute_haar_step(np, x),
        jax=lambda jax, x: compute_haar_step(jax.numpy, x),
    ),
    Program(
        "zero crossings, 5000x1024",
        [sample_normal(5000, 1024)],
        compute_zero_crossings,
        numpy=compute_zero_crossings,
        jax=lambda jax, x: compute_zero_crossings(x),
    ),
]
