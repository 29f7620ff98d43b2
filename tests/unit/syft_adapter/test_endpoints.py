"""The Syft endpoints, used as sites and orchestrators use them."""

import os
import random
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import example, given, settings, strategies

from carpool_core.errors import CarpoolError
from carpool_core.syft_adapter.keys import derive_public_bundle, generate_syft_keys
from carpool_core.syft_adapter.loader import JobResult, OrchestratorEndpoint, SiteEndpoint, SyftDatasetListing, SyftJob
from tests.unit.syft_adapter.network_fixture import JOB_FILES, MOCK_FILES, OTHER_STUDY, STUDY

APPROVAL = f"sha256:{STUDY}"
ROOT = Path(__file__).parents[3]


def test_each_step_from_listing_to_receipt_takes_one_delivery(network):
    site, orchestrator = network.add_party(SiteEndpoint), network.add_party(OrchestratorEndpoint)
    site.endpoint.publish_dataset("speed", "Loop detectors", MOCK_FILES)
    site.set_peers(orchestrator)
    orchestrator.set_peers(site)
    assert orchestrator.endpoint.get_peered_sites() == set()

    network.deliver_payloads(network.collect_payloads())
    assert orchestrator.endpoint.get_peered_sites() == {site.id}
    assert orchestrator.endpoint.get_listings() == [SyftDatasetListing(site.id, "speed", "Loop detectors", MOCK_FILES)]
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) is None

    orchestrator.endpoint.submit_job(site.id, STUDY, JOB_FILES)
    network.deliver_payloads(network.collect_payloads())
    (job,) = site.endpoint.get_jobs()
    assert job == SyftJob(STUDY, orchestrator.id, JOB_FILES, "pending")
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("pending", None, None)

    site.endpoint.approve_job(job, STUDY)
    network.deliver_payloads(network.collect_payloads())
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("approved", APPROVAL, None)

    site.endpoint.deposit_receipt(job, '{"à": 1}\r\n'.encode())
    network.deliver_payloads(network.collect_payloads())
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("done", APPROVAL, '{"à": 1}\r\n'.encode())
    assert site.endpoint.get_jobs()[0].status == "done"

    assert not site.endpoint.is_acknowledged
    network.deliver_payloads(network.collect_payloads())
    assert site.endpoint.is_acknowledged and orchestrator.endpoint.is_acknowledged
    assert network.collect_payloads(resend=True) == []
    assert site.read_rejection(orchestrator) is None and orchestrator.read_rejection(site) is None


@pytest.mark.parametrize("site_first", [True, False])
def test_peering_needs_no_resend_in_either_order(network, site_first):
    site, orchestrator = network.add_party(SiteEndpoint), network.add_party(OrchestratorEndpoint)
    first, second = (site, orchestrator) if site_first else (orchestrator, site)
    site.endpoint.publish_dataset("speed", "", MOCK_FILES)
    first.set_peers(second)
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_peered_sites() == set() and not first.endpoint.is_acknowledged
    second.set_peers(first)
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_peered_sites() == {site.id}
    assert len(orchestrator.endpoint.get_listings()) == 1
    assert network.submit_job(orchestrator, site).files == JOB_FILES


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("approve reject", JobResult("rejected", "no", None)),
        ("reject approve", JobResult("approved", APPROVAL, None)),
        ("approve deposit approve", JobResult("done", APPROVAL, b"{}")),
        ("approve deposit reject", JobResult("rejected", "no", b"{}")),
        ("approve reject deposit", JobResult("rejected", "no", b"{}")),
        ("approve deposit reject approve", JobResult("approved", APPROVAL, None)),
        ("approve deposit reject approve deposit", JobResult("done", APPROVAL, b"{}")),
    ],
)
def test_changed_decision_reaches_the_submitter_and_is_idempotent(network, steps, expected):
    site, orchestrator = network.create_pair()
    job = network.submit_job(orchestrator, site)
    for step in steps.split():
        method, argument = {
            "approve": (site.endpoint.approve_job, STUDY),
            "reject": (site.endpoint.reject_job, "no"),
            "deposit": (site.endpoint.deposit_receipt, b"{}"),
        }[step]
        method(job, argument)
        network.exchange_until_idle()
        method(job, argument)
        assert network.collect_payloads() == []
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == expected
    assert site.endpoint.get_jobs()[0].status == expected.status


def test_listings_are_replaced_withdrawn_and_sent_to_new_peers(network):
    site, orchestrator = network.create_pair()
    unsafe_name = "../Flow à v1"
    site.endpoint.publish_dataset("v1", "first", MOCK_FILES)
    site.endpoint.publish_dataset(unsafe_name, "*odd: [", MOCK_FILES)
    network.exchange_until_idle()
    site.endpoint.publish_dataset("v1", "first", MOCK_FILES)
    assert network.collect_payloads() == []
    site.endpoint.publish_dataset("v1", "second", MOCK_FILES)
    network.exchange_until_idle()
    assert [(listing.name, listing.summary) for listing in orchestrator.endpoint.get_listings()] == [
        (unsafe_name, "*odd: ["),
        ("v1", "second"),
    ]

    site.endpoint.publish_dataset("v1", "second", {"other.csv": b"1\r\n"})
    site.endpoint.withdraw_dataset(unsafe_name)
    site.endpoint.withdraw_dataset("never listed")
    new_peer = network.add_party(OrchestratorEndpoint)
    site.set_peers(orchestrator, new_peer)
    new_peer.set_peers(site)
    network.exchange_until_idle()
    expected = [SyftDatasetListing(site.id, "v1", "second", {"other.csv": b"1\r\n"})]
    assert orchestrator.endpoint.get_listings() == new_peer.endpoint.get_listings() == expected


def test_maximum_size_listing_job_and_receipt_are_delivered(network):
    site, orchestrator = network.create_pair()
    text = random.Random(0).randbytes(1 << 19).hex().encode()
    for name in "abcdefgh":
        site.endpoint.publish_dataset(name, "é" * 4000, {"a.csv": text})
    job = network.submit_job(orchestrator, site, files={"model.py": text})
    site.endpoint.deposit_receipt(job, b"\x01" * (256 << 10))
    site.endpoint.reject_job(job, "\U0001f697" * 9000)
    network.exchange_until_idle()
    assert [listing.mock for listing in orchestrator.endpoint.get_listings()] == [{"a.csv": text}] * 8
    assert job.files == {"model.py": text}
    expected = JobResult("rejected", "\U0001f697" * 4000, b"\x01" * (256 << 10))
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == expected


def test_untrusted_peer_is_ignored_and_resyncs_when_trusted_again(network):
    site, orchestrator = network.create_pair()
    site.endpoint.publish_dataset("speed", "", MOCK_FILES)
    job = network.submit_job(orchestrator, site)
    site.set_peers()
    site.endpoint.reject_job(job, "no longer trusted")
    site.endpoint.withdraw_dataset("speed")
    orchestrator.endpoint.submit_job(site.id, OTHER_STUDY, JOB_FILES)
    network.exchange_until_idle()
    assert site.endpoint.get_jobs() == [] and site.endpoint.collect_payloads(resend=True) == []

    site.set_peers(orchestrator)
    network.exchange_until_idle()
    assert [(job.name, job.status) for job in site.endpoint.get_jobs()] == [
        (STUDY, "rejected"),
        (OTHER_STUDY, "pending"),
    ]
    assert orchestrator.endpoint.get_job_result(site.id, STUDY).reason == "no longer trusted"
    assert orchestrator.endpoint.get_listings() == []


def test_orchestrator_resyncs_after_losing_its_directory(network):
    site, orchestrator = network.create_pair()
    site.endpoint.publish_dataset("speed", "", MOCK_FILES)
    site.endpoint.approve_job(network.submit_job(orchestrator, site), STUDY)
    network.exchange_until_idle()
    orchestrator.directory = network.root / "new"
    orchestrator.restart()
    network.exchange_until_idle()
    network.submit_job(orchestrator, site)
    assert len(orchestrator.endpoint.get_listings()) == 1
    assert orchestrator.endpoint.get_job_result(site.id, STUDY).status == "approved"


@pytest.mark.parametrize("seed", range(4))
def test_state_converges_despite_loss_duplicates_reordering_and_restarts(network, seed):
    rng = random.Random(seed)
    site, orchestrator = network.create_pair()
    job = network.submit_job(orchestrator, site)
    steps = [
        lambda: site.endpoint.publish_dataset("speed", "old", MOCK_FILES),
        lambda: site.endpoint.publish_dataset("gone", "", MOCK_FILES),
        lambda: site.endpoint.reject_job(job, "no"),
        lambda: orchestrator.endpoint.submit_job(site.id, OTHER_STUDY, JOB_FILES),
        lambda: site.endpoint.publish_dataset("speed", "new", MOCK_FILES),
        lambda: site.endpoint.approve_job(job, STUDY),
        lambda: site.endpoint.withdraw_dataset("gone"),
        lambda: site.endpoint.deposit_receipt(job, b"{}"),
    ]
    transfers = list(network.delivered)
    for step in steps:
        step()
        transfers += network.collect_payloads()
        network.deliver_payloads(rng.choices(transfers, k=2))
        if rng.random() < 0.3:
            rng.choice([site, orchestrator]).restart()
    network.exchange_until_idle(resend=True)
    network.deliver_payloads(rng.sample(transfers, len(transfers)))
    assert orchestrator.endpoint.get_listings() == [SyftDatasetListing(site.id, "speed", "new", MOCK_FILES)]
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("done", APPROVAL, b"{}")
    assert [job.status for job in site.endpoint.get_jobs()] == ["done", "pending"]
    assert site.endpoint.is_acknowledged and orchestrator.endpoint.is_acknowledged


def test_restart_ignores_syft_files_and_sends_nothing_new(network):
    site, orchestrator = network.create_pair()
    site.endpoint.publish_dataset("speed", "", MOCK_FILES)
    site.endpoint.deposit_receipt(network.submit_job(orchestrator, site), b"{}")
    network.exchange_until_idle()
    expected = (
        site.endpoint.get_jobs(),
        orchestrator.endpoint.get_listings(),
        orchestrator.endpoint.get_job_result(site.id, STUDY),
    )
    for party in (site, orchestrator):
        for file in filter(Path.is_file, (party.directory / "work").rglob("*")):
            file.write_bytes(b"{[half")
        party.restart()
    assert network.collect_payloads(resend=True) == []
    assert expected == (
        site.endpoint.get_jobs(),
        orchestrator.endpoint.get_listings(),
        orchestrator.endpoint.get_job_result(site.id, STUDY),
    )


_CRASH_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
from carpool_core.syft_adapter.loader import SiteEndpoint
directory, party, keys, peer, bundle, payload, write_count = sys.argv[1:]
endpoint = SiteEndpoint(Path(directory), party, bytes.fromhex(keys))
endpoint.set_peers({peer: bytes.fromhex(bundle)})
endpoint.receive(peer, bytes.fromhex(payload))
write_counter = itertools.count(1)
def kill_at_write(event, arguments):
    if event == "open" and "w" in str(arguments[1]) and next(write_counter) == int(write_count):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_at_write)
endpoint.reject_job(endpoint.get_jobs()[0], "no")
"""


@pytest.mark.parametrize(("write_count", "status"), [(3, "pending"), (8, "rejected")])
def test_site_killed_during_a_syft_write_loses_no_state(network, write_count, status):
    site, orchestrator = network.create_pair()
    orchestrator.endpoint.submit_job(site.id, STUDY, JOB_FILES)
    ((_, _, payload),) = network.collect_payloads()
    bundle = derive_public_bundle(orchestrator.keys, orchestrator.id)
    arguments = [site.directory, site.id, site.keys.hex(), orchestrator.id, bundle.hex(), payload.hex(), write_count]
    child = subprocess.run([sys.executable, "-c", _CRASH_SCRIPT, *map(str, arguments)], cwd=ROOT)
    assert child.returncode == -signal.SIGKILL
    site.restart()
    network.exchange_until_idle()
    assert site.endpoint.get_jobs() == [SyftJob(STUDY, orchestrator.id, JOB_FILES, status)]
    assert orchestrator.endpoint.get_job_result(site.id, STUDY).status == status


def test_endpoints_work_off_the_main_thread(network):
    def submit_job():
        site, orchestrator = network.create_pair()
        return network.submit_job(orchestrator, site).files

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(submit_job).result() == JOB_FILES


def test_orchestrator_directory_size_is_bounded(network):
    orchestrator, sites = (network.add_party(OrchestratorEndpoint), [network.add_party(SiteEndpoint) for _ in range(8)])
    orchestrator.set_peers(*sites)
    for site in sites:
        site.set_peers(orchestrator)
        site.endpoint.publish_dataset("speed", "", {"a.csv": os.urandom(10_000).hex().encode()})
        network.exchange_until_idle()
        site.endpoint.deposit_receipt(network.submit_job(orchestrator, site), b"{}")
    network.exchange_until_idle()
    assert {orchestrator.endpoint.get_job_result(site.id, STUDY).status for site in sites} == {"done"}
    assert sum(path.stat().st_size for path in orchestrator.directory.rglob("*")) < 750_000


def test_invalid_arguments_are_reported(network):
    site, orchestrator = network.create_pair()
    with pytest.raises(CarpoolError, match="not a peer"):
        orchestrator.endpoint.submit_job("f" * 32, STUDY, JOB_FILES)
    with pytest.raises(CarpoolError, match="digest"):
        orchestrator.endpoint.submit_job(site.id, "../study", JOB_FILES)
    with pytest.raises(CarpoolError, match="cannot be a file's name"):
        site.endpoint.publish_dataset("speed", "", {"../a.csv": b""})
    with pytest.raises(CarpoolError, match="receipt"):
        site.endpoint.deposit_receipt(network.submit_job(orchestrator, site), b" " * 300_000)


def test_newer_key_and_spool_versions_are_rejected(network):
    site = network.add_party(SiteEndpoint)
    with pytest.raises(CarpoolError, match="newer"):
        derive_public_bundle(b"\x02" + generate_syft_keys()[1:], site.id)
    with closing(sqlite3.connect(site.directory / "spool.db")) as spool:
        spool.execute("PRAGMA user_version = 3")
    with pytest.raises(CarpoolError, match="newer"):
        site.restart()


def test_keys_module_does_not_import_syft():
    code = "import sys, carpool_core.syft_adapter.keys; sys.exit('syft' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_arbitrary_text_round_trips_as_name_summary_and_reason(network):
    site, orchestrator = network.create_pair()
    job = network.submit_job(orchestrator, site)
    mock = {"state.yaml": b"{[not YAML"}

    @settings(derandomize=True, max_examples=12, deadline=None, database=None)
    @given(strategies.text())
    @example("null")
    @example(" a\r\n\x85\x00\u2028\ufeff: b ")
    def check_round_trip(text):
        site.endpoint.publish_dataset(text, text, mock)
        site.endpoint.reject_job(job, text)
        network.exchange_until_idle()
        assert orchestrator.endpoint.get_listings() == [SyftDatasetListing(site.id, text, text, mock)]
        assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("rejected", text, None)
        site.endpoint.withdraw_dataset(text)

    check_round_trip()
