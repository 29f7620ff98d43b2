"""Entries that only an orchestrator logs."""

from typing import Annotated

from pydantic import Field

from carpool_core.identity.audit_events.base import AuditEvent, ByKey, Count, Items


class StudySubmitted(AuditEvent, kind="submitted"):
    """A study was stored for submission."""

    name: str


class SitesResponded(AuditEvent, kind="answered"):
    """These sites' job statuses changed."""

    sites: ByKey[str]


class HandshakeStarted(AuditEvent, kind="handshake"):
    """The handshake of `epoch` began."""

    epoch: Count
    roster: Items[str]


class CohortInvited(AuditEvent, kind="invited"):
    """A secure sum began."""

    round: Count
    query: Annotated[str, Field(alias="work")]
    context: str


class UploadsSummed(AuditEvent, kind="summed"):
    """The survivors' ciphertexts were added."""

    round: Count
    survivors: Count


class RoundDropped(AuditEvent, kind="dropped"):
    """A round was abandoned. Its number is never reused."""

    round: Count


class SitesTimedOut(AuditEvent, kind="missed"):
    """These sites did not answer `step` in time."""

    step: str
    sites: Items[str]


class ModelReceived(AuditEvent, kind="model_received"):
    """The final model arrived from `site`."""

    site: str
