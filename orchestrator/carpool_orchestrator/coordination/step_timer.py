"""The timeout of one protocol step, which restarts while a site's transfer progresses."""

import time
from collections.abc import Iterable

from carpool_core.transport.transfers import TransferTracker

# Bounds the delay that one site can cause by sending chunks of a message that it never completes.
MAX_TIMEOUT_MULTIPLE = 30


class StepTimer:
    """Starts when created. `timeout` is the longest time, in seconds, without progress from a pending site."""

    def __init__(self, transfers: TransferTracker, study: str, timeout: float) -> None:
        self._transfers, self._study, self._timeout = transfers, study, timeout
        self._deadline = time.monotonic() + timeout
        self._max_deadline = time.monotonic() + MAX_TIMEOUT_MULTIPLE * timeout

    def get_remaining_seconds(self, pending_sites: Iterable[str]) -> float:
        """Return the time until the step times out, after extending it for the progress of `pending_sites`."""
        now = time.monotonic()
        deadlines = (
            now + self._timeout - self._transfers.get_idle_seconds(site, self._study) for site in pending_sites
        )
        self._deadline = min(max([self._deadline, *deadlines]), self._max_deadline)
        return self._deadline - now

    def list_idle_sites(self, sites: Iterable[str], seconds: float) -> list[str]:
        """Return those of `sites` with no transfer that has progressed in the last `seconds`."""
        return [site for site in sites if self._transfers.get_idle_seconds(site, self._study) >= seconds]
