"""`carpool relay` and the join file."""

import json
import subprocess

import pytest
from pydantic import TypeAdapter
from typer.testing import CliRunner

from carpool_cli.commands.relay import app
from carpool_core.errors import CarpoolError
from carpool_core.identity.keys import PrivateKeys
from carpool_core.identity.party_certificate import PartyCertificate
from carpool_core.transport.nats.admin.server_directory import RelayServerDirectory
from carpool_core.transport.relay_address import FilesystemAddress, RelayAddress
from carpool_core.transport.relay_factory import read_address
from tests.integration.relays.relay_helpers import Party, collect_packets
from tests.support.nats_servers import NATS_SERVER, NatsServers, find_free_ports


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    """Run each test in `tmp_path`, without `CARPOOL_RELAY`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CARPOOL_RELAY", raising=False)


def run_relay_command(*arguments):
    """Run `carpool relay` with `arguments`, assert success and return its stdout."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["relay", 'the "café" $relay & co\\'])
async def test_initialized_relay_delivers_packets(tmp_path, name):
    ann = Party.from_name("ann")
    ann.card.save(tmp_path / "ann.card")
    assert "nats-server -c " in run_relay_command("init", "--dir", name, "--port", *find_free_ports(1))
    for _ in range(2):
        assert ann.card.fingerprint in run_relay_command("add", "ann.card", "--dir", name)
    assert json.loads(run_relay_command("list", "--json", "--dir", name)) == [{"name": "ann", "id": ann.id}]
    with NatsServers(tmp_path / name) as servers:
        async with ann.connect(servers.start().address) as relay:
            await relay.send(ann.id, b"hello")
            assert await collect_packets(relay.receive_packets()) == [b"hello"]


def test_only_the_join_file_is_public_and_contains_no_secret(tmp_path):
    run_relay_command("init")
    public_names = [path.name for path in (tmp_path / "relay").iterdir() if path.stat().st_mode & 0o077]
    assert public_names == ["join.json"]
    assert "PRIVATE" not in (tmp_path / "relay/join.json").read_text()


def test_three_host_cluster_configs_are_accepted_by_nats_server(tmp_path):
    run_relay_command("init", "--host", "a.example.org", "--host", "192.0.2.1", "--host", "2001:db8::1")
    directory = RelayServerDirectory(tmp_path / "relay")
    directory.admit_parties([Party.from_name("ann").card])
    assert read_address(directory.join_file).servers == ("a.example.org:4222", "192.0.2.1:4222", "[2001:db8::1]:4222")
    assert [node.listen for node in directory.config.nodes] == ["0.0.0.0", "0.0.0.0", "[::]"]
    for config in directory.config_files:  # -t only parses
        assert subprocess.run([NATS_SERVER, "-t", "-c", config], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("init", "is not empty"),
        ("init --dir ann.card", "Cannot write"),
        ("init --dir new --host a --host b", "one server or three"),
        ("init --dir new --host tls://a:4222", "cannot be part"),
        ("init --dir new --host 0.0.0.0", "wildcard"),
        ("init --dir new --port 70000", "cannot be part"),
        ("init --dir new --port 1 --port 2", "do not match"),
        ("init --dir new --host a --host a --host a --cluster-port 4223", "used twice"),
        ("add ann.card --dir new", "There is no relay"),
        ("list --dir new", "There is no relay"),
        ("add bob.card relay/join.json", "not a card"),
        ("add bob.card same-name.card", "another admitted party"),
        ("add same-login.card", "another admitted party"),
        ("remove bob", "No party called bob"),
    ],
)
def test_invalid_command_is_reported_and_changes_no_file(tmp_path, arguments, cause):
    ann = Party.from_name("ann")
    cards = {
        "ann": ann.card,
        "bob": Party.from_name("bob").card,
        "same-name": Party.from_name("ann").card,
        "same-login": PartyCertificate.issue("cat", "site", PrivateKeys.generate().replace(relay_login=ann.seed)),
    }
    for name, card in cards.items():
        card.save(tmp_path / f"{name}.card")
    run_relay_command("init")
    run_relay_command("add", "ann.card")
    initial_files = read_files(tmp_path)
    with pytest.raises(CarpoolError, match=cause):
        run_relay_command(*arguments.split())
    assert read_files(tmp_path) == initial_files
    assert not (tmp_path / "new").exists()


def test_stale_pid_file_does_not_signal_an_unrelated_process(tmp_path):
    run_relay_command("init")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        (tmp_path / "relay/server.pid").write_text(str(process.pid))
        assert RelayServerDirectory(tmp_path / "relay").admit_parties([Party.from_name("ann").card]) == 0
    assert process.returncode == 0


def test_addresses_round_trip_through_json(tmp_path):
    run_relay_command("init")
    addresses = [read_address(tmp_path / "relay/.."), read_address(tmp_path / "relay/join.json")]
    assert addresses[0] == FilesystemAddress(path=tmp_path)
    with pytest.raises(CarpoolError, match="own directory"):
        read_address(tmp_path / "relay")
    adapter = TypeAdapter(list[RelayAddress])
    assert adapter.validate_json(adapter.dump_json(addresses)) == addresses


@pytest.mark.parametrize(
    ("mutate", "cause"),
    [
        (lambda text: text[:-40], "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace("MII", "xxx"), "damaged"),
        (lambda text: text.replace("localhost", "user@localhost"), "damaged"),
        (lambda text: '{"kind": "folder", "path": "/"}', "damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer carpool"),
    ],
)
def test_invalid_join_file_is_rejected(tmp_path, mutate, cause):
    run_relay_command("init")
    path = tmp_path / "relay/join.json"
    path.write_text(mutate(path.read_text()))
    with pytest.raises(CarpoolError, match=cause):
        read_address(path)
    with pytest.raises(CarpoolError, match="no directory or join file"):
        read_address(tmp_path / "missing")
