"""Mock datasets. Their only input is the schema, so they cannot leak anything else."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from carpool_core.common.time import to_datetime
from carpool_core.timeseries import synthetic
from carpool_core.timeseries.table import KMH_PER_UNIT, Measure

SENSOR_COUNT = 4
ROW_COUNT = 600


@lru_cache(maxsize=8)
def generate_mock_files(measure: Measure, unit: str, interval: int) -> Mapping[str, bytes]:
    """Return `readings.csv` and `sensors.csv` by name: about 20 kB in total, deterministic per schema."""
    rng = np.random.default_rng(0)
    # Start at 05:00, so that the rows include a rush hour even if `interval` is short.
    times = ((synthetic.START_TIMESTAMP + 5 * 3600) // interval + np.arange(ROW_COUNT, dtype=np.int64)) * interval
    load = synthetic.generate_demand_profile(rng, times, SENSOR_COUNT)
    load *= np.exp(synthetic.generate_correlated_noise(rng, ROW_COUNT, SENSOR_COUNT, std=0.12, decay_steps=16))
    if measure == "flow":
        values = rng.poisson(load * rng.uniform(0.15, 0.5, SENSOR_COUNT) * min(interval, 3600))
    else:
        free_flow_speed = rng.uniform(60, 95, SENSOR_COUNT) / KMH_PER_UNIT.get(unit, 1)
        values = np.rint(free_flow_speed / (1 + load**4) * rng.normal(1, 0.02, load.shape)).astype(np.int64)
    cells = np.where(rng.random(values.shape) < 0.01, "", values.astype(str))

    # The sensor ids contain the measure and unit, so the file can be imported without options.
    sensor_ids = [f"mock {measure} {number} {unit}".strip() for number in range(1, SENSOR_COUNT + 1)]
    precision = "seconds" if interval % 60 else "minutes"
    timestamps = [to_datetime(time, None).isoformat(" ", precision) for time in times.tolist()]
    positions = synthetic.to_lat_lon(rng.normal(0, 3, (SENSOR_COUNT, 2))).astype(str)
    return {
        "readings.csv": _encode_csv(["timestamp", *sensor_ids], timestamps, cells.tolist()),
        "sensors.csv": _encode_csv(["sensor_id", "latitude", "longitude"], sensor_ids, positions.tolist()),
    }


def _encode_csv(header: list[str], labels: list[str], rows: list[list[str]]) -> bytes:
    lines = [header, *([label, *row] for label, row in zip(labels, rows, strict=True))]
    return "".join(",".join(line) + "\n" for line in lines).encode()
