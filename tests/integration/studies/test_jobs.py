"""Concurrent commands on one orchestrator home, and a study over NATS."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from carpool_core.errors import CarpoolError
from carpool_core.study.messages import CloseRequest, ReadinessRequest
from carpool_core.transport.relay_config import join_relay
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.job_supervisor import run_job
from carpool_orchestrator.models import RunActivity
from carpool_orchestrator.operations import refresh_status
from carpool_orchestrator.status import get_status
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.support.federation import SMALL_MODEL, FederationFixture, read_log_entries, wait_until
from tests.support.nats_servers import NatsServers
from tests.support.relay_interceptor import RelayInterceptor

LONG_TRAINING = {"rounds": 4000, "patience": 4000}


def start_job(store, job):
    return asyncio.create_task(run_job(store, job, 60, lambda run_state, activity: None))


async def test_lock_holder_runs_second_job_and_fails_over(federation):
    async with federation.serve():
        first, second = (
            await federation.submit_and_approve(training=LONG_TRAINING),
            await federation.submit_and_approve(training=LONG_TRAINING, seed=1),
        )

    async with federation.serve(connect_orchestrator=False):
        lock_holder = start_job(first, "run")
        await wait_until(lambda: first.load_run_state().rounds)
        follower = start_job(second, "run")
        await wait_until(lambda: second.load_run_state().rounds)
        assert (get_status(first).state, get_status(second).state) == ("training", "training")
        with pytest.raises(CarpoolError, match="already running"):
            await start_job(second, "run")

        lock_holder.cancel()
        await asyncio.wait([lock_holder])
        round_count = len(second.load_run_state().rounds)
        await wait_until(lambda: len(second.load_run_state().rounds) > round_count + 1)
        assert get_status(first).state == "paused"

        closed_state, polled_state = await asyncio.gather(start_job(second, "close"), follower)

    assert closed_state == polled_state
    assert get_status(second).state == "closed: the orchestrator closed it"
    assert federation.get_finalized_states(second) == [closed_state.state] * 4


async def test_close_collects_receipts_of_serving_sites_and_queues_the_rest(federation):
    *serving_sites, offline_site = federation.sites
    interceptor = RelayInterceptor(federation)
    async with federation.with_connector(interceptor.connect).serve() as federation:
        store = await federation.submit_and_approve()
        await federation.stop_site(offline_site)
        await StudyRunner(federation.connection, store, 60).close_study()

        responses = store.load_responses().by_site
        assert store.load_run_state().phase == "closed"
        assert {site for site in responses if responses[site].receipt} == {site.card.id for site in serving_sites}
        assert not interceptor.filter_packets(ReadinessRequest)
        assert not read_log_entries(federation.orchestrator, "missed")

    async with federation.serve(connect_orchestrator=False):
        await wait_until(offline_site.get_study_store(store.digest).load_receipt)
    async with federation.serve():
        await wait_until(lambda: store.load_responses().by_site[offline_site.card.id].receipt)


async def test_status_repeats_a_lost_close(federation, monkeypatch):
    # A restarted site announces its readiness, which prompts a close too. A site that kept serving would not.
    monkeypatch.setattr(OrchestratorConnection, "_handle_unsolicited", AsyncMock())
    interceptor = RelayInterceptor(federation, lambda packet: [] if packet.message_type is CloseRequest else None)
    async with federation.with_connector(interceptor.connect).serve() as connected:
        store = await connected.submit_and_approve()
        await StudyRunner(connected.connection, store, 1).close_study()
    assert not any(site.get_study_store(store.digest).load_receipt() for site in federation.sites)

    async with federation.serve(connect_orchestrator=False), asyncio.timeout(60):
        while not all(response.receipt for response in store.load_responses().by_site.values()):
            await refresh_status(store, 3, pytest.fail)


async def test_failed_job_raises_its_cause(federation):
    async with federation.serve():
        store = await federation.submit_and_approve(
            code=SMALL_MODEL.replace("    optimizer = ", "    1 / 0\n    optimizer = ")
        )

    async with federation.serve(connect_orchestrator=False):
        with pytest.raises(CarpoolError, match="approved no ranges"):
            await start_job(store, "tune")
        with pytest.raises(CarpoolError, match="keeps failing"):
            await start_job(store, "run")


LARGE_MODEL = SMALL_MODEL.replace(
    """    return torch.nn.Linear(shapes["recent"][0], horizon)""",
    """    model = torch.nn.Linear(shapes["recent"][0], horizon)
    model.padding = torch.nn.Parameter(torch.zeros(5_000_000))
    return model""",
)


async def test_five_million_parameter_model_trains_over_nats(tmp_path, fork_server_fd):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=3)
    with NatsServers(tmp_path / "nats") as servers:
        servers.directory.admit_parties([home.card for home in (federation.orchestrator, *federation.sites)])
        servers.start()
        for home in (federation.orchestrator, *federation.sites):
            join_relay(home, servers.address)
        async with federation.serve():
            store = await federation.submit_and_approve(code=LARGE_MODEL, training={"rounds": 1})
            run_state = await federation.run_study(store, 180)

    assert run_state.parameters > 5_000_000
    assert 3 * run_state.parameters < run_state.rounds[0].upload_bytes <= 4 * run_state.parameters + 32_000
    assert federation.get_finalized_states(store) == [run_state.state] * 3


def test_activity_summary_groups_sites_by_reason():
    pending_sites = {f"site-{number}": "no answer yet" for number in range(200)}
    assert RunActivity(description="training").summary == "training"
    assert RunActivity(description="training", waiting_for=pending_sites | {"cedar": "it has left"}).summary == (
        "training ('site-0', 'site-1', 'site-2' and 197 more: no answer yet; 'cedar': it has left)"
    )
