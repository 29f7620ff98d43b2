"""Checks that a site's sums follow the approved study: their cohorts, their number and their statistics."""

from carpool_auditor.checks.findings import require
from carpool_auditor.log.blob_reader import BlobReader
from carpool_core.identity.audit_events import AuditEvent, EpochJoined, InputUploaded, KeysShared
from carpool_core.secure_aggregation.participants import CohortPool
from carpool_core.study.cohorts import CohortPlan
from carpool_core.study.spec import StudySpec
from carpool_policy.context import AggregationParameters, PolicyContext

_TRAINING_KIND = "train"  # TrainingQuery.kind; importing the queries would add a tenth to the startup time
_STATISTICS_KIND = "statistics"


class StudyPlanChecker:
    """Replays one study at one site, under version 2 of the rules."""

    def __init__(self) -> None:
        self._epoch: int | None = None
        self._roster: list[str] = []
        self._plan: CohortPlan | None = None
        self._last_draw = 0
        self._pending_tag: str | None = None
        self._uploaded_tags: set[str] = set()

    def join_epoch(self, event: EpochJoined, context: PolicyContext, spec: StudySpec, blobs: BlobReader) -> None:
        """Load the epoch's pool; raise CheckFailedError if it is missing or is not that of the checked roster."""
        self._epoch, self._plan = event.epoch, None
        require(event.pool, "sum", "it joined an epoch without logging the sites that cohorts are drawn from")
        pool = CohortPool.model_validate_json(blobs.read_blob(event.pool or ""))
        self._roster, self._plan = sorted(pool.members), CohortPlan(spec, pool)
        is_same = pool.members.keys() >= set(context.roster) and len(pool.members) == len(context.roster) + 1
        require(is_same, "sum", "the sites that cohorts are drawn from are not the epoch's roster")

    def check_step(self, event: AuditEvent | None, aggregation: AggregationParameters, spec: StudySpec) -> None:
        """Raise CheckFailedError if the step `event` of a secure sum goes beyond `spec`."""
        if isinstance(event, KeysShared):
            self._pending_tag = event.single_use if event.query == _TRAINING_KIND else event.query
            is_planned = spec.has_model != (event.query == _STATISTICS_KIND)
            require(is_planned, "sum", f"it joined a {event.query:.50} sum in a {spec.task} study")
            limit = spec.max_sum_count
            require(event.round <= limit, "sum", f"it joined sum {event.round}, beyond the study's plan of {limit}")
            self._check_cohort(event, aggregation, spec)
        elif isinstance(event, InputUploaded) and (tag := self._pending_tag):
            require(tag not in self._uploaded_tags, "sum", f"it uploaded the same statistics twice ({tag:.50})")
            self._uploaded_tags.add(tag)

    def _check_cohort(self, event: KeysShared, aggregation: AggregationParameters, spec: StudySpec) -> None:
        require(self._plan and event.epoch == self._epoch, "sum", "it joined a sum of an epoch that it is not in")
        assert self._plan
        cohort = {site for index, site in enumerate(self._roster) if index in event.indices}
        require(len(cohort) == event.cohort, "sum", "it did not log which sites were in the cohort")
        draw = self._plan.get_whole_pool()
        if event.query == _TRAINING_KIND:
            last_draw, self._last_draw = self._last_draw, event.draw or 0
            is_new = last_draw < self._last_draw <= spec.max_draw_index
            require(is_new, "sum", "its cohort was used before, or is beyond the study's plan")
            low, high = (spec.ranges and spec.ranges.cohort_size) or (0, 0)
            require(low <= (event.tuned_size or low) <= high, "sum", "its cohort's size is outside the approved range")
            draw = self._plan.draw_cohort(self._last_draw, event.tuned_size)
        violation = draw.find_violation(cohort, aggregation.threshold)
        require(not violation, "sum", violation or "")
