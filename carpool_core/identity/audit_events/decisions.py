"""Entries about a site's policy and its owner's decisions."""

from typing import Any

from carpool_core.common.serialization import FrozenModel
from carpool_core.identity.audit_events.base import AuditEvent


class Attribution(FrozenModel):
    """The person who made a decision, and their comment. It is never sent to the orchestrator."""

    user: str  # the operating-system user
    by: str = ""  # the name that the person gave
    comment: str = ""

    @property
    def author(self) -> str:
        """The given name and the operating-system user, for display."""
        return f"{self.by} (user {self.user})" if self.by else f"user {self.user}"


class PolicyAdopted(AuditEvent, kind="policy"):
    """The policy with this blob digest came into force."""

    policy: str


class StudyRequested(AuditEvent, kind="requested"):
    """A submitted study was copied into the home."""

    name: str
    orchestrator: str


class SubmissionRejected(AuditEvent, kind="turned_away"):
    """A submitted job was not a valid study."""

    orchestrator: str
    reason: str


class StudyGranted(AuditEvent, kind="granted"):
    """The owner or the policy signed this grant."""

    grant: dict[str, Any]
    attribution: Attribution | None = None


class StudyDenied(AuditEvent, kind="denied"):
    """The owner denied the study."""

    reason: str
    attribution: Attribution | None = None


class GrantRevoked(AuditEvent, kind="revoked"):
    """The owner revoked the grant."""

    reason: str
    attribution: Attribution | None = None
