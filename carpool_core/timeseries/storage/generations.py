"""The generation of a dataset's local day, which increases when a reading that was once stored may have changed.

A site adds the same keyed noise to a reading in every study, so a change under the same generation would be
revealed exactly. An erasure records time ranges but no ids or values; where that leaves doubt, the generation
increases. All times in `erased_ranges` are local seconds.
"""

from collections.abc import Iterable
from datetime import date
from sqlite3 import Connection

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.common.time import DAY, to_datetime, to_local_seconds
from carpool_core.timeseries.storage.datasets import Dataset

# No sensor has this row id. A range with it covers every sensor created at `min_revision` or later.
ANY_SENSOR = 0


def get_day_generations(db: Connection, name: str) -> dict[date, int]:
    """Return the generation of each local day of dataset `name` whose generation is above 0."""
    rows = db.execute("SELECT day, generation FROM day_generations WHERE dataset = ? ORDER BY day", (name,))
    return {to_datetime(day * DAY, None).date(): generation for day, generation in rows}


def record_erased(db: Connection, dataset: Dataset, times: IntArray, sensors: IntArray | None) -> None:
    """Record that the readings at (times[i], sensors[i]) are erased; None stands for every sensor.

    Call it before the sensors are deleted.
    """
    local_times = to_local_seconds(times, dataset.timezone)
    sensors = np.full(len(times), ANY_SENSOR) if sensors is None else sensors
    order = np.lexsort((local_times, sensors))
    local_times, sensors = local_times[order], sensors[order]
    days = local_times // DAY
    is_first = np.ones(len(days), bool)
    is_first[1:] = (np.diff(days) != 0) | (np.diff(sensors) != 0)
    columns = days[is_first], sensors[is_first], local_times[is_first], local_times[np.roll(is_first, -1)]
    db.executemany(
        "INSERT OR IGNORE INTO erased_ranges VALUES (?, ?, ?, 0, ?, ?)",
        ((dataset.name, *row) for row in np.column_stack(columns).tolist()),
    )


def record_erased_days(db: Connection, dataset: Dataset, times: IntArray) -> None:
    """Record the whole local days of `times` as erased, for every sensor."""
    db.executemany(
        "INSERT OR IGNORE INTO erased_ranges VALUES (?, ?, ?, 0, ?, ?)",
        ((dataset.name, day, ANY_SENSOR, day * DAY, (day + 1) * DAY - 1) for day in _get_days(dataset, times)),
    )


def record_replaced(db: Connection, dataset: Dataset, times: IntArray) -> None:
    """Increase the generation of the local days of `times`, at which stored values are replaced."""
    _increase_generations(db, dataset, _get_days(dataset, times))


def has_erased_ranges(db: Connection, dataset: Dataset, first_time: int, last_time: int) -> bool:
    """Return false if no reading from `first_time` to `last_time` (epoch seconds) can have been erased."""
    query = "SELECT 1 FROM erased_ranges WHERE dataset = ? AND day BETWEEN ? AND ?"
    return bool(db.execute(query, (dataset.name, first_time // DAY - 1, last_time // DAY + 1)).fetchone())


def record_inserted(db: Connection, dataset: Dataset, times: IntArray, sensors: IntArray) -> None:
    """Increase the generation of each day on which a new reading (times[i], sensors[i]) is in an erased range."""
    if not len(times) or not has_erased_ranges(db, dataset, int(times.min()), int(times.max())):
        return
    days, seconds = np.divmod(to_local_seconds(times, dataset.timezone), DAY)
    affected_days = [
        day
        for day in np.unique(days).tolist()
        if _overlaps_erased_range(db, dataset, day, seconds[days == day], sensors[days == day])
    ]
    _increase_generations(db, dataset, affected_days)


def _overlaps_erased_range(db: Connection, dataset: Dataset, day: int, seconds: IntArray, sensors: IntArray) -> bool:
    """Return whether any of the readings, at `seconds` after the midnight of `day`, is in an erased range."""
    # Resolve ANY_SENSOR to the stored sensors that the range covers.
    query = """SELECT sensor, first, last FROM erased_ranges WHERE dataset = :name AND day = :day AND sensor != :any
               UNION ALL SELECT id, first, last FROM erased_ranges AS erased CROSS JOIN sensors
               WHERE erased.dataset = :name AND day = :day AND sensor = :any AND first <= :last AND last >= :first
               AND sensors.dataset = :id AND created_revision >= min_revision"""
    midnight = day * DAY
    params = {"name": dataset.name, "id": dataset.id, "day": day, "any": ANY_SENSOR}
    params |= {"first": midnight + int(seconds.min()), "last": midnight + int(seconds.max())}
    ranges = np.array(db.execute(query, params).fetchall(), np.int64).reshape(-1, 3)
    keys = np.sort(sensors * DAY + seconds)
    first_keys, last_keys = (ranges[:, :1] * DAY + ranges[:, 1:] - midnight).T
    return bool((np.searchsorted(keys, first_keys) < np.searchsorted(keys, last_keys, side="right")).any())


def _get_days(dataset: Dataset, times: IntArray) -> list[int]:
    days: list[int] = np.unique(to_local_seconds(times, dataset.timezone) // DAY).tolist()
    return days


def _increase_generations(db: Connection, dataset: Dataset, days: Iterable[int]) -> None:
    keys = [(dataset.name, day) for day in days]
    db.executemany(
        """INSERT INTO day_generations VALUES (?, ?, 1)
           ON CONFLICT (dataset, day) DO UPDATE SET generation = generation + 1""",
        keys,
    )
    # What was erased before a generation began was never combined with its noise.
    db.executemany("DELETE FROM erased_ranges WHERE dataset = ? AND day = ?", keys)
