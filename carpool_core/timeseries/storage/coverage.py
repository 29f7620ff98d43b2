"""Number of readings per day in a dataset."""

from dataclasses import dataclass
from datetime import date, timedelta
from sqlite3 import Connection

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.common.time import DAY, to_datetime, to_local_seconds, to_seconds
from carpool_core.timeseries.storage import blocks
from carpool_core.timeseries.storage.datasets import Dataset, get_sensor_row_ids


@dataclass(frozen=True)
class DayCoverage:
    """Stored and expected number of readings on one local day."""

    day: date
    reading_count: int
    # Number of sensors times the number of intervals in that day.
    expected_count: int


class CoverageCache:
    """Cache of per-period reading counts; only periods whose blocks changed are read again."""

    def __init__(self) -> None:
        self._period_counts: dict[tuple[int, int], tuple[tuple[int, int], IntArray]] = {}

    def count_by_day(self, db: Connection, dataset: Dataset) -> list[DayCoverage]:
        """Return the coverage of every local day from the dataset's first reading to its last."""
        sensors = list(get_sensor_row_ids(db, dataset.id).values())
        query = "SELECT time, count(*) FROM singles WHERE dataset = ? GROUP BY time"
        parts = [np.array(db.execute(query, (dataset.id,)).fetchall(), np.int64).reshape(-1, 2)]
        for period in blocks.iter_periods(db, dataset, blocks.MIN_TIMESTAMP, blocks.MAX_TIMESTAMP):
            parts.append(self._count_block_readings(db, dataset, period, sensors))
        times, counts = np.concatenate(parts).T
        if not len(times):
            return []
        days = to_local_seconds(times, dataset.timezone) // DAY
        first_day = int(days.min())
        return [
            _build_day_coverage(dataset, day, int(count), len(sensors))
            for day, count in enumerate(np.bincount(days - first_day, counts), first_day)
        ]

    def _count_block_readings(self, db: Connection, dataset: Dataset, period: int, sensors: list[int]) -> IntArray:
        """Return a (time, count) row for each slot of `period` that has readings in blocks."""
        times = blocks.get_period_times(dataset, period)
        # Between erasures readings are only added, so an unchanged total implies unchanged blocks.
        version = db.execute(
            """SELECT (SELECT erasures FROM state), sum(readings) FROM blocks
                   WHERE dataset = ? AND first BETWEEN ? AND ?""",
            (dataset.id, int(times[0]), int(times[-1])),
        ).fetchone()
        cached = self._period_counts.get((dataset.id, period))
        if cached is None or cached[0] != version:
            counts = np.count_nonzero(~np.isnan(blocks.read_blocks(db, dataset, period, sensors)), axis=1)
            cached = self._period_counts[dataset.id, period] = (version, np.column_stack([times, counts])[counts > 0])
        return cached[1]


def _build_day_coverage(dataset: Dataset, day: int, reading_count: int, sensor_count: int) -> DayCoverage:
    midnight = to_datetime(day * DAY, None)
    # A day with a daylight-saving transition is not 24 hours long.
    start, end = (to_seconds(midnight + timedelta(days=days), dataset.timezone) for days in (0, 1))
    slot_count = (dataset.phase - start) // dataset.interval - (dataset.phase - end) // dataset.interval
    return DayCoverage(midnight.date(), reading_count, slot_count * sensor_count)
