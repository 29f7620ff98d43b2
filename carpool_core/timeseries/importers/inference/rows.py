"""Selection of the rows that hold readings."""

from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.arrays import BoolArray
from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Codes, Sheet
from carpool_core.timeseries.importers.inference import keywords, sensor_columns
from carpool_core.timeseries.importers.inference.time_columns import TimeColumns
from carpool_core.timeseries.importers.notes import DropNote, quote_text, report_dropped


def report_invalid_rows(sheet: Sheet, columns: TimeColumns, valid: BoolArray, value_columns: list[int]) -> int:
    """Add a note on rows whose timestamp is not `valid`, and return the number of readings dropped with them.

    Rows of totals or units hold no readings. Raise CarpoolError if no row is valid, or if the corrupt rows
    exceed both 2 and 10% of the valid rows.
    """
    if not len(rows := np.flatnonzero(~valid)):
        return 0
    cells = [sheet.get_cells(rows, column) for column in columns.indices] or [pa.chunked_array([[""] * len(rows)])]
    times = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*cells, " "))
    is_label = pc.match_substring_regex(times, r"^\D+$|^#").to_numpy()
    if header := " ".join(sheet.get_titles(columns.indices)).strip():
        is_label |= pc.equal(times, header).to_numpy()
    for column in sorted({0, *sheet.find_columns_of_type("text")}):
        labels = pc.utf8_lower(sheet.get_cells(rows, column))
        is_label |= pc.is_in(labels, pa.array(keywords.TOTAL)).to_numpy()
    number_counts = sheet.count_numeric_cells(rows, value_columns)
    dropped_counts = np.where(is_label, 0, number_counts)
    corrupt_rows = np.flatnonzero(dropped_counts)
    if not valid.any() or len(corrupt_rows) > max(2, valid.sum() / 10):
        first = corrupt_rows[0] if len(corrupt_rows) else 0
        raise CarpoolError(
            f"{sheet.format_location(rows[first])}: {quote_text(times[first].as_py())} is not a date and time, "
            f"as in {format_count(len(corrupt_rows) or len(rows), 'row')} of {sheet.height:,}",
            "Check --time and --date-order, or write times like 2024-01-31 08:15",
        )
    if len(reported := np.flatnonzero(number_counts)):
        example = f"row {sheet.first_row_number + rows[reported[0]]} ({quote_text(times[reported[0]].as_py())})"
        report_dropped(sheet.notes, len(reported), "row", f"with no readable time, such as {example}", sheet.name)
    return int(dropped_counts.sum())


def find_complete_rows(sheet: Sheet, valid: BoolArray, columns: list[int]) -> BoolArray:
    """Return a mask that keeps short rows, except a last row that is truncated with no newline."""
    row_mask = np.ones(sheet.height, dtype=bool)
    last_column = sheet.columns[min(max(columns), sheet.width - 1)]
    if not last_column.null_count:
        return row_mask
    short_mask = last_column.is_null().to_numpy() & valid
    if short_mask[-1] and short_mask.sum() == 1 and not sheet.raw.ends_with_newline:
        row_mask[-1] = False
        location = sheet.format_location(sheet.height - 1)
        sheet.notes.append(DropNote(f"{location}: dropped, since the file ends in the middle of it"))
    elif short_mask.any():
        sheet.notes.append(
            f"{sheet.name}: {format_count(short_mask.sum(), 'row')} with fewer cells than the header, "
            f"such as row {sheet.first_row_number + short_mask.argmax()}; the cells at their ends count as missing"
        )
    return row_mask


def read_row_sensors(
    sheet: Sheet, id_columns: list[int], row_mask: BoolArray, columns: list[int]
) -> tuple[BoolArray, Codes, list[str], int]:
    """Return `row_mask` without totals and unnamed rows, the [row, 1] codes, the ids and the unnamed row count.

    Raise CarpoolError if over a tenth of the rows name no sensor.
    """
    codes, texts = sensor_columns.read_row_ids(sheet, id_columns)
    names: list[str] = texts.to_pylist()
    # Every name occurs in some row, so a name can be unused only if rows were dropped.
    is_used = np.ones(len(names), bool) if row_mask.all() else np.bincount(codes[row_mask], minlength=len(names)) > 0
    is_blank = np.array([not name.strip("/") for name in names])
    is_total = np.array([keywords.is_total(name) for name in names]) & (np.count_nonzero(is_used) > 1)
    # If the date comes from a title, even an empty row has a valid timestamp.
    unnamed_rows = np.flatnonzero(is_blank[codes] & row_mask) if is_used[is_blank].any() else np.empty(0, int)
    unnamed_rows = unnamed_rows[sheet.count_numeric_cells(unnamed_rows, columns) > 0]
    if unnamed_count := len(unnamed_rows):
        location = sheet.format_location(unnamed_rows[0])
        if unnamed_count > max(2, row_mask.sum() / 10):
            raise CarpoolError(
                f"{location} names no sensor, as in {format_count(unnamed_count, 'row')} of {row_mask.sum():,}",
                "Fill in the sensor in every row, or name another column with --sensor",
            )
        sheet.notes.append(
            DropNote(f"{location}: no sensor is named; dropped {format_count(unnamed_count, 'such row')}")
        )
    if is_used[is_total].any():
        total_count = (is_total[codes] & row_mask).sum()
        sheet.notes.append(f"{sheet.name}: left out {format_count(total_count, 'row')} of totals")
    is_sensor = is_used & ~is_blank & ~is_total
    if not is_sensor.all():
        row_mask = row_mask & is_sensor[codes]
        codes = (np.cumsum(is_sensor, dtype=np.int32) - 1)[codes]
    codes = codes if row_mask.all() else codes[row_mask]
    return row_mask, codes[:, None], list(compress(names, is_sensor)), unnamed_count
