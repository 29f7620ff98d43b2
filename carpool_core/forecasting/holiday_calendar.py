"""Public holidays of a country or subdivision, and the default calendar of a time zone."""

from collections.abc import Iterable
from datetime import date
from functools import cache
from importlib.resources import files

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.common.time import DAY, get_day_type
from carpool_core.errors import CarpoolError

NO_HOLIDAYS = "none"
SUNDAY_TYPE = 2

_EPOCH = date(1970, 1, 1)


def check_holidays(setting: str) -> str:
    """Return `setting` as `data.holidays` spells it. Raise CarpoolError unless it names a calendar or is "none"."""
    if setting.strip().casefold() == NO_HOLIDAYS:
        return NO_HOLIDAYS
    country, separator, subdivision = setting.strip().partition("-")
    code = country.upper() + separator + (subdivision.upper() if len(subdivision) <= 3 else subdivision)
    check_holiday_calendar(code)
    return code


def check_holiday_calendar(code: str) -> None:
    """Raise CarpoolError unless `code` is the exact name of a calendar."""
    _list_holidays(code, ())


def resolve_holidays(setting: str | None, timezone: str | None) -> str | None:
    """Return the calendar that `data.holidays` selects. If it is omitted, that is the country of `timezone`."""
    if setting is not None:
        return None if setting == NO_HOLIDAYS else setting
    return _get_zone_countries().get(timezone) if timezone else None


def describe_holidays(setting: str | None, timezone: str | None) -> str:
    """Return a sentence that says which calendar applies to a dataset in `timezone`, and why."""
    code = resolve_holidays(setting, timezone)
    if setting is not None:
        return f"Using the public holidays of {code}" if code else "Using no public holidays"
    if code:
        return f"Using the public holidays of {code}, the country of {timezone}. Choose others with --holidays"
    return "Using no public holidays: no time zone gives a country. Name one with --holidays, such as PT or AU-VIC"


def find_holidays(code: str | None, local_times: IntArray) -> IntArray:
    """Return the sorted holidays of calendar `code`, as days since 1970, in the years of `local_times` and beside.

    Raise CarpoolError if `code` is unknown.
    """
    if code is None:
        return np.empty(0, np.int64)
    years = np.unique(np.unique(local_times // DAY).astype("datetime64[D]").astype("datetime64[Y]")).astype(np.int64)
    years = np.unique(np.clip(_EPOCH.year + years[:, None] + [-1, 0, 1], date.min.year, date.max.year))
    return np.array(sorted((day - _EPOCH).days for day in _list_holidays(code, years.tolist())), np.int64)


def get_calendar_day_type(local_times: IntArray, holidays: IntArray) -> IntArray:
    """Return `get_day_type` of `local_times`, with each of the days `holidays` as a Sunday."""
    return np.where(np.isin(local_times // DAY, holidays), SUNDAY_TYPE, get_day_type(local_times))


def _list_holidays(code: str, years: Iterable[int]) -> list[date]:
    import holidays  # slow to import

    country, _, subdivision = code.partition("-")
    try:
        return list(holidays.country_holidays(country, subdivision or None, years))
    except NotImplementedError:
        subdivisions = holidays.list_supported_countries().get(country)
        remedy = 'Give an ISO 3166 country code, alone (PT) or with a subdivision (AU-VIC), or "none"'
        if subdivisions is not None:
            remedy = "Choose from " + ", ".join([country, *(f"{country}-{name}" for name in subdivisions)])
        raise CarpoolError(f"There is no holiday calendar called {code!r:.60}", remedy) from None


@cache
def _get_zone_countries() -> dict[str, str]:
    """Return the country of each time zone that has one with a holiday calendar."""
    from holidays.registry import COUNTRIES

    supported = {names[1] for names in COUNTRIES.values()}
    lines = files("tzdata").joinpath("zoneinfo", "zone.tab").read_text(encoding="utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return {zone: country for country, _, zone, *_ in rows if country in supported}
