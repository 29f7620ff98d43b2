"""The Typer options that map to `ReadOptions`, for commands that import files."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from carpool_cli.options import build_option
from carpool_core.timeseries.importers.options import (
    DateOrder,
    DecimalMark,
    Duplicates,
    Layout,
    ReadOptions,
    TimestampMark,
)

type Command = Callable[..., None]


def _build_option(value_type: Any, name: str, help_text: str, metavar: str | None = None) -> Any:
    option = typer.Option(
        name, help=help_text, metavar=metavar, rich_help_panel="Reading the files", show_default=False
    )
    return Annotated[value_type | None, option]


FilesArgument = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", help="CSV, TSV, Excel, Parquet, JSON or zip files, or directories of them."),
]
SensorsOption = Annotated[Path | None, build_option("FILE", "Each sensor's id and position, as a table or GeoJSON.")]

# Keyed by the ReadOptions field that the option sets.
_READ_OPTIONS = {
    "measure": _build_option(Literal["flow", "speed"], "--measure", "What the readings are."),
    "unit": _build_option(str, "--unit", "km/h, mph, m/s, vehicles or vehicles/h.", "UNIT"),
    "value": _build_option(str, "--value", "The column of readings.", "COLUMN"),
    "sensor": _build_option(str, "--sensor", "The column of sensor ids. Join two with +, or say 'filename'.", "COLUMN"),
    "time": _build_option(str, "--time", "The column of times, or DATE+TIME.", "COLUMN"),
    "columns": _build_option(str, "--columns", "Column names for a file with no header; _ skips one.", "NAME,..."),
    "timestamps": _build_option(TimestampMark, "--timestamps", "Which end of its interval a time marks."),
    "timezone": _build_option(str, "--timezone", "The sensors' zone, such as Europe/Berlin.", "ZONE"),
    "date_order": _build_option(DateOrder, "--date-order", "How to read 01/02/2024."),
    "duplicates": _build_option(
        Duplicates, "--duplicates", "What to keep of different values for one sensor and time."
    ),
    "sheet": _build_option(str, "--sheet", "A workbook's sheet, or 'all'.", "NAME"),
    "decimal": _build_option(DecimalMark, "--decimal", "The decimal mark, for numbers like 1,234."),
    "layout": _build_option(Layout, "--layout", "A row per reading, a column per sensor, or a row per sensor and day."),
    "sensor_id": _build_option(str, "--sensor-id", "The one sensor of files that name none.", "ID"),
    "interval": _build_option(float, "--interval", "Where the times do not show it.", "MINUTES"),
    "error_codes": _build_option(
        list[float], "--error-code", "A number that means no reading. Repeat for more.", "NUMBER"
    ),
    "encoding": _build_option(str, "--encoding", "If not UTF-8, such as cp1252.", "NAME"),
}


def with_read_options(*option_names: str) -> Callable[[Command], Command]:
    """Return a decorator that replaces a command's `read` parameter with `option_names` (default: all).

    Typer sees the individual options; the command receives their values as one `ReadOptions`.
    """
    names = option_names or tuple(_READ_OPTIONS)

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            options = {name: value for name in names if (value := arguments.pop(name)) is not None}
            options["error_codes"] = tuple(options.get("error_codes", ()))
            command(read=ReadOptions(**options), **arguments)

        parameters = [parameter for name, parameter in signature(command).parameters.items() if name != "read"]
        for name in names:
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=_READ_OPTIONS[name]))
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        return run_command

    return decorate_command
