"""The message loop of one study at a site."""

import asyncio
import hashlib
import logging
from collections.abc import Callable
from enum import Enum, auto

from carpool_core.errors import AuditLogWriteError
from carpool_core.identity.audit_events import RequestRefused
from carpool_core.secure_aggregation.messages import (
    JoinEpochRequest,
    KeyGenerationRequest,
    ShareKeysRequest,
    ShareKeysResponse,
    StatementRequest,
)
from carpool_core.study.messages import (
    AggregateNotification,
    AggregateReport,
    CloseRequest,
    FinalizeRequest,
    ModelRequest,
    ReadinessRequest,
    ReadinessResponse,
    StateRequest,
    StateResponse,
)
from carpool_core.transport.messages import MAX_LARGE_MESSAGE_BYTES, Message, RefusalReason, RequestRefusedError
from carpool_core.transport.messenger import InboundMessage, Messenger, OutboundMessage
from carpool_datasite.protocol import handlers
from carpool_datasite.protocol.aggregate_handler import handle_aggregate
from carpool_datasite.protocol.aggregation_round import AggregationRound, StepRequest, start_round, try_start_round
from carpool_datasite.protocol.state_transfer import StateFetcher, StateMissing, handle_state_request
from carpool_datasite.protocol.study_context import MessageDeferred, StudyContext
from carpool_policy.context import Use

log = logging.getLogger(__name__)

_MAX_QUEUED_EVENTS = 512
_MAX_QUEUED_BYTES = 2 * MAX_LARGE_MESSAGE_BYTES
_IDLE_TIMEOUT_SECONDS = 900


class _Command(Enum):
    RETRY_DEFERRED = auto()
    FINALIZE_MODEL = auto()


class StudySession:
    """Handles a study's messages one at a time, and acknowledges each after responding.

    `on_finish` is called when the study has been closed, or has got its final state afterwards.
    """

    def __init__(self, context: StudyContext, messenger: Messenger, on_finish: Callable[[], None]) -> None:
        self._context, self._messenger, self._on_finish = context, messenger, on_finish
        self._orchestrator, self._digest = context.orchestrator_id, context.store.digest
        self._events: asyncio.Queue[InboundMessage | _Command] = asyncio.Queue()
        self._queued_bytes = 0
        self._deferred: dict[int, InboundMessage] = {}  # by message kind
        self._fetcher = StateFetcher(context)
        self._aggregation: AggregationRound | None = None
        self._answered_early: ShareKeysRequest | None = None  # answered in a report, and not yet received
        self._cached_responses: dict[tuple[int, int], OutboundMessage] = {}  # by (round, kind)
        self._announced: tuple[str, int] | None = None  # (config fingerprint, reconnect count)
        self._last_refusal = ""

    async def enqueue_message(self, inbound: InboundMessage) -> None:
        """Queue `inbound`, or acknowledge and drop it if the queue would exceed its count or byte limit."""
        if self._events.qsize() < _MAX_QUEUED_EVENTS and self._queued_bytes + inbound.size <= _MAX_QUEUED_BYTES:
            self._queued_bytes += inbound.size
            self._events.put_nowait(inbound)
        else:
            await inbound.acknowledge()

    async def recheck_authorization(self) -> None:
        """Close a stale runtime, announce readiness, and retry a pending finalization or state request.

        Called after every decision, and periodically.
        """
        context = self._context
        await context.runtimes.close_stale()
        announcement, needs_finalize = (None, context.progress.pending_final_state and context.store.load_receipt())
        use: Use = "finish" if needs_finalize else "study"
        try:
            with context.authorize(use, roster=()) as authorization:
                fingerprint = handlers.compute_config_fingerprint(context, authorization)
            announcement = fingerprint, self._messenger.reconnect_count
        except RequestRefusedError as refusal:
            if refusal.reason is RefusalReason.NO_GRANT:  # the close of a revoked study may never arrive
                self._discard_secrets()
                self._fetcher.discard_key()
                context.renew_session_id()
                self._retry_deferred()
        if announcement is not None and announcement != self._announced:
            if needs_finalize:
                self._events.put_nowait(_Command.FINALIZE_MODEL)
            else:
                response = ReadinessResponse(config_fingerprint=announcement[0])
                await self._messenger.send(self._orchestrator, self._digest, response)
        self._announced = announcement
        if self._fetcher.poll_timeout():  # the retry asks other peers
            self._events.put_nowait(_Command.RETRY_DEFERRED)

    async def run(self) -> None:
        """Process events until cancelled, releasing resources after each idle timeout."""
        try:
            while True:
                try:
                    async with asyncio.timeout(_IDLE_TIMEOUT_SECONDS):
                        event = await self._events.get()
                except TimeoutError:
                    if self._aggregation is None or self._aggregation.contribution_task.done():
                        await self._release_resources()
                    continue
                if isinstance(event, InboundMessage):
                    self._queued_bytes -= event.size
                    await self._process_message(event)
                elif event is _Command.FINALIZE_MODEL:
                    await self._finalize_pending_model()
                else:
                    for kind in sorted(self._deferred, key=lambda kind: self._deferred[kind].message.round):
                        await self._process_message(self._deferred.pop(kind), is_retry=True)
        finally:
            await self._release_resources()

    async def _finalize_pending_model(self) -> None:
        try:
            if state := self._context.progress.pending_final_state:
                handlers.accept_final_state(self._context, state)
                self._on_finish()
        except RequestRefusedError as refusal:
            self._context.save_progress(last_error=refusal.detail)
        except StateMissing:
            self._context.save_progress(
                last_error="the site was offline during the last round, and never got the final state"
            )
        await self._release_resources()

    async def _release_resources(self) -> None:
        self._leave_round()
        await self._context.release_resources()

    def _discard_secrets(self) -> None:
        self._leave_round()  # the round has its own references to the epoch's secrets
        self._context.discard_epoch_secrets()

    def _leave_round(self) -> None:
        if self._aggregation:
            self._aggregation.discard_secrets()
        self._aggregation = None
        self._cached_responses.clear()

    async def _process_message(self, inbound: InboundMessage, *, is_retry: bool = False) -> None:
        try:
            await self._handle_message(inbound)
        except MessageDeferred as deferral:
            if isinstance(deferral, StateMissing) and not (is_retry and deferral.state_id == self._fetcher.state_id):
                for source_id, request in self._fetcher.build_requests(deferral).items():
                    await self._send_message(source_id, request)
            await self._defer_message(inbound)
            return
        except RequestRefusedError as refusal:
            await self._send_refusal(inbound, refusal)
        except AuditLogWriteError, OSError:
            raise
        except Exception as error:  # one invalid message must not stop the site
            log.exception("A message for %s was dropped", self._context.store)
            detail = f"handling the message raised {type(error).__name__}"
            await self._send_refusal(inbound, RequestRefusedError(RefusalReason.PROTOCOL, detail))
        await inbound.acknowledge()

    async def _defer_message(self, inbound: InboundMessage) -> None:
        """Defer `inbound`. Per message kind, retain the highest round and acknowledge the other."""
        existing = self._deferred.setdefault(inbound.message.kind, inbound)
        if existing is not inbound:
            older, newer = sorted([existing, inbound], key=lambda candidate: candidate.message.round)
            self._deferred[inbound.message.kind] = newer
            await older.acknowledge()

    async def _handle_message(self, inbound: InboundMessage) -> None:
        context, message = self._context, inbound.message
        if isinstance(message, StateResponse):
            max_round = max((deferred.message.round for deferred in self._deferred.values()), default=0)
            if self._fetcher.handle_response(inbound.sender, message, max_round):
                self._events.put_nowait(_Command.RETRY_DEFERRED)
        elif isinstance(message, StateRequest):
            if state_response := handle_state_request(context, inbound.sender, message):
                await self._send_message(inbound.sender, state_response)
        elif inbound.sender == self._orchestrator:
            if cached := self._cached_responses.get((message.round, message.kind)):
                with context.authorize():
                    pass
                await self._send_packets(cached, resend=True)
            elif response := await self._build_response(message):
                self._last_refusal = ""
                size = len(self._aggregation.request.cohort) if self._aggregation else 1
                outbound = self._messenger.encrypt_message(inbound.sender, self._digest, response, sender_count=size)
                if isinstance(message, ShareKeysRequest | StepRequest | AggregateNotification):
                    self._cached_responses[message.round, message.kind] = outbound
                await self._send_packets(outbound)

    async def _build_response(self, message: Message) -> Message | None:
        context, aggregation = self._context, self._aggregation
        if isinstance(message, StepRequest):
            if aggregation is None or aggregation.request.round != message.round:
                with context.authorize():  # a revocation ends the round too, and is the more useful reason
                    raise RequestRefusedError(RefusalReason.SITTING_OUT, "this site did not start the round")
            return aggregation.handle_step(message)
        if isinstance(message, AggregateNotification):
            return await self._handle_notification(message)
        if aggregation and message == aggregation.request:
            if self._answered_early == message:  # the request crossed the report that answers it
                self._answered_early = None
                return None
            with context.authorize():
                return aggregation.key_shares
        if aggregation and not aggregation.contribution_task.done():
            raise MessageDeferred
        match message:
            case ShareKeysRequest():
                return self._enter_round(await start_round(context, message))
            case ReadinessRequest():
                return await handlers.handle_readiness(context, message)
            case StatementRequest() | KeyGenerationRequest() | JoinEpochRequest():
                return await handlers.handle_handshake(context, message)
            case FinalizeRequest():
                return await handlers.handle_finalize(context, message)
            case ModelRequest():
                return handlers.handle_model_request(context, message)
            case CloseRequest():
                self._discard_secrets()  # first, because the close may wait for a peer to send the final state
                response = await handlers.handle_close(context, message)
                self._fetcher.discard_key()
                await self._release_resources()
                self._announced = None
                self._on_finish()
                log.info("%s is closed", context.store)
                return response
        return None

    async def _handle_notification(self, message: AggregateNotification) -> AggregateReport:
        """Apply the sum. If a next round is announced, handle it as a ShareKeysRequest that came just afterwards."""
        context, next_round = self._context, message.next_round
        report = handle_aggregate(context, message, await self._fetch_sum(message))
        self._retry_deferred()  # a deferred message may need the new state
        is_busy = self._aggregation and not self._aggregation.contribution_task.done()
        if next_round and context.site_id in next_round.cohort and not (is_busy or report.has_converged):
            request = next_round.build_request(message.certificate.invite, report.state)
            if aggregation := try_start_round(context, request):
                self._answered_early = request
                return report.replace(next_shares=self._enter_round(aggregation))
        return report

    async def _fetch_sum(self, message: AggregateNotification) -> bytes | None:
        """Return the bytes that have `message.sum_hash`, from `message` or else from the object store."""
        if hashlib.sha256(message.content).digest() == message.sum_hash:
            return message.content
        return await self._messenger.get_object(self._orchestrator, self._digest, message.size, message.sum_hash)

    def _enter_round(self, aggregation: AggregationRound) -> ShareKeysResponse:
        """Drop the previous round's secrets and responses, and return the key shares of `aggregation`."""
        self._leave_round()
        self._aggregation = aggregation
        aggregation.contribution_task.add_done_callback(self._on_contribution_done)
        return aggregation.key_shares

    def _on_contribution_done(self, task: asyncio.Task[object]) -> None:
        if not task.cancelled():
            task.exception()  # mark as retrieved; the masked-input step raises it again
        self._retry_deferred()

    def _retry_deferred(self) -> None:
        if self._deferred:
            self._events.put_nowait(_Command.RETRY_DEFERRED)

    async def _send_refusal(self, inbound: InboundMessage, refusal: RequestRefusedError) -> None:
        context = self._context
        if refusal.detail != self._last_refusal:
            self._last_refusal = refusal.detail
            # The detail can contain a path or policy text, so only the reason is logged.
            event = RequestRefused(reason=refusal.reason.name, round=inbound.message.round)
            context.site.log.append(event, self._digest)
            if refusal.reason not in (RefusalReason.SITTING_OUT, RefusalReason.HANDSHAKE, RefusalReason.NO_GRANT):
                log.warning("Refused a step of %s: %s", context.store, refusal.detail)
                context.save_progress(last_error=refusal.detail)
        if inbound.sender == self._orchestrator:
            await self._send_message(inbound.sender, refusal.to_refusal(inbound.message))

    async def _send_message(self, recipient: str, message: Message) -> None:
        await self._send_packets(self._messenger.encrypt_message(recipient, self._digest, message))

    async def _send_packets(self, outbound: OutboundMessage, *, resend: bool = False) -> None:
        size = await self._messenger.send_packets(outbound, resend=resend)
        self._context.update_progress(bytes_sent=self._context.progress.bytes_sent + size)
