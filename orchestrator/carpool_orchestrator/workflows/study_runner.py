"""Run a study's phases from its saved state, and close it."""

import time
from collections.abc import Collection

from carpool_core.identity.audit_events import StudyClosed
from carpool_core.study.messages import CloseRequest, CloseResponse
from carpool_orchestrator.connection import OrchestratorConnection, build_close_requests
from carpool_orchestrator.coordination.aggregator import SecureAggregator
from carpool_orchestrator.coordination.dispatcher import RequestDispatcher
from carpool_orchestrator.coordination.progress import ProgressCallback, ProgressRecorder
from carpool_orchestrator.models import RunState
from carpool_orchestrator.study_store import OrchestratorStudyStore
from carpool_orchestrator.workflows.evaluation import EvaluationWorkflow
from carpool_orchestrator.workflows.statistics import pool_statistics
from carpool_orchestrator.workflows.training import TrainingWorkflow

_SUM_BYTES_PER_PARAMETER = 8.5  # with the margin below, an upper bound on an aggregate's size at the relay
_SUM_MARGIN_BYTES = 1_000_000
_RECENT_ROUND_SECONDS = 10  # if the run state is newer, sites may still be training for an interrupted round


class StudyRunner:
    """Runs one study. `timeout` is in seconds per protocol step; `on_progress` is called on each change."""

    def __init__(
        self,
        connection: OrchestratorConnection,
        store: OrchestratorStudyStore,
        timeout: float,
        on_progress: ProgressCallback = lambda run_state, activity: None,
    ) -> None:
        self.store, self._timeout, self._messenger, self._syft = store, timeout, connection.messenger, connection.syft
        self.progress = progress = ProgressRecorder(store, self._messenger, on_progress)
        self.dispatcher = dispatcher = RequestDispatcher(connection, store, progress, timeout)
        self._availability = availability = dispatcher.availability
        self.aggregator = aggregator = SecureAggregator(store, self._messenger, progress, availability, dispatcher)
        self.training = TrainingWorkflow(store, progress, availability, dispatcher, aggregator)
        self.evaluation = EvaluationWorkflow(store, progress, availability, dispatcher, aggregator)

    @property
    def run_state(self) -> RunState:
        """The run state as last saved."""
        return self.progress.run_state

    async def run_study(self) -> None:
        """Train, finalize, evaluate and close the study, continuing from its saved state."""
        async with self.dispatcher.subscribe():
            if self.run_state.phase == "open":
                if not self.aggregator.sequence.last_round:
                    await self._wait_for_renewals()
                await self.aggregator.wait_for_sites()
                if self.store.spec.has_model:
                    if not (self.run_state.round_count or self.run_state.last_listed_day):
                        self.progress.update_run_state(last_listed_day=self.store.get_last_listed_day())
                    await self.training.run_remaining_rounds()
                    await self.evaluation.finalize_and_evaluate()
                elif self.run_state.ending is None:
                    await pool_statistics(self.store, self.progress, self.aggregator)
            requests = await self._begin_closing("it was closed")
            ready = {site: requests.pop(site) for site in self._availability.get_ready_sites() if site in requests}
            for site, request in requests.items():  # queued in their mailboxes
                await self._messenger.send(site, self.store.digest, request)
            await self._finish_closing(await self.dispatcher.send_requests("close", ready, CloseResponse))

    async def _wait_for_renewals(self) -> None:
        """In a retrain, wait one step for the base study's sites: one that misses it cannot renew the next."""
        store, base_digest = self.store, self.store.spec.start_from
        if not base_digest or not store.orchestrator.has_study(base_digest):
            return
        base = store.orchestrator.get_study_store(base_digest)
        if base.study.terms_digest != store.study.terms_digest:
            return
        members = {site for site, response in base.load_responses().by_site.items() if response.status == "finished"}
        members &= store.load_invited_names().keys()

        def have_all_decided() -> bool:
            responses = store.load_responses().by_site
            decided = {site for site in responses if responses[site].status not in ("not delivered", "waiting")}
            self.progress.report_activity(dict.fromkeys(sorted(members - decided), "it has not approved yet"))
            return members <= decided

        self.progress.begin_stage("waiting for approvals")
        await self._syft.wait_until(have_all_decided, self._timeout)

    async def close_study(self) -> None:
        """Close the study without further training or evaluation. Late receipts are collected by the next sync."""
        was_running = time.time() - self.store.run_state_path.stat().st_mtime < _RECENT_ROUND_SECONDS
        busy_sites = self.store.load_approvers() if was_running else set()
        # A probe would make each site load its readings and start a worker.
        async with self.dispatcher.subscribe(probe=False):
            requests = await self._begin_closing("the orchestrator closed it")
            closed = await self.dispatcher.queue_requests("close", requests, CloseResponse, busy_sites)
            await self._finish_closing(self.store.load_approvers().intersection(closed))

    async def _begin_closing(self, reason: str) -> dict[str, CloseRequest]:
        """Log the close, delete the last sum from the relay, and return each invited site's request."""
        store, messenger, run = self.store, self._messenger, self.run_state
        self.progress.begin_stage("collecting receipts")
        store.log_event(StudyClosed(rounds=len(run.rounds)))
        self.progress.update_run_state(phase="closing", ending=run.ending or reason)
        await messenger.delete_object(store.digest, int(run.parameters * _SUM_BYTES_PER_PARAMETER) + _SUM_MARGIN_BYTES)
        return build_close_requests(store, store.list_invited_sites(messenger.trusted_parties))

    async def _finish_closing(self, sites: Collection[str]) -> None:
        """Wait one step for the receipts of `sites`, and mark the study as closed."""

        def has_all_receipts() -> bool:
            responses = self.store.load_responses().by_site
            return all(site in responses and responses[site].receipt for site in sites)

        await self._syft.wait_until(has_all_receipts, self._timeout)
        self.progress.update_run_state(phase="closed")
