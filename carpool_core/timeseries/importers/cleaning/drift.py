"""Detection and alignment of sensors that report at a steady interval but on no common grid."""

import numpy as np

from carpool_core.common.arrays import BoolArray, IntArray
from carpool_core.common.text import format_count
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.notes import report_dropped
from carpool_core.timeseries.table import TimeGrid, format_interval

_SAMPLED_SENSOR_COUNT = 50


def get_sensor_gaps(sheet: ParsedSheet, unique_times: IntArray) -> IntArray:
    """Return the nonzero gaps between consecutive timestamps of the same sensor, for a sample of the sensors."""
    if sheet.values.shape[1] > 1 or len(sheet.times) >= 0.9 * len(unique_times) * len(sheet.sensor_ids):
        return np.diff(np.sort(unique_times))
    is_sampled = np.arange(len(sheet.sensor_ids)) % max(1, len(sheet.sensor_ids) // _SAMPLED_SENSOR_COUNT) == 0
    rows = np.flatnonzero(is_sampled[sheet.sensor_codes[:, 0]])[:200_000]
    rows = rows[np.lexsort((sheet.times[rows], sheet.sensor_codes[rows, 0]))]
    gaps = np.diff(sheet.times[rows])[np.diff(sheet.sensor_codes[rows, 0]) == 0]
    return gaps[gaps > 0]


def find_steady_interval(gaps: IntArray, candidates: tuple[int, ...]) -> int | None:
    """Return the candidate that most `gaps` are close to and almost none is much shorter than, if any."""
    if len(gaps) < 10:
        return None
    median = float(np.median(gaps))
    interval = min(candidates, key=lambda candidate: abs(candidate - median))
    is_steady = abs(median - interval) <= interval / 20 and (np.abs(gaps - interval) <= interval / 5).mean() >= 0.6
    return interval if is_steady and (gaps < 0.55 * interval).mean() <= 0.02 else None


def _find_nearest_rows(times: IntArray, targets: IntArray, codes: np.ndarray) -> BoolArray:
    """Return a mask of the rows that are nearest to their target among those of the same sensor and target."""
    order = np.lexsort((times, np.abs(targets - times), targets, codes))
    is_first = np.concatenate([[True], (np.diff(targets[order]) != 0) | (np.diff(codes[order]) != 0)])
    row_mask = np.empty(len(order), bool)
    # Rows with the same original time are duplicates, which the merge resolves.
    row_mask[order] = times[order] == times[order[is_first]][np.cumsum(is_first) - 1]
    return row_mask


def snap_drifting_times(sheets: list[ParsedSheet], interval: int, notes: list[str]) -> None:
    """Move every timestamp to the nearest multiple of `interval`, in place.

    Of two that collide, the farther one takes the multiple on its other side, or is dropped if that is taken.
    """
    grid, moved_count, dropped_count = TimeGrid(interval, 0), 0, 0
    for sheet in sheets:
        nearest = grid.snap_times(sheet.times)
        codes = sheet.sensor_codes[:, 0] if sheet.values.shape[1] == 1 else np.zeros(len(nearest), np.int32)
        other_side = nearest + interval * np.sign(sheet.times - nearest)
        nearest = np.where(_find_nearest_rows(sheet.times, nearest, codes), nearest, other_side)
        row_mask = _find_nearest_rows(sheet.times, nearest, codes)
        moved_count += int(np.count_nonzero((nearest != sheet.times) & row_mask))
        dropped_count += sheet.filter_rows(row_mask)
        sheet.times = nearest[row_mask]
    interval_text = format_interval(interval)
    notes.append(
        f"Readings are {interval_text} apart, but their offset varies; "
        f"moved {format_count(moved_count, 'time')} to the nearest multiple of {interval_text}"
    )
    report_dropped(notes, dropped_count, "reading", "that fell into the same interval as a nearer one")
