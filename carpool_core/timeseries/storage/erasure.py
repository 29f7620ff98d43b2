"""Counting and deleting the readings that match an erasure request or a retention rule."""

import json
from collections import Counter
from dataclasses import dataclass
from sqlite3 import Connection

import numpy as np

from carpool_core.timeseries.storage import blocks, generations
from carpool_core.timeseries.storage.batches import get_device_sensors
from carpool_core.timeseries.storage.datasets import delete_unused_sensors, get_sensor_row_ids
from carpool_core.timeseries.storage.erasure_filter import DatasetFilter, ErasureFilter, resolve_filter
from carpool_core.timeseries.storage.h3_aggregation import Fleet, refresh_cells
from carpool_core.timeseries.storage.released_days import erase_released_days

_ROWS_PER_CHUNK = 100_000


@dataclass(frozen=True)
class ErasureResult:
    """Number of items that an erasure deletes; false if there are none."""

    # In a fleet, each GPS point counts as a reading and each cell as a sensor.
    reading_count: int
    # Sensors that lose a reading, or are selected and have none. Those left without readings are deleted.
    sensor_count: int
    # Devices that are deleted, including their tokens.
    device_count: int = 0
    # Values of a fleet's private copy. A driver's withdrawal leaves them, since the change would show when they worked.
    released_count: int = 0

    def __bool__(self) -> bool:
        return bool(self.reading_count or self.sensor_count or self.device_count or self.released_count)


def count_or_erase(db: Connection, erasure_filter: ErasureFilter, *, erase: bool) -> ErasureResult:
    """Count what `erasure_filter` matches, and delete it if `erase` is true.

    Preview and erasure share this code path, so their counts agree.
    """
    reading_count = sensor_count = device_count = released_count = 0
    for scope in resolve_filter(db, erasure_filter):
        if scope.is_unbounded:
            device_count += _scan_devices(db, scope, erase)
        counts = _scan_points(db, scope, scope.fleet, erase) if scope.fleet else _scan_readings(db, scope, erase)
        reading_count, sensor_count = reading_count + counts[0], sensor_count + counts[1]
        if scope.fleet and scope.device_id is None:
            released_count += erase_released_days(db, scope.dataset, scope.start, scope.end, scope.sensors, erase=erase)
        if erase:
            _delete_dataset_if_empty(db, scope)
    return ErasureResult(reading_count, sensor_count, device_count, released_count)


def _scan_readings(db: Connection, scope: DatasetFilter, erase: bool) -> tuple[int, int]:
    """Count or delete readings from files and roadside units. Return (reading count, sensor count)."""
    row_ids = get_sensor_row_ids(db, scope.dataset.id)
    selected = {row_ids[name] for name in scope.sensors if name in row_ids} if scope.sensors else set(row_ids.values())
    where = """dataset = ?1 AND time >= ?2 AND time < ?3 AND sensor IN (SELECT value FROM json_each(?4))
               AND (?5 IS NULL OR device = ?5)"""
    params = (scope.dataset.id, scope.start, scope.end, json.dumps(list(selected)), scope.device_id)
    counts = Counter(dict(db.execute(f"SELECT sensor, count(*) FROM singles WHERE {where} GROUP BY sensor", params)))
    if erase and counts:
        cursor = db.execute(f"SELECT time, sensor FROM singles WHERE {where}", params)
        while rows := cursor.fetchmany(_ROWS_PER_CHUNK):
            times, sensors = np.array(rows, np.int64).T
            generations.record_erased(db, scope.dataset, times, None if scope.has_all_sensors else sensors)
        db.execute(f"DELETE FROM singles WHERE {where}", params)
    if scope.device_id is None:
        if erase:
            _record_erased_blocks(db, scope, list(selected))
        counts.update(_scan_blocks(db, scope, selected, erase))
    else:
        selected &= set(get_device_sensors(db, scope.device_id).values())
    if scope.is_unbounded:
        counts.update(dict.fromkeys(selected, 0))
    if erase and counts:
        _delete_unused_sensors(db, scope, list(counts))
    return counts.total(), len(counts)


def _record_erased_blocks(db: Connection, scope: DatasetFilter, sensors: list[int]) -> None:
    for period in blocks.iter_periods(db, scope.dataset, scope.start, scope.end):
        times = blocks.get_period_times(scope.dataset, period)
        erased_mask = ~np.isnan(blocks.read_blocks(db, scope.dataset, period, sensors))
        erased_mask[(times < scope.start) | (times >= scope.end)] = False
        if scope.has_all_sensors:
            generations.record_erased(db, scope.dataset, times[erased_mask.any(axis=1)], None)
        else:
            rows, columns = np.nonzero(erased_mask)
            generations.record_erased(db, scope.dataset, times[rows], np.array(sensors, np.int64)[columns])


def _scan_blocks(db: Connection, scope: DatasetFilter, selected: set[int], erase: bool) -> Counter[int]:
    dataset, sensor_counts = scope.dataset, Counter[int]()
    partial_blocks: dict[int, list[int]] = {}
    query = "SELECT rowid, sensor, first, last, readings FROM blocks WHERE dataset = ? AND first < ? AND last >= ?"
    for row_id, sensor, first, last, count in db.execute(query, (dataset.id, scope.end, scope.start)).fetchall():
        if sensor not in selected:
            continue
        if first < scope.start or last >= scope.end:
            partial_blocks.setdefault(blocks.get_period(dataset, first), []).append(sensor)
            continue
        sensor_counts[sensor] += count
        if erase:
            db.execute("DELETE FROM blocks WHERE rowid = ?", (row_id,))
    for period, sensors in partial_blocks.items():
        values = blocks.read_blocks(db, dataset, period, sensors)
        times = blocks.get_period_times(dataset, period)
        range_mask = (times >= scope.start) & (times < scope.end)
        counts = np.count_nonzero(~np.isnan(values[range_mask]), axis=0)
        values[range_mask] = np.nan
        for column in np.flatnonzero(counts):
            sensor_counts[sensors[column]] += int(counts[column])
            if erase:
                blocks.write_block(db, dataset, period, sensors[column], values[:, column])
    return sensor_counts


def _delete_unused_sensors(db: Connection, scope: DatasetFilter, affected: list[int]) -> None:
    """Delete the `affected` sensors that have no readings and are not registered to a device."""
    params = {"device": scope.device_id, "affected": json.dumps(affected)}
    if scope.is_unbounded:
        db.execute(
            """DELETE FROM device_sensors WHERE sensor IN (SELECT value FROM json_each(:affected))
               AND (:device IS NULL OR device = :device)""",
            params,
        )
    delete_unused_sensors(db, scope.dataset.id, affected)


def _scan_points(db: Connection, scope: DatasetFilter, fleet: Fleet, erase: bool) -> tuple[int, int]:
    """Count or delete GPS points. Return (point count, cell count)."""
    # A point matches if its own time or the start of its interval is in [start, end).
    where = f"""{"fleet = :fleet" if scope.device_id is None else "device = :device"}
        AND slot > :start - :interval AND slot < :end AND time >= :start
        AND (:cells = '[]' OR cell IN (SELECT value FROM json_each(:cells)))"""
    params = {"fleet": fleet.speeds.id, "device": scope.device_id, "cells": json.dumps(scope.sensors)}
    params |= {"start": scope.start, "end": scope.end, "interval": fleet.speeds.interval}
    cell_counts = db.execute(f"SELECT slot, cell, count(*) FROM points WHERE {where} GROUP BY 1, 2", params).fetchall()
    if erase and cell_counts:
        db.execute(f"DELETE FROM points WHERE {where}", params)
        refresh_cells(db, fleet, {(slot, cell) for slot, cell, _ in cell_counts})
    return sum(count for _, _, count in cell_counts), len({cell for _, cell, _ in cell_counts})


def _scan_devices(db: Connection, scope: DatasetFilter, erase: bool) -> int:
    """Count or delete the devices whose data is erased entirely.

    A roadside unit is deleted with its last sensor, because it often has that sensor's name.
    """
    where = """dataset = ?1 AND (?2 IS NULL OR id = ?2) AND (?3 = '[]' OR kind = 'roadside'
        AND NOT EXISTS (
            SELECT 1 FROM device_sensors JOIN sensors ON sensors.id = sensor
            WHERE device = devices.id AND sensors.name NOT IN (SELECT value FROM json_each(?3))))"""
    params = (scope.dataset.id, scope.device_id, json.dumps(scope.sensors))
    count: int = db.execute(f"SELECT count(*) FROM devices WHERE {where}", params).fetchone()[0]
    if erase:
        db.execute(f"DELETE FROM devices WHERE {where}", params)
    return count


def _delete_dataset_if_empty(db: Connection, scope: DatasetFilter) -> None:
    """Delete a dataset with no sensors or devices. A fleet is deleted only if it is erased as a whole."""
    if (fleet := scope.fleet) and not (scope.is_unbounded and scope.has_all_sensors):
        return
    in_use_query = "SELECT 1 FROM sensors WHERE dataset = ?1 UNION ALL SELECT 1 FROM devices WHERE dataset = ?1"
    if not db.execute(in_use_query, (scope.dataset.id,)).fetchone():
        db.execute("DELETE FROM fleets WHERE dataset = ?", (scope.dataset.id,))
        db.execute("DELETE FROM datasets WHERE id IN (?, ?)", (scope.dataset.id, fleet and fleet.counts.id))
