"""Conversion of a sheet in the long, wide or daily layout to times, sensors and values."""

import numpy as np

from carpool_core.common.text import format_count
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Codes, Sheet, get_first_rows
from carpool_core.timeseries.importers.inference import (
    daily_layout,
    keywords,
    rows,
    sensor_columns,
    slot_columns,
    time_columns,
    value_columns,
)
from carpool_core.timeseries.importers.inference.header import is_units_row
from carpool_core.timeseries.importers.inference.parsed_sheet import InferredSchema, ParsedSheet
from carpool_core.timeseries.importers.notes import format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers.coordinates import read_inline_positions
from carpool_core.timeseries.importers.parsers.numbers import read_numbers
from carpool_core.timeseries.table import Measure


def parse_sheet(sheet: Sheet, name: str, options: ReadOptions) -> ParsedSheet:
    """Infer the layout and column roles of `sheet` and parse it. Raise CarpoolError if they are ambiguous.

    `name` is the file stem or sheet title, which may supply the date, the measure or the sensor id.
    """
    if preamble_count := sum(map(any, sheet.preamble)):
        sheet.notes.append(f"{sheet.name}: skipped {format_count(preamble_count, 'row')} above the header")

    # 1. Parse each row's timestamp. In the daily layout, the columns add the time of day.
    time_fields = time_columns.find_time_columns(sheet, options)
    if slots := slot_columns.find_slot_columns(sheet, time_fields, options):
        time_fields = time_columns.TimeColumns([] if slots.has_dates else time_fields.date, [])
    else:
        sheet.reject_extra_cells()
        if not time_fields.indices:
            raise time_columns.build_missing_time_error(sheet)
    if slots and slots.has_dates:
        timestamps = slots.build_zero_timestamps(sheet)
    else:
        timestamps = time_columns.read_timestamps(sheet, time_fields, options, name)
    assigned = {*time_fields.indices, *(slots.columns if slots else ())}
    unassigned = [column for column in range(sheet.width) if column not in assigned]
    if not timestamps.valid.any():
        rows.report_invalid_rows(sheet, time_fields, timestamps.valid, unassigned)

    # 2. Find the sensor id columns and the value columns.
    explicit = sheet.resolve_columns(options.value, "--value") if options.value and not slots else []
    id_columns = sensor_columns.find_id_columns(
        sheet, [c for c in unassigned if c not in explicit], timestamps, options
    )
    if slots and not id_columns and not time_fields.date and not options.sensor:
        id_columns = [column for column in unassigned if sheet.column_types[column] != "empty"][:1]
    unassigned = [column for column in unassigned if column not in id_columns]
    if not (slots or options.value or options.layout == "wide"):
        has_id_column = bool(id_columns) or any(map(sensor_columns.is_id_title, sheet.get_titles(unassigned)))
        slot_columns.reject_unknown_slots(sheet, time_fields, unassigned, has_id_column=has_id_column)
    is_wide = not slots and not id_columns and value_columns.is_wide_layout(sheet, unassigned, options)
    if slots:
        columns = slots.columns
    elif is_wide:
        columns = _select_wide_columns(sheet, unassigned, options)
    else:
        columns = [value_columns.find_value_column(sheet, unassigned, options, can_be_wide=not id_columns)]
        value_columns.reject_vehicle_rows(sheet, [column for column in unassigned if column not in columns])
        if columns[0] + 1 in unassigned:
            # The next column may hold the fractional part of a number split at its decimal comma.
            _reject_unnamed_column(sheet, columns[0] + 1)
    titles = sheet.get_titles(columns)

    # 3. Select the rows that are readings, and parse their values.
    dropped_count = rows.report_invalid_rows(sheet, time_fields, timestamps.valid, columns)
    complete_mask = rows.find_complete_rows(sheet, timestamps.valid, columns)
    row_mask = timestamps.valid & complete_mask
    dropped_count += int(sheet.count_numeric_cells(np.flatnonzero(~complete_mask), columns).sum())
    sensor_codes: Codes
    if is_wide:
        sensor_ids = list(dict.fromkeys(titles))
        code_by_id = {sensor: code for code, sensor in enumerate(sensor_ids)}
        sensor_codes = np.array([[code_by_id[title] for title in titles]], dtype=np.int32)
    elif id_columns:
        row_mask, sensor_codes, sensor_ids, unnamed_count = rows.read_row_sensors(sheet, id_columns, row_mask, columns)
        dropped_count += unnamed_count * len(columns)
    else:
        sensor_codes, sensor_ids = np.zeros((int(row_mask.sum()), 1), np.int32), [options.sensor_id or name]
    measure, units = _read_measure_and_units(sheet, columns, name)
    # The file name is only a hint; `options.measure` takes precedence.
    measure = measure or options.measure or keywords.detect_measure(name)
    is_speed = (options.measure or measure) == "speed"
    values, cell_units = read_numbers(sheet, columns, options.decimal, row_mask=row_mask, below_1000=is_speed)
    timestamps = timestamps if row_mask.all() else timestamps.take_rows(row_mask)

    schema = InferredSchema(
        file=sheet.name,
        layout="daily" if slots else "wide" if is_wide else "long",
        time=" + ".join(map(quote_text, sheet.get_titles(time_fields.indices))) or "the header",
        sensor="the header" if is_wide else " + ".join(map(quote_text, sheet.get_titles(id_columns))) or "none",
        value=quote_text(titles[0]) + (f" to {quote_text(titles[-1])}" if titles[1:] else ""),
        time_columns=tuple(time_fields.indices),
        id_columns=tuple(id_columns),
        value_columns=tuple(columns),
        first_rows=[sheet.header, *get_first_rows(sheet.columns)],
    )
    parsed = ParsedSheet(schema, timestamps.seconds, timestamps.is_utc, values, sensor_codes, sensor_ids, dropped_count)
    parsed.measure, parsed.units = measure, units | cell_units
    parsed.timezone, parsed.date_order = sheet.raw.timezone, timestamps.date_order
    parsed.id_from_filename = not (is_wide or id_columns or options.sensor_id)
    if slots:
        parsed.has_end_times = options.timestamps == "end" and not slots.has_start_times
    else:
        parsed.has_end_times = time_columns.has_end_times(sheet, time_fields, timestamps, options)
    if not is_wide:
        parsed.positions = read_inline_positions(sheet, row_mask, sensor_codes[:, 0], sensor_ids)
    if slots:
        daily_layout.unpivot_daily_rows(parsed, slots, sheet, options)
    return parsed


def _select_wide_columns(sheet: Sheet, unassigned: list[int], options: ReadOptions) -> list[int]:
    columns = value_columns.find_wide_columns(sheet, unassigned)
    if options.layout and not columns:
        columns = [column for column in unassigned if sheet.can_be_numeric(column) and sheet.header[column]]
    if not columns:
        return [value_columns.find_value_column(sheet, unassigned, options)]
    for column in unassigned:
        _reject_unnamed_column(sheet, column)
    if skipped := [column for column in set(unassigned) - set(columns) if sheet.column_types[column] != "empty"]:
        names = [sheet.header[column] or f"column {column + 1}" for column in sorted(skipped)]
        sheet.notes.append(f"{sheet.name}: left out columns that are not sensors: {format_quoted_list(names)}")
    return columns


def _reject_unnamed_column(sheet: Sheet, column: int) -> None:
    """Raise CarpoolError if `column` is numeric and has no title, unless it is a row counter."""
    if sheet.header[column] or sheet.column_types[column] != "number":
        return
    unique_count, filled_count = len(sheet.encode_column(column).texts), sheet.get_filled_mask(column).sum()
    if unique_count < filled_count or not (column == 0 or (column == sheet.width - 1 and filled_count > 100)):
        raise CarpoolError(
            f"Column {column + 1} of {sheet.name} has numbers and no name",
            "Name it, or put quotation marks around numbers with a decimal comma",
        )


def _read_measure_and_units(sheet: Sheet, columns: list[int], name: str) -> tuple[Measure | None, set[str]]:
    """Return the header's measure, and the units from the header, a units row or column, or `name`."""
    first_row, labels = [sheet.get_cell(0, column) for column in columns], sheet.get_titles(columns)
    if is_units_row(first_row):
        labels = [f"{title} {unit}" for title, unit in zip(labels, first_row, strict=True)]
    units = keywords.detect_units(labels)
    for column in sheet.find_columns_of_type("text"):
        if keywords.has_only_keywords(sheet.header[column], keywords.SPEED | {"unit", "units"}):
            units |= keywords.detect_units(sheet.encode_column(column).texts.to_pylist())
    measures = set(map(keywords.detect_measure, labels))
    return measures.pop() if len(measures) == 1 else None, units or keywords.detect_units([name])
