"""A limit on the rate of requests from each sender."""

import time
from collections.abc import Callable
from dataclasses import dataclass

_MAX_SENDERS = 100_000


@dataclass(frozen=True)
class RateLimit:
    """Sustained requests per minute, and the number allowed without delay."""

    per_minute: int
    burst: int


class RateLimiter:
    """Token bucket per sender, stored as the time at which it is full again (GCRA)."""

    def __init__(self, rate: RateLimit, clock: Callable[[], float] = time.monotonic) -> None:
        self._interval = 60 / rate.per_minute
        self._burst_tolerance = self._interval * (rate.burst - 1)
        self._clock = clock
        self._full_at: dict[str, float] = {}

    def get_retry_delay(self, sender: str) -> float:
        """Return the seconds until `sender` may send another request, or 0 if it may now."""
        return max(0, self._full_at.get(sender, 0) - self._burst_tolerance - self._clock())

    def record_request(self, sender: str) -> None:
        """Take one token from the bucket of `sender`."""
        self._full_at[sender] = max(self._full_at.pop(sender, 0), self._clock()) + self._interval
        if len(self._full_at) > _MAX_SENDERS:
            del self._full_at[next(iter(self._full_at))]  # evict the least recently active sender
