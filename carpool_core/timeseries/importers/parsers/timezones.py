"""Conversion of local times to UTC, including the skipped and repeated hours of daylight saving time."""

from collections import defaultdict

import numpy as np
import pandas as pd

from carpool_core.common.arrays import BoolArray, IntArray
from carpool_core.common.time import get_timezone, to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.notes import report_dropped
from carpool_core.timeseries.importers.options import ReadOptions


def select_timezone(
    utc_masks: list[BoolArray], file_zones: set[str | None], timezone: str | None, notes: list[str]
) -> str | None:
    """Return the table's time zone, or None for naive local time.

    Raise CarpoolError if `timezone` is unknown, or is None while only some timestamps have a UTC offset.
    """
    if timezone is not None:
        return get_timezone(timezone).key
    if not any(mask.any() for mask in utc_masks):
        return None
    if not all(mask.all() for mask in utc_masks):
        raise CarpoolError("Some times give their offset from UTC and some do not", "Pass --timezone for the others")
    if len(file_zones) == 1 and (file_zone := next(iter(file_zones))):
        return get_timezone(file_zone).key
    notes.append("Times are kept in UTC; with --timezone, rush hours keep their time of day when the clocks change")
    return "UTC"


def get_utc_candidates(times: IntArray, timezone: str) -> tuple[IntArray, IntArray, BoolArray]:
    """Return each local time's earlier and later UTC value, and a mask of the times that exist.

    The two values differ only in the repeated hour.
    """
    codes, unique_times = pd.factorize(times)
    naive, zone = pd.DatetimeIndex(unique_times.astype("datetime64[s]")), get_timezone(timezone)
    localized = (naive.tz_localize(zone, np.full(len(naive), is_dst), nonexistent="NaT") for is_dst in (True, False))
    dst, standard = (index.tz_convert(None).to_numpy() for index in localized)
    first, second = dst.astype(np.int64), standard.astype(np.int64)
    return np.minimum(first, second)[codes], np.maximum(first, second)[codes], ~np.isnat(dst)[codes]


def are_ends_on_new_clock(end_times: IntArray, timezone: str) -> bool:
    """Return whether intervals that end at a daylight saving transition are stamped with the clock after it.

    Where 02:00 becomes 03:00, a logger stamps that instant 03:00, but a report that labels intervals writes 02:00.
    """
    at_end, before_end = (get_utc_candidates(times, timezone) for times in (end_times, end_times - 1))
    # The number of times that the clock shows each time: 0, 1 or 2.
    at_count, before_count = (
        exists.astype(int) + (earlier != later) for earlier, later, exists in (at_end, before_end)
    )
    return bool(np.sum(at_count - before_count) > 0)


def convert_to_utc(sheets: list[ParsedSheet], timezone: str | None, options: ReadOptions, notes: list[str]) -> None:
    """Convert naive times to UTC in place, dropping those in a skipped hour. No-op without `timezone`."""
    for sheet in sheets:
        if not timezone or sheet.is_utc.all():
            continue
        earlier, later, exists = get_utc_candidates(sheet.times, timezone)
        if len(ambiguous_rows := np.flatnonzero((earlier != later) & ~sheet.is_utc)):
            fold_rows = _find_fold_rows(sheet, ambiguous_rows, timezone, allow_conflicts=options.duplicates is not None)
            earlier[fold_rows] = later[fold_rows]
        exists |= sheet.is_utc
        example = to_datetime(sheet.times[exists.argmin()], None)
        sheet.times, sheet.is_utc = np.where(sheet.is_utc, sheet.times, earlier), np.ones_like(sheet.is_utc)
        reason = f"at times that the clocks in {timezone} skipped, such as {example}"
        report_dropped(notes, sheet.filter_rows(exists), "reading", reason, sheet.schema.file)


def _find_fold_rows(sheet: ParsedSheet, ambiguous_rows: IntArray, timezone: str, *, allow_conflicts: bool) -> list[int]:
    """Return the rows in the second occurrence of the repeated hour (fold=1), inferred from row order."""
    row_count = len(sheet.times)
    sensor_codes = sheet.sensor_codes[:, 0] if len(sheet.sensor_codes) == row_count else np.zeros(row_count, np.int32)
    direction, copy_count = _infer_row_order(sheet.times, sensor_codes, ambiguous_rows)
    rows_by_night: dict[tuple[int, int], list[int]] = defaultdict(list)
    for row in ambiguous_rows.tolist()[:: direction or 1]:
        rows_by_night[int(sensor_codes[row]), (int(sheet.times[row]) + 43_200) // 86_400].append(row)

    fold_rows: list[int] = []
    for rows in rows_by_night.values():
        rows_by_time: dict[int, list[int]] = defaultdict(list)
        for row in rows:
            rows_by_time[int(sheet.times[row])].append(row)
        is_rewound = np.maximum.accumulate(sheet.times[rows]) > sheet.times[rows]
        rewound_rows = set(rows[is_rewound.argmax() :]) if direction and is_rewound.any() and copy_count == 1 else set()
        for time, group in rows_by_time.items():
            contents = [sheet.values[row].tobytes() for row in group]
            differing_rows = [row for row, content in zip(group, contents, strict=True) if content != contents[0]]
            if differing_rows and direction:
                fold_rows += differing_rows
            elif differing_rows and not allow_conflicts:
                raise CarpoolError(
                    f"In {sheet.schema.file}, {to_datetime(time, None)} came twice in {timezone}, "
                    "and the rows are in no order that tells which reading is which",
                    "Export them in order of time or with UTC offsets, or pass --duplicates drop",
                )
            elif not differing_rows and len(group) > copy_count:
                fold_rows.append(group[-1])
            elif not differing_rows and group[0] in rewound_rows:
                fold_rows += group
    return fold_rows


def _infer_row_order(times: IntArray, sensor_codes: np.ndarray, ambiguous_rows: IntArray) -> tuple[int, int]:
    """Return each sensor's predominant row order (1 ascending, -1 descending, 0 neither) and copies per time."""
    nearby_mask = np.zeros(len(times), dtype=bool)
    for hour in np.unique(times[ambiguous_rows] // 3600):
        nearby_mask |= np.abs(times - hour * 3600) < 86_400
    nearby_mask[ambiguous_rows] = False
    rows = np.flatnonzero(nearby_mask)
    rows = rows[np.argsort(sensor_codes[rows], kind="stable")]
    steps = np.diff(times[rows])[np.diff(sensor_codes[rows]) == 0]
    if not steps.any():
        return 1, 1
    ascending_fraction = (steps > 0).sum() / np.count_nonzero(steps)
    _, copy_counts = np.unique(np.stack([sensor_codes[rows], times[rows]]), axis=1, return_counts=True)
    return 1 if ascending_fraction >= 0.8 else -1 if ascending_fraction <= 0.2 else 0, int(np.median(copy_counts))
