"""Parsing of a position in one cell: WKT, GeoJSON coordinates, or a pair of numbers."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.arrays import DoubleArray
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Sheet
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.notes import quote_text
from carpool_core.timeseries.importers.questions import ReadQuestionError

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,2})?"
_FIRST_VERTEX_PATTERN = rf"(?:^|[(\[])\s*\+?(?P<a>{_NUMBER})°?[\s,;]+\+?(?P<b>{_NUMBER})"
_LAST_WKT_VERTEX_PATTERN = rf"(?s)^[A-Za-z].*[(,]\s*(?P<a>{_NUMBER})\s+(?P<b>{_NUMBER})"
_LAST_JSON_VERTEX_PATTERN = rf"(?s)^.*\[\s*(?P<a>{_NUMBER})\s*,\s*(?P<b>{_NUMBER})"
_LINE_PATTERN = r"(?i)^\[\s*\[|linestring|polygon|multipoint"


def read_geometry_column(sheet: Sheet, column: int, *, is_track: bool) -> DoubleArray:
    """Return [row, 2] latitudes and longitudes, NaN where a cell has none. A line gives the mean of its two ends.

    If `is_track`, raise CarpoolError for a line, or if neither the title nor the values give the order of the axes.
    """
    codes, texts = sheet.encode_column(column)
    texts = pc.replace_substring_regex(texts, r"\p{Zs}", " ")
    pairs = _extract_pairs(pc.extract_regex(texts, _FIRST_VERTEX_PATTERN))
    if pc.match_substring_regex(texts, _LINE_PATTERN).true_count:
        if is_track:
            raise CarpoolError(
                f"In {sheet.name}, each row holds a polyline, a list of points, in {quote_text(sheet.header[column])}",
                "Convert it to a row per point, with the vehicle, the point's own time, its latitude and its longitude",
            )
        patterns = _LAST_JSON_VERTEX_PATTERN, _LAST_WKT_VERTEX_PATTERN, _FIRST_VERTEX_PATTERN
        pairs = (pairs + _extract_pairs(pc.coalesce(*(pc.extract_regex(texts, pattern) for pattern in patterns)))) / 2
    return (pairs if _is_latitude_first(sheet, column, pairs, is_track) else pairs[:, ::-1])[codes]


def _extract_pairs(matches: pa.StructArray) -> DoubleArray:
    return np.column_stack(
        [pc.struct_field(matches, n).cast(pa.float64()).to_numpy(zero_copy_only=False) for n in "ab"]
    )


def _is_latitude_first(sheet: Sheet, column: int, pairs: DoubleArray, is_track: bool) -> bool:
    title, example = (
        sheet.header[column],
        next(cell.strip() for cell in sheet.samples[column] if re.search(r"\d", cell)),
    )
    is_wkt = example[0].isalpha()
    # A title describes a pair. WKT has its own order, which only the user can override.
    named_order = re.search(r"(?i)(lat)[a-z]*[\W_]*(?:lon|lng)|(?:lon|lng)[a-z]*[\W_]*lat|\bx[\W_]*y\b", title)
    if named_order and (sheet.has_given_header or not is_wkt):
        return bool(named_order[1])
    is_standard = is_wkt or example[0] in "[{"
    if is_track and not (is_standard and sheet.has_keyword(column, keywords.GEOMETRY)):
        # Published traces write POINT(latitude longitude) too, and swapped points would be stored unnoticed.
        can_be_latitude = (np.abs(pairs) > 90).mean(axis=0) < 0.5
        if can_be_latitude.all():
            raise ReadQuestionError(
                f"In {sheet.name}, {quote_text(example)} may have the latitude or the longitude first",
                "Name the columns with --columns, and call this one latlon if the latitude is first, else lonlat",
                columns=[],
            )
        return bool(can_be_latitude[0])
    if not is_standard:
        sheet.notes.append(f"{sheet.name}: pairs such as {quote_text(example)} are read as latitude, longitude")
    return not is_standard
