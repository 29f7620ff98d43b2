"""Import notes, and the quoting of file content in notes and error messages."""

from collections.abc import Iterable

from carpool_core.common.text import format_count, format_list

VEHICLE_ROWS_REMEDY = (
    "Convert it to each sensor's count or mean speed per interval, such as 15 minutes; "
    "for GPS points, use `carpool site add-points`"
)


class DropNote(str):
    """A note that reports dropped readings. The last one explains an import that retains no reading."""


def report_dropped(notes: list[str], count: int, noun: str, reason: str, source: str = "") -> None:
    """Append a DropNote for `count` items unless it is 0. `source` is the file that they came from."""
    if count:
        prefix = f"{source}: dropped" if source else "Dropped"
        notes.append(DropNote(f"{prefix} {format_count(count, noun)} {reason}"))


def quote_text(text: str) -> str:
    """Return the repr of `text`, truncated to 60 characters; control characters are escaped."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def format_quoted_list(texts: Iterable[str], max_items: int = 5) -> str:
    """Quote and join the first `max_items` texts, and append the number of the rest."""
    return format_list(map(quote_text, texts), limit=max_items)
