"""Removal of rows whose timestamp is far from all others, as a wrong clock or a typing error gives."""

import time

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.common.time import DAY, to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.notes import report_dropped

_YEAR = 366 * DAY


def drop_time_outliers(sheets: list[ParsedSheet], times: IntArray, notes: list[str]) -> bool:
    """Drop rows that lie in the future after a gap, or alone over a year from the rest; return whether any did.

    `times` has the sorted unique timestamps of `sheets`. Raise CarpoolError if all are over a year in the future.
    """
    # A day's margin covers every time zone.
    now, gaps = time.time() + DAY, np.diff(times)
    if times[0] > now + _YEAR:
        cause = f"Every reading is dated in the future, from {to_datetime(times[0], None)} on"
        raise CarpoolError(cause, "Correct the dates, or this machine's clock")
    if not len(gaps) or gaps.max() <= DAY:
        return False
    is_outlier = np.zeros(len(times), bool)
    if len(jumps := np.flatnonzero((times[1:] > now) & (gaps > DAY))) and times[0] <= now:
        is_outlier[jumps[0] + 1 :] = True
    clusters = np.concatenate([[0], np.cumsum(gaps > _YEAR)])
    if (sizes := np.bincount(clusters)).max() >= 20:
        is_outlier |= sizes[clusters] <= 2
    if not is_outlier.any():
        return False
    dropped_count = sum(sheet.filter_rows(~np.isin(sheet.times, times[is_outlier])) for sheet in sheets)
    example = to_datetime(times[is_outlier][-1], None)
    report_dropped(
        notes, dropped_count, "reading", f"dated in the future or over a year from any other, such as {example}"
    )
    sheets[:] = [sheet for sheet in sheets if len(sheet.times)]
    return True
