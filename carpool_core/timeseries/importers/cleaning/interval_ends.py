"""Conversion of timestamps that mark the end of an interval to its start."""

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers import timezones


def round_inclusive_ends(sheets: list[ParsedSheet], options: ReadOptions, notes: list[str]) -> None:
    """Move timestamps that name an interval's last minute or second, such as 00:14 or 00:14:59, to its end.

    Such timestamps also show that a file marks ends, unless `options.timestamps` says otherwise.
    """
    for sheet in sheets if options.timestamps != "start" else ():
        sample = sheet.times[:: max(1, len(sheet.times) // 9973) | 1]
        if _get_inclusive_fraction(sample, 300) < 0.8:
            continue
        # 00:04 and 00:09 could equally be the starts of a counter that is out of phase.
        is_evident = _get_inclusive_fraction(sample, 900) >= 0.8 or (sample % 300 == 299).mean() >= 0.8
        if not sheet.has_end_times and is_evident and (sample % 3600 >= 3540).any() and np.ptp(sample):
            sheet.has_end_times = True
            notes.append(f"{sheet.schema.file}: times at minute 59 are read as the ends of intervals (--timestamps)")
        if sheet.has_end_times:
            sheet.times = sheet.times // 60 * 60 + 60


def _get_inclusive_fraction(times: IntArray, period: int) -> float:
    return float(np.isin(times % period, (period - 60, period - 1)).mean())


def convert_to_utc_starts(
    sheets: list[ParsedSheet], interval: int, timezone: str | None, options: ReadOptions, notes: list[str]
) -> None:
    """Make every timestamp the start of its interval, in UTC if there is a `timezone`. Modifies `sheets`."""
    for sheet in sheets:
        if sheet.has_end_times:
            if timezone and not sheet.is_utc.all() and timezones.are_ends_on_new_clock(sheet.times, timezone):
                timezones.convert_to_utc([sheet], timezone, options, notes)
            sheet.times, sheet.has_end_times = sheet.times - interval, False
    timezones.convert_to_utc(sheets, timezone, options, notes)
