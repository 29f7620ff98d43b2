import asyncio
import os
import shutil

import pytest

from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.service import ForecastService
from tests.integration.models.model_site import ModelSite, run_studies
from tests.support.federation import FederationFixture


@pytest.fixture(scope="session")
def studies_template(tmp_path_factory, fork_server_fd):
    directory = tmp_path_factory.mktemp("models")

    async def serve_and_run():
        async with FederationFixture.build(directory, fork_server_fd, site_count=3).serve() as federation:
            await run_studies(federation)

    asyncio.run(serve_and_run())
    return directory


@pytest.fixture
def site(studies_template, tmp_path):
    return ModelSite(SiteHome(shutil.copytree(studies_template, tmp_path / "homes") / "sites" / "birch"))


@pytest.fixture
async def fork_server(fork_server_fd):
    client = ForkServerClient.attach(os.dup(fork_server_fd))
    yield client
    await client.close()


@pytest.fixture
async def service(site, fork_server):
    service = ForecastService(site.home, fork_server)
    yield service
    await service.close()


@pytest.fixture
def get_forecast(service):
    return lambda **fields: service.forecast(ForecastRequest(as_of="latest", **fields))
