"""Synthetic readings and logs of any size, for benchmarks."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from carpool.simulation.partitioning import SensorPartition
from carpool_auditor.log.parser import parse_entry
from carpool_core.common.atomic_io import disable_fsync
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.client import forecast_once
from carpool_datasite.inference.request import ForecastRequest


def generate_large_site_dataset(sensor_count: int, days: int) -> tuple[ReadingTable, SensorPartition]:
    """Return 15-minute flow for the site `large`, and two sites with a tenth as many sensors each."""
    synthetic, _ = generate_synthetic_dataset(0, days=days)
    small_site_size = max(2, sensor_count // 10)
    total_count, rng = sensor_count + 2 * small_site_size, np.random.default_rng(0)
    columns = np.arange(total_count) % len(synthetic.sensor_ids)
    table = replace(
        synthetic,
        values=np.rint(synthetic.values[:, columns] * rng.uniform(0.5, 1.5, total_count).astype(np.float32)),
        sensor_ids=tuple(f"loop-{number}" for number in range(total_count)),
        positions=synthetic.positions[columns] + rng.normal(0, 0.005, (total_count, 2)),
    )
    parts = np.split(np.arange(total_count), [sensor_count, sensor_count + small_site_size])
    columns_by_site = {name: part.tolist() for name, part in zip(("large", "second", "third"), parts, strict=True)}
    return table, SensorPartition(columns_by_site, "for a benchmark")


def write_csv_files(table: ReadingTable, directory: Path) -> None:
    """Write `table` to flow.csv and sensors.csv in `directory`."""
    times = pd.to_datetime(table.times, unit="s").rename("timestamp")
    pd.DataFrame(table.values, times, table.sensor_ids).to_csv(directory / "flow.csv")
    coordinates = pd.DataFrame(table.positions, table.sensor_ids, ["latitude", "longitude"])
    coordinates.to_csv(directory / "sensors.csv", index_label="sensor_id")


async def fill_log(site: SiteHome, entry_count: int) -> None:
    """Extend the log to `entry_count` entries with copies of a forecast entry, which audits re-evaluate."""
    await forecast_once(site.root, ForecastRequest(sensors=("loop-0",), as_of="latest"))
    entry = parse_entry(site.log.path.read_bytes().splitlines()[-1])
    with disable_fsync():
        for _ in range(entry_count - entry.index - 1):
            context = entry.context | {"time": datetime.now(UTC).isoformat()}
            site.log.append_entries(entry.study, {entry.kind: entry.data | {"occasion": context}})
