"""Finance, in float64: rolling statistics, risk and pricing. A table has one row per day and one column per asset."""

import numpy as np

import texpr as tx
from benchmarks.programs.definitions import define_scan, define_windows
from benchmarks.programs.program import Program, sample_integers, sample_normal, sample_uniform
from texpr import ops

RETURNS = sample_uniform(2500, 500, bounds=(-0.02, 0.02), dtype="float64")
PRICES = sample_uniform(2500, 500, bounds=(50, 150), dtype="float64")
TICKS = sample_uniform(2_000_000, bounds=(50, 150), dtype="float64")


def create_returns_with_gaps(rng):
    return np.where(rng.random((2500, 500)) < 0.05, np.nan, RETURNS(rng))


def define_daily_windows(table, length):
    shape = (table.shape[0] - length + 1, table.shape[1], length)
    return tx.compute(shape, lambda day, asset, k: table[day + k, asset])


def define_covariance(x):
    deviations = x - x.mean(0)
    return deviations.T @ deviations / (x.shape[0] - 1)


def define_nan_mean(x):
    return ops.sum(tx.where(tx.isnan(x), 0, x), 0) / ops.sum(~tx.isnan(x), 0)


def define_ranks(x):
    return ops.scatter(x * 0, ops.argsort(x, 1), ops.broadcast_to(ops.arange(x.shape[1]) + 1.0, x.shape), 1)


def define_winsorized(x):
    ordered = ops.sort(x, 1)
    return tx.clip(x, ordered[:, 25, None], ordered[:, 474, None])


def compute_call_prices(xp, compute_erf, spot, strike, years):
    deviation = 0.2 * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + 0.05 * years) / deviation
    delta, exercise_probability = (0.5 + 0.5 * compute_erf(d * 0.5**0.5) for d in (d1, d1 - deviation))
    return spot * delta - strike * xp.exp(-0.03 * years) * exercise_probability


def compute_asian_price(xp, compute_cumsum, shocks):
    paths = 100 * xp.exp(compute_cumsum(shocks * 0.01, 1))
    return xp.maximum(paths.mean(1) - 100, 0).mean()


def compute_betas(x, market):
    deviations = market - market.mean()
    return deviations @ (x - x.mean(0)) / (deviations @ deviations)


def compute_bars(xp, ticks):
    bars = ticks.reshape(-1, 100)
    return xp.stack([bars[:, 0], bars.max(1), bars.min(1), bars[:, -1]], 1)


PROGRAMS = [
    Program(
        "log returns",
        [PRICES],
        lambda prices: tx.log(prices[1:] / prices[:-1]),
        numpy=lambda prices: np.log(prices[1:] / prices[:-1]),
        torch=lambda torch, prices: (prices[1:] / prices[:-1]).log(),
    ),
    Program(
        "200-day moving average",
        [PRICES],
        lambda prices: ops.mean(define_daily_windows(prices, 200), -1),
        bottleneck=lambda bottleneck, prices: bottleneck.move_mean(prices, 200, axis=0)[199:],
    ),
    Program(
        "60-day volatility",
        [RETURNS],
        lambda returns: ops.std(define_daily_windows(returns, 60), -1),
        bottleneck=lambda bottleneck, returns: bottleneck.move_std(returns, 60, axis=0)[59:],
    ),
    Program(
        "252-day high",
        [PRICES],
        lambda prices: ops.max(define_daily_windows(prices, 252), -1),
        bottleneck=lambda bottleneck, prices: bottleneck.move_max(prices, 252, axis=0)[251:],
    ),
    Program(
        "20-tick rank",
        [TICKS],
        lambda ticks: ops.sum(define_windows(ticks, 20) < ticks[19:, None], -1) / 9.5 - 1,
        bottleneck=lambda bottleneck, ticks: bottleneck.move_rank(ticks, 20)[19:],
    ),
    Program(
        "exponential moving average",
        [PRICES],
        lambda prices: define_scan(prices, lambda average, price: 0.94 * average + 0.06 * price, 0),
        pandas=lambda pandas, prices: pandas.DataFrame(prices, copy=False).ewm(alpha=0.06, adjust=False).mean().values,
    ),
    Program(
        "maximum drawdown",
        [PRICES],
        lambda prices: ops.max(1 - prices / define_scan(prices, tx.maximum, 0), 0),
        numpy=lambda prices: (1 - prices / np.maximum.accumulate(prices)).max(0),
    ),
    Program(
        "compounded returns",
        [RETURNS],
        lambda returns: define_scan(1 + returns, lambda wealth, growth: wealth * growth, 0),
        numpy=lambda returns: np.cumprod(1 + returns, 0),
    ),
    Program(
        "forward fill",
        [create_returns_with_gaps],
        lambda x: define_scan(x, lambda last, value: tx.where(tx.isnan(value), last, value), 0),
        bottleneck=lambda bottleneck, x: bottleneck.push(x, axis=0),
    ),
    Program(
        "mean without gaps",
        [create_returns_with_gaps],
        define_nan_mean,
        bottleneck=lambda bottleneck, x: bottleneck.nanmean(x, 0),
    ),
    Program("covariance matrix", [RETURNS], define_covariance, numpy=lambda x: np.cov(x, rowvar=False)),
    Program(
        "variances of 1000 portfolios",
        [sample_normal(1000, 500, dtype="float64"), sample_normal(500, 500, dtype="float64")],
        lambda weights, covariance: ops.einsum("pi,ij,pj->p", weights, covariance, weights),
        numpy=lambda weights, covariance: np.vecdot(weights @ covariance, weights),
    ),
    Program("market betas", [RETURNS, sample_normal(2500, dtype="float64")], compute_betas, numpy=compute_betas),
    Program(
        "value at risk",
        [RETURNS],
        lambda returns: ops.sort(returns, 0)[125],
        numpy=lambda returns: np.partition(returns, 125, 0)[125],
    ),
    Program(
        "cross-sectional ranks", [RETURNS], define_ranks, bottleneck=lambda bottleneck, x: bottleneck.rankdata(x, 1)
    ),
    Program(
        "winsorized returns",
        [RETURNS],
        define_winsorized,
        numpy=lambda x: np.clip(x, *np.sort(x, 1)[:, [25, 474], None].swapaxes(0, 1)),
    ),
    Program(
        "Black-Scholes prices, 2M",
        [TICKS, TICKS, sample_uniform(2_000_000, bounds=(0.1, 2), dtype="float64")],
        lambda *arrays: compute_call_prices(tx, tx.erf, *arrays),
        torch=lambda torch, *arrays: compute_call_prices(torch, torch.erf, *arrays),
        jax=lambda jax, *arrays: compute_call_prices(jax.numpy, jax.lax.erf, *arrays),
    ),
    Program(
        "Asian option, 10000 paths of 252 days",
        [sample_normal(10_000, 252, dtype="float64")],
        lambda shocks: compute_asian_price(tx, ops.cumsum, shocks),
        numpy=lambda shocks: compute_asian_price(np, np.cumsum, shocks),
        jax=lambda jax, shocks: compute_asian_price(jax.numpy, jax.numpy.cumsum, shocks),
    ),
    Program(
        "volume-weighted price of 5000 symbols",
        [TICKS, TICKS, sample_integers(2_000_000, stop=5000, dtype="int64")],
        lambda price, volume, symbol: ops.bincount(symbol, 5000, price * volume) / ops.bincount(symbol, 5000, volume),
        numpy=lambda price, volume, symbol: np.bincount(symbol, price * volume) / np.bincount(symbol, volume),
    ),
    Program(
        "open-high-low-close bars",
        [TICKS],
        lambda ticks: compute_bars(ops, ticks),
        numpy=lambda ticks: compute_bars(np, ticks),
        jax=lambda jax, ticks: compute_bars(jax.numpy, ticks),
    ),
]
