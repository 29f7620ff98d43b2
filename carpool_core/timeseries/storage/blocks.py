"""Readings stored in periods of 1,000 intervals (slots). One sensor's period is a block: one SQLite page."""

import json
from collections.abc import Iterator, Sequence
from sqlite3 import Connection

import numpy as np

from carpool_core.common.arrays import FloatArray, IntArray
from carpool_core.timeseries.storage.datasets import Dataset

SLOTS_PER_BLOCK = 1000
MIN_TIMESTAMP, MAX_TIMESTAMP = -(2**62), 2**62


def get_period[T: (int, IntArray)](dataset: Dataset, time: T) -> T:
    """Return the index of the period that contains `time` (epoch seconds)."""
    return (time - dataset.phase) // (dataset.interval * SLOTS_PER_BLOCK)


def get_period_times(dataset: Dataset, period: int) -> IntArray:
    """Return the start time of each slot of `period`, in epoch seconds."""
    return (period * SLOTS_PER_BLOCK + np.arange(SLOTS_PER_BLOCK, dtype=np.int64)) * dataset.interval + dataset.phase


def iter_periods(db: Connection, dataset: Dataset, start: int, end: int) -> Iterator[int]:
    """Yield the periods that may contain a reading with start <= time < end, skipping empty ones."""
    while start < end:
        query = """SELECT (SELECT min(period) FROM blocks WHERE dataset = ?1 AND period >= ?2),
                          (SELECT min(time) FROM singles WHERE dataset = ?1 AND time >= ?3)"""
        block_period, single_time = db.execute(query, (dataset.id, get_period(dataset, start), start)).fetchone()
        candidates = [block_period, None if single_time is None else get_period(dataset, single_time)]
        period = min((period for period in candidates if period is not None), default=None)
        if period is None or period > get_period(dataset, end - 1):
            return
        yield period
        start = int(get_period_times(dataset, period + 1)[0])


def read_blocks(db: Connection, dataset: Dataset, period: int, sensors: Sequence[int]) -> FloatArray:
    """Return the [slot, sensor] values imported from files, NaN where missing. `sensors` are row ids."""
    column_indices = {sensor: index for index, sensor in enumerate(sensors)}
    values = np.full((len(sensors), SLOTS_PER_BLOCK), np.nan, dtype=np.float32)
    query = """SELECT sensor, first, data FROM blocks
               WHERE dataset = ? AND period = ? AND sensor IN (SELECT value FROM json_each(?))"""
    for sensor, first_time, data in db.execute(query, (dataset.id, period, json.dumps(list(sensors)))):
        slot = (first_time - dataset.phase) // dataset.interval % SLOTS_PER_BLOCK
        values[column_indices[sensor], slot : slot + len(data) // 4] = np.frombuffer(data, "<f4")
    return values.T


def read_period(
    db: Connection, dataset: Dataset, period: int, sensors: Sequence[int], start: int, end: int
) -> tuple[IntArray, FloatArray]:
    """Return the slot times in [start, end) and their [slot, sensor] values from files and devices."""
    times = get_period_times(dataset, period)
    slots = slice(*np.searchsorted(times, [start, end]))
    times, values = times[slots], read_blocks(db, dataset, period, sensors)[slots]
    if len(times):
        overlay_singles(db, dataset, times, sensors, values)
    return times, values


def overlay_singles(
    db: Connection, dataset: Dataset, times: IntArray, sensors: Sequence[int], values: FloatArray
) -> None:
    """Write the readings from devices into the [slot, sensor] `values`. `times` are consecutive slots."""
    rows = db.execute(
        "SELECT time, sensor, value FROM singles WHERE dataset = ? AND time BETWEEN ? AND ?",
        (dataset.id, int(times[0]), int(times[-1])),
    )
    singles = np.fromiter(rows, dtype=[("time", "i8"), ("sensor", "i8"), ("value", "f4")])
    singles = singles[np.isin(singles["sensor"], sensors)]
    order = np.argsort(sensors)
    columns = order[np.searchsorted(sensors, singles["sensor"], sorter=order)]
    values[(singles["time"] - times[0]) // dataset.interval, columns] = singles["value"]


def write_block(db: Connection, dataset: Dataset, period: int, sensor: int, values: FloatArray) -> None:
    """Replace one sensor's block with the 1,000 `values`, or delete it if all are NaN."""
    key, slots = (dataset.id, period, sensor), np.flatnonzero(~np.isnan(values))
    if not len(slots):
        db.execute("DELETE FROM blocks WHERE dataset = ? AND period = ? AND sensor = ?", key)
        return
    first, last = ((period * SLOTS_PER_BLOCK + slots[[0, -1]]) * dataset.interval + dataset.phase).tolist()
    data = values[slots[0] : slots[-1] + 1].astype("<f4").tobytes()
    db.execute("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)", (*key, first, last, len(slots), data))
