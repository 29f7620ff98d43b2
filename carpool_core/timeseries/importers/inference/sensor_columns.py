"""Detection of the columns that identify each row's sensor."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.arrays import BoolArray
from carpool_core.common.time import DAY
from carpool_core.timeseries.importers.formats.sheet import Codes, EncodedColumn, Sheet, dictionary_encode
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.inference.keywords import has_keyword, has_only_keywords
from carpool_core.timeseries.importers.inference.parsed_sheet import InferredSchema
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers.times_of_day import SLOT_COUNTS
from carpool_core.timeseries.importers.parsers.timestamps import TimestampColumn
from carpool_core.timeseries.importers.questions import ReadQuestionError

# The --sensor value that takes each file's name as its sensor id.
SENSOR_FROM_FILENAME = "filename"

_ID_KEYWORDS = keywords.SENSOR | keywords.ID | keywords.NAME


def find_id_columns(sheet: Sheet, columns: list[int], timestamps: TimestampColumn, options: ReadOptions) -> list[int]:
    """Return those of `columns` that identify each row's sensor; empty for a single-sensor or wide file.

    Raise CarpoolError if the choice is ambiguous.
    """
    if options.sensor and (options.sensor != SENSOR_FROM_FILENAME or SENSOR_FROM_FILENAME in sheet.header):
        return sheet.resolve_columns(options.sensor, "--sensor")
    if options.sensor or options.layout == "wide":
        return []
    types, seconds, valid = sheet.column_types, timestamps.seconds, timestamps.valid
    unassigned = [column for column in columns if types[column] in ("text", "number", "date", "position")]
    candidates = [column for column in unassigned if is_id_title(sheet.header[column])]
    is_single_text = len(candidates) == 1 and types[candidates[0]] == "text"
    if is_single_text and 20 * len(sheet.encode_column(candidates[0]).texts) <= sheet.height:
        return candidates
    # Rounded to the minute, because sensor clocks differ by seconds.
    time_codes = pd.factorize(((seconds if valid.all() else seconds[valid]) + 30) // 60, size_hint=1024)[0]
    time_count = int(time_codes.max()) + 1
    times_repeat = len(time_codes) >= 1.5 * time_count
    has_quantity = options.value or any(has_keyword(title, keywords.QUANTITY) for title in sheet.header)

    def can_identify_sensors(column: int) -> bool:
        is_row_counter = _is_record_number(_get_codes(sheet, column, valid), time_codes, time_count)
        return not is_row_counter and bool(times_repeat or has_quantity or types[column] != "number")

    candidates = [column for column in candidates if can_identify_sensors(column)]
    if not candidates and times_repeat:
        candidates = _infer_id_columns(sheet, unassigned, time_codes, timestamps)
        is_number = candidates and types[candidates[0]] == "number"
        if is_number and not sheet.has_keyword(candidates[0], _ID_KEYWORDS):
            _reject_time_of_day(sheet, candidates[0], timestamps)
        if is_number and not has_quantity and not has_keyword(title := sheet.header[candidates[0]], _ID_KEYWORDS):
            raise ReadQuestionError(
                f"In {sheet.name}, times repeat, and {quote_text(title)} may name sensors or hold readings",
                "Pass --sensor COLUMN for the first, or --layout wide if each column is a sensor",
                sensor=[title],
                layout=["wide"],
            )
    elif not candidates:
        candidates = [c for c in unassigned if types[c] == "text" and sheet.has_keyword(c, keywords.SENSOR)]
        candidates = [column for column in candidates if not sheet.has_keyword(column, keywords.METADATA)]
    return candidates if len(candidates) < 2 else [_select_key_column(sheet, candidates, valid)]


def is_id_title(title: str) -> bool:
    """Return whether `title` only says that its column identifies or names something, as "Station ID" does."""
    is_sensor_id = has_keyword(title, keywords.SENSOR) and keywords.split_words(title)[-1:] == ("id",)
    return has_only_keywords(title, _ID_KEYWORDS | {"count"} if is_sensor_id else _ID_KEYWORDS)


def read_row_ids(sheet: Sheet, columns: list[int]) -> EncodedColumn:
    """Return each row's id: the cells of `columns` joined with "/"."""
    if len(columns) == 1:
        return sheet.encode_column(columns[0])
    parts = [(encoded := sheet.encode_column(column)).texts.take(encoded.codes) for column in columns]
    return dictionary_encode(pa.chunked_array([pc.binary_join_element_wise(*parts, "/")]))


def find_separating_column(sheet: Sheet, schema: InferredSchema) -> str | None:
    """Return the title of a column, such as a direction, that tells apart the rows of one sensor and time."""

    def combine_codes(columns: Sequence[int], codes: Codes) -> Codes:
        for column in columns:
            codes = pd.factorize(codes.astype(np.int64) * sheet.height + sheet.encode_column(column).codes)[0]
        return codes

    id_codes = combine_codes(schema.id_columns, np.zeros(sheet.height, np.int64))
    row_codes = combine_codes(schema.time_columns, id_codes)
    max_sensor_count = 2 * _count_unique(id_codes) * int(np.bincount(row_codes).max())
    assigned = {*schema.time_columns, *schema.id_columns, *schema.value_columns}
    for column in [column for column in range(sheet.width) if column not in assigned][:60]:
        title, codes = sheet.header[column], sheet.encode_column(column).codes
        is_reading = sheet.column_types[column] in ("stamp", "date", "clock") or (
            has_keyword(title, keywords.QUANTITY) and sheet.can_be_numeric(column) and not is_id_title(title)
        )
        recurs = (
            title and not is_reading and _count_unique_pairs(id_codes, codes) <= min(max_sensor_count, sheet.height / 2)
        )
        if recurs and _count_unique_pairs(row_codes, codes) >= 0.99 * sheet.height:
            return title
    return None


def _reject_time_of_day(sheet: Sheet, column: int, timestamps: TimestampColumn) -> None:
    """Raise ReadQuestionError if rows have only a date, and `column` has as many values as a day has intervals."""
    unique_count = _count_unique(_get_codes(sheet, column, timestamps.valid))
    if unique_count in SLOT_COUNTS and not (timestamps.seconds[timestamps.valid] % DAY).any():
        raise ReadQuestionError(
            f"In {sheet.name}, {quote_text(sheet.header[column])} may be the time of day or the sensor",
            "Pass --time DATE+TIME for the first, or --sensor COLUMN",
            time=sheet.get_titles([*sheet.find_columns_of_type("date", "stamp"), column]),
            sensor=[sheet.header[column]],
        )


def _is_record_number(codes: Codes, time_codes: Codes, time_count: int) -> bool:
    """Return whether `codes` number the records, which holds even if some or all rows are repeated."""
    unique_count = _count_unique(codes)
    if unique_count == len(codes):
        return unique_count > 2 and time_count > 1
    if unique_count * time_count <= len(codes) or unique_count <= 2 * np.bincount(time_codes).max():
        return False
    # A sensor recurs at other times. A number that restarts, as in joined exports, changes in every row.
    has_one_row_per_time = len(codes) < 1.5 * time_count
    restarts = has_one_row_per_time and unique_count >= 24 and (codes[1:] != codes[:-1]).mean() > 0.9
    return bool(restarts) or _count_unique_pairs(time_codes, codes) < 1.5 * unique_count


def _select_key_column(sheet: Sheet, candidates: list[int], valid: BoolArray) -> int:
    """Return the column that determines the others, such as a name or a location that several sensors share."""
    candidates = sorted(candidates, key=lambda column: _get_sort_key(sheet.header[column]))
    codes = {column: _get_codes(sheet, column, valid) for column in candidates}

    def is_key(column: int) -> bool:
        unique_count = _count_unique(codes[column])
        return all(_count_unique_pairs(codes[column], codes[c]) == unique_count for c in candidates if c != column)

    keys = [column for column in candidates if is_key(column)]
    if len(keys) == len(candidates) or (keys and _get_sort_key(sheet.header[keys[0]])[0] == 0):
        return keys[0]
    raise ReadQuestionError(
        f"In {sheet.name}, any of {format_quoted_list(sheet.get_titles(candidates))} may name the sensor",
        "Pass --sensor COLUMN, or --sensor FIRST+SECOND where it takes two",
        sensor=sheet.get_titles(candidates),
    )


def _get_sort_key(title: str) -> tuple[int, str]:
    """Order ids before names, then alphabetically, so that the result is independent of column order."""
    is_name = has_keyword(title, keywords.NAME | {"location"}) and not has_keyword(title, keywords.ID)
    return (2 if is_name else 0 if has_keyword(title, keywords.SENSOR) else 1), title.casefold()


def _get_codes(sheet: Sheet, column: int, valid: BoolArray) -> Codes:
    codes = sheet.encode_column(column).codes
    return codes if valid.all() else codes[valid]


def _count_unique(codes: Codes) -> int:
    return int(np.count_nonzero(np.bincount(codes)))


def _count_unique_pairs(first: Codes, second: Codes) -> int:
    return len(pd.unique(first.astype(np.int64) * (int(second.max()) + 1) + second))


def _infer_id_columns(sheet: Sheet, unassigned: list[int], time_codes: Codes, timestamps: TimestampColumn) -> list[int]:
    """Find id columns by content: those with few distinct values, which all recur at each timestamp."""
    if len(unassigned) > 60:
        return []
    second_codes = pd.factorize(timestamps.seconds[timestamps.valid])[0]
    max_rows_per_time, time_count = int(np.bincount(time_codes).max()), int(time_codes.max()) + 1
    pair_counts, excluded = {}, keywords.QUANTITY | keywords.COORDINATE
    for column in unassigned:
        if sheet.has_keyword(column, excluded) and not sheet.has_keyword(column, keywords.ID):
            continue
        codes = _get_codes(sheet, column, timestamps.valid)
        pair_count = _count_unique_pairs(time_codes, codes)
        recurs = 1 < _count_unique(codes) <= 2 * max_rows_per_time and pair_count >= 1.5 * time_count
        # Readings seconds apart also share a minute, but their exact timestamps differ.
        if recurs and pair_count >= 0.9 * _count_unique_pairs(second_codes, codes):
            pair_counts[column] = pair_count
    best = [column for column, pair_count in pair_counts.items() if pair_count == max(pair_counts.values())]
    named = [column for column in best if sheet.has_keyword(column, _ID_KEYWORDS)]
    return named or [column for column in best if sheet.column_types[column] != "number"] or best
