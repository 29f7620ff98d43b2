"""Forecast entry point for the CLI, the Python API and the console."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from carpool_datasite.inference.ipc import request_forecast
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import Forecast

if TYPE_CHECKING:
    from carpool_datasite.inference.service import ForecastService


class ForecastClient:
    """Sends requests to the site's serving process, or else to a local service that lives until exit."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._local_service: ForecastService | None = None
        self._start_lock = asyncio.Lock()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def forecast(self, request: ForecastRequest) -> Forecast:
        """Return the forecast for `request`; raise CarpoolError if it is refused or fails."""
        if forecast := await request_forecast(self._home, request):
            return forecast
        async with self._start_lock:
            self._local_service = self._local_service or await self._start_local_service()
        return await self._local_service.forecast(request)

    async def _start_local_service(self) -> ForecastService:
        # Slow to import, and not needed when the serving process handles the request.
        from carpool_core.worker.host.fork_server_client import ForkServerClient
        from carpool_core.worker.host.trainer import EXECUTOR_MODULE
        from carpool_datasite.home import SiteHome
        from carpool_datasite.inference.service import ForecastService

        site = SiteHome(self._home)
        self._stack.callback(site.store.close)
        fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
        self._stack.push_async_callback(fork_server.close)
        service = ForecastService(site, fork_server)
        self._stack.push_async_callback(service.close)
        self._stack.callback(asyncio.create_task(service.evict_unauthorized()).cancel)
        return service


async def forecast_once(home: Path, request: ForecastRequest) -> Forecast:
    """Return one forecast from a temporary ForecastClient."""
    async with ForecastClient(home) as client:
        return await client.forecast(request)
