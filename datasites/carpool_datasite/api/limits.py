"""Size, rate and connection limits of the read-only API."""

from typing import NamedTuple

from carpool_datasite.http_server.rate_limit import RateLimit


class ApiLimits(NamedTuple):
    """Limits that the API enforces; `timeout_seconds` applies per request."""

    max_query_bytes: int = 16_000
    max_cache_bytes: int = 64_000_000
    timeout_seconds: float = 120
    max_connections: int = 128
    request_rate: RateLimit = RateLimit(6000, 1000)  # per token
    uncached_rate: RateLimit = RateLimit(600, 100)  # per token, for forecasts and metrics that must be computed
    unknown_token_rate: RateLimit = RateLimit(60, 20)  # per client address
