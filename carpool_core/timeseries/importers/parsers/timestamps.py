"""Parsing of a column of timestamps to seconds. Ambiguous cells are resolved from the whole column."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.arrays import BoolArray, DoubleArray, IntArray
from carpool_core.common.parallel import map_chunks
from carpool_core.common.time import DAY
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import EncodedColumn, dictionary_encode
from carpool_core.timeseries.importers.notes import quote_text
from carpool_core.timeseries.importers.options import DateOrder
from carpool_core.timeseries.importers.parsers.dates import DATE_ORDERS, parse_date, parse_time_of_day, split_timestamps
from carpool_core.timeseries.importers.questions import ReadQuestionError

# Days from day 0 of spreadsheet serial dates to 1970-01-01.
EXCEL_EPOCH_OFFSET_DAYS = 25_569


class AmbiguousDateOrderError(ReadQuestionError):
    """The date order cannot be inferred from this file; another in the same import may determine it."""


@dataclass
class TimestampColumn:
    """Per-row timestamps. `dates + times_of_day` combines two columns."""

    # Since 1970: UTC where `is_utc`, otherwise naive local time. Undefined unless `valid`.
    seconds: IntArray
    valid: BoolArray
    is_utc: BoolArray
    # The order inferred from the dates, if they determine one.
    date_order: DateOrder | None = None
    # Whether the times of day include 24:00 and not 00:00, as the ends of intervals do.
    ends_at_24: bool = False

    def take_rows(self, rows: np.ndarray) -> TimestampColumn:
        """Return the rows selected by an index array or a boolean mask."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        seconds = np.empty(len(rows), self.seconds.dtype)
        map_chunks(lambda chunk: np.copyto(seconds[chunk], self.seconds[rows[chunk]]), len(rows))
        valid, is_utc = (
            flags[rows] if flags.any() and not flags.all() else np.full(len(seconds), flags.any())
            for flags in (self.valid, self.is_utc)
        )
        return TimestampColumn(seconds, valid, is_utc, self.date_order, self.ends_at_24)

    def __add__(self, other: TimestampColumn) -> TimestampColumn:
        return replace(
            other, seconds=self.seconds + other.seconds, valid=self.valid & other.valid, date_order=self.date_order
        )


def parse_timestamps(name: str, column: EncodedColumn, order: DateOrder | None, notes: list[str]) -> TimestampColumn:
    """Parse dates with an optional time, or numeric timestamps; mark unparsable cells invalid.

    Raise AmbiguousDateOrderError if `order` is None and cannot be inferred, and CarpoolError for mixed
    orders.
    """
    texts = column.texts
    timestamps = _parse_iso(texts)
    if timestamps is None:
        numeric_mask = pc.match_substring_regex(texts, r"^\d{1,19}([.,]\d+)?([eE]\+?\d\d?)?$")
        is_numeric = 2 * numeric_mask.true_count > pc.match_substring_regex(texts, r"\d").true_count
        timestamps = _parse_numeric_timestamps(pc.if_else(numeric_mask, texts, None)) if is_numeric else None
    if timestamps is None:
        dates, times = (dictionary_encode(pa.chunked_array([part])) for part in split_timestamps(texts))
        days = _parse_date_texts(name, dates.texts.to_pylist(), order, notes).take_rows(dates.codes)
        timestamps = days + parse_time_texts(times.texts.to_pylist()).take_rows(times.codes)
    return timestamps.take_rows(column.codes)


def build_timestamps(seconds: DoubleArray, valid: BoolArray, *, is_utc: bool = False) -> TimestampColumn:
    """Return `seconds` rounded to integers, and 0 where not `valid`."""
    return TimestampColumn(np.rint(np.where(valid, seconds, 0)).astype(np.int64), valid, np.full(len(valid), is_utc))


def _parse_iso(texts: pa.StringArray) -> TimestampColumn | None:
    """Fast path: return None unless every cell is ISO 8601 with no offset."""
    try:
        seconds = texts.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy() / 1e6
    except pa.ArrowInvalid:
        return None
    return build_timestamps(seconds, (seconds >= 0) & (seconds < 7.25e9))


def _parse_numeric_timestamps(texts: pa.StringArray) -> TimestampColumn | None:
    """Parse YYYYMMDDHH[MM[SS]], serial days or epoch time. Only one gives a plausible median date."""
    numbers = pc.replace_substring(texts, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)
    median = float(np.nanmedian(numbers))
    for digit_count, pattern in ((14, "%Y%m%d%H%M%S"), (12, "%Y%m%d%H%M"), (10, "%Y%m%d%H")):
        if 1990 <= median / 10 ** (digit_count - 4) < 2100:
            parsed = pc.strptime(texts, pattern, "s", error_is_null=True)
            # strptime rolls 30 February over into March.
            valid = pc.equal(pc.strftime(parsed, pattern), texts).fill_null(False).to_numpy(zero_copy_only=False)
            if 2 * valid.sum() > len(valid):
                return build_timestamps(parsed.cast(pa.int64()).fill_null(0).to_numpy(), valid)
    if 30_000 < median < 80_000:
        return build_timestamps((numbers - EXCEL_EPOCH_OFFSET_DAYS) * DAY, (numbers > 30_000) & (numbers < 80_000))
    for ticks_per_second in (1, 1e3, 1e6, 1e9):
        if 5e8 < median / ticks_per_second < 5e9:
            seconds = numbers / ticks_per_second
            return build_timestamps(seconds, (seconds > 5e8) & (seconds < 5e9), is_utc=True)
    return None


def parse_time_texts(texts: list[str]) -> TimestampColumn:
    """Parse textual times of day, with any UTC offset applied."""
    times = [parse_time_of_day(text) for text in texts]
    valid = np.array([time is not None for time in times], dtype=bool)
    seconds = np.array([time.seconds if time else 0 for time in times], dtype=np.int64)
    offsets = np.array([time.utc_offset if time else None for time in times], dtype=np.float64)
    is_utc = ~np.isnan(offsets)
    # In "08:00-08:15" the suffix is a range end: unlike a UTC offset, it varies with the time.
    range_lengths = np.unique((-offsets - seconds)[is_utc] % DAY)
    if len(np.unique(offsets[is_utc])) > 1 and 0 < range_lengths.min() <= range_lengths.max() <= 3600:
        is_utc[:] = False
    valid &= ~is_utc | (np.abs(offsets) <= 14 * 3600)
    ends_at_24 = DAY in seconds[valid] and 0 not in seconds[valid]
    return TimestampColumn(seconds - np.where(is_utc, offsets, 0).astype(np.int64), valid, is_utc, None, ends_at_24)


def _parse_date_texts(name: str, texts: list[str], order: DateOrder | None, notes: list[str]) -> TimestampColumn:
    candidates = {text: parse_date(text) for text in texts}
    ambiguous = {text: days for text, days in candidates.items() if 0 < len(days) < 3 or len(set(days.values())) > 1}
    inferred_order = _infer_date_order(name, ambiguous, notes) if order is None and ambiguous else None
    days = np.array([candidates[text].get(order or inferred_order or "day-first", np.nan) for text in texts], float)
    return replace(build_timestamps(days * DAY, ~np.isnan(days)), date_order=inferred_order)


def _infer_date_order(name: str, dates: dict[str, dict[DateOrder, int]], notes: list[str]) -> DateOrder | None:
    def get_days(order: DateOrder) -> list[int] | None:
        is_valid = all(order in day_by_order for day_by_order in dates.values())
        return [day_by_order[order] for day_by_order in dates.values()] if is_valid else None

    day_first, month_first, year_first = map(get_days, DATE_ORDERS)
    example = quote_text(next((text for text, days in dates.items() if len(set(days.values())) > 1), ""))
    if not (day_first or month_first):
        if year_first:
            return "year-first"
        first = next(text for text, days in dates.items() if "month-first" not in days)
        second = next(text for text, days in dates.items() if "day-first" not in days)
        raise CarpoolError(
            f"{name} has dates in different orders, such as {quote_text(first)} and {quote_text(second)}",
            "Write them one way, such as 2024-01-31",
        )
    # 24/01/01 to 24/01/31 more likely spans one month than 31 years.
    if year_first and np.ptp(year_first) < min(np.ptp(days) for days in (day_first, month_first) if days):
        raise AmbiguousDateOrderError(
            f"In {name}, a date such as {example} may start with the year, the day or the month",
            "Pass --date-order year-first, day-first or month-first",
            date_order=list(DATE_ORDERS),
        )
    if not (day_first and month_first):
        return "day-first" if day_first else "month-first"
    if day_first == month_first:
        return None
    if all(text.count(".") >= 2 for text in dates):
        notes.append(f"{name}: dates with dots, such as {example}, are read day first (--date-order)")
        return None
    raise AmbiguousDateOrderError(
        f"In {name}, a date such as {example} may have the day or the month first, and no date shows which",
        "Pass --date-order day-first or --date-order month-first",
        date_order=["day-first", "month-first"],
    )
