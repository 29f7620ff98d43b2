"""HTML for a result's `_repr_html_`. All text is escaped, since it may come from another party."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from carpool_core.reporting.templates import render_fragment

if TYPE_CHECKING:
    import pandas as pd

MAX_TABLE_ROWS = 60


def render_result(
    title: str, lines: Iterable[str] = (), tables: Iterable[pd.DataFrame] = (), code: Mapping[str, str] | None = None
) -> str:
    """Return `title`, the nonempty `lines`, the first rows of each nonempty table, and `code` blocks by caption."""
    cells = [
        (list(head.columns), head.map(_format_cell).mask(head.isna(), "").to_numpy().tolist(), len(table) - len(head))
        for table in tables
        if not (head := table.head(MAX_TABLE_ROWS).astype(object)).empty
    ]
    return str(render_fragment("notebook.html", title=title, lines=filter(None, lines), tables=cells, code=code or {}))


def _format_cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
