"""Terminal output: results to stdout and progress to stderr, with control characters escaped."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import typer

from carpool_core.common.text import escape_control_characters

if TYPE_CHECKING:
    from rich.console import Console

    from carpool_core.forecasting.metrics import ErrorMetrics

_COLUMN_GAP = "   "


def create_console(*, stderr: bool = False) -> Console:
    """Return a Rich console with markup disabled, 200 columns wide unless the stream is a TTY."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else 200, markup=False, highlight=False, emoji=False)


def print_result(*lines: str) -> None:
    """Print each of `lines`, escaped, to stdout."""
    for line in lines:
        typer.echo(escape_control_characters(line))


def print_status_line(text: str) -> None:
    """Print one escaped line of progress or advice to stderr."""
    typer.echo(escape_control_characters(text), err=True)


def print_notes(notes: Iterable[str]) -> None:
    """Print `notes`, escaped, to stderr as a bulleted list."""
    for note in notes:
        print_status_line(f"- {note}")


def print_json(value: object) -> None:
    """Print `value` as indented JSON, converting unsupported types with `str`."""
    typer.echo(json.dumps(value, indent=2, default=str, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], numeric_columns: Sequence[str] = ()) -> None:
    """Print a table with `numeric_columns` aligned right. Rich's tables take a second for 2,000 rows."""
    from rich.cells import cell_len

    table = [["" if cell is None else escape_control_characters(str(cell)) for cell in row] for row in (columns, *rows)]
    widths = [max(map(cell_len, cells)) for cells in zip_longest(*table, fillvalue="")]
    if sys.stdout.isatty():  # wrap long cells within their column, so that they cannot spoof another row
        max_width = max(shutil.get_terminal_size().columns - len(_COLUMN_GAP) * (len(widths) - 1), len(widths))
        while sum(widths) > max_width:
            widths[widths.index(max(widths))] -= 1

    def pad_cell(cell: str, column: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if column in numeric_columns else cell + padding

    def format_row(row: list[str]) -> str:
        cells = zip(row, widths, strict=False)
        wrapped = ([cell] if cell_len(cell) <= width else _wrap_text(cell, width) for cell, width in cells)
        lines = zip_longest(*wrapped, fillvalue="")
        return "\n".join(
            _COLUMN_GAP.join(map(pad_cell, line, columns, widths, strict=False)).rstrip() for line in lines
        )

    header, *body = map(format_row, table)
    separator = "-" * (sum(widths) + len(_COLUMN_GAP) * (len(widths) - 1))
    typer.echo("\n".join([typer.style(header, bold=True), separator, *body]))


def _wrap_text(text: str, width: int) -> list[str]:
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(create_console(), width, overflow="fold")]


def print_pairs(pairs: Iterable[tuple[str, str]]) -> None:
    """Print (label, text) pairs in two columns, wrapping the text within its column."""
    escaped = [(escape_control_characters(label), escape_control_characters(text)) for label, text in pairs]
    indent = max((len(label) for label, _ in escaped), default=0) + 2
    width = max(min(create_console().width, 120) - indent, 20)
    for label, text in escaped:
        for line in textwrap.wrap(text, width, break_on_hyphens=False) or [""]:
            typer.echo(typer.style(label.ljust(indent), bold=True) + line)
            label = ""


def print_code(title: str, code: str, language: str) -> None:
    """Print highlighted, numbered `code`. Long lines wrap, so that no code is hidden off screen."""
    from rich.syntax import Syntax

    print_result(f"--- {title}")
    escaped = escape_control_characters(code.rstrip("\n"), allowed="\n\t")
    create_console().print(Syntax(escaped, language, theme="ansi_light", line_numbers=True, word_wrap=True))


def print_error_metrics(errors: Mapping[str, ErrorMetrics]) -> None:
    """Print a table of MAE, RMSE and MAPE with a row per model in `errors`."""
    from carpool_core.forecasting.metrics import MODEL_LABELS

    def format_cell(value: float | None, template: str = "{:.3f}") -> str:
        return "-" if value is None else template.format(value)

    rows = [
        (label, format_cell(metrics.mae), format_cell(metrics.rmse), format_cell(metrics.mape, "{:.1f}%"))
        for model, label in MODEL_LABELS.items()
        if (metrics := errors.get(model))
    ]
    print_table(["test error", "MAE", "RMSE", "MAPE"], rows, numeric_columns=["MAE", "RMSE", "MAPE"])
