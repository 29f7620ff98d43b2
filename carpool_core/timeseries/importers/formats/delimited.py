"""Decoding of CSV, TSV and other delimited text into string columns."""

import csv
import io
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.formats.sheet import RawSheet, transpose_rows
from carpool_core.timeseries.importers.inference.cell_types import classify_cell, count_data_cells

SEPARATORS = "\t;|,"


def read_delimited(name: str, data: bytes, encoding: str | None, max_size: int) -> RawSheet:
    """Parse `data`, detecting the separator. Raise CarpoolError for bad quoting or size, UnicodeError if not text."""
    if not (head_lines := _open_text(data, encoding).readlines(4 * limits.MIB)[:300]):
        return RawSheet(name, [], point_is_decimal=True)
    if "\0" in head_lines[0]:
        raise UnicodeError
    separator = _detect_separator([line[:2000] for line in head_lines])
    width = max(len(_split_line(_check_line_length(name, line, separator), separator)) for line in head_lines)
    line_count = (_count_byte(data, "\n") or _count_byte(data, "\r")) + (not data.endswith((b"\n", b"\r")))
    max_cells = limits.get_max_cells(len(data), max_size)
    limits.check_shape(name, line_count, width, max_cells)

    # Arrow is fast, but cannot skip spaces before a quote, and merges the lines after an unmatched quote.
    is_padded = separator == " " or any(re.search(f'[{separator}] +"', line) for line in head_lines)
    columns = None if is_padded else _parse_with_arrow(data, encoding, separator, width, head_lines[-1])
    if columns is None or len(columns[0]) != line_count:
        columns = _parse_with_csv(name, data, encoding, separator, max_cells)
    return RawSheet(name, columns, point_is_decimal=separator == ",", ends_with_newline=data.endswith((b"\n", b"\r")))


def _count_byte(data: bytes, character: str) -> int:
    """Count occurrences of `character`, several times faster than `bytes.count`."""
    chunks = np.split(np.frombuffer(data, np.uint8), range(2**18, len(data), 2**18))
    return sum(int(np.count_nonzero(chunk == ord(character))) for chunk in chunks)


def _open_text(data: bytes, encoding: str | None) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8-sig", newline="")


def _check_line_length(name: str, line: str, separator: str) -> str:
    """Return `line`, checking the column limit first so that an oversized line is never split."""
    if len(line) > limits.MIB:
        limits.check_shape(name, 1, line.count(separator))
    return line


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that yields the most number and time cells; a decimal comma yields fragments."""

    def score_separator(separator: str) -> int:
        rows = [row for line in lines if len(row := _split_line(line, separator)) > 1]
        return len(rows) + sum(count_data_cells(row[:30]) for row in rows)

    present = [separator for separator in SEPARATORS if any(separator in line for line in lines)]
    best = present[0] if len(present) == 1 else max(present or SEPARATORS, key=score_separator)
    is_rare = sum(best in line for line in lines) < sum(bool(line.strip()) for line in lines) / 4
    return " " if is_rare and score_separator(" ") > 4 * score_separator(best) else best


def _parse_with_arrow(
    data: bytes, encoding: str | None, separator: str, width: int, sample_line: str
) -> list[pa.ChunkedArray] | None:
    names = [str(index) for index in range(max(width, 1))]
    # Times and ids repeat, so they are dictionary-encoded.
    types = dict.fromkeys(names, pa.string())
    for name, cell in zip(names[:30], _split_line(sample_line, separator), strict=False):
        if classify_cell(cell) not in ("number", "empty"):
            types[name] = pa.dictionary(pa.int32(), pa.string())
    # Small blocks stay in the CPU's cache, but each column of each block has a fixed cost.
    block_size = min(64 * limits.MIB, max(limits.MIB, 2**14 * width))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, encoding=encoding or "utf8"),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False, pad_short_rows=True),
            pyarrow.csv.ConvertOptions(column_types=types),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _parse_with_csv(
    name: str, data: bytes, encoding: str | None, separator: str, max_cells: int
) -> list[pa.ChunkedArray]:
    lines = (_check_line_length(name, line, separator).rstrip(" \r\n") + "\n" for line in _open_text(data, encoding))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    last_line = 0

    def track_line(row: list[str]) -> list[str]:
        nonlocal last_line
        last_line = rows.line_num
        return row

    try:
        return transpose_rows(name, itertools.batched(map(track_line, rows), 2000, strict=False), max_cells)
    except csv.Error as error:
        raise CarpoolError(
            f"{name} cannot be split into cells from line {last_line + 1} on ({error})",
            "Close or remove the stray quotation mark there",
        ) from None
