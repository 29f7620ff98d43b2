"""Table, CSV and JSON output of log rows, streamed line by line to bound memory use."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from carpool_auditor.log.search import LogRow
from carpool_core.common.text import escape_control_characters, escape_csv_cell

_COLUMNS = ("time", "party", "index", "kind", "study", "study_name", "what", "data")


def _to_dict(row: LogRow) -> dict[str, Any]:
    time = row.time and row.time.isoformat(timespec="milliseconds")
    return {column: getattr(row, column) for column in _COLUMNS} | {"time": time}


def iter_json_lines(rows: Iterable[LogRow]) -> Iterator[str]:
    """Yield text fragments that concatenate to one JSON array."""
    separator = "["
    for row in rows:
        yield f"{separator}\n{json.dumps(_to_dict(row))}"
        separator = ","
    yield "[]\n" if separator == "[" else "\n]\n"


def iter_csv_lines(rows: Iterable[LogRow]) -> Iterator[str]:
    """Yield the CSV header and one line per row, with formulas and control characters escaped."""
    yield _format_csv_line(_COLUMNS)
    for row in rows:
        yield _format_csv_line((_to_dict(row) | {"data": json.dumps(row.data)}).values())


def _format_csv_line(cells: Iterable[object]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in cells)
    return buffer.getvalue()


def iter_table_lines(rows: Iterable[LogRow]) -> Iterator[str]:
    """Yield a text table with column widths from the first 2,000 rows, or nothing if `rows` is empty."""
    header = ("time (UTC)", "party", "entry", "kind", "study", "what")
    cells = (
        [
            f"{row.time:%F %T}" if row.time else "",
            escape_control_characters(row.party),
            "" if row.index is None else str(row.index),
            row.kind,
            escape_control_characters(row.study_name or "")[:63],
            escape_control_characters(row.what),
        ]
        for row in rows
    )
    if first_rows := list(islice(cells, 2000)):
        widths = [max(map(len, column)) for column in zip(header, *first_rows, strict=True)]
        for line in chain([header], first_rows, cells):
            yield "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() + "\n"
