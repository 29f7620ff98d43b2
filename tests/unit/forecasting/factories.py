"""Factories for small synthetic reading tables."""

import numpy as np

from carpool_core.common.time import DAY, to_local_seconds
from carpool_core.timeseries.table import UNITS, ReadingTable

MONDAY = 1_709_510_400  # 2024-03-04 00:00 UTC


def build_table(times, values, interval=3600, measure="flow", timezone=None):
    """Return a table without positions from `values[time]` or `values[time, sensor]`."""
    values = np.array(values, np.float32)
    values = values[:, None] if values.ndim == 1 else values
    keys = tuple(f"road-{column}" for column in range(values.shape[1]))
    positions = np.full((len(keys), 2), np.nan)
    return ReadingTable(
        np.array(times, np.int64), values, keys, positions, interval, timezone, measure, UNITS[measure][0]
    )


def generate_table(
    day_count=14, sensor_count=4, interval=3600, measure="flow", timezone=None, missing_fraction=0.0, seed=0
):
    """Return a seeded table with a daily cycle, a slow drift that all sensors share, and noise."""
    rng = np.random.default_rng(seed)
    times = MONDAY + interval * np.arange(day_count * DAY // interval)
    daily_cycle = 60 - 40 * np.cos(2 * np.pi * (to_local_seconds(times, timezone) % DAY) / DAY)
    drift = np.convolve(rng.normal(0, 0.04, len(times) + 23), np.ones(24), "valid")
    values = (daily_cycle * np.exp(drift))[:, None] * np.linspace(0.7, 1.3, sensor_count)
    values += rng.normal(0, 1.5, values.shape)
    values[rng.random(values.shape) < missing_fraction] = np.nan
    return build_table(times, np.maximum(values, 0), interval, measure, timezone)
