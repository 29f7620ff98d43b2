"""Periodic enforcement of the policy's retention period in a serving site."""

import asyncio
import logging

from carpool_core.timeseries.storage.database import StoreAccessError
from carpool_datasite.data.operations import enforce_retention
from carpool_datasite.home import SiteHome

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 30


async def run_retention_loop(site: SiteHome) -> None:
    """Enforce retention until cancelled, even while the relay is unreachable."""
    while True:
        await enforce_retention_in_thread(site)
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


async def enforce_retention_in_thread(site: SiteHome) -> None:
    """Erase expired readings off the event loop, since an erasure rewrites the store. Report a failure of the store."""
    try:
        _ = site.store  # open it on this thread, so that two threads cannot each open one
        if erased := await asyncio.to_thread(enforce_retention, site):
            log.info("Erased %s readings that the policy no longer keeps", f"{erased.reading_count:,}")
    except StoreAccessError as error:
        log.error("Expired readings could not be erased: %s", error)
