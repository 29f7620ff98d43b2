"""Classification of cells by type, used to detect headers and column roles."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from carpool_core.timeseries.importers.parsers.dates import parse_date, parse_time_of_day, split_timestamp

CellType = Literal["empty", "number", "stamp", "date", "clock", "position", "text"]

_MISSING_VALUE_SYMBOLS = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "?")
MISSING_VALUE_TOKENS = (*_MISSING_VALUE_SYMBOLS, "na", "n/a", "#n/a", "nan", "null", "none", "\\n")
UNIT_SUFFIX_PATTERN = r"\s*(?:km/h|kmh|kph|mph|m/s|veh(?:icles)?(?:/\w+(?: \w+)?)?|°)$"
_NUMBER_PATTERN = re.compile(r"[-+\N{MINUS SIGN}]?(\d{1,3}([ ',.]\d{3})+|\d*)([.,]\d*)?(e[-+]?\d+)?")
# WKT, GeoJSON, or two numbers with decimals.
_POSITION_PATTERN = re.compile(
    r"""(srid=\d+;)? (multi)?(point|linestring|polygon) [ zm]* \( .* | \{ .* "coordinates" .*
        | \[+ \s* [-+\d.e]+ \s* , \s* [-+\d.e]+ (\s*,\s*[-+\d.e]+)? \s* \] .*
        | \(? \s* [-+]?\d+\.\d{2,}°? \s*[,;\s]\s* [-+]?\d+\.\d+°? \s* \)?""",
    re.VERBOSE | re.DOTALL,
)


@lru_cache(maxsize=2**16)
def classify_cell(cell: str) -> CellType:
    """Return the type of `cell`; "stamp" is a date with a time, and "clock" a time of day alone."""
    text = unicodedata.normalize("NFKC", cell[:100]).strip()
    if text.lower() in MISSING_VALUE_TOKENS:
        return "empty"
    if not any(map(str.isdecimal, text)):
        return "text"
    if _NUMBER_PATTERN.fullmatch(re.sub(UNIT_SUFFIX_PATTERN, "", text.lower())):
        return "number"
    if _POSITION_PATTERN.fullmatch(text.lower()):
        return "position"
    date_text, time_text = split_timestamp(text)
    if not time_text:
        return "date" if parse_date(date_text) else "text"
    if not parse_time_of_day(time_text):
        return "text"
    return "clock" if not date_text else "stamp" if parse_date(date_text) else "text"


def classify_column(cells: Iterable[str]) -> CellType:
    """Return the most common non-empty type; dates count as timestamps if both occur (a spreadsheet's midnight)."""
    type_counts = Counter(map(classify_cell, cells))
    del type_counts["empty"]
    if type_counts["stamp"]:
        type_counts["stamp"] += type_counts.pop("date", 0)
    return type_counts.most_common(1)[0][0] if type_counts else "empty"


def count_data_cells(cells: Iterable[str]) -> int:
    """Return the number of `cells` that are numbers, dates, times or positions."""
    return sum(classify_cell(cell) not in ("text", "empty") for cell in cells)
