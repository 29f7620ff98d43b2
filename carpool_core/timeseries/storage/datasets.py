"""Rows of the `datasets` and `sensors` tables."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from math import isnan
from sqlite3 import Connection
from typing import NamedTuple

from carpool_core.common.time import to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.table import UNITS, Measure, format_interval

MAX_NAME_LENGTH = 200
_SELECT_DATASETS = "SELECT id, name, measure, unit, interval, phase, timezone FROM datasets"


class DatasetSchema(NamedTuple):
    """Properties that all readings of a dataset share; `interval` is in seconds."""

    measure: Measure
    unit: str
    interval: int
    timezone: str | None


class Dataset(NamedTuple):
    """A row of the `datasets` table."""

    id: int
    name: str
    measure: Measure
    unit: str
    interval: int
    # Every timestamp modulo `interval`, in seconds: 1800 for hourly readings in India.
    phase: int
    timezone: str | None

    @property
    def schema(self) -> DatasetSchema:
        """The properties that new readings must match."""
        return DatasetSchema(self.measure, self.unit, self.interval, self.timezone)


class DatasetTimeRange(NamedTuple):
    """A dataset and the times of its first and last reading in epoch seconds, which are None if it is empty."""

    dataset: Dataset
    is_fleet: bool
    start: int | None
    end: int | None


def list_datasets(db: Connection) -> list[Dataset]:
    """Return all datasets, sorted by name."""
    return [Dataset(*row) for row in db.execute(f"{_SELECT_DATASETS} ORDER BY name")]


def get_dataset(db: Connection, name: str) -> Dataset:
    """Return dataset `name`; raise CarpoolError if it does not exist."""
    check_name(name, "dataset")
    if row := db.execute(f"{_SELECT_DATASETS} WHERE name = ?", (name,)).fetchone():
        return Dataset(*row)
    raise CarpoolError(f"There is no dataset called {name!r}", "List them with `carpool site datasets`")


def ensure_dataset(db: Connection, name: str, schema: DatasetSchema, phase: int | None) -> Dataset:
    """Return dataset `name`, creating it if needed; raise CarpoolError if `schema` or `phase` differs.

    If `phase` is None, any stored phase matches, and a new dataset is aligned to local midnight.
    """
    check_name(name, "dataset")
    measure, unit, interval, timezone = schema
    if unit not in UNITS.get(measure, ()) or interval <= 0:
        raise CarpoolError(
            f"A dataset cannot hold {measure} in {unit!r} every {interval} s",
            "Use flow in vehicles, or speed in km/h or mph, and an interval above zero",
        )
    midnight = to_seconds(datetime(2024, 1, 1), timezone)
    db.execute(
        "INSERT OR IGNORE INTO datasets VALUES (NULL, ?, ?, ?, ?, ?, ?)",
        (name, measure, unit, interval, midnight % interval if phase is None else phase, timezone),
    )
    dataset = get_dataset(db, name)
    phase = dataset.phase if phase is None else phase
    for label, stored, requested, option in (
        ("measure", dataset.measure, measure, None),
        ("unit", dataset.unit or "unstated", unit or "unstated", "--unit"),
        ("interval", format_interval(dataset.interval), format_interval(interval), None),
        ("time zone", dataset.timezone or "unstated", timezone or "unstated", "--timezone"),
        ("offset from a round time", format_interval(dataset.phase), format_interval(phase), None),
    ):
        if stored != requested:
            # Overriding what the readings state about themselves would store them wrongly.
            hint = f", or give {option} {stored} if that is their {label}" if requested == "unstated" else ""
            raise CarpoolError(
                f"The {label} of dataset {name!r} is {stored}, but that of these readings is {requested}",
                f"Add them to a dataset of another name{hint}",
            )
    return dataset


def check_name(name: str, kind: str) -> None:
    """Raise CarpoolError if `name` is blank, unprintable or longer than MAX_NAME_LENGTH."""
    if not name.strip() or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise CarpoolError(
            f"{name[:40]!r} cannot be the name of a {kind}", f"Use 1 to {MAX_NAME_LENGTH} printable characters"
        )


def get_time_range(db: Connection, dataset: Dataset) -> DatasetTimeRange:
    """Return the time range of `dataset`, without counting its readings."""
    query = """SELECT min(time), max(time) FROM (
        SELECT min(first) AS time FROM blocks WHERE dataset = ?1
        UNION ALL SELECT max(last) FROM blocks WHERE dataset = ?1
        UNION ALL SELECT min(time) FROM singles WHERE dataset = ?1
        UNION ALL SELECT max(time) FROM singles WHERE dataset = ?1)"""
    return DatasetTimeRange(dataset, is_fleet(db, dataset.id), *db.execute(query, (dataset.id,)).fetchone())


def get_sensor_row_ids(db: Connection, dataset_id: int) -> dict[str, int]:
    """Return a map from sensor id to row id, in insertion order."""
    return dict(db.execute("SELECT name, id FROM sensors WHERE dataset = ? ORDER BY id", (dataset_id,)))


def upsert_sensors(db: Connection, dataset: int, sensors: Iterable[tuple[str, Sequence[float] | None]]) -> None:
    """Upsert (id, position) pairs into the dataset with row id `dataset`. None or NaN never replaces a position."""
    db.executemany(
        """INSERT INTO sensors VALUES (NULL, ?, ?, ?, ?, (SELECT revision FROM state))
           ON CONFLICT (dataset, name) DO UPDATE SET latitude = excluded.latitude, longitude = excluded.longitude
           WHERE excluded.latitude NOT NULL AND (latitude, longitude) IS NOT (excluded.latitude, excluded.longitude)""",
        ((dataset, name, *((None, None) if point is None or isnan(sum(point)) else point)) for name, point in sensors),
    )


def delete_unused_sensors(db: Connection, dataset_id: int, row_ids: list[int]) -> None:
    """Delete the sensors among `row_ids` that have no readings and are not registered to a device."""
    query = """DELETE FROM sensors WHERE id IN (
        SELECT value FROM json_each(?2) EXCEPT SELECT sensor FROM device_sensors
        EXCEPT SELECT sensor FROM blocks WHERE dataset = ?1
        EXCEPT SELECT sensor FROM singles WHERE dataset = ?1)"""
    if row_ids:
        db.execute(query, (dataset_id, json.dumps(row_ids)))


def is_fleet(db: Connection, dataset_id: int) -> bool:
    """Return whether the dataset holds a fleet's speeds or vehicle counts."""
    return bool(db.execute("SELECT 1 FROM fleets WHERE ? IN (dataset, counts)", (dataset_id,)).fetchone())
