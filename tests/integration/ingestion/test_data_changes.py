"""Audit entries of imports, and withdrawals of vehicles whose ids have several spellings."""

import asyncio
import threading
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import ReadingsErased
from carpool_core.timeseries.storage.gps_points import GpsTrack
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings
from carpool_core.timeseries.storage.store import ErasureFilter, ReadingStore
from carpool_core.timeseries.table import ReadingTable
from carpool_datasite.data import operations, retention
from carpool_datasite.ingestion import registry
from carpool_datasite.ingestion.registry import DatasetOverrides
from tests.support.federation import edit_policy, read_log_entries

TIMES = 1_717_372_800 + 3600 * np.arange(3)
TABLE = ReadingTable(TIMES, np.ones((3, 1), np.float32), ("A12",), np.zeros((1, 2)), 3600, None, "flow", "vehicles")
CORRECTED = replace(TABLE, values=np.array([[1], [2], [np.nan]], np.float32))


def import_points(site, *names):
    track = GpsTrack(np.array([int(datetime.now(UTC).timestamp()) - 3600]), np.array([[52.2, 0.12]]), np.array([30.0]))
    return registry.add_points(site, "cabs", dict.fromkeys(names, track), FleetSettings())


def test_log_has_intent_and_outcome_of_each_import(site):
    start_index = len(read_log_entries(site))
    for _ in range(2):
        operations.import_readings(site, "flow", TABLE)
    with pytest.raises(CarpoolError, match="disagrees"):
        operations.import_readings(site, "flow", CORRECTED)
    operations.replace_readings(site, "flow", CORRECTED, blank_mask=np.isnan(CORRECTED.values))
    import_points(site, "cab-1")
    entries = read_log_entries(site)[start_index:]
    assert [entry["kind"] for entry in entries[::2]] == [*["data_adding"] * 3, "data_replacing", "points_adding"]
    assert [(entry["kind"], entry["data"]) for entry in entries[1::2]] == [
        ("data_added", {"dataset": "flow", "readings": 3, "unchanged": 0}),
        ("data_added", {"dataset": "flow", "readings": 0, "unchanged": 3}),
        ("data_change_failed", {"action": "data_adding"}),
        ("data_replaced", {"dataset": "flow", "added": 0, "changed": 1, "removed": 1}),
        ("points_added", {"dataset": "cabs", "points": 1}),
    ]
    assert verify_logs(site.root).findings == []


def test_replacement_is_refused_if_store_changed_after_preview(site):
    preview = operations.preview_replacement(site, "flow", CORRECTED)
    operations.import_readings(site, "flow", TABLE)
    with pytest.raises(CarpoolError, match="changed after the preview"):
        operations.replace_readings(site, "flow", CORRECTED, expected=preview)
    assert site.store.load("flow").values.ravel().tolist() == [1, 1, 1]


@pytest.mark.parametrize("is_withdrawn", [False, True])
def test_other_spelling_of_stored_or_withdrawn_vehicle_is_refused(site, is_withdrawn):
    import_points(site, "cAb-1")
    if is_withdrawn:
        operations.erase_readings(site, ErasureFilter(device="cAb-1"))
    with pytest.raises(CarpoolError, match="letter case"):
        import_points(site, "cab-2", "CAB-1")
    with pytest.raises(CarpoolError, match="letter case"):
        registry.add_vehicle(site, "cab-1", "cabs", DatasetOverrides())
    assert [device.name for device in registry.list_devices(site)] == ([] if is_withdrawn else ["cAb-1"])


def test_withdrawal_covers_every_stored_spelling_and_logs_no_point_count(site):
    import_points(site, "cab-1", "x", "cab-2")
    with site.store.database.begin_write() as db:
        db.execute("UPDATE devices SET name = 'CAB-1' WHERE name = 'x'")
    result = operations.erase_readings(site, ErasureFilter(device="cab-1"))
    assert (result.reading_count, result.device_count) == (2, 2)
    assert [device.name for device in registry.list_devices(site)] == ["cab-2"]
    assert import_points(site, "CAB-1").set_aside == 1
    assert "readings" not in read_log_entries(site, "erased")[0]["data"]


def test_withdrawal_logged_without_normalized_form_covers_usual_spellings(site):
    import_points(site, "CAB-1")
    site.log.append(ReadingsErased(by="owner", readings=1, device=site.keys.pseudonymize("Cab-1")))
    for name in ("cab-1", "CAB-1"):
        with pytest.raises(CarpoolError, match="withdrawn device"):
            import_points(site, name)


def test_refused_registration_does_not_lift_withdrawal(site):
    import_points(site, "cab-1")
    operations.erase_readings(site, ErasureFilter(device="cab-1"))
    with pytest.raises(CarpoolError, match="is 900, not 300"):
        registry.add_vehicle(site, "cab-1", "cabs", DatasetOverrides(interval=300))
    assert import_points(site, "cab-1").set_aside == 1


async def test_event_loop_runs_during_retention(site, monkeypatch):
    operations.import_readings(site, "flow", TABLE)
    edit_policy(site, "# keep_days = 730", "keep_days = 3")
    loop, loop_has_run, erase = asyncio.get_running_loop(), threading.Event(), ReadingStore.erase

    def erase_after_loop_has_run(store, erasure_filter):
        loop.call_soon_threadsafe(loop_has_run.set)
        assert loop_has_run.wait(30)
        return erase(store, erasure_filter)

    monkeypatch.setattr(ReadingStore, "erase", erase_after_loop_has_run)
    await retention.enforce_retention_in_thread(site)
    assert site.store.list_datasets() == []
