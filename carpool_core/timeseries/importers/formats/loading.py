"""Loading of one file as sheets of text with a header."""

import re
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats import archives
from carpool_core.timeseries.importers.formats.discovery import InputFile
from carpool_core.timeseries.importers.formats.records import is_json, read_json
from carpool_core.timeseries.importers.formats.sheet import RawSheet, Sheet
from carpool_core.timeseries.importers.formats.unsupported import NoTableError, reject_unsupported_content
from carpool_core.timeseries.importers.inference import column_names
from carpool_core.timeseries.importers.inference.header import HeaderPredicate, find_header
from carpool_core.timeseries.importers.inference.time_columns import has_timestamps
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.questions import ReadQuestionError

# 'text', a spreadsheet's 'text, or ="text". Must be valid in both `re` and Arrow's RE2.
_OPENING_QUOTE = "^ *(?:=?\"|['\N{LEFT SINGLE QUOTATION MARK}\N{LEFT DOUBLE QUOTATION MARK}])"
_CLOSING_QUOTE = "['\"\N{RIGHT SINGLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]? *$"
_QUOTED_TIME_PATTERN = re.compile(_OPENING_QUOTE + r"(\d{1,4}[-/. ]\w{1,9}[-/. ]\d|\d\d?:\d\d|[12]\d{7})")


def open_sheets(
    file: InputFile,
    options: ReadOptions,
    notes: list[str],
    is_header: HeaderPredicate | None = None,
    expected_names: str = "time, sensor, and flow or speed",
) -> dict[str, Sheet]:
    """Return the selected tables of `file` by title; a file that can hold only one has it under the key "".

    Of several tables, select those whose header satisfies `is_header`, by default those with timestamps. Raise
    CarpoolError if there is no table, or if several remain and `options.sheet` is not "all". The error for a
    missing header lists `expected_names`. An empty or unsupported member of a directory is skipped with a note.
    """
    try:
        raw_sheets = _read_raw_sheets(file, options.encoding)
    except NoTableError as error:
        if not file.is_member:
            raise
        notes.append(f"Left out a file: {error.cause}")
        return {}
    requested = (options.sheet or "").strip().casefold()
    if "" not in raw_sheets and requested:
        matches = {title: raw for title, raw in raw_sheets.items() if title.strip().casefold() == requested}
        if not matches and requested != "all":
            raise ReadQuestionError(
                f"{file.name} has no sheet called {quote_text(options.sheet or '')}",
                f"Give --sheet one of {format_quoted_list(raw_sheets, 12)}",
                sheet=list(raw_sheets),
            )
        raw_sheets = matches or raw_sheets
    raw_sheets = {title: _remove_quotes(raw) for title, raw in raw_sheets.items()}
    sheets = {title: find_header(raw, is_header) for title, raw in raw_sheets.items()}
    if options.columns:
        sheets = {
            title: column_names.apply_column_names(raw, sheets[title], options.columns)
            for title, raw in raw_sheets.items()
        }
    tables = {title: sheet for title, sheet in sheets.items() if sheet and sheet.height}
    if not tables:
        raise column_names.build_missing_header_error(file.name, list(raw_sheets.values()), expected_names)
    if len(tables) > 1:
        is_selected = (lambda sheet: is_header(sheet.header)) if is_header else has_timestamps
        tables = {title: sheet for title, sheet in tables.items() if is_selected(sheet)} or tables
    if len(tables) > 1 and requested != "all":
        raise ReadQuestionError(
            f"{file.name} has several sheets of data: {format_quoted_list(tables)}",
            "Pass --sheet NAME, or --sheet all",
            sheet=[*tables, "all"],
        )
    return tables


def _read_raw_sheets(file: InputFile, encoding: str | None) -> dict[str, RawSheet]:
    """Select the parser by content, not by suffix. Parsers are imported lazily."""
    name, data = file.name, file.load()
    if isinstance(data, pd.DataFrame):
        from carpool_core.timeseries.importers.formats.parquet import read_frame

        return {"": read_frame(name, data)}
    if data.startswith(archives.GZIP_SIGNATURE):
        data = archives.decompress_gzip(name, data, file.max_size)
    if not data:
        raise NoTableError(f"{name} is empty", "Export it again")
    if data.startswith(b"PAR1"):
        from carpool_core.timeseries.importers.formats.parquet import read_parquet

        return {"": read_parquet(name, data, file.max_size)}
    if data.startswith((archives.ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0")):
        from carpool_core.timeseries.importers.formats.excel import read_workbook

        return read_workbook(name, data, file.max_size)
    reject_unsupported_content(name, data)
    from carpool_core.timeseries.importers.formats.delimited import read_delimited

    try:
        if is_json(data):
            return read_json(name, data, encoding, file.max_size)
        return {"": read_delimited(name, data, encoding, file.max_size)}
    except UnicodeError:
        raise ReadQuestionError(
            f"{name} is not text in {encoding or 'UTF-8'}",
            "Save it as UTF-8, or pass its --encoding, such as cp1252 or utf-16",
            encoding=[],
        ) from None
    except LookupError:
        remedy = "Give --encoding a name such as cp1252 or utf-16"
        raise CarpoolError(f"There is no text encoding called {encoding!r}", remedy) from None


def _remove_quotes(raw: RawSheet) -> RawSheet:
    """Unquote every cell if the timestamps are in quotation marks that the format does not define."""
    samples = (column.slice(0, 40).to_pylist() for column in raw.columns[:20])
    if not any(
        2 * sum(bool(cell and _QUOTED_TIME_PATTERN.match(cell)) for cell in cells) >= max(1, len(cells))
        for cells in samples
    ):
        return raw
    pattern = f"{_OPENING_QUOTE}(.*?){_CLOSING_QUOTE}"
    return replace(raw, columns=[pc.replace_substring_regex(c.cast(pa.string()), pattern, r"\1") for c in raw.columns])
