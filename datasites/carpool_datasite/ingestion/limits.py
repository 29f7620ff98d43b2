"""Size, rate and connection limits of the ingestion API."""

from typing import NamedTuple

from carpool_datasite.http_server.rate_limit import RateLimit


class IngestionLimits(NamedTuple):
    """Limits that the ingestion server enforces; `timeout_seconds` applies per request."""

    max_body_bytes: int = 2_000_000
    timeout_seconds: float = 60
    max_connections: int = 512
    batch_rate: RateLimit = RateLimit(600, 100)  # per device
    unknown_token_rate: RateLimit = RateLimit(60, 20)  # per client address
