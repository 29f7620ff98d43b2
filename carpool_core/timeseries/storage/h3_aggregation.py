"""Aggregation of a fleet's GPS points into mean speed and vehicle count per H3 cell and interval."""

import json
from sqlite3 import Connection
from typing import NamedTuple

import h3
import numpy as np

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage import datasets, generations
from carpool_core.timeseries.storage.datasets import Dataset, DatasetSchema, ensure_dataset, get_dataset

MIN_VEHICLES = 3

type SlotCell = tuple[int, str]  # the start of an interval in epoch seconds, and an H3 cell


class FleetSettings(NamedTuple):
    """Aggregation parameters of a fleet; `interval` is in seconds."""

    interval: int = 900
    timezone: str | None = "UTC"
    # H3 resolution: at 8, a cell is about 1 km across.
    resolution: int = 8
    # A cell and interval with fewer vehicles is suppressed, because it would locate individual drivers.
    fewest_vehicles: int = MIN_VEHICLES


class Fleet(NamedTuple):
    """A fleet's two datasets and its aggregation parameters."""

    speeds: Dataset
    counts: Dataset
    resolution: int
    min_vehicles: int

    @property
    def settings(self) -> FleetSettings:
        """The settings that the fleet was created with."""
        return FleetSettings(self.speeds.interval, self.speeds.timezone, self.resolution, self.min_vehicles)


def find_fleet(db: Connection, dataset_id: int) -> Fleet | None:
    """Return the fleet that owns the dataset (speeds or counts), or None."""
    query = """SELECT s.name, c.name, resolution, fewest_vehicles FROM fleets
               JOIN datasets s ON s.id = dataset JOIN datasets c ON c.id = counts WHERE ? IN (dataset, counts)"""
    row = db.execute(query, (dataset_id,)).fetchone()
    return Fleet(get_dataset(db, row[0]), get_dataset(db, row[1]), *row[2:]) if row else None


def ensure_fleet(db: Connection, name: str, settings: FleetSettings | None) -> Fleet:
    """Return fleet `name`, creating it with the datasets NAME and NAME-vehicles if it does not exist.

    Raise CarpoolError if either name is taken, or `settings` are invalid or differ from the stored ones.
    """
    datasets.check_name(name, "dataset")
    dataset_ids = {dataset.name: dataset.id for dataset in datasets.list_datasets(db)}
    counts_name = f"{name}-vehicles"
    if name in dataset_ids or counts_name in dataset_ids:
        fleet = find_fleet(db, dataset_ids[name]) if name in dataset_ids else None
        if fleet is None or fleet.speeds.name != name:
            raise CarpoolError(
                f"Dataset {name if name in dataset_ids else counts_name!r} conflicts with fleet {name!r}",
                "Give the fleet another name",
            )
        for setting, stored, requested in zip(FleetSettings._fields, fleet.settings, settings or (), strict=False):
            if stored != requested:
                raise CarpoolError(
                    f"The {setting.replace('_', ' ')} of fleet {name!r} is {stored}, not {requested}",
                    "Use the fleet's own, or start a fleet of another name",
                )
        return fleet

    interval, timezone, resolution, min_vehicles = settings or FleetSettings()
    if not 5 <= resolution <= 11 or min_vehicles < MIN_VEHICLES:
        raise CarpoolError(
            f"A fleet cannot use cells of resolution {resolution} seen by {min_vehicles} vehicles",
            f"Use a resolution from 5 to 11 and at least {MIN_VEHICLES} vehicles",
        )
    speeds = ensure_dataset(db, name, DatasetSchema("speed", "km/h", interval, timezone), None)
    counts = ensure_dataset(db, counts_name, DatasetSchema("flow", "vehicles", interval, timezone), None)
    db.execute("INSERT INTO fleets VALUES (?, ?, ?, ?)", (speeds.id, counts.id, resolution, min_vehicles))
    return Fleet(speeds, counts, resolution, min_vehicles)


def refresh_cells(db: Connection, fleet: Fleet, changed: set[SlotCell]) -> None:
    """Recompute each `changed` reading from its points, so that arrival order does not matter."""
    # Average per vehicle first, so that a vehicle's weight does not depend on its reporting rate.
    rows = db.execute(
        """SELECT slot, cell, count(*), count(speed), avg(speed) FROM (
               SELECT slot, cell, avg(speed) AS speed
               FROM json_each(?) AS touched CROSS JOIN points
               ON fleet = ? AND slot = json_extract(touched.value, '$[0]')
               AND cell = json_extract(touched.value, '$[1]')
               GROUP BY slot, cell, device)
           GROUP BY slot, cell HAVING count(*) >= ?""",
        (json.dumps(list(changed)), fleet.speeds.id, fleet.min_vehicles),
    ).fetchall()
    counts = {(slot, cell): vehicle_count for slot, cell, vehicle_count, _, _ in rows}
    speeds = {(slot, cell): speed for slot, cell, _, speed_count, speed in rows if speed_count >= fleet.min_vehicles}
    _replace_readings(db, fleet.counts, changed, counts)
    _replace_readings(db, fleet.speeds, changed, speeds)


def _replace_readings(db: Connection, dataset: Dataset, changed: set[SlotCell], values: dict[SlotCell, float]) -> None:
    """Write `values`; delete the other `changed` readings and any sensor left without readings."""
    row_ids = datasets.get_sensor_row_ids(db, dataset.id)
    if new_cells := sorted({cell for _, cell in values} - row_ids.keys()):
        datasets.upsert_sensors(db, dataset.id, ((cell, h3.cell_to_latlng(cell)) for cell in new_cells))
        row_ids = datasets.get_sensor_row_ids(db, dataset.id)
    _record_changes(
        db, dataset, {(slot, row_ids[cell]): values.get((slot, cell)) for slot, cell in changed if cell in row_ids}
    )
    db.executemany(
        "INSERT OR REPLACE INTO singles VALUES (?, ?, ?, ?, NULL)",
        ((dataset.id, slot, row_ids[cell], value) for (slot, cell), value in values.items()),
    )
    keys = ((dataset.id, slot, row_ids[cell]) for slot, cell in changed - values.keys() if cell in row_ids)
    if db.executemany("DELETE FROM singles WHERE dataset = ? AND time = ? AND sensor = ?", keys).rowcount > 0:
        db.execute(
            "DELETE FROM sensors WHERE dataset = ?1 AND id NOT IN (SELECT sensor FROM singles WHERE dataset = ?1)",
            (dataset.id,),
        )


def _record_changes(db: Connection, dataset: Dataset, values: dict[tuple[int, int], float | None]) -> None:
    """Update the day generations for `values` by (time, sensor row id), where None deletes a reading."""
    inserted, replaced, erased = list[tuple[int, int]](), list[int](), list[int]()
    query = "SELECT value FROM singles WHERE dataset = ? AND time = ? AND sensor = ?"
    for key, value in values.items():
        (stored,) = db.execute(query, (dataset.id, *key)).fetchone() or (None,)
        if stored is None and value is not None:
            inserted.append(key)
        elif stored != value:
            (erased if value is None else replaced).append(key[0])
    if replaced:
        generations.record_replaced(db, dataset, np.array(replaced, np.int64))
    generations.record_inserted(db, dataset, *np.array(inserted, np.int64).reshape(-1, 2).T)
    if erased:
        # A cell and time would show where a withdrawn driver was.
        generations.record_erased_days(db, dataset, np.array(erased, np.int64))
