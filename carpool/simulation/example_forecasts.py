"""Selects a simulation's example forecasts by error quantile, so that they are not cherry-picked."""

from dataclasses import dataclass

import numpy as np

from carpool.simulation.results import Simulation
from carpool_core.common.arrays import FloatArray, IntArray, find_rows
from carpool_core.common.time import DAY, to_local_seconds, to_seconds

MEDIAN_QUANTILE, TAIL_QUANTILE = 0.5, 0.99
_MAX_ONE_DAY_INTERVAL_SECONDS = 3 * 3600


@dataclass(frozen=True, eq=False)
class ExampleForecast:
    """Forecasts and targets of one sensor over `day_count` days at one lead time."""

    sensor_index: int  # column of the table
    day_count: int
    lead_seconds: int
    times: IntArray  # every step, so that gaps appear as NaN
    targets: FloatArray
    forecast: FloatArray
    mae: float


def select_example_forecasts(simulation: Simulation) -> tuple[ExampleForecast, ExampleForecast] | None:
    """Return the sensor-periods with the median and the 99th-percentile MAE at the last scored step.

    A period is one day, or 14 days if the interval exceeds 3 hours. Return None if no step was scored.
    """
    table, data_config = simulation.table, simulation.study.spec.data
    scored_steps = [step for step, mae in enumerate(simulation.test["federated"].mae_by_step) if mae is not None]
    if not scored_steps:
        return None
    step = scored_steps[-1]
    lead_seconds = (step + 1) * table.interval
    rows, has_row = find_rows(table.times, simulation.origins + lead_seconds)
    test_from = to_seconds(data_config.test_from, table.timezone)
    origin_indices = np.flatnonzero(has_row & (simulation.origins + lead_seconds >= test_from))
    times = table.times[rows[origin_indices]]
    targets, forecast = table.values[rows[origin_indices]], simulation.forecasts[origin_indices, :, step]

    day_count = 1 if table.interval <= _MAX_ONE_DAY_INTERVAL_SECONDS else 14
    day_numbers = to_local_seconds(times, table.timezone) // DAY
    _, starts = np.unique((day_numbers - day_numbers[0]) // day_count, return_index=True)
    absolute_errors = np.abs(forecast - targets)
    counts = np.add.reduceat(~np.isnan(absolute_errors), starts, dtype=np.int64)
    maes = np.add.reduceat(np.nan_to_num(absolute_errors), starts, dtype=np.float64) / np.maximum(counts, 1)
    candidates = np.argwhere(counts >= 0.75 * counts.max())  # exclude sparse periods
    ranked = candidates[np.argsort(maes[tuple(candidates.T)], kind="stable")]

    def build_example(quantile: float) -> ExampleForecast:
        period, sensor = ranked[round(quantile * (len(ranked) - 1))]
        span = slice(starts[period], starts[period + 1] if period + 1 < len(starts) else None)
        steps = np.arange(times[span][0], times[span][-1] + 1, table.interval)
        series = np.full((2, len(steps)), np.nan, np.float32)
        series[:, np.searchsorted(steps, times[span])] = targets[span, sensor], forecast[span, sensor]
        mae = float(maes[period, sensor])
        return ExampleForecast(int(sensor), day_count, lead_seconds, steps, series[0], series[1], mae)

    return build_example(MEDIAN_QUANTILE), build_example(TAIL_QUANTILE)
