"""The training loop: select a cohort, average its updates, and repeat until the study stops."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation.epoch import EpochConfig
from carpool_core.study.spec import MAX_SKIPPED_DRAWS
from carpool_orchestrator.coordination.aggregator import PlannedRound, SecureAggregator
from carpool_orchestrator.coordination.availability import AvailabilityTracker
from carpool_orchestrator.coordination.cohort_selection import select_training_cohort
from carpool_orchestrator.coordination.dispatcher import RequestDispatcher
from carpool_orchestrator.coordination.progress import ProgressRecorder
from carpool_orchestrator.models import ClusteringResult, RoundResult, Settings
from carpool_orchestrator.study_store import OrchestratorStudyStore

DIVERGED_ENDING = (
    "training diverged: several sites' own validation errors stayed far above their best, "
    "from too high a learning rate or a member's faulty updates"
)


class CompletedRound(NamedTuple):
    """A round that the members applied."""

    state: bytes
    result: RoundResult
    has_validation: bool  # whether the sites were asked for their validation errors
    has_converged: bool
    has_diverged: bool


@dataclass(frozen=True)
class TrainingWorkflow:
    """Runs one study's training rounds."""

    store: OrchestratorStudyStore
    progress: ProgressRecorder
    availability: AvailabilityTracker
    dispatcher: RequestDispatcher
    aggregator: SecureAggregator

    def can_run_round(self) -> bool:
        """Return whether the sites accept another round, with one sum left for the test errors."""
        return self.aggregator.has_announced_round or self._has_spare_round()

    def _has_spare_round(self) -> bool:
        has_draws = self.aggregator.sequence.last_draw + MAX_SKIPPED_DRAWS <= self.store.spec.max_draw_index
        return has_draws and self.aggregator.sequence.remaining_sum_count > 1

    async def run_remaining_rounds(self) -> None:
        """Train from the saved run state until a limit, convergence or divergence, saving each round."""
        while (run := self.progress.run_state).ending is None:
            if run.round_count >= self.store.spec.training.rounds:
                self.progress.update_run_state(ending="it ran all its rounds")
            elif not self.can_run_round():
                self.progress.update_run_state(ending="too many rounds failed, and it used all its approved sums")
            elif completed := await self.run_round(
                bytes.fromhex(run.state),
                run.tuned_settings,
                has_next=run.round_count + 1 < self.store.spec.training.rounds,
            ):
                changes: dict[str, object] = {"state": completed.state.hex(), "rounds": (*run.rounds, completed.result)}
                if completed.has_diverged:
                    changes |= {"ending": DIVERGED_ENDING, "has_diverged": True}
                elif completed.has_converged and run.round_count + 1 < self.store.spec.training.rounds:
                    changes["ending"] = "the validation error had stopped improving"
                self.progress.update_run_state(**changes)

    async def run_round(
        self, state: bytes, settings: Settings, description: str = "training", trial: int = 0, *, has_next: bool = False
    ) -> CompletedRound | None:
        """Run one round from `state`, in tuning trial number `trial` if that is not 0. Return None to retry.

        With `has_next`, the sites begin another round with the same settings as soon as they have this one's result.
        """
        aggregator, tuned_size = self.aggregator, int(settings.get("cohort_size", 0)) or None

        def plan_round(ready: Sequence[str], config: EpochConfig, has_validation: bool) -> PlannedRound | None:
            plan, parameters = aggregator.get_cohort_plan(config), config.parameters_by_site
            timed_out, last_draw = self.availability.timed_out_sites, aggregator.sequence.last_draw
            if not (cohort := select_training_cohort(plan, set(ready), parameters, timed_out, last_draw, tuned_size)):
                return None
            fields = {"draw_index": cohort.draw_index, "has_validation": has_validation}
            return PlannedRound(
                config, cohort, TrainingQuery.model_validate(fields | {"tuned": settings, "trial": trial})
            )

        def plan_next_round(ready: Sequence[str], config: EpochConfig) -> PlannedRound | None:
            return plan_round(ready, config, has_validation=True) if has_next and self._has_spare_round() else None

        planned = announced = aggregator.take_announced_round(state)
        if planned is None:
            if not self._has_spare_round():  # the announced round was the last, and is void
                return None
            is_unused = aggregator.sequence.is_state_unused(state)
            _, planned = await aggregator.wait_for_cohort(partial(plan_round, has_validation=is_unused))
        epoch_config, cohort, query = planned
        self._save_clustering(epoch_config)
        self.progress.begin_stage(description)
        self.dispatcher.reset_received_bytes()
        start_time = time.perf_counter()
        result = await aggregator.run_aggregation(
            epoch_config, cohort, state, query, is_announced=announced is not None, plan_next=plan_next_round
        )
        if result is None:
            return None
        context, survivors, report, diverged_count = result
        weights = dict(zip(context.cohort, context.weights, strict=True))
        capped = [site for site in survivors if weights[site] < epoch_config.parameters_by_site[site].samples]
        round_result = RoundResult(
            number=report.round,
            survivors=len(survivors),
            validation_error=report.validation_error,
            step_size=report.step_size,
            upload_bytes=self.dispatcher.count_received_bytes(survivors) // len(survivors),
            seconds=round(time.perf_counter() - start_time, 4),
            scaled_down=report.clipped_count,
            weights_cut=tuple(map(self.store.get_site_name, capped)),
        )
        # More sites than could drop out of the round, so that a few faulty ones cannot stop a large study.
        has_diverged = diverged_count > len(context.cohort) - context.threshold
        return CompletedRound(report.state, round_result, query.has_validation, report.has_converged, has_diverged)

    def _save_clustering(self, epoch_config: EpochConfig) -> None:
        plan = self.aggregator.get_cohort_plan(epoch_config)
        if plan.clustering:
            clustering = ClusteringResult(
                centres=tuple(map(tuple, (plan.clustering.centroids / 1000).tolist())),
                mean_distance=plan.clustering.rms_distance_km,
                main=dict(plan.cluster_by_site),
            )
            if clustering != self.progress.run_state.clustering:
                self.progress.update_run_state(clustering=clustering)
