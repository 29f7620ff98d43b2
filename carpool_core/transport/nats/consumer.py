"""JetStream pull consumer for a party's mailbox, on one connection.

nats-py's `fetch` is not used: it has no byte limit for a batch, sends two requests when the mailbox is empty,
and waits for a full batch. Transient packets would also need a second subscription and task.
"""

import asyncio
import contextlib
import json
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Self

from nats import errors
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig
from nats.js.errors import APIError

from carpool_core.transport.nats.jetstream_api import REQUEST_TIMEOUT_SECONDS
from carpool_core.transport.nats.patched_client import PatchedNatsClient
from carpool_core.transport.nats.subjects import INBOX_PREFIX, MAIL_STREAM, TRANSIENT_SUBJECT
from carpool_core.transport.relay import MAX_MAILBOX_PACKETS, MAX_PACKET_BYTES, Delivery

PULL_TIMEOUT_SECONDS = 3
ACK_WAIT_SECONDS = 20  # a message that a failing server dropped is redelivered after this
_CONSUMER = "reader"
_PULL_SUBJECT = f"$JS.API.CONSUMER.MSG.NEXT.{MAIL_STREAM}.{_CONSUMER}"
_PULL_REQUEST = {"batch": 256, "max_bytes": 8 * MAX_PACKET_BYTES, "expires": PULL_TIMEOUT_SECONDS * 10**9}
_MAX_UNREAD_BYTES = 32 * MAX_PACKET_BYTES
_PULL_END_STATUSES = ("408", "409")


def _estimate_size(message: Msg) -> int:
    return len(message.data) + 1024  # fixed overhead, so that empty messages count too


async def _acknowledge_transient() -> None: ...


class PullConsumer:
    """Pulls packets in batches, so memory use stays at a few megabytes regardless of the mailbox size."""

    def __init__(self, client: PatchedNatsClient) -> None:
        self._client = client
        self._queue: deque[Msg | None] = deque()
        self._message_arrived = asyncio.Event()
        self._last_activity_at = 0.0  # monotonic time of the last pull request or response
        self._unread_bytes = 0
        self._reply_subject = f"{INBOX_PREFIX}.{secrets.token_hex(8)}"
        self._pending_count = 0
        self._delivered_sequences: set[int] = set()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, client: PatchedNatsClient) -> AsyncIterator[Self]:
        """Recreate the durable consumer and yield a reader for it.

        A new consumer redelivers unacknowledged packets at once; the old one would wait for `ack_wait`.
        """
        with contextlib.suppress(APIError):
            await client.await_response(client.js.delete_consumer(MAIL_STREAM, _CONSUMER), REQUEST_TIMEOUT_SECONDS)
        config = ConsumerConfig(durable_name=_CONSUMER, ack_wait=ACK_WAIT_SECONDS, max_ack_pending=MAX_MAILBOX_PACKETS)
        await client.await_response(client.js.add_consumer(MAIL_STREAM, config), REQUEST_TIMEOUT_SECONDS)
        consumer = cls(client)
        async with client.listen(f"{INBOX_PREFIX}.*", consumer._on_message):
            yield consumer

    def _on_message(self, message: Msg | None) -> None:
        """Queue `message`. Transient packets have no flow control, so they are dropped on overflow."""
        if message is None or message.subject != TRANSIENT_SUBJECT:
            self._last_activity_at = time.monotonic()
        elif self._unread_bytes >= _MAX_UNREAD_BYTES:
            return
        self._unread_bytes += _estimate_size(message) if message else 0
        self._queue.append(message)
        self._message_arrived.set()

    async def receive_packet(self) -> Delivery:
        """Return the next packet. Raise one of `NATS_ERRORS` on a timeout or if the consumer is gone."""
        while True:
            message = await self._pull_message()
            if message.subject == TRANSIENT_SUBJECT:
                return Delivery(message.data, _acknowledge_transient)
            sequence = message.metadata.sequence.stream
            if len(message.data) > MAX_PACKET_BYTES:
                await self._client.try_publish(message.reply, b"+ACK")
            elif sequence not in self._delivered_sequences:
                self._delivered_sequences.add(sequence)
                return Delivery(message.data, partial(self._acknowledge, message.reply, sequence))

    async def _pull_message(self) -> Msg:
        while True:
            if not self._pending_count:
                await self._client.publish(_PULL_SUBJECT, json.dumps(_PULL_REQUEST).encode(), self._reply_subject)
                self._pending_count, self._last_activity_at = _PULL_REQUEST["batch"], time.monotonic()
            message = await self._dequeue_message()
            if message.subject == TRANSIENT_SUBJECT:
                return message
            if message.reply:
                self._pending_count -= 1
                return message
            if (message.headers or {}).get("Status") not in _PULL_END_STATUSES:
                raise errors.NoRespondersError
            self._pending_count = 0

    async def _dequeue_message(self) -> Msg:
        """Return the next queued message. Transient packets do not extend the pull timeout."""
        while not self._queue:
            self._message_arrived.clear()
            try:
                async with asyncio.timeout(self._last_activity_at + PULL_TIMEOUT_SECONDS + 2 - time.monotonic()):
                    await self._message_arrived.wait()
            except TimeoutError:
                if self._client.is_transferring:
                    self._last_activity_at = time.monotonic()
                elif not self._queue:
                    raise
        if (message := self._queue.popleft()) is None:
            raise errors.ConnectionClosedError
        self._unread_bytes -= _estimate_size(message)
        return message

    async def _acknowledge(self, ack_subject: str, sequence: int) -> None:
        self._delivered_sequences.discard(sequence)
        await self._client.try_publish(ack_subject, b"+ACK")
