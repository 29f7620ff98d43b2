"""Inference of the sampling interval, and alignment of timestamps to it."""

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.common.text import format_count
from carpool_core.common.time import DAY, to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.cleaning import drift
from carpool_core.timeseries.importers.cleaning.time_outliers import drop_time_outliers
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.notes import VEHICLE_ROWS_REMEDY, quote_text, report_dropped
from carpool_core.timeseries.importers.questions import ReadQuestionError
from carpool_core.timeseries.table import Measure, ReadingTable, TimeGrid, format_interval

COMMON_INTERVALS = (
    *(1, 2, 5, 10, 15, 20, 30),
    *(60 * minutes for minutes in (1, 2, 3, 5, 6, 10, 15, 20, 30)),
    *(3600 * hours for hours in (1, 2, 3, 4, 6, 8, 12, 24)),
)
# This many consecutive equal gaps indicate a different interval, not missing readings.
STEADY_RUN_LENGTH = 24


def align_to_grid(sheets: list[ParsedSheet], minutes: float | None, notes: list[str]) -> int:
    """Round timestamps to the grid in place, drop rows far from it, and return the interval in seconds."""
    times_by_sheet = [sheet.get_unique_times() for sheet in sheets]
    times = np.unique(np.concatenate(times_by_sheet))
    if drop_time_outliers(sheets, times, notes):
        return align_to_grid(sheets, minutes, notes)
    grid, is_drifting = _select_grid(
        times, np.concatenate(list(map(drift.get_sensor_gaps, sheets, times_by_sheet, strict=True))), minutes
    )
    if is_drifting:
        drift.snap_drifting_times(sheets, grid.interval, notes)
        return grid.interval
    moved_count, dropped_count, example = 0, 0, None
    for sheet, sheet_times in zip(sheets, times_by_sheet, strict=True):
        if (grid.snap_times(sheet_times) == sheet_times).all():
            continue
        if not (on_grid := grid.is_aligned(sheet.times)).all():
            example = to_datetime(sheet.times[on_grid.argmin()], None)
        dropped_count += sheet.filter_rows(on_grid)
        nearest = grid.snap_times(sheet.times)
        moved_count += int(np.count_nonzero(nearest != sheet.times))
        sheet.times = nearest
    interval_text = format_interval(grid.interval)
    if moved_count:
        notes.append(f"Moved {format_count(moved_count, 'time')} by a minute or less onto the {interval_text} interval")
    report_dropped(notes, dropped_count, "reading", f"far off the {interval_text} interval, such as at {example}")
    return grid.interval


def _select_grid(times: IntArray, gaps: IntArray, minutes: float | None) -> tuple[TimeGrid, bool]:
    """Return the grid for `times`, and whether they drift across it. `gaps` are those within each sensor."""
    if minutes is None:
        grid, steady_interval = _infer_grid(times), drift.find_steady_interval(gaps, COMMON_INTERVALS)
        is_drifting = grid is None or grid.interval < (steady_interval or 0) or grid.interval not in COMMON_INTERVALS
    else:
        if not 1 <= minutes * 60 <= 31 * DAY:
            raise CarpoolError(f"An interval cannot be {minutes:g} minutes", "Pass --interval from a second to a month")
        grid = _fit_phase(times, round(minutes * 60))
        steady_interval = drift.find_steady_interval(gaps, (grid.interval,))
        is_drifting = bool(grid.is_aligned(times).mean() < 0.98)
    if steady_interval and is_drifting:
        return TimeGrid(steady_interval, 0), True
    if minutes is not None and grid:
        _check_explicit_grid(times, gaps, grid)
    elif grid is None or (grid.interval < 10 and len(gaps) and (gaps < 1.5 * grid.interval).mean() < 0.6):
        modal_gap = format_interval(_compute_mode(np.diff(times)))
        raise CarpoolError(
            f"The times keep no regular interval (the commonest gap is {modal_gap}), as with a row per vehicle",
            VEHICLE_ROWS_REMEDY,
        )
    return grid, False


def _fit_phase(times: IntArray, interval: int) -> TimeGrid:
    """Return the grid with the phase that fits the most `times`, preferring phase 0, then whole minutes."""
    phases = (0, _compute_mode((times + 30) // 60 * 60 % interval), _compute_mode(times % interval))
    grids = [TimeGrid(interval, phase) for phase in phases]
    return max(grids, key=lambda grid: round(grid.is_aligned(times).mean(), 2))


def _compute_mode(values: IntArray) -> int:
    unique_values, counts = np.unique(values, return_counts=True)
    return int(unique_values[counts.argmax()])


def _infer_grid(times: IntArray) -> TimeGrid | None:
    """Return the grid with the longest interval that fits nearly all `times` and often separates them, if any."""
    if len(times) < 2:
        cause = "The readings are all at one time, so they show no interval"
        raise ReadQuestionError(cause, "Pass --interval MINUTES", interval=[])
    gaps = np.diff(times)
    modal_gap = _compute_mode(gaps)
    # Evenly spaced blocks are a sufficient sample of a long file.
    sample = times if len(times) < 200_000 else times[np.arange(len(times)) // 1000 % (len(times) // 100_000) == 0]
    intervals = {*COMMON_INTERVALS, modal_gap} if (gaps == modal_gap).mean() > 0.9 else COMMON_INTERVALS
    for interval in sorted(intervals, reverse=True):
        grid = _fit_phase(sample, interval)
        on_grid = grid.is_aligned(sample)
        steps = np.diff(np.unique(grid.snap_times(sample[on_grid])))
        outlier_count = np.count_nonzero(~on_grid)
        if outlier_count <= max(len(sample) / 50, min(2, len(sample) // 8)) and len(steps):
            adjacent_fraction = (steps == interval).mean()
            if adjacent_fraction >= 0.2 or (adjacent_fraction and not outlier_count and interval >= 60):
                return grid
    return None


def _check_explicit_grid(times: IntArray, gaps: IntArray, grid: TimeGrid) -> None:
    """Raise CarpoolError if `times`, or the `gaps` within each sensor, show another interval than `grid`."""
    remedy = "Leave out --interval, which does not resample; a study makes a longer interval by itself"
    if grid.is_aligned(times).mean() <= 2 / 3:
        raise CarpoolError(f"Most times do not fall on an interval of {format_interval(grid.interval)}", remedy)
    steps = np.rint(gaps / grid.interval).astype(np.int64)
    if len(gaps) > 2 and (step := int(np.gcd.reduce(steps))) > 1:
        actual, requested = format_interval(step * grid.interval), format_interval(grid.interval)
        raise CarpoolError(f"The readings come every {actual}, and --interval says {requested}", remedy)


def check_uniform_interval(table: ReadingTable, measure: Measure | None, notes: list[str]) -> None:
    """Raise CarpoolError if a flow sensor reports at a longer interval than `table`; else add a note.

    A 15-minute count would otherwise be read as a 5-minute count followed by two gaps.
    """
    is_contiguous = len(table.times) < 2 or table.times[-1] - table.times[0] == (len(table.times) - 1) * table.interval
    observed_mask = np.ascontiguousarray(~np.isnan(table.values).T)
    for column in np.flatnonzero(~observed_mask.all(axis=1)) if is_contiguous else range(len(table.sensor_ids)):
        times = table.times[observed_mask[column]]
        gaps = np.diff(times)
        long_gaps = np.flatnonzero((gaps > table.interval) & (gaps < DAY))
        run_length = min(STEADY_RUN_LENGTH, max(8, len(gaps)))
        if len(long_gaps) < run_length:
            continue
        starts = long_gaps[: len(long_gaps) - run_length + 1]
        starts = starts[long_gaps[run_length - 1 :] - starts == run_length - 1]
        starts = starts[times[starts + run_length] - times[starts] == run_length * gaps[starts]]
        starts = starts[(gaps[starts[:, None] + np.arange(run_length)] == gaps[starts, None]).all(axis=1)]
        if len(starts):
            cause = (
                f"Sensor {quote_text(table.sensor_ids[column])} reports every {format_interval(gaps[starts[0]])} "
                f"from {to_datetime(times[starts[0]], table.timezone)}, "
                f"and other readings come every {format_interval(table.interval)}"
            )
            if measure != "flow":
                notes.append(f"{cause}; the times between count as gaps")
                return
            raise CarpoolError(cause, "Split the readings by interval, and add each part as its own dataset")
