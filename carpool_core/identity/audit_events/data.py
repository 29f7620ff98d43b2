"""Entries about a site's readings and devices."""

from typing import Any, Literal

from carpool_core.identity.audit_events.base import AuditEvent, ByKey, Count, Items


class ReadingsAdding(AuditEvent, kind="data_adding"):
    """An import of readings is about to be stored."""

    dataset: str
    sensors: Count
    readings: Count


class ReadingsAdded(AuditEvent, kind="data_added"):
    """The outcome of an import: `readings` were stored, and `unchanged` were there already."""

    dataset: str
    readings: Count
    unchanged: Count


class ReadingsReplacing(AuditEvent, kind="data_replacing"):
    """An import is about to replace the readings of its sensors from `start` to `end` inclusive."""

    dataset: str
    sensors: Count
    start: str
    end: str


class ReadingsReplaced(AuditEvent, kind="data_replaced"):
    """The outcome of a replacement, as numbers of readings."""

    dataset: str
    added: Count
    changed: Count
    removed: Count


class PointsAdding(AuditEvent, kind="points_adding"):
    """An import of GPS points is about to be stored."""

    dataset: str
    vehicles: Count
    points: Count


class PointsAdded(AuditEvent, kind="points_added"):
    """The outcome of an import of GPS points: `points` were stored."""

    dataset: str
    points: Count


class DataChangeFailed(AuditEvent, kind="data_change_failed"):
    """The change that the last entry of kind `action` announced was refused or did not complete."""

    action: str


class DeviceAdding(AuditEvent, kind="device_adding"):
    """A device is about to be registered."""

    device: str
    dataset: str
    type: Literal["roadside", "vehicle"]
    sensors: Count | None = None


class DeviceRemoving(AuditEvent, kind="device_removing"):
    """A device's token is about to be revoked."""

    device: str


class IngestionStarted(AuditEvent, kind="intake"):
    """The site accepts batches for `dataset` until the ISO 8601 time `until`, whether or not any arrive."""

    device: str | None = None  # only in logs of version 1
    dataset: str
    until: str


class ReadingsErased(AuditEvent, kind="erased"):
    """The readings that match every given criterion are about to be erased."""

    by: Literal["owner", "retention"]
    readings: Count | None = None  # omitted for a vehicle, because it would show how much the driver worked
    dataset: str | None = None
    sensors: Items[str] = ()
    device: str | None = None
    # When a device is erased entirely: the pseudonyms of its normalized name and of its other stored spellings.
    normalized_device: str | None = None
    other_spellings: Items[str] = ()
    start: str | None = None
    end: str | None = None


class DatasetsListed(AuditEvent, kind="listed"):
    """These dataset summaries were published to orchestrators."""

    datasets: ByKey[dict[str, Any]]
