"""An orchestrator's online state: messenger, Syft channel and message routing."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

from carpool_core.common.task_group import run_in_background
from carpool_core.identity.home import HomeLockedError
from carpool_core.study.messages import (
    CloseRequest,
    ReadinessResponse,
    StateRequest,
    StateResponse,
    get_initial_state_id,
)
from carpool_core.syft_adapter.channel import SyftChannel
from carpool_core.transport.connection import RelayConnector, connect_home, open_connection
from carpool_core.transport.messages import SyftPayload
from carpool_core.transport.messenger import InboundMessage, Messenger
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.site_listing import LastHeardTimes
from carpool_orchestrator.study_store import OrchestratorStudyStore
from carpool_orchestrator.syft_sync import OrchestratorSyftReconciler

if TYPE_CHECKING:
    from carpool_core.syft_adapter.loader import OrchestratorEndpoint

type _MessageCallback = Callable[[InboundMessage], None]

_SYFT_RESEND_SECONDS = 2
_DEBOUNCE_SECONDS = 0.4


def _import_endpoint_class() -> type[OrchestratorEndpoint]:
    from carpool_core.syft_adapter.loader import OrchestratorEndpoint

    return OrchestratorEndpoint


class OrchestratorConnection:
    """Routes inbound messages to Syft and to the subscribed studies."""

    def __init__(self, orchestrator: OrchestratorHome, messenger: Messenger) -> None:
        self._orchestrator, self.messenger = orchestrator, messenger
        reconciler = OrchestratorSyftReconciler(orchestrator)
        self.syft = SyftChannel(orchestrator, messenger, _import_endpoint_class, reconciler.reconcile)
        self._subscribers: dict[str, tuple[_MessageCallback, Callable[[], None]]] = {}  # by study digest
        self._syft_message_count, self._last_heard = 0, LastHeardTimes(orchestrator)
        self._weight_requests: dict[tuple[str, str], None] = {}  # (site, study digest), oldest first
        self._weights_requested = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, orchestrator: OrchestratorHome, connect: RelayConnector = connect_home, *, wait: bool = False
    ) -> AsyncIterator[Self]:
        """Lock the home and connect for the duration of the block. Raise HomeLockedError if it is locked."""
        async with open_connection(orchestrator, connect, wait=wait) as (messenger, wakeup_event):
            connection = cls(orchestrator, messenger)
            async with run_in_background(
                connection._route_messages(),
                connection._send_initial_weights(),
                connection.syft.run(_SYFT_RESEND_SECONDS),
                connection._handle_wakeups(wakeup_event),
            ):
                try:
                    yield connection
                finally:
                    connection._last_heard.save()

    @contextmanager
    def subscribe(self, digest: str, on_message: _MessageCallback, on_wakeup: Callable[[], None]) -> Iterator[None]:
        """Within the block, pass the study's messages to `on_message` and call `on_wakeup` on each wakeup."""
        self._subscribers[digest] = on_message, on_wakeup
        try:
            yield
        finally:
            del self._subscribers[digest]

    async def wait_until_synced(self, timeout: float, store: OrchestratorStudyStore | None = None) -> None:
        """Wait up to `timeout` seconds until Syft's messages are acknowledged and no more arrive.

        With `store`, return as soon as every invited site has that study.
        """
        await self.syft.wait_until(lambda: True, None)
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                previous_count = -1
                while previous_count != self._syft_message_count:
                    await self.syft.wait_until(lambda: self.syft.is_acknowledged, None)
                    if store and store.is_delivered_to(store.list_invited_sites(self.messenger.trusted_parties)):
                        return
                    previous_count = self._syft_message_count
                    await asyncio.sleep(_DEBOUNCE_SECONDS)

    async def resend_close_requests(self, store: OrchestratorStudyStore) -> bool:
        """Repeat a closed study's close to each site where it is still open, with backoff. Return whether it did."""
        sites = [
            site
            for site, response in store.load_responses().by_site.items()
            if response.status in ("approved", "waiting", "revoked") and not response.receipt
        ]
        if not sites or not store.claim_close_resend(datetime.now(UTC)):
            return False
        for site, request in build_close_requests(store, sites).items():
            await self.messenger.send(site, store.digest, request)
        return True

    async def _handle_wakeups(self, wakeup_event: asyncio.Event) -> None:
        while await wakeup_event.wait():
            wakeup_event.clear()
            self.messenger.reload_trusted_parties()
            self.syft.request_sync()
            for _, on_wakeup in self._subscribers.values():
                on_wakeup()

    async def _send_initial_weights(self) -> None:
        """Answer `_weight_requests` in turn. A slow upload must not delay routing, nor queue repeated requests."""
        while await self._weights_requested.wait():
            self._weights_requested.clear()
            for site, digest in list(self._weight_requests):
                with suppress(FileNotFoundError):
                    weights = self._orchestrator.get_study_store(digest).initial_weights_path.read_bytes()
                    await self.messenger.send(site, digest, StateResponse(content=weights))
                del self._weight_requests[site, digest]

    async def _route_messages(self) -> None:
        async for inbound in self.messenger.receive_messages():
            self._last_heard.record_message(inbound.sender)
            if isinstance(inbound.message, SyftPayload):
                self._syft_message_count += 1
                await self.syft.receive(inbound)
                continue
            if isinstance(inbound.message, StateRequest | ReadinessResponse):
                await self._handle_unsolicited(inbound.sender, inbound.study, inbound.message)
            if callbacks := self._subscribers.get(inbound.study):
                callbacks[0](inbound)
            await inbound.acknowledge()

    async def _handle_unsolicited(self, site: str, digest: str, message: StateRequest | ReadinessResponse) -> None:
        if message.round or not self._orchestrator.has_study(digest):
            return
        store = self._orchestrator.get_study_store(digest)
        if site not in store.list_invited_sites(self.messenger.trusted_parties):
            return
        if isinstance(message, StateRequest):
            if message.state == get_initial_state_id(digest):
                self._weight_requests[site, digest] = None
                self._weights_requested.set()
        elif digest not in self._subscribers and store.load_run_state().phase == "closed":  # the site missed the close
            await self.messenger.send(site, digest, build_close_requests(store, [site])[site])


def build_close_requests(store: OrchestratorStudyStore, sites: Iterable[str]) -> dict[str, CloseRequest]:
    """Return a close request per site. Only members of the last epoch are told the final state."""
    run, epoch_config = store.load_run_state(), store.load_epoch_config()
    members, last_round = (epoch_config.roster, run.rounds[-1].number) if epoch_config and run.rounds else ((), 0)
    state = bytes.fromhex(run.state)
    return {site: CloseRequest(round=last_round, state=state if site in members else None) for site in sites}


async def sync_with_sites(
    home: OrchestratorHome,
    timeout: float,
    submitted: OrchestratorStudyStore | None = None,
    closed: OrchestratorStudyStore | None = None,
) -> None:
    """Exchange Syft messages with the sites, unless another process holds the home's lock.

    Stop once `submitted` has reached its sites. Repeat the close of `closed` to any site that missed it.
    """
    with suppress(HomeLockedError):
        async with OrchestratorConnection.open(home) as connection:
            await connection.wait_until_synced(timeout, submitted)
            if closed and await connection.resend_close_requests(closed):
                await connection.wait_until_synced(timeout)
