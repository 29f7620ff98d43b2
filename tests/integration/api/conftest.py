import asyncio
import os
from contextlib import asynccontextmanager

import httpx
import pytest

from carpool_core.common.task_group import run_in_background
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.api.limits import ApiLimits
from carpool_datasite.api.tokens import TokenStore
from carpool_datasite.home import SiteHome
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.service import run_site_service
from tests.integration.ingestion.http_helpers import join_private_relay


@pytest.fixture
def site(finished_study_directory):
    """A site with 15-minute counts for three sensors, and a model with a horizon of 4 steps."""
    return SiteHome(finished_study_directory / "sites" / "birch")


@pytest.fixture
def open_api(site, fork_server_fd):
    """Return an async context manager that serves `site`, and yields a client with the token `dashboard`."""

    @asynccontextmanager
    async def open_client(**limits):
        join_private_relay(site)
        headers = {"Authorization": f"Bearer {TokenStore(site).add_token('dashboard')}"}
        fork_server, ready, urls = ForkServerClient.attach(os.dup(fork_server_fd)), asyncio.Event(), []
        service = run_site_service(
            SiteHome(site.root),  # another instance, as in another process
            fork_server,
            api_address=BindAddress.parse("0"),
            api_limits=ApiLimits(**limits),
            on_api_listening=urls.append,
            on_ready=ready.set,
        )
        try:
            async with run_in_background(service):
                await ready.wait()
                async with httpx.AsyncClient(base_url=urls[0], headers=headers, timeout=120, trust_env=False) as client:
                    yield client
        finally:
            await fork_server.close()

    return open_client
