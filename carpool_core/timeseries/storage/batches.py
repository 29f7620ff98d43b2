"""Storage of roadside units' batches, which may be late, out of order or repeated."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray
from carpool_core.common.time import DAY, to_seconds
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.ids import normalize_id
from carpool_core.timeseries.storage import generations
from carpool_core.timeseries.storage.blocks import MAX_TIMESTAMP, get_period, get_period_times, read_blocks
from carpool_core.timeseries.storage.datasets import Dataset, check_name
from carpool_core.timeseries.table import TimeGrid, get_max_valid_value

YEAR_2000_TIMESTAMP = 946_684_800


class Reading(NamedTuple):
    """One sensor's value for one interval, in the dataset's unit."""

    sensor: str
    # Start of the interval. A naive datetime is in the dataset's time zone.
    time: datetime
    value: float


@dataclass(frozen=True)
class AppendResult:
    """Number of a batch's items with each outcome."""

    new_count: int = 0
    # Already stored with the same value.
    repeated_count: int = 0
    # Already stored with a different value, which is not replaced.
    conflicting_count: int = 0
    # Value or coordinates out of range, or a timestamp that is invalid or off the time grid.
    rejected_count: int = 0
    # No reading before this timestamp has changed.
    earliest_time: int = field(default=MAX_TIMESTAMP, compare=False)

    def __add__(self, other: AppendResult) -> AppendResult:
        return AppendResult(
            self.new_count + other.new_count,
            self.repeated_count + other.repeated_count,
            self.conflicting_count + other.conflicting_count,
            self.rejected_count + other.rejected_count,
            min(self.earliest_time, other.earliest_time),
        )


def is_valid_timestamp(times: IntArray) -> BoolArray:
    """Return a mask of the `times` from the year 2000 to one day from now.

    This stops a device with an unset or fast clock from extending its dataset by years.
    """
    return (times >= YEAR_2000_TIMESTAMP) & (times <= time.time() + DAY)


def update_latest_time(db: Connection, device_id: int, timestamp: int) -> None:
    """Advance the device's `latest` column to `timestamp` unless it is already later."""
    db.execute("UPDATE devices SET latest = max(ifnull(latest, 0), ?) WHERE id = ?", (timestamp, device_id))


def get_device_sensors(db: Connection, device_id: int) -> dict[str, int]:
    """Return a map from sensor id to row id of the sensors that the device may report."""
    query = "SELECT name, id FROM device_sensors JOIN sensors ON id = sensor WHERE device = ? ORDER BY id"
    return dict(db.execute(query, (device_id,)))


class DeviceRow(NamedTuple):
    """The identifying columns of a row of the `devices` table."""

    id: int
    name: str
    dataset_id: int


def find_device_spellings(db: Connection, name: str) -> list[DeviceRow]:
    """Return device `name` and, if it is a vehicle, the vehicles whose names are other spellings of it.

    A store from format version 1 may hold one vehicle under several spellings.
    """
    check_name(name, "device")
    query = """SELECT id, name, dataset FROM devices
               WHERE name = ?1 OR kind = 'vehicle' AND (SELECT kind FROM devices WHERE name = ?1) = 'vehicle'"""
    key = normalize_id(name)
    return [DeviceRow(*row) for row in db.execute(query, (name,)) if normalize_id(row[1]) == key]


def store_readings(db: Connection, dataset: Dataset, device_id: int, readings: Sequence[Reading]) -> AppendResult:
    """Insert the valid `readings`, snapped to the time grid, without replacing stored values.

    Raise CarpoolError if a reading names a sensor that the device is not registered for.
    """
    row_ids = get_device_sensors(db, device_id)
    try:
        sensors = np.array([row_ids[reading.sensor] for reading in readings], dtype=np.int64)
    except KeyError as error:
        raise CarpoolError(
            f"This device is not registered for sensor {str(error.args[0])[:60]!r}",
            "Send only its own sensors, or ask the site's owner to register it again",
        ) from None
    times = np.array([to_seconds(reading.time, dataset.timezone) for reading in readings], dtype=np.int64)
    raw_values = np.array([reading.value for reading in readings], dtype=np.float64)
    grid = TimeGrid(dataset.interval, dataset.phase)
    max_value = get_max_valid_value(dataset.measure, dataset.unit, dataset.interval)
    valid = is_valid_timestamp(times) & grid.is_aligned(times) & (raw_values >= 0) & (raw_values <= max_value)
    times, sensors, values = grid.snap_times(times[valid]), sensors[valid], raw_values[valid].astype(np.float32)

    file_values = _read_file_values(db, dataset, times, sensors)
    batch = zip(times.tolist(), sensors.tolist(), values.tolist(), strict=True)
    rows = [(dataset.id, *row, device_id) for row in compress(batch, np.isnan(file_values))]
    if rows and generations.has_erased_ranges(db, dataset, int(times.min()), int(times.max())):
        stored_query = "SELECT 1 FROM singles WHERE dataset = ? AND time = ? AND sensor = ?"
        new_keys = [row[1:3] for row in rows if not db.execute(stored_query, row[:3]).fetchone()]
        generations.record_inserted(db, dataset, *np.array(new_keys, np.int64).reshape(-1, 2).T)
    new_count = max(0, db.executemany("INSERT OR IGNORE INTO singles VALUES (?, ?, ?, ?, ?)", rows).rowcount)
    conflict_count = int(np.count_nonzero(~np.isnan(file_values) & (file_values != values)))
    if new_count < len(rows):
        conflict_query = "SELECT value != ?4 FROM singles WHERE dataset = ?1 AND time = ?2 AND sensor = ?3"
        conflict_count += sum(db.execute(conflict_query, row[:4]).fetchone()[0] for row in rows)
    if new_count:
        update_latest_time(db, device_id, int(times.max()))
    repeated_count, earliest_time = len(times) - new_count - conflict_count, int(times.min(initial=MAX_TIMESTAMP))
    return AppendResult(new_count, repeated_count, conflict_count, len(readings) - len(times), earliest_time)


def _read_file_values(db: Connection, dataset: Dataset, times: IntArray, sensors: IntArray) -> FloatArray:
    """Return the value imported from a file for each (time, sensor) pair, or NaN."""
    values = np.full(len(times), np.nan, dtype=np.float32)
    periods = get_period(dataset, times)
    for period in np.unique(periods).tolist():
        if db.execute("SELECT 1 FROM blocks WHERE dataset = ? AND period = ?", (dataset.id, period)).fetchone():
            row_mask = periods == period
            unique_sensors, columns = np.unique(sensors[row_mask], return_inverse=True)
            slots = np.searchsorted(get_period_times(dataset, period), times[row_mask])
            values[row_mask] = read_blocks(db, dataset, period, unique_sensors.tolist())[slots, columns]
    return values
