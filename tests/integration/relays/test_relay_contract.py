"""Tests that every `Relay` implementation must pass."""

import asyncio
import random

import pytest

from carpool_core.transport.filesystem import relay, watcher
from carpool_core.transport.nats import jetstream_api
from carpool_core.transport.relay import MAX_PACKET_BYTES
from carpool_core.transport.relay_address import FilesystemAddress
from tests.integration.relays.relay_helpers import Party, collect_packets
from tests.support.nats_servers import NatsServers

ANN, BOB, CAT = PARTIES = [Party.from_name(name) for name in ("ann", "bob", "cat")]


@pytest.fixture(params=["filesystem", "filesystem without inotify", "nats"])
def address(request, tmp_path, monkeypatch):
    """Address of each kind of relay, with all `PARTIES` admitted."""
    if request.param == "nats":
        with NatsServers(tmp_path / "relay") as servers:
            servers.directory.admit_parties([party.card for party in PARTIES])
            yield servers.start().address
    else:
        if request.param == "filesystem without inotify":
            monkeypatch.setattr(watcher, "HAS_INOTIFY", False)
        yield FilesystemAddress(path=tmp_path / "relay")


async def test_packets_reach_only_their_recipient_in_order(address):
    packets = [b"", *(b"%d" % index for index in range(600))]
    async with ANN.connect(address) as ann, BOB.connect(address) as bob, CAT.connect(address) as cat:
        for packet in packets:
            await ann.send(BOB.id, packet)
        await ann.send(CAT.id, b"for cat")
        assert await collect_packets(cat.receive_packets()) == [b"for cat"]
        assert await collect_packets(bob.receive_packets(), len(packets)) == packets


async def test_waiting_receiver_wakes_on_a_new_packet(address):
    async with ANN.connect(address) as ann, BOB.connect(address) as bob:
        deliveries = bob.receive_packets()
        for delay in (0, 0.001, 0.01, 0.3):
            receive_task = asyncio.create_task(collect_packets(deliveries))
            await asyncio.sleep(delay)
            await ann.send(BOB.id, b"%f" % delay)
            assert await receive_task == [b"%f" % delay]


async def test_packets_persist_until_acknowledged(address):
    async with BOB.connect(address):
        pass
    async with ANN.connect(address) as ann:
        for packet in (b"one", b"two", b"three"):
            await ann.send(BOB.id, packet)
    async with BOB.connect(address) as bob:
        deliveries = bob.receive_packets()
        assert (await anext(deliveries)).packet == b"one"
        assert await collect_packets(deliveries) == [b"two"]
    async with BOB.connect(address) as bob:
        assert await collect_packets(bob.receive_packets(), 2) == [b"one", b"three"]


async def test_duplicate_packet_is_stored_once_until_acknowledged(address):
    async with ANN.connect(address) as ann, BOB.connect(address) as bob:
        for packet in (b"same", b"same", b"same", b"other"):
            await ann.send(BOB.id, packet)
        deliveries = bob.receive_packets()
        assert await collect_packets(deliveries, 2) == [b"same", b"other"]
        await asyncio.sleep(0.3)
        await ann.send(BOB.id, b"same")
        assert await collect_packets(deliveries) == [b"same"]


async def test_full_mailbox_drops_new_packets_and_keeps_old_ones(address, monkeypatch):
    for module in (relay, jetstream_api):
        monkeypatch.setattr(module, "MAX_MAILBOX_PACKETS", 3)
    async with BOB.connect(address) as bob:
        async with ANN.connect(address) as ann:
            for index in range(6):
                await ann.send(BOB.id, b"%d" % index)
        deliveries = bob.receive_packets()
        assert await collect_packets(deliveries, 3) == [b"0", b"1", b"2"]
        await asyncio.sleep(0.3)
        await bob.send(BOB.id, b"room again")
        assert await collect_packets(deliveries) == [b"room again"]


async def test_mailbox_and_object_store_carry_five_million_parameters(address):
    packets = [random.Random(index).randbytes(MAX_PACKET_BYTES) for index in range(80)]
    async with ANN.connect(address) as ann, BOB.connect(address) as bob, CAT.connect(address) as cat:
        await asyncio.gather(
            *(site.send(CAT.id, packet) for site, packet in zip([ann, bob] * 40, packets, strict=True))
        )
        deliveries = cat.receive_packets()
        unacknowledged = [await anext(deliveries) for _ in packets]  # none is acknowledged until all have arrived
        assert {delivery.packet for delivery in unacknowledged} == set(packets)
        await asyncio.gather(*(cat.put_object(f"sum-{index}", packet) for index, packet in enumerate(packets)))
        assert await asyncio.gather(*(ann.get_object(CAT.id, f"sum-{index}") for index in range(80))) == packets


async def test_object_store_keeps_the_latest_value_per_owner(address, monkeypatch):
    async with ANN.connect(address) as ann, BOB.connect(address) as bob:
        assert await bob.get_object(ANN.id, "sum") is None
        with monkeypatch.context() as patch:  # a read from a party that is not admitted ends only by timeout
            patch.setattr("carpool_core.transport.nats.relay.READ_TIMEOUT_SECONDS", 0.3)
            assert await bob.get_object(CAT.id, "sum") is None
        await ann.put_object("sum", b"old")
        await ann.put_object("sum", b"new")
        await ann.put_object("sum-2", b"")
        await bob.put_object("sum", b"bob's")
        assert await bob.get_object(ANN.id, "sum") == await ann.get_object(ANN.id, "sum") == b"new"
        await ann.delete_object("sum")
        await ann.delete_object("sum")
        assert await bob.get_object(ANN.id, "sum") is None
        assert await bob.get_object(ANN.id, "sum-2") == b""
    async with ANN.connect(address) as ann:
        assert await ann.get_object(BOB.id, "sum") == b"bob's"


async def test_invalid_names_and_oversized_packets_are_rejected(address):
    async with ANN.connect(address) as ann:
        for call in (
            ann.send("../" + BOB.id, b""),
            ann.send(BOB.id, bytes(MAX_PACKET_BYTES + 1)),
            ann.put_object("a.b", b""),
            ann.put_object("key", bytes(MAX_PACKET_BYTES + 1)),
            ann.get_object(BOB.id, "*"),
            ann.get_object("..", "key"),
            ann.delete_object(""),
        ):
            with pytest.raises(ValueError, match=r"is not a|at most"):
                await call


async def test_close_ends_deliveries_and_leaks_no_task(address):
    initial_tasks = asyncio.all_tasks()
    async with ANN.connect(address) as ann:
        receive_task = asyncio.ensure_future(anext(ann.receive_packets(), "ended"))
        await asyncio.sleep(0.1)
    assert await receive_task == "ended"
    await ann.close()
    await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == initial_tasks


async def test_transient_and_stored_packets_reach_an_active_receiver(address):
    async with ANN.connect(address) as ann, BOB.connect(address) as bob, CAT.connect(address) as cat:
        bob_deliveries, cat_deliveries = bob.receive_packets(), cat.receive_packets()
        for party, deliveries in ((BOB, bob_deliveries), (CAT, cat_deliveries)):
            await ann.send(party.id, b"stored")
            await collect_packets(deliveries)
        packets = [b"", b"small", bytes(MAX_PACKET_BYTES)]
        for packet in packets:
            await ann.send(BOB.id, packet, True)
        await ann.send(BOB.id, b"stored again")
        await ann.send(CAT.id, b"for cat", True)
        assert sorted(await collect_packets(bob_deliveries, 4)) == sorted([*packets, b"stored again"])
        assert await collect_packets(cat_deliveries) == [b"for cat"]
