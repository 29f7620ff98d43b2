"""The auditor's replay of the privacy ledger, on logs that a dishonest site has edited and signed again."""

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_datasite.data.operations import import_readings
from tests.integration.privacy.private_site import build_table
from tests.unit.auditor.log_builder import find_entry_index, insert_entry, re_sign_log, read_entries


@pytest.fixture
def entries(owner):
    """The log of a site after one study's read."""
    import_readings(owner.site, "flow", build_table())
    owner.charge_study()
    return read_entries(owner.site.root)


def get_findings(owner, entries):
    re_sign_log(owner.site.root, entries)
    return [(finding.rule, finding.why) for finding in verify_logs(owner.site.root).findings]


@pytest.mark.parametrize("kind", ["privacy_charged", "private_copy"])
def test_finds_read_that_was_never_charged(owner, entries, kind):
    del entries[find_entry_index(entries, kind)]
    [(rule, reason)] = get_findings(owner, entries)
    assert rule == "policy" and "never charged" in reason


@pytest.mark.parametrize(
    ("changes", "expected_rule", "expected_reason"),
    [
        ({"days": [["2026-03-02", "2026-03-04"]]}, "policy", "never charged on 1 day (2026-03-05)"),
        ({"rho": 0.01}, "policy", "not charged at privacy.epsilon = 4"),
        ({"rho": None}, "policy", "exceeds privacy.total_epsilon = 8"),
        ({"rho": -1}, "form", "lacks what"),
        ({"days": [["0001-01-01", "9999-01-01"]]}, "form", "lacks what"),
    ],
)
def test_finds_altered_charge(owner, entries, changes, expected_rule, expected_reason):
    entries[find_entry_index(entries, "privacy_charged")]["data"] |= changes
    rule, reason = get_findings(owner, entries)[0]
    assert rule == expected_rule and expected_reason in reason


def test_finds_only_fourth_release_over_cap(owner, entries):
    index = find_entry_index(entries, "privacy_charged")
    charge = entries[index]["data"] | {"days": [["2026-03-03", "2026-03-03"]]}
    for release in ("second", "third"):
        insert_entry(entries, index, "privacy_charged", **charge | {"release": release})
    assert get_findings(owner, entries) == []
    insert_entry(entries, index, "privacy_charged", **charge | {"release": "fourth"})
    assert get_findings(owner, entries) == [
        ("policy", "a release of flow exceeds privacy.total_epsilon = 8 on 1 day (2026-03-03)")
    ]


def test_read_under_earlier_rules_needs_no_charge(owner, entries):
    entries = [entry for entry in entries if entry["kind"] not in ("privacy_charged", "private_copy")]
    for entry in entries:
        entry["data"].get("occasion", {}).pop("rules", None)
    assert get_findings(owner, entries) == []
