"""Logs that were modified after they were written."""

import shutil

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import HeadsWitnessed
from carpool_core.identity.home import PartyHome
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from tests.unit.auditor.log_builder import find_entry_index, get_first_finding, re_sign_log, read_entries


def edit_lines(directory, mutate):
    lines = (directory / "audit.jsonl").read_bytes().splitlines(keepends=True)
    mutate(lines)
    (directory / "audit.jsonl").write_bytes(b"".join(lines))


def create_home(directory, name, role):
    keys = PrivateKeys.generate()
    return PartyHome.create(directory, PartyCertificate.issue(name, role, keys), keys)


def test_unmodified_logs_verify(finished_study_directory):
    result = verify_logs(finished_study_directory)
    assert (result.findings, result.notes, result.alone) == ([], [], False)
    assert len(result.logs) == 5
    for summary in result.logs:
        entries = read_entries(
            finished_study_directory / ("orchestrator" if summary.role != "site" else f"sites/{summary.party}")
        )
        assert summary.entries == len(entries)
        assert summary.acts == sum("occasion" in entry["data"] for entry in entries)


def test_unwitnessed_entries_are_counted(finished_study_directory, site_directory):
    def count_unwitnessed():
        return next(
            summary.unwitnessed for summary in verify_logs(finished_study_directory).logs if summary.party == "birch"
        )

    home = PartyHome(site_directory)
    observed_heads = [
        head for entry in read_entries(finished_study_directory / "orchestrator") for head in entry["saw"]
    ]
    initial_count = (
        len(read_entries(site_directory))
        - 1
        - max(index for party, index, *_ in observed_heads if party == home.card.id)
    )
    assert count_unwitnessed() == initial_count
    home.log.append(HeadsWitnessed())
    assert count_unwitnessed() == initial_count + 1


MUTATIONS = {
    "changed": lambda lines: lines.__setitem__(12, lines[12].replace(b'"time":"2', b'"time":"1', 1)),
    "another entry's signature": lambda lines: lines.__setitem__(12, lines[12][:-131] + lines[13][-131:]),
    "removed": lambda lines: lines.pop(12),
    "repeated": lambda lines: lines.insert(12, lines[11]),
    "reordered": lambda lines: lines.insert(12, lines.pop(13)),
    "blank line": lambda lines: lines.insert(12, b"\n"),
    "spaced": lambda lines: lines.__setitem__(12, lines[12].replace(b'"saw":', b'"saw": ')),
    "cut short": lambda lines: lines.__delitem__(slice(12, None)),
    "cut within a line": lambda lines: lines.__setitem__(slice(12, None), [lines[12][:50]]),
}


@pytest.mark.parametrize(("party", "batch_bytes"), [("sites/birch", 1), ("sites/birch", 5000), ("orchestrator", 2**19)])
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_finding_names_first_modified_entry(finished_study_directory, party, batch_bytes, mutation, monkeypatch):
    monkeypatch.setattr("carpool_auditor.log.parser._BATCH_BYTES", batch_bytes)
    monkeypatch.setattr("carpool_auditor.checks.hash_chain._SIGNATURES_PER_TASK", 1)
    edit_lines(finished_study_directory / party, MUTATIONS[mutation])
    (finding,) = verify_logs(finished_study_directory).findings
    assert (finding.path, finding.entry) == (str(finished_study_directory / party / "audit.jsonl"), 12)


@pytest.mark.parametrize("is_single_party", [False, True])
@pytest.mark.parametrize(
    ("corrupt", "expected_reason"),
    [
        (lambda log_path: log_path.write_bytes(b""), "emptied"),
        (lambda log_path: log_path.unlink(), "deleted"),
        (lambda log_path: log_path.write_bytes(log_path.read_bytes().replace(b"\n", b"\r\n")), "a copy made as text"),
        (lambda log_path: edit_lines(log_path.parent, lambda lines: lines.pop(0)), "first entry was removed"),
    ],
)
def test_log_without_valid_first_entry_is_reported(
    finished_study_directory, site_directory, corrupt, expected_reason, is_single_party
):
    corrupt(site_directory / "audit.jsonl")
    (finding,) = verify_logs(site_directory if is_single_party else finished_study_directory).findings
    assert (finding.party, finding.entry) == ("birch", 0)
    assert expected_reason in finding.why


def test_deleted_home_fails_unless_audit_is_partial(finished_study_directory, site_directory):
    shutil.rmtree(site_directory)
    assert get_first_finding(finished_study_directory) == ("missing", "birch", None)
    result = verify_logs(finished_study_directory, partial=True)
    assert result.ok
    assert result.notes == ["birch: its log is not here, and was not audited"]


def test_simulation_without_sites_reports_missing_logs(finished_study_directory):
    shutil.rmtree(finished_study_directory / "sites")
    assert [finding.rule for finding in verify_logs(finished_study_directory).findings] == ["missing"] * 4


def test_single_home_verifies_without_witnesses(site_directory):
    for path in (site_directory, site_directory / "audit.jsonl"):
        result = verify_logs(path)
        assert result.headline.startswith("Verified alone: 1 log")
        assert result.logs[0].unwitnessed == result.logs[0].entries


def test_path_without_logs_raises_error(tmp_path):
    for path in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(CarpoolError, match="There is no"):
            verify_logs(path)


def test_re_signed_log_is_detected_only_by_witnesses(finished_study_directory, site_directory):
    entries = read_entries(site_directory)
    entries[index := find_entry_index(entries, "uploaded", 1)]["data"]["bytes"] = 1
    re_sign_log(site_directory, entries)
    assert verify_logs(site_directory).ok
    assert get_first_finding(finished_study_directory) == ("witness", "birch", index)


def test_home_replaced_with_new_identity_is_reported_missing(finished_study_directory, site_directory):
    shutil.rmtree(site_directory)
    create_home(site_directory, "birch", "site")
    assert get_first_finding(finished_study_directory) == ("missing", "birch", None)


def test_log_of_another_party_in_home_is_reported(finished_study_directory, site_directory):
    shutil.copy(finished_study_directory / "sites/alder/audit.jsonl", site_directory)
    assert "identity" in {finding.rule for finding in verify_logs(site_directory).findings}


def test_forged_head_is_reported_against_witness(finished_study_directory, site_directory):
    entries = read_entries(orchestrator_directory := finished_study_directory / "orchestrator")
    entries.append(entries[-1] | {"kind": "witnessed", "data": {}})
    entries[-1]["saw"] = [[PartyHome(site_directory).card.id, 9999, "0" * 64, "0" * 128]]
    re_sign_log(orchestrator_directory, entries)
    assert [(finding.party, finding.entry) for finding in verify_logs(finished_study_directory).findings] == [
        ("orchestrator", len(entries) - 1)
    ]


@pytest.mark.parametrize("corrupt", [lambda path: path.unlink(), lambda path: path.write_bytes(b"[]")])
def test_missing_or_altered_blob_is_reported(site_directory, corrupt):
    blob_paths = sorted((site_directory / "kept").iterdir())
    assert len(blob_paths) >= 5  # policy, code, spec, roster, sensors
    lines = (site_directory / "audit.jsonl").read_text().splitlines()
    for path in blob_paths:
        content = path.read_bytes()
        corrupt(path)
        expected_index = next(index for index, line in enumerate(lines) if path.name in line)
        assert get_first_finding(site_directory) == ("kept", "birch", expected_index)
        path.write_bytes(content)


def test_partial_last_line_is_noted_without_finding(finished_study_directory, site_directory):
    with (site_directory / "audit.jsonl").open("ab") as log_path:
        log_path.write(b'{"version":1,"ind')
    result = verify_logs(finished_study_directory)
    assert result.ok
    assert "unfinished" in result.notes[0]


def test_log_owners_must_be_trusted_by_auditor(finished_study_directory, site_directory, tmp_path):
    auditor = create_home(tmp_path / "auditor", "audit-office", "auditor")
    cards = [
        PartyHome(path.parent).card
        for path in finished_study_directory.glob("**/keys.json")
        if "syft" not in path.parts
    ]
    auditor.trusted.add_cards([card for card in cards if card.name != "birch"])
    assert get_first_finding(finished_study_directory, auditor=auditor) == ("identity", "birch", 0)
    auditor.trusted.add_cards(cards)
    assert verify_logs(finished_study_directory, auditor).ok


def test_auditor_detects_truncation_of_previously_verified_log(site_directory, tmp_path):
    auditor = create_home(tmp_path / "auditor", "audit-office", "auditor")
    auditor.trusted.add_cards([PartyHome(site_directory).card])
    assert verify_logs(site_directory, auditor).ok
    edit_lines(site_directory, list.pop)
    assert verify_logs(site_directory).ok
    assert get_first_finding(site_directory, auditor=auditor) == ("witness", "birch", len(read_entries(site_directory)))
