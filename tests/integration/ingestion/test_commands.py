import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.timeseries.storage.devices import DeviceRepository
from carpool_core.timeseries.storage.gps_points import GpsTrack
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data import operations
from carpool_datasite.ingestion import registry
from carpool_datasite.ingestion.registry import DatasetOverrides
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.federation import edit_policy, read_log_entries


def test_device_add_list_and_remove(site):
    schema_options = ("--measure", "speed", "--unit", "mph", "--interval", "5", "--timezone", "Europe/London")
    added = run_cli("site", "device", "add", "gantry", *schema_options, "--sensor", "M1@52.2,-0.1", home=site.root)
    assert DeviceRepository(site.store).authenticate(added.stdout.strip()).sensors == ("M1",)
    table = site.store.load("speed")
    assert (table.unit, table.interval, table.positions.tolist()) == ("mph", 300, [[52.2, -0.1]])

    run_cli("site", "device", "add", "M2", home=site.root)
    run_cli("site", "device", "add", "cab-1", "--fleet", "cabs", home=site.root)
    run_cli("site", "device", "remove", "gantry", home=site.root)
    devices = json.loads(run_cli("site", "device", "list", "--json", home=site.root).stdout)
    assert [(device["name"], device["dataset"], device["sensors"], device["status"]) for device in devices] == [
        ("M2", "speed", ["M2"], "active"),
        ("cab-1", "cabs", [], "active"),
        ("gantry", "speed", ["M1"], "removed"),
    ]
    assert "--dataset NAME" in run_cli_expecting_error("site", "device", "add", "another", home=site.root)


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        (lambda site: registry.add_vehicle(site, "cab", "cabs", DatasetOverrides()), "already a device"),
        (lambda site: registry.add_vehicle(site, "new", "my cabs", DatasetOverrides()), "cannot name a fleet"),
        (lambda site: registry.add_vehicle(site, "new", "cabs", DatasetOverrides(interval=300)), "is 900, not 300"),
        (lambda site: registry.add_vehicle(site, "new", "vans", DatasetOverrides(fewest_vehicles=1)), "at least 3"),
        (lambda site: registry.add_vehicle(site, "new", "vans", DatasetOverrides(timezone="Mars")), "no time zone"),
        (lambda site: registry.add_roadside(site, "u", "flow", {"a": None}, DatasetOverrides("flow")), "--interval"),
        (lambda site: registry.add_roadside(site, "u", "cabs", {"a": None}, DatasetOverrides()), "GPS points"),
        (lambda site: registry.remove_device(site, "van"), "no device called"),
    ],
)
def test_invalid_registry_call_leaves_store_unchanged(site, change, expected_message):
    registry.add_vehicle(site, "cab", "cabs", DatasetOverrides())
    revision = site.store.get_revision()
    with pytest.raises(CarpoolError, match=expected_message):
        change(site)
    assert site.store.get_revision() == revision


def test_add_points_uses_fleet_timezone_applies_retention_and_is_idempotent(site, tmp_path):
    edit_policy(site, "# keep_days = 730", "keep_days = 5")
    registry.add_vehicle(site, "a", "cabs", DatasetOverrides(timezone="Asia/Tokyo"))
    days = [(datetime.now(UTC) - timedelta(days=days_ago)).date() for days_ago in (1, 9)]
    rows = [f"{cab},{day} 09:01,35.68,139.76,{speed}" for day in days for cab, speed in ("a1", "b2", "c6")]
    (path := tmp_path / "trips.csv").write_text("\n".join(["taxi,time,lat,lon,speed (m/s)", *rows]))

    first, second = (run_cli("site", "add-points", path, "--fleet", "cabs", home=site.root) for _ in "12")
    assert "Added 3 points" in first.stdout
    assert "3 points are older than the policy keeps" in first.stderr
    assert "3 were there already" in second.stdout
    table = site.store.load("cabs")
    assert table.values.tolist() == [[pytest.approx(3 * 3.6)]]
    assert datetime.fromtimestamp(table.times[0], UTC).isoformat() == f"{days[0]}T00:00:00+00:00"
    assert read_log_entries(site, "points_adding")[0]["data"] == {"dataset": "cabs", "vehicles": 3, "points": 3}


def test_reimport_does_not_restore_erased_vehicle(site):
    times = np.array([int(datetime.now(UTC).timestamp()) - 3600])
    tracks = {name: GpsTrack(times, np.array([[52.2, 0.12]]), np.array([30.0])) for name in "abcd"}

    def import_tracks():
        result = registry.add_points(site, "cabs", tracks, FleetSettings())
        return result.new, result.set_aside, site.store.load("cabs-vehicles").values.item()

    assert import_tracks() == (4, 0, 4)
    operations.erase_readings(site, ErasureFilter(device="a"))
    # a partial erasure does not block re-import
    operations.erase_readings(site, ErasureFilter(device="b", start=datetime(2020, 1, 1)))
    assert import_tracks() == (1, 1, 3)
    registry.add_vehicle(site, "a", "cabs", DatasetOverrides())
    assert import_tracks() == (1, 0, 4)


def test_serve_rejects_non_loopback_address_without_tls(federation):
    assert "needs TLS" in run_cli_expecting_error(
        "site", "serve", "--intake", "0.0.0.0:0", home=federation.sites[0].root
    )


def test_erase_prompt_reports_registration_of_device_without_readings(site):
    run_cli("site", "device", "add", "cab-41", "--fleet", "cabs", home=site.root)
    assert "the registration of 1 device" in run_cli_expecting_error(
        "site", "erase", "--device", "cab-41", home=site.root
    )
