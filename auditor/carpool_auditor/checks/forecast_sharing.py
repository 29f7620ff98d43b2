"""Checks of the forecasts that a site sent to its partners."""

from collections.abc import Mapping

from carpool_auditor.checks.findings import require
from carpool_core.identity.audit_events.base import AuditEvent
from carpool_core.identity.audit_events.sharing import ForecastsShared, ForecastsWithdrawn
from carpool_policy.context import PolicyContext
from carpool_policy.evaluator import TrustedParty
from carpool_policy.schema import Policy
from carpool_policy.sharing import evaluate_sharing


class ForecastSharingChecker:
    """Tracks one site's shares through its log."""

    def __init__(self) -> None:
        self._withdrawn_shares: set[str] = set()

    def add_withdrawal(self, event: ForecastsWithdrawn) -> None:
        """Record that the share of `event` has ended."""
        self._withdrawn_shares.add(event.share)

    def check_action(
        self, event: AuditEvent | None, context: PolicyContext, policy: Policy, trusted: Mapping[str, TrustedParty]
    ) -> None:
        """Raise CheckFailedError if `event` shares forecasts against [sharing], or continues a withdrawn share."""
        if not isinstance(event, ForecastsShared) or context.scope is None:
            return
        violations = evaluate_sharing(policy.sharing, trusted.get(event.partner), context.scope)
        require(not violations, "policy", "against the policy: " + "; ".join(map(str, violations)))
        is_same_count = event.sensors == len(context.scope.sensors)
        require(is_same_count, "policy", "other sensors were shared than those checked against the policy")
        require(event.share not in self._withdrawn_shares, "policy", "it shared forecasts that it had withdrawn")
