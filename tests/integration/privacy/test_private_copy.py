"""The private copy of fixed sensors: which noise each reading gets, and what is charged for it."""

import json
import math
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import AuditLogWriteError
from carpool_core.identity.audit_events import PrivacyCharged
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_core.transport.messages import RequestRefusedError
from carpool_datasite.data.operations import erase_readings, import_readings
from carpool_datasite.home import SiteHome
from carpool_datasite.privacy.noise_key import NOISE_KEY_FILE, seed_noise_key
from carpool_datasite.privacy.spending import describe_guarantee, list_ledger_periods, preview_spending
from tests.integration.privacy.private_site import DAYS, PrivateSite, build_table
from tests.support.commands import run_cli
from tests.support.federation import read_log_entries

SECOND_DAY = slice(96, 192)


@pytest.fixture
def table(owner):
    """Four days of counts, stored as `flow`."""
    import_readings(owner.site, "flow", table := build_table())
    return table


def correct_reading(site, table, change):
    """Change one reading of the second day by `change`, and return the corrected table."""
    start, end = datetime(2026, 3, 3, 1), datetime(2026, 3, 3, 1, 15)
    erase_readings(site, ErasureFilter(dataset="flow", sensors=("S1",), start=start, end=end))
    corrected = replace(table, values=table.values.copy())
    corrected.values[100, 1] += change
    import_readings(site, "flow", corrected)
    return corrected


def get_release_counts(site):
    periods = list_ledger_periods(site, site.read_policy().original.privacy)
    return [period.releases for period in periods for day in DAYS if period.first_day <= day <= period.last_day]


def is_independent(first, second):
    """Return whether two copies agree about as rarely as independent noise does (5.5% at the defaults)."""
    return np.mean(first == second) < 0.15


async def test_copy_has_calibrated_noise_and_pseudonyms(owner, table):
    copy = await owner.load_copy()
    noise = copy.table.values - table.values
    assert (copy.epsilon, copy.delta, copy.notes) == (4, 1e-6, ())
    assert copy.noise_std == pytest.approx(5.1, abs=0.05)
    assert noise.std() == pytest.approx(copy.noise_std, rel=0.1)
    assert copy.table.sensor_ids == tuple(map(owner.site.keys.pseudonymize, table.sensor_ids))
    assert copy.table.values.min() < 0


async def test_two_studies_restart_and_restore_see_same_noise(owner, table):
    backup_path = owner.back_up()
    first = await owner.load_copy()
    owner.site = SiteHome(owner.site.root)
    second = await owner.load_copy()
    assert len(read_log_entries(owner.site, "privacy_charged")) == 1
    owner.restore(backup_path)
    assert get_release_counts(owner.site) == [1] * 4
    third = await owner.load_copy()
    np.testing.assert_array_equal(second.table.values, first.table.values)
    np.testing.assert_array_equal(third.table.values, first.table.values)
    assert get_release_counts(owner.site) == [2] * 4


async def test_subset_of_sensors_and_days_has_same_noise(owner, table):
    complete = await owner.load_copy()
    owner.set_policy({"data.except_sensors": ["S0", "S3"], "data.first_day": DAYS[1]}, total_epsilon=5)
    subset = await owner.load_copy()
    np.testing.assert_array_equal(subset.table.values, complete.table.values[96:, [1, 2, 4]])
    assert get_release_counts(owner.site) == [1] * 4


async def test_adding_and_erasing_readings_is_free(owner):
    table = build_table()
    import_readings(owner.site, "flow", replace(table, times=table.times[:150], values=table.values[:150]))
    before = await owner.load_copy()
    import_readings(owner.site, "flow", table)
    erase_readings(owner.site, ErasureFilter(sensors=("S0",)))
    after = await owner.load_copy()
    np.testing.assert_array_equal(after.table.values[:150], before.table.values[:, 1:])
    assert get_release_counts(owner.site) == [1] * 4


async def test_correction_draws_fresh_noise_for_its_whole_day(owner, table):
    before = (await owner.load_copy()).table.values
    correct_reading(owner.site, table, 1)
    after = (await owner.load_copy()).table.values
    assert is_independent(before[SECOND_DAY], after[SECOND_DAY])
    np.testing.assert_array_equal(np.delete(after, SECOND_DAY, 0), np.delete(before, SECOND_DAY, 0))
    assert get_release_counts(owner.site) == [1, 2, 1, 1]


async def test_correction_after_restore_does_not_reuse_noise_of_lost_correction(owner, table):
    backup_path = owner.back_up()
    correct_reading(owner.site, table, 1)
    lost = (await owner.load_copy()).table.values
    owner.restore(backup_path)
    correct_reading(owner.site, table, 2)
    assert is_independent(lost[SECOND_DAY], (await owner.load_copy()).table.values[SECOND_DAY])


async def test_lost_noise_key_is_charged_as_new_release(owner, table):
    before = await owner.load_copy()
    (owner.site.root / NOISE_KEY_FILE).unlink()
    assert is_independent(before.table.values, (await owner.load_copy()).table.values)
    assert get_release_counts(owner.site) == [2] * 4


async def test_seeded_key_reproduces_noise_in_another_home(owner, table, tmp_path):
    other = PrivateSite.create(tmp_path / "other")
    import_readings(other.site, "flow", table)
    for site in (owner.site, other.site):
        seed_noise_key(site, b"seed 0")
    np.testing.assert_array_equal((await owner.load_copy()).table.values, (await other.load_copy()).table.values)


async def test_days_over_cap_are_left_out_and_reported(owner, table):
    for change in (1, 2, 3):
        assert len((await owner.load_copy()).table.times) == 4 * 96
        correct_reading(owner.site, table, change)
    copy = await owner.load_copy()
    np.testing.assert_array_equal(copy.table.times, np.delete(table.times, SECOND_DAY))
    assert "1 day (2026-03-03)" in copy.notes[0] and "privacy.total_epsilon = 8" in copy.notes[0]
    assert verify_logs(owner.site.root).findings == []

    report = json.loads(run_cli("site", "privacy", "--json", home=owner.site.root).stdout)
    assert [(period["first_day"], period["releases"], period["can_release"]) for period in report["periods"]] == [
        ("2026-03-02", 1, True),
        ("2026-03-03", 3, False),
        ("2026-03-04", 1, True),
    ]
    assert report["periods"][1]["epsilon"] == pytest.approx(7.5, abs=0.05)
    assert "over the cap" in run_cli("site", "privacy", home=owner.site.root).stdout


async def test_copy_is_empty_when_every_day_is_over_cap(owner, table):
    await owner.load_copy()
    owner.set_policy(epsilon=1, total_epsilon=2)
    copy = await owner.load_copy(interval_minutes=60)
    assert copy.table.values.shape == (0, 5) and copy.table.interval == 3600


async def test_changes_between_charge_and_load_stay_out_of_copy(owner, table):
    access = owner.charge_study()
    corrected = correct_reading(owner.site, table, 1)
    import_readings(owner.site, "flow", replace(corrected, times=table.times + 4 * 86_400))
    np.testing.assert_array_equal((await access.load_private()).table.times, np.delete(table.times, SECOND_DAY))


def test_study_that_cannot_use_dataset_is_not_charged(owner, table):
    with pytest.raises(RequestRefusedError, match="cannot be turned into readings every 20 min"):
        owner.charge_study(interval_minutes=20)
    assert get_release_counts(owner.site) == []


@pytest.mark.parametrize("use", ["finish", "forecast"])
async def test_local_read_is_not_charged_and_gets_no_copy(owner, table, use):
    access = owner.charge_study(use)
    np.testing.assert_array_equal((await access.load())[0].values, table.values)
    with pytest.raises(RequestRefusedError, match="not charged"):
        await access.load_private()
    assert get_release_counts(owner.site) == []


@pytest.mark.parametrize(
    ("timezone", "expected_std", "release_count"), [("Europe/Berlin", 5.1, 2), ("Asia/Kolkata", 10.2, 1)]
)
async def test_counts_get_noise_at_study_interval_unless_steps_span_midnight(
    owner, timezone, expected_std, release_count
):
    import_readings(owner.site, "flow", table := build_table(sensor_count=20, timezone=timezone))
    await owner.load_copy()
    copy = await owner.load_copy(interval_minutes=60)
    noise = copy.table.values - table.resample_and_convert(3600, "vehicles").values
    assert (noise.std(), copy.noise_std) == pytest.approx((expected_std, expected_std), rel=0.1)
    assert set(get_release_counts(owner.site)) == {release_count}


async def test_speeds_share_one_release_across_units_and_intervals(owner):
    import_readings(owner.site, "speed", table := build_table(measure="speed", unit="mph", interval=300))
    stored = await owner.load_copy(dataset="speed", measure="speed", unit="mph", interval_minutes=5)
    coarse = await owner.load_copy(dataset="speed", measure="speed", unit="km/h", interval_minutes=20)
    assert (stored.table.values - table.values).std() == pytest.approx(stored.noise_std, rel=0.1)
    assert (stored.noise_std, coarse.noise_std) == pytest.approx((2.54 / 1.609, 2.54 / 2), rel=0.01)
    np.testing.assert_array_equal(coarse.table.values, stored.table.resample_and_convert(1200, "km/h").values)
    assert get_release_counts(owner.site) == [1] * 4


async def test_infinite_epsilon_gives_true_readings_and_stays_in_ledger(owner, table):
    owner.set_policy(epsilon=math.inf)
    copy = await owner.load_copy()
    np.testing.assert_array_equal(copy.table.values, table.values)
    assert (copy.epsilon, copy.noise_std) == (math.inf, 0)
    report = json.loads(run_cli("site", "privacy", "--json", home=owner.site.root).stdout)
    assert report["epsilon"] == report["periods"][0]["epsilon"] == "inf"

    owner.set_policy()
    preview = preview_spending(owner.site, owner.build_study().spec, owner.site.read_policy().pseudonymized)
    assert "Released without noise before: 4 days" in " ".join(describe_guarantee(preview))
    assert len((await owner.load_copy()).table.times) == 4 * 96
    assert verify_logs(owner.site.root).findings == []


@pytest.mark.parametrize("is_logged", [False, True])
async def test_interrupted_charge_counts_and_is_logged_before_use(owner, table, monkeypatch, is_logged):
    append = owner.site.log.append

    def fail_at_charge(event, study=None):
        if is_logged or not isinstance(event, PrivacyCharged):
            append(event, study)
        if isinstance(event, PrivacyCharged):
            raise AuditLogWriteError("The disk is full", "Free some space")

    monkeypatch.setattr(owner.site.log, "append", fail_at_charge)
    with pytest.raises(AuditLogWriteError):
        owner.charge_study()
    owner.site = SiteHome(owner.site.root)
    assert get_release_counts(owner.site) == [1] * 4
    await owner.load_copy()
    assert get_release_counts(owner.site) == [1] * 4
    assert len(read_log_entries(owner.site, "privacy_charged")) == 1 + is_logged
    assert verify_logs(owner.site.root).findings == []


async def test_preview_states_guarantee_and_changes_nothing(owner, table):
    def describe_study(**data):
        policy = owner.site.read_policy().pseudonymized
        return " ".join(describe_guarantee(preview_spending(owner.site, owner.build_study(**data).spec, policy)))

    files = {path: path.read_bytes() for path in owner.site.root.iterdir() if path.is_file()}
    text = describe_study()
    assert files == {path: path.read_bytes() for path in owner.site.root.iterdir() if path.is_file()}
    assert "any one trip" in text and "5.1 vehicles" in text
    assert "spend one release on 4 days (2026-03-02 to 2026-03-05)" in text
    await owner.load_copy()
    assert "reuse the earlier noise of 4 days" in describe_study()
    assert "more than epsilon 5.9" in describe_study(interval_minutes=30)
    assert "dozens of vehicles" in describe_study(dataset="absent", measure="speed", unit="mph")
    owner.set_policy(epsilon=math.inf)
    assert "No noise is added" in describe_study()
