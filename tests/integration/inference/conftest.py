import os
from contextlib import asynccontextmanager

import pytest

from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.service import ForecastService


@pytest.fixture
def site(finished_study_directory):
    """A site with 8 days of 15-minute counts for three sensors, and a model with a horizon of 4 steps."""
    return SiteHome(finished_study_directory / "sites" / "birch")


@pytest.fixture
def table(site):
    """All readings of `site`."""
    return site.store.load("flow")


@pytest.fixture
def service_factory(site, fork_server_fd):
    """Return an async context manager that starts a ForecastService and yields a request function."""

    @asynccontextmanager
    async def open_service():
        fork_server = ForkServerClient.attach(os.dup(fork_server_fd))
        service = ForecastService(site, fork_server)

        async def get_forecast(**fields):
            return await service.forecast(ForecastRequest.from_user_input(**fields))

        get_forecast.service, get_forecast.fork_server = service, fork_server
        try:
            yield get_forecast
        finally:
            await service.close()
            await fork_server.close()

    return open_service
