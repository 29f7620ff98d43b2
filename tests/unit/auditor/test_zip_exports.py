"""Exports in zip archives, as the console and `audit export` write them."""

import shutil
import zipfile

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.export import export_log
from carpool_auditor.log.search import LogFilter, search_logs
from carpool_auditor.output.report import render_report
from carpool_core.errors import CarpoolError
from carpool_core.identity.home import PartyHome
from tests.support.commands import run_cli


def test_zipped_exports_are_verified_searched_and_reported(finished_study_directory, tmp_path):
    exports = tmp_path / "exports"
    for path in finished_study_directory.rglob("keys.json"):
        export_log(PartyHome(path.parent), exports / f"{path.parent.name}.zip")
    shutil.unpack_archive(exports / "alder.zip", exports)
    assert "Verified alone" in run_cli("audit", "verify", exports / "birch.zip").stdout
    result = verify_logs(exports)
    assert (result.findings, len(result.logs), result.alone) == ([], 5, False)
    assert str(exports / "birch.zip/birch/audit.jsonl") in [log.path for log in result.logs]
    assert render_report(result).count("The owner approved") == 4
    assert len(list(search_logs(exports, LogFilter(["granted"])))) == 4


def test_altered_log_in_an_archive_is_a_finding(site_directory, tmp_path):
    export_log(PartyHome(site_directory), tmp_path / "birch")
    (log := tmp_path / "birch/audit.jsonl").write_bytes(log.read_bytes().replace(b'"owner"', b'"other"'))
    shutil.make_archive(tmp_path / "altered", "zip", tmp_path / "birch")
    finding = verify_logs(tmp_path / "altered.zip").findings[0]
    assert (finding.rule, finding.path) == ("chain", str(tmp_path / "altered.zip/audit.jsonl"))


@pytest.mark.parametrize(
    ("name", "size", "message"), [("a/audit.jsonl", 70_000_000, "expand"), ("a.txt", 1, "no audit log")]
)
def test_oversized_or_unrelated_archive_is_refused(tmp_path, name, size, message):
    with zipfile.ZipFile(path := tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(CarpoolError, match=message):
        verify_logs(path)


def test_damaged_archive_is_refused(tmp_path):
    (path := tmp_path / "export.zip").write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(CarpoolError, match="cannot be unpacked"):
        verify_logs(path)
