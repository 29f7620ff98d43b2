"""Detection of the value column, and of the wide layout."""

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.formats.sheet import Sheet
from carpool_core.timeseries.importers.inference import keywords
from carpool_core.timeseries.importers.inference.keywords import has_keyword, has_only_keywords
from carpool_core.timeseries.importers.notes import VEHICLE_ROWS_REMEDY, format_quoted_list, quote_text
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.importers.parsers.coordinates import has_coordinate_columns
from carpool_core.timeseries.importers.questions import ReadQuestionError

_CALENDAR_KEYWORDS = keywords.TIME | keywords.YEAR | keywords.MONTH | keywords.MINUTE | {"of"}
_ID_SUFFIXES = {(word,) for word in keywords.ID}
_NON_READING_KEYWORDS = keywords.METADATA | keywords.ID | keywords.COORDINATE | _CALENDAR_KEYWORDS


def is_wide_layout(sheet: Sheet, unassigned: list[int], options: ReadOptions) -> bool:
    """Return whether a sheet with no id column has a column per sensor rather than per quantity.

    Raise CarpoolError if the titles are ambiguous.
    """
    if options.layout or options.value or options.sensor or options.sensor_id:
        return options.layout == "wide"
    titles = sheet.get_titles(find_wide_columns(sheet, unassigned))
    if any(has_keyword(title, keywords.QUANTITY) for title in titles):
        # Beside a measure, "report id" is neither a sensor nor a second measure.
        titles = [
            t for t in titles if has_keyword(t, keywords.QUANTITY) or keywords.split_words(t)[-1:] not in _ID_SUFFIXES
        ]
    quantities = [title for title in titles if has_keyword(title, keywords.QUANTITY | keywords.METADATA)]
    if len(quantities) <= len(titles) / 5 and not any(has_only_keywords(q, keywords.QUANTITY) for q in quantities):
        return True
    if len(quantities) == len(titles):
        return len(titles) > 1 and _has_common_stem(titles)
    if not _can_be_sensors(titles):
        return False
    raise ReadQuestionError(
        f"In {sheet.name}, columns such as {format_quoted_list(titles[:3])} may be sensors, or measures of one sensor",
        "Pass --layout wide for the first, or name the column of readings with --value",
        value=titles,
        layout=["wide"],
    )


def find_wide_columns(sheet: Sheet, unassigned: list[int]) -> list[int]:
    """Return the numeric columns whose titles are not metadata, ids, coordinates, dates or totals."""
    excluded = _NON_READING_KEYWORDS | {"0"}

    def is_sensor(title: str) -> bool:
        return title == "0" or not (title == "" or has_only_keywords(title, excluded) or keywords.is_total(title))

    return [column for column in unassigned if sheet.can_be_numeric(column) and is_sensor(sheet.header[column])]


def find_value_column(sheet: Sheet, unassigned: list[int], options: ReadOptions, *, can_be_wide: bool = False) -> int:
    """Return the column that holds the readings. Raise CarpoolError unless there is exactly one."""
    if options.value:
        column, *extra_columns = sheet.resolve_columns(options.value, "--value")
        if extra_columns:
            raise CarpoolError("--value names more than one column", "Name the one that holds the readings")
        return column

    def is_value_title(title: str) -> bool:
        if keywords.split_words(title)[-1:] == ("id",):
            return False
        if has_keyword(title, keywords.QUANTITY):
            return not has_keyword(title, keywords.METADATA - {"unit", "units", "lanes"})
        return bool(title) and not has_keyword(title, _NON_READING_KEYWORDS)

    numeric = [column for column in unassigned if sheet.column_types[column] == "number"]
    sparse = [c for c in unassigned if c not in numeric and sheet.has_keyword(c, keywords.QUANTITY)]
    candidates = [c for c in numeric + sparse if sheet.can_be_numeric(c) and is_value_title(sheet.header[c])]
    quantities = [column for column in candidates if sheet.has_keyword(column, keywords.QUANTITY)]
    matching = [c for c in quantities if keywords.detect_measure(sheet.header[c]) in (options.measure, None)]
    selected = (options.measure and matching) or quantities or candidates
    if len(selected) == 1:
        return selected[0]
    can_be_wide = can_be_wide and _can_be_sensors(sheet.get_titles(numeric))
    if not selected:
        raise ReadQuestionError(
            f"{sheet.name} has no column of readings among {sheet.format_header()}",
            "If a column holds counts or speeds, name it with --value; "
            "if there is a row per vehicle, convert it to counts per interval",
            value=sheet.get_titles(numeric),
        )
    raise ReadQuestionError(
        f"In {sheet.name}, any of {format_quoted_list(sheet.get_titles(selected), 8)} may hold the readings",
        "Pass --value COLUMN" + (", or --layout wide if each column is a sensor" if can_be_wide else ""),
        value=sheet.get_titles(selected),
        **({"layout": ["wide"]} if can_be_wide else {}),
    )


def reject_vehicle_rows(sheet: Sheet, columns: list[int]) -> None:
    """Raise CarpoolError if one of `columns` identifies a vehicle, so that rows are not readings of an interval."""
    vehicle_words = keywords.VEHICLE - {"device", "unit"} | {"veh"}
    for column in columns:
        words = set(keywords.split_words(title := sheet.header[column]))
        if not (words & vehicle_words and words <= vehicle_words | keywords.ID):
            continue
        # "Vehicle number" may also be a count, whose values repeat, and "vehicle" a class.
        is_unique = words & keywords.ID and len(sheet.encode_column(column).texts) > max(50, 0.9 * sheet.height)
        is_named = sheet.column_types[column] == "text" and any(char.isdecimal() for char in sheet.samples[column][0])
        if "id" in words or is_unique or (is_named and has_coordinate_columns(sheet.header)):
            raise CarpoolError(f"In {sheet.name}, {quote_text(title)} shows a row per vehicle", VEHICLE_ROWS_REMEDY)


def _can_be_sensors(titles: list[str]) -> bool:
    """Return whether `titles` could each name a sensor; a bare "speed" or a mix of measures rules it out."""
    measures = set(map(keywords.detect_measure, titles)) - {None}
    return len(measures) < 2 and not any(has_only_keywords(title, keywords.QUANTITY) for title in titles)


def _has_common_stem(titles: list[str]) -> bool:
    """True for "flow_1" and "flow_2"; False for "flow" and "speed", or "min speed" and "max speed"."""
    word_lists = [keywords.split_words(title) for title in titles]
    stems = {tuple(word for word in words if not word.isdecimal() and len(word) > 1) for words in word_lists}
    return len(stems) == 1 and len(set(map(len, word_lists))) == 1
