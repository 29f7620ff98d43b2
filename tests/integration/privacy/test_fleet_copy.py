"""The private copy of a fleet: released days, withdrawals and erasures."""

import math
import time
from datetime import datetime

import h3
import numpy as np
import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.timeseries.storage.gps_points import GpsTrack
from carpool_core.timeseries.storage.h3_aggregation import FleetSettings
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_datasite.data.operations import erase_readings
from carpool_datasite.ingestion.registry import add_points
from carpool_datasite.privacy.spending import describe_guarantee, list_ledger_periods, preview_spending
from carpool_datasite.syft_sync import _summarize_allowed_datasets
from tests.integration.privacy.private_site import DAYS, START
from tests.support.commands import run_cli
from tests.support.federation import read_log_entries

AREA = h3.latlng_to_cell(52.2, 0.12, 7)
CELLS = h3.cell_to_children(AREA)
SPEEDS = {"dataset": "cabs", "measure": "speed", "unit": "km/h"}
# Two days of one point an hour.
TIMES = np.arange(START, START + 2 * 86_400, 3600)


def add_cabs(site, numbers, times=TIMES):
    """Add a cab for each of `numbers`, driving at 40 km/h in one of the cells of AREA."""
    coordinates = {number: np.tile(h3.cell_to_latlng(CELLS[number % 7]), (len(times), 1)) for number in numbers}
    tracks = {f"cab-{number}": GpsTrack(times, coordinates[number], np.full(len(times), 40.0)) for number in numbers}
    add_points(site, "cabs", tracks, FleetSettings())


def get_listed_days(site):
    summary = _summarize_allowed_datasets(site, site.read_policy().pseudonymized)["cabs"]
    return summary.first_day, summary.last_day


def get_release_counts(site):
    return [period.releases for period in list_ledger_periods(site, site.read_policy().original.privacy)]


async def test_speeds_and_counts_of_coarser_cells_share_one_release(owner):
    add_cabs(owner.site, range(50))
    speeds, counts = await owner.load_copy(**SPEEDS), await owner.load_copy(dataset="cabs-vehicles")
    assert speeds.table.sensor_ids == counts.table.sensor_ids == (owner.site.keys.pseudonymize(AREA),)
    np.testing.assert_allclose(speeds.table.positions, [h3.cell_to_latlng(AREA)])
    np.testing.assert_array_equal(speeds.table.times, TIMES)
    for copy, true_value in ((speeds, 40), (counts, 50)):
        assert copy.table.values.mean() == pytest.approx(true_value, abs=copy.noise_std)
        assert copy.table.values.std() == pytest.approx(copy.noise_std, rel=0.6)
    assert [bool(entry["data"]["days"]) for entry in read_log_entries(owner.site, "privacy_charged")] == [True, False]
    assert verify_logs(owner.site.root).findings == []


def test_log_length_does_not_show_whether_a_small_fleet_drove(owner):
    add_cabs(owner.site, [0, 7, 14])
    entry_counts = []
    for has_driven in (False, True, False):
        if has_driven:
            add_cabs(owner.site, [0], TIMES[:1] + 2 * 86_400)
        before = len(read_log_entries(owner.site))
        owner.charge_study(**SPEEDS)
        entry_counts.append(len(read_log_entries(owner.site)) - before)
    assert entry_counts[1] == entry_counts[2]
    assert verify_logs(owner.site.root).findings == []


async def test_withdrawal_and_late_points_leave_released_days_unchanged(owner):
    add_cabs(owner.site, range(50))
    before = await owner.load_copy(**SPEEDS)
    true_counts = owner.site.store.load("cabs-vehicles").values
    erase_readings(owner.site, ErasureFilter(device="cab-7"))
    assert owner.site.store.load("cabs-vehicles").values.sum() == true_counts.sum() - len(TIMES)
    add_cabs(owner.site, range(50, 53))
    np.testing.assert_array_equal((await owner.load_copy(**SPEEDS)).table.values, before.table.values)
    assert get_release_counts(owner.site) == [1]


async def test_small_fleet_adds_nothing_and_is_told_why(owner):
    add_cabs(owner.site, [0, 7, 14])
    copy = await owner.load_copy(**SPEEDS)
    assert copy.table.values.shape == (0, 0)
    assert "about 19 vehicles" in copy.notes[0] and "privacy.epsilon" in copy.notes[0]
    preview = preview_spending(owner.site, owner.build_study(**SPEEDS).spec, owner.site.read_policy().pseudonymized)
    assert copy.notes[0] in describe_guarantee(preview)
    assert copy.notes[0] in run_cli("site", "privacy", home=owner.site.root).stdout
    assert get_listed_days(owner.site) == (None, None)

    owner.set_policy(epsilon=math.inf)
    np.testing.assert_array_equal((await owner.load_copy(**SPEEDS)).table.values, np.full((len(TIMES), 1), 40))
    assert get_listed_days(owner.site) == (DAYS[0], DAYS[1])


async def test_spellings_of_one_vehicle_count_once(owner):
    add_cabs(owner.site, range(50))
    with owner.site.store.database.begin_write() as db:
        db.execute("UPDATE devices SET name = 'cab' || printf('%.*c', id, ' ')")
    assert (await owner.load_copy(**SPEEDS)).table.sensor_ids == ()


async def test_listed_days_come_from_copy(owner):
    add_cabs(owner.site, range(50))
    add_cabs(owner.site, [0, 7, 14], TIMES + 2 * 86_400)
    assert get_listed_days(owner.site) == (None, None)
    await owner.load_copy(**SPEEDS)
    assert get_listed_days(owner.site) == (DAYS[0], DAYS[1])


async def test_day_is_not_released_before_it_ends(owner):
    add_cabs(owner.site, range(50), np.append(TIMES, int(time.time()) + 120))
    copy = await owner.load_copy(**SPEEDS)
    np.testing.assert_array_equal(copy.table.times, TIMES)
    assert "until the day has ended" in copy.notes[0]
    preview = preview_spending(owner.site, owner.build_study(**SPEEDS).spec, owner.site.read_policy().pseudonymized)
    assert "any one vehicle's hour" in describe_guarantee(preview)[0]


async def test_erased_day_leaves_copy_and_is_released_anew(owner):
    add_cabs(owner.site, range(50))
    before = await owner.load_copy(**SPEEDS)
    erase_readings(owner.site, ErasureFilter(end=datetime(2026, 3, 3, 6)))
    np.testing.assert_array_equal((await owner.load_copy(**SPEEDS)).table.values, before.table.values[30:])
    add_cabs(owner.site, range(50), TIMES[:24])
    assert np.mean((await owner.load_copy(**SPEEDS)).table.values[:24] == before.table.values[:24]) < 0.3
    assert get_release_counts(owner.site) == [2, 1]


async def test_released_days_can_be_erased_after_every_driver_withdrew(owner):
    add_cabs(owner.site, range(40), TIMES[:3])
    await owner.load_copy(**SPEEDS)
    for number in range(40):
        owner.site.store.erase(ErasureFilter(device=f"cab-{number}"))
    assert len((await owner.load_copy(**SPEEDS)).table.times) == 3
    erase_readings(owner.site, ErasureFilter(end=datetime(2026, 3, 4)))
    assert len((await owner.load_copy(**SPEEDS)).table.times) == 0


async def test_restore_keeps_released_days_and_draws_lost_ones_anew(owner):
    add_cabs(owner.site, range(50))
    await owner.load_copy(
        **SPEEDS, validation_from=datetime(2026, 3, 2, 8), test_from=datetime(2026, 3, 2, 9), end=datetime(2026, 3, 3)
    )
    backup_path = owner.back_up()
    lost = (await owner.load_copy(**SPEEDS)).table.values
    owner.restore(backup_path)
    restored = (await owner.load_copy(**SPEEDS)).table.values
    np.testing.assert_array_equal(restored[:24], lost[:24])
    assert np.mean(restored[24:] == lost[24:]) < 0.3
    assert get_release_counts(owner.site) == [2]


async def test_area_with_excluded_or_erased_cell_is_left_out(owner):
    add_cabs(owner.site, range(50))
    owner.set_policy({"data.except_sensors": [CELLS[3]]})
    copy = await owner.load_copy(**SPEEDS)
    assert copy.table.sensor_ids == () and "the policy excludes" in copy.notes[0]
    owner.set_policy()
    assert len((await owner.load_copy(**SPEEDS)).table.sensor_ids) == 1
    erase_readings(owner.site, ErasureFilter(sensors=(CELLS[3],)))
    assert (await owner.load_copy(**SPEEDS)).table.sensor_ids == ()
