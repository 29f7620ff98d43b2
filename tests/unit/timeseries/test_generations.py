import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.datasets import DatasetSchema
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.storage.gps_points import GpsPoint
from carpool_core.timeseries.storage.released_days import open_released_days
from carpool_core.timeseries.storage.schema import MIGRATIONS
from carpool_core.timeseries.storage.store import ErasureFilter, ReadingStore
from carpool_core.timeseries.table import ReadingTable

SCHEMA = DatasetSchema("flow", "vehicles", 3600, "Australia/Melbourne")
MIDNIGHT = datetime(2024, 6, 3)
MIDNIGHT_SECONDS = int(datetime(2024, 6, 2, 14, tzinfo=UTC).timestamp())
DAYS = [date(2024, 6, day) for day in (3, 4, 5)]


def get_time(hour):
    return MIDNIGHT + timedelta(hours=hour)


@pytest.fixture(params=["file", "device"])
def add(request, store):
    def add_table(hours, sensors=("north", "south")):
        times = MIDNIGHT_SECONDS + 3600 * np.array(hours)
        values, positions = np.ones((len(times), len(sensors)), np.float32), np.full((len(sensors), 2), np.nan)
        store.add_table("roads", ReadingTable(times, values, sensors, positions, **SCHEMA._asdict()))

    def add_batch(hours, sensors=("north", "south")):
        devices = DeviceRepository(store)
        token = devices.add_roadside("unit", "roads", dict.fromkeys(sensors), SCHEMA)
        devices.append_readings(token, [Reading(sensor, get_time(hour), 1) for hour in hours for sensor in sensors])
        devices.remove("unit")

    return add_table if request.param == "file" else add_batch


def test_generation_increases_once_per_erasure_and_only_on_refilled_days(store, add):
    add(range(72))
    for generation in (1, 2):
        store.erase(ErasureFilter(start=get_time(20), end=get_time(50)))
        assert store.get_day_generations("roads").get(DAYS[0], 0) == generation - 1
        add(range(22))
        add(range(48))
        assert store.get_day_generations("roads") == {DAYS[0]: generation, DAYS[1]: generation}


def test_generation_survives_erasure_of_dataset(store, add, store_contents):
    for generation in (1, 2):
        add(range(24))
        store.erase(ErasureFilter(dataset="roads"))
        assert b"north" not in store_contents()
        add([5], ("north",))
        assert store.get_day_generations("roads") == {DAYS[0]: generation}
    assert store.get_day_generations("other") == {}


@pytest.mark.parametrize("end", [None, get_time(9)], ids=["sensor deleted", "sensor kept"])
def test_only_the_erased_sensor_increases_generation(store, add, end):
    add(range(6))
    add(range(6, 12), ("north",))
    store.erase(ErasureFilter(sensors=("north",), end=end))
    add(range(24), ("south",))
    add([13], ("north",))
    assert store.get_day_generations("roads") == {}
    add([8], ("north",))
    assert store.get_day_generations("roads") == {DAYS[0]: 1}


def test_appending_after_erased_hours_keeps_generation(store, add):
    add(range(12))
    store.erase(ErasureFilter(start=get_time(3), end=get_time(100)))
    add([0, 1, 2, *range(12, 30)])
    assert store.get_day_generations("roads") == {}


def test_fleet_generation_increases_when_cell_value_changes(store):
    devices, time = DeviceRepository(store), datetime(2024, 6, 3, 8, tzinfo=UTC)

    def add_vehicle(name):
        devices.append_points(devices.add_vehicle(name, "cabs"), [GpsPoint(time, 48.137, 11.575, 30)])
        return store.get_day_generations("cabs-vehicles")

    assert [add_vehicle(name) for name in "abcd"] == [{}, {}, {}, {DAYS[0]: 1}]
    store.erase(ErasureFilter(end=time + timedelta(hours=1)))
    assert [add_vehicle(name) for name in "efg"] == [{DAYS[0]: 1}, {DAYS[0]: 1}, {DAYS[0]: 2}]


def test_released_days_survive_withdrawal_but_not_retention(store):
    devices = DeviceRepository(store)
    devices.append_points(devices.add_vehicle("cab", "cabs"), [GpsPoint(get_time(8), 48.137, 11.575, 30)])
    released_days = open_released_days(store.database, store.get_time_range("cabs").dataset.id, "parameters")
    released_days.reserve_days([(day, "release") for day in DAYS[:2]])
    store.erase(ErasureFilter(device="cab"))
    assert list(released_days.get_releases()) == DAYS[:2]
    expired = ErasureFilter(end=get_time(24))
    assert (preview := store.preview_erasure(expired))
    assert store.erase(expired) == preview
    assert list(released_days.get_releases()) == DAYS[1:2]


def test_version_1_store_is_migrated(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db", autocommit=True)) as db:
        db.executescript(f"""{MIGRATIONS[0]}; PRAGMA user_version = 1;
            INSERT INTO datasets VALUES (1, 'roads', 'flow', 'vehicles', 3600, 0, 'Australia/Melbourne');
            INSERT INTO sensors VALUES (1, 1, 'north', NULL, NULL);
            INSERT INTO singles VALUES (1, {MIDNIGHT_SECONDS}, 1, 7, NULL)""")
    with ReadingStore(tmp_path / "old.db") as store:
        assert store.database.query_int("PRAGMA user_version") == 2
        table = store.load("roads")
        assert (table.sensor_ids, table.values.tolist()) == (("north",), [[7]])
        store.erase(ErasureFilter(dataset="roads"))
    with ReadingStore(tmp_path / "old.db") as store:
        store.add_table("roads", table)
        assert store.get_day_generations("roads") == {DAYS[0]: 1}
