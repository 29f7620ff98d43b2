"""ReadingStore: a site's datasets in one SQLite file."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from sqlite3 import Connection
from typing import Self

import numpy as np

from carpool_core.common.arrays import BoolArray
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage import blocks, datasets, generations
from carpool_core.timeseries.storage.batches import AppendResult
from carpool_core.timeseries.storage.coverage import CoverageCache, DayCoverage
from carpool_core.timeseries.storage.database import Database
from carpool_core.timeseries.storage.datasets import Dataset, DatasetSchema, DatasetTimeRange, get_dataset
from carpool_core.timeseries.storage.erasure import ErasureResult, count_or_erase
from carpool_core.timeseries.storage.erasure_filter import ErasureFilter
from carpool_core.timeseries.storage.table_import import (
    InsertResult,
    ReplacementResult,
    StoreDisagreementError,
    count_or_replace,
    insert_table,
)
from carpool_core.timeseries.table import Measure, ReadingTable

__all__ = [
    "DatasetInfo",
    "DayCoverage",
    "ErasureFilter",
    "ErasureResult",
    "InsertResult",
    "ReadingStore",
    "ReplacementResult",
    "StoreDisagreementError",
]

_MAX_BATCH_HISTORY = 50_000


@dataclass(frozen=True)
class DatasetInfo:
    """A dataset's schema, time range, and numbers of `sensors` and `readings`."""

    name: str
    measure: Measure
    unit: str
    interval: int
    timezone: str | None
    sensors: int
    readings: int
    # Times of the first and last reading in epoch seconds; None if there are no readings.
    start: int | None
    end: int | None


class ReadingStore:
    """Adds, loads and erases readings. Threads may share an instance, and processes the file."""

    def __init__(self, path: Path) -> None:
        self.database = Database(path)
        self._coverage_cache = CoverageCache()
        # (revision, earliest changed time) of the latest batches appended through this instance.
        self._batch_history: deque[tuple[int, int]] = deque(maxlen=_MAX_BATCH_HISTORY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database connection."""
        self.database.close()

    def add_table(self, name: str, table: ReadingTable, blank_mask: BoolArray | None = None) -> InsertResult:
        """Insert `table` atomically and idempotently, creating the dataset if needed.

        `blank_mask` marks the cells that the source leaves empty. Raise StoreDisagreementError if a value or a blank
        contradicts the store, and CarpoolError if the schema differs or an id is another spelling of a stored one.
        """
        with self.database.begin_write() as db:
            return insert_table(db, name, table, blank_mask)

    def preview_replacement(
        self, name: str, table: ReadingTable, blank_mask: BoolArray | None = None
    ) -> ReplacementResult:
        """Return the counts that `replace_table` would return, without changing anything."""
        with self.database.begin_dry_run() as db:
            return count_or_replace(db, name, table, blank_mask, replace=False)

    def replace_table(self, name: str, table: ReadingTable, blank_mask: BoolArray | None = None) -> ReplacementResult:
        """Atomically make each sensor of `table` equal to it, from the sensor's first value or blank to its last.

        Changing or removing a reading counts as an erasure, and leaves no copy of the old value.
        """
        with self.database.begin_write() as db:
            result = count_or_replace(db, name, table, blank_mask, replace=True)
            if result.changed_count or result.removed_count:
                db.execute("UPDATE state SET erasures = erasures + 1")
        self.database.vacuum_if_needed()
        return result

    def append_batch(self, write_batch: Callable[[Connection], AppendResult]) -> AppendResult:
        """Run `write_batch` in one transaction, and record the earliest time that it changed."""
        with self.database.begin_write() as db:
            revision, result = self.get_revision() + 1, write_batch(db)
        if result.new_count:
            self._batch_history.append((revision, result.earliest_time))
        return result

    def get_earliest_change(self, revision: int) -> int | None:
        """Return a time before which no reading has changed since `revision`.

        Return None unless every change since then is in this instance's `append_batch` history.
        """
        current = self.get_revision()
        times = [time for batch_revision, time in self._batch_history.copy() if revision < batch_revision <= current]
        return min(times, default=blocks.MAX_TIMESTAMP) if len(times) == current - revision else None

    def list_datasets(self) -> list[DatasetInfo]:
        """Return a summary of each dataset, sorted by name."""
        with self.database.begin_read() as db:
            return [_build_dataset_info(db, dataset) for dataset in datasets.list_datasets(db)]

    def get_schemas(self) -> dict[str, DatasetSchema]:
        """Return each dataset's schema by name. Unlike `list_datasets`, it counts no readings."""
        with self.database.begin_read() as db:
            return {dataset.name: dataset.schema for dataset in datasets.list_datasets(db)}

    def get_time_range(self, name: str) -> DatasetTimeRange:
        """Return the row and time range of dataset `name`; raise CarpoolError if it does not exist."""
        with self.database.begin_read() as db:
            return datasets.get_time_range(db, get_dataset(db, name))

    def get_sensor_ids(self, name: str) -> tuple[str, ...]:
        """Return the dataset's sensor ids in the column order of `load`."""
        with self.database.begin_read() as db:
            return tuple(datasets.get_sensor_row_ids(db, get_dataset(db, name).id))

    def load(self, name: str, *, start: int | None = None, end: int | None = None) -> ReadingTable:
        """Return all sensors of the dataset, with their readings in [start, end), given in epoch seconds."""
        start = blocks.MIN_TIMESTAMP if start is None else int(start)
        end = blocks.MAX_TIMESTAMP if end is None else int(end)
        with self.database.begin_read() as db:
            dataset = get_dataset(db, name)
            row_ids = datasets.get_sensor_row_ids(db, dataset.id)
            positions = np.array(
                db.execute(
                    "SELECT latitude, longitude FROM sensors WHERE dataset = ? ORDER BY id", (dataset.id,)
                ).fetchall(),
                np.float64,
            ).reshape(-1, 2)
            all_times, all_values = [np.empty(0, np.int64)], np.empty((0, len(row_ids)), np.float32)
            for period in blocks.iter_periods(db, dataset, start, end):
                times, values = blocks.read_period(db, dataset, period, list(row_ids.values()), start, end)
                row_mask, row_count = ~np.isnan(values).all(axis=1), len(all_values)
                all_times.append(times[row_mask])
                # Resize in place: concatenating the periods at the end would double peak memory.
                all_values.resize((row_count + len(all_times[-1]), len(row_ids)), refcheck=False)
                all_values[row_count:] = values if row_mask.all() else values[row_mask]
        return ReadingTable(np.concat(all_times), all_values, tuple(row_ids), positions, **dataset.schema._asdict())

    def get_coverage(self, name: str) -> list[DayCoverage]:
        """Return the counts for each local day from the first reading to the last, empty days included."""
        with self.database.begin_read() as db:
            return self._coverage_cache.count_by_day(db, get_dataset(db, name))

    def get_day_generations(self, name: str) -> dict[date, int]:
        """Return the generation of each local day of dataset `name`; a day that is absent has generation 0.

        It increases when a stored value of that day is replaced, or a reading is stored where one may have been
        erased. It is kept by name, also while no such dataset exists.
        """
        with self.database.begin_read() as db:
            return generations.get_day_generations(db, name)

    def preview_erasure(self, erasure_filter: ErasureFilter) -> ErasureResult:
        """Return the counts that `erase` would return, without deleting anything."""
        with self.database.begin_read() as db:
            return count_or_erase(db, erasure_filter, erase=False)

    def erase(self, erasure_filter: ErasureFilter) -> ErasureResult:
        """Delete the matching data, leaving no copy in the database file or its journal.

        Raise CarpoolError if `erasure_filter` has no condition.
        """
        if erasure_filter == ErasureFilter():
            raise CarpoolError("Nothing was chosen to erase", "Name a dataset, a sensor, a device or a period")
        with self.database.begin_write() as db:
            result = count_or_erase(db, erasure_filter, erase=True)
            if result:
                db.execute("UPDATE state SET erasures = erasures + 1")
        self.database.vacuum_if_needed()
        return result

    def get_revision(self) -> int:
        """Return a counter that every change increments, in any process."""
        return self.database.query_int("SELECT revision FROM state")

    def get_erasure_count(self) -> int:
        """Return the number of erasures and replacements that deleted something."""
        return self.database.query_int("SELECT erasures FROM state")


def _build_dataset_info(db: Connection, dataset: Dataset) -> DatasetInfo:
    sensor_count, reading_count, start, end = db.execute(
        """SELECT (SELECT count(*) FROM sensors WHERE dataset = ?1), total(n), min(first), max(last) FROM (
               SELECT readings AS n, first, last FROM blocks WHERE dataset = ?1
               UNION ALL SELECT count(*), min(time), max(time) FROM singles WHERE dataset = ?1)""",
        (dataset.id,),
    ).fetchone()
    return DatasetInfo(dataset.name, *dataset.schema, sensor_count, int(reading_count), start, end)
