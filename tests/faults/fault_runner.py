"""Run one study under one fault and check the invariants afterward."""

import asyncio
import json
import os
import signal
import time
from dataclasses import asdict

import psutil

from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.study.bundle import Study, compute_sha256
from carpool_core.worker.host.fork_server_client import ForkServerClient
from tests.faults import party_process
from tests.faults.fault_cases import MAINTENANCE_ACTIONS, PACKET_FAULTS
from tests.faults.invalid_traffic import send_invalid_traffic
from tests.faults.maintenance import maintain_home, prepare_home
from tests.support.federation import build_fast_draft, read_log_entries

STEP_TIMEOUT_SECONDS = 12
LINK_DOWN_SECONDS = STEP_TIMEOUT_SECONDS + 2
STUDY_TIMEOUT_SECONDS = 180
EXPECTED_EXIT_CODES = {
    **{action: [-signal.SIGKILL] for action in ("kill party", "kill relay", *MAINTENANCE_ACTIONS)},
    "fill disk": [party_process.DISK_FULL_EXIT_CODE],
}


def build_initial_weights(draft, fork_server_socket):
    async def build_weights():
        fork_server = ForkServerClient.attach(os.dup(fork_server_socket.fileno()))
        try:
            return await draft.build_initial_weights(fork_server)
        finally:
            await fork_server.close()

    return asyncio.run(build_weights())


def submit_study(cluster, fork_server_socket, seed, round_count):
    training = {"rounds": round_count, "patience": round_count}
    draft = build_fast_draft(cluster.federation.table, cluster.federation.partition, seed=seed, training=training)
    weights = build_initial_weights(draft, fork_server_socket)
    return cluster.orchestrator.submit_study(Study(draft.code_file, draft.spec_file, compute_sha256(weights)), weights)


def run_study(cluster, store, on_poll, timeout=STUDY_TIMEOUT_SECONDS):
    """Run the study until it closes with all receipts, restarting exited processes and calling `on_poll`."""

    def is_finished():
        responses = store.load_responses().by_site.values()
        return (
            responses and all(response.receipt for response in responses) and store.load_run_state().phase == "closed"
        )

    cluster.start(cluster.orchestrator, party_process.run_orchestrator, store.digest, STEP_TIMEOUT_SECONDS)
    deadline = time.monotonic() + timeout
    try:
        while not is_finished():
            assert time.monotonic() < deadline, f"the study did not finish within {timeout=} s"
            cluster.restart_exited()
            on_poll()
            time.sleep(0.05)
    finally:
        cluster.stop(cluster.orchestrator)


def run_fault(cluster, fork_server_socket, fault):
    """Run a three-round study with `fault`; assert that the fault occurred and the invariants hold."""
    store = submit_study(cluster, fork_server_socket, fault.seed, round_count=3)
    dealer, *members = sorted(cluster.sites, key=lambda site: site.card.id)
    homes_by_party = {"orchestrator": cluster.orchestrator, "dealer": dealer, "site": members[fault.seed % 3]}
    faulty_party = homes_by_party[fault.party]
    if fault.action in ("cut link", "fill disk"):
        faulty_party = cluster.sites[0]
    nodes = list(cluster.nats.processes.values())
    target = str(faulty_party.root / "filler") if fault.action == "fill disk" else nodes[fault.seed % len(nodes)].pid
    if fault.action in MAINTENANCE_ACTIONS:
        target = str(backup_path := cluster.directory / "backup")
        prepare_home(faulty_party, fault.action)
        cluster.before_restart = lambda home: maintain_home(home, fault.action, backup_path, store.digest)
    trigger_path, trigger_times = cluster.trigger_directory / faulty_party.root.name, []
    affected_path = cluster.trigger_directory / "affected_packets"
    affected_path.unlink(missing_ok=True)  # an earlier case's packets must not count
    if fault.action in PACKET_FAULTS:
        (cluster.trigger_directory / "packet_fault").write_text(f"{fault.action} {fault.seed}")
    else:
        round_number = 1 if fault.action == "send invalid traffic" else fault.round
        fields = {"target": target, "round": round_number, "home": str(faulty_party.root)}
        trigger_path.write_text(json.dumps(asdict(fault) | fields))

    def on_poll():
        if not trigger_times and not trigger_path.exists():
            trigger_times.append(time.monotonic())
            if fault.action == "send invalid traffic":
                traffic_kind, _, sender = fault.kind.partition(" from ")
                recipients = [home.card for home in (cluster.orchestrator, *cluster.sites)]
                asyncio.run(
                    send_invalid_traffic(
                        cluster.invalid_senders[sender], recipients, store.digest, traffic_kind, fault.seed
                    )
                )
        if fault.action == "cut link" and trigger_times and time.monotonic() > trigger_times[0] + LINK_DOWN_SECONDS:
            cluster.restore_link()

    cluster.exit_codes.clear()
    run_study(cluster, store, on_poll)
    for _ in range(100):  # a fault on the last message can trigger just after the study ends
        if trigger_path.exists() or (fault.action in ("kill party", "kill relay") and not cluster.exit_codes):
            time.sleep(0.02)
            cluster.restart_exited()
            cluster.restart_relay()
    if fault.action in PACKET_FAULTS:
        (cluster.trigger_directory / "packet_fault").unlink()
        assert affected_path.exists(), "the fault never fired: no packet was affected"
    assert not trigger_path.exists(), f"the fault never fired: no {fault.message} reached phase={fault.phase}"
    if fault.action in ("send invalid traffic", "cut link"):
        assert trigger_times, "the fault never fired while the study ran"
    expected = EXPECTED_EXIT_CODES.get(fault.action, [])
    assert cluster.exit_codes == expected, f"exit_codes={cluster.exit_codes}, {expected=}"
    gaps = assert_invariants(cluster, store, round_count=3, max_lost_rounds=1).gaps
    assert [gap.party for gap in gaps if gap.lost] == [faulty_party.card.name] * (fault.action == "restore"), gaps


def assert_invariants(cluster, store, round_count, max_lost_rounds):
    """Assert the round counts, one shared model, built site models, no double share disclosure and a clean audit.

    Return the audit's result.
    """
    run = store.load_run_state()
    assert run.round_count == round_count, f"the study ran {run.round_count} rounds, expected {round_count}"
    started = [entry for entry in read_log_entries(cluster.orchestrator, "invited") if entry["study"] == store.digest]
    lost_count = sum(entry["data"]["work"] == "train" for entry in started) - round_count
    assert lost_count <= max_lost_rounds, f"{lost_count} rounds were lost"

    models = set()
    for site in cluster.sites:
        site_store = site.get_study_store(store.digest)
        assert site_store.load_receipt().state == run.state, f"{site.card.name} has a receipt for a different state"
        wait_for_site_model(site_store, run.state)
        models.add(next(site_store.directory.glob(f"states/round-*-{run.state}")).read_bytes())
        disclosures = {}
        for entry in read_log_entries(site, "unmasked"):
            seeds, keys = disclosures.setdefault((entry["study"], entry["data"]["round"]), (set(), set()))
            seeds.update(entry["data"]["seeds_of"])
            keys.update(entry["data"]["keys_of"])
        assert not any(seeds & keys for seeds, keys in disclosures.values()), "a site disclosed both shares of a peer"
    assert len(models) == 1, "the sites' models differ"
    result = verify_logs(cluster.homes_directory)
    assert result.ok, f"the audit failed: {result.findings[0]}"
    return result


def wait_for_site_model(site_store, state):
    """Wait for the model that the site builds from `state` in the background, also after its receipt."""
    deadline = time.monotonic() + STUDY_TIMEOUT_SECONDS / 3
    while site_store.load_progress().finalized_state != state or not site_store.model_path.exists():
        assert time.monotonic() < deadline, f"no model was built in {site_store.directory}"
        time.sleep(0.05)


def run_soak_test(cluster, fork_server_socket, round_count):
    """Assert that peak resource usage does not grow from the second fifth of the rounds to the last.

    Return a summary of both peaks.
    """
    store, peaks = submit_study(cluster, fork_server_socket, 0, round_count), ({}, {})

    def sample_usage():
        quintile = len(store.load_run_state().rounds) * 5 // round_count
        if quintile in (1, 4):
            parties = [psutil.Process(process.pid) for process, *_ in cluster.running.values()]
            usage = {
                "parties' memory, MB": sum(process.memory_full_info().uss for process in parties) / 1e6,
                "open files": sum(process.num_fds() for process in parties),
                "relay storage, MB": cluster.nats.count_stored_bytes() / 1e6,
            }
            peak = peaks[quintile == 4]
            peak.update({name: max(value, peak.get(name, 0)) for name, value in usage.items()})
        time.sleep(0.5)

    run_study(cluster, store, sample_usage, STUDY_TIMEOUT_SECONDS + 2 * round_count)
    assert_invariants(cluster, store, round_count, max_lost_rounds=0)
    early, late = peaks
    summary = "; ".join(f"{name}: {early[name]:.0f} then {late[name]:.0f}" for name in early)
    assert not cluster.exit_codes and all(late[name] <= 1.1 * early[name] + 5 for name in early), summary
    return summary
