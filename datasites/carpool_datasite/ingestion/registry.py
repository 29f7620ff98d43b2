"""Device registration, device removal and GPS import. Each is logged before it takes effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from carpool_core.common.serialization import check_name
from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import DeviceAdding, DeviceRemoving, PointsAdded, PointsAdding
from carpool_core.timeseries.storage import datasets
from carpool_core.timeseries.storage.batches import AppendResult
from carpool_core.timeseries.storage.blocks import MIN_TIMESTAMP
from carpool_core.timeseries.storage.datasets import DatasetSchema
from carpool_core.timeseries.storage.devices import DeviceInfo, DeviceKind, DeviceRepository, SensorPositions
from carpool_core.timeseries.storage.gps_points import GpsTrack
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings
from carpool_core.timeseries.table import Measure
from carpool_datasite.data.operations import get_retention_cutoff, log_change
from carpool_datasite.home import SiteHome
from carpool_datasite.ingestion.batch_ingestor import IngestionResult
from carpool_datasite.ingestion.withdrawals import WithdrawnDevices

type DeviceStatus = Literal["active", "removed", "from a file"]


@dataclass(frozen=True)
class DatasetOverrides:
    """Dataset settings given by the owner. None means the stored value, or the default for a new dataset."""

    measure: Measure | None = None
    unit: str | None = None
    interval: int | None = None  # seconds
    timezone: str | None = None
    resolution: int | None = None
    fewest_vehicles: int | None = None


@dataclass(frozen=True)
class DeviceSummary:
    """A row of `carpool site device list`. The field names are its JSON keys."""

    name: str
    kind: DeviceKind
    dataset: str
    sensors: tuple[str, ...]
    status: DeviceStatus
    latest: datetime | None  # time of its newest reading or point


def list_devices(site: SiteHome) -> list[DeviceSummary]:
    """Return all devices sorted by name, with `latest` in the dataset's time zone."""
    return [_summarize_device(device) for device in DeviceRepository(site.store).list_devices()]


def _summarize_device(device: DeviceInfo) -> DeviceSummary:
    status: DeviceStatus = "removed" if device.removed else "active" if device.has_token else "from a file"
    latest = None if device.latest_time is None else to_datetime(device.latest_time, device.timezone)
    return DeviceSummary(device.name, device.kind, device.dataset, device.sensors, status, latest)


def get_only_dataset_name(site: SiteHome) -> str:
    """Return the name of the site's dataset; raise CarpoolError unless there is exactly one."""
    if len(names := list(site.store.get_schemas())) != 1:
        raise CarpoolError(
            "It is not clear what this device sends",
            "Add --dataset NAME for a roadside unit, or --fleet NAME for a vehicle",
        )
    return names[0]


def add_roadside(site: SiteHome, name: str, dataset: str, sensors: SensorPositions, overrides: DatasetOverrides) -> str:
    """Log and register a roadside unit. Return its token, which cannot be retrieved later."""
    check_name(dataset, "a dataset")
    with site.lock_decisions_and_notify():
        schema = _resolve_schema(site, dataset, overrides)
        _check_new_name(site, name)
        pseudonym = site.keys.pseudonymize(name)
        with log_change(site, DeviceAdding(device=pseudonym, dataset=dataset, type="roadside", sensors=len(sensors))):
            return DeviceRepository(site.store).add_roadside(name, dataset, sensors, schema)


def add_vehicle(site: SiteHome, name: str, fleet: str, overrides: DatasetOverrides) -> str:
    """Log and register a vehicle of `fleet`. Return its token, which cannot be retrieved later."""
    with site.lock_decisions_and_notify():
        settings = resolve_fleet_settings(site, fleet, overrides)
        _check_new_name(site, name)
        with log_change(site, DeviceAdding(device=site.keys.pseudonymize(name), dataset=fleet, type="vehicle")):
            return DeviceRepository(site.store).add_vehicle(name, fleet, settings)


def remove_device(site: SiteHome, name: str) -> None:
    """Log the removal and revoke the device's token. Its data stays stored until it is erased."""
    with site.lock_decisions_and_notify():
        if all(device.name != name for device in list_devices(site)):
            raise CarpoolError(f"There is no device called {name[:60]!r}", "See `carpool site device list`")
        with log_change(site, DeviceRemoving(device=site.keys.pseudonymize(name))):
            DeviceRepository(site.store).remove(name)


def add_points(site: SiteHome, fleet: str, tracks: Mapping[str, GpsTrack], settings: FleetSettings) -> IngestionResult:
    """Log and store `tracks` atomically, omitting expired points and those of erased vehicles."""
    with site.lock_decisions_and_notify():
        withdrawn, start = WithdrawnDevices(site), get_retention_cutoff(site, settings.timezone)
        allowed = {name: track for name, track in tracks.items() if name not in withdrawn}
        for name in allowed.keys() - {device.name for device in list_devices(site) if device.status == "active"}:
            withdrawn.check_spelling(name)
        retained = {
            name: GpsTrack(track.times[mask], track.coordinates[mask], track.speeds[mask])
            for name, track in allowed.items()
            if (mask := track.times >= (MIN_TIMESTAMP if start is None else start)).any()
        }
        with log_change(site, PointsAdding(dataset=fleet, vehicles=len(retained), points=_count_points(retained))):
            result = DeviceRepository(site.store).add_points(fleet, retained, settings)
        site.log.append(PointsAdded(dataset=fleet, points=result.new_count))
    result += AppendResult(rejected_count=_count_points(tracks) - _count_points(allowed))
    return IngestionResult.from_append_result(result, expired_count=_count_points(allowed) - _count_points(retained))


def _count_points(tracks: Mapping[str, GpsTrack]) -> int:
    return sum(len(track.times) for track in tracks.values())


def resolve_fleet_settings(
    site: SiteHome, fleet: str, overrides: DatasetOverrides, defaults: FleetSettings | None = None
) -> FleetSettings:
    """Apply `overrides` to the stored settings of `fleet`, or to `defaults` if it does not exist."""
    check_name(fleet, "a fleet")
    check_name(f"{fleet}-vehicles", "a fleet's count of vehicles")
    changes = {name: value for name in FleetSettings._fields if (value := getattr(overrides, name)) is not None}
    return (load_fleet_settings(site, fleet) or defaults or FleetSettings())._replace(**changes)


def load_fleet_settings(site: SiteHome, name: str) -> FleetSettings | None:
    """Return the settings of the fleet that owns dataset `name`, or None."""
    return DeviceRepository(site.store).find_fleet_settings(name)


def _resolve_schema(site: SiteHome, dataset: str, overrides: DatasetOverrides) -> DatasetSchema:
    changes = {name: value for name in DatasetSchema._fields if (value := getattr(overrides, name)) is not None}
    if stored := site.store.get_schemas().get(dataset):
        return stored._replace(**changes)
    if overrides.measure == "flow":
        changes.setdefault("unit", "vehicles")
    if missing := [f"--{name}" for name in DatasetSchema._fields if name not in changes]:
        raise CarpoolError(f"There is no dataset called {dataset!r} yet", f"To start it, add {', '.join(missing)}")
    return DatasetSchema(**changes)


def _check_new_name(site: SiteHome, name: str) -> None:
    datasets.check_name(name, "device")
    status = next((device.status for device in list_devices(site) if device.name == name), None)
    if status is None:
        WithdrawnDevices(site).check_spelling(name)
    elif status == "active":
        raise CarpoolError(
            f"There is already a device called {name!r}", "Choose another name, or remove it first for a new token"
        )
