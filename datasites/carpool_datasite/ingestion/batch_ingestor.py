"""Ingestion of a device's batch: audit logging, retention filtering and durable storage."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Self

from pydantic import Field

from carpool_core.common.serialization import FrozenModel
from carpool_core.common.time import DAY, to_datetime, to_seconds
from carpool_core.identity.audit_events import IngestionStarted
from carpool_core.timeseries.storage.batches import AppendResult, Reading
from carpool_core.timeseries.storage.devices import DeviceInfo, DeviceRepository
from carpool_core.timeseries.storage.gps_points import GpsPoint
from carpool_datasite.data.operations import get_retention_cutoff
from carpool_datasite.home import SiteHome

AUDIT_ENTRY_PERIOD = timedelta(hours=1)
RENEWAL_INTERVAL = timedelta(minutes=1)


class IngestionResult(FrozenModel):
    """Number of a batch's items with each outcome."""

    new: int = Field(description="Stored now.")
    repeated: int = Field(description="Stored before with the same value.")
    conflicting: int = Field(description="Stored before with another value, which stays.")
    set_aside: int = Field(description="Not stored: an impossible value, position or time.")
    expired: int = Field(description="Not stored: older than the site's policy keeps.")

    @classmethod
    def from_append_result(cls, result: AppendResult, expired_count: int) -> Self:
        """Return the counts of `result`, plus `expired_count` items that were not passed to the store."""
        return cls(
            new=result.new_count,
            repeated=result.repeated_count,
            conflicting=result.conflicting_count,
            set_aside=result.rejected_count,
            expired=expired_count,
        )


class BatchIngestor:
    """Stores the batches of a site's devices. Methods block, and are not thread-safe."""

    def __init__(self, site: SiteHome) -> None:
        self._site = site
        self._devices = DeviceRepository(site.store)
        self._logged_until: dict[str, datetime] = {}

    def authenticate(self, token: str) -> DeviceInfo:
        """Return the device that owns `token`; raise UnknownDeviceError if there is none."""
        return self._devices.authenticate(token)

    def ingest_readings(self, token: str, batch: Sequence[Reading]) -> IngestionResult:
        """Log the ingestion, drop expired readings and store the rest durably."""
        return self._ingest_batch(token, batch, self._devices.append_readings)

    def ingest_points(self, token: str, batch: Sequence[GpsPoint]) -> IngestionResult:
        """Log the ingestion, drop expired points and store the rest durably."""
        return self._ingest_batch(token, batch, self._devices.append_points)

    def _ingest_batch[T: (Reading, GpsPoint)](
        self, token: str, batch: Sequence[T], append_batch: Callable[[str, Sequence[T]], AppendResult]
    ) -> IngestionResult:
        with self._site.lock_decisions():
            device = self.authenticate(token)
            retained = _drop_expired(batch, get_retention_cutoff(self._site, device.timezone), device.timezone)
            self._log_ingestion(device.dataset)
            return IngestionResult.from_append_result(append_batch(token, retained), len(batch) - len(retained))

    def renew_log_entries(self) -> None:
        """Log `intake` for each dataset with an active device, unless its last entry outlasts the next two calls.

        Call it every RENEWAL_INTERVAL. Entries that waited for a batch would show when drivers work.
        """
        with self._site.lock_decisions():
            for dataset in sorted({device.dataset for device in self._devices.list_devices() if device.has_token}):
                self._log_ingestion(dataset, margin=2 * RENEWAL_INTERVAL)

    def _log_ingestion(self, dataset: str, margin: timedelta = timedelta(0)) -> None:
        """Log an entry for the next AUDIT_ENTRY_PERIOD, unless the last one of `dataset` has over `margin` left."""
        now = datetime.now(UTC)
        if now + margin < self._logged_until.get(dataset, now):
            self._site.log.get_head()  # raises if the log cannot be written
            return
        until = now + AUDIT_ENTRY_PERIOD
        self._site.log.append(IngestionStarted(dataset=dataset, until=until.isoformat(timespec="milliseconds")))
        self._logged_until[dataset] = until


def _drop_expired[T: (Reading, GpsPoint)](batch: Sequence[T], start: int | None, timezone: str | None) -> Sequence[T]:
    if start is None:
        return batch
    # `safe_date` is after `start` in every time zone. Comparing dates is much faster than converting times.
    safe_date = to_datetime(start + 2 * DAY, None).date()
    return [item for item in batch if item.time.date() >= safe_date or to_seconds(item.time, timezone) >= start]
