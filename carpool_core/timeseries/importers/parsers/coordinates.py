"""Detection and parsing of positions in sensor, reading and GPS files."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.common.arrays import BoolArray, DoubleArray
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Codes, RawSheet, Sheet
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.inference.keywords import LATITUDE, LONGITUDE, has_keyword, has_only_keywords
from carpool_core.timeseries.importers.parsers.geometry import read_geometry_column
from carpool_core.timeseries.importers.parsers.numbers import read_numbers

type PositionsById = dict[str, tuple[float, float]]


def find_coordinate_columns(header: list[str]) -> tuple[list[int], list[int]]:
    """Return the indices of the candidate latitude columns and of the candidate longitude columns."""

    def find_axis(words: frozenset[str], excluded: frozenset[str], axis_name: str) -> list[int]:
        matches = [c for c, text in enumerate(header) if has_keyword(text, words) and not has_keyword(text, excluded)]
        exact = [column for column in matches if has_only_keywords(header[column], words)]
        return exact or matches or [column for column, title in enumerate(header) if title.casefold() == axis_name]

    return find_axis(LATITUDE, LONGITUDE, "y"), find_axis(LONGITUDE, LATITUDE, "x")


def has_coordinate_columns(header: list[str]) -> bool:
    """Return whether `header` has both a latitude and a longitude candidate."""
    return all(find_coordinate_columns(header))


def has_positions(sheet: Sheet) -> bool:
    """Return whether `sheet` has latitude and longitude columns, or a column of whole positions."""
    return has_coordinate_columns(sheet.header) or bool(sheet.find_columns_of_type("position"))


def read_coordinates(sheet: Sheet, *, is_track: bool = False) -> DoubleArray:
    """Return [row, 2] degrees; NaN where either is missing or both are 0, a common null placeholder.

    The two ends of a segment give their mean, except if `is_track`. Raise CarpoolError if the columns are missing or
    ambiguous, or hold projected coordinates.
    """
    lat_columns, lon_columns = find_coordinate_columns(sheet.header)
    has_end = all(
        any(sheet.has_keyword(c, keywords.END | {"2", "b"}) for c in axis) for axis in (lat_columns, lon_columns)
    )
    is_segment = has_end and not is_track and len(lat_columns) == len(lon_columns) == 2
    position_columns = sheet.find_columns_of_type("position")
    # X and Y beside a geometry are usually projected.
    is_named = any(sheet.has_keyword(column, LATITUDE) for column in lat_columns) or not position_columns
    if is_named and (is_segment or len(lat_columns) == len(lon_columns) == 1):
        ends = [_read_degrees(sheet, *pair) for pair in zip(lat_columns, lon_columns, strict=True)]
    elif position_columns:
        ends = [read_geometry_column(sheet, position_columns[0], is_track=is_track)]
    elif is_track and len(lat_columns) == len(lon_columns) > 1:
        raise CarpoolError(
            f"{sheet.name} has several positions in a row, such as the two ends of a trip",
            "Give a row per GPS point along the route, with one latitude and one longitude",
        )
    elif any(has_keyword(title, keywords.PROJECTED) for title in sheet.header):
        raise _build_projection_error(sheet, sheet.format_header())
    else:
        raise CarpoolError(
            f"{sheet.name} needs one column of latitudes and one of longitudes, and has {sheet.format_header()}",
            "Call them latitude and longitude",
        )
    for end in ends:
        end[np.isnan(end).any(axis=1) | (end == 0).all(axis=1)] = np.nan
    coordinates = ends[0] if len(ends) == 1 else (np.fmin(*ends) + np.fmax(*ends)) / 2
    is_projected = (np.abs(coordinates) > 1000).any(axis=1)
    if 2 * is_projected.sum() > np.count_nonzero(~np.isnan(coordinates[:, 0])):
        raise _build_projection_error(sheet, "{:.0f}, {:.0f}".format(*coordinates[is_projected.argmax()]))
    return coordinates


def _read_degrees(sheet: Sheet, lat_column: int, lon_column: int) -> DoubleArray:
    columns = [_normalize_sign(sheet.get_text_column(column)) for column in (lat_column, lon_column)]
    degree_sheet = Sheet(RawSheet(sheet.name, [], True), [], ["", ""], columns, sheet.first_row_number, 2, sheet.notes)
    return np.array(read_numbers(degree_sheet, [0, 1], None, below_1000=True).values)


def _build_projection_error(sheet: Sheet, example: str) -> CarpoolError:
    return CarpoolError(
        f"{sheet.name} has projected coordinates, not degrees: {example}",
        "Convert them to WGS 84 latitude and longitude (EPSG:4326), as with QGIS, ogr2ogr or pyproj",
    )


def is_out_of_range(coordinates: DoubleArray) -> BoolArray:
    """Return a mask of the rows with |latitude| > 90 or |longitude| > 180."""
    return np.asarray((np.abs(coordinates) > (90, 180)).any(axis=1))


def read_inline_positions(sheet: Sheet, row_mask: BoolArray, codes: Codes, sensor_ids: list[str]) -> PositionsById:
    """Return each sensor's position from its first row; `codes` has the sensor index of each row in `row_mask`.

    Positions are optional, so invalid ones are skipped.
    """
    if not (any(has_keyword(title, LATITUDE) for title in sheet.header) or sheet.find_columns_of_type("position")):
        return {}
    codes, first_rows = np.unique(codes, return_index=True)
    rows = np.flatnonzero(row_mask)[first_rows]
    columns = [column.take(rows) for column in sheet.columns]
    try:
        coordinates = read_coordinates(replace(sheet, columns=columns, notes=[], _encoded_columns={}))
    except CarpoolError:
        return {}
    valid = ~np.isnan(coordinates[:, 0]) & ~is_out_of_range(coordinates)
    return {sensor_ids[code]: (lat, lon) for code, (lat, lon) in zip(codes[valid], coordinates[valid], strict=True)}


def _normalize_sign(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Rewrite "37.8 S", "(37.8)" and "37.8-" as "-37.8", and strip an N or E suffix."""
    if not pc.any(pc.match_substring_regex(column, r"[NSEW)-]\s*$")).as_py():
        return column
    column = pc.replace_substring_regex(column, r"^\s*\(?([\d.,]+)°?\s*[SW)-]\s*$", r"-\1")
    return pc.replace_substring_regex(column, r"^\s*([\d.,]+)°?\s*[NE]\s*$", r"\1")
