"""What an admitted party may do on a NATS server, and removal, readmission and replacement of parties."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from carpool_cli.commands.relay import app
from carpool_core.errors import CarpoolError
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.transport.relay_factory import connect_relay
from tests.integration.relays.relay_helpers import Party, collect_packets, resend_until_received
from tests.support.federation import wait_until
from tests.support.nats_servers import NatsServers

ANN, BOB = Party.from_name("ann"), Party.from_name("bob")
PURGE_SUBJECT = f"$JS.API.ACCOUNT.PURGE.party-{ANN.id}"
ADMIN_SUBJECTS = (PURGE_SUBJECT, "$JS.API.SERVER.REMOVE", "$JS.API.META.LEADER.STEPDOWN")


@pytest.fixture
def servers(tmp_path, nats_executable):
    """A server that admits Ann and Bob and has not been started."""
    with NatsServers(tmp_path / "relay", executable=nats_executable) as servers:
        servers.directory.admit_parties([ANN.card, BOB.card])
        yield servers


def run_relay_command(servers, *arguments):
    return CliRunner().invoke(app, [*arguments, "--dir", str(servers.directory.path)], catch_exceptions=False)


async def assert_admin_requests_are_denied(servers):
    async with ANN.connect(servers.address) as ann, BOB.connect(servers.address) as bob:
        await ann.put_object("key", b"ann's")
        await ann.send(ANN.id, b"stored")
        client = bob._connection.get_client()
        for subject in ADMIN_SUBJECTS:
            await client.publish(subject, b"{}", reply="in.reply")
        await asyncio.sleep(0.3)
        assert await bob.get_object(ANN.id, "key") == b"ann's"
        assert await collect_packets(ann.receive_packets()) == [b"stored"]
        await wait_until(lambda: servers.read_log().count("Publish Violation") == len(ADMIN_SUBJECTS), 10)


async def test_party_cannot_call_the_administration_api(servers):
    await assert_admin_requests_are_denied(servers.start())


@pytest.mark.parametrize("nats_executable", ["current"], indirect=True)  # 2.9 checks no reply subject
async def test_response_cannot_be_directed_to_the_administration_api(servers):
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as bob:
        await ann.put_object("key", b"ann's")
        client = bob._connection.get_client()
        for subject in ("$JS.API.STREAM.INFO.board", f"to.{BOB.id}.board", "board.key"):
            await client.publish(subject, b"{}", reply=PURGE_SUBJECT)
        await asyncio.sleep(0.3)
        assert await ann.get_object(ANN.id, "key") == b"ann's"


async def test_renew_applies_the_permissions_to_a_version_1_directory(servers):
    settings_path, (config_path,) = servers.directory.path / "relay.json", servers.directory.config_files
    settings, config = json.loads(settings_path.read_text()), json.loads(config_path.read_text().partition("\n")[2])
    settings_path.write_text(
        json.dumps({key: settings[key] for key in ("nodes", "members", "nobody")} | {"version": 1})
    )
    for party in (ANN, BOB):
        del config["accounts"][f"party-{party.id}"]["users"][0]["permissions"]
    config_path.write_text(json.dumps(config, indent=1))
    servers.start()
    assert "carpool relay renew" in run_relay_command(servers, "list").stderr
    with servers.wait_for_reload():
        run_relay_command(servers, "renew")
    assert "carpool relay renew" not in run_relay_command(servers, "list").stderr
    await assert_admin_requests_are_denied(servers)


async def test_readmitted_party_keeps_its_mailbox_and_objects(servers):
    async with ANN.connect(servers.start().address) as ann:
        async with BOB.connect(servers.address) as bob:
            await bob.put_object("key", b"bob's")
            await bob.send(BOB.id, b"before")
        with servers.wait_for_reload() as directory:
            directory.remove_party("bob")
        await ann.send(BOB.id, b"while removed")
        with servers.wait_for_reload() as directory:
            directory.admit_parties([BOB.card])
        async with BOB.connect(servers.address) as bob:
            await ann.send(BOB.id, b"after")
            assert await collect_packets(bob.receive_packets(), 2) == [b"before", b"after"]
            assert await ann.get_object(BOB.id, "key") == b"bob's"
            await resend_until_received(bob, ANN, ann.receive_packets(), b"reply")


async def test_removed_party_is_disconnected_and_its_name_can_be_reused(servers):
    new_bob = Party.from_name("bob")
    async with ANN.connect(servers.start().address) as ann, BOB.connect(servers.address) as old_connection:
        assert old_connection.is_connected
        with servers.wait_for_reload() as directory:
            directory.remove_party("bob")
        await wait_until(lambda: not old_connection.is_connected, 10)
        with servers.wait_for_reload() as directory:
            directory.admit_parties([new_bob.card])
        async with new_bob.connect(servers.address) as bob:
            await resend_until_received(ann, new_bob, bob.receive_packets(), b"hello")
    servers.restart()
    with pytest.raises(CarpoolError, match="refused this party's login"):
        await connect_relay(servers.address, BOB.id, BOB.seed)
    assert [member.id for member in servers.directory.config.members] == [ANN.id, new_bob.id]


async def test_party_and_operator_see_the_same_certificate_expiry(servers):
    async with ANN.connect(servers.start().address) as ann:
        assert ann.certificate_expires_at == servers.directory.certificate_expires_at
        servers.kill()
        await wait_until(lambda: not ann.is_connected, 10)
        assert ann.certificate_expires_at is None


async def test_rotation_needs_the_operator_only_for_a_stolen_key(servers):
    keys, final_keys = PrivateKeys.generate(), PrivateKeys.generate()
    rotated_keys = PrivateKeys.generate().replace(relay_login=keys.relay_login)
    card = PartyCertificate.issue("cat", "site", keys)
    rotated = Party(card.issue_successor(keys, rotated_keys), keys.relay_login)
    final = Party(rotated.card.issue_successor(rotated_keys, final_keys, is_stolen=True), final_keys.relay_login)
    servers.directory.admit_parties([card])
    async with ANN.connect(servers.start().address) as ann, rotated.connect(servers.address) as stolen_connection:
        await ann.send(card.id, b"stored")
        with servers.wait_for_reload() as directory:
            directory.admit_parties([final.card])
        await wait_until(lambda: not stolen_connection.is_connected, 10)
        async with final.connect(servers.address) as cat:
            assert await collect_packets(cat.receive_packets()) == [b"stored"]
    with pytest.raises(CarpoolError, match="refused this party's login"):
        await connect_relay(servers.address, rotated.id, rotated.seed)
    with pytest.raises(CarpoolError, match="not later than the admitted one"):
        directory.admit_parties([rotated.card])
    assert final.card.fingerprint in run_relay_command(servers, "list").stdout
