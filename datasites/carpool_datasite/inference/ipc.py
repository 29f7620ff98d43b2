"""Forecast requests over a Unix socket in the site's home: one line of JSON in each direction."""

import asyncio
import logging
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from carpool_core.common.serialization import FrozenModel
from carpool_core.errors import CarpoolError
from carpool_datasite.inference.request import ForecastRequest
from carpool_datasite.inference.response import Forecast

log = logging.getLogger(__name__)

SOCKET_NAME = "forecasts.sock"
MAX_REQUEST_BYTES = 4_000_000
_MAX_ADDRESS_BYTES = 100
_REQUEST_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 600
_VERSION_MISMATCH_ERROR = (
    "The serving site and this command use incompatible messages",
    "Restart `carpool site serve`, so that both are the same release",
)


type _Handler = Callable[[ForecastRequest], Awaitable[Forecast]]


class _IpcResponse(FrozenModel):
    forecast: Forecast | None = None
    error: tuple[str, str] = _VERSION_MISMATCH_ERROR


async def request_forecast(home: Path, request: ForecastRequest) -> Forecast | None:
    """Return the serving process's forecast, or None if none runs or it exits before responding.

    Raise CarpoolError on a timeout, an oversized `request` or an error response.
    """
    payload = request.model_dump_json().encode()
    if len(payload) > MAX_REQUEST_BYTES:
        raise CarpoolError(f"The request is over {MAX_REQUEST_BYTES:,} bytes", "Name fewer sensors, or none")
    if not (home / SOCKET_NAME).is_socket():
        return None
    try:
        async with asyncio.timeout(_RESPONSE_TIMEOUT_SECONDS):
            with _resolve_socket_address(home) as address:
                reader, writer = await asyncio.open_unix_connection(address)
            with closing(writer):
                writer.write(payload + b"\n")
                line = await reader.read()
    except TimeoutError:
        raise CarpoolError("The serving site does not answer", "Restart `carpool site serve`") from None
    except ConnectionError, FileNotFoundError:
        return None
    if not line.endswith(b"\n"):
        return None
    try:
        response = _IpcResponse.model_validate_json(line)
    except ValidationError:
        raise CarpoolError(*_VERSION_MISMATCH_ERROR) from None
    if response.forecast is None:
        raise CarpoolError(*response.error)
    return response.forecast


@asynccontextmanager
async def serve_forecasts(home: Path, handler: _Handler) -> AsyncIterator[None]:
    """Pass requests on the socket to `handler` inside the context. The caller must hold the home's lock."""
    tasks: set[asyncio.Task[None]] = set()

    def accept_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.add(task := asyncio.create_task(_handle_connection(reader, writer, handler)))
        task.add_done_callback(tasks.discard)
        # uvloop's server has no `abort_clients`, so a cancelled handler closes its own connection.
        task.add_done_callback(lambda done: writer.transport.abort() if done.cancelled() else None)

    path = home / SOCKET_NAME
    path.unlink(missing_ok=True)  # stale socket from a crash
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            with _resolve_socket_address(home) as address:
                listener.bind(address)
            path.chmod(0o600)  # no race: connections fail until the socket listens
            server = await asyncio.start_unix_server(
                accept_connection, sock=listener, limit=MAX_REQUEST_BYTES, cleanup_socket=False
            )
            try:
                yield
            finally:
                server.close()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
    finally:
        path.unlink(missing_ok=True)


async def _handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handler: _Handler) -> None:
    response = await _build_response(reader, handler)
    with suppress(OSError):
        writer.write(response.model_dump_json(exclude_unset=True).encode() + b"\n")
    writer.close()


async def _build_response(reader: asyncio.StreamReader, handler: _Handler) -> _IpcResponse:
    try:
        request = ForecastRequest.model_validate_json(
            await asyncio.wait_for(reader.readline(), _REQUEST_TIMEOUT_SECONDS)
        )
    except ValueError, OSError:
        return _IpcResponse()
    try:
        return _IpcResponse(forecast=await handler(request))
    except CarpoolError as error:
        return _IpcResponse(error=(error.cause, error.remedy))
    except Exception as error:  # a failed forecast must not stop the site service
        log.exception("A forecast failed")
        return _IpcResponse(error=(f"The forecast failed ({error})", "See the output of `carpool site serve`"))


@contextmanager
def _resolve_socket_address(home: Path) -> Iterator[str]:
    """Yield the socket path, through a temporary symlink if it exceeds _MAX_ADDRESS_BYTES."""
    home = home.absolute()
    if len(os.fsencode(home / SOCKET_NAME)) <= _MAX_ADDRESS_BYTES:
        yield str(home / SOCKET_NAME)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as link_directory:  # $TMPDIR may also be too long
        (link := Path(link_directory) / "home").symlink_to(home)
        yield str(link / SOCKET_NAME)
