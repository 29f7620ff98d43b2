"""Logs with valid signatures whose sums depart from the approved study: 4 sites, 3 rounds, strategy `all`."""

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.identity.home import PartyHome
from carpool_core.secure_aggregation.participants import CohortPool, ParticipantParameters
from tests.unit.auditor.log_builder import find_entry_index, re_sign_log, read_entries

MAX_SUM_COUNT = 15  # 3 rounds and the test errors, times 1.25, plus 10
MAX_DRAW_INDEX = 92


@pytest.fixture
def entries(site_directory):
    return read_entries(site_directory)


def list_findings(site_directory, entries):
    re_sign_log(site_directory, entries)
    return [(finding.entry, finding.why) for finding in verify_logs(site_directory).findings]


def assert_first_finding(site_directory, entries, expected_index, expected_reason):
    index, reason = list_findings(site_directory, entries)[0]
    assert (index, expected_reason in reason) == (expected_index, True), reason


def replace_pool(site_directory, entries, alter):
    """Log `alter(pool)` in place of the pool of every epoch."""
    blobs = PartyHome(site_directory).blobs
    for data in (entry["data"] for entry in entries if entry["kind"] == "joined"):
        data["pool"] = blobs.put(alter(CohortPool.model_validate_json(blobs.read(data["pool"], 10**6))).to_json())


def renumber_last_sum(entries, round_number):
    for entry in entries[(index := find_entry_index(entries, "shared", -1)) :]:
        if "round" in entry["data"]:
            entry["data"]["round"] = round_number
    return index


def test_log_within_the_plan_has_no_finding(site_directory, entries):
    renumber_last_sum(entries, MAX_SUM_COUNT)
    entries[find_entry_index(entries, "shared", 2)]["data"]["draw"] = MAX_DRAW_INDEX
    entries[find_entry_index(entries, "shared", 1)]["data"]["single_use"] = None  # a retry, without statistics
    assert list_findings(site_directory, entries) == []


def test_sum_beyond_the_plan_is_reported(site_directory, entries):
    index = renumber_last_sum(entries, MAX_SUM_COUNT + 1)
    assert_first_finding(site_directory, entries, index, f"beyond the study's plan of {MAX_SUM_COUNT}")


def test_cohort_that_the_strategy_did_not_give_is_reported(site_directory, entries):
    replace_pool(site_directory, entries, lambda pool: pool.replace(candidates=dict(list(pool.candidates.items())[1:])))
    assert_first_finding(site_directory, entries, find_entry_index(entries, "shared"), "did not draw")


def test_cohort_below_the_minimum_is_reported(site_directory, entries):
    data = entries[index := find_entry_index(entries, "shared")]["data"]
    data |= {"cohort": 2, "indices": [0, 1]}
    data["occasion"]["sum"]["threshold"] = 2
    assert_first_finding(site_directory, entries, index, "selection.min_cohort_size is 3")


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"draw": 1}, "its cohort was used before"),
        ({"draw": None}, "its cohort was used before"),
        ({"draw": MAX_DRAW_INDEX + 1}, "beyond the study's plan"),
        ({"tuned_size": 3}, "outside the approved range"),
        ({"epoch": 9}, "an epoch that it is not in"),
        ({"indices": []}, "did not log which sites"),
        ({"indices": [0, 1, 2, 4]}, "did not log which sites"),
    ],
)
def test_invalid_draw_is_reported(site_directory, entries, changes, expected_reason):
    entries[index := find_entry_index(entries, "shared", 1)]["data"] |= changes
    assert_first_finding(site_directory, entries, index, expected_reason)


@pytest.mark.parametrize("statistics", ["validation", "score"])
def test_statistics_uploaded_twice_are_reported(site_directory, entries, statistics):
    first, *_, third, last = (entry["data"] for entry in entries if entry["kind"] == "shared")
    if statistics == "validation":
        third["single_use"] = first["single_use"]
    else:  # test errors count once whatever tag the site logs
        third |= {"work": last["work"], "single_use": None}
    index = find_entry_index(entries, "uploaded", 2 if statistics == "validation" else 3)
    assert_first_finding(site_directory, entries, index, f"the same statistics twice ({statistics}")


def test_epoch_without_a_pool_is_reported(site_directory, entries):
    del entries[index := find_entry_index(entries, "joined")]["data"]["pool"]
    assert_first_finding(site_directory, entries, index, "without logging the sites")


def test_pool_of_another_roster_is_reported(site_directory, entries):
    outsider = {"f" * 32: ParticipantParameters(samples=0)}
    replace_pool(site_directory, entries, lambda pool: pool.replace(members=pool.members | outsider))
    assert_first_finding(site_directory, entries, find_entry_index(entries, "joined"), "not the epoch's roster")


def test_pool_that_differs_from_other_members_is_reported(finished_study_directory, site_directory, entries):
    replace_pool(site_directory, entries, lambda pool: pool.replace(seed=bytes(32)))
    assert list_findings(site_directory, entries) == []  # one log alone cannot show it
    findings = verify_logs(finished_study_directory).findings
    assert any(finding.party == "birch" and "cohorts are drawn from" in finding.why for finding in findings)


def test_return_to_the_older_rules_is_reported(site_directory, entries):
    data = entries[index := find_entry_index(entries, "shared", 1)]["data"]
    del data["occasion"]["rules"]
    data["draw"] = 1  # which version 1 of the rules would not check
    assert_first_finding(site_directory, entries, index, "the rules of an earlier release")
