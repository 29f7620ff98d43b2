"""Tell each site the final state, then fetch the model and pool the test errors if they are released."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from carpool_core.common.atomic_io import write_atomic
from carpool_core.errors import CarpoolError
from carpool_core.forecasting.training.tensors import read_weights
from carpool_core.identity.audit_events import ModelReceived
from carpool_core.queries.evaluation import EvaluationQuery
from carpool_core.secure_aggregation.epoch import EpochConfig
from carpool_core.secure_aggregation.server import RequestBatch
from carpool_core.study.messages import FinalizeRequest, FinalizeResponse, ModelRequest, ModelResponse
from carpool_orchestrator.coordination.aggregator import SecureAggregator
from carpool_orchestrator.coordination.availability import AvailabilityTracker
from carpool_orchestrator.coordination.cohort_selection import Cohort, select_present_sites
from carpool_orchestrator.coordination.dispatcher import RequestDispatcher
from carpool_orchestrator.coordination.progress import ProgressRecorder
from carpool_orchestrator.study_store import OrchestratorStudyStore

_MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class EvaluationWorkflow:
    """Runs the steps between one study's last round and its closing."""

    store: OrchestratorStudyStore
    progress: ProgressRecorder
    availability: AvailabilityTracker
    dispatcher: RequestDispatcher
    aggregator: SecureAggregator

    async def finalize_and_evaluate(self) -> None:
        """Announce the final state, then save its model and its test errors as far as the policies allow."""
        state, query = bytes.fromhex(self.progress.run_state.state), EvaluationQuery()
        for _ in range(_MAX_ATTEMPTS):
            epoch_config, members = await self.aggregator.wait_for_cohort(lambda ready, _: ready)
            self.progress.begin_stage("scoring the model at each site")
            requests = dict.fromkeys(members, FinalizeRequest(round=self.aggregator.sequence.last_round, state=state))
            finalized = await self.dispatcher.send_requests("finish", requests, FinalizeResponse)
            if self.availability.needs_handshake or not finalized:
                continue
            if epoch_config.release_limits.model and not self.store.model_path.exists():
                await self._fetch_model(list(finalized), state)
            if not (self._can_evaluate(epoch_config) and (cohort := self._select_cohort(epoch_config, finalized))):
                return
            if result := await self.aggregator.run_aggregation(epoch_config, cohort, state, query):
                test = query.decode_errors(self.store.spec, result.report.statistics)  # empty if it is withheld
                self.progress.update_run_state(test=test, test_sites=result.survivors if test else ())
                return

    def _can_evaluate(self, epoch_config: EpochConfig) -> bool:
        run = self.progress.run_state
        is_allowed = epoch_config.release_limits.errors and self.aggregator.sequence.remaining_sum_count > 0
        return is_allowed and not (run.test or run.has_diverged)

    def _select_cohort(self, epoch_config: EpochConfig, sites: Collection[str]) -> Cohort | None:
        draw = self.aggregator.get_cohort_plan(epoch_config).get_whole_pool()
        return select_present_sites(draw, sites, epoch_config.parameters_by_site)

    async def _fetch_model(self, sites: Iterable[str], state: bytes) -> None:
        request = ModelRequest(round=self.aggregator.sequence.last_round, state=state)
        for site in sites:
            batch = RequestBatch("model", {site: request}, ModelResponse, _parse_weights)
            if weights := (await self.dispatcher.collect_responses(batch)).responses.get(site):
                self.store.log_event(ModelReceived(site=site))
                write_atomic(self.store.model_path, weights)
                return


def _parse_weights(_site: str, response: ModelResponse) -> bytes | None:
    with suppress(CarpoolError):
        return response.weights if read_weights(response.weights) else None
    return None
