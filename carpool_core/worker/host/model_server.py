"""A fork server for `model.py` workers whose lifetime is a `with` block."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_core.worker.host.trainer import EXECUTOR_MODULE


@asynccontextmanager
async def open_fork_server() -> AsyncIterator[ForkServerClient]:
    """Start the fork server, yield its client and close it on exit."""
    fork_server = await ForkServerClient.start(EXECUTOR_MODULE)
    try:
        yield fork_server
    finally:
        await fork_server.close()


async def run_with_fork_server[T](operation: Callable[[ForkServerClient], Awaitable[T]]) -> T:
    """Return the result of `operation` with a fork server that exists only for this call."""
    async with open_fork_server() as fork_server:
        return await operation(fork_server)
