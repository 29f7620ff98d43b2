"""The upload pages' form fields for the read options, and messages that name those fields."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from carpool_core.common.serialization import format_validation_errors
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.options import ReadOptions


class OptionField(NamedTuple):
    """A text field with a `placeholder`, or a selection if it has `choices`, which map values to labels."""

    label: str
    placeholder: str = ""
    choices: Mapping[str, str] = {}


# Keyed by the ReadOptions field.
OPTION_FIELDS = {
    "measure": OptionField("The readings are", choices={"flow": "flow: counts of vehicles", "speed": "speed"}),
    "timezone": OptionField("Time zone", "such as Europe/Berlin"),
    "unit": OptionField("Unit", "km/h, mph, m/s, vehicles/h"),
    "value": OptionField("Column of readings"),
    "sensor": OptionField("Column of sensor ids"),
    "time": OptionField("Column of times"),
    "columns": OptionField("Column names, in order", "such as time,sensor,_,flow"),
    "timestamps": OptionField(
        "A time marks", choices={"start": "the start of its interval", "end": "the end of its interval"}
    ),
    "date_order": OptionField(
        "Order of a date", choices={"day-first": "day first", "month-first": "month first", "year-first": "year first"}
    ),
    "decimal": OptionField("Decimal mark", choices={"point": "point", "comma": "comma"}),
    "layout": OptionField(
        "Layout",
        choices={"long": "a row per reading", "wide": "a column per sensor", "daily": "a row per sensor and day"},
    ),
    "duplicates": OptionField(
        "Of two values, keep",
        choices={"first": "the first", "last": "the last", "mean": "their mean", "sum": "their sum", "drop": "neither"},
    ),
    "sheet": OptionField("Sheet", "its name, or all"),
    "sensor_id": OptionField("The file's one sensor"),
    "interval": OptionField("Minutes between readings"),
    "error_codes": OptionField("Codes for no reading", "such as 255 9999"),
    "encoding": OptionField("Encoding", "such as cp1252"),
}
# These options may name two columns; the second has a field with this suffix.
JOINED_OPTIONS, SECOND_COLUMN_SUFFIX = ("sensor", "time"), "_second"

_LABELS_BY_FLAG = {name.replace("_", "-"): field.label for name, field in OPTION_FIELDS.items()}
_LABELS_BY_FLAG |= {"error-code": OPTION_FIELDS["error_codes"].label, "sensors": "Positions", "dataset": "Dataset"}


def parse_read_options(answers: Mapping[str, str]) -> ReadOptions:
    """Return the options in the text fields `answers`. Raise CarpoolError if one is invalid."""
    options: dict[str, object] = {name: text for name, text in answers.items() if text}
    try:
        return TypeAdapter(ReadOptions).validate_python(options | {"error_codes": answers["error_codes"].split()})
    except ValidationError as error:
        raise CarpoolError(f"An option is wrong ({format_validation_errors(error)[0]})", "Correct it") from None


def replace_flags(message: str) -> str:
    """Return `message` with each command-line flag replaced by the label of its field."""

    def format_label(match: re.Match[str]) -> str:
        verb = {"Pass ": "Set ", "pass ": "set "}.get(match["verb"], "")
        label = _LABELS_BY_FLAG.get(match["flag"])
        return f"{verb}“{label}”" if label else match[0]

    return re.sub(r"(?P<verb>[Pp]ass )?(?<![\w-])--(?P<flag>[a-z-]+)(?: [A-Z+]{2,}\b)?", format_label, message)
