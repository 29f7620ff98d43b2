"""Logs with valid signatures that violate the policy, a grant or the protocol."""

import copy
import json
from datetime import datetime, timedelta

import pytest

from carpool_auditor.checks.required_context import CONTEXT_REQUIREMENTS
from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.common.serialization import to_canonical_json
from carpool_core.identity.home import PartyHome
from carpool_core.study.grants import Grant
from tests.unit.auditor.log_builder import find_entry_index, get_first_finding, insert_entry, re_sign_log, read_entries


def re_sign_and_get_finding(site_directory, entries):
    re_sign_log(site_directory, entries)
    finding = verify_logs(site_directory).findings[0]
    return finding.entry, finding.why


def set_nested_value(container, path, value):
    *parent_keys, last_key = path.split(".")
    for key in parent_keys:
        container = container[key]
    if value is ...:
        del container[last_key]
    else:
        container[last_key] = value


def shift_timestamp(timestamp, **delta):
    return (datetime.fromisoformat(timestamp) + timedelta(**delta)).isoformat(timespec="milliseconds")


@pytest.mark.parametrize(
    ("kind", "path", "value", "expected_reason"),
    [
        ("data_read", "occasion.time", "2020-01-01T00:00:00Z", "dated otherwise"),
        ("data_read", "occasion.site", "alder", "another site"),
        ("data_read", "occasion.code", "0" * 64, "in its code"),
        ("data_read", "occasion.approver", "policy", "in its approver"),
        ("data_read", "occasion.renewal", True, "in its renewal"),
        ("data_read", "occasion.orchestrator", "0" * 32, "in its orchestrator"),
        ("data_read", "occasion.confined", False, "code.sandbox"),
        ("data_read", "occasion.scope", ..., "without its scope"),
        ("data_read", "occasion.scope.dataset", "other", "study.dataset"),
        ("data_read", "occasion.worker", [1e6, 64], "worker.cpu_seconds"),
        ("data_read", "sensors", 99, "other sensors"),
        ("data_read", "policy", "0" * 64, "other than the last one logged"),
        ("granted", "grant.approver", "policy", "not this site's"),
        ("offered", "stake.release.model", True, "looser than its policy"),
        ("shared", "occasion.use", "forecast", "checked as a forecast"),
        ("shared", "occasion.sum", ..., "without its sum"),
        ("shared", "occasion.sum.number", 0, "miscounted"),
        ("shared", "occasion.sum.number", 7, "miscounted"),
        ("shared", "occasion.sum.share", 0.99, "rounds.largest_share"),
        ("shared", "occasion.sum.threshold", 2, "do not fit"),
        ("shared", "occasion.roster", ..., "do not fit"),
        ("shared", "work", "cluster", "without its grid"),
        ("uploaded", "occasion.scope.last_day", "2024-03-05", "access is not logged"),
        ("uploaded", "round", 2, "the site is in round 1"),
        ("agreed", "survivors", 2, "fewer than the threshold"),
        ("unmasked", "keys_of", [1], "both kinds of share"),
        ("unmasked", "seeds_of", [1], "not those of the survivors"),
        ("applied", "occasion.released", ["model"], "release.model"),
        ("state_received", "sender", "0" * 32, "never checked"),
        ("closed", "sums", 1, "miscounted"),
        ("shared", "round", "one", "lacks what"),
        ("shared", "work", ..., "lacks what"),
        ("closed", "sums", ..., "lacks what"),
        ("unmasked", "seeds_of", [-1], "not those of the survivors"),
    ],
)
def test_inconsistent_entry_is_reported(site_directory, kind, path, value, expected_reason):
    entries = read_entries(site_directory)
    set_nested_value(entries[index := find_entry_index(entries, kind)]["data"], path, value)
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, expected_reason in reason) == (index, True), reason


@pytest.mark.parametrize("bad_value", [..., None])
def test_revocation_with_malformed_reason_still_ends_grant(site_directory, bad_value):
    entries = read_entries(site_directory)
    index = find_entry_index(entries, "uploaded", 1)
    index = insert_entry(entries, index, "revoked", entries[index]["study"], reason="")
    set_nested_value(entries[index - 1]["data"], "reason", bad_value)
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, "no grant" in reason) == (index, True)


def test_malformed_unread_field_does_not_skip_checks(site_directory):
    entries = read_entries(site_directory)
    entries[index := find_entry_index(entries, "shared")]["data"] |= {"weight": [], "epoch": -1, "cohort": 99}
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, "do not fit" in reason) == (index, True)


def test_field_name_does_not_replace_stored_key(site_directory):
    entries = read_entries(site_directory)
    data = entries[index := find_entry_index(entries, "shared")]["data"]
    data["query"] = data.pop("work")
    assert re_sign_and_get_finding(site_directory, entries) == (index, "it lacks what `shared` must say")


def test_action_without_policy_context_is_reported(site_directory):
    original = read_entries(site_directory)
    action_kinds = {entry["kind"] for entry in original if "occasion" in entry["data"]}
    assert action_kinds <= {event_type.kind for event_type in CONTEXT_REQUIREMENTS}
    for kind in action_kinds:
        entries = copy.deepcopy(original)
        del entries[index := find_entry_index(entries, kind)]["data"]["occasion"]
        assert re_sign_and_get_finding(site_directory, entries) == (
            index,
            f"`{kind}` needs an authorization, and the entry shows none",
        )


@pytest.mark.parametrize(
    ("kind", "event_data"), [("revoked", {"reason": ""}), ("denied", {"reason": ""}), ("closed", {"sums": 9})]
)
def test_action_after_revocation_denial_or_close_is_reported(site_directory, kind, event_data):
    entries = read_entries(site_directory)
    index = find_entry_index(entries, "uploaded", 1)
    index = insert_entry(entries, index, kind, entries[index]["study"], **event_data)
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, f"{kind} in entry {index - 1}" in reason) == (index, True)


@pytest.mark.parametrize(
    ("removed_kind", "reported_kind", "expected_reason"),
    [
        ("granted", "data_read", "no grant"),
        ("policy", "granted", "before any policy"),
        ("requested", "granted", "did not ask"),
        ("agreed", "unmasked", "no `agreed`"),
    ],
)
def test_action_without_prerequisite_entry_is_reported(site_directory, removed_kind, reported_kind, expected_reason):
    entries = read_entries(site_directory)
    del entries[find_entry_index(entries, removed_kind)]
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, expected_reason in reason) == (find_entry_index(entries, reported_kind), True)


@pytest.mark.parametrize(
    ("kind", "expected_reason"),
    [
        ("shared", "round 1 again"),
        ("uploaded", "one step twice"),
        ("agreed", "two lists"),
        ("unmasked", "one step twice"),
    ],
)
def test_repeated_aggregation_step_is_reported(site_directory, kind, expected_reason):
    entries = read_entries(site_directory)
    entries.insert(index := find_entry_index(entries, kind), entries[index])
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, expected_reason in reason) == (index + 1, True)


def test_round_with_untrusted_site_is_reported(finished_study_directory, site_directory):
    entries, peer_card = (read_entries(site_directory), PartyHome(finished_study_directory / "sites/alder").card)
    index = insert_entry(entries, find_entry_index(entries, "shared", 1), "untrusted", party=peer_card.id, name="alder")
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, "partners.sites" in reason) == (index, True)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("data.datasets", []),
        ("data.sensors", []),
        ("rounds.most_sums", 1),
        ("rounds.smallest_cohort", 4),
        ("terms.until", "2020-01-01"),
    ],
)
def test_action_is_checked_against_policy_active_at_its_time(site_directory, path, value):
    entries = read_entries(site_directory)
    policy = json.loads(
        (site_directory / "kept" / entries[find_entry_index(entries, "policy")]["data"]["policy"]).read_bytes()
    )
    set_nested_value(policy, path, value)
    digest = PartyHome(site_directory).blobs.put(to_canonical_json(policy))
    index = insert_entry(entries, find_entry_index(entries, "shared", 1), "policy", policy=digest)
    for entry in entries[index:]:
        if "policy" in entry["data"]:
            entry["data"]["policy"] = digest
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, path in reason) == (index, True)


def test_clock_rollback_does_not_bypass_study_expiry(site_directory):
    entries = read_entries(site_directory)
    index = insert_entry(entries, find_entry_index(entries, "shared", 1), "witnessed")
    entries[index - 1]["time"] = shift_timestamp(entries[index]["time"], days=5000)
    finding_index, reason = re_sign_and_get_finding(site_directory, entries)
    assert (finding_index, "study.expires" in reason) == (index, True)


def test_renewal_of_unknown_study_is_reported(site_directory):
    entries = read_entries(site_directory)
    data = entries[index := find_entry_index(entries, "granted")]["data"]
    grant = Grant.model_validate_json(json.dumps(data["grant"])).replace(approver="policy", renews="0" * 64)
    data["grant"] = grant.with_signature(PartyHome(site_directory).keys).model_dump(mode="json")
    data["occasion"] |= {"approver": "policy", "renewal": True}
    assert re_sign_and_get_finding(site_directory, entries) == (
        index,
        "it is not a renewal of a study that the owner approved",
    )


@pytest.mark.parametrize(
    ("kind", "field"), [("shared", "context"), ("applied", "state"), ("agreed", "list"), ("joined", "key_hash")]
)
def test_disagreement_between_logs_is_reported(finished_study_directory, kind, field):
    entries = read_entries(peer_directory := finished_study_directory / "sites/alder")
    entries[index := find_entry_index(entries, kind)]["data"][field] = "0" * 64
    re_sign_log(peer_directory, entries)
    assert get_first_finding(finished_study_directory / "sites", partial=True) == ("agreement", "alder", index)


def test_release_withheld_by_another_member_is_reported(finished_study_directory, site_directory):
    entries = read_entries(site_directory)
    entries[find_entry_index(entries, "offered")]["data"]["stake"]["release"]["errors"] = False
    re_sign_log(site_directory, entries)
    release_index = find_entry_index(read_entries(finished_study_directory / "sites/alder"), "applied")
    assert get_first_finding(finished_study_directory / "sites", partial=True) == ("policy", "alder", release_index)


def test_log_with_crash_duplicates_and_gaps_verifies(site_directory):
    entries = read_entries(site_directory)
    for kind in ("trusted", "policy", "requested", "granted", "joined", "applied", "closed"):
        entries.insert(index := find_entry_index(entries, kind), entries[index])  # logged, then retried after a crash
    study = entries[index]["study"]
    insert_entry(entries, find_entry_index(entries, "granted"), "denied", study, reason="\udc80 a change of mind")
    insert_entry(entries, find_entry_index(entries, "granted"), "trusted", parties=[["0" * 32, "never-saved", "site"]])
    entries = [  # round 2 was counted but never logged; round 3 was abandoned after the upload
        entry
        for entry in entries
        if (entry["data"].get("round"), entry["kind"])
        not in {(2, "shared"), (2, "uploaded"), (2, "agreed"), (2, "unmasked"), (3, "agreed"), (3, "unmasked")}
    ]
    re_sign_log(site_directory, entries)
    assert verify_logs(site_directory).findings == []


def test_unknown_kind_with_policy_context_is_replayed(site_directory):
    entries = read_entries(site_directory)
    entries.insert(index := find_entry_index(entries, "opened"), entries[index] | {"kind": "novelty"})
    re_sign_log(site_directory, entries)
    result = verify_logs(site_directory)
    assert (result.ok, "novelty" in result.notes[0]) == (True, True)
    entries.append(entries[index] | {"time": entries[-1]["time"]})
    assert re_sign_and_get_finding(site_directory, entries)[0] == len(entries) - 1
