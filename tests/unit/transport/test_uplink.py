"""The size of a burst follows the link's rate and round-trip time, within its bounds."""

import pytest

from carpool_core.transport.nats.uplink import UplinkEstimator
from carpool_core.transport.transfers import LARGE_TRANSFER_BYTES


@pytest.mark.parametrize(
    ("round_trip_seconds", "byte_count", "bytes_per_second", "expected"),
    [
        (0.1, 400_000, 10**7, 2_000_000),
        (0.001, 400_000, 10**8, 200_000),
        (0.1, 400_000, 20_000, LARGE_TRANSFER_BYTES),
        (0.1, 400_000, 10**9, 8_000_000),
        (0.1, 10_000, 10**9, 320_000),
    ],
)
def test_burst_follows_the_latest_upload(round_trip_seconds, byte_count, bytes_per_second, expected):
    uplink = UplinkEstimator()
    assert uplink.burst_bytes == LARGE_TRANSFER_BYTES
    for seconds in (round_trip_seconds, 5):
        uplink.record_request(seconds)
    uplink.record_upload(10**6, round_trip_seconds + 0.01)
    uplink.record_upload(byte_count, round_trip_seconds + byte_count / bytes_per_second)
    assert uplink.burst_bytes == pytest.approx(expected, rel=1e-4)
