import os
import threading

import pytest

from carpool_auditor.checks.hash_chain import HashChain
from carpool_auditor.checks.incremental import IncrementalVerifier
from carpool_core.identity.audit_events import HeadsWitnessed
from carpool_core.identity.home import PartyHome
from tests.support.audit_log import append_raw_entry
from tests.unit.auditor.log_builder import re_sign_log, read_entries


@pytest.fixture
def verifier(site_directory):
    verifier = IncrementalVerifier(site_directory / "audit.jsonl")
    assert verifier.verify_log().ok
    return verifier


def test_only_appended_entries_are_verified(site_directory, verifier, monkeypatch):
    verified_indices, append_entry = [], HashChain.append_entry
    monkeypatch.setattr(
        HashChain,
        "append_entry",
        lambda chain, entry: (verified_indices.append(entry.index), append_entry(chain, entry)),
    )
    PartyHome(site_directory).log.append(HeadsWitnessed())
    assert verifier.verify_log().logs[0].entries == len(read_entries(site_directory))
    assert verified_indices == [len(read_entries(site_directory)) - 1]
    append_raw_entry(PartyHome(site_directory).log, "data_read", "0" * 64)
    assert [finding.rule for finding in verifier.verify_log().findings] == ["grant"]


def test_modification_is_detected_despite_same_size_and_mtime(site_directory, verifier):
    log_path = site_directory / "audit.jsonl"
    stat_result, content = log_path.stat(), log_path.read_bytes()
    log_path.write_bytes(content.replace(b'"kind":"granted"', b'"kind":"revoked"'))
    os.utime(log_path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert [finding.rule for finding in verifier.verify_log().findings] == ["chain"]
    log_path.write_bytes(content)
    assert verifier.verify_log().ok


def test_removed_blob_is_reported_until_restored(site_directory, verifier):
    path = next((site_directory / "kept").iterdir())
    moved_path = path.rename(site_directory / "moved")
    assert verifier.verify_log().findings[0].rule == "kept"
    moved_path.rename(path)
    assert verifier.verify_log().ok


def test_truncation_after_verification_is_detected(site_directory, verifier):
    re_sign_log(site_directory, read_entries(site_directory)[:-3])
    assert [finding.entry for finding in verifier.verify_log().findings] == [len(read_entries(site_directory))]


def test_get_latest_result_returns_at_timeout(site_directory, monkeypatch):
    verifier, unblocked, verify_log = (
        IncrementalVerifier(site_directory / "audit.jsonl"),
        threading.Event(),
        IncrementalVerifier.verify_log,
    )
    monkeypatch.setattr(IncrementalVerifier, "verify_log", lambda verifier: unblocked.wait(30) and verify_log(verifier))
    assert verifier.get_latest_result(0) == (None, False)
    unblocked.set()
    result, is_current = verifier.get_latest_result(30)
    assert (result.ok, is_current) == (True, True)
