import asyncio
import functools
import inspect

import pytest

from tests.support.nats_servers import CURRENT_NATS_SERVER, NATS_SERVER

TEST_TIMEOUT_SECONDS = 120


@pytest.fixture(params=["installed", "current"])
def nats_executable(request):
    """The system's nats-server, then a current release. They differ in permissions and in reloading."""
    if request.param == "installed":
        return NATS_SERVER
    if not CURRENT_NATS_SERVER.exists():
        pytest.skip("run scripts/current-nats-server to test against a current nats-server")
    return CURRENT_NATS_SERVER


@pytest.fixture(autouse=True)
def limit_async_test_duration(request, monkeypatch):
    """Fail an async test after `TEST_TIMEOUT_SECONDS`, because a relay retries without a limit."""
    if inspect.iscoroutinefunction(test := request.node.obj):

        @functools.wraps(test)
        async def run_with_timeout(*args, **kwargs):
            async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
                await test(*args, **kwargs)

        monkeypatch.setattr(request.node, "obj", run_with_timeout)
