"""Network I/O and timing for a study's protocols: send, resend and time out."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Set
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, cast

from carpool_core.common.task_group import run_in_background
from carpool_core.identity.audit_events import SitesTimedOut
from carpool_core.secure_aggregation.server import ProtocolRun, RequestBatch
from carpool_core.study.messages import AggregateReport, ReadinessResponse
from carpool_core.transport.messages import Message
from carpool_core.transport.messenger import InboundMessage
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.coordination.availability import AvailabilityTracker
from carpool_orchestrator.coordination.progress import ProgressRecorder
from carpool_orchestrator.coordination.step_timer import StepTimer
from carpool_orchestrator.study_store import OrchestratorStudyStore

_RESENDS_PER_TIMEOUT = 6
_GRACE_SECONDS = 0.25  # minimum wait for a previously timed-out site, once the others have responded
_REPORT_DELAY_SECONDS = 1.0
_READINESS_TIMEOUT_SECONDS = 3
_IDLE_RESPONSE_SECONDS = 0.5  # enough for a serving site that has no step in progress


class RequestDispatcher:
    """Sends one study's requests and tracks site availability. `timeout` is in seconds per step."""

    def __init__(
        self,
        connection: OrchestratorConnection,
        store: OrchestratorStudyStore,
        progress: ProgressRecorder,
        timeout: float,
    ) -> None:
        self._connection, self._messenger = connection, connection.messenger
        self._store, self._progress = store, progress
        self.timeout, self.resend_seconds = timeout, timeout / _RESENDS_PER_TIMEOUT
        self._probe_seconds = min(1.0, self.resend_seconds)
        self.availability = AvailabilityTracker(secrets.randbits(60), self._probe_seconds)
        self._received_bytes: Counter[str] = Counter()
        self._batch: RequestBatch[Any, Any] | None = None
        self._early_responses: dict[str, Message] = {}  # by site: key shares that came in its latest report
        self._resend_at, self._reconnect_count = 0.0, self._messenger.reconnect_count
        self._update_event, self._probe_event = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def subscribe(self, *, probe: bool = True) -> AsyncIterator[None]:
        """Receive the study's messages for the duration of the block. With `probe`, also probe unavailable sites."""
        self._refresh_sites()
        with self._connection.subscribe(self._store.digest, self._handle_message, self._refresh_sites):
            async with run_in_background(self._run_probe_loop()) if probe else nullcontext():
                yield

    def reset_received_bytes(self) -> None:
        """Restart the count that `count_received_bytes` returns."""
        self._received_bytes.clear()

    def count_received_bytes(self, sites: Iterable[str]) -> int:
        """Return the total size of the messages received from `sites` since the last reset."""
        return sum(self._received_bytes[site] for site in sites)

    def _refresh_sites(self) -> None:
        if self._reconnect_count != self._messenger.reconnect_count:  # transient responses may have been lost
            self._reconnect_count, self._resend_at = self._messenger.reconnect_count, 0
        self.availability.set_sites(self._store.list_invited_sites(self._messenger.trusted_parties))
        self._update_event.set()
        self._probe_event.set()

    def _handle_message(self, inbound: InboundMessage) -> None:
        self._received_bytes[inbound.sender] += inbound.size
        if self.availability.handle_message(inbound.sender, inbound.message):
            self._probe_event.set()
        if isinstance(inbound.message, ReadinessResponse) and inbound.message.round == 0:
            self._resend_at = 0  # the site was offline and may have missed a transient request
        if self._batch:
            self._batch.receive(inbound.sender, inbound.message)
        if isinstance(inbound.message, AggregateReport) and (shares := inbound.message.next_shares):
            if self._batch and self._batch.response_type is type(shares):
                self._batch.receive(inbound.sender, shares)
            else:
                self._early_responses[inbound.sender] = shares
        self._update_event.set()

    async def _run_probe_loop(self) -> None:
        while True:
            self._probe_event.clear()
            for site, probe in self.availability.create_due_probes(asyncio.get_running_loop().time()).items():
                await self._messenger.send(site, self._store.digest, probe)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._probe_event.wait(), self._probe_seconds)

    async def wait_until(self, condition: Callable[[], object], timeout: float) -> bool:
        """Wait up to `timeout` seconds for `condition`, rechecked on each update; return whether it holds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    self._update_event.clear()
                    await self._update_event.wait()
        return bool(condition())

    async def wait_for_probe_responses(self) -> bool:
        """Wait briefly for every site to respond to a probe; return whether all did."""
        timeout = min(_READINESS_TIMEOUT_SECONDS, self.timeout)
        return await self.wait_until(lambda: not self.availability.unresponsive_sites, timeout)

    async def send_requests[M: Message](
        self, step: str, requests: Mapping[str, Message], response_type: type[M]
    ) -> dict[str, M]:
        """Send each site its request, and return by site the responses that arrive in time."""
        batch = RequestBatch(step, requests, response_type, lambda _, response: response)
        return (await self.collect_responses(batch)).responses

    async def queue_requests[M: Message](
        self, step: str, requests: Mapping[str, Message], response_type: type[M], busy_sites: Set[str]
    ) -> dict[str, M]:
        """Put each site's request in its mailbox, and return by site the responses of those that are serving.

        `busy_sites` get longer to respond. A site that does not respond has not timed out: it handles the request when
        it next serves.
        """
        messenger = self._messenger
        outbound = {site: messenger.encrypt_message(site, self._store.digest, requests[site]) for site in requests}
        self._batch = batch = RequestBatch(step, requests, response_type, lambda _, response: response)
        try:
            for message in outbound.values():
                await messenger.send_packets(message)
            await self.wait_until(lambda: not batch.pending_sites, min(_IDLE_RESPONSE_SECONDS, self.timeout))
            for site in batch.pending_sites:  # in case it was lost; a mailbox stores it once
                await messenger.send_packets(outbound[site], resend=True)
            await self._connection.syft.wait_until(lambda: True, self.timeout)
            timeout = min(_READINESS_TIMEOUT_SECONDS, self.timeout)
            await self.wait_until(lambda: busy_sites.isdisjoint(batch.pending_sites), timeout)
        finally:
            self._batch = None
        return batch.responses

    async def run_protocol[R](self, protocol: ProtocolRun[R]) -> R | None:
        """Collect responses for each batch that `protocol` yields, and return its result."""
        while True:
            try:
                batch = next(protocol)
            except StopIteration as stop:
                return cast("R | None", stop.value)
            await self.collect_responses(batch)

    async def collect_responses[A: RequestBatch[Any, Any]](
        self, batch: A, prepare_resend: Callable[[], Awaitable[Message]] | None = None
    ) -> A:
        """Send `batch` and resend until it completes or times out. Sites that time out become unavailable.

        `prepare_resend` is called before the first resend, and returns the request to resend to every site.
        """
        messenger, clock = self._messenger, asyncio.get_running_loop().time
        timed_out, start_time = self.availability.timed_out_sites, clock()

        def is_complete() -> bool:
            return batch.quorum_impossible or not batch.pending_sites

        def is_grace_period_due() -> bool:
            has_quorum = not batch.failed and bool(batch.responses)
            stragglers = timer.list_idle_sites(timed_out.intersection(batch.pending_sites), self.timeout)
            return is_complete() or (has_quorum and len(stragglers) == len(batch.pending_sites))

        self._batch = batch
        self.availability.record_requests(batch.requests)
        try:
            while self._early_responses:
                batch.receive(*self._early_responses.popitem())
            outbound = {}
            for site in batch.pending_sites:
                outbound[site] = messenger.encrypt_message(site, self._store.digest, batch.requests[site])
                await messenger.send_packets(outbound[site])
            timer = StepTimer(messenger.transfers, self._store.digest, self.timeout)
            self._resend_at = clock() + self.resend_seconds
            while timer.get_remaining_seconds(batch.pending_sites) > 0:
                if await self.wait_until(is_grace_period_due, min(_REPORT_DELAY_SECONDS, self._resend_at - clock())):
                    grace_seconds = max(_GRACE_SECONDS, (clock() - start_time) / 2)
                    await self.wait_until(is_complete, min(grace_seconds, timer.get_remaining_seconds(())))
                    if is_grace_period_due():  # else an upload has started
                        break
                self._progress.report_activity(dict.fromkeys(batch.pending_sites, f"no answer to `{batch.step}` yet"))
                if clock() >= self._resend_at:
                    self._resend_at = clock() + self.resend_seconds
                    if prepare_resend:
                        request, prepare_resend = await prepare_resend(), None
                        for site in batch.pending_sites:
                            outbound[site] = messenger.encrypt_message(site, self._store.digest, request)
                    for site in timer.list_idle_sites(batch.pending_sites, self.resend_seconds):
                        await messenger.send_packets(outbound[site], resend=True)
        finally:
            self._batch = None
        if not batch.quorum_impossible and batch.pending_sites:
            self._store.log_event(SitesTimedOut(step=batch.step, sites=tuple(batch.pending_sites)))
            self.availability.record_timeouts(batch.pending_sites)
            self._probe_event.set()
        self._progress.report_activity({})
        return batch
