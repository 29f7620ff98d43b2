"""The latest time that a log has shown, below which no later action is evaluated."""

from datetime import UTC, datetime, timedelta

from carpool_auditor.log.parser import LogEntry
from carpool_core.identity.audit_events import ClockSetBack
from carpool_core.identity.clock_monitor import CLOCK_TOLERANCE, MAX_CLOCK_JUMP

__all__ = ["CLOCK_TOLERANCE", "LogClock"]


class LogClock:
    """Tracks `latest_time`, so that setting a clock back cannot bypass a study's expiry.

    A declared correction may undo the last forward jump. That gives a dishonest owner nothing: the same dates
    result from never letting the clock jump.
    """

    def __init__(self) -> None:
        self.latest_time = datetime.min.replace(tzinfo=UTC) + CLOCK_TOLERANCE
        # The time before the last jump of each size, since a wrong clock may stay in use for days.
        self._times_before_jump: dict[timedelta, datetime] = {}

    def add_entry(self, entry: LogEntry) -> None:
        """Advance to the time of `entry`, or return to it if it declares the correction of a jump."""
        if isinstance(entry.event, ClockSetBack):
            if any(entry.time + CLOCK_TOLERANCE >= time for time in self._times_before_jump.values()):
                self.latest_time = min(self.latest_time, entry.time)
        elif entry.index:
            for size in (CLOCK_TOLERANCE, MAX_CLOCK_JUMP):
                if entry.time - self.latest_time > size:
                    self._times_before_jump[size] = self.latest_time
        self.latest_time = max(self.latest_time, entry.time)
