"""Progress of large messages, so that a slow link causes neither a timeout nor a duplicate upload. No I/O."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from carpool_core.transport.messages import Message

LARGE_TRANSFER_BYTES = 128_000  # a second at 1 Mbit/s
SLOW_TRANSFER_SECONDS = 1.0
_MAX_HOLDOFF_SECONDS = 5.0
_MAX_TRACKED_TRANSFERS = 4096


class UploadKey(NamedTuple):
    """Identifies a large message. It has no hash, because a repeated response may be encrypted anew."""

    recipient: str
    study: str
    kind: int
    round: int
    size: int


class TransferProgress(Message, kind=9, transient=True):
    """Tells a peer that a slow upload to it, or a slow download from it, is under way."""


@dataclass
class _Transfer:
    progress_at: float
    reported_at: float


class TransferTracker:
    """One party's recent uploads, and the time of the latest progress with each peer in each study."""

    def __init__(self) -> None:
        self._holdoff_ends_at: dict[UploadKey, float] = {}
        self._transfers: dict[tuple[str, str], _Transfer] = {}  # by (peer, study)
        self.is_uplink_slow = False  # whether the latest upload took over `SLOW_TRANSFER_SECONDS`

    def is_duplicate(self, key: UploadKey) -> bool:
        """Return whether upload `key` is running, or ended too recently for the recipient to have missed it.

        Requests that were repeated during an upload are handled just after it, and must not restart it.
        """
        return time.monotonic() < self._holdoff_ends_at.get(key, 0)

    @contextmanager
    def track_upload(self, key: UploadKey) -> Iterator[None]:
        """Make `key` a duplicate during the block, and for as long again, up to `_MAX_HOLDOFF_SECONDS`."""
        started_at = time.monotonic()
        self._holdoff_ends_at = {other: end for other, end in self._holdoff_ends_at.items() if end > started_at}
        self._holdoff_ends_at[key] = math.inf
        try:
            yield
        finally:
            duration = time.monotonic() - started_at
            self._holdoff_ends_at[key] = time.monotonic() + min(duration, _MAX_HOLDOFF_SECONDS)
            self.is_uplink_slow = duration > SLOW_TRANSFER_SECONDS

    def start_transfer(self, peer: str, study: str) -> None:
        """Record that a large message has just started to pass between this party and `peer`."""
        self.end_transfer(peer, study)
        self._transfers[peer, study] = _Transfer(time.monotonic(), time.monotonic())
        if len(self._transfers) > _MAX_TRACKED_TRANSFERS:  # the peer chooses `study`
            del self._transfers[next(iter(self._transfers))]

    def record_progress(self, peer: str, study: str) -> bool:
        """Record that a part has passed. Return True once in each `SLOW_TRANSFER_SECONDS` of the transfer."""
        if (transfer := self._transfers.get((peer, study))) is None:
            self.start_transfer(peer, study)
            return False
        transfer.progress_at = time.monotonic()
        if is_report_due := transfer.progress_at - transfer.reported_at > SLOW_TRANSFER_SECONDS:
            transfer.reported_at = transfer.progress_at
        return is_report_due

    def end_transfer(self, peer: str, study: str) -> None:
        """Record that a large message from `peer` is complete."""
        self._transfers.pop((peer, study), None)

    def get_idle_seconds(self, peer: str, study: str) -> float:
        """Return the time since a transfer with `peer` last progressed, or infinity if there is none."""
        transfer = self._transfers.get((peer, study))
        return time.monotonic() - transfer.progress_at if transfer else math.inf
