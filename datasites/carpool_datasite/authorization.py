"""The site's single grant and policy check. No code runs and no data is sent without an Authorization."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Unpack

from carpool_core.errors import AuditLogWriteError, CarpoolError
from carpool_core.identity.audit_events import AuditEvent
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.secure_aggregation.release_limits import ReleaseCategory
from carpool_core.study.bundle import Study
from carpool_core.study.grants import Approver, Grant
from carpool_core.study.templates import match_template
from carpool_core.transport.messages import RefusalReason, RequestRefusedError
from carpool_core.worker import sandbox
from carpool_datasite.home import LoadedPolicy, SiteHome
from carpool_datasite.study_store import SiteStudyStore
from carpool_policy.context import RULES_VERSION, ActionFields, PolicyContext, Use
from carpool_policy.evaluator import PolicyViolation, evaluate_policy


@dataclass(frozen=True)
class Authorization:
    """The inputs of one policy check. `authorize` and `check_with` return only instances that passed."""

    site: SiteHome
    study: Study
    policy: LoadedPolicy
    policy_context: PolicyContext
    trusted_parties: dict[str, PartyCertificate]

    @property
    def violations(self) -> list[PolicyViolation]:
        """Every rule that `policy_context` violates, evaluated on each access."""
        return evaluate_policy(self.policy.pseudonymized, self.study.spec, self.policy_context, self.trusted_parties)

    def with_action(self, **action: Unpack[ActionFields]) -> Authorization:
        """Return a copy with `action` applied, without evaluating the policy."""
        if "roster" in action:
            action["roster"] = tuple(member for member in action["roster"] if member != self.site.card.id)
        return replace(self, policy_context=self.policy_context.with_action(**action))

    def check_with(self, provider: ContextProvider | None = None, **action: Unpack[ActionFields]) -> Authorization:
        """Return a copy with `action` and the fields of `provider`. Raise RequestRefusedError on any violation."""
        # A field that both set raises TypeError, so that neither value goes unchecked.
        authorization = self.with_action(**action, **(provider(self) if provider else {}))  # type: ignore[misc]
        if violations := authorization.violations:
            rejected_sites = tuple(violation.party for violation in violations if violation.party)
            reason = RefusalReason.PARTNERS if len(rejected_sites) == len(violations) else RefusalReason.POLICY
            raise RequestRefusedError(reason, "; ".join(map(str, violations)), rejected_sites)
        return authorization

    def can_release(self, category: ReleaseCategory) -> bool:
        """Return whether this authorization covers releasing `category` to the orchestrator."""
        return category in self.policy_context.released

    def log_events(self, *events: AuditEvent) -> None:
        """Log `events` with the policy digest and context, so that an auditor can repeat the check."""
        checked = {"policy": self.policy.digest, "occasion": self.policy_context.to_log(self.site.blobs.put)}
        self.site.log.append_entries(self.study.digest, {event.kind: event.to_data() | checked for event in events})


type ContextProvider = Callable[[Authorization], ActionFields]


def build_authorization(
    site: SiteHome,
    store: SiteStudyStore,
    study: Study,
    policy: LoadedPolicy,
    use: Use,
    *,
    approver: Approver = "owner",
    renewal: bool = False,
) -> Authorization:
    """Build an Authorization for the current time without evaluating the policy."""
    context = PolicyContext(
        time=datetime.now(UTC),
        rules=RULES_VERSION,
        site=site.card.name,
        orchestrator=store.request.orchestrator,
        code=study.code_digest,
        confined=sandbox.available() or match_template(study.code_file) is not None,
        use=use,
        approver=approver,
        renewal=renewal,
    )
    return Authorization(site, study, policy, context, site.trusted.load_cards())


def build_grant_authorization(
    site: SiteHome, store: SiteStudyStore, granted: tuple[Grant, Study], policy: LoadedPolicy, use: Use
) -> Authorization:
    """Build an unevaluated Authorization with the approver and renewal flag of the grant."""
    grant, study = granted
    is_renewal = grant.renews is not None
    return build_authorization(site, store, study, policy, use, approver=grant.approver, renewal=is_renewal)


@contextmanager
def authorize(
    site: SiteHome,
    store: SiteStudyStore,
    use: Use = "study",
    provider: ContextProvider | None = None,
    **action: Unpack[ActionFields],
) -> Iterator[Authorization]:
    """Yield an Authorization, or raise RequestRefusedError unless the current grant and policy allow `use`.

    `provider` returns context fields that depend on the grant or the policy, so that one check covers all
    fields. The decision lock is held inside the block, so the block must not wait.
    """
    with site.lock_decisions():
        try:
            granted = store.load_grant()
            if granted is None or (use == "study" and store.load_receipt()):
                raise RequestRefusedError(RefusalReason.NO_GRANT, f"the study is {store.get_status()}")
            authorization = build_grant_authorization(site, store, granted, site.get_active_policy(), use)
        except AuditLogWriteError:
            raise
        except CarpoolError as error:
            raise RequestRefusedError(RefusalReason.POLICY, str(error)) from None
        yield authorization.check_with(provider, **action)
