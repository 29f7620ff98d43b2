"""A site's side of a training round: compute the update, and apply the average."""

import logging

import numpy as np

from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.forecasting.training.early_stopping import has_converged
from carpool_core.identity.audit_events import SumApplied, SumDecrypted
from carpool_core.queries.rounding import round_count, round_ratio
from carpool_core.queries.training import TrainingQuery, TrainingStatistics
from carpool_core.secure_aggregation.client import DecryptedSum
from carpool_core.secure_aggregation.encoding import VectorEncoding
from carpool_core.secure_aggregation.membership import ReplayCounters
from carpool_core.secure_aggregation.messages import ShareKeysRequest
from carpool_core.study.bundle import Study
from carpool_core.study.cohorts import CohortDraw
from carpool_core.study.messages import AggregateReport
from carpool_core.transport.messages import RefusalReason, require
from carpool_datasite.authorization import Authorization
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.protocol.checkpoints import Checkpoint
from carpool_datasite.protocol.state_transfer import get_checkpoint
from carpool_datasite.protocol.study_context import StudyContext
from carpool_datasite.queries.base import QueryContribution, QueryHandler
from carpool_policy.context import ActionFields

log = logging.getLogger(__name__)

_MAX_SHARED_ERROR = 1e6  # keeps a diverged model's error sum within the encoding's range


class TrainingHandler(QueryHandler[TrainingQuery]):
    """The constructor raises ValueError if the query's settings are outside the approved ranges."""

    training_config: TrainingConfig
    _base: Checkpoint  # the state that the round starts from, or its result if that is already applied

    def __init__(self, context: StudyContext, study: Study, request: ShareKeysRequest, query: TrainingQuery) -> None:
        super().__init__(context, study, request, query)
        self.training_config = query.build_training_config(study.spec)

    def get_encoding(self) -> VectorEncoding:
        """Return the layout for the base state's parameter count."""
        return self.query.get_encoding(self.study.spec, self._base.state.parameter_count)

    @property
    def single_use_tag(self) -> str | None:
        """A site uploads its validation error once per state."""
        return f"validation {self.request.state[:16].hex()}" if self.query.has_validation else None

    def draw_cohort(self) -> CohortDraw:
        """Return the query's draw. Refuse one beyond the approved number."""
        spec, draw_index = self.study.spec, self.query.draw_index
        require(draw_index <= spec.max_draw_index, f"only {spec.max_draw_index} cohorts can be drawn")
        return self.context.get_cohort_plan(spec).draw_cohort(draw_index, self.query.cohort_size)

    def describe_draw(self, counters: ReplayCounters) -> tuple[ReplayCounters, dict[str, object]]:
        """Return `counters` with this draw as the last, and the draw's index and any tuned size."""
        query = self.query
        return counters.replace(last_draw=query.draw_index), {"draw": query.draw_index, "tuned_size": query.cohort_size}

    def prepare_contribution(self) -> ActionFields:
        """Load the base state, and refuse a reused draw or more rounds than were approved."""
        require(self.query.draw_index > self.context.counters.last_draw, "the draw_index has already been used")
        require(not self.context.progress.finalized_state, "this site has finished training")
        self._base = get_checkpoint(self.context, self.study, self.request.state, self.request.cohort)
        max_rounds = self.training_config.rounds
        require(self._base.state.round_count < max_rounds, f"only {max_rounds} rounds were approved")
        return {}

    async def compute_contribution(self, runtime: SharedRuntime, weight: float) -> QueryContribution:
        """Train from the base state. Return the clipped update, with the validation errors times `weight`."""
        base, checkpoints = self._base, self.context.checkpoints
        local_state = checkpoints.load_local_parameters(base)
        with runtime.use_trainer() as trainer:
            result = await trainer.train(base.state, local_state, self.request.round)
        checkpoints.save_local_parameters(result.local_state)
        error = count = 0.0
        if result.validation_count:
            own_error = result.validation_error_sum / result.validation_count
            self.context.update_progress(own_validation_error=own_error)
            self.context.validation.record_error(self.query.trial, base.state, local_state, own_error)
            if self.query.has_validation and runtime.can_share_validation:
                error, count = min(own_error, _MAX_SHARED_ERROR), round_count(result.validation_count) * weight
        update, is_clipped = self.get_encoding().clip_update(result.update)
        statistics = TrainingStatistics(error * count, count, is_clipped, count > 0)
        return QueryContribution(np.array(statistics), update, is_clipped)

    def prepare_result(self, survivors: tuple[str, ...]) -> None:
        """Load the state that the sum applies to. Refuse a sum that is older than the latest state."""
        require(not self.context.progress.finalized_state, "this site has finished training", RefusalReason.SITTING_OUT)
        latest, number = self.context.checkpoints.latest, self.request.round
        require(not latest or latest.round <= number, "the sum is stale", RefusalReason.SITTING_OUT)
        if latest and latest.round == number:
            self._base = latest
        else:
            self._base = get_checkpoint(self.context, self.study, self.request.state, survivors)

    def count_contributors(self, total: DecryptedSum) -> int:
        """Return the number of sites with validation readings."""
        return round(TrainingStatistics(*total.statistics.tolist()).contributor_count)

    def apply_result(self, authorization: Authorization, event: SumDecrypted, total: DecryptedSum) -> AggregateReport:
        """Apply the average at most once. Report the new state, and the errors if they are released."""
        statistics = TrainingStatistics(*total.statistics.tolist())
        context, state, error = self.context, self._base.state, statistics.validation_error
        if self._base.round == event.round:
            authorization.log_events(event)
        else:
            state = state.apply_update(total.average, error, self.training_config, total.salt)
            authorization.log_events(SumApplied(round=event.round, survivors=event.survivors, state=state.digest.hex()))
            context.checkpoints.add_checkpoint(Checkpoint(event.round, state), self._base)
            rounds = 0 if self.query.trial else state.round_count
            # The count may be stale after a power failure; only a change to or from 0 needs fsync.
            durable = bool(rounds) != bool(context.progress.rounds)
            context.save_progress(rounds=rounds, pooled_validation_error=error, last_error=None, durable=durable)
            position = (
                f"{'trial ' if self.query.trial else ''}round {state.round_count} of {self.training_config.rounds}"
            )
            log.info("%s: %s, with %d sites", context.store, position, event.survivors)
        report = AggregateReport(
            round=event.round,
            state=state.digest,
            clipped_count=min(max(0, round(statistics.clipped_count)), event.survivors),
            is_diverged=context.validation.is_diverged(self.query.trial),
        )
        if not authorization.can_release(self.query.release_category):
            return report
        return report.replace(
            validation_error=error and round_ratio(error),
            step_size=round_ratio(np.sqrt(np.square(total.average).sum())),
            has_converged=has_converged(state.history, self.training_config),
        )
