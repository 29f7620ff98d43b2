"""Formats numbers, lists and times for display, and escapes untrusted text."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import SupportsInt

MISSING_VALUE = "\N{EN DASH}"
_FORMULA_START_PATTERN = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_INVISIBLE_NAME_PATTERN = re.compile("FILLER$|VARIATION SELECTOR|GRAPHEME JOINER|VOWEL INHERENT|PATTERN BLANK")


def format_number(value: float | None, decimal_places: int = 0) -> str:
    """Format `value` with thousands separators; return MISSING_VALUE if it is None or not finite."""
    return MISSING_VALUE if value is None or not math.isfinite(value) else f"{value:,.{decimal_places}f}"


def format_percent(fraction: float | None, decimal_places: int = 0) -> str:
    """Format `fraction` as a percentage; return MISSING_VALUE if it is None or not finite."""
    return MISSING_VALUE if fraction is None or not math.isfinite(fraction) else f"{fraction:,.{decimal_places}%}"


def format_size(count: float) -> str:
    """Format `count` bytes in decimal units, such as "312 kB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:,.{1 if count < 99.95 and unit != 'bytes' else 0}f} {unit}"


def format_count(count: SupportsInt, singular: str, plural: str | None = None) -> str:
    """Format `count` with its noun, such as "2 sites"; `plural` defaults to `singular` + "s"."""
    return f"{int(count):,} {singular if count == 1 else plural or singular + 's'}"


def format_duration(seconds: int) -> str:
    """Format `seconds` in the largest unit that divides it exactly, such as "15 minutes"."""
    units = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
    return next(format_count(seconds // length, unit) for unit, length in units.items() if seconds % length == 0)


def format_frequency(seconds: int) -> str:
    """Format an interval as "every 15 minutes" or "every hour"."""
    return f"every {format_duration(seconds).removeprefix('1 ')}"


def format_timestamp(timestamp: datetime | None) -> str:
    """Format `timestamp` to the minute, in UTC if it is aware; return MISSING_VALUE for None."""
    if timestamp is None:
        return MISSING_VALUE
    if timestamp.tzinfo is None:
        return f"{timestamp:%Y-%m-%d %H:%M}"
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_list(items: Iterable[str], default: str = "", conjunction: str = "and", *, limit: int | None = None) -> str:
    """Join `items` as "a, b and c", or return `default` if there are none. Those beyond `limit` become "N more"."""
    texts = list(items)
    if limit is not None and len(texts) > limit:
        texts[limit:] = [f"{len(texts) - limit:,} more"]
    return f"{', '.join(texts[:-1])} {conjunction} {texts[-1]}" if len(texts) > 1 else texts[0] if texts else default


def escape_csv_cell(cell: str) -> str:
    """Escape control characters, and prefix a formula with `'`, also after `;`, on which some spreadsheets split."""
    return _FORMULA_START_PATTERN.sub(r"\1'", escape_control_characters(cell))


def escape_control_characters(text: str, allowed: str = "") -> str:
    """Escape control, bidirectional and invisible characters as `<U+XXXX>`, except those in `allowed`.

    Such characters could disguise text that comes from another party.
    """

    def needs_escape(character: str) -> bool:
        return character not in allowed and (
            not character.isprintable()
            or unicodedata.bidirectional(character) in ("R", "AL", "AN")
            or bool(_INVISIBLE_NAME_PATTERN.search(unicodedata.name(character, "")))
        )

    if text.isascii() and text.isprintable():
        return text
    return "".join(f"<U+{ord(character):04X}>" if needs_escape(character) else character for character in text)
