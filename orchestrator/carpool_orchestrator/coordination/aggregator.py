"""Establish epochs and run secure sums over their members."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from carpool_core.common.text import format_list
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import CohortInvited, HandshakeStarted, RoundDropped, UploadsSummed
from carpool_core.queries.base import Query
from carpool_core.queries.codec import pack_query
from carpool_core.queries.training import TrainingQuery
from carpool_core.secure_aggregation import server
from carpool_core.secure_aggregation.epoch import MAX_ROSTER_SIZE, MIN_COHORT_SIZE, EpochConfig, RoundContext
from carpool_core.secure_aggregation.messages import QuorumCertificate, ShareKeysRequest
from carpool_core.study.cohorts import CohortPlan
from carpool_core.study.messages import AggregateNotification, AggregateReport, NextRound
from carpool_core.transport.messages import pack_record
from carpool_core.transport.messenger import MAX_TRANSIENT_BYTES, Messenger
from carpool_orchestrator.coordination.availability import AvailabilityTracker
from carpool_orchestrator.coordination.cohort_selection import Cohort
from carpool_orchestrator.coordination.dispatcher import RequestDispatcher
from carpool_orchestrator.coordination.progress import ProgressRecorder
from carpool_orchestrator.coordination.sequence import SumSequence
from carpool_orchestrator.study_store import OrchestratorStudyStore


class AggregationResult(NamedTuple):
    """A completed sum and the report that a quorum of members agreed on."""

    context: RoundContext
    survivors: tuple[str, ...]
    report: AggregateReport
    diverged_count: int  # sites of the cohort that reported divergence


class PlannedRound(NamedTuple):
    """The parameters of a training round, other than its number and its starting state."""

    epoch_config: EpochConfig
    cohort: Cohort
    query: TrainingQuery


type RoundPlanner = Callable[[Sequence[str], EpochConfig], PlannedRound | None]  # takes the ready sites


class SecureAggregator:
    """The orchestrator's side of one study's handshakes and secure sums."""

    def __init__(
        self,
        store: OrchestratorStudyStore,
        messenger: Messenger,
        progress: ProgressRecorder,
        availability: AvailabilityTracker,
        dispatcher: RequestDispatcher,
    ) -> None:
        self._store, self._messenger, self._progress = store, messenger, progress
        self._availability, self._dispatcher, self._timeout = availability, dispatcher, dispatcher.timeout
        self.spec, self.digest, self._parameter_count = store.spec, store.digest, progress.run_state.parameters
        self.sequence = SumSequence(store)
        self._epoch_config: EpochConfig | None = None
        self._failure_count = 0
        self._announced: tuple[bytes, PlannedRound] | None = None  # with the state that it starts from
        self._plan: tuple[EpochConfig, CohortPlan] | None = None

    def get_cohort_plan(self, epoch_config: EpochConfig) -> CohortPlan:
        """Return the cohorts that the study gives in an epoch that this aggregator has established."""
        if self._plan is None or self._plan[0] is not epoch_config:
            assert epoch_config.pool
            self._plan = epoch_config, CohortPlan(self.spec, epoch_config.pool)
        return self._plan[1]

    async def wait_for_sites(self) -> None:
        """Wait for the sites' readiness, so that late responders do not force a second handshake."""
        self._progress.begin_stage("contacting the sites")
        if not await self._dispatcher.wait_for_probe_responses():
            approvers, availability = self._store.load_approvers(), self._availability
            pending = approvers.intersection(availability.unresponsive_sites)
            self._progress.report_activity(dict.fromkeys(pending, "it has not answered yet"))
            await self._dispatcher.wait_until(
                lambda: approvers.isdisjoint(availability.unresponsive_sites), self._timeout
            )
        if self.sequence.is_restored:
            await self.wait_for_cohort(lambda ready, _: ready)
            self.sequence.catch_up(
                self._availability.get_readiness(self._availability.get_ready_sites()), self._progress
            )

    async def wait_for_cohort[C](
        self, choose_cohort: Callable[[Sequence[str], EpochConfig], C | None]
    ) -> tuple[EpochConfig, C]:
        """Wait for sites and run handshakes until `choose_cohort` returns a cohort.

        Raise CarpoolError if the study has expired, its code fails at too many sites, or too few have samples.
        """
        availability = self._availability
        while True:
            self._check_can_continue()
            ready, epoch_config = availability.get_ready_sites()[:MAX_ROSTER_SIZE], self._epoch_config
            description = "waiting for more sites"
            if len(ready) >= MIN_COHORT_SIZE:
                if epoch_config is None or availability.is_epoch_stale(epoch_config.roster, ready):
                    await self._run_handshake(ready)
                    continue
                if cohort := choose_cohort(ready, epoch_config):
                    return epoch_config, cohort
                if self.spec.selection.strategy == "region" and set(ready) != set(epoch_config.roster):
                    await self._run_handshake(ready)  # a region widens only around the sites that are on the roster
                    continue
                description = self._describe_shortage(ready, epoch_config)
            self._progress.report_activity(availability.get_unavailable_reasons(), description, is_blocked=True)
            previous = availability.take_snapshot()
            await self._dispatcher.wait_until(lambda: availability.take_snapshot() != previous, self._timeout)  # noqa: B023

    def _describe_shortage(self, ready: Sequence[str], epoch_config: EpochConfig) -> str:
        """Return why the `ready` sites give no cohort. Raise CarpoolError if no further site could change that."""
        parameters = epoch_config.parameters_by_site
        idle = [self._store.get_site_name(site) for site in ready if not parameters[site].samples]
        min_size = self.get_cohort_plan(epoch_config).get_whole_pool().min_size
        if idle and len(self._availability) - len(idle) < min_size:
            raise CarpoolError(
                f"Fewer than {min_size} sites can contribute: {format_list(idle, limit=5)} declared no samples. "
                "A site has none if its fleet is too small to hide a driver, its privacy budget is spent, "
                "or it has too few readings in the study's period",
                "Invite more sites, or ask those owners what `carpool site privacy` shows",
            )
        if len(ready) - len(idle) < min_size:
            return f"waiting for more sites: selection.min_cohort_size is {min_size}"
        return "waiting for sites that can meet each other's limits"

    def _check_can_continue(self) -> None:
        if datetime.now(UTC).date() > self.spec.expires:
            raise CarpoolError(f"The study expired on {self.spec.expires}", "End it with `carpool study close`")
        failing_count, site_count = len(self._availability.failing_sites), len(self._availability)
        min_size = self._plan[1].get_whole_pool().min_size if self._plan else MIN_COHORT_SIZE
        if failing_count and site_count - failing_count < min_size:
            raise CarpoolError(
                f"The study's code keeps failing at {failing_count} of {site_count} sites",
                "Try it with `carpool study try`, or ask an owner what `carpool site results` shows",
            )

    async def _run_handshake(self, roster: Sequence[str]) -> None:
        epoch = self.sequence.begin_epoch()
        self._progress.report_activity({}, "running the handshake")
        self._store.log_event(HandshakeStarted(epoch=epoch, roster=tuple(sorted(roster))))
        protocol = server.run_handshake(self.digest, epoch, roster, self._messenger.trusted_parties)
        self._epoch_config = await self._dispatcher.run_protocol(protocol)
        if self._epoch_config is None:
            await self._back_off()
        else:
            self._store.save_epoch_config(self._epoch_config)
            self._availability.record_handshake(roster)

    @property
    def has_announced_round(self) -> bool:
        """Whether the last sum announced a round that `take_announced_round` has not yet taken."""
        return self._announced is not None

    def take_announced_round(self, state: bytes) -> PlannedRound | None:
        """Return the round from `state` that was announced with the last sum, unless a change of sites voids it."""
        announced, self._announced = self._announced, None
        if announced is None or announced[0] != state or announced[1].epoch_config is not self._epoch_config:
            return None
        planned, ready = announced[1], set(self._availability.get_ready_sites())
        roster = planned.epoch_config.roster
        # A site that has only just become ready waits for one round, which wastes no round number.
        is_stale = self._availability.is_epoch_stale(roster, ready.intersection(roster))
        return planned if ready.issuperset(planned.cohort.sites) and not is_stale else None

    async def run_aggregation(
        self,
        epoch_config: EpochConfig,
        cohort: Cohort,
        state: bytes,
        query: Query,
        *,
        is_announced: bool = False,
        plan_next: RoundPlanner | None = None,
    ) -> AggregationResult | None:
        """Sum `query` over `cohort`. Return None if the round was dropped; its number is never reused.

        The round that `plan_next` returns is announced with the sum, so that its first step costs no round trip.
        Pass `is_announced` for the result of `take_announced_round`.
        """
        sequence, self._announced = self.sequence, None
        number = (
            sequence.begin_reserved_round(state) if is_announced else sequence.begin_round(state, cohort.draw_index)
        )
        request = ShareKeysRequest(
            round=number,
            epoch=epoch_config.epoch.number,
            cohort=tuple(sorted(cohort.sites)),
            state=state,
            query=pack_query(query),
            min_threshold=cohort.min_size,
        )
        context = request.get_context(epoch_config)
        self._store.log_event(CohortInvited(round=request.round, query=query.kind, context=context.hash.hex()))
        encoding = query.get_encoding(self.spec, self._parameter_count)
        protocol = server.run_aggregation(epoch_config, request, encoding, self._messenger.trusted_parties)
        if collected := await self._dispatcher.run_protocol(protocol):
            certificate, content = collected[0], pack_record(collected[1])
            self._availability.record_successes(certificate.survivors)
            self._store.log_event(UploadsSummed(round=request.round, survivors=len(certificate.survivors)))
            roster = epoch_config.roster if encoding.value_count else None
            planned = self._reserve_next_round(epoch_config, plan_next) if plan_next else None
            reports = await self._publish_aggregate(context, certificate, content, roster, planned)
            if report := _find_quorum_report(reports.values(), context.threshold):
                self._failure_count, self._announced = 0, planned and (report.state, planned)
                if isinstance(query, TrainingQuery) and not query.trial:
                    absence_reasons = dict.fromkeys(context.cohort, "its update did not arrive")
                    absence_reasons |= self._availability.get_unavailable_reasons()
                    self._progress.record_participation(epoch_config.roster, certificate.survivors, absence_reasons)
                diverged_count = sum(reports[site].is_diverged for site in context.cohort if site in reports)
                return AggregationResult(context, certificate.survivors, report, diverged_count)
        self._store.log_event(RoundDropped(round=request.round))
        await self._back_off()
        return None

    def _reserve_next_round(self, epoch_config: EpochConfig, plan_next: RoundPlanner) -> PlannedRound | None:
        ready = self._availability.get_ready_sites()[:MAX_ROSTER_SIZE]
        if self._availability.is_epoch_stale(epoch_config.roster, ready):
            return None
        if planned := plan_next(ready, epoch_config):
            self.sequence.reserve_round(planned.cohort.draw_index)
        return planned

    async def _publish_aggregate(
        self,
        context: RoundContext,
        certificate: QuorumCertificate,
        content: bytes,
        roster: tuple[str, ...] | None,
        planned: PlannedRound | None,
    ) -> dict[str, AggregateReport]:
        """Publish the aggregate and return the members' reports.

        `roster` is set for a training update, which goes to every ready member. Others go only to their cohort.
        """
        recipients = sorted(set(roster or context.cohort) & set(self._availability.get_ready_sites()))
        notification = AggregateNotification(
            round=context.round, certificate=certificate, size=len(content), sum_hash=hashlib.sha256(content).digest()
        )
        if planned:
            sites, query = tuple(sorted(planned.cohort.sites)), pack_query(planned.query)
            next_round = NextRound(cohort=sites, query=query, min_threshold=planned.cohort.min_size)
            notification = notification.replace(next_round=next_round)

        async def store_sum() -> AggregateNotification:
            await self._messenger.put_object(self.digest, content)
            return notification

        is_inline = can_inline_sum(len(content), len(recipients), self._messenger.relay.burst_bytes)
        request = notification.replace(content=content) if is_inline else await store_sum()
        find_quorum = partial(_find_quorum_state, threshold=context.threshold)
        # If all members train in every round, starting the next round early leaves none behind.
        stop_condition = find_quorum if context.cohort == roster else None
        requests = dict.fromkeys(recipients, request)
        batch = server.RequestBatch(
            "apply", requests, AggregateReport, lambda _, report: report, context.threshold, stop_condition
        )
        # A resend is stored in a mailbox, from which the orchestrator could not delete the sum when the study closes.
        return (await self._dispatcher.collect_responses(batch, store_sum if is_inline else None)).responses

    async def _back_off(self) -> None:
        """Sleep exponentially longer after repeated failures, since a study's sums are limited."""
        self._failure_count += 1
        if self._failure_count > 2:
            await asyncio.sleep(min(0.01 * 2 ** min(self._failure_count, 20), self._timeout))


def can_inline_sum(size: int, recipient_count: int, burst_bytes: int) -> bool:
    """Return whether to send a sum of `size` bytes in its notification, which saves two round trips.

    The notification must stay transient: a mailbox would keep the sum after the study has closed.
    """
    return size * recipient_count < burst_bytes and size <= MAX_TRANSIENT_BYTES // 2  # the certificate is far smaller


def _find_quorum_state(reports: Collection[AggregateReport], threshold: int) -> bytes | None:
    """Return the most common state if `threshold` members have it, so that it survives a dropout."""
    if len(reports) < threshold:
        return None
    ((state, vote_count),) = Counter(report.state for report in reports).most_common(1)
    return state if vote_count >= threshold else None


def _find_quorum_report(reports: Collection[AggregateReport], threshold: int) -> AggregateReport | None:
    """Return the most common report among those that have the quorum's state."""
    if (state := _find_quorum_state(reports, threshold)) is None:
        return None
    shared_parts = (report.replace(is_diverged=False, next_shares=None) for report in reports if report.state == state)
    return Counter(shared_parts).most_common(1)[0][0]
