"""Verification of exports and of logs that are still growing."""

import asyncio
import shutil
import time

import pytest

from carpool_auditor.checks.log_verifier import LogVerifier
from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.export import ExportManifest, export_log
from carpool_auditor.log.search import parse_datetime
from carpool_core.errors import CarpoolError
from carpool_core.identity.audit_events import HeadsWitnessed
from carpool_core.identity.home import PartyHome
from carpool_datasite.approval import decisions
from tests.support.federation import edit_policy, read_log_entries, wait_until
from tests.unit.auditor.log_builder import find_entry_index, get_first_finding, re_sign_log, read_entries


def list_homes(study_directory):
    return [
        PartyHome(directory)
        for directory in (study_directory / "orchestrator", *sorted((study_directory / "sites").iterdir()))
    ]


def export_all(study_directory, output_directory, exclude=None):
    for home in list_homes(study_directory):
        if home.card.name != exclude:
            export_log(home, output_directory / home.card.name)
    return output_directory


def append_witnessed_entries(study_directory, site_directory):
    """Append two entries to the site's log; the orchestrator observes the second."""
    site, orchestrator = PartyHome(site_directory), PartyHome(study_directory / "orchestrator")
    site.log.append(HeadsWitnessed())
    site.log.append(HeadsWitnessed())
    orchestrator.log.observe_head(site.log.get_head())
    orchestrator.log.flush()


def test_export_contains_only_log_manifest_and_blobs(finished_study_directory, site_directory, tmp_path):
    exports = export_all(finished_study_directory, tmp_path / "exports")
    assert {path.name for path in (exports / "birch").iterdir()} == {"audit.jsonl", "export.json", "kept"}
    assert (exports / "birch/audit.jsonl").read_bytes() == (site_directory / "audit.jsonl").read_bytes()
    assert read_entries(site_directory)[-1]["kind"] == "exported"
    result = verify_logs(exports)
    assert (result.findings, result.notes, result.complete_until) == ([], [], None)


def test_zip_export_verifies_after_unpacking(site_directory, tmp_path):
    export_log(PartyHome(site_directory), tmp_path / "birch.zip")
    assert verify_logs(tmp_path / "birch.zip").ok
    shutil.unpack_archive(tmp_path / "birch.zip", tmp_path / "in")
    result = verify_logs(tmp_path / "in")
    assert (result.ok, result.alone, result.logs[0].exported is not None) == (True, True, True)


def test_export_rejects_nonempty_output_directory(site_directory):
    before = read_entries(site_directory)
    with pytest.raises(CarpoolError, match="already there"):
        export_log(PartyHome(site_directory), site_directory / "kept")
    assert read_entries(site_directory) == before


def test_truncated_export_fails_without_witnesses(site_directory, tmp_path):
    entry_count = export_log(PartyHome(site_directory), tmp_path / "out")
    log_path = tmp_path / "out/audit.jsonl"
    log_path.write_bytes(b"".join(log_path.read_bytes().splitlines(keepends=True)[:-2]))
    assert get_first_finding(tmp_path / "out") == ("chain", "birch", entry_count - 2)


def test_stale_export_verifies_only_up_to_export_time(finished_study_directory, site_directory, tmp_path):
    export_log(PartyHome(site_directory), tmp_path / "exports/birch")
    append_witnessed_entries(finished_study_directory, site_directory)
    result = verify_logs(exports := export_all(finished_study_directory, tmp_path / "exports", exclude="birch"))
    assert result.ok
    assert result.complete_until == parse_datetime(read_entries(exports / "birch")[-1]["time"])
    assert "only up to" in result.headline
    assert "2 later entries" in result.notes[0]


def test_truncation_before_export_is_detected(finished_study_directory, site_directory, tmp_path):
    append_witnessed_entries(finished_study_directory, site_directory)
    re_sign_log(site_directory, read_entries(site_directory)[:-2])
    time.sleep(0.002)
    assert get_first_finding(export_all(finished_study_directory, tmp_path / "exports")) == (
        "witness",
        "birch",
        len(read_entries(site_directory)),
    )


def test_home_truncated_to_earlier_export_is_detected(finished_study_directory, site_directory, tmp_path):
    export_log(PartyHome(site_directory), tmp_path / "old")
    append_witnessed_entries(finished_study_directory, site_directory)
    for name in ("audit.jsonl", "export.json"):
        shutil.copy(tmp_path / "old" / name, site_directory)
    assert get_first_finding(finished_study_directory) == ("witness", "birch", len(read_entries(site_directory)))


def test_backdated_export_is_detected_by_request_time_or_later_export(
    finished_study_directory, site_directory, tmp_path
):
    append_witnessed_entries(finished_study_directory, site_directory)
    exports, requested_at = (
        export_all(finished_study_directory, tmp_path / "exports", exclude="birch"),
        parse_datetime(read_entries(site_directory)[-1]["time"]),
    )
    home_copy = shutil.copytree(site_directory, tmp_path / "home-copy")
    truncated = read_entries(site_directory)[:-2]
    re_sign_log(home_copy, [*truncated, truncated[-1] | {"kind": "exported", "study": None, "data": {}, "saw": []}])
    head = PartyHome(home_copy).log.get_head()
    export_log(PartyHome(site_directory), exports / "birch")
    shutil.copy(home_copy / "audit.jsonl", exports / "birch")
    ExportManifest(party=head.party, index=head.index, hash=head.hash, signature=head.signature).save(
        exports / "birch/export.json"
    )

    assert "only up to" in verify_logs(exports).headline
    assert get_first_finding(exports, requested_at=requested_at) == ("witness", "birch", len(truncated))
    export_log(PartyHome(site_directory), exports / "birch-later")
    assert get_first_finding(exports) == ("witness", "birch", len(truncated))


def test_two_exports_of_same_log_verify(site_directory, tmp_path):
    for name in ("first", "second"):
        export_log(PartyHome(site_directory), tmp_path / "exports" / name)
    assert verify_logs(tmp_path / "exports").ok


def test_log_appended_during_verification_verifies(finished_study_directory, site_directory, monkeypatch):
    run_checks, orchestrator = LogVerifier.run_checks, PartyHome(finished_study_directory / "orchestrator")

    def run_checks_then_append(verifier):
        run_checks(verifier)
        if verifier.name == "orchestrator":
            orchestrator.log.append(HeadsWitnessed())
            (site := PartyHome(site_directory)).log.observe_head(orchestrator.log.get_head())
            site.log.flush()

    monkeypatch.setattr(LogVerifier, "run_checks", run_checks_then_append)
    assert verify_logs(finished_study_directory).findings == []


async def test_running_study_verifies_across_restart_and_revocation(federation, tmp_path):
    restarted_site, revoking_site, *_ = federation.sites
    async with federation.serve():
        study_store = await federation.submit_and_approve(training={"rounds": 8})
        run_task = asyncio.create_task(federation.run_study(study_store, timeout=3))
        await wait_until(lambda: read_log_entries(restarted_site, "applied"))
        export_log(restarted_site, tmp_path / "exports/alder")
        await federation.stop_site(restarted_site)
        federation.start_site(restarted_site)
        edit_policy(revoking_site, "cpu_seconds = ", "cpu_seconds = 1")
        await wait_until(lambda: len(read_log_entries(revoking_site, "applied")) >= 4)
        decisions.revoke_study(revoking_site, study_store.digest)
        while not run_task.done():
            assert (await asyncio.to_thread(verify_logs, tmp_path)).findings == []
        await run_task
    assert verify_logs(tmp_path).findings == []
    assert find_entry_index(read_entries(revoking_site.root), "revoked") > find_entry_index(
        read_entries(revoking_site.root), "policy", 1
    )
    for home in (federation.orchestrator, *federation.sites[1:]):
        export_log(home, tmp_path / "exports" / home.card.name)
    result = verify_logs(tmp_path / "exports")
    assert (result.findings, result.complete_until is not None) == ([], True)
