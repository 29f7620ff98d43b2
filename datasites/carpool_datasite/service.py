"""The `carpool site serve` process: studies, local forecasts, and optionally device ingestion and the API."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack

from carpool_core.common.task_group import run_in_background
from carpool_core.identity.home import PartyHome
from carpool_core.transport.connection import connect_home
from carpool_core.transport.relay import Relay
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.api.limits import ApiLimits
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.inference.ipc import serve_forecasts
from carpool_datasite.inference.service import ForecastService
from carpool_datasite.ingestion.limits import IngestionLimits
from carpool_datasite.message_router import serve_studies
from carpool_datasite.monitoring.heartbeat import HeartbeatWriter


async def run_site_service(
    site: SiteHome,
    fork_server: ForkServerClient,
    *,
    ingestion_address: BindAddress | None = None,
    limits: IngestionLimits | None = None,
    on_listening: Callable[[str], None] = lambda url: None,
    api_address: BindAddress | None = None,
    api_limits: ApiLimits | None = None,
    on_api_listening: Callable[[str], None] = lambda url: None,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Run until cancelled. Ingestion, forecasts and the API wait for the home's lock, but not for the relay."""
    locked, started = asyncio.Event(), asyncio.Event()
    heartbeat = HeartbeatWriter(site.root, {"intake": ingestion_address, "api": api_address})

    async def connect(home: PartyHome, wait: bool) -> Relay:
        locked.set()  # `serve_studies` connects after it has acquired the lock
        await started.wait()
        heartbeat.set_relay(relay := await connect_home(home, wait))
        return relay

    forecast_service = ForecastService(site, fork_server)
    studies = serve_studies(
        site, fork_server, connect=connect, on_ready=on_ready, compute_forecast=forecast_service.compute_unlogged
    )
    async with run_in_background(studies), AsyncExitStack() as stack:
        await locked.wait()
        await stack.enter_async_context(heartbeat.write_in_background())
        site.store.get_revision()  # open the store now, so that two threads cannot each open one
        if ingestion_address:
            from carpool_datasite.ingestion.server import serve_ingestion

            server = serve_ingestion(site, ingestion_address, limits or IngestionLimits())
            on_listening(await stack.enter_async_context(server))
        stack.push_async_callback(forecast_service.close)
        await stack.enter_async_context(serve_forecasts(site.root, forecast_service.forecast))
        if api_address:
            from carpool_datasite.api.server import serve_api

            server = serve_api(site, forecast_service, heartbeat, api_address, api_limits or ApiLimits())
            on_api_listening(await stack.enter_async_context(server))
        started.set()
        async with run_in_background(forecast_service.evict_unauthorized()):
            await forecast_service.run_monitor()
