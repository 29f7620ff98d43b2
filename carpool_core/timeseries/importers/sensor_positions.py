"""Import of a file of sensor ids and coordinates."""

from dataclasses import replace
from itertools import compress

import numpy as np

from carpool_core.common.arrays import DoubleArray
from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.discovery import ReadInput, expand_inputs
from carpool_core.timeseries.importers.formats.loading import open_sheets
from carpool_core.timeseries.importers.formats.sheet import Sheet
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers import coordinates
from carpool_core.timeseries.table import ReadingTable

# About 10 m, so that differently rounded copies of a position match.
POSITION_TOLERANCE_DEGREES = 1e-4
# No road sensor lies outside these latitudes.
MIN_LATITUDE, MAX_LATITUDE = -56, 79
_EXPECTED_NAMES = "sensor_id, latitude and longitude"


def attach_positions(
    table: ReadingTable, source: ReadInput, *, encoding: str | None = None
) -> tuple[ReadingTable, list[str]]:
    """Return a copy of `table` with the positions in `source`, and notes on sensors that have none.

    Raise CarpoolError if no id matches, or if a position is out of range or conflicts with another.
    """
    options, notes = ReadOptions(sheet="all", encoding=encoding), list[str]()
    sheets = [
        sheet
        for file in expand_inputs([source], notes)
        for sheet in open_sheets(file, options, notes, coordinates.has_coordinate_columns, _EXPECTED_NAMES).values()
    ]
    if not sheets:
        raise CarpoolError("The positions are in no table", f"Give --sensors a file with {_EXPECTED_NAMES}")
    sheet = next(filter(coordinates.has_positions, sheets), sheets[0])
    sheet.reject_extra_cells()
    points = coordinates.read_coordinates(sheet)
    ids, table_ids = _read_sensor_ids(sheet, table.sensor_ids), set(table.sensor_ids)
    rows = [row for row, sensor in enumerate(ids) if sensor in table_ids and not np.isnan(points[row, 0])]
    _check_range(sheet, points, rows, ids)

    by_id: dict[str, DoubleArray] = {}
    for row in rows:
        if np.abs(by_id.setdefault(ids[row], points[row]) - points[row]).max() > POSITION_TOLERANCE_DEGREES:
            cause = f"{sheet.format_location(row)} puts sensor {quote_text(ids[row])} at a second position"
            raise CarpoolError(cause, "Keep one row for it")
    positions = np.array([by_id.get(sensor, table.positions[i]) for i, sensor in enumerate(table.sensor_ids)])
    missing_ids, file_ids = list(compress(table.sensor_ids, np.isnan(positions[:, 0]))), set(ids)
    for is_listed, reason in ((False, "not in"), (True, "empty or at 0,0 in")):
        if sensors := [sensor for sensor in missing_ids if (sensor in file_ids) == is_listed]:
            count = format_count(len(sensors), "sensor")
            sheet.notes.append(f"No position for {count} ({reason} {sheet.name}): {format_quoted_list(sensors)}")
    return replace(table, positions=positions), sheet.notes


def _read_sensor_ids(sheet: Sheet, sensor_ids: tuple[str, ...]) -> list[str]:
    """Return the column that matches the most `sensor_ids`; its title only breaks ties."""
    lat_columns, lon_columns = coordinates.find_coordinate_columns(sheet.header)
    candidates = [column for column in range(sheet.width) if column not in lat_columns + lon_columns]
    table_ids, words = set(sensor_ids), keywords.SENSOR | keywords.ID

    def score_column(column: int) -> tuple[int, bool, bool]:
        match_count = len(table_ids.intersection(sheet.encode_column(column).texts.to_pylist()))
        return match_count, keywords.has_only_keywords(sheet.header[column], words), sheet.has_keyword(column, words)

    if not candidates:
        raise CarpoolError(f"{sheet.name} has no column of sensor ids", "Add one called sensor_id")
    codes, texts = sheet.encode_column(max(candidates, key=score_column))
    if table_ids.isdisjoint(texts.to_pylist()):
        raise CarpoolError(
            f"No id in {sheet.name} is in the readings: it has {format_quoted_list(texts.to_pylist(), 2)}, "
            f"and they have {format_quoted_list(sensor_ids, 2)}",
            "Write the ids exactly alike in both, leading zeros and letter case included",
        )
    return list(texts.take(codes).to_pylist())


def _check_range(sheet: Sheet, points: DoubleArray, rows: list[int], ids: list[str]) -> None:
    latitudes = points[rows, 0]
    invalid_mask = coordinates.is_out_of_range(points[rows]) | (latitudes < MIN_LATITUDE) | (latitudes > MAX_LATITUDE)
    if not invalid_mask.any():
        return
    row = rows[invalid_mask.argmax()]
    lat, lon = points[row]
    cause = f"{sheet.format_location(row)} puts sensor {quote_text(ids[row])} at latitude {lat:g}, longitude {lon:g}"
    if MIN_LATITUDE <= lon <= MAX_LATITUDE and abs(lat) <= 180:
        raise CarpoolError(f"{cause}, which look swapped", "Swap the two, or correct the header")
    raise CarpoolError(f"{cause}, where there is no road", "Give positions in WGS 84 degrees, such as 48.857, 2.352")
