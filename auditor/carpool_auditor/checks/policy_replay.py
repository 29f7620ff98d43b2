"""Re-evaluation of a site's grants and actions against its logged policies."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from itertools import compress
from json import dumps
from operator import ne

from carpool_auditor.checks.aggregation_steps import AGGREGATION_STEPS, AggregationStepChecker
from carpool_auditor.checks.findings import CheckFailedError, require
from carpool_auditor.checks.forecast_sharing import ForecastSharingChecker
from carpool_auditor.checks.log_clock import CLOCK_TOLERANCE, LogClock
from carpool_auditor.checks.privacy_ledger import PrivacyLedgerChecker
from carpool_auditor.checks.required_context import CONTEXT_REQUIREMENTS, check_required_context
from carpool_auditor.checks.study_plan import StudyPlanChecker
from carpool_auditor.log.blob_reader import BlobReader
from carpool_auditor.log.parser import LogEntry
from carpool_core.identity import audit_events as events
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.study.bundle import Study
from carpool_core.study.grants import Grant
from carpool_core.study.spec import StudySpec
from carpool_core.study.templates import match_template
from carpool_policy.context import AggregationParameters, PolicyContext
from carpool_policy.evaluator import PolicyViolation, TrustedParty, evaluate_policy
from carpool_policy.schema import Policy

_MAX_CACHED_EVALUATIONS = 32


@dataclass
class _StudyState:
    """The state of one study at the site, as of the last replayed entry."""

    requester: str | None = None
    # Any of these may be the active grant: a crash can leave a later grant logged but not saved.
    grants: list[Grant] = field(default_factory=list)
    study: Study | None = None
    stop_reason: str | None = None  # kind and index of the denial or revocation
    closed_index: int | None = None
    final_state: str | None = None
    scopes_read: set[str] = field(default_factory=set)
    step_checker: AggregationStepChecker = field(default_factory=AggregationStepChecker)
    plan_checker: StudyPlanChecker = field(default_factory=StudyPlanChecker)


@dataclass
class _CachedEvaluation:
    """Policy result for a context without its `sum`.

    Most actions of a day share a few contexts, whose roster and sensor lists can be long.
    """

    context: PolicyContext
    violations: list[PolicyViolation]
    scope_key: str
    last_sum: tuple[object, AggregationParameters, list[PolicyViolation]] | None = None

    @cached_property
    def base_context(self) -> PolicyContext:
        """`context` without scope and roster, so that checking a sum does not scan them again."""
        return self.context.replace(scope=None, roster=())


class PolicyReplayer:
    """Tracks trust, policy and grants through one log, and checks each action against them."""

    def __init__(self, owner: PartyCertificate, blobs: BlobReader) -> None:
        self.action_count = 0  # actions re-evaluated against the policy
        self.trusted_parties: dict[str, TrustedParty] = {}
        self._owner, self._blobs = owner, blobs
        self._rules_version = 1  # the highest so far
        self._policy_digest: str | None = None
        self._policy: Policy | None = None
        self._studies = defaultdict[str | None, _StudyState](_StudyState)
        self._evaluations: deque[tuple[object, _CachedEvaluation]] = deque(maxlen=_MAX_CACHED_EVALUATIONS)
        self._clock, self._privacy_checker = LogClock(), PrivacyLedgerChecker()
        self._sharing_checker = ForecastSharingChecker()

    def replay_entry(self, entry: LogEntry) -> PolicyContext | None:
        """Apply `entry`; return its policy context, without `sum`, if it is an action.

        Raise CheckFailedError if it violates the policy or is inconsistent with earlier entries.
        """
        self._clock.add_entry(entry)
        match event := entry.event:
            case events.PartiesTrusted():
                self._evaluations.clear()
                for party, name, role in event.parties:
                    self.trusted_parties[str(party)] = TrustedParty(str(name), str(role))
            case events.PartyUntrusted():
                self._evaluations.clear()
                self.trusted_parties.pop(event.party, None)
            case events.PolicyAdopted():
                self._evaluations.clear()
                self._policy, self._policy_digest = None, event.policy
                self._policy = self._blobs.load_policy(event.policy)
            case events.StudyRequested():
                self._studies[entry.study].requester = event.orchestrator
            case events.StudyDenied() | events.GrantRevoked():
                state = self._studies[entry.study]
                state.grants, state.stop_reason = [], f"{entry.kind} in entry {entry.index}"
            case events.StudyClosed() if self._owner.role == "site":
                state = self._studies[entry.study]
                state.closed_index, sum_count = entry.index, state.step_checker.sum_count
                state.final_state = event.state
                if event.sums is None:
                    raise ValueError("a site's `closed` entry has no valid `sums`")
                require(event.sums >= sum_count, "sum", f"sums are miscounted: the log shows {sum_count}")
            case events.StudyGranted():
                return self._replay_grant(entry, Grant.model_validate_json(dumps(event.grant)))
            case events.StateReused():
                study = self._require_grant(entry.study).study
                self._require_grant(event.earlier)
                is_approved = study and (study.spec.start_from, study.start_digest) == (event.earlier, event.state)
                require(is_approved, "grant", "the model reused is not the starting point that was approved")
            case events.ForecastsWithdrawn():
                self._sharing_checker.add_withdrawal(event)
            case events.KeysRotated():
                self._owner = entry.parse_card()
            case events.PrivacyCharged() | events.PrivateCopyPlanned():
                self._privacy_checker.replay_entry(entry, self._policy)
            case _ if type(event) in CONTEXT_REQUIREMENTS or entry.has_context:
                return self._replay_action(entry, self._require_grant(entry.study))
        return None

    def _require_grant(self, study: str | None) -> _StudyState:
        state = self._studies.get(study) or _StudyState()
        if not state.grants:
            reason = f"the study was {state.stop_reason}" if state.stop_reason else "the log holds none for the study"
            raise CheckFailedError("grant", f"it acted with no grant: {reason}")
        return state

    def _replay_grant(self, entry: LogEntry, grant: Grant) -> PolicyContext | None:
        state, is_signed = self._studies[entry.study], grant.verify_signer(self._owner, entry.study or "")
        require(is_signed, "grant", "the grant is not this site's for this study")
        stop_reason, state.stop_reason = state.stop_reason, None
        state.grants = [*(existing for existing in state.grants if existing.approver != grant.approver), grant]
        state.study = study = self._blobs.load_study(grant)
        require(grant.orchestrator == state.requester, "grant", "the grant is to a party that did not ask")
        require(grant.approver == "owner" or not stop_reason, "grant", f"no person approved what was {stop_reason}")
        if grant.renews is not None:
            renewed = self._studies.get(grant.renews) or _StudyState()
            is_owner_approved = any(existing.approver == "owner" for existing in renewed.grants)
            is_renewal = is_owner_approved and renewed.study and study.is_renewal_of(renewed.study, self._get_base)
            require(is_renewal, "grant", "it is not a renewal of a study that the owner approved")
        context = self._replay_action(entry, state, grant)
        if context and context.rules >= 2 and grant.approver == "policy":
            for other in self._studies.values():
                is_stopped = other.stop_reason and other.study and study.is_variant_of(other.study)
                require(not is_stopped, "grant", f"no person approved the renewal of what was {other.stop_reason}")
        if context and context.shipped:
            require(match_template(study.code_file), "grant", "its authorization calls custom code a shipped template")
        times_match = datetime.fromisoformat(entry.context["time"]) == grant.time
        require(times_match, "grant", "the grant is dated otherwise than its check")
        return context

    def _get_base(self, digest: str, final_state: str) -> Study | None:
        state = self._studies.get(digest)
        return state.study if state and state.grants and state.final_state == final_state else None

    def _replay_action(self, entry: LogEntry, state: _StudyState, grant: Grant | None = None) -> PolicyContext | None:
        """Check an action against the policy, and against `grant` or else the study's grants."""
        require(entry.has_context, "policy", f"`{entry.kind}` needs an authorization, and the entry shows none")
        require(self._policy_digest, "policy", "it acted before any policy was logged")
        is_current = entry.data["policy"] == self._policy_digest
        require(is_current, "policy", "it acted on a policy other than the last one logged")
        if self._policy is None or state.study is None:
            return None  # the bad blob was reported at the first entry that references it
        self.action_count += 1
        evaluation = self._evaluate_context(entry, self._policy, state.study.spec)
        context, violations, aggregation = evaluation.context, evaluation.violations, None
        if (logged_sum := entry.context.get("sum")) is not None:
            if evaluation.last_sum is None or evaluation.last_sum[0] != logged_sum:
                aggregation = AggregationParameters.model_validate(logged_sum)
                sum_context = evaluation.base_context.replace(sum=aggregation)
                sum_violations = evaluate_policy(self._policy, state.study.spec, sum_context, self.trusted_parties)
                evaluation.last_sum = logged_sum, aggregation, sum_violations
            _, aggregation, sum_violations = evaluation.last_sum
            violations = violations + sum_violations

        if isinstance(entry.event, events.DataRead):
            state.scopes_read.add(evaluation.scope_key)
        if aggregation and isinstance(entry.event, AGGREGATION_STEPS):
            state.step_checker.check_step(entry.event, context, aggregation)
        self._check_plan(entry, state, context, aggregation)
        check_required_context(entry, context, self._policy)
        self._require_matching_grant(context, [grant] if grant else state.grants)
        if state.closed_index is not None and context.use in ("study", "request"):
            raise CheckFailedError("grant", f"it acted after the study was closed in entry {state.closed_index}")
        if violations:
            raise CheckFailedError("policy", "against the policy: " + "; ".join(dict.fromkeys(map(str, violations))))
        if context.scope and context.use in ("study", "finish"):
            require(evaluation.scope_key in state.scopes_read, "policy", "it used readings whose access is not logged")
        self._sharing_checker.check_action(entry.event, context, self._policy, self.trusted_parties)
        self._privacy_checker.check_action(entry, context, self._policy)
        return context

    def _check_plan(
        self, entry: LogEntry, state: _StudyState, context: PolicyContext, aggregation: AggregationParameters | None
    ) -> None:
        self._rules_version = max(self._rules_version, context.rules)
        require(context.rules == self._rules_version, "policy", "it was checked by the rules of an earlier release")
        if context.rules >= 2 and state.study:
            if isinstance(entry.event, events.EpochJoined):
                state.plan_checker.join_epoch(entry.event, context, state.study.spec, self._blobs)
            elif aggregation:
                state.plan_checker.check_step(entry.event, aggregation, state.study.spec)

    def _evaluate_context(self, entry: LogEntry, policy: Policy, spec: StudySpec) -> _CachedEvaluation:
        logged = dict(entry.context)
        logged.pop("sum", None)
        time = datetime.fromisoformat(logged.pop("time"))
        if abs(entry.time - time) > CLOCK_TOLERANCE:
            raise CheckFailedError("policy", "its authorization is dated otherwise than the entry")
        # Clamp the time, so that a clock rollback cannot bypass a study's expiry.
        time = max(time.astimezone(UTC), self._clock.latest_time - CLOCK_TOLERANCE)
        key = entry.study, time.date(), logged
        for cached_key, evaluation in self._evaluations:
            if cached_key == key:
                return evaluation
        context = PolicyContext.from_log(logged | {"time": time}, self._blobs.read_blob)
        violations = evaluate_policy(policy, spec, context, self.trusted_parties)
        evaluation = _CachedEvaluation(context, violations, repr(logged.get("scope")))
        self._evaluations.appendleft((key, evaluation))
        return evaluation

    def _require_matching_grant(self, context: PolicyContext, grants: list[Grant]) -> None:
        require(context.site == self._owner.name, "grant", "its authorization names another site")
        actual = context.code, context.orchestrator, context.approver, context.renewal
        for grant in reversed(grants):
            if (expected := (grant.code, grant.orchestrator, grant.approver, grant.renews is not None)) == actual:
                return
        differences = map(ne, actual, expected, strict=True)
        fields = " and ".join(compress(("code", "orchestrator", "approver", "renewal"), differences))
        raise CheckFailedError("grant", f"its authorization differs from the grant in its {fields}")
