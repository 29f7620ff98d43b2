"""Detection of clock jumps, so that a wrong date cannot make retention erase readings."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.text import format_timestamp

CLOCK_TOLERANCE = timedelta(minutes=10)  # between a check and its entry, or for a clock correction
MAX_CLOCK_JUMP = timedelta(days=3)  # longer than a weekend with the machine off
_SAVE_INTERVAL = timedelta(hours=1)

_log = logging.getLogger(__name__)


class _TrustedTime(FrozenModel):
    version: Literal[1] = 1
    time: AwareDatetime


class ClockMonitor:
    """The latest time that the clock reached in steps of at most MAX_CLOCK_JUMP, or that the owner confirmed.

    It is stored at `path`. Until that file exists, it is the time of the log's last entry.
    """

    def __init__(self, path: Path, get_last_entry_time: Callable[[], datetime]) -> None:
        self._path, self._get_last_entry_time = path, get_last_entry_time
        self._cached_time: datetime | None = None
        self._has_warned = False

    def record_time(self, now: datetime, last_entry_time: datetime) -> datetime:
        """Advance the trusted time to `now` unless that is a jump, and return the trusted time."""
        if self._cached_time and timedelta() <= now - self._cached_time < _SAVE_INTERVAL:
            return now
        stored = _TrustedTime.load_optional(self._path)
        trusted = stored.time if stored else last_entry_time
        if abs(now - trusted) > MAX_CLOCK_JUMP:
            if stored is None:
                self._save(trusted)
            return trusted
        if now - trusted >= _SAVE_INTERVAL:
            self._save(trusted := now)
        self._cached_time = trusted
        return now

    def find_jump(self) -> datetime | None:
        """Return the trusted time if the clock is more than MAX_CLOCK_JUMP from it, or else None."""
        now = datetime.now(UTC)
        trusted = self.record_time(now, self._get_last_entry_time())
        return None if trusted == now else trusted

    def get_trusted_time(self) -> datetime:
        """Return the present, or after a jump the earlier of it and the trusted time. Warn once of each jump."""
        now, trusted = datetime.now(UTC), self.find_jump()
        if trusted and not self._has_warned:
            _log.warning(
                "The clock says %s, and this home was last in use at %s, so no more readings expire. "
                "Correct the clock or, if it is right, run `carpool confirm-clock`.",
                *map(format_timestamp, (now, trusted)),
            )
        self._has_warned = trusted is not None
        return min(now, trusted or now)

    def trust_clock(self) -> None:
        """Make the present the trusted time."""
        self._save(datetime.now(UTC))

    def _save(self, time: datetime) -> None:
        _TrustedTime(time=time).save(self._path)
        self._cached_time = None
