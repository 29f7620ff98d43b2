"""Entries that any party logs about its identity, its peers and its log."""

from typing import Any

from carpool_core.identity.audit_events.base import AuditEvent, ByKey, Count, Items


class LogCreated(AuditEvent, kind="created"):
    """The first entry, which names the log's owner."""

    card: dict[str, Any]


class KeysRotated(AuditEvent, kind="keys_rotated"):
    """The owner's keys were replaced. The key on `card` signs this entry and the later ones."""

    card: dict[str, Any]


class LogRestored(AuditEvent, kind="restored"):
    """The home was restored, so later entries of its log may be lost. This entry begins a new branch.

    With `in_place`, the home was copied back by hand, and may have been in use since.
    """

    in_place: bool


class BackupCreated(AuditEvent, kind="backed_up"):
    """An encrypted copy of the home is about to be written."""


class ClockConfirmed(AuditEvent, kind="clock_confirmed"):
    """The owner confirmed that the clock is right."""


class ClockSetBack(AuditEvent, kind="clock_set_back"):
    """The clock is behind the time of the previous entry."""


class CardUpdated(AuditEvent, kind="card_updated"):
    """A trusted party has rotated its keys, and `card` is the one now trusted."""

    card: dict[str, Any]


class PartiesTrusted(AuditEvent, kind="trusted"):
    """Cards were added to the trust store."""

    parties: Items[tuple[str, str, str]]  # id, name and role


class PartyUntrusted(AuditEvent, kind="untrusted"):
    """A card was removed from the trust store."""

    party: str
    name: str


class RelayJoined(AuditEvent, kind="relay_joined"):
    """The party joined a relay; `relay` is its kind."""

    relay: str


class HeadsWitnessed(AuditEvent, kind="witnessed"):
    """Carries observed log heads when no other entry is due."""


class PacketsDropped(AuditEvent, kind="set_aside"):
    """Invalid packets were dropped."""

    packets: ByKey[Count]  # by reason


class LogExported(AuditEvent, kind="exported"):
    """The log was exported for an auditor."""


class LogsVerified(AuditEvent, kind="verified"):
    """An auditor verified this many logs."""

    logs: Count
