"""Column names from the `columns` option, for files with no header."""

import re
from collections.abc import Sequence

from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import RawSheet, Sheet, get_first_rows
from carpool_core.timeseries.importers.inference.cell_types import classify_cell, count_data_cells
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.questions import ReadQuestionError

SKIP_COLUMN, SKIP_REMAINING_COLUMNS = "_", "..."
# Unix time, 20240131 or a spreadsheet's serial date.
_NUMERIC_TIME_PATTERN = re.compile(r"\d{8,19}(\.\d+)?|[3-7]\d{4}(\.\d+)?")


def apply_column_names(raw: RawSheet, detected: Sheet | None, columns: str | Sequence[str]) -> Sheet | None:
    """Return `raw` under the names in `columns`, which replace the header of `detected` if there is one.

    Return None if `raw` is empty. Raise ReadQuestionError if the number of names does not fit.
    """
    if not raw.columns:
        return None
    names = [name.strip() or SKIP_COLUMN for name in (columns.split(",") if isinstance(columns, str) else columns)]
    sheet = detected or Sheet(raw, [], [], raw.columns, 1, len(raw.columns))
    if names[-1] == SKIP_REMAINING_COLUMNS:
        names[-1:] = [SKIP_COLUMN] * (len(sheet.columns) - len(names) + 1)
    width = max((index + 1 for index, cells in enumerate(sheet.samples) if cells), default=0)
    if not width <= len(names) <= len(sheet.columns) or set(names) == {SKIP_COLUMN}:
        cause = f"{raw.name} has {format_count(width, 'column')}, and --columns has {format_count(len(names), 'name')}"
        raise _build_question(
            cause, "Give --columns a name for each column, with _ for one to skip, or a last ... for the rest", raw
        )
    kept = [index for index, name in enumerate(names) if name != SKIP_COLUMN]
    # Unnamed columns stay, so that a row with extra cells is still refused.
    cells, extra_count = (
        [sheet.columns[index] for index in kept] + sheet.columns[len(names) :],
        len(sheet.columns) - len(names),
    )
    header = [names[index] for index in kept] + [""] * extra_count
    notes = [f"{raw.name}: --columns replaces the header {detected.format_header(3)}"] if detected else []
    return Sheet(raw, sheet.preamble, header, cells, sheet.first_row_number, len(kept), notes, has_given_header=True)


def build_missing_header_error(name: str, raw_sheets: list[RawSheet], expected_names: str) -> CarpoolError:
    """Return the error for a file in which no header was found. It suggests `columns` only if that can help."""
    cause = f"{name} has no row of column names with data under it"
    for raw in raw_sheets:
        if not (row := next((row for row in get_first_rows(raw.columns) if count_data_cells(row) > 1), None)):
            continue
        is_timed = any(
            classify_cell(c) in ("stamp", "date", "clock") or _NUMERIC_TIME_PATTERN.fullmatch(c) for c in row
        )
        if not is_timed and expected_names.startswith("time"):
            return CarpoolError(
                f"{cause}, and no time column: its rows start like {format_quoted_list(row[:3])}",
                "Add a header, and a first column with each row's timestamp, like 2024-01-31 08:15",
            )
        if "time" in expected_names:
            return _build_question(
                f"{cause}: its {len(raw.columns):,} columns start with {quote_text(','.join(row))}",
                f"Name them in order with --columns, separated by commas: {expected_names}, with _ for one to skip",
                raw,
            )
    return CarpoolError(cause, f"Check that it is the right file, and that a row above the data names {expected_names}")


def _build_question(cause: str, remedy: str, raw: RawSheet) -> ReadQuestionError:
    error = ReadQuestionError(cause, remedy, columns=[])
    error.first_rows, error.has_header = get_first_rows(raw.columns), False
    return error
