"""Merging a table from a file into a dataset: adding its readings, or replacing the period that it covers.

`blank_mask` ([time, sensor]) marks the cells that the file has but leaves empty. Any other NaN means that the file
has no such cell, which says nothing about the stored reading.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from sqlite3 import Connection

import numpy as np

from carpool_core.common.arrays import BoolArray, FloatArray, IntArray
from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.ids import check_distinct_ids
from carpool_core.timeseries.storage import blocks, datasets, generations
from carpool_core.timeseries.storage.datasets import Dataset, DatasetSchema
from carpool_core.timeseries.table import ReadingTable

_NO_SENSOR = -1  # the row id of a sensor that is not stored


class StoreDisagreementError(CarpoolError):
    """A table has another value than the store, or a blank where the store has a value from a file."""


@dataclass(frozen=True)
class InsertResult:
    """Number of a table's readings that were inserted and that were already stored."""

    new_count: int
    unchanged_count: int
    # Readings from devices for which the table has a blank. They stay stored.
    kept_device_count: int = 0


@dataclass(frozen=True)
class ReplacementResult:
    """Number of readings with each outcome when a table replaces its period."""

    added_count: int
    changed_count: int
    removed_count: int
    unchanged_count: int
    # How many of the changed and removed readings came from devices.
    device_reading_count: int
    sensor_count: int
    # Times of the table's first and last cell, in epoch seconds.
    start: int
    end: int


@dataclass(frozen=True)
class _PeriodComparison:
    """The table beside the store in one period. Arrays other than `times` and `sensors` are [slot, sensor]."""

    period: int
    times: IntArray
    sensors: IntArray
    incoming: FloatArray
    blank_mask: BoolArray
    # Readings from files and devices, and those from files alone.
    stored: FloatArray
    file_values: FloatArray

    def get_keys(self, mask: BoolArray) -> tuple[IntArray, IntArray]:
        """Return the times and sensor row ids of the cells in `mask`."""
        rows, columns = np.nonzero(mask)
        return self.times[rows], self.sensors[columns]


def insert_table(db: Connection, name: str, table: ReadingTable, blank_mask: BoolArray | None) -> InsertResult:
    """Insert the readings that are not yet stored; raise StoreDisagreementError if `table` contradicts the store."""
    dataset, new_count, kept_device_count = _prepare_dataset(db, name, table, blank_mask), 0, 0
    for cells in _compare_periods(db, dataset, table, blank_mask):
        has_incoming, has_stored = ~np.isnan(cells.incoming), ~np.isnan(cells.stored)
        conflict_mask = has_incoming & has_stored & (cells.incoming != cells.stored)
        conflict_mask |= cells.blank_mask & ~np.isnan(cells.file_values)
        if conflict_mask.any():
            row, column = divmod(int(conflict_mask.argmax()), len(cells.sensors))
            incoming_text = f"{cells.incoming[row, column]:g}" if has_incoming[row, column] else "no valid value"
            raise StoreDisagreementError(
                f"The file disagrees with the store: sensor {table.sensor_ids[column]!r} already has "
                f"{cells.stored[row, column]:g} at {to_datetime(cells.times[row], dataset.timezone)}, "
                f"where the file has {incoming_text}",
                "If the file is a correction, store it with `carpool site add-data --replace`; nothing was added",
            )
        new_mask = has_incoming & ~has_stored
        _write_cells(db, dataset, cells, new_mask)
        new_count += int(np.count_nonzero(new_mask))
        kept_device_count += int(np.count_nonzero(cells.blank_mask & has_stored))
    return InsertResult(new_count, table.reading_count - new_count, kept_device_count)


def count_or_replace(
    db: Connection, name: str, table: ReadingTable, blank_mask: BoolArray | None, *, replace: bool
) -> ReplacementResult:
    """Compare each sensor of `table` with the store from its first cell to its last, and overwrite it if `replace`.

    The dataset and the sensors are created either way, so a preview must roll back its transaction.
    """
    dataset = _prepare_dataset(db, name, table, blank_mask)
    cell_mask = ~np.isnan(table.values) | (False if blank_mask is None else blank_mask)
    has_cells = cell_mask.any(axis=0)
    starts = np.where(has_cells, table.times[cell_mask.argmax(axis=0)], blocks.MAX_TIMESTAMP)
    ends = np.where(has_cells, table.times[::-1][cell_mask[::-1].argmax(axis=0)], blocks.MIN_TIMESTAMP)
    counts, removed_keys, replaced_times = np.zeros(4, np.int64), [], []
    for cells in _compare_periods(db, dataset, table, blank_mask):
        has_incoming, has_stored = ~np.isnan(cells.incoming), ~np.isnan(cells.stored)
        added_mask = has_incoming & ~has_stored
        changed_mask = has_incoming & has_stored & (cells.incoming != cells.stored)
        removed_mask = has_stored & ~has_incoming & (cells.times[:, None] >= starts) & (cells.times[:, None] <= ends)
        device_mask = (changed_mask | removed_mask) & np.isnan(cells.file_values)
        counts += [np.count_nonzero(mask) for mask in (added_mask, changed_mask, removed_mask, device_mask)]
        if replace:
            db.executemany(
                "DELETE FROM singles WHERE dataset = ? AND time = ? AND sensor = ?",
                ((dataset.id, *key) for key in np.column_stack(cells.get_keys(device_mask)).tolist()),
            )
            _write_cells(db, dataset, cells, added_mask | changed_mask | removed_mask)
            replaced_times.append(cells.times[changed_mask.any(axis=1)])
            removed_keys.append(cells.get_keys(removed_mask))
    added_count, changed_count, removed_count, device_count = counts.tolist()
    if replace:
        for times, sensors in removed_keys:
            generations.record_erased(db, dataset, times, sensors)
        generations.record_replaced(db, dataset, np.concat(replaced_times))
        datasets.delete_unused_sensors(db, dataset.id, np.unique(np.concat([key[1] for key in removed_keys])).tolist())
    unchanged_count, sensor_count = table.reading_count - added_count - changed_count, int(has_cells.sum())
    period = int(starts.min()), int(ends.max())
    return ReplacementResult(
        added_count, changed_count, removed_count, unchanged_count, device_count, sensor_count, *period
    )


def _prepare_dataset(db: Connection, name: str, table: ReadingTable, blank_mask: BoolArray | None) -> Dataset:
    """Validate `table`, and create its dataset and sensors if needed. A sensor with only blanks is not created."""
    has_readings = ~np.isnan(table.values).all(axis=0)
    if not has_readings.any():
        raise CarpoolError("There are no readings to add", "Check the file with `carpool data check`")
    phase = int(table.times[0] % table.interval)
    if (table.times % table.interval != phase).any() or len(set(table.sensor_ids)) < len(table.sensor_ids):
        raise ValueError(f"table.times must be multiples of {table.interval} s apart, and sensor_ids distinct")
    schema = DatasetSchema(table.measure, table.unit, table.interval, table.timezone)
    dataset = datasets.ensure_dataset(db, name, schema, phase)
    if datasets.is_fleet(db, dataset.id):
        raise CarpoolError(f"Dataset {name!r} is made from GPS points", "Add these readings under another name")
    check_distinct_ids(table.sensor_ids, "sensor", datasets.get_sensor_row_ids(db, dataset.id))
    columns = range(len(has_readings)) if blank_mask is None else np.flatnonzero(has_readings).tolist()
    datasets.upsert_sensors(db, dataset.id, ((table.sensor_ids[i], table.positions[i].tolist()) for i in columns))
    return dataset


def _compare_periods(
    db: Connection, dataset: Dataset, table: ReadingTable, blank_mask: BoolArray | None
) -> Iterator[_PeriodComparison]:
    """Yield each period from the table's first time to its last in which the table or the store has readings."""
    row_ids = datasets.get_sensor_row_ids(db, dataset.id)
    sensors = [row_ids.get(sensor, _NO_SENSOR) for sensor in table.sensor_ids]
    start, end = int(table.times[0]), int(table.times[-1]) + 1
    table_periods = blocks.get_period(dataset, table.times)
    for period in sorted({*np.unique(table_periods).tolist(), *blocks.iter_periods(db, dataset, start, end)}):
        times, rows = blocks.get_period_times(dataset, period), slice(*table_periods.searchsorted([period, period + 1]))
        file_values, slots = blocks.read_blocks(db, dataset, period, sensors), times.searchsorted(table.times[rows])
        incoming, blanks = np.full_like(file_values, np.nan), np.zeros_like(file_values, bool)
        incoming[slots] = table.values[rows]
        if blank_mask is not None:
            blanks[slots] = blank_mask[rows] & np.isnan(table.values[rows])
        stored = file_values.copy(order="K")
        blocks.overlay_singles(db, dataset, times, sensors, stored)
        yield _PeriodComparison(period, times, np.array(sensors, np.int64), incoming, blanks, stored, file_values)


def _write_cells(db: Connection, dataset: Dataset, cells: _PeriodComparison, mask: BoolArray) -> None:
    """Write the incoming cells in `mask` to their blocks, where NaN clears a reading."""
    merged = np.where(mask, cells.incoming, cells.file_values)
    for column in np.flatnonzero(mask.any(axis=0)):
        blocks.write_block(db, dataset, cells.period, int(cells.sensors[column]), merged[:, column])
    if generations.has_erased_ranges(db, dataset, int(cells.times[0]), int(cells.times[-1])):
        generations.record_inserted(db, dataset, *cells.get_keys(mask & np.isnan(cells.stored)))
