"""Runs the read-only API inside the site's event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from carpool_core.common.task_group import run_in_background
from carpool_core.errors import CarpoolError
from carpool_datasite.api.access import AccessControl
from carpool_datasite.api.app import create_api_app
from carpool_datasite.api.forecast_cache import ForecastCache
from carpool_datasite.api.limits import ApiLimits
from carpool_datasite.api.tokens import TokenStore
from carpool_datasite.api.usage_log import AUDIT_ENTRY_PERIOD, UsageLog
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.http_server.server import serve_app
from carpool_datasite.inference.service import ForecastService
from carpool_datasite.monitoring.heartbeat import HeartbeatWriter
from carpool_datasite.monitoring.metrics import SiteMetrics

log = logging.getLogger(__name__)

_EVICTION_INTERVAL_SECONDS = 5
_OPEN_FILE_SHARE = 0.125  # ingestion may take half


@asynccontextmanager
async def serve_api(
    site: SiteHome, service: ForecastService, heartbeat: HeartbeatWriter, address: BindAddress, limits: ApiLimits
) -> AsyncIterator[str]:
    """Serve the API at `address` for the duration of the context, and yield its URL."""
    access, usage = AccessControl(TokenStore(site), limits), UsageLog(site)
    # A dedicated thread, so that requests that wait for the decision lock do not block a study.
    with ThreadPoolExecutor(1, "api") as executor, SiteMetrics(site, heartbeat) as metrics:
        cache = ForecastCache(site, service, access, usage, executor, limits.max_cache_bytes)
        server = serve_app(
            create_api_app(site, access, cache, metrics, limits),
            address,
            max_connections=limits.max_connections,
            timeout_seconds=limits.timeout_seconds,
            file_share=_OPEN_FILE_SHARE,
        )
        try:
            async with server as url, run_in_background(_run_eviction_loop(cache), _run_count_loop(usage)):
                yield url
        finally:
            await _flush_counts(usage)


async def _run_eviction_loop(cache: ForecastCache) -> None:
    while True:
        await asyncio.sleep(_EVICTION_INTERVAL_SECONDS)
        cache.evict_responses()


async def _run_count_loop(usage: UsageLog) -> None:
    while True:
        await asyncio.sleep(AUDIT_ENTRY_PERIOD.total_seconds())
        await _flush_counts(usage)


async def _flush_counts(usage: UsageLog) -> None:
    try:
        await asyncio.to_thread(usage.flush_counts)
    except CarpoolError as error:
        log.error("The API's use could not be logged: %s", error)
