"""Entries about a site's part in a study. An authorized action's entry also holds the policy check's inputs."""

from typing import Annotated, Any

from pydantic import Field

from carpool_core.identity.audit_events.base import AuditEvent, Count, Items


class StudyClosed(AuditEvent, kind="closed"):
    """A study ended. A site logs `sums` and `state`, and the orchestrator logs `rounds`."""

    sums: Count | None = None
    state: str | None = None
    rounds: Count | None = None


class RequestRefused(AuditEvent, kind="refused"):
    """A protocol request was refused. `reason` names a RefusalReason."""

    reason: str
    round: Count


class SecretsDiscarded(AuditEvent, kind="key_retired"):
    """The sum of `round` failed its integrity check, so the epoch secrets were deleted."""

    round: Count


class StateReused(AuditEvent, kind="state_reused"):
    """The study starts from the final `state` of the study `earlier`."""

    earlier: str
    state: str


class DataRead(AuditEvent, kind="data_read"):
    """The readings of this many sensors were loaded."""

    sensors: Count


class StatementSigned(AuditEvent, kind="offered"):
    """The site signed its participant parameters for `epoch`."""

    epoch: Count
    parameters: Annotated[dict[str, Any], Field(alias="stake")]


class SecretsDealt(AuditEvent, kind="dealt"):
    """The site generated the secrets of `epoch`."""

    epoch: Count


class EpochJoined(AuditEvent, kind="joined"):
    """The site accepted the secrets of `epoch` from `dealer`."""

    epoch: Count
    dealer: str
    key_hash: str
    pool: str | None = None  # blob digest of the epoch's CohortPool; absent under version 1 of the rules


class KeysShared(AuditEvent, kind="shared"):
    """Step 1 of a secure sum. `cohort` is the cohort's size."""

    round: Count
    context: str
    epoch: Count
    cohort: Count
    weight: float
    query: Annotated[str, Field(alias="work")]
    # Absent under version 1 of the rules:
    indices: Items[Count] = ()  # the cohort, as indices into the sorted roster
    draw: Count | None = None  # a training round's draw index
    tuned_size: Count | None = None
    single_use: str | None = None  # names statistics that the site may upload only once


class InputUploaded(AuditEvent, kind="uploaded"):
    """Step 2 of a secure sum."""

    round: Count
    byte_count: Annotated[Count, Field(alias="bytes")]
    is_clipped: Annotated[bool, Field(alias="scaled_down")]


class SurvivorsSigned(AuditEvent, kind="agreed"):
    """Step 3 of a secure sum."""

    round: Count
    survivors: Count
    survivors_hash: Annotated[str, Field(alias="list")]


class SharesDisclosed(AuditEvent, kind="unmasked"):
    """Step 4 of a secure sum. The tuples hold cohort indices."""

    round: Count
    seeds_of: Items[Count]
    keys_of: Items[Count]


class SumDecrypted(AuditEvent, kind="opened"):
    """A sum was decrypted, and the model state did not change."""

    round: Count
    survivors: Count


class SumApplied(AuditEvent, kind="applied"):
    """A sum was decrypted and applied, which gave `state`."""

    round: Count
    survivors: Count
    state: str


class ClusterReported(AuditEvent, kind="cluster_told"):
    """Under version 1 of the rules, the site told the orchestrator its majority cluster."""


class ModelReleased(AuditEvent, kind="model_released"):
    """The weights of `state` were sent to the orchestrator."""

    state: str


class StateSent(AuditEvent, kind="state_given"):
    """A model state was sent to another member."""

    recipient: Annotated[str, Field(alias="to")]
    state: str


class StateReceived(AuditEvent, kind="state_received"):
    """A model state was received."""

    sender: str
    state: str
