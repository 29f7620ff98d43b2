"""Run the one sum of a statistics study."""

from collections.abc import Sequence

from carpool_core.queries.statistics import StatisticsQuery
from carpool_core.secure_aggregation.epoch import EpochConfig
from carpool_orchestrator.coordination.aggregator import SecureAggregator
from carpool_orchestrator.coordination.cohort_selection import Cohort, select_present_sites
from carpool_orchestrator.coordination.progress import ProgressRecorder
from carpool_orchestrator.study_store import OrchestratorStudyStore

_MAX_ATTEMPTS = 3


async def pool_statistics(
    store: OrchestratorStudyStore, progress: ProgressRecorder, aggregator: SecureAggregator
) -> None:
    """Wait for a cohort, and save the released statistics or the reason why there are none."""

    def choose_cohort(ready: Sequence[str], config: EpochConfig) -> Cohort | None:
        draw = aggregator.get_cohort_plan(config).get_whole_pool()
        return select_present_sites(draw, ready, config.parameters_by_site)

    ending = "its sum failed, and a site uploads its statistics only once"
    for _ in range(min(_MAX_ATTEMPTS, aggregator.sequence.remaining_sum_count)):
        epoch_config, cohort = await aggregator.wait_for_cohort(choose_cohort)
        if not epoch_config.release_limits.statistics:
            ending = "a current or former member does not release statistics"
            break
        progress.begin_stage("pooling the statistics")
        parameters = epoch_config.parameters_by_site
        min_count = max(cohort.min_size, *(parameters[site].smallest_cohort for site in cohort.sites))
        query, state = StatisticsQuery(min_site_count=min_count), bytes.fromhex(progress.run_state.state)
        if result := await aggregator.run_aggregation(epoch_config, cohort, state, query):
            statistics = query.decode_statistics(store.spec.data.unit, result.report.statistics)
            weights = dict(zip(result.context.cohort, result.context.weights, strict=True))
            capped = [site for site in result.survivors if weights[site] < parameters[site].samples]
            progress.update_run_state(
                statistics=statistics,
                statistics_weights_cut=tuple(map(store.get_site_name, capped)),
                ending="it pooled the statistics" if statistics else "the sites withheld the statistics",
            )
            return
    progress.update_run_state(ending=ending)
