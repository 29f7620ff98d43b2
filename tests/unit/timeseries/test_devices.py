import random
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import h3
import numpy as np
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.importers.gps_tracks import read_tracks
from carpool_core.timeseries.importers.options import ReadOptions
from carpool_core.timeseries.storage.batches import AppendResult, Reading
from carpool_core.timeseries.storage.datasets import DatasetSchema
from carpool_core.timeseries.storage.devices import DeviceRepository, UnknownDeviceError
from carpool_core.timeseries.storage.gps_points import GpsPoint
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings
from carpool_core.timeseries.storage.store import ErasureFilter, ErasureResult

START = datetime(2024, 3, 14, 8, tzinfo=UTC)
FLOW_SCHEMA = DatasetSchema("flow", "vehicles", 300, "UTC")
CELL = h3.latlng_to_cell(48.137, 11.575, 8)
CELL_CENTER = h3.cell_to_latlng(CELL)


def get_time(minutes):
    return START + timedelta(minutes=minutes)


@pytest.fixture
def devices(store):
    return DeviceRepository(store)


@pytest.fixture
def roadside_token(devices):
    return devices.add_roadside("gantry-4", "roads", {"north": (48.1, 11.5), "south": None}, FLOW_SCHEMA)


def test_token_is_stored_as_hash_and_revoked_on_removal(devices, roadside_token, store_contents):
    assert roadside_token[8:].encode() not in store_contents()
    assert devices.authenticate(roadside_token).sensors == ("north", "south")
    with pytest.raises(CarpoolError, match="already a device"):
        devices.add_roadside("gantry-4", "roads", {"north": None})
    devices.remove("gantry-4")
    assert [device.removed for device in devices.list_devices()] == [True]
    new_token = devices.add_roadside("gantry-4", "roads", {"north": None})
    assert devices.authenticate(new_token).name == "gantry-4"
    for token in (roadside_token, "", "\udc80", new_token + "x"):
        with pytest.raises(UnknownDeviceError):
            devices.append_readings(token, [Reading("north", START, 1)])


def test_batches_may_be_late_repeated_and_out_of_order(devices, roadside_token, store):
    readings = [Reading("north", get_time(5 * step), step) for step in range(10)]
    assert devices.append_readings(roadside_token, readings[:3:-1]) == AppendResult(new_count=6)
    assert devices.append_readings(roadside_token, readings) == AppendResult(new_count=4, repeated_count=6)
    revision = store.get_revision()
    assert devices.append_readings(roadside_token, [readings[0], Reading("north", get_time(5), 77)]) == AppendResult(
        0, 1, 1
    )
    assert devices.append_readings(roadside_token, []) == AppendResult()
    assert store.get_revision() == revision
    assert store.load("roads").values[:, 0].tolist() == list(range(10))
    assert devices.list_devices()[0].latest_time == get_time(45).timestamp()


def test_invalid_readings_are_dropped_and_clock_drift_is_tolerated(devices, roadside_token, store):
    times = [get_time(2.5), datetime(1970, 1, 1), datetime.now(UTC) + timedelta(days=9)]
    invalid_readings = [Reading("north", time, 1) for time in times] + [
        Reading("north", START, value) for value in (-1, np.nan, 1e30)
    ]
    assert devices.append_readings(
        roadside_token, [*invalid_readings, Reading("north", get_time(-0.1), 0)]
    ) == AppendResult(1, rejected_count=6)
    assert store.load("roads").times.tolist() == [START.timestamp()]


def test_batch_with_wrong_sensor_kind_or_size_is_rejected(devices, roadside_token, store):
    devices.add_roadside("gantry-5", "roads", {"east": None})
    for send, cause in (
        (
            lambda: devices.append_readings(roadside_token, [Reading("north", START, 1), Reading("east", START, 1)]),
            "east",
        ),
        (lambda: devices.append_points(roadside_token, [GpsPoint(START, *CELL_CENTER)]), "to send readings"),
        (lambda: devices.append_readings(roadside_token, [Reading("north", START, 1)] * 10_001), "too large"),
    ):
        with pytest.raises(CarpoolError, match=cause):
            send()
    assert store.list_datasets()[0].readings == 0


def test_device_extends_imported_dataset_and_is_erased_separately(devices, store, reader, store_contents):
    history = reader("time,north\n2024-03-14 08:00Z,1\n2024-03-14 08:05Z,2\n", measure="flow").table
    store.add_table("roads", history)
    token = devices.add_roadside("gantry-4", "roads", {"north": None})
    batch = [Reading("north", get_time(minutes), value) for minutes, value in ((0, 1), (5, 9), (10, 3))]
    assert devices.append_readings(token, batch) == AppendResult(1, 1, 1)
    assert store.load("roads").values[:, 0].tolist() == [1, 2, 3]
    assert store.erase(ErasureFilter(device="gantry-4")) == ErasureResult(1, 1, 1)
    assert store.load("roads").values[:, 0].tolist() == [1, 2]
    assert b"gantry-4" not in store_contents()


def test_erasing_last_sensor_of_device_deletes_device(devices, roadside_token, store, store_contents):
    devices.append_readings(devices.add_roadside("loop-17", "roads", {"loop-17": None}), [Reading("loop-17", START, 4)])
    assert store.erase(ErasureFilter(sensors=("loop-17", "south"))) == ErasureResult(1, 2, 1)
    assert b"loop-17" not in store_contents()
    assert devices.authenticate(roadside_token).sensors == ("north",)


def test_retention_erasure_keeps_device_registered(devices, roadside_token, store):
    devices.append_readings(roadside_token, [Reading("north", START, 1)])
    assert store.erase(ErasureFilter(end=get_time(60))) == ErasureResult(1, 1)
    assert devices.append_readings(roadside_token, [Reading("north", get_time(60), 2)]).new_count == 1


def test_concurrent_appends_from_threads_store_each_reading_once(devices, roadside_token, store):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda index: devices.append_readings(roadside_token, [Reading("north", get_time(index // 2 * 5), 1)]),
            range(20),
        )
    assert sum(results, AppendResult()) == AppendResult(new_count=10, repeated_count=10)


def send_vehicle_points(devices, speeds):
    """Register each vehicle in `speeds`, and send one point inside CELL for each of its speeds."""
    for name, vehicle_speeds in speeds.items():
        points = [
            GpsPoint(get_time(step), CELL_CENTER[0] + 1e-6 * vehicle_speeds[0], CELL_CENTER[1], speed)
            for step, speed in enumerate(vehicle_speeds)
        ]
        devices.append_points(devices.add_vehicle(name, "cabs"), points)


def test_cell_requires_three_vehicles_and_weights_them_equally(devices, store):
    send_vehicle_points(devices, {"cab-a": [10, 10, 10, 10], "cab-b": [20, 40]})
    assert store.get_sensor_ids("cabs") == ()
    send_vehicle_points(devices, {"cab-c": [50]})
    speeds = store.load("cabs")
    assert (speeds.sensor_ids, speeds.positions.tolist()) == ((CELL,), [list(CELL_CENTER)])
    assert (speeds.times.tolist(), speeds.values.tolist()) == ([START.timestamp()], [[30]])
    assert store.load("cabs-vehicles").values.tolist() == [[3]]


def test_erasing_vehicle_deletes_its_points_and_recomputes_cells(devices, store, store_contents):
    send_vehicle_points(devices, {"cab-a": [10], "cab-b": [20], "cab-c": [30], "cab-d": [77.7, 77.7]})
    traces = [b"cab-d", struct.pack(">d", CELL_CENTER[0] + 1e-6 * 77.7), struct.pack(">d", 77.7)]
    assert all(trace in store_contents() for trace in traces)
    assert (
        store.preview_erasure(ErasureFilter(device="cab-d"))
        == store.erase(ErasureFilter(device="cab-d"))
        == ErasureResult(2, 1, 1)
    )
    assert not any(trace in store_contents() for trace in traces)
    assert (store.load("cabs").values.tolist(), store.load("cabs-vehicles").values.tolist()) == ([[20]], [[3]])
    store.erase(ErasureFilter(device="cab-c"))
    assert [(info.sensors, info.readings) for info in store.list_datasets()] == [(0, 0), (0, 0)]


@pytest.mark.parametrize(
    "erasure_filter", [ErasureFilter(sensors=(CELL,)), ErasureFilter(end=get_time(1)), ErasureFilter("cabs-vehicles")]
)
def test_erasing_cell_or_period_deletes_underlying_points(devices, store, store_contents, erasure_filter):
    send_vehicle_points(devices, {"cab-a": [10, 10, 10], "cab-b": [20], "cab-c": [30]})
    assert store.erase(erasure_filter).reading_count == 5
    assert CELL.encode() not in store_contents()


def test_derived_speeds_are_independent_of_arrival_order(devices, store):
    # 100 m north every 10 s is 36 km/h.
    track = [
        GpsPoint(get_time(step / 6), CELL_CENTER[0] + (step - 2) * 0.1 / 111.195, CELL_CENTER[1]) for step in range(5)
    ]
    for seed in range(3):
        token = devices.add_vehicle(f"cab-{seed}", "cabs")
        for point in random.Random(seed).sample(track * 2, 10):
            devices.append_points(token, [point])
    assert store.load("cabs").values.tolist() == [[pytest.approx(36, abs=0.01)]]


def test_conflicting_fleet_settings_or_name_are_rejected(devices, roadside_token):
    devices.add_vehicle("cab-a", "cabs")
    for fleet, settings in (
        ("cabs", FleetSettings(interval=300)),
        ("roads", None),
        ("cabs-vehicles", None),
        ("vans", FleetSettings(fewest_vehicles=1)),
    ):
        with pytest.raises(CarpoolError):
            devices.add_vehicle("cab-b", fleet, settings)


def test_gps_file_import_is_idempotent_and_skips_removed_vehicles(devices, store, tmp_path):
    rows = [
        f"{number};0{number};14.03.2024 09:0{number};{CELL_CENTER[0]:.5f};{CELL_CENTER[1]:.5f};{10 * number}\n"
        for number in range(1, 5)
    ]
    content = "id;Taxi ID;time;lat;lon;Speed (mph)\n" + "".join(rows) + "5;05;14.03.2024 09:00;0;0;9\n"
    (tmp_path / "cabs.csv").write_text(content)
    tracks = read_tracks([tmp_path / "cabs.csv"], ReadOptions(timezone="Europe/Berlin"))
    assert tracks.notes == ["Dropped 1 point with no vehicle or no possible position"]
    settings = FleetSettings(timezone=tracks.timezone)
    devices.add_vehicle("04", "cabs", settings)
    devices.remove("04")
    assert devices.add_points("cabs", tracks.by_vehicle, settings) == AppendResult(new_count=3, rejected_count=1)
    assert devices.add_points("cabs", tracks.by_vehicle, settings) == AppendResult(repeated_count=3, rejected_count=1)
    table = store.load("cabs").resample_and_convert(900, "mph")
    assert (table.times.tolist(), table.values.tolist()) == ([START.timestamp()], [[pytest.approx(20)]])
    assert store.erase(ErasureFilter(device="01")).reading_count == 1

    (tmp_path / "cabs.csv").write_text(content.replace(" (mph)", ""))
    with pytest.raises(CarpoolError, match="--unit"):
        read_tracks([tmp_path / "cabs.csv"], ReadOptions())
