"""Writes the synthetic dataset as CSV files for trying the commands."""

from pathlib import Path

import numpy as np

from carpool_core.common.atomic_io import require_empty_directory
from carpool_core.common.time import to_datetime_index
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.timeseries.table import ReadingTable


def write_sample(directory: Path) -> list[str]:
    """Write flow.csv and sensors.csv to `directory` and a subdirectory per site; return the site names."""
    require_empty_directory(directory)
    table, sensors_by_site = generate_synthetic_dataset()
    write_table(table, directory)
    for name, sensors in sensors_by_site.items():
        write_table(table.select_sensors(sensors), directory / name)
    return list(sensors_by_site)


def write_table(table: ReadingTable, directory: Path) -> None:
    """Write `table` to `directory` as <measure>.csv (one column per sensor) and sensors.csv."""
    import pandas as pd

    directory.mkdir(parents=True, exist_ok=True)
    ids = pd.Index(table.sensor_ids, name="sensor_id")
    readings = pd.DataFrame(table.values, to_datetime_index(table.times, table.timezone), ids)
    readings.to_csv(directory / f"{table.measure}.csv", index_label="timestamp", float_format="%g")
    pd.DataFrame(np.round(table.positions, 6), ids, ["latitude", "longitude"]).to_csv(directory / "sensors.csv")
