"""Climate data: statistics of fields whose axes are time, latitude and longitude."""

import numpy as np

from benchmarks.programs.definitions import define_scan
from benchmarks.programs.formulas import create_formula_program
from benchmarks.programs.program import Program, sample_normal, sample_uniform

FIELD, WEIGHTS = sample_normal(360, 91, 180), sample_uniform(91)
TERRAIN = sample_normal(1801, 1801)


def compute_monthly_anomalies(xp, field):
    years = field.reshape(-1, 12, *field.shape[1:])
    return (years - years.mean(0)).reshape(field.shape)


def compute_trends(xp, field, times):
    centered_times = times - times.mean()
    return (centered_times[:, None, None] * field).sum(0) / (centered_times**2).sum()


def compute_correlation_map(xp, field, index):
    anomalies, centered_index = field - field.mean(0), (index - index.mean())[:, None, None]
    return (anomalies * centered_index).mean(0) / (field.std(0) * index.std())


def compute_masked_mean(xp, field):
    is_valid = field > -1
    return xp.where(is_valid, field, 0).sum(0) / is_valid.sum(0).astype("float32")


def compute_potential_temperature(xp, temperature, pressure):
    return temperature * (1000 / pressure) ** 0.286


def compute_great_circle_distances(xp, latitudes, longitudes):
    north, east = (xp.sin((angles[:, None] - angles) / 2) ** 2 for angles in (latitudes, longitudes))
    haversine = north + xp.cos(latitudes)[:, None] * xp.cos(latitudes) * east
    return 12742 * xp.arctan2(xp.sqrt(haversine), xp.sqrt(1 - haversine))


def compute_slope(xp, height):
    dx, dy = height[1:-1, 2:] - height[1:-1, :-2], height[2:, 1:-1] - height[:-2, 1:-1]
    return xp.arctan(xp.sqrt(dx**2 + dy**2) / 60)


def compute_distance_weighted_field(xp, grid, stations, values):
    weights = 1 / ((grid[:, None] - stations) ** 2 + 1e-3).sum(-1)
    return (weights * values).sum(1) / weights.sum(1)


def compute_longest_dry_spell(rain):
    run_length = longest_length = np.zeros(rain.shape[1:], "int32")
    for day in rain:
        run_length = (run_length + 1) * (day < 0)
        longest_length = np.maximum(longest_length, run_length)
    return longest_length


PROGRAMS = [
    create_formula_program("monthly anomalies, 360x91x180", [FIELD], compute_monthly_anomalies),
    create_formula_program("zonal mean", [FIELD], lambda xp, field: field.mean(2)),
    create_formula_program("meridional maximum", [FIELD], lambda xp, field: field.max(1)),
    create_formula_program(
        "area-weighted mean",
        [FIELD, WEIGHTS],
        lambda xp, field, weights: (field * weights[:, None]).sum((1, 2)) / weights.sum(),
    ),
    create_formula_program("linear trends", [FIELD, sample_normal(360)], compute_trends),
    create_formula_program("correlation map", [FIELD, sample_normal(360)], compute_correlation_map),
    create_formula_program("masked time mean", [FIELD], compute_masked_mean),
    create_formula_program("time of the maximum", [FIELD], lambda xp, field: field.argmax(0)),
    create_formula_program("days above a threshold", [FIELD], lambda xp, field: (field > 1).sum(0)),
    create_formula_program("degree-day sums", [FIELD], lambda xp, field: xp.maximum(field - 0.5, 0).cumsum(0)),
    create_formula_program("median of 21 members", [sample_normal(21, 361, 720)], lambda xp, x: xp.median(x, 0)),
    create_formula_program("90th percentile over time", [FIELD], lambda xp, field: xp.sort(field, 0)[323]),
    create_formula_program(
        "coarsening by 4x4", [sample_normal(24, 360, 720)], lambda xp, x: x.reshape(24, 90, 4, 180, 4).mean((2, 4))
    ),
    create_formula_program(
        "time series layout",
        [FIELD],
        lambda xp, field: field.transpose(1, 2, 0) * 1.8 + 32,
        numpy=lambda field: np.ascontiguousarray(field.transpose(1, 2, 0)) * 1.8 + 32,
    ),
    create_formula_program(
        "potential temperature",
        [FIELD, sample_uniform(360, 91, 180, bounds=(100, 1000))],
        compute_potential_temperature,
    ),
    create_formula_program("vapor pressure", [FIELD], lambda xp, t: 6.112 * xp.exp(17.67 * t / (t + 243.5))),
    create_formula_program(
        "great-circle distances of 1500 stations",
        [sample_uniform(1500, dtype="float64")] * 2,
        compute_great_circle_distances,
    ),
    create_formula_program("terrain slope, 1801x1801", [TERRAIN], compute_slope),
    create_formula_program(
        "inverse distance weighting, 300 stations",
        [sample_uniform(16380, 2), sample_uniform(300, 2), sample_normal(300)],
        compute_distance_weighted_field,
    ),
    Program(
        "longest dry spell",
        [FIELD],
        lambda rain: define_scan((rain < 0).astype("int32"), lambda run, is_dry: (run + 1) * is_dry, 0).max(0),
        numpy=compute_longest_dry_spell,
        tolerance=0,
    ),
]
