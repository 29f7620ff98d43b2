"""Entries about a site's read-only HTTP API. `token` is always a token's name, never its secret."""

from carpool_core.identity.audit_events.base import AuditEvent, Count


class ApiTokenAdding(AuditEvent, kind="token_adding"):
    """The owner is about to issue a token."""

    token: str


class ApiTokenRemoving(AuditEvent, kind="token_removing"):
    """The owner is about to revoke a token."""

    token: str


class ApiUseStarted(AuditEvent, kind="api_use"):
    """The holder of `token` is about to get a forecast, and may get more under the same policy up to `until`."""

    token: str
    until: str


class ApiUseCounted(AuditEvent, kind="api_count"):
    """The holder of `token` got `forecasts` responses since its previous entry of this kind."""

    token: str
    forecasts: Count
