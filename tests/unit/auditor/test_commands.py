"""`carpool audit` commands, run as subprocesses."""

import json
import re
import subprocess
import sys
from pathlib import Path

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_auditor.output.descriptions import DESCRIPTIONS
from carpool_auditor.output.report import render_report
from carpool_datasite.approval import decisions
from carpool_datasite.home import SiteHome
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.unit.auditor.log_builder import find_entry_index, read_entries


def test_export_verify_log_and_report_commands_succeed(finished_study_directory, site_directory, tmp_path):
    auditor, export_directory = tmp_path / "auditor", tmp_path / "birch"
    run_cli("audit", "export", "--out", export_directory, home=site_directory)
    assert "Verified alone" in run_cli("audit", "verify", export_directory, home=auditor).stdout
    assert "not a carpool home" in run_cli_expecting_error("audit", "verify", export_directory, "--home", auditor)
    run_cli("init", "auditor", "audit-office", home=auditor)
    assert "not one that you trust" in run_cli_expecting_error("audit", "verify", export_directory, home=auditor)
    run_cli("trust", site_directory / "card.json", home=auditor)
    result = json.loads(run_cli("audit", "verify", export_directory, "--json", home=auditor).stdout)
    assert (result["ok"], result["alone"], result["cards_checked"]) == (True, True, True)
    rows = json.loads(run_cli("audit", "log", "--kind", "shared", "--last", 1, "--json", home=site_directory).stdout)
    assert [row["index"] for row in rows] == [find_entry_index(read_entries(site_directory), "shared", -1)]
    run_cli("audit", "report", finished_study_directory, cwd=tmp_path)
    assert "The logs verify" in (tmp_path / "audit.html").read_text()


def test_failed_verification_names_entry_and_writes_report(finished_study_directory, site_directory, tmp_path):
    index, log_path = (find_entry_index(read_entries(site_directory), "granted"), site_directory / "audit.jsonl")
    log_path.write_bytes(log_path.read_bytes().replace(b'"approver":"owner"', b'"approver":"policy"'))
    assert f"birch, entry {index}: this line was changed" in run_cli_expecting_error(
        "audit", "verify", finished_study_directory
    )
    run_cli_expecting_error("audit", "report", finished_study_directory, cwd=tmp_path)
    assert "This line was changed" in (tmp_path / "audit.html").read_text()


def test_audit_does_not_import_torch_syft_or_nats(finished_study_directory):
    code = (
        "import sys, pathlib, carpool_cli.commands.audit, carpool_auditor.export, carpool_auditor.checks.incremental;"
        "from carpool_auditor.output import formats, report; from carpool_auditor.cross_checks import verifier;"
        f"report.render_report(verifier.verify_logs(pathlib.Path({str(finished_study_directory)!r})));"
        "print(sys.modules.keys() & {'torch', 'syft', 'nats'})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_report_is_self_contained_and_escapes_log_text(finished_study_directory, site_directory):
    site = SiteHome(site_directory)
    decisions.revoke_study(site, "trial", "<script>alert(1)</script>\u202e")
    page = render_report(verify_logs(finished_study_directory))
    assert "&lt;script&gt;alert(1)&lt;/script&gt;&lt;U+202E&gt;" in page
    assert "<script" not in page
    link_targets = set(re.findall(r'(?:href|src)="([^"]*)"', page)) - {"data:,"}
    assert link_targets <= {f"#{name}" for name in re.findall(r' id="([^"]*)"', page)}
    read_count = sum(
        entry["kind"] == "data_read"
        for home in (finished_study_directory / "sites").iterdir()
        for entry in read_entries(home)
    )
    assert len(re.findall(r"Read \d+ sensors", page)) == read_count > 0
    assert site.get_active_policy().pseudonymized.terms.legal_basis in page


def test_docs_list_every_entry_kind():
    docs = (Path(__file__).parents[3] / "docs/audit.md").read_text()
    assert [kind for kind in DESCRIPTIONS if f"`{kind}`" not in docs] == []
