"""Seeded synthetic traffic for the demo and for mock datasets."""

import numpy as np

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.common.time import DAY
from carpool_core.timeseries.table import ReadingTable

# Monday 2024-03-04.
START_TIMESTAMP = 1_709_510_400
# In the Atlantic, so that the data cannot be mistaken for a real city's.
CENTER = (45.0, -30.0)
# Per site: the sensor count, and the district's offset from CENTER in km (north, east).
SITES = {
    "north-roads": (16, (7.0, -1.0)),
    "city-cabs": (13, (0.0, 0.0)),
    "harbour-transit": (11, (-6.0, 5.0)),
    "ring-road-authority": (9, (1.0, 9.0)),
    "west-district": (7, (-2.0, -8.0)),
}


def generate_synthetic_dataset(seed: int = 0, *, days: int = 28) -> tuple[ReadingTable, dict[str, list[int]]]:
    """Return a table of 15-minute flows, and the column indices that each of five sites owns."""
    rng = np.random.default_rng(seed)
    interval = 900
    district_indices = np.repeat(np.arange(len(SITES)), [size for size, _ in SITES.values()])
    sensor_count = len(district_indices)
    times = START_TIMESTAMP + interval * np.arange(days * DAY // interval, dtype=np.int64)

    # Autocorrelated noise per city, district and sensor, which decays over hours, plus an offset per day.
    log_noise = (
        generate_correlated_noise(rng, len(times), 1, std=0.10, decay_steps=40)
        + generate_correlated_noise(rng, len(times), len(SITES), std=0.15, decay_steps=20)[:, district_indices]
        + generate_correlated_noise(rng, len(times), sensor_count, std=0.07, decay_steps=12)
        + rng.normal(0, 0.05, (days, 1))[(times - START_TIMESTAMP) // DAY]
    )
    peak_flows = rng.uniform(120, 520, sensor_count)
    expected = peak_flows * generate_demand_profile(rng, times, sensor_count) * np.exp(log_noise)
    for start, sensor, step_count in _sample_events(rng, expected, count=days * sensor_count // 20, max_length=10):
        expected[start : start + step_count, sensor] *= rng.uniform(0.25, 0.6)
        # An incident diverts traffic to the district's other sensors.
        expected[start : start + step_count, district_indices == district_indices[sensor]] *= 1.06

    values = rng.poisson(expected).astype(np.float32)
    values[rng.random(values.shape) < 0.005] = np.nan
    for start, sensor, step_count in _sample_events(rng, expected, count=days * sensor_count // 40, max_length=96):
        values[start : start + step_count, sensor] = np.nan

    offsets_km = np.array([offset_km for _, offset_km in SITES.values()])[district_indices]
    offsets_km += rng.normal(0, 1.4, (sensor_count, 2))
    sensor_ids = tuple(f"loop-{number:03}" for number in range(1, sensor_count + 1))
    table = ReadingTable(times, values, sensor_ids, to_lat_lon(offsets_km), interval, None, "flow", "vehicles")
    site_columns = {name: np.flatnonzero(district_indices == index).tolist() for index, name in enumerate(SITES)}
    return table.drop_empty_rows(), site_columns


def generate_demand_profile(rng: np.random.Generator, times: IntArray, sensor_count: int) -> DoubleArray:
    """Return [time, sensor] demand with a maximum near 1: two peaks on weekdays, one on weekends."""
    hour = (times % DAY / 3600)[:, None] + rng.normal(0, 0.3, sensor_count)
    morning_share = rng.uniform(0.15, 0.85, sensor_count)

    def compute_peak(center: float, width: float) -> DoubleArray:
        distance = (hour - center + 12) % 24 - 12
        return np.asarray(np.exp(-0.5 * (distance / width) ** 2))

    daytime = 0.04 + 0.48 * compute_peak(13.5, 4.6)
    weekday = daytime + morning_share * compute_peak(8, 1.0) + (1 - morning_share) * compute_peak(17.4, 1.3)
    weekend = 0.05 + 0.55 * compute_peak(14, 3.8) + 0.1 * compute_peak(23, 1.8)
    return np.where(((times - START_TIMESTAMP) // DAY % 7 >= 5)[:, None], weekend, weekday)


def generate_correlated_noise(
    rng: np.random.Generator, length: int, series_count: int, *, std: float, decay_steps: float
) -> DoubleArray:
    """Return [length, series_count] AR(1) noise; `decay_steps` is its time constant."""
    correlation = np.exp(-1 / decay_steps)
    values = rng.normal(0, std, (length, series_count))
    for step in range(1, length):
        values[step] = correlation * values[step - 1] + np.sqrt(1 - correlation**2) * values[step]
    return values


def to_lat_lon(offsets_km: DoubleArray) -> DoubleArray:
    """Convert (north, east) offsets from CENTER to (latitude, longitude)."""
    km_per_degree = 111.2 * np.array([1, np.cos(np.radians(CENTER[0]))])
    return np.round(CENTER + offsets_km / km_per_degree, 5)


def _sample_events(rng: np.random.Generator, grid: DoubleArray, *, count: int, max_length: int) -> list[list[int]]:
    """Return `count` random events as [first step, sensor index, length]."""
    events: list[list[int]] = rng.integers((0, 0, 3), (*grid.shape, max_length + 1), (count, 3)).tolist()
    return events
