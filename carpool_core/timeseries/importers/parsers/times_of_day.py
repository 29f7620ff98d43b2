"""Parsing of a column of times of day, as text or as numbers."""

import numpy as np

from carpool_core.common.arrays import DoubleArray
from carpool_core.common.time import DAY
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import EncodedColumn
from carpool_core.timeseries.importers.parsers.timestamps import TimestampColumn, build_timestamps, parse_time_texts

# The usual numbers of intervals in a day.
SLOT_COUNTS = (24, 48, 96, 144, 288, 1440)


def parse_times_of_day(name: str, column: EncodedColumn) -> TimestampColumn:
    """Parse text, hours, HHMM, HHMMSS, fractions of a day, interval numbers, or minutes or seconds since midnight.

    Raise CarpoolError if the numbers fit both HHMMSS and seconds.
    """
    texts: list[str] = column.texts.to_pylist()
    digit_texts = [text.replace(",", ".") for text in texts if any(map(str.isdecimal, text))]
    values = np.array([_parse_float(text.replace(",", ".")) for text in texts])
    values[~(np.abs(values) < 1e6)] = np.nan
    if 2 * np.count_nonzero(~np.isnan(values)) <= len(digit_texts) or _is_dotted_time(digit_texts):
        return parse_time_texts([_strip_placeholder_date(text) for text in texts]).take_rows(column.codes)
    seconds = _convert_to_seconds(name, values, digit_texts)
    times = build_timestamps(seconds, (seconds >= 0) & (seconds <= DAY))
    times.ends_at_24 = DAY in times.seconds[times.valid] and 0 not in times.seconds[times.valid]
    return times.take_rows(column.codes)


def _convert_to_seconds(name: str, values: DoubleArray, texts: list[str]) -> DoubleArray:
    numbers = np.unique(values[~np.isnan(values)])
    highest = numbers[-1]
    if (numbers % 1).any():
        return values * (DAY if highest <= 1 else 3600 if highest <= 25 else 1)
    if highest <= 24 and not any(len(text) == 4 and text.isdecimal() for text in texts):
        return values * 3600
    if len(numbers) in SLOT_COUNTS and numbers[0] in (0, 1) and highest - numbers[0] == len(numbers) - 1:
        return values * (DAY // len(numbers))
    if highest <= 2400:
        is_minutes = highest <= 1440 and (numbers % 100 >= 60).mean() > 0.1 and not (numbers % 5).any()
        return values * 60 if is_minutes else _convert_hhmmss(values * 100)
    is_padded = any(len(text) > 1 and text.startswith("0") for text in texts) and set(map(len, texts)) == {6}
    clock_seconds = _convert_hhmmss(numbers)
    if (numbers > DAY).mean() > 0.1 or (is_padded and not np.isnan(clock_seconds).any()):
        return _convert_hhmmss(values)
    if np.isnan(clock_seconds).mean() > 0.1:
        return values
    # As seconds, the step from 005500 to 010000 is uneven.
    if len(np.unique(np.diff(clock_seconds))) < len(np.unique(np.diff(numbers))) or highest > DAY:
        return _convert_hhmmss(values)
    raise CarpoolError(
        f"In {name}, a time of day such as {highest:.0f} may be HHMMSS or seconds since midnight",
        "Write the times like 08:15:00",
    )


def _convert_hhmmss(values: DoubleArray) -> DoubleArray:
    hours, minutes, seconds = values // 10_000, values // 100 % 100, values % 100
    return np.where((minutes < 60) & (seconds < 60), hours * 3600 + minutes * 60 + seconds, np.nan)


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _is_dotted_time(texts: list[str]) -> bool:
    return all(len(minutes := text.partition(".")[2]) == 2 and minutes < "60" for text in texts)


def _strip_placeholder_date(text: str) -> str:
    """Remove a date such as 1899-12-30, which spreadsheets and databases prepend to a bare time."""
    return text[11:] if text[4:5] == "-" and text[10:11] in (" ", "T") else text
