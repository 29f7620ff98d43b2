"""Predict whether a policy lets an approved study train and forecast. Nothing is logged, charged or sent."""

from carpool_core.common.text import format_count
from carpool_core.privacy.ledger import format_days
from carpool_core.secure_aggregation.epoch import MAX_COHORT_SIZE, CohortParameters, EpochConfig
from carpool_core.secure_aggregation.membership import ReplayCounters
from carpool_core.transport.messages import RequestRefusedError
from carpool_datasite.approval.data_offer import find_training_problem, get_data_offer
from carpool_datasite.authorization import Authorization
from carpool_datasite.data.snapshot import DataAccess
from carpool_datasite.privacy.spending import preview_spending
from carpool_datasite.protocol.study_context import load_membership
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.context import AggregationParameters


def list_data_blockers(authorization: Authorization) -> list[str]:
    """Return why the site would refuse to read data for the authorization's use; empty if it would not."""
    if violations := authorization.violations:
        return list(map(str, violations))
    if problem := get_data_offer(authorization).problem:
        return [problem]
    try:
        DataAccess.authorize(authorization)
    except RequestRefusedError as refusal:
        return [refusal.detail]
    return []


def list_training_blockers(authorization: Authorization, store: SiteStudyStore) -> list[str]:
    """Return why the site could not take part in the study's next sum; empty if it could."""
    membership = load_membership(store)
    best_case_sum = AggregationParameters(threshold=MAX_COHORT_SIZE, share=0, number=_count_sums(store) + 1)
    authorization = authorization.with_action(roster=membership.terms.roster if membership else (), sum=best_case_sum)
    if reasons := list_data_blockers(authorization):
        return reasons
    if problem := find_training_problem(authorization):
        return [problem]
    return _check_roster(authorization, membership.terms) if membership else _check_invited_sites(authorization)


def list_training_risks(authorization: Authorization, store: SiteStudyStore) -> list[str]:
    """Return the limits that do not block the study's next sum, but may stop it later."""
    spec, policy, risks = authorization.study.spec, authorization.policy.original, []
    if spec.planned_sum_count > policy.rounds.most_sums:
        remaining = format_count(policy.rounds.most_sums - _count_sums(store), "more sum")
        risks.append(f"rounds.most_sums allows {remaining} for {store}, which plans {spec.planned_sum_count:,} in all")
    if spec.ranges and not policy.release.errors:
        risks.append(f"release.errors is false, so {store} cannot be tuned")
    if plan := preview_spending(authorization.site, spec, policy).plan:
        if plan.days_over_cap:
            risks.append(f"privacy.total_epsilon leaves {format_days(plan.days_over_cap)} out of {store}")
        if plan.new_days and load_membership(store):
            risks.append(f"{store} would spend a new release on {format_days(plan.new_days)}")
    return risks


def _count_sums(store: SiteStudyStore) -> int:
    return (ReplayCounters.load_optional(store.counters_path) or ReplayCounters()).sums


def _check_roster(authorization: Authorization, epoch: EpochConfig) -> list[str]:
    """Check the policy's cohort and share limits against the most favorable cohort of the current members."""
    rounds, members = authorization.policy.original.rounds, dict(epoch.parameters_by_site)
    limits = {"smallest_cohort": rounds.smallest_cohort, "largest_share": rounds.largest_share}
    own = members.pop(authorization.site.card.id).replace(**limits)
    peers = sorted(
        (peer for peer in members.values() if peer.samples),
        key=lambda peer: (peer.smallest_cohort, -peer.largest_share),
    )
    cohort = [own.replace(samples=own.samples or 1), *peers][: authorization.study.spec.max_cohort_size]
    if len(cohort) < rounds.smallest_cohort:
        size = format_count(len(cohort), "member")
        return [f"rounds.smallest_cohort: the study has {size} with readings, fewer than {rounds.smallest_cohort}"]
    # A peer's own limits can exclude it, so try the smaller cohorts too.
    if not any(CohortParameters.from_participants(cohort[:size]) for size in range(len(cohort), 2, -1)):
        return ["rounds.largest_share: no cohort of the study's members can meet the limits of all of them"]
    return []


def _check_invited_sites(authorization: Authorization) -> list[str]:
    """Before the first handshake, check that enough invited sites are accepted as partners."""
    policy, invited = authorization.policy.original, authorization.study.spec.sites
    names = {card.name for card in authorization.trusted_parties.values() if card.role == "site"}
    for allowed in (policy.partners.sites, invited):
        names &= names if isinstance(allowed, str) else set(allowed)
    if (site_count := len(names | {authorization.site.card.name})) < (minimum := policy.rounds.smallest_cohort):
        return [f"rounds.smallest_cohort: with these partners a sum has at most {site_count}, not {minimum} sites"]
    return []
