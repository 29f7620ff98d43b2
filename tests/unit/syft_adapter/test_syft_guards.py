"""At least one test for each Syft pitfall listed in docs/syft.md."""

import getpass
import gzip
import io
import json
import random
import stat
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import msgpack
import pytest
import yaml
from syft.sync.events.file_change_event import FileChangeEvent, FileChangeEventsMessage
from syft.sync.messages.proposed_filechange import ProposedFileChange, ProposedFileChangesMessage
from syft.sync.utils.syftbox_utils import compress_data, uncompress_data

from carpool_core.errors import CarpoolError
from carpool_core.syft_adapter import spool
from carpool_core.syft_adapter.keys import derive_public_bundle, generate_syft_keys
from carpool_core.syft_adapter.loader import JobResult, OrchestratorEndpoint, SiteEndpoint
from carpool_core.syft_adapter.output_capture import capture_output
from carpool_core.syft_adapter.validation import compute_dataset_tag, get_job_directory
from tests.unit.syft_adapter.network_fixture import (
    JOB_FILES,
    MOCK_FILES,
    OTHER_STUDY,
    STUDY,
    build_payload,
    parse_slots,
)

JOB_CONFIG = f"canonical_name: JobSubmissionMetadata\nversion: '1'\nname: {STUDY}\nsubmitted_at: '2027-01-01'\n"


def build_job_message(sender, site, extra_files=(), *, claimed_sender=None, directory_owner=None, **fields):
    directory = get_job_directory("inbox", (directory_owner or sender).name, STUDY)
    files = {"config.yaml": JOB_CONFIG, "run.sh": "", "code/model.py": "forged", **dict(extra_files)}
    changes = [
        ProposedFileChange(path_in_datasite=Path(directory, path), content=text, datasite_email=site.name, **fields)
        for path, text in files.items()
    ]
    message = ProposedFileChangesMessage(sender_email=(claimed_sender or sender).name, proposed_file_changes=changes)
    return message.as_compressed_data()


def build_state_message(site, orchestrator, text, path="state.yaml"):
    path = Path(get_job_directory("review", orchestrator.name, STUDY), path)
    change = ProposedFileChange(path_in_datasite=path, content=text, datasite_email=site.name)
    return FileChangeEventsMessage(events=[FileChangeEvent.from_proposed_filechange(change)]).as_compressed_data()


def run_complete_study(network):
    site, orchestrator = network.create_pair()
    site.endpoint.publish_dataset("speed", "summary", MOCK_FILES)
    job = network.submit_job(orchestrator, site)
    site.endpoint.approve_job(job, STUDY)
    site.endpoint.deposit_receipt(job, b"{}")
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_job_result(site.id, STUDY).status == "done"
    return site, orchestrator


def decrypt_delivered_slots(network):
    """Return (recipient, key, plaintext) for every delivered slot."""
    return [
        (recipient, key, uncompress_data(recipient.decrypt(sender, value)))
        for sender, recipient, payload in network.delivered
        for key, value in parse_slots(payload).items()
    ]


def create_site_with_two_orchestrators(network):
    site, honest = network.create_pair()
    other_party = network.add_party(OrchestratorEndpoint)
    site.set_peers(honest, other_party)
    other_party.set_peers(site)
    network.exchange_until_idle()
    return site, honest, other_party


def test_every_slot_kind_is_encrypted(network):
    run_complete_study(network)
    kinds = {key.partition("/")[0] for _, key, _ in decrypt_delivered_slots(network)}
    assert kinds == {"hello", "dataset", "job", "state", "receipt"}


def test_plaintext_slot_is_rejected(network):
    site, orchestrator = network.create_pair()
    message = build_job_message(orchestrator, site)
    site.endpoint.receive(orchestrator.id, build_payload(f"job/{STUDY}", message))
    assert site.endpoint.get_jobs() == []
    orchestrator.inject_slot(site, f"job/{STUDY}", message)
    assert site.endpoint.get_jobs()[0].files == {"model.py": b"forged"}


def test_untrusted_party_gets_no_response_and_is_not_stored(network):
    site, _ = run_complete_study(network)
    untrusted = network.add_party(OrchestratorEndpoint)
    untrusted.set_peers(site)
    network.exchange_until_idle()
    untrusted.inject_slot(site, f"job/{STUDY}", build_job_message(untrusted, site))
    assert site.endpoint.collect_payloads(resend=True) == [] and untrusted.endpoint.get_peered_sites() == set()
    assert not list(site.directory.rglob(f"*{untrusted.id}*"))
    assert not any(untrusted.id.encode() in file.read_bytes() for file in site.directory.glob("spool.db*"))


def test_keys_that_differ_from_the_card_are_rejected(network):
    site, orchestrator = network.create_pair()
    orchestrator.keys = generate_syft_keys()
    orchestrator.restart()
    orchestrator.inject_slot(site, f"job/{STUDY}", build_job_message(orchestrator, site))
    network.exchange_until_idle()
    assert site.endpoint.get_jobs() == [] and orchestrator.endpoint.get_peered_sites() == set()
    site.set_peers(orchestrator)
    network.exchange_until_idle()
    assert network.submit_job(orchestrator, site).files == JOB_FILES


@pytest.mark.parametrize("bundle", [b"", b"\x01" + bytes(224), b"\x01" + b"x" * 224, b"\x02" + b"x" * 999])
def test_invalid_key_bundle_does_not_block_other_peers(network, bundle):
    site, orchestrator = network.create_pair()
    site.endpoint.set_peers(
        {"f" * 32: bundle, orchestrator.id: derive_public_bundle(orchestrator.keys, orchestrator.id)}
    )
    assert network.submit_job(orchestrator, site).files == JOB_FILES


def test_endpoint_directory_is_private_and_contains_no_private_key(network):
    for party in run_complete_study(network):
        assert stat.S_IMODE(party.directory.stat().st_mode) == 0o700
        files = list(filter(Path.is_file, party.directory.rglob("*")))
        assert files and not any(b"keys_jwk" in file.read_bytes() for file in files)
    assert {path.name for path in network.root.iterdir()} == set(network.parties)


def test_modified_ciphertext_is_rejected(network):
    site, orchestrator = network.create_pair()
    value = bytearray(orchestrator.encrypt(site, build_job_message(orchestrator, site)))
    value[-30] ^= 1
    site.endpoint.receive(orchestrator.id, build_payload(f"job/{STUDY}", bytes(value)))
    assert site.endpoint.get_jobs() == [] and site.read_rejection(orchestrator)


def test_replayed_approval_does_not_undo_a_revocation(network):
    site, orchestrator = network.create_pair()
    job = network.submit_job(orchestrator, site)
    site.endpoint.approve_job(job, STUDY)
    network.exchange_until_idle()
    recorded = list(network.delivered)
    site.endpoint.reject_job(job, "revoked")
    network.exchange_until_idle()
    orchestrator.restart()
    network.deliver_payloads(recorded)
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("rejected", "revoked", None)


def test_orchestrator_cannot_impersonate_another(network):
    site, honest, other_party = create_site_with_two_orchestrators(network)
    for forged_fields in (
        {"claimed_sender": honest},
        {"claimed_sender": site},
        {"directory_owner": honest},
        {"claimed_sender": honest, "directory_owner": honest},
    ):
        other_party.inject_slot(site, f"job/{STUDY}", build_job_message(other_party, site, **forged_fields))
    assert site.endpoint.get_jobs() == [] and not list(site.directory.rglob("model.py"))
    assert network.submit_job(honest, site).files == JOB_FILES


def test_jobs_of_different_orchestrators_are_isolated(network):
    site, honest, other_party = create_site_with_two_orchestrators(network)
    site.endpoint.deposit_receipt(network.submit_job(honest, site), b'"for the honest one"')
    site.endpoint.reject_job(network.submit_job(other_party, site, files={"model.py": b"other"}), "no")
    network.exchange_until_idle()
    assert [(job.files, job.status) for job in site.endpoint.get_jobs()] == [
        (JOB_FILES, "done"),
        ({"model.py": b"other"}, "rejected"),
    ]
    received = b"".join(text for recipient, _, text in decrypt_delivered_slots(network) if recipient is other_party)
    assert b"rejected" in received and honest.id.encode() not in received and b"honest" not in received


@pytest.mark.parametrize(
    "extra_files",
    [
        {"../../../../review/planted": "x"},
        {"code/../../planted": "x"},
        {"code/deeper/planted": "x"},
        {"planted": "x"},
        {"code/syft.pub.yaml": "rules: []"},
        {"code/MODEL.py": "x"},
        {"code/planted": b"\xff"},
        {"code/planted": "x" * (1 << 20)},
        {f"code/planted{index}": "" for index in range(32)},
        {"config.yaml": JOB_CONFIG + "headers: {a: &a [1], b: [*a, *a]}"},
        {"config.yaml": JOB_CONFIG + "headers: " + "[" * 50_000},
        {"config.yaml": "!!python/object:pathlib.Path {}"},
    ],
    ids=lambda extra_files: next(iter(extra_files)),
)
def test_job_with_invalid_paths_or_files_is_rejected(network, extra_files):
    site, orchestrator = network.create_pair()
    orchestrator.inject_slot(site, f"job/{STUDY}", build_job_message(orchestrator, site, extra_files))
    assert site.endpoint.get_jobs() == [] and site.read_rejection(orchestrator)
    assert not list(network.root.rglob("planted*")) and not list(network.root.rglob("model.py"))


def test_site_can_write_only_its_own_job_state(network):
    site, orchestrator = network.create_pair()
    other_party = network.add_party(SiteEndpoint)
    other_party.set_peers(orchestrator)
    orchestrator.set_peers(site, other_party)
    network.exchange_until_idle()
    for party in (site, other_party):
        network.submit_job(orchestrator, party)
    approved = "canonical_name: JobState\nversion: '1'\nstatus: approved\n"
    other_party.inject_slot(orchestrator, f"state/{STUDY}", build_state_message(site, orchestrator, approved))
    other_party.inject_slot(
        orchestrator, f"state/{STUDY}", build_state_message(other_party, orchestrator, approved, "../planted")
    )
    other_party.inject_slot(
        orchestrator, f"state/{STUDY}", build_state_message(other_party, orchestrator, "status: running")
    )
    assert {orchestrator.endpoint.get_job_result(party.id, STUDY).status for party in (site, other_party)} == {
        "pending"
    }
    other_party.inject_slot(orchestrator, f"state/{STUDY}", build_state_message(other_party, orchestrator, approved))
    assert [orchestrator.endpoint.get_job_result(party.id, STUDY).status for party in (site, other_party)] == [
        "pending",
        "approved",
    ]


def test_listing_cannot_read_or_write_orchestrator_files(network):
    site, orchestrator = network.create_pair()
    site.endpoint.publish_dataset("speed", "", MOCK_FILES)
    network.exchange_until_idle()
    key = f"dataset/{compute_dataset_tag('speed')}"
    files = next(msgpack.unpackb(text) for _, slot_key, text in decrypt_delivered_slots(network) if slot_key == key)
    metadata = yaml.safe_load(files["dataset.yaml"]) | {"summary": "pointing"}
    metadata["mock_files_urls"] = [f"syft://{site.name}/../../../spool.db"]
    files["dataset.yaml"] = yaml.safe_dump(metadata).encode()
    site.inject_slot(orchestrator, key, compress_data(msgpack.packb(files)))
    site.inject_slot(orchestrator, key, compress_data(msgpack.packb(files | {"../planted": b""})))
    site.inject_slot(orchestrator, "dataset/../../planted", compress_data(msgpack.packb(files)))
    assert [(listing.summary, listing.mock) for listing in orchestrator.endpoint.get_listings()] == [
        ("pointing", MOCK_FILES)
    ]
    assert "invalid dataset tag" in orchestrator.read_rejection(site)


def test_malformed_payloads_do_not_block_later_jobs(network):
    site, orchestrator = network.create_pair()
    rng, key = random.Random(0), f"job/{STUDY}"
    valid_value = orchestrator.encrypt(site, build_job_message(orchestrator, site))
    payloads = [b"", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", bytes(5 << 20), msgpack.packb((2, [], []))]
    payloads += [msgpack.packb((1, [([], 1)], [])), msgpack.packb((1, [], [(key, 1 << 63, valid_value)]))]
    payloads += [build_payload(key, valid_value[:length]) for length in (*range(24), 4100, 4170, len(valid_value) - 1)]
    payloads += [
        build_payload(key, valid_value[:offset] + b"\xfe" + valid_value[offset + 1 :]) for offset in range(0, 400, 3)
    ]
    payloads += [build_payload(wrong_key, valid_value) for wrong_key in ("", "hello", "job/..", f"state/{STUDY}")]
    for content in (b"x", rng.randbytes(99), gzip.compress(b"x"), compress_data(b"[" * 9999), compress_data(b"{}")):
        payloads.append(build_payload(key, orchestrator.encrypt(site, content)))
    for payload in payloads:
        site.endpoint.receive(orchestrator.id, payload)
        site.endpoint.sync()
    assert site.endpoint.get_jobs() == []
    assert network.submit_job(orchestrator, site).files == JOB_FILES


def test_compression_bombs_are_not_unpacked(network):
    site, orchestrator = network.create_pair()
    orchestrator.inject_slot(site, f"job/{STUDY}", gzip.compress(bytes(1 << 20)) * 2000)
    assert "unpacked archive exceeds" in site.read_rejection(orchestrator)

    sparse, archive = tarfile.TarInfo("proposed_file_changes.json"), io.BytesIO()
    sparse.pax_headers = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(1 << 30)}
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(sparse, io.BytesIO())
    orchestrator.inject_slot(site, f"job/{STUDY}", archive.getvalue())
    assert "not a regular file" in site.read_rejection(orchestrator)


def test_slot_over_the_peer_quota_is_rejected(network, monkeypatch):
    monkeypatch.setattr(spool, "MAX_STORED_BYTES", 200_000)
    site, orchestrator = network.create_pair()
    for name in (STUDY, OTHER_STUDY):
        orchestrator.endpoint.submit_job(site.id, name, {"model.py": b" " * 100_000})
        network.exchange_until_idle()
    assert [job.name for job in site.endpoint.get_jobs()] == [STUDY]
    assert "quota" in site.read_rejection(orchestrator)


def test_submitted_job_is_immutable(network):
    site, orchestrator = network.create_pair()
    site.endpoint.approve_job(network.submit_job(orchestrator, site), STUDY)
    orchestrator.endpoint.submit_job(site.id, STUDY, {"model.py": b"modified"})
    orchestrator.inject_slot(site, f"job/{STUDY}", build_job_message(orchestrator, site))
    assert "cannot be changed" in site.read_rejection(orchestrator)
    (model_path,) = site.directory.rglob("model.py")
    assert model_path.read_bytes() == JOB_FILES["model.py"]
    model_path.write_bytes(b"edited in Syft's directory")
    assert site.endpoint.get_jobs()[0].files == JOB_FILES
    site.restart()
    assert [(job.files, job.status) for job in site.endpoint.get_jobs()] == [(JOB_FILES, "approved")]


def test_syft_never_runs_a_job(network):
    site, orchestrator = network.create_pair()
    script = f"touch {network.root}/ran"
    orchestrator.inject_slot(site, f"job/{STUDY}", build_job_message(orchestrator, site, {"run.sh": script}))
    site.endpoint.approve_job(site.endpoint.get_jobs()[0], STUDY)
    network.exchange_until_idle()
    with pytest.raises(ValueError, match="runner is not configured"):
        site.endpoint._client.process_approved_jobs()
    assert not (network.root / "ran").exists()


def test_only_state_and_receipt_are_sent_from_a_job_directory(network):
    site, orchestrator = network.create_pair()
    job = network.submit_job(orchestrator, site)
    site.endpoint.approve_job(job, STUDY)
    (state_path,) = site.directory.rglob("state.yaml")
    (model_path,) = site.directory.rglob("model.py")
    (state_path.parent / "outputs").mkdir()
    for path in (
        state_path.with_name("stdout.txt"),
        state_path.parent / "outputs/scratch",
        model_path.with_name("scratch"),
    ):
        path.write_text("a planted reading")
    site.endpoint.deposit_receipt(job, b"{}")
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_job_result(site.id, STUDY).receipt == b"{}"
    assert not any(b"planted" in text for _, _, text in decrypt_delivered_slots(network))


def test_private_dataset_is_a_placeholder_and_cannot_be_uploaded(network):
    site, _ = run_complete_study(network)
    (private_directory,) = site.directory.glob("work/box/*/private/syft_datasets/*")
    assert {file.name for file in private_directory.iterdir()} == {
        "README.txt",
        "private_metadata.yaml",
        "syft.pub.yaml",
    }
    assert not any(b"README" in text for _, _, text in decrypt_delivered_slots(network))
    readme = private_directory / "README.txt"
    with pytest.raises(PermissionError):
        site.endpoint._client.create_dataset("other", readme, readme, upload_private=True, sync=False)


def test_listings_are_owned_by_the_syft_name_of_the_site(network):
    site, orchestrator = run_complete_study(network)
    assert [dataset.owner for dataset in site.endpoint._client.datasets.get_all()] == [f"{site.id}@carpool.invalid"]
    assert [listing.site for listing in orchestrator.endpoint.get_listings()] == [site.id]


def test_unsent_rejection_survives_a_restart(network):
    site, orchestrator = network.create_pair()
    job = network.submit_job(orchestrator, site)
    site.endpoint.approve_job(job, STUDY)
    network.exchange_until_idle()
    site.endpoint.reject_job(job, "revoked")
    site.restart()
    assert [job.status for job in site.endpoint._client.jobs] == ["rejected"]
    network.exchange_until_idle()
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) == JobResult("rejected", "revoked", None)


@pytest.mark.parametrize(("weights", "cause"), [(b"\xff\x00", "not UTF-8"), (b"0" * (1 << 20), "exceed")], ids="ab")
def test_binary_or_oversized_job_files_are_rejected(network, weights, cause):
    site, orchestrator = network.create_pair()
    with pytest.raises(CarpoolError, match=cause):
        orchestrator.endpoint.submit_job(site.id, STUDY, JOB_FILES | {"start.safetensors": weights})
    assert orchestrator.endpoint.get_job_result(site.id, STUDY) is None


def test_job_files_are_delivered_byte_for_byte(network):
    site, orchestrator = network.create_pair()
    files = {"model.py": "\ufeff# é\r\nx = 1\r".encode(), "study.toml": b""}
    assert network.submit_job(orchestrator, site, files=files).files == files


def test_payloads_contain_no_local_paths_or_user_names(network):
    run_complete_study(network)
    transmitted = b"\n".join(text for _, _, text in decrypt_delivered_slots(network))
    for sender, recipient, payload in network.delivered:
        for value in parse_slots(payload).values():
            transmitted += gzip.decompress(recipient.decrypt(sender, value))[:512]  # the archive's header
    assert b"synthetic" in transmitted
    for private_text in (str(network.root), network.root.name, sys.prefix, f"/{getpass.getuser()}"):
        assert private_text.encode() not in transmitted


def test_syft_neither_prints_nor_prompts():
    code = """
import sys, tempfile, pathlib
from tests.unit.syft_adapter.network_fixture import *
with tempfile.TemporaryDirectory() as root:
    network = SyftNetworkFixture(pathlib.Path(root))
    site, orchestrator = network.create_pair()
    site.endpoint.publish_dataset("speed", "", MOCK_FILES)
    site.endpoint.withdraw_dataset("speed")
    job = network.submit_job(orchestrator, site, files={"model.py": b"import syft; syft.resolve_dataset_file_path"})
    site.endpoint.approve_job(job, STUDY)
    site.endpoint.deposit_receipt(job, b"{}")
    site.endpoint.reject_job(job, "no")
    site.endpoint.receive(orchestrator.id, b"malformed")
    network.exchange_until_idle()
    print(orchestrator.endpoint.get_job_result(site.id, STUDY).status)
"""
    root = Path(__file__).parents[3]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, stdin=subprocess.DEVNULL, capture_output=True)
    assert (result.stdout, result.stderr) == (b"rejected\n", b"")


def test_capture_output_does_not_capture_other_threads(capsys):
    capture_started, printed = threading.Event(), threading.Event()

    def print_while_capturing():
        with capture_output():
            capture_started.set()
            printed.wait()
            print("Syft")
            print("Syft", file=sys.stderr)

    streams, thread = (sys.stdout, sys.stderr), threading.Thread(target=print_while_capturing)
    thread.start()
    capture_started.wait()
    print("result", flush=True)
    print("progress", file=sys.stderr)
    printed.set()
    thread.join()
    assert capsys.readouterr() == ("result\n", "progress\n")
    assert (sys.stdout, sys.stderr) == streams


def test_endpoint_stores_no_history_and_does_not_call_syft_when_idle(network):
    site, orchestrator = network.create_pair()

    def publish_repeatedly(repeat_count):
        for _ in range(repeat_count):
            site.endpoint.publish_dataset("speed", "", {"a.csv": random.randbytes(20_000).hex().encode()})
            network.exchange_until_idle()
        return sum(path.stat().st_size for path in network.root.rglob("*"))

    size = publish_repeatedly(4)
    assert publish_repeatedly(12) < size + 150_000  # a history of 12 listings would take 480 kB per party
    for party in (site, orchestrator):
        party.endpoint._client = object()  # any call on it would raise
        party.endpoint.sync()


def test_validated_job_that_syft_rejects_does_not_block_later_jobs(network):
    site, orchestrator = network.create_pair()
    unreadable = {"config.yaml": JOB_CONFIG.replace("version: '1'", "version: '99'")}
    orchestrator.inject_slot(site, f"job/{STUDY}", build_job_message(orchestrator, site, unreadable))
    site.restart()
    site.endpoint.approve_job(network.submit_job(orchestrator, site, OTHER_STUDY), OTHER_STUDY)
    network.exchange_until_idle()
    assert [job.name for job in site.endpoint.get_jobs()] == [OTHER_STUDY]
    assert orchestrator.endpoint.get_job_result(site.id, OTHER_STUDY).status == "approved"


def test_hello_needs_a_compatible_version_and_its_install_source_is_ignored(network):
    site, orchestrator = network.create_pair()
    hello = next(json.loads(text) for _, key, text in decrypt_delivered_slots(network) if key == "hello")
    assert "syft_client_install_source" not in hello
    site.inject_slot(
        orchestrator, "hello", compress_data(json.dumps(hello | {"syft_client_version": "9.0.0"}).encode())
    )
    assert (
        orchestrator.endpoint.get_peered_sites() == set()
        and "version is incompatible" in orchestrator.read_rejection(site)
    )

    forged_hello = hello | {"syft_client_install_source": "planted"}
    site.inject_slot(orchestrator, "hello", compress_data(json.dumps(forged_hello).encode()))
    network.submit_job(orchestrator, site)
    assert not any(b"planted" in file.read_bytes() for file in site.directory.glob("work/**/v1/*/*.*"))
