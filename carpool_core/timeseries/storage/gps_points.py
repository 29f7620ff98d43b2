"""Storage of vehicles' GPS points, independent of arrival order."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from math import nan
from sqlite3 import Connection
from typing import NamedTuple

import h3
import numpy as np

from carpool_core.common.arrays import DoubleArray, IntArray
from carpool_core.common.time import to_seconds
from carpool_core.timeseries.storage.batches import AppendResult, is_valid_timestamp, update_latest_time
from carpool_core.timeseries.storage.datasets import Dataset
from carpool_core.timeseries.storage.h3_aggregation import Fleet, SlotCell, find_fleet, refresh_cells
from carpool_core.timeseries.table import get_max_valid_value

# Over a longer gap, the straight-line distance between two points is a poor measure of speed.
MAX_GAP_SECONDS = 300
MAX_SPEED_KMH = get_max_valid_value("speed", "km/h", 1)


class GpsPoint(NamedTuple):
    """One GPS fix of a vehicle, with coordinates in degrees."""

    time: datetime
    latitude: float
    longitude: float
    # In km/h. If None, it is derived from the distance to the vehicle's previous point.
    speed: float | None = None


class GpsTrack(NamedTuple):
    """GPS points of one vehicle as parallel arrays."""

    times: IntArray
    # [point, 2]: latitude and longitude.
    coordinates: DoubleArray
    # In km/h; NaN where the vehicle reported none.
    speeds: DoubleArray


# (latitude, longitude, reported speed). A NamedTuple is too slow to construct per point.
type _GpsFix = tuple[float, float, float | None]


def store_points(db: Connection, dataset: Dataset, device_id: int, points: Sequence[GpsPoint]) -> AppendResult:
    """Store one vehicle's `points` as `store_tracks` does. `dataset` must belong to a fleet."""
    fleet = find_fleet(db, dataset.id)
    assert fleet is not None, f"dataset {dataset.name!r} is not a fleet"
    times = np.array([to_seconds(point.time, dataset.timezone) for point in points], np.int64)
    coordinates = np.array([[point.latitude for point in points], [point.longitude for point in points]], np.float64).T
    speeds = np.array([point.speed for point in points], np.float64)
    return store_tracks(db, fleet, {device_id: GpsTrack(times, coordinates, speeds)})


def store_tracks(db: Connection, fleet: Fleet, tracks: Mapping[int, GpsTrack]) -> AppendResult:
    """Insert the valid points of `tracks`, keyed by device id, and recompute the affected cells."""
    changed: set[SlotCell] = set()
    total = sum((_store_track(db, fleet, *track, changed) for track in tracks.items()), AppendResult())
    if changed:
        refresh_cells(db, fleet, changed)
        total += AppendResult(earliest_time=min(slot for slot, _ in changed))
    return total


def _store_track(db: Connection, fleet: Fleet, device_id: int, track: GpsTrack, changed: set[SlotCell]) -> AppendResult:
    valid_mask = (np.abs(track.coordinates) <= (90, 180)).all(axis=1) & track.coordinates.any(axis=1)
    valid_mask &= is_valid_timestamp(track.times)
    if not valid_mask.any():
        return AppendResult(rejected_count=len(valid_mask))
    times: list[int] = track.times[valid_mask].tolist()
    # Receivers report -1 or 999 when they have a position but no speed.
    speeds = [speed if 0 <= speed <= MAX_SPEED_KMH else None for speed in track.speeds[valid_mask].tolist()]

    fixes: dict[int, _GpsFix] = {}
    query = "SELECT time, latitude, longitude, reported FROM points WHERE device = ? AND time BETWEEN ? AND ?"
    for start, end in _split_time_ranges(times):
        fixes.update((row[0], row[1:]) for row in db.execute(query, (device_id, start, end)))
    stored_times = set(fixes)
    conflict_count = 0
    latitudes, longitudes = track.coordinates[valid_mask].T.tolist()
    for time, fix in zip(times, zip(latitudes, longitudes, speeds, strict=True), strict=True):
        conflict_count += fixes.setdefault(time, fix) != fix

    # A late point changes the derived speed of the point after it.
    rows = []
    dataset_id, phase, interval = fleet.speeds.id, fleet.speeds.phase, fleet.speeds.interval
    for previous_time, time in pairwise([0, *sorted(fixes)]):
        (latitude, longitude, reported_speed), is_consecutive = fixes[time], time - previous_time <= MAX_GAP_SECONDS
        if time not in stored_times or (is_consecutive and previous_time not in stored_times):
            speed = reported_speed
            if speed is None and is_consecutive:
                distance_km = h3.great_circle_distance(fixes[previous_time][:2], (latitude, longitude))
                speed = distance_km * 3600 / (time - previous_time)
                speed = speed if speed <= MAX_SPEED_KMH else None
            slot = time - (time - phase) % interval
            cell = h3.latlng_to_cell(latitude, longitude, fleet.resolution)
            # SQLite stores NaN as NULL. Binding None, which has no fast path, would double the insert's time.
            speed_columns = nan if reported_speed is None else reported_speed, nan if speed is None else speed
            rows.append((device_id, time, dataset_id, slot, cell, latitude, longitude, *speed_columns))
            changed.add((slot, cell))
    db.executemany("INSERT OR REPLACE INTO points VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
    if new_count := len(fixes) - len(stored_times):
        update_latest_time(db, device_id, max(times))
    return AppendResult(
        new_count, len(times) - new_count - conflict_count, conflict_count, len(valid_mask) - len(times)
    )


def _split_time_ranges(times: list[int]) -> list[tuple[int, int]]:
    """Return ranges that cover `times` plus MAX_GAP_SECONDS, split at long gaps to keep each scan short."""
    ordered = np.sort(times)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 12 * MAX_GAP_SECONDS) + 1)
    return [(int(run[0]) - MAX_GAP_SECONDS, int(run[-1]) + MAX_GAP_SECONDS) for run in runs]
