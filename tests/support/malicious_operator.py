"""An operator who runs the product's own aggregator, and chooses every cohort and query freely."""

from contextlib import asynccontextmanager

from carpool_core.queries.training import TrainingQuery
from carpool_core.study.messages import get_initial_state_id
from carpool_orchestrator.coordination.cohort_selection import Cohort
from carpool_orchestrator.workflows.study_runner import StudyRunner


class MaliciousOperator:
    """Sites are named by their index in `federation.sites`."""

    def __init__(self, federation, store, roster_size):
        self.runner = StudyRunner(federation.connection, store, 60)
        self.aggregator, self.initial_state = self.runner.aggregator, get_initial_state_id(store.digest)
        self.site_ids = [site.card.id for site in federation.sites]
        self._roster_size = roster_size

    async def wait_for_epoch(self):
        """Return the current epoch once every member is ready, as after any refusal it soon is again."""
        await self.aggregator.wait_for_sites()
        self.runner.dispatcher.availability.record_successes(self.site_ids)  # probe again without a backoff
        return (await self.aggregator.wait_for_cohort(lambda ready, _: len(ready) >= self._roster_size))[0]

    async def get_drawn_sites(self, draw_index):
        """Return the indices of the sites that the approved strategy gives for `draw_index`."""
        draw = self.aggregator.get_cohort_plan(await self.wait_for_epoch()).draw_cohort(draw_index)
        return sorted(map(self.site_ids.index, draw.sites))

    async def run_sum(self, site_indices, query=None, state=None, min_size=None, plan_next=None, **training_fields):
        """Return the result of one sum, or None if the sites refuse. The default query trains in the next draw."""
        config, sites = await self.wait_for_epoch(), [self.site_ids[index] for index in site_indices]
        fields = {"draw_index": self.aggregator.sequence.last_draw + 1, "has_validation": False} | training_fields
        cohort = Cohort(sites, len(sites) if min_size is None else min_size, fields["draw_index"])
        self.aggregator._failure_count = 0
        query = query or TrainingQuery(**fields)
        return await self.aggregator.run_aggregation(
            config, cohort, state or self.initial_state, query, plan_next=plan_next
        )


@asynccontextmanager
async def open_operator(federation, store, roster_size=None):
    """Yield a MaliciousOperator for `store`, whose roster has `roster_size` sites; by default, all."""
    operator = MaliciousOperator(federation, store, roster_size or len(federation.sites))
    async with operator.runner.dispatcher.subscribe():
        yield operator
