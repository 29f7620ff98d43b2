"""Large messages over a slow link. Sizes and timeouts are scaled down together."""

import asyncio
import functools
import os
from contextlib import AsyncExitStack

import pytest

from carpool_core.study.messages import StateResponse
from carpool_core.syft_adapter.enrollment import create_home
from carpool_core.transport.messenger import Messenger
from carpool_core.transport.nats import jetstream_api
from carpool_core.transport.nats.patched_client import PatchedNatsClient
from carpool_core.transport.relay import CHUNK_BYTES
from carpool_core.transport.relay_factory import connect_relay
from carpool_core.transport.transfers import TransferTracker
from carpool_orchestrator.coordination import step_timer
from tests.integration.relays.relay_helpers import Party, collect_packets
from tests.support.federation import SMALL_MODEL, FederationFixture, wait_until
from tests.support.nats_servers import NatsServers
from tests.support.throttling_proxy import Link, ThrottlingProxy

ANN, BOB = Party.from_name("ann"), Party.from_name("bob")
STUDY = "ab" * 32
LARGE_MODEL = SMALL_MODEL.replace(
    'torch.nn.Linear(shapes["recent"][0], horizon)',
    'torch.nn.Sequential(torch.nn.Linear(shapes["recent"][0], 560), torch.nn.Linear(560, 560), '
    "torch.nn.Linear(560, horizon))",
)


@pytest.fixture
def servers(tmp_path):
    with NatsServers(tmp_path / "nats") as servers:
        servers.directory.admit_parties([ANN.card, BOB.card])
        yield servers


async def test_upload_longer_than_the_ping_timeout_keeps_the_connection(servers, monkeypatch):
    connect = PatchedNatsClient.connect

    async def connect_with_frequent_pings(client, *args, **options):
        await connect(client, *args, **options | {"ping_interval": 0.6})

    proxy, packets = ThrottlingProxy(Link(1_000_000)), [os.urandom(CHUNK_BYTES) for _ in range(12)]
    async with proxy.serve(servers.start().address) as address, BOB.connect(servers.address) as bob:
        monkeypatch.setattr(PatchedNatsClient, "connect", connect_with_frequent_pings)
        async with ANN.connect(address) as ann:
            for packet in packets:
                await ann.send(BOB.id, packet)
            assert proxy.uplink.byte_count >= len(packets) * CHUNK_BYTES
        assert await collect_packets(bob.receive_packets(), len(packets)) == packets
    assert proxy.connection_count == 1


async def test_object_is_uploaded_once(servers, monkeypatch):
    proxy = ThrottlingProxy(Link(200_000))
    async with proxy.serve(servers.start().address) as address, ANN.connect(address) as ann:
        monkeypatch.setattr(jetstream_api, "REQUEST_TIMEOUT_SECONDS", 1)
        await ann.put_object("sum", bytes(CHUNK_BYTES))
    assert CHUNK_BYTES < proxy.uplink.byte_count < 1.1 * CHUNK_BYTES


async def test_send_returns_when_the_connection_is_lost_during_an_upload(servers):
    proxy = ThrottlingProxy(Link(100_000))
    async with proxy.serve(servers.start().address) as address, ANN.connect(address) as ann:
        send_task = asyncio.create_task(ann.send(BOB.id, bytes(CHUNK_BYTES)))
        await wait_until(lambda: proxy.uplink.byte_count > 30_000)
        assert not send_task.done()
        servers.kill()
        await asyncio.wait_for(send_task, 20)


async def test_repeated_upload_is_skipped_only_during_and_just_after_the_first(servers, tmp_path):
    site, hub = create_home(tmp_path / "site", "site", "site"), create_home(tmp_path / "hub", "orchestrator", "hub")
    site.trusted.add_cards([hub.card])
    servers.directory.admit_parties([site.card])
    async with ThrottlingProxy(Link(1_000_000)).serve(servers.start().address) as address:
        messenger = Messenger(site, await connect_relay(address, site.card.id, site.keys.relay_login))
        outbound = messenger.encrypt_message(hub.card.id, STUDY, StateResponse(content=bytes(CHUNK_BYTES)))
        send = functools.partial(messenger.send_packets, outbound, resend=True)
        assert [*await asyncio.gather(send(), send()), await send()] == [outbound.size, 0, 0]
        await wait_until(lambda: not messenger.transfers.is_duplicate(outbound.upload_key), 10)
        assert await send() == outbound.size
        await messenger.close()


def test_step_timeout_restarts_on_progress_of_a_pending_site_up_to_a_limit(monkeypatch):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    transfers = TransferTracker()
    timer = step_timer.StepTimer(transfers, STUDY, timeout=60)
    now = 50
    transfers.record_progress("answered", STUDY)
    transfers.record_progress("pending", "another study")
    assert (timer.get_remaining_seconds(["pending"]), timer.list_idle_sites(["pending"], 10)) == (10, ["pending"])
    transfers.record_progress("pending", STUDY)
    now = 55
    assert (timer.get_remaining_seconds(["pending"]), timer.list_idle_sites(["pending"], 10)) == (55, [])
    now = 60 * step_timer.MAX_TIMEOUT_MULTIPLE
    transfers.record_progress("pending", STUDY)
    assert timer.get_remaining_seconds(["pending"]) == 0


@pytest.mark.parametrize(("direction", "bytes_per_second"), [("uplink", 220_000), ("downlink", 450_000)])
async def test_round_finishes_when_each_transfer_outlasts_the_step_timeout(
    servers, tmp_path, fork_server_fd, direction, bytes_per_second
):
    federation = FederationFixture.build(tmp_path, fork_server_fd, site_count=3)
    servers.directory.admit_parties([home.card for home in (federation.orchestrator, *federation.sites)])
    timeout, addresses = 4, {}
    proxies = {site.card.id: ThrottlingProxy(**{direction: Link(bytes_per_second)}) for site in federation.sites}

    async def connect_through_proxy(home, wait):
        address = addresses.get(home.card.id, servers.address)
        return await connect_relay(address, home.card.id, home.keys.relay_login, wait=wait)

    async with AsyncExitStack() as stack:
        servers.start()
        for site, proxy in proxies.items():
            addresses[site] = await stack.enter_async_context(proxy.serve(servers.address))
        federation = await stack.enter_async_context(federation.with_connector(connect_through_proxy).serve())
        store = await federation.submit_and_approve(code=LARGE_MODEL, training={"rounds": 1})
        (result,) = (await federation.run_study(store, timeout)).rounds
        weights_bytes = 4 * store.load_run_state().parameters  # the initial or the released model
    assert (result.number, result.survivors) == (1, 3)
    transfer_bytes = result.upload_bytes * (1 if direction == "uplink" else 2)  # a sum is a pair of polynomials
    assert transfer_bytes > bytes_per_second * timeout
    for proxy in proxies.values():
        assert proxy.connection_count == 1
        assert getattr(proxy, direction).byte_count < 1.2 * (transfer_bytes + weights_bytes)
