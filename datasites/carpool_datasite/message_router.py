"""Route a site's messages to its study sessions. All studies share one mailbox and one Syft client."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from carpool_core.common.serialization import filter_loadable
from carpool_core.common.task_group import run_in_background
from carpool_core.study.messages import ReadinessRequest
from carpool_core.syft_adapter.channel import SyftChannel
from carpool_core.transport.connection import RelayConnector, connect_home, open_connection
from carpool_core.transport.messages import RefusalReason, RequestRefusedError, SyftPayload
from carpool_core.transport.messenger import InboundMessage, Messenger
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.data.retention import enforce_retention_in_thread, run_retention_loop
from carpool_datasite.home import SiteHome
from carpool_datasite.models.builder import NO_HOOKS, BuildHooks, ModelBuildQueue
from carpool_datasite.protocol.checkpoint_pruning import prune_checkpoints
from carpool_datasite.protocol.session import StudySession
from carpool_datasite.protocol.study_context import StudyContext, load_membership
from carpool_datasite.sharing.publisher import ForecastFunction
from carpool_datasite.sharing.service import SharingService
from carpool_datasite.syft_sync import SiteSyftReconciler

if TYPE_CHECKING:
    from carpool_core.syft_adapter.loader import SiteEndpoint


_POLL_INTERVAL_SECONDS = 30  # for manual edits of the policy file
_SYFT_RESEND_SECONDS = 5


async def serve_studies(
    site: SiteHome,
    fork_server: ForkServerClient,
    *,
    connect: RelayConnector = connect_home,
    on_ready: Callable[[], None] = lambda: None,
    compute_forecast: ForecastFunction | None = None,
    build_hooks: BuildHooks = NO_HOOKS,
) -> None:
    """Serve the site's studies until cancelled. Call `on_ready` once messages are being routed.

    With `compute_forecast`, the site also exchanges forecasts with its partners.
    """
    async with (
        run_in_background(run_retention_loop(site)),
        open_connection(site, connect, wait=True) as (messenger, wakeup_event),
        run_in_background() as tasks,
    ):
        router = _MessageRouter(site, messenger, fork_server, tasks, build_hooks)
        await router.recheck_authorizations()
        tasks.create_task(router.syft.run(_SYFT_RESEND_SECONDS))
        if sharing := SharingService(site, messenger, compute_forecast) if compute_forecast else None:
            tasks.create_task(sharing.run())
        tasks.create_task(router.route_messages(sharing))
        tasks.create_task(router.model_builds.run())
        on_ready()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(wakeup_event.wait(), _POLL_INTERVAL_SECONDS)
            if wakeup_event.is_set():  # the new decision may have shortened the retention period
                wakeup_event.clear()
                await enforce_retention_in_thread(site)
            await router.recheck_authorizations()


def _import_endpoint_class() -> type[SiteEndpoint]:
    from carpool_core.syft_adapter.loader import SiteEndpoint

    return SiteEndpoint


class _MessageRouter:
    def __init__(
        self,
        site: SiteHome,
        messenger: Messenger,
        fork_server: ForkServerClient,
        tasks: asyncio.TaskGroup,
        build_hooks: BuildHooks,
    ) -> None:
        self._site, self._messenger, self._fork_server, self._tasks = site, messenger, fork_server, tasks
        self._sessions: dict[str, StudySession] = {}
        self.syft = SyftChannel(site, messenger, _import_endpoint_class, SiteSyftReconciler(site).reconcile)
        self.model_builds = ModelBuildQueue(site, fork_server, build_hooks)
        # Loading a membership removes any secrets that format version 1 stored.
        filter_loadable([store for store in site.list_study_stores() if not store.load_receipt()], load_membership)

    async def recheck_authorizations(self) -> None:
        """Reload the trusted cards and recheck each active study against its grant and the policy."""
        self._messenger.reload_trusted_parties()
        for store in self._site.list_study_stores():
            is_open = store.digest in self._sessions or store.get_status() == "approved"
            if (is_open or store.load_progress().pending_final_state) and (session := self._get_session(store.digest)):
                await session.recheck_authorization()
            prune_checkpoints(store)
        self._request_background_work()
        self._site.log.flush()

    def _request_background_work(self) -> None:
        self.syft.request_sync()
        self.model_builds.request_scan()

    async def route_messages(self, sharing: SharingService | None) -> None:
        """Pass each inbound message to Syft, to `sharing` or to its study's session, until cancelled."""
        async for inbound in self._messenger.receive_messages():
            if isinstance(inbound.message, SyftPayload):
                await self.syft.receive(inbound)
            elif sharing and sharing.handle_message(inbound):
                await inbound.acknowledge()
            elif session := self._get_session(inbound.study):
                await session.enqueue_message(inbound)
            else:
                await self._reject_unknown_study(inbound)

    async def _reject_unknown_study(self, inbound: InboundMessage) -> None:
        if isinstance(inbound.message, ReadinessRequest):
            refusal = RequestRefusedError(RefusalReason.NO_GRANT, "no such study").to_refusal(inbound.message)
            await self._messenger.send(inbound.sender, inbound.study, refusal)
        await inbound.acknowledge()

    def _get_session(self, digest: str) -> StudySession | None:
        if digest not in self._sessions and self._site.has_study(digest):
            filter_loadable([digest], self._open_session)
        return self._sessions.get(digest)

    def _open_session(self, digest: str) -> None:
        context = StudyContext(self._site, self._site.get_study_store(digest), self._fork_server)
        self._sessions[digest] = session = StudySession(context, self._messenger, self._request_background_work)
        self._tasks.create_task(session.run())
