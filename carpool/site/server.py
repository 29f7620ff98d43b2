"""A site's service on a background thread."""

import atexit
import logging
from asyncio import CancelledError
from concurrent import futures
from contextlib import suppress
from pathlib import Path
from typing import Self

from carpool.event_loop import BackgroundTask
from carpool_core.errors import CarpoolError
from carpool_core.transport.relay_config import load_relay_address
from carpool_core.worker.host.model_server import open_fork_server
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.service import run_site_service

logger = logging.getLogger(__name__)


class SiteServer:
    """A running `site serve`. It stops on `stop`, at the end of a `with` block, or when the process exits."""

    def __init__(self, home: Path, intake: BindAddress | None, api: BindAddress | None, timeout: float) -> None:
        """Start the service, and wait up to `timeout` seconds until it has connected to the relay."""
        site = SiteHome(home)
        address = load_relay_address(site)
        self.intake_url: str | None = None
        self.api_url: str | None = None
        self._intake, self._api = intake, api
        self._ready = futures.Future[None]()
        self._task = BackgroundTask(self._serve(site))
        atexit.register(self._task.cancel)
        try:
            futures.wait([self._ready, self._task.future], timeout, futures.FIRST_COMPLETED)
            if not self._ready.done():
                raise CarpoolError(f"{site.card.name} did not connect to {address} in {timeout:g} s", "Check the relay")
        except BaseException:
            self.stop()  # raises the service's own error, if it has one
            raise

    async def _serve(self, site: SiteHome) -> None:
        try:
            async with open_fork_server() as fork_server:
                await run_site_service(
                    site,
                    fork_server,
                    ingestion_address=self._intake,
                    on_listening=lambda url: setattr(self, "intake_url", url),
                    api_address=self._api,
                    on_api_listening=lambda url: setattr(self, "api_url", url),
                    on_ready=lambda: self._ready.set_result(None),
                )
        except Exception as error:
            if self._ready.done():  # no caller is waiting
                logger.error("%s stopped serving: %s", site.card.name, error)
            raise

    @property
    def is_running(self) -> bool:
        """Whether the service has neither been stopped nor failed."""
        return not self._task.future.done()

    def stop(self) -> None:
        """Stop the service and its workers, and release the home. Raise the error that ended it earlier, if any."""
        self._task.cancel()
        atexit.unregister(self._task.cancel)
        with suppress(CancelledError):
            self._task.future.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
