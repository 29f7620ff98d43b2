"""Runs the ingestion API inside the site's event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager

from carpool_core.common.task_group import run_in_background
from carpool_core.errors import CarpoolError
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.http_server.server import serve_app
from carpool_datasite.ingestion.app import create_ingestion_app
from carpool_datasite.ingestion.batch_ingestor import RENEWAL_INTERVAL, BatchIngestor
from carpool_datasite.ingestion.limits import IngestionLimits

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve_ingestion(site: SiteHome, address: BindAddress, limits: IngestionLimits) -> AsyncIterator[str]:
    """Serve the ingestion API at `address` for the duration of the context, and yield its URL."""
    ingestor = BatchIngestor(site)
    # A dedicated thread, so that batches waiting for the store do not block a study.
    with ThreadPoolExecutor(1, "intake") as executor:
        app = create_ingestion_app(ingestor, executor, limits)
        server = serve_app(app, address, max_connections=limits.max_connections, timeout_seconds=limits.timeout_seconds)
        async with server as url, run_in_background(_run_renewal_loop(ingestor, executor)):
            yield url


async def _run_renewal_loop(ingestor: BatchIngestor, executor: Executor) -> None:
    while True:
        try:
            await asyncio.get_running_loop().run_in_executor(executor, ingestor.renew_log_entries)
        except CarpoolError as error:
            log.error("The intake could not be logged: %s", error)
        await asyncio.sleep(RENEWAL_INTERVAL.total_seconds())
