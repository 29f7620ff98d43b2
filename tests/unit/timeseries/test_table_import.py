import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import astuple
from datetime import date

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_core.common.time import to_datetime
from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage import blocks
from carpool_core.timeseries.storage.batches import Reading
from carpool_core.timeseries.storage.database import Database
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.storage.store import ErasureFilter, InsertResult, ReadingStore, StoreDisagreementError
from carpool_core.timeseries.table import ReadingTable

START = 1_717_372_800  # 2024-06-03 00:00
BLANK = -1


def build_file(**columns):
    """Return (table, blank_mask) from {hour: value or BLANK} for each sensor."""
    hours = sorted({hour for cells in columns.values() for hour in cells})
    values = np.array([[cells.get(hour, np.nan) for cells in columns.values()] for hour in hours], np.float32)
    blank_mask = values == BLANK
    values[blank_mask] = np.nan
    times, positions = START + 3600 * np.array(hours), np.full((len(columns), 2), np.nan)
    return ReadingTable(times, values, tuple(columns), positions, 3600, None, "flow", "vehicles"), blank_mask


def load_cells(store):
    table = store.load("roads")
    return {
        sensor: {
            int(time - START) // 3600: float(value)
            for time, value in zip(table.times, column, strict=True)
            if not np.isnan(value)
        }
        for sensor, column in zip(table.sensor_ids, table.values.T, strict=True)
    }


def send_readings(store, sensor, cells):
    devices = DeviceRepository(store)
    readings = [Reading(sensor, to_datetime(START + 3600 * hour, None), value) for hour, value in cells.items()]
    devices.append_readings(devices.add_roadside("unit", "roads", {sensor: None}), readings)


@pytest.mark.parametrize("cells", [{0: BLANK, 1: 2}, {1: 2, 2: BLANK}, {1: 9, 5: 1}])
def test_blank_or_other_value_is_a_disagreement(store, cells):
    store.add_table("roads", *build_file(a={0: 1, 1: 2, 2: 3}))
    with pytest.raises(StoreDisagreementError, match=r"disagrees with the store.*--replace"):
        store.add_table("roads", *build_file(a=cells))
    assert load_cells(store) == {"a": {0: 1, 1: 2, 2: 3}}


def test_missing_cells_and_device_readings_do_not_block_an_import(store):
    store.add_table("roads", *build_file(a={0: 1, 1: 2}, b={0: 5}))
    send_readings(store, "a", {3: 4})
    result = store.add_table("roads", *build_file(a={0: 1, 2: 3, 3: BLANK}, c={1: 7}, dead={1: BLANK}))
    assert result == InsertResult(new_count=2, unchanged_count=1, kept_device_count=1)
    assert load_cells(store) == {"a": {0: 1, 1: 2, 2: 3, 3: 4}, "b": {0: 5}, "c": {1: 7}}


# Multiples of 700 hours, so that a file can skip a whole block.
CELLS = st.dictionaries(st.sampled_from([0, 1, 700, 1400, 2100, 2800]), st.sampled_from([1, 2, BLANK]), min_size=1)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(CELLS, CELLS, CELLS)
def test_replacement_matches_reference(tmp_path_factory, file_cells, device_cells, corrected):
    file_cells = {hour: value for hour, value in file_cells.items() if value != BLANK}
    stored = {hour: value for hour, value in device_cells.items() if value != BLANK} | file_cells
    expected = {hour: value for hour, value in stored.items() if not min(corrected) <= hour <= max(corrected)}
    expected |= {hour: value for hour, value in corrected.items() if value != BLANK}
    changed = {hour for hour in stored.keys() & expected.keys() if stored[hour] != expected[hour]}
    removed = stored.keys() - expected.keys()
    with ReadingStore(tmp_path_factory.mktemp("site") / "readings.db") as store:
        store.add_table("roads", *build_file(a=file_cells, b={0: 1, 2800: 1}, other={1: 8}))
        send_readings(store, "a", device_cells)
        correction, revision = build_file(a=corrected, b={0: 1, 2800: 1}), store.get_revision()
        preview = store.preview_replacement("roads", *correction)
        assert (store.get_revision(), load_cells(store)["a"]) == (revision, stored)
        assert astuple(preview)[:3] == (len(expected.keys() - stored.keys()), len(changed), len(removed))
        assert preview.device_reading_count == len((changed | removed) - file_cells.keys())
        assert store.replace_table("roads", *correction) == preview
        assert load_cells(store) == {"a": expected, "b": {0: 1, 2800: 1}, "other": {1: 8}}
        assert store.list_datasets()[0].readings == len(expected) + 3
        assert store.get_erasure_count() == bool(changed or removed)
        changed_days = {to_datetime(START + 3600 * hour, None).date() for hour in changed}
        assert store.get_day_generations("roads") == dict.fromkeys(changed_days, 1)


def test_replacement_leaves_no_old_bytes_and_refilling_increases_generation(store, store_contents):
    store.add_table("roads", *build_file(a={0: 123.456, 30: 654.321}, faulty={0: 5}))
    traces = [np.float32(123.456).tobytes(), np.float32(654.321).tobytes(), b"faulty"]
    assert all(trace in store_contents() for trace in traces)
    store.replace_table("roads", *build_file(a={0: 1, 30: BLANK}, faulty={0: BLANK}))
    assert not any(trace in store_contents() for trace in traces)
    store.add_table("roads", *build_file(a={30: 2}))
    assert store.get_day_generations("roads") == {date(2024, 6, 3): 1, date(2024, 6, 4): 1}


def test_failed_replacement_and_preview_of_new_dataset_change_nothing(store, store_contents, monkeypatch):
    store.add_table("roads", *build_file(a={0: 1, 2000: 1}))
    before, write_block = store_contents(), blocks.write_block

    def write_first_period(db, dataset, period, *arguments):
        if period > blocks.get_period(dataset, START):
            raise sqlite3.OperationalError("database or disk is full")
        write_block(db, dataset, period, *arguments)

    monkeypatch.setattr(blocks, "write_block", write_first_period)
    with pytest.raises(CarpoolError, match="disk is full"):
        store.replace_table("roads", *build_file(a={0: 2, 2000: 2}))
    assert store.preview_replacement("new", *build_file(a={0: 2})).added_count == 1
    assert store_contents() == before


@pytest.mark.parametrize("variant", ["CAFÉ 1", "Cafe\u0301 1", "Café\u00a01", "Café  1", "Café \uff11", "Ca\u200bfé 1"])
def test_other_spelling_of_sensor_is_refused(store, variant):
    with pytest.raises(CarpoolError, match="letter case"):
        store.add_table("roads", *build_file(**{"Café 1": {0: 1}, variant: {0: 1}}))
    store.add_table("roads", *build_file(**{"Café 1": {0: 1}, "Cafe 1": {0: 1}}))
    for write_table in (store.add_table, store.replace_table):
        with pytest.raises(CarpoolError, match=r"stored id.*letter case"):
            write_table("roads", *build_file(**{variant: {1: 1}}))
    with pytest.raises(CarpoolError, match=r"letter case|printable"):
        DeviceRepository(store).add_roadside("unit", "roads", {variant: None})


def test_stored_spellings_stay_usable_and_are_erased_one_by_one(store):
    store.add_table("roads", *build_file(a={0: 1}, b={0: 2}))
    with store.database.begin_write() as db:
        db.execute("UPDATE sensors SET name = 'A' WHERE name = 'b'")
    store.add_table("roads", *build_file(a={1: 3}, A={1: 4}))
    store.erase(ErasureFilter(sensors=("A",)))
    assert load_cells(store) == {"a": {0: 1, 1: 3}}


def test_rebuild_excludes_other_connections_and_leaves_one_file(tmp_path, store, monkeypatch):
    store.add_table("roads", *build_file(a={0: 1}, b={0: 2}))
    path, rebuild_file = tmp_path / "site" / "readings.db", Database._rebuild_file
    path.with_name(".draft-readings.db").write_bytes(b"left by a crash")
    script = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"

    def rebuild_and_probe(database):
        rebuild_file(database)
        assert b"locked" in subprocess.run([sys.executable, "-c", script, path], capture_output=True).stderr

    monkeypatch.setattr(Database, "_rebuild_file", rebuild_and_probe)
    store.erase(ErasureFilter(sensors=("a",)))
    assert list(path.parent.iterdir()) == [path]
    with closing(sqlite3.connect(path, timeout=0)) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert db.execute("SELECT * FROM pragma_integrity_check, pragma_user_version").fetchall() == [("ok", 2)]


def test_old_sqlite_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    with pytest.raises(CarpoolError, match=r"SQLite .* needs 3\.27"):
        ReadingStore(tmp_path / "readings.db")


def test_no_reading_has_two_values_under_one_generation(store):
    rng, seen = np.random.default_rng(0), {}
    for _ in range(300):
        sensor, (first, last) = str(rng.choice(["a", "b"])), sorted(rng.integers(20, 28, 2).tolist())
        cells = {hour: int(rng.integers(1, 4)) for hour in range(first, last + 1)}
        start, end = (to_datetime(START + 3600 * hour, None) for hour in (first, last + 1))
        with suppress(CarpoolError):
            match rng.integers(6):
                case 0:
                    store.add_table("roads", *build_file(**{sensor: cells}))
                case 1:
                    store.replace_table("roads", *build_file(**{sensor: cells | {first: BLANK}}))
                case 2:
                    send_readings(store, sensor, cells)
                    DeviceRepository(store).remove("unit")
                case 3:
                    store.erase(ErasureFilter(sensors=(sensor,), start=start, end=end))
                case 4:
                    store.erase(ErasureFilter(start=start, end=end))
                case _:
                    filters = ErasureFilter("roads"), ErasureFilter(sensors=(sensor,)), ErasureFilter(device="unit")
                    store.erase(filters[rng.integers(3)])
        generations = store.get_day_generations("roads")
        for name, stored in (load_cells(store) if store.get_schemas() else {}).items():
            for hour, value in stored.items():
                generation = generations.get(date(2024, 6, 3 + hour // 24), 0)
                assert seen.setdefault((name, hour, generation), value) == value
    assert len(seen) > 100
