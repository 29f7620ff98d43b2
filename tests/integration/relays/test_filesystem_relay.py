import asyncio
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from carpool_core.errors import CarpoolError
from carpool_core.transport.filesystem.relay import MAX_QUARANTINED_FILES, FilesystemRelay
from carpool_core.transport.relay import MAX_PACKET_BYTES
from tests.integration.relays.relay_helpers import collect_packets

ANN, BOB = "a" * 32, "b" * 32


async def test_non_packet_files_are_quarantined_unread(tmp_path):
    bob = FilesystemRelay(tmp_path / "relay", BOB)
    mailbox = tmp_path / "relay/mail" / BOB
    (tmp_path / "private").write_bytes(b"private")
    (mailbox / "link").symlink_to(tmp_path / "private")
    (mailbox / "large").write_bytes(bytes(MAX_PACKET_BYTES + 1))
    (mailbox / "directory").mkdir()
    os.mkfifo(mailbox / "pipe")
    await bob.send(BOB, b"behind them")
    deliveries = bob.receive_packets()
    assert await collect_packets(deliveries) == [b"behind them"]
    quarantine = tmp_path / "relay/aside" / BOB
    assert {path.name for path in quarantine.iterdir()} == {"link", "large", "directory", "pipe"}

    for index in range(2 * MAX_QUARANTINED_FILES):
        (mailbox / str(index)).symlink_to("nowhere")
    await bob.send(BOB, b"behind more")
    assert await collect_packets(deliveries) == [b"behind more"]
    assert not list(mailbox.iterdir())
    assert len(list(quarantine.iterdir())) <= MAX_QUARANTINED_FILES + 1
    assert (tmp_path / "private").read_bytes() == b"private"
    await bob.close()


async def test_symlinks_out_of_the_relay_directory_are_not_followed(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    (home / "keys").write_bytes(b"private")
    ann = FilesystemRelay(tmp_path / "relay", ANN)
    for subdirectory in ("mail", "board"):
        (tmp_path / "relay" / subdirectory / BOB).symlink_to(home)
    await ann.send(BOB, b"packet")
    assert await ann.get_object(BOB, "keys") is None
    with pytest.raises(CarpoolError, match="cannot be used"):
        FilesystemRelay(tmp_path / "relay", BOB)
    assert [path.name for path in home.iterdir()] == ["keys"]


def test_temporary_files_of_exited_processes_are_deleted(tmp_path):
    FilesystemRelay(tmp_path, ANN)
    exited_process = subprocess.Popen(["true"])
    exited_process.wait()
    temp_directory = tmp_path / "drafts" / ANN
    for writer_pid in (exited_process.pid, os.getpid()):
        (temp_directory / f"{writer_pid}-00").write_bytes(b"half")
    FilesystemRelay(tmp_path, ANN)
    assert [path.name for path in temp_directory.iterdir()] == [f"{os.getpid()}-00"]


async def test_deleted_mailbox_is_recreated_and_watched(tmp_path):
    bob = FilesystemRelay(tmp_path, BOB)
    receive_task = asyncio.create_task(collect_packets(bob.receive_packets()))
    await asyncio.sleep(0.05)
    (tmp_path / "mail" / BOB).rmdir()
    await asyncio.sleep(0.05)
    await bob.send(BOB, b"packet")
    assert await receive_task == [b"packet"]
    await bob.close()


@pytest.mark.skipif(sys.platform != "linux", reason="inotify")
async def test_many_parties_share_one_descriptor_and_no_thread(tmp_path):
    descriptor_count, thread_count = psutil.Process().num_fds(), threading.active_count()
    relays = {party: FilesystemRelay(tmp_path, party) for party in (f"{index:032x}" for index in range(256))}
    receive_task = asyncio.gather(*(collect_packets(relay.receive_packets()) for relay in relays.values()))
    await asyncio.sleep(0.1)
    assert psutil.Process().num_fds() <= descriptor_count + 1
    assert threading.active_count() <= thread_count
    for party, relay in relays.items():
        await relay.send(party, party.encode())
    assert await receive_task == [[party.encode()] for party in relays]
    for relay in relays.values():
        await relay.close()
    assert psutil.Process().num_fds() <= descriptor_count


OTHER_USER_SCRIPT = """
import asyncio, os, sys, inotify_simple
from pathlib import Path
from carpool_core.transport.filesystem.relay import FilesystemRelay

async def main(directory, user, party, peer):
    os.setgroups([61000]); os.setgid(int(user)); os.setuid(int(user)); os.umask(0o077)
    relay = FilesystemRelay(Path(directory), party)
    await relay.put_object("key", b"object")
    await relay.send(peer, b"mail")
    print("sent", flush=True)
    delivery = await anext(relay.receive_packets())
    await delivery.acknowledge()
    print(delivery.packet, await relay.get_object(peer, "key"))

asyncio.run(asyncio.wait_for(main(*sys.argv[1:]), 30))
"""


@pytest.mark.skipif(os.geteuid() != 0 or sys.platform != "linux", reason="only root can switch between two users")
def test_users_of_one_group_share_the_directory_regardless_of_umask():
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, 0, 61000)
        Path(directory).chmod(0o770)
        processes = []
        for arguments in (("61001", ANN, BOB), ("61002", BOB, ANN)):
            command = [sys.executable, "-c", OTHER_USER_SCRIPT, directory, *arguments]
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            assert processes[-1].stdout.readline() == "sent\n"
        for process in processes:
            with process:
                assert process.stdout.read() == "b'mail' b'object'\n"
        assert not list(Path(directory).glob("mail/*/*"))
        assert not any(path.stat().st_mode & 0o007 for path in Path(directory).rglob("*"))


def test_newer_relay_version_is_rejected(tmp_path):
    (tmp_path / "relay-version").write_text("2\n")
    with pytest.raises(CarpoolError, match="newer carpool"):
        FilesystemRelay(tmp_path, ANN)


def test_relay_factory_does_not_import_nats():
    code = "import sys, carpool_core.transport.relay_factory; sys.exit('nats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
