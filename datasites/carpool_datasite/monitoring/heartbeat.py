"""What only the serving process knows, in a file, so that `carpool status` never waits for that process."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from carpool_core.common.atomic_io import write_atomic
from carpool_core.common.serialization import FrozenModel
from carpool_core.common.task_group import run_in_background
from carpool_core.transport.relay import Relay
from carpool_datasite.http_server.bind_address import BindAddress

HEARTBEAT_FILE = "serving.json"
HEARTBEAT_TIMEOUT = timedelta(seconds=60)
_HEARTBEAT_INTERVAL = timedelta(seconds=15)
_POLL_INTERVAL_SECONDS = 1


class Heartbeat(FrozenModel):
    """The serving process's state at `time`. It is stale unless a process listens on the home's wakeup pipe."""

    version: Literal[1] = 1
    time: datetime
    pid: int
    started: datetime
    is_relay_connected: bool
    certificate_expiries: dict[str, datetime]  # by "relay", "intake" or "api"


class HeartbeatWriter:
    """Reports the relay link and the certificates of the servers at `addresses`, which is keyed by server name."""

    def __init__(self, root: Path, addresses: Mapping[str, BindAddress | None]) -> None:
        self._path, self._started = root / HEARTBEAT_FILE, datetime.now(UTC)
        self._certificates = {name: address.tls for name, address in addresses.items() if address and address.tls}
        self._relay: Relay | None = None
        self._relay_expiry: datetime | None = None
        self._written: Heartbeat | None = None

    def set_relay(self, relay: Relay) -> None:
        """Report on `relay` from now on."""
        self._relay = relay
        self._write_if_due()

    def build_heartbeat(self) -> Heartbeat:
        """Return the current state. While the link is down, the relay's certificate is the last one seen."""
        if self._relay:
            self._relay_expiry = self._relay.certificate_expires_at or self._relay_expiry
        expiries = {"relay": self._relay_expiry} if self._relay_expiry else {}
        return Heartbeat(
            time=datetime.now(UTC),
            pid=os.getpid(),
            started=self._started,
            is_relay_connected=bool(self._relay and self._relay.is_connected),
            certificate_expiries=expiries | {name: tls.get_expiry() for name, tls in self._certificates.items()},
        )

    @asynccontextmanager
    async def write_in_background(self) -> AsyncIterator[None]:
        """Keep the file current inside the context, and delete it on exit. The caller must hold the home's lock."""
        self._write_if_due()
        try:
            async with run_in_background(self._run_write_loop()):
                yield
        finally:
            self._path.unlink(missing_ok=True)

    async def _run_write_loop(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            self._write_if_due()

    def _write_if_due(self) -> None:
        current, last = self.build_heartbeat(), self._written
        if not last or current.replace(time=last.time) != last or abs(current.time - last.time) > _HEARTBEAT_INTERVAL:
            with suppress(OSError):  # on a full disk, the status becomes "unresponsive"
                write_atomic(self._path, current.to_json(), durable=False)
                self._written = current
