"""Entries about a site's privacy ledger."""

from datetime import date
from typing import Literal

from pydantic import Field

from carpool_core.identity.audit_events.base import AuditEvent, ByKey, Items

type DayRanges = Items[tuple[date, date]]  # first and last local day, inclusive


class PrivacyCharged(AuditEvent, kind="privacy_charged"):
    """One release is charged to each of `days`. Repeating a `release` id on a day costs nothing."""

    dataset: str
    release: str
    days: DayRanges
    reason: Literal["study", "restore"]
    rho: float | None = Field(gt=0, allow_inf_nan=False)  # None for a release without noise
    threshold_delta: float = Field(ge=0, lt=1)


class PrivateCopyPlanned(AuditEvent, kind="private_copy"):
    """The study's next read makes a private copy from these days, by release id, and from no others."""

    dataset: str
    releases: ByKey[DayRanges]
    days_over_cap: DayRanges
