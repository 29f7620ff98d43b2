"""The relay between machines: NATS JetStream over TLS. Parties make only outbound connections."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from datetime import datetime
from typing import Any

from nats.js import JetStreamContext
from nats.js.errors import APIError

from carpool_core.errors import CarpoolError
from carpool_core.transport import relay
from carpool_core.transport.nats import jetstream_api, subjects
from carpool_core.transport.nats.connection import ReconnectingConnection
from carpool_core.transport.nats.consumer import PullConsumer
from carpool_core.transport.nats.patched_client import NATS_ERRORS, PatchedNatsClient
from carpool_core.transport.nats.subjects import MAIL_STREAM, OBJECT_STREAM, OUTBOUND_PREFIX
from carpool_core.transport.relay import MAX_PACKET_BYTES, Delivery, Relay

READ_TIMEOUT_SECONDS = 30.0  # a request for an owner that is not admitted gets no response
_RETRY_DELAY_SECONDS = 0.25

type _Request = Callable[[JetStreamContext], Coroutine[Any, Any, object]]


class NatsRelay(Relay):
    """A `Relay` on NATS. While disconnected, `send` drops its packet and other operations wait."""

    def __init__(self, connection: ReconnectingConnection) -> None:
        self._connection, self._server_count = connection, connection.server_count
        self.on_reconnect = lambda: None
        self._request_semaphore = asyncio.Semaphore(8)  # the server disconnects a client with too much in flight

    @property
    def is_connected(self) -> bool:
        return self._connection.get_client() is not None

    @property
    def certificate_expires_at(self) -> datetime | None:
        return self._connection.get_certificate_expiry()

    @property
    def burst_bytes(self) -> int:
        client = self._connection.get_client()
        return client.uplink.burst_bytes if client else 0

    async def send(self, recipient: str, packet: bytes, transient: bool = False) -> None:
        recipient, packet = relay.check_party_id(recipient), relay.check_packet_size(packet)
        if transient:
            subject = subjects.get_transient_subject(recipient)
        else:
            subject = subjects.get_mail_subject(recipient, relay.compute_packet_name(packet))
        if client := self._connection.get_client():
            # Await no publish acknowledgement: it costs a round trip, and the recipient could withhold it.
            await client.publish_paced(f"{OUTBOUND_PREFIX}.{subject}", packet)

    async def receive_packets(self) -> AsyncIterator[Delivery]:
        was_open = False
        while client := await self._connection.wait_until_connected():
            try:
                async with PullConsumer.open(client) as consumer:
                    if was_open:
                        self.on_reconnect()
                    was_open = True
                    while self._connection.get_client() is client:
                        yield await consumer.receive_packet()
            except NATS_ERRORS:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise asyncio.CancelledError from None  # nats-py masks cancellation when disconnected
                await self._recreate_streams(client)

    async def put_object(self, key: str, packet: bytes) -> None:
        subject, packet = f"{OBJECT_STREAM}.{relay.check_object_key(key)}", relay.check_packet_size(packet)
        await self._request_with_retry(lambda js: js.publish(subject, packet), len(packet))

    async def get_object(self, owner: str, key: str) -> bytes | None:
        owner, key, raw = relay.check_party_id(owner), relay.check_object_key(key), self._server_count == 1
        timeout, remaining = jetstream_api.REQUEST_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS
        async with self._request_semaphore:
            while remaining > 0 and (client := await self._connection.wait_until_connected()):
                started_at = time.monotonic()
                with contextlib.suppress(*NATS_ERRORS):
                    value = await jetstream_api.fetch_object(client, owner, key, min(timeout, remaining), raw=raw)
                    return None if len(value or b"") > MAX_PACKET_BYTES else value
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                remaining -= time.monotonic() - started_at
                timeout *= 1.5
        return None

    async def delete_object(self, key: str) -> None:
        subject = f"{OBJECT_STREAM}.{relay.check_object_key(key)}"
        await self._request_with_retry(lambda js: js.purge_stream(OBJECT_STREAM, subject=subject))

    async def close(self) -> None:
        try:
            if client := self._connection.get_client():
                # A command may send and exit at once. The response shows that earlier packets were processed.
                with contextlib.suppress(*NATS_ERRORS):
                    await client.await_response(client.js.stream_info(MAIL_STREAM), 5)
        finally:
            await self._connection.close()

    async def _request_with_retry(self, send_request: _Request, upload_bytes: int = 0) -> None:
        """Retry a request until it succeeds or the relay is closed. Raise CarpoolError if storage is full."""
        timeout = jetstream_api.REQUEST_TIMEOUT_SECONDS
        async with self._request_semaphore:
            while client := await self._connection.wait_until_connected():
                try:
                    await client.await_response(send_request(client.js), timeout, upload_bytes=upload_bytes)
                    return
                except NATS_ERRORS as error:
                    if isinstance(error, APIError) and error.err_code in jetstream_api.STORAGE_FULL_CODES:
                        raise CarpoolError(
                            "The relay has no room left for this party",
                            "Close finished studies, or ask the relay's operator to check its disk",
                        ) from None
                timeout = min(1.5 * timeout, 60)  # the connection may only be slow
                await self._recreate_streams(client)

    async def _recreate_streams(self, client: PatchedNatsClient) -> None:
        """Create this party's streams again, in case the server lost its store."""
        if self._connection.get_client() is client:
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
            with contextlib.suppress(*NATS_ERRORS):
                await jetstream_api.create_streams(client, replicas=self._server_count)
