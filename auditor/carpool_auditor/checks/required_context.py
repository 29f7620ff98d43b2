"""The policy context fields that each kind of action must log; an omitted field would skip its rule."""

from typing import NamedTuple

from carpool_auditor.checks.aggregation_steps import AGGREGATION_STEPS
from carpool_auditor.checks.findings import CheckFailedError, require
from carpool_auditor.log.parser import LogEntry
from carpool_core.identity import audit_events as events
from carpool_core.secure_aggregation.epoch import ParticipantParameters
from carpool_core.secure_aggregation.release_limits import ReleaseCategory
from carpool_policy.context import PolicyContext, Use
from carpool_policy.schema import Policy


class ContextRequirements(NamedTuple):
    """Required context `fields`, allowed `uses`, and the category that must be declared as `released`."""

    fields: tuple[str, ...] = ()
    uses: tuple[Use, ...] = ("study",)
    released: ReleaseCategory | None = None


_DATA_FIELDS = ("scope", "worker")
_CLUSTERING_KIND = "cluster"  # a query of version 1 of the rules

CONTEXT_REQUIREMENTS: dict[type, ContextRequirements] = {
    events.StudyGranted: ContextRequirements(uses=("request",)),
    events.DataRead: ContextRequirements(_DATA_FIELDS, uses=("study", "finish", "forecast")),
    events.ForecastServed: ContextRequirements(_DATA_FIELDS, uses=("forecast",)),
    events.ModelActivated: ContextRequirements(uses=("forecast",)),
    events.ApiUseStarted: ContextRequirements(_DATA_FIELDS, uses=("forecast",)),
    events.ForecastsShared: ContextRequirements(_DATA_FIELDS, uses=("forecast",)),
    events.StatementSigned: ContextRequirements(),
    events.SecretsDealt: ContextRequirements(),
    events.EpochJoined: ContextRequirements(),
    **dict.fromkeys(AGGREGATION_STEPS, ContextRequirements((*_DATA_FIELDS, "roster", "sum"))),
    events.SumDecrypted: ContextRequirements(("roster",)),
    events.SumApplied: ContextRequirements(("roster",)),
    events.ClusterReported: ContextRequirements((*_DATA_FIELDS, "roster", "grid"), released="clusters"),
    events.ModelFinalizing: ContextRequirements(_DATA_FIELDS, uses=("finish",)),
    events.ModelReleased: ContextRequirements(("roster",), released="model"),
    events.StateSent: ContextRequirements(("roster",), uses=("handover",)),
    events.StateReceived: ContextRequirements(uses=("handover",)),
}
_DEFAULT_REQUIREMENTS = ContextRequirements(uses=("study", "handover", "finish", "forecast"))


def check_required_context(entry: LogEntry, context: PolicyContext, policy: Policy) -> None:
    """Raise CheckFailedError if `context` is incomplete for `entry.kind` or contradicts the entry.

    `context` excludes the `sum` field, which is read from `entry`.
    """
    kind, event = entry.kind, entry.event
    required = CONTEXT_REQUIREMENTS.get(type(event), _DEFAULT_REQUIREMENTS)
    if context.use not in required.uses:
        raise CheckFailedError("policy", f"`{kind}` was checked as a {context.use}, which has other rules")
    is_clustering = isinstance(event, events.KeysShared) and event.query == _CLUSTERING_KIND
    for field in (*required.fields, "grid") if is_clustering else required.fields:
        if not (entry.context.get(field) if field == "sum" else getattr(context, field)):
            raise CheckFailedError("policy", f"`{kind}` was checked against the policy without its {field}")
    if required.released and required.released not in context.released:
        raise CheckFailedError("policy", f"`{kind}` was checked as if it released no {required.released}")

    match event:
        case events.DataRead() if context.scope and event.sensors != len(context.scope.sensors):
            raise CheckFailedError("policy", "other sensors were read than those checked against the policy")
        case events.StateSent():
            require(event.recipient in context.roster, "policy", "the other party was never checked")
        case events.StateReceived() if event.sender != context.orchestrator:
            require(event.sender in context.roster, "policy", "the other party was never checked")
        case events.StatementSigned():
            offer, rounds = ParticipantParameters.model_validate(event.parameters), policy.rounds
            as_strict = offer.smallest_cohort >= rounds.smallest_cohort and offer.largest_share <= rounds.largest_share
            reason = "the limits that it asked the members to enforce are looser than its policy's"
            require(as_strict and offer.release.intersect(policy.release) == offer.release, "policy", reason)
