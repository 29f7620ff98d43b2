"""`study submit` says that a study was submitted only if it was sent."""

from carpool_core.syft_adapter.enrollment import create_home
from tests.support.commands import run_cli
from tests.support.federation import build_fast_draft, wait_until


async def test_submit_without_waiting_sends_the_study_and_names_unreached_sites(federation, tmp_path):
    async with federation.serve():
        await wait_until(lambda: len(federation.orchestrator.load_catalog().peered) == len(federation.sites))
    federation.orchestrator.trusted.add_cards([create_home(tmp_path / "offline", "site", "offline").card])
    draft = build_fast_draft(federation.table, federation.partition, sites="any")
    (directory := tmp_path / "draft").mkdir()
    (directory / "model.py").write_bytes(draft.code_file)
    (directory / "study.toml").write_bytes(draft.spec_file)

    result = run_cli("study", "submit", directory, "--wait", 0, home=federation.orchestrator.root)

    assert "has not been sent to offline." in result.stderr
    assert "Submitted" not in result.stderr
    async with federation.serve(connect_orchestrator=False):
        await wait_until(lambda: all(site.has_study(result.stdout.strip()) for site in federation.sites))
