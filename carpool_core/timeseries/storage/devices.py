"""Device registration, token authentication and batch storage."""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from sqlite3 import Connection
from typing import Any, Literal

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.ids import check_distinct_ids
from carpool_core.timeseries.storage import datasets
from carpool_core.timeseries.storage.batches import AppendResult, Reading, get_device_sensors, store_readings
from carpool_core.timeseries.storage.datasets import Dataset, DatasetSchema, check_name, ensure_dataset, get_dataset
from carpool_core.timeseries.storage.gps_points import GpsPoint, GpsTrack, store_points, store_tracks
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings, ensure_fleet, find_fleet
from carpool_core.timeseries.storage.store import ReadingStore

DeviceKind = Literal["roadside", "vehicle"]
MAX_BATCH_SIZE = 10_000
_SELECT_DEVICES = """SELECT devices.id, devices.name, kind, datasets.name, timezone, latest, removed,
    token_hash NOT NULL FROM devices JOIN datasets ON datasets.id = dataset"""
type SensorPositions = Mapping[str, Sequence[float] | None]  # sensor id to (latitude, longitude), if known
type _Writer[T] = Callable[[Connection, Dataset, int, Sequence[T]], AppendResult]


class UnknownDeviceError(CarpoolError):
    """The token is unknown or its device was removed. The message does not reveal which."""

    def __init__(self) -> None:
        super().__init__("This token belongs to no registered device", "Ask the site's owner for a new one")


@dataclass(frozen=True)
class DeviceInfo:
    """A row of the `devices` table, with the ids of the sensors that the device may report."""

    id: int
    name: str
    kind: DeviceKind
    dataset: str
    timezone: str | None  # of `dataset`
    # Time of its newest reading or point, in epoch seconds.
    latest_time: int | None
    removed: bool
    # False for a removed device, and for a vehicle that was only imported from a file.
    has_token: bool
    sensors: tuple[str, ...]


class DeviceRepository:
    """Registers and authenticates the devices of a ReadingStore, and stores their batches."""

    def __init__(self, store: ReadingStore) -> None:
        self._store, self._database = store, store.database

    def add_roadside(
        self, name: str, dataset: str, sensors: SensorPositions, schema: DatasetSchema | None = None
    ) -> str:
        """Register a roadside unit that may report `sensors`, and return its token, of which only a hash is stored.

        With `schema`, `dataset` is created if it does not exist.
        """
        if not sensors:
            raise CarpoolError("A roadside unit needs a sensor to report", "Name at least one")
        for sensor, position in sensors.items():
            check_name(sensor, "sensor")
            if position is not None and not (abs(position[0]) <= 90 and abs(position[1]) <= 180 and any(position)):
                raise CarpoolError(
                    f"Sensor {sensor!r} cannot be at {position[0]:g}, {position[1]:g}",
                    "Give its latitude and then its longitude, in degrees",
                )
        with self._database.begin_write() as db:
            target = ensure_dataset(db, dataset, schema, None) if schema else get_dataset(db, dataset)
            if datasets.is_fleet(db, target.id):
                raise CarpoolError(f"Dataset {dataset!r} is made from GPS points", "Name another dataset")
            device_id, token = _register_device(db, name, "roadside", target)
            check_distinct_ids(sensors, "sensor", datasets.get_sensor_row_ids(db, target.id))
            datasets.upsert_sensors(db, target.id, sensors.items())
            row_ids = datasets.get_sensor_row_ids(db, target.id)
            db.executemany(
                "INSERT OR IGNORE INTO device_sensors VALUES (?, ?)",
                [(device_id, row_ids[sensor]) for sensor in sensors],
            )
        return token

    def add_vehicle(self, name: str, fleet_name: str, settings: FleetSettings | None = None) -> str:
        """Register a vehicle and return its token. `settings` defaults to the fleet's, if it exists."""
        with self._database.begin_write() as db:
            return _register_device(db, name, "vehicle", ensure_fleet(db, fleet_name, settings).speeds)[1]

    def find_fleet_settings(self, name: str) -> FleetSettings | None:
        """Return the settings of the fleet that owns dataset `name`, or None."""
        with self._database.begin_read() as db:
            fleets = (find_fleet(db, dataset.id) for dataset in datasets.list_datasets(db) if dataset.name == name)
            return next((fleet.settings for fleet in fleets if fleet), None)

    def list_devices(self) -> list[DeviceInfo]:
        """Return all devices, including removed ones, sorted by name."""
        with self._database.begin_read() as db:
            return [_build_device_info(db, row) for row in db.execute(f"{_SELECT_DEVICES} ORDER BY devices.name")]

    def remove(self, name: str) -> None:
        """Revoke the device's token. Its data stays stored and can still be erased by `name`."""
        check_name(name, "device")
        with self._database.begin_write() as db:
            if not db.execute("UPDATE devices SET removed = 1, token_hash = NULL WHERE name = ?", (name,)).rowcount:
                raise CarpoolError(f"There is no device called {name!r}", "See `carpool site device list`")

    def authenticate(self, token: str) -> DeviceInfo:
        """Return the device that owns `token`; raise UnknownDeviceError if there is none."""
        with self._database.begin_read() as db:
            return _authenticate_token(db, token)

    def append_readings(self, token: str, readings: Sequence[Reading]) -> AppendResult:
        """Store `readings` durably. The first value for a sensor and time wins, so resending is safe."""
        return self._append_batch(token, "roadside", readings, store_readings)

    def append_points(self, token: str, points: Sequence[GpsPoint]) -> AppendResult:
        """Store `points` durably, as `append_readings` does, and recompute the affected cells."""
        return self._append_batch(token, "vehicle", points, store_points)

    def _append_batch[T](self, token: str, kind: DeviceKind, batch: Sequence[T], write: _Writer[T]) -> AppendResult:
        if len(batch) > MAX_BATCH_SIZE:
            raise CarpoolError(f"A batch of {len(batch):,} is too large", f"Send at most {MAX_BATCH_SIZE:,} at a time")

        def write_batch(db: Connection) -> AppendResult:
            # Authenticate inside the batch's transaction, so that no batch is stored after a removal.
            if (device := _authenticate_token(db, token)).kind != kind:
                expected = "GPS points" if device.kind == "vehicle" else "readings"
                raise CarpoolError(f"This device is registered to send {expected}", f"Send {expected}")
            return write(db, get_dataset(db, device.dataset), device.id, batch)

        return self._store.append_batch(write_batch)

    def add_points(
        self, fleet_name: str, tracks: Mapping[str, GpsTrack], settings: FleetSettings | None = None
    ) -> AppendResult:
        """Store imported `tracks`, keyed by vehicle name. Points of removed vehicles are rejected.

        Each new vehicle becomes a device without a token, so that it can be erased by name.
        """
        with self._database.begin_bulk_write() as db:
            fleet = ensure_fleet(db, fleet_name, settings)
            check_distinct_ids(tracks, "vehicle", _list_device_names(db))
            accepted, rejected_count = {}, 0
            for name, track in tracks.items():
                device_id, removed = _ensure_device(db, name, "vehicle", fleet.speeds)
                if removed:
                    rejected_count += len(track.times)
                else:
                    accepted[device_id] = track
            return store_tracks(db, fleet, accepted) + AppendResult(rejected_count=rejected_count)


def _hash_token(token: str) -> bytes:
    # A token has 256 random bits, so it needs neither a salt nor a slow hash.
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _list_device_names(db: Connection) -> list[str]:
    return [name for (name,) in db.execute("SELECT name FROM devices")]


def _ensure_device(db: Connection, name: str, kind: DeviceKind, dataset: Dataset) -> tuple[int, bool]:
    """Return (device id, removed), inserting the device if it does not exist."""
    check_name(name, "device")
    db.execute("INSERT OR IGNORE INTO devices (name, kind, dataset) VALUES (?, ?, ?)", (name, kind, dataset.id))
    device_id, dataset_id, removed = db.execute(
        "SELECT id, dataset, removed FROM devices WHERE name = ?", (name,)
    ).fetchone()
    if dataset_id != dataset.id:
        raise CarpoolError(f"Device {name!r} already belongs to another dataset", "Give this one another name")
    return device_id, bool(removed)


def _register_device(db: Connection, name: str, kind: DeviceKind, dataset: Dataset) -> tuple[int, str]:
    check_distinct_ids([name], "device", _list_device_names(db))
    device_id, _ = _ensure_device(db, name, kind, dataset)
    token = f"carpool_{secrets.token_urlsafe(32)}"
    if not db.execute(
        "UPDATE devices SET token_hash = ?, removed = 0 WHERE id = ? AND token_hash IS NULL",
        (_hash_token(token), device_id),
    ).rowcount:
        raise CarpoolError(
            f"There is already a device called {name!r}", "Choose another name, or remove it first for a new token"
        )
    return device_id, token


def _build_device_info(db: Connection, row: Any) -> DeviceInfo:
    device_id, name, kind, dataset, timezone, latest_time, removed, has_token = row
    sensors = tuple(get_device_sensors(db, device_id))
    return DeviceInfo(device_id, name, kind, dataset, timezone, latest_time, bool(removed), bool(has_token), sensors)


def _authenticate_token(db: Connection, token: str) -> DeviceInfo:
    if row := db.execute(f"{_SELECT_DEVICES} WHERE token_hash = ?", (_hash_token(token),)).fetchone():
        return _build_device_info(db, row)
    raise UnknownDeviceError
