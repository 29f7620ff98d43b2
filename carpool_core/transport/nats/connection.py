"""A party's connection to one server of a NATS relay, with automatic reconnection."""

import asyncio
import contextlib
import logging
import random
from datetime import UTC, datetime, timedelta

from carpool_core.common.text import format_timestamp
from carpool_core.errors import CarpoolError
from carpool_core.transport.nats import jetstream_api
from carpool_core.transport.nats.admin.certificates import read_expiry
from carpool_core.transport.nats.login import CertificateValidityError, RelayUnreachableError, connect_client
from carpool_core.transport.nats.patched_client import NATS_ERRORS, PatchedNatsClient
from carpool_core.transport.relay_address import NatsAddress

CLOCK_TOLERANCE = timedelta(minutes=15)
ELECTION_TIMEOUT_SECONDS = 30  # a cluster has no leader just after it starts or loses a node
MAX_RECONNECT_DELAY_SECONDS = 2.0

_log = logging.getLogger(__name__)


class ReconnectingConnection:
    """Connects to any server of `address`, and reconnects with jittered exponential backoff until closed."""

    def __init__(self, address: NatsAddress, party: str, login_seed: bytes) -> None:
        self.server_count = len(address.servers)
        self._address, self._party, self._login_seed = address, party, login_seed
        self._closed = False
        self._client: PatchedNatsClient | None = None
        self._state_changed = asyncio.Event()
        self._disconnected = asyncio.Event()
        self._reconnect_task: asyncio.Task[None] | None = None

    async def open(self, *, wait: bool) -> None:
        """Connect and start the reconnect task. A failure raises CarpoolError, or is retried with `wait`."""
        self._client = await (self._connect_with_retry() if wait else self._connect())
        self._reconnect_task = asyncio.create_task(self._reconnect_loop())

    def get_client(self) -> PatchedNatsClient | None:
        """Return the connected client, or None if disconnected or closed."""
        return self._client if self._client and self._client.is_connected and not self._closed else None

    def get_certificate_expiry(self) -> datetime | None:
        """Return when the server's certificate or its authority expires, or None if disconnected."""
        if (client := self.get_client()) is None:
            return None
        return min(client.certificate_expires_at, read_expiry(self._address.authority.encode()))

    async def wait_until_connected(self) -> PatchedNatsClient | None:
        """Wait for a connected client and return it, or return None once `close` has been called."""
        while not self._closed and not self.get_client():
            self._state_changed.clear()
            await self._state_changed.wait()
        return self.get_client()

    async def close(self) -> None:
        """Stop reconnecting, disconnect, and wake the callers of `wait_until_connected`."""
        self._closed = True
        self._state_changed.set()
        if self._reconnect_task:
            self._reconnect_task.cancel()
            await asyncio.wait([self._reconnect_task])
        if self._client:
            await self._client.close()

    async def _reconnect_loop(self) -> None:
        while self._client and not self._closed:
            while self.get_client():
                self._disconnected.clear()
                await self._disconnected.wait()
            _log.warning("The connection to the relay is down. Reconnecting")
            await self._client.close()
            self._client = await self._connect_with_retry()
            _log.warning("The connection to the relay is up again")
            self._state_changed.set()

    async def _connect_with_retry(self) -> PatchedNatsClient:
        delay, logged_remedy = 0.05, ""
        while True:
            try:
                return await self._connect()
            except CarpoolError as error:
                if error.remedy != logged_remedy:
                    _log.warning("%s Still trying", error)
                logged_remedy = error.remedy
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, MAX_RECONNECT_DELAY_SECONDS)

    async def _connect(self) -> PatchedNatsClient:
        failures = []
        for server in random.sample(self._address.servers, self.server_count):
            try:
                return await self._connect_to_server(server)
            except CarpoolError as error:
                failures.append(error)
        raise min(failures, key=lambda failure: isinstance(failure, RelayUnreachableError))

    async def _connect_to_server(self, server: str) -> PatchedNatsClient:
        try:
            return await self._open_client(server, check_dates=True)
        except CertificateValidityError:
            # Connect with the same authority, only to compare clocks: this raises if they differ.
            await (await self._open_client(server, check_dates=False)).close()
            raise

    async def _open_client(self, server: str, *, check_dates: bool) -> PatchedNatsClient:
        client = await connect_client(server, self._address.authority, self._login_seed, self._on_close, check_dates)
        try:
            _check_clock(await self._prepare_streams(client, server))
        except BaseException:
            await client.close()
            raise
        return client

    async def _prepare_streams(self, client: PatchedNatsClient, server: str) -> datetime:
        """Create this party's streams and return the server's time, retrying during a leader election."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ELECTION_TIMEOUT_SECONDS):
                while client.is_connected:
                    with contextlib.suppress(*NATS_ERRORS):
                        await jetstream_api.create_streams(client, replicas=self.server_count)
                        return await jetstream_api.fetch_server_time(client, self._party)
                    await asyncio.sleep(0.25)
        raise CarpoolError(
            f"The relay at {server} answers but cannot store messages",
            "Ask its operator to check its disk and, in a cluster, that two of the three servers are running",
        )

    async def _on_close(self) -> None:
        self._disconnected.set()


def _check_clock(relay_time: datetime) -> None:
    if abs((now := datetime.now(UTC)) - relay_time) > CLOCK_TOLERANCE:
        local_text, relay_text = format_timestamp(now), format_timestamp(relay_time)
        raise CarpoolError(
            f"A clock is far off: this machine says {local_text} and the relay {relay_text}",
            "Set the one that is wrong, best by turning on network time",
        )
