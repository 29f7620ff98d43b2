"""Behavior specific to the NATS relay. Each test starts its own server on loopback."""

import asyncio
import json
import shutil
import signal
import ssl
from datetime import UTC, datetime, timedelta

import pytest
from nats import errors
from nats.aio.client import Client as StockClient

from carpool_core.errors import CarpoolError
from carpool_core.transport.nats import connection, jetstream_api, relay, subjects
from carpool_core.transport.nats.admin import certificates
from carpool_core.transport.relay import MAX_PACKET_BYTES
from carpool_core.transport.relay_factory import connect_relay
from tests.integration.relays.relay_helpers import Party, collect_packets, resend_until_received
from tests.support.nats_servers import NatsServers, run_delay_proxy

ANN, BOB, CAT = (Party.from_name(name) for name in ("ann", "bob", "cat"))


@pytest.fixture
def servers(tmp_path, nats_executable):
    """A server that admits Ann and Bob and has not been started."""
    with NatsServers(tmp_path / "a relay", executable=nats_executable) as servers:
        servers.directory.admit_parties([ANN.card, BOB.card])
        yield servers


async def get_connect_error(address, party=ANN):
    """Return the one-line message of the error that connecting to `address` must raise."""
    with pytest.raises(CarpoolError) as error_info:
        await connect_relay(address, party.id, party.seed)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


async def test_wrong_address_is_reported(servers):
    assert f"No relay answers at the address {servers.address}" in await get_connect_error(servers.address)

    async def send_banner(reader, writer):
        writer.write(b"220 some other service\r\n")
        writer.close()

    async with await asyncio.start_server(send_banner, "127.0.0.1", servers.nodes[0].port):
        assert "is not a carpool relay" in await get_connect_error(servers.address)


async def test_client_sends_nothing_to_a_server_without_tls(servers):
    received = asyncio.Future()

    async def send_banner(reader, writer):
        writer.write(b'INFO {"auth_required": true, "nonce": "abc"}\r\n')
        received.set_result(await reader.read())
        writer.close()

    async with await asyncio.start_server(send_banner, "127.0.0.1", servers.nodes[0].port):
        assert "is not a carpool relay" in await get_connect_error(servers.address)
        assert await received == b""


async def test_server_certificate_from_another_authority_is_rejected(servers):
    other_authority = certificates.create_authority().certificate.decode()
    address = servers.start().address.model_copy(update={"authority": other_authority})
    assert "is not the relay that the join file pins" in await get_connect_error(address)


async def test_login_is_rejected_when_no_party_is_admitted(tmp_path):
    with NatsServers(tmp_path) as servers:
        servers.start()
        for _ in range(30):  # the client nondeterministically sees an error message or a connection reset
            assert "refused this party's login" in await get_connect_error(servers.address)
        tls = ssl.create_default_context(cadata=servers.address.authority)
        with pytest.raises(errors.Error, match="Authorization Violation"):
            await StockClient().connect(f"tls://{servers.address}", tls=tls, allow_reconnect=False)


async def test_expired_certificate_is_reported_and_can_be_renewed(servers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "SERVER_LIFETIME", timedelta(hours=-1))
        servers.directory.renew_certificate()
    assert "has expired" in await get_connect_error(servers.start().address)
    with servers.wait_for_reload() as directory:
        assert directory.renew_certificate() == 1
    async with ANN.connect(servers.address) as ann:
        assert await ann.get_object(ANN.id, "key") is None


@pytest.mark.parametrize(("skew_days", "lifetime_days"), [(-1, 100), (1, 100), (2000, -0.1)])
async def test_clock_skew_is_reported_instead_of_a_certificate_error(servers, monkeypatch, skew_days, lifetime_days):
    class SkewedDatetime(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(UTC) + timedelta(days=skew_days)

    monkeypatch.setattr(certificates, "SERVER_LIFETIME", timedelta(days=lifetime_days))
    servers.directory.renew_certificate()
    monkeypatch.setattr(connection, "datetime", SkewedDatetime)
    assert "A clock is far off" in await get_connect_error(servers.start().address)


async def test_parties_are_admitted_and_removed_while_the_server_runs(servers, monkeypatch):
    monkeypatch.setattr(relay, "READ_TIMEOUT_SECONDS", 0.3)
    address = servers.start().address
    async with ANN.connect(address) as ann:
        deliveries = ann.receive_packets()
        await ann.send(ANN.id, b"from before")
        assert await ann.get_object(CAT.id, "key") is None
        monkeypatch.undo()
        connect_task = asyncio.create_task(connect_relay(address, CAT.id, CAT.seed, wait=True))
        await asyncio.sleep(0.2)
        with servers.wait_for_reload() as directory:
            assert directory.admit_parties([CAT.card]) == 1
        cat = await connect_task
        await cat.put_object("key", b"value")
        await cat.send(ANN.id, b"hello")
        await ann.send(CAT.id, b"welcome")
        assert await collect_packets(deliveries, 2) == [b"from before", b"hello"]
        assert await collect_packets(cat.receive_packets()) == [b"welcome"]
        assert await ann.get_object(CAT.id, "key") == b"value"

        with servers.wait_for_reload() as directory:
            directory.remove_party("cat")
        await cat.send(ANN.id, b"after removal")
        await cat.close()
        assert "refused this party's login" in await get_connect_error(address, CAT)
        await ann.send(ANN.id, b"still here")
        assert await collect_packets(deliveries) == [b"still here"]

        with servers.wait_for_reload() as directory:
            directory.admit_parties([CAT.card])
        async with CAT.connect(address) as cat:
            await resend_until_received(ann, CAT, cat.receive_packets(), b"welcome back")


async def test_party_cannot_write_objects_or_read_packets_of_another_party(servers):
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
        client = bob._connection.get_client()
        subscription = await client.subscribe(">")
        await ann.put_object("key", b"ann's")
        await ann.send(ANN.id, b"private")
        object_subject = f"to.{ANN.id}.board"
        for subject in ("board.key", f"{object_subject}.key", object_subject, f"hall.{ANN.id}.board.key"):
            await client.publish(subject, b"bob's")
            await client.publish(object_subject, b'{"last_by_subj": "board.key"}', reply=subject)
        await client.publish("$JS.API.STREAM.PURGE.board", b"")
        await asyncio.sleep(0.3)
        assert await ann.get_object(ANN.id, "key") == b"ann's"
        received = [(await subscription.next_msg()).data for _ in range(subscription.pending_msgs)]
        assert received
        assert b"private" not in received
        assert await collect_packets(ann.receive_packets()) == [b"private"]


async def test_malformed_messages_do_not_block_later_packets(servers):
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
        client, subject_prefix = bob._connection.get_client(), f"to.{ANN.id}.mail.".encode()
        for name in (b"\xff\xfe", b"a\x0cb", b"*", b">"):
            await client._send_command(b"PUB %s 3\r\nodd\r\n" % (subject_prefix + name))
        for index, header in enumerate((b"x", b"NATS/1.0 \xff\xff\xff \xff\r\n\r\n", b"NATS/1.0 408\r\n\r\n")):
            sizes = (index, len(header), len(header) + 3)
            await client._send_command(b"HPUB " + subject_prefix + b"%d %d %d\r\n" % sizes + header + b"odd\r\n")
        for excess_bytes in (1, 100_000):
            await client.publish(
                f"{subject_prefix.decode()}large{excess_bytes}", bytes(MAX_PACKET_BYTES + excess_bytes)
            )
        await bob.send(ANN.id, b"good")
        deliveries, initial_client = ann.receive_packets(), ann._connection.get_client()
        while (packets := await collect_packets(deliveries)) != [b"good"]:
            assert len(packets[0]) < 100
        assert ann._connection.get_client() is initial_client


@pytest.mark.parametrize("store_lost", [False, True])
async def test_parties_reconnect_after_the_server_is_killed(servers, store_lost):
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
        deliveries = bob.receive_packets()
        await resend_until_received(ann, BOB, deliveries, b"before")
        await ann.put_object("old", b"kept")
        servers.kill()
        if store_lost:
            shutil.rmtree(servers.directory.path / "server-store")
        await ann.send(BOB.id, b"lost, with no error")
        put_task = asyncio.create_task(ann.put_object("new", b"waited"))
        await asyncio.sleep(0.5)
        assert not put_task.done()
        servers.start()
        await resend_until_received(ann, BOB, deliveries, b"after")
        await put_task
        assert await bob.get_object(ANN.id, "new") == b"waited"
        if not store_lost:
            assert await bob.get_object(ANN.id, "old") == b"kept"


async def test_send_to_a_suspended_server_can_be_canceled(servers):
    async with ANN.connect(servers.start().address) as ann:
        servers.processes[0].send_signal(signal.SIGSTOP)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                for _ in range(200):
                    await ann.send(BOB.id, bytes(MAX_PACKET_BYTES))
        servers.kill()


async def test_slow_transfer_extends_the_request_timeout(servers, monkeypatch):
    packet = bytes(MAX_PACKET_BYTES)
    async with (
        run_delay_proxy(servers.start().address, 0.001, bytes_per_second=500_000) as proxy_address,
        ANN.connect(servers.address) as ann,
        BOB.connect(proxy_address) as bob,
    ):
        await ann.put_object("sum", packet)
        monkeypatch.setattr(jetstream_api, "REQUEST_TIMEOUT_SECONDS", 0.5)
        monkeypatch.setattr(relay, "READ_TIMEOUT_SECONDS", 1)
        assert await bob.get_object(ANN.id, "sum") == packet


async def test_exceeding_the_storage_quota_raises_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(subjects, "MAX_PARTY_BYTES", 4 * MAX_PACKET_BYTES)
    with NatsServers(tmp_path) as servers:
        servers.directory.admit_parties([ANN.card, BOB.card])
        async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
            with pytest.raises(CarpoolError, match="no room"):
                for index in range(6):
                    await ann.put_object(f"key-{index}", bytes(MAX_PACKET_BYTES))
            await bob.put_object("key", bytes(MAX_PACKET_BYTES))
            await ann.delete_object("key-0")
            await ann.put_object("small", b"fits")


async def test_acknowledged_packets_and_replaced_objects_are_deleted(servers):
    async with ANN.connect(servers.start().address) as ann:
        deliveries = ann.receive_packets()
        for index in range(150):
            packet = index.to_bytes(2) * 200_000
            await ann.send(ANN.id, packet)
            await collect_packets(deliveries)
            await ann.put_object("sum", packet)
        await ann.delete_object("sum")
        for stream, expected_count in (("mail", 0), ("board", 1)):  # the `_clock` message stays in the object stream
            response = await ann._connection.get_client().request(f"$JS.API.STREAM.INFO.{stream}", timeout=10)
            assert json.loads(response.data)["state"]["messages"] == expected_count
    assert servers.count_stored_bytes() < 30_000_000  # 120 MB were sent


async def test_cluster_tolerates_the_loss_of_one_node(tmp_path, nats_executable):
    with NatsServers(tmp_path, node_count=3, executable=nats_executable) as servers:
        servers.directory.admit_parties([ANN.card])
        address = servers.start().address
        with servers.wait_for_reload() as directory:
            assert directory.admit_parties([BOB.card]) == 3
        async with ANN.connect(address) as ann, BOB.connect(address) as bob:
            deliveries = bob.receive_packets()
            await ann.put_object("before", b"kept")
            # Kill the leader of Ann's object stream, then the node that Bob is connected to.
            response = await ann._connection.get_client().request(
                "$JS.API.STREAM.INFO.board", timeout=jetstream_api.REQUEST_TIMEOUT_SECONDS
            )
            leader = servers.directory.config.get_node_names().index(json.loads(response.data)["cluster"]["leader"])
            ports = [node.port for node in servers.nodes]
            for node in dict.fromkeys([leader, ports.index(bob._connection.get_client().connected_url.port)]):
                servers.kill(node)
                await resend_until_received(ann, BOB, deliveries, b"without %d" % node)
                await ann.put_object("during", b"%d" % node)
                assert await bob.get_object(ANN.id, "during") == b"%d" % node
                assert await bob.get_object(ANN.id, "before") == b"kept"
                servers.start(node)


async def test_excess_transient_packets_are_dropped_and_stored_packets_arrive(servers):
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
        deliveries = bob.receive_packets()
        await resend_until_received(ann, BOB, deliveries, b"before")
        for _ in range(60):
            await ann.send(BOB.id, bytes(MAX_PACKET_BYTES), True)
            await asyncio.sleep(0.01)
        await ann.send(BOB.id, b"after")
        await asyncio.sleep(1)
        transient_count = 0
        while (packets := await collect_packets(deliveries)) != [b"after"]:
            transient_count += packets != [b"before"]
        assert 0 < transient_count < 60


async def test_transient_packets_do_not_extend_the_pull_timeout(servers):
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
        deliveries, reconnects = bob.receive_packets(), []
        bob.on_reconnect = lambda: reconnects.append(True)
        await resend_until_received(ann, BOB, deliveries, b"before")
        client = bob._connection.get_client()
        ((sid, listener),) = client._listeners.items()
        client._listeners[sid] = lambda message: (
            message and message.subject == subjects.TRANSIENT_SUBJECT and listener(message)
        )
        await ann.send(BOB.id, b"stored")
        async with asyncio.timeout(20):
            while True:
                await ann.send(BOB.id, b"transient", True)
                if await collect_packets(deliveries) == [b"stored"]:
                    break
                await asyncio.sleep(0.2)
        assert reconnects == [True]
