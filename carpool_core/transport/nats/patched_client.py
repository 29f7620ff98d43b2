"""Every patch of nats-py and every use of its internals. tests/unit/transport/test_patched_client.py detects drift."""

import asyncio
import contextlib
import logging
import re
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import UTC, datetime
from typing import Any

from nats import errors
from nats.aio import client
from nats.aio.msg import Msg
from nats.protocol import parser

from carpool_core.transport.nats.uplink import UplinkEstimator
from carpool_core.transport.transfers import LARGE_TRANSFER_BYTES, SLOW_TRANSFER_SECONDS

# Raised when the connection, the server or the cluster leader is unavailable.
NATS_ERRORS = (errors.Error, OSError)
MAX_REQUEST_SECONDS = 120
_CONGESTION_SECONDS = 5  # after a slow upload, the time for requests that were queued behind it
_STATUS_PATTERN = re.compile(rb"NATS/1\.0 (\d{3})")

# The server accepts a form feed in a subject, which would stop the nats-py parser.
parser.MSG_RE, parser.HMSG_RE = (
    re.compile(line.pattern.replace(rb"[^\s]", rb"[^ \t\r\n]")) for line in (parser.MSG_RE, parser.HMSG_RE)
)
client.DEFAULT_BUFFER_SIZE = 2**20  # the default pauses the reader after every 32 kB of a packet
# Because of how nats-py starts TLS, asyncio logs this warning whenever a server disconnects.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))


class PatchedNatsClient(client.Client):
    """A nats-py client with direct message callbacks, paced uploads, immediate close and correct cancellation."""

    def __init__(self) -> None:
        super().__init__()
        self._listeners: dict[int, Callable[[Msg | None], None]] = {}
        self._unconfirmed_bytes = 0  # written since the last confirmation was requested
        self._confirmations: dict[asyncio.Task[None], int] = {}  # pending, with the bytes that each adds
        self.uplink = UplinkEstimator()
        self._congested_until = 0.0
        self.js = self.jetstream(timeout=MAX_REQUEST_SECONDS)  # pass its requests to `await_response`

    @property
    def is_encrypted(self) -> bool:
        """Whether the TLS handshake has completed."""
        return self._transport_encrypted

    @property
    def certificate_expires_at(self) -> datetime:
        """When the certificate of the connected server expires."""
        certificate = getattr(self._transport, "_io_writer").get_extra_info("peercert")  # noqa: B009
        return datetime.fromtimestamp(ssl.cert_time_to_seconds(certificate["notAfter"]), UTC)

    @property
    def is_transferring(self) -> bool:
        """Whether a download or an upload may be delaying a response. Pings detect a dead connection."""
        return self.is_connected and bool(
            self._ps.buf or self._confirmations or time.monotonic() < self._congested_until
        )

    async def try_publish(self, subject: str, payload: bytes) -> None:
        """Publish `payload`, ignoring `NATS_ERRORS`."""
        with contextlib.suppress(*NATS_ERRORS):
            await self.publish(subject, payload)

    async def publish_paced(self, subject: str, payload: bytes) -> None:
        """Write to the transport. Once over `uplink.burst_bytes` are in flight, wait until the server has read them.

        Socket buffers hold megabytes. A ping queued behind those on a slow link would time out.
        """
        assert self._transport
        self._transport.write(b"PUB %b %d\r\n%b\r\n" % (subject.encode(), len(payload), payload))
        self._unconfirmed_bytes += len(payload)
        if self._unconfirmed_bytes >= LARGE_TRANSFER_BYTES:
            confirmation = self._request_confirmation()
            if sum(self._confirmations.values()) >= self.uplink.burst_bytes:
                await asyncio.wait([confirmation])

    def _request_confirmation(self) -> asyncio.Task[None]:
        """Return a task that ends when the server has read all that was written, or the connection closes."""
        in_flight_bytes = sum(self._confirmations.values()) + self._unconfirmed_bytes
        confirmation = asyncio.create_task(self._await_pong(in_flight_bytes, time.monotonic()))
        self._confirmations[confirmation], self._unconfirmed_bytes = self._unconfirmed_bytes, 0
        confirmation.add_done_callback(self._confirmations.pop)
        return confirmation

    async def _await_pong(self, in_flight_bytes: int, started_at: float) -> None:
        with contextlib.suppress(*NATS_ERRORS):
            await self.flush(MAX_REQUEST_SECONDS)
        self.uplink.record_upload(in_flight_bytes, seconds := time.monotonic() - started_at)
        if seconds > SLOW_TRANSFER_SECONDS:
            self._congested_until = time.monotonic() + _CONGESTION_SECONDS

    @contextlib.asynccontextmanager
    async def listen(self, subject: str, listener: Callable[[Msg | None], None]) -> AsyncIterator[None]:
        """Call `listener` with each message on `subject`, and with None when the connection closes.

        The delivery mechanisms of nats-py each need an extra task.
        """
        subscription = await self.subscribe(subject)
        self._listeners[subscription._id] = listener
        try:
            yield
        finally:
            del self._listeners[subscription._id]
            with contextlib.suppress(*NATS_ERRORS):
                await subscription.unsubscribe()

    async def await_response[T](self, request: Coroutine[Any, Any, T], timeout: float, *, upload_bytes: int = 0) -> T:
        """Return the result of `request`. `timeout` (seconds) is extended while `is_transferring`.

        With `upload_bytes`, the size of its payload, it starts once the server has read the request.
        Raise one of `NATS_ERRORS` if the response is an error, is malformed or does not arrive in time.
        """
        request_task, started_at = asyncio.create_task(request), time.monotonic()
        try:
            if upload_bytes and not (await asyncio.wait([request_task], timeout=SLOW_TRANSFER_SECONDS))[0]:
                await asyncio.wait([self._request_confirmation()])
            while not (await asyncio.wait([request_task], timeout=timeout))[0]:
                if not self.is_transferring:
                    raise errors.TimeoutError
            response = request_task.result()
            if upload_bytes:
                self.uplink.record_upload(upload_bytes, time.monotonic() - started_at)
            else:
                self.uplink.record_request(time.monotonic() - started_at)
            return response
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # nats-py does not validate responses
            raise errors.Error(f"malformed JetStream response: {type(error).__name__}") from error
        finally:
            request_task.cancel()

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        # Abort the transport: nats-py would wait for a dead connection to drain.
        if writer := getattr(self._transport, "_io_writer", None):
            writer.transport.abort()
        self._pending_data_size = 0
        for confirmation in self._confirmations:  # nats-py would leave them waiting
            confirmation.cancel()
        for listener in self._listeners.values():
            listener(None)
        await super()._close(status, do_cbs)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        self._pings_outstanding = 0  # on a slow connection the PONG queues behind messages
        # The subject and headers come from another party; invalid ones would end the read loop.
        status, subject_text = headers and _STATUS_PATTERN.match(headers), subject.decode(errors="replace")
        if listener := self._listeners.get(sid):
            status_headers = {"Status": status[1].decode()} if status else None
            listener(Msg(self, subject_text, reply.decode(errors="replace"), data, status_headers))
        else:
            headers = status[0] + b"\r\n\r\n" if status else b""
            await super()._process_msg(sid, subject_text.encode(), reply, data, headers)

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        task = asyncio.current_task()
        assert task
        cancel_count = task.cancelling()
        result = await super()._flush_pending(force_flush)
        if task.cancelling() > cancel_count:  # nats-py suppresses CancelledError
            raise asyncio.CancelledError
        return result
