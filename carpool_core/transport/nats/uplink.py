"""An estimate of how much a party can send to its server at once. No I/O."""

import math

from carpool_core.transport.transfers import LARGE_TRANSFER_BYTES

_MAX_BURST_BYTES = 8_000_000
_MAX_EXTRAPOLATION = 32  # a traffic shaper lets a small upload through faster than a large one


class UplinkEstimator:
    """`burst_bytes` is what the link carries in two round trips, judged by the latest upload."""

    def __init__(self) -> None:
        self._round_trip_seconds = math.inf
        self.burst_bytes = LARGE_TRANSFER_BYTES

    def record_request(self, seconds: float) -> None:
        """Record the duration of a request. The shortest is taken as the round-trip time."""
        self._round_trip_seconds = min(self._round_trip_seconds, seconds)

    def record_upload(self, byte_count: int, seconds: float) -> None:
        """Record that the server confirmed `byte_count` bytes `seconds` after they were written."""
        self.record_request(seconds)
        burst_seconds = 2 * self._round_trip_seconds
        transmission_seconds = max(seconds - self._round_trip_seconds, burst_seconds / _MAX_EXTRAPOLATION)
        burst_bytes = int(byte_count * burst_seconds / transmission_seconds)
        self.burst_bytes = min(max(burst_bytes, LARGE_TRANSFER_BYTES), _MAX_BURST_BYTES)
