import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from datetime import UTC, date, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.database import Database
from carpool_core.timeseries.storage.datasets import DatasetSchema
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.storage.gps_points import GpsPoint
from carpool_core.timeseries.storage.store import ErasureFilter, ErasureResult, InsertResult, ReadingStore
from carpool_core.timeseries.synthetic import generate_synthetic_dataset

TABLE = generate_synthetic_dataset(0, days=24)[0].select_sensors(range(6))


def select_rows(table, row_indices):
    return replace(table, times=table.times[row_indices], values=table.values[row_indices]).drop_empty_rows()


def assert_tables_equal(actual, expected):
    assert actual.sensor_ids == expected.sensor_ids
    for field in ("times", "values", "positions", "interval", "timezone", "measure", "unit"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))


def test_added_table_round_trips(store):
    assert store.add_table("roads", TABLE) == InsertResult(TABLE.reading_count, 0)
    assert_tables_equal(store.load("roads"), TABLE)
    assert_tables_equal(
        store.load("roads", start=TABLE.times[10], end=TABLE.times[1500]), select_rows(TABLE, slice(10, 1500))
    )
    assert store.load("roads", end=0).values.shape == (0, 6)
    (info,) = store.list_datasets()
    assert (info.sensors, info.readings, info.start, info.end) == (6, TABLE.reading_count, *TABLE.times[[0, -1]])
    assert store.get_time_range("roads")[1:] == (False, info.start, info.end)
    assert store.get_schemas() == {"roads": (TABLE.measure, TABLE.unit, TABLE.interval, TABLE.timezone)}


def test_add_table_is_idempotent(store, store_contents):
    store.add_table("roads", TABLE)
    before = store_contents(), store.get_revision()
    assert store.add_table("roads", TABLE) == InsertResult(0, TABLE.reading_count)
    assert (store_contents(), store.get_revision()) == before


def test_overlapping_tables_merge_in_any_order(store):
    for row_slice in (slice(1200, None), slice(0, None, 2), slice(0, 1300)):
        store.add_table("roads", select_rows(TABLE, row_slice))
    assert_tables_equal(store.load("roads"), TABLE)


def build_conflicting_table():
    values = TABLE.values.copy()
    values[-1] += 1
    return replace(TABLE, values=values)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (build_conflicting_table(), "already has"),
        (replace(TABLE, measure="speed", unit="mph"), "measure"),
        (replace(TABLE, interval=300), "interval"),
        (replace(TABLE, timezone="UTC"), "time zone"),
        (replace(TABLE, times=TABLE.times + 120), "round time"),
    ],
)
def test_failed_add_stores_nothing(store, store_contents, table, cause):
    store.add_table("roads", select_rows(TABLE.select_sensors([0]), slice(-5, None)))
    before = store_contents()
    with pytest.raises(CarpoolError, match=cause) as error:
        store.add_table("roads", table)
    assert "--interval" not in error.value.remedy
    assert store_contents() == before


def test_positions_can_be_added_later_and_are_not_cleared(store):
    without_positions = replace(TABLE, positions=np.full((6, 2), np.nan))
    for table in (without_positions, TABLE, without_positions):
        store.add_table("roads", table)
    assert_tables_equal(store.load("roads"), TABLE)


def test_erased_sensor_leaves_no_bytes_on_disk(store, store_contents):
    # Enough sensors that SQLite moves rows between pages.
    rng = np.random.default_rng(0)
    table = replace(
        select_rows(TABLE, slice(0, 20)),
        sensor_ids=tuple(f"sensor-{number:x}-{rng.integers(2**40):x}" for number in range(1500)),
        values=rng.uniform(1, 999, (20, 1500)).astype(np.float32),
        positions=rng.uniform(1, 60, (1500, 2)),
    )
    store.add_table("roads", table)
    erased = table.select_sensors(range(0, 1500, 3))
    traces = [sensor.encode() for sensor in erased.sensor_ids]
    traces += [degrees.tobytes() for degrees in erased.positions.astype(">f8").reshape(-1, 1)]
    traces += [column[:4].tobytes() for column in erased.values.T]
    content = store_contents()
    assert all(trace in content for trace in traces)
    assert store.erase(ErasureFilter(sensors=erased.sensor_ids)) == ErasureResult(10_000, 500)
    content = store_contents()
    assert not any(trace in content for trace in traces)
    assert_tables_equal(store.load("roads"), table.select_sensors([index for index in range(1500) if index % 3]))


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.sets(st.integers(0, 5)), st.integers(-9, 2300), st.integers(0, 2300), st.integers(0, 899))
def test_erase_removes_exactly_the_matching_readings(tmp_path_factory, sensors, first_step, length, seconds):
    start = int(TABLE.times[0]) + 900 * first_step + seconds
    end = start + 900 * length
    values = TABLE.values.copy()
    values[np.ix_((TABLE.times >= start) & (TABLE.times < end), sorted(sensors or range(6)))] = np.nan
    remaining = replace(TABLE, values=values).select_sensors(np.flatnonzero(~np.isnan(values).all(axis=0)))
    sensor_ids = tuple(TABLE.sensor_ids[index] for index in sensors)
    erasure_filter = ErasureFilter(sensors=sensor_ids, start=to_datetime(start, None), end=to_datetime(end, None))
    with ReadingStore(tmp_path_factory.mktemp("site") / "readings.db") as store:
        store.add_table("roads", TABLE)
        preview = store.preview_erasure(erasure_filter)
        assert preview.reading_count == TABLE.reading_count - remaining.reading_count
        assert store.erase(erasure_filter) == preview
        assert store.get_erasure_count() == bool(preview)
        assert not store.preview_erasure(erasure_filter)
        if remaining.reading_count:
            assert_tables_equal(store.load("roads"), remaining)
        else:
            assert store.list_datasets() == []


def test_naive_bounds_use_each_datasets_timezone(store):
    store.add_table("written", TABLE)
    store.add_table("tokyo", replace(TABLE, timezone="Asia/Tokyo"))
    store.erase(ErasureFilter(end=datetime(2024, 3, 6)))
    assert {to_datetime(info.start, info.timezone).replace(tzinfo=None) for info in store.list_datasets()} == {
        datetime(2024, 3, 6)
    }
    store.erase(ErasureFilter("tokyo", end=datetime(2024, 3, 7, tzinfo=UTC)))
    assert to_datetime(store.list_datasets()[0].start, "UTC") == datetime(2024, 3, 7, tzinfo=UTC)


@pytest.mark.parametrize(
    "erasure_filter",
    [ErasureFilter(), ErasureFilter("rods"), ErasureFilter(start=datetime(2025, 1, 1), end=datetime(2024, 1, 1))],
)
def test_invalid_filter_erases_nothing(store, erasure_filter):
    store.add_table("roads", TABLE)
    with pytest.raises(CarpoolError):
        store.erase(erasure_filter)
    assert store.list_datasets()[0].readings == TABLE.reading_count


def test_interrupted_erasure_is_vacuumed_on_next_open(tmp_path, store, monkeypatch):
    store.add_table("roads", TABLE)
    path = tmp_path / "site" / "readings.db"
    with monkeypatch.context() as patch:
        patch.setattr(Database, "vacuum_if_needed", lambda self: None)
        store.erase(ErasureFilter(sensors=TABLE.sensor_ids[:5]))
    size = path.stat().st_size
    ReadingStore(path).close()
    assert path.stat().st_size < size


def test_coverage_includes_empty_and_dst_days(store):
    times = TABLE.times + 20 * 86_400
    table = replace(TABLE, times=times, values=np.ones_like(TABLE.values), timezone="Europe/Berlin")
    store.add_table("roads", select_rows(table, (times < times[96]) | (times >= times[400])))
    days = {coverage.day: (coverage.reading_count, coverage.expected_count) for coverage in store.get_coverage("roads")}
    assert days[date(2024, 3, 26)] == (0, 96 * 6)
    assert days[date(2024, 3, 31)] == (92 * 6, 92 * 6)
    assert sum(readings for readings, _ in days.values()) == store.list_datasets()[0].readings


def test_coverage_cache_reflects_changes_by_another_connection(tmp_path, store):
    def get_daily_counts():
        return [day.reading_count for day in store.get_coverage("roads")]

    full = replace(TABLE, values=np.ones_like(TABLE.values))
    store.add_table("roads", select_rows(full, slice(0, 100)))
    assert get_daily_counts() == [96 * 6, 4 * 6]
    with ReadingStore(tmp_path / "site" / "readings.db") as second_store:
        second_store.add_table("roads", select_rows(full, slice(100, 110)))
        assert get_daily_counts() == [96 * 6, 14 * 6]
        second_store.erase(ErasureFilter(end=to_datetime(full.times[10], None)))
        second_store.add_table("roads", select_rows(full, slice(110, 120)))  # same total count as before the erasure
        assert get_daily_counts() == [86 * 6, 24 * 6]
        token = DeviceRepository(second_store).add_roadside("unit", "roads", {full.sensor_ids[0]: None})
        DeviceRepository(second_store).append_readings(token, [Reading(full.sensor_ids[0], datetime(2024, 3, 7), 5)])
        assert get_daily_counts() == [86 * 6, 24 * 6, 0, 1]


def test_earliest_change_is_known_only_for_own_batches(tmp_path, store):
    token = DeviceRepository(store).add_roadside(
        "unit", "roads", {"A": None}, DatasetSchema("flow", "vehicles", 900, None)
    )
    vehicle_token = DeviceRepository(store).add_vehicle("cab", "cabs")
    revision = store.get_revision()
    for hour in (9, 7, 8):
        DeviceRepository(store).append_readings(token, [Reading("A", datetime(2024, 3, 7, hour), 5)])
    DeviceRepository(store).append_points(vehicle_token, [GpsPoint(datetime(2024, 3, 7, 8, 20), 45, -30)])
    change_times = [to_datetime(store.get_earliest_change(revision + offset), None) for offset in range(4)]
    assert [f"{time:%H:%M}" for time in change_times] == ["07:00", "07:00", "08:00", "08:15"]
    with ReadingStore(tmp_path / "site" / "readings.db") as second_store:
        DeviceRepository(second_store).append_readings(token, [Reading("A", datetime(2024, 3, 7, 1), 5)])
    assert store.get_earliest_change(revision) is None


def test_database_file_is_private_and_versioned(tmp_path, store):
    path = tmp_path / "site" / "readings.db"
    assert path.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(CarpoolError, match="Upgrade carpool"):
        ReadingStore(path)
    (tmp_path / "other").write_text("Not a database. " * 100)
    with pytest.raises(CarpoolError, match="damaged"):
        ReadingStore(tmp_path / "other")


ADD_SENSOR_SCRIPT = """
import sys
from pathlib import Path
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.synthetic import generate_synthetic_dataset
from carpool_core.timeseries.storage.store import ReadingStore

with ReadingStore(Path(sys.argv[1])) as store:
    store.add_table("roads", generate_synthetic_dataset(0, days=24)[0].select_sensors([int(sys.argv[2])]))
    store.load("roads"), store.list_datasets()
assert "pandas" not in sys.modules
"""


def test_processes_share_new_store_without_importing_pandas(tmp_path):
    path = tmp_path / "readings.db"
    processes = [subprocess.Popen([sys.executable, "-c", ADD_SENSOR_SCRIPT, path, str(index)]) for index in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    with ReadingStore(path) as store:
        assert store.list_datasets()[0].readings == TABLE.select_sensors(range(3)).reading_count
