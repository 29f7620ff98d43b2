"""Parsing of each input file, with the date order and the sensor names that only the set of files determines."""

from dataclasses import replace
from itertools import pairwise

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.discovery import InputFile
from carpool_core.timeseries.importers.formats.loading import open_sheets
from carpool_core.timeseries.importers.formats.sheet import get_first_rows
from carpool_core.timeseries.importers.inference.layouts import parse_sheet
from carpool_core.timeseries.importers.inference.parsed_sheet import ParsedSheet
from carpool_core.timeseries.importers.inference.time_columns import has_timestamps
from carpool_core.timeseries.importers.notes import format_quoted_list
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers.coordinates import has_positions
from carpool_core.timeseries.importers.parsers.timestamps import AmbiguousDateOrderError
from carpool_core.timeseries.importers.questions import ReadQuestionError


def parse_files(files: list[InputFile], options: ReadOptions, notes: list[str]) -> list[ParsedSheet]:
    """Return the parsed sheets that have rows. Raise CarpoolError if there is none."""
    sheets_by_index: dict[int, list[ParsedSheet]] = {}
    ambiguous: dict[int, AmbiguousDateOrderError] = {}
    for index, file in enumerate(files):
        try:
            sheets_by_index[index] = _parse_file(file, options, notes, is_only_file=len(files) == 1)
        except AmbiguousDateOrderError as error:
            sheets_by_index[index], ambiguous[index] = [], error.with_traceback(None)
    # A file for 3 January has an ambiguous date order, but a file for 13 January determines it.
    date_orders = {sheet.date_order for sheets in sheets_by_index.values() for sheet in sheets} - {None}
    for index, order_error in ambiguous.items():
        if len(date_orders) != 1:
            raise order_error
        (order,) = date_orders
        sheets_by_index[index] = _parse_file(
            files[index], replace(options, date_order=order), notes, is_only_file=False
        )
        notes.append(f"Dates that could be read either way are read {order}, as in the other files")
    if sheets := [sheet for sheets in sheets_by_index.values() for sheet in sheets if len(sheet.times)]:
        return sheets
    raise CarpoolError("There are no readings in the files", "Check that they are the right ones")


def _parse_file(file: InputFile, options: ReadOptions, notes: list[str], *, is_only_file: bool) -> list[ParsedSheet]:
    parsed_sheets = []
    sheets = open_sheets(file, options, notes)
    for title, sheet in sheets.items():
        if not is_only_file and has_positions(sheet) and not has_timestamps(sheet):
            notes.append(f"Left out {sheet.name}, which holds positions and no readings (--sensors)")
            continue
        try:
            parsed_sheets.append(parse_sheet(sheet, title if len(sheets) > 1 else file.stem, options))
        except ReadQuestionError as error:
            error.first_rows = [sheet.header, *get_first_rows(sheet.columns)]
            raise
        notes += sheet.notes
    return parsed_sheets


def check_filename_ids(sheets: list[ParsedSheet], options: ReadOptions, notes: list[str]) -> None:
    """Accept file names as sensor ids if the files overlap in time; otherwise raise CarpoolError."""
    unnamed_sheets = [sheet for sheet in sheets if sheet.id_from_filename]
    names = list(dict.fromkeys(sheet.sensor_ids[0] for sheet in unnamed_sheets))
    if not unnamed_sheets or options.sensor:
        return
    spans = sorted((sheet.times.min(), sheet.times.max()) for sheet in unnamed_sheets)
    if len(names) > 1 and not all(2 * (min(a[1], b[1]) - b[0]) > b[1] - b[0] for a, b in pairwise(spans)):
        raise ReadQuestionError(
            f"{format_quoted_list(names, 3)} name no sensor, and may be periods of one sensor or a sensor each",
            "Pass --sensor-id NAME for the first, or --sensor filename",
            sensor_id=[],
            sensor=["filename"],
        )
    notes.append(f"No column names a sensor, so the file's name does: {format_quoted_list(names, 3)} (--sensor-id)")
