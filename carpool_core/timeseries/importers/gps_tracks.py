"""Import of GPS files with one row per vehicle and timestamp."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from carpool_core.common.arrays import DoubleArray
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.ids import check_distinct_ids
from carpool_core.timeseries.importers import limits
from carpool_core.timeseries.importers.formats import discovery, loading
from carpool_core.timeseries.importers.formats.sheet import Codes, Sheet
from carpool_core.timeseries.importers.inference import keywords, time_columns
from carpool_core.timeseries.importers.inference.rows import report_invalid_rows
from carpool_core.timeseries.importers.inference.sensor_columns import SENSOR_FROM_FILENAME, read_row_ids
from carpool_core.timeseries.importers.notes import format_quoted_list, report_dropped
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers import coordinates, timezones
from carpool_core.timeseries.importers.parsers.numbers import read_numbers
from carpool_core.timeseries.importers.parsers.timestamps import TimestampColumn
from carpool_core.timeseries.storage.gps_points import GpsTrack
from carpool_core.timeseries.table import KMH_PER_MPS, KMH_PER_UNIT

MAX_POINTS = 10_000_000
_EXPECTED_NAMES = "vehicle, time, latitude, longitude and any speed, or position for both in one cell"
_KMH_PER_UNIT = KMH_PER_UNIT | {"m/s": KMH_PER_MPS}


class _TrackRows(NamedTuple):
    timestamps: TimestampColumn
    points: DoubleArray
    speeds: DoubleArray
    # Each row's index into `vehicle_ids`.
    vehicle_codes: Codes
    vehicle_ids: list[str]


@dataclass(frozen=True)
class TrackImportResult:
    """The imported tracks by vehicle id, with notes on dropped points."""

    by_vehicle: dict[str, GpsTrack]
    # If None, the timestamps are naive local time, as in ReadingTable.
    timezone: str | None
    notes: list[str]


def read_tracks(paths: Sequence[discovery.ReadInput], options: ReadOptions) -> TrackImportResult:
    """Import GPS points, with speeds in km/h. Raise CarpoolError for ambiguous input or no valid point.

    `options.sensor` names the vehicle column and `options.value` the optional speed column.
    """
    notes: list[str] = []
    parsed_sheets: list[_TrackRows] = []
    row_count = 0
    for file in discovery.expand_inputs(paths, notes):
        for sheet in loading.open_sheets(
            file, options, notes, coordinates.has_coordinate_columns, _EXPECTED_NAMES
        ).values():
            row_count += sheet.height
            limits.check_shape("The table of points", row_count, 1, MAX_POINTS)
            parsed_sheets.append(_read_sheet(sheet, file.stem, options))
            notes += sheet.notes
    utc_masks = [timestamps.is_utc[timestamps.valid] for timestamps, *_ in parsed_sheets]
    timezone = timezones.select_timezone(utc_masks, set(), options.timezone, notes)

    segments: dict[str, list[GpsTrack]] = defaultdict(list)
    invalid_count = ambiguous_count = 0
    for timestamps, points, speeds, codes, vehicle_ids in parsed_sheets:
        has_vehicle = np.array([bool(name) for name in vehicle_ids])[codes]
        has_position = has_vehicle & ~np.isnan(points[:, 0]) & ~coordinates.is_out_of_range(points)
        times, has_time = timestamps.seconds, timestamps.valid
        if timezone:
            earlier, later, exists = timezones.get_utc_candidates(times, timezone)
            times = np.where(timestamps.is_utc, times, earlier)
            has_time = has_time & (timestamps.is_utc | (exists & (earlier == later)))
        invalid_count += int(np.sum(timestamps.valid & ~has_position))
        ambiguous_count += int(np.sum(timestamps.valid & has_position & ~has_time))
        rows = np.flatnonzero(has_position & has_time)
        rows = rows[np.argsort(codes[rows], kind="stable")]
        vehicle_codes, starts = np.unique(codes[rows], return_index=True)
        for code, group in zip(vehicle_codes, np.split(rows, starts[1:]), strict=False):
            segments[vehicle_ids[code]].append(GpsTrack(times[group], points[group], speeds[group]))
    if not segments:
        raise CarpoolError(
            "No point has a vehicle, a time and a possible position",
            "Check that latitude and longitude are in degrees and not swapped",
        )
    check_distinct_ids(segments, "vehicle")
    report_dropped(notes, invalid_count, "point", "with no vehicle or no possible position")
    report_dropped(notes, ambiguous_count, "point", f"in an hour that {timezone} skipped or repeated")
    tracks = {name: GpsTrack(*map(np.concatenate, zip(*items, strict=True))) for name, items in segments.items()}
    return TrackImportResult(tracks, timezone, list(dict.fromkeys(map(str, notes))))


def _read_sheet(sheet: Sheet, name: str, options: ReadOptions) -> _TrackRows:
    sheet.reject_extra_cells()
    points = coordinates.read_coordinates(sheet, is_track=True)
    time_fields = time_columns.find_time_columns(sheet, options)
    if not time_fields.indices:
        raise time_columns.build_missing_time_error(sheet)
    timestamps = time_columns.read_timestamps(sheet, time_fields, options, name)
    other_columns = [column for column in range(sheet.width) if column not in time_fields.indices]
    report_invalid_rows(sheet, time_fields, timestamps.valid, other_columns)
    codes: Codes
    if options.sensor_id or options.sensor == SENSOR_FROM_FILENAME:
        codes, vehicle_ids = np.zeros(sheet.height, np.int32), [options.sensor_id or name]
    else:
        codes, texts = read_row_ids(sheet, _find_vehicle_columns(sheet, options))
        vehicle_ids = texts.to_pylist()
    return _TrackRows(timestamps, points, _read_speeds(sheet, options), codes, vehicle_ids)


def _find_vehicle_columns(sheet: Sheet, options: ReadOptions) -> list[int]:
    if options.sensor:
        return sheet.resolve_columns(options.sensor, "--vehicle")
    allowed = keywords.VEHICLE | keywords.ID | keywords.NAME
    # A bare "id" may be a row counter, which would count one vehicle as many.
    columns = [column for column in range(len(sheet.header)) if sheet.has_keyword(column, keywords.VEHICLE)]
    columns = [column for column in columns if keywords.has_only_keywords(sheet.header[column], allowed)]
    if len(columns) != 1:
        titles = format_quoted_list(sheet.get_titles(columns) or sheet.header, 8)
        raise CarpoolError(
            f"In {sheet.name}, it is not clear which of {titles} names the vehicle",
            "Pass --vehicle COLUMN, or --vehicle filename if each file is one vehicle's",
        )
    return columns


def _read_speeds(sheet: Sheet, options: ReadOptions) -> DoubleArray:
    columns = [column for column in range(len(sheet.header)) if sheet.has_keyword(column, keywords.SPEED)]
    columns = sheet.resolve_columns(options.value, "--value") if options.value else columns
    if not columns:
        sheet.notes.append("No column holds speeds, so they come from the distance between points")
        return np.full(sheet.height, np.nan)
    if len(columns) > 1:
        titles = format_quoted_list(sheet.get_titles(columns))
        raise CarpoolError(f"In {sheet.name}, any of {titles} may be the speed", "Pass --speed COLUMN")
    values, units = read_numbers(sheet, columns, options.decimal, below_1000=True)
    units |= keywords.detect_units([sheet.header[columns[0]], sheet.get_cell(0, columns[0]), options.unit or ""])
    if len(units) != 1 or min(units) not in _KMH_PER_UNIT:
        raise CarpoolError(
            f"The speeds in {sheet.name} need one unit, and have {format_quoted_list(sorted(units)) or 'none'}",
            "Pass --unit km/h, mph or m/s, as the file has them",
        )
    return values[:, 0] * _KMH_PER_UNIT[min(units)]
