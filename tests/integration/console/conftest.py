import os
import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from carpool_datasite.home import SiteHome

# Prevent the browser from contacting any host other than the console.
CHROMIUM_OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    """A headless Chromium shared by all tests. Fails if Chromium is not installed."""
    if not (chromium_path := shutil.which("chromium")):
        pytest.fail("Chromium is not on PATH. Install Debian's package `chromium`.")
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        instance = await playwright.chromium.launch(
            executable_path=chromium_path, args=CHROMIUM_OFFLINE_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        yield instance
        await instance.close()


@pytest.fixture
def finished_site(finished_study_directory):
    """A site that is not serving, at which the study `trial` has finished."""
    return SiteHome(finished_study_directory / "sites" / "alder")
