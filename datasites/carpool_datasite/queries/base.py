"""The interface between the secure sum and a site's side of one kind of query."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from carpool_core.forecasting.training.config import TrainingConfig
from carpool_core.identity.audit_events import SumDecrypted
from carpool_core.queries.base import Query
from carpool_core.secure_aggregation.client import DecryptedSum
from carpool_core.secure_aggregation.encoding import STATISTIC_LIMIT, Reals, VectorEncoding
from carpool_core.secure_aggregation.membership import ReplayCounters
from carpool_core.secure_aggregation.messages import ShareKeysRequest
from carpool_core.study.bundle import Study
from carpool_core.study.cohorts import CohortDraw
from carpool_core.study.messages import AggregateReport
from carpool_core.transport.messages import RefusalReason, require
from carpool_datasite.authorization import Authorization
from carpool_datasite.data.shared_runtime import SharedRuntime
from carpool_datasite.protocol.study_context import StudyContext
from carpool_policy.context import ActionFields


@dataclass(frozen=True)
class QueryContribution:
    """Statistics to sum and values to average. Out-of-range statistics raise RequestRefusedError."""

    statistics: Reals
    values: Reals = field(default_factory=lambda: np.empty(0))
    is_clipped: bool = False

    def __post_init__(self) -> None:
        is_in_range = np.all(np.abs(self.statistics) < STATISTIC_LIMIT)
        require(is_in_range, f"a statistic exceeds STATISTIC_LIMIT={STATISTIC_LIMIT:g}", RefusalReason.WORKER)


class QueryHandler[Q: Query](ABC):
    """Handles the `query` of one round. A cohort member contributes; any member may receive the result."""

    training_config: TrainingConfig | None = None  # that the worker must have; None accepts any

    def __init__(self, context: StudyContext, study: Study, request: ShareKeysRequest, query: Q) -> None:
        self.context, self.study, self.request, self.query = context, study, request, query

    def get_encoding(self) -> VectorEncoding:
        """Return the layout of the sum. Call `prepare_contribution` or `prepare_result` first."""
        return self.query.get_encoding(self.study.spec, 0)

    @property
    def single_use_tag(self) -> str | None:
        """Names the statistics of this sum, which a site uploads only once. By default, once per study."""
        return self.query.kind

    def draw_cohort(self) -> CohortDraw:
        """Return the sites that the approved study allows in this sum. By default, all that have samples."""
        return self.context.get_cohort_plan(self.study.spec).get_whole_pool()

    def check_cohort(self, threshold: int) -> CohortDraw:
        """Return `draw_cohort()`. Raise RequestRefusedError unless it allows the request's cohort and `threshold`."""
        violation = (draw := self.draw_cohort()).find_violation(self.request.cohort, threshold)
        require(not violation, violation or "")
        return draw

    def describe_draw(self, counters: ReplayCounters) -> tuple[ReplayCounters, dict[str, object]]:
        """Return `counters` after this draw, and the fields of KeysShared from which an auditor repeats it."""
        return counters, {}

    @abstractmethod
    def prepare_contribution(self) -> ActionFields:
        """Raise RequestRefusedError unless this site may contribute. Return the fields for the policy check."""

    @abstractmethod
    async def compute_contribution(self, runtime: SharedRuntime, weight: float) -> QueryContribution:
        """Return this site's input. `weight` is below 1 if its share limit caps its weight."""

    def prepare_result(self, survivors: tuple[str, ...]) -> None:  # noqa: B027
        """Load what `apply_result` needs, or raise StateMissing to have it fetched from the `survivors`."""

    @abstractmethod
    def count_contributors(self, total: DecryptedSum) -> int:
        """Return how many sites' readings are in `total`. Too few prevent its release."""

    def apply_result(self, authorization: Authorization, event: SumDecrypted, total: DecryptedSum) -> AggregateReport:
        """Log the decryption, and report the statistics if `authorization` releases this query's category."""
        authorization.log_events(event)
        is_released = authorization.can_release(self.query.release_category)
        statistics = self.query.release_statistics(total.statistics) if is_released else ()
        return AggregateReport(round=event.round, state=self.request.state, statistics=statistics)
