"""Conversions between epoch seconds and local time, and the weekday and day type of a local time."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from carpool_core.common.arrays import IntArray
from carpool_core.errors import CarpoolError

if TYPE_CHECKING:
    import pandas as pd

HOUR = 3600
DAY = 24 * HOUR
DAY_TYPE_COUNT = 3
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SECOND = timedelta(seconds=1)


def get_timezone(name: str) -> ZoneInfo:
    """Return the IANA time zone `name`; raise CarpoolError if it is unknown."""
    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        remedy = "Give --timezone an IANA name, such as Europe/Berlin"
        raise CarpoolError(f"There is no time zone called {name!r}", remedy) from None


def to_seconds(timestamp: datetime, timezone: str | None) -> int:
    """Return `timestamp` as epoch seconds, reading a naive one in `timezone`.

    If `timezone` is None, any UTC offset is ignored and the written time is treated as UTC.
    """
    if timezone is None:
        timestamp = timestamp.replace(tzinfo=UTC)
    elif timestamp.tzinfo is None:
        timestamp = timestamp.replace(tzinfo=get_timezone(timezone))
    return (timestamp - _EPOCH) // _SECOND


def to_datetime(seconds: int, timezone: str | None) -> datetime:
    """Return epoch `seconds` as a datetime in `timezone`, or as a naive one if that is None."""
    timestamp = _EPOCH + timedelta(seconds=int(seconds))
    return timestamp.replace(tzinfo=None) if timezone is None else timestamp.astimezone(get_timezone(timezone))


def to_datetime_index(times: IntArray, timezone: str | None) -> pd.DatetimeIndex:
    """Convert an array of epoch seconds as `to_datetime` converts one value."""
    import pandas as pd  # Slow to import, and `site serve` never calls this function.

    index = pd.DatetimeIndex(np.asarray(times).astype("datetime64[s]")).as_unit("us")
    return index if timezone is None else index.tz_localize("UTC").tz_convert(get_timezone(timezone))


def to_local_seconds(times: IntArray, timezone: str | None) -> IntArray:
    """Return `times` plus their UTC offsets, for computing the local time of day and day of week."""
    if timezone is None:
        return times
    # UTC offsets change only on a quarter hour, so one lookup covers 900 seconds.
    quarters, quarter_indices = np.unique(times // 900, return_inverse=True)
    zone_info = get_timezone(timezone)
    offsets = [datetime.fromtimestamp(quarter * 900, zone_info).utcoffset() for quarter in quarters.tolist()]
    return times + np.array(offsets, dtype="timedelta64[s]").astype(np.int64)[quarter_indices]


def get_weekday(local_times: IntArray) -> IntArray:
    """Return the weekday of each timestamp, from 0 (Monday) to 6."""
    return (local_times // DAY + 3) % 7


def get_day_type(local_times: IntArray) -> IntArray:
    """Return 0 for Monday to Friday, 1 for Saturday and 2 for Sunday."""
    return np.maximum(get_weekday(local_times) - 4, 0)
