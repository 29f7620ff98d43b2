"""Entry point of the import pipeline: files of readings to one ReadingTable."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import pandas as pd

from carpool_core.common.parallel import map_chunks
from carpool_core.common.text import format_count
from carpool_core.common.time import get_timezone
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.ids import check_distinct_ids
from carpool_core.timeseries.importers.cleaning import alignment, interval_ends, range_checks
from carpool_core.timeseries.importers.cleaning.duplicates import SharedSensorIdError, build_separation_question
from carpool_core.timeseries.importers.cleaning.merge import MergeResult, merge_sheets
from carpool_core.timeseries.importers.cleaning.totals import find_total_sensors
from carpool_core.timeseries.importers.file_parsing import check_filename_ids, parse_files
from carpool_core.timeseries.importers.formats.discovery import InputFile, ReadInput, expand_inputs
from carpool_core.timeseries.importers.formats.loading import open_sheets
from carpool_core.timeseries.importers.inference.parsed_sheet import InferredSchema, ParsedSheet
from carpool_core.timeseries.importers.inference.sensor_columns import find_separating_column
from carpool_core.timeseries.importers.notes import DropNote, format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers import timezones
from carpool_core.timeseries.importers.parsers.numbers import compute_decimal_sum
from carpool_core.timeseries.importers.questions import ReadQuestionError
from carpool_core.timeseries.importers.result import ImportResult
from carpool_core.timeseries.importers.sensor_positions import attach_positions
from carpool_core.timeseries.table import Measure, ReadingTable, format_interval, get_max_valid_value


def read_readings(
    inputs: Sequence[ReadInput] | pd.DataFrame, options: ReadOptions, *, sensors_path: ReadInput | None = None
) -> ImportResult:
    """Import the files, directories and DataFrames in `inputs`, with positions from `sensors_path` if given.

    Raise CarpoolError for invalid input, and its subclass ReadQuestionError if an option resolves an ambiguity.
    """
    notes: list[str] = []
    if options.timezone is not None:
        get_timezone(options.timezone)

    files = expand_inputs([inputs] if isinstance(inputs, pd.DataFrame) else inputs, notes)
    sheets = parse_files(files, options, notes)
    schema, is_speed = sheets[0].schema, (options.measure or sheets[0].measure) == "speed"
    try:
        return _build_result(sheets, options, sensors_path, notes)
    except ReadQuestionError as error:
        question = error
        if isinstance(error, SharedSensorIdError) and (title := _find_separating_title(files, schema, options)):
            question = build_separation_question(error.cause, schema, title, is_speed=is_speed)
        question.first_rows = schema.first_rows
        raise question from None


def _find_separating_title(files: list[InputFile], schema: InferredSchema, options: ReadOptions) -> str | None:
    """Load the sheet of `schema` again, since its text is released after parsing, and search its other columns."""
    candidates = (file for file in files if schema.file.startswith(file.name))
    sheets = (sheet for file in candidates for sheet in open_sheets(file, options, []).values())
    sheet = next((sheet for sheet in sheets if sheet.name == schema.file), None)
    return find_separating_column(sheet, schema) if sheet else None


def _build_result(
    sheets: list[ParsedSheet], options: ReadOptions, sensors_path: ReadInput | None, notes: list[str]
) -> ImportResult:
    # 1. Check the ids and the measure.
    check_distinct_ids(dict.fromkeys(sensor for sheet in sheets for sensor in sheet.sensor_ids), "sensor")
    check_filename_ids(sheets, options, notes)
    measure, file_unit = range_checks.infer_measure(sheets, options)

    # 2. Convert to one interval and one time zone.
    utc_masks, file_timezones = [sheet.is_utc for sheet in sheets], {sheet.timezone for sheet in sheets}
    timezone = timezones.select_timezone(utc_masks, file_timezones, options.timezone, notes)
    interval_ends.round_inclusive_ends(sheets, options, notes)
    if any(mask.any() for mask in utc_masks):
        timezones.convert_to_utc(sheets, timezone, options, notes)
    # Align local times before converting: 02:59:58 must become 03:00 when DST skips 02:59.
    interval = alignment.align_to_grid(sheets, options.interval, notes)
    interval_ends.convert_to_utc_starts(sheets, interval, timezone, options, notes)

    # 3. Drop out-of-range values, and keep one value per sensor and time.
    unit, factor = range_checks.get_storage_unit(file_unit, interval, notes)
    max_value = get_max_valid_value(measure or "flow", unit, interval) / factor
    range_checks.drop_out_of_range(sheets, measure or "flow", max_value, options.error_codes, notes)
    merged = merge_sheets(sheets, timezone, options.duplicates, notes)
    if measure == "speed":
        merged = merged._replace(values=range_checks.drop_network_zeros(merged.values, notes))
    else:
        merged = _drop_totals(merged, notes)
    times, values, sensor_ids, cell_mask, dropped_count = merged

    position_by_id = {sensor: position for sheet in sheets for sensor, position in sheet.positions.items()}
    positions = np.array([position_by_id.get(sensor, (np.nan, np.nan)) for sensor in sensor_ids]).reshape(-1, 2)
    scaled = np.empty(values.shape, np.float32)
    map_chunks(lambda rows: np.multiply(values[rows], factor, out=scaled[rows]), *values.shape)
    full_table = ReadingTable(times, scaled, tuple(sensor_ids), positions, interval, timezone, measure or "flow", unit)
    table, blank_mask = full_table.drop_empty_rows(), cell_mask & np.isnan(scaled)
    _check_table(table, measure or (None if options.interval is None else "flow"), notes)
    if sensors_path is not None:
        table, position_notes = attach_positions(table, sensors_path, encoding=options.encoding)
        notes += position_notes
    # Deduplicate the notes, as plain strings.
    notes = list(dict.fromkeys(map(str, notes)))
    schemas, missing_count = [sheet.schema for sheet in sheets], dropped_count + int(np.count_nonzero(blank_mask))
    return ImportResult(
        table, measure, schemas, notes, missing_count, compute_decimal_sum(values), full_table, blank_mask
    )


def _drop_totals(merged: MergeResult, notes: list[str]) -> MergeResult:
    ids = merged.sensor_ids
    if not (totals := find_total_sensors(merged.values, ids)):
        return merged
    total, parts = next(iter(totals.items()))
    example = f"{quote_text(ids[total])} is the sum of {format_quoted_list(ids[part] for part in parts)}"
    notes.append(f"Left out {format_count(len(totals), 'total')} of other sensors, which would count twice: {example}")
    is_kept = ~np.isin(np.arange(len(ids)), list(totals))
    values, cell_mask = merged.values[:, is_kept], merged.cell_mask[:, is_kept]
    return merged._replace(values=values, sensor_ids=list(compress(ids, is_kept)), cell_mask=cell_mask)


def _check_table(table: ReadingTable, measure: Measure | None, notes: list[str]) -> None:
    if not len(table.times):
        reason = next((note for note in reversed(notes) if isinstance(note, DropNote)), "every value is empty")
        cause = f"No reading is left: {reason[0].lower()}{reason[1:]}"
        raise CarpoolError(cause, "Check the file, --value and --measure")
    if len(np.unique(table.times % table.interval)) > 1:
        raise CarpoolError(
            f"In {table.timezone}, the times are not all {format_interval(table.interval)} apart",
            "Leave out --timezone to keep the clock as written",
        )
    alignment.check_uniform_interval(table, measure, notes)
    if empty_ids := list(compress(table.sensor_ids, np.isnan(table.values).all(axis=0))):
        notes.append(f"{format_count(len(empty_ids), 'sensor')} with no reading: {format_quoted_list(empty_ids)}")
