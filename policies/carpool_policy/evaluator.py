"""The policy evaluator: a pure function that returns every violated rule."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain
from typing import NamedTuple

from carpool_core.common.text import format_count
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.study.spec import StudySpec
from carpool_policy.context import PolicyContext
from carpool_policy.custom_code import list_custom_reasons
from carpool_policy.schema import Policy


class TrustedParty(NamedTuple):
    """The fields of a trusted card that the evaluator needs."""

    name: str
    role: str


@dataclass(frozen=True)
class PolicyViolation:
    """One violated rule."""

    rule: str  # a policy key, or `study.` and a spec key
    message: str
    party: str | None = None  # id of a site that is not allowed on the roster
    untrusted: str | None = None  # name of a party whose card must be trusted to resolve the violation

    def __str__(self) -> str:
        return f"{self.rule}: {self.message}"


type Parties = Mapping[str, TrustedParty | PartyCertificate]
type _Violations = Iterator[PolicyViolation]


def evaluate_policy(policy: Policy, spec: StudySpec, context: PolicyContext, trusted: Parties) -> list[PolicyViolation]:
    """Return every violation; an empty list allows the action.

    `policy` and `context` both identify sensors by pseudonym. `trusted` is keyed by party id.
    """
    checks = [check(policy, spec, context) for check in (_check_terms, _check_data, _check_code)]
    if context.use not in ("finish", "forecast"):  # these uses involve no other party
        checks += _check_partners(policy, spec, context, trusted), _check_rounds(policy, spec, context)
    return list(chain(*checks, _check_worker(policy, context), _check_release(policy, spec, context)))


def get_first_allowed_day(policy: Policy, today: date) -> date | None:
    """Return the later of `data.first_day` and the retention start, or None if neither is set."""
    return max(filter(None, (policy.data.first_day, get_retention_start(policy, today))), default=None)


def get_retention_start(policy: Policy, today: date) -> date | None:
    """Return the oldest day that `data.keep_days` retains, or None if it is unset."""
    return today - timedelta(days=policy.data.keep_days) if policy.data.keep_days else None


def _check_terms(policy: Policy, spec: StudySpec, context: PolicyContext) -> _Violations:
    terms, is_active = policy.terms, context.use in ("request", "study")
    if spec.purpose.casefold() not in (purpose.casefold() for purpose in terms.purposes):
        yield PolicyViolation("terms.purposes", f"{spec.purpose!r} is not a listed purpose")
    if terms.until and context.today > terms.until:
        yield PolicyViolation("terms.until", f"the terms ended on {terms.until}")
    elif is_active and terms.until and spec.expires > terms.until:
        yield PolicyViolation("terms.until", f"the study runs until {spec.expires}, past {terms.until}")
    if is_active and context.today > spec.expires:
        yield PolicyViolation("study.expires", f"the study expired on {spec.expires}")


def _check_partners(policy: Policy, spec: StudySpec, context: PolicyContext, trusted: Parties) -> _Violations:
    requester = trusted.get(context.orchestrator)
    if requester is None or requester.role != "orchestrator":
        message = "the party that asks is not a trusted orchestrator"
        yield PolicyViolation("partners.orchestrators", message, untrusted=spec.orchestrator)
    elif requester.name != spec.orchestrator:
        yield PolicyViolation("study.orchestrator", f"{requester.name} asks in the name of {spec.orchestrator}")
    elif policy.partners.orchestrators != "pinned" and requester.name not in policy.partners.orchestrators:
        yield PolicyViolation("partners.orchestrators", f"{requester.name} may not ask")

    trusted_names = {party.name for party in trusted.values() if party.role == "site"}
    accepted = trusted_names if policy.partners.sites == "pinned" else trusted_names & set(policy.partners.sites)
    invited = trusted_names | {context.site} if spec.sites == "any" else set(spec.sites)
    if context.site not in invited:
        yield PolicyViolation("study.sites", "this site is not among the study's")
    if context.use == "request" and spec.sites != "any":
        for name in sorted(invited - accepted - {context.site}):
            message = f"{name} is not {'a partner' if name in trusted_names else 'trusted'}"
            yield PolicyViolation("partners.sites", message, untrusted=None if name in trusted_names else name)
    for site in context.roster:
        member = trusted.get(site)
        if member is None or member.role != "site":
            yield PolicyViolation("partners.sites", f"{site} is on the roster and is not a trusted site", site)
        elif member.name not in accepted:
            yield PolicyViolation("partners.sites", f"{member.name} is on the roster and is not a partner", site)
        elif member.name not in invited:
            message = f"{member.name} is on the roster and not among the study's sites"
            yield PolicyViolation("study.sites", message, site)


def _check_data(policy: Policy, spec: StudySpec, context: PolicyContext) -> _Violations:
    data, dataset, scope = policy.data, spec.data.get_dataset_name(context.site), context.scope
    if not data.allows_dataset(dataset):
        yield PolicyViolation("data.datasets", f"the dataset {dataset} is not offered")
    if scope is None:
        return
    if scope.dataset != dataset:
        yield PolicyViolation("study.dataset", f"{scope.dataset} is used, and the study names {dataset}")
    first_day, last_day = scope.first_day or date.min, scope.last_day or date.max
    if data.first_day and first_day < data.first_day:
        yield PolicyViolation("data.first_day", f"readings from before {data.first_day} are used")
    if data.last_day and last_day > data.last_day:
        yield PolicyViolation("data.last_day", f"readings from after {data.last_day} are used")
    if (retention_start := get_retention_start(policy, context.today)) and first_day < retention_start:
        yield PolicyViolation("data.keep_days", f"readings from before {retention_start} are used")
    if disallowed_count := len(scope.sensors) - len(data.filter_allowed_sensors(scope.sensors)):
        yield PolicyViolation("data.sensors", f"it uses {format_count(disallowed_count, 'sensor')} not offered")


def _check_code(policy: Policy, spec: StudySpec, context: PolicyContext) -> _Violations:
    is_preapproved = context.code in policy.code.approved or (context.renewal and policy.code.renewals)
    if context.approver == "policy" and not is_preapproved:
        yield PolicyViolation("code.approved", "no person approved this study, and its code is not approved in advance")
    if spec.has_model and not context.confined:
        yield PolicyViolation("code.sandbox", "this system has no sandbox, so only a shipped model.py may run")
    if context.use == "request" and context.rules > 1 and not policy.code.custom:  # version 1 had no such rule
        for reason in list_custom_reasons(policy.code, spec, context):
            yield PolicyViolation("code.custom", reason)


def _check_rounds(policy: Policy, spec: StudySpec, context: PolicyContext) -> _Violations:
    rounds, aggregation = policy.rounds, context.sum
    if spec.max_cohort_size < rounds.smallest_cohort:
        message = f"the study's cohorts have at most {spec.max_cohort_size} sites, not {rounds.smallest_cohort}"
        yield PolicyViolation("rounds.smallest_cohort", message)
    if context.use == "request" and spec.planned_sum_count > rounds.most_sums:
        message = f"the study plans {spec.planned_sum_count} sums, over {rounds.most_sums}"
        yield PolicyViolation("rounds.most_sums", message)
    if aggregation is None:
        return
    if aggregation.threshold < rounds.smallest_cohort:
        message = f"the sum could be of {aggregation.threshold} sites, fewer than {rounds.smallest_cohort}"
        yield PolicyViolation("rounds.smallest_cohort", message)
    if aggregation.share > rounds.largest_share:
        message = f"this site could be {aggregation.share:.0%} of the sum, over {rounds.largest_share:.0%}"
        yield PolicyViolation("rounds.largest_share", message)
    if aggregation.number > rounds.most_sums:
        yield PolicyViolation("rounds.most_sums", f"this would be sum {aggregation.number}, over {rounds.most_sums}")


def _check_worker(policy: Policy, context: PolicyContext) -> _Violations:
    if context.worker is None:
        return
    cpu_seconds, memory_mb = context.worker
    if cpu_seconds > policy.worker.cpu_seconds:
        message = f"the worker has {cpu_seconds:g} s, over {policy.worker.cpu_seconds:g}"
        yield PolicyViolation("worker.cpu_seconds", message)
    if memory_mb > policy.worker.memory_mb:
        yield PolicyViolation("worker.memory_mb", f"the worker has {memory_mb} MB, over {policy.worker.memory_mb}")


def _check_release(policy: Policy, spec: StudySpec, context: PolicyContext) -> _Violations:
    release = policy.release
    if not (spec.has_model or release.statistics or "statistics" in context.released):
        yield PolicyViolation("release.statistics", "the study's only result is statistics, which may not be released")
    for category in context.released:
        if not release.allows(category):
            yield PolicyViolation(f"release.{category}", f"the {category} may not be released")
    if context.grid is None:
        return
    if not spec.selection.needs_clusters:
        message = "sensors are clustered, and the study that was approved does not cluster"
        yield PolicyViolation("study.selection", message)
    grid_km, levels = context.grid
    if grid_km < release.grid_km:
        yield PolicyViolation("release.grid_km", f"positions are snapped to {grid_km:g} km, under {release.grid_km:g}")
    if levels > release.profile_levels:
        yield PolicyViolation("release.profile_levels", f"profiles have {levels} levels, over {release.profile_levels}")
