"""Detection of the header row, below any title rows and above any units row."""

from collections.abc import Callable, Container
from itertools import pairwise

from carpool_core.timeseries.importers.formats.sheet import RawSheet, Sheet
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.inference.cell_types import (
    CellType,
    classify_cell,
    classify_column,
    count_data_cells,
)
from carpool_core.timeseries.importers.inference.keywords import has_keyword

# Identifies the header row, for a caller that knows which column names to expect.
HeaderPredicate = Callable[[list[str]], bool]
Row = list[str]

MAX_SEARCH_ROWS = 300
_TIME_TYPES = frozenset({"stamp", "date", "clock"})
_ROLE_KEYWORDS = keywords.TIME | keywords.SENSOR | keywords.ID | keywords.LATITUDE


def find_header(raw: RawSheet, is_header: HeaderPredicate | None = None) -> Sheet | None:
    """Split `raw` at its header row; return None if the first MAX_SEARCH_ROWS rows have none."""
    if not (columns := raw.columns):
        return None
    if raw.header is not None:
        return Sheet(raw, [], [title.strip() for title in raw.header], columns, 1, len(columns))

    # The first 60 and last 20 columns are a sufficient sample of a wide row.
    sampled = columns if len(columns) <= 80 else columns[:60] + columns[-20:]
    head = [[(cell or "").strip() for cell in column.slice(0, MAX_SEARCH_ROWS).to_pylist()] for column in sampled]
    rows = {
        index: list(row)
        for index, row in enumerate(zip(*head, strict=True))
        if any(row) and not (row[0].startswith("#") and not any(row[2:]))
    }
    index = next((index for index, row in rows.items() if is_header and is_header(row)), None)
    if index is None and (index := _infer_header_index(rows)) is None:
        return None

    top_cells = [column.slice(0, index + 1).to_pylist() for column in columns]
    *preamble, header = ([(cell or "").strip() for cell in row] for row in zip(*top_cells, strict=True))
    width = sum(column[-1] is not None for column in top_cells)
    return Sheet(raw, preamble, header, [column.slice(index + 1) for column in columns], index + 2, width)


def is_units_row(row: Row) -> bool:
    """Return whether every non-empty cell is a unit, such as "km/h" or any bracketed text."""
    cells = [cell for cell in row if cell.strip("-")]
    return all(cell[0] in "[(" or has_keyword(cell, keywords.UNIT) for cell in cells) and not _has_role_keyword(cells)


def _infer_header_index(rows: dict[int, Row]) -> int | None:
    """Infer column types from the later rows; return the header's index above the first matching run."""
    indices = list(rows)
    sample_rows = [row for row in rows.values() if count_data_cells(row[:4]) > 1 or count_data_cells(row) > 1] or list(
        rows.values()
    )
    sample_rows = sample_rows[len(sample_rows) // 2 :]
    cell_types = [classify_column(column) for column in zip(*sample_rows, strict=True)]
    data_start = _find_first_run([_is_data_row(rows[index], cell_types) for index in indices])
    if data_start is None:
        data_start = _find_first_run([_has_time_cell(rows[index], cell_types) for index in indices])
    if not data_start:
        return None
    for lower, upper in pairwise(reversed(indices[:data_start])):
        if not _is_below_header(rows[lower], rows[upper], cell_types):
            return lower
    return None if _has_time_cell(rows[indices[0]], cell_types) else indices[0]


def _find_first_run(flags: list[bool]) -> int | None:
    """Return the first index with two consecutive flags and a majority of six; a title may match alone."""
    for start in range(len(flags)):
        window = flags[start : start + 6]
        if all(window[:2]) and 2 * sum(window) > len(window):
            return start
    return None


def _has_time_cell(row: Row, cell_types: list[CellType]) -> bool:
    return not _TIME_TYPES.isdisjoint(_classify_cells(row, cell_types, _TIME_TYPES))


def _is_data_row(row: Row, cell_types: list[CellType]) -> bool:
    is_number = [kind == "number" for kind in _classify_cells(row, cell_types, {"number"}) if kind != "empty"]
    if _TIME_TYPES.intersection(cell_types):
        return _has_time_cell(row, cell_types) and any(is_number)
    if "position" in cell_types:
        return "position" in _classify_cells(row, cell_types, {"position"})
    # Without a time column, text at either end marks a header of numeric sensor ids.
    return bool(is_number) and is_number[0] and is_number[-1] and 2 * sum(is_number) > len(is_number)


def _is_below_header(row: Row, upper_row: Row, cell_types: list[CellType]) -> bool:
    """Return whether `row` is a units row, a sparse second header line, or a corrupt first data row."""
    if _has_time_cell(row, cell_types):
        return True
    filled_count, upper_filled_count = sum(map(bool, row)), sum(map(bool, upper_row))
    if upper_filled_count < max(filled_count, 2):
        return False
    if is_units_row(row) or 2 * filled_count <= upper_filled_count:
        return True
    numeric_cell_types = _classify_cells(row, cell_types, {"number"})
    number_count = sum(cell_type in ("number", "empty") for cell_type in numeric_cell_types)
    return number_count > 0 and 2 * number_count >= len(numeric_cell_types) and not _has_role_keyword(row)


def _classify_cells(row: Row, cell_types: list[CellType], selected: Container[str]) -> list[CellType]:
    """Classify the cells of `row` that are in columns whose type is in `selected`."""
    return [classify_cell(cell) for cell, column_type in zip(row, cell_types, strict=True) if column_type in selected]


def _has_role_keyword(row: Row) -> bool:
    return any(has_keyword(cell, _ROLE_KEYWORDS) for cell in row)
