"""Detection of the date and time columns, and parsing of each row's timestamp."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.time import DAY
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import EncodedColumn, Sheet, dictionary_encode
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.inference.keywords import has_keyword, has_only_keywords
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import DateOrder, ReadOptions
from carpool_core.timeseries.importers.parsers.dates import DATE_ORDERS, find_dates, parse_time_of_day, split_timestamp
from carpool_core.timeseries.importers.parsers.times_of_day import parse_times_of_day
from carpool_core.timeseries.importers.parsers.timestamps import TimestampColumn, parse_timestamps
from carpool_core.timeseries.importers.questions import ReadQuestionError

_TIME_KEYWORDS = keywords.TIME | {"start", "end", "ending"}


@dataclass(frozen=True)
class TimeColumns:
    """Indices of the columns that make up a row's timestamp."""

    # One column, or year, month and day. Empty if the date is in a title or the file name.
    date: list[int]
    # Empty, one column, or hour and minute.
    time_of_day: list[int]

    @property
    def indices(self) -> list[int]:
        """The date columns followed by the time-of-day columns."""
        return self.date + self.time_of_day


def has_timestamps(sheet: Sheet) -> bool:
    """Return whether `sheet` has dates or times of day, in a column or in the header."""
    if any(parse_time_of_day(split_timestamp(title)[1]) for title in sheet.header):
        return True
    return bool(_find_date_candidates(sheet) or _find_date_parts(sheet) or sheet.find_columns_of_type("clock"))


def find_time_columns(sheet: Sheet, options: ReadOptions) -> TimeColumns:
    """Return the columns named by `options.time`, or infer them. Raise CarpoolError if ambiguous."""
    if options.time:
        columns = sheet.resolve_columns(options.time, "--time")
        if len(columns) > 1:
            split_index = 3 if sheet.has_keyword(columns[0], keywords.YEAR) else 1
            return TimeColumns(columns[:split_index], columns[split_index:])
        if sheet.column_types[columns[0]] == "clock":
            return TimeColumns(_find_date_parts(sheet) or _select_column(sheet, _find_date_candidates(sheet)), columns)
    else:
        columns = _select_column(sheet, _find_date_candidates(sheet)) or _find_date_parts(sheet)
    return TimeColumns(columns, [] if has_time_of_day(sheet, columns) else _find_time_of_day(sheet, columns))


def read_timestamps(sheet: Sheet, columns: TimeColumns, options: ReadOptions, file_name: str) -> TimestampColumn:
    """Parse each row's timestamp. With no date column, use a date in the header, a title or `file_name`."""
    dates = _join_columns(sheet, columns.date, "-") if columns.date else _infer_file_date(sheet, file_name)
    timestamps = parse_timestamps(sheet.name, dates, options.date_order, sheet.notes)
    if columns.time_of_day:
        timestamps += parse_times_of_day(sheet.name, _join_columns(sheet, columns.time_of_day, ":"))
    if any(sheet.has_keyword(column, keywords.UTC) for column in columns.indices):
        # A title such as "UTC+1" denotes local time.
        timestamps.is_utc |= not any(set(title) & set("123456789") for title in sheet.get_titles(columns.indices))
    return timestamps


def has_end_times(sheet: Sheet, columns: TimeColumns, timestamps: TimestampColumn, options: ReadOptions) -> bool:
    """Return whether `timestamps` mark the ends of their intervals: by `options`, their title, or a run to 24:00."""
    if options.timestamps:
        return options.timestamps == "end"
    title = " ".join(sheet.get_titles(columns.indices))
    if has_keyword(title, keywords.START):
        return False
    # A bare end date names the day itself.
    is_named = has_keyword(title, keywords.END) and bool(columns.time_of_day or has_time_of_day(sheet, columns.date))
    if is_named or timestamps.ends_at_24:
        reason = f"its title is {quote_text(title)}" if is_named else "the times run to 24:00"
        sheet.notes.append(f"{sheet.name}: each time is read as the end of its interval, since {reason} (--timestamps)")
    return is_named or timestamps.ends_at_24


def _join_columns(sheet: Sheet, columns: list[int], separator: str) -> EncodedColumn:
    """Join the zero-padded integers in `columns` with `separator`; return a single column unchanged."""
    if len(columns) == 1:
        return sheet.encode_column(columns[0])
    parts = []
    for codes, texts in map(sheet.encode_column, columns):
        integers = pc.replace_substring_regex(texts, r"\.0$", "")
        parts.append(pc.replace_substring_regex(integers, r"^(\d)$", r"0\1").take(codes))
    return dictionary_encode(pa.chunked_array([pc.binary_join_element_wise(*parts, separator)]))


def _find_date_candidates(sheet: Sheet) -> list[int]:
    if columns := sheet.find_columns_of_type("stamp") or sheet.find_columns_of_type("date"):
        return [column for column in columns if sheet.has_keyword(column, keywords.TIME | keywords.START)] or columns
    # Epoch seconds, 20240131 or a serial date. Only the first column qualifies without a time keyword.
    columns = sheet.find_columns_of_type("number")
    named = [c for c in columns if sheet.has_keyword(c, _TIME_KEYWORDS) and _is_numeric_timestamp(sheet, c)]
    return named or ([0] if 0 in columns and _is_numeric_timestamp(sheet, 0, strict=True) else [])


def _is_numeric_timestamp(sheet: Sheet, column: int, *, strict: bool = False) -> bool:
    sample = dictionary_encode(pa.chunked_array([sheet.samples[column]], pa.string()))
    if strict and (sheet.has_keyword(column, keywords.SENSOR | keywords.ID) or len(sample.texts) < 2):
        return False
    return bool(parse_timestamps(sheet.name, sample, "year-first", []).valid.mean() > 0.8)


def _find_date_parts(sheet: Sheet) -> list[int]:
    """Return the year, month and day columns, or none unless all three exist."""
    parts = [_find_by_keywords(sheet, words) for words in (keywords.YEAR, keywords.MONTH, keywords.DAY)]
    return [matches[0] for matches in parts] if all(parts) else []


def _find_by_keywords(sheet: Sheet, words: frozenset[str]) -> list[int]:
    allowed = words | keywords.TIME_QUALIFIER | (keywords.DAY if words >= keywords.HOUR else set())
    columns = sheet.find_columns_of_type("number", "text")
    return [c for c in columns if sheet.has_keyword(c, words) and has_only_keywords(sheet.header[c], allowed)]


def has_time_of_day(sheet: Sheet, date_columns: list[int]) -> bool:
    """Return whether `date_columns` is one column whose time of day varies, unlike dates padded with midnight."""

    def has_varying_time(texts: pa.StringArray, order: DateOrder) -> bool:
        timestamps = parse_timestamps(sheet.name, EncodedColumn(np.arange(len(texts)), texts), order, [])
        return len(np.unique(timestamps.seconds[timestamps.valid] % DAY)) > 1

    if len(date_columns) != 1:
        return False
    texts = sheet.encode_column(date_columns[0]).texts
    return any(has_varying_time(sample, order) for sample in (texts[:200], texts) for order in DATE_ORDERS)


def _find_time_of_day(sheet: Sheet, date_columns: list[int]) -> list[int]:
    if columns := [column for column in sheet.find_columns_of_type("clock") if column not in date_columns]:
        return _select_column(sheet, columns)
    columns = [column for column in _find_by_keywords(sheet, keywords.TIME_OF_DAY) if column not in date_columns]
    columns = [column for column in columns if not sheet.has_keyword(column, keywords.END)] or columns
    if len(columns) > 1:
        raise _build_ambiguous_time_error(sheet, columns)
    if columns:
        return columns + _find_by_keywords(sheet, keywords.MINUTE)[:1]
    # An "interval" with few values is a length, and a sheet with a column per hour needs no time of day.
    allowed = keywords.TIME_OFFSET | keywords.TIME | keywords.TIME_QUALIFIER
    columns = [c for c in sheet.find_columns_of_type("number") if sheet.has_keyword(c, keywords.TIME_OFFSET)]
    columns = [c for c in columns if has_only_keywords(sheet.header[c], allowed) and c not in date_columns]
    return [column for column in columns if sheet.width < 24 <= len(sheet.encode_column(column).texts)][:1]


def _select_column(sheet: Sheet, candidates: list[int]) -> list[int]:
    """Select one column, excluding near-constant ones such as an export date, and preferring start to end."""
    if len(candidates) > 1:
        unique_counts = {column: len(sheet.encode_column(column).texts) for column in candidates}
        candidates = [column for column in candidates if 2 * unique_counts[column] > max(unique_counts.values())]
    candidates = [c for c in candidates if not sheet.has_keyword(c, keywords.SECONDARY_TIME)] or candidates
    if any(not sheet.get_text_column(column).equals(sheet.get_text_column(candidates[0])) for column in candidates[1:]):
        raise _build_ambiguous_time_error(sheet, candidates)
    return candidates[:1]


def _build_ambiguous_time_error(sheet: Sheet, columns: list[int]) -> CarpoolError:
    return ReadQuestionError(
        f"{sheet.name} has several columns of times: {format_quoted_list(sheet.get_titles(columns))}",
        "Name the one to use with --time, or two with --time DATE+TIME",
        time=sheet.get_titles(columns),
    )


def _infer_file_date(sheet: Sheet, file_name: str) -> EncodedColumn:
    titles = [line for line in map(" ".join, sheet.preamble) if not has_keyword(line, keywords.SECONDARY_TIME)]
    for source, texts in (("header", sheet.header), ("title", titles), ("name", [file_name])):
        if len(dates := {date for text in texts for date in find_dates(text)}) == 1:
            sheet.notes.append(f"{sheet.name}: took the date {quote_text(min(dates))} from its {source}")
            return EncodedColumn(np.zeros(sheet.height, np.int32), pa.array(list(dates)))
    raise build_missing_time_error(sheet)


def build_missing_time_error(sheet: Sheet) -> CarpoolError:
    """Return the error for a sheet with no date column."""
    return CarpoolError(
        f"{sheet.name} has no time column: there is no column of dates among {sheet.format_header()}",
        "Add a column with each row's timestamp, like 2024-01-31 08:15; if one holds them already, name it with --time",
    )
