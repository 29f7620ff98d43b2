"""Replay of a site's privacy ledger: every release is charged first, at the policy's cost and within its cap."""

import math
from datetime import date

from carpool_auditor.checks.findings import require
from carpool_auditor.log.parser import LogEntry
from carpool_core.identity.audit_events import DataRead, PrivacyCharged, PrivateCopyPlanned
from carpool_core.privacy.accounting import ReleaseCost, get_release_cost
from carpool_core.privacy.ledger import PrivacyLedger, expand_ranges, format_days, get_charge_cost
from carpool_core.privacy.parameters import PrivacyParameters
from carpool_policy.context import DataScope, PolicyContext
from carpool_policy.schema import Policy

_FIRST_RULES_WITH_LEDGER = 2


class PrivacyLedgerChecker:
    """Recomputes one site's ledger from its log. Each method raises CheckFailedError for a violation."""

    def __init__(self) -> None:
        self.ledger = PrivacyLedger()
        self._plans: dict[str | None, PrivateCopyPlanned] = {}  # by study, until its next read

    def replay_entry(self, entry: LogEntry, policy: Policy | None) -> None:
        """Apply a `privacy_charged` or `private_copy` entry. `policy` is the one in force, if it is readable."""
        # Validated again, because the parser leaves malformed fields unset.
        if isinstance(entry.event, PrivateCopyPlanned):
            self._plans[entry.study] = PrivateCopyPlanned.model_validate(entry.data, extra="ignore")
            return
        charge = PrivacyCharged.model_validate(entry.data, extra="ignore")
        self.ledger.add_charge(charge)
        if charge.reason == "restore" or policy is None:  # a restore records what may have happened, whatever the cap
            return
        cost, parameters = get_charge_cost(charge), policy.privacy
        days = [
            day
            for day in expand_ranges(charge.days)
            if not self.ledger.is_within_cap(charge.dataset, day, charge.release, cost, parameters)
        ]
        reason = f"a release of {charge.dataset} exceeds privacy.total_epsilon = {parameters.total_epsilon:g}"
        require(not days, "policy", f"{reason} on {format_days(days)}")

    def check_action(self, entry: LogEntry, context: PolicyContext, policy: Policy) -> None:
        """Check that a read for shared work follows a plan whose releases were all charged."""
        is_shared_read = isinstance(entry.event, DataRead) and context.use == "study"
        if not is_shared_read or context.rules < _FIRST_RULES_WITH_LEDGER or context.scope is None:
            return
        plan = self._plans.pop(entry.study, None)
        require(plan, "policy", "it read for a study, and the privacy ledger was never charged for that read")
        if plan:
            self._check_plan(plan, context.scope, policy.privacy)

    def _check_plan(self, plan: PrivateCopyPlanned, scope: DataScope, parameters: PrivacyParameters) -> None:
        is_same_dataset = scope.dataset in (plan.dataset, f"{plan.dataset}-vehicles")
        require(is_same_dataset, "policy", f"it read {scope.dataset}, but the ledger was charged for {plan.dataset}")
        expand_ranges(tuple(days for ranges in plan.releases.values() for days in ranges))  # bounds the work
        for release, ranges in plan.releases.items():
            costs = {day: self.ledger.get_releases(plan.dataset, day).get(release) for day in expand_ranges(ranges)}
            days = [day for day, cost in costs.items() if cost is None]
            require(not days, "policy", f"a release of {plan.dataset} was never charged on {format_days(days)}")
            days = [day for day, cost in costs.items() if cost and not _is_policy_cost(cost, parameters)]
            reason = f"a release of {plan.dataset} was not charged at privacy.epsilon = {parameters.epsilon:g}"
            require(not days, "policy", f"{reason} on {format_days(days)}")
            days = [day for day in costs if not (scope.first_day or date.min) <= day <= (scope.last_day or date.max)]
            require(not days, "policy", f"the private copy holds {format_days(days)} outside the allowed period")


def _is_policy_cost(cost: ReleaseCost, parameters: PrivacyParameters) -> bool:
    expected = get_release_cost(parameters, is_fleet=cost.threshold_delta > 0)
    return all(math.isclose(*pair, rel_tol=1e-5) for pair in zip(cost, expected, strict=True))
