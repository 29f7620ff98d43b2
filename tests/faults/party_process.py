"""Process entry points for a real site or orchestrator, with fault hooks on its messenger."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import AsyncExitStack, suppress
from enum import StrEnum
from pathlib import Path

import uvloop

import carpool_core.syft_adapter.loader  # noqa: F401  (preloaded in the fork server)
from carpool_core.errors import CarpoolError
from carpool_core.identity.backup.archive import write_backup
from carpool_core.identity.home import PartyHome
from carpool_core.secure_aggregation import server
from carpool_core.transport import relay_factory
from carpool_core.transport.connection import connect_home
from carpool_core.transport.messenger import Messenger
from carpool_core.transport.relay_config import load_relay_address
from carpool_core.worker.host.fork_server_client import ForkServerClient
from carpool_datasite.home import SiteHome
from carpool_datasite.message_router import serve_studies
from carpool_orchestrator.connection import OrchestratorConnection
from carpool_orchestrator.home import OrchestratorHome
from carpool_orchestrator.workflows.study_runner import StudyRunner
from tests.faults.fault_cases import MAINTENANCE_ACTIONS
from tests.faults.maintenance import BACKUP_PASSPHRASE
from tests.support.relay_interceptor import list_inner_messages
from tests.support.throttling_proxy import ThrottlingProxy

PACKET_FAULT_RATE = 0.1
DISK_FULL_EXIT_CODE = 28
SLOW_LINK_BYTES_PER_SECOND, SLOW_LINK_DELAY_SECONDS = 32_000, 0.15

proxy = ThrottlingProxy()  # of this process's party, in the topology "proxies"
proxy_stack = AsyncExitStack()


class Phase(StrEnum):
    """The points at which `install_fault_hook` can trigger a fault."""

    RECEIVED = "received"
    ENCRYPTED = "encrypted"  # saved and logged, but not sent
    SENT = "sent"


def run_ip_command(command):
    subprocess.run(["ip", *command.split()], check=True)


def write_first_backup(home, path):
    """Back up the running party in its first round, so that a restore loses that round."""
    if not path.exists():
        write_backup(PartyHome(home), path, BACKUP_PASSPHRASE)


def trigger_fault(trigger_path, message, phase):
    """If the fault in `trigger_path` matches `message` and `phase`, delete the file and run it once."""
    if not trigger_path.exists():
        return
    trigger = json.loads(trigger_path.read_text())
    for inner_message in list_inner_messages(message):  # in the order in which a party handles them
        _trigger_if_matching(trigger_path, trigger, inner_message, phase)


def _trigger_if_matching(trigger_path, trigger, message, phase):
    if trigger["action"] == "restore" and phase == Phase.RECEIVED and type(message).__name__.startswith("ShareKeys"):
        write_first_backup(Path(trigger["home"]), Path(trigger["target"]))
    is_matching_step = (trigger["message"], trigger["phase"]) == (type(message).__name__, phase)
    if not is_matching_step or trigger["round"] not in (None, message.round):
        return
    trigger_path.unlink()
    match trigger["action"]:
        case action if action == "kill party" or action in MAINTENANCE_ACTIONS:
            os.kill(os.getpid(), signal.SIGKILL)
        case "kill relay":
            os.kill(trigger["target"], signal.SIGKILL)
        case "slow link":
            for link in (proxy.uplink, proxy.downlink):
                link.bytes_per_second, link.delay_seconds = SLOW_LINK_BYTES_PER_SECOND, SLOW_LINK_DELAY_SECONDS
        case "cut link":
            run_ip_command("link set far down")
        case "fill disk":
            with suppress(OSError), open(trigger["target"], "wb", buffering=0) as filler_file:  # noqa: PTH123
                while True:
                    filler_file.write(bytes(4096))


def install_fault_hook(trigger_path):
    """Patch `Messenger` to call `trigger_fault` after each message is encrypted, sent or received."""
    original_encrypt, original_send = Messenger.encrypt_message, Messenger.send_packets
    original_receive, unsent = Messenger.receive_messages, {}

    def encrypt_with_hook(messenger, recipient, study, message, *arguments, **options):
        outbound = original_encrypt(messenger, recipient, study, message, *arguments, **options)
        trigger_fault(trigger_path, message, Phase.ENCRYPTED)
        unsent[recipient] = message
        return outbound

    async def send_with_hook(messenger, outbound, **options):
        byte_count = await original_send(messenger, outbound, **options)
        if (message := unsent.pop(outbound.recipient, None)) and trigger_path.exists():
            await asyncio.sleep(0.003)  # let the bytes leave the process
            trigger_fault(trigger_path, message, Phase.SENT)
        return byte_count

    async def receive_with_hook(messenger):
        async for inbound in original_receive(messenger):
            trigger_fault(trigger_path, inbound.message, Phase.RECEIVED)
            yield inbound

    Messenger.encrypt_message, Messenger.send_packets = encrypt_with_hook, send_with_hook
    Messenger.receive_messages = receive_with_hook


def inject_packet_faults(trigger_directory):
    """Return a relay connector that applies the action in the `packet_fault` file to PACKET_FAULT_RATE of packets.

    Each affected packet appends one byte to the `affected_packets` file.
    """

    async def connect_relay(home, wait):
        if (trigger_directory / "proxies").exists():
            address = await proxy_stack.enter_async_context(proxy.serve(load_relay_address(home)))
            relay = await relay_factory.connect_relay(address, home.card.id, home.keys.relay_login, wait=wait)
        else:
            relay = await connect_home(home, wait)
        send, reordered, rngs, delayed_tasks = relay.send, {}, {}, set()

        async def send_delayed(recipient, packet, seconds):
            await asyncio.sleep(seconds)
            await send(recipient, packet)

        async def send_with_faults(recipient, packet, transient=False):
            action, packets = None, [packet, *reordered.pop(recipient, [])]
            with suppress(FileNotFoundError):
                instruction = (trigger_directory / "packet_fault").read_text()
                rng = rngs.setdefault(instruction, random.Random(instruction + home.card.name))
                action = instruction.split()[0] if rng.random() < PACKET_FAULT_RATE else None
            if action:
                with (trigger_directory / "affected_packets").open("a") as count_file:
                    count_file.write(".")
                packets = packets[1:]
            if action == "delay":
                delayed_tasks.add(task := asyncio.create_task(send_delayed(recipient, packet, rng.uniform(0.05, 1.5))))
                task.add_done_callback(delayed_tasks.discard)
            elif action == "repeat":
                packets += [packet] * 3
            elif action == "reorder":
                reordered[recipient] = [packet]
            elif action == "corrupt":
                corrupted = bytearray(packet)
                corrupted[rng.randrange(len(packet))] ^= 1 << rng.randrange(8)
                packets.append(bytes(corrupted))
            for outgoing in packets:
                await send(recipient, outgoing, transient)

        relay.send = send_with_faults
        return relay

    return connect_relay


def run_site(home, trigger_directory, fork_server_socket, isolated):
    """Serve the site at `home` with fault hooks; exit with DISK_FULL_EXIT_CODE if its disk is full."""
    install_fault_hook(trigger_directory / home.name)
    if isolated:
        os.unshare(os.CLONE_NEWNET)
        (trigger_directory / "unshared").touch()
        while (trigger_directory / "unshared").exists():  # until the veth link exists
            time.sleep(0.01)
    try:
        uvloop.run(
            serve_studies(
                SiteHome(home),
                ForkServerClient.attach(fork_server_socket.detach()),
                connect=inject_packet_faults(trigger_directory),
            )
        )
    except (CarpoolError, OSError) as error:
        sys.exit(
            DISK_FULL_EXIT_CODE if any(text in str(error) for text in ("No space left", "is full")) else repr(error)
        )


def run_orchestrator(home, trigger_directory, digest, timeout):
    """Run the study `digest` with fault hooks, then keep serving until killed."""

    async def run_study():
        store = OrchestratorHome(home).get_study_store(digest)

        def has_all_responses():
            statuses = [response.status for response in store.load_responses().by_site.values()]
            return statuses and not {"not delivered", "waiting"} & set(statuses)

        async with OrchestratorConnection.open(
            store.orchestrator, inject_packet_faults(trigger_directory), wait=True
        ) as connection:
            await connection.syft.wait_until(has_all_responses, None)
            await StudyRunner(connection, store, timeout).run_study()
            await asyncio.Event().wait()  # keep collecting receipts from sites that were offline

    # Force the unmask step, which otherwise runs only after a dropout; that would be a second fault.
    for trigger in trigger_directory.iterdir():
        with suppress(OSError):
            if "Unmask" in trigger.read_text():
                server._has_no_dropouts = lambda *_: False
    install_fault_hook(trigger_directory / home.name)
    uvloop.run(run_study())
