"""Decoding of JSON, JSON Lines and GeoJSON records into string columns."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.formats.sheet import RawSheet

type KeyPath = tuple[str, ...]

# Numbers stay text, so that an id keeps its digits.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


def is_json(data: bytes) -> bool:
    """Return whether `data` starts like a JSON object or a list of objects or lists, in UTF-8 or UTF-16."""
    return bool(re.match(rb'[\s\xef\xbb\xbf\xff\xfe]*(\{\s*["}]|\[\s*[\[\]{])', data[:1024].replace(b"\0", b"")))


def read_json(name: str, data: bytes, encoding: str | None, max_size: int) -> dict[str, RawSheet]:
    """Return each list of objects as a table, by its key. Nested objects become columns; nested lists are skipped.

    Raise CarpoolError if `data` is invalid, has no such list, or exceeds a limit derived from `max_size`.
    """
    # A decoded value takes far more memory than its text.
    max_values = min(limits.MAX_JSON_VALUES, max(max_size // 16, 1000))
    if sum(map(data.count, (b",", b"[", b"{"))) > max_values:
        raise CarpoolError(
            f"{name} has more than {max_values:,} JSON values, the limit for a file of its size",
            "Split it by period, or convert it to CSV",
        )
    try:
        lists = dict(_find_record_lists(_decode_document(name, data.decode(encoding or "utf-8-sig")), ()))
        limits.check_shape(name, 1, len(lists))
        total_count = sum(map(len, lists.values()))
        sheets = {
            ".".join(path): _build_sheet(name, records, 4 * max_values * len(records) // total_count)
            for path, records in lists.items()
        }
    except RecursionError:
        raise CarpoolError(
            f"{name} is nested past the limit of {limits.MAX_JSON_DEPTH} levels", "Export it as a flat list of records"
        ) from None
    if not sheets:
        raise CarpoolError(
            f"{name} is JSON with no list of records",
            'Convert it to CSV, or to a list like [{"time": "2024-01-31 08:15", "sensor": "A", "flow": 12}]',
        )
    return sheets if len(sheets) > 1 else {"": sheets.popitem()[1]}


def _decode_document(name: str, text: str) -> Any:
    """Return the only JSON value in `text`, or the list of its values if it has one per line."""
    values, index = [], 0
    non_space = re.compile(r"\S")
    try:
        while start := non_space.search(text, index):
            value, index = _DECODER.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise CarpoolError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})",
            "Correct that line, or download the file again",
        ) from None
    return values[0] if len(values) == 1 else values


def _find_record_lists(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, list[dict[str, Any]]]]:
    if len(path) > limits.MAX_JSON_DEPTH:
        raise RecursionError
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _find_record_lists(child, (*path, key[:100]))
    elif isinstance(node, list) and (records := [item for item in node if isinstance(item, dict)]):
        yield path, records


def _flatten_record(record: dict[str, Any], path: KeyPath, cells: dict[KeyPath, str]) -> dict[KeyPath, str]:
    if len(path) > limits.MAX_JSON_DEPTH:
        raise RecursionError
    for key, value in record.items():
        if isinstance(value, dict):
            _flatten_record(value, (*path, key[:100]), cells)
        elif not isinstance(value, list):
            cells[*path, key] = "" if value is None else str(value)
        elif key == "coordinates":
            cells[*path, key] = str(value).replace("'", "")
    return cells


def _build_sheet(name: str, records: list[dict[str, Any]], max_cells: int) -> RawSheet:
    rows = [_flatten_record(record, (), {}) for record in records]
    paths = list(dict.fromkeys(path for row in rows for path in row))
    limits.check_shape(name, len(rows), len(paths), max_cells)
    key_counts = Counter(path[-1] for path in paths)
    header = [path[-1] if key_counts[path[-1]] == 1 else ".".join(path) for path in paths]
    # JSON can encode a lone surrogate, which is not text: encode() raises UnicodeError.
    "".join(header).encode()
    columns = [pa.chunked_array([[row.get(path, "") for row in rows]], pa.string()) for path in paths]
    return RawSheet(name, columns, point_is_decimal=True, header=header)
