"""Carries a Syft endpoint's payloads over the messenger, and runs Syft outside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from importlib import import_module
from typing import TYPE_CHECKING

from carpool_core.identity.home import PartyHome
from carpool_core.transport.envelope import NO_STUDY
from carpool_core.transport.messages import SyftPayload
from carpool_core.transport.messenger import InboundMessage, Messenger

if TYPE_CHECKING:
    from carpool_core.syft_adapter.loader import OrchestratorEndpoint, SiteEndpoint

_SYFT_EXECUTOR = ThreadPoolExecutor(1, "syft")  # Syft is not thread-safe, even with separate clients
_MAX_QUEUED_MESSAGES = 4096
_MAX_QUEUED_BYTES = 256_000_000
_MAX_RESEND_DELAY_SECONDS = 60.0


async def preload_syft() -> None:
    """Import Syft on its thread before first use; the import takes almost a second."""
    await asyncio.get_running_loop().run_in_executor(_SYFT_EXECUTOR, import_module, f"{__package__}.loader")


class SyftChannel[Endpoint: (SiteEndpoint, OrchestratorEndpoint)]:
    """Drives one Syft endpoint. `reconcile` aligns the endpoint and the home, and runs on the Syft thread."""

    def __init__(
        self,
        home: PartyHome,
        messenger: Messenger,
        get_endpoint_type: Callable[[], type[Endpoint]],
        reconcile: Callable[[Endpoint], None],
    ) -> None:
        self._home, self._messenger = home, messenger
        self._get_endpoint_type: Callable[[], type[Endpoint]] = get_endpoint_type
        self._reconcile: Callable[[Endpoint], None] = reconcile
        self._endpoint: Endpoint | None = None
        self._queue: list[InboundMessage] = []
        self._queued_bytes = 0
        self._sync_requested = asyncio.Event()
        self._sync_requested.set()
        self._sync_finished = asyncio.Condition()
        self.is_acknowledged = False  # whether all peers have acknowledged every slot sent to them

    def request_sync(self) -> None:
        """Make `run` sync the endpoint again."""
        self.is_acknowledged = False
        self._sync_requested.set()

    async def receive(self, inbound: InboundMessage) -> None:
        """Queue `inbound` for the next sync, or drop it if the queue is full. Its sender resends it."""
        if len(self._queue) < _MAX_QUEUED_MESSAGES and self._queued_bytes + inbound.size <= _MAX_QUEUED_BYTES:
            self._queued_bytes += inbound.size
            self._queue.append(inbound)
            self.request_sync()
        else:
            await inbound.acknowledge()

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        """Wait up to `timeout` seconds for `condition` to hold with no sync requested; return its value."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._sync_finished:
                await self._sync_finished.wait_for(lambda: not self._sync_requested.is_set() and condition())
        return condition()

    async def run(self, initial_delay: float) -> None:
        """Sync and send until canceled. Resends back off exponentially from `initial_delay` seconds."""
        delay, resend = initial_delay, True
        loop = asyncio.get_running_loop()
        resend_at = loop.time() + delay
        while True:
            self._sync_requested.clear()
            messages, self._queue, self._queued_bytes = self._queue, [], 0
            sync_future = loop.run_in_executor(
                _SYFT_EXECUTOR, copy_context().run, self._sync_endpoint, messages, resend
            )
            outgoing, acknowledged = await _await_uninterrupted(sync_future)
            for recipient, payload in outgoing:
                await self._messenger.send(recipient, NO_STUDY, SyftPayload(payload=payload))
            for inbound in messages:
                await inbound.acknowledge()
            self.is_acknowledged = acknowledged and not self._sync_requested.is_set()
            async with self._sync_finished:
                self._sync_finished.notify_all()

            if resend or acknowledged or outgoing:
                delay = min(2 * delay, _MAX_RESEND_DELAY_SECONDS) if resend and not messages else initial_delay
                resend_at = loop.time() + delay
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if acknowledged else resend_at):
                    await self._sync_requested.wait()
            resend = not acknowledged and loop.time() >= resend_at

    def _sync_endpoint(self, messages: list[InboundMessage], resend: bool) -> tuple[list[tuple[str, bytes]], bool]:
        home = self._home
        if self._endpoint is None:
            self._endpoint = self._get_endpoint_type()(home.root / "syft", home.card.id, home.keys.syft)
        peer_role = "orchestrator" if home.card.role == "site" else "site"
        cards = self._messenger.trusted_parties.values()
        self._endpoint.set_peers({card.id: card.syft_bundle for card in cards if card.role == peer_role})
        for inbound in messages:
            assert isinstance(inbound.message, SyftPayload)
            self._endpoint.receive(inbound.sender, inbound.message.payload)
        self._endpoint.sync()
        self._reconcile(self._endpoint)
        return self._endpoint.collect_payloads(resend=resend), self._endpoint.is_acknowledged


async def _await_uninterrupted[T](future: asyncio.Future[T]) -> T:
    """Await `future`, deferring cancellation until it finishes.

    A thread cannot be canceled, and must not be writing when the home's lock is released.
    """
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise
