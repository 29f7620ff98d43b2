"""Parsing of dates and times of day in any supported format."""

import re
from datetime import date
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from carpool_core.timeseries.importers.inference.keywords import split_words
from carpool_core.timeseries.importers.options import DateOrder

DATE_ORDERS: tuple[DateOrder, ...] = ("day-first", "month-first", "year-first")
# Splits a timestamp into date and time. Must be valid in both `re` and Arrow's RE2.
_DATE_TIME_PATTERN = r"^(?P<date>.*?)(?:^|[T_\s,-]+)(?P<clock>\d{1,2}(?::\d\d|h\d\d|h$|\s?[AaPp]\.?[Mm]\b).*)$"
# The same for 20240131T0815 and 31.01.2024 08.15, where only the preceding date identifies the time.
_COMPACT_DATE_TIME_PATTERN = (
    r"^(?P<date>\d{8}|\d{1,4}[-./]\d{1,2}[-./]\d{1,4})[T_\s]+"
    r"(?P<clock>\d{1,2}(?:\.?\d\d){0,2}(?:Z|[-+][\d:]+)?)$"
)
# Rewrites "08:15 31/01/2024" and "Wed Jan 31 08:15:00 2024" to end with the time.
_TIME_LAST_SUBSTITUTION = (
    r"^(\D*\d{1,2} |)(\d{1,2}:\d\d(?::\d\d)?(?: [A-Z]{2,4})?),? (\d{4}|\d{1,4}[-./]\d{1,2}[-./]\d{1,4})$",
    r"\1\3 \2",
)

_MONTH_NAMES = (
    "january januar janvier enero gennaio januari",
    "february februar fevrier febrero febbraio februari",
    "march marz mars marzo maart mrz mrt",
    "april avril abril aprile",
    "may mai mayo maggio mei",
    "june juni juin junio giugno",
    "july juli juillet julio luglio",
    "august aout agosto augustus",
    "september septembre septiembre settembre",
    "october oktober octobre octubre ottobre",
    "november novembre noviembre",
    "december dezember decembre diciembre dicembre",
)
_MONTH_BY_NAME = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"
}
_STOP_WORD_PATTERN = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|mo|di|mi|do|fr|sa|so|st|nd|rd|th|of|de|at|[年月日]"
)
# Abbreviations with one offset in the countries that export them. IST and CST are ambiguous.
_UTC_OFFSET_HOURS = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "mez": 1}
_UTC_OFFSET_HOURS |= {"cest": 2, "mesz": 2, "eet": 2, "eest": 3, "aest": 10, "aedt": 11}
_UTC_OFFSET_HOURS |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_TIME_PATTERN = re.compile(
    r"""(?P<hour>\d{1,2}) (?:[:h.]?(?P<minute>\d\d) (?:[:.]?(?P<second>\d\d) (?P<fraction>[.,]\d+)?)? | h)?
        \s* (?:(?P<half>[ap])\.?m\.?|uhr)?
        (?:\s*(?:\s-|\N{EN DASH}|to|bis)\s*\d{1,2}[:.h]\d\d(?::\d\d)?\s*(?:[ap]m)?(?<!\s-\d\d:\d\d))?
        \s* (?P<zone>[a-z]{1,4})?
        \s* (?:(?P<sign>[-+])(?P<hours>\d{1,2}):?(?P<minutes>\d\d)?(?::\d\d)?)?""",
    re.VERBOSE,
)

# "12:00-1:00AM", "7am to 8am", "07-08", "0700-0800" or "_7_00_8_00_am".
_RANGE_END = r"(\d\d?)(?:[:.h_]?(\d\d)(?::\d\d)?)?h?[\s_]*(?:([ap])\.?m?\.?)?"
_RANGE_PATTERN = re.compile(
    rf"\D{{0,12}}{_RANGE_END}[\s_]*(?:[-_ \N{{EN DASH}}]|to|bis)[\s_]*{_RANGE_END}\s*(?:uhr|hrs?)?"
)


class TimeOfDay(NamedTuple):
    """A time in seconds since midnight."""

    seconds: int
    # Seconds ahead of UTC, or None if the text has no offset.
    utc_offset: int | None


@lru_cache(maxsize=2**16)
def parse_date(text: str) -> dict[DateOrder, int]:
    """Return days since 1970 for each order in which `text` is a date; all equal if it is unambiguous."""
    tokens = [word for word in split_words(text[:60]) if not _STOP_WORD_PATTERN.fullmatch(word)]
    numbers = [token for token in tokens if token.isdecimal()]
    names = [token for token in tokens if not token.isdecimal()]
    if is_compact := text.isdecimal() and len(text) in (6, 8):
        numbers = [text[:-4], text[-4:-2], text[-2:]]
    elif len(names) == 1 and len(numbers) == 2 and names[0] in _MONTH_BY_NAME:
        day_of_month, year = reversed(numbers) if len(numbers[0]) == 4 else numbers
        numbers = [year, str(_MONTH_BY_NAME[names[0]]), day_of_month]
    elif names or len(numbers) != 3:
        return {}
    if is_compact or names or len(numbers[0]) == 4:
        return dict.fromkeys(DATE_ORDERS, day) if (day := _to_epoch_day(*numbers)) is not None else {}
    first, second, third = numbers
    days = _to_epoch_day(third, second, first), _to_epoch_day(third, first, second), _to_epoch_day(*numbers)
    return {order: day for order, day in zip(DATE_ORDERS, days, strict=True) if day is not None}


def _to_epoch_day(year: str, month: str, day: str) -> int | None:
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    full_year = int(year) if len(year) == 4 else 1970 + (int(year) - 70) % 100
    try:
        return (date(full_year, int(month), int(day)) - date(1970, 1, 1)).days if 1970 <= full_year < 2200 else None
    except ValueError:
        return None


@lru_cache(maxsize=2**16)
def parse_time_of_day(text: str) -> TimeOfDay | None:
    """Parse a time, or the start of a range such as "8:00 - 8:15"; None if invalid. 24:00 is 86,400 s."""
    if text[:1].isdecimal() and text.lower().endswith(("m", "m.")) and (span := parse_time_range(text)):
        return TimeOfDay(span[0], None)
    match = _TIME_PATTERN.fullmatch(text[:60].lower())
    if not match or (match["zone"] and match["zone"] not in _UTC_OFFSET_HOURS):
        return None
    hour, minute, second = (int(match[group] or 0) for group in ("hour", "minute", "second"))
    if minute > 59 or second > 60 or (match["half"] and hour > 12):
        return None
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "p")
    seconds = hour * 3600 + minute * 60 + second + round(float((match["fraction"] or "0").replace(",", ".")))
    offset = _UTC_OFFSET_HOURS[match["zone"]] * 3600 if match["zone"] else None
    if match["sign"]:
        offset = int(match["sign"] + "1") * (int(match["hours"]) * 3600 + int(match["minutes"] or 0) * 60)
    return TimeOfDay(seconds, offset) if seconds <= 86_400 + 60 else None


def parse_time_range(text: str) -> tuple[int, int] | None:
    """Return the start and the length in seconds of a range of times of day, or None if `text` is not one.

    If only one end has AM or PM, the other is in the half of the day that gives the shorter range.
    """
    if not (match := _RANGE_PATTERN.fullmatch(text[:60].lower())):
        return None
    ends, has_half = [], match[3] or match[6]
    for hour, minute, half in (match.groups()[:3], match.groups()[3:]):
        if int(hour) > (12 if half else 24) or int(minute or 0) > 59:
            return None
        offsets = [12 * (half == "p")] if half else [0, 12]
        hours = [int(hour) % 12 + offset for offset in offsets] if has_half else [int(hour)]
        ends.append([value * 3600 + int(minute or 0) * 60 for value in hours])
    length, start = min(((end - start) % 86_400, start) for start in ends[0] for end in ends[1])
    return start % 86_400, length


def split_timestamp(text: str) -> tuple[str, str]:
    """Return the date text and the time text; either may be empty."""
    text = re.sub(*_TIME_LAST_SUBSTITUTION, text[:100])
    match = re.match(_DATE_TIME_PATTERN, text) or re.match(_COMPACT_DATE_TIME_PATTERN, text)
    return (match["date"], match["clock"]) if match else (text, "")


def split_timestamps(texts: pa.StringArray) -> tuple[pa.StringArray, pa.StringArray]:
    """Vectorized `split_timestamp`; a text with no time gets "0:00"."""
    if not pc.all(pc.string_is_ascii(texts)).as_py():
        texts = pc.utf8_normalize(texts, "NFKC")
    if any(re.match(_TIME_LAST_SUBSTITUTION[0], text) for text in texts[:20].to_pylist()):
        texts = pc.replace_substring_regex(texts, *_TIME_LAST_SUBSTITUTION)
    parts = pc.extract_regex(texts, _DATE_TIME_PATTERN)
    if parts.null_count:
        parts = pc.coalesce(parts, pc.extract_regex(texts, _COMPACT_DATE_TIME_PATTERN))
    return pc.coalesce(pc.struct_field(parts, "date"), texts), pc.struct_field(parts, "clock").fill_null("0:00")


def find_dates(text: str) -> list[str]:
    """Return the substrings that are dates in a title, a header cell or a file name."""
    numeric_pattern = r"\d{1,4}[-./_]\d{1,2}[-./_]\d{1,4}|\d{4} \d\d \d\d|\d{8}"
    text_pattern = r"\d{1,2}\.? \w{3,9} \d{4}|\w{3,9} \d{1,2}, \d{4}"
    return list(filter(parse_date, re.findall(rf"(?<!\d)(?:{numeric_pattern}|{text_pattern})(?!\d)", text[:300])))
