"""Entries about forecasts shared between sites. `share` is the random id of one period of sharing."""

from carpool_core.identity.audit_events.base import AuditEvent, Count


class ForecastsShared(AuditEvent, kind="forecasts_shared"):
    """Forecasts of the sensors in the entry's scope go to `partner`, until the share is withdrawn."""

    partner: str
    share: str
    sensors: Count


class ForecastsWithdrawn(AuditEvent, kind="forecasts_withdrawn"):
    """The share has ended, and `partner` is told to delete its copy."""

    partner: str
    share: str


class PartnerForecastsStored(AuditEvent, kind="partner_forecasts_stored"):
    """The first update of a share from `owner` is about to be stored."""

    owner: str
    share: str
    sensors: Count


class PartnerForecastsDeleted(AuditEvent, kind="partner_forecasts_deleted"):
    """The copy of a share from `owner` was deleted."""

    owner: str
    share: str
    reason: str
