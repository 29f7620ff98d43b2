"""A site's side of the sum that pools descriptive statistics."""

import asyncio

from carpool_core.queries.statistics import StatisticsQuery, encode_site_statistics
from carpool_core.secure_aggregation.client import DecryptedSum
from carpool_core.study.cohorts import CohortDraw
from carpool_core.transport.messages import RefusalReason, require
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.queries.base import QueryContribution, QueryHandler
from carpool_policy.context import ActionFields


class StatisticsHandler(QueryHandler[StatisticsQuery]):
    """Contributes the statistics of the private copy's whole days, once per study."""

    def check_cohort(self, threshold: int) -> CohortDraw:
        """Also refuse a `min_site_count` below the minimum cohort size or a cohort member's `smallest_cohort`."""
        draw, parameters = super().check_cohort(threshold), self.context.get_epoch_config().parameters_by_site
        minimum = max(draw.min_size, *(parameters[site].smallest_cohort for site in self.request.cohort))
        require(self.query.min_site_count >= minimum, f"min_site_count is below {minimum}")
        return draw

    def prepare_contribution(self) -> ActionFields:
        """Refuse unless every current and former member releases statistics."""
        is_released = self.context.get_epoch_config().release_limits.statistics
        require(is_released, "a member does not release statistics", RefusalReason.SITTING_OUT)
        return {}

    async def compute_contribution(self, runtime: SharedRuntime, weight: float) -> QueryContribution:
        """Return the site's rounded totals times `weight`."""
        period = runtime.get_whole_days()
        return QueryContribution(await asyncio.to_thread(encode_site_statistics, runtime.series, period, weight))

    def count_contributors(self, total: DecryptedSum) -> int:
        """Return the number of sites with enough readings."""
        return round(float(total.statistics[0]))
