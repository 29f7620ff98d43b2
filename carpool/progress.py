"""Progress of long calls and commands: a bar in a notebook or a terminal, and otherwise a line per change."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from carpool_core.common.text import escape_control_characters

type ProgressCallback = Callable[[Progress], None]
type ProgressReporter = Callable[[str, int, int | None, float | None], None]

_NOTEBOOK_BAR_WIDTH = 24


class Progress(NamedTuple):
    """A progress update: the current activity, completed rounds and the latest validation error."""

    doing: str
    round: int = 0
    rounds: int | None = None  # maximum number of rounds
    validation_error: float | None = None


def print_note(text: str) -> None:
    """Print one escaped line of progress or advice to stderr."""
    sys.stderr.write(escape_control_characters(text) + "\n")


@contextmanager
def open_progress_bar() -> Iterator[ProgressReporter]:
    """Yield a reporter that takes the fields of Progress and writes to stderr."""
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
    columns = (progress.BarColumn(24), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    description = progress.TextColumn("{task.description}", markup=False)
    is_terminal = sys.stderr.isatty() and not console.is_jupyter  # Rich needs ipywidgets in a notebook
    bar = progress.Progress(*columns, description, console=console, transient=True)
    task, last_line, line_width = bar.add_task("", total=None), "", 0

    def report_progress(activity: str, completed: int, total: int | None, error: float | None) -> None:
        nonlocal last_line, line_width
        text = escape_control_characters(activity) + (
            "" if error is None else f", validation error {error:.3f} (private copies)"
        )
        bar.update(task, description=text, completed=completed, total=total)
        if is_terminal or last_line == (last_line := f"[{completed}/{total}] {text}" if total else text):
            return
        if console.is_jupyter:
            filled = "█" * (_NOTEBOOK_BAR_WIDTH * completed // total if total else 0)
            line_width = max(line_width, len(last_line))
            sys.stderr.write(f"\r{filled:░<{_NOTEBOOK_BAR_WIDTH}} {last_line:<{line_width}}")
        else:
            print_note(last_line)

    if is_terminal:
        bar.start()
    try:
        yield report_progress
    finally:
        if is_terminal:
            bar.stop()
        elif line_width:
            sys.stderr.write("\n")


@contextmanager
def open_progress_callback(watch: ProgressCallback | None) -> Iterator[ProgressCallback]:
    """Yield `watch`, or a callback that shows a progress bar if `watch` is None."""
    if watch:
        yield watch
        return
    with open_progress_bar() as report_progress:
        yield lambda update: report_progress(*update)
