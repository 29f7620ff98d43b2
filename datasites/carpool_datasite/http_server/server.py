"""Runs an ASGI application on uvicorn inside the site's event loop, with bounded connections.

Connections are accepted here and not by uvicorn, which learns of one only after its TLS handshake.
"""

import asyncio
import logging
import resource
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from carpool_core.common.task_group import run_in_background
from carpool_datasite.http_server.bind_address import BindAddress
from carpool_datasite.http_server.tls import TlsCertificate

log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 3
_ACCEPT_RETRY_SECONDS = 1


@asynccontextmanager
async def serve_app(
    app: ASGIApp, address: BindAddress, *, max_connections: int, timeout_seconds: float, file_share: float = 0.5
) -> AsyncIterator[str]:
    """Serve `app` at `address` for the duration of the context, and yield its base URL.

    `timeout_seconds` bounds the TLS handshake and each request. `max_connections` is capped at `file_share` of the
    process's limit on open files; the shares of all servers of a process must add up to well below 1.
    """
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        proxy_headers=False,  # a client could forge its address
        server_header=False,
        access_log=False,
        log_config=None,
        log_level="error",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    if (file_limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
        max_connections = min(max_connections, int(file_limit * file_share))
    server = _EmbeddedUvicornServer(config)
    pool = _ConnectionPool(server, address.tls, max_connections, timeout_seconds)
    with address.listen() as listener:
        server_task = asyncio.create_task(server.serve(sockets=[]))
        try:
            async with run_in_background(pool.accept_connections(listener)):
                yield address.format_url(listener.getsockname()[1])
        finally:
            await pool.close_connections(idle_only=True)
            server.should_exit = True
            await server_task  # lets the requests in progress finish
            await pool.close_connections(idle_only=False)


class _EmbeddedUvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers: the site service controls shutdown."""
        yield


class _TimeoutH11Protocol(H11Protocol):
    """Aborts idle connections and endless requests, which uvicorn would never close."""

    def __init__(self, server: uvicorn.Server, timeout_seconds: float) -> None:
        super().__init__(server.config, server.server_state, app_state={})
        self.closed = asyncio.Event()
        self._timeout_seconds = timeout_seconds
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        """Whether no request is waiting for its response."""
        return self.cycle is None or self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reset_timer()

    def on_response_complete(self) -> None:
        self._reset_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        self.closed.set()
        super().connection_lost(exc)

    def _reset_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(self._timeout_seconds, self.transport.abort)


class _ConnectionPool:
    """Counts each connection from `accept` on. At the limit, a new one replaces the oldest idle one, if any."""

    def __init__(
        self, server: uvicorn.Server, tls: TlsCertificate | None, max_connections: int, timeout_seconds: float
    ) -> None:
        self._server, self._tls = server, tls
        self._max_connections, self._timeout_seconds = max_connections, timeout_seconds
        self._connections: dict[asyncio.Task[None], _TimeoutH11Protocol] = {}  # oldest first

    async def accept_connections(self, listener: socket.socket) -> None:
        """Accept and serve connections until cancelled."""
        listener.setblocking(False)
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue  # the client left while it was queued
            except OSError as error:
                log.error("Cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
                continue
            if len(self._connections) < self._max_connections or self._evict_idle_connection():
                protocol = _TimeoutH11Protocol(self._server, self._timeout_seconds)
                self._connections[asyncio.create_task(self._serve_connection(client, protocol))] = protocol
            else:
                client.close()
            await asyncio.sleep(0)  # `sock_accept` does not yield while connections are queued

    async def close_connections(self, *, idle_only: bool) -> None:
        """Abort the connections, or only those without a request in progress."""
        tasks = [task for task, protocol in self._connections.items() if protocol.is_idle or not idle_only]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _evict_idle_connection(self) -> bool:
        task = next((task for task, protocol in self._connections.items() if protocol.is_idle), None)
        if task:
            del self._connections[task]
            task.cancel()
        return task is not None

    async def _serve_connection(self, client: socket.socket, protocol: _TimeoutH11Protocol) -> None:
        try:
            with suppress(OSError):  # a failed handshake closes the socket
                await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: protocol,
                    client,
                    ssl=self._tls.get_context() if self._tls else None,
                    ssl_handshake_timeout=self._timeout_seconds if self._tls else None,
                )
                await protocol.closed.wait()
        finally:
            self._connections.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            if protocol.transport and not protocol.closed.is_set():
                protocol.transport.abort()
