"""`study retrain`, renewals by chains of retrains, shared names and timeouts."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.errors import CarpoolError
from carpool_core.study.bundle import Study, find_study
from carpool_core.study.spec_writer import serialize_spec
from carpool_datasite.approval import decisions
from carpool_datasite.data.operations import import_readings
from carpool_datasite.home import SiteHome
from carpool_orchestrator import job_supervisor
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.job_errors import JobTimeoutError, NoNewDataError, TooFewSitesError
from carpool_orchestrator.job_supervisor import run_job
from carpool_orchestrator.retraining import retrain_study
from tests.support.commands import run_cli
from tests.support.federation import FederationFixture, build_fast_draft, edit_policy, wait_until


def ignore_progress(run_state, activity):
    pass


def add_day(federation, day_index):
    """Store a copy of the last day's readings `day_index` days later at every site."""
    table = federation.table
    rows = table.times > table.times[-1] - 86_400
    day = replace(table, times=table.times[rows] + day_index * 86_400, values=table.values[rows])
    for site in federation.sites:
        import_readings(site, table.measure, day.select_sensors(federation.partition.sensors_by_site[site.card.name]))


async def test_retrains_renew_an_approved_study_until_it_is_revoked(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=3, policy={"code.renewals": True})
    home, sites = federation.orchestrator, federation.sites
    async with federation.serve(connect_orchestrator=False):

        async def list_new_day(day_index):
            async with OrchestratorConnection.open(home, wait=True):
                add_day(federation, day_index)
                expected = first.load_run_state().last_listed_day + timedelta(days=day_index)
                await wait_until(lambda: first.get_last_listed_day() == expected)

        async with OrchestratorConnection.open(home) as federation.connection:
            first = await federation.submit_and_approve(training={"rounds": 2})
            await wait_until(lambda: len(home.load_catalog().datasets) == 3)
            await federation.run_study(first)
        with pytest.raises(NoNewDataError, match="no new days"):
            await retrain_study(first, 30, ignore_progress)

        previous = first
        for day_index in (1, 2):
            await list_new_day(day_index)
            renewal = await retrain_study(first, 30, ignore_progress)
            assert renewal.spec.start_from == previous.digest
            assert renewal.study.start_digest == previous.load_run_state().state
            assert renewal.spec.data.test_from == first.spec.data.test_from + timedelta(days=day_index)
            assert renewal.load_run_state().round_count == 2
            for site in sites:
                grant, _ = site.get_study_store(renewal.digest).load_grant()
                assert (grant.approver, grant.renews) == ("policy", first.digest)
                assert site.find_study_store("trial").digest == renewal.digest
            assert home.find_study_store("trial") is renewal
            previous = renewal

        decisions.revoke_study(sites[0], "trial")
        await list_new_day(3)
        with pytest.raises(JobTimeoutError, match=r"waiting for more sites \(.*alder"):
            await retrain_study(first, 60, ignore_progress, timeout=8)
        assert [site.find_study_store("trial").get_status() for site in sites] == ["waiting", "approved", "approved"]

        unfinished = home.find_study_store("trial")
        decisions.approve_study(sites[0], unfinished.digest)
        assert await retrain_study(first, 30, ignore_progress) is unfinished

    run_cli("audit", "verify", tmp_path)
    result = run_cli("study", "retrain", "trial", "--wait", "0", home=home.root, check=False)
    assert (result.returncode, "no new days" in result.stderr) == (3, True)
    listings = json.loads(run_cli("study", "sites", "--json", "--wait", "0", home=home.root).stdout)
    assert all(listing["last_heard"] > unfinished.load_run_state().submitted.isoformat() for listing in listings)


def receive_variant(site, store, day_count, start_from, start_digest):
    """Deliver the study of `store` with a later expiry and the given initial model, and try to approve it."""
    spec = store.spec.replace(expires=store.spec.expires + timedelta(days=day_count), start_from=start_from)
    study = Study(store.study.code_file, serialize_spec(spec), start_digest)
    request = decisions.receive_request(site, store.orchestrator.card.id, study.digest, study.files)
    decisions.auto_approve(site, request)
    return request


@pytest.fixture
def finished(finished_study_directory):
    """A site that allows renewals, and the orchestrator's store of the study that it finished."""
    site = SiteHome(finished_study_directory / "sites" / "alder")
    edit_policy(site, "renewals = false", "renewals = true")
    return site, OrchestratorHome(finished_study_directory / "orchestrator").find_study_store("trial")


def test_only_the_final_model_of_the_chain_is_a_renewal(finished):
    site, store = finished
    state = store.load_run_state().state
    assert receive_variant(site, store, 1, store.digest, "0" * 64).get_status() == "waiting"
    assert receive_variant(site, store, 1, "0" * 64, state).get_status() == "waiting"
    assert receive_variant(site, store, 1, None, state).get_status() == "waiting"
    unfinished = receive_variant(site, store, 1, store.digest, state)
    assert unfinished.get_status() == "approved"
    assert receive_variant(site, store, 2, unfinished.digest, state).get_status() == "waiting"


@pytest.mark.parametrize("is_variant_revoked", [False, True])
def test_the_auditor_finds_an_unjustified_renewal(finished, monkeypatch, is_variant_revoked):
    site, store = finished
    state = store.load_run_state().state
    variant = receive_variant(site, store, 1, store.digest, state)
    assert verify_logs(site.root, partial=True).findings == []
    if is_variant_revoked:
        decisions.revoke_study(site, variant.digest)
    find_variants = decisions._find_decided_variants
    monkeypatch.setattr(decisions, "_load_finished_study", lambda *_: store.study)
    monkeypatch.setattr(
        decisions,
        "_find_decided_variants",
        lambda *arguments: [pair for pair in find_variants(*arguments) if pair[1].verdict == "approved"],
    )
    assert receive_variant(site, store, 2, store.digest, state if is_variant_revoked else "0" * 64).load_grant()
    (finding,) = verify_logs(site.root, partial=True).findings
    assert ("revoked" if is_variant_revoked else "not a renewal") in str(finding)


def test_a_denied_variant_stops_renewals(finished):
    site, store = finished
    decisions.deny_study(site, receive_variant(site, store, 1, store.digest, "0" * 64).digest, "no")
    assert receive_variant(site, store, 2, store.digest, store.load_run_state().state).get_status() == "waiting"


def test_a_name_does_not_revoke_one_of_two_running_renewals(finished):
    site, store = finished
    earlier, later = (receive_variant(site, store, days, store.digest, store.load_run_state().state) for days in (1, 2))
    with pytest.raises(CarpoolError, match="still running"):
        decisions.revoke_study(site, "trial")
    decisions.revoke_study(site, earlier.digest)
    decisions.revoke_study(site, "trial")
    assert (earlier.get_status(), later.get_status()) == ("revoked", "revoked")


def test_a_statistics_study_is_never_renewed_by_the_policy(finished):
    site, store = finished
    edit_policy(site, "statistics = false", "statistics = true")
    fields = store.spec.model_dump(include={"name", "orchestrator", "purpose", "expires", "sites", "data"})
    fields |= {"task": "statistics", "data": fields["data"] | {"end": store.spec.data.test_from}}
    spec = type(store.spec).model_validate(fields)
    requests = []
    for expires in (spec.expires, spec.expires + timedelta(days=1)):
        study = Study(b"", serialize_spec(spec.replace(expires=expires)), "0" * 64)
        requests.append(decisions.receive_request(site, store.orchestrator.card.id, study.digest, study.files))
    decisions.approve_study(site, requests[0].digest)
    decisions.auto_approve(site, requests[1])
    assert requests[1].get_status() == "waiting"


def test_a_name_approves_only_the_sole_request_under_it(finished):
    site, store = finished
    reviewed = receive_variant(site, store, 1, store.digest, "0" * 64)
    later = receive_variant(site, store, 2, store.digest, "1" * 64)
    with pytest.raises(CarpoolError, match="only the study that you reviewed"):
        decisions.approve_study(site, "trial")
    assert (reviewed.get_status(), later.get_status()) == ("waiting", "waiting")
    decisions.approve_study(site, reviewed.digest)
    assert decisions.approve_study(site, "trial").study == later.digest


def test_a_name_is_ambiguous_among_unrelated_studies(federation):
    drafts = [build_fast_draft(federation.table, federation.partition, seed=seed) for seed in (1, 2)]
    studies = {study.digest: study for draft in drafts for study in [Study(draft.code_file, draft.spec_file, "0" * 64)]}
    first, second = studies
    with pytest.raises(CarpoolError, match="could mean"):
        find_study("trial", dict.fromkeys(studies, "trial"), "list", studies.get)
    with pytest.raises(CarpoolError, match="could mean"):
        find_study(first[:12], {first: "trial", second: first[:12]}, "list")


async def test_run_ends_when_denials_leave_too_few_sites(federation, monkeypatch):
    monkeypatch.setattr(job_supervisor, "_REJECTION_GRACE_SECONDS", 0)
    async with federation.serve():
        store = await federation.submit_and_approve(federation.sites[:2])
        for site in federation.sites[2:]:
            decisions.deny_study(site, store.digest, "no")
        await wait_until(lambda: [item.status for item in store.load_responses().by_site.values()].count("denied") == 2)
    async with federation.serve(connect_orchestrator=False):
        with pytest.raises(
            TooFewSitesError, match=r"2 sites left, and selection.min_cohort_size is 3: cedar has denied"
        ):
            await run_job(store, "run", 30, ignore_progress)
    assert store.load_run_state().phase == "open"
