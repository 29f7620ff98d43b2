"""Promises 5 and 7, and fault tolerance: altered messages, and parties that disconnect or restart."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from carpool.simulation.local_federation import LocalFederation
from carpool_auditor.cross_checks.verifier import verify_logs
from carpool_core.secure_aggregation.hazmat.bfv import CiphertextAccumulator
from carpool_core.secure_aggregation.hazmat.ephemeral_keys import EphemeralKey
from carpool_core.secure_aggregation.messages import (
    ConsistencyCheckRequest,
    ConsistencyCheckResponse,
    MaskedInputRequest,
    MaskedInputResponse,
    ShareKeysRequest,
    ShareKeysResponse,
    UnmaskRequest,
    UnmaskResponse,
)
from carpool_core.study.messages import (
    AggregateNotification,
    AggregateReport,
    CloseRequest,
    FinalizeRequest,
    StateRequest,
    StateResponse,
)
from carpool_core.timeseries.storage.store import ErasureFilter
from carpool_core.transport.messages import Refusal
from carpool_datasite.approval import decisions
from carpool_datasite.data import operations
from carpool_datasite.protocol.checkpoints import CheckpointStore
from carpool_datasite.protocol.state_transfer import handle_state_request
from carpool_datasite.protocol.study_context import StudyContext
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.job_supervisor import load_activity
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.federation import FederationFixture, read_log_entries, wait_until
from tests.support.relay_interceptor import RelayInterceptor, build_one_shot_rule

SHORT_TIMEOUT_SECONDS = 5  # for tests that wait until it expires


async def test_tampered_aggregate_is_not_applied(federation, monkeypatch):
    original, calls = CiphertextAccumulator.subtract_masks, []

    def corrupt_second_sum(total, masks):
        calls.append(masks)
        masks[0] += len(calls) == 2
        return original(total, masks)

    monkeypatch.setattr(CiphertextAccumulator, "subtract_masks", corrupt_second_sum)
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store)

    assert interceptor.get_refusal_codes() == {"BAD_SUM"}
    for site in federation.sites:
        assert [entry["data"]["round"] for entry in read_log_entries(site, "applied")] == [1, 4, 5], "3 was announced"
        assert len({entry["data"]["key_hash"] for entry in read_log_entries(site, "joined")}) == 2
    assert federation.get_finalized_states(store) == [run_state.state] * 4


async def test_inconsistent_cohorts_prevent_upload(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=5)
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        selection = {"strategy": "all", "min_cohort_size": 3}
        store = await federation.submit_and_approve(training={"rounds": 1}, selection=selection)
        encrypt, (alder, *_, elm) = (
            federation.connection.messenger.encrypt_message,
            (site.card.id for site in federation.sites),
        )

        def encrypt_inconsistently(recipient, study, message):
            if isinstance(message, ShareKeysRequest) and (recipient, message.round) == (alder, 1):
                message = message.replace(cohort=tuple(site for site in message.cohort if site != elm))
            if isinstance(message, MaskedInputRequest) and message.round == 1:
                shares = interceptor.filter_packets(ShareKeysResponse, "alder")[0].message
                peer = message.peers[elm].replace(round_key=shares.round_key, signature=shares.signature)
                message = message.replace(peers=message.peers | {alder: peer})
            return encrypt(recipient, study, message)

        federation.connection.messenger.encrypt_message = encrypt_inconsistently
        run_state = await federation.run_study(store, SHORT_TIMEOUT_SECONDS)

    assert 1 in {packet.message.round for packet in interceptor.filter_packets(MaskedInputRequest)}
    assert 1 not in {packet.message.round for packet in interceptor.filter_packets(MaskedInputResponse)}
    assert len(run_state.rounds) == 1


async def test_packet_faults_do_not_change_final_weights(federation, tmp_path, fork_server_fd):
    async with federation.serve():
        await federation.run_study(await federation.submit_and_approve())

    rng, delayed, fault_counts = random.Random(0), {}, Counter()

    def inject_fault(packet):
        fault = rng.choices(["none", "lose", "repeat", "delay", "corrupt", "replay"], [20, 1, 3, 1, 1, 3])[0]
        fault_counts[fault] += 1
        due_packets = delayed.pop(packet.recipient, [])
        history = [
            captured.packet
            for captured in interceptor.packets
            if captured.recipient == packet.recipient and captured.message_type is not Refusal
        ]
        if fault == "delay":
            delayed[packet.recipient] = [packet.packet]
        return {
            "none": [packet.packet],
            "repeat": [packet.packet] * 2,
            "corrupt": [packet.packet[:-1] + bytes([packet.packet[-1] ^ 1])],
            "replay": [rng.choice(history or [packet.packet]), packet.packet],
        }.get(fault, []) + due_packets

    (tmp_path / "again").mkdir()
    faulty = FederationFixture.build(tmp_path / "again", fork_server_fd)
    interceptor = RelayInterceptor(faulty)
    async with faulty.with_connector(interceptor.connect).serve() as faulty:
        store = await faulty.submit_and_approve()
        interceptor.rule = inject_fault
        runner = StudyRunner(faulty.connection, store, 60)
        runner.dispatcher.resend_seconds = 0.1
        await runner.run_study()

    assert len(fault_counts) == 6
    assert faulty.get_finalized_states(store) == [store.load_run_state().state] * 4
    # The digests differ, because each has its epoch's salt.
    expected, actual = (CheckpointStore(each.sites[0].list_study_stores()[0]).latest for each in (federation, faulty))
    assert np.array_equal(actual.state.weights, expected.state.weights)


@pytest.mark.usefixtures("separate_unmask_step")
@pytest.mark.parametrize(
    "dropped_type", [ShareKeysResponse, MaskedInputResponse, ConsistencyCheckResponse, UnmaskResponse, AggregateReport]
)
async def test_unresponsive_site_costs_one_timeout_and_no_round(federation, dropped_type):
    dropped = []

    def drop_packets(packet):
        if packet.sender == "alder" and (dropped or packet.message_type is dropped_type):
            dropped.append(packet)
            return []
        return None

    async with federation.with_connector(RelayInterceptor(federation, drop_packets).connect).serve() as federation:
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store, SHORT_TIMEOUT_SECONDS)

    assert [result.number for result in run_state.rounds] == [1, 2, 3]
    assert [result.survivors for result in run_state.rounds] == [
        3 if dropped_type in (ShareKeysResponse, MaskedInputResponse) else 4,
        3,
        3,
    ]
    assert len(read_log_entries(federation.orchestrator, "missed")) == 1
    assert federation.get_finalized_states(store)[1:] == [run_state.state] * 3


async def test_site_that_never_uploads_costs_one_timeout(federation):
    interceptor = RelayInterceptor(
        federation,
        lambda packet: [] if (packet.sender, packet.message_type) == ("alder", MaskedInputResponse) else None,
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        run_state = await federation.run_study(
            await federation.submit_and_approve(training={"rounds": 8}), SHORT_TIMEOUT_SECONDS
        )

    requested_rounds = [
        packet.message.round for packet in interceptor.filter_packets(MaskedInputRequest) if packet.recipient == "alder"
    ]
    timed_out_rounds = [number for number, request_count in Counter(requested_rounds).items() if request_count > 4]
    assert len(set(requested_rounds)) > 1, "the site must be invited to a later round"
    assert timed_out_rounds == [1]
    assert len(run_state.rounds) == 8


@pytest.mark.usefixtures("separate_unmask_step")
@pytest.mark.parametrize(
    "message_type",
    [MaskedInputRequest, ConsistencyCheckRequest, UnmaskRequest, AggregateNotification, FinalizeRequest, CloseRequest],
)
async def test_restarted_site_skips_round_and_gets_final_model(federation, message_type):
    site, restarts = federation.sites[0], []

    async def restart_site():
        await federation.stop_site(site)
        federation.start_site(site)

    interceptor = RelayInterceptor(
        federation,
        build_one_shot_rule(message_type, "alder", lambda: restarts.append(asyncio.create_task(restart_site()))),
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store, 18)

    assert restarts
    # If the restart shows only after round 2 was announced, that number is not used.
    assert [result.number for result in run_state.rounds] in ([1, 2, 3], [1, 3, 4])
    assert federation.get_finalized_states(store) == [run_state.state] * 4
    assert (
        len(
            {
                packet.plaintext
                for packet in interceptor.filter_packets(ShareKeysResponse, "alder")
                if packet.message.round == 1
            }
        )
        == 1
    )


@pytest.mark.usefixtures("separate_unmask_step")
@pytest.mark.parametrize(
    ("message_type", "expected_numbers"),
    [(MaskedInputRequest, [1, 3, 4]), (UnmaskRequest, [1, 3, 4]), (AggregateNotification, [1, 4, 5])],
)
async def test_orchestrator_restart_loses_at_most_one_round(federation, message_type, expected_numbers):
    interceptor = RelayInterceptor(
        federation, build_one_shot_rule(message_type, "cedar", lambda: first_task.cancel(), round=2)
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        first_task = asyncio.create_task(federation.run_study(store))
        await asyncio.wait([first_task])
        assert first_task.cancelled()
        run_state = await federation.run_study(store)

    assert [result.number for result in run_state.rounds] == expected_numbers
    assert federation.get_finalized_states(store) == [run_state.state] * 4


async def test_study_reports_missing_sites_and_resumes(federation):
    async with federation.serve():
        store = await federation.submit_and_approve(approvers=federation.sites[:3])
        await federation.stop_site(federation.sites[2])
        run_task = asyncio.create_task(federation.run_study(store, SHORT_TIMEOUT_SECONDS))
        await wait_until(lambda: load_activity(store).description == "waiting for more sites")
        assert load_activity(store).waiting_for == {
            "cedar": "it does not answer",
            "dogwood": "it has not granted this study, or has revoked it",
        }
        federation.start_site(federation.sites[2])
        assert len((await run_task).rounds) == 3
    assert federation.sites[3].get_study_store(store.digest).get_status() == "withdrawn"


async def test_late_site_joins_and_fetches_state_from_peer(federation):
    late_site = federation.sites[3]
    interceptor = RelayInterceptor(
        federation,
        build_one_shot_rule(ShareKeysRequest, "alder", lambda: decisions.approve_study(late_site, "trial"), round=3),
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(
            approvers=federation.sites[:3], training={"rounds": 1000, "patience": 1000}
        )
        run_task = asyncio.create_task(federation.run_study(store))
        await wait_until(lambda: (rounds := store.load_run_state().rounds) and rounds[-1].survivors == 4)
        run_task.cancel()
        await asyncio.wait([run_task])
        await StudyRunner(federation.connection, store, 60).close_study()

    assert store.load_run_state().rounds[0].survivors == 3
    assert {packet.sender for packet in interceptor.filter_packets(StateResponse) if packet.recipient == "dogwood"} <= {
        "alder",
        "birch",
        "cedar",
    }
    assert federation.get_finalized_states(store) == [store.load_run_state().state] * 4
    assert store.load_run_state().ending == "the orchestrator closed it"


async def test_offline_site_gets_final_model_on_reconnect(federation):
    offline_site, stop_tasks = federation.sites[0], []
    interceptor = RelayInterceptor(
        federation,
        build_one_shot_rule(
            ShareKeysRequest,
            "alder",
            lambda: stop_tasks.append(asyncio.create_task(federation.stop_site(offline_site))),
            round=2,
        ),
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve(training={"rounds": 6})
        run_state = await federation.run_study(store, SHORT_TIMEOUT_SECONDS)
        assert federation.get_finalized_states(store)[0] is None
        federation.start_site(offline_site)
        await wait_until(lambda: store.load_responses().by_site[offline_site.card.id].receipt)

    assert federation.get_finalized_states(store) == [run_state.state] * 4


async def test_untrusted_site_gets_no_later_key_or_state(federation):
    *members, untrusted_site = federation.sites

    def untrust_site():
        for site in members:
            site.trusted.remove_card("dogwood")

    interceptor = RelayInterceptor(federation, build_one_shot_rule(ShareKeysRequest, "alder", untrust_site, round=2))
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store)

    for site in members:  # trusting it again does not add it to the last epoch
        site.trusted.add_cards([untrusted_site.card])
    context, peer_context = (StudyContext(site, site.get_study_store(store.digest), None) for site in members[:2])
    request = StateRequest(
        state=bytes.fromhex(run_state.state), epoch=context.epoch_digest, ephemeral_key=EphemeralKey().public_key
    )
    assert handle_state_request(context, untrusted_site.card.id, request) is None
    assert handle_state_request(context, peer_context.site.card.id, request.replace(epoch=bytes(32))) is None
    assert handle_state_request(context, peer_context.site.card.id, request).round == run_state.rounds[-1].number
    assert untrusted_site.card.id not in store.load_epoch_config().roster
    assert [packet for packet in interceptor.filter_packets(StateResponse) if packet.sender != "orchestrator"] == []
    assert [entry["data"]["round"] for entry in read_log_entries(untrusted_site, "applied")] == [1]
    assert federation.get_finalized_states(store)[:3] == [run_state.state] * 3


async def test_two_studies_run_concurrently_on_overlapping_sites(federation):
    async with federation.serve():
        first = await federation.submit_and_approve(approvers=federation.sites[:3])
        second = await federation.submit_and_approve(seed=1, approvers=federation.sites[1:])
        first_run, second_run = await asyncio.gather(federation.run_study(first), federation.run_study(second))

    assert federation.get_finalized_states(first) == [first_run.state] * 3 + [None]
    assert federation.get_finalized_states(second) == [None] + [second_run.state] * 3
    order = [entry["study"] for entry in read_log_entries(federation.sites[1], "applied")]
    assert order not in (sorted(order), sorted(order, reverse=True)), "the two studies' rounds must interleave"


async def test_model_is_finalized_after_invalid_policy_is_restored(federation):
    site, policy = federation.sites[0], federation.sites[0].policy_path.read_bytes()
    interceptor = RelayInterceptor(
        federation, build_one_shot_rule(FinalizeRequest, "alder", lambda: site.policy_path.write_text("typo"))
    )
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        run_state = await federation.run_study(store)
        await wait_until(site.get_study_store(store.digest).load_receipt)
        assert federation.get_finalized_states(store)[0] is None
        site.set_policy(policy, "")
        await wait_until(lambda: federation.get_finalized_states(store)[0])

    assert federation.get_finalized_states(store) == [run_state.state] * 4
    assert verify_logs(federation.orchestrator.root.parent).findings == []


async def test_corrupt_study_and_unusable_dataset_do_not_block_other_studies(federation):
    site = federation.sites[0]
    async with federation.serve():
        first_store, second_store = (
            await federation.submit_and_approve(seed=1),
            await federation.submit_and_approve(seed=2),
        )
    for path in (
        "listed.json",
        f"studies/{first_store.digest}/decision.json",
        f"studies/{second_store.digest}/tally.json",
    ):
        (site.root / path).write_text("")
    (federation.orchestrator.root / "studies" / first_store.digest / "model.py").write_text("edited")
    weekly = replace(
        federation.table.select_sensors([0]),
        times=np.arange(3) * 604_800,
        values=np.ones((3, 1), "f"),
        interval=604_800,
    )
    operations.import_readings(site, "weekly", weekly)

    federation = replace(
        federation, local_federation=LocalFederation(OrchestratorHome(federation.orchestrator.root), federation.sites)
    )
    async with federation.serve():
        assert (await federation.run_study(await federation.submit_and_approve())).rounds[0].survivors == 4
    assert operations.erase_readings(site, ErasureFilter(dataset="flow")).reading_count > 0
    assert [dataset.name for dataset in site.store.list_datasets() if dataset.readings] == ["weekly"]


@pytest.mark.parametrize(
    ("party", "dropped_type"), [("alder", MaskedInputRequest), ("orchestrator", MaskedInputResponse)]
)
async def test_reconnect_triggers_immediate_resend(federation, party, dropped_type):
    relays, reconnect_timers = {}, []

    def drop_first_packet(packet):
        if not reconnect_timers and (packet.recipient, packet.message_type) == (party, dropped_type):
            reconnect_timers.append(asyncio.get_running_loop().call_later(0.1, relays[party].on_reconnect))
            return []
        return None

    interceptor = RelayInterceptor(federation, drop_first_packet)

    async def connect_relay(home, wait):
        return relays.setdefault(home.card.name, await interceptor.connect(home, wait))

    async with federation.with_connector(connect_relay).serve() as federation:
        run_state = await federation.run_study(
            await federation.submit_and_approve(), 36_000
        )  # a timed resend would take 100 minutes

    assert reconnect_timers
    assert [result.survivors for result in run_state.rounds] == [4, 4, 4]
