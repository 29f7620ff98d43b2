"""Runs the console with uvicorn on the loopback address."""

import asyncio
import socket
from collections.abc import Callable

import uvicorn

from carpool_auditor.checks.incremental import IncrementalVerifier
from carpool_console.app import build_app
from carpool_console.auth import HOST, AuthMiddleware
from carpool_console.request_context import ConsoleState
from carpool_core.errors import CarpoolError
from carpool_datasite.home import SiteHome
from carpool_datasite.inference.client import ForecastClient


async def serve_console(site: SiteHome, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted or cancelled, passing the login URL to `on_ready`.

    A `port` of 0 selects a free port. Raise CarpoolError if the port cannot be bound.
    """
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = f"Cannot listen on port {port} ({error.strerror})"
        raise CarpoolError(cause, "Leave out --port, or choose another") from None
    with listener:
        # Otherwise each response body waits 40 ms for the delayed ACK of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with ForecastClient(site.root) as forecast_client:
            auth = AuthMiddleware(listener.getsockname()[1])
            state = ConsoleState(site, auth, IncrementalVerifier(site.log.path), forecast_client)
            server = uvicorn.Server(_build_uvicorn_config(state))
            server_task = asyncio.create_task(server.serve([listener]))
            try:
                on_ready(auth.login_url)
                await asyncio.shield(server_task)
            finally:
                server.should_exit = True
                for task in state.forecast_tasks:
                    task.cancel()
                await server_task


def _build_uvicorn_config(state: ConsoleState) -> uvicorn.Config:
    return uvicorn.Config(
        build_app(state),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # URLs contain the login token and sensor ids
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=3,
    )
