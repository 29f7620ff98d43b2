"""A declared restore explains lost entries, shows them, and explains nothing else."""

import os
from dataclasses import replace

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.export import export_log
from carpool_auditor.output.report import render_report
from carpool_core.identity.audit_events import LogRestored
from carpool_core.identity.home import PartyHome
from carpool_core.identity.key_rotation import rotate_keys
from carpool_core.identity.keys import DomainTag
from tests.unit.auditor.log_builder import find_entry_index, get_first_finding, re_sign_log, read_entries


def truncate_log(directory, entry_count):
    path = directory / "audit.jsonl"
    os.truncate(path, sum(map(len, path.read_bytes().splitlines(keepends=True)[:entry_count])))


def declare_restore(directory, in_place=False):
    PartyHome(directory).log.append_restore(LogRestored(in_place=in_place))


def witness_head(study_directory, directory):
    log = PartyHome(study_directory / "orchestrator").log
    log.observe_head(PartyHome(directory).log.get_head())
    log.flush()


def test_lost_entries_are_shown_in_every_output(finished_study_directory, site_directory):
    entry_count, index = len(entries := read_entries(site_directory)), find_entry_index(entries, "shared", 1)
    export_log(PartyHome(site_directory), finished_study_directory / "earlier-export")
    truncate_log(site_directory, index)
    assert get_first_finding(finished_study_directory) == ("witness", "birch", index)
    declare_restore(site_directory)
    result = verify_logs(finished_study_directory)
    (gap,) = result.gaps
    assert (result.findings, gap.first_lost, gap.last_lost, gap.lost) == (
        [],
        index,
        entry_count,
        entry_count - index + 1,
    )
    assert f"At least {gap.lost} entries" in result.notes[0]
    assert f"declared gap at entry {index}" in render_report(result)
    assert "1 declared gap" in verify_logs(site_directory).headline


@pytest.mark.parametrize("in_place", [False, True])
def test_rewrite_before_a_restore_is_a_finding_or_part_of_the_gap(finished_study_directory, site_directory, in_place):
    entries = read_entries(site_directory)
    entries[index := find_entry_index(entries, "shared")]["salt"] = "0" * 32
    re_sign_log(site_directory, entries)
    declare_restore(site_directory, in_place)
    result = verify_logs(finished_study_directory)
    if in_place:
        assert result.gaps[0].first_lost == index
        assert f"entries {index} to {len(entries) - 1} contradict the witnesses" in result.notes[0]
    else:
        assert "rewritten" in result.findings[0].why


def test_restore_explains_no_later_loss_and_cannot_be_removed(finished_study_directory, site_directory):
    entry_count = len(read_entries(site_directory))
    declare_restore(site_directory)
    PartyHome(site_directory).log.append_entries(None, {"witnessed": {}})
    witness_head(finished_study_directory, site_directory)
    for remaining_count in (entry_count + 1, entry_count):
        truncate_log(site_directory, remaining_count)
        assert get_first_finding(finished_study_directory) == ("witness", "birch", remaining_count)
    declare_restore(site_directory)  # the same backup, a second time
    result = verify_logs(finished_study_directory)
    assert (result.findings, result.gaps[0].lost) == ([], 2)


def test_branch_cannot_change_without_a_restore(site_directory):
    entries = read_entries(site_directory)
    salt = entries[-1].pop("salt")
    entries[-1] |= {"branch": 7, "salt": salt}
    re_sign_log(site_directory, entries)
    assert get_first_finding(site_directory) == ("chain", "birch", len(entries) - 1)


def test_rotation_does_not_excuse_a_rewrite(finished_study_directory, site_directory):
    entries = read_entries(site_directory)
    entries[index := find_entry_index(entries, "shared")]["salt"] = "0" * 32
    re_sign_log(site_directory, entries)
    rotate_keys(PartyHome(site_directory))
    assert get_first_finding(finished_study_directory) == ("witness", "birch", index)


def test_entries_that_a_thief_signed_are_noted(finished_study_directory, site_directory):
    entry_count = len(read_entries(site_directory))
    PartyHome(site_directory).log.append_entries(None, {"witnessed": {}})
    witness_head(finished_study_directory, site_directory)
    truncate_log(site_directory, entry_count)
    rotate_keys(PartyHome(site_directory), is_stolen=True)
    result = verify_logs(finished_study_directory)
    assert result.findings == []
    assert any("the stolen keys signed entries that are not in this log" in note for note in result.notes)
    assert any(f"({entry_count} to {entry_count})" in note for note in result.notes)
    assert "with 1 declared key theft" in result.headline


def test_head_with_a_false_branch_is_a_finding(finished_study_directory, site_directory):
    head = (site := PartyHome(site_directory)).log.get_head()
    signature = site.keys.sign(DomainTag.ENTRY, head.build_signed_bytes(head.party, head.index, head.hash, 7))
    log = PartyHome(finished_study_directory / "orchestrator").log
    log.observe_head(replace(head, branch=7, signature=signature))
    log.flush()
    assert [(finding.rule, finding.party) for finding in verify_logs(finished_study_directory).findings] == [
        ("witness", "birch")
    ]
