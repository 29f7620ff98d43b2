"""Archiving of ended jobs, which keeps the spool's quota and Syft's working files bounded."""

import sqlite3
from contextlib import closing

import pytest

from carpool_core.syft_adapter import orchestrator_endpoint, site_endpoint, spool
from carpool_core.syft_adapter.loader import JobResult
from carpool_core.syft_adapter.spool_database import request_resync
from tests.unit.syft_adapter.network_fixture import JOB_FILES, OTHER_STUDY, STUDY


@pytest.fixture(autouse=True)
def archive_each_job(monkeypatch):
    for module in (orchestrator_endpoint, site_endpoint):
        monkeypatch.setattr(module, "ARCHIVE_BATCH_SIZE", 1)


def finish_job(network, orchestrator, site, name=STUDY):
    """Submit, finish and archive a job, and return it."""
    job = network.submit_job(orchestrator, site, name)
    site.endpoint.deposit_receipt(job, b"{}")
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_job_result(site.id, name) == JobResult("done", None, b"{}")
    orchestrator.endpoint.archive_jobs([(site.id, name)])
    return job


def test_archived_jobs_use_no_quota_and_no_working_files(network, monkeypatch):
    monkeypatch.setattr(spool, "MAX_SLOTS", 3)
    site, orchestrator = network.create_pair()
    names = [f"{index:064x}" for index in range(4)]
    for name in names:
        finish_job(network, orchestrator, site, name)
    assert [(job.name, job.status) for job in site.endpoint.get_jobs()] == [(name, "done") for name in names]
    for party in (site, orchestrator):
        assert not [path for path in party.directory.rglob("*") if path.name in names]


def test_archived_jobs_count_toward_the_total_quota(network, monkeypatch):
    site, orchestrator = network.create_pair()
    finish_job(network, orchestrator, site)
    monkeypatch.setattr(spool, "MAX_TOTAL_SLOTS", 2)
    orchestrator.endpoint.submit_job(site.id, OTHER_STUDY, JOB_FILES)
    network.exchange_until_idle()
    assert [job.name for job in site.endpoint.get_jobs()] == [STUDY]
    assert "quota" in site.read_rejection(orchestrator)


@pytest.mark.parametrize("restart", [False, True])
def test_revocation_of_an_archived_job_arrives_and_replays_are_ignored(network, restart):
    site, orchestrator = network.create_pair()
    job = finish_job(network, orchestrator, site)
    earlier_transfers = list(network.delivered)
    if restart:
        site.restart()
        orchestrator.restart()
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) is None
    site.endpoint.reject_job(job, "revoked: late")
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("rejected", "revoked: late", b"{}")
    orchestrator.endpoint.archive_jobs([(site.id, STUDY)])
    network.deliver_payloads(earlier_transfers)
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) is None
    assert [job.status for job in site.endpoint.get_jobs()] == ["rejected"]


def test_denied_job_can_be_approved_after_it_is_archived(network):
    site, orchestrator = network.create_pair()
    site.endpoint.reject_job(network.submit_job(orchestrator, site), "no")
    (job,) = site.endpoint.get_jobs()
    assert (job.files, job.status) == ({}, "rejected")
    site.endpoint.approve_job(job, STUDY)
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_job_result(site.id, STUDY).status == "approved"


@pytest.mark.parametrize("restored_role", ["site", "orchestrator"])
def test_restored_spool_gets_what_was_sent_after_the_backup(network, restored_role):
    site, orchestrator = network.create_pair()
    finish_job(network, orchestrator, site)
    job = network.submit_job(orchestrator, site, OTHER_STUDY)
    party, backup_directory = site if restored_role == "site" else orchestrator, network.root / "backup"
    backup_directory.mkdir()
    with (
        closing(sqlite3.connect(party.directory / "spool.db")) as source,
        closing(sqlite3.connect(backup_directory / "spool.db")) as backup,
    ):
        source.backup(backup)
    site.endpoint.approve_job(job, OTHER_STUDY)
    network.submit_job(orchestrator, site, "ef" * 32)
    request_resync(backup_directory)
    party.directory = backup_directory
    party.restart()
    network.exchange_until_idle()
    assert [job.name for job in site.endpoint.get_jobs()] == [STUDY, OTHER_STUDY, "ef" * 32]
    assert orchestrator.endpoint.get_job_result(site.id, OTHER_STUDY).status == "approved"
    assert site.endpoint.is_acknowledged and orchestrator.endpoint.is_acknowledged
