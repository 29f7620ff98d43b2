"""Merging of parsed sheets into one time-by-sensor array, with duplicates resolved."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from carpool_core.common.arrays import BoolArray, DoubleArray, IntArray
from carpool_core.common.parallel import map_chunks
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.cleaning.duplicates import reject_conflicts, resolve_duplicates
from carpool_core.timeseries.importers.formats.sheet import Codes
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.options import Duplicates


class MergeResult(NamedTuple):
    """Sorted times and [time, sensor] values, NaN where there is no reading."""

    times: IntArray
    values: DoubleArray
    sensor_ids: list[str]
    # [time, sensor]: whether the files have a cell, even an empty one.
    cell_mask: BoolArray
    # Values that were dropped with their rows or as conflicting duplicates.
    dropped_count: int


def merge_sheets(sheets: list[ParsedSheet], zone: str | None, rule: Duplicates | None, notes: list[str]) -> MergeResult:
    """Combine `sheets`, resolving duplicates by `rule`. Raise CarpoolError on conflicts if it is None."""
    sensor_ids = list(dict.fromkeys(sensor for sheet in sheets for sensor in sheet.sensor_ids))
    if all(sheet.schema.layout != "wide" for sheet in sheets):
        # Makes the result independent of row order.
        sensor_ids.sort()
    times = np.sort(pd.unique(np.concatenate([sheet.get_unique_times() for sheet in sheets])))
    first = sheets[0]
    if not sheets[1:] and first.values.shape[1] == len(sensor_ids) and np.array_equal(first.times, times):
        # A single sheet that already has the output shape.
        return MergeResult(times, first.values, sensor_ids, np.ones(first.values.shape, bool), first.dropped_count)
    value_count = sum(sheet.values.size for sheet in sheets)
    max_cells = min(limits.MAX_CELLS, max(limits.MAX_CELLS // 10, 200 * value_count))
    limits.check_shape("The table of times by sensors", len(times), len(sensor_ids), max_cells)

    flat_indices = _compute_flat_indices(sheets, times, sensor_ids)
    sheet_values = [sheet.values.ravel() for sheet in sheets]
    flat_values = np.concatenate(sheet_values) if sheet_values[1:] else sheet_values[0]
    table = np.empty(len(sensor_ids) * len(times))
    map_chunks(lambda chunk: table[chunk].fill(np.nan), len(table))
    table[flat_indices] = flat_values
    written_mask = np.zeros(len(table), dtype=bool)
    written_mask[flat_indices] = True
    discarded_count = 0
    if np.count_nonzero(written_mask) < len(flat_indices):
        duplicate_mask = (np.bincount(flat_indices, minlength=len(table)) > 1)[flat_indices]
        duplicates = pd.Series(flat_values[duplicate_mask], index=flat_indices[duplicate_mask])
        if rule is None:
            reject_conflicts(duplicates, times, sensor_ids, zone, sheets[0])
        discarded_count = resolve_duplicates(table, duplicates, rule, notes)
    dropped_count, shape = discarded_count + sum(sheet.dropped_count for sheet in sheets), (len(times), len(sensor_ids))
    return MergeResult(times, table.reshape(shape), sensor_ids, written_mask.reshape(shape), dropped_count)


def _compute_flat_indices(sheets: list[ParsedSheet], times: IntArray, sensor_ids: list[str]) -> Codes:
    """Return each value's index in the flattened table, computed in chunks to avoid large temporaries."""
    time_index, column_by_id = pd.Index(times), {sensor: column for column, sensor in enumerate(sensor_ids)}
    flat_indices = np.empty(sum(sheet.values.size for sheet in sheets), dtype=np.int32)
    offset = 0
    for sheet in sheets:
        columns = np.array([column_by_id[sensor] for sensor in sheet.sensor_ids])
        sensor_codes = np.broadcast_to(sheet.sensor_codes, sheet.values.shape)
        step = max(1, 2**16 // len(sheet.values.T))
        for start in range(0, len(sensor_codes), step):
            rows = time_index.get_indexer(pd.Index(sheet.times[start : start + step]))
            chunk = (rows[:, None] * len(sensor_ids) + columns[sensor_codes[start : start + step]]).ravel()
            flat_indices[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
    return flat_indices
