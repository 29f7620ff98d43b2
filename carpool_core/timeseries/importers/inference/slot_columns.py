"""Detection of the daily layout's columns, one per time of day (a slot)."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from carpool_core.common.time import DAY
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import EncodedColumn, Sheet, dictionary_encode
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.inference.cell_types import classify_cell
from carpool_core.timeseries.importers.inference.time_columns import TimeColumns, has_time_of_day
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers.dates import parse_time_range
from carpool_core.timeseries.importers.parsers.times_of_day import SLOT_COUNTS, parse_times_of_day
from carpool_core.timeseries.importers.parsers.timestamps import TimestampColumn, parse_timestamps
from carpool_core.timeseries.importers.questions import ReadQuestionError

_HALF_DAY = DAY // 2
_RENAME_REMEDY = "name each column by its start on the 24-hour clock, like 00:00, 01:00 and so on"


@dataclass(frozen=True)
class SlotColumns:
    """The value columns of a daily layout and the time of each."""

    # Trailing unnamed columns hold the extra hour of a 25-hour day.
    columns: list[int]
    times: TimestampColumn
    # Whether the header has full timestamps rather than times of day.
    has_dates: bool = False
    # Whether `times` are known to be starts, as those of ranges and of numbered slots are.
    has_start_times: bool = False

    def build_zero_timestamps(self, sheet: Sheet) -> TimestampColumn:
        """Return 0 seconds per row, for `has_dates`; a row is valid unless its first 3 cells are empty."""
        valid = np.logical_or.reduce([sheet.get_filled_mask(column) for column in range(min(sheet.width, 3))])
        return TimestampColumn(np.zeros(len(valid), np.int64), valid, np.zeros_like(valid), self.times.date_order)


def find_slot_columns(sheet: Sheet, time_columns: TimeColumns, options: ReadOptions) -> SlotColumns | None:
    """Return the time-of-day columns, or None for another layout.

    Raise CarpoolError if they cover half a day, or contradict `options.layout`.
    """
    slots = _find_by_range(sheet, time_columns) or _find_by_label(sheet, time_columns, options)
    if options.layout in ("long", "wide"):
        if slots and not slots.has_dates and not has_time_of_day(sheet, time_columns.date):
            title = quote_text(sheet.header[slots.columns[0]])
            raise CarpoolError(f"In {sheet.name}, columns such as {title} are times of day", "Leave out --layout")
        slots = None
    if not (slots := slots or _find_by_number(sheet, time_columns, options)):
        if options.layout == "daily":
            raise CarpoolError(f"{sheet.name} has no columns for the times of day", _RENAME_REMEDY.capitalize())
        return None
    seconds = slots.times.seconds
    step = int(seconds[1] - seconds[0])
    if not slots.has_dates and not options.layout and seconds[0] <= step and len(seconds) * step == _HALF_DAY:
        raise _build_partial_day_error(sheet, slots.columns)
    if slots.times.ends_at_24 and options.timestamps != "start" and (np.diff(seconds) == seconds[0]).all():
        sheet.notes.append(f"{sheet.name}: the times of day run to 24:00, so each is read as the end of its interval")
        slots = _build_slots(slots.columns, seconds - step)
    # One hour of unnamed columns may follow the last named one.
    end = slots.columns[-1] + 1
    unnamed = [] if slots.has_dates or any(sheet.header[end:]) else list(range(end, len(sheet.columns)))
    unnamed = unnamed[: len(slots.columns) // 24]
    sheet.reject_extra_cells(max(sheet.width, end + len(unnamed)))
    is_used = any(sheet.get_filled_mask(column).any() for column in unnamed)
    return replace(slots, columns=slots.columns + unnamed) if is_used else slots


def _build_slots(columns: list[int], starts: np.ndarray) -> SlotColumns:
    order = np.argsort(starts, kind="stable")
    times = TimestampColumn(starts[order].astype(np.int64), np.ones(len(order), bool), np.zeros(len(order), bool))
    return SlotColumns([columns[index] for index in order], times, has_start_times=True)


def _encode_labels(row: list[str], columns: list[int]) -> EncodedColumn:
    return dictionary_encode(pa.chunked_array([[row[column] for column in columns]]))


def _find_by_range(sheet: Sheet, time_columns: TimeColumns) -> SlotColumns | None:
    """Find columns labeled with consecutive ranges, such as "1:00-2:00AM" or "07-08"."""
    ranges = {
        c: span for c in sheet.find_columns_of_type("number", "empty") if (span := parse_time_range(sheet.header[c]))
    }
    if len(ranges) < 6 or time_columns.time_of_day or has_time_of_day(sheet, time_columns.date):
        return None
    starts, lengths = np.array(list(ranges.values())).T
    by_position = np.arange(len(starts)) * (DAY // len(starts))
    if len(starts) in SLOT_COUNTS and starts[0] % _HALF_DAY == 0 and not ((starts - by_position) % _HALF_DAY).any():
        # Publishers disagree on whether "11:00-12:00 AM" ends at noon, so a whole day is read by position.
        is_from_noon = starts[0] and len(set(starts)) == len(starts) and starts[1] > _HALF_DAY
        return _build_slots(list(ranges), (by_position + _HALF_DAY * bool(is_from_noon)) % DAY)
    # A range such as "0:00-24:00" or "7-19" is a total.
    is_slot = lengths <= 1.1 * np.median(lengths)
    columns, starts = [column for column, flag in zip(ranges, is_slot, strict=True) if flag], starts[is_slot]
    is_consecutive = np.median(np.diff(np.sort(starts))) - np.median(lengths) in (0, 60)
    return _build_slots(columns, starts) if is_consecutive and len(set(starts)) == len(starts) else None


def _find_by_label(sheet: Sheet, time_columns: TimeColumns, options: ReadOptions) -> SlotColumns | None:
    """Find columns labeled with timestamps or times of day, in the header or the two rows above it."""
    numeric_columns = sheet.find_columns_of_type("number", "empty")
    dated = [column for column in numeric_columns if classify_cell(sheet.header[column]) in ("stamp", "date")]
    if len(dated) > 2:
        if options.layout in ("long", "wide"):
            return None
        times = parse_timestamps(sheet.name, _encode_labels(sheet.header, dated), options.date_order, sheet.notes)
        return SlotColumns(dated, replace(times, ends_at_24=False), has_dates=True) if times.valid.all() else None
    for row in [sheet.header, *reversed(sheet.preamble[-2:])]:
        # 2:00A and 2:00B label the repeated hour.
        labels = [re.sub(r"^\D{1,12}(?=\d{1,2}(:\d\d|\s?[aApP][mM]$))|(?<=:\d\d) ?[AB]$", "", label) for label in row]
        columns = [column for column in numeric_columns if classify_cell(labels[column]) == "clock"]
        if len(columns) > (1 if row is sheet.header else 5) and not time_columns.time_of_day:
            times = parse_times_of_day(sheet.name, _encode_labels(labels, columns))
            order = np.argsort(times.seconds, kind="stable")
            if times.valid.all() and times.seconds[-1] == 0 and times.seconds[0] < times.seconds[1]:
                # In 01:00, ..., 23:00, 00:00 the last label is the next midnight.
                times.seconds[-1], times.ends_at_24, order = DAY, True, np.arange(len(columns))
            ordered = SlotColumns([columns[index] for index in order], times.take_rows(order))
            return ordered if times.valid.all() else None
    return None


def _find_by_number(sheet: Sheet, time_columns: TimeColumns, options: ReadOptions) -> SlotColumns | None:
    """Find numbered columns, such as V00 to V95 or hours 1 to 24, if the dates have no time of day."""
    if time_columns.time_of_day or has_time_of_day(sheet, time_columns.date):
        return None
    columns_by_label: dict[str, dict[int, int]] = {}
    for column in sheet.find_columns_of_type("number", "empty"):
        if match := re.fullmatch(r"(\D*)(\d{1,4})(\D*)", sheet.header[column]):
            columns_by_label.setdefault(f"{match[1]} {match[3]}", {})[int(match[2])] = column
    value_columns = sheet.resolve_columns(options.value, "--value") if options.value else []
    groups = [(label, group) for label, group in columns_by_label.items() if len(group) >= 12]
    groups = [(label, group) for label, group in groups if set(value_columns) <= set(group.values())]
    for label, column_by_number in groups:
        numbers = sorted(column_by_number)
        columns, slot_count = [column_by_number[number] for number in numbers], len(numbers)
        is_hour_label = keywords.has_keyword(label, keywords.TIME_OF_DAY | {"h"})
        is_time_label = is_hour_label or keywords.has_only_keywords(label, keywords.TIME_SLOT)
        if not is_hour_label and (
            options.layout in ("long", "wide") or (options.value and slot_count not in SLOT_COUNTS)
        ):
            continue
        seconds = np.arange(slot_count + 1, dtype=np.int64) * (DAY // slot_count)
        hhmm = (seconds // 3600 * 100 + seconds % 3600 // 60).tolist()
        if slot_count not in SLOT_COUNTS or numbers not in (
            list(range(slot_count)),
            list(range(1, slot_count + 1)),
            hhmm[:-1],
            hhmm[1:],
        ):
            if is_hour_label or (is_time_label and slot_count * 2 in SLOT_COUNTS):
                raise _build_partial_day_error(sheet, columns)
            continue
        has_other_columns = len(sheet.find_columns_of_type("number", "text")) > slot_count
        if not (options.layout or options.sensor or is_time_label or has_other_columns):
            raise ReadQuestionError(
                f"In {sheet.name}, the {slot_count} numbered columns may be times of day or sensors",
                "Pass --layout daily for the first, or --layout wide",
                layout=["daily", "wide"],
            )
        if not options.value and len(others := [g for _, g in groups if len(g) == slot_count]) > 1:
            titles = sheet.get_titles(group[min(group)] for group in others)
            raise ReadQuestionError(
                f"{sheet.name} has {len(others)} sets of {slot_count} numbered columns",
                f"Give --value the first column of the set that holds the readings: {format_quoted_list(titles)}",
                value=titles,
            )
        return _build_slots(columns, seconds[:-1])
    return None


def _build_partial_day_error(sheet: Sheet, columns: list[int]) -> CarpoolError:
    first, last = map(quote_text, sheet.get_titles([columns[0], columns[-1]]))
    return CarpoolError(
        f"In {sheet.name}, the {len(columns)} columns {first} to {last} do not span one day, "
        "so a row may hold half a day or another part of a day",
        f"Put each day of a sensor in one row, and {_RENAME_REMEDY}",
    )


def reject_unknown_slots(sheet: Sheet, time_columns: TimeColumns, columns: list[int], *, has_id_column: bool) -> None:
    """Raise CarpoolError if rows have only a date and many of `columns` look like unrecognized times of day.

    With no id column they may equally be sensors, and only the number of intervals in a day is suspicious.
    """
    numbered = [c for c in columns if sheet.can_be_numeric(c) and re.search(r"\d", sheet.header[c])]
    if len(numbered) < 12 or not (has_id_column or len(numbered) in SLOT_COUNTS):
        return
    if time_columns.time_of_day or has_time_of_day(sheet, time_columns.date):
        return
    first, last = map(quote_text, sheet.get_titles([numbered[0], numbered[-1]]))
    cause = (
        f"In {sheet.name}, a row has a date and {len(numbered)} columns, {first} to {last}, "
        "which may cover a day or part of a day but name no time that carpool knows"
    )
    remedy = f"If they are times of day, {_RENAME_REMEDY}"
    if has_id_column:
        raise CarpoolError(cause, f"{remedy}; otherwise keep only the column of daily readings")
    raise ReadQuestionError(
        cause, f"{remedy}; if each is a sensor's daily reading, pass --layout wide", layout=["wide"]
    )
